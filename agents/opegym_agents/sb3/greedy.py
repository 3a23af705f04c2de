"""A DQN's greedy action, from the forward pass that the agent has just made."""

from typing import Any

import numpy as np

from opegym_agents.sb3.network import Network
from opegym_core.arrays import Array


class GreedyWatcher:
    """A second forward pass on every step would slow training by a fifth."""

    def __init__(self, network: Network) -> None:
        policy = network.model.policy
        self._network = network
        self._seen: tuple[Any, Any] | None = None
        self._hook = (
            policy.q_net if hasattr(policy, "q_net") else policy.quantile_net
        ).register_forward_hook(self._note)

    def _note(self, module: Any, inputs: tuple[Any, ...], output: Any) -> None:
        # Passes made for training come from weights that are about to change.
        self._seen = None if module.training else (inputs[0], output)

    def action(self, observation: Any) -> Array:
        seen, self._seen = self._seen, None
        if (
            seen is not None
            and not isinstance(observation, dict)
            and np.array_equal(seen[0].cpu().numpy(), observation)
        ):
            values = seen[1] if seen[1].ndim == 2 else seen[1].mean(dim=1)
            return np.asarray(values.cpu().numpy().argmax(axis=1))
        action = self._network.best_action(observation)
        self._seen = None
        return action

    def stop(self) -> None:
        self._hook.remove()
