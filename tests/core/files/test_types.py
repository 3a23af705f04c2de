"""A value means what it meant in Arrow, pandas or Polars, in a log and after the log is saved."""

import datetime
import gc
import tempfile
import uuid
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder
from sklearn.tree import DecisionTreeClassifier

import opegym
from opegym import OpegymError

DAY = datetime.datetime(2024, 3, 30, 22, 30)


def same(values):
    return values, values


def arrow(kind, values, meant=None):
    return pa.array(values, kind), meant or values


def spans(*days):
    return [datetime.timedelta(days=x) for x in days]


DATES = [DAY + span for span in spans(0, 0.25, 400)]
MIDNIGHTS = [datetime.datetime(year, 1, 2) for year in (1600, 2024, 9999)]
TENTHS = [Decimal("0.3"), Decimal("0.7"), Decimal("-12.1")]
IDS = [uuid.UUID(int=n) for n in (1, 2, 2**100)]
MONTHS = ["2023-12", "2024-01", "2024-10"]
WORDS = ["a", "b c", "été"]
#: Three different values of each type, and what they mean.
TYPES = {
    "int8": arrow(pa.int8(), [-128, 0, 127]),
    "uint64": arrow(pa.uint64(), [2**63, 2**63 + 1, 2**63 + 2]),
    "Int64": (pd.array([2**60, 2**60 + 1, 3], "Int64"), [2**60, 2**60 + 1, 3]),
    "float16": arrow(pa.float16(), np.array([0.5, 1.5, -2], np.float16), [0.5, 1.5, -2]),
    "float32": same(np.array([0.3, 0.7, 1.1], np.float32)),
    "decimal": arrow(pa.decimal128(9, 2), TENTHS, [0.3, 0.7, -12.1]),
    "decimal256": arrow(pa.decimal256(40, 20), TENTHS, [0.3, 0.7, -12.1]),
    "decimal ids": arrow(pa.decimal128(20, 0), [2**60, 2**60 + 1, 3]),
    "Polars decimal": (pl.Series(TENTHS), [0.3, 0.7, -12.1]),
    "duration[s]": arrow(pa.duration("s"), spans(1, 2.5, 1528)),
    "timedelta": (pd.to_timedelta(spans(-1, 2.5, 1528)).as_unit("ns"), spans(-1, 2.5, 1528)),
    "Polars duration": (pl.Series(spans(1, 2.5, 1528)), spans(1, 2.5, 1528)),
    "time": arrow(pa.time32("s"), [datetime.time(x) for x in (0, 6, 18)], spans(0, 0.25, 0.75)),
    "date32": arrow(pa.date32(), [x.date() for x in MIDNIGHTS], MIDNIGHTS),
    "date64": arrow(pa.date64(), [x.date() for x in MIDNIGHTS], MIDNIGHTS),
    "timestamp": arrow(pa.timestamp("ms"), DATES),
    "zoned": (pd.DatetimeIndex(DATES).tz_localize("Asia/Tokyo"), DATES),
    "period": (pd.PeriodIndex(MONTHS, freq="M"), MONTHS),
    "interval": (pd.interval_range(8, 11), ["(8, 9]", "(9, 10]", "(10, 11]"]),
    "cut": (pd.cut([1, 50, 150], [0, 30, 100, 200]), ["(0, 30]", "(30, 100]", "(100, 200]"]),
    "UUID": (pd.Series(IDS), list(map(str, IDS))),
    "string view": arrow(pa.string_view(), WORDS),
    "category": (pd.Categorical(WORDS), WORDS),
    "Polars enum": (pl.Series(WORDS, dtype=pl.Enum(WORDS[::-1])), WORDS),
    "Polars objects": (pl.Series(list(map(Path, "abc")), dtype=pl.Object), list("abc")),
    "objects": (pd.Series([Path(x) for x in "abc"]), list("abc")),
    "sparse": (pd.arrays.SparseArray([0.0, 0.5, 1.5]), [0, 0.5, 1.5]),
    "run ends": (pa.RunEndEncodedArray.from_arrays([1, 2, 3], [5, 6, 9]), [5, 6, 9]),
}
#: These can be no observation, but do no harm as other columns.
OTHERS = {
    "bytes": pl.Series([b"\xff", b"a", b""]),
    "lists of text": pl.Series([["a"], [], ["a", "b"]]),
    "structs with text": pl.Series([{"a": "x", "b": [1]}, None, {"a": None, "b": []}]),
    "128 bits": pl.Series([2**100, 1, 2], dtype=pl.Int128),
    "list view": pa.array([[1], None, [2, 3]], pa.list_view(pa.int8())),
    "map": pa.array([[("a", 1)], [], None], pa.map_(pa.string(), pa.int8())),
    "union": pa.UnionArray.from_sparse(
        pa.array([0, 1, 0], pa.int8()), [pa.array([1, 2, 3]), pa.array(WORDS)]
    ),
    "months and days": pa.array([(1, 2, 3)] * 3, pa.month_day_nano_interval()),
    "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((3, 2, 2))),
    "nothing": pa.nulls(3),
    "empty structs": pd.Series([{}, {}, None]),
    "complex": np.array([1j, 2, 3]),
    "sets": pd.Series([{1}, {"a"}, 2**70]),
}
ROWS = {"episode": [1, 0, 1], "step": [1, 0, 0], "action": [0, 1, 0], "reward": [2.0, 0.0, 1.0]}
ORDER = [1, 2, 0]


