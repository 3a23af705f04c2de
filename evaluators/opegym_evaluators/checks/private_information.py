"""Did the logger act on something that the log omits?"""

import dataclasses

import numpy as np

from opegym_evaluators.checks.drift import logger_adapts
from opegym_evaluators.checks.partial import TOO_FEW_ROWS, actions_on_the_past
from opegym_evaluators.fits.logger import propensities_follow_the_log, propensity_spread
from opegym_evaluators.fits.recorded import audit_propensities, has_true_propensities
from opegym_evaluators.results import Finding, assumed, tested, untested
from opegym_evaluators.sample import (
    LEVEL,
    Sample,
    Tally,
    agreement_p,
    cached,
    cached_on_population,
    combine,
    independence_p,
)
from opegym_evaluators.sample.excerpt import check_on_excerpt, excerpt

UNTESTABLE = "No log can rule out a confounder without memory."
NO_CONFOUNDER = (
    "The logger acted on nothing that affects outcomes and is missing from the observation. "
    + UNTESTABLE
)
NO_OTHER_CONFOUNDER = "Nothing else moved both the logger and the outcomes. " + UNTESTABLE


@cached
def check_private_information(sample: Sample) -> Finding:
    if not has_true_propensities(sample):
        fault = audit_propensities(sample).fault
        note = fault and dataclasses.replace(fault, serious=False)
        return assumed("logger-saw-more", NO_CONFOUNDER, warning=note)
    if not sample.discrete:
        reason = "Features never repeat. 'wdr' on the recorded propensities needs no such check."
        return untested("logger-saw-more", reason)
    if propensities_follow_the_log(sample):
        return tested("logger-saw-more", 0, fails=False, message="")
    spread = propensity_spread(sample, "version", "step", "previous action")
    adapts = logger_adapts(sample)
    # Without versions, a learner's propensities differ too, but do not predict outcomes.
    differ = not spread.fits_one_rule() and not (adapts and "policy_version" in sample.census.lacks)
    return tested(
        "logger-saw-more",
        spread.widest,
        fails=differ or (adapts and _propensity_predicts_p(sample) < LEVEL / 10),
        message="Within one step, observation and policy version, an action's propensities differ, "
        "or those of different actions sum past 1. So the logger saw more than the log shows. Use a "
        "weighted method with the recorded propensities, or add what it saw to the observation.",
    )


def _propensity_predicts_p(sample: Sample) -> float:
    """Return the p-value that outcomes ignore the propensity, given step, state and action."""
    tally = sample.thinned.sum_over_parts(_outcomes_by_propensity)
    step, pair, level, reward, outcome = tally.keys
    return independence_p(combine(step, pair), level, combine(reward, outcome), tally.counts)


def _outcomes_by_propensity(part: Sample) -> Tally:
    log, cells = part.log, part.cells
    assert log.propensity is not None
    level = np.rint(-3 * np.log(np.clip(log.propensity, 1e-4, 1))).astype(np.int64)
    return Tally.of((log.step, cells.pair, level, cells.reward_class, cells.outcome))


def check_logger_memory(sample: Sample) -> Finding:
    """Propensities that are estimated from the observation miss a logger's memory or lasting view."""
    if not (sample.discrete or sample.in_memory):
        return check_on_excerpt("logger-remembers", sample.thinned, check_logger_memory)
    if not sample.discrete and not actions_on_the_past(sample).ran:
        return untested("logger-remembers", TOO_FEW_ROWS)
    return tested(
        "logger-remembers",
        logger_memory_p(sample),
        fails=logger_remembers(sample),
        message="The step before predicts the logger's action, so it remembers, or sees a state that "
        "the log omits, and estimated propensities miss that. Record the propensities, or try 'latent'.",
    )


def logger_remembers(sample: Sample) -> bool:
    if sample.census.longest == 1:
        return False
    return (
        logger_memory_p(sample) < LEVEL
        if sample.discrete
        else actions_on_the_past(excerpt(sample.thinned)).matters
    )


@cached_on_population
def logger_memory_p(sample: Sample) -> float:
    """Return the p-value that the logger's action ignores the step before, given the observation."""
    if sample.census.longest == 1:
        return 1.0
    if not sample.discrete:
        return actions_on_the_past(excerpt(sample)).p_value
    tally = sample.sum_over_parts(actions_by_past)
    (step, state, earlier_state, earlier_action, reward, action), counts = tally.keys, tally.counts
    by_step = independence_p(state, step, action, counts) < LEVEL
    present = combine(step * by_step, state)
    # The whole step before has many values, among which the sharper signs would be lost.
    pasts = (combine(earlier_state, earlier_action, reward), earlier_action, reward)
    p_values = [independence_p(present, past, action, counts) for past in pasts]
    p_values.append(agreement_p(present, earlier_action, action, counts))
    return min(1.0, len(p_values) * min(p_values))


def actions_by_past(part: Sample) -> Tally:
    cells, later = part.cells, np.flatnonzero(part.log.step)
    past = (cells.state[later - 1], cells.action[later - 1], cells.reward_class[later - 1])
    return Tally.of((part.log.step[later], cells.state[later], *past, cells.action[later]))
