"""Where the past matters, no model's value is supported, and weights give the right one if they can."""

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import opegym
from support import codes


def table_of(action, reward, **columns):
    """A table from arrays by (episode, step)."""
    episode, step = np.indices(action.shape)
    columns |= {"episode": episode, "step": step, "action": action, "reward": reward}
    return pd.DataFrame({k: np.broadcast_to(v, action.shape).ravel() for k, v in columns.items()})


def shop_log(lead_time, logger, episodes, seed):
    """Twenty days of stock, orders and profit. An order of 2 or 4 items arrives after the lead time."""
    rng = np.random.default_rng(seed)
    stock, rows = rng.integers(6, size=episodes), []
    on_the_way = list(2 * rng.integers(3, size=(lead_time, episodes)))
    for _ in range(20):
        order = (logger[stock].cumsum(axis=1) < rng.random((episodes, 1))).sum(axis=1)
        on_the_way.append(2 * order)
        available = np.minimum(stock + on_the_way.pop(0), 10)
        sold = np.minimum(available, rng.poisson(2.4, episodes))
        rows.append((stock, order, 4 * sold - 2 * order - 0.1 * (available - sold)))
        stock = available - sold
    stock, order, profit = (np.transpose(x) for x in zip(*rows, strict=True))
    table = table_of(order, profit, observation=stock, propensity=logger[stock, order])
    return opegym.read_log(table)


AT_RANDOM = np.full((11, 3), 1 / 3)
WHEN_LOW = np.repeat([[0.1, 0.2, 0.7], [0.2, 0.6, 0.2], [0.7, 0.2, 0.1]], [2, 3, 6], axis=0)


@pytest.mark.parametrize(("lead_time", "logger"), [(2, AT_RANDOM), (4, WHEN_LOW), (7, AT_RANDOM)])
def test_orders_that_arrive_late_are_recalled_or_doubted_and_the_message_says_how_late(
    lead_time, logger
):
    log = shop_log(lead_time, logger, 500, seed=0)
    truth = shop_log(lead_time, np.eye(3)[[0] * 11], 5000, seed=1).returns().mean()
    found, modelled = opegym.evaluate(log, 0), opegym.evaluate(log, 0, method="model")
    assert modelled.verdict == "doubtful"
    assert found.verdict == ("supported" if lead_time == 2 else "doubtful")
    assert found.verdict == "doubtful" or truth in found.interval
    assert truth not in modelled.interval
    assert f"the action {lead_time if lead_time < 5 else '5 to 8'} steps before" in str(modelled)


def test_orders_that_arrive_at_once_get_the_right_value():
    truth = shop_log(0, np.eye(3)[[0] * 11], 20_000, seed=1).returns().mean()
    found = opegym.evaluate(shop_log(0, AT_RANDOM, 500, seed=0), 0)
    assert found.verdict == "supported"
    assert truth in found.interval


def test_hidden_states_that_do_not_carry_the_orders_in_transit_are_doubted():
    found = opegym.evaluate(shop_log(4, WHEN_LOW, 500, seed=0), 0, method="latent", hidden_states=2)
    assert (found.verdict, "hidden-state" in codes(found)) == ("doubtful", True)


def test_a_policy_that_is_planned_without_the_orders_in_transit_is_not_safe():
    assert not opegym.improve(shop_log(2, AT_RANDOM, 1000, seed=0), route="table").safe


@pytest.mark.slow
@pytest.mark.parametrize("effect", [0.15, 0.5])
def test_a_short_trial_whose_first_treatment_pays_at_the_end_gets_the_right_value(effect):
    results = []
    for seed in range(30):
        rng = np.random.default_rng(seed)
        action, seen = rng.integers(2, size=(2, 1000, 3))
        reward = np.outer(effect * action[:, 0] + rng.normal(size=1000), [0, 0, 1])
        log = opegym.read_log(table_of(action, reward, observation=seen, propensity=0.5))
        results.append(opegym.evaluate(log, 1))
    assert sum(e.verdict == "supported" and effect in e.interval for e in results) >= 26
    assert np.mean([e.value for e in results]) == pytest.approx(effect, abs=0.05)


@pytest.mark.slow
def test_a_key_that_opens_a_door_nine_steps_later_is_not_called_worthless():
    action = np.random.default_rng(0).integers(2, size=(1000, 10))
    reward = np.outer(action[:, 0], [-1, *[0] * 8, 10])
    log = opegym.read_log(table_of(action, reward, observation=np.arange(10), propensity=0.5))
    ranked = opegym.compare(log, {"take": 1, "skip": 0})
    assert ranked.deploy != "skip"
    for name, truth in (("take", 9), ("skip", 0)):
        assert (
            ranked.estimates[name].verdict != "supported"
            or truth in ranked.estimates[name].interval
        )


def visits(harm, seed, patients=1000):
    """Ten visits with a marker. The one outcome, at the end, falls by `harm` for every dose."""
    rng, rows = np.random.default_rng(seed), []
    marker = rng.normal(size=patients)
    for _ in range(10):
        rows.append((marker, 1 * (rng.random(patients) < expit(0.8 * marker))))
        marker = 0.6 * marker - 0.4 * rows[-1][1] + 0.2 + 0.6 * rng.normal(size=patients)
    seen, dose = (np.transpose(x) for x in zip(*rows, strict=True))
    outcome = rng.normal(size=patients) - marker - harm * dose.sum(axis=1)
    table = table_of(dose, np.outer(outcome, np.arange(10) == 9), marker=seen)
    return opegym.read_log(table, observation="marker", horizon=10)


@pytest.mark.slow
@pytest.mark.parametrize(("harm", "outcome"), [(0, "passed"), (0.25, "failed")])
def test_with_features_a_harm_that_adds_up_is_found(harm, outcome):
    for seed in range(3):
        checks = opegym.evaluate(visits(harm, seed), 1, method="fqe").checks
        assert {x.name: x.outcome for x in checks}["hidden-state"] == outcome


def test_a_logger_that_acts_on_what_it_saw_two_steps_before_is_found_out():
    rng = np.random.default_rng(0)
    seen = rng.integers(2, size=(3000, 3))
    action = 1 * (rng.random(seen.shape) < 0.5 + np.outer(0.6 * seen[:, 0] - 0.3, [0, 0, 1]))
    reward = np.outer(seen[:, 0] + rng.normal(size=3000), [0, 0, 1])
    log = opegym.read_log(table_of(action, reward, observation=seen))
    assert "logger-remembers" in codes(opegym.evaluate(log, 1, method="wdr"))


def test_copies_within_a_declared_unit_are_no_sign_of_a_past():
    log = opegym.collect(gym.make("Nonstationary-MDP-v0"), "uniform", 1000, seed=0)
    table = log.to_pandas()[["episode", "step", "observation", "action", "reward"]]
    copies = [
        table.assign(person=table.episode, episode=table.episode + 1000 * k) for k in range(3)
    ]
    found = opegym.evaluate(opegym.read_log(pd.concat(copies), unit="person"), 1, method="model")
    assert {x.name: x.outcome for x in found.checks}["hidden-state"] == "passed"
