"""Independent pieces in threads, and their progress."""

import io
import sys
import threading
import time
import types

import numpy as np
import pandas as pd
import pytest
from threadpoolctl import ThreadpoolController, threadpool_limits

import opegym
from opegym_core import cores, progress
from opegym_evaluators import evaluation
from opegym_evaluators.data import cached
from opegym_evaluators.decisions import comparison


@pytest.fixture
def use_threads(monkeypatch):
    monkeypatch.setattr(cores, "_WORTH_A_THREAD", 0)
    return lambda count: monkeypatch.setattr(cores, "_allowed_threads", lambda: count)


def test_pieces_run_at_once_and_come_back_in_order(use_threads):
    use_threads(3)
    meeting = threading.Barrier(3, timeout=30)

    def work(piece):
        if piece:
            meeting.wait()
        return cores.on_cores(lambda _: (piece, threading.get_ident()), range(3), "Inner")

    found = cores.on_cores(work, range(7), "Outer")
    assert [inner[0][0] for inner in found] == list(range(7))
    assert all(len(set(inner)) == 1 for inner in found[1:])
    assert len(set(found[0])) > 1  # The first runs alone, so its own pieces get the cores.


def test_a_failing_piece_raises_as_in_the_caller_and_frees_the_cores(use_threads):
    use_threads(2)
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        cores.on_cores(np.log, [1.0, 2.0, 0.0, 3.0], "Failing")
    assert not cores._ALL_CORES.locked()


def test_a_limit_on_threads_is_followed():
    with threadpool_limits(1):
        assert cores._allowed_threads() == 1


@pytest.mark.parametrize(("asked", "threads"), [("", 12), ("3", 3), ("2,1", 2), ("many", 12)])
def test_every_core_is_used_where_no_linear_algebra_is_seen(monkeypatch, asked, threads):
    as_on_macos = ThreadpoolController().select(user_api="none")
    monkeypatch.setattr(cores, "_linear_algebra", lambda: as_on_macos)
    monkeypatch.setattr("joblib.cpu_count", lambda: 12)
    monkeypatch.setenv("OMP_NUM_THREADS", asked)
    assert cores._allowed_threads() == threads


@pytest.mark.parametrize(
    ("length", "options"),
    [
        (1, {"method": "dr"}),
        (3, {"method": "dr"}),
        (3, {"method": "bounds"}),
        (1, {"method": "is", "interval": "bootstrap", "resamples": 50}),
    ],
)
def test_threads_change_no_result_and_never_call_the_policy(use_threads, length, options):
    rng, callers, rows = np.random.default_rng(0), set(), 120
    table = pd.DataFrame({"x": rng.normal(size=rows), "reward": rng.normal(size=rows)})
    table = table.assign(action=rng.integers(2, size=rows), episode=np.arange(rows) // length)

    def policy(x):
        callers.add(threading.get_ident())
        return [0.4, 0.6]

    found = []
    for count in (1, 4):
        use_threads(count)
        log = opegym.read_log(table.assign(propensity=0.5), observation="x")
        found.append(opegym.evaluate(log, policy, **options).interval)
    assert found[0] == found[1]
    assert callers == {threading.get_ident()}


@pytest.mark.slow
@pytest.mark.parametrize("own_policy", [False, True])
def test_policies_share_threads_and_fits_unless_they_are_code(use_threads, monkeypatch, own_policy):
    rng, evaluators, callers = np.random.default_rng(0), set(), set()
    table = pd.DataFrame({"x": rng.normal(size=600), "reward": rng.normal(size=600)})
    table = table.assign(action=rng.integers(2, size=600), episode=np.arange(600) // 3)

    class Own(opegym.Policy):
        def probabilities(self, observation, step, memory):
            callers.add(threading.get_ident())
            return np.full((len(step), 2), 0.5)

    def evaluate(*arguments):
        evaluators.add(threading.get_ident())
        return evaluation.evaluate(*arguments)

    monkeypatch.setattr(comparison, "evaluate", evaluate)
    policies = {f"p{x}": [x, 1 - x] for x in (0.3, 0.4, 0.5, 0.6)}
    policies["last"] = Own() if own_policy else 1 * (table.x > 0).to_numpy()
    found = []
    for count in (1, 4):
        use_threads(count)
        found.append(opegym.compare(opegym.read_log(table, observation="x"), policies).to_dict())
    np.testing.assert_equal(*found)
    assert (len(evaluators) == 1) == own_policy and callers <= {threading.get_ident()}


def test_threads_compute_a_shared_fit_once(use_threads):
    use_threads(3)
    owner, calls = types.SimpleNamespace(cache={}), []

    @cached
    def fit(owner, kind):
        calls.append(kind)
        time.sleep(0.05)

    cores.on_cores(lambda piece: fit(owner, piece > 0), range(4), "Sharing")
    assert calls == [False, True]


class Screen(io.StringIO):
    is_terminal = True

    def isatty(self):
        return self.is_terminal

    def wait_for(self, text):
        for _ in range(3000):
            if text in self.getvalue():
                return
            time.sleep(0.01)


def watch(monkeypatch, quiet_seconds):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    monkeypatch.setattr(progress, "_QUIET_SECONDS", quiet_seconds)
    monkeypatch.setattr(sys, "stderr", screen := Screen())
    return screen


def test_only_the_outermost_loop_of_several_pieces_has_a_bar(monkeypatch):
    screen = watch(monkeypatch, 0)
    for _ in progress.progress([1], "Single"):
        for _ in progress.progress([1, 2], "Outer"):
            for _ in progress.progress([1, 2], "Inner"):
                screen.wait_for("Outer")
    shown = [name for name in ("Single", "Outer", "Inner") if name in screen.getvalue()]
    assert shown == ["Outer"]


def test_quick_work_shows_nothing_and_leaving_early_frees_the_bar(monkeypatch):
    screen = watch(monkeypatch, 600)
    for _ in progress.progress(range(5), "Quick"):
        assert progress._ONE_BAR.locked()
        break
    assert not screen.getvalue() and not progress._ONE_BAR.locked()


def test_a_file_gets_no_bar(monkeypatch):
    screen = watch(monkeypatch, 0)
    screen.is_terminal = False
    for _ in progress.progress(range(2), "Hidden"):
        assert not progress._ONE_BAR.locked()
    assert not screen.getvalue()
