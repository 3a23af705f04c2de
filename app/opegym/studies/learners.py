"""The counted model's error and intervals on logs from fixed loggers and from learners.

The first two studies follow Madhow, Qiao, Yin and Wang (2023).
"""

from functools import partial

import gymnasium as gym
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from opegym import api, plots
from opegym.studies import problems
from opegym.studies.runner import Case, Study
from opegym.studies.scoring import Row, accuracy, scored
from opegym_agents.collecting import collect
from opegym_agents.learners.tabular import SARSA, UCBVI
from opegym_core.arrays import ratio
from opegym_core.data.log import Log
from opegym_evaluators.evaluation import evaluate
from opegym_evaluators.nuisance.per_step import PerStepModel
from opegym_evaluators.results import Estimate, around

_ENVIRONMENT, _TARGETS = "Nonstationary-MDP-v0", ("uniform", "optimal")
_SIZES = (100, 300, 1000)
_FIXED_LOGGERS = {"uniform": (0.5,), "alternating": (0.1, 0.7), "three": (0.2, 0.5, 0.9)}
_KEYS = ["problem", "logger", "target", "episodes"]
_COVERAGE_CASES = [
    ("nonstationary", "uniform", "optimal", 1000),
    ("nonstationary", "ucb-vi", "optimal", 1000),
    ("nonstationary", "ucb-vi", "uniform", 1000),
    ("nonstationary", "sarsa", "optimal", 1000),
    ("bandit", "greedy", "always-0", 1000),
    ("bandit", "thompson", "uniform", 1000),
    ("flat", "ucb-vi", "uniform", 1000),
    ("flat", "sarsa", "uniform", 1000),
    ("flat", "thompson", "uniform", 1000),
    ("flat", "uniform", "learned", 1000),
    ("flat-30", "timid", "uniform", 1000),
    ("flat", "timid", "uniform", 10_000),
    ("flat", "thompson", "uniform", 10_000),
    ("nonstationary", "ucb-vi", "optimal", 10_000),
    ("random-5x3", "stops-when-best", "uniform", 3000),
]


def _plug_in(log: Log, target: object) -> PerStepModel:
    return PerStepModel(api.estimands(log, {"": target}, {})[""])


def _mean_n_mse(table: pd.DataFrame, keys: list[str], **more: tuple[str, str]) -> pd.DataFrame:
    """Return the mean of n × squared error, with its standard error, for each combination of keys."""
    groups = table.groupby(["logger", "target", *keys], sort=False)
    return groups.agg(
        n_mse=("n_mse", "mean"), standard_error=("n_mse", "sem"), **more
    ).reset_index()


def _adaptive(case: Case, rng: np.random.Generator) -> list[Row]:
    """Return Section 7's errors: on a learner's log, and on a shadow log of the same policies."""
    env, learner = gym.make(_ENVIRONMENT), UCBVI() if case["logger"] == "UCB-VI" else SARSA()
    logs = {"adaptive": collect(env, learner, _SIZES[-1] + 1, seed=rng)}
    logs["shadow"] = collect(env, learner.policies, _SIZES[-1], seed=rng)
    targets: dict[str, object] = {x: api.target_policy(logs["shadow"], x) for x in _TARGETS}
    rows = []
    for n in _SIZES:
        if isinstance(learner, SARSA):
            targets["learned"] = np.eye(2)[learner.policies[n].argmax(axis=-1)]
        else:
            targets["learned"] = _plug_in(logs["adaptive"][:n], "uniform").optimal_policy()
        truths = {name: api.true_value(env, target) for name, target in targets.items()}
        for kind, log in logs.items():
            for name, estimand in api.estimands(log[:n], targets, {}).items():
                error = PerStepModel(estimand).value - truths[name]
                rows.append({"target": name, "log": kind, "episodes": n, "error": error})
    return rows


def _summarise_adaptive(table: pd.DataFrame) -> pd.DataFrame:
    scaled = table.assign(n_mse=table.episodes * table.error**2)
    return _mean_n_mse(scaled, ["log", "episodes"], bias=("error", "mean"))


