"""`improve` learns whom to treat under a share, a count or a sum of costs that differ by row."""

import numpy as np
import pandas as pd
from scipy.special import expit

import opegym
from opegym.studies.generator.chance import coin, log_uniform, pick
from opegym_core.arrays import FloatArray

_POINTS = 20_000


def answers(rng: np.random.Generator) -> list[tuple[str, opegym.Estimate, float]]:
    """Return the gain on treating nobody, and the true gain of the policy's `act` on batches."""
    share, leaning = rng.uniform(0.1, 0.5), pick(rng, 0.0, 0.5)
    slopes = rng.normal(0, pick(rng, 0.0, 0.3, 0.6), 3)
    slopes[0] = abs(slopes[0])

    def people(count: int) -> pd.DataFrame:
        x, z = rng.normal(size=(2, count))
        return pd.DataFrame({"x": x, "z": z, "cost": rng.uniform(0.2, 1.8, count)})

    def effect(rows: pd.DataFrame) -> FloatArray:
        return np.asarray(slopes[0] + slopes[1] * rows.x + slopes[2] * np.sign(rows.z))

    table = people(log_uniform(rng, 800, 3000))
    chance = expit(leaning * np.tanh(table.x))
    treated = rng.random(len(table)) < chance
    table["reward"] = rng.normal(np.sin(table.x) + treated * effect(table))
    table["action"] = np.where(treated, "treat", "wait")
    table["w"] = 1 + coin(rng, 0.3) * rng.random(len(table))
    if coin(rng, 0.5):
        table["propensity"] = np.where(treated, chance, 1 - chance)
    rows = pick(rng, 50, 200, 1000)
    budgets: dict[str, opegym.Budget | dict[str, float]] = {
        "share": {"treat": share},
        "count": opegym.Budget("treat", total=round(rows * share), rows=rows),
        "costs": opegym.Budget({"treat": "cost"}, total=rows * share, rows=rows),
    }
    log, kind = (
        opegym.read_log(table, observation=["x", "z", "cost"], weight="w"),
        pick(rng, *budgets),
    )
    found = opegym.improve(log, budget=budgets[kind], baseline="wait")

    everyone = people(_POINTS)
    batches = (everyone[start : start + rows] for start in range(0, _POINTS, rows))
    gets = pd.concat([found.policy.act(batch, seed=rng) for batch in batches]) == "treat"
    return [(kind, found.gain, float(np.mean(gets * effect(everyone))))]
