"""The growing record behind every recorder."""

import copy
import dataclasses
import os
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from opegym_core.arrays import Array, BoolArray
from opegym_core.data import spaces
from opegym_core.data.log import Log, LogInfo
from opegym_core.data.spaces import Space
from opegym_core.errors import OpegymError

Block = dict[str, Array]
PathLike = str | os.PathLike[str]
NO_VALUE = -1
#: The order of the values in a row that `Tape.rows` takes.
ROW = (
    *("episode", "observation", "action", "reward", "next_observation", "terminated", "truncated"),
    *("propensity", "policy_version", "prior_observation", "env_index", "action_mask"),
)
_BYTES_IN_SHARD = 16 * 2**20
_WIDEST_LIST = 16
_TYPES = {"reward": np.float64, "propensity": np.float64, "terminated": bool, "truncated": bool}


def copier(space: Space) -> Callable[[Any], Any]:
    """Return the cheapest way to copy a value, since environments may reuse their buffers."""
    if isinstance(space, spaces.Finite):
        return _whole
    nested = isinstance(space, spaces.Product) and space.form != "vector"
    return copy.deepcopy if nested else np.array


def splitter(space: Space) -> Callable[[Any], list[Any]]:
    """Return the cheapest way to copy each value out of a batch. Lists cost less than small arrays."""
    if isinstance(space, spaces.Product) and space.form != "vector":
        return lambda batch: space.unstack(copy.deepcopy(batch))
    if space.width <= _WIDEST_LIST:
        return np.ndarray.tolist
    return lambda batch: list(batch.copy())


def _whole(value: Any) -> Any:
    return value if type(value) is int else np.asarray(value).item()


def checked_propensities(given: object, count: int, actions: Space) -> list[float]:
    """Return `count` probabilities or densities, with NaN where one is unknown."""
    try:
        values = np.array(given, dtype=np.float64).reshape(count)
    except (TypeError, ValueError) as error:
        raise OpegymError(
            f"Expected {count} propensities, each of the action to be taken; found {given!r}."
        ) from error
    wrong = (values <= 0) | (values > (1 + 1e-6 if actions.counts else np.finfo(float).max))
    if wrong.any():
        raise OpegymError(
            "A propensity is the probability (or density) of the action taken; found "
            f"{values[wrong][0]:g}. If that is a log-probability, take its exponential."
        )
    return list(values.tolist())


class Tape:
    """Steps of any number of interleaved episodes. New steps are plain tuples, packed in blocks."""

    #: Shared by all tapes, so that an environment with a recorder can still be copied.
    lock = threading.RLock()

    def __init__(self, info: LogInfo) -> None:
        self.info = info
        self.rows: list[tuple[Any, ...]] = []
        self.episodes_begun = self.handovers = 0
        #: Called by `pack` when much has gathered, or when another thread has set `urgent`.
        self.when_full: Callable[[], None] | None = None
        self.urgent = False
        # Large observations fill memory in fewer rows.
        self.rows_in_block = int(np.clip(2**20 // max(info.observation_space.width, 1), 16, 2048))
        self._blocks: list[Block] = []
        self._new_bytes = 0

    def forget_horizon(self) -> None:
        """For a time limit that turns out to count something else than the recorded steps."""
        self.info = dataclasses.replace(self.info, horizon=None)

    def pack(self) -> None:
        """Move the new rows into a block of arrays, and have them saved if it is time."""
        self._pack()
        if self.when_full is not None and (self.urgent or self._new_bytes > _BYTES_IN_SHARD):
            self.urgent = False
            self.when_full()

    def _pack(self) -> None:
        with self.lock:
            if rows := self.rows[:]:
                block = self._block(dict(zip(ROW, zip(*rows, strict=True), strict=True)))
                packed = slice(len(rows))  # The recording thread may have added more since.
                # Ctrl-C strikes at calls, so there is none here that could leave rows in both places.
                self._blocks += [block]
                del self.rows[packed]
                self._new_bytes += sum(array.nbytes for array in block.values())

    def hand_over_ended(self, keep: Callable[[Log], None]) -> None:
        """Pass on the episodes that ended or were abandoned, and forget them if that succeeds."""
        with self.lock:
            self._pack()
            if not self._blocks:
                return
            block = _joined(self._blocks)
            episode, stream = block["episode"], block["env_index"] + 1
            latest = np.full(stream.max() + 1, NO_VALUE)
            np.maximum.at(latest, stream, episode)
            running = np.isin(
                episode, np.setdiff1d(latest, episode[block["terminated"] | block["truncated"]])
            )
            if not running.all():
                keep(_to_log({name: array[~running] for name, array in block.items()}, self.info))
                left = [{name: x[running] for name, x in block.items()}] if running.any() else []
                self._blocks, self.handovers = left, self.handovers + 1
            self._new_bytes = 0

    def _block(self, columns: dict[str, Any]) -> Block:
        block: Block = {}
        for name, values in columns.items():
            if name in ("observation", "next_observation", "action"):
                space = self.info.action_space if name == "action" else self.info.observation_space
                try:
                    block[name] = space.encode(space.stack(values))
                except ValueError as error:
                    raise OpegymError(f"A recorded {name} is outside its space. {error}") from error
            elif name != "action_mask":
                block[name] = np.array(values, dtype=_TYPES.get(name, np.int64))
            elif (some := next((mask for mask in values if mask is not None), None)) is not None:
                free = np.ones(len(some), dtype=bool)
                block[name] = np.array([free if x is None else x for x in values], dtype=bool)
        return block

    @property
    def log(self) -> Log:
        """Everything so far, running episodes included."""
        with self.lock:
            self._pack()
            return _to_log(
                _joined(self._blocks or [self._block(dict.fromkeys(ROW, ()))]), self.info
            )


if hasattr(os, "register_at_fork"):  # A child must not inherit the lock of a saving thread.
    os.register_at_fork(
        before=Tape.lock.acquire,
        after_in_parent=Tape.lock.release,
        after_in_child=Tape.lock.release,
    )


def _joined(blocks: list[Block]) -> Block:
    """A step without a mask allows every action."""
    if masks := [block["action_mask"] for block in blocks if "action_mask" in block]:
        actions = masks[0].shape[1]
        blocks = [{"action_mask": np.ones((len(x["reward"]), actions), bool), **x} for x in blocks]
    return {name: np.concatenate([block[name] for block in blocks]) for name in blocks[0]}


def _to_log(block: Block, info: LogInfo) -> Log:
    """Return interleaved steps as episodes in the order that they began."""
    order = np.argsort(block["episode"], kind="stable")
    lengths = np.unique(block["episode"], return_counts=True)[1]
    last = order[np.cumsum(lengths) - 1]

    def known(name: str, rows: Array) -> Array | None:
        values = block[name][rows]
        return values if len(values) and (values != NO_VALUE).all() else None

    propensity = block["propensity"][order]
    versions = block["policy_version"][order]
    return Log(
        info=info,
        observation=block["observation"][order],
        action=block["action"][order],
        reward=block["reward"][order],
        propensity=None if np.isnan(propensity).all() else propensity,
        policy_version=versions if (versions != NO_VALUE).any() else None,
        action_mask=block["action_mask"][order] if "action_mask" in block else None,
        lengths=lengths,
        terminated=block["terminated"][last],
        truncated=block["truncated"][last],
        final_observation=block["next_observation"][last],
        final_known=np.ones(len(last), dtype=bool),
        prior_observation=known("prior_observation", last),
        env_index=known("env_index", last),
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
            self.tape.pack()
