"""Small logs wait for no library that they do not need."""

import gc
import weakref

import gymnasium as gym
import pytest

import opegym
from support import maintenance, run_python

SCRIPT = """
import contextlib, sys, typer
unavoidable = set(sys.modules)  # An old Typer loads Rich itself.
from opegym.cli import main

for flags in ([], ["--method", "pdis"]):
    sys.argv[2:] = [sys.argv[2], "--policy", "uniform", *flags]
    with contextlib.suppress(SystemExit):
        main()
print({"numba", "sklearn", "scipy.stats", "matplotlib", "rich", "torch"} & set(sys.modules) - unavoidable)
"""


@pytest.mark.slow
def test_a_small_confounded_log_loads_nothing_heavy(tmp_path):
    opegym.collect(maintenance(), "expert", 500, seed=0).save(tmp_path / "log.parquet")
    run = run_python("-c", SCRIPT, "evaluate", tmp_path / "log.parquet")
    assert "method latent" in run.stdout
    assert "method pdis" in run.stdout
    assert run.stdout.endswith("\nset()\n")


def test_a_long_command_frees_the_logs_that_it_is_done_with(cli, monkeypatch):
    class Sample:
        pass

    def work(_):
        gc.collect()
        sample = Sample()
        sample.cache = {"fit": sample}
        earlier = weakref.ref(sample)
        del sample
        later_work = [[] for _ in range(20_000)]
        raise opegym.OpegymError(f"{earlier()} is left after {len(later_work)} objects")

    monkeypatch.setattr("opegym.cli.study.check_outputs", work)
    assert "None is left" in cli("study", "coverage").err


@pytest.mark.parametrize("method", ["pdis", "wdr", "auto"])
def test_an_evaluation_lets_go_of_its_log_without_a_collection(method):
    log = opegym.collect(gym.make("Nonstationary-MDP-v0"), "uniform", 60, seed=0)
    evaluated = weakref.ref(log)
    gc.disable()
    try:
        opegym.evaluate(log, [0.4, 0.6], method=method)
        del log
        assert evaluated() is None
    finally:
        gc.enable()
