"""Builders and slow, obvious oracles that several test modules share."""

import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest

import opegym

ROOT = Path(__file__).parents[1]
FIX_IF_HOT = [[1, 0], [0, 1]]


class SecondHot(opegym.Policy):
    """Fix on the second hot reading in a row since the last fix."""

    def probabilities(self, observation, step, memory):
        return np.eye(2)[observation & memory]

    def remember(self, memory, observation, action):
        return observation & (action == 0)


def public_data(name):
    path = ROOT.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"The public data set {name} is absent.")
    return path


def maintenance(**keywords):
    return gym.make("Maintenance-POMDP-v0", **keywords)


def toy_text(name, **keywords):
    """One of Gymnasium's own environments, in the version that the installed Gymnasium has."""
    return gym.make(max(key for key in gym.registry if key.startswith(f"{name}-v")), **keywords)


def random_table(rng, *shape, concentration=3.0):
    return rng.dirichlet(np.full(shape[-1], concentration), shape[:-1])


def random_mdp(rng, states=3, actions=2, horizon=4, ends=True, **keywords):
    """An MDP whose last state, if it `ends`, is terminal."""
    start = random_table(rng, states) * (np.arange(states) < states - ends)
    model = opegym.TabularModel(
        start=start / start.sum(),
        transitions=random_table(rng, states, actions, states),
        rewards=rng.uniform(-1, 1, (states, actions)),
        terminal=[states - 1] * ends,
        horizon=horizon,
        **{"reward_noise": 0.5, **keywords},
    )
    return gym.make("Tabular-v0", model=model)


def log_of(episodes, **keywords):
    """A log from lists of (observation, action, reward, propensity)."""
    rows = [(i, t, *step) for i, episode in enumerate(episodes) for t, step in enumerate(episode)]
    names = ["episode", "step", "observation", "action", "reward", "propensity"]
    return opegym.read_log(pd.DataFrame(rows, columns=names), **keywords)


def slate_log(rng, rows=2000, items=None, together=0.0, chance=0.5, **keywords):
    """Two slots of two items. Item 1 earns 1 in the first, 2 in the second and `together` in both."""
    first, second = rng.integers(2, size=(2, rows)) if items is None else items
    reward = first + 2 * second + together * first * second + rng.normal(size=len(first))
    table = {"s1": first, "s2": second, "p1": chance, "p2": chance, "reward": reward}
    slots = {"action": ["s1", "s2"], "propensity": ["p1", "p2"]}
    return opegym.read_log(pd.DataFrame(table), **slots, **keywords)


def codes(estimate):
    return {warning.code for warning in estimate.warnings}


def assert_mean_near(samples, expected, sigmas=4.5):
    samples = np.asarray(samples, dtype=float)
    assert abs(samples.mean() - expected) <= sigmas * samples.std() / len(samples) ** 0.5 + 1e-9


def assert_close(ours, theirs, tolerance=1e-9):
    if isinstance(ours, dict):
        assert ours.keys() == theirs.keys()
        ours, theirs = list(ours.values()), [theirs[key] for key in ours]
    if isinstance(ours, list | tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_close(*pair, tolerance)
    elif isinstance(ours, float):
        assert ours == pytest.approx(theirs, rel=tolerance, abs=tolerance), (ours, theirs)
    else:
        assert ours == theirs


def assert_same_rows(first, second):
    assert first.to_arrow().equals(second.to_arrow())


def run_python(*arguments, cwd=None):
    return subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, cwd=cwd
    )
