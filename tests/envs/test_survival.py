"""Recording to a folder survives kills, full disks and damaged files."""

import errno
import os
import signal
import subprocess
import sys
import time

import gymnasium as gym
import numpy as np
import pytest

import opegym
from opegym_core.files.folders import shard_files
from opegym_envs.recording import destination, tape
from support import assert_same_rows, maintenance, run_python

RECORDING = """
import signal, sys, gymnasium as gym, opegym
from opegym_envs.recording import destination
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits it ignored.
destination.SECONDS_BETWEEN_SAVES = 0.02
env = opegym.RecordTrajectories(gym.make("Maintenance-POMDP-v0"), sys.argv[1])
for episode in range(1, int(sys.argv[2]) + 1):
    env.reset(seed=episode)
    while not env.step(episode % 2)[2]:
        pass
    with open(sys.argv[1] + ".count", "w") as file:  # A finalizer would swallow Ctrl-C.
        print(episode, file=file)
"""


def start(folder, episodes=10**9):
    command = [sys.executable, "-c", RECORDING, folder, str(episodes)]
    return subprocess.Popen(command, stderr=subprocess.DEVNULL)


def wait_for(condition):
    for _ in range(6000):
        if condition():
            return
        time.sleep(0.01)
    pytest.fail("That never happened.")


def assert_whole_and_in_order(log):
    assert log.terminated.all()
    assert set(log.lengths) == {12}
    assert (log.action == (log.episode + 1) % 2).all()


@pytest.mark.slow
@pytest.mark.parametrize("shards", [1, 4, 9])
def test_a_kill_leaves_whole_episodes_and_the_log_reads_while_it_grows(tmp_path, shards):
    folder = tmp_path / "run"
    with start(folder) as process:
        try:
            wait_for(lambda: len(shard_files(folder)) >= shards)
            growing = opegym.read_log(folder)
        finally:
            process.kill()
    log = opegym.read_log(folder)
    assert_whole_and_in_order(log)
    assert_same_rows(log[: len(growing)], growing)


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM], ids=["ctrl-c", "sigterm"])
def test_a_signal_loses_no_finished_episode(tmp_path, ending):
    with start(tmp_path / "run") as process:
        try:
            wait_for(lambda: len(shard_files(tmp_path / "run")) >= 3)
            process.send_signal(ending)
            assert process.wait(60) == -ending
        finally:
            process.kill()
    log = opegym.read_log(tmp_path / "run")
    log = log if log.finished[-1] else log[:-1]
    assert_whole_and_in_order(log)
    assert len(log) - int((tmp_path / "run.count").read_text() or len(log)) in (0, 1)


SIGNALS = """
import os, signal, sys, threading, warnings
import gymnasium as gym, numpy as np

def state():
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    settings = dict(os.environ), list(sys.path), np.geterr(), np.random.get_state()[1].tolist()
    return handlers, os._exit, signal.set_wakeup_fd(-1), settings

def forked(work):
    if not (child := os.fork()):
        os._exit(work())
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

before, filters = state(), list(warnings.filters)
import opegym
assert warnings.filters == filters and threading.active_count() == 1

def record(path):
    global env
    env = opegym.RecordTrajectories(gym.make("Maintenance-POMDP-v0"), path)
    opegym.collect(env, "uniform", 7)

if not (child := os.fork()):
    record("exited")
    os._exit(0)
os.waitpid(child, 0)

opegym.RecordTrajectories, opegym.collect(gym.make("FrozenLake-v1"), "uniform", 1)
assert state() == before and forked(lambda: state() != before) == 0
record("closed"), env.close()
assert state() == before

record("terminated"), env.reset(), env.step(0)
signal.raise_signal(signal.SIGTERM)
"""


def test_the_process_is_changed_only_while_it_records_and_then_sigterm_saves(tmp_path):
    run = run_python("-c", SIGNALS, cwd=tmp_path)
    assert run.returncode == -signal.SIGTERM, run.stderr
    assert opegym.read_log(tmp_path / "terminated").finished.tolist() == [True] * 7 + [False]
    assert len(opegym.read_log(tmp_path / "exited")) == 7


@pytest.mark.slow
@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_an_exception_in_a_child_process_loses_no_finished_episode(tmp_path, start_method):
    (tmp_path / "script.py").write_text(f"""
import multiprocessing, gymnasium as gym, opegym

def record():
    global env
    env = opegym.RecordTrajectories(gym.make("Maintenance-POMDP-v0"), "run")
    opegym.collect(env, "uniform", 7)
    raise RuntimeError

if __name__ == "__main__":
    parent = opegym.RecordTrajectories(gym.make("Maintenance-POMDP-v0"), "run")
    opegym.collect(parent, "uniform", 2)
    multiprocessing.get_context("{start_method}").Process(target=record).start()
""")
    assert "RuntimeError" in run_python("script.py", cwd=tmp_path).stderr
    assert len(opegym.read_log(tmp_path / "run")) == 9


