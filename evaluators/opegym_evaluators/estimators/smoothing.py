"""A bound on the bias of spreading a fixed dose by a kernel (Kallus and Zhou, 2018)."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from opegym_evaluators.data import margin
from opegym_evaluators.estimators.base import Nuisances
from opegym_evaluators.premises.overlap import weight_summary
from opegym_evaluators.results import BiasBound, Score, towards

_SMOOTH = "The outcome changes smoothly with the dose, so doses within the bandwidth can stand in."
_FEWEST_ROWS = 10  # In effect, under a narrower kernel.


def allowing_for_smoothing(
    nuisances: Nuisances, score: Score, rescore: Callable[[Nuisances], Score]
) -> Score:
    """Return the score with a bound that reaches where other bandwidths lead at a width of 0.

    The bias shrinks at least in proportion to the bandwidth, as it does at a kink or an edge.
    """
    estimand = nuisances.estimand
    kernel, level = estimand.target.kernel, estimand.options.level
    assert kernel is not None

    def at(factor: float) -> Score | None:
        other = nuisances.with_kernel(kernel._replace(bandwidth=factor * kernel.bandwidth))
        enough = (
            factor > 1 or weight_summary(other.estimand, None).effective_sample_size >= _FEWEST_ROWS
        )
        return rescore(other) if enough else None

    double, half, quarter = at(2), at(1 / 2), at(1 / 4)
    gaps = [score.value - (double or score).value]
    if half is not None:
        gaps.append(2 * (half.value - score.value))
    if half is not None and quarter is not None:
        assert not (score.influence is None or half.influence is None or quarter.influence is None)
        # The narrowest kernel is noisy, so it counts only where the wider ones may mislead.
        by_chance = margin(quarter.influence - score.influence, level)
        is_cut = kernel.is_cut(estimand.target.draw(np.random.default_rng(0)))
        if is_cut or abs(quarter.value - score.value) > by_chance:
            gap = 2 * quarter.value - half.value - score.value
            noise = margin(2 * quarter.influence - half.influence, level)
            noise -= margin(score.influence, level)
            gaps += [gap - noise, gap + noise]
    bound = BiasBound(towards(min(gaps)).below, towards(max(gaps)).above)
    return replace(
        score.with_bias("smoothing", bound),
        assumes=(*score.assumes, _SMOOTH),
        diagnostics={**score.diagnostics, "bandwidth": float(kernel.bandwidth.max())},
    )
