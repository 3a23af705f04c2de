"""What the generator hands out."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, Protocol

import numpy as np
import pandas as pd

from opegym import api
from opegym_core.arrays import FloatArray
from opegym_core.data.log import Log
from opegym_core.policies.base import Policy

Rng = np.random.Generator
Kind = Literal["answerable", "unanswerable", "unrevealable", "spoiled"]
Traits = dict[str, object]
Setting = Literal[
    "table", "hidden-state", "hidden-state, features", "one-step", "features", "other"
]


class Oracle(Protocol):
    """A problem's true undiscounted values. It computes nothing until it is asked."""

    @property
    def setting(self) -> Setting:
        """What the true model is like.

        A "table" shows its whole state as labels. A "hidden-state" has a few hidden values, seen
        through labels or features. "one-step" has features, and "features" has them over several
        steps. All choose one of a list of actions. Doses and slates are "other".
        """

    def value(self, policy: Policy) -> float:
        """Return the value of a policy that acts on observations as the log shows them."""

    def logger_values(self) -> FloatArray:
        """Return, for each of the log's episodes, the value of the logger that ran it."""

    def best(self) -> float:
        """Return the most that a policy can earn, or NaN if that is not known."""


class Table:
    """A user's `rows`, in order, and the keywords of `read_log` that they `declared`."""

    def __init__(self, rows: pd.DataFrame, **declared: Any) -> None:
        self.rows, self.declared = rows, declared

    @cached_property
    def log(self) -> Log:
        return api.read_log(self.rows, **self.declared)


@dataclass(frozen=True)
class Problem:
    """A table, a target that `evaluate` accepts, and the target's true undiscounted value.

    `answerability.py` gives the rule for `kind`. `traits` says what was drawn. `oracle` values
    any other policy, and the logger.
    """

    table: Table
    target: object
    truth: float
    kind: Kind
    traits: Traits
    oracle: Oracle | None = None

    @property
    def log(self) -> Log:
        return self.table.log


@dataclass(frozen=True)
class Family:
    """Problems with one structure. Those whose `source` is "held-out" play no part in development."""

    draw: Callable[[Rng], Problem]
    source: str
