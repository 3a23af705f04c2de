"""A fitted scikit-learn classifier as a target."""

from typing import Any

import numpy as np

from opegym_core.arrays import Array, FloatArray, IntArray
from opegym_core.data import spaces
from opegym_core.data.columns import as_frame
from opegym_core.data.spaces import Product, Space
from opegym_core.errors import OpegymError, listing
from opegym_core.policies.base import Policy


def is_model(given: object) -> bool:
    """Return whether this has scikit-learn's interface."""
    return hasattr(given, "fit") and hasattr(given, "predict")


class ClassifierPolicy(Policy):
    """A fitted scikit-learn classifier whose classes are actions. It acts by `predict_proba`."""

    uses_step = False
    description = "The target samples its action from the classifier's predict_proba."

    def __init__(self, classifier: Any, observations: Space, actions: Space) -> None:
        if not hasattr(classifier, "classes_"):
            raise OpegymError(
                "A model as a target must be a fitted classifier whose classes are actions."
            )
        self._classifier, self._observations = classifier, observations
        self._count = spaces.size(actions)
        try:
            self._classes = spaces.to_index(actions, actions.encode(classifier.classes_))
        except OpegymError as error:
            raise OpegymError(f"The classifier's classes must be actions. {error}") from error
        if not hasattr(classifier, "predict_proba"):
            self.description = "The target takes the action that the classifier predicts."

    def probabilities(self, observation: Any, step: IntArray, memory: Array) -> FloatArray:
        classifier, rows = self._classifier, np.zeros((len(step), self._count))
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
                rows[:, self._classes] = classifier.predict_proba(inputs)
            else:
                rows[:, self._classes] = classifier.predict(inputs)[:, None] == classifier.classes_
        except ValueError as error:
            raise OpegymError(
                f"The classifier cannot take the log's observations: {error}"
            ) from error
        return rows
