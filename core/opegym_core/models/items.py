"""A policy that rates many items by a function of the observation, and takes the best."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from opegym_core.arrays import FloatArray
from opegym_core.data.lazy import pd
from opegym_core.models.basis import Basis
from opegym_core.models.regime import Terms
from opegym_core.policies.learned.base import Inputs, LearnedPolicy
from opegym_core.policies.learned.model import best_allowed


@dataclass(eq=False, repr=False)
class ItemPolicy(LearnedPolicy):
    """The `coefficients` of the basis are by (function, item). The `sign` is -1 for costs."""

    kind = "items"
    terms: Terms
    basis: Basis
    coefficients: FloatArray
    sign: float
    #: By item, on the log's rows: its mean prediction, and the share of the rows that get it.
    means: FloatArray
    shares: FloatArray

    def predictions(self, rows: Any) -> "pd.DataFrame":
        """Return the reward that is predicted for each item on new rows, by which to rank them."""
        table, inputs = self._on_new_rows(rows, None, True)
        return pd.DataFrame(self.sign * self._worth(inputs), table.index, table.columns)

    def _worth(self, inputs: Inputs) -> FloatArray:
        return self.sign * self.basis(self.terms(inputs.features, None)) @ self.coefficients

    def _chances(self, inputs: Inputs) -> FloatArray:
        best = best_allowed(self._worth(inputs), inputs.allowed)
        return np.asarray(best[:, None] == np.arange(len(self.means)), dtype=np.float64)

    def heading(self) -> str:
        return (
            "Each row gets the item that is predicted to do best there, from the items' features. "
            "predictions(rows) ranks them all. For rules instead, give depth=."
        )

    def to_pandas(self) -> "pd.DataFrame":
        table = pd.DataFrame({"share of rows": self.shares, "mean prediction": self.means})
        table.insert(0, self.schema.action_name, self.schema.action_labels, allow_duplicates=True)
        return table.take(np.lexsort((-self.sign * self.means, -self.shares))).reset_index(
            drop=True
        )
