"""What the tables about people share: contexts, mean outcomes, a logger and a target."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from opegym.studies.generator.chance import coin, pick
from opegym.studies.generator.population_oracle import Everyone, PopulationOracle
from opegym.studies.generator.problem import Oracle, Problem, Rng, Table, Traits
from opegym_core.arrays import FloatArray, IntArray
from opegym_core.data.log import Log

FEATURES = 3
#: Contexts to average over for a true value. Their error is under a tenth of a log's.
POPULATION = 200_000


class Market:
    """Contexts are real features, or those of a few segments, of which the log shows the label."""

    def __init__(self, rng: Rng, actions: int) -> None:
        self.actions, self.segments = actions, pick(rng, 0, 0, 3, 6)
        self.recorded = coin(rng, 0.6)
        self._centres = rng.normal(size=(self.segments, FEATURES))
        shape = (FEATURES, actions)
        self._slopes, self._waves, self._liking, noise = (
            rng.normal(size=(4, *shape)) / FEATURES**0.5
        )
        self._shared, self._levels = rng.normal(size=FEATURES) / 2, rng.normal(size=actions) / 3
        self._curved, self._sharpness = coin(rng, 0.6), pick(rng, 0.0, 0.5, 1.0)
        self._advice = self._slopes + noise / 2

    def contexts(self, count: int, rng: Rng) -> FloatArray:
        if self.segments:
            return self._centres[rng.integers(self.segments, size=count)]
        return rng.normal(size=(count, FEATURES))

    def means(self, contexts: FloatArray) -> FloatArray:
        """Return the mean outcome by (row, action)."""
        straight = (contexts @ self._shared)[:, None] + self._levels + contexts @ self._slopes / 2
        return np.asarray(straight + self._curved * np.sin(2 * contexts @ self._waves) / 2)

    def logger(self, contexts: FloatArray) -> FloatArray:
        preferred = special.softmax(self._sharpness * contexts @ self._liking, axis=1)
        return np.asarray(0.8 * preferred + 0.2 / self.actions)

    def scores(self, contexts: FloatArray) -> FloatArray:
        """Return how much the target likes each action."""
        return np.asarray(contexts @ self._advice)

    def advice(self, contexts: FloatArray) -> IntArray:
        return np.asarray(self.scores(contexts).argmax(axis=1))

    def shown(self, contexts: FloatArray) -> dict[str, Any]:
        """Return the observation's columns."""
        if not self.segments:
            return {f"x{i}": column for i, column in enumerate(contexts.T)}
        segment = np.abs(contexts[:, :1] - self._centres[:, 0]).argmin(axis=1)
        return {"segment": np.char.add("s", segment.astype(str))}

    @property
    def traits(self) -> Traits:
        return {"observations": self.segments or "features", "propensities": self.recorded}

    def oracle(self, describe: Callable[[], Everyone]) -> Callable[[Log], Oracle]:
        """Return what makes the oracle of a log in which each row takes one of the actions."""
        return lambda log: PopulationOracle(log, describe, "table" if self.segments else "one-step")

    def problem(
        self,
        columns: dict[str, Any],
        target: object,
        truth: float,
        oracle: Callable[[Log], Oracle],
        traits: Traits,
        **reading: Any,
    ) -> Problem:
        """Return the problem of a table whose "context" column is to be shown as the log would."""
        shown = self.shown(columns.pop("context"))
        rows = pd.DataFrame(shown | columns)
        if not self.recorded:
            rows = rows.drop(columns="propensity")
        table, traits = Table(rows, observation=list(shown), **reading), self.traits | traits
        return Problem(table, target, float(truth), "answerable", traits, oracle(table.log))
