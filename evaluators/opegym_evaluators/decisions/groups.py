"""Who gains: which episodes belong to which group, and each group's value and gain."""

import itertools
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from opegym_core.arrays import FloatArray, IntArray
from opegym_core.data import spaces
from opegym_core.data.columns import as_frame, find_column
from opegym_core.data.labels import MISSING_LABEL
from opegym_core.data.log import Log
from opegym_core.errors import OpegymError, unknown
from opegym_core.progress import progress
from opegym_evaluators.data import Batch, Dataset, Estimand
from opegym_evaluators.decisions.gain import (
    ValueAndGain,
    asked_of,
    held_together,
    refused,
    values_and_gains,
)
from opegym_evaluators.decisions.outcome import extra_columns
from opegym_evaluators.evaluation import Method, resolved
from opegym_evaluators.inference.joint import shared_level
from opegym_evaluators.options import Options
from opegym_evaluators.results import Estimate
from opegym_evaluators.results.estimate import Group

#: Each group is an evaluation of its own, and widens all the others' intervals.
MOST_GROUPS = 50
#: Up to this many numbers are codes, such as months. More are a measurement.
_MOST_NUMERIC_LABELS = 12
Groups = dict[Hashable, Group[dict[str, Estimate]]]
#: With fewer, some fold of a fit would be empty or all but so.
_FEWEST_UNITS = 10


class Grouping(NamedTuple):
    column: str
    #: By label: what takes that group's episodes from any batch.
    selections: dict[Hashable, Callable[[Log], Log]]


def read_grouping(data: Dataset, by: object, outcomes: Collection[str]) -> Grouping:
    """Return the groups of a column that was known before the first action, as no outcome is."""
    if not isinstance(by, str):
        raise OpegymError(f"by must be the name of one column; found {by!r}.")
    log = data.subsample.log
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
    labels, codes = _labels(log, name)
    known, cuts = codes >= 0, None
    shown: dict[Hashable, Any] = {label: label for label in labels}
    if len(labels) > _MOST_NUMERIC_LABELS and not any(isinstance(x, str) for x in labels):
        values = np.asarray(labels, dtype=np.float64)[codes[known]]
        cuts, ranges = _quartiles(values, None if log.weight is None else log.weight[known])
        shown = {label: quarter for quarter, label in enumerate(ranges)}
    elif log.steps < data.steps:  # A rare label may be missing from the subsample.
        shown |= {label: label for label in data.sum(_first_labels, name)}
    if len(shown) > MOST_GROUPS:
        raise OpegymError(
            f"Column {name!r} has {len(shown):,} labels; the limit for by= is {MOST_GROUPS}. "
            "Merge them into fewer groups."
        )
    shown |= {} if known.all() else {MISSING_LABEL: MISSING_LABEL}
    return Grouping(
        name, {label: partial(_select, name, cuts, key) for label, key in shown.items()}
    )


def _first_labels(batch: Batch, name: str) -> list[Any]:
    """Return a batch's labels, as many as show whether there are too many."""
    labels, codes = _labels(batch.log, name)
    return labels[: MOST_GROUPS + 1] + [MISSING_LABEL] * bool((codes < 0).any())


def _select(name: str, cuts: FloatArray | None, key: object, log: Log) -> Log:
    """Return the episodes with this label in a column, or with a number in this quarter."""
    labels, codes = _labels(log, name)
    keys = labels if cuts is None else np.searchsorted(cuts, labels).tolist()
    return log[np.array([each == key for each in (*keys, MISSING_LABEL)])[codes]]


def _observed(log: Log) -> Any:
    """Return the first observations as a pandas table, under the user's names."""
    first = log.observation[log.first_rows]
    return as_frame(log.info.observation_space, first, log.info.observation_name)


def _action_names(log: Log) -> list[str]:
    space = log.info.action_space
    slots = space.names if isinstance(space, spaces.Product) else ()
    return ["action", log.info.action_name, *slots]


def _labels(log: Log, name: str) -> tuple[list[Any], IntArray]:
    """Return a column's sorted labels, and each episode's place among them, or -1 if it has none."""
    import pandas as pd

    if name in (observed := _observed(log)):
        column = observed[name]
    else:
        assert log.extras is not None
        column = log.extras[name].take(log.first_rows).to_pandas(integer_object_nulls=True)
    try:
        codes, distinct = pd.factorize(column, sort=True)
    except TypeError as error:
        raise OpegymError(f"Column {name!r} must hold one label or number in each row.") from error
    return [x if isinstance(x, str | int | float) else str(x) for x in distinct.tolist()], codes


def _quartiles(values: FloatArray, weight: FloatArray | None) -> tuple[FloatArray, list[str]]:
    """Return the cuts between quarters, and each quarter's range as its label. Ties stay together."""
    order = np.argsort(values)
    mass = np.cumsum(np.ones(len(values)) if weight is None else weight[order])
    cuts = values[order][np.searchsorted(mass, mass[-1] * np.array([0.25, 0.5, 0.75]))]
    # Where most values tie at the top, the cut below them keeps the rest apart.
    cuts = np.unique(np.minimum(cuts, values[values < values.max()].max()))
    codes = np.searchsorted(cuts, values)
    parts = [values[codes == code] for code in range(codes.max() + 1)]
    for digits in itertools.count(3):
        labels = [_range(part.min(), part.max(), digits) for part in parts]
        if len(set(labels)) == len(labels):
            break
    return cuts, labels


def _range(low: float, high: float, digits: int) -> str:
    ends = (f"{x:.0f}" if 10**digits <= abs(x) < 1e15 else f"{x:.{digits}g}" for x in (low, high))
    return " to ".join(dict.fromkeys(ends))


def evaluate_groups(
    estimands: Mapping[str, Estimand],
    grouping: Grouping,
    method: Method,
    baseline: Estimand | None = None,
) -> Groups:
    """Return each group's values and gains by policy. All their intervals hold together."""
    first = next(iter(estimands.values()))
    whole, asked = first.data.whole, first.options
    family = 2 * len(grouping.selections) * len(estimands)
    level = shared_level(asked.level, family)
    options = replace(asked.without(frozenset({"fit"})), level=level)
    method = resolved(method, asked)  # A fit is of the whole log. On a group its method fits anew.
    groups: Groups = {}
    for label, select in progress(grouping.selections.items(), "Evaluating groups"):
        data = whole.transformed(select)
        found = _in_group(data, estimands, options, method, baseline)
        groups[label] = Group(
            share=_total_weight(data) / _total_weight(whole),
            value={name: held_together(x.value, asked.level, family) for name, x in found.items()},
            gain={name: held_together(x.gain, asked.level, family) for name, x in found.items()},
        )
    return groups


def of_policy(groups: Groups, name: str) -> dict[Hashable, Group[Estimate]]:
    return {
        label: Group(group.share, group.value[name], group.gain[name])
        for label, group in groups.items()
    }


def _total_weight(data: Dataset) -> float:
    return data.episodes * data.mean_weights[0]


def _in_group(
    data: Dataset,
    estimands: Mapping[str, Estimand],
    options: Options,
    method: Method,
    baseline: Estimand | None,
) -> dict[str, ValueAndGain]:
    if (count := data.clusters.count) >= _FEWEST_UNITS:
        return values_and_gains(asked_of(data, estimands, options), method, baseline)
    kind = "episodes" if data.clusters.declared is None else "units"
    reason = f"The group has {count} of the {_FEWEST_UNITS} {kind} that an estimate needs."
    nothing = refused(reason, options.level)
    return dict.fromkeys(estimands, ValueAndGain(nothing, nothing))
