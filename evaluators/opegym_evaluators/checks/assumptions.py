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
from opegym_evaluators.checks.changing_dynamics import check_changing_dynamics
from opegym_evaluators.checks.drift import check_drift
from opegym_evaluators.checks.episodes import check_episode_count
from opegym_evaluators.checks.hidden_state import check_hidden_state
from opegym_evaluators.checks.private_information import (
    NO_CONFOUNDER,
    check_logger_memory,
    check_private_information,
    logger_memory_p,
)
from opegym_evaluators.checks.propensities import check_calibration, check_recorded
from opegym_evaluators.fits.densities import fitted_densities
from opegym_evaluators.fits.fitted_logger import batches
from opegym_evaluators.fits.pooling import pools_steps
from opegym_evaluators.fits.propensities import Fitted, fit_propensities, in_part, propensity_source
from opegym_evaluators.fits.recorded import has_true_propensities
from opegym_evaluators.results import Finding, Score, assumed, passed, untested
from opegym_evaluators.sample import Question, Sample
from opegym_evaluators.sample.choices import target_choices
from opegym_evaluators.sample.excerpt import check_on_excerpt, excerpt, on_excerpt

Assumption = Callable[[Question, Score], Iterable[Finding]]
_NO_HINT = 0.1
_NO_ROBUST_ESTIMATE = (
    "The target is known only at the logged actions, so no outcome model can correct an error in "
    "fitted propensities. Give the whole policy, or record the propensities."
)


def check_log(sample: Sample) -> list[Finding]:
    """Make the checks that need no target."""
    checks = [check_episode_count, check_hidden_state, check_changing_dynamics, check_drift]
    checks += [check_private_information] + [check_recorded] * bool(
        sample.census.known_propensities
    )
    return [check(sample) for check in checks]


def no_confounding(question: Question, score: Score) -> Iterator[Finding]:
    """The observation is all that the logger saw."""
    yield check_hidden_state(question.sample)
    yield check_private_information(question.sample)


def observed_state(question: Question, score: Score) -> Iterator[Finding]:
    """The observation is the whole state, so that its dynamics can be modelled."""
    if question.sample.census.longest > 1:
        yield replace(
            check_hidden_state(question.sample), assumes=("The observation is the whole state.",)
        )


def constant_dynamics(question: Question, score: Score) -> Iterator[Finding]:
    """If steps are pooled, they have the same rewards and transitions."""
    if question.sample.census.longest > 1 and pools_steps(question):
        yield check_changing_dynamics(question.sample)


def fixed_logger(question: Question, score: Score) -> Iterator[Finding]:
    """The logger did not learn, so the episodes are independent."""
    yield check_drift(question.sample)


def true_propensities(question: Question, score: Score) -> Iterator[Finding]:
    """The recorded propensities are the probabilities that the logger really used."""
    yield check_recorded(question.sample)


def known_propensities(question: Question, score: Score) -> Iterator[Finding]:
    """The propensities are the logger's. Estimated ones are only if it was fixed and saw no more."""
    sample, source = question.sample, propensity_source(question)
    if source == "recorded":
        yield check_recorded(sample)
        return
    fitted, continuous = source == "fitted", sample.info.action_space.counts is None
    if fitted and continuous:
        yield check_calibration(sample, *fitted_densities(sample, question.options).in_bands())
    elif fitted:
        yield check_on_excerpt("miscalibrated-propensities", sample, partial(_calibrated, question))
    if fitted and not _has_robust_estimate(on_excerpt(question)):
        yield untested("miscalibrated-propensities", _NO_ROBUST_ESTIMATE)
    if sample.discrete or not has_true_propensities(sample):
        yield check_private_information(sample)
    else:
        yield assumed("logger-saw-more", NO_CONFOUNDER)
    if sample.census.longest > 1:
        yield check_logger_memory(sample)
        # A hidden state is harmless if the logger clearly did not act on it.
        if logger_memory_p(sample) < _NO_HINT:
            yield check_hidden_state(sample)
    if fitted and not continuous and batches(excerpt(sample)) is not None:
        yield passed("adaptive-log", "The propensities are fitted for each version of the logger.")
    else:
        yield check_drift(sample)


def _calibrated(question: Question, rows: Sample) -> Finding:
    logger = in_part(rows, fit_propensities(question))
    assert isinstance(logger, Fitted)
    action = spaces.to_index(rows.info.action_space, rows.log.action)
    return check_calibration(rows, logger.probabilities, action)


def _has_robust_estimate(question: Question) -> bool:
    """A target with one action on each row needs only the outcomes of the rows that took it."""
    if isinstance(question.target.policy, Policy) or np.isin(question.target.taken, (0, 1)).all():
        return True
    try:
        target_choices(question)
    except NotApplicableError:
        return False
    return True
