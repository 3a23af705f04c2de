"""JSON, Feather, Excel and folders of Parquet files, as other tools write them."""

import datetime
import json
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import opegym
from opegym import OpegymError
from opegym_core.files import folders
from support import assert_same_rows, maintenance

FRAME = pd.DataFrame({"action": ["a", "b", "a"], "reward": [1.5, 2.0, -0.125]})
NESTED = [
    {"obs": {"x": 0.5, "site": "n"}, "action": "a", "out": {"r": 1, "more": {"p": 0.25}}},
    {"obs": {"x": 1.5, "site": "s"}, "action": "b", "out": {"r": 2.5, "more": {"p": 0.5}}},
]


@pytest.fixture
def read(tmp_path):
    def read(text, name="log.jsonl", **keywords):
        if not isinstance(text, str):
            text = "\n".join(map(json.dumps, text))
        (tmp_path / name).write_text(text)
        return opegym.read_log(tmp_path / name, **keywords)

    return read


@pytest.fixture
def workbook(tmp_path):
    def workbook(hidden=(), **sheets):
        book = pytest.importorskip("openpyxl").Workbook()
        for title, rows in sheets.items():
            sheet = book.create_sheet(title)
            sheet.sheet_state = "hidden" if title in hidden else "visible"
            for row in rows:
                sheet.append(row)
        book.save(tmp_path / "log.xlsx")
        return tmp_path / "log.xlsx"

    return workbook


@pytest.mark.parametrize(
    "keywords", [{}, {"orient": "records"}, {"orient": "records", "indent": 2}]
)
def test_json_as_pandas_writes_it(read, keywords):
    assert_same_rows(read(FRAME.to_json(**keywords), "log.json"), opegym.read_log(FRAME))


def test_nested_fields_are_named_with_dots_and_structs_stay_whole(read, tmp_path):
    names = {"reward": "out.r", "propensity": "Out.More.P"}
    pq.write_table(pa.Table.from_pylist(NESTED), tmp_path / "log.parquet")
    for log in (
        read(NESTED, **names),
        opegym.read_log(tmp_path / "log.parquet", **names),
        opegym.read_log(pd.DataFrame(NESTED), **names),
    ):
        assert (log.reward.tolist(), log.propensity.tolist()) == ([1, 2.5], [0.25, 0.5])
        # Old versions of PyArrow sort a dict's keys.
        assert sorted(log.info.observation_space.names) == ["site", "x"]
    assert read(NESTED, **names).info.observation_space.names == ("x", "site")
    with pytest.raises(OpegymError, match=r"out\.s"):
        read(NESTED, reward="out.s")
    with pytest.raises(OpegymError, match=r"'out\.r', line 2"):
        read([NESTED[0], NESTED[1] | {"out": None}], reward="out.r")


@pytest.mark.parametrize("first", [12345678901234567890, 2**63 - 1, -(2**70), 10**40])
def test_long_json_ids_stay_apart(read, first):
    assert len(read([{"episode": first + n, "action": "a", "reward": n} for n in range(3)])) == 3


def test_quoted_json_numbers_are_numbers(read):
    rows = [{"obs": "1.5", "action": 0, "reward": "1"}, {"obs": "10.25", "action": 1, "reward": 2}]
    log = read(rows)
    assert (log.observation.ravel().tolist(), log.reward.tolist()) == ([1.5, 10.25], [1, 2])


def test_an_unused_json_field_may_hold_anything_and_is_saved(read, tmp_path):
    cells = [1, "two", [3], {"a": {}}, None, True]
    rows = [{"action": "a", "out": {"r": n, "x": x}, "y": x, "z": {}} for n, x in enumerate(cells)]
    read(rows, reward="out.r").save(tmp_path / "log.parquet")
    log = opegym.read_log(tmp_path / "log.parquet")
    assert log.reward.tolist() == list(range(6))
    assert log.extras["y"].to_pylist() == ["1", "two", "[3]", '{"a": {}}', None, "true"]


