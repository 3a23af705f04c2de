"""Our environments and recorders against FrozenLake."""

import tempfile
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np

import opegym
from opegym_envs import ENVIRONMENTS
from timing import ratio, report


def stepping(env, steps=20_000):
    actions = np.random.default_rng(0).integers(env.action_space.n, size=steps).tolist()
    env.reset(seed=0)

    def run():
        for action in actions:
            _, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                env.reset()

    return run


def vector_stepping(envs, steps):
    actions = np.random.default_rng(0).integers(envs.single_action_space.n, size=(steps, 1024))
    envs.reset(seed=0)
    return lambda: [envs.step(batch) and None for batch in actions]


def main():
    lake = stepping(gym.make("FrozenLake-v1"))
    lakes = vector_stepping(gym.make_vec("FrozenLake-v1", 1024, "sync"), 5)
    for name in sorted(ENVIRONMENTS.keys() - {"Tabular-v0"}):
        env = gym.make(name)
        report(f"{name}: gym.make / FrozenLake", ratio(stepping(env), lake), 5)
        vector = vector_stepping(gym.make_vec(name, 1024), 500)
        report(f"{name}: 1,024 vector / SyncVectorEnv", 100 * ratio(vector, lakes), 200)
        if not isinstance(env.observation_space, gym.spaces.Box):
            table = np.full((*np.ravel(getattr(env.observation_space, "nvec", 2)), 2), 0.5)
            collecting = partial(opegym.collect, env, table, 100_000, seed=0)
            speed = collecting().steps / 20_000 * ratio(collecting, lake)
            report(f"{name}: collect with a table / FrozenLake", speed, 50)
    recorded = stepping(opegym.RecordTrajectories(gym.make("FrozenLake-v1")))
    report("Recorded FrozenLake / bare", ratio(recorded, lake), 0.7)
    with tempfile.TemporaryDirectory() as folder:
        log, path = (
            opegym.collect(gym.make("Maintenance-POMDP-v0"), "expert", 10_000, seed=0),
            Path(folder, "log"),
        )
        log.save(path)
        report(
            "Bytes a step on disk, maintenance log",
            path.stat().st_size / log.steps,
            8,
            at_most=True,
        )
