"""Error against the size of the log, on the maintenance example from Mannor's talk."""

import dataclasses

import gymnasium as gym
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from opegym import api, plots
from opegym.studies.runner import Case, Row, Study, accuracy, scored
from opegym_agents.collecting import collect


def replicate(case: Case, rng: np.random.Generator) -> list[Row]:
    env = gym.make("Maintenance-POMDP-v0")
    oracle = collect(env, "expert", case["episodes"], seed=rng, oracle=True)
    log = dataclasses.replace(oracle, propensity=None, hidden_state=None)
    fit, rows = api.fit_latent(log), []
    for policy in ("fix-if-hot", "never-fix"):
        estimates = {
            "naive sampling": api.evaluate(log, policy, method="pdis"),
            "true propensities": api.evaluate(oracle, policy, method="pdis"),
            "proximal (Theorem 1)": api.evaluate(log, policy, method="proximal"),
            "proximal-history": api.evaluate(log, policy, method="proximal-history"),
            "latent": api.evaluate(log, policy, fit=fit),
        }
        truth = api.true_value(env, policy)
        rows += [
            {"policy": policy, "method": name, **scored(e, truth)} for name, e in estimates.items()
        ]
    return rows


def plot(summary: pd.DataFrame) -> Figure:
    return plots.lines(
        summary,
        "episodes",
        "median_error",
        "method",
        ["policy"],
        "median absolute error",
        log_y=True,
    )


STUDY = Study(
    cases=[{"episodes": episodes} for episodes in (1000, 10_000, 100_000)],
    replications=50,
    replicate=replicate,
    summarise=lambda table: accuracy(table, ["policy", "method", "episodes"]),
    plot=plot,
)
