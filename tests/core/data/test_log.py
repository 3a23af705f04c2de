import inspect
import json
import typing

import gymnasium as gym
import numpy as np
import pandas as pd
import polars as pl
import pyarrow.parquet as pq
import pytest

import opegym
from opegym_core.files.shards import ShardedLog
from support import ROOT, assert_same_rows, maintenance


@pytest.mark.parametrize(
    "name", ["Maintenance-POMDP-v0", "Confounded-Bandit-v0", "Blackjack-v1", "Pendulum-v1"]
)
@pytest.mark.parametrize("episodes", [0, 5])
def test_round_trip(tmp_path, name, episodes):
    log, path = (
        opegym.collect(gym.make(name), "uniform", 5, seed=0, oracle=True)[:episodes],
        tmp_path / "a.parquet",
    )
    log.save(path)
    again = opegym.read_log(path)
    assert again.info == log.info
    assert_same_rows(again, log)
    assert len(pd.read_parquet(path)) == len(pl.read_parquet(path)) == log.steps


def test_slices_are_episodes_and_logs_are_immutable():
    log = opegym.collect(gym.make("FrozenLake-v1"), "uniform", 9, seed=0)
    assert list(log[2:7:2].lengths) == list(log.lengths[2:7:2])
    assert list(log[-1].action) == list(log.action[log.episode == 8])
    with pytest.raises(ValueError, match="read-only"):
        log.reward[0] = 1
    with pytest.raises(AttributeError):
        log.reward = None


def test_format_1_still_opens():
    log = opegym.read_log(ROOT / "tests/stored/log-v1.parquet")
    assert (len(log), log.steps, log.info.horizon, log.info.seed) == (4, 12, 3, 5)
    assert log.info.environment == "Maintenance-POMDP-v0"
    assert log.reward == pytest.approx(-10 * log.hidden_state - log.action)
    assert log.propensity == pytest.approx(np.where(log.action == log.hidden_state, 0.9, 0.1))
    assert len(log.prior_observation) == 4


def test_a_newer_format_is_refused(tmp_path):
    table = opegym.collect(maintenance(), "uniform", 1).to_arrow()
    pq.write_table(
        table.replace_schema_metadata({"opegym": json.dumps({"format_version": 99})}),
        tmp_path / "a",
    )
    with pytest.raises(opegym.OpegymError, match=r"version 99.*Upgrade"):
        opegym.read_log(tmp_path / "a")


def test_a_failed_save_leaves_the_earlier_file(tmp_path, monkeypatch):
    log, path = opegym.collect(maintenance(), "uniform", 3), tmp_path / "log.parquet"
    log.save(path)

    def fail(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", fail)
    with pytest.raises(opegym.OpegymError, match=r"log\.parquet: No space"):
        log[:1].save(path)
    assert list(tmp_path.iterdir()) == [path]
    assert len(opegym.read_log(path)) == 3


@pytest.mark.parametrize(
    "kind", [opegym.Log, opegym.Policy, opegym.StatePolicy, opegym.TabularModel, ShardedLog]
)
def test_type_hints_resolve(kind):
    typing.get_type_hints(kind)
    for name, member in inspect.getmembers(kind):
        function = getattr(member, "fget", getattr(member, "func", member))
        if inspect.isfunction(function) and not name.startswith("_"):
            assert "return" in typing.get_type_hints(function)
    typing.get_type_hints(kind.__init__)
