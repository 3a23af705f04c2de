"""How the time and memory of `auto` grow with ten times the rows, length, features, actions or policies.

Each job is `read_log` and then `evaluate`, or `compare` for several policies. It runs in a process
of its own, forked from one that other logs have warmed up. Memory is the peak beyond what that
process held at the start. Name cases to run only those: `python benchmarks/growth.py features`.
"""

import multiprocessing
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import softmax

import opegym
from timing import report

STATES, MOST_GROWTH = 20, 12


class Size(NamedTuple):
    """A log without `features` is a table of states."""

    episodes: int
    length: int = 1
    features: int = 0
    actions: int = 4
    policies: int = 1


# Each base takes a second or more, so that fixed costs do not hide the growth.
CASES = {
    "table-rows": (Size(140_000, 10), "episodes"),
    "table-length": (Size(30_000, 50), "length"),
    "table-actions": (Size(170_000, 10, actions=10), "actions"),
    "table-policies": (Size(55_000, 10, policies=10), "policies"),
    "rows": (Size(50_000, features=10), "episodes"),
    "features": (Size(10_000, features=100), "features"),
    "actions": (Size(50_000, features=10, actions=20), "actions"),
    "policies": (Size(20_000, features=10, policies=10), "policies"),
    "episodes": (Size(18_000, 10, features=10), "episodes"),
    "length": (Size(18_000, 10, features=10), "length"),
    "features-in-episodes": (Size(20_000, 5, features=30), "features"),
    "actions-in-episodes": (Size(36_000, 5, features=10), "actions"),
    "policies-in-episodes": (Size(3_500, 5, features=10, policies=10), "policies"),
}


def draw_table(size):
    """The logger is uniform and records that. Actions move the state, on which rewards depend."""
    rng, shape = np.random.default_rng(0), (size.episodes, size.length)
    action = rng.integers(size.actions, size=shape)
    if size.features:
        seen = rng.normal(size=(*shape, size.features))
        for step in range(1, size.length):
            seen[:, step, 0] += 0.5 * seen[:, step - 1, 0] + 0.3 * (action[:, step - 1] % 2)
        signal, columns = np.tanh(seen[..., 0]), seen.reshape(-1, size.features)
    else:
        state = np.cumsum(rng.integers(3, size=shape) + np.roll(action, 1, axis=1) % 2, axis=1)
        state = (state - state[:, :1] + rng.integers(STATES, size=(size.episodes, 1))) % STATES
        signal, columns = state / STATES, state.reshape(-1, 1)
    reward = signal * (action % 2) + rng.normal(size=shape)
    return (
        pd.DataFrame(columns)
        .add_prefix("x")
        .assign(
            episode=np.arange(size.episodes).repeat(size.length),
            action=action.ravel(),
            reward=reward.ravel(),
            propensity=1 / size.actions,
        )
    )


def answer(table, size):
    """Targets are near enough to the logger for weights to serve at every length."""
    log = opegym.read_log(table, observation=[name for name in table if name.startswith("x")])
    shape = (
        (size.policies, size.actions) if size.features else (size.policies, STATES, size.actions)
    )
    targets = softmax(0.05 * np.random.default_rng(1).normal(size=shape), axis=-1)
    if size.policies == 1:
        return opegym.evaluate(log, targets[0])
    named = {f"policy {number}": target for number, target in enumerate(targets)}
    return opegym.compare(log, named).estimates["policy 0"]


def peak_bytes():
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def measure_here(size):
    held = peak_bytes()
    table, start = draw_table(size), time.process_time()
    found = answer(table, size)
    result = f"{found.value:.6f} {found.interval} by {found.method}, {found.verdict}"
    return time.process_time() - start, peak_bytes() - held, result


def measure(size):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        seconds, memory, result = process.submit(measure_here, size).result()
    print(f"    {size}: {seconds:.2f} s, {memory / 1e6:.0f} MB, {result}", flush=True)
    return np.array([seconds, memory])


def warm_up():
    """Compile every loop, so that no base includes that."""
    for size in (Size(30_000, 10, policies=2), Size(1000, features=2), Size(35_000, 3, features=2)):
        answer(draw_table(size), size)


def main(names=()):
    warm_up()
    for name in names or CASES:
        base, grown = CASES[name]
        before = measure(base)
        growth = measure(base._replace(**{grown: 10 * getattr(base, grown)})) / before
        for what, figure in zip(("time", "memory"), growth, strict=True):
            report(f"{name}: {what} at ten times the {grown}", figure, MOST_GROWTH, at_most=True)


if __name__ == "__main__":
    main(sys.argv[1:])
