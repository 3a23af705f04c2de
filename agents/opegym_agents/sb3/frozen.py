"""A trained model as a fixed policy. We take its probabilities and sample them ourselves."""

import os
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecNormalize

from opegym_agents.sb3 import scaling
from opegym_agents.sb3.loading import load_model, load_statistics
from opegym_agents.sb3.network import Network
from opegym_agents.sb3.stacks import stack_above
from opegym_core.arrays import Array, FloatArray, IntArray
from opegym_core.errors import OpegymError, flag
from opegym_core.policies.base import BasePolicy, ContinuousPolicy, Policy, on_likeliest


def is_model(given: object) -> bool:
    return isinstance(given, BaseAlgorithm)


def freeze(
    model: Any, *, deterministic: bool = False, normalize: Any = None, trust: bool = False
) -> BasePolicy:
    """Return a model or its file as a policy. `opegym.from_sb3` describes the keywords."""
    if isinstance(model, str | os.PathLike):
        model = load_model(Path(model).expanduser(), trust)
    if not is_model(model):
        raise OpegymError(f"Expected a Stable-Baselines3 model or its file; found {model!r}.")
    if isinstance(normalize, str | os.PathLike):
        normalize = load_statistics(Path(normalize).expanduser(), trust)
    normalize = model.get_vec_normalize_env() if normalize is None else normalize
    if not (normalize is None or normalize is False or isinstance(normalize, VecNormalize)):
        raise OpegymError(
            f"normalize must be a VecNormalize, its file or False; found {normalize!r}."
        )
    kinds = (
        (_Continuous, _RecurrentContinuous)
        if hasattr(model.action_space, "low")
        else (_Discrete, _RecurrentDiscrete)
    )
    kind = kinds[Network(model).recurrent]
    policy = kind(model, normalize or None, flag("deterministic", deterministic))
    if normalize is None and scaling.may_have_been_scaled(model):
        _note_lack_of_statistics(policy)
    return policy


def _note_lack_of_statistics(policy: "Frozen") -> None:
    policy.may_lack_statistics = True
    policy.description += " It is given raw observations, with no VecNormalize statistics."
    if scaling.shows_scaling(policy.network.model):
        policy.doubts = (scaling.MISSING_STATISTICS,)
        warnings.warn(scaling.MISSING_STATISTICS.message, stacklevel=4)


class Frozen(BasePolicy):
    """A model as a policy. `fitting.fitted` adds any frame stack, once the observations are known."""

    may_lack_statistics = False

    def __init__(self, model: Any, normalizer: VecNormalize | None, deterministic: bool) -> None:
        self.normalizer = normalizer
        #: A stack above the statistics. Its frames are scaled before they reach the network.
        self.scaled_stack = None if normalizer is None else stack_above(model, normalizer)
        self.network = network = Network(model, None if self.scaled_stack else normalizer)
        self.exploration = model.exploration_rate if network.greedy and not deterministic else 0.0
        self.holds_noise = bool(model.use_sde) and not deterministic
        draws = (network.has_distribution or self.exploration > 0) and not self.holds_noise
        self.deterministic = deterministic or not draws
        self.description = f"The target is the {type(model).__name__} model, {self._manner()}."

    def _manner(self) -> str:
        if self.holds_noise:
            return (
                "with one fixed matrix of gSDE noise, as in model.predict (deterministic=True "
                "leaves the noise out)"
            )
        if self.deterministic:
            return "acting deterministically"
        if self.network.greedy:
            return f"exploring with epsilon={self.exploration:g}"
        return "sampling its actions"


class _Discrete(Frozen, Policy):
    uses_step = False

    def __init__(self, model: Any, normalizer: VecNormalize | None, deterministic: bool) -> None:
        super().__init__(model, normalizer, deterministic)
        self.obeys_masks = self.network.maskable
        self.takes_likeliest = self.deterministic

    def probabilities(self, observation: Any, step: IntArray, memory: Array) -> FloatArray:
        preferences = self._preferences(observation, step, memory)
        return on_likeliest(preferences) if self.deterministic else preferences

    def _preferences(self, observation: Any, step: IntArray, memory: Array) -> FloatArray:
        if self.network.has_distribution:
            return self.network.probabilities(observation, memory)
        count = int(self.network.model.action_space.n)
        best = np.eye(count)[self.network.best_action(observation)]
        return np.asarray((1 - self.exploration) * best + self.exploration / count)


class _Continuous(Frozen, ContinuousPolicy):
    def sample(self, observation: Any, memory: Array, rng: np.random.Generator) -> Array:
        if not self.network.has_distribution:
            return self.network.best_action(observation)
        if self.holds_noise:
            action = self.network.action_with_held_noise(observation, memory)
        else:
            gaussian = self.network.gaussian(observation, memory)
            noise = 0.0 if self.deterministic else rng.standard_normal(gaussian.mean.shape)
            action = gaussian.action(noise)
        space = self.network.model.action_space
        return action.astype(np.result_type(space.dtype, np.float32)).reshape(-1, *space.shape)

    def density(self, observation: Any, memory: Array, action: Array) -> FloatArray:
        if self.deterministic:
            return super().density(observation, memory, action)
        return self.network.gaussian(observation, memory).density(action)


class _Recurrent(Frozen):
    def initial_memory(self, episodes: int) -> Array:
        return self.network.initial_memory(episodes)

    def remember(self, memory: Array, observation: Any, action: Any) -> Array:
        return self.network.next_memory(observation, memory)


class _RecurrentDiscrete(_Recurrent, _Discrete):
    pass


class _RecurrentContinuous(_Recurrent, _Continuous):
    pass
