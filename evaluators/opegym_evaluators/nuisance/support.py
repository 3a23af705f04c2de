"""How much of what the target does the log never shows, and how much of that is by a rule."""

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.special import gammaln

from opegym_core.arrays import Array, BoolArray, FloatArray, IntArray, ratio, totals
from opegym_core.data import spaces
from opegym_core.errors import NotApplicableError
from opegym_core.policies.base import Policy
from opegym_evaluators.data import STRICT, Batch, Estimand, cached, entries
from opegym_evaluators.data.choices import target_choices
from opegym_evaluators.nuisance.densities import location_scale
from opegym_evaluators.nuisance.fitted_logger import Fitted, rough_probabilities
from opegym_evaluators.nuisance.propensities import Counted, Propensities, Recorded
from opegym_evaluators.nuisance.regression.items import items_are_rare
from opegym_evaluators.nuisance.weights import weight_on_arrival

#: Up to this share of the target's episodes may leave the log, and a wider interval allows for them.
MOST_UNCOVERED = 0.05
MOST_UNCOVERED_FOR_BOUNDS = 0.01
#: With more, looking at each on every row is slow, and the mean weight decides.
MOST_ACTIONS = 500
_ROUNDING = 0.002  # What a state's recorded propensities may lack of 1 by rounding.
_SLACK = 0.005  # Of the logged doses' range, whose very ends no log quite reaches.
_LEAST_EXPLORATION = (
    0.1  # Of a uniform chance. Counts cannot tell a rarer action from a banned one.
)
_NEIGHBOURS = 10
# A shift of one deviation puts 18 times as many normal doses past the end of their tail.
_TAIL, _PAST_AN_EDGE = (0.98, 0.995), 30
_ROWS_OF_A_LEVEL = 5
_MOST_SCANNED = 2_000_000  # Rows × columns × actions.


class Uncovered(NamedTuple):
    """The share of the target's episodes that leave the log, and the part that does so by a rule."""

    share: float = 0.0
    ruled_out: float = 0.0


class Rule(NamedTuple):
    """The actions that the logger rules out: a `table` by (place, action), and each row's `place`."""

    table: BoolArray
    place: IntArray
    #: By place: the chance that the logger may yet have of those actions.
    left_over: FloatArray | None = None

    def bars(self, rows: IntArray | slice, chances: FloatArray) -> BoolArray:
        """Return which of the target's `chances`, by (row, action), break the rule."""
        place = self.place[rows]
        left_over = np.zeros(1) if self.left_over is None else self.left_over[place]
        return self.table[place] & exceeds(chances, left_over)


def exceeds(chances: FloatArray, left_over: FloatArray) -> BoolArray:
    """Return where the target clearly wants an untried action more than the logger could."""
    return np.asarray(chances > 2 * left_over[:, None] * (left_over[:, None] < _ROUNDING))


@cached
def uncovered(estimand: Estimand, propensities: Propensities) -> Uncovered:
    """Return the share of the target's episodes that the weights are known to miss.

    Counted propensities miss every untried action. Others allow for those that luck left untried.
    """
    data, target = estimand.data, estimand.target
    if data.info.action_space.counts is None:
        return _beyond_logged_doses(estimand)
    never, listed = np.zeros(data.steps), lists_actions(estimand)
    if listed and (rules := find_rules(estimand, propensities)):
        for rows, chances in target.probability_blocks():
            never[rows] = np.vecdot(chances, np.any([x.bars(rows, chances) for x in rules], axis=0))
    if isinstance(propensities, Recorded) and data.summary.propensities[1] >= 1:
        never = np.where(propensities.on_rows(data) >= 1, 1 - target.taken, never)
    share = ruled_out = _share_of_episodes(estimand, propensities, never)
    if listed and isinstance(propensities, Counted):
        share = _share_of_episodes(estimand, propensities, untried_mass(estimand, propensities))
    return Uncovered(share, ruled_out)


