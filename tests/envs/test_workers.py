"""A recorder in a worker or a forked child saves each episode once, or says at once why not."""

import copy
import os
import pickle

import pytest

import opegym
from opegym_core.files.recorded import mark_unsaved, wait_for_workers
from support import maintenance, run_python

# Each episode's rewards are its id, so that a loss cannot hide a repeat.
SCRIPT = """
import concurrent.futures, functools, multiprocessing, os, signal, sys, threading, time
import gymnasium as gym, joblib, numpy as np, opegym
from opegym_envs.recording import destination

class Tagged(gym.Env):
    observation_space, action_space = gym.spaces.Discrete(3), gym.spaces.Discrete(2)
    def reset(self, *, seed=None, options=None):
        self.time, self.tag = 0, seed or 0
        return 0, {}
    def step(self, action):
        self.time += 1
        return self.time, float(self.tag), self.time == 2, False, {}

def recorder(path, **keywords):
    return opegym.RecordTrajectories(Tagged(), path, **keywords)

def run(env, *tags):
    for tag in tags:
        env.reset(seed=tag), env.step(0), env.step(0)

def task(path, tag):
    kept = vars(destination).setdefault("kept_by_test", {})  # It outlives the task, unclosed.
    if path not in kept:
        kept[path] = recorder(path)
    run(kept[path], tag)

def quick_task(path, tag):
    destination.SECONDS_BETWEEN_SAVES = 0.3
    task(path, tag)

def tags(path):
    log = opegym.read_log(path)
    assert log.finished.all() and set(log.lengths) == {2}, path
    return sorted(log.reward[log.first_rows])

def status(work):
    try:
        work()
    except opegym.OpegymError as error:
        return 3 if "one folder" in str(error) else 1
    return 0

def forked(work, end=None):
    if not (child := os.fork()):
        (end or os._exit)(status(work))
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

if __name__ == "__main__":
    fork, twenty = multiprocessing.get_context("fork"), list(range(20))
"""
FORKED = """
    start = time.monotonic()
    with fork.Pool(2) as pool:
        pool.map(functools.partial(task, "pool"), twenty)
    saves = 1 + (time.monotonic() - start) // 4  # Each worker saves every 4 seconds, and at its end.
    # A save that SIGTERM interrupts is made again, and leaves a hidden temporary file.
    shards = [name for name in os.listdir("pool") if not name.endswith(".tmp")]
    assert tags("pool") == twenty and len(shards) <= 2 * saves

    with fork.Pool(1) as pool:
        pool.map(functools.partial(task, "pool.parquet"), twenty)
    assert tags("pool.parquet") == twenty

    with concurrent.futures.ProcessPoolExecutor(2, fork) as pool:
        list(pool.map(functools.partial(task, "executor"), twenty))
    assert tags("executor") == twenty

    env = recorder("inherited")
    run(env, 1, 2)
    assert forked(lambda: run(env, 3)) == 0
    assert forked(lambda: (run(env, 4), env.close())) == 0
    assert forked(lambda: run(env, 5), sys.exit) == 0
    assert forked(env.close) == 0
    child = fork.Process(target=run, args=(env, 6))
    child.start(), child.join()
    env.reset(seed=7), env.step(0)
    assert forked(lambda: run(env, 8)) == 0
    env.step(0), env.close()
    assert tags("inherited") == list(range(1, 9))

    def miss_the_signal():
        # SIGTERM reaches another thread, so nothing interrupts the wait in this one.
        run(env, 1)
        threading.Timer(0.1, signal.raise_signal, [signal.SIGTERM]).start()
        signal.alarm(30)  # Ends it by another signal if the wait goes on.
        threading.Event().wait()
    env = recorder("waiting")
    assert forked(miss_the_signal) == -signal.SIGTERM
    assert tags("waiting") == [1]

    env = recorder("continued")
    env.reset(seed=1), env.step(0)
    assert forked(lambda: env.step(0)) == 0
    assert tags("continued") == [1]

    envs = opegym.RecordVectorTrajectories(gym.vector.SyncVectorEnv([Tagged] * 2), "vector")
    def run_both(tag):
        envs.reset(seed=tag), envs.step(np.zeros(2, int)), envs.step(np.zeros(2, int))
    run_both(1), forked(lambda: run_both(3)), envs.close()
    assert tags("vector") == [1, 2, 3, 4]

    for terminate in (False, True):
        path = f"async-{terminate}"
        envs = gym.vector.AsyncVectorEnv([lambda: recorder(path)] * 2, context="fork")
        run_both(1), envs.close(terminate=terminate)
        assert tags(path) == [1, 2]

    for overwrite in (False, True):
        path = f"shared-{overwrite}.parquet"
        env = recorder(path, overwrite=overwrite)
        run(env, 1)
        assert forked(lambda: run(env, 2)) == 3
        assert forked(lambda: run(recorder(path, overwrite=overwrite), 2)) == 3
        env.close()
        assert tags(path) == [1]

        path = f"lent-{overwrite}.parquet"
        env = recorder(path, overwrite=overwrite)
        assert [forked(lambda: run(env, tag)) for tag in (1, 2)] == [0, 3]
        env.close()
        assert tags(path) == [1]
"""
SPAWNED = """
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        pool.map(functools.partial(task, "pool"), twenty)
    assert tags("pool") == twenty

    joblib.Parallel(2)(joblib.delayed(quick_task)("joblib", tag) for tag in twenty)
    assert tags("joblib") == twenty
"""


@pytest.mark.slow
@pytest.mark.parametrize("cases", [FORKED, SPAWNED], ids=["forked", "spawned"])
def test_each_episode_is_saved_exactly_once(tmp_path, cases):
    (tmp_path / "script.py").write_text(SCRIPT + cases)
    done = run_python("script.py", cwd=tmp_path)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("duplicate", [pickle.dumps, copy.deepcopy])
def test_only_a_recorder_in_memory_can_be_copied(tmp_path, duplicate):
    assert duplicate(opegym.RecordTrajectories(maintenance()))
    with pytest.raises(opegym.OpegymError, match="recorder in each worker"):
        duplicate(opegym.RecordTrajectories(maintenance(), tmp_path))


def test_a_reader_is_told_of_a_worker_that_never_saved(tmp_path):
    os.utime(mark_unsaved(tmp_path), (0, 0))
    with pytest.warns(UserWarning, match="1 worker process"):
        wait_for_workers(tmp_path)
