"""What `release.py` runs in each of two checkouts. It uses only what `opegym` exports."""

import dataclasses
import json
import sys
import tempfile
import time
from functools import partial

import gymnasium as gym
import numpy as np
from sklearn.linear_model import LinearRegression, LogisticRegression

import opegym

WEIGHTED = ["is", "pdis", "wis", "wpdis", "dr", "wdr"]
OTHERS = ["model", "fqe", "adaptive", "certified", "bounds", "latent"]
PROXIES = ["proximal", "proximal-history", "decoupled"]
VARIANTS = [
    ("auto", {"gamma": 0.9, "level": 0.8}),
    ("auto", {"learned": True}),
    ("pdis", {"propensity": "estimated", "gamma": 0.8}),
    ("wpdis", {"propensity": "recorded"}),
    ("wpdis", {"clip": 2}),
    ("wis", {"interval": "bootstrap", "resamples": 20}),
    ("model", {"interval": "bootstrap", "resamples": 20}),
    ("model", {"pool": False, "unvisited": "zero"}),
    ("model", {"pool": True, "gamma": 0.7}),
    ("wdr", {"folds": 1}),
    ("dr", {"folds": 1, "pool": False}),
    ("wis", {"propensity_model": LogisticRegression()}),
    ("fqe", {"q_model": LinearRegression(), "folds": 1, "gamma": 0.5}),
    ("certified", {"reward_range": (-20, 20), "gamma": 0.9}),
    ("bounds", {"odds_ratio": 1.5}),
    ("bounds", {"odds_ratio": 1.5, "confounder": "memoryless"}),
    ("proximal-history", {"pool": False}),
]


class SecondHot(opegym.Policy):
    def probabilities(self, observation, step, memory):
        return 0.8 * np.eye(2)[observation & memory] + 0.1

    def remember(self, memory, observation, action):
        return observation & (action == 0)


def random_mdp(rng, states, actions, horizon, ends=False):
    start = np.append(np.ones(states - 1), not ends)
    model = opegym.TabularModel(
        start=start / start.sum(),
        transitions=rng.dirichlet(np.ones(states), (states, actions)),
        rewards=rng.uniform(-0.5, 0.5, (states, actions)),
        reward_noise=0.5,
        noise="uniform",
        terminal=[states - 1] * ends,
        horizon=horizon,
    )
    return gym.make("Tabular-v0", model=model)


