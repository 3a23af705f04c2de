"""One evaluation to be made."""

from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from opegym_core.data.log import Log
from opegym_core.policies.base import BasePolicy, Policy
from opegym_core.policies.columns import ColumnPolicy
from opegym_evaluators.options import Options
from opegym_evaluators.sample.partwise import Partwise
from opegym_evaluators.sample.returns import ReturnRange
from opegym_evaluators.sample.sample import Sample
from opegym_evaluators.sample.target import Target

T = TypeVar("T")


class Question:
    """A sample, a target and the options."""

    def __init__(self, sample: Sample, policy: BasePolicy, options: Options) -> None:
        if isinstance(policy, Partwise) and sample.in_memory:
            policy = policy.read(sample.log)
        self.sample, self.options, self.gamma = sample, options, options.gamma
        self.target = Target(sample, policy, options.bandwidth)
        self.cache: dict[Hashable, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        """Results that hold a question can be pickled, and work out again what they need."""
        return vars(self) | {"cache": {}}

    def with_options(self, options: Options) -> "Question":
        question = Question(self.sample, self.target.policy, options)
        if options.bandwidth == self.options.bandwidth:
            question.target = self.target
        return question

    @property
    def log(self) -> Log:
        return self.sample.log

    @cached_property
    def returns(self) -> ReturnRange:
        return ReturnRange(self.sample, self.options)

    @property
    def has_tables(self) -> bool:
        """Whether both the log and the target fit in tables by observation and action."""
        policy = self.target.policy
        has_rows = isinstance(policy, Policy) and not isinstance(policy, ColumnPolicy)
        return has_rows and self.sample.discrete

    @property
    def counts_serve(self) -> bool:
        """Whether the counted model is the one to choose, and not only one that can be asked for."""
        sample = self.sample
        pending = sample.in_memory and sample.log.pending is not None
        return self.has_tables and not sample.sparse and not pending

    def rng_for_actions(self) -> np.random.Generator:
        """Return the source of the target's draws. Parts must not repeat each other's."""
        rng, first = self.options.rng_for_actions(), self.sample.first_episode
        return np.random.default_rng([int(rng.integers(2**63)), first]) if first else rng

    def sum_over_parts(self, summarise: Callable[..., T], *arguments: Any) -> T:
        """Like the sample's, but each part comes as this question about its episodes."""
        if self.sample.in_memory:
            return summarise(self, *arguments)
        asked = (self.target.policy, self.options)
        total: T = self.sample.sum_over_parts(_ask_part, asked, summarise, *arguments)
        return total


def _ask_part(
    part: Sample, asked: tuple[BasePolicy, Options], summarise: Callable[..., T], *arguments: Any
) -> T:
    return summarise(Question(part, *asked), *arguments)
