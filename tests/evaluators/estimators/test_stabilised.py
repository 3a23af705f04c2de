"""`adaptive` on one-step logs with features, from a logger that learned."""

import dataclasses

import numpy as np
import pandas as pd
import pytest

import opegym
from opegym.studies.thompson import thompson_log
from opegym_core.files.shards import ShardedLog


def fading(seed, rows=6000, drift=0.0, floor=0.002):
    """The logger tries action 1, which is worth 1, less and less."""
    rng, time = np.random.default_rng(seed), np.arange(rows)
    x, chance = rng.normal(size=rows), np.where(time < rows / 10, 0.5, floor)
    action = (rng.random(rows) < chance) * 1
    reward = x + action * (1 + x) + rng.normal(size=rows) + drift * time / rows
    propensity = np.where(action, chance, 1 - chance)
    return pd.DataFrame({"x": x, "action": action, "reward": reward, "propensity": propensity})


def read(table, **keywords):
    return opegym.read_log(table, observation="x", **keywords)


def test_the_value_is_the_formula_with_weights_from_earlier_rows_alone(tmp_path):
    table = fading(0, 2000)
    chance = np.where(table.action, table.propensity, 1 - table.propensity)
    h = np.array([1, *(1 / np.mean(1 / chance[t // 2 : t]) for t in range(1, len(table)))])
    expected = table.x.mean() + np.average(
        table.reward - table.x, weights=h * table.action / chance
    )
    table.assign(q=table.x).to_parquet(tmp_path / "log.parquet")
    shards = ShardedLog(tmp_path / "log.parquet", rows_in_part=300, observation="x")
    for log in (read(table.assign(q=table.x)), shards):
        found = opegym.evaluate(log, 1, method="adaptive", q_model=["q", "q"])
        assert found.value == pytest.approx(expected)


@pytest.mark.slow
def test_auto_answers_from_the_rows_on_which_the_logger_explored():
    logs = [read(fading(seed)) for seed in range(20)]
    found = [opegym.evaluate(log, 1) for log in logs]
    assert {(x.method, x.verdict) for x in found} >= {("adaptive", "supported")}
    assert sum(x.verdict == "supported" and 1 in x.interval for x in found) >= 17
    plain = opegym.evaluate(logs[0], 1, method="wdr")
    assert plain.verdict == "doubtful" and found[0].interval.width < plain.interval.width / 2


@pytest.mark.slow
def test_the_interval_reaches_from_the_early_rows_to_the_end_of_a_drift():
    found = opegym.evaluate(read(fading(0, 200_000, 0.15, 0.0005)), 1, method="adaptive")
    assert 1.14 in found.interval or found.verdict != "supported"


@pytest.mark.slow
def test_intervals_cover_on_a_thompson_samplers_logs():
    covered = []
    for seed in range(15):
        log, targets = thompson_log(np.random.default_rng(seed), 2, 1.0, 3000)
        for target, truth in targets.values():
            covered.append(truth in opegym.evaluate(log, target, method="adaptive").interval)
    assert np.mean(covered) >= 0.9


def test_without_order_or_propensities_auto_takes_plain_weights():
    log = read(fading(0))
    for other in (dataclasses.replace(log, propensity=None), read(fading(0), ordered=False)):
        with pytest.raises(opegym.OpegymError, match="recorded propensities in the order"):
            opegym.evaluate(other, 1, method="adaptive")
        assert opegym.evaluate(other, 1).method != "adaptive"
