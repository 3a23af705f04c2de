"""Run an input at each stated limit, and one just past it, each in a process capped at 4 GB.

    python benchmarks/limits.py [--slow] [NAME ...]

The first must work, and the second must be refused quickly. Without --slow, an input that takes
minutes at its limit is only tried past it.
"""

import argparse
import resource
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import gymnasium as gym
import numpy as np

import opegym
from opegym_core import limits

CAP = 4 * 2**30
QUICK_SECONDS = 10  # Of processor time, which includes loading and compiling the libraries.


def log_of(episodes, steps, states, actions, features=0, propensities=True):
    """Return a uniform logger's log, with discrete states unless there are features."""
    rng, rows = np.random.default_rng(0), episodes * steps
    table = {
        "episode": np.arange(rows) // steps,
        "action": rng.permutation(rows) % actions,
        "reward": rng.random(rows),
    }
    if propensities:
        table["propensity"] = np.full(rows, 1 / actions)
    seen = {f"x{number}": rng.random(rows) for number in range(features)}
    seen = seen or {"state": rng.permutation(rows) % states}
    declared = {"actions": actions, "horizon": steps, "reward_range": (0, 1)}
    declared |= {} if features else {"observations": states}
    return opegym.read_log(table | seen, observation=list(seen), **declared)


def evaluating(log, method, policy="uniform", **options):
    return partial(opegym.evaluate, log, policy, method=method, **options)


def tabular(states, actions, horizon):
    model = opegym.TabularModel(
        start=np.full(states, 1 / states),
        transitions=np.full((states, actions, states), 1 / states),
        rewards=np.zeros((states, actions)),
        horizon=horizon,
    )
    return gym.make("Tabular-v0", model=model)


def maintenance(**options):
    return gym.make("Maintenance-POMDP-v0", **options)


def bandit(**options):
    return gym.make("Confounded-Bandit-v0", **options)


class Screen(gym.Env):
    """Episodes of ten frames, each of 100,000 bytes."""

    observation_space = gym.spaces.Box(0, 255, (100_000,), np.uint8)
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.ones(100_000, np.uint8), {}

    def step(self, action):
        self.steps += 1
        return np.ones(100_000, np.uint8), 0.0, self.steps == 10, False, {}


class Remembering(opegym.Policy):
    def __init__(self, actions, memories):
        self.actions, self.memories = actions, memories

    def probabilities(self, observation, step, memory):
        return np.full((len(observation), self.actions), 1 / self.actions)

    def remember(self, memory, observation, action):
        return (120 * memory + observation * self.actions + action) % self.memories


def collecting(env, agent, episodes):
    return partial(opegym.collect, env, agent, episodes, seed=0)


def declaring(**declared):
    table = {"observation": [0, 1] * 10, "action": [0, 0, 1, 1] * 5, "reward": np.arange(20.0)}
    table["propensity"] = [0.5] * 20
    return lambda: opegym.evaluate(opegym.read_log(table, **declared), 0)


def stepping(count):
    envs = gym.make_vec("Maintenance-POMDP-v0", num_envs=count)
    envs.reset(seed=0)
    envs.step(np.zeros(count, dtype=np.int64))


def learning(features, arms, log=None):
    constraints = "none" if log is None else "soft"
    learner = opegym.OFUL(log, features=features, arms=arms, constraints=constraints)
    learner.update(np.ones(features), learner.choose(np.ones(features)), 1.0)


def comparing(count):
    return partial(opegym.compare, log_of(200, 2, 2, 2), {str(n): n % 2 for n in range(count)})


def resampling(count):
    return opegym.return_distribution(log_of(50, 1, 1, 2), 0, resamples=count).quantile(0.5)


def replicating(count, workers):
    from opegym.studies import runner

    study = runner.Study([{}], count, lambda case, rng: [{"x": 0}], len, lambda summary: None)
    return runner.run(study, workers=workers)


class Case(NamedTuple):
    """`prepare(size)` makes the input and returns the work. `most` is the largest size allowed."""

    prepare: Callable[[int], Callable[[], object]]
    most: int
    slow: bool = False


