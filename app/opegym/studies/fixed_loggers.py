"""Theorem 1 of Madhow, Qiao, Yin and Wang: predicted against measured error, without adaptivity."""

from typing import Any

import gymnasium as gym
import numpy as np
import pandas as pd

from opegym import api, plots
from opegym.studies.runner import Case, Row, Study
from opegym_agents.collecting import collect

_EPISODES = 1000
_LOGGERS = {"uniform": (0.5,), "alternating": (0.1, 0.7), "three": (0.2, 0.5, 0.9)}


def replicate(case: Case, rng: np.random.Generator) -> list[Row]:
    env = gym.make("Nonstationary-MDP-v0")
    log = collect(
        env,
        [{0: {0: 1 - p, 1: p}, 1: {0: 1 - p, 1: p}} for p in _LOGGERS[case["logger"]]],
        _EPISODES,
        seed=rng,
    )
    rows: list[dict[str, Any]] = []
    for target in ("uniform", "optimal"):
        found = api.exploration(log, target)
        errors = {
            "measured": (found.value - api.true_value(env, target)) ** 2,
            "predicted": found.theorem_1_mse + found.start_mse,
        }
        rows += [
            {"target": target, "source": name, "n_mse": _EPISODES * error}
            for name, error in errors.items()
        ]
    return rows


def summarise(table: pd.DataFrame) -> pd.DataFrame:
    groups = table.groupby(["logger", "target", "source"], sort=False).n_mse
    return groups.agg(n_mse="mean", standard_error="sem").reset_index()


STUDY = Study(
    [{"logger": name} for name in _LOGGERS],
    2000,
    replicate,
    summarise,
    lambda summary: plots.dots(
        summary.assign(name=summary.logger + " logger, " + summary.target),
        "name",
        ["n_mse"],
        "source",
    ),
)
