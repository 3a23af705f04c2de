"""Targets that users already have in their data: columns of the log, or a fitted classifier."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opegym_core import limits, spaces
from opegym_core.arrays import Array, FloatArray, IntArray, distributions, numbers
from opegym_core.errors import NotApplicableError, OpegymError, listing, unknown
from opegym_core.log import Log
from opegym_core.policy import AnyPolicy, ContinuousPolicy, Policy, TablePolicy
from opegym_core.spaces import Box, Finite, Product, Space

_ONLY_ON_ROWS = (
    "A target given as columns is known only on the log's rows. Use 'dr', 'wdr' or 'fqe'."
)


class ColumnPolicy(Policy):
    """One column of actions, or a column of probabilities for each action that `columns` keys."""

    uses_step = False

    def __init__(self, columns: str | Mapping[Any, str]) -> None:
        self._columns = columns

    def probabilities(self, observation: Any, step: IntArray, memory: Array) -> FloatArray:
        raise NotApplicableError(_ONLY_ON_ROWS)

    def on_rows(self, log: Log) -> FloatArray:
        actions = log.info.action_space
        limits.check_table(
            "The target's probabilities", log.steps * spaces.size(actions), "Give a function."
        )
        chances = np.zeros((log.steps, spaces.size(actions)))
        try:
            if isinstance(self._columns, str):
                chances[
                    np.arange(log.steps),
                    spaces.to_index(actions, actions.encode(_column(log, self._columns))),
                ] = 1
            else:
                chances[:, actions.encode(list(self._columns))] = _numbers(
                    log, list(self._columns.values())
                )
        except OpegymError as error:
            raise OpegymError(f"In the target's columns {self._columns!r}: {error}") from error
        return distributions(f"The target's columns {self._columns!r}", chances)


class ColumnActions(ContinuousPolicy):
    """Columns with the continuous action that the target would take."""

    deterministic = True

    def __init__(self, columns: Sequence[str]) -> None:
        self._columns = columns

    def sample(self, observation: Any, memory: Array, rng: np.random.Generator) -> Array:
        raise NotApplicableError(_ONLY_ON_ROWS)

    def on_rows(self, log: Log) -> FloatArray:
        return _numbers(log, self._columns)


def from_columns(given: object, log: Log) -> AnyPolicy | None:
    """Return the policy for a column's name, a list of names, or a dict from action to name."""
    names = (
        list(given.values())
        if isinstance(given, Mapping)
        else [given]
        if isinstance(given, str)
        else given
    )
    if (
        not isinstance(names, list | tuple)
        or not names
        or not all(isinstance(n, str) for n in names)
    ):
        return None
    if not isinstance(given, list | tuple) and any(_find(log, name) is None for name in names):
        return None
    actions = log.info.action_space
    expected = actions.width if isinstance(actions, Box) else spaces.size(actions)
    if len(names) != expected and (isinstance(actions, Box) or isinstance(given, list | tuple)):
        raise OpegymError(
            f"Expected {expected} columns, for actions of {actions}; found {listing(names)}."
        )
    if isinstance(actions, Box):
        return ColumnActions(names)
    if not isinstance(actions, Finite):
        raise OpegymError("A target in columns needs a single column of actions.")
    policy = ColumnPolicy(
        given if isinstance(given, str | Mapping) else dict(zip(actions.labels, names, strict=True))
    )
    return _as_table(policy.on_rows(log), log) or policy


def _as_table(chances: FloatArray, log: Log) -> TablePolicy | None:
    """Return the rows as a table if each observation always has the same, so that models apply."""
    space = log.info.observation_space
    if not spaces.is_finite(space) or spaces.size(space) > max(log.steps, 10_000):
        return None
    index, table = (
        spaces.to_index(space, log.observation),
        np.full((spaces.size(space), chances.shape[1]), 1 / chances.shape[1]),
    )
    table[index] = chances
    consistent = np.allclose(table[index], chances)
    return (
        TablePolicy(table.reshape(*spaces.table_shape(space), -1), space, chances.shape[1])
        if consistent
        else None
    )


def _find(log: Log, name: str) -> str | None:
    from opegym_core.reading.table import Table

    return None if log.extras is None else Table(log.extras).find(name)


def _column(log: Log, name: str) -> Array:
    if log.extras is None or (found := _find(log, name)) is None:
        raise unknown("column", name, () if log.extras is None else log.extras.column_names)
    return np.asarray(log.extras[found].to_numpy())


def _numbers(log: Log, names: Sequence[str]) -> FloatArray:
    return np.column_stack([numbers(f"Column {name!r}", _column(log, name)) for name in names])


class ClassifierPolicy(Policy):
    """A fitted scikit-learn classifier whose classes are actions. It acts by `predict_proba`."""

    uses_step = False
    description = "The target samples its action from the classifier's predict_proba."

    def __init__(self, classifier: Any, observations: Space, actions: Space) -> None:
        if not hasattr(classifier, "classes_"):
            raise OpegymError(
                "A model as a target must be a fitted classifier whose classes are actions."
            )
        self._classifier, self._observations, self._count = (
            classifier,
            observations,
            spaces.size(actions),
        )
        try:
            self._places = spaces.to_index(actions, actions.encode(classifier.classes_))
        except OpegymError as error:
            raise OpegymError(f"The classifier's classes must be actions. {error}") from error
        if not hasattr(classifier, "predict_proba"):
            self.description = "The target takes the action that the classifier predicts."

    def probabilities(self, observation: Any, step: IntArray, memory: Array) -> FloatArray:
        classifier, chances = self._classifier, np.zeros((len(step), self._count))
        frame = as_frame(self._observations, self._observations.encode(observation))
        wanted = list(getattr(classifier, "feature_names_in_", ()))
        if wanted and isinstance(self._observations, Product) and self._observations.names:
            if missing := [name for name in wanted if name not in frame]:
                raise OpegymError(
                    f"The classifier needs {listing(missing)}: add them to observation=."
                )
            frame = frame[wanted]
        try:
            inputs = frame.set_axis(wanted, axis=1) if wanted else frame.to_numpy()
            if hasattr(classifier, "predict_proba"):
                chances[:, self._places] = classifier.predict_proba(inputs)
            else:
                chances[:, self._places] = (
                    classifier.predict(inputs)[:, None] == classifier.classes_
                )
        except ValueError as error:
            raise OpegymError(
                f"The classifier cannot take the log's observations: {error}"
            ) from error
        return chances


def as_frame(space: Space, rows: Array, name: str = "observation") -> Any:
    """Return rows as a pandas table with one column for each label or number."""
    import pandas as pd

    if isinstance(space, Product):
        names = space.names or [f"{name}_{place}" for place in range(len(space.parts))]
        return pd.concat(
            [as_frame(*part) for part in zip(space.parts, space.split(rows), names, strict=True)],
            axis=1,
        )
    columns = [name] if space.width == 1 else [f"{name}_{place}" for place in range(space.width)]
    return pd.DataFrame(space.decode(rows).reshape(len(rows), space.width), columns=columns)
