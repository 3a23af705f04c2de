"""Rules, baselines and "all other columns" on the command line."""

import json

import numpy as np
import pandas as pd
import pytest

import opegym
from support import public_data

COLUMNS = ("--action", "care", "--reward", "days", "--observation", "age,ward", "--propensity", "p")


def patients(size=600):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "age": rng.normal(60, 10, size).round(1),
            "ward": rng.choice(["A", "B", "C"], size),
            "body mass": np.where(rng.random(size) < 0.1, np.nan, rng.normal(25, 3, size)),
            "member": rng.random(size) < 0.5,
            "seen": rng.choice(["2020-01-05", "2020-03-01"], size),
            "care": rng.choice(["treat", "wait", "low-dose"], size),
            "p": 1 / 3,
        }
    )
    return table.assign(days=rng.normal(size=size) + 3 + (table["care"] == "treat"), cost=1.0)


@pytest.fixture
def path(tmp_path):
    patients().to_csv(tmp_path / "patients.csv", index=False)
    return tmp_path / "patients.csv"


@pytest.mark.parametrize(
    ("condition", "by_hand"),
    [
        ("age > 60", lambda t: t.age > 60),
        ("50 <= Age < 65 or not ward != 'a'", lambda t: t.age.between(50, 64.99) | (t.ward == "A")),
        ("ward in ('A', \"C\") and member", lambda t: (t.ward != "B") & t.member),
        ("ward not in ['A'] and member == false", lambda t: (t.ward != "A") & ~t.member),
        ("`body mass` is None or body_mass > 25", lambda t: ~(t["body mass"] <= 25)),
        ("max(abs(age - 60), 3) ** 2 / 2 > 20", lambda t: (t.age - 60) ** 2 > 40),
        ("seen >= '2020-02-01'", lambda t: t.seen == "2020-03-01"),
    ],
)
def test_a_rule_gets_the_value_of_its_actions(cli, path, condition, by_hand):
    table, rule = patients(), f"treat if {condition} else 'low-dose' if age < 55 else wait"
    action = np.select([by_hand(table), table.age < 55], ["treat", "low-dose"], "wait")
    found = cli("evaluate", path, *COLUMNS, "--policy", rule, "--method", "is", "--json")
    assert json.loads(found.out)["value"] == pytest.approx(
        np.mean(3 * (action == table.care) * table.days)
    )


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        ("age > 60 ? treat : wait", "A rule is like"),
        ("treat if ward = 'A' else wait", "A rule is like"),
        ("treat if agee > 60 else wait", "Did you mean 'age'"),
        ("treet if age > 60 else wait", "Did you mean 'treat'"),
        ("treat if ward == 'D' else wait", "No row has 'D' in ward"),
        ("treat if ward == A else wait", "text needs quotes"),
        ("treat if ward > 3 else wait", "ward must hold numbers"),
        ("treat if ward > 'A' else wait", "has no order"),
        ("treat if 'A' in ward else wait", "needs a list"),
        ("treat if age else wait", "must hold true or false"),
        ("treat if days > 3 else wait", "cannot read the reward"),
        ("treat if age.real > 1 else wait", "Cannot use 'age.real'"),
        ("treat if print(age) > 1 else wait", "Cannot use 'print(age)'"),
        ("treat if ward == 'D' else care", "No row has 'D' in ward"),
        ("treat if " + "not " * 3000 + "member else wait", "rule"),
    ],
    ids=lambda text: text[:40],
)
def test_a_bad_rule_is_explained(cli, path, rule, words):
    found = cli("compare", path, *COLUMNS, "--policy", rule)
    assert (found.status, words in found.err) == (2, True), found.err


def test_compare_takes_rules_and_a_baseline(cli, path):
    rule = "treat if ward == 'A' or age >= 60 else wait"
    asked = ("compare", path, *COLUMNS, "--policy", rule, "--policy", "low=low-dose")
    found = json.loads(cli(*asked, "--baseline", "wait", "--json").out)
    table = patients()
    log = opegym.read_log(
        table, action="care", reward="days", observation=["age", "ward"], propensity="p"
    )
    actions = np.where((table.ward == "A") | (table.age >= 60), "treat", "wait")
    wanted = opegym.compare(log, {"rule": actions, "low": "low-dose"}, baseline="wait")
    assert found["gains"][rule]["value"] == pytest.approx(wanted.gain("rule").value)
    shown = cli(*asked, "--baseline", "low").out
    assert f"{rule!r} against 'low':\n  gain" in shown.replace('"', repr(rule)[0])
    assert "\n  ratio" in shown


