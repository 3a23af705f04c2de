"""Is the observation the whole state?"""

from dataclasses import replace
from typing import Any

import numpy as np

from opegym_core.arrays import FloatArray
from opegym_evaluators.data import (
    CLEARLY,
    LEVEL,
    STRICT,
    UNKNOWN,
    Batch,
    CountTable,
    Estimand,
    cached_on_population,
    combine,
    dependence,
    examples,
)
from opegym_evaluators.data.correlation import Correlation, clearest
from opegym_evaluators.nuisance.counted import steps_agree
from opegym_evaluators.nuisance.logger import propensities_follow_the_log
from opegym_evaluators.nuisance.propensities import has_true_propensities
from opegym_evaluators.options import TOTAL
from opegym_evaluators.premises.habits import is_more_than_habit, remembers_further, seldom_strays
from opegym_evaluators.premises.partial import (
    TOO_FEW_ROWS,
    errors_on_the_past,
    late_reward,
    outcomes_on_the_past,
)
from opegym_evaluators.premises.past import (
    cause,
    errors_by_past,
    is_late_effect,
    late_effect,
    outcome_deviation,
    outcomes_by_past,
)
from opegym_evaluators.premises.private_information import logger_remembers
from opegym_evaluators.results import BiasBound, Finding, passed, tested, untested

FAINT = 0.045  # A smaller correlation only widens the interval.
_ATTENUATION = 1.5  # The past shows only part of a hidden state, and so only part of its effect.
WHOLE_STATE = "The observation is the whole state."
LATE_EFFECTS = "If actions take effect late, add the past that matters to the state with history=."
#: The diagnostic in which a failed check suggests a `history=`.
PAST_THAT_MATTERS = "past_that_matters"
_BY_TOTAL = Correlation(signal="action", lags=(1, None))
_HINTED = "The log hints that actions take effect late, and the interval allows for that."
_MASKED = (
    "The logger acts on something that lasts, and the log cannot show whether that also moves the "
    "outcomes. Record the propensities, or add what the logger saw to the observation."
)


@cached_on_population
def check_hidden_state(data: Batch) -> Finding:
    """Return the check that the past says nothing of what happens next, given the present."""
    if data.longest == 1:
        return passed("hidden-state", "Episodes of one step have no past.")
    if not data.discrete:
        found = outcomes_on_the_past(data)
        if not found.ran:
            return untested("hidden-state", TOO_FEW_ROWS)
        return follows_the_past(found)

    sharp, saw_only_the_log = outcomes_by_past(data), propensities_follow_the_log(data)
    found = clearest([sharp, _on_the_step_before(data)])
    bias = _ATTENUATION * sharp.size * outcome_deviation(data) * data.steps / data.episodes
    p_value = found.p_value
    if p_value < LEVEL:
        # A faint echo of a state that the logger acts on may be all that shows of a large bias.
        if found.size < FAINT and (saw_only_the_log or not logger_remembers(data)):
            return _widened(p_value, bias, "The past faintly predicts what happens next.")
        return _tested(p_value, True, sharp if sharp.matters else found)
    if not sharp.ran:
        reason = "Too few observations recur to compare their pasts. Collect more episodes."
        return untested("hidden-state", reason)
    if not has_true_propensities(data) and _action_may_tell_the_state(data):
        return untested("hidden-state", _MASKED)
    if not saw_only_the_log and remembers_further(data):
        sign = "The logger acts on something that lasts, with no sign that it affects the outcomes."
        return _widened(p_value, bias, sign)
    return _tested(p_value, False)


def acts_late(data: Batch) -> bool:
    """Return whether an earlier action matters, but neither the step before nor the logger's memory does."""
    is_late = is_late_effect(outcomes_by_past(data))
    return is_late and _on_the_step_before(data).p_value >= CLEARLY and not logger_remembers(data)


