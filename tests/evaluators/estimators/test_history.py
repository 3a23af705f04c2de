"""Logs in which the past matters, and a short summary of it makes up the state."""

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import opegym
from opegym_evaluators.estimators.drl import DRL
from opegym_evaluators.estimators.recalling import Recalling
from support import codes


def stock(episodes, seed, choose):
    """Orders arrive two days later, and the log shows only the stock."""
    rng = np.random.default_rng(seed)
    held, coming, days = (
        rng.integers(6, size=episodes),
        list(2 * rng.integers(3, size=(2, episodes))),
        [],
    )
    for step in range(20):
        action = choose(held, rng)
        coming.append(2 * action)
        available = np.minimum(10, held + coming.pop(0))
        sold = np.minimum(available, rng.poisson(2.4, episodes))
        reward = 4.0 * sold - 2 * action - 0.1 * (available - sold)
        row = {"episode": range(episodes), "step": step, "stock": held, "action": action}
        days.append(pd.DataFrame(row).assign(reward=reward))
        held = available - sold
    return pd.concat(days, ignore_index=True)


def visits(people, seed, always=None):
    """A drug lowers a marker, and its harm adds up unseen until the final outcome."""
    rng = np.random.default_rng(seed)
    (marker, doses), rows = (rng.normal(size=people), 0), []
    for step in range(10):
        drug = 1 * (rng.random(people) < (expit(0.8 * marker) if always is None else always))
        row = {"episode": range(people), "step": step, "marker": marker, "action": drug}
        doses, marker = (
            doses + drug,
            0.6 * marker - 0.4 * drug + 0.2 + 0.6 * rng.normal(size=people),
        )
        rows.append(
            pd.DataFrame(row).assign(
                reward=(rng.normal(size=people) - marker - 0.2 * doses) * (step == 9)
            )
        )
    return pd.concat(rows, ignore_index=True)


def mean_return(table):
    return table.reward.sum() / table.episode.nunique()


def at_random(held, rng):
    return rng.integers(3, size=len(held))


def assert_right(found, truth):
    assert found.verdict == "supported", found
    assert truth in found.interval


@pytest.mark.parametrize("rule", [lambda held: 0 * held, lambda held: 1 * (held < 4)])
def test_an_inventory_with_a_lead_time(rule):
    log = opegym.read_log(stock(1000, 0, at_random), observation="stock")
    found = opegym.evaluate(log, rule(np.arange(11)).tolist(), level=0.99)
    assert_right(found, mean_return(stock(40_000, 1, lambda held, _: rule(held))))
    assert found.diagnostics["history"] == {"action": 2}
    assert "history={'action': 2}" in found.explanation


@pytest.mark.slow
def test_a_dose_whose_harm_adds_up():
    log = opegym.read_log(visits(3000, 0), observation="marker")
    found = opegym.compare(log, {"always": 1, "never": 0}, level=0.99)
    for name, always in (("always", 1), ("never", 0)):
        assert_right(found.estimates[name], mean_return(visits(100_000, 1, always)))
        assert found.estimates[name].diagnostics["history"] == {"action": "total"}
    assert found.estimates["never"].value > found.estimates["always"].value


def test_a_harm_too_faint_to_find_is_allowed_for_with_one_final_outcome():
    found = opegym.evaluate(opegym.read_log(visits(300, 0), observation="marker"), [0.3, 0.7])
    assert found.diagnostics["history"] == {"action": "total"}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_no_summary_of_the_past_stands_in_for_a_lasting_trait(seed):
    """People differ in how the drug moves their marker."""
    rng = np.random.default_rng(seed)
    (marker, trait), rows = rng.normal(size=(2, 1000)), []
    for step in range(15):
        drug = 1 * (rng.random(1000) < expit(marker))
        row = {"episode": range(1000), "step": step, "marker": marker, "action": drug}
        rows.append(pd.DataFrame(row).assign(reward=rng.normal(size=1000) - marker))
        marker = 0.6 * marker - (0.5 + 0.3 * trait) * drug + 0.6 * rng.normal(size=1000)
    log = opegym.read_log(pd.concat(rows), observation="marker")
    found = opegym.evaluate(log, lambda rows: 1 * (rows["marker"] > -0.3), method=Recalling(DRL))
    assert found.verdict == "doubtful"


@pytest.mark.slow
def test_a_key_that_opens_a_door_nine_steps_later():
    action = np.random.default_rng(0).integers(2, size=(1000, 10))
    reward = np.zeros((1000, 10))
    reward[:, 0], reward[:, 9] = -action[:, 0], 10 * action[:, 0]
    episode, place = np.indices(action.shape).reshape(2, -1)
    table = {
        "episode": episode,
        "observation": place,
        "action": action.ravel(),
        "reward": reward.ravel(),
    }
    found = opegym.compare(opegym.read_log(table), {"take": 1, "skip": 0})
    assert_right(found.estimates["take"], 9)
    assert_right(found.estimates["skip"], 0)
    assert found.deploy == "take"


def test_history_by_hand_is_that_of_lagged_columns():
    table = stock(600, 0, at_random)
    before = table.groupby("episode").action
    lagged = table.assign(one=before.shift(1, fill_value=0), two=before.shift(2, fill_value=0))
    log = opegym.read_log(
        lagged.assign(begun=table.step.clip(upper=2)), observation=["stock", "one", "two", "begun"]
    )
    theirs = opegym.evaluate(log, 1, method="model")
    ours = opegym.evaluate(
        opegym.read_log(table, observation="stock"), 1, method="model", history={"Action": 2}
    )
    assert (ours.value, *ours.interval) == pytest.approx((theirs.value, *theirs.interval))
    assert "'Action' at the 2 steps before" in ours.assumptions[0]


@pytest.mark.slow
def test_no_history_is_added_if_none_is_asked_for():
    log = opegym.read_log(visits(3000, 0), observation="marker")
    found = opegym.evaluate(log, 1, history=0)
    assert found.verdict == "doubtful"
    assert "hidden-state" in codes(found)
    assert found.diagnostics["past_that_matters"] == {"action": "total"}


def test_a_target_sees_only_its_own_observation():
    seen = set()

    def target(observation):
        seen.add(np.shape(observation))
        return [0.5, 0.5]

    log = opegym.collect(gym.make("CartPole-v1", max_episode_steps=5), "uniform", 100, seed=0)
    found = opegym.evaluate(log, target, method="wpdis", history=2)
    assert found.value == pytest.approx(log.returns().mean())
    assert seen == {(4,)}


@pytest.mark.parametrize(
    ("history", "message"),
    [({"markr": 1}, "marker"), (-1, "history"), ({"marker": "sum"}, "'total'"), ("all", "history")],
)
def test_a_bad_history_is_refused(history, message):
    with pytest.raises(opegym.OpegymError, match=message):
        opegym.evaluate(opegym.read_log(visits(50, 0), observation="marker"), 1, history=history)
