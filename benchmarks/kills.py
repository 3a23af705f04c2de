"""Kill a recording 50 times at random moments, and see what each kill cost."""

import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import opegym
from opegym_core.files.folders import shard_files
from timing import report

RECORD = """
import itertools, sys, time, gymnasium as gym, opegym
env = opegym.RecordTrajectories(gym.make("Maintenance-POMDP-v0"), sys.argv[1])
ended = open(sys.argv[1] + ".times", "w", buffering=1)
print(flush=True)
for episode in itertools.count():
    env.reset(seed=episode)
    while not env.step(episode % 2)[2]:
        time.sleep(float(sys.argv[2]))
    print(time.time(), file=ended)
"""


def seconds_lost(folder, delay, pause):
    with subprocess.Popen(
        [sys.executable, "-c", RECORD, folder, str(pause)], stdout=subprocess.PIPE
    ) as run:
        run.stdout.readline()
        time.sleep(delay)
        run.kill()
        killed, kept = time.time(), 0
    if shard_files(folder):
        log = opegym.read_log(folder)
        assert log.terminated.all() and set(log.lengths) == {12}, "An episode is not whole."
        assert (log.action == log.episode % 2).all(), "An episode is missing or repeated."
        kept = len(log)
    lost = folder.with_suffix(".times").read_text().split()[kept:]
    return killed - float(lost[0]) if lost else 0.0


def main():
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as home, ThreadPoolExecutor(5) as pool:
        folders = [Path(home, str(number)) for number in range(50)]
        lost = list(
            pool.map(
                seconds_lost, folders, rng.uniform(0, 20, 50), rng.choice([0, 0.001, 0.05], 50)
            )
        )
    report(
        "Most seconds lost in 50 kills; each log whole and in order", max(lost), 10, at_most=True
    )
