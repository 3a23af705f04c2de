"""The growing record behind every recorder."""

import copy
import dataclasses
import os
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opegym_core.arrays import Array, BoolArray
from opegym_core.data import spaces
from opegym_core.data.log import Log, LogInfo
from opegym_core.data.spaces import Space
from opegym_core.errors import OpegymError
from opegym_core.files.recorded import left_out_notes
from opegym_envs.recording.blocks import (
    NO_VALUE,
    BadStepError,
    Block,
    Row,
    impossible_propensities,
    joined,
    selected,
    to_block,
    to_log,
)

PathLike = str | os.PathLike[str]
_BYTES_IN_SHARD = 16 * 2**20
_WIDEST_LIST = 16


def copier(space: Space) -> Callable[[Any], Any]:
    """Return the cheapest way to copy a value, since environments may reuse their buffers.

    A malformed value is copied as it is, and costs its episode when the tape packs it.
    """
    if isinstance(space, spaces.Finite):
        return _whole
    nested = isinstance(space, spaces.Product) and space.form != "vector"
    return copy.deepcopy if nested else _array


def splitter(space: Space) -> Callable[[Any], list[Any]]:
    """Return the cheapest way to copy each value out of a batch. Lists cost less than small arrays."""
    if isinstance(space, spaces.Product) and space.form != "vector":
        return lambda batch: space.unstack(copy.deepcopy(batch))
    if space.width <= _WIDEST_LIST:
        return np.ndarray.tolist
    return lambda batch: list(batch.copy())


def _whole(value: Any) -> Any:
    if type(value) is int:
        return value
    try:
        return np.asarray(value).item()
    except ValueError:
        return copy.deepcopy(value)


def _array(value: Any) -> Any:
    try:
        return np.array(value)
    except ValueError:
        return copy.deepcopy(value)


def checked_propensities(given: object, count: int, actions: Space) -> list[float]:
    """Return `count` probabilities or densities, with NaN where one is unknown."""
    try:
        values = np.array(given, dtype=np.float64).reshape(count)
    except (TypeError, ValueError) as error:
        raise OpegymError(
            f"Expected {count} propensities, each of the action to be taken; found {given!r}."
        ) from error
    wrong = impossible_propensities(values, actions)
    if wrong.any():
        raise OpegymError(
            "A propensity is the probability (or density) of the action taken; found "
            f"{values[wrong][0]:g}. If that is a log-probability, take its exponential."
        )
    return list(values.tolist())


