"""A trained model as a fixed policy. We take its probabilities and sample them ourselves."""

import importlib
import json
import os
import pickle
import warnings
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.vec_env import VecNormalize

from opegym_agents.sb3.network import Network
from opegym_core.arrays import Array, FloatArray, IntArray
from opegym_core.data import spaces
from opegym_core.data.spaces import Space
from opegym_core.errors import OpegymError, flag
from opegym_core.policies.base import BasePolicy, ContinuousPolicy, Policy
from opegym_envs.describe import core_space

# By the module of a saved model's policy class. PPO loads any plain actor-critic.
_ALGORITHMS = {
    "stable_baselines3.common.policies": "PPO",
    "stable_baselines3.dqn.policies": "DQN",
    "stable_baselines3.sac.policies": "SAC",
    "stable_baselines3.td3.policies": "TD3",
    "sb3_contrib.common.maskable.policies": "MaskablePPO",
    "sb3_contrib.common.recurrent.policies": "RecurrentPPO",
    "sb3_contrib.qrdqn.policies": "QRDQN",
    "sb3_contrib.tqc.policies": "TQC",
    "sb3_contrib.crossq.policies": "CrossQ",
    "sb3_contrib.ars.policies": "ARS",
}


def is_model(given: object) -> bool:
    return isinstance(given, BaseAlgorithm)


def freeze(model: Any, *, deterministic: bool = False, normalize: Any = None) -> BasePolicy:
    """Return a model or its file as a policy. `opegym.from_sb3` describes the keywords."""
    if isinstance(model, str | os.PathLike):
        model = _load(Path(model).expanduser())
    if not is_model(model):
        raise OpegymError(f"Expected a Stable-Baselines3 model or its file; found {model!r}.")
    if isinstance(normalize, str | os.PathLike):
        normalize = _load_statistics(Path(normalize).expanduser())
    normalize = model.get_vec_normalize_env() if normalize is None else normalize
    if normalize is not None and not isinstance(normalize, VecNormalize):
        raise OpegymError(f"normalize must be a VecNormalize or its file; found {normalize!r}.")
    if (
        normalize is None
        and isinstance(model, OnPolicyAlgorithm)
        and model._last_original_obs is not None
    ):
        warnings.warn(
            "This model was trained under VecNormalize. If that scaled its observations, pass the "
            "statistics: from_sb3(model, normalize=...).",
            stacklevel=2,
        )
    network = Network(model, normalize)
    kinds = (
        (_Continuous, _RecurrentContinuous)
        if hasattr(model.action_space, "low")
        else (_Discrete, _RecurrentDiscrete)
    )
    return kinds[network.recurrent](network, flag("deterministic", deterministic))


def check_spaces(policy: BasePolicy, observations: Space, actions: Space) -> None:
    """Refuse a model that was built for other observations or actions."""
    if not isinstance(policy, _Frozen):
        return
    model = policy.network.model
    for name, space, found in (
        ("observations", model.observation_space, observations),
        ("actions", model.action_space, actions),
    ):
        expected = core_space(space)
        if not _fits(expected, found) or (name == "actions" and expected.counts != found.counts):
            raise OpegymError(f"The model's {name} are {expected}, but here they are {found}.")


def _fits(expected: Space, found: Space) -> bool:
    if isinstance(expected, spaces.Finite):
        return isinstance(found, spaces.Finite) and all(x in expected.labels for x in found.labels)
    if isinstance(expected, spaces.Product) and isinstance(found, spaces.Product):
        alike = (expected.names, len(expected.parts)) == (found.names, len(found.parts))
        return alike and all(map(_fits, expected.parts, found.parts))
    return isinstance(found, spaces.Box) and expected.width == found.width


class _Frozen(BasePolicy):
    def __init__(self, network: Network, deterministic: bool) -> None:
        self.network = network
        self.exploration = (
            network.model.exploration_rate if network.greedy and not deterministic else 0.0
        )
        self.deterministic = deterministic or not (network.has_distribution or self.exploration)
        manner = "sampling its actions"
        if self.deterministic or network.greedy:
            manner = (
                "acting deterministically"
                if self.deterministic
                else f"exploring with ε={self.exploration:g}"
            )
        self.description = f"The target is the {type(network.model).__name__} model, {manner}."


class _Discrete(_Frozen, Policy):
    uses_step = False

    def __init__(self, network: Network, deterministic: bool) -> None:
        super().__init__(network, deterministic)
        self.obeys_masks = network.maskable
        self.takes_likeliest = self.deterministic

    def probabilities(self, observation: Any, step: IntArray, memory: Array) -> FloatArray:
        if self.network.has_distribution:
            return self.network.probabilities(observation, memory)
        count = int(self.network.model.action_space.n)
        best = np.eye(count)[self.network.best_action(observation)]
        return np.asarray((1 - self.exploration) * best + self.exploration / count)


class _Continuous(_Frozen, ContinuousPolicy):
    def sample(self, observation: Any, memory: Array, rng: np.random.Generator) -> Array:
        if not self.network.has_distribution:
            return self.network.best_action(observation)
        gaussian, space = (
            self.network.gaussian(observation, memory),
            self.network.model.action_space,
        )
        noise = 0.0 if self.deterministic else rng.standard_normal(gaussian.mean.shape)
        return gaussian.action(noise).astype(space.dtype).reshape(-1, *space.shape)

    def density(self, observation: Any, memory: Array, action: Array) -> FloatArray:
        if self.deterministic:
            return super().density(observation, memory, action)
        return self.network.gaussian(observation, memory).density(action)


class _Recurrent(_Frozen):
    def initial_memory(self, episodes: int) -> Array:
        return self.network.initial_memory(episodes)

    def remember(self, memory: Array, observation: Any, action: Any) -> Array:
        return self.network.next_memory(observation, memory)


class _RecurrentDiscrete(_Recurrent, _Discrete):
    pass


class _RecurrentContinuous(_Recurrent, _Continuous):
    pass


def _load(path: Path) -> Any:
    if not path.exists() and path.with_name(f"{path.name}.zip").exists():
        path = path.with_name(f"{path.name}.zip")
    try:
        with zipfile.ZipFile(path) as archive:
            module = json.loads(archive.read("data"))["policy_class"]["__module__"]
        name = _ALGORITHMS[module]
        algorithm = getattr(importlib.import_module(module.partition(".")[0]), name)
    except (OSError, zipfile.BadZipFile, KeyError, ValueError, ImportError) as error:
        raise OpegymError(
            f"Cannot load {path} as a standard Stable-Baselines3 model ({error!r}). "
            "For a custom policy class, load the model in Python and pass that."
        ) from error
    # Loading would otherwise reseed the global generators and allocate a replay buffer.
    with torch.random.fork_rng(devices=[]):
        return algorithm.load(path, device="cpu", custom_objects={"seed": None, "buffer_size": 1})


def _load_statistics(path: Path) -> Any:
    try:
        return pickle.loads(path.read_bytes())
    except (OSError, pickle.UnpicklingError, EOFError) as error:
        raise OpegymError(
            f"Cannot load {path} as saved VecNormalize statistics: {error}"
        ) from error
