"""`count=` gives the result of the single rows."""

import numpy as np
import pandas as pd
import pytest

import opegym
from opegym_core.files.shards import ShardedLog


def clicks(size=4000, groups=4, seed=0):
    rng = np.random.default_rng(seed)
    group = rng.integers(groups, size=size)
    action = (rng.random(size) < 0.3 + 0.4 * group / groups) * 1
    reward = (rng.random(size) < 0.2 + 0.3 * group / groups + 0.2 * action) * 1
    return pd.DataFrame({"observation": group, "action": action, "reward": reward})


def counted(rows):
    return rows.groupby(list(rows)).size().rename("n").reset_index()


def assert_same(one, other):
    assert (one.method, one.verdict) == (other.method, other.verdict)
    assert [one.value, *one.interval] == pytest.approx([other.value, *other.interval], abs=1e-9)


@pytest.mark.parametrize("declared", [{}, {"unit": "shop"}, {"weight": "w"}])
def test_counts_give_the_result_of_the_single_rows(declared):
    rows = clicks().assign(shop=np.arange(4000) % 40, w=1 + np.arange(4000) % 2)
    single = opegym.read_log(rows, observation="observation", **declared)
    log = opegym.read_log(counted(rows), observation="observation", count="n", **declared)
    assert len(log) == 4000
    for options in ({"method": "is"}, {"method": "model"}):
        assert_same(opegym.evaluate(log, 1, **options), opegym.evaluate(single, 1, **options))
    groups = [opegym.evaluate(x, 1, method="model", by="w").groups for x in (log, single)]
    assert_same(groups[0][2].value, groups[1][2].value)


def test_an_episode_of_several_steps_has_one_count():
    paths = pd.concat([clicks(seed=0), clicks(seed=1)], axis=1, keys=["_0", "_1"])
    paths.columns = [name + step for step, name in paths.columns]

    def steps(wide):
        names = ["observation", "action", "reward"]
        return pd.wide_to_long(wide.reset_index(names="episode"), names, "episode", "step", "_")

    table = steps(counted(paths)).reset_index()
    log = opegym.read_log(table, count="n")
    assert_same(opegym.evaluate(log, 1), opegym.evaluate(opegym.read_log(steps(paths)), 1))
    assert opegym.evaluate(log, 1).verdict == "supported"
    with pytest.raises(opegym.OpegymError, match="has one count"):
        opegym.read_log(table.assign(n=table["n"] * table["step"]), count="n")


def test_targets_by_row_follow_the_counted_table(tmp_path):
    table = counted(clicks().assign(hour=np.arange(4000) % 10))
    table["p"] = abs(1 - table["action"] - 0.3 - 0.1 * table["observation"])
    table.loc[[0, 7], "n"] = 0
    table = table.assign(choice=table["hour"] % 2, row_id=table.index)
    table.to_csv(tmp_path / "counts.csv", index=False)
    keywords = {"count": "n", "propensity": "p", "observation": "observation"}
    log = opegym.read_log(table, **keywords)
    log.save(tmp_path / "log.parquet")
    wanted = np.average(
        table["reward"] / table["p"] * (table["action"] == table["choice"]), None, table["n"]
    )
    scanned = ShardedLog(tmp_path / "counts.csv", rows_in_part=900, **keywords)
    for each in (log, opegym.read_log(tmp_path / "log.parquet"), scanned):
        for target in ("choice", table["choice"].to_numpy(), lambda rows: rows["hour"] % 2):
            found = opegym.evaluate(each, target, method="is")
            assert found.value == pytest.approx(wanted)
            assert "repeated-units" not in [warning.code for warning in found.warnings]
    pd.testing.assert_frame_equal(log.to_table(), table[table["n"] > 0], check_dtype=False)
    assert log[:100].to_table()["n"].sum() == 100


def test_a_sorted_table_of_large_counts_gets_the_binomial_interval(tmp_path):
    table = pd.DataFrame({"action": [0, 1, 0, 1], "reward": [0, 0, 1, 1], "n": [40_000] * 4})
    table.assign(propensity=0.5).to_parquet(path := tmp_path / "counts.parquet")
    for log in (opegym.read_log(path, count="n"), ShardedLog(path, rows_in_part=20_000, count="n")):
        found = opegym.evaluate(log, 1, method="wis")
        assert (len(log), found.value, found.verdict) == (160_000, pytest.approx(0.5), "supported")
        assert np.ptp(found.interval) == pytest.approx(2 * 1.96 * 0.5 / 80_000**0.5, rel=0.03)


def test_a_row_that_never_occurred_adds_no_label_and_a_weight_stays_a_weight():
    table = counted(clicks())
    never = pd.DataFrame({"observation": [9], "action": [2], "reward": [np.nan], "n": [0]})
    assert opegym.read_log(pd.concat([table, never]), count="n").info.action_space.counts == (2,)
    assert len(opegym.read_log(table, weight="n")) == len(table)


def test_means_with_counts_are_not_believed():
    means = clicks().groupby(["observation", "action"])["reward"].agg(reward="mean", n="size")
    found = opegym.evaluate(opegym.read_log(means, count="n"), 1)
    assert found.verdict != "supported"
    assert "means or totals" in " ".join(str(found).split())


@pytest.mark.parametrize(
    ("counts", "keywords", "words"),
    [
        ([1, 2.5], {}, "whole number"),
        ([1, -1], {}, "not negative"),
        ([1, None], {}, "needs a count"),
        ([0, 0], {}, "0 in every row"),
        ([1, 10**8], {}, "scan_log"),
        ([1, 1e30], {}, "the limit is 2,000,000,000"),
        ([1, 2], {"ordered": True}, "in no order"),
    ],
)
def test_bad_counts_are_refused(counts, keywords, words):
    with pytest.raises(opegym.OpegymError, match=words):
        opegym.read_log({"action": [0, 1], "reward": [0, 1], "n": counts}, count="n", **keywords)
