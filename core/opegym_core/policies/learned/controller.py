"""A finite-state controller: a table from memory and observation to an action and the next memory."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from opegym_core.arrays import Array, BoolArray, FloatArray, IntArray
from opegym_core.data import spaces
from opegym_core.data.labels import UNSEEN, places
from opegym_core.data.lazy import pd
from opegym_core.errors import OpegymError
from opegym_core.policies.learned.base import Inputs, LearnedPolicy
from opegym_core.policies.learned.signals import Signals
from opegym_core.policies.learned.table import Ranking


def steps_in_words(first_steps: Sequence[int]) -> list[str]:
    """Return the steps of each run that starts at one of these. The last run has no end."""
    spans = [
        f"{first} to {after - 1}" if after > first + 1 else str(first)
        for first, after in itertools.pairwise(first_steps)
    ]
    return [*spans, f"{first_steps[-1]} on"]


class ControllerTables(NamedTuple):
    """Each table serves from its first step until the next one's. Episodes start in memory 0."""

    first_steps: IntArray
    #: By (table, memory, signal, rank): the actions from first choice to last.
    ranking: IntArray
    #: By (table, memory, signal, action). An episode may have taken an action that was not advised.
    next_memory: IntArray
    #: By (memory, hidden state): what each memory stands for. Acting does not need it.
    beliefs: FloatArray


@dataclass(eq=False, repr=False)
class ControllerPolicy(LearnedPolicy):
    """Takes the first of its choices that is allowed.

    The memory that it hands out is `step * memories + memory`, where the step stops counting at the
    last table's first. So the next memory can depend on the table.
    """

    kind = "controller"
    signals: Signals
    tables: ControllerTables

    def __post_init__(self) -> None:
        super().__post_init__()
        self.uses_step, self._memories = len(self.tables.first_steps) > 1, len(self.tables.beliefs)
        if not np.isin(self.tables.next_memory, range(self._memories)).all():
            raise ValueError("The controller's tables do not fit together.")

    @property
    def has_memory(self) -> bool:
        return self._memories > 1

    def _label_columns(self) -> list[int]:
        signals = self.signals
        read = signals.columns + (signals.gauge.columns if signals.gauge else [])
        return [column for column in read if self.schema.columns[column].labels is not None]

    def _has_no_rule(self, rows: Array) -> BoolArray:
        return np.asarray(self.signals.of(rows) == self.signals.count)

    def _table_at(self, step: IntArray) -> IntArray:
        return np.searchsorted(self.tables.first_steps, step, side="right") - 1

    def _chances(self, inputs: Inputs) -> FloatArray:
        table, memory = self._table_at(inputs.step), inputs.memory % self._memories
        ranking = self.tables.ranking[table, memory, self.signals.of(inputs.features.rows)]
        return Ranking(ranking, np.ones(ranking.shape)).chances(inputs.allowed)

    def _next_memory(self, memory: Array, rows: Array, action: IntArray) -> Array:
        """Return the memory after these observation rows and actions' indices, or `UNSEEN`."""
        step, memory = np.divmod(memory, self._memories)
        table, signal = self._table_at(step), self.signals.of(rows)
        following = self.tables.next_memory[table, memory, signal, action]
        following = np.where(action == UNSEEN, memory, following)
        next_step = np.minimum(step + 1, self.tables.first_steps[-1])
        return np.asarray(next_step * self._memories + following)

    def remember(self, memory: Array, observation: Any, action: Any) -> Array:
        if not self.has_memory:
            return memory
        actions = self._host.actions
        is_own = spaces.to_index(actions, actions.encode(action))[:, None] == self._actions
        taken = np.where(is_own.any(axis=1), is_own.argmax(axis=1), UNSEEN)
        return self._next_memory(memory, self._features(observation).rows, taken)

    def _moments(self, new: Any, rows: Array, step: Any) -> tuple[IntArray, Array]:
        if not self.has_memory:
            return super()._moments(new, rows, step)
        name, memory = self.schema.action_name, self.initial_memory(len(rows))
        if step is not None or (len(rows) > 1 and name not in new.frame):
            raise OpegymError(
                "This policy has a memory, so give it one episode so far, from its first step and "
                f"without step=. The column {name!r} holds the actions taken before the last row."
            )
        cells = new.columns([name])[0][:-1] if len(rows) > 1 else []
        for row, taken in enumerate(places(self.schema.action_labels, cells)):
            if taken == UNSEEN:
                raise OpegymError(f"The actions are {self.schema.actions}; found {cells[row]!r}.")
            memory[[row + 1]] = self._next_memory(memory[[row]], rows[[row]], np.array([taken]))
        return np.arange(len(rows)), memory

    def _advised(self) -> tuple[IntArray, IntArray]:
        """Return the first choice and the memory after it, by (table, memory, signal)."""
        action = self.tables.ranking[..., :1]
        return action[..., 0], np.take_along_axis(self.tables.next_memory, action, axis=3)[..., 0]

    def _reached(self) -> BoolArray:
        """Return whether the policy's own first choices can lead to each (table, memory)."""
        following = self._advised()[1]
        reached = np.zeros(following.shape[:2], dtype=bool)
        lengths = np.diff(self.tables.first_steps, append=np.iinfo(np.int64).max)
        now = np.array([0])
        for table, length in enumerate(lengths):
            for _ in range(min(length, self._memories)):
                reached[table, now] = True
                now = np.unique(following[table, now])
            if length > self._memories:
                now = np.unique(following[table, reached[table]])
        return reached

    def to_pandas(self) -> "pd.DataFrame":
        advised, labels = np.stack(self._advised(), axis=3), self.schema.action_labels
        steps, rows = steps_in_words(self.tables.first_steps.tolist()), []
        for table, memory in np.argwhere(self._reached()):
            outcomes = [tuple(each) for each in advised[table, memory].tolist()]
            for words, (action, following) in self.signals.runs(outcomes):
                rows.append([steps[table], memory, *words, labels[action], following])
        names = [*self.signals.names, self.schema.action_name]
        shown = [self.uses_step, self.has_memory, *[True] * len(names), self.has_memory]
        return pd.DataFrame(rows, columns=["steps", "memory", *names, "next memory"]).loc[:, shown]

    def heading(self) -> str:
        lines = ["A controller planned in a model with a hidden state. It needs no memory."]
        if self.has_memory:
            lines = [
                "A controller planned in a model with a hidden state. Episodes start in memory 0.",
                "Before the next observation, a memory stands for these chances of each state:",
            ]
            lines += [
                f"  memory {memory}: " + ", ".join(f"{x:.2f}" for x in self.tables.beliefs[memory])
                for memory in np.flatnonzero(self._reached().any(axis=0))
            ]
        if self.signals.gauge is not None:
            lines.append(self.signals.gauge.in_words(self.schema))
        return "\n".join(lines)
