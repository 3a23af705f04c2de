"""`proximal`, `proximal-history` and `decoupled`: one recursion, three choices of proxy."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from opegym_evaluators.data import Dataset
from opegym_evaluators.estimators.base import Estimator, Nuisances
from opegym_evaluators.inference.resampling import jackknife_terms
from opegym_evaluators.nuisance.proxies import Variant, solve
from opegym_evaluators.premises.latent import ignorable_losses
from opegym_evaluators.premises.premise import Premise
from opegym_evaluators.premises.proxies import strong_proxy
from opegym_evaluators.results import Finding, Score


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
        returns = means[..., 0] @ estimand.gamma ** np.arange(means.shape[1])
        value, *left_out = np.nan_to_num(returns, nan=1e100).clip(-1e100, 1e100)
        influence = jackknife_terms(np.array(left_out))
        diagnostics: dict[str, Any] = {"hidden_states": fit.states, "pooled": fit.design.pooled}
        if fit.reward_edges is not None:
            diagnostics["reward_distribution"] = {
                "up_to": fit.reward_edges,
                "probabilities": means[0, :, 1:],
            }
        return Score(float(value), influence, diagnostics=diagnostics)

    def check(self, data: Dataset, nuisances: Nuisances, score: Score) -> Iterator[Finding]:
        estimand, cells = nuisances.estimand, data.subsample.cells
        yield from strong_proxy(estimand, self.variant)
        yield from ignorable_losses(estimand.data, cells.pair, cells.reward_class)
