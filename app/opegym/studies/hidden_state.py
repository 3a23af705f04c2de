"""Error and coverage of the hidden-state methods, beyond the default example."""

import gymnasium as gym
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from opegym import api, plots
from opegym.studies import problems
from opegym.studies.runner import Case, Row, Study, accuracy, scored
from opegym_agents.collecting import collect
from opegym_evaluators.options import MethodName

_REPAIRS = ("fix-if-hot", "never-fix")


def replicate(case: Case, rng: np.random.Generator) -> list[Row]:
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


def plot(summary: pd.DataFrame) -> Figure:
    names = summary.problem + ", " + summary.episodes.map("{:,}".format) + ", " + summary.policy
    return plots.dots(summary.assign(name=names), "name", ["rmse", "coverage"], "method")


_SIZES = {
    "maintenance": (3000,),
    "noisy": (10_000,),
    "random": (10_000,),
    "decoupled": (10_000, 100_000),
    "strong-proxy": (10_000, 100_000),
}
STUDY = Study(
    cases=[{"problem": name, "episodes": n} for name, sizes in _SIZES.items() for n in sizes],
    replications=200,
    replicate=replicate,
    summarise=lambda table: accuracy(table, ["problem", "episodes", "policy", "method"]),
    plot=plot,
)
