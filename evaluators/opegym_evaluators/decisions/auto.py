"""`auto`: run the methods that the rules allow, take the most precise, and cross-check it."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from opegym_core.errors import NotApplicableError
from opegym_evaluators.data import Estimand, logged_returns
from opegym_evaluators.decisions.possible import kept_possible
from opegym_evaluators.decisions.rules import Plan, plan
from opegym_evaluators.decisions.verdict import unused_options, with_finding
from opegym_evaluators.estimators.method import Method
from opegym_evaluators.estimators.methods import METHODS
from opegym_evaluators.inference.certified import pointwise_work
from opegym_evaluators.inference.sensitivity import LARGEST_ODDS_RATIO, Sensitivity
from opegym_evaluators.nuisance.recorded import has_true_propensities
from opegym_evaluators.results import Estimate, Result, intersection, tested

Runner = Callable[[Estimand, Method], Result]
# An interval that is only a little narrower is as likely to be lucky as precise.
_CLEARLY_NARROWER = 0.7
_CHEAP_CERTIFICATE = 1e8
_CHEAP_ROWS, _CHEAP_STEPS, _CHEAP_ACTIONS = 500_000, 200, 100  # For the breakdown odds ratio.
_EXTRAPOLATING = ("fqe", "simulator")
_PROXY_METHODS = ("proximal-history", "decoupled")


def choose(estimand: Estimand, run: Runner, steps: Plan | None = None) -> Result:
    """`steps` may come from a larger log, of which the question's is a part."""
    steps = steps or plan(estimand)
    tried = _try_methods(estimand, steps, run)
    if supported := _supported(tried):
        best = next(
            one for one in supported if not any(_clearly_sharper(x, one) for x in supported)
        )
        role = (
            "most precise method that passes its checks"
            if len(tried) > 1
            else "method that allows for that"
        )
        why = f"'{best.estimate.method}' is the {role}"
    else:
        best = _least_bad(tried, steps.last_resort)
        faults = "".join(
            _first_fault(result.estimate) for result in tried.values() if result is not best
        )
        why = f"No method passes its checks{faults}. '{best.estimate.method}' is shown"
        why += ", and method= gives another's value and advice" * bool(faults)
    if "latent" in steps.methods and not estimand.data.in_memory:
        why += ". 'latent' may be more precise, but needs the log in memory"
    others = [result.estimate for result in tried.values() if result is not best]
    unread = frozenset.intersection(*(result.unread for result in tried.values()))
    warnings = [warning for warning in best.estimate.warnings if warning.code != "unused-option"]
    warnings += unused_options(best.estimate.method, unread)
    estimate = replace(
        best.estimate, explanation=f"{steps.reason}. {why}.", warnings=tuple(warnings)
    )
    estimate = _cross_checked(estimate, others)
    if steps.missing_check is not None:
        estimate = with_finding(estimate, steps.missing_check)
    if estimate.method == "adaptive" and pointwise_work(estimand) <= _CHEAP_CERTIFICATE:
        with suppress(NotApplicableError):
            certified = run(estimand, METHODS["certified"]).estimate
            estimate = _with(estimate, certified_interval=certified.interval)
    with suppress(NotApplicableError):
        estimate = _with_breakdown(estimand, estimate)
    return replace(
        best, estimate=estimate, unread=unread, alternatives=tuple(other.method for other in others)
    )


def _try_methods(estimand: Estimand, steps: Plan, run: Runner) -> dict[str, Result]:
    tried: dict[str, Result] = {}
    refusals = []
    for name in [*steps.methods, *steps.fallbacks]:
        if name in steps.fallbacks and _supported(tried):
            break
        try:
            tried[name] = kept_possible(estimand, run(estimand, METHODS[name]))
        except NotApplicableError as refusal:
            refusals.append(refusal)
    if not tried:
        raise refusals[0]
    return tried


def _supported(tried: dict[str, Result]) -> list[Result]:
    return [result for result in tried.values() if result.estimate.verdict == "supported"]


def _clearly_sharper(one: Result, other: Result) -> bool:
    """Room for the worst case can make the less noisy estimate the wider one, so both count."""
    ours, theirs = one.estimate.interval.width, other.estimate.interval.width
    less_noisy = (one.standard_error or ours) < (other.standard_error or theirs)
    return ours < _CLEARLY_NARROWER * theirs and less_noisy


def _least_bad(tried: dict[str, Result], last_resort: str | None) -> Result:
    """If weights found the target outside the log, no regressor's extrapolation may overrule them."""
    first = next(iter(tried.values()))
    overruled = last_resort in _EXTRAPOLATING and first.estimate.verdict == "unidentified"
    return first if overruled or last_resort is None else tried.get(last_resort, first)


def _first_fault(estimate: Estimate) -> str:
    return next((f"; '{estimate.method}': {w.code}" for w in estimate.warnings if w.serious), "")


def _with(estimate: Estimate, **diagnostics: Any) -> Estimate:
    return replace(estimate, diagnostics={**estimate.diagnostics, **diagnostics})


def _cross_checked(estimate: Estimate, others: list[Estimate]) -> Estimate:
    if others:
        brief = {
            e.method: {"value": e.value, "interval": e.interval, "verdict": e.verdict}
            for e in others
        }
        estimate = _with(estimate, other_methods=brief)
    valid = [other for other in others if other.verdict == estimate.verdict == "supported"]
    if not valid:
        return estimate
    gaps = [-intersection([estimate.interval, other.interval]).width for other in valid]
    farthest = valid[gaps.index(max(gaps))]
    message = (
        f"'{farthest.method}' should also be valid, yet gives {farthest.interval}. An assumption of one "
        "of them fails: check the propensities, and what the observation omits."
    )
    return with_finding(
        estimate, tested("methods-disagree", max(gaps), fails=max(gaps) > 0, message=message)
    )


def _breakdown_is_cheap(estimand: Estimand) -> bool:
    counts = estimand.data.info.action_space.counts
    few_actions = counts is not None and math.prod(counts) <= _CHEAP_ACTIONS
    short = estimand.data.steps <= _CHEAP_ROWS and estimand.returns.steps <= _CHEAP_STEPS
    return few_actions and short


def _with_breakdown(estimand: Estimand, estimate: Estimate) -> Estimate:
    """Say how strong an unseen confounder must be to undo the comparison with the logger."""
    data, policy = estimand.data, estimand.target.policy
    models_confounder = estimate.method in ("latent", *_PROXY_METHODS)
    rules_out_confounder = has_true_propensities(data) or estimate.method == "pseudo-inverse"
    if estimate.verdict != "supported" or models_confounder or rules_out_confounder:
        return estimate
    if not _breakdown_is_cheap(estimand):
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
    )
    estimate = _with(estimate, breakdown_odds_ratio=odds, breakdown_bound=kind)
    return replace(estimate, assumptions=(*estimate.assumptions, said))
