"""The log: the one thing that environments and estimators share."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from opegym_core.arrays import Array, BoolArray, FloatArray, IntArray
from opegym_core.data.columns import to_frame
from opegym_core.data.lazy import pa, pd
from opegym_core.data.spaces import Space
from opegym_core.errors import OpegymError, listing

STEP_FIELDS = (
    "observation",
    "action",
    "reward",
    "propensity",
    "policy_version",
    "hidden_state",
    "action_mask",
    "pending",
    "slot_propensity",
    "table_row",
)
EPISODE_FIELDS = (
    "lengths",
    "terminated",
    "truncated",
    "final_observation",
    "final_known",
    "prior_observation",
    "env_index",
    "unit",
    "weight",
)
TABLE_FIELDS = ("extras", "role_columns")
#: Notes of the log that bear on results. Saved logs are matched by these words.
NO_END_FLAGS = "There are no end flags, so each episode's last row is taken to end it."
NO_TIME_LIMIT = (
    "No time limit cut an episode short without a flag. If one did, its rows have run on into "
    "the next episode: give horizon= to split them."
)
#: The notes of a table without an observation: if the user said nothing, and if they said so.
NO_OBSERVATION = "There is no observation column: every step looks the same."
NOTHING_OBSERVED = "The logger is declared to have seen none of the columns."
#: That of a table with unused columns, if the user did not say which ones the logger saw.
OBSERVATION_GUESSED = "The observation was found by its column's name."
#: That of a table that was read with `count=`.
COUNTED = "Each episode is repeated as often as it was counted, in a random order."
#: That of a log whose observations an encoder has replaced.
ENCODED = "The observations are an encoder's features."


@dataclass(frozen=True, eq=False)
class ActionFeatures:
    """What describes each action: `values` by (action, feature), in the order of the action space.

    Text has a flag for each label, such as "brand=acme". A gap holds its column's mean, and has a
    flag such as "price is missing".

    Examples
    --------
    >>> import opegym
    >>> import pandas as pd
    >>> items = pd.DataFrame({"price": [2.5, 8.0, 4.0]}, index=["pen", "mug", "cup"])
    >>> log = opegym.read_log({"action": ["pen", "mug"], "reward": [1, 0]}, action_features=items)
    >>> log.info.action_space.labels, log.info.action_features.values.tolist()
    (('cup', 'mug', 'pen'), [[4.0], [8.0], [2.5]])
    """

    names: tuple[str, ...]
    values: FloatArray

    def __post_init__(self) -> None:
        object.__setattr__(self, "values", np.array(self.values, dtype=np.float64))
        self.values.flags.writeable = False

    def __eq__(self, other: object) -> bool:
        is_alike = isinstance(other, ActionFeatures) and self.names == other.names
        return is_alike and np.array_equal(self.values, vars(other)["values"])

    def __hash__(self) -> int:
        return hash(self.names)

    def __repr__(self) -> str:
        return f"<ActionFeatures of {len(self.values):,} actions: {listing(self.names, 6)}>"


@dataclass(frozen=True)
class LogInfo:
    """What a log says besides its rows.

    `notes` tell how a user's file was understood. `ordered` is False when the episodes are not
    known to be in collection order. `observations_declared` is False when the observation space
    was read off the rows, so that other observations may exist. `from_table` is True for a user's
    own table or an environment with drop-out, where an episode that stops before the horizon has
    dropped out. `outcome` is the name that the rewards had there. `unit_name` and `weight_name` are
    the columns that were declared as such, and `independent` is True if it is known that no two
    episodes share a unit. `observation_name` and `action_name` are those of a lone column. A space
    of several columns holds their names itself. `action_features` describe the actions, if a table
    of them was given. `columns` are the names in the user's table, and `roles` pairs each role with
    the columns that played it. `counted_rows` is that table's length, if its rows had counts.
    """

    observation_space: Space
    action_space: Space
    horizon: int | None = None
    reward_range: tuple[float, float] | None = None
    environment: str | None = None
    environment_keywords: Mapping[str, Any] | None = None
    seed: int | None = None
    ordered: bool = True
    notes: tuple[str, ...] = ()
    observations_declared: bool = True
    from_table: bool = False
    outcome: str = "reward"
    independent: bool = False
    unit_name: str | None = None
    weight_name: str | None = None
    observation_name: str = "observation"
    action_name: str = "action"
    action_features: ActionFeatures | None = None
    counted_rows: int | None = None
    columns: tuple[str, ...] = dataclasses.field(default=(), compare=False)
    roles: tuple[tuple[str, str], ...] = dataclasses.field(default=(), compare=False)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Log:
    """Immutable episodes in collection order. `len(log)` counts them and `log[:n]` slices them.

    A log comes from `collect`, `read_log` or a recorder. Step arrays hold all episodes end to end,
    without padding. Observations and actions are encoded as rows of `info`'s spaces, and
    `to_pandas()` gives them as labels.

    Attributes
    ----------
    info : LogInfo
        The spaces, horizon, reward range and environment, and notes on how a file was understood.
    steps : int
        The number of steps in all episodes.
    observation, action, reward : ndarray
        What was seen, done and earned at each step.
    propensity : ndarray or None
        The logger's probability, or density, of each step's action. It is NaN where unknown.
    episode, step : ndarray
        Each step's episode and its number in that episode, both from 0.
    policy_version, hidden_state, action_mask : ndarray or None
        Each step's version of the logger, hidden state and allowed actions, if they were recorded.
    pending : ndarray or None
        Whether each step's reward has yet to arrive. `reward` is 0 there.
    slot_propensity : ndarray or None
        For a slate, the logger's probability of the item in each slot, by (step, slot).
    table_row : ndarray or None
        Each step's row in the table that was read, if reading changed their order.
    extras : pyarrow.Table or None
        The other columns of a table that was read.
    lengths, terminated, truncated : ndarray
        Each episode's number of steps and its end flags. An episode with neither is unfinished.
    final_observation, final_known : ndarray
        The observation after each episode's last step, and whether it is known.
    prior_observation, env_index : ndarray or None
        An observation from before each episode, and which parallel environment ran it.
    unit, weight : ndarray or None
        The id of each episode's person, and how many episodes it stands for, if they were declared.

    Examples
    --------
    >>> import opegym
    >>> import pandas as pd
    >>> table = pd.DataFrame({"episode": [0, 0, 1], "action": [0, 1, 1], "reward": [1, 2, 5]})
    >>> log = opegym.read_log(table)
    >>> len(log), log.steps
    (2, 3)
    >>> log.returns(gamma=0.5).tolist()
    [2.0, 5.0]
    >>> log[:1].to_pandas()["action"].tolist()
    [0, 1]
    """

    info: LogInfo
    # One entry a step.
    observation: Array
    action: Array
    reward: FloatArray
    propensity: FloatArray | None = None
    policy_version: IntArray | None = None
    hidden_state: Array | None = None
    action_mask: BoolArray | None = None
    pending: BoolArray | None = None
    slot_propensity: FloatArray | None = None
    table_row: IntArray | None = None
    # A slice's rows in the log that it came from, by which a target given by row follows them.
    source_row: IntArray | None = None
    extras: pa.Table | None = None  # A user's other columns.
    role_columns: pa.Table | None = None  # For `columns_of`.
    # One entry an episode.
    lengths: IntArray
    terminated: BoolArray
    truncated: BoolArray
    final_observation: Array
    final_known: BoolArray
    prior_observation: IntArray | None = None
    env_index: IntArray | None = None
    unit: Array | None = None
    weight: FloatArray | None = None

    def __post_init__(self) -> None:
        for names, expected in ((STEP_FIELDS, self.steps), (EPISODE_FIELDS, len(self))):
            for name, array in self._arrays(names).items():
                if len(array) != expected:
                    raise OpegymError(f"Expected {expected} values of {name}; found {len(array)}.")
                array.flags.writeable = False

    def __len__(self) -> int:
        return len(self.lengths)

    @cached_property
    def steps(self) -> int:
        """The number of rows."""
        return int(self.lengths.sum())

    @cached_property
    def first_rows(self) -> IntArray:
        """Each episode's first row."""
        if self.steps == len(self):
            return _frozen(np.arange(self.steps))
        return _frozen(np.cumsum(self.lengths) - self.lengths)

    @cached_property
    def last_rows(self) -> IntArray:
        """Each episode's last row."""
        return _frozen(np.cumsum(self.lengths) - 1)

    @cached_property
    def episode(self) -> IntArray:
        """Each row's episode, from 0."""
        return _frozen(np.repeat(np.arange(len(self)), self.lengths))

    @cached_property
    def step(self) -> IntArray:
        """Each row's step, from 0."""
        return _frozen(np.arange(self.steps) - np.repeat(self.first_rows, self.lengths))

    @property
    def finished(self) -> BoolArray:
        """Whether each episode reached its end."""
        return self.terminated | self.truncated

    @property
    def dropped_out(self) -> BoolArray:
        """Whether each episode of a user's table is unfinished, or cut before a declared horizon."""
        cut_short = ~self.terminated & (self.lengths < (self.info.horizon or 0))
        return (~self.finished | cut_short) & self.info.from_table

    @property
    def concludes(self) -> BoolArray:
        """Whether each row is the last of an episode that did not drop out."""
        rows = np.zeros(self.steps, dtype=bool)
        rows[self.last_rows] = ~self.dropped_out
        return rows

    @property
    def next_observation(self) -> Array:
        """Each row's next observation. At an episode's end it counts only if `final_known`."""
        following = np.roll(self.observation, -1, axis=0)
        following[self.last_rows] = self.final_observation
        return following

    def returns(self, gamma: float = 1.0) -> FloatArray:
        """Return the sum of gamma^t * r_t over each finished episode.

        Parameters
        ----------
        gamma : float, default 1.0
            The discount.

        Returns
        -------
        ndarray
            One return for each finished episode, in order. It is NaN while a reward is pending.
        """
        discounted = self.reward if gamma == 1 else self.reward * gamma**self.step
        if self.pending is not None:
            discounted = np.where(self.pending, np.nan, discounted)
        return np.asarray(np.add.reduceat(discounted, self.first_rows)[self.finished])

    def columns_of(self, role: str) -> dict[str, pa.ChunkedArray]:
        """Return the user's own columns by name, for a role whose values the log holds otherwise.

        Those of "given" are the ones that it holds in another type, as it does categories.
        """
        table, prefix = self.role_columns, f"{role}/"
        if table is None:
            return {}
        names = (name for name in table.column_names if name.startswith(prefix))
        return {name.removeprefix(prefix): table[name] for name in names}

    def rows_of(self, episodes: IntArray) -> IntArray:
        """Return the rows of the given episodes, end to end."""
        lengths = self.lengths[episodes]
        shift = self.first_rows[episodes] - (np.cumsum(lengths) - lengths)
        return np.asarray(np.arange(lengths.sum()) + np.repeat(shift, lengths))

    def rows_by_step(self, skip_last: bool = False) -> Iterator[IntArray]:
        """Yield each step's rows, longest episode first, so each step's episodes start the last's."""
        order = np.argsort(-self.lengths, kind="stable")
        first_rows, lengths = self.first_rows[order], self.lengths[order] - skip_last
        for step, running in enumerate(np.searchsorted(-lengths, -np.arange(lengths[0]))):
            yield first_rows[:running] + step

    def __getitem__(self, key: int | slice | Sequence[int] | Array) -> Log:
        """Return the episodes that a slice, index, list of indices or mask selects."""
        if isinstance(key, slice):  # A small slice need not count through a large log.
            episodes = np.arange(*key.indices(len(self)))
        else:
            episodes = np.atleast_1d(np.arange(len(self))[key])
        rows = self.rows_of(episodes)
        changes: dict[str, Any] = {
            **{name: array[rows] for name, array in self._arrays(STEP_FIELDS).items()},
            **{name: array[episodes] for name, array in self._arrays(EPISODE_FIELDS).items()},
            **{name: table.take(rows) for name, table in self._arrays(TABLE_FIELDS).items()},
            "source_row": rows if self.source_row is None else self.source_row[rows],
        }
        if self.pending is not None and not changes["pending"].any():
            changes["pending"] = None
        return dataclasses.replace(self, **changes)

    def _arrays(self, names: Sequence[str]) -> dict[str, Any]:
        return {name: array for name in names if (array := getattr(self, name)) is not None}

    def to_arrow(self) -> pa.Table:
        """Return the log as an Arrow table.

        Returns
        -------
        pyarrow.Table
            One row for each step, with labels, and with the log's metadata in the schema.
        """
        from opegym_core.files.storage import to_arrow

        return to_arrow(self)

    def to_pandas(self) -> pd.DataFrame:
        """Return the log as a data frame.

        Returns
        -------
        pandas.DataFrame
            One row for each step, with labels, in the columns of docs/log-format.md.
        """
        frame: pd.DataFrame = to_frame(self.to_arrow())
        return frame

    def to_table(self) -> pd.DataFrame:
        """Return the log, or a slice of it, as the table that was read.

        Returns
        -------
        pandas.DataFrame
            The user's own columns, with their names, labels and order of rows, so that `read_log`
            takes it with the same keywords. The index numbers the rows of the whole table. Counted
            rows come back with their counts in this log. A log from an environment has a column
            for each number, such as `observation_0`.

        Examples
        --------
        >>> import opegym
        >>> visits = {"age": [61, 35, 48], "care": ["treat", "wait", "wait"], "days": [3, 1, 2]}
        >>> log = opegym.read_log(visits, observation="age", action="care", reward="days")
        >>> log[1:].to_table()
           age  care  days
        1   35  wait   1.0
        2   48  wait   2.0
        """
        from opegym_core.files.own_table import to_table

        return to_table(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the log as Parquet, for `read_log` to read back.

        Parameters
        ----------
        path : str or path-like
            The file to write. A failure leaves any earlier file there as it was.
        """
        from opegym_core.files.storage import save

        save(self, path)

    def __repr__(self) -> str:
        unfinished = int((~self.finished).sum())
        running = f" ({unfinished:,} unfinished)" if unfinished else ""
        source = f" from {self.info.environment}" if self.info.environment else ""
        return f"<Log of {len(self):,} episodes{running}, {self.steps:,} steps{source}>"


def concatenate(logs: Sequence[Log]) -> Log:
    """Return logs with the same spaces as one, under the first one's `info`."""
    first = logs[0]
    if len(logs) == 1:
        return first
    for name in ("unit", "weight", "slot_propensity"):
        if len({getattr(log, name) is None for log in logs}) > 1:
            raise OpegymError(
                f"Only some of these logs have a {name.replace('_', ' ')}. "
                "Declare it for all of them, or for none."
            )
    arrays: dict[str, Any] = {
        name: _joined(name, [getattr(log, name) for log in logs])
        for name in STEP_FIELDS + EPISODE_FIELDS
        if all(getattr(log, name) is not None for log in logs)
    }
    for name, absent in (("propensity", np.nan), ("pending", False)):
        if name not in arrays and any(getattr(log, name) is not None for log in logs):
            arrays[name] = np.concatenate(
                [
                    np.full(log.steps, absent) if (x := getattr(log, name)) is None else x
                    for log in logs
                ]
            )
    if any(log.table_row is not None for log in logs):
        arrays["table_row"] = _table_rows(logs)
    if all(log.source_row is not None for log in logs):
        sources = np.concatenate([source_rows(log) for log in logs])
        arrays["source_row"] = sources if _are_distinct(sources) else None
    for name in TABLE_FIELDS:
        if any(getattr(log, name) is not None for log in logs):
            from opegym_core.data.joining import join_extras

            arrays[name] = join_extras([(getattr(log, name), log.steps) for log in logs])
    return Log(info=first.info, **arrays)


def _joined(name: str, arrays: Sequence[Array]) -> Array:
    if len(shapes := {array.shape[1:] for array in arrays}) > 1:
        raise OpegymError(
            f"These logs do not belong together: their {name.replace('_', ' ')} has the shapes "
            f"{sorted(shapes)}."
        )
    return np.concatenate(arrays)


def _table_rows(logs: Sequence[Log]) -> IntArray:
    """Return the rows of slices of one table as they are, and of separate tables end to end."""
    rows = [source_rows(log) if log.table_row is None else log.table_row for log in logs]
    joined = np.concatenate(rows)
    if logs[0].info.counted_rows or _are_distinct(joined):
        return joined
    sizes = np.array([part.max(initial=-1) + 1 for part in rows])
    return np.asarray(joined + np.repeat(np.cumsum(sizes) - sizes, [log.steps for log in logs]))


def _are_distinct(rows: IntArray) -> bool:
    return bool((np.diff(np.sort(rows, kind="stable")) > 0).all())


def source_rows(log: Log) -> IntArray:
    """Return each row's number in the log that this one was sliced from."""
    return np.arange(log.steps) if log.source_row is None else log.source_row


def is_blank_before_the_end(blank: BoolArray, log: Log) -> bool:
    """Return whether episodes have rows before their last, and all of those are `blank`."""
    return len(log) < log.steps and bool(np.delete(blank, log.last_rows).all())


def with_notes(log: Log, *notes: str) -> Log:
    """Return the log with more notes on how it was understood."""
    info = dataclasses.replace(log.info, notes=(*log.info.notes, *notes))
    return dataclasses.replace(log, info=info)


def _frozen(array: IntArray) -> IntArray:
    array.flags.writeable = False
    return array
