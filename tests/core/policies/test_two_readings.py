"""Input with two readings is refused, and each reading can be written so that it has only one."""

import json

import numpy as np
import pandas as pd
import pytest

import opegym
from opegym_core.files.shards import ShardedLog
from support import FIX_IF_HOT, maintenance

# Each observation meets each action once, so weights give a policy's exact value.
MATCHING = pd.DataFrame(
    {"observation": [0, 0, 1, 1], "action": [0, 1, 0, 1], "reward": [4, 0, 0, 2], "propensity": 0.5}
)
CALLS = MATCHING.assign(action=["call", "mail"] * 2)


def value(table, target, **keywords):
    return opegym.evaluate(opegym.read_log(table, **keywords), target, method="is").value


def refused(table, target, words):
    with pytest.raises(opegym.OpegymError, match=f"more than one way.*{words}"):
        value(table, target)


@pytest.mark.parametrize(
    "form", [np.eye(2).argmax(axis=1), [0, 1], [0.0, 1.0], {0: 0, 1: 1}, pd.Series([0, 1])]
)
def test_actions_that_sum_to_one_are_not_taken_for_probabilities(form):
    refused(MATCHING, form, r"lambda observation.*np\.eye")
    with pytest.raises(opegym.OpegymError, match="more than one way"):
        opegym.true_value(maintenance(), form)


def test_each_of_those_readings_has_a_spelling():
    assert value(MATCHING, 1) == value(MATCHING, lambda observation: [0.0, 1.0]) == 1
    assert value(MATCHING, np.eye(2)[[0, 1]]) == value(MATCHING, {0: {0: 1}, 1: {1: 1}}) == 3
    env = maintenance()
    assert opegym.true_value(env, {0: {0: 1}, 1: {1: 1}}) == opegym.true_value(env, FIX_IF_HOT)


def test_a_column_that_is_named_like_an_action():
    table = CALLS.assign(call="mail")
    refused(table, "call", r"\{'column': 'call'\}.*\{'call': 1\}")
    assert (value(table, {"column": "call"}), value(table, {"call": 1})) == (1, 2)
    assert value(CALLS.assign(call="call"), "call") == 2


@pytest.mark.parametrize("column", [[0.2, 0.4, 0.1, 0.9], ["mail", None, "mail", "mail"]])
def test_a_column_that_cannot_be_read_does_not_give_way_to_the_action(column):
    refused(CALLS.assign(call=column), "call", r"\{'call': 1\}.*\{'column': 'call'\}")


def test_an_action_that_is_named_uniform():
    table = MATCHING.assign(action=["mail", "uniform"] * 2)
    refused(table, "uniform", r"list.*\{'uniform': 1\}")
    assert (value(table, [0.5, 0.5]), value(table, {"uniform": 1})) == (1.5, 1)


def test_names_that_are_both_actions_and_columns():
    table = CALLS.assign(call=0.25, mail=0.75)
    refused(table, ["call", "mail"], r"\{'column': \['call', 'mail'\]\}.*by label")
    assert value(table, {"column": ["call", "mail"]}) == 1.25
    assert value(table, {0: "call", 1: "mail"}) == 3


@pytest.mark.parametrize("form", [["p_mail", "p_call"], lambda df: df[["p_mail", "p_call"]]])
def test_columns_whose_names_contradict_their_order(form):
    table = CALLS.assign(p_call=0.25, p_mail=0.75)
    refused(table, form, r"'mail': 'p_mail'.*'call': 'p_mail'")
    assert value(table, {"mail": "p_mail", "call": "p_call"}) == 1.25


def test_a_log_with_one_row_for_each_observation():
    table = pd.DataFrame({"observation": [2, 0, 1], "action": list("abb"), "reward": [3, 6, 0]})
    table["propensity"] = 0.5
    for form in (list("abb"), pd.Series(list("abb")), np.eye(2)[[0, 1, 1]]):
        refused(table, form, "each row.*by label")
    assert value(table.assign(new=list("abb")), "new") == 6
    assert value(table, {0: "a", 1: "b", 2: "b"}) == 0
    assert value(table.sort_values("observation"), list("bba")) == 6


def test_a_table_by_observation_needs_an_observation():
    with pytest.raises(opegym.OpegymError, match="no observation column"):
        value(CALLS, {0: "call", 1: "mail"}, observation=False)


def test_the_command_line_takes_each_spelling(cli, tmp_path):
    CALLS.assign(call="mail").to_csv(path := tmp_path / "log.csv", index=False)
    assert "more than one way" in cli("evaluate", path, "--policy", "call").err
    for text, expected in [("{'call': 1}", 2), ("{'column': 'call'}", 1), ("column:call", 1)]:
        found = cli("evaluate", path, "--policy", text, "--method", "is", "--json")
        assert json.loads(found.out)["value"] == expected
    assert "as a dict" in cli("evaluate", path, "--policy", "{call").err


@pytest.mark.parametrize(
    ("form", "words"),
    [
        (["mail", "call"], "'mail' for 0, 'call' for 1"),
        ([0.25, 0.75], "'call' with probability 0.25, 'mail' with probability 0.75"),
        (np.eye(2), "observation (2 values: 0, 1) and action (2 values: 'call', 'mail')"),
        (["a", "b"], "of 'call', 'mail' on each row are read from the columns 'a', 'b'"),
        (lambda observation: [0.25, 0.75], "order of the actions (2 values: 'call', 'mail')"),
    ],
)
def test_a_result_shows_which_label_each_entry_went_to(form, words):
    log = opegym.read_log(CALLS.assign(a=0.25, b=0.75))
    assert words in " ".join(opegym.evaluate(log, form, method="is").assumptions)


def test_lists_follow_the_declared_order():
    table = CALLS.assign(observation=["new", "new", "back", "back"])
    declared = {"observations": ["new", "back"], "actions": ["mail", "call"]}
    assert value(table, ["call", "mail"], **declared) == 3
    assert value(table, [[0, 1], [1, 0]], **declared) == 3
    assert value(table, [0.25, 0.75], **declared) == 1.75
    assert value(table, np.tile([0.25, 0.75], (4, 1)), **declared) == 1.75
    assert value(table, lambda observation: [0.25, 0.75], **declared) == 1.75
    assert value(table, {"call": 0.75, "mail": 0.25}, **declared) == 1.75


@pytest.mark.parametrize("observation", ["x", ["x", "position"]])
def test_a_target_by_row_action_and_position(tmp_path, observation):
    rng, rows = np.random.default_rng(0), np.arange(200)
    table = pd.DataFrame(rng.integers(3, size=(200, 3)), columns=["position", "action", "reward"])
    table = table.assign(x=rng.normal(size=200), propensity=1 / 3)
    target = rng.dirichlet([1, 1, 1], (200, 3)).swapaxes(1, 2)
    expected = (3 * target[rows, table.action, table.position] * table.reward).mean()
    assert value(table, target, observation=observation) == pytest.approx(expected)
    table.to_parquet(tmp_path / "log.parquet")
    shards = ShardedLog(tmp_path / "log.parquet", rows_in_part=100, observation=observation)
    assert opegym.evaluate(shards, target, method="is").value == pytest.approx(expected)
    for wrong in (table.drop(columns="position"), table.assign(position=table.position + 1)):
        with pytest.raises(opegym.OpegymError, match=r"column 'position'.*from 0 to 2"):
            value(wrong, target, observation="x")
