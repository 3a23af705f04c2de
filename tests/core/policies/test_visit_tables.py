"""Tables of visits: rules that read the step or the mask, and outcomes at the last visit only."""

import numpy as np
import pandas as pd
import pytest

import opegym
from opegym_core.files.shards import ShardedLog

ROLES = {"episode": "id", "step": "week", "observation": "x"}
MASK = {0: "may_wait", 1: "avail"}


def visits(people=600):
    """Weeks 0, 4 and 8, with the latest first. Treating pays a quarter of the week."""
    rng, rows = np.random.default_rng(0), 3 * people
    week, avail = np.tile([8, 4, 0], people), rng.random(rows) < 0.7
    action = rng.integers(2, size=rows) * avail
    table = {"id": np.arange(people).repeat(3), "week": week, "x": rng.normal(size=rows)}
    table |= {"may_wait": 1, "avail": avail * 1, "action": action, "propensity": 1 / (1 + avail)}
    return pd.DataFrame(table | {"reward": action * week / 4 + rng.normal(size=rows)})


def final_only(table):
    total = table.groupby("id").reward.transform("sum")
    return table.assign(reward=total.where(table.week == 8))


@pytest.fixture(params=["frame", "csv", "saved", "shards"])
def opened(request, tmp_path):
    def read(table, **keywords):
        keywords = ROLES | keywords
        if request.param == "csv":
            table.to_csv(tmp_path / "log.csv", index=False)
            return opegym.read_log(tmp_path / "log.csv", **keywords)
        if request.param == "shards":
            table.to_parquet(tmp_path / "log.parquet")
            return ShardedLog(tmp_path / "log.parquet", rows_in_part=600, **keywords)
        if request.param == "saved":
            opegym.read_log(table, **keywords).save(tmp_path / "log.parquet")
            return opegym.read_log(tmp_path / "log.parquet")
        return opegym.read_log(table, **keywords)

    return read


def per_decision(table, wanted):
    ordered = table.assign(ratio=(table.action == wanted) / table.propensity).sort_values("week")
    return (ordered.groupby("id").ratio.cumprod() * ordered.reward).sum() / table.id.nunique()


def test_a_rule_reads_the_step_and_the_mask(opened):
    table = visits()
    log = opened(table, action_mask=MASK)
    late = per_decision(table, table.avail * (table.week == 8))
    for target, expected in [
        (lambda df: df.avail * (df.week == 8), late),
        (lambda df: np.stack(df.action_mask)[:, 1] * (df.step == 2) * 1, late),
        (lambda df: df["avail"], per_decision(table, table.avail)),
        ("avail", per_decision(table, table.avail)),
    ]:
        assert opegym.evaluate(log, target, method="pdis").value == pytest.approx(expected)


def test_a_rule_over_every_column_gets_no_more_of_them():
    table = visits().drop(columns=["avail", "may_wait"]).assign(y=0.5, propensity=0.5)
    table["action"] = np.random.default_rng(1).integers(2, size=len(table))
    found = opegym.evaluate(
        opegym.read_log(table, **ROLES), lambda df: (df.sum(axis=1) > 0) * 1, method="pdis"
    )
    assert found.value == pytest.approx(per_decision(table, table.x > -0.5))


def test_a_model_does_not_pool_the_steps_of_a_rule_that_reads_them():
    """Only the last of 12 steps is treated, which raises x too late for any reward."""
    rng = np.random.default_rng(0)
    action = rng.integers(2, size=(400, 12))
    x = rng.normal(0, 0.3, action.shape) + np.c_[np.zeros(400), action[:, :-1]]
    table = pd.DataFrame({"id": np.arange(400).repeat(12), "week": np.tile(np.arange(12), 400)})
    table = table.assign(x=x.ravel(), action=action.ravel(), reward=(x + 2 * action).ravel())
    log = opegym.read_log(table, **ROLES)
    found = opegym.evaluate(log, lambda df: (df.week == 11) * 1, method="fqe", pool=True)
    assert found.value == pytest.approx(2, abs=0.5)


def test_blanks_before_a_final_outcome_are_zeros(opened):
    table = final_only(visits())
    log = opened(table, reward_range=(-20, 20))
    assert any("final outcome" in note for note in log.info.notes)
    expected = per_decision(table.fillna(0), 0)
    assert opegym.evaluate(log, 0, method="pdis").value == pytest.approx(expected)
    other = opened(table.assign(score=table.reward, reward=0.0))
    assert opegym.evaluate(other, 0, method="pdis", outcome="score").value == pytest.approx(
        expected
    )


def test_a_range_for_the_final_outcome_need_not_hold_zero(opened):
    table = final_only(visits())
    log = opened(table.assign(reward=table.reward + 50), reward_range=(30, 70))
    assert 50 in opegym.evaluate(log, 0).interval


@pytest.mark.slow
def test_a_missing_final_outcome_is_refused_or_pending(opened):
    table = final_only(visits())
    table.loc[(table.id % 10 == 0), "reward"] = np.nan
    with pytest.raises(opegym.OpegymError, match="needs a final outcome"):
        opened(table)
    found = opegym.evaluate(opened(table, pending=True), 0)
    assert found.verdict == "supported" and 0 in found.interval


def test_those_who_dropped_out_need_no_outcome():
    table = final_only(visits())
    table = table[(table.id % 10 > 0) | (table.week < 8)]
    with pytest.raises(opegym.OpegymError, match="truncated=True"):
        opegym.read_log(table, **ROLES)
    log = opegym.read_log(table, **ROLES, truncated=True)
    assert log.pending is None and log.dropped_out.sum() == 60


@pytest.mark.parametrize("person", [0, 599])
def test_one_early_reward_shows_that_the_blanks_are_missing(opened, person):
    table = final_only(visits())
    table.loc[(table.id == person) & (table.week == 0), "reward"] = 1.0
    with pytest.raises(opegym.OpegymError, match="needs a finite reward"):
        opened(table)
    assert not any("final outcome" in note for note in opened(table, pending=True).info.notes)