def reopened(log):
    with tempfile.TemporaryDirectory() as folder:
        log.save(Path(folder, "log.parquet"))
        return opegym.read_log(Path(folder, "log.parquet"))


@pytest.mark.slow
@settings(max_examples=60)
@given(st.permutations(list(TYPES)), st.sampled_from(list(OTHERS)), st.integers(1, 3))
def test_values_keep_their_meaning_and_are_read_back(kinds, other, count):
    names = kinds[:count]
    table = ROWS | {name: TYPES[name][0] for name in kinds[: count + 3]} | {"other": OTHERS[other]}
    log = opegym.read_log(table, observation=names)
    again = reopened(log)
    assert (again.info, again.to_arrow().to_pydict()) == (log.info, log.to_arrow().to_pydict())
    found = again.to_arrow()["observation"].to_pylist()
    for name in names:
        cells = [row[name] for row in found] if names[1:] else found
        assert cells == [TYPES[name][1][row] for row in ORDER], name


@pytest.mark.parametrize("kind", [*TYPES, *OTHERS])
def test_each_type_can_be_read_and_saved(kind):
    values = TYPES[kind][0] if kind in TYPES else OTHERS[kind]
    log = opegym.read_log(ROWS | {"x": values, "y": values}, observation=kind in TYPES and "x")
    assert reopened(log).to_arrow().to_pydict() == log.to_arrow().to_pydict()
    assert log.to_pandas()["reward"].tolist() == [0, 1, 2]
    if kind in TYPES:
        assert log.to_arrow()["observation"].to_pylist() == [TYPES[kind][1][row] for row in ORDER]
        by_id = opegym.read_log(
            {"action": [0] * 3, "reward": [0] * 3, "id": values}, episode="id", unit="id"
        )
        assert (len(by_id), len(set(reopened(by_id).unit))) == (3, 3)


@pytest.mark.parametrize("kind", ["float32", "decimal", "timedelta", "zoned", "category", "period"])
def test_a_gap_in_a_lone_feature_is_read_back(kind):
    column = pd.Series(np.asarray(TYPES[kind][0]) if kind == "decimal" else TYPES[kind][0])
    log = opegym.read_log(ROWS | {"observation": column.where([True, True, False])})
    assert reopened(log).to_pandas().equals(log.to_pandas())
    assert str(log.to_pandas()["observation"][1]) in ("nan", "NaT", "(missing)")


