"""Recording to disk against Minari's collector, its cost in training, and the time to import."""

import itertools
import resource
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np

import opegym
import peers
from peer_jobs import walk
from timing import peak_bytes, ratio, report, report_memory, seconds


def against_minari(folders):
    actions = np.random.default_rng(1).integers(4, size=5000)

    def record():
        with opegym.RecordTrajectories(gym.make("FrozenLake-v1"), next(folders)) as env:
            walk(env, actions.tolist())
        return env

    if pairs := peers.in_turns(
        "minari", "minari_recording", partial(seconds, record), actions=actions
    ):
        theirs = pairs[0][0]
        peers.same("recorded observations", record().log.next_observation, theirs["value"])
        speed = np.median([found["seconds"] / spent for found, spent in pairs])
        report("Recording FrozenLake to disk / Minari", speed, 50)
        report_memory(peak_bytes(record), theirs["bytes"])


def in_training(folders):
    import torch
    from stable_baselines3 import DQN, PPO

    torch.set_num_threads(1)
    for agent in (PPO, DQN):

        def train(record, agent=agent):
            recorder = opegym.RecordCallback(next(folders)) if record else None
            agent("MlpPolicy", "CartPole-v1", seed=0).learn(4096, callback=recorder)

        slowdown = ratio(partial(train, False), partial(train, True)) - 1
        report(
            f"{agent.__name__} on CartPole: share of time that recording adds", slowdown, 0.1, True
        )


def import_seconds(python, module):
    def once():
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        subprocess.run([python, "-c", f"import {module}"], check=True, capture_output=True)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime

    return min(once() for _ in range(4))


def main():
    with tempfile.TemporaryDirectory() as home:
        folders = (Path(home, str(number)) for number in itertools.count())
        against_minari(folders)
        in_training(folders)
    if python := peers.python_of("scope-rl"):
        share = import_seconds(sys.executable, "opegym") / import_seconds(python, "scope_rl.ope")
        report("Time to import, as a share of SCOPE-RL's", share, 0.2, at_most=True)