def avoided_share(estimand: Estimand, propensities: Propensities) -> float:
    """Return the share that is ruled out, or that a classifier cannot tell from ruled out."""
    share = uncovered(estimand, propensities).ruled_out
    if not isinstance(propensities, Fitted) or not isinstance(estimand.target.policy, Policy):
        return share
    mass = np.vecdot(estimand.target.probabilities, propensities.avoided)
    return max(share, _share_of_episodes(estimand, propensities, mass))


def lists_actions(estimand: Estimand) -> bool:
    """Return whether the target's chance of every action can be read on every row."""
    has_rows, actions = isinstance(estimand.target.policy, Policy), estimand.data.info.action_space
    are_few = spaces.is_finite(actions) and spaces.size(actions) <= MOST_ACTIONS
    return has_rows and are_few and not items_are_rare(estimand.data)


def _share_of_episodes(estimand: Estimand, propensities: Propensities, mass: FloatArray) -> float:
    if not mass.max() > 1e-9:
        return 0.0
    share = weight_on_arrival(estimand, propensities) @ mass / estimand.data.analysis_weights.sum()
    return min(float(share), 1.0)


def untried_mass(estimand: Estimand, propensities: Counted) -> FloatArray:
    """Return each row's chance that the target takes an action with no count in its situation."""
    visits, actions = propensities.visits, np.arange(estimand.data.numbering.actions)
    tried = (visits.situation * len(actions) + visits.action)[propensities.counts > 0]
    situation, mass = visits.situation[entries(estimand.data, visits)], np.zeros(estimand.log.steps)
    for rows, target in estimand.target.probability_blocks():
        mass[rows] = np.vecdot(
            target, ~np.isin(situation[rows, None] * len(actions) + actions, tried)
        )
    return mass


def _is_no_accident(
    expected: Array | float, places: int, actions: int, untried: Array | int = 1
) -> BoolArray:
    """Return where luck cannot explain that none of the rows `expected` of the `untried` actions came.

    Luck had its chance at each of the `places`, and with any set of so many of the `actions`.
    """
    sets = gammaln(actions + 1) - gammaln(untried + 1) - gammaln(actions - untried + 1)
    return np.asarray(expected > sets + math.log(max(places, 1) / STRICT))


def ruled_out_cells(visits: FloatArray, left_over: FloatArray | float = 1.0) -> BoolArray:
    """Return the cells of a table of visits by (..., action) that are empty by a rule."""
    table, actions = visits.reshape(-1, visits.shape[-1]), visits.shape[-1]
    place, action = np.nonzero(table >= 1)
    closed = _is_closed(place, table[place, action], len(table), actions, left_over)
    return np.asarray((visits < 1) & closed.reshape(*visits.shape[:-1], 1))


def _is_closed(
    place: IntArray,
    counts: FloatArray,
    places: int,
    actions: int,
    left_over: FloatArray | float = 1.0,
) -> BoolArray:
    """Return the places whose untried actions the logger rules out, from each tried one's `counts`.

    Either the propensities have nothing `left_over` for them, or they would have shown up if the
    logger explored there as it does on average. A place that has rare actions may have rarer ones.
    """
    rows, untried = totals(place, counts, places), actions - np.bincount(place, minlength=places)
    commonest, rarest = np.zeros(places), rows.copy()
    np.maximum.at(commonest, place, counts)
    np.minimum.at(rarest, place, counts)
    explored = float(ratio(rows.sum() - commonest.sum(), rows.sum() * (actions - 1)))
    chance = max(explored, _LEAST_EXPLORATION / actions) if explored else 1 / actions
    expected = np.minimum(rows * np.minimum(chance * untried, left_over), rarest)
    by_counts = _is_no_accident(expected, int(np.count_nonzero(rows)), actions, untried)
    return np.asarray((by_counts | (left_over < _ROUNDING)) & (untried > 0))


