"""`bounds`: what the value could be under confounding of a given strength, with sampling error."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.special import ndtri

from opegym_core.arrays import FloatArray, IntArray
from opegym_core.policies.base import Policy
from opegym_evaluators.data import Estimand
from opegym_evaluators.estimators.method import Method
from opegym_evaluators.inference.resampling import bootstrap
from opegym_evaluators.inference.sensitivity import Bound, Sensitivity
from opegym_evaluators.premises.bounds import limited_confounding
from opegym_evaluators.results import Interval, Notice, Score

_RESAMPLES = 100


def estimate_bounds(estimand: Estimand) -> Score:
    """Return the least and most of Σ_t γ^t E[w_t r_t] over all weights that an odds ratio Γ allows.

    That is the marginal sensitivity model (Tan, 2006). Without Γ only the assumption-free bound
    applies (Manski, 1990), in which an episode that strays from the target may earn anything.
    """
    odds_ratio, kind = estimand.options.odds_ratio, estimand.options.confounder
    sensitivity = Sensitivity(estimand)
    assumes = [*estimand.returns.assumes, *estimand.returns.assumes_of_episodes]
    bounds: dict[str, Bound] = {"assumption_free": sensitivity.assumption_free}
    diagnostics: dict[str, Any] = {}
    if (bound := sensitivity.bound(kind)) is not None:
        gaining = -1 if estimand.options.minimize else 1
        diagnostics |= {
            "breakdown_odds_ratio": sensitivity.breakdown(bound, gaining),
            "breakdown_bound": kind,
        }
        if odds_ratio is not None:
            bounds[kind], diagnostics["odds_ratio"] = bound, odds_ratio
            assumes.append(
                f"What the logger saw in secret changed its odds of any action at most {odds_ratio:g}-fold."
            )
            if kind == "memoryless":
                assumes.append("The confounder is drawn afresh at each step.")
                assumes.append("Apart from the confounder, the observation is the whole state.")
            elif not isinstance(estimand.target.policy, Policy):
                assumes.append("The logger tries every action that the target takes.")
    widened = []
    for name, each in bounds.items():
        diagnostics[f"{name}_bound"] = ends = sensitivity.both_ends(each, odds_ratio or 1)
        widened.append(_with_sampling_error(estimand, sensitivity, name, each, ends))
    advice = "Record propensities for a value."
    if odds_ratio is None:
        advice = "Give odds_ratio= to limit the confounding and narrow it."
    note = Notice("bound-only", f"This is a bound, with sampling error. {advice}", serious=False)
    return Score(
        math.nan,
        bounds=tuple(widened),
        notes=(note,),
        assumes=tuple(assumes),
        diagnostics=diagnostics,
    )


def _with_sampling_error(
    estimand: Estimand, sensitivity: Sensitivity, kind: str, bound: Bound, ends: Interval
) -> Interval:
    def resampled_ends(counts: IntArray) -> Interval:
        odds_ratio = estimand.options.odds_ratio or 1
        return sensitivity.both_ends(bound, odds_ratio, counts.astype(np.float64))

    deviation = bootstrap(estimand, resampled_ends, _RESAMPLES).std(axis=0)
    seen = ndtri((1 + estimand.options.level) / 2) * deviation
    below, above = np.hypot(seen, _unseen(estimand, sensitivity.episode_shares(kind)))
    return Interval(ends.low - below, ends.high + above)


def _unseen(estimand: Estimand, episode_shares: FloatArray) -> float:
    """Return the room for outcomes that no resample can show, at the step that needs the most.

    An outcome of chance ln(2/δ) / n may be absent from the n episodes that carry a step, and it
    could change all that follows.
    """
    steps = np.arange(len(episode_shares))
    shares = np.maximum(episode_shares, 1 / estimand.data.clusters.count)
    rare = np.minimum(math.log(2 / (1 - estimand.options.level)) * shares, 1)
    least, most = estimand.returns.remaining(steps)
    return float((rare * estimand.gamma**steps * (most - least)).max())


def _with_options_in_use(method: Method, estimand: Estimand) -> Method:
    """Only features need a classifier."""
    return replace(method, options=method.options[:2]) if estimand.data.discrete else method


_OPTIONS = ("odds_ratio", "confounder", "propensity_model", "folds")
BOUNDS = Method(
    "bounds",
    estimate_bounds,
    (limited_confounding,),
    _OPTIONS,
    honours=("unit",),
    gives_bounds=True,
    tailor=_with_options_in_use,
    needs="A reward range, and optionally a limit on the confounding",
    under_confounding="Yes, as a bound",
)
