"""A frozen model gets the inputs that it was trained on, or the result says that it did not."""

import zipfile

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.wrappers import FlattenObservation, FrameStackObservation, ReshapeObservation

import opegym
from support import assert_same_rows, codes, maintenance, toy_text

sb3 = pytest.importorskip("stable_baselines3")
contrib = pytest.importorskip("sb3_contrib")
from stable_baselines3.common.env_util import make_vec_env  # noqa: E402
from stable_baselines3.common.envs import BitFlippingEnv  # noqa: E402
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize  # noqa: E402


def ppo(env, agent=sb3.PPO, policy="MlpPolicy", **keywords):
    """A model that never trains, with weights large enough for its inputs to matter."""
    layers = {"net_arch": [8], "ortho_init": False}
    model = agent(policy, env, n_steps=32, batch_size=32, seed=0, policy_kwargs=layers, **keywords)
    model.train = lambda: None
    return model


def saved(model, tmp_path):
    model.save(tmp_path / "model.zip", exclude=["train"])
    return tmp_path / "model.zip"


def recorded(model):
    recorder = opegym.RecordCallback()
    model.learn(64, callback=recorder)
    return recorder.log


def short(name):
    return gym.make(name, max_episode_steps=6)


def with_fixed_statistics(make_env):
    envs = VecNormalize(make_vec_env(make_env, 2, seed=0), training=False)
    for moments in envs.obs_rms.values() if isinstance(envs.obs_rms, dict) else [envs.obs_rms]:
        moments.mean, moments.var = moments.mean + 0.1, moments.var / 25
    return envs


def assert_acts_as_the_logger_did(log, policy):
    weights = opegym.evaluate(log, policy, method="is").diagnostics
    assert [weights["mean_weight"], weights["largest_weight"]] == pytest.approx([1, 1], abs=1e-3)


def in_a_dict():
    env = short("CartPole-v1")
    space = gym.spaces.Dict({"pole": env.observation_space})
    return gym.wrappers.TransformObservation(env, lambda seen: {"pole": seen}, space)


@pytest.mark.parametrize(
    ("make_env", "agent", "policy"),
    [
        (lambda: short("CartPole-v1"), sb3.PPO, "MlpPolicy"),
        (lambda: short("Pendulum-v1"), sb3.PPO, "MlpPolicy"),
        (lambda: short("CartPole-v1"), contrib.RecurrentPPO, "MlpLstmPolicy"),
        (in_a_dict, sb3.PPO, "MultiInputPolicy"),
    ],
)
def test_a_stack_above_normalisation(make_env, agent, policy, tmp_path):
    envs = with_fixed_statistics(make_env)
    model = ppo(VecFrameStack(envs, 3), agent, policy)
    log = recorded(model)
    assert_acts_as_the_logger_did(log, model)
    envs.save(tmp_path / "statistics.pkl")
    loaded = opegym.from_sb3(saved(model, tmp_path), normalize=tmp_path / "statistics.pkl")
    assert_acts_as_the_logger_did(log, loaded)


def test_a_stack_on_the_first_axis_is_read_from_the_shapes(tmp_path):
    envs = with_fixed_statistics(lambda: ReshapeObservation(short("CartPole-v1"), (2, 2)))
    model = ppo(VecFrameStack(envs, 3, channels_order="first"))
    log = recorded(model)
    assert_acts_as_the_logger_did(log, opegym.from_sb3(saved(model, tmp_path), normalize=envs))


def test_such_a_model_acts_alike_on_stacked_observations():
    model = ppo(VecFrameStack(with_fixed_statistics("CartPole-v1"), 2))
    stacked = FlattenObservation(FrameStackObservation(short("CartPole-v1"), 2))
    ours, theirs = (
        opegym.collect(env, model, 2, seed=0) for env in (short("CartPole-v1"), stacked)
    )
    assert ours.propensity == pytest.approx(theirs.propensity)


def gym_stacked(padding):
    return FlattenObservation(FrameStackObservation(short("CartPole-v1"), 3, padding_type=padding))


@pytest.mark.parametrize(
    ("make_training_env", "padding"),
    [
        (lambda: gym_stacked("reset"), "reset"),
        (lambda: gym_stacked("zero"), "zero"),
        (lambda: VecFrameStack(make_vec_env("CartPole-v1"), 3), "zero"),
        (lambda: VecNormalize(VecFrameStack(make_vec_env("CartPole-v1"), 3), clip_obs=0.1), "zero"),
    ],
)
def test_a_stacked_model_on_single_frames(make_training_env, padding):
    model = ppo(make_training_env())
    envs = (short("CartPole-v1"), gym_stacked(padding))
    ours, theirs = (opegym.collect(env, model, 2, seed=0) for env in envs)
    assert ours.propensity == pytest.approx(theirs.propensity)


def test_a_stacked_model_has_one_exact_value_with_or_without_the_wrapper(tmp_path):
    env = FrameStackObservation(maintenance(), 3, padding_type="zero")
    model = ppo(env)
    assert opegym.true_value(env, model) == pytest.approx(opegym.true_value(maintenance(), model))
    with pytest.raises(opegym.OpegymError, match="stacked frames, load it with its environment"):
        opegym.true_value(maintenance(), opegym.from_sb3(saved(model, tmp_path)))


