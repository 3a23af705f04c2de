"""What it means for a weighted estimate that its models were fitted on an excerpt of the shards."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy.special import stdtrit

from opegym_evaluators.data import Estimand
from opegym_evaluators.data.excerpt import on_excerpt
from opegym_evaluators.estimators.weighted_sums import Scheme
from opegym_evaluators.nuisance.propensities import Fitted, Forecast
from opegym_evaluators.nuisance.q_functions import fit_q_function
from opegym_evaluators.nuisance.sampled_q import SampledBackups, SampledOutcomes
from opegym_evaluators.results import BiasBound, Score


def allowing_for_excerpt(
    estimand: Estimand, scheme: Scheme, score: Score, rescore: Callable[..., Score]
) -> Score:
    """Say that they were. Any Q is valid, but a fitted logger's error needs room."""
    logger = scheme.propensities
    has_sampled_q = isinstance(scheme.q_function, SampledBackups | SampledOutcomes)
    if not (has_sampled_q or isinstance(logger, Forecast)):
        return score
    fitted_steps = on_excerpt(estimand).data.steps
    if fitted_steps == estimand.data.steps:
        return score
    score = replace(score, diagnostics={**score.diagnostics, "fitted_steps": fitted_steps})
    if not isinstance(logger, Forecast):
        return score
    room = _error_of_logger(estimand, logger, rescore)
    return replace(score, bias_bound=score.bias_bound.plus(BiasBound(room, room)))


def _error_of_logger(estimand: Estimand, logger: Forecast, rescore: Callable[..., Score]) -> float:
    """Return the jackknife's margin, over the folds' classifiers. A larger log does not shrink it.

    Each scores the same rows, doubly robustly, so the values differ only by what they learned.
    """
    rows, classifiers = on_excerpt(estimand), logger.classifiers
    folds = min(classifiers.folds, rows.data.clusters.term_count)
    if folds == 1:  # A single fit shows nothing of its error.
        return estimand.returns.possible.width
    loggers = (Fitted(classifiers.probabilities(rows.data, fold)) for fold in range(folds))
    schemes = (Scheme(each, False, fit_q_function(estimand)) for each in loggers)
    values = [rescore(rows, scheme, normalised=True).value for scheme in schemes]
    unseen = 1 - rows.data.steps / estimand.data.steps
    error = np.sqrt(unseen * (folds - 1) * np.var(values))
    return float(stdtrit(folds - 1, (1 + estimand.options.level) / 2) * error)
