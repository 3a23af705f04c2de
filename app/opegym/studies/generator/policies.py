"""The loggers and targets of a `World`."""

from dataclasses import dataclass, replace

import numpy as np

from opegym.studies.generator.chance import coin, pick
from opegym.studies.generator.problem import Rng, Traits
from opegym.studies.generator.world import Choices, World
from opegym_core.arrays import FloatArray, IntArray

_LEAST_PROPENSITY = 1e-12  # Stands for 0, where a target's weight is infinite.
_LEARNING_RATE = 0.3


@dataclass(frozen=True)
class Logger:
    """It repeats its last action with probability `habit`, and otherwise draws from `table`.

    The table has shape (states, emissions, actions). `exploration` is its share of uniform choices.
    """

    table: FloatArray
    exploration: float
    sees_state: bool = False
    habit: float = 0.0
    learns: bool = False

    def probabilities(
        self, state: IntArray, emission: IntArray, last: IntArray | None
    ) -> FloatArray:
        rows = self.table[state, emission]
        if last is not None:
            rows *= 1 - self.habit
            rows[np.arange(len(rows)), last] += self.habit
        return rows

    def choices(self, world: World) -> Choices:
        """Return the probability of each action."""
        return Choices(*map(world.over_emissions, self._tables()))

    def squared_ratios(self, world: World, target: FloatArray) -> Choices:
        """Return π²/μ, by which each action multiplies the second moment of the weights."""
        squares = world.by_state(target) ** 2
        ratios = (squares / np.maximum(table, _LEAST_PROPENSITY) for table in self._tables())
        return Choices(*map(world.over_emissions, ratios))

    def improved(self, world: World, totals: FloatArray, visits: FloatArray) -> "Logger":
        """Return a logger nearer the actions with the best mean return, among what it tells apart.

        `totals` and `visits` have the table's shape.
        """
        if not self.sees_state:
            shape = (world.n_observed, world.hidden, *self.table.shape[1:])
            totals, visits = (world.by_state(x.reshape(shape).sum(1)) for x in (totals, visits))
        means = np.where(visits > 0, totals / np.maximum(visits, 1), -np.inf)
        best = epsilon_greedy(means, self.exploration)
        step = _LEARNING_RATE * visits.any(axis=2, keepdims=True)
        return replace(self, table=self.table + step * (best - self.table))

    def traits(self) -> Traits:
        return {
            "exploration": self.exploration,
            "sees_state": self.sees_state,
            "habit": self.habit,
            "learns": self.learns,
        }

    def _tables(self) -> Choices:
        changed = (1 - self.habit) * self.table
        return Choices(self.table, changed, changed + self.habit)


def epsilon_greedy(scores: FloatArray, exploration: float) -> FloatArray:
    actions = scores.shape[-1]
    best = scores.argmax(axis=-1)[..., None] == np.arange(actions)
    return np.asarray((1 - exploration) * best + exploration / actions)


def taken(by_action: FloatArray, action: IntArray) -> FloatArray:
    """Return each row's entry for its action."""
    return by_action[np.arange(len(action)), action]


def draw_logger(rng: Rng, world: World, q: FloatArray, sees_state: float) -> Logger:
    """Return a logger that mostly does what `q` favours, as far as it can see the state."""
    sees = world.tip or (world.hidden > 1 and coin(rng, sees_state))
    exploration = pick(rng, 0.05, 0.2, *[0.35, 0.5] * 5, 0.7, 0.7)
    if sees:
        scores = np.repeat(q[:, None], world.emissions.shape[1], axis=1)
    else:
        scores = world.by_state(world.as_observed(q))
    learns = coin(rng, 0.08)
    table = epsilon_greedy(scores, 0.8 if learns else exploration)
    habit = pick(rng, 0.3, 0.6) if world.horizon > 1 and coin(rng, 0.08) else 0.0
    return Logger(table, exploration, sees, habit, learns)


def draw_target(rng: Rng, world: World, q: FloatArray) -> tuple[FloatArray, Traits]:
    """Return a table by (observed, emission, action): the best guess by `q`, with some choices changed."""
    scores = world.as_observed(q)
    changed = pick(rng, 0.0, 0.2, 0.5)
    elsewhere = rng.random((*scores.shape[:2], 1)) < changed
    scores = np.where(elsewhere, rng.random(scores.shape), scores)
    exploration = pick(rng, 0.0, 0.2, 0.5, 0.5, 0.8, 1.0)
    traits: Traits = {"target_changed": changed, "target_exploration": exploration}
    return epsilon_greedy(scores, exploration), traits
