"""What the wrappers share: one name for the single and the vector form, and a vector's restarts."""

from typing import Any, ClassVar

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv, VectorWrapper

from opegym_core.arrays import BoolArray
from opegym_core.errors import OpegymError
from opegym_envs.autoreset import AutoresetMode, mode_of


class TwoFormWrapper(gym.Wrapper[Any, Any, Any, Any], gym.utils.RecordConstructorArgs):
    """A wrapper that a spec recreates, and that gives its `vector_form` for a vector environment."""

    __no_type_check__ = True  # `get_type_hints` fails on the attributes of Gymnasium's base class.
    vector_form: ClassVar[type["VectorForm"]]

    def __new__(cls, env: Any = None, *arguments: Any, **keywords: Any) -> Any:
        if isinstance(env, VectorEnv):
            return cls.vector_form(env, *arguments, **keywords)
        return super().__new__(cls)

    def __init__(self, env: gym.Env[Any, Any], **keywords: Any) -> None:
        if not isinstance(env, gym.Env):
            raise OpegymError(
                f"Expected a Gymnasium environment, such as gym.make(id); found {env!r}. For SB3's "
                "make_vec_env, give the wrapper as wrapper_class."
            )
        gym.utils.RecordConstructorArgs.__init__(self, **keywords)
        gym.Wrapper.__init__(self, env)


class VectorForm(VectorWrapper):
    """A vector wrapper that is told which copies begin an episode, in any autoreset mode."""

    def __init__(self, envs: VectorEnv[Any, Any, Any]) -> None:
        super().__init__(envs)
        self._mode, self._ended = mode_of(envs), np.zeros(self.num_envs, dtype=bool)

    def begin(self, copies: BoolArray) -> None:
        """Take note that these copies begin an episode."""

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        copies = (options or {}).get("reset_mask", np.ones(self.num_envs, dtype=bool))
        self._ended = self._ended & ~copies
        self.begin(copies)
        return self.env.reset(seed=seed, options=options)

    def step(self, actions: Any) -> Any:
        _, _, terminated, truncated, _ = result = self.env.step(actions)
        restarted, self._ended = self._ended, terminated | truncated
        if self._mode is not AutoresetMode.DISABLED:
            self.begin(self._ended if self._mode is AutoresetMode.SAME_STEP else restarted)
        return result
