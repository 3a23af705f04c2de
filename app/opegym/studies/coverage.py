"""Coverage and width of intervals on logs that a learner collected."""

import gymnasium as gym
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from opegym import api, plots
from opegym.studies import problems
from opegym.studies.runner import Case, Row, Study, accuracy, scored
from opegym_agents.collecting import collect
from opegym_agents.learners.tabular import UCBVI
from opegym_core.arrays import ratio
from opegym_core.data.log import Log
from opegym_evaluators import evaluation
from opegym_evaluators.nuisance.per_step import PerStepModel
from opegym_evaluators.results.estimate import Estimate
from opegym_evaluators.results.interval import around

_KEYS = ["problem", "logger", "target", "episodes"]
_CASES = [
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


def _wald(model: PerStepModel, episodes: int) -> Estimate:
    """The textbook interval, which takes each cell's visits for independent."""
    cells = ratio(
        model.target_occupancy**2 * model.outcome_variance,
        np.maximum(model.visits - 1, 1),
    )
    half_width = 1.96 * np.sqrt(model.start_variance / episodes + cells.sum())
    return Estimate(model.value, around(model.value, half_width), "wald", "supported", 0.95)


def replicate(case: Case, rng: np.random.Generator) -> list[Row]:
    makers = {
        "nonstationary": lambda: gym.make("Nonstationary-MDP-v0"),
        "bandit": lambda: problems.flat(1, states=1),
        "flat": lambda: problems.flat(10),
        "flat-30": lambda: problems.flat(30),
        "random-5x3": lambda: problems.random_mdp(rng, 5, 3, 4),
    }
    env, target = makers[case["problem"]](), case["target"]
    logger = UCBVI(0.5) if case["logger"] in ("timid", "stops-when-best") else case["logger"]
    log = collect(env, logger, case["episodes"], seed=rng)
    if case["logger"] == "stops-when-best":
        log = max(
            (log[:n] for n in range(300, len(log) + 1, 300)),
            key=lambda part: _plug_in(part, target).value,
        )
    learned = target == "learned"
    target = (
        _plug_in(log, "uniform").optimal_policy()
        if learned
        else [1, 0]
        if target == "always-0"
        else target
    )
    estimand = api.estimands(log, {"": target}, {"pool": False, "learned": learned})[""]
    found = [
        _wald(PerStepModel(estimand), len(log)),
        *(evaluation.evaluate(estimand, m).estimate for m in ("adaptive", "certified")),
    ]
    truth = api.true_value(env, target)
    return [{"method": estimate.method, **scored(estimate, truth)} for estimate in found]


def plot(summary: pd.DataFrame) -> Figure:
    named = summary.assign(name=summary[_KEYS].astype(str).agg(", ".join, axis=1))
    return plots.dots(named, "name", ["coverage", "width"], "method")


STUDY = Study(
    [dict(zip(_KEYS, case, strict=True)) for case in _CASES],
    500,
    replicate,
    lambda table: accuracy(table, [*_KEYS, "method"]),
    plot,
)
