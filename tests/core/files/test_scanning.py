"""Scanning users' Parquet files: the parts together are what `read_log` gives."""

import dataclasses
import pickle
from collections import Counter

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import opegym
from opegym import OpegymError
from opegym.cli import inputs
from opegym_core.data.log import EPISODE_FIELDS, NO_TIME_LIMIT, STEP_FIELDS, concatenate
from opegym_core.files import recorded
from opegym_core.files.reading.survey import UNORDERED
from opegym_core.files.shards import ShardedLog


def write(folder, table, edges=(), group=7):
    table = pa.table(table)
    for number, (start, stop) in enumerate(zip([0, *edges], [*edges, len(table)], strict=True)):
        rows = table.slice(start, stop - start)
        pq.write_table(rows, folder / f"part-{number}.parquet", row_group_size=group)
    return folder


def assert_scans_as_read(path, rows_in_part=10, **columns):
    expected, scanned = (
        opegym.read_log(path, **columns),
        ShardedLog(path, False, rows_in_part, **columns),
    )
    logs = [pickle.loads(pickle.dumps(part)).load() for part in scanned.parts]
    assert len(logs) > 1
    assert [part.first_episode for part in scanned.parts] == [
        0,
        *np.cumsum([len(x) for x in logs])[:-1],
    ]
    assert (len(scanned), scanned.steps) == (len(expected), expected.steps)
    found = concatenate(logs)
    assert sorted(found.info.notes) == sorted(expected.info.notes)
    assert dataclasses.replace(found.info, notes=expected.info.notes) == expected.info
    for name in STEP_FIELDS + EPISODE_FIELDS:
        np.testing.assert_array_equal(getattr(found, name), getattr(expected, name), err_msg=name)
    if expected.unit is not None:
        assert {log.unit.dtype.kind for log in logs} == {expected.unit.dtype.kind}
    assert (found.extras and found.extras.to_pydict()) == (
        expected.extras and expected.extras.to_pydict()
    )
    return scanned


def random_table(rng):
    """Return columns and keywords. Rare values make some parts look unlike the whole."""
    lengths = rng.integers(1, rng.choice([2, 4, 9]), 40)
    episode = np.repeat(np.arange(40), lengths)
    count = len(episode)
    step = np.arange(count) - np.repeat(np.cumsum(lengths) - lengths, lengths)
    last = step == lengths[episode] - 1

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    def mostly(usual, rare, size=count):
        cells = [usual[place] for place in rng.integers(len(usual), size=size)]
        cells[rng.integers(size)] = rare
        return cells

    features = {
        "whole": mostly([1, 2, 5], 9),
        "fraction": mostly([1.0, 2.0], 2.5),
        "gap": mostly([1, 2], None),
        "flag": mostly([True, False], None),
        "word": mostly(["b", "c"], pick("a", None)),
        "code": mostly(["1", "2"], "x"),
        "quoted": [f"{x:.4f}" for x in rng.normal(size=count)],
        "vector": mostly([[0, 1], [1, 1]], [3, 0]),
        "nested": mostly([{"a": 1.0, "b": "u"}], {"a": 0.5, "b": "t"}),
    }
    names = [str(x) for x in rng.choice(list(features), pick(1, 1, 3), replace=False)]
    table = features | {"reward": rng.random(count), "propensity": mostly([None], 0.5)}
    table["policy_version"] = [f"v{9 - x // 9}" for x in episode]
    table["env_index"] = np.array(mostly([0], -1, 40))[episode]
    keywords = {"observation": names, "env_index": False}
    table["action"] = pick(
        mostly(["go", "stay"], "fly"), mostly([1.0, 2.0], 0.5), mostly([1, 2], 0)
    )
    if isinstance(table["action"][0], str) and pick(True, False):
        table["action_mask"] = [
            [x, *y] for x, y in zip(table["action"], mostly([[]], ["dig"]), strict=True)
        ]
    elif isinstance(table["action"][0], int) and pick(True, False):
        table["action_mask"] = [[True, True, True]] * count
    if len(names) == 1 and pick(True, False):
        cells = table[names[0]]
        table["after"], keywords["next_observation"] = [*cells[1:], cells[0]], "after"
    split_by = pick("episode", "episode", "step", "done", "nothing")
    if split_by == "episode":
        ids = pick(
            np.arange(40),
            rng.permutation(40) * 1000,
            np.array([f"{x:x}z" for x in rng.permutation(40) + 160]),
        )
        table["episode"], keywords["env_index"] = ids[episode], None
        if pick(True, False):
            table["terminated"] = last & (rng.random(40) < 0.3)[episode]
    if split_by == "step" or (split_by != "nothing" and pick(True, False)):
        table["step"] = step
    if split_by == "done":
        table["done"] = last
    if pick(True, False):
        keywords["horizon"] = int(lengths.max())
    people = pick(
        mostly([1, 2], 3, 40), mostly(["ann", "bo"], "7", 40), mostly([1.0, 2.0], 1.5, 40)
    )
    table["person"], table["share"] = (
        np.array(people)[episode],
        np.array(mostly([0], 2, 40))[episode],
    )
    return table, keywords | {"unit": "person", "weight": "share"}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(30))
