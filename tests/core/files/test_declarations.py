"""Units, weights, pending outcomes, masks and slates: reading them, and remembering them."""

import dataclasses
import json
import shutil

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import opegym
from opegym import OpegymError
from opegym.api import dataset
from opegym.cli import inputs
from opegym_core import limits
from opegym_core.data.log import concatenate
from opegym_evaluators.decisions.groups import read_grouping
from support import ROOT

STORED = ROOT / "tests/stored"
# Episode 0 comes second, so reading changes the order.
VISITS = pd.DataFrame(
    {
        "episode": [1, 0, 1, 2],
        "user": ["ann", "bo", "ann", "ann"],
        "w": [2.0, 0.5, 2.0, 0.0],
        "weight": [70, 80, 71, 60],
        "action": ["treat", "wait", "wait", "treat"],
        "sales": [1.0, None, 2.0, 4.0],
        "cost": [5.0, 6.0, 7.0, 8.0],
    }
)
DECLARED = {"reward": "sales", "unit": "user", "weight": "w", "pending": True}
SLATES = pd.DataFrame(
    {"s1": [0, 1], "s2": [1, 2], "p1": [0.5, 0.25], "p2": [0.2, 0.1], "reward": [1, 0]}
)
BY_SLOT = {"action": ["s1", "s2"], "propensity": ["p1", "p2"]}


def visits(**changes):
    return opegym.read_log(VISITS, **DECLARED | changes)


def reopened(log, folder):
    log.save(folder / "log.parquet")
    return opegym.read_log(folder / "log.parquet")


def masked(action, mask, **keywords):
    table = {"action": action, "reward": [0] * len(action), "m": mask}
    return opegym.read_log(table, action_mask="m", **keywords)


def test_declarations_are_read_and_remembered(tmp_path):
    for log in (visits(), reopened(visits(), tmp_path), opegym.read_log(visits())):
        assert (log.unit.tolist(), log.unit.dtype.kind) == (["bo", "ann", "ann"], "U")
        assert log.weight.tolist() == [0.5, 2, 0]
        assert (log.pending.tolist(), log.reward.tolist()) == ([1, 0, 0, 0], [0, 1, 2, 4])
        assert log.table_row.tolist() == [1, 0, 2, 3]
        assert log.extras["weight"].to_pylist() == [80, 70, 71, 60]
        assert log.info == visits().info
    assert (log.info.outcome, log.info.from_table, log.info.unit_name) == ("sales", True, "user")


def test_a_data_frame_keeps_the_declarations():
    frame = visits().to_pandas()
    assert frame["reward"].isna().tolist() == [True, False, False, False]
    log = opegym.read_log(frame)
    assert log.to_arrow().equals(visits().to_arrow())
    assert log.table_row is None


def test_nothing_is_guessed_from_a_name(tmp_path):
    table = VISITS.assign(unit="icu", pending=True)
    log = reopened(opegym.read_log(table, reward="cost"), tmp_path)
    assert (log.unit, log.weight, log.pending, log.info.independent) == (None, None, None, False)
    assert {"unit", "weight", "pending"} <= set(log.extras.column_names)
    assert opegym.read_log(log, observation="weight").info.observation_space.labels[0] == 60


def test_declaring_on_a_saved_log(tmp_path):
    log = opegym.read_log(VISITS, reward="cost", observation=["user", "weight"])
    log = opegym.read_log(log, unit="user", weight="w")
    assert (log.unit.tolist(), log.weight.tolist()) == (["bo", "ann", "ann"], [0.5, 2, 0])
    log = reopened(opegym.read_log(log, unit=False, weight=False), tmp_path)
    assert (log.unit, log.weight, log.info.independent) == (None, None, True)
    assert not opegym.read_log(log, unit="user").info.independent


def test_the_unit_may_be_the_episode():
    log = opegym.read_log(VISITS, reward="cost", episode="user", unit="user")
    assert opegym.read_log(log, unit="user").unit.tolist() == ["ann", "bo"]


