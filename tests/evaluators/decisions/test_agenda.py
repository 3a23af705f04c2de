"""Costs, other outcomes, guardrails and groups."""

import dataclasses
import json

import numpy as np
import pandas as pd
import pytest

import opegym

POLICIES = {"treat": "treat", "wait": "wait"}


def clinic(rows=3000, seed=0):
    """Treating adds 2 to health in the north and takes 1 in the south. It costs 10, and annoys."""
    rng = np.random.default_rng(seed)
    treated, region = rng.random(rows) < 0.5, rng.choice(["north", "south"], rows)
    return pd.DataFrame(
        {
            "action": np.where(treated, "treat", "wait"),
            "propensity": 0.5,
            "region": region,
            "age": rng.integers(18, 90, rows),
            "health": treated * np.where(region == "north", 2, -1) + rng.normal(size=rows),
            "cost": 20 + 10 * treated + rng.normal(size=rows),
            "complaints": rng.random(rows) < 0.1 + 0.2 * treated,
        }
    )


def read(frame, **keywords):
    return opegym.read_log(frame, **{"reward": "health"} | keywords)


@pytest.fixture(scope="module")
def log():
    return read(clinic())


def test_minimizing_a_cost_mirrors_maximizing_its_negative():
    frame = clinic().assign(saving=lambda rows: -rows.cost)
    low = opegym.compare(read(frame, reward="cost"), POLICIES, minimize=True)
    high = opegym.compare(read(frame, reward="saving"), POLICIES)
    assert (low.ranking, low.best, low.safe) == (["wait", "logger", "treat"], "wait", ["wait"])
    assert low.real_differences == high.real_differences
    assert 20 in low.estimates["wait"].interval
    assert low.difference("wait", "logger").value == -low.gain("wait").value < 0
    assert low.gain("wait").interval == pytest.approx(high.gain("wait").interval)
    assert all(pair["real"] for pair in low.to_dict()["differences"])
    assert low.conclusion() == f"Lower cost is better. {high.conclusion()}"


def test_the_worst_costs_are_the_highest():
    log = read(clinic().assign(saving=lambda rows: -rows.cost))
    costs = opegym.return_distribution(log, "uniform", outcome="cost", minimize=True)
    savings = opegym.return_distribution(log, "uniform", outcome="saving")
    assert costs.cvar(0.1).value == pytest.approx(-savings.cvar(0.1).value)
    assert costs.value_at_risk(0.1).value == -savings.quantile(0.1).value
    assert costs.quantile(0.1).value < 20 < 30 < costs.value_at_risk(0.1).value


@pytest.mark.parametrize(("minimize", "word"), [(False, "worse"), (True, "better")])
def test_the_breakdown_follows_the_direction(minimize, word):
    log = read(clinic(), reward="cost", propensity=False)
    said = opegym.evaluate(log, "wait", minimize=minimize).assumptions
    assert any(f"target is {word} than the logger" in text for text in said)


def test_another_outcome_is_as_if_read_as_the_reward():
    log = read(clinic(), reward_range=(-9, 9))
    found = opegym.evaluate(log, "treat", outcome="Cost")
    direct = opegym.evaluate(read(clinic(), reward="cost"), "treat")
    assert (found.value, found.interval) == (direct.value, direct.interval)
    same = opegym.evaluate(log, "treat", outcome="health")
    assert same.interval == opegym.evaluate(log, "treat").interval


def test_an_outcome_may_be_missing_only_where_the_log_is_pending():
    frame = clinic(100)
    frame.loc[7, "cost"] = np.nan
    with pytest.raises(opegym.OpegymError, match=r"'cost', row 7 \(from 0\), has no value"):
        opegym.evaluate(read(frame), "treat", outcome="cost")
    waiting = dataclasses.replace(read(frame), pending=np.isin(np.arange(100), [7, 8]))
    cost, complaints = (
        opegym.evaluate(waiting, "treat", outcome=x) for x in ("cost", "complaints")
    )
    assert cost.diagnostics["lost_share"] == pytest.approx(0.01)
    assert "lost_share" not in complaints.diagnostics


@pytest.mark.parametrize(
    ("rule", "status"),
    [
        (("lower", 0.01), "broken"),
        (("lower", 0.08), "not shown"),
        (("lower", 0.2), "held"),
        (("higher", 0), "held"),
    ],
)
def test_a_policy_is_safe_only_if_its_guardrails_hold(log, rule, status):
    found = opegym.compare(log, POLICIES, guardrails={"complaints": rule})
    result = found.guardrails["complaints"]["treat"]
    assert result.status == status
    harm = opegym.compare(log, POLICIES, outcome="complaints").difference("treat", "logger")
    assert result.difference.value == harm.value
    assert found.deploy == ("treat" if status == "held" else None)
    assert found.to_dict()["guardrails"]["complaints"]["treat"]["status"] == status
    assert status in str(found)
    assert "guardrail" in found.conclusion()


def test_a_guardrail_takes_nothing_from_the_main_outcome(log):
    rule = {"health": ("higher", 0.1)}
    own = {"outcome": "cost", "minimize": True, "reward_range": (10, 40), "q": [[20, 30]]}
    found = opegym.compare(log, POLICIES, method="dr", guardrails=rule, **own)
    plain = opegym.compare(log, POLICIES, method="dr", guardrails=rule)
    assert found.to_dict()["guardrails"] == plain.to_dict()["guardrails"]
    assert (found.best, found.deploy) == ("wait", None)