def _plot_adaptive(summary: pd.DataFrame) -> Figure:
    by = ["logger", "target"]
    figure = plots.lines(summary, "episodes", "n_mse", "log", by, "n × squared error")
    for axes in figure.axes:  # From 0, so that a small gap looks small.
        axes.set_ylim(bottom=0)
    return figure


def _fixed(case: Case, rng: np.random.Generator) -> list[Row]:
    """Return the measured error beside Theorem 1's, to which that of the start states is added."""
    env, n = gym.make(_ENVIRONMENT), _SIZES[-1]
    loggers = [{o: {0: 1 - p, 1: p} for o in (0, 1)} for p in _FIXED_LOGGERS[case["logger"]]]
    log = collect(env, loggers, n, seed=rng)
    rows: list[Row] = []
    for target in _TARGETS:
        found = api.exploration(log, target)
        measured = n * (found.value - api.true_value(env, target)) ** 2
        predicted, start = n * (found.theorem_1_mse + found.start_mse), n * found.start_mse
        rows += [
            {"target": target, "source": "measured", "n_mse": measured},
            {"target": target, "source": "predicted", "n_mse": predicted, "from_start": start},
        ]
    return rows


def _wald(model: PerStepModel, episodes: int) -> Estimate:
    """Return the textbook interval, which takes each cell's visits for independent."""
    spread = model.target_occupancy**2 * model.outcome_variance
    of_cells = ratio(spread, np.maximum(model.visits - 1, 1)).sum()
    half_width = 1.96 * np.sqrt(model.start_variance / episodes + of_cells)
    return Estimate(model.value, around(model.value, half_width), "wald", "supported", 0.95)


def _coverage(case: Case, rng: np.random.Generator) -> list[Row]:
    """Return the textbook interval beside those of the methods that allow for a learner."""
    makers = {
        "nonstationary": lambda: gym.make(_ENVIRONMENT),
        "bandit": lambda: problems.flat(1, states=1),
        "flat": lambda: problems.flat(10),
        "flat-30": lambda: problems.flat(30),
        "random-5x3": lambda: problems.random_mdp(rng, 5, 3, 4),
    }
    env, target = makers[case["problem"]](), case["target"]
    logger = UCBVI(0.5) if case["logger"] in ("timid", "stops-when-best") else case["logger"]
    log = collect(env, logger, case["episodes"], seed=rng)
    if case["logger"] == "stops-when-best":
        beginnings = (log[:n] for n in range(300, len(log) + 1, 300))
        log = max(beginnings, key=lambda beginning: _plug_in(beginning, target).value)
    if learned := target == "learned":
        target = _plug_in(log, "uniform").optimal_policy()
    elif target == "always-0":
        target = 0
    estimand = api.estimands(log, {"": target}, {"pool": False, "learned": learned})[""]
    found = [_wald(PerStepModel(estimand), len(log))]
    found += [evaluate(estimand, method).estimate for method in ("adaptive", "certified")]
    truth = api.true_value(env, target)
    return [{"method": estimate.method, **scored(estimate, truth)} for estimate in found]


ADAPTIVE = Study(
    [{"logger": "UCB-VI"}, {"logger": "SARSA"}],
    2000,
    _adaptive,
    _summarise_adaptive,
    _plot_adaptive,
)
FIXED = Study(
    [{"logger": name} for name in _FIXED_LOGGERS],
    2000,
    _fixed,
    lambda table: _mean_n_mse(table, ["source"], from_start=("from_start", "mean")),
    partial(plots.dots, name=["logger", "target"], measures=["n_mse"], series="source"),
)
COVERAGE = Study(
    [dict(zip(_KEYS, case, strict=True)) for case in _COVERAGE_CASES],
    500,
    _coverage,
    partial(accuracy, keys=[*_KEYS, "method"]),
    partial(plots.dots, name=_KEYS, measures=["coverage", "width"], series="method"),
)
