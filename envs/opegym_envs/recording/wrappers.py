"""Wrappers that record any agent's own loop."""

import copy
import math
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv, VectorWrapper

from opegym_core.arrays import Array
from opegym_core.data.log import Log
from opegym_core.data.spaces import Finite
from opegym_core.errors import OpegymError, whole_number
from opegym_envs.autoreset import AutoresetMode, mode_of
from opegym_envs.base import NEEDS_RESET
from opegym_envs.clocks import clocks_of, limit_counts_steps
from opegym_envs.describe import AnyEnv, Watcher, log_info
from opegym_envs.recording.blocks import NO_VALUE
from opegym_envs.recording.destination import Destination, claim
from opegym_envs.recording.tape import (
    PathLike,
    Streams,
    Tape,
    checked_propensities,
    copier,
)


def _check_horizon(env: AnyEnv, tape: Tape) -> None:
    """Call this after an episode's first step."""
    if not limit_counts_steps(clocks_of(env)):
        tape.forget_horizon()


def _entry(info: Any, key: str, stream: int) -> Any:
    """Return one environment's entry in a vector's info, or None. `DictInfoToList` makes it a list."""
    if isinstance(info, list):
        return info[stream].get(key)
    return info[key][stream] if key in info else None


class RecordTrajectories(gym.Wrapper[Any, Any, Any, Any], gym.utils.RecordConstructorArgs, Watcher):
    """A wrapper that records every step of your own loop.

    Call `set_propensity` before each step whose probability you know. An episode with a step that
    no log can hold, such as a NaN reward, is left out, with a warning and a note in the log.

    Parameters
    ----------
    env : gymnasium.Env
        The environment, whose spaces must have a fixed size.
    path : str or path-like, optional
        A folder, to which finished episodes are added every few seconds and the rest on `close`, or
        a name that ends in .parquet for one file. By default the record stays in memory.
    overwrite : bool, default False
        Whether an existing file may be replaced.

    Attributes
    ----------
    log : Log
        The record so far, with the running episode marked as unfinished.

    Examples
    --------
    >>> import gymnasium as gym
    >>> import opegym
    >>> env = opegym.RecordTrajectories(gym.make("Maintenance-POMDP-v0"))
    >>> observation, info = env.reset(seed=0)
    >>> for _ in range(12):
    ...     env.set_propensity(1.0)
    ...     observation, reward, terminated, truncated, info = env.step(observation)
    >>> env.log
    <Log of 1 episodes, 12 steps from Maintenance-POMDP-v0>
    """

    __no_type_check__ = True  # `get_type_hints` fails on the attributes of Gymnasium's base class.

    def __init__(
        self, env: gym.Env[Any, Any], path: PathLike | None = None, *, overwrite: bool = False
    ) -> None:
        if not isinstance(env, gym.Env):
            raise OpegymError(
                f"Expected one Gymnasium environment; found {type(env).__name__}. For a vector "
                "environment use RecordVectorTrajectories, and for SB3's use RecordCallback."
            )
        # The path is left out, so that an environment remade from the spec cannot claim it too.
        gym.utils.RecordConstructorArgs.__init__(self)
        gym.Wrapper.__init__(self, env)
        self._tape = Tape(log_info(env))
        self._destination = Destination(self, self._tape, claim(path, overwrite), overwrite)
        self._copy_observation = copier(self._tape.info.observation_space)
        self._copy_action = copier(self._tape.info.action_space)
        self._observation: Any = None
        self._needs_reset = True
        self._has_whole_actions = isinstance(self._tape.info.action_space, Finite)
        self._propensity, self._version = math.nan, NO_VALUE
        self._mask: Array | None = None
        self._has_stepped = False

    @property
    def log(self) -> Log:
        """The record so far, with the running episode marked as unfinished."""
        return self._destination.log

    def set_propensity(
        self,
        propensity: float | None,
        *,
        policy_version: int | None = None,
        action_mask: Array | None = None,
    ) -> None:
        """Describe how the coming action was chosen.

        Parameters
        ----------
        propensity : float or None
            The action's probability or density, or None if it is unknown. It holds for one step.
        policy_version : int, optional
            A number to change whenever the agent's policy changes. It holds until then.
        action_mask : ndarray, optional
            Which actions are allowed.
        """
        if not (type(propensity) is float and 0 < propensity <= 1):
            (propensity,) = checked_propensities(propensity, 1, self._tape.info.action_space)
        if policy_version is not None:
            self._version = whole_number("policy_version", policy_version, 0)
        self._propensity, self._mask = propensity, copy.copy(action_mask)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        self._tape.episodes_begun += 1
        self._observation, self._needs_reset = self._copy_observation(observation), False
        self._prior = info.get("prior_observation", NO_VALUE)
        self._propensity = math.nan
        return observation, info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        if self._needs_reset:
            raise OpegymError(NEEDS_RESET)
        taken = self._copy_action(action)
        if self._has_whole_actions and type(taken) is not int and not np.isscalar(taken):
            raise OpegymError(f"The action must be in {self.action_space}; found {action!r}.")
        observation, reward, terminated, truncated, _ = result = self.env.step(action)
        if not self._has_stepped:
            self._has_stepped = True
            _check_horizon(self.env, self._tape)
        try:
            reward = float(reward)
        except (TypeError, ValueError):
            reward = copy.copy(reward)  # The tape judges it.
        following, tape = self._copy_observation(observation), self._tape
        tape.rows.append((
            tape.episodes_begun, self._observation, taken, reward, following, terminated,
            truncated, self._propensity, self._version, self._prior, NO_VALUE, self._mask,
        ))  # fmt: skip
        self._observation, self._needs_reset = following, terminated or truncated
        self._propensity = math.nan
        if len(tape.rows) >= tape.rows_in_block:
            tape.pack([tape.episodes_begun])
        return result

    def close(self) -> None:
        try:
            self._destination.close()
        finally:
            super().close()