@pytest.mark.parametrize(
    ("ids", "expected"),
    [
        ([7.0, 9.0], [7, 9]),
        (pd.Categorical(["b", "a"]), ["b", "a"]),
        (np.array([2**63, 1], dtype=np.uint64), [str(2**63), "1"]),
    ],
)
def test_ids_are_integers_or_text(ids, expected):
    table = pd.DataFrame({"action": [0, 1], "reward": [0, 1], "id": ids})
    assert opegym.read_log(table, unit="id").unit.tolist() == expected


@pytest.mark.parametrize(
    ("column", "values", "message"),
    [
        ("w", [2, None, 2, 1], "'w', row 1 .*needs a weight"),
        ("w", [2, -1, 2, 1], "'w', row 1 .*negative"),
        ("w", [2, np.inf, 2, 1], "'w', row 1 .*finite"),
        ("w", ["2", "heavy", "2", "1"], "'w', row 1 .*Expected a number"),
        ("w", [2, 1, 3, 1], "'w', row 2 .*began with 2.0, and has one weight"),
        ("w", [0, 0, 0, 0], "'w' has the weight 0 in every row"),
        ("user", ["a", None, "a", "b"], "'user', row 1 .*needs a unit"),
        ("user", ["a", " ", "a", "b"], "'user', row 1 .*needs a unit"),
        ("user", ["a", "b", "c", "b"], "'user', row 2 .*began with 'a', and has one unit"),
        ("user", [1.0, 1e17, 1.0, 2.0], "'user', row 1 .*loses digits"),
        ("sales", [None] * 4, "Every reward in column 'sales' is pending"),
    ],
)
def test_bad_values_are_named(column, values, message):
    with pytest.raises(OpegymError, match=message):
        opegym.read_log(VISITS.assign(**{column: values}), **DECLARED)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"unit": True}, "unit must be the name of one column"),
        ({"weight": VISITS["w"]}, "weight must be the name of one column"),
        ({"unit": "usr"}, "Did you mean 'user'"),
        ({"pending": None}, "'sales', row 1 .*pending=True"),
    ],
)
def test_bad_declarations_are_named(changes, message):
    with pytest.raises(OpegymError, match=message):
        visits(**changes)


def test_ids_as_people_type_them(tmp_path):
    path = tmp_path / "log.csv"
    path.write_text("id,action,reward\nRen\u00e9,0,1\nRene\u0301,1,1\nbo,0,1\nBo,1,1\n", "utf-8")
    log = opegym.read_log(path, unit="id")
    assert len(set(log.unit)) == 3
    assert "Column 'id' has 'bo' and 'Bo', taken for two units." in log.info.notes


def test_a_placeholder_is_no_reward():
    log = visits(reward_range=(1, 4))
    assert log.returns() == pytest.approx([np.nan, 3, 4], nan_ok=True)
    assert log[1:].pending is None
    assert visits(reward="cost").pending is None
    flagged = opegym.read_log(VISITS.assign(open=[0, 0, 1, 0]), reward="cost", pending="open")
    assert flagged.reward.tolist() == [6, 5, 0, 8]


def test_another_column_becomes_the_outcome():
    log = opegym.read_log(visits(reward_range=(1, 4)), reward="cost", pending=False)
    assert (log.info.outcome, log.info.reward_range, log.pending) == ("cost", None, None)
    assert log.extras["sales"].to_pylist() == [None, 1, 2, 4]
    assert opegym.read_log(log, reward="cost").reward.tolist() == [6, 5, 7, 8]
    assert opegym.read_log(log, reward="sales", pending=True).pending.tolist() == [1, 0, 0, 0]


def test_slices_and_joins_keep_the_fields():
    log = visits()
    joined = concatenate([log[:1], log[1:]])
    assert joined.to_arrow().equals(log.to_arrow())
    assert joined.table_row.tolist() == [1, 0, 2, 3]
    assert concatenate([log, log]).table_row.tolist() == [1, 0, 2, 3, 5, 4, 6, 7]
    with pytest.raises(OpegymError, match="Only some of these logs have a weight"):
        concatenate([log, visits(weight=None)])