def test_statistics_of_another_environment_are_refused():
    with pytest.raises(opegym.OpegymError, match="statistics are for"):
        opegym.from_sb3(ppo("CartPole-v1"), normalize=with_fixed_statistics("Pendulum-v1"))


@pytest.mark.parametrize("normalise", [None, "rewards", "observations"])
@pytest.mark.parametrize("name", ["CartPole-v1", "MountainCar-v0"])
@pytest.mark.filterwarnings("ignore:.*VecNormalize")
def test_a_saved_dqn_without_its_statistics_is_doubted(name, normalise, tmp_path):
    envs = make_vec_env(name, 1, seed=0)
    envs = VecNormalize(envs, norm_obs=normalise == "observations") if normalise else envs
    model = sb3.DQN("MlpPolicy", envs, buffer_size=100, policy_kwargs={"net_arch": [4]}, seed=0)
    path = saved(model.learn(64), tmp_path)
    log = opegym.collect(gym.make(name, max_episode_steps=30), "uniform", 10, seed=0)
    estimate = opegym.evaluate(log, opegym.from_sb3(path), method="wis")
    assert ("missing-normalization" in codes(estimate)) == (normalise == "observations")
    assert "no VecNormalize statistics" in str(estimate.assumptions)
    for settled in (model, opegym.from_sb3(path, normalize=False)):
        assert "ormaliz" not in str(opegym.evaluate(log, settled, method="wis"))


def test_a_saved_ppo_without_its_statistics_is_doubted_but_the_logger_is_not(tmp_path):
    model = ppo(with_fixed_statistics(lambda: short("CartPole-v1")))
    log = recorded(model)
    with pytest.warns(UserWarning, match="VecNormalize"):
        policy = opegym.from_sb3(saved(model, tmp_path))
    estimates = opegym.compare(log, {"raw": policy}, method="wis").estimates
    assert "missing-normalization" in codes(estimates["raw"]) - codes(estimates["logger"])


@pytest.mark.parametrize("agent", [sb3.PPO, sb3.SAC])
def test_gsde_acts_as_predict_does(agent, tmp_path):
    layers = {"net_arch": [8], "log_std_init": -1}
    model = agent("MlpPolicy", "Pendulum-v1", use_sde=True, seed=3, policy_kwargs=layers)
    path = saved(model, tmp_path)
    for given, twin in ((model, model), (path, agent.load(path))):
        log = opegym.collect(short("Pendulum-v1"), opegym.from_sb3(given), 1, seed=0)
        noisy, plain = (twin.predict(log.observation.copy(), deterministic=x)[0] for x in (0, 1))
        assert log.action == pytest.approx(noisy, abs=1e-5)
        assert log.action != pytest.approx(plain, abs=1e-3)


def test_a_her_model_is_recorded_and_loads_without_an_environment(tmp_path):
    env = BitFlippingEnv(3)
    model = sb3.DQN(
        "MultiInputPolicy", env, replay_buffer_class=sb3.HerReplayBuffer, buffer_size=100, seed=0
    )
    assert recorded(model).steps == 64
    policy = opegym.from_sb3(saved(model, tmp_path), deterministic=True)
    log = opegym.collect(env, policy, 2, seed=0)
    seen = log.info.observation_space.decode(log.observation)
    assert (log.action == model.predict(seen, deterministic=True)[0]).all()


def test_a_file_that_sb3_cannot_load_is_named(tmp_path):
    with zipfile.ZipFile(saved(ppo("CartPole-v1"), tmp_path)) as whole:
        settings = whole.read("data")
    with zipfile.ZipFile(tmp_path / "weightless.zip", "w") as part:
        part.writestr("data", settings)
    with pytest.raises(opegym.OpegymError, match=r"cannot load .*weightless\.zip"):
        opegym.from_sb3(tmp_path / "weightless.zip")


def test_a_deterministic_models_probabilities_are_one_hot():
    env = maintenance(observe_step=True)
    model = ppo(env)
    policy, seen = opegym.from_sb3(model, deterministic=True), np.array([[0, 0], [1, 5]])
    expected = np.eye(2)[model.predict(seen, deterministic=True)[0]]
    assert (policy.probabilities(seen, np.zeros(2), np.zeros(2)) == expected).all()
    as_function = opegym.true_value(env, lambda o: model.predict(o, deterministic=True)[0])
    assert opegym.true_value(env, policy) == pytest.approx(as_function)


def test_a_deterministic_maskable_model_takes_its_best_allowed_action():
    env = toy_text("Taxi", max_episode_steps=5)
    model = ppo(env, contrib.MaskablePPO)
    log = opegym.collect(env, opegym.from_sb3(model, deterministic=True), 6, seed=0)
    seen, masks = log.observation.copy(), log.action_mask.copy()
    assert (log.action == model.predict(seen, action_masks=masks, deterministic=True)[0]).all()
    assert (log.action != model.predict(seen, deterministic=True)[0]).any()


def test_a_subclass_of_the_maskable_policy_obeys_masks(tmp_path):
    class Custom(contrib.ppo_mask.MlpPolicy):
        pass

    env = toy_text("Taxi", max_episode_steps=5)
    stock, custom = (ppo(env, contrib.MaskablePPO, policy) for policy in ("MlpPolicy", Custom))
    log = opegym.collect(env, stock, 6, seed=0)
    for model in (custom, opegym.from_sb3(saved(custom, tmp_path), trust=True)):
        assert_same_rows(opegym.collect(env, model, 6, seed=0), log)
