"""Weighted counts, the evidence that they give, and how much less they tell in clusters."""

from typing import NamedTuple

import numpy as np
from scipy.special import gammaln

from opegym_core.arrays import Array, FloatArray, IntArray, totals
from opegym_core.data import spaces
from opegym_evaluators.data import CLASSES, Batch, cached, combine, common, indicator, mid_ranks

_CONCENTRATIONS = (0.03, 0.2, 1.0, 5.0)


def sums(group: IntArray, values: Array, size: int = 0) -> FloatArray:
    """Return the sums of `values` along their first axis, for each of at least `size` groups."""
    size = max(size, int(group.max(initial=0)) + 1)
    flat = indicator(group, size) @ values.reshape(len(group), -1)
    return np.asarray(flat.reshape(size, *values.shape[1:]))


def coarse(column: IntArray) -> IntArray:
    """Return a column with its neighbouring values merged into a few classes."""
    if column.max() < CLASSES:
        return column
    return combine((mid_ranks(column, np.zeros_like(column)) * CLASSES).astype(np.int64))


def evidence(counts: FloatArray, group: IntArray, outcomes: FloatArray) -> float:
    """Return the log-probability of counts in groups, under the Dirichlet prior that suits them."""
    sizes = totals(group, counts, len(outcomes))
    return max(
        float((gammaln(counts + each) - gammaln(each)).sum())
        - float((gammaln(sizes + each * outcomes) - gammaln(each * outcomes)).sum())
        for each in _CONCENTRATIONS
    )


class DesignEffect(NamedTuple):
    """How many times a count varies more than in a plain sample: in all, and by clusters alone."""

    total: float = 1.0
    clusters: float = 1.0


def is_plain_sample(data: Batch) -> bool:
    """Return whether the episodes are independent, and weigh the same."""
    return not np.ptp(data.weights) and int(np.bincount(data.clusters.of_episodes).max()) == 1


@cached
def design_effect(data: Batch) -> DesignEffect:
    """Return the mean design effect of the counts of a few kinds of step (Rao and Scott, 1981).

    A likelihood or a χ² that is divided by it carries about as much evidence as the log does.
    """
    if is_plain_sample(data):
        return DesignEffect()
    log, weights = data.log, data.weights
    seen = common(data.cells.state, CLASSES) if data.discrete else np.zeros_like(log.step)
    action = common(spaces.to_index(log.info.action_space, log.action), CLASSES)
    kind = combine(seen, action, coarse(combine(log.reward)))
    ratios = []
    for number in range(kind.max() + 1):
        count = totals(log.episode, kind == number, len(log))
        residual = count - log.lengths * (weights @ count) / (weights @ log.lengths)
        by_episode = weights * residual
        by_cluster = totals(data.clusters.of_episodes, by_episode, 0)
        if (plain := by_episode @ residual) > 1e-9:
            ratios.append(by_cluster @ by_cluster / np.array([plain, by_episode @ by_episode]))
    return DesignEffect(*np.maximum(np.mean(ratios or [(1, 1)], axis=0), 1).tolist())
