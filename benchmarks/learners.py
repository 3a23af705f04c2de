"""The compiled loggers against the same learners stepping through Gymnasium."""

from functools import partial

import gymnasium as gym
import numpy as np
from scipy import stats

import opegym
from timing import ratio, report


def main():
    env = gym.make("Nonstationary-MDP-v0")
    stepped = gym.wrappers.RecordEpisodeStatistics(env)  # Any wrapper forces real steps.
    for name in ("ucb-vi", "thompson", "sarsa"):
        runs = [partial(opegym.collect, runner, name, 1000, seed=0) for runner in (env, stepped)]
        report(f"{name}: compiled / stepping", ratio(*runs, repeats=5), 30)
        totals = [
            [opegym.collect(e, name, 50, seed=s).reward.sum() for s in range(150)]
            for e in (env, stepped)
        ]
        print(
            f"  mean total reward {np.mean(totals, axis=1).round(1)}, "
            f"KS test p = {stats.ks_2samp(*totals).pvalue:.2f}"
        )
