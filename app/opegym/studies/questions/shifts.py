"""A dose or a level is changed, at one step or at a few."""

from collections.abc import Callable

import numpy as np
import pandas as pd

import opegym
from opegym.studies.generator.chance import coin, log_uniform, pick
from opegym_core.arrays import Array

_PEOPLE_FOR_TRUTH = 200_000


def answers(rng: np.random.Generator) -> list[tuple[str, opegym.Estimate, float]]:
    """Return the value of a shift, and the value that running it gives."""
    kind, steps = pick(rng, "dose", "skewed", "often none", "level"), pick(rng, 1, 1, 2, 3)
    leaning, bend, effect, curve, interaction, carry = rng.uniform(-0.5, 0.5, 6)
    size, above, noise = rng.uniform(-0.4, 0.4), pick(rng, -np.inf, 0.0), rng.uniform(0.3, 1.5)

    def logger(x: Array, z: Array) -> Array:
        wish = leaning * x + bend * np.sin(2 * z) + rng.normal(size=len(x))
        doses: dict[str, Array] = {
            "dose": wish + 1,
            "skewed": np.exp(wish / 3),
            "often none": np.maximum(wish + 1, 0),
            "level": np.rint(wish + 1.5).clip(0, 3).astype(np.int64),
        }
        return doses[kind]

    def change(action: Array, seen: dict[str, Array]) -> Array:
        if kind == "level":
            new = np.clip(action + (1 if size > 0 else -1), 0, 3)
        elif kind == "dose":
            new = action + size
        else:
            new = action * (1 + size / 3)
        return np.where(seen["x"] > above, new, action)

    def run(people: int, target: Callable[[Array, dict[str, Array]], Array]) -> pd.DataFrame:
        (x, z), rows = rng.normal(size=(2, people)), []
        for step in range(steps):
            seen = {"x": x, "z": z}
            action = target(logger(x, z), seen)
            mean = (
                x
                + np.abs(z)
                + action * (2 * effect + curve * action / 2 + interaction * np.tanh(x))
            )
            columns = {"episode": np.arange(people), "step": step, "action": action, "mean": mean}
            rows.append(pd.DataFrame(seen | columns))
            x = rng.normal(0.5 * x + carry * (action - 1), 0.8)
        return pd.concat(rows)

    table = run(log_uniform(rng, 1500, 4000), lambda action, _: action)
    table["reward"] = rng.normal(table.pop("mean"), noise)
    # Weights that are drawn at random leave the population as it is.
    table["w"] = (1 + rng.integers(2, size=len(table)) * coin(rng, 0.3))[table["episode"]]
    log = opegym.read_log(table, observation=["x", "z"], weight="w")
    truth = float(run(_PEOPLE_FOR_TRUTH, change)["mean"].sum()) / _PEOPLE_FOR_TRUTH
    return [(f"{kind}, {steps}", opegym.evaluate(log, opegym.Shift(change)), truth)]
