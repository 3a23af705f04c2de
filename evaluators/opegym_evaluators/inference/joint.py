"""The level that each of several intervals needs, for all of them to hold together."""

from collections.abc import Sequence

import numpy as np
from scipy.special import ndtr

from opegym_evaluators.data import Clusters
from opegym_evaluators.results import Score

_DRAWS, _MOST_NUMBERS = 40_000, 5_000_000
_FEWEST_IN_TAIL = 200  # With fewer draws beyond it, the quantile is off by more than 1%.


def shared_level(level: float, intervals: int) -> float:
    """Return the level at which so many intervals hold together at `level` (Bonferroni)."""
    return 1 - (1 - level) / max(intervals, 1)


def joint_level(
    clusters: Clusters, scores: Sequence[Score], pairs: Sequence[tuple[int, int]], level: float
) -> float:
    """Return the level at which the differences of these pairs of scores hold together at `level`.

    It comes from the largest standardised difference, in normal errors with the covariance of the
    influence terms. Differences that move together so cost less than Bonferroni's correction, which
    serves if a score has bounds or the pairs are too many to simulate.
    """
    bonferroni, draws = shared_level(level, len(pairs)), _MOST_NUMBERS // max(len(pairs), 1)
    draws = min(draws, _DRAWS)
    influences = [x.influence for x in scores if x.influence is not None and not x.bounds]
    if len(pairs) < 2 or len(influences) < len(scores) or draws * (1 - level) < _FEWEST_IN_TAIL:
        return bonferroni
    terms = np.array(clusters.aligned(*influences))
    covariance = terms @ terms.T + np.diag([x.extra_variance for x in scores])
    if not np.isfinite(covariance).all():
        return bonferroni
    variances, axes = np.linalg.eigh(covariance)
    root = axes * np.sqrt(np.maximum(variances, 0)) @ axes.T
    first, second = np.transpose(pairs)
    contrasts = root[first] - root[second]
    sizes = np.linalg.norm(contrasts, axis=1)
    varies = sizes > 1e-6 * np.abs(root).max()  # A policy less its copy has only rounding error.
    errors = np.random.default_rng(0).standard_normal((draws, len(scores)))
    largest = np.abs(errors @ (contrasts[varies].T / sizes[varies])).max(axis=1, initial=0)
    return float(np.clip(2 * ndtr(np.quantile(largest, level)) - 1, level, bonferroni))
