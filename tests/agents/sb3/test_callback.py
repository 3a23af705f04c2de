"""Recording beside other callbacks, and across runs."""

import gymnasium as gym
import numpy as np
import pytest

import opegym

sb3 = pytest.importorskip("stable_baselines3")
from stable_baselines3.common.atari_wrappers import MaxAndSkipEnv  # noqa: E402
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback  # noqa: E402
from stable_baselines3.common.env_util import make_vec_env  # noqa: E402
from stable_baselines3.common.evaluation import evaluate_policy  # noqa: E402
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecNormalize  # noqa: E402

from opegym_agents.sb3.propensities import came_from_network  # noqa: E402


class Count(gym.Env):
    """Shows its step, and pays 1 on each of three."""

    observation_space, action_space = gym.spaces.Box(0, 3, (1,)), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.time += 1
        return np.full(1, self.time, np.float32), 1.0, self.time == 3, False, {}


class StopAt(BaseCallback):
    def __init__(self, step):
        super().__init__()
        self.step = step

    def _on_step(self):
        return self.n_calls < self.step


def ppo(env):
    small = {"n_steps": 8, "batch_size": 8, "n_epochs": 1, "policy_kwargs": {"net_arch": [4]}}
    return sb3.PPO("MlpPolicy", env, seed=0, **small)


def dqn(env, **keywords):
    small = {"buffer_size": 100, "learning_starts": 4, "policy_kwargs": {"net_arch": [4]}}
    return sb3.DQN("MlpPolicy", env, seed=0, **small | keywords)


def normalised():
    return VecNormalize(make_vec_env(Count, 1))


def assert_every_step_happened(log):
    assert (log.observation[:, 0] == log.step).all()
    assert (log.final_observation[:, 0] == log.lengths).all()
    assert set(log.returns()) == {3}


def test_evaluation_under_normalisation_trains_and_records():
    recorder = opegym.RecordCallback()
    evaluation = EvalCallback(normalised(), eval_freq=5, n_eval_episodes=1, verbose=0)
    ppo(normalised()).learn(16, callback=[evaluation, recorder])
    assert (evaluation.last_mean_reward, recorder.log.steps) == (3, 16)
    assert_every_step_happened(recorder.log)


@pytest.mark.parametrize("agent", [ppo, dqn])
@pytest.mark.parametrize("make_env", [Count, normalised])
@pytest.mark.parametrize("stop", [1, 3, 4])
def test_resuming_after_a_callback_stopped_training(agent, make_env, stop):
    model, recorder = agent(make_env()), opegym.RecordCallback()
    model.learn(8, callback=[recorder, StopAt(stop)])
    model.learn(8, callback=recorder, reset_num_timesteps=False)
    assert recorder.log.steps == stop + 8
    assert_every_step_happened(recorder.log)
    versions = recorder.log.policy_version
    assert (versions == versions[stop]).sum() == 1  # That action answered an old observation.


@pytest.mark.parametrize("stop", [1, 3, 4])
def test_a_new_recorder_after_an_unrecorded_stop(stop):
    model, recorder = ppo(Count()), opegym.RecordCallback()
    model.learn(8, callback=StopAt(stop))
    model.learn(8, callback=recorder, reset_num_timesteps=False)
    assert_every_step_happened(recorder.log)


@pytest.mark.parametrize("agent", [ppo, dqn])
def test_a_loaded_model_is_recorded_from_its_first_step(agent, tmp_path):
    model, recorder = agent(Count()).learn(8), opegym.RecordCallback()
    model.save(tmp_path / "model")
    model = type(model).load(tmp_path / "model", Count())
    model.learn(8, callback=recorder, reset_num_timesteps=False)
    assert recorder.log.lengths.tolist() == [3, 3, 2]


def test_evaluating_on_the_training_environment_between_runs():
    model, recorder = ppo(Count()), opegym.RecordCallback()
    model.learn(8, callback=recorder)
    evaluate_policy(model, model.get_env(), 1)
    model.learn(8, callback=recorder, reset_num_timesteps=False)
    assert recorder.log.lengths.tolist() == [3, 3, 2, 3, 3, 2]
    assert_every_step_happened(recorder.log)


@pytest.mark.parametrize("order", [1, -1])
def test_evaluating_on_the_training_environment_during_a_run(order):
    model, recorder = ppo(Count()), opegym.RecordCallback()
    evaluation = EvalCallback(model.get_env(), eval_freq=7, n_eval_episodes=1, verbose=0)
    model.learn(24, callback=[evaluation, recorder][::order])
    assert_every_step_happened(recorder.log)


