"""The logger's probability of each logged action: recorded if believable, else counted or fitted."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import numpy as np
from scipy.special import ndtri

from opegym_core.arrays import Array, FloatArray, IntArray, ratio, totals
from opegym_core.data import spaces
from opegym_core.errors import NotApplicableError
from opegym_evaluators.data import (
    CLEARLY,
    Batch,
    Estimand,
    Spreads,
    Visits,
    cached,
    common,
    count_visits,
    entries,
)
from opegym_evaluators.data.visits import Folding
from opegym_evaluators.nuisance.densities import fitted_densities
from opegym_evaluators.nuisance.features import cells_of, observed_columns
from opegym_evaluators.nuisance.fitted_logger import (
    Fitted,
    OfOneAction,
    fit_logger,
    fitted_probabilities,
)
from opegym_evaluators.options import Options
from opegym_evaluators.results import Notice

Source = Literal["recorded", "counted", "fitted"]
_TOLERATED_EXCESS = 1.05  # Rounded propensities miss by a few percent.
_PREDICTABLE = 0.9
_MOST_ACTIONS = 10
_ROWS_TO_AUDIT = 20_000
_PLACEHOLDER = Notice(
    "wrong-propensities",
    "Every propensity is 1, yet the logger took different actions in the same "
    "situation. Record the real probabilities, or leave the column empty.",
)


class Propensities(Protocol):
    def on_rows(self, batch: Batch) -> FloatArray: ...


@dataclass(frozen=True)
class Recorded:
    def on_rows(self, batch: Batch) -> FloatArray:
        assert batch.log.propensity is not None
        return batch.log.propensity


@dataclass(frozen=True, eq=False)
class Counted:
    """Each action's share of its (step, state), given a count for each entry of `visits`."""

    visits: Visits
    counts: FloatArray

    def on_rows(self, batch: Batch) -> FloatArray:
        shares = ratio(self.counts, self.visits.in_situation(self.counts))
        return np.where(self.counts > 0, shares, 1.0)[entries(batch, self.visits)]

    def influence_by_entry(self, data: Batch, downstream: FloatArray) -> FloatArray:
        """Return a row's influence through the counts, from all that each row's weight scales.

        Counting removes the noise of the logger's own draws, so without this intervals are too wide.
        """
        entry, visits = entries(data, self.visits), self.visits
        weight = data.analysis_weights[data.log.episode]
        counts, sums = (totals(entry, x, len(self.counts)) for x in (weight, downstream))
        usual = ratio(visits.in_situation(sums), visits.in_situation(counts))
        return (usual - ratio(sums, counts)) * (counts > 0)


def propensity_source(estimand: Estimand) -> Source:
    """Return where the propensities come from: by default the log, if its own are believable."""
    options, data = estimand.options, estimand.data
    if estimand.is_shift:
        if options.propensity == "recorded":
            raise NotApplicableError(
                "A Shift needs the logger's chance of other actions than it took, so those are fitted."
            )
        return "fitted"
    if options.propensity == "recorded":
        if data.whole.summary.known_propensities < data.whole.steps:
            raise NotApplicableError(
                "The log lacks a propensity on some or all steps. Name their column with "
                "read_log(..., propensity=), or use propensity='estimated'."
            )
        return "recorded"
    if options.propensity_model is not None or is_reread(estimand):
        return "fitted"
    if options.propensity is None and has_true_propensities(data):
        return "recorded"
    return estimated_source(data)


def is_reread(estimand: Estimand) -> bool:
    """Return whether the recorded propensities serve as the chances of one of two actions."""
    data, options = estimand.data.resampled_from or estimand.data, estimand.options
    by_default = options.propensity is None and options.propensity_model is None
    audit = audit_propensities(data)
    return (
        by_default
        and not estimand.is_shift
        and audit.fault is not None
        and audit.of_action is not None
    )


def estimated_source(data: Batch) -> Source:
    return "counted" if data.discrete and not _too_thin_to_count(data) else "fitted"


def _too_thin_to_count(data: Batch) -> bool:
    """Return whether a classifier should pool observations that have parts in common."""
    return data.sparse and isinstance(data.info.observation_space, spaces.Product)


