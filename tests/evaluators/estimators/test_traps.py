"""Mistakes that are easy to make in these estimators."""

import dataclasses
import json
import tracemalloc

import gymnasium as gym
import numpy as np
import pytest

import opegym
from support import codes, log_of, maintenance, public_data, random_mdp

METHODS = ["is", "pdis", "wis", "wpdis", "model", "dr", "wdr"]
WEIGHTED = METHODS[:4]


@pytest.fixture(scope="module")
def lake():
    env = gym.make("FrozenLake-v1")
    return opegym.collect(env, "uniform", 2000, seed=0), opegym.true_value(env, "uniform")


@pytest.mark.parametrize("method", METHODS)
def test_the_terminal_steps_reward_counts(lake, method):
    estimate = opegym.evaluate(lake[0], "uniform", method=method)
    assert estimate.value > 0.005
    assert lake[1] in estimate.interval


@pytest.mark.parametrize("method", WEIGHTED)
def test_long_episodes_neither_underflow_nor_overflow(method):
    log = opegym.collect(maintenance(horizon=3000), "uniform", 30, seed=0)
    assert opegym.evaluate(log, "uniform", method=method).value == pytest.approx(
        log.returns().mean()
    )
    far = opegym.evaluate(log, [0.01, 0.99], method=method)
    assert far.verdict == "doubtful"
    assert np.isfinite([far.value, *far.interval]).all()


def test_exploding_weights_never_give_an_impossible_return():
    rng = np.random.default_rng(0)
    episodes = [[(0, int(a), 1.0, 0.5) for a in rng.random(200) < 0.5] for _ in range(49)]
    log = log_of([*episodes, [(0, 1, 1.0, 0.5)] * 200])
    for method in ("is", "pdis"):
        estimate = opegym.evaluate(log, [0.2, 0.8], method=method)
        assert (estimate.verdict, estimate.value) == ("doubtful", 200)
        assert estimate.diagnostics["formula_value"] > 1e6


@pytest.mark.parametrize("method", WEIGHTED)
def test_one_long_episode_costs_only_its_steps(method):
    log = log_of(
        [[(0, 0, 1.0, 0.5)], [(0, 1, 0.0, 0.5)]] * 1000
        + [[(0, t % 2, 0.0, 0.5) for t in range(10_000)]]
    )
    opegym.evaluate(log[:100], "uniform", method=method)
    tracemalloc.start()
    value = opegym.evaluate(log, "uniform", method=method).value
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert value == pytest.approx(1000 / 2001, rel=0.01)
    assert peak < 2001 * 10_000 * 8 / 10


def test_the_interval_is_two_sided_and_shrinks():
    rewards = np.random.default_rng(0).normal(size=4000)
    log = log_of([[(0, 0, reward, 1.0)] for reward in rewards])
    wide, narrow = (opegym.evaluate(part, [1], method="is").interval for part in (log[:1000], log))
    assert narrow.width == pytest.approx(2 * 1.96 * rewards.std() / np.sqrt(4000), rel=0.01)
    assert wide.width == pytest.approx(2 * narrow.width, rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["wis", "wpdis", "model"])
def test_the_bootstrap_renormalises(method):
    log = opegym.collect(random_mdp(np.random.default_rng(0), ends=False), "uniform", 800, seed=0)
    log = dataclasses.replace(log, reward=log.reward + 50)
    plain, resampled = (
        opegym.evaluate(log, [0.3, 0.7], method=method, interval=kind).interval
        for kind in ("influence", "bootstrap")
    )
    assert resampled.width == pytest.approx(plain.width, rel=0.2)


def test_the_logged_actions_probability_is_used():
    log = log_of([[(0, 0, 1.0, 0.5)], [(0, 1, 0.0, 0.5)]] * 20)
    assert opegym.evaluate(log, [0.9, 0.1], method="is").value == pytest.approx(0.9)
    with pytest.raises(opegym.OpegymError, match="log-probabilities"):
        log_of([[(0, 0, 1.0, -0.69)]])


