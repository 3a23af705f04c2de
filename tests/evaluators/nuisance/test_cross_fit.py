"""Models that are fitted on a subsample, and then predict every shard."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import opegym
from opegym_core.files.shards import ShardedLog
from opegym_evaluators.data import shards

ROWS = 3000


def dose(rng, x):
    """A dose of 0.5 earns 1."""
    taken = x / 4 + rng.normal(size=ROWS)
    return {"action": taken, "reward": x + 2 * taken + rng.normal(size=ROWS)}, 0.5, {}


def pending(rng, x):
    """Treating earns 1. Rewards are late more often where x is high."""
    taken = 1 * (rng.random(ROWS) < expit(x / 2))
    reward = np.where(rng.random(ROWS) < expit(x - 1), np.nan, x + taken + rng.normal(size=ROWS))
    return {"action": taken, "reward": reward}, 1, {"pending": True}


def two_steps(rng, x):
    """Treating earns 0.5 at each step. Some leave after a low first reward."""
    taken, step = 1 * (rng.random(ROWS) < expit(x / 2)), np.arange(ROWS) % 2
    reward = x + taken / 2 + rng.normal(size=ROWS)
    left = (step == 0) & (rng.random(ROWS) < expit(-2 - reward))
    table = {"episode": np.arange(ROWS) // 2, "action": taken, "reward": reward}
    flags = {"truncated": left, "terminated": step == 1, "gone": np.roll(left, 1)}
    return table | flags, 1, {"horizon": 2}


def both_logs(problem, folder):
    rng = np.random.default_rng(0)
    x = rng.normal(size=ROWS)
    columns, target, keywords = problem(rng, x)
    table = pd.DataFrame({"x": x, "ward": rng.choice(list("abc"), ROWS), "gone": False} | columns)
    log = opegym.read_log(table[~table.pop("gone")], observation=["x", "ward"], **keywords)
    for number, episodes in enumerate(np.array_split(np.arange(len(log)), 3)):
        log[episodes].save(folder / f"{number}.parquet")
    return log, ShardedLog(folder, rows_in_part=1), target


@pytest.mark.slow
@pytest.mark.parametrize("problem", [dose, pending, two_steps])
def test_a_subsample_fits_the_models_of_a_larger_log(tmp_path, monkeypatch, problem):
    log, in_shards, target = both_logs(problem, tmp_path)
    whole, same = (opegym.evaluate(x, target, method="wdr") for x in (log, in_shards))
    assert same.value == pytest.approx(whole.value)
    monkeypatch.setattr(shards, "MOST_STEPS", 1000)
    found = opegym.evaluate(in_shards, target, method="wdr")
    assert 0 < abs(found.value - whole.value) < whole.interval.width / 3
    assert 1 in found.interval


@pytest.mark.parametrize("problem", [dose, two_steps])
@pytest.mark.slow
def test_workers_need_only_the_pickled_models(tmp_path, scheduler, problem):
    _, log, target = both_logs(problem, tmp_path)
    here = opegym.evaluate(log, target, method="wdr")
    there = opegym.evaluate(log, target, method="wdr", scheduler=scheduler)
    assert there.value == pytest.approx(here.value)


def test_a_model_for_each_step_survives_a_subsample_without_the_longest_episode(
    tmp_path, monkeypatch
):
    rng, episode = np.random.default_rng(0), np.sort(np.append(np.arange(ROWS) // 2, 700))
    x, action = rng.normal(size=ROWS + 1), rng.integers(2, size=ROWS + 1)
    table = {"episode": episode, "x": x, "action": action, "reward": 1.0 * action}
    opegym.read_log(table, observation="x").save(tmp_path / "0.parquet")
    monkeypatch.setattr(shards, "MOST_STEPS", 600)
    log = ShardedLog(tmp_path)
    assert shards.Shards(log).subsample.log.lengths.max() == 2
    assert opegym.evaluate(log, 1, method="fqe", pool=False).value == pytest.approx(2, abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_more_rows_do_not_widen_an_interval_with_fitted_propensities(tmp_path, monkeypatch, seed):
    """Enough rows show that a fitted logger's weights do not average exactly 1."""
    rng, rows = np.random.default_rng(seed), 100_000
    x = rng.normal(size=rows)
    action = 1 * (rng.random(rows) < 0.1 + 0.8 * expit(x))
    table = {"x": x, "action": action, "reward": x + action + rng.normal(size=rows)}
    log = opegym.read_log(table, observation="x")
    log.save(tmp_path / "0.parquet")
    monkeypatch.setattr(shards, "MOST_STEPS", 450)
    few, many = (opegym.evaluate(x, 1, method="wdr") for x in (log[:450], ShardedLog(tmp_path)))
    assert (many.verdict, 1 in many.interval) == ("supported", True)
    assert many.interval.width < 1.2 * few.interval.width
