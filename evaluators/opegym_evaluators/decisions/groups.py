"""Who gains: each group's value and gain, from its own slice of the log."""

from collections.abc import Hashable, Mapping
from dataclasses import replace

import numpy as np

from opegym_core.arrays import IntArray
from opegym_core.progress import progress
from opegym_evaluators.data import Batch, Estimand
from opegym_evaluators.decisions.gain import (
    Evaluator,
    ValueAndGain,
    held_together,
    refused,
    shared_level,
    values_and_gains,
)
from opegym_evaluators.decisions.grouping import Grouping
from opegym_evaluators.options import Options
from opegym_evaluators.results import Estimate
from opegym_evaluators.results.estimate import Group

Groups = dict[Hashable, Group[dict[str, Estimate]]]
#: With fewer, some fold of a fit would be empty or all but so.
_FEWEST_UNITS = 10


def evaluate_groups(
    estimands: Mapping[str, Estimand], grouping: Grouping, evaluator: Evaluator
) -> Groups:
    """Return each group's values and gains by policy. All their intervals hold together."""
    first = next(iter(estimands.values()))
    log, asked = first.log, first.options
    level = shared_level(asked.level, 2 * len(grouping.episodes) * len(estimands))
    options = replace(asked.without(frozenset({"fit"})), level=level)
    weight = np.ones(len(log)) if log.weight is None else log.weight
    groups: Groups = {}
    for label, episodes in progress(grouping.episodes.items(), "Evaluating groups"):
        found = _on_slice(estimands, episodes, options, evaluator.without_fit(asked))
        groups[label] = Group(
            share=float(weight[episodes].sum() / weight.sum()),
            value={name: held_together(x.value, asked.level) for name, x in found.items()},
            gain={name: replace(x.gain, level=asked.level) for name, x in found.items()},
        )
    return groups


def of_policy(groups: Groups, name: str) -> dict[Hashable, Group[Estimate]]:
    return {
        label: Group(group.share, group.value[name], group.gain[name])
        for label, group in groups.items()
    }


def _on_slice(
    estimands: Mapping[str, Estimand], episodes: IntArray, options: Options, evaluator: Evaluator
) -> dict[str, ValueAndGain]:
    whole = next(iter(estimands.values())).data
    log = whole.log[episodes]
    count = len(log) if log.unit is None else len(np.unique(log.unit))
    if count < _FEWEST_UNITS:
        kind = "episodes" if log.unit is None else "units"
        reason = f"The group has {count} of the {_FEWEST_UNITS} {kind} that an estimate needs."
        nothing = refused(reason, options.level)
        return dict.fromkeys(estimands, ValueAndGain(nothing, nothing))
    data = Batch(log)
    data.horizon = whole.horizon  # A group whose episodes end early has the same time limit.
    return values_and_gains(estimands, data, options, evaluator)