def left_over_propensity(data: Batch) -> FloatArray:
    """Return what is left for untried actions, by row of the summary's `inverse_propensities`.

    That is known only if each of its cells has one propensity. Otherwise it may be all.
    """
    rows, inverses, squares = data.whole.summary.inverse_propensities.transpose(2, 0, 1)
    left = 1 - ratio(rows, inverses).sum(axis=1)
    is_table = np.allclose(rows * squares, inverses**2, rtol=1e-9)
    return np.where(is_table & (left > -_ROUNDING), left, 1.0)


@cached
def find_rules(estimand: Estimand, propensities: Propensities) -> list[Rule]:
    """Return the observations at which the logger rules actions out."""
    data, space = estimand.data, estimand.data.info.observation_space
    if isinstance(propensities, Counted):
        visits = propensities.visits
        groups = (visits.state, visits.situation)
        return [rule for group in groups for rule in _in_counts(data, propensities, group)]
    rules, chance = [], propensities.on_rows(data)
    if isinstance(propensities, Fitted):
        taken = spaces.to_index(data.info.action_space, data.log.action)
        counts = totals(taken, np.ones(data.steps), spaces.size(data.info.action_space))[None]
        if (table := ruled_out_cells(counts)).any():
            rules.append(Rule(table, 0 * taken))
        # A flexible model blurs a rule into a chance that fades, which would excuse its gap.
        chance = np.maximum(chance, rough_probabilities(data)[np.arange(data.steps), taken])
    else:
        counts = data.whole.summary.inverse_propensities[..., 0]
        by_state = spaces.is_finite(space) and len(counts) == spaces.size(space)
        table = ruled_out_cells(counts, left_over := left_over_propensity(data))
        if table.any():
            anywhere = np.zeros(data.steps, dtype=np.int64)
            place = spaces.to_index(space, data.log.observation) if by_state else anywhere
            rules.append(Rule(table, place, left_over))
        # With two actions, a propensity of 1 already says where the other is ruled out.
        if counts.shape[1] == 2 or (
            by_state and (counts.all() or (data.discrete and not data.sparse))
        ):
            return rules
    return [*rules, *_in_columns(data, chance)]


def _in_counts(data: Batch, propensities: Counted, group: IntArray) -> Iterator[Rule]:
    """Yield the rule, if there is one, for these groups of the entries of the visits."""
    visits, actions = propensities.visits, data.numbering.actions
    cells, cell = np.unique(group * actions + visits.action, return_inverse=True)
    (place, action), counts = np.divmod(cells, actions), totals(cell, visits.rows, 0)
    closed = _is_closed(place, counts, place[-1] + 1, actions)
    if closed.any():
        number = np.where(closed, np.cumsum(closed), 0)  # All open places share the number 0.
        table = np.ones((number.max() + 1, actions), dtype=bool)
        table[0] = table[number[place], action] = False
        yield Rule(table, number[group[entries(data, visits)]])


def _in_columns(data: Batch, propensity: FloatArray) -> Iterator[Rule]:
    """Yield a rule for each column with a label, or a range, at which an action is never taken."""
    log, actions = data.log, spaces.size(data.info.action_space)
    taken, space = spaces.to_index(data.info.action_space, log.action), data.info.observation_space
    parts = [(space, log.observation)]
    if isinstance(space, spaces.Product):
        parts = list(zip(space.parts, space.split(log.observation), strict=True))
    columns = [(part, x) for part, rows in parts for x in rows.reshape(log.steps, -1).T]
    most = min(math.ceil(_MOST_SCANNED / max(len(columns), 1) / actions), log.steps)
    scanned = np.sort(np.random.default_rng(0).choice(log.steps, most, replace=False))
    for part, column in columns:
        values, place = np.unique(column[scanned], return_inverse=True)
        cell, size = place * actions + taken[scanned], len(values) * actions
        counts, inverses = (
            totals(cell, x, size).reshape(-1, actions)
            for x in (np.ones(len(cell)), 1 / propensity[scanned])
        )
        rows, empty, places = counts.sum(axis=1), counts == 0, len(values) * len(columns)
        if isinstance(part, spaces.Finite) or len(values) <= 2:
            rarest = np.where(empty, np.inf, counts).min(axis=1)
            due = np.minimum(rows * (empty @ counts.sum(axis=0)) / rows.sum(), rarest)
            table = empty & _is_no_accident(due, places, actions, empty.sum(axis=1))[:, None]
        else:
            by_action = [
                _due_in_runs(rows, *each) for each in zip(counts.T, inverses.T, strict=True)
            ]
            table = _is_no_accident(np.column_stack(by_action), places, actions)
        if table.any():
            yield Rule(table, np.searchsorted(values[:-1], column))


