"""The pseudo-inverse weights of slates (Swaminathan and others, 2017), from each slot's propensity."""

import itertools
from functools import cached_property

import numpy as np
from scipy import sparse

from opegym_core.arrays import FloatArray, IntArray, totals
from opegym_core.data import spaces
from opegym_core.errors import NotApplicableError
from opegym_evaluators.data import STRICT, Batch, Estimand, Spreads, cached, common, independence_p
from opegym_evaluators.data.choices import target_choices
from opegym_evaluators.nuisance.logger import ROUNDING

_DRAWS = 32
_MOST_PLACES, _ROWS_A_PLACE = 1500, 10  # A place is an item in a slot.
_ITEM_CLASSES, _EXPECTED_REPEATS = 20, 10


class Slots:
    """The logged `items` and their `propensity`, both by (row, slot)."""

    def __init__(self, data: Batch) -> None:
        log = data.log
        if log.slot_propensity is None or data.longest > 1:
            raise NotApplicableError(
                "'pseudo-inverse' needs one-step episodes of slates, with a propensity for each "
                "slot: read_log(action=[...], propensity=[...]) with a column for each."
            )
        if np.isnan(log.slot_propensity).any():
            raise NotApplicableError("Some slots have no propensity. Record one for every slot.")
        self._data, self.propensity = data, log.slot_propensity
        self.items: IntArray = log.action.astype(np.int64)
        self.pairs = list(itertools.combinations(range(self.items.shape[1]), 2))
        self._counts = spaces.table_shape(log.info.action_space)

    @cached_property
    def ignore_the_observation(self) -> bool:
        """Whether each item has one propensity in each slot."""
        slots = zip(self.items.T, np.log(self.propensity).T, strict=True)
        return all(Spreads.of([item], logs).widest <= ROUNDING for item, logs in slots)

    @cached_property
    def depend(self) -> bool:
        """Whether one slot's item clearly limits another's, as in a ranking without repeats."""
        if self._never_repeat():
            return True
        if not self.ignore_the_observation:
            return False
        logged = self._data.thinned.log.action.astype(np.int64)
        kinds = [common(item, _ITEM_CLASSES) for item in logged.T]
        one_table, counts = np.zeros(len(logged), dtype=np.int64), np.ones(len(logged))
        p_values = [independence_p(one_table, kinds[j], kinds[k], counts) for j, k in self.pairs]
        return min(p_values) * len(p_values) < STRICT

    def _never_repeat(self) -> bool:
        space = self._data.info.action_space
        assert isinstance(space, spaces.Product)
        labels = [
            part.decode(x).astype(str) for part, x in zip(space.parts, self.items.T, strict=True)
        ]
        # Independent slots would repeat an item about as often as rows that are shifted do.
        expected = sum((labels[j] == np.roll(labels[k], 1)).sum() for j, k in self.pairs)
        return expected >= _EXPECTED_REPEATS and not any(
            (labels[j] == labels[k]).any() for j, k in self.pairs
        )

    @cached_property
    def inverse_moments(self) -> FloatArray | None:
        """Γ⁺, where Γ is how often places are filled together, if it is needed and the log shows it."""
        rows, places = len(self.items), sum(self._counts)
        affordable = places <= min(_MOST_PLACES, rows / _ROWS_A_PLACE)
        if not (self.depend and self.ignore_the_observation and affordable):
            return None
        place = self.places(self.items)
        row = np.arange(rows).repeat(place.shape[1])
        filled = sparse.csr_array((np.ones(place.size), (row, place.ravel())), shape=(rows, places))
        together = (filled.T * self._data.analysis_weights) @ filled / rows
        return np.linalg.pinv(together.toarray(), rcond=1e-9, hermitian=True)

    def places(self, slates: IntArray) -> IntArray:
        return np.asarray(slates + np.cumsum([0, *self._counts[:-1]]))


slots_of = cached(Slots)


class SlateWeights:
    """Each slot's own `ratios` π_k / μ_k by (row, slot), and each row's pseudo-inverse `weight`."""

    def __init__(self, estimand: Estimand) -> None:
        self.slots = slots = slots_of(estimand.data)
        self.choices = row, action, chance = target_choices(estimand, _DRAWS)
        rows, wanted = len(slots.items), action.astype(np.int64)
        matches = (wanted == slots.items[row]).T
        marginals = np.column_stack([totals(row, chance * match, rows) for match in matches])
        self.ratios = marginals / slots.propensity
        if (inverse := slots.inverse_moments) is None:
            self.weight = 1 + (self.ratios - 1).sum(axis=1)
        else:
            ours, theirs = slots.places(wanted).T, slots.places(slots.items)[row].T
            by_choice = sum(inverse[a, b] for a, b in itertools.product(ours, theirs))
            self.weight = totals(row, chance * by_choice, rows)


slate_weights = cached(SlateWeights)
