"""What a user can ask of the policy that `improve` learns."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from opegym_core.arrays import FloatArray
from opegym_core.data.labels import UNSEEN, places
from opegym_core.errors import OpegymError, number, unknown, whole_number
from opegym_core.policies.learned.schema import Schema

# A deeper tree has more rules than a person would read.
MOST_DEPTH = 8


@dataclass(frozen=True)
class Settings:
    """`model` is a scikit-learn model to use in place of a tree of at most `depth` questions.

    `budget` gives, by an action's label, the largest share of the rows that may get it.
    """

    model: Any = None
    depth: int = 2
    budget: Mapping[Any, float] | None = None
    #: The names of those that the user set.
    given: tuple[str, ...] = ()

    def largest_shares(self, schema: Schema) -> FloatArray:
        """Return the budget of each action in order, which is 1 where there is none."""
        labels = schema.action_labels
        shares = np.ones(len(labels))
        for action, share in (self.budget or {}).items():
            place = places(labels, [action])[0]
            if place == UNSEEN:
                raise unknown("action in the budget", str(action), [str(each) for each in labels])
            shares[place] = min(share, shares[place])
        if shares.sum() < 1 - 1e-9:
            raise OpegymError(
                f"The budget's shares sum to {shares.sum():.3g}, but every row needs an action."
            )
        return shares


def _predicts(model: Any) -> bool:
    from sklearn.base import BaseEstimator, is_classifier, is_regressor

    return isinstance(model, BaseEstimator) and bool(is_regressor(model) or is_classifier(model))


def checked_settings(model: Any, depth: object, budget: object) -> Settings:
    """Return the settings, or raise for a bad value."""
    if model is not None and not _predicts(model):
        raise OpegymError(
            f"model must be a scikit-learn regressor or classifier, such as Ridge(); found {model!r}."
        )
    if model is not None and depth is not None:
        raise OpegymError("depth is that of the default tree. Give model= or depth=, not both.")
    shares = None
    if budget is not None:
        if not isinstance(budget, Mapping) or not budget:
            raise OpegymError(
                "budget must give the largest share of rows for an action, such as "
                f"{{'coupon': 0.2}}; found {budget!r}."
            )
        shares = {key: number(f"The budget of {key!r}", x, 0, 1) for key, x in budget.items()}
    levels = Settings.depth if depth is None else whole_number("depth", depth, 0, MOST_DEPTH)
    values = {"model": model, "depth": depth, "budget": budget}
    given = tuple(name for name, value in values.items() if value is not None)
    return Settings(model, levels, shares, given)