def test_a_rule_of_the_observation_serves_a_model(cli, tmp_path):
    cli("collect", "Nonstationary-MDP-v0", "-o", path := tmp_path / "log.parquet", "--seed", 0)
    log = opegym.read_log(path)
    found = cli("evaluate", path, "--policy", "1 if observation > 0 else 0", "--json")
    assert json.loads(found.out)["value"] == pytest.approx(
        opegym.evaluate(log, lambda x: int(x > 0)).value
    )


def test_a_rule_can_collect_a_log(cli, tmp_path):
    asked = ("collect", "CartPole-v1", "-o", tmp_path / "log.parquet", "--episodes", 2, "--policy")
    assert "only be a target for a log" in cli(*asked, "1 - action").err
    assert cli(*asked, "1 if observation_2 > 0 else 0").status == 0
    log = opegym.read_log(tmp_path / "log.parquet")
    assert np.array_equal(log.action, log.observation[:, 2] > 0)


@pytest.mark.slow
def test_a_rule_that_names_the_action_is_a_shift(cli, tmp_path):
    x, luck, noise = np.random.default_rng(0).normal(size=(3, 1500))
    table = pd.DataFrame({"x": x, "dose": x + luck, "reward": x + 2 * luck + noise})
    table.to_parquet(path := tmp_path / "doses.parquet")
    rule = "dose + 0.4 if x > 0 else dose"
    found = cli(
        "evaluate", path, "--action", "dose", "--observation", "x", "--policy", rule, "--json"
    )
    shift = opegym.Shift(lambda dose, x: dose + 0.4 * (x > 0))
    wanted = opegym.evaluate(opegym.read_log(table, action="dose", observation="x"), shift)
    assert json.loads(found.out)["value"] == pytest.approx(wanted.value)


def test_all_other_columns_leave_out_whatever_plays_a_part():
    table = patients().assign(w=2, n=1, person=7, reward=0.0, next_state=1, late=False)
    roles = {"weight": "w", "count": "n", "unit": "person", "pending": "late", "propensity": "p"}
    log = opegym.read_log(table, action="care", reward="days", observation_except="Cost", **roles)
    assert log.info.observation_space.names == ("age", "ward", "body mass", "member", "seen")
    with pytest.raises(opegym.OpegymError, match="Did you mean 'cost'"):
        opegym.read_log(table, action="care", observation_except="cots")
    with pytest.raises(opegym.OpegymError, match="not both"):
        opegym.read_log(table, action="care", observation="age", observation_except=[])


def test_outcomes_and_targets_never_slip_into_the_observation(cli, path):
    patients().assign(choice="wait").to_csv(path, index=False)
    asked = ("compare", path, *COLUMNS[:4], *COLUMNS[6:], "--policy", "choice", "--method", "is")
    asked += ("--guardrail", "cost:lower:1", "--observation-except")
    assert "'choice' is part of the observation" in cli(*asked, "").err
    notes = json.loads(cli(*asked, "choice", "--json").out)["log_notes"]
    assert any(note.endswith(": 'age', 'ward', 'body mass', 'member', 'seen'.") for note in notes)


def test_the_catheter_data_need_few_names():
    later = ["X", "ptid", "sadmdte", "dschdte", "dthdte", "lstctdte", "death", "t3d30"]
    log = opegym.read_log(
        public_data("rhc.csv.gz"), action="swang1", reward="dth30", observation_except=later
    )
    assert log.info.observation_space.width == 53


@pytest.mark.parametrize("gap", ["no gap", "", "NA"])
@pytest.mark.parametrize("observation", [["x", "vip"], "vip"])
@pytest.mark.parametrize("saved", [False, True])
def test_a_function_gets_booleans_as_booleans(gap, observation, saved, tmp_path):
    row = np.arange(200)
    vip = pd.Series(row % 4 < 2).astype(object).mask((row >= 180) & (gap != "no gap"))
    table = pd.DataFrame({"x": row % 3, "vip": vip, "action": row % 2, "propensity": 0.5})
    table["reward"] = table.action * np.where(vip.eq(True), 1, -3)
    table.to_csv(tmp_path / "log.csv", index=False, na_rep=gap)
    log = opegym.read_log(tmp_path / "log.csv" if saved else table, observation=observation)

    def one(seen):
        return 1 if (seen if observation == "vip" else seen["vip"]) else 0

    for rule in (one, lambda frame: 1 * frame.vip.eq(True)):
        assert opegym.evaluate(log, rule, method="is").value == pytest.approx(vip.eq(True).mean())
    shift = opegym.Shift(lambda action, seen: one(seen))
    assert opegym.evaluate(log, shift).value == pytest.approx(vip.eq(True).mean(), abs=0.03)
