"""Regret of each bandit learner, by the number of observed features and the size of the log."""

import warnings
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from opegym import plots
from opegym.studies.runner import Case, Study
from opegym.studies.scoring import Row
from opegym_agents.collecting import collect
from opegym_core.arrays import FloatArray
from opegym_core.data.spaces import Finite
from opegym_core.policies.base import Policy
from opegym_envs.bandit import ConfoundedBanditEnv
from opegym_evaluators.bandits.learner import OFUL
from opegym_evaluators.bandits.querying import ask

_ROUNDS = 50_000
_MARKS = np.arange(2500, _ROUNDS + 1, 2500)
_TICKS = (2500, 5000, 10_000, 25_000, _ROUNDS)
_KEYS = ["observed", "rows", "noise"]
_CASES = [(observed, rows, 2.0) for observed in (5, 10, 15) for rows in (1000, 10_000, 1_000_000)]
_CASES += [(15, 100, 2.0), (15, 300, 2.0), (15, 1_000_000, 0.5)]


class _Shifted(Policy):
    """The logger with its arms moved along by one."""

    def __init__(self, policy: Any) -> None:
        self._policy = policy

    def probabilities(self, observation: Any, step: Any, memory: Any) -> FloatArray:
        return np.asarray(np.roll(self._policy.probabilities(observation, step, memory), 1, axis=1))


def true_matrices(
    env: ConfoundedBanditEnv, rng: np.random.Generator, contexts: int = 1_000_000
) -> FloatArray:
    """Return each M_a = (I, R11⁻¹R12) from many contexts weighted by the logger."""
    moments = np.zeros((env.arms, env.observed, env.features))
    for _ in range(contexts // 10_000):
        x = env.contexts(10_000, rng)
        chances = ask(env.policies["behavior"], x, Finite(range(env.arms)))
        moments += (chances.T[:, None] * x[:, : env.observed].T) @ x
    return np.asarray(np.linalg.solve(moments[:, :, : env.observed], moments))


def replicate(case: Case, rng: np.random.Generator) -> list[Row]:
    env = ConfoundedBanditEnv(
        observed=case["observed"], noise=case["noise"], instance=int(rng.integers(2**31))
    )
    log, behavior = collect(env, "behavior", case["rows"], seed=rng), env.policies["behavior"]
    contexts = env.contexts(_ROUNDS, rng)
    means = contexts @ env.weights.T
    rewards = means + env.noise * rng.standard_normal((_ROUNDS, 1))
    estimated = {"constraints": "estimated", "behavior": behavior}
    learners: dict[str, dict[str, Any]] = {
        "plain OFUL": {"constraints": "none"},
        "naive": {"constraints": "naive"},
        "Algorithm 1": {"constraints": "known", "matrices": true_matrices(env, rng)},
        "Algorithm 2": estimated,
        "Algorithm 2, restarts": {**estimated, "restart": True},
        "soft": {"behavior": behavior},
        "soft, Thompson": {"behavior": behavior, "thompson": True},
        "soft, no queries": {},
        "soft, wrong logger": {"behavior": _Shifted(behavior)},
    }
    rows = []
    for name, options in learners.items():
        # The smallest logs leave arms unconstrained.
        with warnings.catch_warnings(action="ignore"):
            arms = OFUL(log, features=env.features, seed=rng, **options).run(contexts, rewards)
        regret = np.cumsum(means.max(axis=1) - means[np.arange(_ROUNDS), arms])
        rows += [{"learner": name, "round": mark, "regret": regret[mark - 1]} for mark in _MARKS]
    return rows


def summarise(table: pd.DataFrame) -> pd.DataFrame:
    groups = table.groupby([*_KEYS, "learner", "round"], sort=False).regret
    summary = groups.agg(regret="mean", standard_error="sem").reset_index()
    plain = summary.regret.where(summary.learner == "plain OFUL").groupby(
        [summary[k] for k in (*_KEYS, "round")]
    )
    return summary.assign(share_of_plain=summary.regret / plain.transform("max"))


def plot(summary: pd.DataFrame) -> Figure:
    """Return the main learners on log scales, where the slope tells linear regret from √T."""
    main = summary[~summary.learner.str.startswith("soft, ")]
    figure = plots.lines(main, "round", "regret", "learner", _KEYS, "cumulative regret", log_y=True)
    figure.set_figwidth(max(figure.get_figwidth(), 6.5))  # One panel is narrower than the legend.
    for axes in figure.axes:
        axes.set_xticks(_TICKS, [f"{tick:,}" for tick in _TICKS])
        axes.set_xticks([], minor=True)
    return figure


STUDY = Study(
    [dict(zip(_KEYS, case, strict=True)) for case in _CASES],
    12,
    replicate,
    summarise,
    plot,
    headline=lambda summary: summary[summary["round"] == _ROUNDS],
)