@pytest.mark.parametrize(
    "mask",
    [
        [[True, False, True], [False, True, False]],
        [[1, 0, 1], [0, 1, 0]],
        [[0, 2], [1]],
        ["0|2", "1"],
        ["2; 0", "1"],
        ["0\n2", "1"],
        ["[0, 2]", "[1]"],
        ["[ True False  True]", "[False  True False]"],
        ["1|0|1", "0|1|0"],
    ],
)
def test_forms_of_a_mask(mask, tmp_path):
    log = reopened(masked([0, 1], mask), tmp_path)
    assert log.action_mask.dtype == bool
    assert log.action_mask.tolist() == [[1, 0, 1], [0, 1, 0]]
    assert list(log.info.action_space.labels) == [0, 1, 2]


@pytest.mark.parametrize(
    "mask", [[["c d", "a"], ["b"]], ["['a','c d']", "['b']"], ["['a' 'c d']", "B"], ["a|c d", "b"]]
)
def test_actions_that_were_never_taken_join(mask):
    log = masked(["c d", "b"], mask)
    assert (log.info.action_space.labels, log.action.tolist()) == (("a", "b", "c d"), [2, 1])
    assert log.action_mask.tolist() == [[1, 0, 1], [0, 1, 0]]
    wider = opegym.read_log(log, actions=["a", "aa", "b", "c d"])
    assert wider.action_mask.tolist() == [[1, 0, 0, 1], [0, 0, 1, 0]]


def test_lists_of_0_and_1():
    assert masked([0, 1], [[1, 1], [0, 1]]).action_mask.tolist() == [[1, 1], [0, 1]]
    assert masked([0, 1], [[0], [0, 1]]).action_mask.tolist() == [[1, 0], [1, 1]]
    assert masked([0, 1], [[0, 1], [0, 1]]).action_mask.all()
    assert masked(["a", "b"], [[1, 0], [0, 1]]).action_mask.tolist() == [[1, 0], [0, 1]]
    assert masked([0, 1], ["True|False", "False|True"]).action_mask.tolist() == [[1, 0], [0, 1]]
    with pytest.raises(OpegymError, match="may be flags or the actions"):
        masked([0, 1], [[1, 0], [0, 1]])


@pytest.mark.parametrize(
    ("mask", "keywords", "message"),
    [
        (["a|b", None], {}, "'m', row 1 .*needs a mask"),
        ([["a"], []], {}, "'m', row 1 .*allows no action"),
        ([[1, 1], [0, 0]], {}, "'m', row 1 .*allows no action"),
        (["a|b", "a"], {}, "'m', row 1 .*forbids the logged action 'b'"),
        ([["a"], ["b", None]], {}, "'m', row 1 .*missing"),
        (["a", "b|c"], {"actions": ["a", "b"]}, "'m', row 1 .*list of actions"),
        ([[1, 1], [1, 1, 0]], {}, "'m', row 1 .*Other rows have 2 flags"),
        ([[1, 1, 0], [1, 1, 0]], {}, "3 flags .*actions="),
        ([1.5, 2.5], {}, "must hold lists"),
    ],
)
def test_bad_masks_are_named(mask, keywords, message):
    with pytest.raises(OpegymError, match=message):
        masked(["a", "b"], mask, **keywords)


def test_a_huge_mask_is_refused(monkeypatch):
    monkeypatch.setattr(limits, "TABLE_ENTRIES", 5)
    with pytest.raises(OpegymError, match="action mask would have 6 entries"):
        masked(["a", "b"], ["a|c", "b"])


