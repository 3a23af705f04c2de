"""One evaluation to be made, and a method's answer before it is judged."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from opegym_core.arrays import Array, FloatArray
from opegym_core.data.log import Log
from opegym_core.errors import OpegymError
from opegym_core.policies.base import BasePolicy
from opegym_core.policies.columns import ColumnPolicy
from opegym_evaluators.estimate import Interval, Notice
from opegym_evaluators.evidence import Evidence
from opegym_evaluators.options import Options
from opegym_evaluators.target import Target

T = TypeVar("T")


class Question:
    """A log, a target and the options, with what follows from them for every method."""

    def __init__(self, evidence: Evidence, policy: BasePolicy, options: Options) -> None:
        self.evidence, self.options, self.gamma = evidence, options, options.gamma
        self.target = Target(evidence, policy)
        self._found: dict[Hashable, Any] = {}

    @property
    def log(self) -> Log:
        return self.evidence.log

    def total(self, summarise: Callable[..., T], *arguments: Any) -> T:
        """Like `Evidence.total`, but each part comes as this question about its episodes."""
        if isinstance(self.evidence.source, Log):
            return summarise(self, *arguments)
        _ = self.evidence.discrete and self.evidence.numbering
        total: T = self.evidence.total(
            _on_part, self.target.policy, self.options, summarise, *arguments
        )
        return total

    def once(self, key: Hashable, work: "Callable[[Question], T]") -> T:
        """Return `work(self)`, shared among the methods that answer this question."""
        if key not in self._found:
            self._found[key] = work(self)
        found: T = self._found[key]
        return found

    @cached_property
    def declared_rewards(self) -> tuple[float, float] | None:
        declared = self.options.reward_range or self.evidence.info.reward_range
        least, most = self.evidence.observed_rewards
        if declared is not None and (least < declared[0] or most > declared[1]):
            raise OpegymError(
                f"The log has a reward of {least if least < declared[0] else most:g}, outside the "
                f"declared reward_range ({declared[0]:g}, {declared[1]:g})."
            )
        return declared

    @property
    def rewards(self) -> tuple[float, float]:
        """The range of one step's reward."""
        return self.declared_rewards or self.evidence.observed_rewards

    @property
    def steps(self) -> int:
        """The horizon, or the longest episode if there is none."""
        return self.evidence.horizon or self.evidence.longest

    @property
    def has_tables(self) -> bool:
        return self.evidence.discrete and not isinstance(self.target.policy, ColumnPolicy)

    @property
    def pooled(self) -> bool:
        return self.evidence.homogeneous if self.options.pool is None else self.options.pool

    def remaining_returns(self, step: Array) -> tuple[FloatArray, FloatArray]:
        """Return the least and most that can be earned from each step on, discounted to that step."""
        low, high = self.rewards
        left = np.maximum(self.steps - step, 1)
        if self.evidence.pays_only_at_the_end:
            return np.full(left.shape, min(low, 0.0)), np.full(left.shape, max(high, 0.0))
        span = left if self.gamma == 1 else (1 - self.gamma**left) / (1 - self.gamma)
        # The target may end episodes sooner than the logger ever did.
        return np.minimum(low, low * span), np.maximum(high, high * span)

    @cached_property
    def possible_returns(self) -> Interval:
        low, high = self.remaining_returns(np.zeros(1, dtype=np.int64))
        return Interval(float(low[0]), float(high[0]))

    def range_assumptions(self) -> list[str]:
        """Return what `possible_returns` takes on trust."""
        found = []
        if self.declared_rewards is None:
            found.append(f"Rewards stay within the observed range, {Interval(*self.rewards)}.")
        if self.evidence.pays_only_at_the_end:
            found.append("Only an episode's last step pays, as in the log.")
        elif self.evidence.horizon is None:
            found.append(f"No episode outlasts the longest in the log, {self.steps:,} steps.")
        return found


def _on_part(
    part: Evidence,
    policy: BasePolicy,
    options: Options,
    summarise: Callable[..., T],
    *arguments: Any,
) -> T:
    return summarise(Question(part, policy, options), *arguments)


@dataclass
class Answer:
    """What a method found.

    `influence` has one term for each episode of the log, or those terms `folded`. Their sum is the
    estimate's error to first order. `extra_variance` adds what those terms cannot show, and `slack`
    is how far bias could put the truth below and above. A method may give an `interval` instead.
    """

    value: float
    influence: FloatArray | None = None
    extra_variance: float = 0.0
    slack: tuple[float, float] = (0.0, 0.0)
    interval: Interval | None = None
    #: If set, term i of `influence` stands for all episodes whose number is i modulo this.
    blocks: int | None = None
    #: Whether `interval` is proven, so that no observed range may cut it.
    proven: bool = False
    #: The value and influence from before `give_up`, which a textbook would have reported.
    abandoned: tuple[float, FloatArray | None] | None = None
    warnings: list[Notice] = field(default_factory=list)
    assumptions: list[str] = field(default_factory=list)
    diagnostics: dict[str, Any] = field(default_factory=dict)

    def give_up(self, bound: Interval, reason: Notice) -> None:
        """Replace the value with a bound."""
        self.abandoned = (self.value, self.influence)
        self.value, self.interval, self.influence = math.nan, bound, None
        self.warnings.insert(0, reason)
