"""`bounds`: what the value could be under confounding of a given strength, with sampling error."""

import math
from typing import Any

import numpy as np
from scipy.special import ndtri

from opegym_core.arrays import IntArray
from opegym_core.errors import NotApplicableError
from opegym_evaluators.checks.bounds import limited_confounding
from opegym_evaluators.estimators.method import Method
from opegym_evaluators.intervals.resampling import bootstrap
from opegym_evaluators.intervals.sensitivity import Bound, Sensitivity
from opegym_evaluators.results import Interval, Notice, Score
from opegym_evaluators.sample import Question

_RESAMPLES = 100


def estimate_bounds(question: Question) -> Score:
    """Return the least and most of Σ_t γ^t E[w_t r_t] over all weights that an odds ratio Γ allows.

    That is the marginal sensitivity model (Tan, 2006). Without Γ only the assumption-free bound
    applies (Manski, 1990), in which an episode that strays from the target may earn anything.
    """
    if question.log.info.action_space.counts is None:
        raise NotApplicableError("Bounds need discrete actions. Record densities and use 'wpdis'.")
    odds_ratio, kind = question.options.odds_ratio, question.options.confounder
    sensitivity, assumes = Sensitivity(question), list(question.returns.assumes)
    bounds: dict[str, Bound] = {"assumption_free": sensitivity.assumption_free}
    diagnostics: dict[str, Any] = {}
    if (bound := sensitivity.bound(kind)) is not None:
        diagnostics |= {
            "breakdown_odds_ratio": sensitivity.breakdown(bound),
            "breakdown_bound": kind,
        }
        if odds_ratio is not None:
            bounds[kind], diagnostics["odds_ratio"] = bound, odds_ratio
            assumes.append(
                f"What the logger saw in secret changed its odds of any action at most {odds_ratio:g}-fold."
            )
            assumes += ["The confounder is drawn afresh at each step."] * (kind == "memoryless")
    widened = []
    for name, each in bounds.items():
        diagnostics[f"{name}_bound"] = ends = sensitivity.both_ends(each, odds_ratio or 1)
        widened.append(_with_sampling_error(question, sensitivity, each, ends))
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
    question: Question, sensitivity: Sensitivity, bound: Bound, ends: Interval
) -> Interval:
    def resampled_ends(counts: IntArray) -> Interval:
        weight = counts[question.log.finished].astype(np.float64)
        if not weight.any():
            return question.returns.possible
        return sensitivity.both_ends(bound, question.options.odds_ratio or 1, weight)

    deviation = bootstrap(question, resampled_ends, _RESAMPLES).std(axis=0)
    # One episode's worth of the range stands for outcomes that no resample can show.
    spread = np.hypot(deviation, question.returns.possible.width / len(sensitivity.log))
    below, above = ndtri((1 + question.options.level) / 2) * spread
    return Interval(ends.low - below, ends.high + above)


_OPTIONS = ("odds_ratio", "confounder", "propensity_model", "folds")
BOUNDS = Method("bounds", estimate_bounds, (limited_confounding,), _OPTIONS, gives_bounds=True)
