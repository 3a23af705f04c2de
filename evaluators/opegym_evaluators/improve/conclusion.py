"""What to do about a learned policy, in words."""

import numpy as np

from opegym_core.arrays import FloatArray, totals
from opegym_core.data import spaces
from opegym_core.policies.learned.base import LearnedPolicy
from opegym_core.policies.learned.schema import Schema
from opegym_evaluators.data import Batch, Estimand
from opegym_evaluators.decisions.gain import is_real
from opegym_evaluators.improve.scoring import Scored
from opegym_evaluators.nuisance.propensities import has_true_propensities
from opegym_evaluators.premises.hidden_state import check_hidden_state
from opegym_evaluators.results.formatting import span

_ALL_BUT_ALWAYS = 0.99
_BY_CHANCE = 2  # Standard errors by which a logger that keeps to a budget may seem to pass it.
_NOTHING = "Nothing is shown to beat the logger"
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


def conclusion(policy: LearnedPolicy, whole: Estimand, scored: Scored, budget: FloatArray) -> str:
    """Return what the log shows, and what to do next."""
    data = whole.data
    if is_real(scored.gain):
        # The methods for hidden state have assumptions of their own, which allow for a confounder.
        has_state = policy.kind == "controller" or check_hidden_state(data).outcome == "failed"
        sentences = [
            _win(scored),
            _NO_CONFOUNDER * (not (has_state or has_true_propensities(data))),
        ]
    else:
        sentences = _no_win(whole, scored, budget)
    sentences.append(_NO_OBSERVATION * (not policy.schema.has_observations))
    return " ".join(filter(None, sentences))


def _win(scored: Scored) -> str:
    beats = f"The learned policy beats the logger by {span(scored.gain.interval)}"
    for status, fault in (("broken", "breaks"), ("not shown", "is not shown to hold")):
        if columns := [repr(name) for name, x in scored.guardrails.items() if x.status == status]:
            return f"{beats}, but {fault} the guardrail on {' and '.join(columns)}. {_NOT_YET}"
    holds = " and holds every guardrail" * bool(scored.guardrails)
    return f"{beats}{holds}, so it is safe to deploy, given its assumptions."


def _no_win(whole: Estimand, scored: Scored, budget: FloatArray) -> list[str]:
    """Return the finding and the advice."""
    gain = scored.gain
    if gain.verdict != "supported":
        finding = f"the gain is {gain.verdict}, as the warnings explain. {_NOT_YET}"
        advice = loss = ""
    elif gain.interval.high < 0:
        finding, advice, loss = "the learned policy is worse.", "Keep the logger.", "The loss"
    else:
        finding = f"the learned policy's gain may be anything from {span(gain.interval)}."
        advice, loss = "Keep the logger, or collect more episodes.", "Any loss"
    if excess := _over_budget(whole.data, budget):
        advice = f"The logger itself breaks the budget: it gives {excess}."
        advice += loss and f" {loss} is the cost of keeping to the budget with this policy."
    elif whole.target.taken.mean() >= _ALL_BUT_ALWAYS:
        advice = _EXPLORE
    return [f"{_NOTHING}: {finding}", advice]


def _over_budget(data: Batch, budget: FloatArray) -> str:
    """Return which actions the logger gave to clearly more rows than the budget allows."""
    if (budget == 1).all():
        return ""
    schema, weights = Schema.of(data.info), data.weights / data.weights.sum()
    share = totals(spaces.to_index(schema.actions, data.log.action), weights, len(budget))
    error = np.sqrt(budget * (1 - budget) * (weights @ weights))
    return " and ".join(
        f"{schema.action_labels[a]!r} to {share[a]:.1%} of the rows, where {budget[a]:.1%} may get it"
        for a in np.flatnonzero((budget < 1) & (share > budget + _BY_CHANCE * error))
    )


def budget_used(held_out: Estimand, budget: FloatArray) -> str:
    """Return what share of the held-out episodes gets each action that has a budget, if any does."""
    if (budget == 1).all():
        return ""
    labels = Schema.of(held_out.data.info).action_labels
    shares = held_out.sum(_weight_by_action) / held_out.data.whole.episodes
    each = (
        f"{shares[a]:.1%} get {labels[a]!r}, whose budget is {budget[a]:.1%}"
        for a in np.flatnonzero(budget < 1)
    )
    return f"Of the scored episodes, {'; '.join(each)}."


def _weight_by_action(estimand: Estimand) -> FloatArray:
    weights, blocks = estimand.data.weights, estimand.target.probability_blocks()
    return np.asarray(sum(weights[rows] @ chances for rows, chances in blocks))
