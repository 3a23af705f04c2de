"""Recording to disk against Minari's collector, its cost in training, and the time to import."""

import itertools
import multiprocessing
import os
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np

import opegym
import peers
from peer_jobs import walk
from timing import peak_bytes, process_seconds, report, report_memory, seconds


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


def training_seconds(agent, steps, folder):
    """Return the processor time of one run, which is recorded if there is a folder."""
    start = time.process_time()
    recorder = folder and opegym.RecordCallback(folder)
    agent("MlpPolicy", "CartPole-v1", seed=0).learn(steps, callback=recorder)
    return time.process_time() - start


def share_one_core():
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})


def added_share(agent, folders, turns=5):
    """Return the median, over turns, of the share of processor time that recording adds.

    Runs made one after another differ by more than that share. So a recorded and a bare run go at
    the same time on the same core, where the machine's load slows both alike.
    """
    training_seconds(agent, 256, next(folders))  # The forks then have nothing left to import.
    shares = []
    with multiprocessing.get_context("fork").Pool(2, share_one_core) as pool:
        for turn in range(turns):
            order = 1 if turn % 2 else -1
            runs = [(agent, 4096, None), (agent, 4096, next(folders))][::order]
            bare, recorded = pool.starmap(training_seconds, runs, chunksize=1)[::order]
            shares.append(recorded / bare - 1)
    print(f"    {agent.__name__}, each turn: {', '.join(f'{x:.3f}' for x in shares)}", flush=True)
    return np.median(shares)


def in_training(folders):
    import torch
    from stable_baselines3 import DQN, PPO

    torch.set_num_threads(1)
    for agent in (PPO, DQN):
        what = f"{agent.__name__} on CartPole: share of time that recording adds"
        report(what, added_share(agent, folders), 0.03, at_most=True)


def import_seconds(python, module):
    return min(process_seconds(["-c", f"import {module}"], python) for _ in range(4))


def main():
    with tempfile.TemporaryDirectory() as home:
        folders = (Path(home, str(number)) for number in itertools.count())
        against_minari(folders)
        in_training(folders)
    if python := peers.python_of("scope-rl"):
        share = import_seconds(sys.executable, "opegym") / import_seconds(python, "scope_rl.ope")
        report("Time to import, as a share of SCOPE-RL's", share, 0.2, at_most=True)
