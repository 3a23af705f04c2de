"""Does anything change: the logger or the rewards along the log, or the dynamics with the step?"""

from collections.abc import Iterator

import numpy as np

from opegym_core.arrays import ratio, totals
from opegym_core.data import spaces
from opegym_core.files.scanning.survey import UNORDERED
from opegym_evaluators.data import (
    LEVEL,
    Batch,
    CountTable,
    Estimand,
    cached_on_population,
    combine,
    independence_p,
)
from opegym_evaluators.nuisance.counted import homogeneity_p, steps_agree
from opegym_evaluators.nuisance.logger import policy_is_constant
from opegym_evaluators.premises.partial import TOO_FEW_ROWS, actions_on_time, rewards_on_time
from opegym_evaluators.results import Finding, Score, passed, tested, untested

_LEVEL_WITH_VERSIONS = 0.1  # Versions that only rise already suggest a learner.
_CHANGED = (
    "The logger changed as it went, and a learner abandons what looked unlucky, so this interval "
    "may be too narrow."
)
_FOR_LEARNERS = "Use 'adaptive' or 'certified'."
_FOR_FEATURES = (
    "Record its propensities or its policy_version. If the rows were sorted by something else, "
    "put them back in order of time."
)
_NOT_SORTED = (
    "A scan cannot put the rows in order of time. Sort the files, or open the log with read_log. If "
    "their order means nothing, say so with ordered=False."
)
SAME_EVERY_STEP = "The dynamics are the same at every step."
_MOST_ROWS, _ACTION_CLASSES, _PERIODS = 50_000, 4, 5
_HINT = 3.0  # Standard errors. The full test is slow, and is made only after such a hint.
_LEVEL = 1e-3
_TOLERABLE = 0.1  # Of an action's mean reward. A large log shows every weekend.


@cached_on_population
def check_drift(data: Batch) -> Finding:
    """Return the check. Loggers that take turns have several versions, but did not learn."""
    version = data.log.policy_version
    versioned = version is not None and version.min() < version.max()
    message = f"{_CHANGED} {_FOR_LEARNERS if data.discrete else _FOR_FEATURES}"
    if policy_is_constant(data):
        return passed("adaptive-log", "The recorded propensities never change.")
    if not data.info.ordered:
        return tested("adaptive-log", None, fails=True, message=message)
    if not data.discrete or data.clusters.declared is not None:  # Counts ignore units.
        found = actions_on_time(data)
        if not found.ran:
            return untested("adaptive-log", TOO_FEW_ROWS)
        fails = found.matters or (versioned and found.p_value < _LEVEL_WITH_VERSIONS)
        return tested("adaptive-log", found.p_value, fails=fails, message=message)
    never_returns = version is not None and (np.diff(version[data.log.first_rows]) >= 0).all()
    level = _LEVEL_WITH_VERSIONS if versioned and never_returns else LEVEL
    return tested("adaptive-log", drift_p(data), fails=drift_p(data) < level, message=message)


def logger_adapts(data: Batch) -> bool:
    return check_drift(data).outcome == "failed"


@cached_on_population
def drift_p(data: Batch) -> float:
    """Return the p-value that the logger's actions ignore how far into the log an episode comes."""
    # Learners change fastest at first, so the early periods are short.
    edges = np.array([1, 4, 16, 32, 48]) / 64 * data.episodes
    period = np.searchsorted(edges, data.log.episode, side="right")
    table = CountTable.of((data.log.step, data.cells.state, period, data.cells.action))
    step, state, period, action = table.keys
    return independence_p(combine(step, state), period, action, table.counts)


def changing_dynamics(p_value: float, fails: bool, advice: str = "Use pool=False.") -> Finding:
    message = (
        "Rewards or transitions change with the step, perhaps through a hidden state, so pooling "
        f"the steps is wrong. {advice}"
    )
    return tested(
        "changing-dynamics", p_value, fails=fails, message=message, assumes=(SAME_EVERY_STEP,)
    )


def check_changing_dynamics(data: Batch) -> Finding:
    if data.longest == 1:
        return passed("changing-dynamics", "Episodes have one step.")
    if not data.finite:
        return untested("changing-dynamics", "With features, 'fqe' makes it for its own regressor.")
    return changing_dynamics(homogeneity_p(data), fails=not steps_agree(data))


def check_environment(estimand: Estimand, score: Score) -> Iterator[Finding]:
    """Yield the check that the environment stays the same along the log."""
    data = estimand.data
    if data.info.from_table and data.longest == 1:
        if data.info.ordered:
            yield check_reward_drift(data)
        elif UNORDERED in data.info.notes:
            yield untested("reward-drift", _NOT_SORTED)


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
    """Return the first or last period's largest gap from the whole, among a few classes of action.

    It is in standard errors, and then as a share of the mean.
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
