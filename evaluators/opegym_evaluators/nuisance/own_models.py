"""The options that hold a user's own model: one to cross-fit, a fitted function, or columns."""

import threading
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from opegym_core.arrays import Array, FloatArray, numbers
from opegym_core.data.columns import as_frame, find_column
from opegym_core.data.log import Log
from opegym_core.errors import OpegymError, listing, unknown
from opegym_core.policies.learned.schema import Schema
from opegym_evaluators.options import Options

OPTIONS = ("propensity_model", "q_model", "dropout_model")
_ROUNDING = 0.01
# A user's model need not be safe in threads, and scikit-learn swaps the process's warning filters.
_PREDICTING = threading.RLock()


class OwnModel:
    """One option's `value`, or None for the default. As a cache's key, it is equal only to itself."""

    def __init__(self, options: Options, option: str) -> None:
        self.option, self.value = option, getattr(options, option)
        value = self.value
        names = list(value.values()) if isinstance(value, Mapping) else value
        self._in_columns = isinstance(names, str | list | tuple) and all(
            isinstance(name, str) for name in names
        )
        predicts = hasattr(value, "predict") or hasattr(value, "predict_proba")
        self.learns = predicts and hasattr(value, "fit")
        #: Whether the predictions come ready made, from a function or from columns.
        self.is_fitted = not self.learns and (self._in_columns or callable(value))
        if isinstance(value, type) or not (value is None or self.learns or self.is_fitted):
            raise OpegymError(
                f"{option} must be a model with fit and predict or predict_proba, a function of a "
                f"data frame, or names of the log's columns; found {value!r}."
            )

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, OwnModel) and other.value is self.value

    def by_row(self, log: Log, action: Array | None = None) -> Array:
        """Return one value for each row, given its logged action and reward, or given `action`."""
        other_actions, more = action is not None, {}
        if isinstance(self.value, str) and not other_actions:
            return self._column(log, self.value)
        if self._in_columns:
            forms = "a function, for doses" if other_actions else "a function or one column's name"
            raise OpegymError(f"{self.option} must be a model or {forms}; found {self.value!r}.")
        if action is None:
            action, more = log.action, {log.info.outcome: log.reward}
        frame = _rows(log).assign(
            **as_frame(log.info.action_space, action, log.info.action_name), **more
        )
        return shaped(self.option, self._call(frame), (log.steps,))

    def by_action(self, log: Log, chances: bool = False) -> FloatArray:
        """Return a value by (row, action). Of `chances`, one action may be left to take the rest."""
        labels, found = Schema.of(log.info).action_labels, self.value
        if isinstance(found, str):
            raise OpegymError(
                f"{self.option} needs each action's column, as {{{labels[-1]!r}: {found!r}, ...}}."
                + " For the chance of the logged action, use read_log(..., propensity=)." * chances
            )
        if not self._in_columns:
            found = self._call(_rows(log))
        elif isinstance(found, Mapping):
            found = {label: self._column(log, name) for label, name in found.items()}
        else:
            found = np.transpose([self._column(log, name) for name in found])
        if hasattr(found, "keys") and getattr(found, "ndim", 2) == 2:
            found = self._in_order(dict(found.items()), labels, log.steps, chances)
        table = numbers(self.option, shaped(self.option, found, (log.steps, len(labels))))
        return probabilities(self.option, table, table.shape) if chances else table

    def _in_order(
        self, columns: dict[Any, Any], labels: list[Any], rows: int, chances: bool
    ) -> FloatArray:
        for label, column in columns.items():
            if label not in labels:
                raise unknown(f"action in {self.option}", label, labels)
            columns[label] = numbers(self.option, shaped(self.option, column, (rows,)))
        if missing := [label for label in labels if label not in columns]:
            if len(missing) > chances:
                raise OpegymError(f"{self.option} gives nothing for the action {listing(missing)}.")
            columns[missing[0]] = np.maximum(1 - sum(columns.values(), np.zeros(rows)), 0)
        return np.column_stack([columns[label] for label in labels])

    def _column(self, log: Log, name: str) -> Array:
        names = [] if log.extras is None else log.extras.column_names
        if log.extras is None or (found := find_column(names, name)) is None:
            raise unknown(f"column for {self.option}", name, names)
        return np.asarray(log.extras[found].to_numpy())

    def _call(self, frame: Any) -> Any:
        found = predicted(self.value, frame)
        # A function that sorts or groups returns its rows in another order, but with their index.
        return found.sort_index() if hasattr(found, "sort_index") else found


def _rows(log: Log) -> Any:
    """Return what a function sees: the observation, the log's other columns and the step."""
    frame = as_frame(log.info.observation_space, log.observation, log.info.observation_name)
    others = {} if log.extras is None else log.extras.to_pandas(ignore_metadata=True)
    return frame.assign(**{"step": log.step, **frame, **others})


def predicted(predict: Callable[[Any], Any], inputs: Any) -> Any:
    """Return what a model's method or a user's function gives, calling one at a time."""
    try:
        with _PREDICTING:
            return predict(inputs)
    except Exception as error:
        raise OpegymError(f"Cannot predict with {predict!r} on the log: {error!r}") from error


def shaped(option: str, values: Any, shape: tuple[int, ...]) -> Array:
    """Return the values as an array of this shape. A lone column may stand for a vector."""
    array = np.asarray(values)
    if array.shape not in (shape, (*shape, 1)):
        what = "a value for each row" + " and each action" * (len(shape) > 1)
        raise OpegymError(f"{option} must give {what}, of shape {shape}; found {array.shape}.")
    return array.reshape(shape)


def probabilities(option: str, values: Any, shape: tuple[int, int]) -> FloatArray:
    """Return chances by (row, class). Of two classes, a single column is that of the second."""
    table = numbers(option, values)
    if ((table < 0) | (table > 1 + 1e-6)).any():
        found = f"{table.min():.3g} to {table.max():.3g}"
        raise OpegymError(f"{option} must give probabilities from 0 to 1; found {found}.")
    if shape == (table.size, 2):
        table = np.column_stack([1 - table.ravel(), table.ravel()]).clip(0)
    table = shaped(option, table, shape)
    if (wrong := np.abs((total := table.sum(axis=1)) - 1) > _ROUNDING).any():
        raise OpegymError(
            f"{option}'s probabilities must add up to 1; found {total[wrong][0]:.3g}."
        )
    return np.asarray(table / total[:, None])


def assumptions(options: Options) -> tuple[str, ...]:
    """Return what a result must assume of the user's models, since no check can show it."""
    sentences = []
    for own in (OwnModel(options, option) for option in OPTIONS):
        if own.is_fitted:
            sentences.append(
                f"The given {own.option} was not fitted on the rows that it predicts, or on others "
                "of the same episode or unit."
            )
        elif own.learns and not hasattr(own.value, "get_params"):
            sentences.append(
                f"The given {own.option} keeps nothing from an earlier fit on this log."
            )
    return tuple(sentences)
