"""A finite-state controller: a table from memory and observation to an action and the next memory."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from opegym_core.arrays import Array, BoolArray, FloatArray, IntArray
from opegym_core.data.labels import UNSEEN
from opegym_core.data.lazy import pd
from opegym_core.policies.learned.base import Inputs, LearnedPolicy
from opegym_core.policies.learned.schema import Schema
from opegym_core.policies.learned.signals import Signals


class ControllerTables(NamedTuple):
    """Each table serves from its first step until the next one's. Episodes start in memory 0."""

    first_steps: IntArray
    #: By (table, memory, signal, rank): the actions from first choice to last.
    ranking: IntArray
    #: By (table, memory, signal, action). An episode may have taken an action that was not advised.
    next_memory: IntArray
    #: By (memory, hidden state): what each memory stands for. Acting does not need it.
    beliefs: FloatArray


class ControllerPolicy(LearnedPolicy):
    """Takes the first of its choices that is allowed.

    The memory that it hands out is `step * memories + memory`, where the step stops counting at the
    last table's first. So the next memory can depend on the table.
    """

    kind = "controller"

    def __init__(
        self, signals: Signals, tables: ControllerTables, *, obeys_masks: bool = False
    ) -> None:
        super().__init__(signals.schema, obeys_masks=obeys_masks)
        self._signals, self._tables, self._memories = signals, tables, len(tables.beliefs)
        self.uses_step = len(tables.first_steps) > 1

    @property
    def has_memory(self) -> bool:
        return self._memories > 1

    def _label_columns(self) -> list[int]:
        signals = self._signals
        read = signals.columns + (signals.gauge.columns if signals.gauge else [])
        return [column for column in read if self.schema.columns[column].labels is not None]

    def _has_no_rule(self, rows: Array) -> BoolArray:
        return np.asarray(self._signals.of(rows) == self._signals.count)

    def _table_at(self, step: IntArray) -> IntArray:
        return np.searchsorted(self._tables.first_steps, step, side="right") - 1

    def _chances(self, inputs: Inputs) -> FloatArray:
        table, memory = self._table_at(inputs.step), inputs.memory % self._memories
        ranking = self._tables.ranking[table, memory, self._signals.of(inputs.features.rows)]
        action = ranking[:, 0]
        if inputs.allowed is not None:
            rank = np.take_along_axis(inputs.allowed, ranking, axis=1).argmax(axis=1)
            action = ranking[np.arange(len(rank)), rank]
        return np.asarray(action[:, None] == np.arange(ranking.shape[1]), dtype=np.float64)

    def _next_memory(self, memory: Array, rows: Array, action: IntArray) -> Array:
        step, memory = np.divmod(memory, self._memories)
        following = self._tables.next_memory[
            self._table_at(step), memory, self._signals.of(rows), action
        ]
        following = np.where(action == UNSEEN, memory, following)
        next_step = np.minimum(step + 1, self._tables.first_steps[-1])
        return np.asarray(next_step * self._memories + following)

    def _advised(self) -> tuple[IntArray, IntArray]:
        """Return the first choice and the memory after it, by (table, memory, signal)."""
        action = self._tables.ranking[..., :1]
        return action[..., 0], np.take_along_axis(self._tables.next_memory, action, axis=3)[..., 0]

    def _reached(self) -> BoolArray:
        """Return whether the policy's own first choices can lead to each (table, memory)."""
        following = self._advised()[1]
        reached = np.zeros(following.shape[:2], dtype=bool)
        lengths = np.diff(self._tables.first_steps, append=np.iinfo(np.int64).max)
        now = np.array([0])
        for table, length in enumerate(lengths):
            for _ in range(min(length, self._memories)):
                reached[table, now] = True
                now = np.unique(following[table, now])
            if length > self._memories:
                now = np.unique(following[table, reached[table]])
        return reached

    def _spans(self) -> Iterator[str]:
        firsts = self._tables.first_steps.tolist()
        for first, after in itertools.pairwise(firsts):
            yield str(first) if after == first + 1 else f"{first} to {after - 1}"
        yield f"{firsts[-1]} on"

    def to_pandas(self) -> "pd.DataFrame":
        action, following = self._advised()
        shown = np.repeat(self._reached()[..., None], action.shape[2], axis=2)
        shown[..., -1] &= bool(self._signals.columns)
        # One row stands for a run of cells that are treated alike, or for all signals if they are.
        outcome = np.where(shown, action * self._memories + following, -1)
        is_alike = ((outcome == outcome[..., :1]) | ~shown).all(axis=2)
        cells = self._signals.cells
        goes_on = (np.arange(action.shape[2]) % cells > 0) & (
            outcome == np.roll(outcome, 1, axis=2)
        )
        shown &= ~goes_on
        shown[is_alike, 1:] = False
        table, memory, signal = np.nonzero(shown)
        last = np.nonzero(~np.roll(goes_on, -1, axis=2).ravel())[0]
        last = last[np.searchsorted(last, np.flatnonzero(shown))] % action.shape[2]
        last[is_alike[table, memory]] = self._signals.count

        columns: list[tuple[str, Any]] = []
        if self.uses_step:
            columns.append(("steps", np.array([*self._spans()], dtype=object)[table].tolist()))
        if self.has_memory:
            columns.append(("memory", memory))
        columns += self._signals.in_words(signal, last).items()
        labels = self.schema.action_labels
        columns.append((self.schema.action_name, [labels[each] for each in action[shown]]))
        if self.has_memory:
            columns.append(("next memory", following[shown]))
        return pd.concat([pd.Series(values, name=name) for name, values in columns], axis=1)

    def heading(self) -> str:
        lines = ["A controller planned in a model with a hidden state. It needs no memory."]
        if self.has_memory:
            lines = [
                "A controller planned in a model with a hidden state. Episodes start in memory 0.",
                "Before the next observation, a memory stands for these chances of each state:",
            ]
            lines += [
                f"  memory {memory}: " + ", ".join(f"{x:.2f}" for x in self._tables.beliefs[memory])
                for memory in np.flatnonzero(self._reached().any(axis=0))
            ]
        if self._signals.gauge is not None:
            lines.append(self._signals.gauge.in_words(self.schema))
        return "\n".join(lines)

    def _contents(self) -> dict[str, Any]:
        tables = {name: table.tolist() for name, table in self._tables._asdict().items()}
        return {"signals": self._signals.contents(), **tables}

    @classmethod
    def _from_contents(cls, schema: Schema, contents: Mapping[str, Any]) -> Self:
        signals = Signals.from_contents(schema, contents["signals"])
        first_steps, ranking, next_memory = (
            np.array(contents[name], np.int64) for name in ("first_steps", "ranking", "next_memory")
        )
        beliefs, actions = np.array(contents["beliefs"], np.float64), len(schema.action_labels)
        shape = (len(first_steps), len(beliefs), signals.count + 1, actions)
        if not (
            ranking.shape == next_memory.shape == shape
            and beliefs.ndim == 2
            and first_steps[0] == 0
            and (np.diff(first_steps) > 0).all()
            and (np.sort(ranking) == np.arange(actions)).all()
            and 0 <= next_memory.min() <= next_memory.max() < len(beliefs)
        ):
            raise ValueError("The controller's tables do not fit together.")
        return cls(signals, ControllerTables(first_steps, ranking, next_memory, beliefs))
