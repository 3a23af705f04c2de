"""Where the target goes and the log does not, in the user's labels."""

from typing import Any, NamedTuple

import numpy as np

from opegym_core.arrays import BoolArray, FloatArray, IntArray, ratio
from opegym_core.data import spaces
from opegym_core.errors import OpegymError
from opegym_evaluators.data import Batch, Estimand
from opegym_evaluators.nuisance.fitted_logger import Fitted
from opegym_evaluators.nuisance.propensities import fit_propensities, has_true_propensities
from opegym_evaluators.nuisance.rollout import Rollout, roll_out
from opegym_evaluators.nuisance.support import (
    exceeds,
    find_rules,
    left_over_propensity,
    lists_actions,
    ruled_out_cells,
)
from opegym_evaluators.results.formatting import short
from opegym_evaluators.results.score import Gap

_MOST_NAMED = 20
_PURE = 0.9  # A region describes a gap if this share of its rows lie in the gap.


class Gaps(NamedTuple):
    """The largest gaps, and the share of all gaps' mass that is in lasting ones."""

    largest: tuple[Gap, ...] = ()
    lasting_share: float = 1.0


def labels(space: spaces.Space, index: IntArray) -> list[Any]:
    """Return the values with these numbers, as the user wrote them."""
    values = space.unstack(spaces.values_at(space, index))
    return [tuple(x.tolist()) if isinstance(x, np.ndarray) else x for x in values]


def find_gaps(estimand: Estimand) -> Gaps:
    """Return the gaps of any log whose actions can be listed."""
    try:
        if not lists_actions(estimand):
            return Gaps()
        if estimand.counts_serve:
            return gaps_in_table(estimand, roll_out(estimand, False, False))
        return _gaps_among_features(estimand)
    except OpegymError:  # The estimate stands, even if its gaps cannot be named.
        return Gaps()


def gaps_in_table(estimand: Estimand, rollout: Rollout) -> Gaps:
    """Return the unvisited cells that the target meets, the lasting ones first."""
    data, model = estimand.data, rollout.model
    mass, lasting = np.zeros((2, model.states, model.actions))
    for unvisited, ruled_out in zip(rollout.unvisited, ruled_out_mass(data, rollout), strict=True):
        mass += unvisited.sum(axis=0)
        lasting += ruled_out.sum(axis=0)
    met = np.flatnonzero(mass)
    if not len(met):
        return Gaps()
    order = met[np.lexsort((-mass.flat[met], -lasting.flat[met]))][:_MOST_NAMED]
    states, actions = np.divmod(order, model.actions)
    named = zip(
        labels(data.info.observation_space, data.numbering.index[states]),
        labels(data.info.action_space, actions),
        mass.flat[order].tolist(),
        (lasting.flat[order] > 0).tolist(),
        strict=True,
    )
    return Gaps(tuple(map(Gap._make, named)), float(ratio(lasting.sum(), mass.sum())))


def ruled_out_mass(data: Batch, rollout: Rollout) -> list[FloatArray]:
    """Return, by step, the part of the `unvisited` mass that is on cells that the logger rules out."""
    if not rollout.unvisited_mass:
        return rollout.unvisited
    model, left_over = rollout.model, np.ones(rollout.model.states)
    known, observations = left_over_propensity(data), spaces.size(data.info.observation_space)
    if has_true_propensities(data) and len(known) == observations:
        left_over = known[data.numbering.index]
    visits = model.visits.reshape(model.shape)
    never = ruled_out_cells(visits) | ruled_out_cells(visits.sum(axis=0), left_over)
    return [
        mass * never[min(step, len(never) - 1)] * exceeds(stage.policy.probabilities, left_over)
        for step, (mass, stage) in enumerate(zip(rollout.unvisited, rollout.stages, strict=True))
    ]


def _gaps_among_features(estimand: Estimand) -> Gaps:
    log, target = estimand.log, estimand.target.probabilities
    propensities = fit_propensities(estimand)
    taken = spaces.to_index(log.info.action_space, log.action)
    actions = np.arange(target.shape[1])
    avoided = np.broadcast_to(~np.isin(actions, taken), target.shape)
    for rule in find_rules(estimand, propensities):
        avoided = avoided | rule.bars(slice(None), target)
    if not isinstance(propensities, Fitted) and log.propensity is not None:
        avoided = avoided | ((log.propensity[:, None] == 1) & (taken[:, None] != actions))
    lasting = np.count_nonzero(target * avoided, axis=0)
    if isinstance(propensities, Fitted):  # A classifier cannot tell rare from never.
        avoided = avoided | propensities.avoided
    missed = target * avoided
    steps = missed.sum(axis=0) / len(log)
    if not steps.any():
        return Gaps()
    largest = np.argsort(-steps)[: min(np.count_nonzero(steps), _MOST_NAMED)]
    return Gaps(
        tuple(
            Gap(
                _region(estimand, missed[:, action] > 0),
                label,
                float(steps[action]),
                bool(lasting[action]),
            )
            for action, label in zip(largest, labels(log.info.action_space, largest), strict=True)
        )
    )


def _region(estimand: Estimand, in_gap: BoolArray) -> str | None:
    """Return a description of some rows by one column, if one does that well."""
    log, space = estimand.log, estimand.log.info.observation_space
    columns = [(log.info.observation_name, space, log.observation)]
    if isinstance(space, spaces.Product):
        columns = list(zip(space.keys, space.parts, space.split(log.observation), strict=True))
    best, fewest = None, min(in_gap.sum() / _PURE, len(in_gap))
    for name, part, rows in columns:
        values = rows.reshape(len(rows), -1)[:, 0]
        if part.width != 1 or np.isnan(values[in_gap]).any():
            continue
        if isinstance(part, spaces.Finite):
            codes = np.unique(values[in_gap]).astype(np.int64)
            inside = np.isin(values, codes)
            text = " or ".join(map(str, labels(part, codes[:_MOST_NAMED])))
            text += " and others" * (len(codes) > _MOST_NAMED)
        else:
            low, high = float(values[in_gap].min()), float(values[in_gap].max())
            inside, text = (low <= values) & (values <= high), f"{short(low)} to {short(high)}"
        if inside.sum() < fewest:
            best, fewest = f"{name} is {text}", inside.sum()
    return best
