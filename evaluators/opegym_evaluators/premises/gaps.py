"""Where the target goes and the log does not, in the user's labels."""

from typing import Any, NamedTuple

import numpy as np

from opegym_core.arrays import BoolArray, FloatArray, IntArray, ratio
from opegym_core.data import spaces
from opegym_core.errors import OpegymError
from opegym_evaluators.data import Batch, Estimand, is_shunned
from opegym_evaluators.nuisance.counted import CountedModel
from opegym_evaluators.nuisance.fitted_logger import Fitted
from opegym_evaluators.nuisance.propensities import fit_propensities, has_true_propensities
from opegym_evaluators.nuisance.rollout import Rollout, roll_out
from opegym_evaluators.results.formatting import short
from opegym_evaluators.results.score import Gap

_MOST_NAMED = 20
_ROUNDED_PROPENSITIES = 0.002  # What a state's recorded propensities may lack of 1 by rounding.
_PURE = 0.9  # A region describes a gap if this share of its rows lie in the gap.
_SELDOM = 0.1  # Of a uniform chance. A smooth classifier may give this to an action never taken.
_MOST_ACTIONS = 500  # With more, looking at each on every row is slow.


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
        if spaces.size(estimand.data.info.action_space) > _MOST_ACTIONS:
            return Gaps()
        if estimand.counts_serve:
            return gaps_in_table(estimand, roll_out(estimand, False, False))
        return _gaps_among_features(estimand)
    except OpegymError:  # The estimate stands, even if its gaps cannot be named.
        return Gaps()


def gaps_in_table(estimand: Estimand, rollout: Rollout) -> Gaps:
    """Return the unvisited cells that the target meets, the lasting ones first."""
    data, model = estimand.data, rollout.model
    left_over = _chance_of_untried_actions(data, model)
    mass, lasting = np.zeros((2, model.states, model.actions))
    for step, unvisited in enumerate(rollout.unvisited):
        if not unvisited.any():
            continue
        counts, wanted = rollout.counts(step), unvisited.sum(axis=0)
        visits = model.visits[counts.cells].reshape(wanted.shape)
        in_state = visits.sum(axis=1, keepdims=True)
        if left_over is None:
            closed = is_shunned(in_state, rollout.stages[step].policy.probabilities.max(axis=0))
        else:
            closed = left_over[min(step, len(left_over) - 1), :, None] < _ROUNDED_PROPENSITIES
        mass += wanted
        lasting += wanted * (closed & (visits == 0))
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


def _chance_of_untried_actions(data: Batch, model: CountedModel) -> FloatArray | None:
    """Return, by (layer, state), what the recorded propensities leave for the actions not seen."""
    if data.is_partial or data.log.propensity is None or not has_true_propensities(data):
        return None
    least = np.ones(model.size)
    np.fmin.at(least, model.cells_of(data), data.log.propensity)
    return np.asarray(1 - (least * (model.visits > 0)).reshape(model.shape).sum(axis=2))


def _gaps_among_features(estimand: Estimand) -> Gaps:
    log, target = estimand.log, estimand.target.probabilities
    propensities = fit_propensities(estimand)
    taken = spaces.to_index(log.info.action_space, log.action)
    actions = np.arange(target.shape[1])
    avoided = np.broadcast_to(~np.isin(actions, taken), target.shape)
    if not isinstance(propensities, Fitted) and log.propensity is not None:
        avoided = avoided | ((log.propensity[:, None] == 1) & (taken[:, None] != actions))
    lasting = np.count_nonzero(target * avoided, axis=0)
    if isinstance(propensities, Fitted):  # A classifier cannot tell rare from never.
        avoided = avoided | (propensities.probabilities < _SELDOM / len(actions))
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
