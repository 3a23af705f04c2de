"""The wrappers that make any environment hard, and the loggers that see through them."""

import pickle

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import opegym
from opegym import DelayAction, DriftParameters, HideState, StatePolicy
from support import assert_same_rows, maintenance

MODES = list(getattr(gym.vector, "AutoresetMode", [None]))
FOLLOWS_THE_POLE = StatePolicy(lambda state: [0.2, 0.8] if state[3] > 0 else [0.8, 0.2])


def cart_pole():
    return gym.make("CartPole-v1", max_episode_steps=30)


def sync(make, mode):
    return gym.vector.SyncVectorEnv([make] * 3, **({"autoreset_mode": mode} if mode else {}))


def everywhere(wrap, name, **keywords):
    """A wrapped environment alone, over a native vector, and inside and over a synchronous one."""
    yield wrap(gym.make(name, **keywords))
    yield wrap(gym.make_vec(name, 3, **keywords))
    for mode in MODES:
        yield sync(lambda: wrap(gym.make(name, **keywords)), mode)
        yield wrap(sync(lambda: gym.make(name, **keywords), mode))


@pytest.mark.slow
def test_a_confounded_cart_pole_misleads_the_naive_estimate_but_not_ours():
    env = HideState(cart_pole(), show=[0, 2])
    log, truth = (
        opegym.collect(env, FOLLOWS_THE_POLE, 300, seed=0),
        opegym.true_value(env, "uniform"),
    )
    assert log.propensity is None
    assert log.hidden_state is None
    naive, ours = opegym.evaluate(log, "uniform", method="dr"), opegym.evaluate(log, "uniform")
    assert naive.interval.low > truth + 4 * truth.standard_error
    assert ours.verdict != "supported" or truth in ours.interval


def test_the_oracle_logs_the_whole_state_and_the_true_propensities():
    for env in everywhere(lambda env: HideState(env, [0, 2]), "CartPole-v1"):
        log = opegym.collect(env, FOLLOWS_THE_POLE, 7, seed=0, oracle=True)
        assert (log.observation == log.hidden_state[:, [0, 2]]).all()
        follows = log.action == (log.hidden_state[:, 3] > 0)
        assert log.propensity == pytest.approx(np.where(follows, 0.8, 0.2))
        assert log.final_observation.shape == (7, 2)


def test_a_state_is_read_from_other_processes():
    envs = gym.make_vec("CartPole-v1", 2, "async", wrappers=[lambda env: HideState(env, [3])])
    log = opegym.collect(envs, StatePolicy(lambda state: int(state[2] > 0)), 3, oracle=True, seed=0)
    envs.close()
    assert (log.action == (log.hidden_state[:, 2] > 0)).all()


def test_propensities_can_be_had_without_the_state_and_left_out_for_any_logger():
    env = HideState(cart_pole(), [0, 2])
    log = opegym.collect(env, FOLLOWS_THE_POLE, 3, seed=0, propensities=True)
    assert set(log.propensity) == {0.2, 0.8}
    assert log.hidden_state is None
    assert opegym.collect(env, "uniform", 3, propensities=False).propensity is None


def test_noise_has_its_deviation_and_the_log_holds_what_the_agent_saw():
    def sign(seen):
        return int(seen[0] > 0)

    for env in everywhere(lambda env: HideState(env, [2], noise=0.5), "CartPole-v1"):
        log = opegym.collect(env, sign, 12, seed=0, oracle=True)
        assert (log.observation[:, 0] - log.hidden_state[:, 2]).std() == pytest.approx(0.5, rel=0.2)
        assert (log.action == (log.observation[:, 0] > 0)).all()
        assert_same_rows(log, opegym.collect(env, sign, 12, seed=0, oracle=True))


def as_dict(env):
    space = gym.spaces.Dict(
        dict(zip(["hand", "dealer", "ace"], env.observation_space, strict=True))
    )
    return gym.wrappers.TransformObservation(
        env, lambda x: {"hand": x[0], "dealer": x[1], "ace": x[2]}, space
    )


@pytest.mark.parametrize(
    ("make", "keywords", "expected"),
    [
        (lambda: gym.make("Blackjack-v1"), {"show": [1]}, lambda x: (x[1],)),
        (
            lambda: as_dict(gym.make("Blackjack-v1")),
            {"show": ["hand"]},
            lambda x: {"hand": x["hand"]},
        ),
        (lambda: gym.make("Decoupled-POMDP-v0"), {"show": [1]}, lambda x: x[1:]),
        (cart_pole, {"show": lambda x: x[2] + x[3]}, lambda x: [x[2] + x[3]]),
        (
            cart_pole,
            {"show": lambda x: int(x[2] > 0), "observation_space": gym.spaces.Discrete(2)},
            lambda x: x[2] > 0,
        ),
    ],
)
def test_show_takes_indices_keys_or_a_function(make, keywords, expected):
    env, envs = HideState(make(), **keywords), HideState(sync(make, None), **keywords)
    shown, batch = env.reset(seed=0)[0], envs.reset(seed=0)[0]
    assert shown in env.observation_space
    assert batch in envs.observation_space
    np.testing.assert_equal(shown, expected(make().reset(seed=0)[0]))