@pytest.mark.parametrize(
    ("labels", "treat", "wait", "given", "note"),
    [
        (["treat", "wait"], "can_treat", "can_wait", ["can_wait", "can_treat"], "by name"),
        (["treat", "wait"], "treatOK", "waitOK", ["waitOK", "treatOK"], "by name"),
        (["drug", "no drug"], "drug_ok", "no_drug_ok", ["no_drug_ok", "drug_ok"], "by name"),
        (["treat", "wait"], "x", "y", ["x", "y"], "in their order"),
        ([0, 1], "m1", "m2", ["m1", "m2"], "in their order"),
        (["treat", "wait"], "x", "y", {"wait": "y", "treat": "x"}, ""),
    ],
)
def test_a_column_for_each_action(labels, treat, wait, given, note):
    table = {"action": labels, "reward": [0, 1], treat: ["yes", "no"], wait: [1, 1]}
    log = opegym.read_log(table, action_mask=given)
    assert log.action_mask.tolist() == [[1, 1], [0, 1]]
    assert note in " ".join(log.info.notes)
    with pytest.raises(OpegymError, match=f"'{treat}', row 0 .*forbids"):
        opegym.read_log(table | {treat: [0, 0]}, action_mask=given)


def test_columns_that_do_not_match_the_actions():
    flags = dict.fromkeys(["can_hold", "can_treat", "can_wait"], (1, 1))
    table = pd.DataFrame({"action": ["treat", "wait"], "reward": [0, 1], **flags})
    log = opegym.read_log(table, action_mask=list(flags))
    assert log.info.action_space.labels == ("hold", "treat", "wait")
    with pytest.raises(OpegymError, match="'can_treat' names the action 'treat'"):
        opegym.read_log(table, action_mask=["can_hold", "can_treat"])
    with pytest.raises(OpegymError, match="no column for 'wait'"):
        opegym.read_log(table, action_mask={"treat": "can_treat"})


def test_a_saved_mask_may_be_mere_advice():
    table = masked([0, 1], [[1, 1], [1, 1]]).to_arrow()
    place = table.column_names.index("action_mask")
    table = table.set_column(place, "action_mask", pa.array([[False, True]] * 2))
    assert opegym.read_log(table).action_mask.tolist() == [[0, 1], [0, 1]]


def test_slates(tmp_path):
    log = reopened(opegym.read_log(SLATES, **BY_SLOT), tmp_path)
    assert (log.propensity, log.slot_propensity.tolist()) == (None, [[0.5, 0.2], [0.25, 0.1]])
    assert log.info.action_space.counts == (2, 2)
    for wider in (opegym.read_log(SLATES, **BY_SLOT, actions=4), opegym.read_log(log, actions=4)):
        assert (wider.info.action_space.counts, wider.action.tolist()) == ((4, 4), [[0, 1], [1, 2]])
    assert opegym.read_log(log, propensity=False).slot_propensity is None
    assert len(reopened(log[:0], tmp_path)) == 0
    with pytest.raises(OpegymError, match="not a slate"):
        opegym.read_log(SLATES, **BY_SLOT | {"action": "s1"})
    with pytest.raises(OpegymError, match=r"'p2', row 1 .*at most 1"):
        opegym.read_log(SLATES.assign(p2=[0.2, 10]), **BY_SLOT)


def test_format_1_keeps_its_own_columns():
    log = opegym.read_log(STORED / "log-v1-columns.parquet")
    assert log.extras.column_names == ["weight", "unit", "pending"]
    assert (log.unit, log.weight, log.pending, log.table_row) == (None,) * 4
    info = log.info
    assert (info.from_table, info.outcome, info.independent) == (False, "reward", False)