def feature_log(rng, episodes, steps, sharpness=1.0, recorded=True):
    rows = episodes * steps
    x = rng.normal(size=(rows, 2))
    treats = 1 / (1 + np.exp(-sharpness * x[:, 0]))
    action = (rng.random(rows) < treats) * 1
    table = {"episode": np.arange(rows) // steps, "x": x[:, 0], "y": x[:, 1], "action": action}
    table["reward"] = x[:, 0] ** 2 + action * x[:, 1] + rng.normal(size=rows)
    table["rule"] = (x[:, 1] > 0) * 1
    if recorded:
        table["propensity"] = np.where(action, treats, 1 - treats)
    return opegym.read_log(table, observation=["x", "y"], horizon=steps)


def problems():
    """Yield a name, a log and a target for each kind of log that the methods treat differently."""
    rng = np.random.default_rng(0)
    collect = partial(opegym.collect, seed=0)
    table = rng.dirichlet(np.ones(3), 4)
    clean = collect(random_mdp(rng, 4, 3, 5), "uniform", 600)
    machine = gym.make("Maintenance-POMDP-v0", horizon=6)
    changing = gym.make("Nonstationary-MDP-v0", horizon=5)
    unequal = collect(random_mdp(rng, 4, 3, 12, ends=True), "uniform", 600)
    unfinished = unequal.terminated & (np.arange(600) % 9 > 0)
    yield "clean", clean, table
    yield "tiny", clean[:12], table
    yield "no propensities", dataclasses.replace(clean, propensity=None), table
    yield "false propensities", dataclasses.replace(clean, propensity=np.full(3000, 0.1)), table
    yield "placeholders", dataclasses.replace(clean, propensity=np.ones(3000)), table
    yield "constant rewards", dataclasses.replace(clean, reward=np.full(3000, 0.5)), table
    yield "unequal", unequal, table
    yield "unfinished", dataclasses.replace(unequal, terminated=unfinished), table
    yield "no horizon", collect(random_mdp(rng, 4, 3, None, ends=True), "uniform", 400), table
    yield "long", collect(random_mdp(rng, 4, 3, 60), "uniform", 60), table
    yield "one step", collect(random_mdp(rng, 4, 3, 1), "uniform", 25_000), table
    yield "sparse", collect(random_mdp(rng, 20, 3, 4), "uniform", 30), [0.1, 0.1, 0.8]
    yield "no overlap", collect(random_mdp(rng, 4, 3, 4), [0.5, 0.5, 0], 600), [0.2, 0.2, 0.6]
    yield "poor overlap", collect(random_mdp(rng, 4, 2, 8), [0.95, 0.05], 600), [0.1, 0.9]
    yield "changing", collect(changing, "uniform", 800), "optimal"
    yield "learner", collect(changing, "ucb-vi", 800), "uniform"
    yield "confounded", collect(machine, "expert", 2000), "fix-if-hot"
    yield "true propensities", collect(machine, "expert", 2000, oracle=True), "never-fix"
    yield "target with memory", collect(machine, "uniform", 1000), SecondHot()
    yield "decoupled", collect(gym.make("Decoupled-POMDP-v0"), "clinician", 2000), "always-treat"
    yield "features", feature_log(rng, 600, 1), [0.2, 0.8]
    yield "fitted propensities", feature_log(rng, 600, 1, recorded=False), "rule"
    yield "sharp logger", feature_log(rng, 600, 1, sharpness=40, recorded=False), [0, 1]
    yield "features over steps", feature_log(rng, 300, 3), [0.4, 0.6]
    yield "cart-pole", collect(gym.make("CartPole-v1"), "uniform", 60), [0.45, 0.55]
    pendulum = collect(gym.make("Pendulum-v1", max_episode_steps=4), "uniform", 100)
    yield "continuous actions", pendulum, "uniform"
    yield "deterministic dose", pendulum, lambda observation: -observation[2:] / 8


def outcome(work):
    try:
        return work()
    except opegym.OpegymError as refusal:
        return {"refusal": str(refusal)}


def evaluated(log, target, method, options):
    return opegym.evaluate(log, target, method=method, **options).to_dict()


def compared(log, target):
    ranking = opegym.compare(log, {"target": target, "uniform": "uniform"})
    return ranking.difference("target", "logger").to_dict()


def risk(log, target):
    return opegym.return_distribution(log, target).cvar(0.3).to_dict()


def explored(log, target):
    found = dataclasses.asdict(opegym.exploration(log, target))
    return {"value": found.pop("value"), "diagnostics": found | {"visits": None}}


def results():
    runs = [(method, {}) for method in ["auto", *WEIGHTED, *OTHERS, *PROXIES]] + VARIANTS
    found = {}
    for name, log, target in problems():
        for method, options in runs:
            work = partial(evaluated, log, target, method, options)
            found[f"{method} {options} | {name}"] = outcome(work)
        for job in (compared, risk, explored):
            found[f"{job.__name__} | {name}"] = outcome(partial(job, log, target))
    return found


def timed_jobs(folder):
    rng = np.random.default_rng(0)
    table = rng.dirichlet(np.full(4, 50), 10)
    given_q = {"q": rng.normal(size=(10, 4))}
    episodic = opegym.collect(random_mdp(rng, 10, 4, 20), "uniform", 100_000, seed=0)
    one_step = opegym.collect(random_mdp(rng, 10, 4, 1), "uniform", 1_000_000, seed=0)
    long = opegym.collect(random_mdp(rng, 10, 4, 500), "uniform", 200, seed=0)
    hidden = opegym.collect(gym.make("Maintenance-POMDP-v0"), "expert", 10_000, seed=0)
    for shard in range(4):
        episodic[5000 * shard : 5000 * (shard + 1)].save(f"{folder}/{shard}.parquet")
    for method in ("pdis", "wpdis", "dr"):
        yield f"{method}, 100,000 × 20", episodic, table, method, given_q
    for method in ("is", "wis", "dr"):
        yield f"{method}, 1,000,000 × 1", one_step, table, method, given_q
    for method in ("wdr", "model", "adaptive", "auto"):
        yield f"{method}, 10,000 × 20", episodic[:10_000], table, method, {}
    yield "auto, 500 × 20", episodic[:500], table, "auto", {}
    yield "auto, 200 × 500", long, table, "auto", {}
    yield "model by step, 200 × 500", long, table, "model", {"pool": False}
    for method in ("proximal-history", "latent", "bounds", "auto"):
        yield f"{method}, hidden state", hidden, "fix-if-hot", method, {}
    yield "auto, features", feature_log(rng, 3000, 1, recorded=False), "rule", "auto", {}
    for method in ("wpdis", "auto"):
        yield f"{method}, shards", opegym.scan_log(folder), table, method, {}


def serve_times():
    """Print each job's name, then its processor time for each line of input until an empty one."""
    with tempfile.TemporaryDirectory() as folder:
        for name, log, target, method, options in timed_jobs(folder):
            print(name, flush=True)
            while input():
                fresh = dataclasses.replace(log) if isinstance(log, opegym.Log) else log
                start = time.process_time()
                opegym.evaluate(fresh, target, method=method, **options)
                print(time.process_time() - start, flush=True)


if __name__ == "__main__":
    if sys.argv[1] == "results":
        json.dump(results(), sys.stdout)
    else:
        serve_times()
