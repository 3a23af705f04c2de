import gymnasium as gym
import numpy as np
import pytest

import opegym
from opegym_envs.autoreset import AutoresetMode
from support import assert_same_rows, maintenance, run_python


class Counter(gym.Env):
    """Counts in a buffer that it reuses. Action 2 ends the episode."""

    def __init__(self):
        parts = {
            "count": gym.spaces.Box(0, 99, (1,)),
            "pair": gym.spaces.Tuple([gym.spaces.Discrete(3, start=-1), gym.spaces.MultiBinary(2)]),
        }
        self.observation_space = gym.spaces.Dict(parts)
        self.action_space = gym.spaces.Discrete(2, start=1)
        self.buffer = {"count": np.zeros(1, np.float32), "pair": (-1, np.array([0, 1], np.int8))}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        # In SAME_STEP mode Gymnasium resets before anyone can copy the final observation.
        self.buffer = {**self.buffer, "count": np.zeros(1, np.float32)}
        return self.buffer, {}

    def step(self, action):
        self.buffer["count"] += 1
        count = float(self.buffer["count"][0])
        return self.buffer, count, bool(action == 2), count == 3, {}


def assert_counts_up(log):
    frame = log.to_pandas()
    assert [o["count"][0] for o in frame.observation] == list(frame.step)
    assert (
        [o["count"][0] for o in frame.next_observation]
        == list(frame.reward)
        == list(frame.step + 1)
    )
    assert list(frame.terminated) == list(frame.action == 2)
    assert list(frame.truncated) == list(frame.step == 2)


def test_records_foreign_spaces_buffers_and_running_episodes(tmp_path):
    env = opegym.RecordTrajectories(Counter())
    assert len(env.log) == 0
    for actions in ([1, 1, 2], [1], [2], [1, 1]):
        env.reset()
        env.set_propensity(0.25)
        for action in actions:
            env.step(action)
    log = env.log
    assert_counts_up(log)
    assert list(log.finished) == [True, False, True, False]
    assert list(np.isnan(log.propensity)) == list(log.step > 0)
    log.save(tmp_path / "log.parquet")
    assert_same_rows(opegym.read_log(tmp_path / "log.parquet"), log)


@pytest.mark.parametrize("mode", AutoresetMode)
def test_each_autoreset_mode(mode):
    chosen = {} if mode is AutoresetMode.NEXT_STEP else {"autoreset_mode": mode}
    if chosen and not hasattr(gym.vector, "AutoresetMode"):
        pytest.skip("Gymnasium 1.0 has one mode.")
    envs = gym.vector.SyncVectorEnv([Counter] * 3, copy=False, **chosen)
    log = opegym.collect(envs, [0.7, 0.3], 200, seed=0)
    assert len(log) == 200
    assert log.finished.all()
    assert set(log.env_index) == {0, 1, 2}
    assert log.propensity == pytest.approx(np.array([0.7, 0.3])[log.action])
    assert_counts_up(log)


@pytest.mark.parametrize("mode", ["vector_entry_point", "sync", "async"])
def test_a_bandits_reset_steps_are_not_transitions(mode):
    envs = opegym.RecordVectorTrajectories(gym.make_vec("Confounded-Bandit-v0", 2, mode))
    envs.reset(seed=0)
    for _ in range(6):
        envs.step(np.array([0, 1]))
    envs.close()
    assert (len(envs.log), envs.log.steps) == (6, 6)
    assert (envs.log.observation[:, 0] > 0).all()


def test_onlookers_lose_what_the_agent_saw_in_secret():
    for env in (maintenance(), gym.wrappers.RecordEpisodeStatistics(maintenance())):
        plain, oracle = (opegym.collect(env, "expert", 50, seed=0, oracle=o) for o in (False, True))
        assert plain.propensity is None
        assert plain.hidden_state is None
        assert plain.prior_observation is not None
        assert (plain.action == oracle.action).all()
        assert oracle.propensity == pytest.approx(
            np.where(oracle.action == oracle.hidden_state, 0.9, 0.1)
        )
    bandit = gym.make("Confounded-Bandit-v0")
    plain, oracle = (opegym.collect(bandit, "behavior", 9, seed=0, oracle=o) for o in (False, True))
    assert (plain.observation.shape, plain.propensity, oracle.hidden_state.shape) == (
        (9, 15),
        None,
        (9, 5),
    )
    with pytest.raises(opegym.OpegymError, match="cannot use what the log hides"):
        opegym.evaluate(oracle, "behavior")


@pytest.mark.parametrize("propensity", [0, -0.7, 1.5, [0.5, 0.5], "half"])
def test_bad_propensity_is_refused(propensity):
    with pytest.raises(opegym.OpegymError, match="ropensit"):
        opegym.RecordTrajectories(maintenance()).set_propensity(propensity)


