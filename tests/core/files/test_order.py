"""Dates that the user did not name decide the order of the rows, or are a question."""

import numpy as np
import pandas as pd
import pytest

import opegym
from opegym import OpegymError
from opegym_core.files.reading.survey import UNORDERED
from opegym_core.files.shards import ShardedLog
from support import public_data


def clinic(patients=300):
    """Return six weekly visits of each, oldest first. Treating at all of them is worth 6."""
    rng, well, visits = np.random.default_rng(0), np.zeros(patients, dtype=int), []
    start = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(300, size=patients), "D")
    for week in range(6):
        treat = rng.integers(2, size=patients)
        visit = {"episode": range(patients), "date": start + pd.Timedelta(weeks=week)}
        visit |= {"state": well, "action": treat, "propensity": 0.5}
        visits.append(pd.DataFrame(visit).assign(reward=rng.normal(2 * well - treat / 2, 0.5)))
        well = 1 * (rng.random(patients) < np.where(treat, 0.9, 0.1))
    return pd.concat(visits).sort_values(["date", "episode"], ignore_index=True)


TABLE = clinic()
EXPECTED = opegym.read_log(TABLE, step="date").reward
SPELLINGS = {
    "typed": lambda dates: dates,
    "zoned": lambda dates: dates.dt.tz_localize("UTC"),
    "days": lambda dates: dates.dt.date,
    "iso": lambda dates: dates.astype(str),
    "european": lambda dates: dates.dt.strftime("%d.%m.%Y"),
    "words": lambda dates: dates.dt.strftime("%b %d, %Y"),
    "seconds": lambda dates: (dates - pd.Timestamp(0)).dt.total_seconds(),
}


def test_rows_that_are_newest_first_give_the_right_value():
    found = opegym.evaluate(opegym.read_log(clinic(1500)[::-1]), 1, level=0.999)
    assert (found.verdict, 6 in found.interval) == ("supported", True)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_shuffled_rows_are_the_same_log_as_with_their_dates_named(spelling):
    table = TABLE.assign(date=SPELLINGS[spelling](TABLE.date)).sample(frac=1, random_state=0)
    log = opegym.read_log(table)
    np.testing.assert_array_equal(log.reward, EXPECTED)
    assert "Each episode's rows are put in the order of column 'date'." in log.info.notes
    np.testing.assert_array_equal(table.reward.to_numpy()[log.table_row], log.reward)


def test_dates_order_the_episodes_of_numbered_steps_and_of_single_rows():
    numbered = TABLE.assign(step=TABLE.groupby("episode").cumcount()).sample(frac=1, random_state=0)
    np.testing.assert_array_equal(opegym.read_log(numbered).reward, EXPECTED)
    rows = TABLE.drop(columns="episode").assign(date=pd.date_range("2024", periods=len(TABLE)))
    shuffled = rows.sample(frac=1, random_state=0)
    np.testing.assert_array_equal(opegym.read_log(shuffled).reward, rows.reward)
    for said in ({"step": False}, {"ordered": True}, {"ordered": False}):
        np.testing.assert_array_equal(opegym.read_log(shuffled, **said).reward, shuffled.reward)


def test_flat_rows_that_are_newest_first_are_split_at_the_right_side_of_a_flag():
    flat = {"timestamp": pd.date_range("2024", periods=5), "action": 0, "reward": range(5)}
    table = pd.DataFrame(flat).assign(done=[0, 1, 0, 0, 1])
    assert opegym.read_log(table[::-1]).returns().tolist() == [1, 9]
    with pytest.raises(OpegymError, match="step='timestamp'"):
        opegym.read_log(table.iloc[[1, 0, 3, 2, 4]])


def test_a_date_of_something_else_moves_nothing():
    born = pd.Timestamp("1950") + pd.to_timedelta(TABLE.episode * 7919 % 9000, "D")
    rows = TABLE.drop(columns=["episode", "date"]).assign(birth_date=born)
    assert opegym.read_log(rows).table_row is None
    due = TABLE.date.sample(frac=1, random_state=0).to_numpy()
    log = opegym.read_log(TABLE.assign(birth_date=born, due=due, dt=TABLE.date[0])[::-1])
    np.testing.assert_array_equal(log.reward, EXPECTED)


QUESTIONS = {
    "another name": TABLE.rename(columns={"date": "due"}).sample(frac=1, random_state=0),
    "ties": TABLE.assign(date=TABLE.date.dt.strftime("%Y-%m"))[::-1],
    "gaps": TABLE.assign(date=TABLE.date.where(TABLE.index > 0))[::-1],
    "two dates": TABLE.assign(created_at=TABLE.date[::-1].to_numpy()),
    "a number": TABLE.drop(columns="date").assign(week=TABLE.groupby("episode").cumcount())[::-1],
}


@pytest.mark.parametrize("kind", QUESTIONS)
def test_times_that_run_against_the_rows_and_settle_nothing_are_a_question(kind, cli, tmp_path):
    with pytest.raises(OpegymError, match=r"give step='.*give step=False"):
        opegym.read_log(QUESTIONS[kind])
    QUESTIONS[kind].to_csv(tmp_path / "log.csv", index=False)
    assert [cli("inspect", tmp_path / "log.csv", *x).status for x in ([], ["--file-order"])] == [
        2,
        0,
    ]


def test_end_flags_confirm_the_order_of_the_file():
    table = TABLE.assign(done=TABLE.groupby("episode").cumcount() == 5)
    log = opegym.read_log(table.assign(date=table.date[::-1].to_numpy()), ordered=False)
    assert (np.diff(log.table_row)[log.step[1:] > 0] > 0).all()


def test_a_scan_orders_the_steps_and_says_that_it_cannot_order_the_episodes(tmp_path):
    in_order = TABLE.iloc[opegym.read_log(TABLE).table_row]
    for table, ordered in ((in_order, True), (in_order[::-1], False)):
        table.to_parquet(tmp_path / "log.parquet", index=False)
        scanned = ShardedLog(tmp_path, rows_in_part=600)
        assert (scanned.info.ordered, UNORDERED in scanned.info.notes) == (ordered, not ordered)
        for log in (part.load() for part in scanned.parts):
            assert (
                np.diff(log.extras["date"].to_numpy())[log.step[1:] > 0] > np.timedelta64(0)
            ).all()


@pytest.mark.parametrize(
    ("name", "action", "reward"),
    [
        ("rhc.csv.gz", "swang1", "dth30"),
        ("nhefs/nhefs_complete.csv", "qsmk", "wt82_71"),
        ("open_bandit/thompson_men.csv", "item_id", "click"),
    ],
)
def test_public_data_keep_their_order(name, action, reward):
    assert opegym.read_log(public_data(name), action=action, reward=reward).table_row is None
