"""The target in the counted model: where it goes, what it earns, and how sure that is."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from opegym_core import limits
from opegym_core.arrays import FloatArray, ratio, totals
from opegym_core.models.recursion import Stage, Values, backward, forward
from opegym_evaluators.data import UNKNOWN, Batch, Estimand, cached, places
from opegym_evaluators.nuisance.counted import (
    BYTES_A_VALUE,
    INSTEAD,
    ONE_FOLD,
    CountedModel,
    CountedStep,
    counted_model,
    row_weights,
)
from opegym_evaluators.nuisance.pooling import pools_steps

_LEAST_LONGEST_RUN = 2000


class Rollout:
    """Without a horizon, episodes run until none is left, or far longer than any in the log."""

    def __init__(
        self, estimand: Estimand, model: CountedModel, backoff: bool, most_steps: int | None = None
    ) -> None:
        self.model, self.gamma, self._backoff = model, estimand.gamma, backoff
        self._policy, self._ends_early = estimand.target.tables.at, estimand.data.ends_early
        self._horizon, longest = estimand.data.horizon, estimand.data.summary.longest
        steps = self._horizon or (max(_LEAST_LONGEST_RUN, 2 * longest) if model.pooled else longest)
        if most_steps is not None and most_steps < longest:
            self._horizon, steps = None, most_steps
        self.stages: list[Stage] = []
        start, entries = model.start[None], 0
        for stage in forward(start, self.counts, self._policy, range(steps), self.gamma):
            entries += stage.occupancy.size
            limits.check_table("The policy's values over all steps", entries, INSTEAD)
            size = model.bytes + BYTES_A_VALUE * entries
            limits.check_fit("The model and the policy's values", size, INSTEAD)
            self.stages.append(stage)

    def counts(self, step: int) -> CountedStep:
        return self.model.at(step, step + 1 == self._horizon, self._backoff)

    @property
    def value(self) -> float:
        return sum(stage.reward for stage in self.stages)

    @property
    def endless(self) -> float:
        """The mass that still ran when the rollout had to stop, with no horizon to end it."""
        last = self.stages[-1]
        still_running = float(last.dynamics.advance(last.occupancy).sum())
        return 0.0 if self._horizon else self.gamma * still_running

    @cached_property
    def values(self) -> list[Values]:
        return backward(self.counts, self._policy, len(self.stages), self.gamma)

    def value_range_after(self, step: int) -> tuple[float, float]:
        """Return the least and greatest discounted value that can follow a step. An ending's is 0."""
        ahead = self.values[step + 1].v
        least, most = self.gamma * float(ahead.min()), self.gamma * float(ahead.max())
        return (min(least, 0), max(most, 0)) if self._ends_early else (least, most)

    def wanted(self, step: int) -> FloatArray:
        """Return the target's mass by (memory, state, action), before any backing off."""
        return self.stages[step].mass[:, :, None] * self._policy(step).probabilities

    @cached_property
    def unvisited(self) -> list[FloatArray]:
        """By step: what the target wanted to put on unvisited cells."""
        return [self.wanted(t) * (self.counts(t).known == 0) for t in range(len(self.stages))]

    @property
    def unvisited_mass(self) -> float:
        return float(sum(mass.sum() for mass in self.unvisited))


@cached
def roll_out(estimand: Estimand, weighted: bool, backoff: bool | None = None) -> Rollout:
    """Run the target in the model counted from all episodes."""
    model = counted_model(estimand.data, pools_steps(estimand), ONE_FOLD, None, weighted)
    backoff = estimand.options.unvisited == "backoff" if backoff is None else backoff
    return Rollout(estimand, model, backoff)


class Slopes(NamedTuple):
    """What one row adds to the estimate's error."""

    reward: FloatArray  # By cell, for each unit of reward above the cell's mean.
    move: FloatArray  # By move.
    cut: FloatArray  # By cell, for a row whose next state is missing.


class Errors(NamedTuple):
    """How each part of the log moves the estimate, to first order."""

    influence: FloatArray
    cell_variance: FloatArray
    #: By cell: the variance that one more extreme outcome would add. It keeps a cell that was
    #: seen once, or always alike, from passing for certain.
    unseen_variance: FloatArray
    slopes: Slopes


@cached
def first_order_errors(estimand: Estimand, rollout: Rollout) -> Errors:
    """Each row adds the term D_c (r + γV(s′) − its cell's mean) / n_c, with D the occupancy."""
    model, returns = rollout.model, estimand.returns
    occupancy, swing = np.zeros((2, model.size))
    worth = np.zeros(len(model.origin))  # Of each move: its origin's occupancy times γV(s′).
    for step, stage in enumerate(rollout.stages):
        counts, by_memory = rollout.counts(step), stage.occupancy.reshape(len(stage.occupancy), -1)
        mass, (least, most) = by_memory.sum(axis=0), rollout.value_range_after(step)
        occupancy[counts.cells] += mass
        widest_swing = min(returns.rewards.width + most - least, returns.possible.width)
        swing[counts.cells] += mass * widest_swing
        ahead = np.zeros((len(by_memory), model.states + 1))
        ahead[:, :-1] = rollout.gamma * rollout.values[step + 1].v
        flows = by_memory[:, model.origin[counts.moves] - counts.cells.start]
        worth[counts.moves] += (flows * ahead[:, model.destination[counts.moves]]).sum(axis=0)
    worth -= totals(model.origin, worth * model.chance, model.size)[model.origin]
    # A cut row is worth the mean of its cell's moves to a state, so those rows count for more.
    onward = model.chance * (model.destination < model.states)
    if_cut = ratio(*(totals(model.origin, onward * x, model.size) for x in (worth, 1)))
    worth += (model.stands_for - 1) * (worth - if_cut[model.origin])
    first_values = rollout.values[0].v[0]
    slopes = Slopes(
        ratio(occupancy, model.weight),
        ratio(worth, model.departures[model.origin]),
        ratio(if_cut, model.departures),
    )
    by_start = (first_values - model.start @ first_values) / estimand.data.episodes
    influence, cell_variance = estimand.data.sum(_summed_errors, model, *slopes, by_start)
    return Errors(influence, cell_variance, ratio(swing / 2, model.visits) ** 2, slopes)


def _summed_errors(
    part: Batch,
    model: CountedModel,
    by_reward: FloatArray,
    by_move: FloatArray,
    by_cut: FloatArray,
    by_start: FloatArray,
) -> tuple[FloatArray, FloatArray]:
    log, cells, cell = part.log, part.cells, model.cells_of(part)
    moved = cells.outcome != UNKNOWN
    move = places(model.keys, (cell * (cells.states + 1) + cells.outcome)[moved])
    by_row = by_reward[cell] * (log.reward - model.mean_reward[cell])
    by_row[moved] += by_move[move]
    by_row[cells.cut] += by_cut[cell[cells.cut]]
    by_row *= row_weights(part, model.weighted)
    by_episode = np.add.reduceat(by_row, log.first_rows)
    by_episode += part.weights * by_start[cells.state[log.first_rows]]
    return part.clusters.sums(by_episode), totals(cell, by_row**2, model.size)
