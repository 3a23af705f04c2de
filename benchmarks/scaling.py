"""Time against size, one very long episode, and 100 million steps from disk."""

import dataclasses
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import gymnasium as gym
import numpy as np

import opegym
from opegym.studies.problems import random_mdp, random_table
from timing import ratio, report

EVALUATE = """
import json, re, sys, time, opegym
start = time.process_time()
found = opegym.evaluate(opegym.scan_log(sys.argv[1]), sys.argv[3], method=sys.argv[2])
peak = re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]
print(json.dumps([time.process_time() - start, int(peak) * 1024, found.value, *found.interval]))
"""


def evaluating(log, method, target, **options):
    return lambda: opegym.evaluate(dataclasses.replace(log), target, method=method, **options)


def ten_times_the_steps():
    rng = np.random.default_rng(0)
    clean = opegym.collect(random_mdp(rng, 10, 4, 20), "uniform", 100_000, seed=0)
    hidden = opegym.collect(gym.make("Maintenance-POMDP-v0"), "expert", 160_000, seed=0)
    for log, methods in (
        (clean, ["wpdis", "wdr", "model", "adaptive", "auto"]),
        (hidden, ["proximal", "proximal-history", "latent", "bounds"]),
    ):
        for method in methods:
            runs = (evaluating(x, method, "uniform") for x in (log[: len(log) // 10], log))
            report(
                f"{method}: time for {log.steps:,} steps / for a tenth",
                ratio(*runs, repeats=3),
                12,
                True,
            )


def one_long_episode():
    rng, steps = np.random.default_rng(0), 300_000
    rows = {
        name: rng.integers(size, size=steps) for name, size in (("observation", 5), ("action", 2))
    }
    rows |= {"reward": rng.random(steps), "propensity": np.full(steps, 0.5)}
    short = np.cumsum(rng.random(steps) < 0.1)
    logs = [
        opegym.read_log(rows | {"episode": x}) for x in (short, np.minimum(short, short[-100_000]))
    ]
    target = random_table(rng, 5, 2, concentration=200)
    for method in ("wis", "wpdis", "wdr", "model", "auto"):
        runs = (evaluating(log, method, target) for log in logs)
        report(
            f"{method}: with one episode of 100,000 steps / all short, same steps",
            ratio(*runs, repeats=3),
            2,
            True,
        )
    # These work step by step, and have no goal.
    for method, options in [("bounds", {}), ("proximal-history", {}), ("model", {"pool": False})]:
        runs = (evaluating(log, method, target, **options) for log in logs)
        print(f"{method} {options}: the same ratio is {ratio(*runs, repeats=1):.3g}", flush=True)


def from_disk(folder):
    env, target, spent = gym.make("Maintenance-POMDP-v0", horizon=10), "fix-if-hot", {}
    print(f"True value {opegym.true_value(env, target):.4f}")
    for shards in (range(40), range(40, 400)):
        for number in shards:
            opegym.collect(env, "expert", 25_000, seed=number, oracle=True).save(
                folder / f"{number:03}.parquet"
            )
        for method in ("wpdis", "model", "proximal-history", "auto"):
            command = [sys.executable, "-c", EVALUATE, folder, method, target]
            seconds, peak, value, low, high = json.loads(subprocess.check_output(command))
            if method in spent:
                report(f"{method}: GB for 100 million steps, whole process", peak / 1e9, 1, True)
                report(f"{method}: time / that for 10 million", seconds / spent[method], 12, True)
                print(f"    {value:.4f} [{low:.4f}, {high:.4f}] in {seconds:.0f} processor seconds")
            spent[method] = seconds


def main():
    ten_times_the_steps()
    one_long_episode()
    with tempfile.TemporaryDirectory() as folder:
        from_disk(Path(folder))
