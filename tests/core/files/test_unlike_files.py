"""A folder whose files spell, type or omit a column differently, whether it is read or scanned."""

import numpy as np
import pandas as pd
import pytest

import opegym
from opegym import OpegymError
from opegym_core.files.shards import ShardedLog

ROWS = 400


def in_parts(folder, **columns):
    return ShardedLog(folder, False, ROWS // 2, **columns)


pytestmark = pytest.mark.parametrize("open_log", [opegym.read_log, opegym.scan_log, in_parts])


def day(seed):
    rng = np.random.default_rng(seed)
    score, action = rng.integers(3, size=ROWS), rng.integers(2, size=ROWS)
    reward = score * action + rng.normal(size=ROWS)
    return pd.DataFrame({"score": score, "action": action, "reward": reward, "propensity": 0.5})


def write(folder, second):
    folder.mkdir(exist_ok=True)
    day(0).to_parquet(folder / "part-0.parquet")
    second.to_parquet(folder / "part-1.parquet")
    return folder


def estimate(log):
    return opegym.evaluate(log, 1, method="is")


def test_the_case_and_order_of_a_header_do_not_matter(open_log, tmp_path):
    clean = open_log(write(tmp_path / "clean", day(1)), observation="score")
    shouted = day(1).rename(columns=str.upper).iloc[:, ::-1]
    found = open_log(write(tmp_path / "shouted", shouted), observation="score")
    assert found.info == clean.info
    assert estimate(found).interval == estimate(clean).interval
    assert estimate(found).verdict == "supported"


def test_columns_of_one_file_that_differ_only_in_case_stay_apart(open_log, tmp_path):
    write(tmp_path, day(1).assign(Score=7))
    assert list(open_log(tmp_path, observation="score").info.observation_space.labels) == [0, 1, 2]


def test_a_file_that_lacks_a_feature_makes_the_result_doubtful(open_log, tmp_path):
    write(tmp_path, day(1).drop(columns="score"))
    found = estimate(open_log(tmp_path, observation="score"))
    assert found.verdict == "doubtful"
    (warning,) = [x for x in found.warnings if x.code == "absent-column"]
    assert "'score' is not in part-1.parquet" in warning.message
    assert estimate(open_log(tmp_path)).verdict == "supported"  # Now it is unused.


def test_an_empty_file_lacks_nothing(open_log, tmp_path):
    write(tmp_path, day(1).drop(columns="score")[:0])
    assert estimate(open_log(tmp_path, observation="score")).verdict == "supported"


@pytest.mark.parametrize("column", ["action", "reward"])
def test_a_file_that_lacks_a_needed_column_is_named(open_log, column, tmp_path):
    write(tmp_path, day(1).drop(columns=column))
    with pytest.raises(OpegymError, match=rf"'{column}', row 0 \(from 0\) of \S*part-1.parquet"):
        open_log(tmp_path)


@pytest.mark.parametrize("column", ["score", "action"])
def test_labels_that_are_numbers_in_one_file_and_text_in_another(open_log, column, tmp_path):
    write(tmp_path, day(1).astype({column: str}))
    cause = rf"'{column}' must hold one type.*int64 in part-0.parquet, \w*string in part-1.parquet"
    with pytest.raises(OpegymError, match=cause):
        open_log(tmp_path, observation="score")


def test_narrower_numbers_and_rewards_as_text_are_the_same_log(open_log, tmp_path):
    clean = open_log(write(tmp_path / "clean", day(1)), observation="score")
    other = day(1).astype({"score": "int8", "action": float, "reward": str})
    found = open_log(write(tmp_path / "other", other), observation="score")
    assert estimate(found).interval == pytest.approx(estimate(clean).interval)


def test_categories_in_one_file_are_the_labels_of_another(open_log, tmp_path):
    words = day(1).assign(action=["no", "yes"] * (ROWS // 2))
    words.to_parquet(tmp_path / "part-0.parquet")
    words.astype({"action": "category"}).to_parquet(tmp_path / "part-1.parquet")
    assert list(open_log(tmp_path).info.action_space.labels) == ["no", "yes"]