def test_an_interrupted_save_repeats_no_episode(tmp_path, monkeypatch):
    env, save = opegym.RecordTrajectories(maintenance(), tmp_path), opegym.Log.save
    opegym.collect(env, "uniform", 5)

    def interrupted(log, path):
        save(log, path)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(opegym.Log, "save", interrupted)
        env._destination.save()
    env.close()
    assert len(opegym.read_log(tmp_path)) == len(env.log) == 5


@pytest.mark.slow
def test_processes_share_a_folder_and_a_later_run_resumes_it(tmp_path):
    folder = tmp_path / "run"
    assert [process.wait() for process in [start(folder, 300), start(folder, 200)]] == [0, 0]
    earlier = opegym.read_log(folder)
    with opegym.RecordTrajectories(maintenance(), folder) as env:
        opegym.collect(env, "uniform", 10)
    log = opegym.read_log(folder)
    assert (len(earlier), len(log), len(opegym.scan_log(folder))) == (500, 510, 510)
    assert_same_rows(log[:500], earlier)
    assert (log[500:].reward == env.log.reward).all()
    with pytest.raises(opegym.OpegymError, match="folder of its own"):
        opegym.RecordTrajectories(gym.make("FrozenLake-v1"), folder)


def test_an_idle_recorder_still_saves(tmp_path, monkeypatch):
    assert destination.SECONDS_BETWEEN_SAVES <= 5
    monkeypatch.setattr(destination, "SECONDS_BETWEEN_SAVES", 0.02)
    with opegym.RecordTrajectories(maintenance(), tmp_path) as env:
        opegym.collect(env, "uniform", 1)
        env.reset(), env.step(0)
        wait_for(lambda: shard_files(tmp_path))
        assert (opegym.read_log(tmp_path).steps, env.log.steps) == (12, 13)


def test_saved_episodes_leave_memory_and_vector_episodes_stay_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(tape, "_BYTES_IN_SHARD", 1)
    envs = opegym.RecordVectorTrajectories(gym.make_vec("FrozenLake-v1", 8, "sync"), tmp_path)
    envs.reset(seed=0)
    ended = 0
    for actions in np.random.default_rng(1).integers(4, size=(2000, 8)):
        _, _, terminated, truncated, _ = envs.step(actions)
        ended += (terminated | truncated).sum()
    assert envs._tape.log.steps < 3000
    envs.close()
    log = opegym.read_log(tmp_path)
    assert log.finished.sum() == ended < len(log)
    assert_same_rows(log, envs.log)
    assert not log.observation[log.first_rows].any()


def test_a_running_episode_is_saved_once_even_if_it_goes_on(tmp_path):
    env = opegym.RecordTrajectories(maintenance(), tmp_path)
    opegym.collect(env, "uniform", 30)
    env.reset(), env.step(0), env.close()
    earlier, written = opegym.scan_log(tmp_path), shard_files(tmp_path)[-1].stat().st_ino
    env.close()
    assert (earlier.steps, shard_files(tmp_path)[-1].stat().st_ino) == (361, written)
    for steps in (3, 8):
        [env.step(0) for _ in range(steps)], env.close()
        assert_same_rows(opegym.read_log(tmp_path), env.log)
    assert env.log.finished.tolist() == [True] * 31
    with pytest.raises(opegym.OpegymError, match="scan_log again"):
        opegym.evaluate(earlier, "uniform")


def test_a_full_disk_names_the_file_and_loses_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(tape, "_BYTES_IN_SHARD", 1)
    env = opegym.RecordTrajectories(maintenance(), tmp_path)
    opegym.collect(env, "uniform", 200)

    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        with pytest.raises(opegym.OpegymError, match=r"\.parquet: No space left"):
            opegym.collect(env, "uniform", 200)
        assert 0 < len(opegym.read_log(tmp_path)) < len(env.log)
        assert set(tmp_path.iterdir()) == set(shard_files(tmp_path))
    env.close()
    assert opegym.read_log(tmp_path).finished.sum() == env.log.finished.sum() > 200


@pytest.mark.parametrize(
    "damage", [lambda b: b[:-40], lambda b: b"", lambda b: b[:300] + bytes(60) + b[360:]]
)
def test_a_damaged_shard_is_named_and_the_rest_is_readable(tmp_path, cli, damage):
    log = opegym.collect(maintenance(), "uniform", 300, seed=0)
    for number in range(3):
        log[100 * number : 100 * number + 100].save(tmp_path / f"{number}.parquet")
    (tmp_path / "1.parquet").write_bytes(damage((tmp_path / "1.parquet").read_bytes()))
    for opener in (opegym.read_log, opegym.scan_log):
        with pytest.raises(opegym.OpegymError, match=r"1\.parquet"):
            opegym.evaluate(opener(tmp_path), "uniform", method="pdis")
        with pytest.warns(UserWarning, match=r"1\.parquet"):
            rest = opener(tmp_path, skip_damaged=True)
        kept = log[np.r_[0:100, 200:300]].returns().mean()
        assert opegym.evaluate(rest, "uniform", method="pdis").value == pytest.approx(kept)
    refused = cli("inspect", tmp_path)
    assert (refused.status, "1.parquet" in refused.err.replace("\n", "")) == (2, True)
