"""Run the methods that a plan allows, take the most precise, and cross-check it."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from opegym_core.errors import NotApplicableError
from opegym_evaluators.auto.table import Plan
from opegym_evaluators.data import LEVEL, Batch, Estimand, logged_returns
from opegym_evaluators.data.history import as_option
from opegym_evaluators.estimators.base import Estimator, Result
from opegym_evaluators.inference.infer import paired, student_interval
from opegym_evaluators.inference.sensitivity import LARGEST_ODDS_RATIO, Sensitivity
from opegym_evaluators.nuisance.propensities import has_true_propensities
from opegym_evaluators.results import Estimate, intersection, tested, unused_options, with_finding
from opegym_evaluators.results.score import standard_error

# An interval that is only a little narrower is as likely to be lucky as precise.
_CLEARLY_NARROWER = 0.7
_CHEAP_ROWS, _CHEAP_STEPS, _CHEAP_ACTIONS = 500_000, 200, 100  # For the breakdown odds ratio.
_OF_EVERY_METHOD = {"repeated-units", "reward-drift", "unused-confounder", "learned-target"}


def choose(estimand: Estimand, plan: Plan, run: Callable[[Estimator], Result]) -> Result:
    """Return the best result that `run` gives for a plan's methods. The plan may be a larger log's."""
    tried = _try_methods(plan, run, estimand.data)
    if supported := _supported(tried):
        best = next(
            one for one in supported if not any(_clearly_sharper(x, one) for x in supported)
        )
        role = "is the most precise method that passes its checks"
        why = f"'{best.estimate.method}' {role if len(tried) > 1 else 'suits such a log'}"
    else:
        best = _least_bad(tried, plan)
        faults = "".join(_first_fault(result.estimate) for result in tried if result is not best)
        why = f"No method passes its checks{faults}. '{best.estimate.method}' is shown"
        why += ", and method= gives another's value and advice" * bool(faults)

    if best.history:
        why += f", with history={as_option(best.history)}"

    others = [result for result in tried if result is not best]
    unread = frozenset.intersection(*(result.unread for result in tried))
    warnings = [warning for warning in best.estimate.warnings if warning.code != "unused-option"]
    warnings += unused_options(best.estimate.method, unread)
    estimate = replace(
        best.estimate, explanation=f"{plan.reason}. {why}.", warnings=tuple(warnings)
    )
    estimate = _cross_checked(replace(best, estimate=estimate), others)
    for companion in plan.beside if best.estimator is plan.methods[0] else ():
        with suppress(NotApplicableError):
            interval = run(companion).estimate.interval
            estimate = _with(estimate, **{f"{companion.name}_interval": interval})
    # With features the bound needs weights, and a method that could not use them would have none.
    has_bound = best.score.weights is not None or (estimand.data.discrete and not best.history)
    if estimate.verdict == "supported" and has_bound and not best.method.allows_for_confounding:
        with suppress(NotApplicableError):
            estimate = _with_breakdown(estimand, estimate)
    alternatives = tuple(other.estimator for other in others)
    return replace(best, estimate=estimate, unread=unread, alternatives=alternatives)


def _try_methods(plan: Plan, run: Callable[[Estimator], Result], data: Batch) -> list[Result]:
    tried: list[Result] = []
    refusals = []
    for method in (*plan.methods, *plan.fallbacks):
        if method in plan.fallbacks and any(_leaves_no_better(one, data) for one in tried):
            break
        try:
            tried.append(run(method))
        except NotApplicableError as refusal:
            refusals.append(refusal)
    if not tried:
        raise NotApplicableError(f"{refusals[0]} {plan.reason}.") from refusals[0]
    return tried


def _leaves_no_better(result: Result, data: Batch) -> bool:
    """Return whether a result is supported, or has only faults that every other method would share."""
    faults = {check.name for check in result.estimate.checks if check.outcome != "passed"}
    # Weights leave out the episodes that a recording cut, and a model can use them.
    uses_all = result.method.allows_for_drop_out and data.analysed_episodes == data.episodes
    shared = _OF_EVERY_METHOD | ({"drop-out"} if uses_all else set())
    return result.estimate.verdict != "unidentified" and faults <= shared


def _supported(tried: list[Result]) -> list[Result]:
    return [result for result in tried if result.estimate.verdict == "supported"]


def _clearly_sharper(one: Result, other: Result) -> bool:
    """Return whether `one` has a smaller standard error, and an interval at least 30% narrower."""
    ours, theirs = one.estimate.interval.width, other.estimate.interval.width
    less_noisy = (standard_error(one.score) or ours) < (standard_error(other.score) or theirs)
    return ours < _CLEARLY_NARROWER * theirs and less_noisy


def _least_bad(tried: list[Result], plan: Plan) -> Result:
    """Return the result to show. If the first found the target outside the log, no value overrules it."""
    first, last = tried[0], tried[-1]
    overrules = math.isnan(first.estimate.value) and not math.isnan(last.estimate.value)
    is_meant = plan.shows_last and last.estimator is plan.fallbacks[-1]
    return last if is_meant and not overrules else first


def _first_fault(estimate: Estimate) -> str:
    return next((f"; '{estimate.method}': {w.code}" for w in estimate.warnings if w.serious), "")


def _with(estimate: Estimate, **diagnostics: Any) -> Estimate:
    return replace(estimate, diagnostics={**estimate.diagnostics, **diagnostics})


def _cross_checked(best: Result, others: list[Result]) -> Estimate:
    """Return the estimate, with the check that the other supported methods agree with it."""
    estimate = best.estimate
    if others:
        brief = {
            e.method: {"value": e.value, "interval": e.interval, "verdict": e.verdict}
            for e in (other.estimate for other in others)
        }
        estimate = _with(estimate, other_methods=brief)
    if estimate.verdict != "supported" or not (valid := _supported(others)):
        return estimate
    gaps = [_clear_gap(best, other) for other in valid]
    farthest = valid[gaps.index(max(gaps))].estimate
    message = (
        f"'{farthest.method}' should also be valid, yet gives {farthest.interval}. An assumption of one "
        "of them fails: check the propensities, and what the observation omits."
    )
    return with_finding(
        estimate, tested("methods-disagree", max(gaps), fails=max(gaps) > 0, message=message)
    )


def _clear_gap(one: Result, other: Result) -> float:
    """Return how much further apart two values are than their paired influence terms explain."""
    apart = -intersection([one.estimate.interval, other.estimate.interval]).width
    if (gap := paired(one.estimand.data.clusters, one.score, other.score)) is None:
        return apart
    low, high = student_interval(gap, 1 - LEVEL)
    # Methods that are alike to first order still differ a little, which does no harm.
    return max(apart, max(low, -high) - (standard_error(one.score) or 0))


def _breakdown_is_cheap(estimand: Estimand) -> bool:
    counts = estimand.data.info.action_space.counts
    few_actions = counts is not None and math.prod(counts) <= _CHEAP_ACTIONS
    short = estimand.data.steps <= _CHEAP_ROWS and estimand.returns.steps <= _CHEAP_STEPS
    return few_actions and short


def _with_breakdown(estimand: Estimand, estimate: Estimate) -> Estimate:
    """Return the estimate with how strong a confounder must be to undo its lead on the logger."""
    data, policy = estimand.data, estimand.target.policy
    if has_true_propensities(data) or not _breakdown_is_cheap(estimand):
        return estimate
    kind = "memoryless" if estimand.has_tables and not policy.has_memory else "persistent"
    sensitivity = Sensitivity(estimand)
    if (bound := sensitivity.bound(kind)) is None:
        return estimate
    sign = 1 if estimate.value >= logged_returns(data, estimand.gamma)[0] else -1
    is_better = (sign > 0) != estimand.options.minimize
    odds = sensitivity.breakdown(bound, sign, precision=0.005)
    strength = f"{odds:.3g}-fold" if math.isfinite(odds) else f"over {LARGEST_ODDS_RATIO:,.0f}-fold"
    said = (
        f"A confounder would have to shift the logger's odds {strength} to leave it open whether the "
        f"target is {'better' if is_better else 'worse'} than the logger ({kind} bound)."
    ) + " That bound lets each missing reward be anything in its range." * bool(data.is_censored)
    estimate = _with(estimate, breakdown_odds_ratio=odds, breakdown_bound=kind)
    return replace(estimate, assumptions=(*estimate.assumptions, said))
