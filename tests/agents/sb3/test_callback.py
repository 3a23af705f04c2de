"""Recording beside other callbacks, and across runs."""

import gc

import gymnasium as gym
import numpy as np
import pytest

import opegym
from support import maintenance

sb3 = pytest.importorskip("stable_baselines3")
from stable_baselines3.common.atari_wrappers import MaxAndSkipEnv  # noqa: E402
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback  # noqa: E402
from stable_baselines3.common.env_util import make_vec_env  # noqa: E402
from stable_baselines3.common.evaluation import evaluate_policy  # noqa: E402
from stable_baselines3.common.vec_env import (  # noqa: E402
    DummyVecEnv,
    SubprocVecEnv,
    VecEnvWrapper,
    VecNormalize,
)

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


@pytest.mark.parametrize("vector", [DummyVecEnv, SubprocVecEnv])
@pytest.mark.parametrize(
    ("use", "lengths"),
    [
        (lambda model: None, [3, 3, 3, 3, 3, 1]),
        # The recorder did not see the running episode begin, so it waits for the next.
        (lambda model: evaluate_policy(model, model.env, 1), [3, 3, 2, 3, 2]),
        (lambda model: model.env.reset(), [3, 3, 2, 3, 2]),
        (lambda model: model.env.step(np.zeros(1, int)), [3, 3, 2, 3, 2]),
    ],
)
@pytest.mark.filterwarnings("ignore:.*fork")
def test_using_the_training_environment_between_runs(vector, use, lengths):
    keywords = {"start_method": "fork"} if vector is SubprocVecEnv else {}
    envs = make_vec_env(Count, vec_env_cls=vector, vec_env_kwargs=keywords)
    model, recorder = ppo(envs), opegym.RecordCallback()
    model.learn(8, callback=recorder)
    use(model)
    model.learn(8, callback=recorder, reset_num_timesteps=False)
    envs.close()
    assert recorder.log.lengths.tolist() == lengths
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


def patches(envs):
    return {name for name in vars(envs) if name in ("reset", "step_wait") or "opegym" in name}


def test_the_environment_is_left_as_it_was():
    model = ppo(Count())
    model.env.reset = users_own = model.env.reset
    model.learn(8, callback=[opegym.RecordCallback(), opegym.RecordCallback()])
    assert (patches(model.env), model.env.reset) == ({"reset"}, users_own)


def test_after_an_exception_the_next_run_or_dropping_the_recorder_tidies_up():
    class Fail(BaseCallback):
        def _on_step(self):
            raise KeyboardInterrupt

    model, recorder = ppo(Count()), opegym.RecordCallback()
    with pytest.raises(KeyboardInterrupt):
        model.learn(8, callback=[recorder, Fail()])
    model.learn(8, callback=recorder)
    assert not patches(model.env)
    with pytest.raises(KeyboardInterrupt):
        model.learn(8, callback=[opegym.RecordCallback(), Fail()])
    gc.collect()
    assert not patches(model.env)


class Picture(gym.Env):
    """Pays the brightness of one pixel."""

    action_space = gym.spaces.Discrete(2)

    def __init__(self, in_a_dict):
        self.image, self.in_a_dict = gym.spaces.Box(0, 255, (36, 40, 3), np.uint8), in_a_dict
        self.observation_space = gym.spaces.Dict(image=self.image) if in_a_dict else self.image

    def reset(self, *, seed=None, options=None):
        self.seen = self.image.sample()
        return {"image": self.seen} if self.in_a_dict else self.seen, {}

    def step(self, action):
        reward = float(self.seen[5, 7, 2])
        return self.reset()[0], reward, True, False, {}


@pytest.mark.parametrize("policy", ["CnnPolicy", "MultiInputPolicy"])
def test_images_are_logged_as_the_environment_gave_them(policy, tmp_path):
    env, recorder = Picture(policy == "MultiInputPolicy"), opegym.RecordCallback()
    model = sb3.A2C(policy, env, learning_rate=0, seed=0).learn(5, callback=recorder)
    log = recorder.log
    assert log.info.observation_space == opegym.collect(env, "uniform", 1).info.observation_space
    assert (log.observation.reshape(5, 36, 40, 3)[:, 5, 7, 2] == log.reward).all()
    model.save(tmp_path / "model.zip")
    seen = log.info.observation_space.decode(log.observation)
    chances = opegym.from_sb3(tmp_path / "model.zip").probabilities(seen, log.step, log.step)
    assert chances[np.arange(5), log.action] == pytest.approx(log.propensity, rel=1e-5)


def test_fractions_sent_to_whole_number_actions_are_logged_as_sent():
    class Paid(Count):
        action_space = gym.spaces.Box(0, 3, (1,), np.int64)

        def step(self, action):
            return self.reset()[0], float(action[0]), True, False, {}

    model, recorder = ppo(Paid()), opegym.RecordCallback()
    model.learn(16, callback=recorder)
    assert recorder.log.action[:, 0] == pytest.approx(recorder.log.reward)
    assert (recorder.log.action % 1).any()
    with pytest.raises(opegym.OpegymError, match="gives fractions"):
        opegym.collect(Paid(), model, 1)


def test_an_algorithm_that_hides_its_steps_is_refused():
    model = pytest.importorskip("sb3_contrib").ARS("LinearPolicy", "Pendulum-v1", n_delta=1)
    with pytest.raises(opegym.OpegymError, match="RecordTrajectories"):
        model.learn(1, callback=opegym.RecordCallback())


def test_a_vector_wrapper_that_changes_rewards_voids_their_range():
    class Fined(VecEnvWrapper):
        def reset(self):
            return self.venv.reset()

        def step_wait(self):
            observation, reward, done, info = self.venv.step_wait()
            return observation, reward - 100, done, info

    ppo(Fined(make_vec_env(maintenance))).learn(16, callback=(recorder := opegym.RecordCallback()))
    assert (recorder.log.steps, recorder.log.info.reward_range) == (16, None)