CASES = {
    "actions": Case(lambda n: declaring(actions=n), limits.LABELS),
    "observations": Case(lambda n: declaring(observations=n), limits.LABELS),
    "declared-horizon": Case(lambda n: declaring(horizon=n), limits.HORIZON),
    "episode-steps": Case(
        lambda n: lambda: opegym.collect(maintenance(horizon=n), "uniform", 1), limits.HORIZON, True
    ),
    "collect": Case(lambda n: collecting(maintenance(), "uniform", n), 4_379_562),
    "collect-in-turns": Case(lambda n: collecting(maintenance(), ["uniform"] * 2, n), 2_919_708),
    "collect-learner": Case(
        lambda n: collecting(maintenance(), opegym.SARSA(keep_policies=False), n), 4_379_562
    ),
    "collect-bandit": Case(lambda n: collecting(bandit(), "behavior", n), 4_958_677),
    "collect-stepped": Case(lambda n: collecting(Screen(), "uniform", n), 545),
    "num-envs": Case(lambda n: partial(stepping, n), 18_000_000),
    "bandit-arms": Case(
        lambda n: lambda: opegym.collect(bandit(features=5, arms=n), "behavior", 3), limits.LABELS
    ),
    "bandit-features": Case(
        lambda n: lambda: opegym.collect(bandit(features=n, arms=25), "behavior", 3), 2_000_000
    ),
    "bandit-value": Case(
        lambda n: partial(opegym.true_value, bandit(arms=n), "behavior"), 1112, True
    ),
    "ucbvi-tables": Case(lambda n: collecting(tabular(500, 2, n), "ucb-vi", 1), 100),
    "sarsa-tables": Case(lambda n: collecting(tabular(1, 5000, n), "sarsa", 7), 10_000),
    "kept-policies": Case(lambda n: collecting(tabular(10, 100, 100), "sarsa", n), 4000),
    "oful": Case(lambda n: partial(learning, n, 10), 1581),
    "oful-with-log": Case(
        lambda n: partial(learning, 20, n, opegym.collect(bandit(), "behavior", 500, seed=0)),
        38_363,
    ),
    "rounds": Case(
        lambda n: partial(opegym.run_oful, None, bandit(), rounds=n, constraints="none"),
        limits.ROUNDS,
        True,
    ),
    "model-by-step": Case(lambda n: evaluating(log_of(20, n, 500, 100), "model", pool=False), 320),
    "model-pooled": Case(
        lambda n: evaluating(log_of(250_000, 2, 2000, n), "model", pool=True), 4032
    ),
    "model-values": Case(lambda n: evaluating(log_of(5, n, 500, 100), "model", pool=True), 1000),
    "wdr-by-step": Case(lambda n: evaluating(log_of(20, n, 500, 100), "wdr", pool=False), 283),
    "empty-cells": Case(lambda n: evaluating(log_of(2000, 2, 2000, n), "model", pool=True), 1000),
    "certified": Case(lambda n: evaluating(log_of(50, n, 499, 2), "certified"), 100),
    "policy-memory": Case(
        lambda n: evaluating(log_of(200, 2, 400, 200), "model", Remembering(200, n)), 312
    ),
    "memories": Case(
        lambda n: evaluating(log_of(200, 2, 60, 2), "model", Remembering(2, n)),
        limits.MEMORY_STATES,
    ),
    "target-probabilities": Case(
        lambda n: evaluating(log_of(n, 2, 0, 500, 1), "fqe"), 50_000, True
    ),
    "fitted-propensities": Case(
        lambda n: evaluating(log_of(n, 1, 0, 100, 2, propensities=False), "wis"), 277_777, True
    ),
    "q-function": Case(
        lambda n: evaluating(log_of(10, n, 0, 2, 20), "wdr", pool=False), 8857, True
    ),
    "proxy-table": Case(
        lambda n: evaluating(log_of(3000, 4, n, 2, propensities=False), "proximal-history"), 34
    ),
    "features": Case(lambda n: evaluating(log_of(50, 1, 0, 2, n), "dr"), limits.FEATURES, True),
    "hidden-states": Case(
        lambda n: partial(opegym.fit_latent, log_of(50, 3, 2, 2), hidden_states=n),
        limits.HIDDEN_STATES,
    ),
    "simulator-features": Case(
        lambda n: evaluating(log_of(10, 2, 0, 2, n - 2), "simulator"),
        limits.SIMULATOR_FEATURES,
        True,
    ),
    "simulator-steps": Case(
        lambda n: evaluating(log_of(5, n, 0, 2, 1), "simulator"), limits.SIMULATED_STEPS, True
    ),
    "policies": Case(comparing, limits.POLICIES),
    "folds": Case(lambda n: evaluating(log_of(2000, 2, 2, 2), "wdr", folds=n), limits.FOLDS),
    "resamples": Case(lambda n: partial(resampling, n), limits.RESAMPLES, True),
    "replications": Case(lambda n: partial(replicating, n, 1), limits.REPLICATIONS, True),
    "workers": Case(lambda n: partial(replicating, 2, n), limits.WORKERS),
}


def run_here(name, size):
    """Print the outcome, the work's processor seconds, the peak memory and any message."""
    resource.setrlimit(resource.RLIMIT_AS, (CAP, CAP))
    warnings.simplefilter("ignore")
    work = CASES[name].prepare(size)
    outcome, message, start = "works", "", time.process_time()
    try:
        work()
    except opegym.OpegymError as error:
        outcome, message = "refused", str(error)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(outcome, time.process_time() - start, peak, message)


def holds(name, size, expected):
    """Run one input in a new process, print how it went, and return whether that was as expected."""
    command = [sys.executable, __file__, name, "--size", str(size)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    title = f"{name:<22}{size:>12,}"
    if done.returncode:
        print(
            f"{title}  FAILED: {done.stderr.strip().splitlines()[-1:] or done.returncode}",
            flush=True,
        )
        return False
    outcome, seconds, peak, message = done.stdout.split(" ", 3)
    met = outcome == expected and (outcome == "works" or float(seconds) < QUICK_SECONDS)
    note = "" if met else f"  MISSED {message.strip()}"
    print(
        f"{title}  {outcome:<8}{float(seconds):6.1f} s {int(peak) / 1e9:5.2f} GB{note}", flush=True
    )
    return met


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=", ".join(CASES))
    parser.add_argument("--slow", action="store_true")
    parser.add_argument("--size", type=int, help="Run one case at this size, in this process.")
    given = parser.parse_args()
    if given.size:
        return run_here(given.names[0], given.size)
    results = []
    for name in given.names or CASES:
        case = CASES[name]
        if given.slow or not case.slow:
            results.append(holds(name, case.most, "works"))
        else:
            print(f"{name:<22}{case.most:>12,}  not run without --slow")
        results.append(holds(name, case.most + 1, "refused"))
    return sys.exit(not all(results))


if __name__ == "__main__":
    main()
