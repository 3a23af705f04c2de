"""Every declaration goes through `improve`, in memory and in shards, against known values."""

import functools
import json
import pickle
import typing

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression, LogisticRegression

import opegym
from opegym import api
from opegym_core.files.shards import ShardedLog
from opegym_evaluators.data import shards
from opegym_evaluators.improve.result import Improvement
from opegym_evaluators.improve.rule_gains import ScoredRule
from opegym_evaluators.improve.splitting import side, split_log

ROWS, LEVEL = 3000, 0.999
OUTCOMES = {"complaints": ("lower", 0.1), "visits": ("higher", 0.3)}


def calls(steps=1):
    """A call earns 1 in the north and loses 1 in the south, and adds 1 to complaints.

    The best policy gains 1/2 a step on the logger's coin. With weights, 3/4 of people are northern.
    """
    rng = np.random.default_rng(0)
    north, call = rng.random(ROWS // steps).repeat(steps) < 0.5, rng.random(ROWS) < 0.5
    episode = np.arange(ROWS) // steps
    return pd.DataFrame({"episode": episode, "area": np.where(north, "n", "s")}).assign(
        action=np.where(call, "call", "none"),
        propensity=0.5,
        reward=rng.normal(call * (2 * north - 1), 0.3),
        complaints=rng.normal(call * north, 0.3),
        visits=rng.normal(1, 0.3, ROWS),
        user=episode % 300,
        stands_for=1 + 2 * north,
    )


def opened(table, folder=None, **declared):
    if folder is None:
        return opegym.read_log(table, observation="area", **declared)
    table.to_parquet(folder / "part-0.parquet")
    return ShardedLog(folder, rows_in_part=800, observation="area", **declared)


@pytest.fixture(params=["memory", "shards"])
def folder(request, tmp_path):
    return tmp_path if request.param == "shards" else None


@pytest.mark.slow
@pytest.mark.parametrize("depth", [None, 1])
@pytest.mark.parametrize("declared", ["unit", "weight", "pending", "action_mask"])
def test_each_declaration_gives_the_best_policy_and_its_true_value(declared, depth, folder):
    table, rng = calls(), np.random.default_rng(1)
    given = {"unit": "user", "weight": "stands_for", "pending": True, "action_mask": "allowed"}
    if declared == "pending":
        table["reward"] = table["reward"].mask(rng.random(ROWS) < 0.5 * (table["area"] == "n"))
    if declared == "action_mask":  # Half of the people may not be called.
        may = rng.random(ROWS) < 0.5
        table["allowed"] = np.where(may, "call|none", "none")
        table.loc[~may, ["action", "propensity", "reward"]] = ["none", 1.0, 0.0]
    log = opened(table, folder, **{declared: given[declared]})
    found = opegym.improve(log, depth=depth, by="area", level=LEVEL)
    north, may_call = 0.75 if declared == "weight" else 0.5, 1 - (declared == "action_mask") / 2
    assert found.safe
    assert found.policy.act(["n", "s"], allowed=True).tolist() == ["call", "none"]
    assert north * may_call in found.estimate.interval
    assert may_call / 2 in found.gain.interval
    assert found.learned_on == found.scored_on == ROWS
    assert found.groups["n"].share == pytest.approx(north, abs=0.06)
    assert may_call in found.groups["n"].value.interval
    assert may_call / 2 in found.groups["s"].gain.interval


@pytest.mark.slow
def test_a_policy_is_safe_only_if_its_guardrails_hold(folder):
    log = opened(calls(), folder)
    found = opegym.improve(log, guardrails=OUTCOMES, by="area", level=LEVEL)
    assert {name: x.status for name, x in found.guardrails.items()} == {
        "complaints": "broken",
        "visits": "held",
    }
    assert 0.25 in found.guardrails["complaints"].difference.interval
    assert found.gain.interval.low > 0
    assert not found.safe
    assert "breaks the guardrail on 'complaints'" in found.conclusion()
    assert "complaints may rise by at most 0.1: broken" in str(found)
    plain = json.loads(json.dumps(pickle.loads(pickle.dumps(found)).to_dict(), allow_nan=False))
    assert (plain["safe"], plain["by"], [*plain["groups"]]) == (False, "area", ["n", "s"])

    held = opegym.improve(log, guardrails={"complaints": ("lower", 0.5)})
    assert held.safe
    assert "holds every guardrail" in held.conclusion()
    unsure = opegym.improve(log, guardrails={"visits": ("higher", 0)}, level=LEVEL)
    assert (unsure.safe, unsure.guardrails["visits"].status) == (False, "not shown")


def test_guardrails_are_what_compare_finds_on_the_held_out_episodes():
    log = opened(calls())
    found = opegym.improve(log, guardrails=OUTCOMES, method="wdr", folds=1)
    held_out = log[split_log(api.dataset(log), 1, 0).scored(log)]
    compared = opegym.compare(
        held_out, {"it": found.policy}, guardrails=OUTCOMES, method="wdr", learned=False, folds=1
    )
    for name, result in found.guardrails.items():
        theirs = compared.guardrails[name]["it"].difference
        assert result.difference.interval == pytest.approx(theirs.interval)
        assert result.difference.level == theirs.level


def test_another_outcome_is_learned_and_the_reward_guarded(folder):
    log, guardrails = opened(calls(), folder), {"reward": ("higher", 0)}
    found = opegym.improve(
        log, outcome="complaints", minimize=True, guardrails=guardrails, level=LEVEL
    )
    assert found.policy.act(["n"]).tolist() == ["none"]
    assert 0.25 in found.gain.interval
    calls_south = found.policy.action_probabilities(["s"])["call"].item()
    assert -calls_south / 2 in found.guardrails["reward"].difference.interval


@pytest.mark.slow
@pytest.mark.parametrize("dropout_model", [None, LogisticRegression()])
def test_those_who_stay_stand_in_for_those_who_leave(dropout_model, folder):
    table = calls(steps=2).assign(terminated=np.arange(ROWS) % 2 == 1)
    leaves = (np.random.default_rng(1).random(ROWS) < 0.4) & (table["area"] == "n")
    log = opened(table[~(leaves & table["terminated"])], folder, horizon=2)
    found = opegym.improve(log, dropout_model=dropout_model, level=LEVEL)
    assert found.safe
    assert 1 in found.estimate.interval
    assert 1 in found.gain.interval


@pytest.mark.slow
@pytest.mark.parametrize("depth", [None, 1])
@pytest.mark.parametrize(
    "own",
    [
        {"propensity_model": LogisticRegression(), "q_model": LinearRegression()},
        {"propensity_model": {"call": "chance"}, "q_model": {"call": "lift", "none": "nothing"}},
    ],
)
def test_a_users_own_models_score_the_policy(own, depth, folder):
    table = calls().drop(columns="propensity").assign(chance=0.5, nothing=0.0)
    log = opened(table.assign(lift=np.where(table["area"] == "n", 1.0, -1.0)), folder)
    found = opegym.improve(log, depth=depth, method="dr", level=LEVEL, **own)
    assert found.safe
    assert 0.5 in found.gain.interval
    assert "unused-option" not in [warning.code for warning in found.gain.warnings]


class Weighting(opegym.Estimator):
    premises = (opegym.Premise.KNOWN_PROPENSITIES, opegym.Premise.OVERLAP)

    def estimate(self, data, nuisances):
        return data.mean(lambda batch: nuisances.ratio(batch) * batch.log.reward)


@pytest.mark.slow
def test_a_users_estimator_scores_everything(folder):
    log, asked = opened(calls(), folder), {"depth": 1, "by": "area", "guardrails": OUTCOMES}
    ours, theirs = (opegym.improve(log, method=x, **asked) for x in (Weighting(), "is"))

    def values(found):
        others = [*found.groups.values(), *found.guardrails.values()]
        return [found.estimate, *(each.value for each in others)]

    assert {(x.method, x.verdict) for x in values(ours)} == {("Weighting", "supported")}
    assert [x.value for x in values(ours)] == pytest.approx([x.value for x in values(theirs)])


def test_shards_are_learned_from_by_a_subsample_and_scored_in_full(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "MOST_STEPS", 600)
    table = calls()
    log = opened(table, tmp_path)
    found = opegym.improve(log, method="is", budget={"call": 0.7})
    whole = opegym.read_log(table, observation="area")[:]
    scored = table[split_log(api.dataset(log), 1, 0).scored(whole)]
    agrees = found.policy.act(scored) == scored["action"]
    assert found.estimate.value == pytest.approx((2 * agrees * scored["reward"]).mean())
    assert found.learned_on < 700 < found.scored_on == len(scored)
    assert f"{(scored['area'] == 'n').mean():.1%} get 'call'" in found.explanation


@pytest.mark.parametrize("ordered", [True, False])
def test_no_unit_of_the_shards_is_on_both_sides(ordered, tmp_path):
    table = calls().assign(user=np.arange(ROWS) // 7)
    table["action"] = np.where(np.random.default_rng(0).random(ROWS) < table.index / ROWS, "a", "b")
    log = opened(table.drop(columns="propensity"), tmp_path, unit="user", ordered=ordered)
    data = api.dataset(log)
    split = split_log(data, 1, 0)
    sides = (functools.partial(split.teaches, 0), split.scored)
    learning, scoring = (set(side(data, keep).subsample.log.unit) for keep in sides)
    assert (split.by_time, max(learning) < min(scoring)) == (ordered, ordered)
    assert (learning & scoring, learning | scoring) == (set(), set(table["user"]))


def test_a_learners_shards_give_what_its_log_does(tmp_path):
    log = opegym.collect(gym.make("Nonstationary-MDP-v0"), opegym.UCBVI(), 400, seed=0)
    for shard in range(4):
        log[100 * shard : 100 * (shard + 1)].save(tmp_path / f"{shard}.parquet")
    ours, theirs = (opegym.improve(x) for x in (ShardedLog(tmp_path, rows_in_part=1000), log))
    assert str(ours.policy) == str(theirs.policy)
    assert ours.gain.interval == pytest.approx(theirs.gain.interval)


def test_the_command_takes_groups_guardrails_and_shards(cli, tmp_path):
    calls().to_parquet(tmp_path / "part-0.parquet")
    flags = ("--by", "area", "--guardrail", "complaints:lower:0.1", "--workers", 1, "--json")
    found = json.loads(cli("improve", tmp_path, "--observation", "area", *flags).out)
    assert (found["safe"], found["guardrails"]["complaints"]["status"]) == (False, "broken")
    assert [*found["groups"]] == ["n", "s"]


def test_type_hints_resolve():
    policy = typing.get_type_hints(opegym.load_policy)["return"]
    methods = [policy.act, policy.action_probabilities, policy.to_pandas, policy.save]
    assert all(
        map(typing.get_type_hints, [opegym.improve, Improvement, ScoredRule, policy, *methods])
    )


def test_shards_with_too_few_units_to_split_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "MOST_STEPS", 600)
    log = opened(calls().assign(user=np.arange(ROWS) % 2), tmp_path, unit="user")

    def is_refused(seed):
        try:
            return not opegym.improve(log, seed=seed).scored_on
        except opegym.OpegymError as refusal:
            return "too few units" in str(refusal) or pytest.fail(str(refusal))

    assert any(map(is_refused, range(6)))


@pytest.mark.slow
@pytest.mark.parametrize("declared", ["unit", "weight", "pending", "shards"])
def test_a_confounded_log_gets_a_controller_and_its_true_value(declared, tmp_path, monkeypatch):
    env, rng = gym.make("Maintenance-POMDP-v0", horizon=6), np.random.default_rng(0)
    table = opegym.collect(env, "expert", 3000, seed=0).to_pandas()
    table = table[["episode", "observation", "action", "reward"]]
    table = table.assign(user=table["episode"] // 3, stands_for=1 + table["episode"] % 2)
    if declared == "pending":
        table["reward"] = table["reward"].mask(rng.random(len(table)) < 0.05)
    given = {"unit": "user", "weight": "stands_for", "pending": True}
    if declared == "shards":
        monkeypatch.setattr(shards, "MOST_STEPS", 7000)
        table.to_parquet(tmp_path / "part-0.parquet")
        log = ShardedLog(tmp_path, rows_in_part=5000, horizon=6)
    else:
        log = opegym.read_log(table, horizon=6, **{declared: given[declared]})
    found = opegym.improve(log, level=LEVEL)
    assert (found.route, found.estimate.verdict) == ("hidden-state", "supported")
    assert opegym.true_value(env, found.policy) in found.estimate.interval


@pytest.mark.slow
@pytest.mark.parametrize("declared", ["unit", "weight", "pending"])
def test_a_table_over_several_steps_honours_each_declaration(declared, folder, monkeypatch):
    monkeypatch.setattr(shards, "MOST_STEPS", 1000)
    table, given = calls(steps=2), {"unit": "user", "weight": "stands_for", "pending": True}
    if declared == "pending":
        late = np.random.default_rng(1).random(ROWS) < 0.3 * (table["area"] == "n")
        table["reward"] = table["reward"].mask(late)
    found = opegym.improve(opened(table, folder, **{declared: given[declared]}), level=LEVEL)
    assert (found.route, found.safe) == ("table", True)
    assert (1.5 if declared == "weight" else 1) in found.estimate.interval
    assert 1 in found.gain.interval
