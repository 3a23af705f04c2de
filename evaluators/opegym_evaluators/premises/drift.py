"""Does the logger change along the log, or the dynamics with the step?"""

import numpy as np

from opegym_core.data.log import COUNTED
from opegym_core.files.reading.survey import UNORDERED
from opegym_evaluators.data import (
    LEVEL,
    Batch,
    CountTable,
    cached,
    cached_on_population,
    combine,
    independence_p,
)
from opegym_evaluators.nuisance.counted import homogeneity_p, steps_agree
from opegym_evaluators.nuisance.logger import policy_is_constant
from opegym_evaluators.nuisance.propensities import has_true_propensities
from opegym_evaluators.premises.independence import FEWEST_EPISODES
from opegym_evaluators.premises.influence import first_actions
from opegym_evaluators.premises.partial import TOO_FEW_ROWS, actions_on_time
from opegym_evaluators.results import Finding, assumed, passed, tested, untested

_LEVEL_WITH_VERSIONS = 0.1  # Versions that only rise already suggest a learner.
_CHANGED = (
    "The logger changed as it went, and a learner abandons what looked unlucky, so this interval "
    "may be too narrow."
)
_FOR_LEARNERS = "Use 'adaptive' or 'certified'."
_FOR_FEATURES = "Record its propensities or its policy_version."
_IF_SORTED = "If the rows are not in order of time, say so with ordered=False."
_NOT_SORTED = (
    "A scan cannot put the rows in order of time. Sort the files, or open the log with read_log. If "
    "their order means nothing, say so with ordered=False."
)
SAME_EVERY_STEP = "The dynamics are the same at every step."
_FIXED = "The logger did not learn as it went."


@cached_on_population
def check_drift(data: Batch) -> Finding:
    """Return the check that the logger did not learn. Loggers that take turns have versions too."""
    version = data.log.policy_version
    versioned = version is not None and version.min() < version.max()
    advice = [
        _FOR_LEARNERS if data.discrete else _FOR_FEATURES,
        *[_IF_SORTED] * data.info.from_table,
    ]
    message = " ".join([_CHANGED, *advice])
    if policy_is_constant(data):
        return passed("adaptive-log", "The recorded propensities never change.")
    if (unordered := unknown_order(data, "adaptive-log", _FIXED)) is not None:
        # These are the marks of a training run, whose shuffled episodes would hide the learner.
        is_a_run = data.discrete and (data.longest > 1 or has_true_propensities(data))
        is_a_run &= COUNTED not in data.info.notes
        hidden = versioned or unordered.testable or is_a_run
        return tested("adaptive-log", None, fails=True, message=message) if hidden else unordered
    if not versioned and is_sorted_by_arm(data):
        return assumed("adaptive-log", f"{_FIXED} The rows are sorted by their action.")
    if not data.discrete or data.clusters.declared is not None:  # Counts ignore units.
        found = actions_on_time(data)
        if not found.ran:
            return untested("adaptive-log", TOO_FEW_ROWS)
        fails = found.matters or (versioned and found.p_value < _LEVEL_WITH_VERSIONS)
        return tested("adaptive-log", found.p_value, fails=fails, message=message)
    never_returns = version is not None and (np.diff(version[data.log.first_rows]) >= 0).all()
    level = _LEVEL_WITH_VERSIONS if versioned and never_returns else LEVEL
    return tested("adaptive-log", drift_p(data), fails=drift_p(data) < level, message=message)


def unknown_order(data: Batch, code: str, assumption: str) -> Finding | None:
    """Return what stands in for a check along the log, if its episodes are not in order of time."""
    if UNORDERED in data.info.notes:
        return untested(code, _NOT_SORTED)
    if not data.info.ordered:
        return assumed(code, f"{assumption} The rows are in no order of time that could show that.")
    return None


@cached
def is_sorted_by_arm(data: Batch) -> bool:
    """Return whether a table lists the episodes of one first action after those of another."""
    if not data.info.from_table:
        return False
    action = first_actions(data.glimpse.log)
    sizes, changes = np.bincount(action), np.count_nonzero(np.diff(action))
    # A learner tries each action only briefly before it settles on one.
    return bool(0 < changes == len(sizes) - 1 and sizes.min() >= FEWEST_EPISODES)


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
        return untested("changing-dynamics", "With features, 'drl' makes it for its own regressor.")
    return changing_dynamics(homogeneity_p(data), fails=not steps_agree(data))
