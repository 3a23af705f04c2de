import copy

import gymnasium as gym
import numpy as np
import pytest
from scipy import stats

import opegym
from support import assert_mean_near, maintenance

sb3 = pytest.importorskip("stable_baselines3")
contrib = pytest.importorskip("sb3_contrib")
import torch  # noqa: E402
from stable_baselines3.common.env_util import make_vec_env  # noqa: E402
from stable_baselines3.common.noise import NormalActionNoise  # noqa: E402
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecNormalize  # noqa: E402

from opegym_agents.sb3.network import BoundedGaussian  # noqa: E402

torch.set_num_threads(1)
SMALL = {"policy_kwargs": {"net_arch": [8]}, "seed": 0}
ON = {"n_steps": 32, "n_epochs": 2, "batch_size": 32, "learning_rate": 0.01, **SMALL}
OFF = {"learning_starts": 200, "train_freq": 16, "batch_size": 16, "learning_rate": 0.01, **SMALL}
GREEDY = {"exploration_fraction": 0.8, "exploration_final_eps": 0.3, **OFF}
# Faster learning leaves actions too rare to be drawn, which frequencies cannot check.
LSTM = {**ON, "learning_rate": 0.003, "policy_kwargs": {"net_arch": [8], "lstm_hidden_size": 4}}


fresh = copy.deepcopy  # SB3 writes into the policy_kwargs that it is given.


class Walk(gym.Env):
    """Short episodes of both kinds of ending. Action 2 is allowed only on the right."""

    observation_space = gym.spaces.Box(-99, 99, (2,))

    def __init__(self, action_space):
        self.action_space = action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.look(), {}

    def look(self):
        self.place = np.array([self.np_random.normal(), 10 * self.time], np.float32)
        return self.place

    def action_masks(self):
        return np.array([True, True, self.place[0] > 0])

    def step(self, action):
        assert self.action_space.contains(action)
        self.time += 1
        reward = float(np.sum(action) * self.place[0])
        return self.look(), reward, self.np_random.random() < 0.2, self.time == 5, {}


def discrete():
    return Walk(gym.spaces.Discrete(3))


def continuous():
    return Walk(gym.spaces.Box(-1, 2, (1,)))


AGENTS = {
    "PPO": (discrete, lambda e: sb3.PPO("MlpPolicy", e, **fresh(ON))),
    "A2C": (
        discrete,
        lambda e: sb3.A2C("MlpPolicy", e, n_steps=16, learning_rate=0.01, **fresh(SMALL)),
    ),
    "RecurrentPPO": (discrete, lambda e: contrib.RecurrentPPO("MlpLstmPolicy", e, **fresh(LSTM))),
    "MaskablePPO": (discrete, lambda e: contrib.MaskablePPO("MlpPolicy", e, **fresh(ON))),
    "DQN": (discrete, lambda e: sb3.DQN("MlpPolicy", e, **fresh(GREEDY))),
    "QRDQN": (
        discrete,
        lambda e: contrib.QRDQN(
            "MlpPolicy", e, **{**GREEDY, "policy_kwargs": {"net_arch": [8], "n_quantiles": 4}}
        ),
    ),
    "PPO-box": (continuous, lambda e: sb3.PPO("MlpPolicy", e, **fresh(ON))),
    "RecurrentPPO-box": (
        continuous,
        lambda e: contrib.RecurrentPPO("MlpLstmPolicy", e, **fresh(LSTM)),
    ),
    "SAC": (continuous, lambda e: sb3.SAC("MlpPolicy", e, **fresh(OFF))),
    "TD3": (continuous, lambda e: sb3.TD3("MlpPolicy", e, **fresh(OFF))),
    "gSDE": (continuous, lambda e: sb3.PPO("MlpPolicy", e, use_sde=True, **fresh(ON))),
    "noisy-SAC": (
        continuous,
        lambda e: sb3.SAC(
            "MlpPolicy", e, action_noise=NormalActionNoise(np.zeros(1), np.ones(1)), **fresh(OFF)
        ),
    ),
}
UNKNOWN = ("TD3", "gSDE", "noisy-SAC")


def train(name, steps, vector=DummyVecEnv, normalize=False, record=True):
    make_env, make_model = AGENTS[name]
    keywords = {"start_method": "fork"} if vector is SubprocVecEnv else {}
    envs = make_vec_env(make_env, 2, vec_env_cls=vector, vec_env_kwargs=keywords)
    model = make_model(VecNormalize(envs, clip_obs=1) if normalize else envs)
    recorder = opegym.RecordCallback()
    model.learn(steps, callback=recorder if record else None)
    monitored = envs.env_method("get_episode_rewards")
    envs.close()
    return model, recorder.log if record else None, monitored


