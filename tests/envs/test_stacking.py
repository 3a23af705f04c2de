import gymnasium as gym
import numpy as np
import pytest
from gymnasium.wrappers import FlattenObservation, FrameStackObservation, TimeLimit

import opegym
from opegym_envs.describe import beneath_stack
from support import assert_mean_near, maintenance


def fix_if_first_and_last_are_hot(frames):
    return frames[0] & frames[-1]


@pytest.mark.parametrize("name", ["FrozenLake-v1", "CartPole-v1", "Blackjack-v1"])
@pytest.mark.parametrize("padding", ["reset", "zero"])
def test_our_stack_is_gymnasiums(name, padding):
    env = FrameStackObservation(gym.make(name), 3, padding_type=padding)
    plain, stacked = (opegym.collect(x, "uniform", 3, seed=0) for x in (env.env, env))
    stack = beneath_stack(env)[1]
    for row in range(plain.steps):
        if plain.step[row] == 0:
            kept = np.zeros((1, stack.width))
        frame = stack.frame.decode(plain.observation[[row]])
        shown = stacked.info.observation_space.encode(stack.show(frame, kept))
        assert (shown == stacked.observation[row]).all()
        kept = stack.keep(frame, kept)


@pytest.mark.parametrize("padding", ["reset", "zero", 1])
def test_exact_value_under_a_stack(padding):
    env = TimeLimit(
        FrameStackObservation(maintenance(start_broken=0.5), 3, padding_type=padding), 3
    )
    returns = opegym.collect(env, fix_if_first_and_last_are_hot, 600, seed=0).returns()
    assert_mean_near(returns, opegym.true_value(env, fix_if_first_and_last_are_hot))


@pytest.mark.parametrize("name", ["fix-if-hot", "expert"])
def test_a_named_policy_keeps_its_value_under_a_stack(name):
    env = FrameStackObservation(maintenance(), 3)
    assert opegym.true_value(env, name) == pytest.approx(opegym.true_value(maintenance(), name))


def test_a_named_policy_acts_on_the_newest_frame():
    env = FrameStackObservation(maintenance(), 3)
    log = opegym.collect(env, "fix-if-hot", 20, seed=0)
    assert (log.action == log.observation[:, -1]).all()
    estimate = opegym.evaluate(log, "fix-if-hot", method="is")
    assert estimate.value == pytest.approx(log.returns().mean())
    assert "acts on the newest" in str(estimate.assumptions)
    expert = opegym.collect(env, "expert", 20, seed=0, oracle=True)
    assert expert.propensity == pytest.approx(
        np.where(expert.action == expert.hidden_state, 0.9, 0.1)
    )


def test_a_named_policy_refuses_other_changes_to_its_observations():
    log = opegym.collect(FlattenObservation(maintenance()), "uniform", 5, seed=0)
    with pytest.raises(opegym.OpegymError, match="Has a wrapper changed them"):
        opegym.evaluate(log, "fix-if-hot")
