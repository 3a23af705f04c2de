import gymnasium as gym
import numpy as np
import pytest

import opegym
from support import codes, toy_text


class AnyAllowed(opegym.Policy):
    obeys_masks, uses_step = True, False

    def __init__(self, actions):
        self.actions = actions

    def probabilities(self, observation, step, memory):
        return np.full((len(step), self.actions), 1 / self.actions)


def taxi():
    return toy_text("Taxi", max_episode_steps=10)


def test_taxis_masks_are_obeyed_and_counted_in_the_exact_value():
    log = opegym.collect(taxi(), AnyAllowed(6), 40, seed=0)
    assert log.action_mask[np.arange(log.steps), log.action].all()
    assert log.propensity == pytest.approx(1 / log.action_mask.sum(axis=1))
    # No allowed action is fined, and ten steps seldom deliver a passenger.
    assert opegym.true_value(taxi(), AnyAllowed(6)) == pytest.approx(-10, abs=0.01)


def test_a_masked_target_is_valued_with_the_masks_of_your_own_loop():
    env, rng = opegym.RecordTrajectories(taxi()), np.random.default_rng(1)
    for seed in range(100):
        _, info = env.reset(seed=seed)
        for _ in range(10):
            env.set_propensity(1 / 6, action_mask=info["action_mask"])
            *_, info = env.step(rng.integers(6))
    estimate = opegym.evaluate(env.log, AnyAllowed(6), method="wpdis", gamma=0)
    assert env.log.returns(0).mean() < -3
    assert estimate.value == pytest.approx(-1)
    assert "missing-masks" not in codes(estimate)


def test_a_mask_of_the_wrong_size_is_refused():
    env = taxi()
    env.unwrapped.action_masks = lambda: [True, False]
    with pytest.raises(opegym.OpegymError, match="mask of 6 flags"):
        opegym.collect(env, AnyAllowed(6), 1)


def test_a_masked_target_without_masks_is_never_silent():
    env = gym.make("FrozenLake-v1")
    estimate = opegym.evaluate(opegym.collect(env, "uniform", 50, seed=0), AnyAllowed(4))
    assert (estimate.verdict, "missing-masks" in codes(estimate)) == ("doubtful", True)
    with pytest.warns(UserWarning, match="gives none"):
        opegym.collect(env, AnyAllowed(4), 1)
    with pytest.warns(UserWarning, match="gives none"):
        opegym.true_value(env, AnyAllowed(4))


def test_a_step_without_a_mask_allows_everything():
    env = opegym.RecordTrajectories(toy_text("CliffWalking"))
    env.reset()
    for mask in (None, [1, 0, 0, 1], None):
        env.set_propensity(0.5, action_mask=mask)
        env.step(0)
        allowed = env.log.action_mask
    assert allowed.sum(axis=1).tolist() == [4, 2, 4]
