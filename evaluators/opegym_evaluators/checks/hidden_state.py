"""Is the observation the whole state?"""

import numpy as np
from scipy.special import chdtrc

from opegym_core.arrays import FloatArray, totals
from opegym_evaluators.fits.pooling import steps_agree
from opegym_evaluators.results import Finding, passed, tested, untested
from opegym_evaluators.sample import (
    LEVEL,
    UNKNOWN,
    Sample,
    Tally,
    Visits,
    cached,
    combine,
    count_visits,
    entries,
    independence_p,
)


def check_hidden_state(sample: Sample) -> Finding:
    if sample.census.longest == 1:
        return passed("hidden-state", "Episodes of one step have no past.")
    if not sample.discrete:
        return untested("hidden-state", "The test needs discrete observations and actions.")
    p_value = hidden_state_p(sample)
    return tested(
        "hidden-state",
        p_value,
        fails=p_value < LEVEL,
        message="The step before predicts what happens next, so the observation is not the whole "
        f"state (p = {p_value:.2g}), and this estimate may be far off with "
        "any amount of data. Try 'latent', or record the logger's propensities.",
        diagnostics={"hidden_state_p": p_value},
    )


@cached
def hidden_state_p(sample: Sample) -> float:
    """Return the p-value that reward and next state ignore the step before, given the present."""
    if sample.census.longest == 1:
        return 1.0
    tally = sample.sum_over_parts(_outcomes_by_past, steps_agree(sample))
    step, pair, before, reward, outcome = tally.keys
    present = combine(outcome == UNKNOWN, step, pair)
    broad = independence_p(present, before, combine(reward, outcome), tally.counts)
    return min(1.0, 2 * broad, 2 * _reward_echo_p(sample))


def _outcomes_by_past(part: Sample, pooled: bool) -> Tally:
    cells, later = part.cells, np.flatnonzero(part.log.step)
    step = part.log.step[later] * (not pooled)
    pairs = (cells.pair[later], cells.pair[later - 1])
    return Tally.of((step, *pairs, cells.reward_class[later], cells.outcome[later]))


def _reward_echo_p(sample: Sample) -> float:
    """Test whether a surprising reward or action foretells the next reward's surprise.

    The broad test spreads its power over thousands of degrees of freedom, and this one has few.
    """
    visits = count_visits(sample)
    usual_past = sample.sum_over_parts(_past_surprises, visits) / visits.rows
    sums, squares, fourths = sample.sum_over_parts(_echoes, visits, usual_past)
    # Sums that a few rows dominate are far from normal.
    steady = squares**2 > 20 * fourths
    statistic = (sums[steady] ** 2 / squares[steady]).sum()
    return float(chdtrc(steady.sum(), statistic)) if steady.any() else 1.0


def _surprises(part: Sample, visits: Visits) -> tuple[FloatArray, FloatArray]:
    """Return how far each row's reward and action are from what is usual there."""
    entry = entries(part, visits)
    reward = part.log.reward - (visits.rewards / visits.rows)[entry]
    reward[np.abs(reward) < 1e-9 * np.abs(part.census.rewards).max()] = 0
    usual_action = visits.in_situation(visits.rows * visits.action) / visits.in_situation(
        visits.rows
    )
    return reward, (visits.action - usual_action)[entry]


def _past_surprises(part: Sample, visits: Visits) -> FloatArray:
    later = np.flatnonzero(part.log.step)
    entry, size = entries(part, visits)[later], len(visits.rows)
    return np.array([totals(entry, x[later - 1], size) for x in _surprises(part, visits)])


def _echoes(part: Sample, visits: Visits, usual_past: FloatArray) -> tuple[FloatArray, ...]:
    """Return the sums of the products of surprises, their squares and their fourth powers."""
    cells, later = part.cells, np.flatnonzero(part.log.step)
    entry, surprises = entries(part, visits)[later], np.array(_surprises(part, visits))
    actions = cells.action[later - 1] * cells.actions + cells.action[later]
    group = actions if cells.actions <= 4 else 0 * actions
    terms = surprises[0, later] * (surprises[:, later - 1] - usual_past[:, entry])
    # Each surprise is measured from a mean that includes it, which hides some of its variance.
    squares = terms * terms * visits.rows[entry] / np.maximum(visits.rows[entry] - 1, 1)
    powers = (terms, squares, squares * squares)
    return tuple(np.array([totals(group, row, 16) for row in power]) for power in powers)
