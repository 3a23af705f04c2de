"""What it means for a weighted estimate that its models were fitted on an excerpt of the shards."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy.special import stdtrit

from opegym_evaluators.estimators.weighted_sums import Scheme
from opegym_evaluators.fits.propensities import Fitted, Forecast
from opegym_evaluators.fits.q_functions import fit_q_function
from opegym_evaluators.fits.sampled_q import SampledBackups, SampledOutcomes
from opegym_evaluators.results import Allowance, Score
from opegym_evaluators.sample import Question
from opegym_evaluators.sample.excerpt import on_excerpt


def allowing_for_excerpt(
    question: Question, scheme: Scheme, score: Score, rescore: Callable[..., Score]
) -> Score:
    """Say that they were. Any Q is valid, but a fitted logger's error needs room."""
    logger = scheme.propensities
    has_sampled_q = isinstance(scheme.q_function, SampledBackups | SampledOutcomes)
    if not (has_sampled_q or isinstance(logger, Forecast)):
        return score
    fitted_steps = on_excerpt(question).sample.steps
    if fitted_steps == question.sample.steps:
        return score
    score = replace(score, diagnostics={**score.diagnostics, "fitted_steps": fitted_steps})
    if not isinstance(logger, Forecast):
        return score
    room = _error_of_logger(question, logger, rescore)
    return replace(score, allowance=score.allowance.plus(Allowance(room, room)))


def _error_of_logger(question: Question, logger: Forecast, rescore: Callable[..., Score]) -> float:
    """Return the jackknife's margin, over the folds' classifiers. A larger log does not shrink it.

    Each scores the same rows, doubly robustly, so the values differ only by what they learned.
    """
    rows, classifiers = on_excerpt(question), logger.classifiers
    folds = min(classifiers.folds, rows.sample.units.term_count)
    if folds == 1:  # A single fit shows nothing of its error.
        return question.returns.possible.width
    loggers = (Fitted(classifiers.probabilities(rows.sample, fold)) for fold in range(folds))
    schemes = (Scheme(each, False, fit_q_function(question)) for each in loggers)
    values = [rescore(rows, scheme, normalised=True).value for scheme in schemes]
    unseen = 1 - rows.sample.steps / question.sample.steps
    error = np.sqrt(unseen * (folds - 1) * np.var(values))
    return float(stdtrit(folds - 1, (1 + question.options.level) / 2) * error)
