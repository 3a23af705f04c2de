"""`bounds`: what the value could be under confounding of a given strength, with sampling error."""

import math

import numpy as np
from scipy.special import ndtri

from opegym_core.errors import NotApplicableError
from opegym_evaluators.confounded.sensitivity import Bound, Sensitivity
from opegym_evaluators.estimate import Interval, Notice
from opegym_evaluators.question import Answer, Question

_RESAMPLES = 100
_MOST_UNCOVERED = 0.01


def estimate_bounds(question: Question) -> Answer:
    """Without an odds ratio only the assumption-free bound applies. Others are cut to it."""
    if question.log.info.action_space.counts is None:
        raise NotApplicableError("Bounds need discrete actions. Record densities and use 'wpdis'.")
    odds_ratio, kind = question.options.odds_ratio, question.options.confounder
    sensitivity, answer = Sensitivity(question), Answer(math.nan)
    answer.assumptions += question.range_assumptions()
    bounds: dict[str, Bound] = {"assumption_free": sensitivity.assumption_free}
    if (bound := usable_bound(sensitivity, kind)) is None:
        message = "The log never shows some of the target's actions, so no odds ratio helps. Explore more."
        answer.warnings.append(Notice("no-overlap", message))
    else:
        answer.diagnostics |= {
            "breakdown_odds_ratio": sensitivity.breakdown(bound),
            "breakdown_bound": kind,
        }
        if odds_ratio is not None:
            bounds[kind] = bound
            answer.diagnostics["odds_ratio"] = odds_ratio
            answer.assumptions.append(
                f"What the logger saw in secret changed its odds of any action at most {odds_ratio:g}-fold."
            )
            if kind == "memoryless":
                answer.assumptions.append("The confounder is drawn afresh at each step.")

    widened = []
    for name, each in bounds.items():
        answer.diagnostics[f"{name}_bound"] = ends = sensitivity.both_ends(each, odds_ratio or 1)
        widened.append(_with_sampling_error(question, sensitivity, each, ends))
    answer.interval = Interval(
        max(ends.low for ends in widened), min(ends.high for ends in widened)
    )
    if answer.interval.width < 0:
        answer.interval = widened[0]
        message = f"The {kind} bound contradicts the assumption-free one, which is shown. Raise odds_ratio."
        answer.warnings.append(Notice("empty-bound", message))
    advice = (
        "Give odds_ratio= to limit the confounding and narrow it."
        if odds_ratio is None
        else "Record propensities for a value."
    )
    answer.warnings.append(
        Notice("bound-only", f"This is a bound, with sampling error. {advice}", False)
    )
    return answer


def usable_bound(sensitivity: Sensitivity, kind: str) -> Bound | None:
    """Return the bound of this kind. The persistent one needs the logger to try the target's actions."""
    if kind == "memoryless":
        return sensitivity.memoryless
    covered = sensitivity.uncovered_share() <= _MOST_UNCOVERED
    return sensitivity.persistent if covered else None


def _with_sampling_error(
    question: Question, sensitivity: Sensitivity, bound: Bound, ends: Interval
) -> Interval:
    """Widen by the spread over reweightings of whole episodes (the Bayesian bootstrap)."""
    options, count = question.options, len(sensitivity.log)
    rng = np.random.default_rng(options.seed)
    resampled = [
        sensitivity.both_ends(bound, options.odds_ratio or 1, rng.standard_exponential(count))
        for _ in range(_RESAMPLES)
    ]
    # One episode's worth of the range stands for outcomes that no resample can show.
    spread = np.hypot(np.std(resampled, axis=0), question.possible_returns.width / count)
    below, above = ndtri((1 + options.level) / 2) * spread
    return Interval(ends.low - below, ends.high + above)
