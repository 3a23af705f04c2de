"""A clipped action is an atom. Its weight is mass over mass, which is 0 for a density."""

import gymnasium as gym
import numpy as np
import pytest
from scipy import stats

import opegym

sb3 = pytest.importorskip("stable_baselines3")


class Square(gym.Env):
    observation_space, action_space = gym.spaces.Box(-1, 1, (1,)), gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), float(action[0] ** 2), True, False, {}


def centred_on(mean, agent=sb3.PPO):
    """A model whose Gaussian has this mean and a deviation of 1, before clipping or squashing."""
    model = agent("MlpPolicy", Square(), policy_kwargs={"net_arch": [2]}, seed=0)
    for parameter in model.policy.parameters():
        parameter.data.zero_()
    (model.policy.action_net if agent is sb3.PPO else model.actor.mu).bias.data.fill_(mean)
    return model


@pytest.fixture(scope="module")
def log():
    return opegym.collect(gym.vector.SyncVectorEnv([Square] * 50), centred_on(0), 3000, seed=0)


def value(log, target):
    return opegym.evaluate(log, target, method="is").value


@pytest.mark.slow
@pytest.mark.parametrize(
    "target", ["uniform", stats.uniform(-1, 2), lambda _: stats.uniform(-1, 2)]
)
def test_a_density_gives_an_atom_no_weight(log, target):
    inside = np.abs(log.action[:, 0]) < 1
    assert value(log, target) == pytest.approx(np.mean(inside * 0.5 / log.propensity * log.reward))
    assert value(log, target) == pytest.approx(1 / 3, abs=0.04)


def test_a_clipped_target_gives_mass_over_mass(log):
    action, logger, target = log.action[:, 0], stats.norm(0), stats.norm(0.5)
    weights = np.select(
        [action == -1, action == 1],
        [target.cdf(-1) / logger.cdf(-1), target.sf(1) / logger.sf(1)],
        target.pdf(action) / logger.pdf(action),
    )
    assert value(log, centred_on(0.5)) == pytest.approx(np.mean(weights * log.reward), rel=1e-5)


@pytest.mark.parametrize("saturated", [lambda: centred_on(15, sb3.SAC), lambda: 1.0])
def test_a_target_that_is_always_on_a_bound_has_all_its_mass_there(log, saturated):
    at_the_top = np.mean(log.action == 1)
    assert value(log, saturated()) == pytest.approx(at_the_top / stats.norm.sf(1), rel=1e-4)


def test_a_fixed_dose_near_a_bound_is_not_spread_onto_its_atom(log):
    found = opegym.evaluate(log, 0.9, method="is", bandwidth=0.2)
    assert found.diagnostics["mean_weight"] == pytest.approx(1, abs=0.15)


def test_a_logger_whose_draws_round_onto_a_bound_is_still_logged():
    log = opegym.collect(Square(), stats.uniform(1 - 1e-9, 1e-9), 3, seed=0)
    assert (log.action == 1).all() and (log.propensity > 0).all()
