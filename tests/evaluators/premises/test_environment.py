"""An environment that changes along the log is noticed, and a sorted file is not taken for one."""

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest

import opegym
from support import codes

BEST = np.array([1, 2, 1, 0, 1, 0, 1, 0, 2, 1, 1, 0, 0, 2, 2, 0])


class Curriculum(gym.Wrapper):
    """A lake whose ice has the next of these chances of a slip in each episode."""

    def __init__(self, slips):
        super().__init__(gym.make("FrozenLake-v1", is_slippery=False))
        self.slips = iter(slips)

    def reset(self, **keywords):
        self.slip = next(self.slips, 0.0)
        return self.env.reset(**keywords)

    def step(self, action):
        slips = self.np_random.random() < self.slip
        return self.env.step(int(self.np_random.integers(4)) if slips else action)


@pytest.mark.slow
@pytest.mark.parametrize(("first", "drifts"), [(0.0, True), (0.6, False)])
def test_a_curriculum_is_doubted_and_its_last_stage_alone_is_not(first, drifts):
    env, logger = Curriculum(np.linspace(first, 0.6, 1000)), 0.7 * np.eye(4)[BEST] + 0.075
    found = opegym.evaluate(opegym.collect(env, logger, 1000, seed=1), BEST, method="model")
    now = opegym.collect(Curriculum([0.6] * 3001), BEST, 3000, seed=9).returns().mean()
    assert ("reward-drift" in codes(found), found.verdict == "doubtful") == (drifts, drifts)
    assert abs(now - np.clip(now, *found.interval)) < 0.04
    assert any("environment that the log came from" in text for text in found.assumptions)


def offers(rows, effect, seed=0):
    """A randomised offer, whose effect is a function of how far through the log it comes."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"action": rng.integers(2, size=rows), "propensity": 0.5})
    return table.assign(
        reward=table.action * effect(np.linspace(0, 1, rows)) + rng.normal(size=rows)
    )


@pytest.mark.parametrize("rows", [4000, 30_000])
@pytest.mark.parametrize(
    "effect", [lambda t: 1 - t, lambda t: 0.7 * (t < 0.85), lambda t: 2.0 * (t < 0.15)]
)
def test_an_effect_that_wears_off_is_doubted(rows, effect):
    found = opegym.evaluate(opegym.read_log(offers(rows, effect)), 1)
    assert (found.verdict, codes(found)) == ("doubtful", {"reward-drift"})


def test_a_slight_drift_in_a_large_log_stays_supported_and_the_interval_reaches_the_latest_value():
    found = opegym.evaluate(opegym.read_log(offers(200_000, lambda t: 0.12 * t)), 1)
    assert found.verdict == "supported"
    assert 0.12 in found.interval


@pytest.mark.parametrize("rows", [10_000, 100_000])
def test_a_drift_that_moves_both_policies_cancels_in_their_difference(rows):
    table = offers(rows, np.ones_like)
    rising = table.assign(reward=table.reward + np.linspace(0, 0.17, rows))
    steady, drifting = (
        opegym.compare(opegym.read_log(x), {"a": 1, "b": 0}) for x in (table, rising)
    )
    assert drifting.estimates["a"].interval.width > 1.5 * steady.estimates["a"].interval.width
    ours, theirs = (x.difference("a", "b").interval for x in (drifting, steady))
    assert ours == pytest.approx(theirs, abs=0.1 * theirs.width)


@pytest.mark.slow
def test_a_steady_environment_is_seldom_doubted_or_widened():
    results = [
        opegym.evaluate(opegym.read_log(offers(1000, np.ones_like, s)), 1) for s in range(200)
    ]
    assert sum(e.verdict != "supported" for e in results) <= 2
    assert sum(e.interval.width > 5 * e.diagnostics["standard_error"] for e in results) <= 10


@pytest.mark.parametrize(
    ("by", "ordered"), [("action", None), ("action", False), ("reward", False), ("age", False)]
)
def test_a_sorted_trial_is_no_learner_and_no_drift(by, ordered):
    table = (
        offers(1000, np.ones_like).drop(columns="propensity").assign(age=np.arange(1000) % 50 + 0.5)
    )
    table["reward"] += table.age / 20
    plain = opegym.evaluate(opegym.read_log(table, observation="age"), 1)
    log = opegym.read_log(table.sort_values(by), observation="age", ordered=ordered)
    found = opegym.evaluate(log, 1)
    assert found.verdict == "supported"
    assert found.value == pytest.approx(plain.value, abs=plain.diagnostics["standard_error"] / 2)


def test_a_drift_within_the_arms_of_a_sorted_table_is_doubted():
    table = offers(4000, np.ones_like).sort_values("action").drop(columns="propensity")
    rising = table.assign(reward=table.reward + np.linspace(0, 2, 4000))
    assert "reward-drift" in codes(found := opegym.evaluate(opegym.read_log(rising), 0))
    assert found.verdict == "doubtful"


@pytest.mark.parametrize(("rows", "unit"), [(4000, None), (4000, "person"), (30_000, None)])
def test_a_change_in_which_action_suits_whom_is_doubted(rows, unit):
    rng, late = np.random.default_rng(0), np.arange(rows) > 0.7 * rows
    kind, action = rng.integers(2, size=(2, rows))
    reward = rng.normal(np.where((action == kind) != late, 1, -1))
    table = pd.DataFrame(
        {"observation": kind, "action": action, "reward": reward, "propensity": 0.5}
    )
    log = opegym.read_log(table.assign(person=np.arange(rows) // 2), unit=unit)
    found = opegym.evaluate(log, np.eye(2))
    assert (found.verdict, "reward-drift" in codes(found)) == ("doubtful", True)