@cached
def fit_propensities(estimand: Estimand, source: Source | None = None) -> Propensities:
    if not estimand.data.whole.summary.finished:
        raise NotApplicableError(
            "No episode in the log has finished, so there is no whole return to weigh. Mark "
            "endings as terminated or truncated, declare horizon=, or use the method 'model'."
        )
    data, options = estimand.data, estimand.options
    if source is None and is_reread(estimand):
        action = audit_propensities(data.resampled_from or data).of_action
        return Fitted(OfOneAction(action or 0), data)
    source = source or propensity_source(estimand)
    if source == "counted":
        visits = count_visits(data.whole, Folding(options.folds, options.seed))
        return Counted(visits, visits.analysis_weight)
    if source == "recorded":
        return Recorded()
    if data.info.action_space.counts is None:
        return fitted_densities(data, options)
    return fit_logger(data, options)


class Audit(NamedTuple):
    """The reason to disbelieve the propensities, if any, and the clear excess that was found."""

    fault: Notice | None
    excess: float | None = None
    #: The one of two actions whose probability the column holds, or without a fault may well hold.
    of_action: int | None = None


def has_true_propensities(data: Batch) -> bool:
    data = data.resampled_from or data
    return data.whole.summary.known_propensities > 0 and audit_propensities(data).fault is None


@cached
def audit_propensities(data: Batch) -> Audit:
    summary, steps = data.whole.summary, data.whole.steps
    if not summary.known_propensities:
        return Audit(None)
    if unknown := steps - summary.known_propensities:
        message = f"{unknown:,} of {steps:,} steps have no propensity. Record one for every step."
        return Audit(Notice("wrong-propensities", message))
    if summary.propensities == (1, 1):
        return Audit(None if _is_deterministic(data) else _PLACEHOLDER)
    effect, sums = 1.0, summary.inverse_propensities
    if data.is_weighted or data.clusters.declared is not None:
        data = data.thinned
        assert data.log.propensity is not None
        effect = action_design_effect(data, data.log.propensity)
        sums = data.summary.inverse_propensities
    excess = max(clear_excess(sums, effect), clear_excess(sums.sum(axis=0, keepdims=True), effect))
    excess = excess or _excess_by_feature(data, effect)
    misfit, action, clearly = _other_reading(data, effect)
    if action is not None and clearly:
        label = spaces.in_words(data.info.action_space, np.array(action))
        message = (
            f"The propensities are not those of the action that was taken, but fit as those of "
            f"{label} on every row. Weighted methods read them so. On the other rows, record 1 less that."
        )
        return Audit(Notice("wrong-propensities", message), excess, action)
    if not excess and misfit < -ndtri(CLEARLY / 10):
        return Audit(None, excess, action)
    often = f"{excess:.2f} times as often as" if excess else "more often than"
    message = (
        f"An action was taken {often} its propensities allow. "
        "Check that the column holds the probability of the action that was taken. If rows were "
        "sampled at known rates, declare weight=."
    )
    return Audit(Notice("wrong-propensities", message), excess)


