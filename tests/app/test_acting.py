"""A learned policy on the user's own rows: their labels, their masks, and a saved model."""

import base64
import json
import warnings
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.cluster import KMeans
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from skops import io as skops_io

import opegym
from opegym import OpegymError
from opegym_core.data.spaces import Finite
from opegym_core.files import learned
from opegym_core.policies.learned.schema import Schema
from opegym_core.policies.learned.tree import Among, Below, Leaf, Split, TreePolicy

DAYS = pd.to_datetime(["2020-01-01", "2021-06-30"])
PAIRS = [
    [True, False],
    ["true", "false"],
    [True, None],
    ["01", "02"],
    [7, 12],
    ["a", ""],
    ["a", None],
    ["North", "südwest"],
    DAYS,
    DAYS.date,
    DAYS + pd.Timedelta("90min"),
    DAYS.tz_localize("Europe/Paris"),
    pd.Categorical(["x", "y"]),
]


def table_of(pair, rows=200):
    """The action that earns 1 is the place of the row's kind in the pair."""
    place, action = np.arange(rows) % 2, np.arange(rows) // 2 % 2
    table = pd.DataFrame({"kind": pd.Series(pair).take(place).reset_index(drop=True)})
    return table.assign(action=action, propensity=0.5, reward=1.0 * (action == place))


def read(table, **more):
    return opegym.read_log(table, observation="kind", **more)


@pytest.mark.slow
@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.sampled_from(PAIRS), st.booleans(), st.booleans())
def test_a_frame_its_log_and_its_file_get_the_same_actions(tmp_path_factory, pair, by_file, flip):
    table, path = table_of(pair[::-1] if flip else pair, 40), tmp_path_factory.mktemp("t") / "t.csv"
    table.to_csv(path, index=False)
    source = read(path if by_file else table)
    seen, leaves = source.observation.ravel()[:2], [Leaf.taking(0), Leaf.taking(1)]
    if source.info.observation_space.counts:
        split = Split(Among(0, (int(seen[0]),)), *leaves)
    else:  # Dates are amounts.
        split = Split(Below(0, seen.mean(), False), *leaves[:: 1 if seen[0] < seen[1] else -1])
    policy = TreePolicy(Schema.of(source.info), split)
    with warnings.catch_warnings(action="error"):
        for rows in (table, pd.read_csv(path), pd.read_csv(path, dtype=str, na_filter=False)):
            assert policy.act(rows).tolist() == [0, 1] * 20
    for log in (read(table), read(path)):
        if by_file and getattr(pair, "tz", None) and not log.info.observation_space.counts:
            # The file's two dates are labels with offsets, which the frame's local times lack.
            with pytest.raises(OpegymError, match="No value in the column 'kind' is a label"):
                opegym.evaluate(log, policy, method="is")
            continue
        assert opegym.evaluate(log, policy, method="is").value == pytest.approx(1)


@pytest.mark.parametrize("how", [{}, {"depth": 1}, {"model": Ridge()}])
def test_dates_print_plainly_and_act_as_printed(how):
    table = table_of(DAYS)
    log = read(table)
    policy = opegym.improve(log, **how).policy
    assert policy.act(table).tolist() == [0, 1] * 100
    assert "00:00" not in str(policy)
    assert "model" in how or "kind < 202" in str(policy)
    assert policy.act({"kind": ["2019-05-01", "2022-01-01"]}).tolist() == [0, 1]
    with pytest.raises(OpegymError, match="needs a date in the column 'kind'"):
        policy.act({"kind": [2020]})