def for_target(estimand: Estimand, finding: Finding, errors: FloatArray | None = None) -> Finding:
    """Return the check for a model of the state, with room for a late effect that the log hints at.

    `errors` are those of the model's rewards, if it is not the counted model or a regression.
    """
    data = estimand.data
    if finding.outcome != "passed" or data.longest == 1 or data.info.action_space.counts is None:
        return finding
    rows = data.thinned_rows
    taken, errors = estimand.target.taken[rows], None if errors is None else errors[rows]
    shift = (late_effect if data.discrete else late_reward)(
        data.thinned, taken, estimand.gamma, errors
    )
    bound = BiasBound(*np.maximum(finding.bias_bound, shift.bias_bound).tolist())
    if shift.is_clear:
        return _tested(shift.p_value, True, _BY_TOTAL)
    assumes = (*finding.assumes, *[_HINTED] * any(shift.bias_bound))
    return replace(finding, bias_bound=bound, assumes=assumes)


def check_errors(data: Batch, errors: FloatArray, advice: str, *, of_belief: bool) -> Finding:
    """Return the check that the past says nothing of a model's standardised errors, by (row, column).

    Those `of_belief` read the next row, so they are no part of its past. Their fit has passed other
    tests of the past, so this one is strict.
    """
    errors, data = errors[data.thinned_rows], data.thinned
    found = (
        errors_by_past(data, errors)
        if data.discrete
        else errors_on_the_past(data, errors, not of_belief)
    )
    fails = (found.p_value < STRICT and found.size > FAINT) if of_belief else found.matters
    return tested(
        "hidden-state",
        found.p_value,
        fails=fails,
        diagnostics=_suggested(found) if fails and not of_belief else {},
        message=f"The past predicts the model's errors (p = {found.p_value:.2g}), so its state is not "
        f"the whole state. {advice}",
    )


def _action_may_tell_the_state(data: Batch) -> bool:
    """Return whether the action may give the hidden state away, and leave the past nothing to add.

    The test then passes however large the bias. Its power comes from rows on which the logger
    strayed, and two steps cannot tell those from rows on which the state changed.
    """
    return is_more_than_habit(data) and (data.longest < 3 or seldom_strays(data))


def follows_the_past(found: Correlation) -> Finding:
    """Return the check for a correlation with a window of the past."""
    return _tested(found.p_value, found.matters, found)


def _tested(p_value: float, fails: bool, sign: Correlation = _BY_TOTAL) -> Finding:
    return tested(
        "hidden-state",
        p_value,
        fails=fails,
        message=f"What happens next follows {cause(sign)}, so the observation is not the whole "
        f"state (p = {p_value:.2g}), and an estimate that takes it for that may be far off with "
        f"any amount of data. {LATE_EFFECTS} Otherwise try 'latent', or record the propensities.",
        diagnostics={"hidden_state_p": p_value} | (_suggested(sign) if fails else {}),
    )


def _suggested(sign: Correlation) -> dict[str, Any]:
    """Return the diagnostic with the history that would hold what a correlation is with."""
    reach = sign.lags[1] or TOTAL
    names = [sign.signal] if sign.signal else ["observation", "action"]
    return {PAST_THAT_MATTERS: dict.fromkeys(names, reach)}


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


@cached_on_population
def _on_the_step_before(data: Batch) -> Correlation:
    """Return Pearson's test of the step before, which sees forms of dependence that correlations miss."""
    cells, log = data.cells, data.log
    one_of_each_unit = np.isin(log.episode, examples(data.clusters.of_episodes))  # It counts rows.
    later = np.flatnonzero(log.step * one_of_each_unit)
    step = log.step[later] * (not steps_agree(data))
    pairs = (cells.pair[later], cells.pair[later - 1])
    table = CountTable.of((step, *pairs, cells.reward_class[later], cells.outcome[later]))
    step, pair, before, reward, outcome = table.keys
    present = combine(outcome == UNKNOWN, step, pair)
    p_value, excess = dependence(present, before, combine(reward, outcome), table.counts)
    return Correlation(p_value, max(excess, 0) ** 0.5)
