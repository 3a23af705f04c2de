import dataclasses
import json

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest

import opegym
from opegym import OpegymError
from opegym_core.files.learned import to_plain
from opegym_evaluators.data import Batch
from opegym_evaluators.improve.scoring import faults_of
from opegym_evaluators.improve.splitting import split_log
from opegym_evaluators.improve.tables import plan_in_tables
from opegym_evaluators.nuisance.counted import homogeneity_p
from opegym_evaluators.options import Options
from opegym_evaluators.premises.hidden_state import check_hidden_state

OFFERS, BEST = np.array(["call", "mail", "none"]), {"big": "call", "new": "mail", "old": "none"}


def offers(rows=1500, seed=0, effect=1.0):
    """Each segment has one offer that earns `effect`, so the best policy gains 2/3 of that."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"segment": rng.choice(list(BEST), rows)})
    table["offer"], table["propensity"] = rng.choice(OFFERS, rows), 1 / 3
    is_best = table["offer"] == table["segment"].map(BEST)
    return table.assign(reward=effect * is_best + rng.normal(size=rows))


def read(table, **declared):
    return opegym.read_log(table, observation="segment", action="offer", **declared)


def choices(policy, **keywords):
    return dict(zip(BEST, policy.act({"segment": list(BEST)}, **keywords), strict=True))


@pytest.fixture(scope="module")
def found():
    return opegym.improve(read(offers()))


def test_finds_the_best_offers_and_their_gain(found):
    assert (found.route, found.safe, choices(found.policy)) == ("table", True, BEST)
    assert 1 in found.estimate.interval
    assert 2 / 3 in found.gain.interval
    assert (found.learned_on, found.scored_on) == (1500, 1500)
    assert "safe to deploy" in found.conclusion()
    plain = json.loads(json.dumps(found.to_dict(), allow_nan=False))
    assert plain["policy"]["rows"][0] == ["big", "call", 1, "learned"]


def test_minimizing_a_cost_gives_the_same_policy_and_gain(found):
    table = offers()
    log = read(table.assign(cost=-table["reward"], reward=0.0))
    mirrored = opegym.improve(log, outcome="cost", minimize=True)
    assert choices(mirrored.policy) == BEST
    assert mirrored.gain.interval == pytest.approx(found.gain.interval)


@pytest.mark.slow
def test_noise_shows_no_gain_and_the_interval_covers_zero():
    results = [opegym.improve(read(offers(600, seed, effect=0))) for seed in range(40)]
    assert sum(0 in result.gain.interval for result in results) >= 35
    assert sum(result.safe for result in results) <= 3
    unsafe = next(result for result in results if not result.safe)
    assert str(unsafe).startswith("Nothing is shown to beat the logger")


def test_with_one_fold_the_scored_rewards_do_not_choose_the_policy_nor_the_others_score_it():
    log = read(offers())
    is_scored = split_log(Batch(log), 1, 0).scored(log)
    found, flipped, doubled = (
        opegym.improve(dataclasses.replace(log, reward=log.reward * factor), folds=1)
        for factor in (1, 1 - 2 * is_scored, 2 - is_scored)
    )
    assert (found.learned_on, found.scored_on) == (750, 750)
    assert to_plain(flipped.policy) == to_plain(found.policy)
    assert flipped.gain.value == pytest.approx(-found.gain.value)
    assert "is worse" in flipped.conclusion()
    assert doubled.gain.value == pytest.approx(found.gain.value)


@pytest.mark.parametrize("shown", [0, "mail"])
def test_the_gain_and_guardrails_are_against_the_baseline(found, shown):
    table = offers().assign(cost=lambda x: 1.0 * (x["offer"] == "call") + np.arange(1500) % 2)
    baseline = shown or (lambda rows: np.where(rows["segment"] == "big", "call", "mail"))
    limits = {"guardrails": {"cost": ("lower", 0.2)}, "by": "segment", "level": 0.99}
    result = opegym.improve(read(table), baseline=baseline, **limits)
    assert (2 / 3 if shown else 1 / 3) in result.gain.interval
    assert result.groups["new"].gain.value == pytest.approx(0)
    assert result.guardrails["cost"].status == ("broken" if shown else "held")
    assert "beats the baseline" in result.conclusion()


def test_a_learner_is_scored_on_its_later_episodes_and_against_them():
    env = gym.make("Nonstationary-MDP-v0")
    log = opegym.collect(env, opegym.UCBVI(), 600, seed=0)
    result = opegym.improve(log)
    assert result.estimate.method == "adaptive"
    assert result.estimate.value - result.gain.value == pytest.approx(log[300:].returns().mean())
    assert opegym.true_value(env, result.policy) in result.estimate.interval


@pytest.mark.parametrize("gamma", [1.0, 0.5])
def test_planning_reaches_the_optimum_of_value_iteration(gamma):
    # Waiting in the first state pays a little now, and walking to the last pays more later.
    transitions = np.zeros((3, 2, 3))
    transitions[:, 0, 0] = transitions[[0, 1, 2], 1, [1, 2, 2]] = 0.9
    transitions[:, :, 1] += 0.1
    rewards, best = np.array([[0.4, 0], [0, 0], [0, 1.0]]), np.zeros(3)
    for _ in range(6):
        best = (rewards + gamma * transitions @ best).max(axis=1)
    model = opegym.TabularModel(
        start=[1, 0, 0], transitions=transitions, rewards=rewards, horizon=6
    )
    env = gym.make("Tabular-v0", model=model)
    policy = opegym.improve(opegym.collect(env, "uniform", 3000, seed=0), gamma=gamma).policy
    assert opegym.true_value(env, policy, gamma=gamma) == pytest.approx(best[0], rel=0.01)


@pytest.mark.parametrize(("p_value", "by_step"), [(1e-3, False), (1e-6, True)])
def test_thin_counts_are_split_by_step_only_if_the_steps_clearly_differ(p_value, by_step):
    env = gym.make("FrozenLake-v1", is_slippery=False)
    data = Batch(opegym.collect(env, "uniform", 600, seed=0))
    data.cache[homogeneity_p,] = p_value
    policy = plan_in_tables(data, Options())
    assert policy.uses_step == by_step
    assert by_step or opegym.true_value(env, policy) == pytest.approx(1)


def test_a_lucky_rare_action_gets_no_more_than_the_loggers_share():
    table = offers().drop(columns="propensity")
    table.loc[:3, ["segment", "offer", "reward"]] = ["big", "gift", 50.0]
    policy = opegym.improve(read(table.sample(frac=1, random_state=0))).policy
    rule = policy.to_pandas().query("segment == 'big'").set_index("offer")
    assert 0 < rule.loc["gift", "probability"] < 0.03
    assert rule["basis"].to_dict() == {"call": "learned", "gift": "logger"}


def test_propensities_undo_what_the_logger_saw():
    # Mail is better by 1, but the logger calls those who would have earned 4 more anyway.
    rng = np.random.default_rng(0)
    keen = rng.random(4000) < 0.5
    calls = rng.random(4000) < np.where(keen, 0.8, 0.2)
    table = pd.DataFrame({"segment": "big", "offer": np.where(calls, "call", "mail")})
    table = table.assign(propensity=np.where(calls == keen, 0.8, 0.2), reward=4.0 * keen + ~calls)
    for route in ("auto", "table"):
        result = opegym.improve(read(table), route=route)
        assert result.safe
        assert result.policy.act(["big"]).tolist() == ["mail"]
        assert 0.5 in result.gain.interval


def test_naive_planning_on_a_confounded_log_is_not_called_safe_by_the_naive_model():
    log = opegym.collect(gym.make("Maintenance-POMDP-v0"), "expert", 1000, seed=0)
    result = opegym.improve(log, route="table", method="model")
    assert result.gain.verdict == "doubtful"
    assert "hidden-state" in {warning.code for warning in result.gain.warnings}


def test_a_fault_that_only_the_whole_log_shows_still_counts():
    log = opegym.collect(gym.make("Maintenance-POMDP-v0"), "expert", 400, seed=0)

    def only_the_whole_fails(episodes):
        whole = Batch(log[:episodes])
        alone = Batch(whole.log[split_log(whole, 1, 0).scored(whole.log)])
        return [check_hidden_state(x).outcome for x in (whole, alone)] == ["failed", "passed"]

    episodes = next(filter(only_the_whole_fails, range(20, 400, 10)))
    gain = opegym.improve(log[:episodes], route="table", method="model").gain
    assert "hidden-state" in {warning.code for warning in gain.warnings if warning.serious}


@pytest.mark.parametrize(("half_sees_it", "faults"), [(True, []), (False, ["poor-fit"])])
def test_confounding_that_only_the_whole_logs_fit_finds_still_counts(found, half_sees_it, faults):
    whole, half = (
        dataclasses.replace(found.estimate, diagnostics={"logger_sees_state": sees})
        for sees in (True, half_sees_it)
    )
    assert [check.name for check in faults_of(whole, half)] == faults


def test_masks_that_vary_are_obeyed():
    table, rng = offers(3000), np.random.default_rng(1)
    table = table.assign(call=rng.random(3000) < 0.6, mail=True, none=True)
    table = table[table["call"] | (table["offer"] != "call")]
    table = table.assign(propensity=1 / (2 + table["call"]))
    table = table.assign(reward=table["reward"] + 0.5 * (table["offer"] == "none"))
    result = opegym.improve(read(table, action_mask=list(OFFERS)))
    assert result.safe
    assert choices(result.policy, allowed=dict.fromkeys(OFFERS.tolist(), True)) == BEST
    no_calls = {"none": True, "mail": True, "call": False}
    assert choices(result.policy, allowed=no_calls) == BEST | {"big": "none"}


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"budget": {"call": 0.2}, "route": "table"}, "can honour budget"),
        ({"budget": {"call": 20}}, "budget of 'call'"),
        ({"budget": 0.2}, "largest share"),
        ({"depth": 99}, "depth"),
        ({"model": "forest"}, "scikit-learn"),
        ({"route": "tables"}, "route"),
        ({"method": "magic"}, "method"),
        ({"learned": True}, "takes no learned"),
        ({"guardrails": {"cost": ("lower", 0)}}, "outcome column"),
        ({"by": "offer"}, "the action"),
        ({"guardrail": {}}, "option"),
    ],
)
def test_bad_settings_are_refused(keywords, message):
    with pytest.raises(OpegymError, match=message):
        opegym.improve(read(offers(60)), **keywords)


def test_features_that_show_a_few_states_exactly_are_planned_on():
    rng, shape = np.random.default_rng(0), (400, 3)
    state, action = rng.integers(2, size=(2, *shape))
    for step in (1, 2):
        state[:, step] = state[:, step - 1] ^ (rng.random(shape[0]) < 0.2)
    columns = {"episode": np.indices(shape)[0], "gauge": rng.normal(state, 0.05), "action": action}
    columns["reward"] = rng.normal(action == state, 0.5)
    table = pd.DataFrame({name: values.ravel() for name, values in columns.items()})
    log = opegym.read_log(table, observation="gauge", horizon=3)
    assert check_hidden_state(Batch(log)).outcome == "passed"
    found = opegym.improve(log)
    assert (found.route, found.safe) == ("regime", True)
    assert 1.5 in found.gain.interval


def test_logs_that_no_route_suits_are_refused():
    cart = opegym.collect(gym.make("CartPole-v1"), "uniform", 20, seed=0)
    doses = opegym.collect(gym.make("Pendulum-v1", max_episode_steps=1), "uniform", 20, seed=0)
    with pytest.raises(OpegymError, match="can honour budget"):
        opegym.improve(cart, budget={0: 0.5})
    with pytest.raises(OpegymError, match="dose"):
        opegym.improve(doses)
    with pytest.raises(OpegymError, match="only one"):
        opegym.improve(read(offers(1)))


def test_an_option_that_nothing_reads_is_named():
    warnings = opegym.improve(read(offers()), hidden_states=2).gain.warnings
    assert [warning.code for warning in warnings] == ["unused-option"]
