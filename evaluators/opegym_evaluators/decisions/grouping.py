"""Which episodes belong to which group, by a column's value at their first step."""

import itertools
from collections.abc import Collection, Hashable
from typing import Any, NamedTuple

import numpy as np

from opegym_core.arrays import FloatArray, IntArray
from opegym_core.data import spaces
from opegym_core.data.columns import as_frame, find_column
from opegym_core.data.labels import MISSING_LABEL
from opegym_core.data.log import Log
from opegym_core.errors import OpegymError, unknown
from opegym_evaluators.decisions.outcome import extra_columns

#: Each group is an evaluation of its own, and widens all the others' intervals.
MOST_GROUPS = 50
#: Up to this many numbers are codes, such as months. More are a measurement.
_MOST_NUMERIC_LABELS = 12


class Grouping(NamedTuple):
    column: str
    episodes: dict[Hashable, IntArray]


def read_grouping(log: Log, by: object, outcomes: Collection[str]) -> Grouping:
    """Return the groups of a column that was known before the first action, as no outcome is."""
    if not isinstance(by, str):
        raise OpegymError(f"by must be the name of one column; found {by!r}.")
    observed = _observed(log)
    allowed = [name for name in (*observed, *extra_columns(log)) if name not in outcomes]
    later = [*outcomes, *_action_names(log)]
    name = find_column(list(dict.fromkeys([*allowed, *later])), by)
    if name is None:
        raise unknown("observation or extra column", by, allowed)
    if name not in allowed:
        raise OpegymError(
            f"by={by!r} is {'an outcome' if name in outcomes else 'the action'}, which a policy "
            "changes. Groups need a column that is known before the first action."
        )
    if name in observed:
        return Grouping(name, _split(log, name, observed[name]))
    assert log.extras is not None
    column = log.extras[name].take(log.first_rows).to_pandas(integer_object_nulls=True)
    return Grouping(name, _split(log, name, column))


def _observed(log: Log) -> Any:
    """Return the first observations as a pandas table, under the user's names."""
    first = log.observation[log.first_rows]
    return as_frame(log.info.observation_space, first, log.info.observation_name)


def _action_names(log: Log) -> list[str]:
    space = log.info.action_space
    slots = space.names if isinstance(space, spaces.Product) else ()
    return ["action", log.info.action_name, *slots]


def _split(log: Log, name: str, column: Any) -> dict[Hashable, IntArray]:
    import pandas as pd

    try:
        codes, distinct = pd.factorize(column, sort=True)
    except TypeError as error:
        raise OpegymError(f"Column {name!r} must hold one label or number in each row.") from error
    labels = [x if isinstance(x, str | int | float) else str(x) for x in distinct.tolist()]
    if len(labels) > _MOST_NUMERIC_LABELS and not any(isinstance(x, str) for x in labels):
        known = codes >= 0
        values = np.asarray(labels, dtype=np.float64)[codes[known]]
        codes[known], labels = _quartiles(values, None if log.weight is None else log.weight[known])
    if len(labels) > MOST_GROUPS:
        raise OpegymError(
            f"Column {name!r} has {len(labels):,} labels; the limit for by= is {MOST_GROUPS}. "
            "Merge them into fewer groups."
        )
    groups = {label: np.flatnonzero(codes == code) for code, label in enumerate(labels)}
    groups[MISSING_LABEL] = np.union1d(
        np.flatnonzero(codes < 0), groups.get(MISSING_LABEL, codes[:0])
    )
    return {label: episodes for label, episodes in groups.items() if len(episodes)}


def _quartiles(values: FloatArray, weight: FloatArray | None) -> tuple[IntArray, list[Any]]:
    """Return each value's quarter, and each quarter's range as its label. Ties stay together."""
    order = np.argsort(values)
    mass = np.cumsum(np.ones(len(values)) if weight is None else weight[order])
    cuts = values[order][np.searchsorted(mass, mass[-1] * np.array([0.25, 0.5, 0.75]))]
    # Where most values tie at the top, the cut below them keeps the rest apart.
    cuts = np.minimum(cuts, values[values < values.max()].max())
    codes = np.unique(np.searchsorted(cuts, values), return_inverse=True)[1]
    parts = [values[codes == code] for code in range(codes.max() + 1)]
    for digits in itertools.count(3):
        labels = [_range(part.min(), part.max(), digits) for part in parts]
        if len(set(labels)) == len(labels):
            break
    return codes, labels


def _range(low: float, high: float, digits: int) -> str:
    ends = (f"{x:.0f}" if 10**digits <= abs(x) < 1e15 else f"{x:.{digits}g}" for x in (low, high))
    return " to ".join(dict.fromkeys(ends))
