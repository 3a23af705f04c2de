"""Did the logger act on something that the log omits?"""

import dataclasses

import numpy as np

from opegym_evaluators.data import (
    LEVEL,
    STRICT,
    Batch,
    CountTable,
    agreement_p,
    cached,
    cached_on_population,
    combine,
    independence_p,
)
from opegym_evaluators.data.history import with_history
from opegym_evaluators.nuisance.latent.readings import state_is_continuous
from opegym_evaluators.nuisance.logger import propensities_follow_the_log, propensity_spread
from opegym_evaluators.nuisance.propensities import audit_propensities, has_true_propensities
from opegym_evaluators.premises.drift import logger_adapts
from opegym_evaluators.premises.partial import TOO_FEW_ROWS, actions_on_the_past
from opegym_evaluators.premises.past import choices_by_past
from opegym_evaluators.results import Finding, assumed, passed, tested, untested
from opegym_evaluators.results.warnings import CHECKS

UNTESTABLE = "No log can rule out a confounder without memory."
NO_CONFOUNDER = (
    "The logger acted on nothing that affects outcomes and is missing from the observation. "
    + UNTESTABLE
)
NO_OTHER_CONFOUNDER = "Nothing else moved both the logger and the outcomes. " + UNTESTABLE


@cached
def check_private_information(data: Batch) -> Finding:
    if not has_true_propensities(data):
        fault = audit_propensities(data).fault
        note = fault and dataclasses.replace(fault, serious=False)
        return assumed("logger-saw-more", NO_CONFOUNDER, warning=note)
    if not data.discrete:
        reason = "Features never repeat. 'wdr' on the recorded propensities needs no such check."
        return untested("logger-saw-more", reason)
    if propensities_follow_the_log(data):
        return tested("logger-saw-more", 0, fails=False, message="")
    spread = propensity_spread(data, "version", "step", "previous action")
    adapts = logger_adapts(data)
    # Without versions, a learner's propensities differ too, but do not predict outcomes.
    differ = not spread.fits_one_rule() and not (adapts and "policy_version" in data.summary.lacks)
    return tested(
        "logger-saw-more",
        spread.widest,
        fails=differ or (adapts and _propensity_predicts_p(data) < STRICT),
        message="Within one step, observation and policy version, an action's propensities differ, "
        "or those of different actions sum past 1. So the logger saw more than the log shows. Use a "
        "weighted method with the recorded propensities, or add what it saw to the observation.",
    )


def _propensity_predicts_p(data: Batch) -> float:
    """Return the p-value that outcomes ignore the propensity, given step, state and action."""
    table = _outcomes_by_propensity(data.thinned)
    step, pair, level, reward, outcome = table.keys
    return independence_p(combine(step, pair), level, combine(reward, outcome), table.counts)


def _outcomes_by_propensity(data: Batch) -> CountTable:
    log, cells = data.log, data.cells
    assert log.propensity is not None
    level = np.rint(-3 * np.log(np.clip(log.propensity, 1e-4, 1))).astype(np.int64)
    return CountTable.of((log.step, cells.pair, level, cells.reward_class, cells.outcome))


def check_logger_memory(data: Batch) -> Finding:
    """Return the check that the logger has no memory, which estimated propensities would miss."""
    if not data.discrete and not actions_on_the_past(data).ran:
        return untested("logger-remembers", TOO_FEW_ROWS)
    return tested(
        "logger-remembers",
        logger_memory_p(data),
        fails=logger_remembers(data),
        message="The past predicts the logger's action, so it remembers, or sees a state that "
        "the log omits, and the estimate misses that. Record the propensities, name what it remembers "
        "with history=, or try 'latent'.",
    )


def has_memory_of_its_own(data: Batch) -> bool:
    """Return whether the past clearly predicts the action, and neither propensities nor learning say why."""
    if has_true_propensities(data):
        return False
    data = data if data.discrete else data.glimpse
    if not logger_remembers(data) or logger_adapts(data):
        return False
    # On a continuous state, a faint sign is more often the test's own misfit.
    return data.discrete or logger_memory_p(data) < STRICT or not state_is_continuous(data)


@cached
def check_habit(data: Batch) -> Finding:
    """Return the check that the logger remembers only its last action, which is no sign of a hidden state."""
    if not has_memory_of_its_own(data):
        return passed("logger-remembers", CHECKS["logger-remembers"])
    return check_logger_memory(with_history(data.glimpse, (("action", 1),)).subsample)


def logger_remembers(data: Batch) -> bool:
    if data.longest == 1:
        return False
    return logger_memory_p(data) < LEVEL if data.discrete else actions_on_the_past(data).matters


@cached_on_population
def logger_memory_p(data: Batch) -> float:
    """Return the p-value that the logger's action ignores the past, given the observation."""
    if data.longest == 1:
        return 1.0
    if not data.discrete:
        return actions_on_the_past(data).p_value
    table = actions_by_past(data)
    (step, state, earlier_state, earlier_action, reward, action), counts = table.keys, table.counts
    by_step = independence_p(state, step, action, counts) < LEVEL
    present = combine(step * by_step, state)
    # The whole step before has many values, among which the sharper signs would be lost.
    pasts = (combine(earlier_state, earlier_action, reward), earlier_action, reward)
    p_values = [independence_p(present, past, action, counts) for past in pasts]
    p_values.append(agreement_p(present, earlier_action, action, counts))
    p_values.append(choices_by_past(data).p_value)
    return min(1.0, len(p_values) * min(p_values))


def actions_by_past(data: Batch) -> CountTable:
    cells, later = data.cells, np.flatnonzero(data.log.step)
    past = (cells.state[later - 1], cells.action[later - 1], cells.reward_class[later - 1])
    return CountTable.of((data.log.step[later], cells.state[later], *past, cells.action[later]))