@pytest.mark.parametrize(
    "kind", ["duration[s]", "timestamp", "period", "interval", "cut", "decimal ids"]
)
def test_steps_are_in_their_own_order(kind, tmp_path):
    steps, meant = TYPES[kind]
    table = pa.table({"episode": [0] * 3, "step": steps, "action": [0] * 3, "reward": [0, 1, 2]})
    expected = [2, 0, 1] if kind == "decimal ids" else [0, 1, 2]
    if kind != "cut":  # Parquet cannot hold categories of intervals.
        pq.write_table(table.take([2, 0, 1]), tmp_path / "log.parquet")
        assert opegym.read_log(tmp_path / "log.parquet").reward.tolist() == expected, meant
    assert opegym.read_log(table.take([2, 0, 1])).reward.tolist() == expected


@pytest.mark.parametrize("saved", [False, True])
@pytest.mark.parametrize("start", [pd.Timedelta(0), pd.Timestamp("2019-01-01")])
def test_a_confounder_that_is_a_time_is_adjusted_for(start, saved, tmp_path):
    rng, count = np.random.default_rng(0), 1500
    days = rng.integers(1, 2000, count)
    table = pd.DataFrame({"since": start + pd.to_timedelta(days, "D")})
    table["action"] = 1 * (rng.random(count) < 0.1 + 0.8 * days / 2000)
    table["reward"] = days / 2000 + rng.normal(0, 0.1, count)  # The action changes nothing.
    table.to_csv(tmp_path / "log.csv", index=False)
    log = opegym.read_log(tmp_path / "log.csv" if saved else table, observation="since")
    late = table["since"].median()
    found = opegym.evaluate(log, lambda since: int(since > late), method="dr")
    assert (found.verdict, 0.5 in found.interval, found.interval.width < 0.06) == (
        "supported",
        True,
        True,
    )


@pytest.mark.parametrize("kind", ["decimal", "float32"])
def test_a_rule_sees_the_number_that_was_written(kind):
    table = {"observation": TYPES[kind][0], "action": [0, 1, 0], "reward": [3, 6, 0]}
    log = opegym.read_log(table | {"propensity": [1, 1, 1]})
    rule = lambda x: int(0.3 < x < 1)  # noqa: E731
    assert opegym.evaluate(log, rule, method="is", propensity="recorded").value == 3