def test_never_overwrites_unasked(tmp_path):
    path = tmp_path / "run.parquet"
    first, rival = (opegym.RecordTrajectories(maintenance(), path) for _ in range(2))
    opegym.collect(first, "uniform", 3)
    for _ in ("while the first is open", "and after"):
        with pytest.raises(opegym.OpegymError, match="Another run"):
            opegym.collect(rival, "uniform", 4)
        first.close()
    with pytest.raises(opegym.OpegymError, match="already exists"):
        opegym.RecordTrajectories(maintenance(), path)
    assert len(opegym.read_log(path)) == 3
    with opegym.RecordTrajectories(maintenance(), path, overwrite=True) as env:
        opegym.collect(env, "uniform", 5)
    assert len(opegym.read_log(path)) == 5
    assert list(tmp_path.iterdir()) == [path]


def test_a_file_that_appears_during_the_run_is_not_replaced(tmp_path):
    path = tmp_path / "run.parquet"
    env = opegym.RecordTrajectories(maintenance(), path)
    opegym.collect(env, "uniform", 4)
    path.write_text("another's")
    with pytest.raises(opegym.OpegymError, match="Another run"):
        env.close()
    assert path.read_text() == "another's"
    path.unlink()
    env.close()
    assert len(opegym.read_log(path)) == 4


def test_overwrite_takes_the_file_from_an_unclosed_recorder(tmp_path):
    path = tmp_path / "run.parquet"
    old, new = (opegym.RecordTrajectories(maintenance(), path, overwrite=True) for _ in range(2))
    opegym.collect(old, "uniform", 2), opegym.collect(new, "uniform", 3)
    with pytest.raises(opegym.OpegymError, match="Another run"):
        opegym.collect(old, "uniform", 1)
    new.close(), old.close()
    assert len(opegym.read_log(path)) == 3


@pytest.mark.parametrize("name", ["plain/run.parquet", "plain/deep/run", "x" * 300, "dangling"])
def test_an_unwritable_path_is_refused_when_the_recorder_is_made(tmp_path, name):
    (tmp_path / "plain").touch()
    (tmp_path / "dangling").symlink_to(tmp_path / "unmounted")
    with pytest.raises(opegym.OpegymError, match="Cannot write"):
        opegym.RecordTrajectories(maintenance(), tmp_path / name)


@pytest.mark.parametrize("error", ["KeyboardInterrupt", "RuntimeError"])
def test_episodes_survive_an_exception(tmp_path, error):
    script = f"""
import gymnasium as gym, opegym
env = opegym.RecordTrajectories(gym.make("Maintenance-POMDP-v0"), "run.parquet")
opegym.collect(env, "uniform", 7)
raise {error}
"""
    assert error in run_python("-c", script, cwd=tmp_path).stderr
    assert len(opegym.read_log(tmp_path / "run.parquet")) == 7


def vector_of(name, mode):
    if not hasattr(gym.vector, "AutoresetMode"):
        pytest.skip("Gymnasium 1.0 has one mode.")
    return gym.make_vec(name, 2, "sync", vector_kwargs={"autoreset_mode": mode})


def test_a_later_vector_does_not_change_an_earlier_ones_mode():
    training = vector_of("CartPole-v1", "SameStep")
    alone = opegym.collect(training, "uniform", 10, seed=0)
    vector_of("CartPole-v1", "NextStep")
    assert_same_rows(opegym.collect(training, "uniform", 10, seed=0), alone)


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_infos_may_come_as_a_list(mode):
    envs = vector_of("Maintenance-POMDP-v0", mode)
    listed = opegym.collect(gym.wrappers.vector.DictInfoToList(envs), "uniform", 5, seed=0)
    assert listed.prior_observation is not None
    assert_same_rows(listed, opegym.collect(envs, "uniform", 5, seed=0))


def test_a_vector_declares_only_what_holds_for_every_copy():
    envs = gym.vector.SyncVectorEnv(
        [maintenance, lambda: gym.wrappers.TransformReward(maintenance(), lambda x: x - 100)]
    )
    log = opegym.collect(envs, "always-fix", 4, seed=0)
    assert (len(log), log.info.reward_range, log.info.horizon) == (4, None, 12)
    assert log.reward.min() < -100


def test_a_fraction_is_not_cut_to_fit_whole_number_actions():
    doses = gym.spaces.Box(0, 3, (1,), np.int64)
    env = opegym.RecordTrajectories(gym.wrappers.TransformAction(Counter(), lambda _: 2, doses))
    for dose in (2.0, 1.5):
        env.reset(), env.step(np.array([dose]))
    with pytest.warns(UserWarning, match="found 1.5"):
        assert env.log.action.tolist() == [[2]]
