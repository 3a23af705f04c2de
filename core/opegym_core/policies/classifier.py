"""A fitted scikit-learn classifier as a target, which gets its columns as it was fitted on them."""

from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from functools import partial
from typing import Any

import numpy as np

from opegym_core.arrays import Array, FloatArray, IntArray
from opegym_core.data import spaces
from opegym_core.data.columns import as_frame, named_columns
from opegym_core.data.labels import MISSING_LABEL, UNSEEN, Matcher
from opegym_core.data.lazy import pd
from opegym_core.data.spaces import Space
from opegym_core.errors import OpegymError, listing
from opegym_core.policies.base import Policy

_FLAGS = {"true": True, "false": False}


def is_model(given: object) -> bool:
    """Return whether this has scikit-learn's interface."""
    return hasattr(given, "fit") and hasattr(given, "predict")


def text_labels(space: Space, name: str) -> dict[str, Sequence[Any]]:
    """Return the labels of each column of `as_frame` that holds text."""
    labels = ((column, getattr(part, "labels", [0])) for column, part in named_columns(space, name))
    return {column: known for column, known in labels if isinstance(known[0], str)}


def as_given(labels: Sequence[str], known: Set[Any] = frozenset([None])) -> dict[str, Any]:
    """Return what labels were in their owner's table, by the values that a model has `known`.

    Reading makes text of gaps, flags beside gaps, intervals and the like, and tidies it.
    """
    given: dict[str, Any] = {}
    if MISSING_LABEL in labels:
        # To an encoder None and NaN are different categories, so it gets the one that it knows.
        given[MISSING_LABEL] = None if None in known else np.nan
        given |= _FLAGS if {*labels} <= {*_FLAGS, MISSING_LABEL} else {}
    matcher = Matcher(labels)
    for value in sorted(known, key=str):
        if not pd.isna(value) and (place := matcher.index(value)) != UNSEEN:
            given[labels[place]] = value
    return {label: value for label, value in given.items() if label not in known}


def flag_reader(space: Space) -> Callable[[Any], Any]:
    """Return the function that puts True, False and None back in one observation's flags with gaps.

    The log holds those as text, and the text "false" would count as true.
    """
    values = {**_FLAGS, MISSING_LABEL: None}
    flags = [
        name
        for name, labels in text_labels(space, "").items()
        if MISSING_LABEL in labels and {*labels} <= {*values}
    ]

    return partial(_with_flags, flags, values)


def _with_flags(flags: Sequence[str], values: Mapping[str, Any], seen: Any) -> Any:
    if flags and isinstance(seen, dict):
        return seen | {name: values[seen[name]] for name in flags if isinstance(seen[name], str)}
    return values[seen] if flags and isinstance(seen, str) else seen


def restored(frame: Any, given: Mapping[str, Mapping[str, Any]]) -> Any:
    """Return the frame with those values in place of each column's labels."""
    for name, values in given.items():
        if values:
            rows, labels = pd.factorize(frame[name])
            cells = pd.Series([values.get(label, label) for label in labels], dtype=object)
            frame[name] = cells.take(rows).set_axis(frame.index)
    return frame


def _known_values(model: Any) -> Iterator[tuple[object, set[Any]]]:
    """Yield the values that a model's encoders and imputers look for, with their column if named."""
    if isinstance(model, list | tuple):
        for part in model:
            yield from _known_values(part)
    elif hasattr(model, "get_params") and not isinstance(model, type):
        names = getattr(model, "feature_names_in_", None)
        for place, categories in enumerate(getattr(model, "categories_", ())):
            yield None if names is None else names[place], set(categories)
        if getattr(model, "missing_values", np.nan) is None and hasattr(model, "statistics_"):
            for place, fill in enumerate(model.statistics_):
                yield None if names is None else names[place], {None, fill}
        yield from _known_values(list(vars(model).values()))


def _known_in(model: Any, name: str, labels: Sequence[str]) -> set[Any]:
    """Return the values that a model looks for in a column. Without names, its labels find it."""
    matcher = Matcher([label for label in labels if label != MISSING_LABEL])
    known: set[Any] = set()
    for column, values in _known_values(model):
        if column == name or (column is None and {*map(matcher.index, values)} - {UNSEEN}):
            known |= values
    return known


class ClassifierPolicy(Policy):
    """A fitted scikit-learn classifier whose classes are actions. It acts by `predict_proba`."""

    uses_step = False
    description = "The target samples its action from the classifier's predict_proba."

    def __init__(self, classifier: Any, observations: Space, actions: Space, name: str) -> None:
        if not hasattr(classifier, "classes_"):
            raise OpegymError(
                "A model as a target must be a fitted classifier whose classes are actions."
            )
        self._classifier, self._observations, self._name = classifier, observations, name
        self._count = spaces.size(actions)
        self._given = {
            column: as_given(labels, _known_in(classifier, column, labels))
            for column, labels in text_labels(observations, name).items()
        }
        try:
            self._classes = spaces.to_index(actions, actions.encode(classifier.classes_))
        except OpegymError as error:
            raise OpegymError(f"The classifier's classes must be actions. {error}") from error
        if not hasattr(classifier, "predict_proba"):
            self.description = "The target takes the action that the classifier predicts."

    def probabilities(self, observation: Any, step: IntArray, memory: Array) -> FloatArray:
        space = self._observations
        return self.on_frame(as_frame(space, space.encode(observation), self._name))

    def on_frame(self, frame: Any) -> FloatArray:
        """Return the probabilities for a frame that has the observation's columns among its own."""
        frame = frame[[column for column, _ in named_columns(self._observations, self._name)]]
        classifier, rows = self._classifier, np.zeros((len(frame), self._count))
        inputs = self._inputs(frame)
        try:
            if hasattr(classifier, "predict_proba"):
                rows[:, self._classes] = classifier.predict_proba(inputs)
            else:
                rows[:, self._classes] = classifier.predict(inputs)[:, None] == classifier.classes_
        except (ValueError, TypeError, AttributeError) as error:
            raise OpegymError(
                f"The classifier cannot take the log's observations: {error}"
            ) from error
        return rows

    def _inputs(self, frame: Any) -> Any:
        text = [name for name in self._given if pd.api.types.is_string_dtype(frame[name].dtype)]
        frame = frame.assign(**{name: frame[name].fillna(MISSING_LABEL) for name in text})
        frame = restored(frame, {name: self._given[name] for name in text})
        wanted = list(getattr(self._classifier, "feature_names_in_", ()))
        if missing := [name for name in wanted if name not in frame]:
            raise OpegymError(
                f"The classifier needs {listing(missing)}, but the observation's columns are "
                f"{listing(frame)}. Add them to observation=, or fit it on those columns or an array."
            )
        return frame[wanted] if wanted else frame.to_numpy()