@pytest.mark.parametrize(
    "cells",
    [pd.cut([1, 50], [0, 30, 100]), pd.PeriodIndex(MONTHS[:2], freq="M"), ["a ", "e\u0301"]],
)
def test_a_classifier_gets_the_values_that_it_was_fitted_on(cells):
    rows = np.arange(200)
    table = pd.DataFrame(
        {"kind": pd.Series(cells).take(rows % 2).to_numpy(), "action": rows // 2 % 2}
    )
    table = table.assign(propensity=0.5, reward=1.0 * (table["action"] == rows % 2))
    model = make_pipeline(OneHotEncoder(handle_unknown="ignore"), DecisionTreeClassifier())
    model.fit(table[["kind"]], rows % 2)
    assert (
        opegym.evaluate(opegym.read_log(table, observation="kind"), model, method="is").value == 1
    )


def test_long_ids_with_a_gap_stay_exact_or_are_refused():
    table = ROWS | {"shop": pd.array([2**60, None, 2**60 + 1], "Int64")}
    assert opegym.read_log(table).to_pandas()["shop"].dropna().tolist() == [2**60 + 1, 2**60]
    with pytest.raises(OpegymError, match=r"'shop', row 1 .*lose digits"):
        opegym.read_log(table, observation="shop")


def test_a_declared_order_is_the_order():
    levels, cells = ["low", "medium", "high"], ["high", "low", "high"]
    for column, keywords in (
        (cells, {"observations": levels}),
        (pd.Categorical(cells, levels, ordered=True), {}),
        (pl.Series(cells, dtype=pl.Enum(levels)), {}),
    ):
        log = reopened(opegym.read_log(ROWS | {"observation": column}, actions=[1, 0], **keywords))
        assert (log.info.observation_space.labels, log.observation.tolist()) == (
            tuple(levels),
            [0, 2, 2],
        )
        assert log.action.tolist() == [0, 1, 1]


WRITERS = {
    "log.csv": lambda frame, path: frame.to_csv(path, index=False),
    "log.json": lambda frame, path: frame.to_json(path, orient="records"),
    "log.jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "log.parquet": pd.DataFrame.to_parquet,
    "log.feather": pd.DataFrame.to_feather,
    "log.xlsx": lambda frame, path: frame.to_excel(path, index=False),
    "frame": lambda frame, path: frame,
    "categories": lambda frame, path: frame.astype({"observation": "category"}),
}


@pytest.mark.parametrize("name", WRITERS)
def test_labels_are_tidied_or_refused_alike_in_every_format(name, tmp_path):
    def read(*cells, **keywords):
        frame = pd.DataFrame({"observation": cells, "action": "wait", "reward": 1.0})
        made = WRITERS[name](frame, tmp_path / name)
        return opegym.read_log(tmp_path / name if made is None else made, **keywords)

    log = read("s\u00e9v\u00e8re", "se\u0301ve\u0300re", " s\u00e9v\u00e8re ", "mild")
    assert (log.info.observation_space.labels, log.observation.tolist()) == (
        ("mild", "sévère"),
        [1, 1, 1, 0],
    )
    for twin in ("SEVERE", "severe."):
        with pytest.raises(OpegymError, match="look like one label"):
            read("severe", twin)
        assert read("severe", twin, observations=["severe", twin]).observation.tolist() == [0, 1]


def test_a_column_may_be_named_zero():
    frame = pd.DataFrame({0: [3, 4, 5], 1: [0, 1, 0], 2: [0.0, 1.0, 1.0]})
    log = opegym.read_log(frame, observation=0, action=1, reward=2, unit=0)
    assert (log.info.observation_space.labels, log.unit.tolist()) == (range(3, 6), [3, 4, 5])


def test_a_formula_that_was_never_computed_is_refused_only_if_it_is_used(tmp_path):
    frame = pd.DataFrame({"action": [0, 1], "reward": 1.0, "propensity": "=1/2"})
    frame.to_excel(tmp_path / "log.xlsx", index=False)
    with pytest.raises(OpegymError, match=r"Cell C\d .*never computed"):
        opegym.read_log(tmp_path / "log.xlsx")
    assert opegym.read_log(tmp_path / "log.xlsx", propensity=False).steps == 2


def test_whole_numbers_are_doses_if_declared(cli, tmp_path):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"action": rng.integers(101, size=3000), "propensity": 1 / 101})
    table["reward"] = table["action"] / 100 + rng.normal(0, 0.1, 3000)
    assert 0.505 in opegym.evaluate(reopened(opegym.read_log(table, doses=True)), 50.5).interval
    table.to_csv(tmp_path / "log.csv", index=False)
    assert cli("evaluate", tmp_path / "log.csv", "--policy", "50.5", "--doses").status == 0
    with pytest.raises(OpegymError, match="not both"):
        opegym.read_log(table, doses=True, actions=101)


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"action": [[0, 1], [1], [2, 0, 1]]}, [[0, 1, -1], [1, -1, -1], [2, 0, 1]]),
        (
            {"a": [0, 1, 1], "b": [1, np.nan, 0]},
            [{"a": 0, "b": 1}, {"a": 1, "b": -1}, {"a": 1, "b": 0}],
        ),
        (
            {"action": [["x"], ["y", "x"], ["y"]]},
            [{"0": x, "1": y} for x, y in (("x", "(missing)"), "yx", ("y", "(missing)"))],
        ),
    ],
)
def test_slates_may_vary_in_length(columns, expected):
    log = opegym.read_log(columns | {"reward": [0, 1, 0]}, action=list(columns))
    assert reopened(log).to_arrow()["action"].to_pylist() == expected


@pytest.mark.parametrize("cells", [[["a", "b"], [], ["b"]], [[{"price": 1.0}]] * 3])
def test_lists_that_are_no_vectors_say_how_to_recode_them(cells):
    with pytest.raises(OpegymError, match=r"'observation'.*columns?\b.*(its own|last entry)"):
        opegym.read_log(ROWS | {"observation": cells})