def test_a_json_field_keyed_by_ids_takes_no_column_for_each(read):
    log = read([{"action": 0, "reward": 1, "seen": {f"item{n}": 1}} for n in range(2000)])
    assert log.extras["seen"][7].as_py() == '{"item7": 1}'


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"action": 0, "reward": 1}\n\n{"action": 0, "rew', "starts on line 3"),
        ('{"action": 0, "reward": 1}\n7', "line 2 has 7"),
        ('[{"action": 0, "reward": 1}, [1]]', r"row 1 \(from 0\) has \[1\]"),
        ('{"action": 0, "reward": 1, "reward": 2}', "'reward' twice"),
        ("[" * 100_000, "as JSON"),
        ("[]", "is empty"),
    ],
    ids=range(6),
)
def test_json_that_is_no_table_is_refused(read, text, message):
    with pytest.raises(OpegymError, match=message):
        read(text)


@pytest.mark.parametrize("name", ["log.feather", "log.bin"])
def test_feather(tmp_path, name):
    FRAME.astype({"action": "category"}).to_feather(tmp_path / name)
    assert_same_rows(opegym.read_log(tmp_path / name), opegym.read_log(FRAME))


def test_parts_are_joined_in_numeric_order(tmp_path):
    frame = pd.DataFrame({"action": 0, "reward": np.arange(36.0), "done": np.arange(36) % 4 == 3})
    for part in range(12):
        rows = frame[3 * part : 3 * part + 3].assign(remark=part or "none yet")
        rows.to_parquet(tmp_path / f"part.{part}.parquet", index=False)
    log = opegym.read_log(tmp_path)
    assert (log.reward.tolist(), log.lengths.tolist()) == (list(range(36)), [4] * 9)


def test_parts_may_have_any_parquet_suffix_or_none(tmp_path):
    for reward, name in enumerate(["000000_0", "a.parquet", "b.PARQUET", "c.pq"]):
        pd.DataFrame({"action": [0], "reward": [reward]}).to_parquet(tmp_path / name)
    (tmp_path / "README").write_text("Four parts.")
    assert opegym.read_log(tmp_path).reward.tolist() == [0, 1, 2, 3]


def test_saved_logs_are_in_numeric_order_when_read_and_scanned(tmp_path):
    log = opegym.collect(maintenance(horizon=2), "uniform", 3, seed=0)
    for place, number in enumerate([2, 9, 10]):
        log[place : place + 1].save(tmp_path / f"run-{number}.parquet")
    assert_same_rows(opegym.read_log(tmp_path), log)
    assert_same_rows(opegym.scan_log(tmp_path).parts[0].load(), log)


def test_a_recording_keeps_its_order_and_ignores_folders_beside_it(tmp_path):
    ends = [(9, "ffffffffffff"), (10, "10aaaaaaaaaa"), (10, "9aaaaaaaaaaa")]
    shards = [tmp_path / f"{time:020d}-{random}.parquet" for time, random in ends]
    (tmp_path / "seed=1").mkdir()
    for path in (*shards, tmp_path / "seed=1" / shards[0].name):
        opegym.read_log(FRAME).save(path)
    assert folders.shard_files(tmp_path) == shards
    assert len(opegym.read_log(tmp_path)) == 9


def test_partition_keys_become_columns_in_numeric_order(tmp_path):
    frame = pd.DataFrame({"day": [-2, -1, 2, 10], "care": ["a/b", "007", "x y", "a/b"]})
    frame.assign(reward=range(4), site=["n", None, "n", "n"]).to_parquet(
        tmp_path, partition_cols=["day", "care", "site"]
    )
    (tmp_path / "_temporary").mkdir()
    for marker in ("_SUCCESS", "_metadata", "day=2/.x.parquet.crc", "_temporary/x.parquet"):
        (tmp_path / marker).write_text("not Parquet")
    found = opegym.read_log(tmp_path, observation="day", action="care")
    assert found.reward.tolist() == [0, 1, 2, 3]
    assert found.to_pandas()[["observation", "action"]].values.tolist() == frame.values.tolist()
    assert found.extras["site"].to_pylist() == ["n", None, "n", "n"]
    assert any("partitioned by 'day'" in note for note in found.info.notes)