@pytest.mark.parametrize("how", [{}, {"depth": 1}, {"model": Ridge()}])
def test_unknown_labels_are_refused_if_all_and_noted_if_many(how):
    policy = opegym.improve(read(table_of(["a", "b"])), **how).policy
    strange, half = table_of(["x", "y"]), table_of(["a", "y"])
    with pytest.raises(OpegymError, match=r"'kind'.*has 'x', 'y', and the policy knows 'a', 'b'"):
        policy.act(strange)
    with pytest.raises(OpegymError, match="No value in the column 'kind'"):
        opegym.evaluate(read(strange), policy, method="is")
    with pytest.warns(UserWarning, match=r"On 50% of the rows.*'kind' has 'y'"):
        policy.act(half)
    with pytest.warns(UserWarning, match="On 100% of the rows"):
        policy.act(strange[:1])
    with warnings.catch_warnings(action="error"):
        policy.act({"kind": ["a"] * 99 + ["y"]})
    notes = {each.code: each for each in opegym.evaluate(read(half), policy, method="is").warnings}
    assert "50%" in notes["new-observations"].message
    assert not notes["new-observations"].serious


def test_unknown_labels_are_noted_on_shards_too(tmp_path):
    policy = opegym.improve(read(table_of(["a", "b"]))).policy
    table_of(["a", "y"]).to_parquet(tmp_path / "part-0.parquet")
    found = opegym.evaluate(opegym.scan_log(tmp_path, observation="kind"), policy, method="is")
    (note,) = [each for each in found.warnings if each.code == "new-observations"]
    assert "50%" in note.message


def test_a_column_that_no_rule_reads_may_hold_anything():
    table = table_of(["a", "b"]).assign(shop=["p"] * 100 + ["q"] * 100)
    log = opegym.read_log(table, observation=["kind", "shop"])
    policy = opegym.improve(log, depth=1).policy
    with warnings.catch_warnings(action="error"):
        assert policy.act(table.assign(shop="new")).tolist() == [0, 1] * 100


@pytest.mark.parametrize("pair", [[Decimal("0.3"), Decimal("0.7")], [[0.5, 1.5], [0.5, 2.5]]])
def test_decimals_and_vectors_are_read_as_in_the_log(pair):
    table = table_of(pair).assign(shop="p")
    policy = opegym.improve(opegym.read_log(table, observation=["kind", "shop"]), depth=1).policy
    assert policy.act(table).tolist() == [0, 1] * 100


@pytest.mark.filterwarnings("ignore:On 33% of the rows")
def test_long_ids_keep_their_digits_beside_a_gap():
    ids = [2**60, 2**60 + 1]
    tree = Split(Among(0, (1,)), Leaf.taking(1), Leaf.taking(0))
    policy = TreePolicy(Schema(Finite(ids), Finite(range(2)), "kind"), tree)
    for rows in (pa.table({"kind": [*ids, None]}), {"kind": pd.array([*ids, None], "Int64")}):
        assert policy.act(rows).tolist() == [0, 1, 0]


def test_labels_need_not_be_sorted(tmp_path):
    schema = Schema(Finite(["low", "high"]), Finite(["wait", "call"]), "kind")
    tree = Split(Among(0, (1,)), Leaf.taking(1, 0), Leaf.taking(0, 1))
    TreePolicy(schema, tree).save(tmp_path / "policy.json")
    policy, table = opegym.load_policy(tmp_path / "policy.json"), table_of(["low", "high"])
    assert policy.act(table[:2]).tolist() == ["wait", "call"]
    assert policy.action_probabilities(table).columns.tolist() == ["wait", "call"]
    for allowed in ([True, False], {"call": False, "wait": True}):
        assert set(policy.act(table, allowed=allowed)) == {"wait"}
    log = read(table.assign(action=np.where(table["action"], "call", "wait")))
    assert opegym.evaluate(log, policy, method="is").value == pytest.approx(1)


@pytest.fixture(scope="module")
def masked():
    """A call earns 1, and half of the people may not be called."""
    rng = np.random.default_rng(0)
    may = rng.random(600) < 0.5
    call = may & (rng.random(600) < 0.5)
    table = pd.DataFrame({"kind": rng.choice(["a", "b"], 600), "may_call": may, "may_wait": True})
    table["action"], table["reward"] = np.where(call, "call", "wait"), rng.normal(call, 0.1)
    table["propensity"] = np.where(may, 0.5, 1)
    table["options"] = np.where(may, "call|wait", "wait")
    table["flags"] = [[bool(each), True] for each in may]
    return table, opegym.improve(read(table, action_mask="options"), depth=1).policy


