"""Who gains: each group's value and gain, from a dataset of its own episodes."""

from collections.abc import Hashable, Mapping
from dataclasses import replace

from opegym_core.progress import progress
from opegym_evaluators.data import Dataset, Estimand
from opegym_evaluators.decisions.gain import (
    ValueAndGain,
    asked_of,
    held_together,
    refused,
    shared_level,
    values_and_gains,
)
from opegym_evaluators.decisions.grouping import Grouping
from opegym_evaluators.evaluation import Method, resolved
from opegym_evaluators.options import Options
from opegym_evaluators.results import Estimate
from opegym_evaluators.results.estimate import Group

Groups = dict[Hashable, Group[dict[str, Estimate]]]
#: With fewer, some fold of a fit would be empty or all but so.
_FEWEST_UNITS = 10


def evaluate_groups(
    estimands: Mapping[str, Estimand], grouping: Grouping, method: Method
) -> Groups:
    """Return each group's values and gains by policy. All their intervals hold together."""
    first = next(iter(estimands.values()))
    whole, asked = first.data.whole, first.options
    level = shared_level(asked.level, 2 * len(grouping.selections) * len(estimands))
    options = replace(asked.without(frozenset({"fit"})), level=level)
    method = resolved(method, asked)  # A fit is of the whole log. On a group its method fits anew.
    groups: Groups = {}
    for label, select in progress(grouping.selections.items(), "Evaluating groups"):
        data = whole.transformed(select)
        found = _in_group(data, estimands, options, method)
        groups[label] = Group(
            share=_total_weight(data) / _total_weight(whole),
            value={name: held_together(x.value, asked.level) for name, x in found.items()},
            gain={name: replace(x.gain, level=asked.level) for name, x in found.items()},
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
    data: Dataset, estimands: Mapping[str, Estimand], options: Options, method: Method
) -> dict[str, ValueAndGain]:
    if (count := data.clusters.count) >= _FEWEST_UNITS:
        return values_and_gains(asked_of(data, estimands, options), method)
    kind = "episodes" if data.clusters.declared is None else "units"
    reason = f"The group has {count} of the {_FEWEST_UNITS} {kind} that an estimate needs."
    nothing = refused(reason, options.level)
    return dict.fromkeys(estimands, ValueAndGain(nothing, nothing))