def _due_in_runs(rows: FloatArray, taken: FloatArray, inverses: FloatArray) -> FloatArray:
    """Return, for each of a column's sorted values, the rows of an action that its run of none lacks.

    A run is judged by the least propensity just outside it, so one that fades smoothly is no rule.
    """
    seen = taken > 0
    chances = np.pad(taken[seen] / inverses[seen], _NEIGHBOURS, constant_values=float(seen.any()))
    run, least = np.cumsum(seen), sliding_window_view(chances, 2 * _NEIGHBOURS).min(axis=1)
    return np.asarray((totals(run, rows * ~seen, len(least)) * least)[run] * ~seen)


def _beyond_logged_doses(estimand: Estimand) -> Uncovered:
    """Return the share of the target's doses outside the logged range, if that is more than luck."""
    log = estimand.log
    try:
        row, dose, chance = target_choices(estimand)
    except NotApplicableError:  # The target is known only by its density at the logged doses.
        return Uncovered()
    least, most = log.action.min(axis=0), log.action.max(axis=0)
    if estimand.is_shift:
        # A shift is never random, so it has one dose for each row.
        beyond = _shifted_past_an_edge(estimand, dose) | _shifted_between_levels(log.action, dose)
    else:
        slack = _SLACK * (most - least)
        beyond = ((dose < least - slack) | (dose > most + slack)).any(axis=1)
    weight = chance * estimand.data.weights[log.episode[row]]
    share = min(float(weight @ beyond) / len(log), 1.0)
    is_rule = share > MOST_UNCOVERED or _is_no_accident(chance @ beyond, 2 * least.size, 1)
    return Uncovered(share, share) if is_rule else Uncovered()


def _shifted_past_an_edge(estimand: Estimand, shifted: Array) -> BoolArray:
    """Return the rows that a shift takes past an edge of all doses, or of those for its observation.

    Any shift takes the largest doses further. That is no fault in a tail which thins out slowly.
    """
    data, options = estimand.data, estimand.options
    before_and_after = np.hstack([data.log.action, shifted])
    scales, found = [before_and_after], np.zeros(data.steps, dtype=bool)
    with suppress(NotApplicableError):
        logger = location_scale(data, options.folds, options.seed, ())
        scales.append(logger.offset(data, before_and_after))
    for before, after in (sign * each.T for each in scales for sign in (1, -1)):
        inner, outer = np.quantile(before, _TAIL)
        end = 2 * outer - inner + _SLACK * before.std()
        if np.sum(after > end) > _PAST_AN_EDGE * (np.sum(before > end) + 1):
            found |= after > end
        found |= after > 2 * before.max() - inner + _SLACK * before.std()
    return found


def _shifted_between_levels(logged: Array, shifted: Array) -> BoolArray:
    """Return the rows that a shift leaves between doses that recur, such as listed prices.

    The log shows nothing of what happens within such a gap.
    """
    before, after = logged[:, 0], shifted[:, 0]
    levels, counts = np.unique(before, return_counts=True)
    nearest = np.searchsorted((levels[1:] + levels[:-1]) / 2, after)
    is_far = np.abs(after - levels[nearest]) > np.abs(after - before) / 2
    return np.asarray(is_far & ~np.isclose(after, before) & (counts[nearest] >= _ROWS_OF_A_LEVEL))