def test_format_2_still_opens():
    log = opegym.read_log(STORED / "log-v2.parquet")
    assert (log.unit.tolist(), log.weight.tolist()) == (["bo", "ann", "ann"], [0.5, 2, 0])
    assert (log.pending.tolist(), log.table_row.tolist()) == ([1, 0, 0, 0], [1, 0, 2, 3])
    assert log.slot_propensity.tolist() == [[0.5, 0.25]] * 4
    assert log.action_mask.tolist() == [[1, 1, 1, 0]] * 4
    assert log.dropped_out.tolist() == [True, False, False]
    assert log.extras["weight"].to_pylist() == [80, 70, 71, 60]
    info = log.info
    assert (info.outcome, info.unit_name, info.weight_name) == ("sales", "user", "w")
    assert (info.from_table, info.observations_declared) == (True, False)
    assert (info.observation_name, info.action_name) == ("cost", "action")


@pytest.mark.parametrize("name", ["log-v2-roles.parquet", "log-v3.parquet"])
def test_the_users_own_columns_still_open(name):
    log = opegym.read_log(STORED / name)
    assert log.columns_of("step")["visit"].to_pylist() == [1, 2, 1, 2]
    assert opegym.evaluate(log, lambda df: 1 * (df.visit > 1), method="is").value == 4
    if name == "log-v3.parquet":
        assert log.to_pandas()["observation"][1] == {
            "level": "high",
            "waited": pd.Timedelta(days=2),
        }
        assert log.columns_of("given")["level"].type.ordered


def names(log):
    return log.info.observation_name, log.info.action_name


def test_lone_columns_keep_their_names_without_the_notes(tmp_path):
    table = VISITS.rename(columns={"action": "care", "cost": 'it\'s; "age"'})
    log = opegym.read_log(table, **DECLARED, observation='it\'s; "age"', action="care")
    log = reopened(dataclasses.replace(log, info=dataclasses.replace(log.info, notes=())), tmp_path)
    assert names(log) == ('it\'s; "age"', "care")
    assert list(read_grouping(dataset(log), 'it\'s; "age"', ["sales"]).selections) == [
        5,
        6,
    ]  # 8 weighs 0.
    with pytest.raises(OpegymError, match="is the action"):
        read_grouping(dataset(log), "care", ["sales"])
    assert names(opegym.read_log(log, observation="weight")) == ("weight", "care")
    for others in (["weight", "w"], False):
        assert names(opegym.read_log(log, observation=others)) == ("observation", "care")


def test_format_1_has_the_names_in_a_note():
    table = pq.read_table(STORED / "log-v1-columns.parquet")
    assert names(opegym.read_log(table)) == ("observation", "action")
    data = json.loads(table.schema.metadata[b"opegym"])
    data["notes"] = ["Columns: observation is 'a', 'b'; action is 'care'."]
    table = table.replace_schema_metadata({"opegym": json.dumps(data)})
    assert names(opegym.read_log(table)) == ("observation", "care")


def test_a_folder_may_mix_the_formats(tmp_path):
    shutil.copy(STORED / "log-v1.parquet", tmp_path / "0.parquet")
    opegym.read_log(tmp_path).save(tmp_path / "1.parquet")
    assert (
        json.loads(pq.read_schema(tmp_path / "1.parquet").metadata[b"opegym"])["format_version"]
        == 3
    )
    log = opegym.read_log(tmp_path)
    assert (len(log), len(opegym.scan_log(tmp_path)), log.info.from_table) == (8, 8, False)


@pytest.mark.parametrize("changes", [{"unit": None}, {"unit": False}, {"weight": None}])
def test_a_folder_must_agree_on_declarations(changes, tmp_path):
    for place in range(3):  # One shard is all pending, and one weighs nothing.
        visits()[place].save(tmp_path / f"{place}.parquet")
    assert opegym.read_log(tmp_path).to_arrow().equals(visits().to_arrow())
    visits(**changes).save(tmp_path / "3.parquet")
    for open_folder in (opegym.read_log, opegym.scan_log):
        with pytest.raises(OpegymError, match=r"3\.parquet declares .*a unit and a weight is exp"):
            open_folder(tmp_path)


