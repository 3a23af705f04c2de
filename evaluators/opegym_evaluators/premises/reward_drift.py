"""Do a one-step table's rewards change as it goes, as they do when recent ones have not arrived?"""

import numpy as np

from opegym_core.arrays import ratio, totals
from opegym_core.data import spaces
from opegym_evaluators.data import Batch, cached_on_population
from opegym_evaluators.premises.partial import rewards_on_time
from opegym_evaluators.results import Finding, tested

_MOST_ROWS, _ACTION_CLASSES, _PERIODS = 50_000, 4, 5
_HINT = 3.0  # Standard errors. The full test is slow, and is made only after such a hint.
_LEVEL = 1e-3
_TOLERABLE = 0.1  # Of an action's mean reward. A large log shows every weekend.


@cached_on_population
def check_reward_drift(data: Batch) -> Finding:
    score, change = _clearest_change(data)
    drifts = score > _HINT and rewards_on_time(data).p_value < _LEVEL
    return tested(
        "reward-drift",
        score,
        fails=drifts and change > _TOLERABLE,
        notable=drifts,
        message="The same action earns more, or less, as the log goes on, so its average may not "
        "be today's value. If recent outcomes have not all arrived, leave those rows' rewards empty "
        "and read the log with pending=True. If the rows are not in order of time, name their "
        "column of dates with step=, or say that there is none with ordered=False.",
    )


def _clearest_change(data: Batch) -> tuple[float, float]:
    """Compare the first and last periods with the whole, for a few classes of action.

    Return the largest gap in standard errors, and that gap as a share of the mean.
    """
    log, actions = data.log, data.info.action_space
    rows = np.arange(0, log.steps, 1 + log.steps // _MOST_ROWS)
    if log.pending is not None:
        rows = rows[~log.pending[rows]]
    group = np.zeros_like(rows)
    if spaces.is_finite(actions):
        group = spaces.to_index(actions, log.action[rows]) % _ACTION_CLASSES
    reward, sizes = log.reward[rows], np.bincount(group)
    means = ratio(totals(group, reward, 0), sizes)
    deviations = reward - means[group]
    variances = ratio(totals(group, deviations**2, 0), sizes)
    count, found = len(rows) // _PERIODS, [(0.0, 0.0)]
    for period in (slice(count), slice(len(rows) - count, None)):
        seen = np.bincount(group[period], minlength=len(sizes))
        gaps = np.abs(ratio(totals(group[period], deviations[period], len(sizes)), seen))
        scores = ratio(gaps * np.sqrt(seen), np.sqrt(variances * (1 - 1 / _PERIODS)))
        found += zip(scores, gaps / np.maximum(np.abs(means), 1e-300), strict=True)
    return max(found)
