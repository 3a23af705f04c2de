"""A log whose state also holds some of each episode's past. The target still sees only its observation."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from opegym_core import limits
from opegym_core.arrays import Array
from opegym_core.data import spaces
from opegym_core.data.columns import find_column
from opegym_core.data.log import Log, LogInfo
from opegym_core.data.spaces import Box, Finite, Product, Space
from opegym_core.errors import NotApplicableError, OpegymError, unknown
from opegym_evaluators.data.dataset import Batch, Dataset, cached
from opegym_evaluators.data.estimand import Estimand
from opegym_evaluators.data.labelling import seeing_its_own
from opegym_evaluators.data.returns import running_sum
from opegym_evaluators.data.shifted import with_first_columns
from opegym_evaluators.options import TOTAL, History

MOST_COUNTED = 12  # More labels than this have no count each.
Column = tuple[str, Space, Array]


def recalling(estimand: Estimand, history: History | None) -> Estimand:
    """Return the estimand on the log with any history in its observation."""
    return _recalling(estimand, history) if history else estimand


@cached
def _recalling(estimand: Estimand, history: History) -> Estimand:
    info, data = estimand.data.info, with_history(estimand.data, history)
    policy = seeing_its_own(
        estimand.policy, partial(_shown, info), partial(with_first_columns, info)
    )
    return Estimand(data, policy, estimand.options.without(frozenset({"history"})))


@cached
def with_history(data: Batch, history: History) -> Dataset:
    """Return the dataset whose observation is the log's own, and then the `history`."""
    return data.whole.transformed(partial(_with_past, history, data.discrete, data.longest))


def in_words(history: History) -> str:
    """Return a history as a phrase."""
    return " and ".join(
        f"the running total of {name!r}"
        if reach == TOTAL
        else f"{name!r} at the {'step' if reach == 1 else f'{reach} steps'} before"
        for name, reach in history
    )


def as_option(history: History) -> dict[str, Any]:
    """Return a history as `history=` takes it."""
    by_name = {name: [x for each, x in history if each == name] for name, _ in history}
    return {name: found[0] if len(found) == 1 else found for name, found in by_name.items()}


def _parts(info: LogInfo) -> dict[str, Space]:
    """Return the observation's parts by name."""
    space = info.observation_space
    if isinstance(space, Product) and space.form == "dict":
        return dict(zip(space.names, space.parts, strict=True))
    return {info.observation_name: space}


def _shown(info: LogInfo, observation: Mapping[str, Any]) -> Any:
    if getattr(info.observation_space, "form", None) == "dict":
        return {name: observation[name] for name in _parts(info)}
    return observation[info.observation_name]


def _with_past(history: History, as_labels: bool, longest: int, log: Log) -> Log:
    """Return the log with more columns. Before an episode's start they are 0, and one column tells when."""
    added: list[Column] = []  # Each holds what is known after its row.
    deepest = 0
    for name, reach in history:
        for source, space, values in _sources(log, name):
            if isinstance(reach, str):
                added += _totals(log, source, space, values, longest if as_labels else None)
                continue
            deepest = max(deepest, lags := min(reach, longest - 1))
            if (width := space.width * lags + len(added)) > limits.FEATURES:
                raise limits.too_many("features", width, limits.FEATURES, "Use a shorter history.")
            added += (
                (f"{source}, {lag + 1} before", space, _delayed(log, values, lag))
                for lag in range(lags)
            )
    if deepest:
        added.append(
            ("steps before", Finite(range(deepest + 1)), (log.step[:, None] + 1).clip(0, deepest))
        )
    parts = _parts(log.info)
    for name, space, _ in added:
        parts[_unused(name, parts)] = space
    after = np.hstack([np.zeros((log.steps, 0), np.int64), *(values for *_, values in added)])
    space = Product(tuple(parts.values()), "dict", tuple(parts))
    return replace(
        log,
        info=replace(log.info, observation_space=space, observations_declared=False),
        observation=np.column_stack([log.observation, _delayed(log, after, 1)]),
        final_observation=np.column_stack([log.final_observation, after[log.last_rows]]),
        prior_observation=None,
    )


def _unused(name: str, taken: Mapping[str, Space]) -> str:
    return _unused(name + "'", taken) if name in taken else name


def _sources(log: Log, name: str) -> list[Column]:
    """Return the columns that a name stands for: the action, the reward, or some of the observation."""
    info, parts = log.info, _parts(log.info)
    rows = log.observation.reshape(log.steps, -1)
    split = Product(tuple(parts.values()), "tuple").split(rows)
    observed = list(zip(parts, parts.values(), split, strict=True))
    action = [(info.action_name, info.action_space, log.action.reshape(log.steps, -1))]
    reward: list[Column] = [(info.outcome, Box(()), log.reward[:, None])]
    named = {"observation": observed, "action": action, "reward": reward}
    named |= {column[0]: [column] for column in (*action, *reward, *observed)}
    if (found := find_column(list(named), name)) is None:
        raise unknown("column in history", name, list(named))
    return named[found]


def _delayed(log: Log, values: Array, lag: int) -> Array:
    return np.where(log.step[:, None] >= lag, np.roll(values, lag, axis=0), 0)


def _totals(log: Log, name: str, space: Space, values: Array, most: int | None) -> Iterator[Column]:
    """Yield each number's running total, or the count of each label but the first, up to `most`."""
    counts_labels = spaces.is_finite(space) and spaces.size(space) <= MOST_COUNTED
    if counts_labels:
        index = spaces.to_index(space, values.astype(np.int64))
        amounts = 1.0 * (index.reshape(-1, 1) == np.arange(1, spaces.size(space)))
    else:
        try:
            amounts = np.nan_to_num(spaces.to_numbers(space, values))
        except OpegymError as error:
            raise NotApplicableError(
                f"{name!r} has too many labels for a running total of each."
            ) from error
    for number, amount in enumerate(amounts.T, 1):
        title, total = f"{name}, total {number}", running_sum(log, amount)[:, None]
        if counts_labels and most is not None:
            yield title, Finite(range(most + 1)), np.rint(total).astype(np.int64)
        else:
            yield title, Box(()), total
