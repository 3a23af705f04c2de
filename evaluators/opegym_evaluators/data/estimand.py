"""What is to be estimated: a target's expected return in a log, and the range that it lies in."""

from collections.abc import Callable, Hashable, Iterator
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np

from opegym_core import limits
from opegym_core.arrays import Array, BoolArray, FloatArray, IntArray, outside
from opegym_core.data import spaces
from opegym_core.data.log import Log
from opegym_core.errors import NotApplicableError, OpegymError
from opegym_core.policies.base import BasePolicy, ContinuousPolicy, Policy, Situations
from opegym_core.policies.columns import ONLY_ON_ROWS, ColumnPolicy, by_row
from opegym_core.policies.replay import replay, row_blocks, situations_on
from opegym_core.policies.tables import ConstantPolicy, TablePolicy
from opegym_core.policies.tabulated import TabulatedPolicy
from opegym_evaluators.data.dataset import Batch, Dataset
from opegym_evaluators.data.kernel import Kernel, Neighbours
from opegym_evaluators.data.shifted import Shifted
from opegym_evaluators.options import Options
from opegym_evaluators.results import Interval

T = TypeVar("T")


class Estimand:
    """A target `policy` and the `options`, on the rows of `data`.

    For a log in shards, `data` is its subsample, on which models are fitted and premises tested.
    `sum` goes through all of the log.
    """

    def __init__(
        self,
        data: Dataset,
        policy: BasePolicy,
        options: Options,
        kernel: Kernel | Neighbours | None = None,
    ) -> None:
        self.data, self.policy = data.subsample, policy
        self.options, self.gamma = options, options.gamma
        on_rows = policy.read(self.log) if isinstance(policy, Partwise) else policy
        if kernel is None and isinstance(on_rows, ContinuousPolicy) and on_rows.deterministic:
            kernel = Kernel.for_doses(self.log, self.data.whole.steps, options)
        self.target = Target(self.data, on_rows, kernel)
        self.cache: dict[Hashable, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        """Return all but the cache, so that a result can be pickled and work out again what it needs."""
        return vars(self) | {"cache": {}}

    def with_options(self, options: Options) -> "Estimand":
        estimand = Estimand(self.data, self.policy, options)
        if options.bandwidth == self.options.bandwidth:
            estimand.target = self.target
        return estimand

    @property
    def log(self) -> Log:
        return self.data.log

    @cached_property
    def returns(self) -> "ReturnRange":
        return ReturnRange(self.data.whole, self.options)

    @property
    def has_tables(self) -> bool:
        """Whether both the log and the target fit in tables by observation and action."""
        policy = self.target.policy
        has_rows = isinstance(policy, Policy) and not isinstance(policy, ColumnPolicy)
        return has_rows and self.data.discrete

    @property
    def is_shift(self) -> bool:
        return isinstance(self.target.policy, Shifted)

    @property
    def counts_serve(self) -> bool:
        """Whether the counted model is the one to choose, and not only one that can be asked for."""
        return self.has_tables and not self.data.sparse and not self.data.whole.summary.pending

    def rng_for_actions(self) -> np.random.Generator:
        """Return the source of the target's draws. Batches must not repeat each other's."""
        rng, first = self.options.rng_for_actions(), self.data.first_episode
        return np.random.default_rng([int(rng.integers(2**63)), first]) if first else rng

    @cached_property
    def query(self) -> "Query":
        return Query(self.policy, self.options, self.target.kernel)

    def sum(self, function: Callable[..., T], *arguments: Any) -> T:
        """Return the sum of `function(estimand, *arguments)` over the batches of the whole log."""
        if self.data.whole is self.data:
            return function(self, *arguments)
        total: T = self.data.whole.sum(self.query.apply, function, *arguments)
        return total


class Query:
    """An estimand without its rows, which is small enough to send to a worker."""

    def __init__(
        self, policy: BasePolicy, options: Options, kernel: Kernel | Neighbours | None
    ) -> None:
        self.policy, self.options, self.kernel = policy, options, kernel

    def on(self, batch: Batch) -> Estimand:
        """Return the estimand on a batch's rows."""
        return Estimand(batch, self.policy, self.options, self.kernel)

    def apply(self, batch: Batch, function: Callable[..., T], *arguments: Any) -> T:
        return function(self.on(batch), *arguments)


class Lookup(NamedTuple):
    """A policy's `table` by (step or 0, place, action), and each row's `place`."""

    table: FloatArray
    place: IntArray

    def by_row(self, step: IntArray) -> tuple[FloatArray, IntArray]:
        """Return the table with its first two axes as one, and each row's place on that axis."""
        layers, places, actions = self.table.shape
        place = self.place if layers == 1 else step * places + self.place
        return self.table.reshape(-1, actions), place


class Target:
    """A target policy, as it would have acted at each step of a batch."""

    def __init__(self, data: Batch, policy: BasePolicy, kernel: Kernel | Neighbours | None) -> None:
        #: The `kernel` spreads its chances, but not its draws, over the doses or items nearby.
        self._data, self.policy, self.kernel = data, policy, kernel

    @property
    def _with_rows(self) -> Policy:
        if not isinstance(self.policy, Policy):
            raise NotApplicableError(
                "This needs the target's probability of every action. Use 'wpdis'."
            )
        return self.policy

    @cached_property
    def taken(self) -> FloatArray:
        """The probability (or density) that the target gives each logged action."""
        log, policy = self._data.log, self.policy
        if isinstance(policy, Shifted) and policy.taken_on is not None:
            return policy.taken_on(self._data, policy)
        if isinstance(self.kernel, Neighbours):
            item, taken = spaces.to_index(log.info.action_space, log.action), np.empty(log.steps)
            for rows, chances in self.probability_blocks():
                taken[rows] = chances[np.arange(len(rows)), item[rows]]
            return taken
        if self.kernel is not None:
            return self.kernel.densities(log.action, self.draw(np.random.default_rng(0)))
        if isinstance(policy, ContinuousPolicy) and policy.deterministic:
            raise NotApplicableError(
                "A deterministic target never repeats a logged continuous action, so weights "
                "cannot evaluate it. Use 'drl' or 'simulator'."
            )
        if self.lookup is not None:
            table, place = self.lookup.by_row(log.step)
            action = spaces.to_index(log.info.action_space, log.action)
            return np.asarray(table.take(place * table.shape[1] + action))
        taken = np.empty(log.steps)
        for rows, situations in replay(policy, log):
            taken[rows] = policy.action_probability(situations, log.action[rows])
        return taken

    def draw(self, rng: np.random.Generator) -> FloatArray:
        """Return one action of the target's for each row."""
        actions = np.empty(self._data.log.action.shape)
        for rows, situations in replay(self.policy, self._data.log):
            actions[rows] = self.policy.draw_actions(situations, rng)
        return actions

    def probability_blocks(self) -> Iterator[tuple[IntArray, FloatArray]]:
        """Yield rows of the log, and the target's probability of every action on them."""
        log, policy = self._data.log, self._with_rows
        if self.lookup is None:
            blocks = replay(policy, log, dense=True)
            found = ((rows, policy.probability_rows(seen)) for rows, seen in blocks)
            if isinstance(kernel := self.kernel, Neighbours):
                return ((rows, kernel.spread(x, log.action_mask, rows)) for rows, x in found)
            return found
        table, place = self.lookup.by_row(log.step)
        return ((rows, table[place[rows]]) for rows in row_blocks(log))

    @cached_property
    def probabilities(self) -> FloatArray:
        """The probability of every action on each row."""
        steps, actions = self._data.log.steps, spaces.size(self._data.info.action_space)
        instead = "Use 'wpdis' with recorded propensities."
        limits.check_table("The target's probabilities", steps * actions, instead)
        probabilities = np.empty((steps, actions))
        for rows, block in self.probability_blocks():
            probabilities[rows] = block
        return probabilities

    def at_step(self, step: int, rows: IntArray) -> FloatArray:
        """Return the probability of every action on some rows, had they come at this step."""
        log, policy = self._data.log, self._with_rows
        now = situations_on(log, rows, policy.initial_memory(len(rows)))
        return policy.probability_rows(now._replace(step=np.full(len(rows), step)))

    @cached_property
    def depends_on_step(self) -> bool:
        """Whether a policy that may use the step acts otherwise when told that it is step 0."""
        policy = self.policy
        if (rows := by_row(policy)) is not None:
            return rows.reads_step
        if not isinstance(policy, Policy) or not policy.uses_step or policy.has_memory:
            return False
        blocks = self.probability_blocks()
        return not all(np.allclose(chances, self.at_step(0, rows)) for rows, chances in blocks)

    @cached_property
    def tables(self) -> TabulatedPolicy:
        """The policy over the log's states."""
        index, info = self._data.numbering.index, self._data.info
        policy = self._with_rows
        masks = self.masks_by_state() if policy.obeys_masks else None
        return TabulatedPolicy(policy, info.observation_space, info.action_space, index, masks)

    def masks_by_state(self) -> BoolArray | None:
        """Return the actions that are allowed in each of the log's states, if it has masks."""
        masks, cells = self._data.log.action_mask, self._data.cells
        if masks is None:
            return None
        by_state = np.ones((cells.states, cells.actions), dtype=bool)
        by_state[cells.state] = masks
        if (by_state[cells.state] != masks).any():
            raise NotApplicableError(
                "The allowed actions vary within one observation, so the target is no table. "
                "Weighted methods such as 'wpdis' work."
            )
        return by_state

    @cached_property
    def memory_states(self) -> IntArray:
        """Each row's memory state, as `tables` numbers them."""
        log, cells = self._data.log, self._data.cells
        memory = np.zeros(log.steps, dtype=np.int64)
        if self.policy.has_memory:
            for step, rows in enumerate(log.rows_by_step(skip_last=True)):
                following = self.tables.at(step).next_memory
                assert following is not None
                memory[rows + 1] = following[memory[rows], cells.state[rows], cells.action[rows]]
        return memory

    @cached_property
    def lookup(self) -> Lookup | None:
        """The policy as a table, where that saves calling it on every row."""
        data, policy = self._data, self.policy
        if not isinstance(policy, Policy) or isinstance(policy, ColumnPolicy) or self.kernel:
            return None
        observations, actions = data.info.observation_space, spaces.size(data.info.action_space)
        if isinstance(policy, ConstantPolicy) and len(policy.row) == actions:
            return Lookup(policy.row[None, None], np.zeros(data.log.steps, dtype=np.int64))
        if isinstance(policy, TablePolicy) and policy.is_over(observations, actions):
            last_step = np.array([data.longest - 1])
            policy.layer(last_step)  # Refuses a table that is too short.
            return Lookup(policy.table, spaces.to_index(observations, data.log.observation))
        if policy.uses_step or policy.has_memory or policy.obeys_masks or not data.discrete:
            return None
        if data.numbering.states * actions > limits.TABLE_ENTRIES:
            return None
        return Lookup(self.tables.at(0).probabilities, data.cells.state)


class ReturnRange:
    """The range of one step's `rewards`, and of the `possible` returns over so many `steps`."""

    def __init__(self, data: Dataset, options: Options) -> None:
        self._data, self._gamma = data, options.gamma
        declared = options.reward_range or data.info.reward_range
        least, most = observed = data.summary.rewards
        low, high = declared or observed
        if (beyond := outside(np.array(observed), low, high)).any():
            raise OpegymError(
                f"The log has a reward of {least if beyond[0] else most:.9g}, outside the "
                f"declared reward_range ({low:g}, {high:g})."
            )
        self.is_declared = declared is not None
        self.rewards = Interval(min(low, least), max(high, most))  # Wider only by rounding.
        self.steps = data.horizon or data.longest
        worst, best = self.remaining(np.zeros(1, dtype=np.int64))
        self.possible = Interval(float(worst[0]), float(best[0]))

    @cached_property
    def limits(self) -> Interval:
        """The `possible` returns, narrowed where a prize or a penalty is paid only once."""
        summary, (least, most), (low, high) = self._data.summary, self.possible, self.rewards
        return Interval(
            max(least, low) if summary.loses_only_at_the_end else least,
            min(most, high) if summary.gains_only_at_the_end else most,
        )

    @property
    def assumes_of_limits(self) -> tuple[str, ...]:
        """What `limits` takes on trust."""
        sides = zip(("less", "more"), self.limits, self.possible, strict=True)
        once = "Only an episode's last step pays {} than 0, as in the log."
        return (*self.assumes, *(once.format(side) for side, x, y in sides if x != y))

    def remaining(self, step: Array) -> tuple[FloatArray, FloatArray]:
        """Return the least and most that can be earned from each step on, discounted to that step."""
        if self._data.summary.pays_only_at_the_end:
            low, high = self.rewards
            return np.full(step.shape, min(low, 0.0)), np.full(step.shape, max(high, 0.0))
        return self._over(np.maximum(self.steps - step, 1))

    @cached_property
    def extremes(self) -> FloatArray:
        """`remaining` as two rows if any step may pay, with a last column of zeros."""
        return np.column_stack([self._over(np.arange(self.steps, 0, -1)), np.zeros(2)])

    def _over(self, left: Array) -> tuple[FloatArray, FloatArray]:
        (low, high), gamma = self.rewards, self._gamma
        span = left if gamma == 1 else (1 - gamma**left) / (1 - gamma)
        # The target may end episodes sooner than the logger ever did.
        return np.minimum(low, low * span), np.maximum(high, high * span)

    @property
    def assumes(self) -> tuple[str, ...]:
        """What `possible` takes on trust."""
        if self._data.summary.pays_only_at_the_end:
            return (*self._assumed_rewards, "Only an episode's last step pays, as in the log.")
        return (*self._assumed_rewards, *self._assumed_horizon)

    @property
    def _assumed_rewards(self) -> tuple[str, ...]:
        if self.is_declared:
            return ()
        return (f"Rewards stay within the observed range, {self.rewards}.",)

    @property
    def _assumed_horizon(self) -> tuple[str, ...]:
        if self._data.info.horizon is not None:
            return ()
        steps = f"{self.steps:,} step{'s' * (self.steps > 1)}"
        return (f"No episode outlasts the longest in the log, {steps}.",)

    @property
    def assumes_of_episodes(self) -> tuple[str, ...]:
        """What a bound that follows the logged episodes to their ends takes on trust."""
        found = [*self._assumed_horizon]
        if self._data.ends_early:
            found.append("An episode that the log shows as ended was not merely cut off.")
        if self.steps > 1:
            found.append(
                "No episode was left out of the log for how it went, or for still running."
            )
        return tuple(found)


class Partwise(BasePolicy):
    """Stands for the target in the whole log. `read(log)` gives it on any of the episodes."""

    def __init__(self, read: Callable[[Log], BasePolicy]) -> None:
        self.read = read

    def action_probability(self, situations: Situations, action: Array) -> FloatArray:
        raise NotApplicableError(ONLY_ON_ROWS)

    def draw_actions(self, situations: Situations, rng: np.random.Generator) -> Array:
        raise NotApplicableError(ONLY_ON_ROWS)
