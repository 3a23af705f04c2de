"""Section 7 of Madhow, Qiao, Yin and Wang: n × squared error, on adaptive and shadow logs."""

import gymnasium as gym
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from opegym import api, plots
from opegym.studies.runner import Case, Row, Study
from opegym_agents.collecting import collect
from opegym_agents.learners.tabular import SARSA, UCBVI
from opegym_evaluators.nuisance.per_step import PerStepModel

_SIZES = (100, 300, 1000)


def replicate(case: Case, rng: np.random.Generator) -> list[Row]:
    env, learner = (
        gym.make("Nonstationary-MDP-v0"),
        UCBVI() if case["logger"] == "UCB-VI" else SARSA(),
    )
    logs = {"adaptive": collect(env, learner, _SIZES[-1] + 1, seed=rng)}
    logs["shadow"] = collect(env, learner.policies, _SIZES[-1], seed=rng)
    targets: dict[str, object] = {
        name: api.target_policy(logs["shadow"], name) for name in ("uniform", "optimal")
    }
    truths = {name: api.true_value(env, target) for name, target in targets.items()}
    rows = []
    for n in _SIZES:
        if isinstance(learner, SARSA):
            targets["learned"] = np.eye(2)[learner.policies[n].argmax(axis=-1)]
        else:
            targets["learned"] = PerStepModel(
                api.estimands(logs["adaptive"][:n], {"": "uniform"}, {})[""]
            ).optimal_policy()
        truths["learned"] = api.true_value(env, targets["learned"])
        rows += [
            {
                "target": name,
                "log": kind,
                "episodes": n,
                "error": PerStepModel(estimand).value - truths[name],
            }
            for kind, log in logs.items()
            for name, estimand in api.estimands(log[:n], targets, {}).items()
        ]
    return rows


def summarise(table: pd.DataFrame) -> pd.DataFrame:
    groups = table.assign(scaled=table.episodes * table.error**2).groupby(
        ["logger", "target", "log", "episodes"], sort=False
    )
    return groups.agg(
        n_mse=("scaled", "mean"), standard_error=("scaled", "sem"), bias=("error", "mean")
    ).reset_index()


def plot(summary: pd.DataFrame) -> Figure:
    figure = plots.lines(
        summary, "episodes", "n_mse", "log", ["logger", "target"], "n × squared error"
    )
    for axes in figure.axes:  # From 0, so that a small gap looks small.
        axes.set_ylim(bottom=0)
    return figure


STUDY = Study([{"logger": "UCB-VI"}, {"logger": "SARSA"}], 2000, replicate, summarise, plot)
