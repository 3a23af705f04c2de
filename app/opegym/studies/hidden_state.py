"""Error and coverage of the hidden-state methods, on the example from Mannor's talk and beyond it."""

import dataclasses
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
from opegym_evaluators.options import MethodName

_REPAIRS = ("fix-if-hot", "never-fix")
_KEYS = ["problem", "episodes", "policy"]
_SIZES = {
    "maintenance": (3000,),
    "noisy": (10_000,),
    "random": (10_000,),
    "decoupled": (10_000, 100_000),
    "strong-proxy": (10_000, 100_000),
}


def _by_size(case: Case, rng: np.random.Generator) -> list[Row]:
    """Return the methods' results on the example, beside weighting with and without the secret."""
    env = gym.make("Maintenance-POMDP-v0")
    oracle = collect(env, "expert", case["episodes"], seed=rng, oracle=True)
    log = dataclasses.replace(oracle, propensity=None, hidden_state=None)
    fit, rows = api.fit_latent(log), []
    for policy in _REPAIRS:
        found = {
            "naive sampling": api.evaluate(log, policy, method="pdis"),
            "true propensities": api.evaluate(oracle, policy, method="pdis"),
            "proximal (Theorem 1)": api.evaluate(log, policy, method="proximal"),
            "proximal-history": api.evaluate(log, policy, method="proximal-history"),
            "latent": api.evaluate(log, policy, fit=fit),
        }
        truth = api.true_value(env, policy)
        rows += [{"policy": policy, "method": x, **scored(found[x], truth)} for x in found]
    return rows


def _plot_by_size(summary: pd.DataFrame) -> Figure:
    label = "median absolute error"
    return plots.lines(summary, "episodes", "median_error", "method", ["policy"], label, log_y=True)


def _by_problem(case: Case, rng: np.random.Generator) -> list[Row]:
    """Return the results of the methods that suit a problem."""
    problem, logger = case["problem"], "expert"
    methods: list[MethodName] = ["latent"]
    policies: dict[str, object] = {name: name for name in _REPAIRS}
    if problem == "random":
        states = int(rng.integers(2, 5))
        env, logger, methods = problems.random_pomdp(rng, states), "logger", ["latent", "wpdis"]
        policies = {"random": problems.random_table(rng, states + 1, 2)}
    elif problem == "decoupled":
        env, logger, methods = gym.make("Decoupled-POMDP-v0"), "clinician", ["decoupled"]
        policies = {name: name for name in ("treat-if-positive", "always-treat", "never-treat")}
    elif problem == "strong-proxy":
        env, methods = problems.strong_proxy_maintenance(), ["proximal"]
    else:
        env = gym.make("Maintenance-POMDP-v0", reward_noise=5 * (problem == "noisy"))
    log = collect(env, logger, case["episodes"], seed=rng)
    fit = api.fit_latent(log) if "latent" in methods else None
    return [
        {"policy": name, "method": method}
        | scored(api.evaluate(log, policy, method=method, fit=fit), api.true_value(env, policy))
        for name, policy in policies.items()
        for method in methods
    ]


BY_SIZE = Study(
    [{"episodes": episodes} for episodes in (1000, 10_000, 100_000)],
    50,
    _by_size,
    partial(accuracy, keys=["policy", "method", "episodes"]),
    _plot_by_size,
)
BY_PROBLEM = Study(
    [{"problem": name, "episodes": n} for name, sizes in _SIZES.items() for n in sizes],
    200,
    _by_problem,
    partial(accuracy, keys=[*_KEYS, "method"]),
    partial(plots.dots, name=_KEYS, measures=["rmse", "coverage"], series="method"),
)
