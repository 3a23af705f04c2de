"""The probability with which a model in training chose the actions that it has just taken.

Inside `on_step`, the weights and `model._last_obs` are still those that chose them.
"""

from typing import Any

import numpy as np
import torch

from opegym_agents.sb3.network import Network
from opegym_core.arrays import Array, FloatArray


class Propensities:
    """`policy` changes whenever the rule behind the latest propensities does."""

    def __init__(self, model: Any) -> None:
        self._model, self._network = model, Network(model)
        random_at_first = not (model.use_sde and getattr(model, "use_sde_at_warmup", False))
        self._warm_up = getattr(model, "learning_starts", 0) if random_at_first else 0
        self._count = int(model.action_space.n) if self._network.greedy else 0
        self.policy: object = None

    def of(self, actions: Array, found: dict[str, Any]) -> list[float]:
        """Return one for each environment, or NaN. `found` holds the training loop's variables."""
        model = self._model
        warming_up = model.num_timesteps - model.n_envs < self._warm_up
        if self._network.greedy:
            exploration = 1.0 if warming_up else model.exploration_rate
            self.policy = None if warming_up else (model._n_updates, exploration)
            if warming_up or came_from_network(actions):
                return [exploration / self._count + (1 - exploration)] * len(actions)
            return self._after_exploring(actions, exploration)
        self.policy = None if warming_up else model._n_updates
        return list(self._sampled(actions, warming_up, found).tolist())

    def _after_exploring(self, actions: Array, exploration: float) -> list[float]:
        floor = exploration / self._count
        best = self._network.greedy_actions(self._model._last_obs)
        pairs = zip(actions.tolist(), best, strict=True)
        return [floor + (1 - exploration) * (taken == greedy) for taken, greedy in pairs]

    def _sampled(self, actions: Array, warming_up: bool, found: dict[str, Any]) -> FloatArray:
        model, network = self._model, self._network
        count, space = model.n_envs, model.action_space
        if getattr(model, "action_noise", None) is not None:
            return np.full(count, np.nan)
        if warming_up:
            volume = np.prod((space.high - space.low).astype(np.float64))
            # Whole numbers have no density that the later fractions could be compared with.
            return np.full(count, 1 / volume if space.dtype.kind == "f" else np.nan)
        if model.use_sde or not network.has_distribution:
            return np.full(count, np.nan)
        if not hasattr(space, "low"):
            return np.asarray(np.exp(found["log_probs"].cpu().numpy(), dtype=np.float64))
        memory = np.zeros(count)
        if network.recurrent:
            states = np.array([part.cpu().numpy() for part in model._last_lstm_states.pi])
            memory = states.transpose(2, 0, 1, 3) * ~model._last_episode_starts[:, None, None, None]
        return network.gaussian(model._last_obs, memory).density(actions)


def came_from_network(actions: Array) -> bool:
    """Return whether a DQN's actions are a view of its network's output, and so greedy.

    Random ones never are. A false no costs a second forward pass, which on every step would slow
    training by a fifth.
    """
    owner = actions.base
    while isinstance(owner, np.ndarray):
        owner = owner.base
    return isinstance(owner, torch.Tensor)
