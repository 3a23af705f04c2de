"""Is the observation the whole state?"""

import numpy as np

from opegym_evaluators.data import (
    LEVEL,
    UNKNOWN,
    Batch,
    CountTable,
    cached_on_population,
    combine,
    dependence,
)
from opegym_evaluators.nuisance.counted import steps_agree
from opegym_evaluators.nuisance.logger import propensities_follow_the_log
from opegym_evaluators.nuisance.propensities import has_true_propensities
from opegym_evaluators.premises.autocorrelation import residual_autocorrelation
from opegym_evaluators.premises.habits import is_more_than_habit, remembers_further, seldom_strays
from opegym_evaluators.premises.partial import TOO_FEW_ROWS, outcomes_on_the_past
from opegym_evaluators.premises.private_information import logger_remembers
from opegym_evaluators.results import BiasBound, Finding, passed, tested, untested

# With fewer rows to compare, a fault that moves the answer would pass unseen.
_FEWEST_COMPARISONS, _LEAST_COMPARED_SHARE = 20, 0.1
# A departure is tiny below these: Pearson's X² for each row, and a share of the rewards' range.
_TINY_DEPENDENCE, _TINY_COVARIANCE = 0.002, 0.005
_ATTENUATION = 1.5  # The past shows only part of a hidden state, and so only part of its effect.
_MASKED = (
    "The logger acts on something that lasts, and the log cannot show whether that also moves the "
    "outcomes. Record the propensities, or add what the logger saw to the observation."
)


@cached_on_population
def check_hidden_state(data: Batch) -> Finding:
    if data.longest == 1:
        return passed("hidden-state", "Episodes of one step have no past.")
    if not data.discrete:
        found = outcomes_on_the_past(data)
        if not found.ran:
            return untested("hidden-state", TOO_FEW_ROWS)
        return _tested(found.p_value, found.matters)

    table, sharp = _outcomes_by_past(data, steps_agree(data)), residual_autocorrelation(data)
    step, pair, before, reward, outcome = table.keys
    present = combine(outcome == UNKNOWN, step, pair)
    broad = dependence(present, before, combine(reward, outcome), table.counts)
    p_value = min(1.0, 3 * broad.p_value, 1.5 * sharp.p_value)
    bias = _ATTENUATION * sharp.size * data.steps / data.episodes
    saw_only_the_log = propensities_follow_the_log(data)
    if p_value < LEVEL:
        tiny = broad.size < _TINY_DEPENDENCE and sharp.size < _TINY_COVARIANCE * np.ptp(
            data.summary.rewards
        )
        # A faint echo of a state that the logger acts on may be all that shows of a large bias.
        if tiny and (saw_only_the_log or not logger_remembers(data)):
            return _widened(p_value, bias, "The step before faintly predicts what happens next.")
        return _tested(p_value, True)
    later_rows = data.steps - data.episodes
    if sharp.comparisons < max(_FEWEST_COMPARISONS, _LEAST_COMPARED_SHARE * later_rows):
        reason = "Too few observations recur to compare their pasts. Collect more episodes."
        return untested("hidden-state", reason)
    if not has_true_propensities(data) and _action_may_tell_the_state(data):
        return untested("hidden-state", _MASKED)
    if not saw_only_the_log and remembers_further(data):
        sign = "The logger acts on something that lasts, with no sign that it affects the outcomes."
        return _widened(p_value, bias, sign)
    return _tested(p_value, False)


def _action_may_tell_the_state(data: Batch) -> bool:
    """Return whether the action may give the hidden state away, and leave the past nothing to add.

    The test then passes however large the bias. Its power comes from rows on which the logger
    strayed, and two steps cannot tell those from rows on which the state changed.
    """
    return is_more_than_habit(data) and (data.longest < 3 or seldom_strays(data))


def _tested(p_value: float, fails: bool) -> Finding:
    return tested(
        "hidden-state",
        p_value,
        fails=fails,
        message="The step before predicts what happens next, so the observation is not the whole "
        f"state (p = {p_value:.2g}), and an estimate that takes it for that may be far off with "
        "any amount of data. Try 'latent', or record the logger's propensities.",
        diagnostics={"hidden_state_p": p_value},
    )


def _widened(p_value: float, bias: float, sign: str) -> Finding:
    return tested(
        "hidden-state",
        p_value,
        fails=False,
        notable=True,
        message=f"{sign} The interval allows for an effect of the size that the log leaves open.",
        bias_bound=BiasBound(bias, bias),
        diagnostics={"hidden_state_p": p_value},
    )


def _outcomes_by_past(data: Batch, pooled: bool) -> CountTable:
    cells, later = data.cells, np.flatnonzero(data.log.step)
    step = data.log.step[later] * (not pooled)
    pairs = (cells.pair[later], cells.pair[later - 1])
    return CountTable.of((step, *pairs, cells.reward_class[later], cells.outcome[later]))
