"""One evaluation to be made."""

from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from opegym_core.data.log import Log
from opegym_core.policies.base import BasePolicy, Policy
from opegym_core.policies.columns import ColumnPolicy
from opegym_evaluators.data.dataset import Batch
from opegym_evaluators.data.partwise import Partwise
from opegym_evaluators.data.returns import ReturnRange
from opegym_evaluators.data.target import Target
from opegym_evaluators.options import Options

T = TypeVar("T")


class Estimand:
    """A sample, a target and the options."""

    def __init__(self, data: Batch, policy: BasePolicy, options: Options) -> None:
        if isinstance(policy, Partwise) and data.in_memory:
            policy = policy.read(data.log)
        self.data, self.options, self.gamma = data, options, options.gamma
        self.target = Target(data, policy, options.bandwidth)
        self.cache: dict[Hashable, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        """Results that hold a question can be pickled, and work out again what they need."""
        return vars(self) | {"cache": {}}

    def with_options(self, options: Options) -> "Estimand":
        estimand = Estimand(self.data, self.target.policy, options)
        if options.bandwidth == self.options.bandwidth:
            estimand.target = self.target
        return estimand

    @property
    def log(self) -> Log:
        return self.data.log

    @cached_property
    def returns(self) -> ReturnRange:
        return ReturnRange(self.data, self.options)

    @property
    def has_tables(self) -> bool:
        """Whether both the log and the target fit in tables by observation and action."""
        policy = self.target.policy
        has_rows = isinstance(policy, Policy) and not isinstance(policy, ColumnPolicy)
        return has_rows and self.data.discrete

    @property
    def counts_serve(self) -> bool:
        """Whether the counted model is the one to choose, and not only one that can be asked for."""
        data = self.data
        pending = data.in_memory and data.log.pending is not None
        return self.has_tables and not data.sparse and not pending

    def rng_for_actions(self) -> np.random.Generator:
        """Return the source of the target's draws. Parts must not repeat each other's."""
        rng, first = self.options.rng_for_actions(), self.data.first_episode
        return np.random.default_rng([int(rng.integers(2**63)), first]) if first else rng

    def sum(self, summarise: Callable[..., T], *arguments: Any) -> T:
        """Like the sample's, but each part comes as this question about its episodes."""
        if self.data.in_memory:
            return summarise(self, *arguments)
        asked = (self.target.policy, self.options)
        total: T = self.data.sum(_ask_part, asked, summarise, *arguments)
        return total


def _ask_part(
    part: Batch, asked: tuple[BasePolicy, Options], summarise: Callable[..., T], *arguments: Any
) -> T:
    return summarise(Estimand(part, *asked), *arguments)
