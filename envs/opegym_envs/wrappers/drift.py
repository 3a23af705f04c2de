"""`DriftParameters`: change an environment's parameters from one episode to the next."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import gymnasium as gym
from gymnasium.vector import VectorEnv

from opegym_core.arrays import BoolArray
from opegym_core.errors import OpegymError, number, unknown, whole_number
from opegym_envs.base import SimulatedEnv
from opegym_envs.describe import innermost
from opegym_envs.wrappers.base import TwoFormWrapper, VectorForm

Parameters = Mapping[str, tuple[float, float]]


class _Drift:
    """Moves the parameters of an unwrapped environment along straight lines."""

    def __init__(self, env: Any, parameters: Parameters, episodes: int) -> None:
        self._env, self._episodes = env, whole_number("episodes", episodes, 2)
        try:
            self._ends = {
                name: (number(name, first), number(name, last))
                for name, (first, last) in parameters.items()
            }
        except (AttributeError, TypeError, ValueError) as error:
            raise OpegymError(
                f"parameters must map names to pairs (first, last) of numbers; found {parameters!r}."
            ) from error
        if not isinstance(env, SimulatedEnv):
            known = [name for name in dir(env) if isinstance(getattr(env, name, None), Real)]
            for name in self._ends.keys() - known:
                raise unknown("parameter", name, known)
        self.move_to(episodes)  # So that a bad last value is refused now.
        self.move_to(0)

    def move_to(self, episode: int) -> None:
        """Set the parameters of this episode."""
        share = min(episode / (self._episodes - 1), 1)
        values = {name: (1 - share) * a + share * b for name, (a, b) in self._ends.items()}
        if isinstance(self._env, SimulatedEnv):
            self._env.change(**values)
        else:
            for name, value in values.items():
                setattr(self._env, name, value)


class VectorDriftParameters(VectorForm):
    """`DriftParameters` over a native vector environment, whose copies share their parameters."""

    def __init__(
        self, envs: VectorEnv[Any, Any, Any], parameters: Parameters, episodes: int = 1000
    ) -> None:
        super().__init__(envs)
        if isinstance(envs.unwrapped, gym.vector.SyncVectorEnv | gym.vector.AsyncVectorEnv):
            raise OpegymError(
                "These copies have their own parameters, so wrap each one: "
                "gym.make_vec(..., wrappers=[lambda env: DriftParameters(env, ...)])."
            )
        self._drift, self._begun = _Drift(innermost(envs), parameters, episodes), 0

    def begin(self, copies: BoolArray) -> None:
        if copies.any():
            self._drift.move_to(self._begun)
            self._begun += int(copies.sum())

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        if seed is not None:
            self._begun = 0
        return super().reset(seed=seed, options=options)


class DriftParameters(TwoFormWrapper):
    """A wrapper that moves an environment's parameters steadily from one episode to the next.

    `reset(seed=)` starts the drift again. Over a native vector environment, the episodes of all
    copies count together, and a change also reaches those that are running.

    Parameters
    ----------
    env : gymnasium.Env or gymnasium.vector.VectorEnv
        The environment.
    parameters : dict
        Each parameter's first and last value. The names are the keywords of one of opegym's
        environments, or else attributes of the unwrapped environment.
    episodes : int, default 1000
        The episode that has the last values, which then stay.

    Examples
    --------
    >>> import gymnasium as gym
    >>> import opegym
    >>> env = gym.make("Maintenance-POMDP-v0", horizon=1, broken_cost=0)
    >>> env = opegym.DriftParameters(env, {"fix_cost": (1, 3)}, episodes=3)
    >>> opegym.collect(env, "always-fix", 4).returns().tolist()
    [-1.0, -2.0, -3.0, -3.0]
    """

    vector_form = VectorDriftParameters

    def __init__(self, env: Any, parameters: Parameters, episodes: int = 1000) -> None:
        super().__init__(env, parameters=parameters, episodes=episodes)
        self._drift, self._begun = _Drift(env.unwrapped, parameters, episodes), 0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        episode = self._begun if seed is None else 0
        self._drift.move_to(episode)
        self._begun = episode + 1
        return self.env.reset(seed=seed, options=options)