def test_each_episode_has_its_own_delayed_actions():
    keywords = {"broken_cost": 0, "horizon": 5}
    for env in everywhere(lambda env: DelayAction(env, 2), "Maintenance-POMDP-v0", **keywords):
        log = opegym.collect(env, "uniform", 12, seed=0)
        chosen, paid = log.action.reshape(-1, 5), -log.reward.reshape(-1, 5)
        assert (paid[:, :2] == 0).all()
        assert (paid[:, 2:] == chosen[:, :3]).all()


def test_an_environments_own_logger_sees_its_state_through_wrappers():
    env = HideState(DelayAction(gym.make("Maintenance-Sensors-v0"), 1), [1])
    log = opegym.collect(env, "expert", 5, seed=0, oracle=True)
    assert log.propensity == pytest.approx(np.where(log.action == log.hidden_state[:, 2], 0.9, 0.1))
    log = opegym.collect(env, StatePolicy("fix-if-hot"), 5, seed=0, oracle=True)
    assert (log.action == (log.hidden_state[:, 0] > 1.25)).all()


def test_parameters_drift_across_episodes_and_start_again_with_a_seed():
    env = DriftParameters(cart_pole(), {"gravity": (10, 20)}, episodes=3)
    found = []
    for seed in (0, None, None, None, 1):
        env.reset(seed=seed)
        found.append(env.unwrapped.gravity)
    assert found == [10, 15, 20, 20, 10]
    envs = gym.make_vec("Maintenance-Sensors-v0", 2, horizon=1, broken_cost=0)
    log = opegym.collect(DriftParameters(envs, {"fix_cost": (0, 4)}, 5), "always-fix", 6, seed=0)
    assert log.returns().tolist() == [0, 0, -2, -2, -4, -4]


def hard():
    env = DriftParameters(gym.make("Maintenance-Sensors-v0"), {"heat": (2, 3)}, 10)
    return HideState(DelayAction(env, 2), [0], noise=0.1)


@pytest.mark.filterwarnings("ignore:.*(infinity|unwrapped)")
def test_the_wrappers_keep_gymnasiums_conventions():
    env = hard()
    check_env(env, skip_render_check=True)
    remade = gym.make(gym.envs.registration.EnvSpec.from_json(env.spec.to_json()))
    for other in (remade, pickle.loads(pickle.dumps(env))):
        assert_same_rows(*(opegym.collect(x, "expert", 4, seed=0) for x in (env, other)))


def test_sb3_trains_under_the_wrappers_and_its_models_can_see_the_state():
    sb3 = pytest.importorskip("stable_baselines3")
    pytest.importorskip("stable_baselines3.common.env_checker").check_env(hard())
    assert sb3.A2C("MlpPolicy", hard(), seed=0).learn(15).num_timesteps == 15
    model = sb3.DQN("MlpPolicy", cart_pole(), buffer_size=1, seed=0)
    logger = StatePolicy(opegym.from_sb3(model, deterministic=True))
    log = opegym.collect(HideState(cart_pole(), [0]), logger, 3, seed=0, oracle=True)
    assert (log.action == model.predict(log.hidden_state, deterministic=True)[0]).all()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: HideState(cart_pole(), [4]), "Unknown part of the observation 4"),
        (lambda: HideState(cart_pole(), [True, False]), "Unknown part"),
        (lambda: HideState(cart_pole(), []), "show must be"),
        (lambda: HideState(maintenance(), [0]), "show must be"),
        (lambda: HideState(maintenance(), noise=1), "noise needs a Box"),
        (lambda: HideState("CartPole-v1", [0]), "gym.make"),
        (lambda: DelayAction(cart_pole(), -1), "steps"),
        (lambda: DelayAction(cart_pole(), fill=2), "fill must be"),
        (lambda: DriftParameters(cart_pole(), {"gravit": (1, 2)}), "Did you mean 'gravity'"),
        (lambda: DriftParameters(cart_pole(), {"gravity": 2}), "pairs"),
        (lambda: DriftParameters(maintenance(), {"fix_success": (1, 2)}), "fix_success"),
        (lambda: DriftParameters(sync(cart_pole, None), {"gravity": (1, 2)}), "wrap each"),
        (lambda: opegym.collect(hard(), "fix-if-hot", 1), r"StatePolicy\(name\)"),
    ],
)
def test_refusals(make, message):
    with pytest.raises(opegym.OpegymError, match=message):
        make()
