"""Comparing actions where the allowed ones vary within an observation.

The mask is then part of what the logger saw, and may say much about the outcome. So the model is
counted by situation, which is an observation with a mask, and two actions are compared only over
the situations that allowed both.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import sparse

from opegym_core.arrays import BoolArray, FloatArray, IntArray, ratio
from opegym_core.data import spaces
from opegym_evaluators.data import Batch
from opegym_evaluators.data.count_table import indicator

_ROWS_AN_ACTION = 5  # With fewer, a situation may lack an allowed action by chance.


class Situations(NamedTuple):
    """Each situation's `state` and `allowed` actions, and the `data` whose states they are."""

    data: Batch
    state: IntArray
    allowed: BoolArray | None


def situations_of(data: Batch) -> Situations:
    """Return the situations. If each state always has the same mask, they are `data`'s own states."""
    log, states = data.log, np.arange(data.numbering.states)
    if (masks := log.action_mask) is None:
        return Situations(data, states, None)
    allowed = np.ones((len(states), masks.shape[1]), dtype=bool)
    allowed[data.cells.state] = masks
    if (allowed[data.cells.state] == masks).all():
        return Situations(data, states, allowed)
    distinct, situation = np.unique(
        np.column_stack([data.cells.state, masks]), axis=0, return_inverse=True
    )
    nowhere = np.zeros(len(log), dtype=np.int64)
    by_situation = replace(
        log,
        info=replace(log.info, observation_space=spaces.Finite(range(len(distinct)))),
        observation=situation.ravel(),
        # No mask is recorded after the last action, so that situation is unknown.
        final_observation=nowhere,
        final_known=nowhere.astype(bool),
        prior_observation=None,
    )
    finer = Batch(by_situation)
    finer.horizon = data.horizon
    return Situations(finer, distinct[:, 0], distinct[:, 1:].astype(bool))


class Pairs:
    """One step's counts, arranged for tables by (state, action, other action).

    An entry is about the action's rows in the situations that offered the other too. Those rows are
    weighted to stand for all of their situation, so both actions are judged on the same mixture.
    """

    def __init__(
        self,
        situations: Situations,
        states: int,
        taken: FloatArray,
        inverse_propensities: FloatArray | None,
    ) -> None:
        """`taken` counts rows by (situation, action), and `inverse_propensities` sums theirs."""
        assert situations.allowed is not None
        self.state, allowed, actions = situations.state, situations.allowed, taken.shape[1]
        self.shape = (states, actions, actions)
        size = taken.sum(axis=1, keepdims=True)
        self.is_large = size >= _ROWS_AN_ACTION * allowed.sum(axis=1, keepdims=True)
        if inverse_propensities is None:
            in_state = indicator(self.state, states)
            liking = ratio(in_state @ taken, in_state @ (size * allowed))[self.state] * allowed
            inverse_propensities = ratio(taken * liking.sum(axis=1, keepdims=True), liking)
        self.weight = np.where(self.is_large, size * (taken > 0), inverse_propensities)
        # An action that a large situation allows and never shows cannot be compared there.
        self.offered = np.where(self.is_large, taken > 0, allowed).astype(np.float64)
        self.total = self.sums(self.weight)
        self.taken = self.sums(taken, allowed.astype(np.float64))

    def sums(self, by_cell: FloatArray, others: FloatArray | None = None) -> FloatArray:
        """Return a table by (situation, action), summed over the situations that offered the other action."""
        states, actions, _ = self.shape
        situation, action = np.nonzero(by_cell)
        entries = (self.state[situation] * actions + action, situation)
        shape = (states * actions, len(by_cell))
        spread = sparse.csr_array((by_cell[situation, action], entries), shape=shape)
        return np.asarray(spread @ (self.offered if others is None else others)).reshape(self.shape)

    def means(self, by_cell: FloatArray) -> FloatArray:
        return ratio(self.sums(self.weight * by_cell), self.total)

    def errors(self, variance_of_cell: FloatArray) -> FloatArray:
        """Return the standard errors of `means`."""
        return ratio(np.sqrt(self.sums(self.weight**2 * variance_of_cell)), self.total)

    def order(self, merit: FloatArray, well_known: BoolArray) -> IntArray:
        """Return each state's actions in order: next comes the one that loses least to the rest.

        Between two actions that cannot be compared, the one that the logger preferred goes first.
        """
        compared = well_known & well_known.swapaxes(1, 2)
        loss = compared * self.total * np.maximum(merit.swapaxes(1, 2) - merit, 0)
        dislike = ~compared * np.maximum(self.taken.swapaxes(1, 2) - self.taken, 0)
        states, actions, _ = self.shape
        left, order = np.ones((states, actions)), np.empty((states, actions), dtype=np.int64)
        for rank in range(actions):
            against_the_rest = (np.einsum("sab,sb->sa", x, left) for x in (dislike, loss))
            order[:, rank] = np.lexsort((*against_the_rest, -left))[:, 0]
            left[np.arange(states), order[:, rank]] = 0
        return order
