"""Did the logger learn as it went?"""

import numpy as np

from opegym_evaluators.data import (
    LEVEL,
    Batch,
    CountTable,
    cached_on_population,
    combine,
    independence_p,
)
from opegym_evaluators.nuisance.logger import policy_is_constant
from opegym_evaluators.premises.partial import TOO_FEW_ROWS, actions_on_time
from opegym_evaluators.results import Finding, passed, tested, untested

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
