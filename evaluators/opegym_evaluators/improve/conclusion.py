"""What to do about a learned policy, in words."""

from typing import Any, NamedTuple

import numpy as np

from opegym_core.arrays import totals
from opegym_core.data import spaces
from opegym_core.policies.learned.base import LearnedPolicy
from opegym_evaluators.data import Batch, Estimand
from opegym_evaluators.decisions.gain import is_real
from opegym_evaluators.improve.settings import Settings
from opegym_evaluators.nuisance.recorded import has_true_propensities
from opegym_evaluators.options import Options
from opegym_evaluators.premises.hidden_state import check_hidden_state
from opegym_evaluators.results import Estimate
from opegym_evaluators.results.formatting import span

_ALL_BUT_ALWAYS = 0.99
_BY_CHANCE = 2  # Standard errors by which a logger that keeps to a budget may seem to pass it.
_NOTHING = "Nothing is shown to beat the logger"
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


class Excess(NamedTuple):
    """An `action` that the logger gave to a `share` of the rows, which is above its `budget`."""

    action: Any
    share: float
    budget: float


class Circumstances(NamedTuple):
    """What the advice depends on, besides the gain."""

    has_observations: bool
    assumes_no_confounder: bool
    acts_as_logged: bool
    excesses: tuple[Excess, ...]


def circumstances_of(policy: LearnedPolicy, whole: Batch, settings: Settings) -> Circumstances:
    # The methods for hidden state have assumptions of their own, which allow for a confounder.
    models_the_state = policy.kind == "controller" or check_hidden_state(whole).outcome == "failed"
    agreement = Estimand(whole, policy, Options()).target.taken
    return Circumstances(
        has_observations=policy.schema.has_observations,
        assumes_no_confounder=not (has_true_propensities(whole) or models_the_state),
        acts_as_logged=bool(agreement.mean() >= _ALL_BUT_ALWAYS),
        excesses=_excesses(policy, whole, settings),
    )


def _excesses(policy: LearnedPolicy, whole: Batch, settings: Settings) -> tuple[Excess, ...]:
    if settings.budget is None:
        return ()
    schema, weights = policy.schema, whole.weights / whole.episodes
    budget = settings.largest_shares(schema)
    share = totals(spaces.to_index(schema.actions, whole.log.action), weights, len(budget))
    error = np.sqrt(budget * (1 - budget) * (weights @ weights))
    over = np.flatnonzero((budget < 1) & (share > budget + _BY_CHANCE * error))
    return tuple(Excess(schema.action_labels[a], float(share[a]), float(budget[a])) for a in over)


def conclusion(gain: Estimate, circumstances: Circumstances) -> str:
    """Return what the log shows, and what to do next."""
    sentences = [_finding(gain), _advice(gain, circumstances)]
    if not circumstances.has_observations:
        sentences.append(_NO_OBSERVATION)
    return " ".join(filter(None, sentences))


def _finding(gain: Estimate) -> str:
    if is_real(gain):
        return (
            f"The learned policy beats the logger by {span(gain.interval)}, so it is safe to "
            "deploy, given its assumptions."
        )
    if gain.verdict != "supported":
        return (
            f"{_NOTHING}: the gain is {gain.verdict}, as the warnings explain. Do not deploy "
            "the learned policy on this log alone."
        )
    if gain.interval.high < 0:
        return f"{_NOTHING}: the learned policy is worse."
    return f"{_NOTHING}: the learned policy's gain may be anything from {span(gain.interval)}."


def _advice(gain: Estimate, circumstances: Circumstances) -> str:
    if is_real(gain):
        return _NO_CONFOUNDER * circumstances.assumes_no_confounder
    if circumstances.excesses:
        given = " and ".join(
            f"{x.action!r} to {x.share:.1%} of the rows, where {x.budget:.1%} may get it"
            for x in circumstances.excesses
        )
        breaks = f"The logger itself breaks the budget: it gives {given}."
        if gain.verdict != "supported":
            return breaks
        loss = "The loss" if gain.interval.high < 0 else "Any loss"
        return f"{breaks} {loss} is the cost of keeping to the budget with this policy."
    if circumstances.acts_as_logged:
        return _EXPLORE
    if gain.verdict != "supported":
        return ""
    if gain.interval.high < 0:
        return "Keep the logger."
    return "Keep the logger, or collect more episodes."
