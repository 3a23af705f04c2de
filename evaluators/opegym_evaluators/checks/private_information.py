"""Did the logger act on something that the log omits?"""

import dataclasses

import numpy as np

from opegym_evaluators.checks.drift import logger_adapts
from opegym_evaluators.fits.recorded import (
    audit_propensities,
    has_true_propensities,
    situation_keys,
)
from opegym_evaluators.results import Finding, tested, untested
from opegym_evaluators.sample import LEVEL, Sample, Spreads, Tally, cached, combine, independence_p

UNTESTABLE = "No log can rule out a confounder without memory."
NO_CONFOUNDER = (
    "The logger acted on nothing that affects outcomes and is missing from the observation. "
    + UNTESTABLE
)
NO_OTHER_CONFOUNDER = "Nothing else moved both the logger and the outcomes. " + UNTESTABLE
_ROUNDING = 0.01  # Log-propensities closer than this are the same one, rounded.


@cached
def check_private_information(sample: Sample) -> Finding:
    if not has_true_propensities(sample):
        fault = audit_propensities(sample).fault
        note = fault and dataclasses.replace(fault, serious=False)
        reason = "Only true propensities could show it."
        return untested("logger-saw-more", reason, warning=note, assumes=(NO_CONFOUNDER,))
    if not sample.discrete:
        return untested("logger-saw-more", "The test needs discrete observations and actions.")
    spread, adapts = sample.sum_over_parts(_log_propensities).widest, logger_adapts(sample)
    # Without versions, a learner's propensities differ too, but do not predict outcomes.
    differ = spread > _ROUNDING and not (adapts and "policy_version" in sample.census.lacks)
    return tested(
        "logger-saw-more",
        spread,
        fails=differ or (adapts and _propensity_predicts_p(sample) < LEVEL / 10),
        message="Propensities differ within one step, observation, action and policy version, so "
        "the logger saw more than the log shows. Use a weighted method with the recorded "
        "propensities, or add what it saw to the observation.",
    )


def _log_propensities(part: Sample) -> Spreads:
    assert part.log.propensity is not None
    return Spreads.of([*situation_keys(part), part.cells.action], np.log(part.log.propensity))


def _propensity_predicts_p(sample: Sample) -> float:
    """Return the p-value that outcomes ignore the propensity, given step, state and action."""
    tally = sample.sum_over_parts(_outcomes_by_propensity)
    step, pair, level, reward, outcome = tally.keys
    return independence_p(combine(step, pair), level, combine(reward, outcome), tally.counts)


def _outcomes_by_propensity(part: Sample) -> Tally:
    log, cells = part.log, part.cells
    assert log.propensity is not None
    level = np.rint(-3 * np.log(np.clip(log.propensity, 1e-4, 1))).astype(np.int64)
    return Tally.of((log.step, cells.pair, level, cells.reward_class, cells.outcome))


@cached
def logger_memory_p(sample: Sample) -> float:
    """Return the p-value that the logger's action ignores the step before, given the observation."""
    tally = sample.sum_over_parts(_actions_by_past)
    (step, state, before, reward, action), counts = tally.keys, tally.counts
    by_step = independence_p(state, step, action, counts) < LEVEL
    return independence_p(combine(step * by_step, state), combine(before, reward), action, counts)


def _actions_by_past(part: Sample) -> Tally:
    cells, later = part.cells, np.flatnonzero(part.log.step)
    past = (cells.pair[later - 1], cells.reward_class[later - 1])
    return Tally.of((part.log.step[later], cells.state[later], *past, cells.action[later]))