def test_runs_on_one_folder_never_share_a_version(tmp_path):
    recorders = [opegym.RecordCallback(tmp_path) for _ in range(4)]
    ppo(Count()).learn(16, callback=recorders[:2])  # Both start on an empty folder.
    ppo(Count()).learn(16, callback=recorders[2])
    for hidden in tmp_path.glob(".*"):  # As when only the shards were copied.
        hidden.unlink()
    ppo(Count()).learn(16, callback=recorders[3])
    assert set(recorders[0].log.policy_version) == {0, 1}
    assert len(set(opegym.read_log(tmp_path).policy_version)) == 8


class FinedForHoles(gym.Wrapper):
    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, reward or -0.1 * terminated, terminated, truncated, info


def test_rewards_in_single_precision_are_within_their_range():
    recorder = opegym.RecordCallback()
    env = FinedForHoles(gym.make("FrozenLake-v1"))
    dqn(env, learning_starts=1000).learn(100, callback=recorder)
    assert recorder.log.reward.min() < -0.1
    log = opegym.read_log(recorder.log, reward_range=(-0.1, 1))
    assert opegym.evaluate(log, "uniform", method="is").value == pytest.approx(-0.1, abs=0.1)
    with pytest.raises(opegym.OpegymError, match="outside the declared"):
        opegym.evaluate(log, "uniform", method="is", reward_range=(-0.0999, 1))


@pytest.mark.parametrize("vector", [DummyVecEnv, SubprocVecEnv])
@pytest.mark.parametrize(("wrapper", "horizon"), [(None, 200), (MaxAndSkipEnv, None)])
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_limit_beneath_a_frame_skip_is_not_the_horizon(vector, wrapper, horizon):
    keywords = {"start_method": "fork"} if vector is SubprocVecEnv else {}
    envs = make_vec_env(
        "MountainCar-v0", wrapper_class=wrapper, vec_env_cls=vector, vec_env_kwargs=keywords
    )
    ppo(envs).learn(8, callback=(recorder := opegym.RecordCallback()))
    envs.close()
    assert recorder.log.info.horizon == horizon


@pytest.mark.parametrize("exploration", [0, 1])
def test_only_a_dqns_greedy_actions_are_a_view_of_its_network(exploration):
    model = dqn(Count())
    model.exploration_rate = exploration
    assert came_from_network(model.predict(np.zeros((2, 1), np.float32))[0]) == (exploration == 0)


def test_each_dqn_propensity_follows_from_the_greedy_action():
    expected = []

    class Oracle(BaseCallback):
        def _on_step(self):
            best = self.model.predict(self.model._last_obs, deterministic=True)[0]
            rate = self.model.exploration_rate
            expected.append(rate / 2 + (1 - rate) * (best[0] == self.locals["actions"][0]))
            return True

    model, recorder = dqn("CartPole-v1", exploration_final_eps=0.5), opegym.RecordCallback()
    model.learn(80, callback=[Oracle(), recorder])
    assert recorder.log.propensity[4:] == pytest.approx(expected[4:])
    assert {0.25, 0.75} <= set(expected)


def test_a_bad_step_costs_its_own_episode(tmp_path):
    rewards = iter([1.0] * 4 + [np.nan] + [1.0] * 7)
    env = gym.wrappers.TransformReward(Count(), lambda _: next(rewards))
    with pytest.warns(UserWarning, match="1 episode with a bad reward"):
        dqn(env, learning_starts=99).learn(12, callback=opegym.RecordCallback(tmp_path))
    log = opegym.read_log(tmp_path)
    assert_every_step_happened(log)
    assert (len(log), len(log.info.notes)) == (3, 1)


def test_an_unwritable_path_is_refused_before_training(tmp_path):
    (tmp_path / "plain").touch()
    with pytest.raises(opegym.OpegymError, match="Cannot write"):
        opegym.RecordCallback(tmp_path / "plain" / "run")


@pytest.mark.parametrize("ending", ["close", "terminate"])
def test_a_recorder_in_each_subprocess_saves_every_episode(tmp_path, ending):
    envs = SubprocVecEnv([lambda: opegym.RecordTrajectories(Count(), tmp_path)] * 2, "fork")
    envs.reset()
    for _ in range(6):
        envs.step(np.zeros(2, int))
    if ending == "close":
        envs.close()
    for process in envs.processes:
        process.terminate(), process.join()
    assert opegym.read_log(tmp_path).returns().tolist() == [3] * 4
