"""Stabilised against plain weights, on one-step logs with features from Thompson sampling."""

from functools import partial

import numpy as np
import pandas as pd

from opegym import api, plots
from opegym.studies.runner import Case, Study
from opegym.studies.scoring import Row, accuracy, scored
from opegym_core.arrays import FloatArray, IntArray, draw_each
from opegym_core.data.log import Log
from opegym_evaluators.evaluation import evaluate

_FEATURES, _BATCH, _DRAWS, _DECAY = ["x", "y", "z"], 50, 100, 0.7
_KEYS = ["arms", "signal", "rows"]
_CASES = [(3, 0.0, 5000), (2, 0.4, 5000), (2, 1.0, 5000), (3, 0.4, 5000), (3, 1.0, 20_000)]


def _inputs(rng: np.random.Generator, rows: int) -> FloatArray:
    return np.column_stack([np.ones(rows), rng.normal(size=(rows, len(_FEATURES)))])


def thompson_log(
    rng: np.random.Generator, arms: int, signal: float, rows: int
) -> tuple[Log, dict[str, tuple[object, float]]]:
    """Return a linear sampler's log, whose floor on each arm falls as t^-0.7, and targets' values."""
    slopes = signal * rng.normal(size=(1 + len(_FEATURES), arms)) / 2

    def means(inputs: FloatArray) -> FloatArray:
        return np.asarray(
            inputs @ slopes + signal * np.sin(2 * inputs[:, [1]] + np.arange(arms)) / 2
        )

    inputs, batches = _inputs(rng, rows), []
    precision, sums = np.tile(np.eye(len(slopes)), (arms, 1, 1)), np.zeros((arms, len(slopes)))
    for start in range(0, rows, _BATCH):
        seen, covariance = inputs[start : start + _BATCH], np.linalg.inv(precision)
        centre = np.einsum("ni,aij,aj->na", seen, covariance, sums)
        spread = np.sqrt(np.einsum("ni,aij,nj->na", seen, covariance, seen))
        winners = rng.normal(centre, spread, (_DRAWS, *centre.shape)).argmax(axis=2)
        floor = (start + 1) ** -_DECAY / arms
        chances = floor + (1 - arms * floor) * np.eye(arms)[winners].mean(axis=0)
        action = draw_each(chances, rng)
        taken = np.arange(len(seen)), action
        reward = rng.normal(means(seen)[taken])
        np.add.at(precision, action, seen[:, :, None] * seen[:, None])
        np.add.at(sums, action, seen * reward[:, None])
        batches.append({"action": action, "reward": reward, "propensity": chances[taken]})
    table = pd.concat(map(pd.DataFrame, batches), ignore_index=True)
    table[_FEATURES] = inputs[:, 1:]

    def actions(inputs: FloatArray) -> dict[str, IntArray]:
        best = (inputs @ slopes).argmax(axis=1)
        return {"one arm": 0 * best, "a rule": 1 * (inputs[:, 2] > 0), "best linear": best}

    fresh = _inputs(rng, 400_000)
    paid = means(fresh)
    values = {x: float(np.choose(y, paid.T).mean()) for x, y in actions(fresh).items()}
    targets: dict[str, tuple[object, float]] = {
        x: (y, values[x]) for x, y in actions(inputs).items()
    }
    return api.read_log(table, observation=_FEATURES), targets


def _replicate(case: Case, rng: np.random.Generator) -> list[Row]:
    log, targets = thompson_log(rng, *(case[key] for key in _KEYS))
    estimands = api.estimands(log, {name: x for name, (x, _) in targets.items()}, {})
    return [
        {"target": name, "method": method, **scored(evaluate(x, method).estimate, targets[name][1])}
        for name, x in estimands.items()
        for method in ("wdr", "auto")
    ]


def _summarise(table: pd.DataFrame) -> pd.DataFrame:
    """Return the accuracy with the median width, since a bound may have no ends."""
    keys = [*_KEYS, "target", "method"]
    return accuracy(table, keys).assign(width=table.groupby(keys, sort=False).width.median().array)


STUDY = Study(
    [dict(zip(_KEYS, case, strict=True)) for case in _CASES],
    100,
    _replicate,
    _summarise,
    partial(plots.dots, name=[*_KEYS, "target"], measures=["coverage", "width"], series="method"),
)
