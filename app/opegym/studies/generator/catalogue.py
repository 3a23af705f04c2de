"""A random shop: many items with features, whose rewards depend on who sees them."""

from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit, softmax

import opegym
from opegym.studies.generator.chance import coin, pick
from opegym_core.arrays import FloatArray, draw_each

SHAPES = ("bilinear", "curved", "nearest", "waves", "steps", "clicks")


class Catalogue:
    """Items whose mean rewards have a `shape`, and effects of their own with this deviation."""

    def __init__(
        self, rng: np.random.Generator, items: int, shape: str, own_effects: float = 0.0
    ) -> None:
        self.rng, self.shape, self.width = rng, shape, pick(rng, 3, 5, 8)
        self.features = rng.normal(size=(items, pick(rng, 3, 5, 8)))
        self._slopes = rng.normal(size=(self.width + 1, self.features.shape[1]))
        self._slopes /= np.linalg.norm(self._slopes)
        self._own = own_effects * rng.normal(size=items)

    def people(self, count: int) -> pd.DataFrame:
        return pd.DataFrame(self.rng.normal(size=(count, self.width))).add_prefix("x")

    def means(self, people: pd.DataFrame) -> FloatArray:
        """Return the mean rewards by (person, item)."""
        x, f = people.to_numpy()[:, : self.width].astype(float), self.features.T
        linear = np.column_stack([np.ones(len(x)), x]) @ self._slopes @ f
        a, b, c = x.T[:3, :, None]
        shapes = {
            "bilinear": lambda: linear,
            "curved": lambda: (
                linear / 2 + np.sin(2 * a) * f[0] + (np.abs(b) - 0.8) * f[1] - f[2] ** 2 / 3
            ),
            "nearest": lambda: (
                linear / 3 - np.sqrt((a - f[0]) ** 2 + (b - f[1]) ** 2 + (c - f[2]) ** 2)
            ),
            "waves": lambda: np.tanh(linear) + np.sin(a + f[0]) + np.cos(b) * np.tanh(f[1] * f[2]),
            "steps": lambda: linear / 2 + np.sign(a) * (f[0] > 0.5) + (b * c > 0) * f[1] / 2,
            "clicks": lambda: expit(1.5 * linear + np.abs(a) * f[0] / 2 - 1.5),
        }
        return np.asarray(shapes[self.shape]() + self._own)

    def log(self, rows: int, *, recorded: bool = True, **declared: Any) -> opegym.Log:
        """Return the log of a logger that is uniform, or half of the time has tastes."""
        table, rng, has_tastes = self.people(rows), self.rng, coin(self.rng, 0.5)
        names, every = [str(name) for name in table], np.arange(rows)
        tastes = 0.4 * np.outer(table["x0"], self.features[:, 0]) + 0.3 * self.features[:, 1]
        chances = softmax(has_tastes * tastes, axis=1)
        item = draw_each(chances, rng)
        mean = self.means(table)[every, item]
        noisy = rng.normal(mean, rng.uniform(0.5, 1.2))
        table = table.assign(
            action=item, reward=rng.random(rows) < mean if self.shape == "clicks" else noisy
        )
        if recorded:
            table["propensity"] = chances[every, item]
        features = pd.DataFrame(self.features).add_prefix("f")
        return opegym.read_log(table, observation=names, action_features=features, **declared)
