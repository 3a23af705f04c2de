"""How a vector environment restarts a finished copy. Gymnasium names the ways from version 1.1."""

from enum import Enum
from typing import TYPE_CHECKING

import gymnasium.vector

__all__ = ["AutoresetMode"]

if TYPE_CHECKING or hasattr(gymnasium.vector, "AutoresetMode"):
    # Gymnasium's wrappers accept no other type.
    from gymnasium.vector import AutoresetMode  # noqa: TID251
else:

    class AutoresetMode(Enum):
        """Gymnasium 1.0's own environments always restart on the next step."""

        NEXT_STEP = "NextStep"
        SAME_STEP = "SameStep"
        DISABLED = "Disabled"