def assert_propensities_match_frequencies(log):
    """Whatever the policy, 1{action in a set} / propensity averages the size of that set."""
    if log.action.ndim == 1:
        for action in range(3):
            allowed = True if log.action_mask is None else log.action_mask[:, action]
            assert_mean_near((log.action == action) / log.propensity - allowed, 0)
    else:
        assert_mean_near((np.abs(log.action[:, 0] - 0.25) < 0.5) / log.propensity, 1)
        if (log.action == -1).any():
            assert_mean_near((log.action[:, 0] == -1) / log.propensity, 1)


@pytest.mark.slow
@pytest.mark.parametrize("name", AGENTS)
@pytest.mark.parametrize(
    ("vector", "normalize"), [(DummyVecEnv, False), (SubprocVecEnv, False), (DummyVecEnv, True)]
)
@pytest.mark.filterwarnings("ignore:.*fork")
def test_training_log_is_what_happened(name, vector, normalize):
    _, log, monitored = train(name, 300 if name in UNKNOWN else 1500, vector, normalize)
    for stream, returns in enumerate(monitored):
        assert log[log.env_index == stream].returns() == pytest.approx(returns, abs=1e-4)
    assert (log.observation[:, 1] == 10 * log.step).all()
    assert (log.final_observation[:, 1] == 10 * log.lengths).all()
    assert (log.lengths[log.truncated] == 5).all()
    assert log.truncated.any()
    assert log.reward == pytest.approx(log.action.reshape(-1) * log.observation[:, 0], abs=1e-5)
    assert len(set(log.policy_version)) > 2
    if name in UNKNOWN:
        assert log.propensity is None or np.isnan(log.propensity[log.policy_version > 0]).all()
    else:
        assert_propensities_match_frequencies(log)


@pytest.mark.slow
@pytest.mark.parametrize("name", AGENTS)
def test_recording_leaves_weights_bit_identical(name):
    recorded, bare = (
        train(name, 300, normalize=True, record=r)[0].policy.state_dict() for r in (True, False)
    )
    assert all(torch.equal(recorded[key], bare[key]) for key in bare)


@pytest.mark.parametrize("name", [name for name in AGENTS if name not in UNKNOWN])
def test_frozen_model_gives_the_probabilities_that_training_used(name):
    make_env, make_model = AGENTS[name]
    model = make_model(make_vec_env(make_env, 2))
    model.train = lambda *arguments, **keywords: None
    model.learning_starts, model.exploration_schedule = 0, lambda _: 0.3
    if "DQN" in name:
        model.exploration_rate = 0.3
    recorder = opegym.RecordCallback()
    model.learn(200, callback=recorder)
    diagnostics = opegym.evaluate(recorder.log, model, method="is").diagnostics
    assert diagnostics["mean_weight"] == pytest.approx(1, abs=1e-3)
    assert diagnostics["largest_weight"] == pytest.approx(1, abs=1e-3)


def squashed(mean, deviation, count):
    shape = np.ones((count, 1))
    return BoundedGaussian(mean * shape, deviation * shape, np.array([-1.0]), np.array([2.0]), True)


@pytest.mark.parametrize("mean", [0, -7.3, 8, 15])
@pytest.mark.parametrize("deviation", [0.001, 1])
def test_squashed_weights_hold_where_rounding_hides_the_gaussian(mean, deviation):
    logger, target = (squashed(mean + shift * deviation, deviation, 20_000) for shift in (0, 0.5))
    noise = np.random.default_rng(0).standard_normal((20_000, 1))
    action = logger.action(noise).astype(np.float32)
    assert logger.density(action).min() > 1e-6
    assert np.mean(target.density(action) / logger.density(action)) == pytest.approx(1, abs=0.02)


def test_squashed_density_is_the_change_of_variables():
    raw = np.linspace(-4, 4, 9)
    expected = stats.norm.pdf(raw, 0.3, 0.4) * np.cosh(raw) ** 2 / 1.5
    found = squashed(0.3, 0.4, 9).density(0.5 + 1.5 * np.tanh(raw))
    assert found == pytest.approx(expected, rel=1e-4, abs=0)


def test_dqn_takes_its_greedy_action_as_often_as_recorded():
    log = train("DQN", 4000)[1]
    greedy = log.propensity > 1 / 3 + 1e-9
    chance = np.where(greedy, log.propensity, 1 - 2 * log.propensity)
    after_warm_up = log.policy_version > 0
    assert_mean_near((greedy - chance)[after_warm_up], 0)


