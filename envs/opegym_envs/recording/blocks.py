"""Recorded steps as arrays: checking them, joining them, and making a log of them."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from opegym_core.arrays import Array, BoolArray, outside
from opegym_core.data import spaces
from opegym_core.data.log import Log, LogInfo
from opegym_core.data.spaces import Space

Block = dict[str, Array]
Row = tuple[Any, ...]
NO_VALUE = -1
#: The order of the values in a row.
ROW = (
    *("episode", "observation", "action", "reward", "next_observation", "terminated", "truncated"),
    *("propensity", "policy_version", "prior_observation", "env_index", "action_mask"),
)
_TYPES = {"reward": np.float64, "propensity": np.float64, "terminated": bool, "truncated": bool}
_CAUSES = {"next_observation": "observation", "terminated": "end flag", "truncated": "end flag"}


class BadStepError(Exception):
    """Some step has a value that no log can hold. `cause` names the part of the step."""

    def __init__(self, column: str, problem: Exception) -> None:
        super().__init__(f"It lacks {problem}." if isinstance(problem, KeyError) else str(problem))
        self.cause = _CAUSES.get(column, column.replace("_", " "))


def to_block(rows: Sequence[Row], info: LogInfo) -> Block:
    """Return rows as arrays that `read_log` would accept, or raise `BadStepError`."""
    block: Block = {}
    columns = zip(*rows, strict=True) if rows else [()] * len(ROW)
    for name, values in zip(ROW, columns, strict=True):
        if name == "action_mask" and all(mask is None for mask in values):
            continue
        try:
            block[name] = _column(name, values, info)
        except (ValueError, TypeError, LookupError, OverflowError) as error:
            raise BadStepError(name, error) from error
    return block


def _column(name: str, values: Sequence[Any], info: LogInfo) -> Array:
    actions, observations = info.action_space, info.observation_space
    if name in ("observation", "next_observation"):
        column = observations.encode(observations.stack(values))
        # A gap among several features is a missing value. A lone number must be there.
        if isinstance(observations, spaces.Box) and not observations.shape:
            _refuse(column, ~np.isfinite(column), "a finite number")
        return column
    if name == "action":
        column = actions.encode(batch := actions.stack(values))
        if isinstance(actions, spaces.Box) and column.dtype.kind != "f":
            given = np.reshape(batch, column.shape)
            _refuse(given, given != column, f"numbers of the type {column.dtype}")
        _refuse(column, ~np.isfinite(column), "finite numbers")
        return column
    if name == "action_mask":
        return _masks(values, actions)
    column = np.array(values, dtype=_TYPES.get(name, np.int64))
    if name in _TYPES:
        column = column.reshape(len(values))
    if name == "reward":
        _refuse(column, ~np.isfinite(column), "a finite number")
        if info.reward_range is not None:
            _refuse(column, outside(column, *info.reward_range), f"one in {info.reward_range}")
    if name == "propensity":
        _refuse(column, impossible_propensities(column, actions), "a probability or density")
    return column


def _masks(masks: Sequence[Any], actions: Space) -> BoolArray:
    """Return the masks as one array. A step without one allows every action."""
    given = np.array([mask for mask in masks if mask is not None], dtype=bool)
    given, counts = given.reshape(len(given), -1), actions.counts
    if counts and given.shape[1] not in (math.prod(counts), sum(counts)):  # Joint, or by part.
        raise ValueError(f"Expected a flag for each action; found {given.shape[1]} flags.")
    column = np.ones((len(masks), given.shape[1]), dtype=bool)
    column[[mask is not None for mask in masks]] = given
    return column


def _refuse(column: Array, wrong: BoolArray, expected: str) -> None:
    if wrong.any():
        raise ValueError(f"Expected {expected}; found {column[wrong][0]}.")


def impossible_propensities(values: Array, actions: Space) -> BoolArray:
    """Return which values no action that was taken can have. NaN stands for unknown."""
    return (values <= 0) | (values > (1 + 1e-6 if actions.counts else np.finfo(float).max))


def selected(block: Block, rows: BoolArray) -> Block:
    return {name: array[rows] for name, array in block.items()}


def joined(blocks: list[Block]) -> Block:
    """Return the blocks as one. A step without a mask allows every action."""
    if masks := [block["action_mask"] for block in blocks if "action_mask" in block]:
        actions = masks[0].shape[1]
        blocks = [{"action_mask": np.ones((len(x["reward"]), actions), bool), **x} for x in blocks]
    return {name: np.concatenate([block[name] for block in blocks]) for name in blocks[0]}


def to_log(block: Block, info: LogInfo) -> Log:
    """Return interleaved steps as episodes in the order that they began."""
    order = np.argsort(block["episode"], kind="stable")
    lengths = np.unique(block["episode"], return_counts=True)[1]
    last = order[np.cumsum(lengths) - 1]
    if info.horizon is not None and lengths.max(initial=0) > info.horizon:
        info = dataclasses.replace(info, horizon=None)  # A wrapper overrides the time limit.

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
