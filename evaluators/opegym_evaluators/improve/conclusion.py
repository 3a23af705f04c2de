"""What to do about a learned policy, in words."""

from collections.abc import Sequence

import numpy as np

from opegym_core.arrays import FloatArray
from opegym_core.data import spaces
from opegym_core.errors import NotApplicableError
from opegym_core.policies.learned.base import LearnedPolicy
from opegym_core.policies.learned.cap import Cap
from opegym_core.policies.learned.schema import Features, Schema
from opegym_evaluators.data import Batch, Estimand
from opegym_evaluators.decisions.gain import is_real
from opegym_evaluators.improve.scoring import Scored
from opegym_evaluators.nuisance.propensities import has_true_propensities
from opegym_evaluators.premises.hidden_state import check_hidden_state
from opegym_evaluators.results.formatting import span

_ALL_BUT_ALWAYS = 0.99
_BY_CHANCE = 2  # Standard errors by which a logger that keeps to a budget may seem to pass it.
_NOT_YET = "Do not deploy the learned policy on this log alone."
_EXPLORE = (
    "The learned policy acts as the logger does, which all but never tries anything else. More "
    "episodes like these will not help: let the logger explore, by sometimes acting at random."
)
_NO_CONFOUNDER = (
    "Without true propensities, that assumes that the observation's columns hold all that the "
    "logger acted on, which the log cannot confirm."
)
_NO_OBSERVATION = (
    "The log has no observation, so only one action for everybody was considered. To tell rows "
    "apart, name their columns with read_log(observation=) or --observation."
)


def conclusion(
    policy: LearnedPolicy, whole: Estimand, scored: Scored, caps: Sequence[Cap], against: str
) -> str:
    """Return what the log shows, and what to do next. `against` names the baseline."""
    data = whole.data
    if is_real(scored.gain):
        # The methods for hidden state have assumptions of their own, which allow for a confounder.
        has_state = policy.kind == "controller" or check_hidden_state(data).outcome == "failed"
        sentences = [
            _win(scored, against),
            _NO_CONFOUNDER * (not (has_state or has_true_propensities(data))),
        ]
    else:
        sentences = _no_win(whole, scored, caps, against)
    sentences.append(_NO_OBSERVATION * (not policy.schema.has_observations))
    return " ".join(filter(None, sentences))


def _win(scored: Scored, against: str) -> str:
    beats = f"The learned policy beats {against} by {span(scored.gain.interval)}"
    for status, fault in (("broken", "breaks"), ("not shown", "is not shown to hold")):
        if columns := [repr(name) for name, x in scored.guardrails.items() if x.status == status]:
            return f"{beats}, but {fault} the guardrail on {' and '.join(columns)}. {_NOT_YET}"
    holds = " and holds every guardrail" * bool(scored.guardrails)
    return f"{beats}{holds}, so it is safe to deploy, given its assumptions."


def _no_win(whole: Estimand, scored: Scored, caps: Sequence[Cap], against: str) -> list[str]:
    """Return the finding and the advice."""
    gain = scored.gain
    if gain.verdict != "supported":
        finding = f"the gain is {gain.verdict}, as the warnings explain. {_NOT_YET}"
        advice = loss = ""
    elif gain.interval.high < 0:
        finding, advice, loss = "the learned policy is worse.", f"Keep {against}.", "The loss"
    else:
        finding = f"the learned policy's gain may be anything from {span(gain.interval)}."
        advice, loss = f"Keep {against}, or collect more episodes.", "Any loss"
    if excess := _over_budget(whole.data, scored.baseline, caps):
        advice = f"{against.capitalize()} itself breaks the budget: {excess}."
        advice += loss and f" {loss} is the cost of keeping to the budget with this policy."
    elif whole.target.taken.mean() >= _ALL_BUT_ALWAYS:
        advice = _EXPLORE
    return [f"Nothing is shown to beat {against}: {finding}", advice]


def _over_budget(data: Batch, baseline: Estimand | None, caps: Sequence[Cap]) -> str:
    """Return the limits on which the baseline, or else the logger, clearly spends too much."""
    action = data.log.action
    if baseline is not None and caps:
        try:
            data, action = baseline.data, baseline.target.draw(baseline.rng_for_actions())
        except NotApplicableError:  # It is known only by its chance of the logged action.
            return ""
    schema, weights, found = Schema.of(data.info), data.weights / data.weights.sum(), []
    taken = spaces.to_index(schema.actions, action.astype(np.int64))
    for cap in caps:
        cost = cap.costs_on(Features(schema, data.log.observation))[np.arange(data.steps), taken]
        spent = float(weights @ cost)
        if spent > cap.total / cap.rows + _BY_CHANCE * np.linalg.norm(weights * (cost - spent)):
            found.append(_spending(schema, cap, spent))
    return "; ".join(found)


def budget_used(estimand: Estimand, caps: Sequence[Cap]) -> str:
    """Return what the target spends on the estimand's episodes, against each limit."""
    schema, spent = Schema.of(estimand.data.info), estimand.sum(_spent, caps)
    spent = spent / estimand.data.whole.episodes
    each = (_spending(schema, cap, x) for cap, x in zip(caps, spent.tolist(), strict=True))
    return f"On the scored episodes, {'; '.join(each)}."


def _spent(estimand: Estimand, caps: Sequence[Cap]) -> FloatArray:
    data, chances = estimand.data, estimand.target.probabilities
    features = Features(Schema.of(data.info), data.log.observation)
    return np.array([data.weights @ np.vecdot(chances, cap.costs_on(features)) for cap in caps])


def _spending(schema: Schema, cap: Cap, spent: float) -> str:
    if cap.is_share:
        label = schema.action_labels[cap.costs[0].action]
        return f"{spent:.1%} get {label!r}, whose budget is {cap.total:.1%}"
    return f"{cap.rows:,} rows cost {spent * cap.rows:.4g} on average, of a budget of {cap.total:g}"
