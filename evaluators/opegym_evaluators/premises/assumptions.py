"""The assumptions that several methods share. Each is a function that makes the checks for it.

A `Method` lists its assumptions, and the runner calls them.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from opegym_core.data import spaces
from opegym_core.errors import NotApplicableError
from opegym_core.policies.base import Policy
from opegym_evaluators.data import Batch, Estimand
from opegym_evaluators.data.choices import target_choices
from opegym_evaluators.data.excerpt import check_on_excerpt, excerpt, on_excerpt
from opegym_evaluators.nuisance.densities import fitted_densities
from opegym_evaluators.nuisance.fitted_logger import batches
from opegym_evaluators.nuisance.pooling import pools_steps
from opegym_evaluators.nuisance.propensities import (
    Fitted,
    fit_propensities,
    in_part,
    propensity_source,
)
from opegym_evaluators.nuisance.recorded import has_true_propensities
from opegym_evaluators.premises.changing_dynamics import check_changing_dynamics
from opegym_evaluators.premises.drift import check_drift
from opegym_evaluators.premises.episodes import check_episode_count
from opegym_evaluators.premises.hidden_state import check_hidden_state
from opegym_evaluators.premises.private_information import (
    NO_CONFOUNDER,
    check_logger_memory,
    check_private_information,
    logger_memory_p,
)
from opegym_evaluators.premises.propensities import check_calibration, check_recorded
from opegym_evaluators.results import Finding, Score, assumed, passed, untested

Assumption = Callable[[Estimand, Score], Iterable[Finding]]
_NO_HINT = 0.1
_NO_ROBUST_ESTIMATE = (
    "The target is known only at the logged actions, so no outcome model can correct an error in "
    "fitted propensities. Give the whole policy, or record the propensities."
)


def check_log(data: Batch) -> list[Finding]:
    """Make the checks that need no target."""
    checks = [check_episode_count, check_hidden_state, check_changing_dynamics, check_drift]
    checks += [check_private_information] + [check_recorded] * bool(data.summary.known_propensities)
    return [check(data) for check in checks]


def no_confounding(estimand: Estimand, score: Score) -> Iterator[Finding]:
    """The observation is all that the logger saw."""
    yield check_hidden_state(estimand.data)
    yield check_private_information(estimand.data)


def observed_state(estimand: Estimand, score: Score) -> Iterator[Finding]:
    """The observation is the whole state, so that its dynamics can be modelled."""
    if estimand.data.summary.longest > 1:
        yield replace(
            check_hidden_state(estimand.data), assumes=("The observation is the whole state.",)
        )


def constant_dynamics(estimand: Estimand, score: Score) -> Iterator[Finding]:
    """If steps are pooled, they have the same rewards and transitions."""
    if estimand.data.summary.longest > 1 and pools_steps(estimand):
        yield check_changing_dynamics(estimand.data)


def fixed_logger(estimand: Estimand, score: Score) -> Iterator[Finding]:
    """The logger did not learn, so the episodes are independent."""
    yield check_drift(estimand.data)


def true_propensities(estimand: Estimand, score: Score) -> Iterator[Finding]:
    """The recorded propensities are the probabilities that the logger really used."""
    yield check_recorded(estimand.data)


def known_propensities(estimand: Estimand, score: Score) -> Iterator[Finding]:
    """The propensities are the logger's. Estimated ones are only if it was fixed and saw no more."""
    data, source = estimand.data, propensity_source(estimand)
    if source == "recorded":
        yield check_recorded(data)
        return
    fitted, continuous = source == "fitted", data.info.action_space.counts is None
    if fitted and continuous:
        yield check_calibration(data, *fitted_densities(data, estimand.options).in_bands())
    elif fitted:
        yield check_on_excerpt("miscalibrated-propensities", data, partial(_calibrated, estimand))
    if fitted and not _has_robust_estimate(on_excerpt(estimand)):
        yield untested("miscalibrated-propensities", _NO_ROBUST_ESTIMATE)
    if data.discrete or not has_true_propensities(data):
        yield check_private_information(data)
    else:
        yield assumed("logger-saw-more", NO_CONFOUNDER)
    if data.summary.longest > 1:
        yield check_logger_memory(data)
        # A hidden state is harmless if the logger clearly did not act on it.
        if logger_memory_p(data) < _NO_HINT:
            yield check_hidden_state(data)
    if fitted and not continuous and batches(excerpt(data)) is not None:
        yield passed("adaptive-log", "The propensities are fitted for each version of the logger.")
    else:
        yield check_drift(data)


def _calibrated(estimand: Estimand, rows: Batch) -> Finding:
    logger = in_part(rows, fit_propensities(estimand))
    assert isinstance(logger, Fitted)
    action = spaces.to_index(rows.info.action_space, rows.log.action)
    return check_calibration(rows, logger.probabilities, action)


def _has_robust_estimate(estimand: Estimand) -> bool:
    """A target with one action on each row needs only the outcomes of the rows that took it."""
    if isinstance(estimand.target.policy, Policy) or np.isin(estimand.target.taken, (0, 1)).all():
        return True
    try:
        target_choices(estimand)
    except NotApplicableError:
        return False
    return True