class RecordVectorTrajectories(VectorWrapper, gym.utils.RecordConstructorArgs, Watcher):
    """A wrapper that records a vector environment in any of its three autoreset modes.

    Parameters
    ----------
    envs : gymnasium.vector.VectorEnv
        The environments, whose spaces must have a fixed size.
    path : str or path-like, optional
        A folder, to which finished episodes are added every few seconds and the rest on `close`, or
        a name that ends in .parquet for one file. By default the record stays in memory.
    overwrite : bool, default False
        Whether an existing file may be replaced.

    Attributes
    ----------
    log : Log
        The record so far, with running episodes marked as unfinished.

    Examples
    --------
    >>> import gymnasium as gym
    >>> import opegym
    >>> envs = opegym.RecordVectorTrajectories(gym.make_vec("Maintenance-POMDP-v0", num_envs=3))
    >>> observations, info = envs.reset(seed=0)
    >>> for _ in range(12):
    ...     envs.set_propensity([1.0, 1.0, 1.0])
    ...     observations, *_ = envs.step(observations)
    >>> len(envs.log), envs.log.steps
    (3, 36)
    """

    __no_type_check__ = True  # `get_type_hints` fails on the attributes of Gymnasium's base class.

    def __init__(
        self,
        envs: VectorEnv[Any, Any, Any],
        path: PathLike | None = None,
        *,
        overwrite: bool = False,
    ) -> None:
        if not isinstance(envs, VectorEnv):
            raise OpegymError(
                f"Expected a Gymnasium vector environment; found {type(envs).__name__}. For one "
                "environment use RecordTrajectories, and for SB3's use RecordCallback."
            )
        gym.utils.RecordConstructorArgs.__init__(self)
        VectorWrapper.__init__(self, envs)
        self.mode = mode_of(envs)
        self._tape = Tape(log_info(envs))
        self._destination = Destination(self, self._tape, claim(path, overwrite), overwrite)
        self._streams = Streams(self._tape, self.num_envs)
        self._ended: Array | None = None
        self._propensities = [math.nan] * self.num_envs
        self._version = NO_VALUE
        self._has_stepped = False

    @property
    def log(self) -> Log:
        """The record so far, with running episodes marked as unfinished."""
        return self._destination.log

    def set_propensity(self, propensity: object, *, policy_version: int | None = None) -> None:
        """Describe how the coming actions were chosen.

        Parameters
        ----------
        propensity : array-like of shape (num_envs,)
            Each environment's probability or density of its action. It holds for one step.
        policy_version : int, optional
            A number to change whenever the agent's policy changes. It holds until then.
        """
        checked = checked_propensities(propensity, self.num_envs, self._tape.info.action_space)
        if policy_version is not None:
            self._version = whole_number("policy_version", policy_version, 0)
        self._propensities = checked

    def reset(
        self, *, seed: Any = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        # Gymnasium removes the mask from the options that it is given.
        mask = (options or {}).get("reset_mask")
        observation, info = self.env.reset(seed=seed, options=options)
        if mask is None or self._ended is None:
            mask = self._ended = np.ones(self.num_envs, dtype=bool)
        self._begin(mask, self._values(observation), info)
        self._ended = self._ended & ~mask
        self._propensities = [math.nan] * self.num_envs
        return observation, info

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        if self._ended is None or (self.mode is AutoresetMode.DISABLED and self._ended.any()):
            raise OpegymError(NEEDS_RESET)
        taken = copy.deepcopy(actions) if isinstance(actions, dict | tuple) else np.array(actions)
        observation, reward, terminated, truncated, info = result = self.env.step(actions)
        if not self._has_stepped:
            self._has_stepped = True
            _check_horizon(self.env, self._tape)
        ended, values = terminated | truncated, self._values(observation)
        following = list(values)
        if self.mode is AutoresetMode.SAME_STEP:
            for stream in np.flatnonzero(ended).tolist():
                following[stream] = copy.deepcopy(_entry(info, "final_obs", stream))
        steps = zip(
            self._tape.info.action_space.unstack(taken),
            *(np.asarray(reward).tolist(), following, terminated.tolist(), truncated.tolist()),
            self._propensities,
            [self._version] * self.num_envs,
            strict=True,
        )
        for stream, (restarting, step) in enumerate(zip(self._ended.tolist(), steps, strict=True)):
            if not restarting:  # In NEXT_STEP mode, the step after an end is no transition.
                self._streams.add(stream, *step)
        same_step = self.mode is AutoresetMode.SAME_STEP
        self._begin(ended if same_step else self._ended, values, info)
        self._ended = np.zeros_like(ended) if same_step else ended
        self._propensities = [math.nan] * self.num_envs
        return result

    def _values(self, batch: Any) -> list[Any]:
        return self._tape.info.observation_space.unstack(copy.deepcopy(batch))

    def _begin(self, mask: Array, observations: list[Any], info: dict[str, Any]) -> None:
        for stream in np.flatnonzero(mask).tolist():
            prior = _entry(info, "prior_observation", stream)
            self._streams.begin(stream, observations[stream], NO_VALUE if prior is None else prior)

    def close(self, **kwargs: Any) -> None:
        try:
            self._destination.close()
        finally:
            super().close(**kwargs)