def test_a_saved_log_keeps_its_episodes_when_another_tool_partitions_it(tmp_path):
    log = opegym.collect(maintenance(horizon=3), "uniform", 4, seed=0)
    pq.write_to_dataset(log.to_arrow(), tmp_path, partition_cols=["action"])
    assert_same_rows(opegym.read_log(tmp_path), log)


def test_a_delta_table_is_refused_since_its_files_hold_deleted_rows(tmp_path):
    FRAME.to_parquet(tmp_path / "part-0.parquet")
    (tmp_path / "_delta_log").mkdir()
    with pytest.raises(OpegymError, match="Delta table"):
        opegym.read_log(tmp_path)


@pytest.mark.parametrize("decimal", [None, ".", ","])
def test_a_workbook_has_dates_numbers_and_flags_under_a_title(workbook, decimal):
    rows = [["Visits"], [], ["Episode", "Step", "Action", "Reward", "Done"]]
    rows += [[1, datetime.datetime(2024, 2, 1, 9, 30), 10, 1.234, True]]
    rows += [[1, datetime.date(2024, 1, 2), 2.0, 1000, False]]
    path = workbook(About=[["Reward", "in euros"]], Visits=rows)
    log = opegym.read_log(path, decimal=decimal)
    assert (log.reward.tolist(), log.lengths.tolist()) == ([1000, 1.234], [2])
    assert list(log.info.action_space.labels) == [2, 10]
    assert "The table is the sheet 'Visits'." in log.info.notes


def test_a_comma_typed_in_a_cell_does_not_change_the_numbers_around_it(workbook):
    with pytest.raises(OpegymError, match="'reward', line 3"):
        opegym.read_log(workbook(Log=[["action", "reward"], ["a", 1.234], ["b", "1,5"]]))


def test_two_sheets_of_data_are_refused_unless_one_is_hidden(workbook):
    sheets = {"May": [["action", "reward"], ["a", 1]], "June": [["action", "reward"], ["a", 2]]}
    with pytest.raises(OpegymError, match=r"Several sheets .* 'May', 'June'"):
        opegym.read_log(workbook(**sheets))
    assert opegym.read_log(workbook(hidden=["May"], **sheets)).reward.tolist() == [2]


def test_a_workbook_needs_the_extra(read, monkeypatch):
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    with pytest.raises(OpegymError, match="'excel' extra"):
        read("PK", "log.xlsx")


@pytest.mark.parametrize("form", [pd.DataFrame, dict])
def test_an_unused_column_of_a_data_frame_may_mix_types(form):
    given = form({"action": [0, 1, 0], "reward": [1, 2, 3], "remark": [1, "two", None]})
    assert opegym.read_log(given).extras["remark"].to_pylist() == ["1", "two", None]
    assert given["remark"][0] == 1


@pytest.mark.parametrize(
    "last",
    [
        {},
        {"episode": 2**64 + 1},
        {"reward": 0.1},
        {"reward": "2"},
        {"when": 7},
        {"out": {"x": "a", "y": None}},
        {"empty": [1]},
        {"new": 1},
    ],
    ids=str,
)
def test_long_json_lines_read_as_an_array_does_whatever_the_last_row_holds(read, last):
    rest = {"when": "2024-01-02", "out": {"x": 0.1, "y": [None]}, "obs": [0.5, 1], "empty": None}
    rows = [{"episode": n, "action": "a", "reward": n} | rest for n in range(1100)]
    rows[-1] |= last
    assert_same_rows(read(rows), read(json.dumps(rows), "log.json"))
