"""A change that tells nothing about the target moves neither a result nor its verdict."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from scipy import special

import opegym

ROWS = 1500
SMALL_PART = 0.25  # Of a standard error.
KINDS = {
    f"{horizon}-{observed}-{propensities}": (horizon, observed, propensities)
    for horizon in (1, 3)
    for observed in ("labels", "features")
    for propensities in ("recorded", "estimated")
}

on_each_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
# A smaller seed is no simpler a log, so shrinking would only cost time.
a_few = settings(max_examples=2, phases=[Phase.generate])
tables, seeds = st.integers(0, 1), st.integers(0, 2**32 - 1)


def visits(kind, number):
    """Return a clinic's table, whose logger treats the sick more often. Treatment helps them."""
    (horizon, observed, propensities), rng = kind, np.random.default_rng(number)
    patients = ROWS // horizon
    sickness, age, steps = rng.normal(size=patients), rng.normal(size=patients), []
    for step in range(horizon):
        if observed == "labels":
            sickness, age = np.clip(sickness.round(), -1, 1), np.sign(age)
        chance = special.expit(0.7 * sickness)
        treated = rng.random(patients) < chance
        mean = treated * (0.3 + sickness / 2) - sickness + np.sin(age)
        visit = {
            "episode": np.arange(patients),
            "step": step,
            "sickness": sickness,
            "age": age,
            "action": 1 * treated,
            "propensity": np.where(treated, chance, 1 - chance),
            "reward": rng.normal(mean),
            "advice": 1 * (sickness > -0.5),
        }
        steps.append(pd.DataFrame(visit))
        sickness = 0.6 * sickness + 0.2 - 0.4 * treated + rng.normal(0, 0.7, patients)
    table = pd.concat(steps).sort_values(["episode", "step"], ignore_index=True)
    if observed == "labels":
        table = table.astype({"sickness": int, "age": int})
    return table if propensities == "recorded" else table.drop(columns="propensity")


def evaluated(table, seed=0, read=opegym.read_log, **declared):
    log = read(table, observation=["sickness", "age"], **declared)
    return opegym.evaluate(log, "advice", seed=seed)


@cache
def original(kind, number):
    return evaluated(visits(kind, number))


def assert_same(changed, kind, number):
    assert_close(changed, original(kind, number))


def assert_close(changed, before):
    error = before.interval.width / (2 * 1.96)
    assert before.verdict == changed.verdict == "supported"
    assert (changed.value, changed.interval.low, changed.interval.high) == pytest.approx(
        (before.value, before.interval.low, before.interval.high), abs=SMALL_PART * error
    )


@pytest.mark.slow
@on_each_kind
@a_few
@given(tables, seeds)
def test_shuffling_rows_that_have_a_time_column(kind, number, seed):
    table = visits(kind, number).sample(frac=1, random_state=seed)
    assert_same(evaluated(table), kind, number)
    hours = pd.to_timedelta(table.episode + 24 * table.pop("step"), "h")
    assert_same(evaluated(table.assign(date=pd.Timestamp("2024-01-01") + hours)), kind, number)


@pytest.mark.slow
@on_each_kind
@a_few
@given(tables, st.permutations(["mild", "fair", "poor"]))
def test_renaming_labels(kind, number, grades):
    table = visits(kind, number)
    care = {0: "wait", 1: "treat"}  # These sort the other way round.
    names = {"action": care, "advice": care}
    if kind[1] == "labels":
        names |= {"sickness": dict(enumerate(grades, -1)), "age": {-1: "young", 1: "old"}}
    renamed = {column: table[column].map(labels) for column, labels in names.items()}
    assert_same(evaluated(table.assign(**renamed)), kind, number)


@pytest.mark.slow
@on_each_kind
@a_few
@given(
    tables,
    st.sampled_from(["str", "float64", "category", "uint16"]),
    st.sampled_from(["float64", "int8", "Int64"]),
    st.sampled_from(["float32", "Float64", "double[pyarrow]"]),
)
def test_another_type_for_ids_and_numbers(kind, number, ids, whole, real):
    table = visits(kind, number)
    types = {name: whole if table[name].dtype.kind == "i" else real for name in table}
    assert_same(evaluated(table.astype(types | {"episode": ids})), kind, number)


@pytest.mark.slow
@on_each_kind
@a_few
@given(tables, st.sampled_from([1, 1.0]))
def test_weights_that_are_all_one(kind, number, one):
    assert_same(evaluated(visits(kind, number).assign(w=one), weight="w"), kind, number)


@pytest.mark.slow
@on_each_kind
@a_few
@given(tables, seeds)
def test_a_unit_for_each_episode(kind, number, seed):
    table = visits(kind, number)
    table["person"] = np.random.default_rng(seed).permutation(ROWS)[table.episode]
    assert_same(evaluated(table, unit="person"), kind, number)


@pytest.mark.slow
@on_each_kind
@a_few
@given(tables, seeds, st.integers(2, 300))
def test_unused_columns_of_noise(kind, number, seed, labels):
    rng = np.random.default_rng(seed)
    noise = {"pulse": rng.normal(size=ROWS), "desk": rng.integers(labels, size=ROWS).astype(str)}
    assert_same(evaluated(visits(kind, number).assign(**noise)), kind, number)


@pytest.mark.slow
@on_each_kind
@a_few
@given(tables, st.integers(1, 2**32 - 1))
def test_another_seed(kind, number, seed):
    assert_same(evaluated(visits(kind, number), seed), kind, number)


@pytest.mark.slow
@on_each_kind
@a_few
@given(number=tables, cuts=st.sets(st.integers(1, ROWS - 1), min_size=1, max_size=4))
def test_shards(kind, tmp_path_factory, number, cuts):
    table, folder = visits(kind, number), tmp_path_factory.mktemp("shards")
    for part, rows in enumerate(np.split(np.arange(ROWS), sorted(cuts))):
        table.iloc[rows].to_parquet(folder / f"{part}.parquet", index=False)
    assert_same(evaluated(folder, read=opegym.scan_log), kind, number)


def test_renaming_labels_under_a_model_of_hidden_state():
    table = visits((3, "labels", "estimated"), 1)
    before, after = (
        opegym.evaluate(
            opegym.read_log(rows, observation=["sickness", "age"]), "advice", method="latent"
        )
        for rows in (table, table.assign(sickness=-table.sickness))
    )
    assert_close(after, before)
