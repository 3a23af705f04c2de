"""Damaged and odd files give the right result or an OpegymError."""

import contextlib
import dataclasses
import functools
import gzip
import json
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import opegym
from opegym_core.files import storage
from opegym_core.files.reading.policies import read_policy
from support import assert_same_rows, maintenance

many = settings(max_examples=150)
#: Where to cut, as a share of the file; how many bytes to drop; what to put there.
edits = st.lists(
    st.tuples(st.integers(0, 9999), st.integers(0, 3), st.binary(max_size=3)),
    min_size=1,
    max_size=3,
)
overwrites = st.lists(
    st.tuples(st.integers(0, 9999), st.binary(min_size=1, max_size=2)), min_size=1, max_size=2
).map(lambda found: [(place, len(new), new) for place, new in found])
CELLS = ["", " ", "0", "1", "2", "-1", "0.5", "1,5", "1e400", "nan", "inf", "9" * 25]
CELLS += ["true", "a", '"', "é", "[1]", "2026-01-02"]
NAMES = [*storage.COLUMNS, "done", "Reward", "", "x"]
json_values = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 3) | st.floats() | st.sampled_from(CELLS),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("ab"), inner, max_size=2)
    ),
    max_leaves=3,
)


def edited(data, changes):
    for share, dropped, new in changes:
        place = share * len(data) // 10_000
        data = data[:place] + new + data[place + dropped :]
    return data


@contextlib.contextmanager
def file_of(data, name):
    """Yield a file with these bytes, and let only an OpegymError pass."""
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(opegym.OpegymError):
        (path := Path(folder, name)).write_bytes(data)
        yield path


def saved(thing):
    with tempfile.TemporaryDirectory() as folder:
        thing.save(path := Path(folder, "saved"))
        return path.read_bytes()


@functools.cache
def sample():
    log = opegym.collect(maintenance(horizon=3), "expert", 30, seed=0, oracle=True)
    return log, saved(log)


def assert_usable(path):
    log = opegym.read_log(path)
    assert np.isfinite(log.reward).all()
    assert log.propensity is None or not (log.propensity <= 0).any()
    with file_of(saved(log), "copy.parquet") as copy:
        assert (opegym.read_log(copy).reward == log.reward).all()
    opegym.evaluate(log, "uniform", method="model")


@pytest.mark.slow
@many
@given(edits | overwrites)
def test_damaged_logs(changes):
    log, data = sample()
    with file_of(edited(data, changes), "log.parquet") as path:
        found = opegym.read_log(path)
        assert_same_rows(found, log)
        assert found.info == log.info
    with file_of(edited(data, changes), "log.parquet") as path:
        shards = opegym.scan_log(path.parent)
        assert opegym.evaluate(shards, "uniform", method="pdis") == opegym.evaluate(
            log, "uniform", method="pdis"
        )


@many
@given(edits | overwrites)
def test_damaged_compressed_text(changes):
    log = sample()[0]
    data = gzip.compress(log.to_pandas().to_csv(index=False).encode(), mtime=0)
    with file_of(edited(data, changes), "log.csv.gz") as path:
        assert (opegym.read_log(path).reward == log.reward).all()


@pytest.mark.slow
@many
@given(edits, st.sampled_from(["log.csv", "log.jsonl"]))
def test_damaged_text(changes, name):
    frame = sample()[0][:3].to_pandas()
    text = (
        frame.to_csv(index=False)
        if name == "log.csv"
        else frame.to_json(orient="records", lines=True)
    )
    with file_of(edited(text.encode(), changes), name) as path:
        assert_usable(path)


@st.composite
def tables(draw, cells):
    names = ["action", "reward", *draw(st.lists(st.sampled_from(NAMES), max_size=3))]
    rows = draw(st.integers(0, 4))
    plain = st.just([0, 1, 1, 0][:rows])
    columns = [
        draw(
            plain
            | plain
            | st.lists(cells, min_size=rows, max_size=rows)
            | cells.map(lambda x: [x] * rows)
        )
        for _ in names
    ]
    return names, list(zip(*columns, strict=True))


