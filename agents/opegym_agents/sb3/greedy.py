"""A DQN's greedy action, from the forward pass that the agent has just made."""

from typing import Any

from opegym_agents.sb3.network import Network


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

    def actions(self, observation: Any) -> list[int]:
        """This runs on every step, where lists cost less than small arrays."""
        seen, self._seen = self._seen, None
        if (
            seen is not None
            and not isinstance(observation, dict)
            and seen[0].numpy(force=True).tobytes() == observation.tobytes()
        ):
            values = seen[1] if seen[1].ndim == 2 else seen[1].mean(dim=1)
            return [row.index(max(row)) for row in values.tolist()]
        best: list[int] = self._network.best_action(observation).tolist()
        self._seen = None
        return best

    def stop(self) -> None:
        self._hook.remove()
