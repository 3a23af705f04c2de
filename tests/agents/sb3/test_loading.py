"""Ordinary files load as they are, and none runs its own code unless it is trusted."""

import io
import os
import pickle
import zipfile

import gymnasium as gym
import numpy as np
import pytest

import opegym
from support import assert_same_rows

sb3 = pytest.importorskip("stable_baselines3")
contrib = pytest.importorskip("sb3_contrib")
import torch  # noqa: E402
from stable_baselines3.common.env_util import make_vec_env  # noqa: E402
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike  # noqa: E402
from stable_baselines3.common.torch_layers import FlattenExtractor  # noqa: E402
from stable_baselines3.common.vec_env import VecNormalize  # noqa: E402

POLE, PENDULUM = "CartPole-v1", "Pendulum-v1"
LEAN = {
    "optimize_memory_usage": True,
    "replay_buffer_kwargs": {"handle_timeout_termination": False},
}


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


class OwnExtractor(FlattenExtractor):
    def forward(self, observations):
        return -super().forward(observations)


def played(name, policy):
    return opegym.collect(gym.make(name, max_episode_steps=4), policy, 2, seed=0)


@pytest.mark.parametrize(
    ("agent", "name", "keywords", "network"),
    [
        (sb3.PPO, POLE, {"clip_range": lambda x: 0.2 * x}, {"net_arch": {"pi": [4], "vf": [2]}}),
        (sb3.A2C, PENDULUM, {}, {"optimizer_class": RMSpropTFLike, "log_std_init": np.float32(-1)}),
        (sb3.DQN, POLE, LEAN, {"features_extractor_class": FlattenExtractor}),
        (sb3.SAC, PENDULUM, {}, {"optimizer_class": torch.optim.AdamW}),
        (sb3.TD3, PENDULUM, {}, {}),
        (sb3.DDPG, PENDULUM, {}, {}),
        (contrib.TRPO, POLE, {}, {}),
        (contrib.TQC, PENDULUM, {}, {}),
        (contrib.CrossQ, PENDULUM, {}, {}),
        (contrib.ARS, PENDULUM, {"zero_policy": False}, {}),
    ],
)
def test_an_ordinary_file_is_the_model_that_saved_it(agent, name, keywords, network, tmp_path):
    network = {"net_arch": [4], "activation_fn": torch.nn.LeakyReLU, **network}
    schedule = {"learning_rate": lambda left: np.float64(1e-3) * left}
    model = agent("MlpPolicy", name, policy_kwargs=network, seed=0, **schedule, **keywords)
    model.save(tmp_path / "model.zip")
    loaded = opegym.from_sb3(tmp_path / "model.zip")
    assert loaded.description.startswith(f"The target is the {agent.__name__} model")
    assert_same_rows(played(name, loaded), played(name, model))


@pytest.fixture
def model():
    return sb3.A2C("MlpPolicy", POLE, policy_kwargs={"net_arch": [4]}, seed=0)


def test_what_acting_does_not_need_is_never_read(model, tmp_path):
    model.extra = model.lr_schedule = MakesFolder(tmp_path / "ran")
    model.save(tmp_path / "model.zip")
    assert_same_rows(played(POLE, opegym.from_sb3(tmp_path / "model.zip")), played(POLE, model))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "place", ["policy_class", "observation_space", "_last_obs", "weights", "statistics"]
)
def test_code_in_any_part_that_is_needed_is_refused(model, place, tmp_path):
    code, path, keywords = MakesFolder(tmp_path / "ran"), tmp_path / "model.zip", {}
    setattr(model, place, code)
    model.save(path, exclude=["policy"])
    if place == "weights":
        torch.save({"weight": code}, weights := io.BytesIO())
        with zipfile.ZipFile(path) as archive:
            settings = archive.read("data")
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("data", settings), archive.writestr("policy.pth", weights.getvalue())
    if place == "statistics":
        (statistics := tmp_path / "statistics.pkl").write_bytes(pickle.dumps(code))
        keywords["normalize"] = statistics
    with pytest.raises(opegym.OpegymError, match="trust=True, or --trust"):
        opegym.from_sb3(path, **keywords)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("protocol", [4, 5])
def test_statistics_keep_their_numbers(protocol, tmp_path):
    def make():
        return gym.wrappers.ReshapeObservation(gym.make(POLE), (2, 2))

    envs = VecNormalize(make_vec_env(make, seed=0))
    model = sb3.A2C("MlpPolicy", envs, seed=0).learn(10)
    envs.obs_rms.mean = np.asfortranarray(envs.obs_rms.mean).astype(">f8")
    (tmp_path / "statistics.pkl").write_bytes(pickle.dumps(envs, protocol))
    loaded = opegym.from_sb3(model, normalize=tmp_path / "statistics.pkl")
    assert_same_rows(*(opegym.collect(make(), x, 2, seed=0) for x in (loaded, model)))


def test_a_class_of_your_own_needs_trust_everywhere(cli, tmp_path):
    model = sb3.A2C("MlpPolicy", POLE, policy_kwargs={"features_extractor_class": OwnExtractor})
    model.save(path := tmp_path / "run" / "own_5_steps.zip")
    with pytest.raises(opegym.OpegymError, match="trust=True"):
        opegym.load_checkpoints(path.parent)
    (loaded,) = opegym.load_checkpoints(path.parent, trust=True).values()
    assert_same_rows(played(POLE, loaded), played(POLE, model))
    log = tmp_path / "log.parquet"
    for command in [
        ("collect", POLE, "--policy", path, "--episodes", 5, "--seed", 0, "-o", log),
        ("evaluate", log, "--policy", path, "--method", "wis"),
        ("compare", log, "--policy", path, "--checkpoints", path.parent, "--method", "wis"),
    ]:
        refused = cli(*command)
        assert (refused.status, "--trust" in refused.err) == (2, True)
        assert cli(*command, "--trust").status == 0