def test_a_doubtful_guardrail_has_not_held():
    found = opegym.compare(
        read(clinic().assign(harm=0)), POLICIES, guardrails={"harm": ("lower", 1)}
    )
    assert (found.guardrails["harm"]["treat"].status, found.safe) == ("not shown", [])


@pytest.mark.parametrize("minimize", [False, True])
@pytest.mark.parametrize("observation", [None, "region", ["region", "age"]])
def test_groups_agree_with_their_slices(observation, minimize):
    frame = clinic(600)
    log, options = read(frame, observation=observation), {"method": "wis", "minimize": minimize}
    found = opegym.evaluate(log, "treat", by="region", **options)
    assert list(found.groups) == ["north", "south"]
    for label, group in found.groups.items():
        rows = (frame.region == label).to_numpy()
        by_hand = opegym.compare(log[rows], {"it": "treat"}, level=1 - 0.05 / 4, **options)
        assert group.share == pytest.approx(rows.mean())
        assert group.value.interval == pytest.approx(by_hand.estimates["it"].interval)
        assert group.gain.interval == pytest.approx(by_hand.gain("it").interval)
    assert (-1 if minimize else 1) in found.groups["north"].gain.interval
    assert "first step" in str(found)


def test_numbers_are_cut_at_quartiles_and_missing_is_a_group():
    frame = clinic(1000).assign(age=np.r_[np.arange(800) // 10, [np.nan] * 200])
    found = opegym.compare(read(frame), POLICIES, by="age")
    assert list(found.groups) == ["0 to 19", "20 to 39", "40 to 59", "60 to 79", "(missing)"]
    assert [group.share for group in found.groups.values()] == [0.2] * 5
    data = json.loads(json.dumps(found.to_dict(), allow_nan=False))
    assert data["groups"]["0 to 19"]["gain"]["wait"]["verdict"] == "supported"


def test_shares_are_weighted_and_labels_come_from_the_first_step():
    frame = clinic(400).assign(episode=np.arange(400) // 2, stage=[1, 9, 2, 9] * 100)
    log = dataclasses.replace(read(frame), weight=np.array([3.0, 1.0] * 100))
    groups = opegym.evaluate(log, "treat", by="stage").groups
    assert {label: group.share for label, group in groups.items()} == {1: 0.75, 2: 0.25}


@pytest.mark.parametrize("observation", [None, ["age", "cost"]])
def test_a_small_or_untried_group_is_no_error(observation):
    frame = clinic(300)
    frame.loc[:0, "region"], frame.loc[1:12, "region"] = "one", "few"
    frame.loc[(frame.index > 200) & (frame.action == "wait"), "region"] = "untreated"
    log = read(frame, observation=observation, propensity=False)
    groups = opegym.evaluate(log, "treat", by="region").groups
    assert groups["one"].gain.verdict == "unidentified"
    assert "supported" not in (groups["few"].gain.verdict, groups["untreated"].gain.verdict)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"minimize": "yes"}, "True or False"),
        ({"outcome": "costs"}, "Did you mean 'cost'"),
        ({"outcome": "region"}, "'region' cannot be an outcome.*numbers"),
        ({"guardrails": ["cost"]}, "must be a dict"),
        ({"guardrails": {"cost": 0.1}}, "direction that is better"),
        ({"guardrails": {"cost": ("less", 0.1)}}, "'lower' or 'higher'"),
        ({"guardrails": {"cost": ("lower", -1)}}, "margin of the guardrail 'cost'"),
        ({"by": "action"}, "is the action"),
        ({"by": "health"}, "is an outcome"),
        ({"by": "cost", "outcome": "cost"}, "is an outcome"),
        ({"by": "cost", "guardrails": {"cost": ("lower", 1)}}, "is an outcome"),
        ({"by": "regoin"}, "Did you mean 'region'"),
        ({"by": ["age"]}, "one column"),
        ({"by": "name"}, "100 labels; the limit"),
        ({"by": "basket"}, "one label or number"),
    ],
)
def test_bad_input_is_named(keywords, message):
    frame = clinic(100).assign(name=[f"p{n}" for n in range(100)], basket=[[1, 2]] * 100)
    with pytest.raises(opegym.OpegymError, match=message):
        opegym.compare(read(frame), POLICIES, **keywords)


def test_the_breakdown_of_bounds_for_a_cost_is_that_of_its_negative():
    rng = np.random.default_rng(0)
    action = rng.integers(2, size=500)
    table = pd.DataFrame({"action": action, "cost": action + rng.random(500)})
    cost = opegym.evaluate(opegym.read_log(table, reward="cost"), 0, method="bounds", minimize=True)
    saving = opegym.evaluate(opegym.read_log(table.assign(reward=-table.cost)), 0, method="bounds")
    expected = saving.diagnostics["breakdown_odds_ratio"]
    assert cost.diagnostics["breakdown_odds_ratio"] == pytest.approx(expected)
    assert expected > 1
