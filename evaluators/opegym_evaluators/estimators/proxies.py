"""`proximal`, `proximal-history` and `decoupled`: one recursion, three choices of proxy."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from opegym_core.arrays import FloatArray, ratio
from opegym_evaluators.data import Dataset, Estimand, margin
from opegym_evaluators.estimators.base import Estimator, Nuisances
from opegym_evaluators.inference.resampling import jackknife_terms
from opegym_evaluators.nuisance.bridge import reweighted
from opegym_evaluators.nuisance.proxies import ProxyFit, Variant, solve, target_means
from opegym_evaluators.premises.latent import ignorable_losses
from opegym_evaluators.premises.premise import Premise
from opegym_evaluators.premises.proxies import strong_proxy
from opegym_evaluators.results import ESTIMATOR, BiasBound, Finding, Score

# Over more steps, other directions move the value further. Twelve need twice the reach to cover 95%.
_FEW_STEPS = 6


class Proxy(Estimator):
    """Σ_t γ^t E[w_t r_t], where w_t solves M_t w_t = m_t for the target's emissions m_t.

    M_t is the logged table of emissions against the proxy (Tennenholtz, Mannor and Shalit, 2020,
    Theorem 1). The influence terms come from a jackknife over blocks of episodes.
    """

    premises = (Premise.FIXED_LOGGER,)
    allows_for_confounding = allows_for_drop_out = skips_unfinished = True

    def __init__(self, name: str, variant: Variant, *options: str) -> None:
        self.name, self.variant = name, variant
        self.options = ("pool", "hidden_states", *options)

    def estimate(self, data: Dataset, nuisances: Nuisances) -> Score:
        estimand = nuisances.estimand
        fit, means, *_ = solve(estimand, self.variant)
        value, *left_out = _returns(estimand, means)
        influence = jackknife_terms(np.array(left_out))
        diagnostics: dict[str, Any] = {"hidden_states": fit.states, "pooled": fit.design.pooled}
        if fit.reward_edges is not None:
            diagnostics["reward_distribution"] = {
                "up_to": fit.reward_edges,
                "probabilities": means[0, :, 1:],
            }
        score = Score(float(value), influence, diagnostics=diagnostics)
        return score.with_bias(ESTIMATOR, _curvature(estimand, fit, score))

    def check(self, data: Dataset, nuisances: Nuisances, score: Score) -> Iterator[Finding]:
        estimand, cells = nuisances.estimand, data.subsample.cells
        yield from strong_proxy(estimand, self.variant)
        yield from ignorable_losses(estimand.data, cells.pair, cells.reward_class)


def _returns(estimand: Estimand, means: FloatArray) -> FloatArray:
    returns = means[..., 0] @ estimand.gamma ** np.arange(means.shape[1])
    return np.asarray(np.nan_to_num(returns, nan=1e100).clip(-1e100, 1e100))


def _curvature(estimand: Estimand, fit: ProxyFit, score: Score) -> BiasBound:
    """Return how far past the interval's ends the value goes, if the log moves as far as they allow.

    The recursion multiplies its tables' errors step by step, so a low estimate also has a low
    standard error. Blocks are reweighted in the direction that moves the value most (Efron, 1987).
    """
    assert score.influence is not None
    half_width = margin(score.influence, estimand.options.level)
    if not 0 < half_width < math.inf:
        return BiasBound()
    change = half_width * ratio(score.influence, float(score.influence @ score.influence))
    means, _ = target_means(estimand, fit, reweighted(fit.counts, np.array([-change, change])))
    moves = _returns(estimand, means) - score.value
    excess = BiasBound(max(-moves.min() - half_width, 0), max(moves.max() - half_width, 0))
    return excess.times(float(np.clip(estimand.returns.steps / _FEW_STEPS, 1, 2)))
