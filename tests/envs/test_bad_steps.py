"""A step that no log can hold costs its own episode, and the user is told."""

import gymnasium as gym
import numpy as np
import pytest

import opegym
from opegym_envs.autoreset import AutoresetMode
from support import assert_same_rows


class Faulty(gym.Env):
    """Pays each episode's number on three steps. `fault` replaces parts of a second step."""

    observation_space, action_space = gym.spaces.Discrete(4), gym.spaces.Discrete(2)

    def __init__(self, bad=(), **fault):
        self.number, self.bad, self.fault = 0, bad, fault

    def reset(self, *, seed=None, options=None):
        self.time, self.number = 0, self.number + 1
        return 0, {}

    def step(self, action):
        self.time += 1
        step = {"observation": self.time, "reward": float(self.number)}
        if self.number in self.bad and self.time == 2:
            step |= self.fault
        return step["observation"], step["reward"], self.time == 3, False, {}


def run(env, episodes):
    for _ in range(episodes):
        env.reset()
        for _ in range(3):
            fault = env.unwrapped.fault if env.unwrapped.number in env.unwrapped.bad else {}
            env.set_propensity(0.5, action_mask=fault.get("action_mask", [True, True]))
            env.step(fault.get("action", 0))


def note(episodes, cause):
    return f"The recorder left out {episodes} with a bad {cause}, which can bias estimates."


@pytest.mark.parametrize("name", ["run", "run.parquet"])
@pytest.mark.parametrize(
    ("part", "value"),
    [
        *[("observation", x) for x in (9, 1.5, None, "one", np.zeros(2), [[1], [1, 2]])],
        *[("reward", x) for x in (np.nan, np.inf, None, [1.0, 2.0])],
        ("action", 7),
        ("action_mask", [True] * 3),
    ],
)
def test_a_bad_step_costs_its_own_episode(tmp_path, name, part, value):
    env = opegym.RecordTrajectories(Faulty([3], **{part: value}), tmp_path / name)
    with pytest.warns(UserWarning, match="left out 1 episode"):
        run(env, 5), env.close()
    log = opegym.read_log(tmp_path / name)
    assert log.returns().tolist() == [3, 6, 12, 15]
    assert log.info.notes == env.log.info.notes == (note("1 episode", part.replace("_", " ")),)
    assert_same_rows(log, env.log)


def test_a_wrong_shape_or_a_nan_dose_costs_its_own_episode():
    inner = Faulty([2], observation=[1, 2])
    inner.observation_space = inner.action_space = gym.spaces.Box(0, 9, ())
    env = opegym.RecordTrajectories(inner)
    for action in (1.0, 1.0, np.nan, 1.0):
        env.reset(), [env.step(action) for _ in range(3)]
    with pytest.warns(UserWarning, match="bad observation.*bad action"):
        assert env.log.returns().tolist() == [3, 12]


@pytest.mark.filterwarnings("ignore:The recorder left out")
def test_each_episode_left_out_is_counted_once_across_saves(tmp_path):
    env = opegym.RecordTrajectories(Faulty([2, 4, 6], reward=np.nan), tmp_path)
    for _ in range(6):
        env.reset()
        for _ in range(3):
            env.set_propensity(0.5, policy_version=1)
            env.step(0), env._destination.save()
    env.close(), env.close()
    on_disk = opegym.read_log(tmp_path).info.notes
    assert opegym.scan_log(tmp_path).info.notes == on_disk
    assert on_disk == env.log.info.notes == (note("3 episodes", "reward"),)
    assert opegym.read_log(tmp_path).returns().tolist() == [3, 9, 15]
    assert_same_rows(opegym.read_log(tmp_path), env.log)


def test_a_long_run_is_warned_while_it_runs():
    with pytest.warns(UserWarning, match="found nan"):
        run(opegym.RecordTrajectories(Faulty([1], reward=np.nan)), 700)


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_the_other_environments_of_a_vector_lose_nothing(tmp_path, mode):
    makers = [Faulty, lambda: Faulty([2], observation=9)]
    chosen = {} if mode is AutoresetMode.NEXT_STEP else {"autoreset_mode": mode}
    if chosen and not hasattr(gym.vector, "AutoresetMode"):
        pytest.skip("Gymnasium 1.0 has one mode.")
    envs = gym.vector.SyncVectorEnv(makers, **chosen)
    envs = opegym.RecordVectorTrajectories(envs, tmp_path)
    envs.reset()
    for _ in range(9 if mode is AutoresetMode.SAME_STEP else 11):
        envs.step(np.array([0, 0]))
    with pytest.warns(UserWarning, match="bad observation"):
        envs.close()
    log = opegym.read_log(tmp_path)
    assert (log.returns().tolist(), log.env_index.tolist()) == ([3, 3, 6, 9, 9], [0, 1, 0, 0, 1])


def test_a_refused_propensity_or_action_costs_nothing():
    env = opegym.RecordTrajectories(Faulty())
    env.reset(), env.step(0)
    with pytest.raises(opegym.OpegymError, match="propensity"):
        env.set_propensity(-1.0)
    with pytest.raises(opegym.OpegymError, match="action must be"):
        env.step([0, 1])
    env.step(0), env.step(0)
    assert (env.log.returns().tolist(), env.log.info.notes) == ([3], ())
