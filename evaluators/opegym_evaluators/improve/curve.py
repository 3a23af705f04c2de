"""The gain at each size of budget, beside spending the same on rows that are drawn at random.

It is the Qini curve for several actions. The outcome model ranks each fold's rows without having
seen them, and their doubly robust scores say what they gain.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from opegym_core.arrays import FloatArray, IntArray, totals
from opegym_core.policies.learned.cap import Cap
from opegym_evaluators.data import Batch, mean_and_influence
from opegym_evaluators.improve.scores import Scores
from opegym_evaluators.inference.dependence import with_dependence
from opegym_evaluators.inference.infer import student_interval
from opegym_evaluators.options import Options
from opegym_evaluators.results import Score

_POINTS = 20


@dataclass(frozen=True)
class CurvePoint:
    """What an episode gains on spending nothing, if a `budget` is spent in full.

    Attributes
    ----------
    budget : float
        A share of the rows, or a `Budget`'s total for its number of rows.
    gain, low, high : float
        The gain if it goes to the rows that the outcome model ranks first, and its interval.
    at_random : float
        The gain if it goes to rows that are drawn at random.
    """

    budget: float
    gain: float
    low: float
    high: float
    at_random: float


class _Steps(NamedTuple):
    """Moves of a `row` to a dearer action, best first, with what each adds."""

    row: IntArray
    cost: FloatArray
    score: FloatArray
    #: The rating that it adds for each unit of cost.
    rate: FloatArray


def budget_curve(
    data: Batch,
    options: Options,
    scores: Scores,
    by_fold: Sequence[Scores],
    caps: Sequence[Cap],
    scale: float,
) -> tuple[CurvePoint, ...]:
    """Return the curve, until every row has its best paid action. `scale` is that of the scores."""
    cost = np.sum([cap.costs_on(scores.features) for cap in caps], axis=0)[:, scores.actions]
    table, weight = (scores.predicted + scores.correction) / abs(scale), scores.weight
    fold = data.clusters.folds(options.folds, options.seed)
    shuffled = np.random.default_rng(options.seed).permutation(len(weight))
    own, rotated = (
        _steps(_ratings(scores, by_fold, fold + shift) / abs(scale), cost, table, shuffled)
        for shift in (0, 1)
    )
    members = data.clusters.sums(weight)
    share = weight[own.row] / weight.sum()
    if not (most := float(share @ own.cost)):
        return ()

    def gain(steps: _Steps, spent: float) -> Score:
        each = weight[steps.row] * steps.cost / weight.sum()
        taken = np.clip((spent - np.cumsum(each) + each) / each, 0, 1)
        # The budget is fixed, so a row that takes more of it displaces the last that it reaches.
        last = steps.rate[np.count_nonzero(taken) - 1]
        net = totals(steps.row, taken * (steps.score - last * steps.cost), len(weight))
        value, influence = mean_and_influence(data.clusters.sums(weight * net), members)
        return Score(value + last * float(taken @ each), influence)

    points = [CurvePoint(0.0, 0.0, 0.0, 0.0, 0.0)]
    for part in np.arange(1, _POINTS + 1) / _POINTS:
        found, other = gain(own, part * most), gain(rotated, part * most)
        assert found.influence is not None and other.influence is not None
        moved = other.influence - found.influence
        low, high = student_interval(
            with_dependence(found, moved, found.influence, len(by_fold), False), options.level
        )
        at_random = float(part * share @ own.score)
        budget = float(part * most * caps[0].rows)
        points.append(CurvePoint(budget, found.value, low, high, at_random))
    return tuple(points)


def _ratings(scores: Scores, by_fold: Sequence[Scores], fold: IntArray) -> FloatArray:
    """Return each row's ratings by the model that left out its `fold`, counted round."""
    ratings = np.full(scores.predicted.shape, np.nan)
    for number, rater in enumerate(by_fold):
        rows = np.flatnonzero(fold % len(by_fold) == number)
        _, ours, theirs = np.intersect1d(scores.actions, rater.actions, return_indices=True)
        ratings[np.ix_(rows, ours)] = rater.smooth[np.ix_(rows, theirs)]
    closed = scores.avoided if scores.allowed is None else scores.avoided | ~scores.allowed
    return np.where(closed, np.nan, ratings)


def _steps(ratings: FloatArray, cost: FloatArray, table: FloatArray, rows: IntArray) -> _Steps:
    """Return the steps along each row's upper hull of rating against cost. NaN closes an action."""
    ratings, cost = np.nan_to_num(ratings, nan=-np.inf), np.where(np.isnan(ratings), np.inf, cost)
    rows = rows[np.isfinite(ratings[rows]).any(axis=1)]
    cheapest = cost[rows] == cost[rows].min(axis=1, keepdims=True)
    now, found = np.where(cheapest, ratings[rows], -np.inf).argmax(axis=1), list[_Steps]()
    while True:
        more = cost[rows] - cost[rows, now, None]
        rates = np.full(more.shape, -np.inf)
        lead, dearer = ratings[rows] - ratings[rows, now, None], (more > 0) & (more < np.inf)
        np.divide(lead, more, out=rates, where=dearer)
        moves = rates.max(axis=1) > (0 if found else -np.inf)  # Every row takes a first step.
        rows, was, now = rows[moves], now[moves], rates[moves].argmax(axis=1)
        dearer_by, better_by = (each[rows, now] - each[rows, was] for each in (cost, table))
        found.append(_Steps(rows, dearer_by, better_by, rates[moves].max(axis=1)))
        if not len(rows):
            break
    steps = [np.concatenate(column) for column in zip(*found, strict=True)]
    order = np.argsort(-steps[-1], kind="stable")
    return _Steps(*(column[order] for column in steps))