def test_unvisited_cells_back_off_are_reported_and_widen_the_interval():
    log = log_of([[(0, a, 10.0 + a, 0.5)] for a in (0, 1)] * 500, actions=3, reward_range=(0, 20))
    estimate = opegym.evaluate(log, [0.48, 0.48, 0.04], method="model")
    assert estimate.value == pytest.approx(10.5)
    assert estimate.diagnostics["unvisited_mass"] == pytest.approx(0.04)
    assert all(0.96 * 10.5 + 0.04 * hidden in estimate.interval for hidden in (0, 20))
    assert opegym.evaluate(
        log, [0.48, 0.48, 0.04], method="model", unvisited="zero"
    ).value == pytest.approx(10.08)


def test_loops_that_never_end_are_reported():
    log = log_of(
        [[(0, 0, 1.0, 0.5)] * (n % 7) + [(0, 1, 0.0, 0.5)] for n in range(60)]
        + [[(0, 0, 1.0, 0.5)] * 9 + [(0, 1, 0.0, 0.5)]]
    )
    assert "endless-episodes" in codes(opegym.evaluate(log, 0, method="model", pool=True))
    assert opegym.evaluate(log, 0, method="model", pool=True, gamma=0.5).value == pytest.approx(2)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("reward", [0.0, 1.0])
def test_no_interval_has_zero_width(method, reward):
    same = log_of([[(0, a, reward, 0.5)] for a in (0, 1)] * 50)
    estimate = opegym.evaluate(same, "uniform", method=method)
    assert estimate.interval.width > 0
    assert estimate.verdict == "doubtful"
    assert (
        0
        < opegym.evaluate(same, "uniform", method=method, reward_range=(0, 1)).interval.width
        < 0.1
    )
    never = log_of([[(0, 0, float(n % 2), 1.0)] for n in range(100)], actions=2)
    estimate = opegym.evaluate(never, 1, method=method, reward_range=(0, 1))
    assert (estimate.verdict, estimate.interval) == ("unidentified", (0, 1))
    assert json.loads(json.dumps(estimate.to_dict(), allow_nan=False))["value"] is None


@pytest.mark.parametrize("flag", ["terminated", "truncated"])
def test_an_ending_at_the_horizon_is_the_clock(flag):
    env = maintenance(hot_if_working=0, hot_if_broken=1)
    frame = opegym.collect(env, "uniform", 5000, seed=0).to_pandas().drop(columns="truncated")
    log = opegym.read_log(frame.rename(columns={"terminated": flag}))
    estimate = opegym.evaluate(log, 0, method="model")
    assert estimate.diagnostics["pooled"]
    assert estimate.value == pytest.approx(-55.42, abs=2)


def test_unfinished_episodes_are_counted_and_never_taken_for_returns():
    frame = opegym.collect(maintenance(), "always-fix", 200, seed=0).to_pandas()
    log = opegym.read_log(frame[(frame.episode < 100) | (frame.step < 3)])
    recorded = dataclasses.replace(log, info=dataclasses.replace(log.info, from_table=False))
    left_out, dropped_out = (opegym.evaluate(x, [1], method="pdis") for x in (recorded, log))
    assert left_out.value == pytest.approx(frame[frame.episode < 100].reward.sum() / 100)
    assert left_out.diagnostics["unfinished_episodes"] == 100
    assert frame.reward.sum() / 200 in dropped_out.interval
    assert dropped_out.diagnostics["lost_share"] == 0.5


@pytest.mark.parametrize(
    ("name", "plain", "normalised", "size"),
    [("men", 0.00300863, 0.00318942, 655.7), ("women", 0.00743758, 0.00237305, 2.1)],
)
def test_open_bandit_logs(name, plain, normalised, size):
    path = public_data(f"open_bandit/thompson_{name}.csv")
    log = opegym.read_log(path, action="item_id", reward="click", propensity="propensity_score")
    estimate = opegym.evaluate(log, "uniform", method="is")
    assert estimate.value == pytest.approx(plain, abs=5e-9)
    assert opegym.evaluate(log, "uniform", method="wis").value == pytest.approx(
        normalised, abs=5e-9
    )
    assert estimate.diagnostics["effective_sample_size"] == pytest.approx(size, abs=0.05)
    assert name == "men" or estimate.verdict == "doubtful"
