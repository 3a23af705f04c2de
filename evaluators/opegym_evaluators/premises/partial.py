"""Tests of conditional independence for logs with features, where a regression takes out the present."""

import numpy as np

from opegym_core.arrays import BoolArray, FloatArray, IntArray, totals
from opegym_core.data import spaces
from opegym_core.models.basis import radial_features
from opegym_evaluators.data import (
    Batch,
    cached,
    cached_on_population,
    combine,
    common,
    examples,
    mid_ranks,
)
from opegym_evaluators.data.correlation import NOT_RUN, Correlation, Residuals, clearest
from opegym_evaluators.nuisance.features import indicators, numeric, products, standardised
from opegym_evaluators.nuisance.fitted_logger import avoided_below
from opegym_evaluators.premises.change import Change
from opegym_evaluators.premises.past import obedience, shift_by, windows

_MOST_DIRECTIONS, _MOST_INPUTS = 8, 100
_MOST_BUMPS, _ROWS_A_BUMP = 100, 50
_MOST_ACTIONS = 6
_FEWEST_SPARE_ROWS = 10
_BANDS = 12  # Of the step, and of an action's predicted chance.
EXPLAINED = 0.02  # An outcome with less of its variance left is all but a function of the present.
_MISFIT = 0.1  # Of an outcome's deviation, if a model explains all the rest.


TOO_FEW_ROWS = "The log has too few rows for so many features. Collect more, or drop some features."


