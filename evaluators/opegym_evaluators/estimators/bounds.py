"""`bounds`: what the value could be under confounding of a given strength, with sampling error."""

import math
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
from scipy.special import ndtri

from opegym_core.arrays import FloatArray, IntArray
from opegym_core.policies.base import Policy
from opegym_evaluators.data import Dataset, Estimand
from opegym_evaluators.estimators.base import Estimator, Nuisances
from opegym_evaluators.inference.resampling import bootstrap
from opegym_evaluators.inference.sensitivity import Bound, Sensitivity
from opegym_evaluators.nuisance.propensities import estimated_source, fit_propensities
from opegym_evaluators.nuisance.support import MOST_UNCOVERED_FOR_BOUNDS, avoided_share
from opegym_evaluators.premises.drift import check_drift
from opegym_evaluators.results import (
    Finding,
    Interval,
    Notice,
    Score,
    intersection,
    tested,
)

_RESAMPLES = 100


class Bounds(Estimator):
    """The least and most of Σ_t γ^t E[w_t r_t] over all weights that an odds ratio Γ allows.

    That is the marginal sensitivity model (Tan, 2006). Without Γ only the assumption-free bound
    applies (Manski, 1990), in which an episode that strays from the target may earn anything.
    """

    name = "bounds"
    options: Collection[str] = ("odds_ratio", "confounder")
    gives_bounds = on_subsample = True

    def estimate(self, data: Dataset, nuisances: Nuisances) -> Score:
        estimand = nuisances.estimand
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
                    "What the logger saw in secret changed its odds of any action at most "
                    f"{odds_ratio:g}-fold."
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
        note = Notice(
            "bound-only", f"This is a bound, with sampling error. {advice}", serious=False
        )
        return Score(
            math.nan,
            bounds=tuple(widened),
            notes=(note,),
            assumes=tuple(assumes),
            diagnostics=diagnostics,
        )

    def check(self, data: Dataset, nuisances: Nuisances, score: Score) -> Iterator[Finding]:
        estimand = nuisances.estimand
        kind = estimand.options.confounder
        if kind == "persistent":
            share = avoided_share(
                estimand, fit_propensities(estimand, estimated_source(estimand.data))
            )
            message = (
                "The log never shows some of the target's actions, so no odds ratio helps. "
                "Explore more."
            )
            yield tested(
                "no-overlap", share, fails=share > MOST_UNCOVERED_FOR_BOUNDS, message=message
            )
        if (
            estimand.options.odds_ratio is not None
        ):  # The logged odds are those of one fixed logger.
            yield check_drift(estimand.data)
        width = intersection(score.bounds).width
        message = f"The {kind} bound contradicts the assumption-free one, which is shown. Raise odds_ratio."
        ends = [x for x in score.diagnostics.values() if isinstance(x, Interval)]
        lasting = max(min(x.width for x in ends), 0)
        yield tested("empty-bound", width, fails=width < 0, message=message, lasting=lasting)

    def specialised(self, estimand: Estimand) -> "Bounds":
        """Return it with a classifier's options if there are features, which need one."""
        found = Bounds()
        found.options = (
            *self.options,
            *("propensity_model", "folds") * (not estimand.data.discrete),
        )
        return found


def _with_sampling_error(
    estimand: Estimand, sensitivity: Sensitivity, kind: str, bound: Bound, ends: Interval
) -> Interval:
    def resampled_ends(counts: IntArray) -> Interval:
        odds_ratio = estimand.options.odds_ratio or 1
        return sensitivity.both_ends(bound, odds_ratio, counts)

    deviation = bootstrap(estimand, resampled_ends, _RESAMPLES).std(axis=0)
    seen = ndtri((1 + estimand.options.level) / 2) * deviation
    below, above = np.hypot(seen, _unseen(estimand, sensitivity.episode_shares(kind)))
    return Interval(ends.low - below, ends.high + above)


def _unseen(estimand: Estimand, episode_shares: FloatArray) -> float:
    """Return the reach of outcomes that no resample can show, at the step that needs the most.

    An outcome of chance ln(2/δ) / n may be absent from the n episodes that carry a step, and it
    could change all that follows.
    """
    steps = np.arange(len(episode_shares))
    shares = np.maximum(episode_shares, 1 / (estimand.data.clusters.of_episodes.max() + 1))
    rare = np.minimum(math.log(2 / (1 - estimand.options.level)) * shares, 1)
    least, most = estimand.returns.remaining(steps)
    return float((rare * estimand.gamma**steps * (most - least)).max())
