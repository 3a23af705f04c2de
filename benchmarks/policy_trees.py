"""Regret and time of improve's tree on one-step logs, beside EconML's DRPolicyTree.

Both get the same logs and depth 2. Regret is what a policy earns less than the best action on each
of 20,000 new rows, as a share of what uniform play does. Neither is told the propensities of a log
whose logger follows the features. Of a uniform logger, both are.

`improve` is the whole call, which learns six trees, and checks and scores five. `learner` is
the one tree on all rows, which is all that EconML gives. EconML runs
with the models that it chooses by default, and with quick linear ones. Its trees are not honest
ones, since those leave half of the rows out of the search.
"""

import argparse
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit, softmax

import opegym
import peers
from opegym_evaluators.data import Batch
from opegym_evaluators.improve.scores import fit_scores
from opegym_evaluators.improve.trees import tree_policy
from opegym_evaluators.options import Options
from timing import import_seconds, report

NEW_ROWS = 20_000


class Problem(NamedTuple):
    """`effects` gives each action's mean reward, apart from a baseline that all of them share."""

    effects: Callable
    rows: int = 4000
    features: int = 8
    uniform: bool = True
    clicks: bool = False


def one_effect(effect):
    return lambda x: np.column_stack([np.zeros(len(x)), effect(x.T)])


def four_actions(x):
    best = np.where(x[:, 0] < 0.3, x[:, 1] > -0.4, 2 + (x[:, 2] > 0.5))
    return 0.7 * np.eye(4)[best]


PROBLEMS = {
    "step": Problem(one_effect(lambda x: np.where(x[0] > 0.37, 0.4, -0.4))),
    "corner": Problem(one_effect(lambda x: np.where((x[0] > -0.5) & (x[1] < 0.6), 0.5, -0.5))),
    "crossed": Problem(one_effect(lambda x: 0.5 * np.sign(x[0] * (x[1] - 0.2)))),
    "band": Problem(one_effect(lambda x: 0.6 - 0.8 * np.abs(x[0])), uniform=False),
    "slope": Problem(one_effect(lambda x: 0.4 * x[0] + 0.3 * x[1] - 0.1), uniform=False),
    "weak": Problem(one_effect(lambda x: 0.05 + 0.15 * x[0])),
    "small": Problem(one_effect(lambda x: 0.5 * x[0] + 0.2), rows=600),
    "wide": Problem(one_effect(lambda x: 0.4 * x[0] - 0.3 * (x[1] > 0)), rows=3000, features=30),
    "three": Problem(lambda x: 0.4 * x[:, :3] * [1, -1, 0.5], uniform=False),
    "four": Problem(four_actions),
    "clicks": Problem(one_effect(lambda x: 0.6 * x[0] - 0.2), rows=8000, clicks=True),
}


def means(problem, x):
    baseline = 0.5 * x[:, 2] + 0.5 * np.sin(2 * x[:, 3]) + 0.3 * x[:, 0]
    total = baseline[:, None] + problem.effects(x)
    return expit(total - 1.5) if problem.clicks else total


def draw(problem, rng):
    """Return the features, actions and rewards of one log."""
    x = rng.normal(size=(problem.rows, problem.features))
    mean = means(problem, x)
    count = mean.shape[1]
    leaning = 0 if problem.uniform else 0.5 * x[:, [0]] + 0.4 * x[:, [2]]
    chances = softmax(np.zeros_like(mean) + leaning * np.linspace(-0.7, 0.7, count), axis=1)
    action = (chances.cumsum(axis=1) < rng.random((len(x), 1))).sum(axis=1)
    expected = mean[np.arange(len(x)), action]
    reward = rng.random(len(x)) < expected if problem.clicks else rng.normal(expected)
    return x, action, reward.astype(float)


def as_log(problem, x, action, reward):
    table = pd.DataFrame(x).add_prefix("x")
    known = {"propensity": 1 / (action.max() + 1)} if problem.uniform else {}
    return opegym.read_log(
        table.assign(action=action, reward=reward, **known), observation=[*table]
    )


def regret(mean, action):
    best = mean.max(axis=1).mean()
    return (best - mean[np.arange(len(mean)), action].mean()) / (best - mean.mean())


def learner(log):
    no_budget = np.ones(log.action.max() + 1)
    return tree_policy(fit_scores(Batch(log), Options(), no_budget), depth=2)


LEARNERS = {"improve": lambda log: opegym.improve(log).policy, "learner": learner}


def measure(problem, seeds, logs_by_default):
    """Return each side's regret and seconds, by log."""
    logs = [draw(problem, np.random.default_rng(seed)) for seed in seeds]
    new = np.random.default_rng(0).normal(size=(NEW_ROWS, problem.features))
    mean, found = means(problem, new), {}
    for name, learn in LEARNERS.items():
        found[name] = []
        for arrays in logs:
            log, start = as_log(problem, *arrays), time.process_time()
            policy = learn(log)
            seconds = time.process_time() - start
            found[name].append((regret(mean, policy.act(new).to_numpy()), seconds))
    x, action, reward = (np.array(each) for each in zip(*logs, strict=True))
    given = {"features": x, "action": action, "reward": reward, "new": new}
    given |= {"uniform": problem.uniform, "logs_by_default": logs_by_default}
    for name, runs in (peers.run("econml", "policy_trees", **given) or {}).items():
        found[name] = [(regret(mean, np.array(chosen)), seconds) for chosen, seconds in runs]
    return {name: np.array(runs) for name, runs in found.items()}


def main(first_seed=5000, logs=10, logs_by_default=2):
    warm_up = PROBLEMS["band"]
    opegym.improve(as_log(warm_up, *draw(warm_up, np.random.default_rng(0))))
    large = PROBLEMS["wide"]._replace(rows=100_000, features=100)
    log, start = as_log(large, *draw(large, np.random.default_rng(first_seed))), time.process_time()
    opegym.improve(log)
    imports = (time.process_time() - start) / import_seconds()
    report("improve on 100,000 rows of 100 features, in imports", imports, 10, at_most=True)
    results = []
    print(f"Mean regret and seconds over {logs} logs, or {logs_by_default} for EconML's default")
    for number, (name, problem) in enumerate(PROBLEMS.items()):
        seeds = [(first_seed + log, number) for log in range(logs)]
        results.append(found := measure(problem, seeds, logs_by_default))
        cells = (
            f"{side} {runs[:, 0].mean():.3f} {runs[:, 1].mean():5.2f} s"
            for side, runs in found.items()
        )
        print(f"{name:<8}", " | ".join(cells), flush=True)
    for theirs in [side for side in results[0] if side not in LEARNERS]:
        count = len(results[0][theirs])
        for ours in LEARNERS:
            a, b = (np.array([found[side][:count] for found in results]) for side in (ours, theirs))
            for what, ratio in zip(("regret", "time"), a.sum((0, 1)) / b.sum((0, 1)), strict=True):
                most = 1 if what == "regret" else 0.5
                report(f"{ours}'s {what} over {theirs}'s, same logs", ratio, most, at_most=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-seed", type=int, default=5000)
    parser.add_argument("--logs", type=int, default=10)
    parser.add_argument("--logs-by-default", type=int, default=2)
    main(**vars(parser.parse_args()))
