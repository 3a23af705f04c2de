"""A fit as a tabular model, with its logger discarded.

The model's state is a site and a hidden state. A site is the place, with the previous action if the
reading depends on that.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from opegym_core.arrays import Array, BoolArray, FloatArray, IntArray, ratio
from opegym_core.models.recursion import Dynamics
from opegym_evaluators.data import examples, indicator
from opegym_evaluators.nuisance.latent.family import Family
from opegym_evaluators.nuisance.latent.rewards import Means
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
        self.family, self._steps = family, (steps := family.steps)
        place, reading = steps.columns["place"], steps.columns["reading"]
        given = {outcome: family.structure.factor(outcome).given for outcome in ALWAYS_GIVEN}
        self._shape = (int(place.max()) + 1, steps.actions)
        self._cell = place * steps.actions + steps.columns["action"]
        self._site = steps.contexts(("place", *given["reading"]))
        site_rows = examples(self._site)
        self.place_of_site = place[site_rows]

        # An event is a cell and a class of reward.
        self._events = steps.entries("reward", given["reward"]).example
        self._at_last = ("last" in given["reward"]) & (steps.columns["last"][self._events] == 1)
        endings = steps.entries("ending", given["ending"]).example
        self._endings = endings[steps.columns["ending"][endings] == 1]
        self._before_ending = steps.contexts(given["ending"])

        # A departure is what the next place depends on.
        by_reward = "previous reward" in given["place"]
        self._departure = steps.contexts(("place", "action", *["reward"] * by_reward))
        arrivals = examples(steps.contexts((*given["place"], "place", *given["reading"])))
        self._starts = arrivals[steps.log.step[arrivals] == 0]
        self._arrivals = arrivals[steps.log.step[arrivals] > 0]

        self._readings = steps.entries("reading", given["reading"]).example
        self._before_reading = steps.contexts(given["reading"])
        self._before_reading_by_site = self._before_reading[site_rows]
        # A reading never seen in a place counts as one that was.
        observation = steps.observation[examples(place), None].repeat(reading.max() + 1, axis=1)
        observation[place, reading] = steps.observation
        self._observation = observation[self.place_of_site, None]

    def tables(self, model: FloatArray, means: Means) -> Tables:
        """Return the tables of one lane's parameters."""
        family, events, k = self.family, self._events, self.family.states
        start = np.zeros((len(self.place_of_site), k))
        start[self._site[self._starts]] = model[:k] * family.emitted(model, "place", self._starts)
        chance = family.emitted(model, "reward", events)
        survival = self._survival(model) if means.survival is None else means.survival
        going_on = (chance * survival)[:, :, None] * family.moves_after(model, events)
        transitions = self._transitions(model, going_on)
        emissions = self._emissions(model)

        def dynamics(chosen: BoolArray) -> Dynamics:
            rewards = self._by_cell(chance * means.rewards, chosen)[self.place_of_site]
            return Dynamics(
                rewards.swapaxes(-1, -2).reshape(-1, self._shape[1]), transitions, emissions
            )

        usual = dynamics(~self._at_last)
        return Tables(
            start.ravel(), usual, dynamics(self._at_last) if self._at_last.any() else usual
        )

    def _survival(self, model: FloatArray) -> FloatArray:
        """Return the chance that the episode goes on, by (event, state)."""
        context = self._before_ending
        survival = np.ones((context[self._events].max() + 1, self.family.states))
        survival[context[self._endings]] -= self.family.emitted(model, "ending", self._endings)
        return np.asarray(survival[context[self._events]])

    def _by_cell(self, values: FloatArray, chosen: BoolArray) -> FloatArray:
        """Sum the chosen events' values by (place, action). An unvisited cell gets an average."""
        cell, cells = self._cell[self._events[chosen]], self._shape[0] * self._shape[1]
        sums = indicator(cell, cells) @ values[chosen].reshape(len(cell), -1)
        sums = sums.reshape(*self._shape, -1)
        known = (np.bincount(cell, minlength=cells) > 0).reshape(*self._shape, 1)
        in_place = ratio(sums.sum(axis=1, keepdims=True), known.sum(axis=1, keepdims=True))
        overall = sums.sum(axis=(0, 1)) / known.sum()
        average = np.where(known.any(axis=1, keepdims=True), in_place, overall)
        return np.where(known, sums, average).reshape(*self._shape, *values.shape[1:])

    def _transitions(self, model: FloatArray, going_on: FloatArray) -> Any:
        """Chain the hidden move with the arrival at a site. A cell never left keeps its place."""
        k, (places, actions) = self.family.states, self._shape
        left = self._cell[self._arrivals - 1]
        never_left = np.setdiff1d(np.arange(places * actions), left)
        cell = np.append(left, never_left)
        stays = examples(self.place_of_site)[never_left // actions]
        site = np.append(self._site[self._arrivals], stays)
        # The axes are arrival, state and next state.
        chance = self._by_cell(going_on, ~self._at_last).reshape(-1, k, k)[cell]
        chance[: len(left)] *= self._arrival_shares(model, going_on)
        place, action = np.divmod(cell[:, None, None], actions)
        states = np.arange(k)
        origin, landing = np.broadcast_arrays(
            (place * k + states[:, None]) * actions + action, site[:, None, None] * k + states
        )
        shape = (places * k * actions, len(self.place_of_site) * k)
        by_place = sparse.csr_array((chance.ravel(), (origin.ravel(), landing.ravel())), shape)
        rows_of_site = np.arange(shape[0]).reshape(places, -1)[self.place_of_site]
        return _compact(by_place[rows_of_site.ravel()])

    def _arrival_shares(self, model: FloatArray, going_on: FloatArray) -> FloatArray:
        """Return each arrival's share of its cell's moves, by (arrival, state, next state)."""
        before, usual = self._arrivals - 1, ~self._at_last
        departing = _sums(self._departure[self._events[usual]], going_on[usual])
        arriving = self.family.emitted(model, "place", self._arrivals)[:, None]
        joint = departing[self._departure[before]] * arriving
        return ratio(joint, _sums(self._cell[before], joint)[self._cell[before]])

    def _emissions(self, model: FloatArray) -> Any:
        context, rows = self._before_reading[self._readings], self._readings
        chances = np.zeros((context.max() + 1, self.family.states, self._observation.shape[-1]))
        reading = self._steps.columns["reading"][rows]
        chances[context, :, reading] = self.family.emitted(model, "reading", rows)
        by_site = chances[self._before_reading_by_site]
        return _compact(_sparse_rows(by_site, self._observation, self._steps.observations))


def _sums(group: IntArray, values: FloatArray) -> FloatArray:
    sums = indicator(group, int(group.max()) + 1) @ values.reshape(len(group), -1)
    return np.asarray(sums.reshape(-1, *values.shape[1:]))


def _sparse_rows(values: FloatArray, columns: IntArray, width: int) -> sparse.csr_array:
    """Return the matrix with a row for each run of `values` along their last axis."""
    bounds = np.arange(0, values.size + 1, values.shape[-1])
    places = np.broadcast_to(columns, values.shape).ravel()
    return sparse.csr_array((values.ravel(), places, bounds), (len(bounds) - 1, width))


def dense(matrix: Any) -> FloatArray:
    return np.asarray(matrix.toarray() if sparse.issparse(matrix) else matrix)


def _compact(matrix: sparse.csr_array) -> Array | sparse.csr_array:
    return matrix.toarray() if matrix.shape[0] * matrix.shape[1] <= _DENSE else matrix
