"""How a vector environment restarts a finished copy. Gymnasium names the ways from version 1.1."""

from enum import Enum
from typing import TYPE_CHECKING, Any

import gymnasium.vector

__all__ = ["AutoresetMode", "mode_of"]

if TYPE_CHECKING or hasattr(gymnasium.vector, "AutoresetMode"):
    # Gymnasium's wrappers accept no other type.
    from gymnasium.vector import AutoresetMode  # noqa: TID251
else:

    class AutoresetMode(Enum):
        """Gymnasium 1.0's own environments always restart on the next step."""

        NEXT_STEP = "NextStep"
        SAME_STEP = "SameStep"
        DISABLED = "Disabled"


def mode_of(envs: gymnasium.vector.VectorEnv[Any, Any, Any]) -> AutoresetMode:
    """Return how the vector restarts its copies.

    Gymnasium 1.1 to 1.3 write the mode into metadata that all environments of a class share, so
    the attribute comes first, unless a wrapper declares a mode of its own.
    """
    outer, inner = (
        layer.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        for layer in (envs, envs.unwrapped)
    )
    return AutoresetMode(
        getattr(envs.unwrapped, "autoreset_mode", inner) if outer == inner else outer
    )