def walks(keeps_last_wins, shift=0.0):
    """Return transitions without the tenth, at which the time limit strikes, and the episodes' lengths."""
    rng, rows, lengths = np.random.default_rng(0), [], []
    for _ in range(300):
        place, start, noise = 0, len(rows), shift * rng.random()
        for step in range(10):
            action = int(rng.integers(2))
            after = max(place + 2 * action - 1, 0)
            if step < 9 or (keeps_last_wins and after == 5):
                rows.append((place + noise, action, 1.0 * (after == 5), after + noise, after == 5))
            if (place := after) == 5:
                break
        lengths.append(len(rows) - start)
    names = ["observations", "actions", "rewards", "next_observations", "terminals"]
    return pd.DataFrame(rows, columns=names), lengths


@pytest.mark.parametrize("shift", [0.0, 0.5])
def test_transitions_without_the_time_limits_rows_are_split_where_they_jump(shift):
    table, lengths = walks(False, shift)
    log = opegym.read_log(table)
    assert (log.lengths.tolist(), log.finished.all()) == (lengths, True)
    with pytest.raises(OpegymError, match="Is a row missing"):
        opegym.read_log(table.drop(index=[101, 702]))


@pytest.mark.parametrize("shift", [0.0, 0.5])
def test_rows_at_a_time_limit_that_were_kept_only_if_they_won_are_left_out(shift):
    table, lengths = walks(True, shift)
    assert max(lengths) == 10
    for horizon in (None, 9):
        log = opegym.read_log(table, horizon=horizon)
        assert log.to_arrow().equals(opegym.read_log(walks(False, shift)[0]).to_arrow())
    with pytest.raises(OpegymError, match=r"time limit ends episodes after 9 rows.*horizon=9"):
        opegym.read_log(table, horizon=10)


def test_a_missing_action_is_never_taken_for_an_empty_slot(tmp_path):
    (tmp_path / "log.csv").write_text("action,other,reward\n1,0,1\nNA,NA,2\n0,1,3\n")
    with pytest.raises(OpegymError, match="'action', line 3"):
        opegym.read_log(tmp_path / "log.csv", actions=[-1, 0, 1])
    (tmp_path / "log.csv").write_text("action,other,reward\n1,0,1\n1,NA,2\n0,1,3\n")
    with pytest.raises(OpegymError, match="'other', line 3"):
        opegym.read_log(tmp_path / "log.csv", action=["action", "other"], actions=[-1, 0, 1])


def test_a_date_feature_with_two_readings_is_refused(tmp_path):
    months = pd.date_range("2020", periods=24, freq="MS").strftime("%m/%d/%Y")
    pd.DataFrame({"observation": months, "action": 0, "reward": 1}).to_csv(tmp_path / "log.csv")
    with pytest.raises(OpegymError, match="the day or the month comes first"):
        opegym.read_log(tmp_path / "log.csv")


def test_durations_as_steps_start_again_with_each_episode():
    steps = pd.to_timedelta([1, 20, 40, 2, 21, 41], "s")
    table = pd.DataFrame({"step": steps, "action": 0, "reward": 1, "terminated": [0, 0, 1] * 2})
    assert opegym.read_log(table).lengths.tolist() == [3, 3]


def test_a_time_of_day_after_a_plain_date_is_kept():
    log = opegym.read_log(ROWS | {"observation": [DAY.date(), DAY, DAY]})
    assert log.to_pandas()["observation"].dt.hour.tolist() == [22, 22, 0]


def test_ordered_fractions_are_labels():
    doses = pd.Categorical([0.5, 1.5, 0.5], [1.5, 0.5], ordered=True)
    assert opegym.read_log(ROWS | {"action": doses}).info.action_space.labels == (1.5, 0.5)


