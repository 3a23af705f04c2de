"""How good is the policy that `improve` learns, and how honest is its gain?

`only` selects a `scenario`, or a `source`:

- "designed": the policy's true value in three known environments, beside other planners'.
- "development", "held-out", "tables", "panels" and "held-out panels": the generator's families, in
  `generator/improving.py`.
- "noise": logs in which no action affects any reward, so that any claim of a gain is false.
"""

from collections.abc import Callable

import gymnasium as gym
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from opegym import api, plots
from opegym.improving import improve
from opegym.studies import problems, pure_noise
from opegym.studies.generator import CASES, improving
from opegym.studies.runner import Case, Study
from opegym.studies.scoring import Row
from opegym_agents.collecting import collect
from opegym_agents.learners.tabular import UCBVI
from opegym_core.data.log import Log
from opegym_envs.nonstationary import optimal_table
from opegym_envs.truth import tables_of
from opegym_evaluators.nuisance.per_step import PerStepModel

DESIGNED, NOISE = "designed", "noise"
_DESIGNS: dict[str, tuple[str, Callable[[], object], int]] = {
    "nonstationary": ("Nonstationary-MDP-v0", UCBVI, 3000),
    "maintenance": ("Maintenance-POMDP-v0", lambda: "expert", 10_000),
    "frozen-lake": ("FrozenLake-v1", lambda: "uniform", 20_000),
}
_HEADLINE = [
    *("scenario", "source", "method", "logs", "value", "worst_value", "best", "share_of_best"),
    *("supported", "covered", "safe", "safe_and_worse", "share_of_best_gain"),
]
#: Each panel's measure, and the target to mark in it.
_PANELS = {"supported": 0.8, "covered": 0.93, "safe_and_worse": 0.025, "share_of_best_gain": None}
_PANELS |= dict.fromkeys(("safe", "share_of_best", "value", "best"))


def replicate(case: Case, rng: np.random.Generator) -> list[Row]:
    name = case["scenario"]
    if case["source"] == DESIGNED:
        return _designed(name, rng)
    if case["source"] == NOISE:
        return [improving.reported(improving.attempt(pure_noise.DRAWS[name](rng)))]
    return improving.replicate(case, rng)


def _designed(name: str, rng: np.random.Generator) -> list[Row]:
    """Return the true values. With a hidden state, `best` is that of a policy without memory."""
    environment, logger, episodes = _DESIGNS[name]
    env = gym.make(environment)
    log, model = collect(env, logger(), episodes, seed=rng), tables_of(env)
    found = improve(log)
    row = improving.reported(found) | {"value": api.true_value(env, found.policy)}
    if model.emissions is None:
        return [row | {"best": api.true_value(env, optimal_table(model))}]
    naive = {"method": "naive model", "value": api.true_value(env, _best_in_counts(log))}
    best = {"best": problems.best_without_memory(model)}
    return [row | best, naive | best]


def _best_in_counts(log: Log) -> object:
    """Return the plan from the whole log that takes each observation for the state."""
    return PerStepModel(api.estimands(log, {"": "uniform"}, {})[""]).optimal_policy()


def summarise(table: pd.DataFrame) -> pd.DataFrame:
    """Return the rows of the designed problems, of the generator's, and of pure noise."""
    ways = {DESIGNED: _summarise_designed, NOISE: _summarise_noise}
    sources = table.groupby("source", sort=False)
    summaries = [ways.get(str(name), improving.summarise)(rows) for name, rows in sources]
    return pd.concat(summaries, ignore_index=True)


def _summarise_designed(table: pd.DataFrame) -> pd.DataFrame:
    table = table.astype({"safe": float})
    summary = table.groupby(["scenario", "source", "method"], sort=False).agg(
        logs=("value", "size"),
        value=("value", "mean"),
        worst_value=("value", "min"),
        best=("best", "mean"),
        safe=("safe", "mean"),
    )
    best = summary.best.where(summary.best > 0)  # A share of a cost would mislead.
    return summary.assign(share_of_best=summary.value / best).reset_index()


def _summarise_noise(table: pd.DataFrame) -> pd.DataFrame:
    table = table.astype({"supported": float, "safe": float})
    pooled = pd.concat([table, table.assign(scenario=improving.ALL)])
    groups = pooled.groupby(["scenario", "source", "method"], sort=False)
    return groups.agg(
        logs=("safe", "size"), supported=("supported", "mean"), safe=("safe", "mean")
    ).reset_index()


def plot(summary: pd.DataFrame) -> Figure:
    """Return a row for each scenario, and a panel for each measure that any of them has."""
    measures = [name for name in _PANELS if name in summary and summary[name].notna().any()]
    rows = summary.assign(scenario=summary.source + ": " + summary.scenario)
    figure = plots.dots(rows, "scenario", measures, "method")
    for axes, measure in zip(figure.axes, measures, strict=True):
        if (target := _PANELS[measure]) is not None:
            axes.axvline(target, color=plots.GREY, linestyle="--")
            axes.set_xlabel(f"{axes.get_xlabel()} (dashed: target)")
    return figure


STUDY = Study(
    [
        *({"scenario": name, "source": DESIGNED} for name in _DESIGNS),
        *CASES,
        *({"scenario": name, "source": NOISE} for name in pure_noise.DRAWS),
    ],
    50,
    replicate,
    summarise,
    plot,
    lambda summary: summary.filter(_HEADLINE),
)
