"""Logs of any size for the benchmarks of speed, and targets for them."""

from dataclasses import dataclass
from typing import NamedTuple
from unittest import mock

import numpy as np
import pandas as pd
from scipy.special import softmax

import opegym
from opegym.studies.generator import FAMILIES, process
from opegym.studies.generator.chance import coin, log_uniform


class Size(NamedTuple):
    """A log without `features` is a table of `labels`."""

    episodes: int
    length: int = 1
    features: int = 0
    actions: int = 4
    policies: int = 1
    labels: int = 20
    groups: int = 0
    recorded: bool = True
    #: Whether episodes differ by a lasting type that the log omits.
    hidden: bool = False


def random_size(rng, most_steps):
    """Return sizes for which each order of magnitude is equally likely."""
    steps = log_uniform(rng, most_steps // 40, most_steps)
    length = 1 if coin(rng, 0.4) else log_uniform(rng, 2, min(200, steps // 20))
    return Size(
        episodes=steps // length,
        length=length,
        features=log_uniform(rng, 1, 100) * coin(rng, 0.5),
        actions=log_uniform(rng, 2, 50),
        policies=log_uniform(rng, 2, 10) if coin(rng, 0.3) else 1,
        labels=log_uniform(rng, 2, 1000),
        groups=log_uniform(rng, 2, 10) * coin(rng, 0.2),
        recorded=coin(rng, 0.6),
        hidden=coin(rng, 0.25),
    )


def draw_table(size, seed=0):
    """The logger is uniform. Actions move the state, on which rewards depend."""
    rng, shape = np.random.default_rng(seed), (size.episodes, size.length)
    action = rng.integers(size.actions, size=shape)
    if size.features:
        seen = rng.normal(size=(*shape, size.features))
        for step in range(1, size.length):
            seen[:, step, 0] += 0.5 * seen[:, step - 1, 0] + 0.3 * (action[:, step - 1] % 2)
        signal, columns = np.tanh(seen[..., 0]), seen.reshape(-1, size.features)
    else:
        state = np.cumsum(rng.integers(3, size=shape) + np.roll(action, 1, axis=1) % 2, axis=1)
        state += rng.integers(size.labels, size=(size.episodes, 1)) - state[:, :1]
        signal, columns = state % size.labels / size.labels, state.reshape(-1, 1) % size.labels
    reward = signal * (action % 2) + rng.normal(size=shape)
    reward += size.hidden * rng.integers(2, size=(size.episodes, 1))
    episode = np.arange(size.episodes).repeat(size.length)
    rest = {"episode": episode, "action": action.ravel(), "reward": reward.ravel()}
    if size.recorded:
        rest["propensity"] = 1 / size.actions
    if size.groups:
        rest["group"] = rng.integers(size.groups, size=size.episodes)[episode]
    return pd.DataFrame(columns).add_prefix("x").assign(**rest)


def read(table, size):
    declared = {} if size.features else {"observations": size.labels}
    shown = [name for name in table if name.startswith("x")]
    return opegym.read_log(table, observation=shown, actions=size.actions, **declared)


@dataclass
class _OnFirstFeature(opegym.Policy):
    slopes: np.ndarray
    uses_step = False

    def probabilities(self, observation, step, memory):
        first = observation["x0"] if isinstance(observation, dict) else observation
        return softmax(np.outer(first, self.slopes), axis=1)


def draw_targets(size, distance, seed=1):
    """Return named targets. `distance` from the logger is the deviation of their log-odds."""
    shape = (size.policies, 1 if size.features else size.labels, size.actions)
    odds = distance * np.random.default_rng(seed).normal(size=shape)
    return {
        f"policy {number}": _OnFirstFeature(x[0]) if size.features else softmax(x, axis=1)
        for number, x in enumerate(odds)
    }


def draw_problem(family, rng, steps=None):
    """Return one of the trust study's problems, with little spent on its truth."""
    sized = {} if steps is None else {"log_size": lambda rng: steps}
    with mock.patch.multiple(process, _TRUTH_FACTOR=1, _CELL_FACTOR=1, **sized):
        return FAMILIES[family].draw(rng)
