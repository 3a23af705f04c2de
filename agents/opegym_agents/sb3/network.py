"""Reading a model's network without disturbing it: no sampling, no gradients, no updates."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy.special import ndtr
from stable_baselines3.common.utils import obs_as_tensor
from torch import nn

from opegym_agents.sb3 import CONTRIB
from opegym_core.arrays import Array, FloatArray

_ROUNDING = float(np.finfo(np.float32).eps)


@dataclass(frozen=True)
class BoundedGaussian:
    """Independent Gaussians, then clipped to the bounds, or squashed into them by tanh."""

    mean: FloatArray
    deviation: FloatArray
    low: FloatArray
    high: FloatArray
    squashed: bool

    def action(self, noise: FloatArray | float) -> FloatArray:
        raw = self.mean + self.deviation * noise
        if self.squashed:
            raw = self.low + (np.tanh(raw) + 1) * (self.high - self.low) / 2
        return np.clip(raw, self.low, self.high)

    def density(self, action: Array) -> FloatArray:
        """Return each action's density. A part on a bound has its mass in place of a density."""
        value = action.reshape(self.mean.shape).astype(np.float64)
        densities = self._squashed_density(value) if self.squashed else self._clipped_density(value)
        return np.asarray(densities.prod(axis=1))

    def _clipped_density(self, value: FloatArray) -> FloatArray:
        """Return the density, or on a bound the mass of the whole tail beyond it."""
        z = (value - self.mean) / self.deviation
        inside = np.exp(-(z**2) / 2) / (np.sqrt(2 * np.pi) * self.deviation)
        tail = ndtr(np.where(value <= self.low, z, -z))
        return np.asarray(np.where(self._on_bound(value), tail, inside))

    def _on_bound(self, value: FloatArray) -> Array:
        return (value <= self.low) | (value >= self.high)

    def _squashed_density(self, value: FloatArray) -> FloatArray:
        """Return the mean density of the actions that single precision cannot tell from this one.

        Near a bound these span many deviations, so the density at the rounded point means nothing.
        """
        half_range = (self.high - self.low) / 2
        reach = _ROUNDING * (half_range + np.maximum(abs(self.low), abs(self.high)))
        ends = np.clip(
            (np.stack([value - reach, value + reach]) - self.low) / half_range - 1, -1, 1
        )
        with np.errstate(divide="ignore"):
            below, above = (np.arctanh(ends) - self.mean) / self.deviation
        # Differences keep their digits only in the lower tail.
        mass = np.where(below > 0, ndtr(-below) - ndtr(-above), ndtr(above) - ndtr(below))
        return np.asarray(np.where(self._on_bound(value), mass, mass / (2 * reach)))


_WITHOUT_MODES = (nn.Sequential, nn.Flatten, nn.Linear, nn.Tanh, nn.ReLU)


