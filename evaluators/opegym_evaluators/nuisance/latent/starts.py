"""Guesses at the hidden state of each row, from which EM starts."""

import numpy as np

from opegym_core.arrays import FloatArray, IntArray
from opegym_evaluators.data import mid_ranks
from opegym_evaluators.nuisance.latent.steps import Steps
from opegym_evaluators.nuisance.latent.sweep import LANES

_CLUES = ("reading", "action", "reward", "previous reading", "previous action", "episode")


def splits(
    steps: Steps, rows: IntArray, belief: FloatArray, rng: np.random.Generator
) -> FloatArray:
    """Return beliefs with one more state by (row, state, lane).

    The first lane follows the order of the readings, and the second is random. Each other one keeps
    `belief`, and splits one of its states in two.
    """
    k = belief.shape[1]
    starts = np.zeros((len(rows), k + 1, LANES))
    rank = mid_ranks(steps.columns["reading"][rows], np.zeros_like(rows))
    in_order = np.eye(k + 1)[(rank * (k + 1)).astype(np.int64)]
    starts[..., 0] = 0.7 * in_order + 0.3 * _leanings(steps, rows, k + 1, rng)
    starts[..., 1] = _leanings(steps, rows, k + 1, rng)
    for lane, state in enumerate(np.resize(rng.permutation(k), LANES - 2), 2):
        starts[:, :k, lane] = belief
        starts[:, [state, k], lane] = belief[:, [state]] * _leanings(steps, rows, 2, rng)
    return starts


def _leanings(steps: Steps, rows: IntArray, states: int, rng: np.random.Generator) -> FloatArray:
    """Return random beliefs that follow a few of the clues."""
    columns = steps.columns | {"episode": steps.log.episode}
    logits = np.zeros((len(rows), states))
    for name in rng.choice(_CLUES, 3, replace=False):
        if name == "action" and steps.has_propensities:
            logits += 3 * _favourites_fit(steps, rows, states, rng)
        else:
            logits += rng.normal(size=(columns[name].max() + 1, states))[columns[name][rows]]
    odds = np.exp(logits)
    return np.asarray(odds / odds.sum(axis=1, keepdims=True))


def _favourites_fit(
    steps: Steps, rows: IntArray, states: int, rng: np.random.Generator
) -> FloatArray:
    """Give each state a favourite action, and return where a row's propensity agrees with it."""
    assert steps.log.propensity is not None
    action, likely = steps.columns["action"][rows], steps.log.propensity[rows] > 1 / steps.actions
    commonest = np.argsort(-np.bincount(action))[: states + 1]
    favourites = np.resize(rng.permutation(commonest), states)
    return np.asarray((action[:, None] == favourites) == likely[:, None], dtype=np.float64)
