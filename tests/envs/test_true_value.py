import itertools
import pickle

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import opegym
from support import SecondHot, assert_mean_near, maintenance, random_table

ODD_STEPS = [[[1 - t % 2, t % 2]] * 2 for t in range(12)]


@pytest.mark.parametrize(
    ("policy", "value", "discounted"),
    [
        ("expert", -13.080991736, None),
        ("fix-if-hot", -13.080991736, -7.861881221),
        ("always-fix", -13.0, -8.175704635),
        ("never-fix", -55.418658283, -28.167035761),
        ("uniform", -17.074368768, -10.264005580),
        ([[0.9, 0.1], [0.1, 0.9]], -13.874509172, -8.338574097),
        (ODD_STEPS, -13.9, None),
        (SecondHot(), -22.063403357, None),
        (lambda hot: [1 - hot, hot], -13.080991736, None),
        ({0: 0, 1: {1: 1}}, -13.080991736, None),
    ],
)
def test_maintenance_values(policy, value, discounted):
    assert opegym.true_value(maintenance(), policy) == pytest.approx(value, abs=1e-9)
    if discounted is not None:
        assert opegym.true_value(maintenance(), policy, gamma=0.9) == pytest.approx(
            discounted, abs=1e-9
        )


@pytest.mark.parametrize("observe_step", [False, True])
def test_nonstationary_values(observe_step):
    env = gym.make("Nonstationary-MDP-v0", observe_step=observe_step)
    values = {
        "optimal": 1.712787648,
        "uniform": 0.355186658767578,
        "always-0": -0.229554432,
        "always-1": 1.0198697472,
    }
    assert {name: opegym.true_value(env, name) for name in values} == pytest.approx(
        values, abs=1e-9
    )


def test_an_observed_step_serves_as_a_clock():
    value = opegym.true_value(maintenance(observe_step=True), lambda o: [1 - o[1] % 2, o[1] % 2])
    assert value == pytest.approx(-13.9)


@given(st.integers(0, 10**6))
def test_memory_policy_value_equals_a_sum_over_all_trajectories(seed):
    rng = np.random.default_rng(seed)
    start, moves, seen = (
        random_table(rng, 2),
        random_table(rng, 3, 2, 2, 2),
        random_table(rng, 2, 2),
    )
    rewards, choice, update = (
        rng.normal(size=(3, 2, 2)),
        random_table(rng, 3, 2, 2),
        rng.integers(3, size=(3, 2, 2)),
    )

    class Machine(opegym.Policy):
        def probabilities(self, observation, step, memory):
            return choice[memory, observation]

        def remember(self, memory, observation, action):
            return update[memory, observation, action]

    def value(step, state, memory):
        return step < 3 and sum(
            seen[state, o] * choice[memory, o, a] * moves[step, state, a, s]
            * (rewards[step, state, a] + 0.9 * value(step + 1, s, update[memory, o, a]))
            for o, a, s in itertools.product(range(2), repeat=3)
        )  # fmt: skip

    model = opegym.TabularModel(start=start, transitions=moves, rewards=rewards, emissions=seen)
    found = opegym.true_value(gym.make("Tabular-v0", model=model), Machine(), gamma=0.9)
    assert found == pytest.approx(sum(start[s] * value(0, s, 0) for s in range(2)))


def test_time_limits_count():
    limited = gym.make("Maintenance-POMDP-v0", max_episode_steps=3)
    assert opegym.true_value(limited, "always-fix") == pytest.approx(-4)
    log = opegym.collect(limited, "always-fix", 5, seed=0)
    assert log.steps == 15
    assert log.truncated.all()
    assert not log.terminated.any()


def test_frozen_lake_from_its_own_table():
    env = gym.make("FrozenLake-v1", max_episode_steps=15)
    down_or_right = [0, 0.5, 0.5, 0]
    assert_mean_near(
        opegym.collect(env, down_or_right, 2500, seed=0).returns(),
        opegym.true_value(env, down_or_right),
    )


