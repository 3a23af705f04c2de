"""`auto`: run the methods that the rules allow, take the most precise, and cross-check it."""

import dataclasses
import math
from typing import Any

from opegym_core.data.log import Log
from opegym_core.errors import NotApplicableError
from opegym_evaluators import validity
from opegym_evaluators.adaptive import certified
from opegym_evaluators.confounded.bounds import usable_bound
from opegym_evaluators.confounded.sensitivity import LARGEST_ODDS_RATIO, Sensitivity
from opegym_evaluators.estimate import Estimate, Notice
from opegym_evaluators.judging import Result, run_method
from opegym_evaluators.question import Question
from opegym_evaluators.rules import plan

# An interval that is only a little narrower is as likely to be lucky as precise.
_CLEARLY_NARROWER = 0.7
_CHEAP_CERTIFICATE = 1e8
_CHEAP_SENSITIVITY = (500_000, 200)  # Rows, and steps in an episode.


def choose(question: Question) -> Result:
    reason, methods, fallback = plan(question)
    tried: dict[str, Result] = {}
    refusals = []

    def attempt(method: str) -> None:
        try:
            tried[method] = run_method(question, method)
        except NotApplicableError as refusal:
            refusals.append(refusal)

    for method in methods:
        # The proxy methods fail silently if the logger follows the reading, which only `latent` tests.
        reads = "latent" in tried and tried["latent"].estimate.diagnostics["logger_reads"]
        if not (reads and method in ("proximal-history", "decoupled")):
            attempt(method)
    if fallback and not _supported(tried):
        attempt(fallback)
    if not tried:
        raise refusals[0]

    if supported := _supported(tried):
        best = next(
            result
            for result in supported
            if not any(_clearly_sharper(other.estimate, result.estimate) for other in supported)
        )
        why = f"'{best.estimate.method}' is " + (
            "the most precise method that passes its checks"
            if len(tried) > 1
            else "the method that allows for that"
        )
    else:
        best = _least_bad(tried, fallback)
        failed = {
            m: w.code
            for m, r in tried.items()
            for w in r.estimate.warnings[::-1]
            if w.serious and r is not best
        }
        others = "".join(f"; '{method}': {code}" for method, code in failed.items())
        why = f"No method passes its checks{others}. '{best.estimate.method}' is shown"
    if "latent" in methods and not isinstance(question.evidence.source, Log):
        why += ". 'latent' may be more precise, but needs the log in memory"
    estimate = dataclasses.replace(best.estimate, explanation=f"{reason}. {why}.")
    estimate = _cross_checked(estimate, [r.estimate for r in tried.values() if r is not best])
    return Result(_with_breakdown(question, _with_certificate(question, estimate)), best.answer)


def _clearly_sharper(one: Estimate, other: Estimate) -> bool:
    """Room for the worst case can make the less noisy estimate the wider one, so both count."""
    noise = [e.diagnostics.get("standard_error", e.interval.width) for e in (one, other)]
    return bool(
        one.interval.width < _CLEARLY_NARROWER * other.interval.width and noise[0] < noise[1]
    )


def _supported(tried: dict[str, Result]) -> list[Result]:
    return [result for result in tried.values() if result.estimate.verdict == "supported"]


def _least_bad(tried: dict[str, Result], fallback: str | None) -> Result:
    """If weights found the target outside the log, no regressor's extrapolation may overrule them."""
    first = next(iter(tried.values()))
    overruled = fallback == "fqe" and "uncovered_share" in first.estimate.diagnostics
    return first if overruled else tried.get(fallback or "", first)


def _with(estimate: Estimate, **diagnostics: Any) -> Estimate:
    return dataclasses.replace(estimate, diagnostics={**estimate.diagnostics, **diagnostics})


def _cross_checked(estimate: Estimate, others: list[Estimate]) -> Estimate:
    if others:
        brief = {
            e.method: {"value": e.value, "interval": e.interval, "verdict": e.verdict}
            for e in others
        }
        estimate = _with(estimate, other_methods=brief)
    for other in others:
        apart = (
            other.interval.low > estimate.interval.high
            or other.interval.high < estimate.interval.low
        )
        if apart and other.verdict == estimate.verdict == "supported":
            clash = Notice(
                "methods-disagree",
                f"'{other.method}' should also be valid, yet gives {other.interval}. An assumption of one "
                "of them fails: check the propensities, and what the observation omits.",
            )
            return dataclasses.replace(
                estimate, verdict="doubtful", warnings=(*estimate.warnings, clash)
            )
    return estimate


def _with_certificate(question: Question, estimate: Estimate) -> Estimate:
    if estimate.method != "adaptive" or certified.work(question) > _CHEAP_CERTIFICATE:
        return estimate
    try:
        return _with(
            estimate, certified_interval=run_method(question, "certified").estimate.interval
        )
    except NotApplicableError:
        return estimate


def _with_breakdown(question: Question, estimate: Estimate) -> Estimate:
    """Say how strong an unseen confounder must be to undo the comparison with the logger."""
    cheap = (
        question.evidence.steps <= _CHEAP_SENSITIVITY[0] and question.steps <= _CHEAP_SENSITIVITY[1]
    )
    if (
        validity.NO_CONFOUNDER not in estimate.assumptions
        or estimate.verdict != "supported"
        or not cheap
    ):
        return estimate
    kind = (
        "memoryless"
        if question.has_tables and not question.target.policy.has_memory
        else "persistent"
    )
    try:
        sensitivity = Sensitivity(question)
        if (bound := usable_bound(sensitivity, kind)) is None:
            return estimate
        sign = 1 if estimate.value >= question.log.returns(question.gamma).mean() else -1
        odds = sensitivity.breakdown(bound, sign, precision=0.005)
    except NotApplicableError:
        return estimate
    strength = f"{odds:.3g}-fold" if math.isfinite(odds) else f"over {LARGEST_ODDS_RATIO:,.0f}-fold"
    said = (
        f"A confounder would have to shift the logger's odds {strength} to leave it open whether the "
        f"target is {'better' if sign > 0 else 'worse'} than the logger ({kind} bound)."
    )
    estimate = _with(estimate, breakdown_odds_ratio=odds, breakdown_bound=kind)
    return dataclasses.replace(estimate, assumptions=(*estimate.assumptions, said))