@pytest.mark.slow
@pytest.mark.parametrize("name", AGENTS)
def test_any_saved_model_logs_and_acts_as_predict_does(name, tmp_path):
    model, env = train(name, 250, record=False)[0], AGENTS[name][0]()
    model.save(tmp_path / "model.zip")
    before = np.random.get_state()[1].copy(), torch.get_rng_state()  # noqa: NPY002
    log = opegym.collect(
        env, opegym.from_sb3(tmp_path / "model.zip", deterministic=True), 3, seed=0
    )
    assert (before[0] == np.random.get_state()[1]).all()  # noqa: NPY002
    assert torch.equal(before[1], torch.get_rng_state())
    state = None
    for row in range(log.steps):
        masks = {} if log.action_mask is None else {"action_masks": log.action_mask[row].copy()}
        start = np.array([log.step[row] == 0])
        action, state = model.predict(
            log.observation[row].copy(), state, start, deterministic=True, **masks
        )
        assert log.action[row] == pytest.approx(action, abs=1e-5)
    if name not in UNKNOWN and log.action.ndim == 1:
        assert_propensities_match_frequencies(opegym.collect(env, model, 250, seed=0))


@pytest.mark.parametrize("name", ["PPO-box", "RecurrentPPO-box", "SAC"])
def test_frozen_densities_integrate_to_how_often_predict_acts_so(name):
    model = train(name, 250, record=False)[0]
    policy, seen = opegym.from_sb3(model), np.zeros((4000, 2), np.float32)
    memory, grid = policy.initial_memory(4000), np.linspace(-0.5, 1.5, 4000)[:, None]
    expected = 2 * policy.density(seen, memory, grid).mean()
    for actions in (model.predict(seen)[0], policy.sample(seen, memory, np.random.default_rng(0))):
        assert_mean_near(np.abs(actions - 0.5) < 1, expected)


@pytest.mark.parametrize("space", [gym.spaces.MultiDiscrete([2, 3]), gym.spaces.MultiBinary(2)])
def test_actions_of_several_parts(space):
    class Lenient(Walk):
        def step(self, action):
            return super().step(action.astype(space.dtype))

    model, recorder = sb3.PPO("MlpPolicy", Lenient(space), **fresh(ON)), opegym.RecordCallback()
    model.learn(256, callback=recorder)
    model.train = lambda: None
    model.learn(64, callback=(recorder := opegym.RecordCallback()))
    assert opegym.evaluate(recorder.log, model, method="is").diagnostics[
        "largest_weight"
    ] == pytest.approx(1, abs=1e-4)


def test_learning_again_continues_or_restarts_the_episode():
    model, recorder = sb3.PPO("MlpPolicy", maintenance(), **fresh(ON)), opegym.RecordCallback()
    model.learn(32, callback=recorder)
    model.learn(32, callback=recorder, reset_num_timesteps=False)
    assert list(recorder.log.lengths) == [12] * 5 + [4]
    model.learn(32, callback=recorder)
    assert list(recorder.log.lengths) == [12] * 5 + [4, 12, 12, 8]
    assert (recorder.log.info.horizon, recorder.log.info.reward_range) == (12, (-11, 0))
    model.learn(32, callback=(late := opegym.RecordCallback()), reset_num_timesteps=False)
    assert list(late.log.lengths) == [12, 12, 4]


def test_result_says_which_policy_was_evaluated_and_spaces_must_fit():
    model = sb3.DQN("MlpPolicy", maintenance(), **fresh(GREEDY)).learn(300)
    log = opegym.collect(maintenance(), "uniform", 100, seed=0)
    assert "exploring with epsilon=0.3" in str(opegym.evaluate(log, model))
    assert "deterministically" in str(
        opegym.evaluate(log, opegym.from_sb3(model, deterministic=True))
    )
    assert_mean_near(
        opegym.collect(maintenance(), model, 3000, seed=0).returns(),
        opegym.true_value(maintenance(), model),
    )
    with pytest.raises(opegym.OpegymError, match="model's observations"):
        opegym.collect(gym.make("FrozenLake-v1"), model, 1)


def test_normalised_model_needs_its_statistics(tmp_path):
    model, log, _ = train("PPO", 128, normalize=True)
    model.save(tmp_path / "model.zip"), model.get_vec_normalize_env().save(tmp_path / "stats.pkl")
    loaded = opegym.from_sb3(tmp_path / "model.zip", normalize=tmp_path / "stats.pkl")
    assert (
        opegym.evaluate(log, loaded, method="is").value
        == opegym.evaluate(log, model, method="is").value
    )
    with pytest.warns(UserWarning, match="VecNormalize"):
        opegym.from_sb3(tmp_path / "model.zip")