LEVELS = pd.Categorical(["low", "medium", "high"], ["low", "medium", "high"], ordered=True)
TEXT_DAYS = pd.date_range("2024", periods=60).astype(str)
RULES = {
    "ordered": (LEVELS, lambda z: z >= "medium"),
    "codes": (pd.Categorical(["b", "a", "c"]), lambda z: z.cat.codes == 0),
    "period": (TYPES["period"][0], lambda z: z == pd.Period("2024-01")),
    "cut": (TYPES["cut"][0], lambda z: z == pd.Interval(30, 100)),
    "padded": (["a ", "b ", "c"], lambda z: z == "b "),
    "date": ([x.date() for x in MIDNIGHTS], lambda z: z == datetime.date(2024, 1, 2)),
    "time": ([datetime.time(x) for x in (0, 6, 18)], lambda z: z >= datetime.time(6)),
    "zoned": (TYPES["zoned"][0], lambda z: pd.to_datetime(z, utc=True).dt.hour > 14),
    "dates as text": (TEXT_DAYS, lambda z: z.isin(TEXT_DAYS[:31])),
}


@pytest.mark.parametrize("kind", RULES)
def test_a_rule_and_a_classifier_get_the_tables_own_values(kind):
    values, test = RULES[kind]
    rows = np.arange(120)
    table = pd.DataFrame({"z": pd.Series(values).take(rows % len(values)).reset_index(drop=True)})
    table = table.assign(x=0.5, action=rows // 60, propensity=0.5)
    table["reward"] = 1.0 * (table["action"] == test(table["z"]))
    model = make_pipeline(
        FunctionTransformer(lambda df: 1 * test(df["z"]).to_frame()), DecisionTreeClassifier()
    )
    model.fit(table[["z"]], 1 * test(table["z"]))
    unused, observed = (
        reopened(opegym.read_log(table, observation=x, step=False)) for x in ("x", ["x", "z"])
    )
    for log, target in (
        (unused, lambda df: 1 * test(df.z)),
        (observed, lambda df: 1 * test(df.z)),
        (observed, model),
    ):
        assert opegym.evaluate(log, target, method="is").value == 1


@pytest.mark.parametrize(
    "spell",
    [
        "{:%H:%M}".format,
        "{:%H:%M:%S}".format,
        "{:%I:%M %p}".format,
        "P0DT{0.hour}H{0.minute}M0S".format,
    ],
)
def test_times_of_day_and_iso_durations_in_a_file_are_amounts(spell, tmp_path):
    times = pd.date_range("2024", periods=48, freq="30min")
    pd.DataFrame({"observation": map(spell, times), "action": 0, "reward": 1}).to_csv(
        tmp_path / "log.csv"
    )
    assert opegym.read_log(tmp_path / "log.csv").observation[:, 0].tolist() == [
        1800 * n for n in range(48)
    ]


def test_ordered_numbers_as_steps():
    steps = pd.Categorical([1, 12], [12, 1], ordered=True)
    assert opegym.read_log(
        {"episode": [0, 0], "step": steps, "action": [0, 0], "reward": [2, 1]}
    ).reward.tolist() == [1, 2]


def test_a_scan_takes_a_column_of_tensors(tmp_path):
    pq.write_table(pa.table(ROWS | {"z": OTHERS["tensor"]}), tmp_path / "log.parquet")
    assert opegym.scan_log(tmp_path).steps == 3


def test_a_rule_gets_the_text_of_shards_of_which_only_one_was_untidy(tmp_path):
    for name, cells in (("0", ["a ", "b"]), ("1", ["a", "b"])):
        table = {"observation": cells, "action": [0, 1], "reward": [1, 1], "propensity": [1, 1]}
        opegym.read_log(table).save(tmp_path / f"{name}.parquet")
    seen = []
    opegym.evaluate(
        opegym.read_log(tmp_path),
        lambda df: seen.extend(df.observation) or [0, 1, 0, 1],
        method="is",
    )
    assert seen[-4:] == ["a ", "b", "a", "b"]


@pytest.mark.parametrize("columns", ["observation", "observation,next_observation"])
def test_reading_frees_the_table_without_the_garbage_collector(tmp_path, columns):
    row = ",".join(["1"] * (columns.count(",") + 3))
    (path := tmp_path / "log.csv").write_text(f"{columns},action,reward\n" + f"{row}\n" * 50_000)
    gc.collect()
    gc.disable()
    try:
        before = pa.total_allocated_bytes()
        opegym.read_log(path)
        kept = pa.total_allocated_bytes() - before
    finally:
        gc.enable()
    assert kept < 10_000
