"""A target that changes the action that the logger would have taken."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from opegym_core.arrays import Array
from opegym_core.data.log import Log, LogInfo
from opegym_core.data.spaces import Box, Product, Space
from opegym_core.errors import OpegymError, unknown
from opegym_core.policies.actions import as_doses
from opegym_core.policies.classifier import flag_reader

_ROWS_TRIED = 64


class Shift:
    """A target that changes the logged action, such as "a bit more than was given".

    The logger still decides, and `change` then alters its decision at every step. That is a modified
    treatment policy. The doubly robust methods "wdr" and "dr" value it, with
    a fitted model of the logger, so the observation must hold all that the logger acted on.

    Parameters
    ----------
    change : function of (action, observation)
        It returns the new action for one logged action and its observation. Several columns come as
        a dict, and of several action columns it need return only those that change. It is much faster
        if it also works on arrays, as `np.minimum` and `np.where` do.

    Examples
    --------
    Each unit of the dose earns 2, so half a unit more earns 1 more than the logger does.

    >>> import numpy as np
    >>> import opegym
    >>> import pandas as pd
    >>> x, luck, noise = np.random.default_rng(0).normal(size=(3, 4000))
    >>> table = pd.DataFrame({"x": x, "action": x + luck, "reward": 2 * (x + luck) - x + noise})
    >>> more = opegym.Shift(lambda action, observation: action + 0.5)
    >>> gain = opegym.compare(opegym.read_log(table, observation="x"), {"more": more}).gain("more")
    >>> gain.verdict, round(gain.value, 1)
    ('supported', 1.0)
    """

    def __init__(self, change: Callable[[Any, Any], Any]) -> None:
        if not callable(change):
            raise OpegymError(
                f"Shift takes a function such as lambda action, observation: action + 1; found {change!r}."
            )
        self.change = change


class ShiftOnRows:
    """A shift's function on one log's rows. It is called on whole arrays if that gives the same."""

    def __init__(self, shift: Shift, log: Log) -> None:
        self._change, self._log, self._actions = shift.change, log, _by_name(log.info)
        some = np.unique(np.linspace(0, log.steps - 1, _ROWS_TRIED).astype(np.int64))
        tried = log.action[some], log.observation[some]
        one_by_one, self._takes_arrays = self._one_by_one(*tried), False
        if not np.array_equal(one_by_one, self._one_by_one(*tried), equal_nan=True):
            raise OpegymError(
                "The Shift's function must not be random, but gave two answers for one row."
            )
        with suppress(Exception):  # A function of one action may fail in any way on arrays.
            self._takes_arrays = np.allclose(self._together(*tried), one_by_one)

    def __call__(self, action: Array) -> Array:
        """Return what becomes of an action on each row. Both are as a `Log` holds them."""
        if self._takes_arrays:
            with suppress(Exception):  # One row at a time, the error names its cause.
                return self._together(action, self._log.observation)
        return self._one_by_one(action, self._log.observation)

    def _decoded(self, action: Array, observation: Array) -> tuple[Any, Any]:
        """Return copies, which the function may write to."""
        observations = self._log.info.observation_space
        return self._actions.decode(action.copy()), observations.decode(observation.copy())

    def _together(self, action: Array, observation: Array) -> Array:
        with np.errstate(all="ignore"):
            given, seen = self._decoded(action, observation)
            new = _merged(given, self._change(given, seen))
        if isinstance(new, Mapping):
            new = {name: np.broadcast_to(column, len(action)) for name, column in new.items()}
        return self._actions.encode(new).reshape(action.shape)

    def _one_by_one(self, action: Array, observation: Array) -> Array:
        actions, observations = self._actions, self._log.info.observation_space
        given, seen = self._decoded(action, observation)
        seen = map(flag_reader(observations), observations.unstack(seen))
        rows = zip(actions.unstack(given), seen, strict=True)
        try:
            with np.errstate(all="ignore"):
                new = [_merged(old, self._change(old, each)) for old, each in rows]
        except Exception as error:
            raise OpegymError(
                f"The Shift's function fails on one action and observation: {type(error).__name__}: {error}"
            ) from error
        try:
            return actions.encode(actions.stack(new)).reshape(action.shape)
        except (ValueError, TypeError, LookupError) as error:
            raise OpegymError(
                f"The Shift's function must return one of the log's actions. {error} Keep it within "
                f"them, as min(action + 1, highest) does.{as_doses(actions)}"
            ) from error


def _merged(old: Any, new: Any) -> Any:
    """Return the new action, with any parts that it leaves out as they were."""
    if not (isinstance(old, Mapping) and isinstance(new, Mapping)):
        return new
    for name in new.keys() - old.keys():
        raise unknown("action column", name, old)
    return {**old, **new}


def _by_name(info: LogInfo) -> Space:
    """Return the action space, with several doses under the names of their columns."""
    space, names = info.action_space, tuple(x for role, x in info.roles if role == "action")
    if isinstance(space, Box) and 1 < len(names) == space.width:
        return Product((Box((), space.dtype),) * space.width, "dict", names)
    return space
