"""A fit as a tabular model, with its logger discarded.

The model's state is a site and a hidden state. A site is the observed state, with the previous action
if the emission depends on that.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from opegym_core.arrays import BoolArray, FloatArray, IntArray, ratio
from opegym_core.models.recursion import Dynamics
from opegym_evaluators.data import examples
from opegym_evaluators.nuisance.latent.counts import sums
from opegym_evaluators.nuisance.latent.family import Family
from opegym_evaluators.nuisance.latent.rewards import state_means
from opegym_evaluators.nuisance.latent.steps import ALWAYS_GIVEN

_DENSE = 100_000  # Entries, below which dense arithmetic is faster than sparse.


class Tables(NamedTuple):
    """`last` serves the horizon's step, at which rewards may differ."""

    start: FloatArray
    usual: Dynamics
    last: Dynamics

    @property
    def emissions(self) -> Any:
        """By (state, observation), dense or sparse."""
        return self.usual.emissions


class Layout:
    """Where a family's parameters go in the tables. A row of the log stands for each parameter."""

    def __init__(self, family: Family) -> None:
        self._family, self._steps = family, (steps := family.steps)
        observed, emission = steps.columns["observed"], steps.columns["emission"]
        given = {outcome: family.structure.factor(outcome).given for outcome in ALWAYS_GIVEN}
        self._shape = (int(observed.max()) + 1, steps.actions)
        self._cell = observed * steps.actions + steps.columns["action"]
        self._site = steps.contexts(("observed", *given["emission"]))
        self.observed_at_site = observed[examples(self._site)]

        # An event is a cell and a class of reward.
        self._events = steps.entries("reward", given["reward"]).example
        self._at_last = ("last" in given["reward"]) & (steps.columns["last"][self._events] == 1)
        endings = steps.entries("ending", given["ending"]).example
        self._endings = endings[steps.columns["ending"][endings] == 1]
        self._before_ending = steps.contexts(given["ending"])

        # A departure is what the next observed state depends on. One that awaits its reward is none.
        by_reward = "previous reward" in given["observed"]
        self._departure = steps.contexts(("observed", "action", *["reward"] * by_reward))
        arrivals = examples(steps.contexts((*given["observed"], "observed", *given["emission"])))
        is_known = np.isin(self._departure[arrivals - 1], self._departure[self._events])
        self._starts = arrivals[steps.log.step[arrivals] == 0]
        self._arrivals = arrivals[(steps.log.step[arrivals] > 0) & is_known]

        self._emitting = steps.entries("emission", given["emission"]).example
        self._before_emission = steps.contexts(given["emission"])
        self._before_emission_by_site = self._before_emission[examples(self._site)]
        # An emission never seen in an observed state counts as one that was.
        observation = steps.observation[examples(observed), None].repeat(emission.max() + 1, axis=1)
        observation[observed, emission] = steps.observation
        self._observation = observation[self.observed_at_site, None]

    def tables(self, parameters: FloatArray, weights: FloatArray) -> list[Tables]:
        """Return the tables of each model, which was fitted with the weights by (episode, model)."""
        means = state_means(self._family, parameters, weights)
        return [self._tables(model, *own) for model, own in zip(parameters.T, means, strict=True)]

    def _tables(self, model: FloatArray, means: FloatArray, survival: FloatArray | None) -> Tables:
        family, events, k = self._family, self._events, self._family.states
        start = np.zeros((len(self.observed_at_site), k))
        first = self._starts
        start[self._site[first]] = model[:k] * family.emitted(model, "observed", first)
        if survival is None:
            context, ends = self._before_ending, family.emitted(model, "ending", self._endings)
            survival = np.ones((context.max() + 1, k))
            survival[context[self._endings]] -= ends
            survival = survival[context[events]]
        chance = family.emitted(model, "reward", events)
        going_on = (chance * survival)[:, :, None] * family.moves_after(model, events)
        transitions, emissions = self._transitions(model, going_on), self._emissions(model)

        def dynamics(chosen: BoolArray) -> Dynamics:
            rewards = self._by_cell(chance * means, chosen)[self.observed_at_site].swapaxes(-1, -2)
            return Dynamics(rewards.reshape(-1, self._shape[1]), transitions, emissions)

        usual = dynamics(~self._at_last)
        last = dynamics(self._at_last) if self._at_last.any() else usual
        return Tables(start.ravel(), usual, last)

    def _by_cell(self, values: FloatArray, chosen: BoolArray) -> FloatArray:
        """Return the chosen events' sums by (observed state, action). An empty cell gets an average."""
        cell, cells = self._cell[self._events[chosen]], self._shape[0] * self._shape[1]
        found = sums(cell, values[chosen], cells).reshape(*self._shape, -1)
        known = (np.bincount(cell, minlength=cells) > 0).reshape(*self._shape, 1)
        nearby = ratio(found.sum(axis=1, keepdims=True), known.sum(axis=1, keepdims=True))
        overall = found.sum(axis=(0, 1)) / known.sum()
        average = np.where(known.any(axis=1, keepdims=True), nearby, overall)
        return np.where(known, found, average).reshape(*self._shape, *values.shape[1:])

    def _transitions(self, model: FloatArray, going_on: FloatArray) -> Any:
        """Return the hidden move chained with the arrival at a site. A cell never left stays put."""
        k, (count, actions) = self._family.states, self._shape
        left, usual = self._cell[self._arrivals - 1], ~self._at_last
        never_left = np.setdiff1d(np.arange(count * actions), left)
        cell = np.append(left, never_left)
        stays = examples(self.observed_at_site)[never_left // actions]
        site = np.append(self._site[self._arrivals], stays)
        # The axes are arrival, state and next state. Each arrival takes a share of its cell's moves.
        departing = sums(self._departure[self._events[usual]], going_on[usual])
        arriving = self._family.emitted(model, "observed", self._arrivals)[:, None]
        joint = departing[self._departure[self._arrivals - 1]] * arriving
        chance = self._by_cell(going_on, usual).reshape(-1, k, k)[cell]
        chance[: len(left)] *= ratio(joint, sums(left, joint)[left])
        observed, action = np.divmod(cell[:, None, None], actions)
        origin = (observed * k + np.arange(k)[:, None]) * actions + action
        shape = (count * k * actions, len(self.observed_at_site) * k)
        moves = _matrix(chance, origin, site[:, None, None] * k + np.arange(k), shape)
        rows_of_site = np.arange(shape[0]).reshape(count, -1)[self.observed_at_site]
        return moves[rows_of_site.ravel()]

    def _emissions(self, model: FloatArray) -> Any:
        rows, k = self._emitting, self._family.states
        context, emission = self._before_emission[rows], self._steps.columns["emission"][rows]
        chances = np.zeros((context.max() + 1, k, self._observation.shape[-1]))
        chances[context, :, emission] = self._family.emitted(model, "emission", rows)
        state = np.arange(len(self.observed_at_site) * k).reshape(-1, k, 1)
        shape = (state.size, self._steps.observations)
        return _matrix(chances[self._before_emission_by_site], state, self._observation, shape)


def _matrix(values: FloatArray, row: IntArray, column: IntArray, shape: tuple[int, int]) -> Any:
    """Return the matrix with the values summed at their rows and columns. A large one is sparse."""
    values, row, column = (x.ravel() for x in np.broadcast_arrays(values, row, column))
    matrix = sparse.coo_array((values, (row, column)), shape)
    return matrix.toarray() if shape[0] * shape[1] <= _DENSE else matrix.tocsr()


def dense(matrix: Any) -> FloatArray:
    return np.asarray(matrix.toarray() if sparse.issparse(matrix) else matrix)