@pytest.mark.parametrize(
    ("env", "policy", "message"),
    [
        (gym.make("CartPole-v1"), opegym.StatePolicy(0), "HideState"),
        (gym.make("MountainCar-v0", max_episode_steps=-1), 1, "still running after 10,000"),
        (opegym.DelayAction(opegym.RecordTrajectories(maintenance())), 0, "recorder"),
        (maintenance(), "fix-if-cold", "Did you mean 'fix-if-hot'"),
        (maintenance(), [[1, 0]] * 3, r"shape \(2, 2\).*found \(3, 2\)"),
        (maintenance(), [[1, 0], [0.5, 0.4]], r"row \[1\] sums to 0.9"),
        (maintenance(), ODD_STEPS[:5], "covers 5 steps"),
        (maintenance(), lambda hot: hot + 2, "probability for each action"),
        ("Maintenance-POMDP-v0", "uniform", "gym.make"),
    ],
)
def test_refusals(env, policy, message):
    with pytest.raises(opegym.OpegymError, match=message):
        opegym.true_value(env, policy)


def test_the_copies_in_a_vector_count_with_their_own_wrappers():
    def vector(*makers):
        return gym.vector.SyncVectorEnv(makers)

    assert opegym.true_value(vector(maintenance, maintenance), "always-fix") == pytest.approx(
        opegym.true_value(maintenance(), "always-fix")
    )
    for other, message in [
        (lambda: gym.wrappers.TransformReward(maintenance(), abs), "environments differ"),
        (lambda: maintenance(max_episode_steps=3), "environments differ"),
    ]:
        with pytest.raises(opegym.OpegymError, match=message):
            opegym.true_value(vector(maintenance, other), "always-fix")


def test_a_wrapper_is_known_by_what_it_does_and_not_by_its_name():
    class Monitor(gym.RewardWrapper):
        def reward(self, reward):
            return 10 * reward

    class Renamed(gym.wrappers.RecordEpisodeStatistics):
        pass

    class FinedAtTheLimit(gym.wrappers.TimeLimit):
        def step(self, action):
            observation, reward, terminated, truncated, info = super().step(action)
            return observation, reward - 100 * truncated, terminated, truncated, info

    exact = opegym.true_value(maintenance(), "always-fix")
    assert opegym.true_value(Renamed(maintenance()), "always-fix") == exact
    for env in (Monitor(maintenance()), FinedAtTheLimit(maintenance(), 3)):
        assert opegym.true_value(env, "always-fix", episodes=3) < -100
        assert opegym.collect(env, "always-fix", 3, seed=0).returns().max() < -100


def test_a_simulated_value_is_seeded_discounted_and_has_its_standard_error():
    exact = opegym.true_value(maintenance(), "uniform", gamma=0.9)
    wrapped = gym.wrappers.TransformReward(maintenance(), lambda reward: reward)
    value, again, other = (
        opegym.true_value(wrapped, "uniform", gamma=0.9, episodes=200, seed=seed)
        for seed in (0, 0, 1)
    )
    deviation = opegym.collect(maintenance(), "uniform", 5000, seed=0).returns(0.9).std()
    assert exact.standard_error == 0
    assert value == again != other
    assert value == pytest.approx(exact, abs=4 * value.standard_error)
    assert value.standard_error == pytest.approx(deviation / 200**0.5, rel=0.25)
    assert pickle.loads(pickle.dumps(value)).standard_error == value.standard_error


@pytest.mark.parametrize("force", [10.0, 3.0])
def test_a_simulated_value_is_that_of_the_environment_as_it_now_is(force):
    env = gym.make("CartPole-v1", max_episode_steps=25)
    env.unwrapped.force_mag = force
    hard = opegym.DelayAction(opegym.HideState(env, [0, 2]), 2)
    value = opegym.true_value(hard, 1, episodes=100)
    assert value == pytest.approx(opegym.collect(hard, 1, 100, seed=1).returns().mean(), abs=1)


def test_a_recorder_does_not_see_the_simulation():
    recorder = opegym.RecordTrajectories(gym.make("Acrobot-v1", max_episode_steps=3))
    assert opegym.true_value(recorder, "uniform", episodes=2) == -3
    assert len(recorder.log) == 0


def test_a_function_of_a_tabular_state_has_an_exact_value():
    value = opegym.true_value(maintenance(), opegym.StatePolicy(lambda broken: broken))
    assert value == pytest.approx(opegym.true_value(maintenance(), opegym.StatePolicy(np.eye(2))))
    assert value.standard_error == 0
