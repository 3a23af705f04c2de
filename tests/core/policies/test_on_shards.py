"""A target gives on a scanned log what it gives on that log in memory."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import opegym
from opegym_core.files.shards import ShardedLog

ROWS = 1200


def visits():
    """Two steps each, the later one first. Only the last quarter of the rows forbids "c"."""
    rng, rows = np.random.default_rng(0), np.arange(ROWS)
    state, may_c = rng.integers(3, size=ROWS), (rows < 900) | (rng.random(ROWS) < 0.5)
    action = rng.integers(2 + may_c)
    table = pd.DataFrame(rng.dirichlet([2, 2, 2], ROWS), columns=["pa", "pb", "pc"])
    return table.assign(
        episode=rows // 2,
        step=1 - rows % 2,
        observation=state,
        action=np.array(list("abc"))[action],
        reward=action * state + rng.normal(size=ROWS),
        propensity=1 / (2 + may_c),
        allowed=[[True, True, bool(x)] for x in may_c],
        by_state=np.array(list("abb"))[state],
        by_state_at_first=np.where((state == 0) | (rows == 1000), "a", "b"),
        logged=np.where(rows < 300, action == 0, rng.random(ROWS)),
    )


TABLE = visits()
MATRIX = TABLE[["pa", "pb", "pc"]].to_numpy()


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    TABLE.to_parquet(path := tmp_path_factory.mktemp("visits") / "visits.parquet")
    return path


def both(path, **columns):
    return opegym.read_log(path, **columns), ShardedLog(path, rows_in_part=300, **columns)


@pytest.mark.slow
@pytest.mark.parametrize("mask", [None, "allowed"])
@pytest.mark.parametrize(
    "target",
    [
        "a",
        "uniform",
        lambda o: [0.2, 0.3, 0.5] if o else [0.5, 0.5, 0],
        "by_state",
        "by_state_at_first",
        ["pa", "pb", "pc"],
        lambda df: df[["pa", "pb", "pc"]].to_numpy(),
        MATRIX,
        MATRIX[:, :, None],
        TABLE.by_state_at_first,
        {"probability": MATRIX[:, 0]},
        lambda df: {"probability": df.pa},
    ],
)
def test_every_form_has_one_value(path, target, mask):
    in_memory, scanned = (
        opegym.evaluate(log, target, method="pdis") for log in both(path, action_mask=mask)
    )
    assert scanned.value == pytest.approx(in_memory.value, abs=1e-9)
    assert ("allowed actions, whose" in str(scanned.assumptions)) == (
        "allowed actions, whose" in str(in_memory.assumptions)
    )


def test_masks_scale_the_target_as_by_hand(path):
    allowed = np.array(TABLE.allowed.tolist())
    scaled = MATRIX * allowed / (MATRIX * allowed).sum(axis=1, keepdims=True)
    ratio = scaled[np.arange(ROWS), TABLE.action.map("abc".index)] / TABLE.propensity.to_numpy()
    first, second = TABLE.reward.to_numpy()[1::2], TABLE.reward.to_numpy()[::2]
    expected = (ratio[1::2] * (first + ratio[::2] * second)).mean()
    scanned = both(path, action_mask="allowed")[1]
    found = opegym.evaluate(scanned, ["pa", "pb", "pc"], method="pdis")
    assert found.value == pytest.approx(expected)


@pytest.mark.parametrize("target", ["c", lambda df: np.where(df.pa > 0.3, "c", "a")])
def test_a_target_without_an_allowed_action_is_the_same_error(path, target):
    messages = []
    for log in both(path, action_mask="allowed"):
        with pytest.raises(opegym.OpegymError, match="no allowed action") as caught:
            opegym.evaluate(log, target)
        messages.append(str(caught.value))
    assert messages[0] == messages[1]


@pytest.mark.parametrize("target", ["by_state", TABLE.by_state, lambda df: df.by_state])
def test_rows_that_follow_the_observation_serve_a_model(path, target):
    in_memory, scanned = both(path)
    expected = opegym.evaluate(in_memory, ["a", "b", "b"], method="model").value
    assert opegym.evaluate(scanned, target, method="model").value == pytest.approx(expected)


def test_one_late_row_that_does_not_follow_it_rules_the_model_out(path):
    for log in both(path):
        with pytest.raises(opegym.OpegymError, match="only on the log's rows"):
            opegym.evaluate(log, "by_state_at_first", method="model")


def test_a_column_is_not_actions_in_one_shard_and_probabilities_in_another(tmp_path):
    TABLE.assign(action=TABLE.action.map("abc".index)).to_parquet(tmp_path / "visits.parquet")
    in_memory, scanned = both(tmp_path)
    for log in (in_memory, scanned):
        with pytest.raises(opegym.OpegymError, match=r"\{'probability': column\}"):
            opegym.evaluate(log, "logged", method="pdis")


@pytest.mark.parametrize(
    "target", [stats.norm(TABLE.pa, 1), lambda df: stats.norm(df.pa, 1), lambda x: stats.norm(x, 1)]
)
def test_a_distribution_of_doses(tmp_path, target):
    dose = np.random.default_rng(1).normal(size=ROWS)
    table = TABLE.assign(action=dose, propensity=stats.norm.pdf(dose), observation=TABLE.pb)
    table.to_parquet(tmp_path / "doses.parquet")
    in_memory, scanned = (opegym.evaluate(log, target, method="pdis") for log in both(tmp_path))
    assert scanned.value == pytest.approx(in_memory.value, abs=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("target", [0.3, "pa", TABLE.pa, lambda df: df.pa, lambda x: x / 2])
def test_a_dose_that_the_target_fixes(tmp_path, target):
    dose = np.random.default_rng(1).normal(size=ROWS)
    table = TABLE.assign(action=dose, propensity=stats.norm.pdf(dose), observation=TABLE.pb)
    table.drop(columns=["episode", "step"]).to_parquet(tmp_path / "doses.parquet")
    in_memory, scanned = (opegym.evaluate(log, target, method="wis") for log in both(tmp_path))
    assert scanned.value == pytest.approx(in_memory.value, abs=1e-9)
