"""Running a policy that was made for other observations than those at hand."""

from collections.abc import Callable
from typing import Any

import numpy as np

from opegym_core.arrays import Array, FloatArray, IntArray
from opegym_core.errors import OpegymError
from opegym_core.policies.base import BasePolicy, ContinuousPolicy, Policy, standing_for


class View:
    """What a policy is shown in place of a batch of observations. This one changes nothing."""

    #: How many numbers the view keeps for each episode. They start as zeros.
    width = 0

    def show(self, observation: Any, kept: Array) -> Any:
        return observation

    def keep(self, observation: Any, kept: Array) -> Array:
        """Return what to keep for the next step."""
        return kept


class Converted(View):
    """A function of the present observation alone."""

    def __init__(self, convert: Callable[[Any], Any]) -> None:
        self._convert = convert

    def show(self, observation: Any, kept: Array) -> Any:
        return self._convert(observation)


def seen_through(view: View, policy: BasePolicy, note: str = "") -> BasePolicy:
    """Return the policy that acts on what `view` shows. `note` joins its description."""
    if isinstance(policy, Policy):
        return DiscreteViewer(view, policy, note)
    if isinstance(policy, ContinuousPolicy):
        return _ContinuousViewer(view, policy, note)
    raise OpegymError(f"A {type(policy).__name__} cannot be given other observations.")


class _Viewer(BasePolicy):
    """Its memory is the policy's own, after whatever the view keeps."""

    def __init__(self, view: View, policy: BasePolicy, note: str) -> None:
        self._view, self._policy = view, policy
        self._first_memory = np.asarray(policy.initial_memory(1))
        standing_for(self, policy).description = f"{policy.description} {note}".strip()

    @property
    def has_memory(self) -> bool:
        return self._view.width > 0 or self._policy.has_memory

    def initial_memory(self, episodes: int) -> Array:
        kept = np.zeros((episodes, self._view.width))
        return self._joined(kept, np.asarray(self._policy.initial_memory(episodes)))

    def remember(self, memory: Array, observation: Any, action: Any) -> Array:
        kept, own = self._split(memory)
        if self._policy.has_memory:
            own = np.asarray(self._policy.remember(own, self._view.show(observation, kept), action))
        return self._joined(self._view.keep(observation, kept), own)

    def _shown(self, observation: Any, memory: Array) -> tuple[Any, Array]:
        kept, own = self._split(memory)
        return self._view.show(observation, kept), own

    def _joined(self, kept: Array, own: Array) -> Array:
        if not self._view.width:
            return own
        return np.hstack([kept, own.reshape(len(own), self._first_memory.size)])

    def _split(self, memory: Array) -> tuple[Array, Array]:
        width, first = self._view.width, self._first_memory
        if not width:
            return np.zeros((len(memory), 0)), memory
        own = memory[:, width:].reshape(len(memory), *first.shape[1:])
        return memory[:, :width], own.astype(first.dtype)


class DiscreteViewer(_Viewer, Policy):
    _policy: Policy

    def __init__(self, view: View, policy: Policy, note: str) -> None:
        super().__init__(view, policy, note)
        self.uses_step = policy.uses_step
        self.obeys_masks, self.takes_likeliest = policy.obeys_masks, policy.takes_likeliest

    def probabilities(self, observation: Any, step: IntArray, memory: Array) -> FloatArray:
        shown, own = self._shown(observation, memory)
        return self._policy.probabilities(shown, step, own)

    def _preferences(self, observation: Any, step: IntArray, memory: Array) -> FloatArray:
        shown, own = self._shown(observation, memory)
        return self._policy._preferences(shown, step, own)

    def _preferences_within(
        self, observation: Any, step: IntArray, memory: Array, mask: Array | None
    ) -> FloatArray:
        shown, own = self._shown(observation, memory)
        return self._policy._preferences_within(shown, step, own, mask)


class _ContinuousViewer(_Viewer, ContinuousPolicy):
    _policy: ContinuousPolicy

    def __init__(self, view: View, policy: ContinuousPolicy, note: str) -> None:
        super().__init__(view, policy, note)
        self.deterministic = policy.deterministic

    def sample(self, observation: Any, memory: Array, rng: np.random.Generator) -> Array:
        shown, own = self._shown(observation, memory)
        return self._policy.sample(shown, own, rng)

    def density(self, observation: Any, memory: Array, action: Array) -> FloatArray:
        shown, own = self._shown(observation, memory)
        return self._policy.density(shown, own, action)