def test_the_parts_together_are_the_log(seed, tmp_path, monkeypatch):
    rng = np.random.default_rng(seed)
    table, keywords = random_table(rng)
    if "quoted" not in keywords["observation"]:  # Only many rows show that such text is numbers.
        monkeypatch.setattr("opegym_core.files.shards._FIRST_ROWS", 1)
    edges = np.sort(rng.integers(len(table["reward"]), size=rng.integers(4))).tolist()
    write(tmp_path, table, edges, group=int(rng.choice([11, 1000])))
    path = tmp_path if edges else tmp_path / "part-0.parquet"
    scanned = assert_scans_as_read(path, most := int(rng.integers(15, 35)), **keywords)
    assert max(part.steps for part in scanned.parts) <= most + 8


def visits(count=40, **changes):
    rows = np.arange(count)
    return {
        "episode": rows // 4,
        "step": rows % 4,
        "action": rows % 2,
        "reward": rows % 3 * 1.0,
    } | changes


@pytest.mark.parametrize(
    ("columns", "keywords"),
    [
        ({"action": pd.to_timedelta(np.repeat([2, 10], 20), "D")}, {}),
        ({"second": [1] * 20 + [None] * 20}, {"action": ["action", "second"]}),
        ({"action": [[0]] * 20 + [[1, 0]] * 20}, {}),
        ({"observation": [[1, 2]] * 39 + [[1, None]]}, {}),
        ({"observation": np.repeat(pd.date_range("2024", periods=5).astype(str), 8)}, {}),
    ],
)
def test_later_parts_may_be_unlike_the_first(columns, keywords, tmp_path, monkeypatch):
    monkeypatch.setattr("opegym_core.files.shards._FIRST_ROWS", 1)
    write(tmp_path, visits(**columns), [20])
    expected, scanned = (
        opegym.read_log(tmp_path, **keywords),
        ShardedLog(tmp_path, False, 8, **keywords),
    )
    found = concatenate([part.load() for part in scanned.parts])
    assert found.info.action_space == expected.info.action_space
    np.testing.assert_array_equal(found.action, expected.action)
    np.testing.assert_array_equal(found.observation, expected.observation)


def test_partitions_with_other_types_and_columns(tmp_path):
    for day, size in ((2, [1, 2] * 10), (10, ["big", "2"] * 10)):
        (folder := tmp_path / f"day={day}").mkdir()
        rows = np.arange(20)
        # Within a file, an episode's rows may be anywhere.
        write(
            folder,
            visits(
                20, episode=rows % 5 + day * 100, step=rows // 5, size=size, **{f"only{day}": rows}
            ),
        )
    assert_scans_as_read(tmp_path, 25, observation="day")


def test_a_time_limit_splits_rows_across_files(tmp_path):
    table = visits(done=np.arange(40) == 16)
    write(tmp_path, table, [9, 22])
    assert_scans_as_read(tmp_path, episode=False, step=False, horizon=3)