def test_a_slice_of_which_nothing_counts_or_is_known():
    with pytest.raises(OpegymError, match="Every episode has the weight 0"):
        opegym.evaluate(visits()[2], "treat")
    for method in ("auto", "wis", "model"):
        with pytest.raises(OpegymError, match=r"'sales' .*pending or has the weight 0"):
            opegym.evaluate(visits()[[0, 2]], "treat", method=method)


def test_a_group_that_is_all_pending_is_unidentified():
    rng, new = np.random.default_rng(0), np.arange(300) % 3 == 0
    table = {"action": rng.integers(2, size=300), "propensity": np.full(300, 0.5), "new": new}
    table["reward"] = np.where(new, np.nan, rng.normal(size=300))
    groups = opegym.evaluate(opegym.read_log(table, pending=True), 1, by="new").groups
    assert (groups[True].value.verdict, groups[True].gain.verdict) == ("unidentified",) * 2
    assert "is pending" in groups[True].value.warnings[0].message
    assert groups[False].value.verdict == "supported"


def test_minari_refuses_what_it_would_lose():
    with pytest.raises(OpegymError, match="no place for this log's units"):
        opegym.to_minari(visits(), "clinic/visits-v0")


def test_flags(tmp_path):
    path = str(tmp_path / "log.csv")
    SLATES.assign(**{"p, whole": 0.1, "x": 1, "y": 1, "open": [0, 1]}).to_csv(path, index=False)
    slate = {"action": ["s1,s2"], "independent": True}
    for given in (["p1,p2"], ["p1", "p2"]):
        log = inputs.open_log(path, slate | {"propensity": given})
        assert (log.slot_propensity.shape, log.info.independent) == ((2, 2), True)
    assert inputs.open_log(path, slate | {"propensity": ["p, whole"]}).propensity[0] == 0.1
    flags = {"action": ["s1"], "action_mask": ["0=x,1=y"], "pending_column": "open"}
    log = inputs.open_log(path, flags)
    assert (log.action_mask.all(), log.pending.tolist()) == (True, [False, True])
    with pytest.raises(OpegymError, match="not both"):
        inputs.open_log(path, slate | {"unit": "x"})


def test_inspect_shows_the_declarations(tmp_path, cli):
    VISITS.assign(terminated=[0, 1, 1, 0]).to_csv(path := tmp_path / "log.csv", index=False)
    flags = ["--reward", "sales", "--unit", "user", "--weight", "w", "--pending", "--json"]
    facts = json.loads(cli("inspect", path, *flags).out)
    assert (facts["units"], facts["weights"]) == (2, "0 to 2")
    assert (facts["pending_outcomes"], facts["dropped_out_episodes"]) == (1, 1)


@pytest.mark.parametrize("form", [pd.DataFrame, dict])
@pytest.mark.parametrize(("role", "cell"), [("weight", "two"), ("unit", ""), ("observation", [1])])
@pytest.mark.parametrize("row", [0, 2])
def test_a_cell_of_another_type_is_named_by_column_and_row(form, role, cell, row):
    cells = [1, 2.0, 3, None]
    cells[row] = cell
    with pytest.raises(OpegymError) as raised:
        opegym.read_log(form({"action": [0, 1] * 2, "reward": [1] * 4, "x": cells}), **{role: "x"})
    assert f"Column 'x', row {row} (from 0), has {cell!r}. Other rows hold num" in str(raised.value)


def test_a_mask_may_not_spell_one_action_in_two_ways():
    table = VISITS.assign(action_mask=["treat|wait"] * 3 + ["treat|wait|Wait"])
    with pytest.raises(OpegymError, match="both 'wait' and 'Wait', which look like one label"):
        opegym.read_log(table, reward="cost")
    assert opegym.read_log(table, reward="cost", actions=["treat", "wait"]).action_mask.all()
    distinct = table.assign(action=["treat", "wait", "wait", "Wait"])
    log = opegym.read_log(distinct, reward="cost", actions=["treat", "wait", "Wait"])
    assert log.action_mask.sum(axis=0).tolist() == [4, 4, 1]
