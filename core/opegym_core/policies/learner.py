"""An agent that changes as it acts, as `collect` runs it."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from opegym_core.data.log import LogInfo


class Learner(ABC):
    """A logger that learns as it acts. Subclass it to give `collect` one of your own.

    Attributes
    ----------
    version : int
        A number that changes whenever the policy does. It is logged as `policy_version`.
    """

    version: int = 0

    @abstractmethod
    def prepare(self, info: LogInfo, episodes: int) -> None:
        """Get ready for more episodes in an environment, or raise if it does not fit."""

    @abstractmethod
    def act(self, observation: Any, step: int, rng: np.random.Generator) -> tuple[Any, float]:
        """Return an action and its probability, which is NaN if unknown."""

    @abstractmethod
    def learn(self, observation: Any, action: Any, reward: float, ended: bool) -> None:
        """Take in the outcome of the last action."""
