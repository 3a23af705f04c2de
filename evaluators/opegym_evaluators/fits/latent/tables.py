"""A fit as a tabular model, with its logger discarded.

The model's state is a site and a hidden state. A site is the place, with the previous action if the
reading depends on that.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from opegym_core.arrays import Array, BoolArray, FloatArray, IntArray, ratio
from opegym_core.models.recursion import Dynamics
from opegym_evaluators.fits.latent.family import Family
from opegym_evaluators.sample import examples, indicator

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
        given = {x: family.structure.factor(x).given for x in ("reading", "reward", "ending")}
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

        route = ("previous place", "previous action", "place", *given["reading"])
        arrivals = examples(steps.contexts(route))
        self._starts = arrivals[steps.log.step[arrivals] == 0]
        self._arrivals = arrivals[steps.log.step[arrivals] > 0]

        self._readings = steps.entries("reading", given["reading"]).example
        self._before_reading = steps.contexts(given["reading"])
        self._before_reading_by_site = self._before_reading[site_rows]
        # A reading never seen in a place counts as one that was.
        observation = steps.observation[examples(place), None].repeat(reading.max() + 1, axis=1)
        observation[place, reading] = steps.observation
        self._observation = observation[self.place_of_site, None]

    def tables(self, model: FloatArray, mean_rewards: FloatArray) -> Tables:
        """Return the tables of one lane's parameters."""
        family, events, k = self.family, self._events, self.family.states
        start = np.zeros((len(self.place_of_site), k))
        start[self._site[self._starts]] = model[:k] * family.emitted(model, "place", self._starts)
        chance = family.emitted(model, "reward", events)
        going_on = (chance * self._survival(model))[:, :, None] * family.moves_after(model, events)
        transitions = self._transitions(model, self._by_cell(going_on, ~self._at_last))
        emissions = self._emissions(model)

        def dynamics(chosen: BoolArray) -> Dynamics:
            rewards = self._by_cell(chance * mean_rewards, chosen)[self.place_of_site]
            return Dynamics(rewards.mT.reshape(-1, self._shape[1]), transitions, emissions)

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

    def _transitions(self, model: FloatArray, moves: FloatArray) -> Any:
        """Chain the hidden move with the arrival at a site. An unvisited cell keeps its place."""
        k, (places, actions) = self.family.states, self._shape
        left = self._cell[self._arrivals - 1]
        never_left = np.setdiff1d(np.arange(places * actions), left)
        origin = np.append(left, never_left)[:, None] * k + np.arange(k)
        stays = examples(self.place_of_site)[never_left // actions]
        site = np.append(self._site[self._arrivals], stays)[:, None] * k + np.arange(k)
        chance = np.ones(site.shape)
        chance[: len(left)] = self.family.emitted(model, "place", self._arrivals)
        shape = (places * actions * k, len(self.place_of_site) * k)
        arrive = sparse.csr_array((chance.ravel(), (origin.ravel(), site.ravel())), shape)
        # Both have the axes site, state, action and next state.
        landing = np.arange(shape[0]).reshape(places, 1, actions, k)[self.place_of_site]
        move = _sparse_rows(moves[self.place_of_site].swapaxes(1, 2), landing, shape[0])
        return _compact(move @ arrive)

    def _emissions(self, model: FloatArray) -> Any:
        context, rows = self._before_reading[self._readings], self._readings
        chances = np.zeros((context.max() + 1, self.family.states, self._observation.shape[-1]))
        reading = self._steps.columns["reading"][rows]
        chances[context, :, reading] = self.family.emitted(model, "reading", rows)
        by_site = chances[self._before_reading_by_site]
        return _compact(_sparse_rows(by_site, self._observation, self._steps.observations))


def _sparse_rows(values: FloatArray, columns: IntArray, width: int) -> sparse.csr_array:
    """Return the matrix with a row for each run of `values` along their last axis."""
    bounds = np.arange(0, values.size + 1, values.shape[-1])
    places = np.broadcast_to(columns, values.shape).ravel()
    return sparse.csr_array((values.ravel(), places, bounds), (len(bounds) - 1, width))


def dense(matrix: Any) -> FloatArray:
    return np.asarray(matrix.toarray() if sparse.issparse(matrix) else matrix)


def _compact(matrix: sparse.csr_array) -> Array | sparse.csr_array:
    return matrix.toarray() if matrix.shape[0] * matrix.shape[1] <= _DENSE else matrix