@pytest.mark.parametrize(
    "allowed",
    ["options", "flags", ["may_wait", "may_call"], {"call": "may_call", "wait": "may_wait"}],
)
def test_act_takes_masks_as_read_log_does(masked, allowed):
    table, policy = masked
    assert (policy.act(table, allowed=allowed) == "call").tolist() == table["may_call"].tolist()


def test_a_policy_learned_with_masks_does_not_act_without_them(masked, tmp_path):
    table, policy = masked
    policy.save(tmp_path / "policy.json")
    with pytest.raises(OpegymError, match="allowed=True"):
        opegym.load_policy(tmp_path / "policy.json").act(table)
    assert set(policy.act(table, allowed=True)) == {"call"}
    expected = policy.act(table, allowed="options")
    assert policy.act(table, allowed=table["options"]).equals(expected)
    assert policy.act(
        read(table, action_mask="options").to_pandas().rename(columns={"observation": "kind"})
    ).equals(expected)
    with pytest.raises(OpegymError, match=r"'options'.*'cal\|wait'"):
        policy.act(table.assign(options="cal|wait"), allowed="options")


def write_with_checksum(document, path):
    path.write_text(json.dumps(document | {"checksum": learned._checksum(document["policy"])}))


CALLS = []


def foreign_code(rows):
    CALLS.append(len(rows))
    return rows


def test_a_files_code_runs_only_if_it_is_trusted(tmp_path):
    table, path = table_of([0.25, 40.5]), tmp_path / "policy.json"
    policy = opegym.improve(read(table), model=Ridge()).policy
    policy.save(path)
    models = [make_pipeline(FunctionTransformer(foreign_code), x) for x in policy.fitted.models]
    document, crafted = json.loads(path.read_text()), [models, policy.fitted.encoder, None]
    document["policy"]["contents"]["skops"] = base64.b64encode(skops_io.dumps(crafted)).decode()
    write_with_checksum(document, path)

    with pytest.raises(OpegymError, match=r"foreign_code.*trust=True"):
        opegym.load_policy(path)
    with pytest.raises(OpegymError, match="True or False"):
        opegym.load_policy(path, trust="no")
    assert not CALLS
    assert opegym.load_policy(path, trust=True).act(table).tolist() == [0, 1] * 100
    assert CALLS


@pytest.mark.parametrize(
    "part", [{"chance": 0.5}, {"ranking": [2]}, {"ranking": "a"}, {"ranking": None}]
)
def test_a_file_whose_parts_do_not_fit_is_refused(part, tmp_path):
    path = tmp_path / "policy.json"
    TreePolicy(Schema(Finite(range(2)), Finite(range(2))), Leaf.taking(0)).save(path)
    document = json.loads(path.read_text())
    document["policy"]["contents"]["root"]["choices"][0].update(part)
    write_with_checksum(document, path)
    with pytest.raises(OpegymError, match="damaged"):
        opegym.load_policy(path)


def test_a_saved_model_that_rates_otherwise_is_refused(tmp_path, monkeypatch):
    table, path = table_of([0.25, 40.5]), tmp_path / "policy.json"
    opegym.improve(read(table), model=Ridge()).policy.save(path)
    document = json.loads(path.read_text())
    probes = document["policy"]["contents"]["probes"]
    assert probes["rows"]
    assert not np.isin(probes["rows"], table["kind"]).any()
    probes["scikit_learn"] = "0.1"
    write_with_checksum(document, path)
    assert opegym.load_policy(path).act(table).tolist() == [0, 1] * 100

    monkeypatch.setattr(Ridge, "predict", lambda model, rows: rows @ model.coef_ * 1.1)
    with pytest.raises(OpegymError, match=r"no longer gives.*saved with scikit-learn 0\.1,"):
        opegym.load_policy(path)


@pytest.mark.parametrize("model", [KMeans(2), Ridge, "ridge"])
def test_a_model_must_be_a_regressor_or_a_classifier(model):
    with pytest.raises(OpegymError, match="regressor or classifier"):
        opegym.improve(read(table_of(["a", "b"])), model=model)
