"""A sparse POMDP, of whose state the log shows one component and hides the other."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse, special

from opegym.studies.generator.noise import Noise
from opegym.studies.generator.problem import Rng
from opegym_core.arrays import BoolArray, FloatArray, IntArray, draw_each

_CEILING = 1e100  # Second moments of weights grow exponentially, and must not overflow.


@dataclass(frozen=True)
class Gauge:
    """Features instead of a label: along one axis, the state's level plus standard normal noise.

    `axes` is an orthogonal matrix whose first row is that axis. The others hold only noise. Policies
    act on the emission, which says between which `cuts` the gauge stands, so values stay exact.
    """

    levels: FloatArray
    cuts: FloatArray
    axes: FloatArray

    def emissions(self) -> FloatArray:
        below = special.ndtr(self.cuts - self.levels[:, None])
        return np.asarray(np.diff(below, prepend=0, append=1))

    def draw(self, state: IntArray, rng: Rng) -> FloatArray:
        along_axes = rng.normal(size=(len(state), len(self.axes)))
        along_axes[:, 0] += self.levels[state]
        return along_axes @ self.axes

    def read(self, features: FloatArray) -> IntArray:
        return np.asarray(np.searchsorted(self.cuts, features @ self.axes[0]))


class Choices(NamedTuple):
    """A factor for each (state, action): at the first step, after another action, after the same."""

    first: FloatArray
    changed: FloatArray
    repeated: FloatArray


@dataclass(frozen=True)
class World:
    """State s has the observed state s // hidden, and the hidden one s % hidden.

    A policy sees the observed state and an emission. Each (state, action) has a few branches.
    `successors`, `chances`, `pays` and `ends` have shape (states, actions, branches), and give a
    branch's next state, probability and mean reward, and whether it ends the episode. `emissions`
    has shape (states, emissions). With a `tip`, the hidden state includes a fresh coin at each step.
    """

    start: FloatArray
    successors: IntArray
    chances: FloatArray
    pays: FloatArray
    ends: BoolArray
    emissions: FloatArray
    hidden: int
    horizon: int
    noise: Noise
    gauge: Gauge | None = None
    tip: bool = False

    @property
    def states(self) -> int:
        return len(self.start)

    @property
    def n_observed(self) -> int:
        return self.states // self.hidden

    @property
    def actions(self) -> int:
        return int(self.chances.shape[1])

    @cached_property
    def rewards(self) -> FloatArray:
        """The mean reward of each (state, action)."""
        return np.asarray((self.chances * self.pays).sum(axis=2))

    def transitions(self) -> Any:
        """Return a sparse (states · actions, states) array. What a row lacks of 1 ends the episode."""
        cells = self.states * self.actions
        rows = np.arange(cells).repeat(self.chances.shape[2])
        going_on = (self.chances * ~self.ends).ravel()
        return sparse.csr_array((going_on, (rows, self.successors.ravel())), (cells, self.states))

    def observe(self, state: IntArray, rng: Rng) -> tuple[IntArray, FloatArray]:
        """Return a draw of each state's emission, and the features that it comes from if there is a gauge."""
        if self.gauge is None:
            return draw_each(self.emissions[state], rng), np.empty((len(state), 0))
        features = self.gauge.draw(state, rng)
        return self.gauge.read(features), features

    def by_state(self, table: FloatArray) -> FloatArray:
        """Return a table by (observed, emission, action) as one by (state, emission, action)."""
        return np.repeat(table, self.hidden, axis=0)

    def over_emissions(self, table: FloatArray) -> FloatArray:
        """Return the mean of a table by (state, emission, action) over each state's emissions."""
        return np.asarray(np.einsum("sr,sra->sa", self.emissions, table))

    def flows(self, choices: Choices) -> Iterator[FloatArray]:
        """Yield the mass on each (state, action) at each step, if each choice multiplies it."""
        # Mass is kept by the last action too, since a logger may have habits.
        arrivals = (self.successors * self.actions + np.arange(self.actions)[:, None]).ravel()
        going_on = self.chances * ~self.ends
        flow = self.start[:, None] * choices.first
        for _ in range(self.horizon):
            yield flow
            moved = np.bincount(arrivals, (flow[..., None] * going_on).ravel(), flow.size)
            same = moved.reshape(flow.shape)
            other = same.sum(axis=1, keepdims=True) - same
            flow = np.minimum(other * choices.changed + same * choices.repeated, _CEILING)

    def occupancy(self, choices: Choices) -> FloatArray:
        """Return an episode's expected visits to each (state, action)."""
        return np.asarray(sum(self.flows(choices)))

    def target_occupancy(self, target: FloatArray) -> FloatArray:
        chances = self.over_emissions(self.by_state(target))
        return self.occupancy(Choices(chances, chances, chances))

    def value(self, target: FloatArray) -> float:
        """Return the exact value of a table by (observed, emission, action)."""
        return float((self.target_occupancy(target)[..., None] * self.chances * self.pays).sum())

    def optimal_q(self) -> FloatArray:
        """Return the first step's action values for someone who sees the state."""
        q = np.zeros((self.states, self.actions))
        for _ in range(self.horizon):
            later = q.max(axis=1)[self.successors] * ~self.ends
            q = (self.chances * (self.pays + later)).sum(axis=2)
        return q

    def as_observed(self, q: FloatArray) -> FloatArray:
        """Return values by (state, action) as scores by (observed, emission, action)."""
        emissions = self.emissions.reshape(self.n_observed, self.hidden, -1)
        return np.asarray(emissions.swapaxes(-1, -2) @ q.reshape(self.n_observed, self.hidden, -1))
