"""Kill a recording 200 times at random moments, with and without workers, and see what it cost."""

import itertools
import multiprocessing
import os
import signal
import tempfile
import time
import traceback
import warnings
from pathlib import Path

import gymnasium as gym
import numpy as np

import opegym
from opegym_core.files.folders import shard_files
from opegym_envs.recording import workers
from timing import report

KILLS, AT_ONCE, LONGEST_RUN = 200, 40, 16.0
STEPS = 4
IDS_A_PROCESS = 10**6


class Tagged(gym.Env):
    """Pays the episode's id at every step, so that a loss cannot hide a repeat."""

    observation_space, action_space = gym.spaces.Discrete(STEPS + 1), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.time, self.id = 0, seed
        return 0, {}

    def step(self, action):
        self.time += 1
        return self.time, float(self.id), self.time == STEPS, False, {}


def record(env, folder, process, pause):
    """Run for ever, and write down when each episode ended."""
    with Path(f"{folder}.{process}.times").open("w", buffering=1) as ended:
        for episode in itertools.count(process * IDS_A_PROCESS):
            env.reset(seed=episode)
            for _ in range(STEPS):
                time.sleep(pause)
                env.step(0)
            print(time.time(), file=ended)


def record_anew(folder, process, pause):
    record(opegym.RecordTrajectories(Tagged(), folder), folder, process, pause)


def alone(folder, pause):
    workers._FIRST_PROCESS = os.getpid()  # It was forked only to spare the imports.
    record_anew(folder, 0, pause)


def in_a_pool(folder, pause):
    with multiprocessing.get_context("fork").Pool(2) as pool:
        pool.starmap(record_anew, [(folder, process, pause) for process in range(2)], chunksize=1)


def with_a_forked_child(folder, pause):
    """The child inherits a recorder that holds an episode of its parent's."""
    env = opegym.RecordTrajectories(Tagged(), folder)
    env.reset(seed=2 * IDS_A_PROCESS)
    for _ in range(STEPS):
        env.step(0)
    Path(f"{folder}.2.times").write_text(f"{time.time()}\n")
    record(env, folder, 0 if os.fork() else 1, pause)


def start(run, folder, pause):
    """Return the id of a new process group."""
    if process := os.fork():
        os.setpgid(process, process)
        return process
    try:
        os.setpgid(0, 0)
        run(folder, pause)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def kill_at_random(cases, rng):
    """Run the cases at once, and return when each was killed, with all of its processes."""
    due, killed = {}, {}
    try:
        for run, folder in cases:
            group = start(run, folder, rng.choice([0.01, 0.05, 0.3]))
            due[group] = (time.time() + rng.uniform(0, LONGEST_RUN), folder)
        for group in sorted(due, key=due.get):
            time.sleep(max(due[group][0] - time.time(), 0))
            os.killpg(group, signal.SIGKILL)
            killed[due.pop(group)[1]] = time.time()
            assert os.WIFSIGNALED(os.waitpid(group, 0)[1]), "A run ended by itself."
    finally:
        for group in due:
            os.killpg(group, signal.SIGKILL)
    return killed


def seconds_lost(folder, killed):
    """Return how long before the kill the first episode that is missing had ended."""
    ids = np.array([])
    if shard_files(folder):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* lacks the last seconds")
            log = opegym.read_log(folder)
        assert log.terminated.all() and set(log.lengths) == {STEPS}, "An episode is not whole."
        ids = log.reward[log.first_rows]
        assert (log.reward == ids[log.episode]).all(), "Two episodes are mixed."
    lost = 0.0
    for times in folder.parent.glob(f"{folder.name}.*.times"):
        process = int(times.name.split(".")[1])
        own = ids[ids // IDS_A_PROCESS == process] % IDS_A_PROCESS
        assert (own == np.arange(len(own))).all(), "An episode is missing or repeated."
        if missing := times.read_text().split()[len(own) :]:
            lost = max(lost, killed - float(missing[0]))
    return lost


def one_episode(folder, episode, kept={}):  # noqa: B006
    """Record with one recorder for each worker, which is never closed."""
    if not kept:
        kept["env"] = opegym.RecordTrajectories(Tagged(), folder)
    kept["env"].reset(seed=episode)
    for _ in range(STEPS):
        kept["env"].step(0)


def pool_loses_or_repeats(folder):
    """Leaving the pool terminates its workers. One that missed the signal would hang it."""
    with multiprocessing.get_context("fork").Pool(3) as pool:
        pool.starmap(one_episode, [(folder, episode) for episode in range(30)])
    log = opegym.read_log(folder)
    return sorted(log.reward[log.first_rows]) != list(range(30))


def main():
    rng, killed = np.random.default_rng(0), {}
    runs = [alone, in_a_pool, alone, with_a_forked_child] * (KILLS // 4)
    with tempfile.TemporaryDirectory() as home:
        record_nothing = opegym.RecordTrajectories(Tagged(), home)  # Forks then import nothing.
        record_nothing.close()
        cases = [(run, Path(home, str(number))) for number, run in enumerate(runs)]
        for first in range(0, KILLS, AT_ONCE):
            killed |= kill_at_random(cases[first : first + AT_ONCE], rng)
        for kind in dict.fromkeys(runs):
            folders = [folder for run, folder in cases if run is kind]
            lost = max(seconds_lost(folder, killed[folder]) for folder in folders)
            what = f"Most seconds lost in {len(folders)} kills, {kind.__name__.replace('_', ' ')}"
            report(what, lost, 5, at_most=True)
        wrong = sum(pool_loses_or_repeats(Path(home, f"pool{number}")) for number in range(100))
        report("Of 100 terminated pools, those that lost or repeated an episode", wrong, 0, True)
        early = sum(not shard_files(folder) for _, folder in cases)
    print(
        f"    {early} kills came before the first save. Every other log opened, whole and in order."
    )
