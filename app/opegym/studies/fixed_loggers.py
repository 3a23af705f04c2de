"""Theorem 1 of Madhow, Qiao, Yin and Wang: predicted against measured error, without adaptivity."""

from typing import Any

import gymnasium as gym
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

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
        measured = (found.value - api.true_value(env, target)) ** 2
        rows += [
            {"target": target, "source": "measured", "n_mse": _EPISODES * measured},
            {
                "target": target,
                "source": "predicted",
                "n_mse": _EPISODES * (found.theorem_1_mse + found.start_mse),
                "from_start": _EPISODES * found.start_mse,
            },
        ]
    return rows


def summarise(table: pd.DataFrame) -> pd.DataFrame:
    groups = table.groupby(["logger", "target", "source"], sort=False)
    return groups.agg(
        n_mse=("n_mse", "mean"), standard_error=("n_mse", "sem"), from_start=("from_start", "mean")
    ).reset_index()


def plot(summary: pd.DataFrame) -> Figure:
    """Draw the prediction as a bar in two parts, and the measured error on top of it."""
    predicted, measured = (summary[summary.source == name] for name in ("predicted", "measured"))
    names = list("logger: " + predicted.logger + ", target: " + predicted.target)
    theorem = predicted.n_mse - predicted.from_start
    figure, (axes,) = plots.panels(1, 8, 1.4 + 0.4 * len(names))
    axes.barh(names, theorem, 0.6, color=plots.BLUE, alpha=0.5, label="Theorem 1's leading term")
    axes.barh(
        names, predicted.from_start, 0.6, theorem, color=plots.RED, alpha=0.7, label="start states"
    )
    axes.errorbar(
        measured.n_mse,
        names,
        xerr=2 * measured.standard_error,
        fmt="ko",
        label="measured, ± 2 standard errors",
    )
    axes.set(xlabel="n × squared error")
    axes.invert_yaxis()
    plots.legend(figure)
    return figure


STUDY = Study([{"logger": name} for name in _LOGGERS], 2000, replicate, summarise, plot)