@pytest.mark.slow
@many
@given(tables(st.sampled_from(CELLS)), st.sampled_from(",;\t"))
def test_odd_csv(table, separator):
    names, rows = table
    text = "\n".join(separator.join(map(str, row)) for row in [names, *rows])
    with file_of(text.encode(), "log.csv") as path:
        assert_usable(path)


@pytest.mark.slow
@many
@given(tables(json_values))
def test_odd_json_lines(table):
    names, rows = table
    text = "\n".join(json.dumps(dict(zip(names, row, strict=True))) for row in rows)
    with file_of(text.encode(), "log.jsonl") as path:
        assert_usable(path)


@pytest.mark.slow
@many
@given(st.data(), json_values)
def test_odd_metadata(data, value):
    table = sample()[0].to_arrow()
    metadata = json.loads(table.schema.metadata[b"opegym"])
    place = data.draw(st.sampled_from([metadata, metadata["observation_space"]]))
    place[data.draw(st.sampled_from(sorted(place)))] = value
    pq.write_table(
        table.replace_schema_metadata({"opegym": json.dumps(metadata)}),
        sink := pa.BufferOutputStream(),
    )
    with file_of(sink.getvalue().to_pybytes(), "log.parquet") as path:
        assert_usable(path)


@functools.cache
def learner_sample():
    learner = opegym.OFUL(features=3, arms=2, constraints="none", noise=1)
    learner.update([1, 2, 3], 1, 0.5)
    return learner, saved(learner)


@many
@given(edits | overwrites)
def test_damaged_learner_states(changes):
    learner, data = learner_sample()
    with file_of(edited(data, changes), "state") as path:
        assert (opegym.OFUL.load(path).weights == learner.weights).all()


@many
@given(edits, st.sampled_from(["policy.csv", "policy.json"]))
def test_damaged_policy_files(changes, name):

    log = sample()[0]
    text = (
        b"observation,0,1\n0,0.9,0.1\n1,0.25,0.75\n"
        if name == "policy.csv"
        else b'{"0": [0.9, 0.1], "1": [0.25, 0.75]}'
    )
    with file_of(edited(text, changes), name) as path:
        policy = read_policy(path, log.info.observation_space, log.info.action_space)
        assert np.isfinite(opegym.evaluate(log, policy, method="pdis").diagnostics["mean_weight"])


def test_a_log_that_another_tool_rewrote_is_not_taken_for_damaged(tmp_path):
    log, path = sample()[0], tmp_path / "log.parquet"
    log.save(path)
    pq.write_table(pq.ParquetFile(path).read()[:30], path)
    assert_same_rows(opegym.read_log(path), log[:10])


@pytest.mark.parametrize(
    "space",
    [
        {"kind": "range", "start": 0, "count": 10**30},
        {"kind": "labels", "labels": [[0], [1]]},
        {"kind": "box", "shape": "x", "dtype": "float64", "low": None, "high": None},
        {"kind": "box", "shape": [], "dtype": "object", "low": None, "high": None},
        {"kind": "dict", "parts": [{"kind": "range", "start": 0, "count": 2}], "names": []},
    ],
)
def test_an_impossible_space_is_damage(space):
    table = sample()[0].to_arrow()
    metadata = json.loads(table.schema.metadata[b"opegym"]) | {"observation_space": space}
    with pytest.raises(opegym.OpegymError, match="metadata is damaged"):
        opegym.read_log(table.replace_schema_metadata({"opegym": json.dumps(metadata)}))


@pytest.mark.parametrize("width", [0, 2])
def test_lists_where_the_metadata_promises_labels_are_refused(width):
    table = sample()[0].to_arrow()
    lists = pa.array([[0] * width] * len(table), pa.list_(pa.int64()))
    with pytest.raises(opegym.OpegymError, match="'action' must hold labels, of 2 values"):
        opegym.read_log(table.set_column(table.column_names.index("action"), "action", lists))


def test_shards_whose_columns_differ_in_shape_are_refused(tmp_path):
    log = sample()[0]
    for name, shape in (("a", (log.steps,)), ("b", (log.steps, 2))):
        dataclasses.replace(log, hidden_state=np.zeros(shape)).save(tmp_path / f"{name}.parquet")
    with pytest.raises(opegym.OpegymError, match="hidden state has the shapes"):
        opegym.read_log(tmp_path)