class Tape:
    """Steps of any number of interleaved episodes. New steps are plain tuples, packed in blocks.

    An episode with a step that no log can hold is left out, and the log's notes count it.
    """

    #: Shared by all tapes, so that an environment with a recorder can still be copied.
    lock = threading.RLock()

    def __init__(self, info: LogInfo) -> None:
        self.info = info
        self.rows: list[Row] = []
        self.episodes_begun = self.handovers = 0
        #: Called by `pack` after `call_at_next_step`, with the episodes that are running.
        self.when_stepped: Callable[[Sequence[int]], None] | None = None
        #: Called by `pack` when much has gathered, or when another thread has set `urgent`.
        self.when_full: Callable[[], None] | None = None
        self.urgent = False
        # Large observations fill memory in fewer rows.
        self._most_rows = int(np.clip(2**20 // max(info.observation_space.width, 1), 16, 2048))
        #: Recorders call `pack` once there are this many rows.
        self.rows_in_block = self._most_rows
        self._blocks: list[Block] = []
        self._new_bytes = 0
        self._left_out: dict[int, str] = {}  # Each bad episode's cause, in the order found.
        self._left_out_handed_over = self._left_out_told = 0
        self._latest_problem = ""

    def forget_horizon(self) -> None:
        """For a time limit that turns out to count something else than the recorded steps."""
        self.info = dataclasses.replace(self.info, horizon=None)

    def call_at_next_step(self) -> None:
        """Have the next step call `when_stepped`, at no cost to any other step."""
        self.rows_in_block = 0

    def pack(self, running: Sequence[int]) -> None:
        """Check the new rows, and have them saved if it is time. Call it right after a step."""
        with self.lock:
            if self.rows_in_block == 0 and self.when_stepped is not None:
                self.when_stepped(running)
                self.rows_in_block = self._most_rows
            self.check_new_rows()
        if self.when_full is not None and (self.urgent or self._new_bytes > _BYTES_IN_SHARD):
            self.urgent = False
            self.when_full()
        if len(self._left_out) >= 10 * self._left_out_told:  # A broken run must not flood stderr.
            self.warn_of_bad_steps()

    def warn_of_bad_steps(self) -> None:
        """Warn if episodes were left out since the last warning."""
        if len(self._left_out) > self._left_out_told:
            self._left_out_told = len(self._left_out)
            notes = " ".join(left_out_notes(Counter(self._left_out.values())))
            warnings.warn(f"{notes} The latest: {self._latest_problem}", stacklevel=4)

    def check_new_rows(self) -> None:
        """Move the new rows into blocks, and find the bad ones."""
        with self.lock:
            if rows := self.rows[:]:
                blocks = self._good_blocks(rows)
                packed = slice(len(rows))  # The recording thread may have added more since.
                # Ctrl-C strikes at calls, so there is none here that could leave rows in both places.
                self._blocks += blocks
                del self.rows[packed]
                self._new_bytes += sum(x.nbytes for block in blocks for x in block.values())

    def _good_blocks(self, rows: list[Row]) -> list[Block]:
        """Return blocks of the good rows. Halving finds each bad one, whose episode is noted."""
        try:
            return [to_block(rows, self.info)]
        except BadStepError as error:
            if len(rows) == 1:
                self._left_out.setdefault(rows[0][0], error.cause)
                self._latest_problem = str(error)
                return []
        half = len(rows) // 2
        return self._good_blocks(rows[:half]) + self._good_blocks(rows[half:])

    def _whole_block(self) -> Block:
        """Return every step of the episodes that have no bad one."""
        self.check_new_rows()
        block = joined(self._blocks or [to_block([], self.info)])
        if not self._left_out:
            return block
        return selected(block, ~np.isin(block["episode"], list(self._left_out)))

    def _noted_info(self) -> LogInfo:
        causes = Counter(list(self._left_out.values())[self._left_out_handed_over :])
        return dataclasses.replace(self.info, notes=(*self.info.notes, *left_out_notes(causes)))

    def hand_over_ended(self, keep: Callable[[Log, int], None]) -> None:
        """Pass on the episodes that ended or were abandoned, and forget them if that succeeds.

        `keep` is also told how many are still running.
        """
        with self.lock:
            if not (self.rows or self._blocks):
                return
            block = self._whole_block()
            episode, stream = block["episode"], block["env_index"] + 1
            latest = np.full(stream.max(initial=0) + 1, NO_VALUE)
            np.maximum.at(latest, stream, episode)
            running = np.isin(episode, np.setdiff1d(latest, _ended(block)))
            left, noted = [selected(block, running)] if running.any() else [], len(self._left_out)
            if not running.all():
                ended = to_log(selected(block, ~running), self._noted_info())
                keep(ended, len(np.unique(episode[running])))
                self._left_out_handed_over, self.handovers = noted, self.handovers + 1
            self._blocks, self._new_bytes = left, 0

    def start_afresh(self, running: Sequence[int]) -> None:
        """At a forked child's first step, forget all that is the parent's to save.

        The episodes that the child goes on with keep their earlier steps, so that they are whole.
        """
        with self.lock:
            first_step = self.rows.pop()
            block = self._whole_block()
            continued = np.isin(block["episode"], np.setdiff1d(running, _ended(block)))
            self._blocks = [selected(block, continued)] if continued.any() else []
            self.rows.append(first_step)
            self._left_out_handed_over = self._left_out_told = len(self._left_out)
            self.handovers = 0

    @property
    def log(self) -> Log:
        """Everything so far, running episodes included."""
        with self.lock:
            block = self._whole_block()
            return to_log(block, self._noted_info())


def _ended(block: Block) -> Array:
    return block["episode"][block["terminated"] | block["truncated"]]


if hasattr(os, "register_at_fork"):  # A child must not inherit the lock of a saving thread.
    os.register_at_fork(
        before=Tape.lock.acquire,
        after_in_parent=Tape.lock.release,
        after_in_child=Tape.lock.release,
    )


class Streams:
    """The running episode of each of several parallel environments, written to one tape."""

    def __init__(self, tape: Tape, count: int) -> None:
        self.tape = tape
        self._running: list[tuple[int, Any, int]] = [(NO_VALUE, None, NO_VALUE)] * count

    def begin(self, stream: int, observation: Any, prior: int = NO_VALUE) -> None:
        """Start an episode. The caller gives up ownership of every value that it passes."""
        self._running[stream] = (self.tape.episodes_begun, observation, prior)
        self.tape.episodes_begun += 1

    def add(
        self,
        stream: int,
        action: Any,
        reward: float,
        following: Any,
        terminated: bool,
        truncated: bool,
        propensity: float,
        version: int = NO_VALUE,
        mask: BoolArray | None = None,
    ) -> None:
        """Record one step."""
        episode, observation, prior = self._running[stream]
        self.tape.rows.append((
            episode, observation, action, reward, following, terminated, truncated, propensity,
            version, prior, stream, mask,
        ))  # fmt: skip
        self._running[stream] = (episode, following, prior)
        if len(self.tape.rows) >= self.tape.rows_in_block:
            self.tape.pack([running[0] for running in self._running])
