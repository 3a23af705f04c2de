"""How good is the policy that `improve` learns, and how honest is its gain?

`only` selects a `scenario`, or a `source`:

- "designed": the policy's true value in three known environments, beside other planners'.
- "development", "held-out" and "tables": the generator's families, in `generator/improving.py`.
- "noise": logs in which no action affects any reward, so that any claim of a gain is false.
"""

from collections.abc import Callable

import gymnasium as gym
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure

from opegym import api, plots
from opegym.improving import improve
from opegym.studies import problems, pure_noise
from opegym.studies.generator import improving
from opegym.studies.runner import Case, Row, Study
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
_MOST_FALSE_CLAIMS = 0.05


def replicate(case: Case, rng: np.random.Generator) -> list[Row]:
    name = case["scenario"]
    if case["source"] == DESIGNED:
        return _designed(name, rng)
    if case["source"] == NOISE:
        return [improving.reported(improving.attempt(pure_noise.DRAWS[name](rng)))]
    return improving.replicate(case, rng)


def _designed(name: str, rng: np.random.Generator) -> list[Row]:
    """Where the state is hidden, `best` is that of a policy of the observation and the step."""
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
    """Plan as if each observation were the state, with the whole log."""
    return PerStepModel(api.estimands(log, {"": "uniform"}, {})[""]).optimal_policy()


def summarise(table: pd.DataFrame) -> pd.DataFrame:
    """Return the rows of the designed problems, of the generator's, and of pure noise."""
    designed, noise = (table[table.source == source] for source in (DESIGNED, NOISE))
    generated = table[~table.source.isin([DESIGNED, NOISE])]
    parts = [_summarise_designed(designed)] if len(designed) else []
    parts += [improving.summarise(generated)] if len(generated) else []
    parts += [_summarise_noise(noise)] if len(noise) else []
    return pd.concat(parts, ignore_index=True)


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
    """Draw a band of panels for the designed problems, one for the generator's, and one for noise."""
    designed, noise = (summary[summary.source == source] for source in (DESIGNED, NOISE))
    generated = summary[~summary.source.isin([DESIGNED, NOISE])]
    bands = [
        (rows, draw, height)
        for rows, draw, height in (
            (designed, _draw_designed, 2.0),
            (generated, _draw_generated, 1 + 0.22 * len(generated)),
            (noise, _draw_noise, 1.9),
        )
        if len(rows)
    ]
    heights = [height for _, _, height in bands]
    figure = Figure(figsize=(12, sum(heights)), layout="constrained")
    parts = figure.subfigures(len(bands), squeeze=False, height_ratios=heights).ravel()
    for (rows, draw, _), part in zip(bands, parts, strict=True):
        draw(part, rows)
    return figure


def _draw_designed(part: SubFigure, summary: pd.DataFrame) -> None:
    groups = summary.groupby("scenario", sort=False)
    grid = part.subplots(1, len(groups), squeeze=False)[0]
    for axes, (name, rows) in zip(grid, groups, strict=True):
        _dots(axes, list(rows.method), rows.value, rows.best.iloc[0])
        axes.hlines(range(len(rows)), rows.worst_value, rows.value, color=plots.BLUE)
        best = "best without memory" if name == "maintenance" else "optimal"
        axes.set(title=name, xlabel=f"true value, worst to mean\n(dashed: {best})")


def _draw_generated(part: SubFigure, summary: pd.DataFrame) -> None:
    names = list(summary.source + ": " + summary.scenario)
    grid = part.subplots(1, len(_PANELS), sharey=True)
    for axes, (measure, target) in zip(grid, _PANELS.items(), strict=True):
        _dots(axes, names, summary[measure], target)
        axes.set(xlabel=measure.replace("_", " ") + " (dashed: target)" * (target is not None))


def _draw_noise(part: SubFigure, summary: pd.DataFrame) -> None:
    axes = part.subplots()
    _dots(axes, list(summary.scenario), summary.safe, _MOST_FALSE_CLAIMS)
    axes.set(xlabel="share of logs of pure noise on which a gain is claimed (dashed: limit)")
    axes.set_xlim(left=-0.002)


def _dots(axes: Axes, names: list[str], values: "pd.Series[float]", mark: float | None) -> None:
    axes.scatter(values, range(len(names)), color=plots.BLUE, s=22)
    if mark is not None:
        axes.axvline(mark, color=plots.GREY, linestyle="--")
    axes.set_yticks(range(len(names)), names)
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)


def headline(summary: pd.DataFrame) -> pd.DataFrame:
    rows = summary.filter(_HEADLINE)
    return rows.astype(object).where(rows.notna(), "")


STUDY = Study(
    [
        *({"scenario": name, "source": DESIGNED} for name in _DESIGNS),
        *improving.CASES,
        *({"scenario": name, "source": NOISE} for name in pure_noise.DRAWS),
    ],
    50,
    replicate,
    summarise,
    plot,
    headline,
)
