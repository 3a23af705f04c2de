"""The true value of any policy over a large population, whose mean outcomes are known."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np

from opegym.studies.generator.problem import Rng, Setting
from opegym_core.arrays import Array, BoolArray, FloatArray
from opegym_core.data.log import Log
from opegym_core.policies.base import Policy, Situations


class Everyone(NamedTuple):
    """The observation's columns, and arrays by (row, action). Each logger ran an equal share."""

    shown: Mapping[str, Array]
    means: FloatArray
    loggers: Sequence[FloatArray]
    allowed: BoolArray | None = None


@dataclass(frozen=True)
class PopulationOracle:
    """For one step with a few actions. `describe` runs when a value is first needed."""

    log: Log
    describe: Callable[[], Everyone]
    setting: Setting = "one-step"

    @cached_property
    def _everyone(self) -> Everyone:
        return self.describe()

    def value(self, policy: Policy) -> float:
        shown, means, _, allowed = self._everyone
        memory = policy.initial_memory(len(means))
        return self._mean(
            probabilities(policy, self.log, as_observation(shown), 0, memory, allowed)
        )

    def logger_values(self) -> FloatArray:
        values = [self._mean(chances) for chances in self._everyone.loggers]
        return np.repeat(values, len(self.log) // len(values))

    def best(self) -> float:
        """Return the value of the best policy that sees every feature, even one that the log omits."""
        _, means, _, allowed = self._everyone
        open_to_each = means if allowed is None else np.where(allowed, means, -np.inf)
        return float(open_to_each.max(axis=1).mean())

    def _mean(self, chances: FloatArray) -> float:
        return float((chances * self._everyone.means).sum(axis=1).mean())


class Actor(Protocol):
    def __call__(
        self, shown: Mapping[str, Array], step: int, kept: Any = ..., allowed: Any = None
    ) -> Array:
        """Return each row's action, among the `allowed`. `kept` selects them from the last step's."""


@dataclass(frozen=True)
class RolloutOracle:
    """For any other problem. `run` returns the mean return of many episodes, which an actor plays.

    Given None, it has the logger play them.
    """

    log: Log
    run: Callable[[Actor | None, Rng], float]
    setting: Setting = "other"
    optimum: Callable[[], float] = lambda: math.nan

    def value(self, policy: Policy) -> float:
        rng, memory = np.random.default_rng(1), np.empty(0)

        def act(
            shown: Mapping[str, Array], step: int, kept: Any = ..., allowed: Any = None
        ) -> Array:
            nonlocal memory
            count = len(next(iter(shown.values())))
            memory = memory[kept] if step else policy.initial_memory(count)
            rows = policy.draw_actions(
                situations(self.log, as_observation(shown), step, memory, allowed), rng
            )
            action: Array = self.log.info.action_space.decode(rows)
            memory = policy.remember(memory, as_observation(shown), action)
            return action

        return self.run(act, np.random.default_rng(0))

    def logger_values(self) -> FloatArray:
        return np.full(len(self.log), self.run(None, np.random.default_rng(0)))

    def best(self) -> float:
        return self.optimum()


def as_observation(columns: Mapping[str, Array]) -> Any:
    """Return a batch of observations as a policy gets those of a table with these columns."""
    return dict(columns) if len(columns) > 1 else next(iter(columns.values()))


def situations(
    log: Log, observation: Any, step: int, memory: Array, allowed: BoolArray | None = None
) -> Situations:
    steps = np.full(len(memory), step)
    return Situations(observation, steps, memory, log.info.action_space, allowed)


def probabilities(
    policy: Policy,
    log: Log,
    observation: Any,
    step: int,
    memory: Array,
    allowed: BoolArray | None = None,
) -> FloatArray:
    """Return each action's probability, among those allowed, as `evaluate` would take it."""
    chances = policy.probability_rows(situations(log, observation, step, memory, allowed))
    if allowed is None:
        return chances
    return np.asarray(chances * allowed / (chances * allowed).sum(axis=1, keepdims=True))