class Network:
    """One interface to the policy networks of Stable-Baselines3 and sb3-contrib."""

    def __init__(self, model: Any, normalizer: Any = None) -> None:
        self.model, self._normalizer = model, normalizer
        self._policy = policy = model.policy
        self.greedy = hasattr(model, "exploration_rate")
        self.recurrent = hasattr(policy, "lstm_actor")
        self.maskable = CONTRIB is not None and isinstance(
            policy, CONTRIB.common.maskable.policies.MaskableActorCriticPolicy
        )
        self._squashed_actor = hasattr(getattr(policy, "actor", None), "get_action_dist_params")
        self.has_distribution = self._squashed_actor or hasattr(policy, "get_distribution")
        # Switching modes visits every layer, which takes longer than a small network's answer.
        self._has_modes = not all(
            type(layer) in _WITHOUT_MODES or type(layer).__module__.startswith("stable_baselines3.")
            for layer in policy.modules()
        )

    @contextmanager
    def _evaluating(self, observation: Any) -> Iterator[Any]:
        if self._normalizer is not None:
            observation = self._normalizer.normalize_obs(observation)
        was_training = self._has_modes and self._policy.training
        if was_training:
            self._policy.set_training_mode(False)
        try:
            with torch.no_grad():
                yield self._policy.obs_to_tensor(
                    observation if isinstance(observation, dict) else np.array(observation)
                )[0]
        finally:
            if was_training:
                self._policy.set_training_mode(True)

    def initial_memory(self, episodes: int) -> Array:
        """Return LSTM states of shape (episodes, 2, layers, units)."""
        lstm = self._policy.lstm_actor
        return np.zeros((episodes, 2, lstm.num_layers, lstm.hidden_size), dtype=np.float32)

    def next_memory(self, observation: Any, memory: Array) -> Array:
        with self._evaluating(observation) as tensor:
            return np.asarray(
                torch.stack(self._lstm_step(tensor, memory)[1]).permute(2, 0, 1, 3).cpu()
            )

    def _lstm_step(self, tensor: Any, memory: Array) -> Any:
        states = torch.tensor(memory, device=self._policy.device).permute(1, 2, 0, 3).contiguous()
        starts = torch.zeros(len(memory), device=self._policy.device)
        return self._policy.get_distribution(tensor, tuple(states), starts)

    def _distribution(self, tensor: Any, memory: Array) -> Any:
        """Return the shared distribution object, which the next call will change."""
        if self._squashed_actor:
            mean, log_deviation, extra = self._policy.actor.get_action_dist_params(tensor)
            return self._policy.actor.action_dist.proba_distribution(mean, log_deviation, **extra)
        return (
            self._lstm_step(tensor, memory)[0]
            if self.recurrent
            else self._policy.get_distribution(tensor)
        )

    def best_action(self, observation: Any) -> Array:
        """Return the network's own action, for models without a distribution."""
        with self._evaluating(observation) as tensor:
            action = self._policy._predict(tensor, deterministic=True).cpu().numpy()
        space = self.model.action_space
        if hasattr(space, "low"):
            action = action.reshape(-1, *space.shape)
            squashed = self._policy.squash_output
            action = np.clip(
                self._policy.unscale_action(action) if squashed else action, space.low, space.high
            )
        return np.asarray(action)

    def greedy_actions(self, observation: Any) -> list[int]:
        """Return a DQN's choices for a batch from its own training loop, which needs no checks."""
        with torch.inference_mode():
            tensor = obs_as_tensor(observation, self.model.device)
            if hasattr(self._policy, "quantile_net"):
                values = self._policy.quantile_net(tensor).mean(dim=1)
            else:
                values = self._policy.q_net(tensor)
        return [row.index(max(row)) for row in values.tolist()]  # Quicker than a tensor's argmax.

    def probabilities(self, observation: Any, memory: Array) -> FloatArray:
        """Return the joint probability of every combination of the action's parts."""
        with self._evaluating(observation) as tensor:
            found = self._distribution(tensor, memory)
            parts = getattr(found, "distributions", None) or found.distribution
            if isinstance(parts, torch.distributions.Bernoulli):
                logits = [torch.stack([0 * bit, bit], dim=1) for bit in parts.logits.T]
            else:
                logits = [part.logits for part in (parts if isinstance(parts, list) else [parts])]
            joint = np.ones((len(memory), 1))
            for part in logits:
                chances = torch.softmax(part.cpu().double(), dim=1).numpy()
                joint = (joint[:, :, None] * chances[:, None, :]).reshape(len(memory), -1)
        return joint

    def gaussian(self, observation: Any, memory: Array) -> BoundedGaussian:
        with self._evaluating(observation) as tensor:
            normal = self._distribution(tensor, memory).distribution
            return self._bounded(normal.loc, normal.scale)

    def action_with_held_noise(self, observation: Any, memory: Array) -> FloatArray:
        """Return a gSDE model's action under the noise matrix that it holds between resets."""
        with self._evaluating(observation) as tensor:
            found = self._distribution(tensor, memory)
            noise = found._latent_sde @ found.exploration_mat.to(self._policy.device)
            return self._bounded(found.distribution.loc + noise, found.distribution.scale).action(0)

    def _bounded(self, *moments: torch.Tensor) -> BoundedGaussian:
        mean, deviation = (x.cpu().double().numpy() for x in moments)
        space = self.model.action_space
        low, high = (bound.ravel().astype(np.float64) for bound in (space.low, space.high))
        return BoundedGaussian(mean, deviation, low, high, self._policy.squash_output)
