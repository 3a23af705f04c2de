"""One conformance suite for every environment."""

import copy
import warnings

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from scipy import stats

import opegym
from opegym_envs import ENVIRONMENTS
from support import assert_mean_near, assert_same_rows, random_mdp

NAMED = [name for name in ENVIRONMENTS if name != "Tabular-v0"]
CASES = [(name, {}) for name in NAMED]
CASES += [(name, {"observe_step": True, "horizon": 3}) for name in NAMED if "MDP" in name]


@pytest.mark.parametrize(("name", "keywords"), CASES)
def test_passes_gymnasiums_checker_without_warnings(name, keywords):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        check_env(gym.make(name, **keywords))


@pytest.mark.parametrize(("name", "keywords"), CASES)
def test_passes_sb3s_checker(name, keywords):
    checker = pytest.importorskip("stable_baselines3.common.env_checker")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        checker.check_env(gym.make(name, **keywords))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "keywords"), CASES)
def test_single_vector_and_batched_returns_agree_with_the_truth(name, keywords):
    keywords = keywords | ({"dropout": 0} if "Dropout" in name else {})
    env = gym.make(name, **keywords)
    policy = list(env.unwrapped.policies)[-1]
    truth = opegym.true_value(env, policy, episodes=200_000)
    stepped = gym.wrappers.RecordEpisodeStatistics(env)
    vector = gym.wrappers.vector.RecordEpisodeStatistics(gym.make_vec(name, 64, **keywords))
    few = 300 if hasattr(env.unwrapped, "gauges") else 2000
    for runner, episodes in ((stepped, few), (vector, 2 * few), (env, 50_000)):
        log = opegym.collect(runner, policy, episodes, seed=1)
        assert len(log) == episodes
        assert log.terminated.all()
        assert_mean_near(log.returns(), truth)


def test_user_tables_with_early_endings_run_alike_everywhere():
    env = random_mdp(np.random.default_rng(0), states=5, actions=3, horizon=6)
    vector = gym.make_vec("Tabular-v0", 32, model=env.unwrapped.model)
    watched = (
        gym.wrappers.RecordEpisodeStatistics(env),
        gym.wrappers.vector.RecordEpisodeStatistics(vector),
    )
    for runner in (env, *watched):
        log = opegym.collect(runner, "uniform", 4000, seed=0)
        assert set(log.lengths) == set(range(1, 7))
        assert_mean_near(log.returns(0.8), opegym.true_value(env, "uniform", gamma=0.8))


@pytest.mark.parametrize("name", NAMED)
def test_renders(name):
    text, picture = (
        gym.make(name, render_mode="ansi"),
        gym.make_vec(name, 2, render_mode="rgb_array"),
    )
    text.reset(seed=0), picture.reset(seed=0)
    assert text.render().count("\n") >= 2
    frames = picture.render()
    assert [frame.shape for frame in frames] == [(240, 480, 3)] * 2
    assert frames[0].std() > 0


@pytest.mark.parametrize("name", NAMED)
def test_same_seed_gives_same_log_and_copies_continue_alike(name):
    env = gym.make(name)
    assert_same_rows(*(opegym.collect(env, "uniform", 20, seed=3) for _ in range(2)))
    env.reset(seed=0)
    assert copy.deepcopy(env).step(1)[1] == env.step(1)[1]


@pytest.mark.parametrize("name", NAMED)
@pytest.mark.parametrize("action", [-1, 99, 0.5, "fix", None, [0, 1]])
def test_invalid_action_is_refused(name, action):
    env, vector = gym.make(name), gym.make_vec(name, 2)
    env.reset(seed=0), vector.reset(seed=0)
    with pytest.raises(opegym.OpegymError, match="action must be in Discrete"):
        env.step(action)
    with pytest.raises(opegym.OpegymError, match="action"):
        vector.step([action, action])


@pytest.mark.parametrize("name", NAMED)
def test_step_needs_a_running_episode(name):
    env = gym.make(name)
    with pytest.raises(opegym.OpegymError, match="reset"):
        env.step(0)
    env.reset()
    while not any(env.step(np.array(0))[2:4]):
        pass
    with pytest.raises(opegym.OpegymError, match="reset"):
        env.step(0)


@pytest.mark.parametrize(
    ("name", "keywords", "message"),
    [
        ("Maintenance-POMDP-v0", {"horizn": 3}, "Did you mean 'horizon'"),
        ("Maintenance-POMDP-v0", {"horizon": 0}, "horizon must be a whole number"),
        ("Maintenance-POMDP-v0", {"hot_if_broken": 1.2}, "hot_if_broken"),
        ("Nonstationary-MDP-v0", {"reward_noise": 0.6}, "reward_noise"),
        ("Confounded-Bandit-v0", {"observed": 21}, "observed"),
        ("Maintenance-Sensors-v0", {"fix_success": 2}, "fix_success"),
        ("Inventory-LeadTime-v0", {"lead_time": -1}, "lead_time"),
        ("Treatment-Dropout-v0", {"drop_out": 0}, "Did you mean 'dropout'"),
        ("Tabular-v0", {}, "TabularModel"),
    ],
)
def test_invalid_keyword_is_refused(name, keywords, message):
    with pytest.raises(opegym.OpegymError, match=message):
        gym.make(name, **keywords)


def test_bandit_weights_follow_the_instance_alone_and_regret_is_noise_free():
    env = gym.make("Confounded-Bandit-v0", instance=4)
    weights = env.unwrapped.weights.copy()
    context, _ = env.reset(seed=4)
    assert env.step(3)[4]["regret"] == pytest.approx(
        (weights @ context).max() - weights[3] @ context
    )
    assert (gym.make("Confounded-Bandit-v0", instance=4).unwrapped.weights == weights).all()
    contexts = opegym.collect(env, "uniform", 40_000, seed=0).observation * np.sqrt(20)
    assert contexts[:, 0] == pytest.approx(1)
    assert np.cov(contexts[:, 1:3].T) == pytest.approx(np.array([[1, 0.3], [0.3, 1]]), abs=0.03)


def test_bandit_contexts_are_equally_correlated_gaussians():
    env = gym.make("Confounded-Bandit-v0", features=5, correlation=0.3).unwrapped
    contexts = env.contexts(200_001, np.random.default_rng(0)) * np.sqrt(5)
    assert contexts[:, 0] == pytest.approx(1)
    varying = contexts[:, 1:]
    assert np.cov(varying.T) == pytest.approx(0.3 + 0.7 * np.eye(4), abs=0.015)
    for direction in np.random.default_rng(1).normal(size=(4, 4)):
        assert stats.normaltest(varying @ direction).pvalue > 1e-3
        assert_mean_near(varying @ direction, 0)
    # Draws that share a radius must still be independent.
    squares = np.column_stack([varying[:100_000], varying[100_000:200_000]]) ** 2
    assert np.abs(np.corrcoef(squares.T)[:4, 4:]).max() < 0.015