class _Rows:
    """Whole episodes from all through the log, as standardised numbers."""

    def __init__(self, data: Batch) -> None:
        log = data.log
        rows = data.spaced_rows
        self.rows = rows
        self.step, self.episode, self.episodes = log.step[rows], log.episode[rows], len(log)
        self.unit = data.clusters.of_episodes[self.episode]
        features = standardised(numeric(data).to_numpy()[rows])
        axes = np.linalg.eigh(features.T @ features)[1][:, ::-1]
        inputs = features @ axes[:, :_MOST_INPUTS]
        self.features = inputs[:, :_MOST_DIRECTIONS]
        self.reward = mid_ranks(log.reward[rows], np.zeros_like(rows))[:, None]
        #: Whether rewards vary at the row's step. Often only the last one pays.
        rewards = self.reward[:, 0] - self.reward[examples(self.step), 0][self.step]
        self.pays = totals(self.step, rewards != 0, 0)[self.step] > 0
        # A row at which the log was cut, or the clock ran out, does not show an ending.
        ends = np.zeros(log.steps, dtype=bool)
        ends[log.last_rows] = log.finished & (log.lengths != data.horizon)
        self.ends = ends[rows]
        self.group = np.zeros_like(rows)
        if log.info.action_space.counts is None:
            self.action = standardised(log.action[rows].astype(np.float64))
        else:
            index = spaces.to_index(log.info.action_space, log.action[rows])
            self.group = common(combine(index), _MOST_ACTIONS)
            self.action = indicators(self.group)
        if features.shape[1] > _MOST_INPUTS:  # The other directions count as far as they predict.
            known = np.hstack([self.action, self.reward])
            inputs = np.hstack([inputs, standardised(known - _residuals(features, known))])
        centres = inputs[:: max(len(rows) // _MOST_BUMPS, _ROWS_A_BUMP * self.action.shape[1])]
        steps = indicators(self.step * _BANDS // max(self.step.max() + 1, _BANDS))
        # A few stages may each have slopes of their own.
        has_stages = (
            1 < data.longest < _BANDS and self.episodes >= _ROWS_A_BUMP * self.features.shape[1]
        )
        stages = products(steps, self.features[:, : None if has_stages else 0])
        self.present = np.hstack([inputs, radial_features(inputs, centres), steps, stages])

    def past(self, *more: FloatArray) -> FloatArray:
        """Return the features, the action, the reward and `more` in each window of the past."""
        signals = np.hstack([self.features, self.action, self.reward, *more])
        return np.hstack([x.sums for x in windows(standardised(signals), self.step)])

    def named(self, found: Correlation, past: FloatArray) -> Correlation:
        """Return a correlation with a column of `past`, with what that column holds."""
        lags = [window.lags for window in windows(self.reward, self.step)]
        window, column = divmod(found.column, past.shape[1] // len(lags))
        kinds = ["observation"] * self.features.shape[1] + ["action"] * self.action.shape[1]
        return found._replace(lags=lags[window], signal=(*kinds, "reward")[min(column, len(kinds))])


@cached_on_population
def _rows(data: Batch) -> _Rows:
    return _Rows(data)


@cached_on_population
def outcomes_on_the_past(data: Batch) -> Correlation:
    """Return how the reward, ending and next observation follow the past, given the present."""
    rows = _rows(data)
    goes_on = np.roll(rows.step, -1) > 0
    past = rows.past(rows.action * rows.reward)
    outcomes = (
        (rows.reward, rows.pays & (rows.step > 0)),
        (1.0 * rows.ends[:, None], (goes_on | rows.ends) & (rows.step > 0)),
        (np.roll(rows.features, -1, axis=0), goes_on & (rows.step > 0)),
    )
    tests = [_given_the_action(rows, used, outcome, past) for outcome, used in outcomes]
    if None in tests and not any(tests):
        return NOT_RUN
    return rows.named(clearest(clearest(found) for found in tests if found), past)


@cached_on_population
def actions_on_the_past(data: Batch) -> Correlation:
    """Return how the logger's action follows the past, given the observation."""
    rows = _rows(data)
    later, past = rows.step > 0, rows.past()
    present = _with_thresholds(data)[later]
    return _test(present, rows.action[later], past[later], rows.unit[later])


@cached_on_population
def actions_on_time(data: Batch) -> Correlation:
    """Return how the logger's rule changes through the log. Learners change fastest at first."""
    rows = _rows(data)
    share = (rows.episode[:, None] + 0.5) / rows.episodes
    times, slopes = standardised(np.hstack([share, np.log(share + 0.01)])), [1.0, *rows.features.T]
    trends = np.hstack([times * np.reshape(slope, (-1, 1)) for slope in slopes])
    return _test(_with_thresholds(data), rows.action, trends, rows.unit)


@cached
def avoided_actions(data: Batch) -> tuple[IntArray, BoolArray]:
    """Return some rows, and by (row, action) whether the logger all but never acts so in the like.

    A regression ranks the rows by an action's chance, and it is avoided in the lowest that hardly show it.
    """
    rows, log = _rows(data), data.thinned.log
    action = spaces.to_index(log.info.action_space, log.action[rows.rows])
    taken = 1.0 * (action[:, None] == np.arange(spaces.size(log.info.action_space)))
    allowed = np.ones(taken.shape, bool) if log.action_mask is None else log.action_mask[rows.rows]
    avoided, never = np.zeros_like(allowed), avoided_below(taken.shape[1])
    for each, score in enumerate(_fitted(rows.present, taken).T):
        order = np.argsort(score, kind="stable")
        order = order[allowed[order, each]]
        # Up to 3 could be expected where none are seen.
        rare = np.cumsum(taken[order, each]) + 3 < never * np.arange(1, len(order) + 1)
        last = np.flatnonzero(rare).max(initial=-1) if taken[:, each].any() else len(order)
        avoided[order[: last + 1], each] = True
    return data.thinned_rows[rows.rows], avoided


def leaving_on_rewards(data: Batch, may_leave: BoolArray) -> Correlation:
    """Return how dropping out follows the reward, given the observation and the action."""
    rows = _rows(data)
    used, left = may_leave[rows.rows], data.incomplete[rows.rows, None].astype(np.float64)
    present = np.hstack([rows.present[used], rows.action[used]])
    return _test(present, left[used], rows.reward[used], rows.unit[used])


def errors_on_the_past(data: Batch, errors: FloatArray, of_past: bool) -> Correlation:
    """Return how a model's standardised errors follow the past.

    A model's own misfit leaves patterns too, and the more it explains, the larger those may be.
    """
    rows, errors = _rows(data), _noisiest(data, errors)
    past = rows.past(errors) if of_past else rows.past()
    found = []
    for column in errors.T[:, :, None]:
        noise = min(float(column.var()), 1.0)
        misfit = _MISFIT * (1 - noise) / np.sqrt(noise)
        varies = totals(rows.step, column[:, 0] ** 2, 0)[rows.step] > 0
        each = _given_the_action(rows, varies & (rows.step > 0), column, past) or []
        found.append(clearest(one if one.size > misfit else Correlation() for one in each))
    return rows.named(clearest(found), past)


def late_reward(data: Batch, taken: FloatArray, gamma: float, errors: FloatArray | None) -> Change:
    """Return `past.late_effect` for features. The `errors` are by default those of a regression."""
    rows, taken = _rows(data), taken[_rows(data).rows]
    so_far, gain = obedience(_residuals(rows.present, taken), taken, rows.step, gamma)
    outcome = (data.log.reward if errors is None else errors)[rows.rows]
    used = rows.pays & (rows.step > 0)
    columns, compared = _within_actions(rows, used, np.column_stack([so_far, outcome]))
    return shift_by(columns[:, 0], columns[:, 1], gain * (compared > 0), rows.unit)


def _noisiest(data: Batch, errors: FloatArray) -> FloatArray:
    """Return the few columns of errors that vary most, on the rows that are tested."""
    noise = errors.var(axis=0)
    columns = np.argsort(-noise)[: min(int((noise > EXPLAINED).sum()), _MOST_DIRECTIONS)]
    return errors[np.ix_(_rows(data).rows, columns)]


def errors_on_propensities(data: Batch, errors: FloatArray) -> Correlation:
    """Return how a model's standardised errors follow the recorded propensity."""
    rows, propensity = _rows(data), data.log.propensity
    assert propensity is not None
    errors = _noisiest(data, errors)
    rank = mid_ranks(propensity[rows.rows], np.zeros_like(rows.step))[:, None] - 0.5
    if data.info.action_space.counts is None:
        # A density is low on both sides of the logger's usual action.
        rank = np.hstack([rank, rank * np.sign(_residuals(rows.present, rows.action))])
    found = _given_the_action(rows, rows.step >= 0, errors, rank)
    return NOT_RUN if found is None else clearest(found)


@cached_on_population
def _with_thresholds(data: Batch) -> FloatArray:
    """Return the inputs with classes of each action's predicted chance, as loggers use thresholds."""
    rows = _rows(data)
    scores = _fitted(rows.present, rows.action)
    ranks = (mid_ranks(score, np.zeros_like(rows.step)) for score in scores.T)
    classes = (indicators((rank * _BANDS).astype(np.int64)) for rank in ranks)
    return np.hstack([rows.present, *classes])


def _has_enough_rows(present: FloatArray) -> bool:
    return len(present) >= 2 * int(present.any(axis=0).sum()) + _FEWEST_SPARE_ROWS


def _test(
    present: FloatArray, outcomes: FloatArray, others: FloatArray, unit: IntArray
) -> Correlation:
    if not _has_enough_rows(present):
        return NOT_RUN
    left, right = np.hsplit(
        _unexplained(present, np.hstack([outcomes, others])), [outcomes.shape[1]]
    )
    return clearest(Residuals(left, unit).correlations(right, 1 / _share_left(present)))


def _given_the_action(
    rows: _Rows, used: BoolArray, outcomes: FloatArray, others: FloatArray
) -> list[Correlation] | None:
    """Return the correlations given the observation and the action, unless most rows are too few for that."""
    columns, compared = _within_actions(rows, used, np.hstack([outcomes, others]))
    if 2 * np.count_nonzero(compared) <= used.sum():
        return None if used.any() else []
    left, right = np.hsplit(columns[kept := compared > 0], [outcomes.shape[1]])
    residuals = Residuals(left, rows.unit[kept], rows.group[kept])
    return residuals.correlations(right, 1 / compared[kept].mean())


def _within_actions(
    rows: _Rows, used: BoolArray, columns: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return the columns' residuals from a regression for each action, and each row's `_share_left`.

    Both are 0 on rows that are not used, or whose action has too few.
    """
    residuals, compared = np.zeros_like(columns), np.zeros(len(columns))
    for some in (used & (rows.group == group) for group in np.unique(rows.group)):
        if _has_enough_rows(present := np.hstack([rows.present[some], rows.action[some]])):
            residuals[some], compared[some] = (
                _unexplained(present, columns[some]),
                _share_left(present),
            )
    return residuals, compared


def _share_left(present: FloatArray) -> float:
    """Return the share of the degrees of freedom that a regression on these inputs leaves."""
    return float(1 - present.any(axis=0).sum() / len(present))


def _unexplained(present: FloatArray, columns: FloatArray) -> FloatArray:
    """Return the columns' residuals, or 0 for a column that is all but a function of the present."""
    residuals = _residuals(present, columns - columns.mean(axis=0))
    return np.asarray(residuals * (residuals.var(axis=0) > EXPLAINED * columns.var(axis=0) + 1e-12))


def _fitted(inputs: FloatArray, outputs: FloatArray) -> FloatArray:
    """Return the fitted values, rounded. Their last digits follow the outputs, and would break ties."""
    return np.asarray((outputs - _residuals(inputs, outputs)).round(9))


def _residuals(inputs: FloatArray, outputs: FloatArray) -> FloatArray:
    gram = inputs.T @ inputs + 1e-3 * np.eye(inputs.shape[1])
    return np.asarray(outputs - inputs @ np.linalg.solve(gram, inputs.T @ outputs))