def test_a_scattered_episode_is_refused(tmp_path):
    write(tmp_path, visits(episode=[*np.arange(39) // 4, 1], step=np.arange(40)), [20])
    with pytest.raises(OpegymError, match=r"row 19 .*part-1.* also at row 4 .*part-0.*Sort them"):
        ShardedLog(tmp_path, False, 10)


@pytest.mark.parametrize(
    ("changes", "keywords", "cause"),
    [
        ({"step": 3 - np.arange(40) % 4}, {"episode": False}, "runs backwards"),
        ({"env_index": np.arange(40) % 2}, {"episode": False}, "side by side"),
        (
            {"step": pd.date_range("2024", periods=40)[::-1], "done": np.arange(40) % 2},
            {"episode": False},
            "order of time",
        ),
        ({"share": np.zeros(40)}, {"weight": "share"}, "weight 0 in every row"),
        ({"reward": np.full(40, np.nan)}, {"pending": True}, "Every reward .* is pending"),
        ({"reward": [1.0] * 33 + [None] * 7}, {}, r"'reward', row 13 \(from 0\) of .*part-1"),
        ({"reward": [1.0] * 39 + [39.0]}, {}, r"row 19 .*part-1.* sums up the others"),
        ({}, {"horizon": 3}, r"part-0.*The horizon is 3"),
        ({}, {"acton": "action"}, "acton"),
    ],
)
def test_refusals_name_their_cause(changes, keywords, cause, tmp_path):
    write(tmp_path, visits(**changes), [20])
    with pytest.raises(OpegymError, match=cause):
        ShardedLog(tmp_path, False, 10, **keywords)


@pytest.mark.parametrize(
    "changes",
    [
        {"episode": 9 - np.arange(40) // 4},
        {"step": pd.date_range("2024", periods=40)[::-1]},
        {"episode": np.arange(40) // 4 * 100, "step": 3 - np.arange(40) % 4},
    ],
)
def test_episodes_that_read_log_would_sort_are_not_taken_as_ordered(changes, tmp_path):
    info = ShardedLog(write(tmp_path, visits(**changes)), False, 10).info
    assert not info.ordered
    assert UNORDERED in info.notes


def test_dates_in_order_stay_ordered(tmp_path):
    assert_scans_as_read(write(tmp_path, visits(step=pd.date_range("2024", periods=40)), [18]))


@pytest.mark.parametrize("send", [lambda part: part, lambda part: pickle.loads(pickle.dumps(part))])
def test_a_pass_reads_one_huge_row_group_once(send, tmp_path, monkeypatch):
    monkeypatch.setattr("opegym_core.files.reading.stretches._BATCH_ROWS", 7)
    write(tmp_path, visits(400, reward=np.arange(400.0)), group=400)
    parts, decoded = ShardedLog(tmp_path, False, 20).parts, []
    iter_batches = pq.ParquetFile.iter_batches

    def counting(*arguments, **keywords):
        for batch in iter_batches(*arguments, **keywords):
            decoded.append(len(batch))
            yield batch

    monkeypatch.setattr(pq.ParquetFile, "iter_batches", counting)
    assert [x for part in parts for x in send(part).load().reward] == [*range(400)]
    assert sum(decoded) == 400
    assert [send(part).load().reward[0] for part in parts[::-3]] == [*range(380, 0, -60)]
    write(tmp_path, visits(401), group=401)
    with pytest.raises(OpegymError, match="scan_log again"):
        send(parts[2]).load()


def test_a_damaged_or_changed_file(tmp_path):
    write(tmp_path, visits(), [20])
    (tmp_path / "part-2.parquet").write_bytes(b"PAR1 cut off")
    with pytest.raises(OpegymError, match=r"part-2.*skip_damaged"):
        opegym.scan_log(tmp_path)
    with pytest.warns(UserWarning, match="part-2"):
        scanned = opegym.scan_log(tmp_path, skip_damaged=True)
    assert len(scanned.parts[0].load()) == 10
    write(tmp_path, visits(8))
    with pytest.raises(OpegymError, match="scan_log again"):
        scanned.parts[0].load()


def test_our_shards_agree_on_units_and_take_keywords(tmp_path):
    for number, ids in enumerate(([7, 8], ["7", "ann"])):
        table = visits(8, person=np.repeat(ids, 4), cost=np.arange(8.0), shop=[f"s{number}"] * 8)
        opegym.read_log(table, unit="person").save(tmp_path / f"{number}.parquet")
    scanned = assert_scans_as_read(tmp_path, 1)
    assert [part.load().unit.tolist() for part in scanned.parts] == [["7", "8"], ["7", "ann"]]
    assert_scans_as_read(tmp_path, 1, unit="shop", reward="cost", observation="shop", action="shop")


def test_the_command_line_scans_with_column_flags(tmp_path, monkeypatch):
    path, flags = (
        str(write(tmp_path, visits(size=np.arange(40) % 3), [18])),
        {"observation": ["size,step"]},
    )
    scanned = inputs.open_or_scan(path, flags, {"workers": 2})
    assert isinstance(scanned, ShardedLog)
    assert scanned.info == inputs.open_or_scan(path, flags, {}).info
    monkeypatch.setattr(inputs, "_MOST_STEPS_IN_MEMORY", 39)
    # However large, a user's table is loaded whole unless a scan is asked for, so all methods work.
    assert isinstance(inputs.open_or_scan(path, flags, {}), opegym.Log)
    monkeypatch.setattr("opegym_core.files.shards._BYTES_IN_PART", 400)
    write(tmp_path, visits(episode=np.arange(40) % 10, step=np.arange(40) // 10), [18])
    assert isinstance(inputs.open_or_scan(path, {}, {}), opegym.Log)
    with pytest.raises(OpegymError, match="must be together"):
        inputs.open_or_scan(path, {}, {"workers": 2})


def test_joined_logs_keep_other_columns_that_differ():
    tables = [
        visits(1),
        visits(1, cost=[1]),
        visits(1, cost=[0.5], shop=["a"]),
        visits(1, shop=[3]),
    ]
    extras = concatenate([opegym.read_log(table) for table in tables]).extras
    assert extras.to_pydict() == {"cost": [None, 1, 0.5, None], "shop": [None, None, "a", "3"]}


def test_the_words_that_stored_logs_are_matched_by():
    # Files on users' disks hold these notes as text, and are known by nothing else. With other
    # words, an old log would lose its assumption and its shards' counts would not be added up.
    assert NO_TIME_LIMIT == (
        "No time limit cut an episode short without a flag. If one did, its rows have run on into "
        "the next episode: give horizon= to split them."
    )
    note = "The recorder left out {} with a bad reward, which can bias estimates.".format
    assert recorded.left_out_notes(Counter(reward=1)) == (note("1 episode"),)
    stored = [(note("1 episode"),), (note("1,200 episodes"),)]
    assert recorded.merged_notes(stored) == (note("1,201 episodes"),)
