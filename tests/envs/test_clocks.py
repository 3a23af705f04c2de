import gymnasium as gym
import pytest
from gymnasium.wrappers import TimeLimit

import opegym
from support import maintenance

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


class Repeat(gym.Wrapper):
    """A user's own frame skip, which no list of known wrappers would catch."""

    def __init__(self, env, times=4):
        super().__init__(env)
        self.times = times

    def step(self, action):
        for _ in range(self.times):
            result = self.env.step(action)
            if result[2] or result[3]:
                break
        return result


def car(limit=20):
    return gym.make("MountainCar-v0", max_episode_steps=limit)


@pytest.mark.parametrize(
    ("name", "mode", "limit"),
    [("CartPole-v1", None, 5), ("MountainCar-v0", "async", 210), ("MountainCar-v0", "sync", 6)],
)
def test_the_limit_given_to_make_vec_is_the_horizon(name, mode, limit):
    envs = gym.make_vec(name, 2, mode, max_episode_steps=limit)
    log = opegym.collect(envs, "uniform", 2, seed=0)
    envs.close()
    assert opegym.read_log(log.to_arrow()).info.horizon == log.lengths.max() == limit


@pytest.mark.parametrize(
    ("make", "horizon", "length"),
    [
        (lambda: Repeat(car()), None, 5),
        (lambda: Repeat(maintenance()), None, 3),
        (lambda: Repeat(car(), times=1), 20, 20),
        (lambda: TimeLimit(Repeat(car()), 3), 3, 3),
        (lambda: TimeLimit(Repeat(car()), 10), None, 5),
        (lambda: gym.vector.SyncVectorEnv([lambda: Repeat(car())] * 2), None, 5),
        (lambda: gym.vector.AsyncVectorEnv([lambda: Repeat(car())] * 2), None, 5),
        (lambda: gym.vector.AsyncVectorEnv([car] * 2), 20, 20),
    ],
)
def test_a_limit_beneath_a_frame_skip_is_not_the_horizon(make, horizon, length):
    env = make()
    log = opegym.collect(env, "uniform", 2, seed=0)
    env.close()
    assert (log.info.horizon, set(log.lengths)) == (horizon, {length})


def test_runs_with_a_frame_skip_share_a_folder(tmp_path):
    for _ in range(2):
        with opegym.RecordTrajectories(Repeat(car()), tmp_path) as env:
            opegym.collect(env, "uniform", 2)
    for log in (opegym.read_log(tmp_path), opegym.scan_log(tmp_path)):
        assert (len(log), log.info.horizon) == (4, None)


def test_two_known_horizons_never_share_a_folder(tmp_path):
    for name, env in (("a", Repeat(car())), ("b", car(5)), ("c", car(6))):
        opegym.collect(env, "uniform", 1).save(tmp_path / f"{name}.parquet")
    with pytest.raises(opegym.OpegymError, match="horizon 6, where 5"):
        opegym.read_log(tmp_path)