def _excess_by_feature(data: Batch, effect: float) -> float:
    """Return the `clear_excess` in the cells of each feature, which the summary's table lacks."""
    log, space = data.log, data.info.action_space
    few_actions = spaces.is_finite(space) and spaces.size(space) <= _MOST_ACTIONS
    if not (data.info.from_table and few_actions) or data.discrete:
        return 0.0
    assert log.propensity is not None
    rows, actions, tables = (
        slice(None, None, 1 + log.steps // _ROWS_TO_AUDIT),
        spaces.size(space),
        [],
    )
    action, powers = (
        spaces.to_index(space, log.action[rows]),
        log.propensity[rows, None] ** [0, -1, -2],
    )
    for part, values in observed_columns(log, rows).values():
        is_text = isinstance(part, spaces.Finite) and isinstance(part.labels[0], str)
        cell = cells_of(values, labels=is_text)
        sums = [totals(cell * actions + action, x, (cell.max() + 1) * actions) for x in powers.T]
        tables.append(np.column_stack(sums).reshape(-1, actions, 3))
    return clear_excess(np.concatenate(tables), effect) if tables else 0.0


def of_logged_action(values: FloatArray, action: IntArray, of_action: int | None) -> FloatArray:
    """Return the chance of each logged action, from values that may be those of one of two actions."""
    return values if of_action is None else np.where(action == of_action, values, 1 - values)


def _other_reading(data: Batch, effect: float) -> tuple[float, int | None, bool]:
    """Return the propensities' misfit, the action whose own they fit better as, and if clearly so.

    A propensity score is commonly the chance of the treatment, whichever action was taken. Under
    the right reading, the likelier of two actions is taken as often as its probability says.
    """
    log = data.log
    if not data.info.from_table or data.info.action_space.counts != (2,):
        return 0.0, None, False

    def misfit(of_action: int | None, rows: slice) -> float:
        assert log.propensity is not None
        chance = of_logged_action(log.propensity[rows], log.action[rows].ravel(), of_action)
        lean = chance - 0.5
        rounding = 0.005 * np.abs(lean).sum()  # To two decimals.
        variance = effect * (chance * (1 - chance)) @ lean**2
        return max(abs((1 - chance) @ lean) - rounding, 0) / float(np.sqrt(variance + 1e-12))

    clear = -ndtri(CLEARLY)
    # Some rows settle it in most logs, and only the others need a pass over all.
    for rows in (slice(None, None, 1 + log.steps // _ROWS_TO_AUDIT), slice(None)):
        own, (other, action) = misfit(None, rows), min((misfit(x, rows), x) for x in (1, 0))
        if other > max(clear, own / 4) or data.summary.propensities == (0.5, 0.5):
            return own, None, False
    return own, action if other < own else None, own**2 - other**2 > clear**2


def _is_deterministic(data: Batch) -> bool:
    if data.info.action_space.counts is None:
        return False
    if data.discrete:
        return Spreads.of(situation_keys(data, "version", "step"), data.cells.action).widest == 0
    # Features never repeat, so a deterministic logger shows by being predictable.
    action = spaces.to_index(data.info.action_space, data.log.action)
    predicted = fitted_probabilities(data, Options()).argmax(axis=1)
    return bool((predicted == action).mean() > _PREDICTABLE)


def situation_keys(data: Batch, *names: str) -> list[Array]:
    """Return the observation, and the named other things that a logger may have acted on."""
    log = data.log
    keys = {"version": log.policy_version, "step": log.step}
    if "previous action" in names:
        keys["previous action"] = np.roll(data.cells.action, 1) * (log.step > 0)
    if "history" in names:
        keys["history"] = _histories(data)
    return [*(key for name in names if (key := keys[name]) is not None), data.cells.state]


def _histories(data: Batch) -> Array:
    """Return a hash of the observations and actions before each row, the same in every batch."""
    from pandas.util import hash_array

    log = data.log
    codes = hash_array(hash_array(data.cells.pair) + log.step.astype(np.uint64))
    before = np.cumsum(codes) - codes
    return np.asarray((before - before[log.first_rows][log.episode]) >> 2, dtype=np.int64)


def clear_excess(sums: FloatArray, design_effect: float = 1.0) -> float:
    """Return the largest mean of 1{action} / propensity that is clearly above 1, or else 0.

    Whatever the logger saw, that mean is the share of steps on which the action was possible.
    """
    taken, total, squares = sums.transpose(2, 0, 1)
    visits, pairs = taken.sum(axis=1, keepdims=True), max(int(np.count_nonzero(taken)), 1)
    spread = np.sqrt(design_effect * np.maximum(squares - total, 0))
    clear = total - _TOLERATED_EXCESS * visits > -ndtri(CLEARLY / pairs) * spread
    return float(ratio(total, visits)[clear].max(initial=0))


def design_effect(group: IntArray, deviations: FloatArray) -> float:
    """Return the variance of the deviations' sum by groups, over that by rows (Kish, 1965)."""
    by_group, by_row = totals(group, deviations, 0), float(deviations @ deviations)
    return float(by_group @ by_group) / by_row if by_row else 1.0


def action_design_effect(
    data: Batch, propensity: FloatArray, item: IntArray | None = None
) -> float:
    """Return how much more counts vary because a unit keeps its action, or its `item` in a slot."""
    log, unit = data.log, data.clusters.declared
    if unit is None or not spaces.is_finite(log.info.action_space):
        return 1.0
    taken = spaces.to_index(log.info.action_space, log.action) if item is None else item
    action = common(np.unique(taken, return_inverse=True)[1], _MOST_ACTIONS)
    counts = ((action == each) / propensity for each in np.unique(action))
    return max(1.0, *(design_effect(unit[log.episode], count - count.mean()) for count in counts))
