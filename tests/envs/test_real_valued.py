"""What is particular to each environment with real-valued observations."""

import gymnasium as gym
import numpy as np
import pytest
from scipy import stats

import opegym
from support import assert_mean_near, maintenance


@pytest.mark.parametrize("policy", ["fix-if-hot", "expert"])
def test_a_threshold_on_the_sensor_is_worth_what_the_tables_say(policy):
    shared, hot = {"fix_success": 0.7, "break_probability": 0.2}, stats.norm.cdf(1.25)
    tables = maintenance(hot_if_working=1 - hot, hot_if_broken=hot, **shared)
    value = opegym.true_value(gym.make("Maintenance-Sensors-v0", **shared), policy, episodes=50_000)
    assert value == pytest.approx(opegym.true_value(tables, policy), abs=4 * value.standard_error)


@pytest.mark.parametrize("lead_time", [0, 3])
def test_an_order_joins_the_stock_after_the_lead_time(lead_time):
    env = gym.make("Inventory-LeadTime-v0", lead_time=lead_time)
    stocks = []
    for order in (0, 2):
        env.reset(seed=0)
        stocks.append([env.step(action)[0][0] for action in [order, 0, 0, 0]])
    assert np.flatnonzero(np.subtract(*stocks))[0] == lead_time


def test_drop_outs_are_censored_however_the_log_is_made(tmp_path):
    env, shares = gym.make("Treatment-Dropout-v0"), []
    stepped = gym.wrappers.RecordEpisodeStatistics(env)
    vector = gym.wrappers.vector.RecordEpisodeStatistics(gym.make_vec("Treatment-Dropout-v0", 32))
    for runner, episodes in ((env, 20_000), (stepped, 300), (vector, 1000)):
        log = opegym.collect(runner, "clinician", episodes, seed=0)
        assert (log.dropped_out == log.truncated).all()
        assert (log.truncated != log.terminated).all()
        shares.append(log.dropped_out.mean())
        assert_mean_near(log.dropped_out, shares[0])
    log.save(tmp_path / "log.parquet")
    assert opegym.read_log(tmp_path / "log.parquet").dropped_out.mean() == shares[-1] > 0.2


def test_truth_and_estimate_are_the_value_had_nobody_dropped_out():
    env = gym.make("Treatment-Dropout-v0")
    truth = opegym.true_value(env, "clinician", episodes=20_000)
    stays = gym.make("Treatment-Dropout-v0", dropout=0)
    assert truth == opegym.true_value(stays, "clinician", episodes=20_000)
    log = opegym.collect(env, "clinician", 400, seed=0)
    estimate = opegym.evaluate(log, "clinician")
    assert truth in estimate.interval
    assert log.returns().mean() < estimate.interval.low


@pytest.mark.slow
def test_a_training_log_knows_its_drop_outs():
    sb3, callback = pytest.importorskip("stable_baselines3"), opegym.RecordCallback()
    env = gym.make("Treatment-Dropout-v0", dropout=0.5)
    sb3.A2C("MlpPolicy", env, seed=0).learn(20, callback=callback)
    assert callback.log.dropped_out[callback.log.truncated].all()
    assert callback.log.truncated.any()
