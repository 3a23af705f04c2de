"""A bound on the bias of spreading a fixed dose by a kernel (Kallus and Zhou, 2018)."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from opegym_evaluators.data import margin
from opegym_evaluators.data.kernel import Kernel
from opegym_evaluators.estimators.base import Nuisances
from opegym_evaluators.premises.overlap import weight_summary
from opegym_evaluators.results import BiasBound, Score, towards

_SMOOTH = "The outcome changes smoothly with the dose, so doses within the bandwidth can stand in."
_MOST_HALVINGS = 6
_FEWEST_ROWS = 10  # In effect, under a narrower kernel.


def allowing_for_smoothing(
    nuisances: Nuisances, score: Score, rescore: Callable[[Nuisances], Score]
) -> Score:
    """Return the score with a bound that reaches where other bandwidths lead at a width of 0.

    The bias shrinks at least in proportion to the bandwidth, as it does at a kink or an edge.
    """
    estimand = nuisances.estimand
    kernel, level = estimand.target.kernel, estimand.options.level
    if not isinstance(kernel, Kernel) or score.bounds:
        return score

    def at(factor: float) -> Score | None:
        other = nuisances.with_kernel(kernel._replace(bandwidth=factor * kernel.bandwidth))
        enough = (
            factor > 1 or weight_summary(other.estimand, None).effective_sample_size >= _FEWEST_ROWS
        )
        return rescore(other) if enough else None

    double, wider = at(2), at(1 / 2)
    gaps = [score.value - (double or score).value]
    if wider is not None:
        gaps.append(2 * (wider.value - score.value))
    is_cut = kernel.is_cut(estimand.target.draw(np.random.default_rng(0)))
    for halvings in range(2, _MOST_HALVINGS + 1):
        if wider is None or (narrow := at(2.0**-halvings)) is None:
            break
        # A narrow kernel is noisy, so it counts only where the wider ones may mislead. They do at a
        # peak that the model of Q has flattened. The further ones share one chance of a false alarm.
        sure = level if halvings == 2 else 1 - (1 - level) / (_MOST_HALVINGS - 2)
        change, trend = narrow - score, 2 * narrow - wider
        if (is_cut and halvings == 2) or abs(change.value) > _margin(change, sure):
            noise = _margin(trend, level) - _margin(score, level)
            gaps += [trend.value - score.value - noise, trend.value - score.value + noise]
        wider = narrow
    bound = BiasBound(towards(min(gaps)).below, towards(max(gaps)).above)
    return replace(
        score.with_bias("smoothing", bound),
        assumes=(*score.assumes, _SMOOTH),
        diagnostics={**score.diagnostics, "bandwidth": float(kernel.bandwidth.max())},
    )


def _margin(score: Score, level: float) -> float:
    assert score.influence is not None
    return margin(score.influence, level)
