"""The one formula behind the weighted, doubly robust and model estimators.

An episode scores V(o_0) + Σ_t γ^t · ratio_t · (r_t − Q(o_t, a_t) + γV(o_{t+1})). The ratio is
cumulative for the weighted methods and marginal for a model, and Q is 0 where there is no model.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from opegym_core.arrays import Array, FloatArray, IntArray, for_rows, lazily, ratio, read_only
from opegym_evaluators.data import Batch, Estimand, cached, effective_count, mean_and_influence
from opegym_evaluators.nuisance.censoring import Censoring
from opegym_evaluators.nuisance.propensities import Propensities, Recorded
from opegym_evaluators.nuisance.q_functions import GivenQ, QFunction
from opegym_evaluators.nuisance.weights import LARGEST_LOG_WEIGHT, log_weights, step_ratios
from opegym_evaluators.results import WeightSummary

_SAFE_LOG_WEIGHT = (
    230.0  # Within this and its negative, weights and their squares are plain numbers.
)
_NEGLIGIBLE_DISCOUNT = 0.01


class Scheme(NamedTuple):
    """The fitted models of a weighted estimate, and how it uses them."""

    propensities: Propensities
    censoring: Censoring | None = None
    q_function: QFunction | None = None
    clip: float | None = None
    #: Whether an episode's last weight applies to all its steps.
    whole_episodes: bool = False


class Rows(NamedTuple):
    """A batch's terms of the formula. `ratio`, `q` and `v` are by row, or else by a row's `entry`."""

    ratio: FloatArray
    reward: FloatArray
    gamma: float
    #: Whether a `ratio` is one step's, and multiplies the weight so far. If not, it is the weight.
    cumulative: bool
    #: By step: the logarithm of a factor that was taken out of the weights, to keep them finite.
    log_scale: FloatArray
    q: FloatArray | None = None
    v: FloatArray | None = None
    entry: Array | None = None


@dataclass(frozen=True)
class StepMeans:
    """By step: the logarithms of the running and the ending weight, and two weighted means."""

    log_running: FloatArray
    log_ending: FloatArray
    means: FloatArray  # Of the rewards, and of the TD residuals if there is a Q.

    def __add__(self, other: "StepMeans") -> "StepMeans":
        total = np.logaddexp(self.log_running, other.log_running)
        ours, theirs = (_share(side.log_running, total) * side.means for side in (self, other))
        return StepMeans(total, np.logaddexp(self.log_ending, other.log_ending), ours + theirs)

    def normaliser(self, residuals: bool) -> "Normaliser":
        """Return each step's total weight, in which an episode that has ended keeps its last."""
        ended = np.append(-np.inf, np.logaddexp.accumulate(self.log_ending)[:-1])
        log_total = np.logaddexp(self.log_running, ended)
        mean = self.means[1 if residuals else 0]
        return Normaliser(log_total, _share(self.log_running, log_total) * mean)


class Normaliser(NamedTuple):
    """By step: a row counts as weight / exp(`log_total`) · (residual − `mean`)."""

    log_total: FloatArray
    mean: FloatArray


@dataclass(frozen=True)
class Terms:
    """Sums by influence term. The `weights` are each episode's last that the discount leaves a say."""

    corrections: FloatArray
    first_values: FloatArray
    episodes: FloatArray
    weights: FloatArray
    squares: FloatArray
    largest: FloatArray

    def __add__(self, other: "Terms") -> "Terms":
        sums = {name: x + vars(other)[name] for name, x in vars(self).items()}
        return Terms(**sums | {"largest": np.maximum(self.largest, other.largest)})

    def weight_summary(self) -> WeightSummary:
        total, squares = float(self.weights.sum()), float(self.squares.sum())
        mean, influence = mean_and_influence(self.weights, self.episodes)
        return WeightSummary(
            effective_sample_size=total / squares * total if squares else 0.0,
            mean=mean,
            mean_influence=influence,
            largest=float(self.largest.max()),
            tail_index=_tail_index(self.largest),
            effective_units=effective_count(self.weights),
        )


def deciding_step(estimand: Estimand) -> int:
    """Return the last step that the discount leaves a say. Its weight stands for the episode."""
    if estimand.gamma == 1:
        return estimand.data.longest
    return int(math.log(_NEGLIGIBLE_DISCOUNT) / math.log(estimand.gamma)) if estimand.gamma else 0


@cached
def weighted_rows(estimand: Estimand, scheme: Scheme) -> Rows:
    """Return the formula's terms under cumulative ratios."""
    log, steps, gamma = estimand.log, estimand.data.longest, estimand.gamma
    ratios, q, v, entry = _by_pair(estimand, scheme) or _by_row(estimand, scheme)
    positive = ratios[ratios > 0]
    fastest = max(math.log(positive.max(initial=1)), -math.log(positive.min(initial=1)))
    if entry is not None and steps * fastest >= _SAFE_LOG_WEIGHT:
        ratios, q, v, entry = _by_row(estimand, scheme)
    if steps * fastest < _SAFE_LOG_WEIGHT and scheme.clip is None and not scheme.whole_episodes:
        return Rows(ratios, log.reward, gamma, True, np.zeros(steps), q, v, entry)
    logs = log_weights(estimand, scheme.propensities, scheme.clip, scheme.censoring)
    if scheme.whole_episodes:
        logs = logs[log.last_rows][log.episode]
    log_scale = np.full(steps, -np.inf)
    np.maximum.at(log_scale, log.step, logs)
    return Rows(_share(logs, log_scale[log.step]), log.reward, gamma, False, log_scale, q, v)


_Columns = tuple[FloatArray, FloatArray | None, FloatArray | None, Array | None]


def _by_row(estimand: Estimand, scheme: Scheme) -> _Columns:
    q, v = (None, None) if scheme.q_function is None else scheme.q_function.on_rows(estimand)
    return step_ratios(estimand, scheme.propensities, scheme.censoring), q, v, None


def _by_pair(estimand: Estimand, scheme: Scheme) -> _Columns | None:
    """Return the ratio, Q and V as tables, if the logger, the target and Q are each one table."""
    plain = scheme._replace(q_function=None) == Scheme(Recorded())
    if not plain or (pairs := estimand.data.pairs) is None or estimand.target.lookup is None:
        return None
    target, shape = estimand.target.lookup.table, pairs.propensities.shape
    if target.shape not in ((1, *shape), (1, 1, shape[1])):
        return None
    with np.errstate(over="ignore"):
        ratios = ratio(target[0], pairs.propensities).ravel()
    if scheme.q_function is None:
        return ratios, None, None, pairs.of_rows
    if not isinstance(scheme.q_function, GivenQ) or len(q := scheme.q_function.table) > 1:
        return None
    return ratios, q.ravel(), (q[0] * target[0]).sum(axis=1).repeat(shape[1]), pairs.of_rows


def step_means(estimand: Estimand, scheme: Scheme) -> StepMeans:
    """Return a batch's weighted means by step."""
    rows, by_step = weighted_rows(estimand, scheme), np.zeros((4, estimand.data.longest))
    _run(estimand.data, rows, estimand.data.analysis_weights, by_step=by_step)
    with np.errstate(divide="ignore"):
        log_running, log_ending = np.log(by_step[:2]) + rows.log_scale
    return StepMeans(log_running, log_ending, ratio(by_step[2:], by_step[0]))


def weighted_terms(
    estimand: Estimand, scheme: Scheme, normaliser: Normaliser, by_row: FloatArray | None = None
) -> Terms:
    """Return a batch's sums of Σ γ^t · w_t / total_t · (residual_t − mean_t).

    Each row's own part of that goes into `by_row`, if it is given.
    """
    data, rows, (log_total, mean) = estimand.data, weighted_rows(estimand, scheme), normaliser
    discount = estimand.gamma ** np.arange(data.longest, dtype=np.float64)
    # After its end, an episode falls short of each later mean by w · Σ γ^t mean_t / total_t.
    tail = np.zeros(data.longest)
    for sign in (1, -1):
        logs, some = np.full(data.longest + 1, -np.inf), sign * discount * mean > 0
        logs[:-1][some] = np.log(sign * (discount * mean)[some]) - log_total[some]
        tail += sign * _share(np.logaddexp.accumulate(logs[::-1])[::-1][1:] + rows.log_scale, 0.0)
    scale = discount * _share(rows.log_scale, log_total)
    factors = np.array([scale, mean, tail, _share(rows.log_scale, 0.0)])
    return _terms(data, rows, data.analysis_weights, factors, deciding_step(estimand), by_row)


def marginal_terms(
    batch: Batch, marginal_ratio: FloatArray, residual: FloatArray, first_values: FloatArray
) -> FloatArray:
    """Return V(o_0) + Σ ratio · residual by influence term, for ratios that hold the discount."""
    factors = np.outer([1.0, 0.0, 0.0, 1.0], np.ones(batch.longest))
    rows = Rows(marginal_ratio, residual, 1.0, False, np.zeros(batch.longest))
    corrections = _terms(batch, rows, batch.weights, factors, 0, None).corrections
    return corrections + batch.clusters.sums(batch.weights * first_values)


def _terms(
    batch: Batch,
    rows: Rows,
    weight: FloatArray,
    factors: FloatArray,
    deciding: int,
    by_row: FloatArray | None,
) -> Terms:
    by_term = np.zeros((6, batch.clusters.term_count))
    _run(batch, rows, weight, factors=factors, deciding=deciding, by_term=by_term, by_row=by_row)
    return Terms(*by_term)


def _run(
    batch: Batch,
    rows: Rows,
    weight: FloatArray,
    *,
    by_step: FloatArray | None = None,
    factors: FloatArray | None = None,
    deciding: int = 0,
    by_term: FloatArray | None = None,
    by_row: FloatArray | None = None,
) -> None:
    q, v = (None if x is None else read_only(x) for x in (rows.q, rows.v))
    episodes = read_only(batch.log.lengths, np.int64), read_only(weight), batch.clusters.term
    columns = rows.entry, read_only(rows.ratio), read_only(rows.reward), q, v
    settings = None if rows.cumulative else True, float(rows.gamma), factors, deciding
    loop: Callable[..., None] = for_rows(_sum_rows, batch.steps)
    with np.errstate(all="ignore"):
        loop(*episodes, *columns, *settings, by_step, by_term, by_row)


@lazily(nogil=True)
def _sum_rows(
    lengths: IntArray,
    weight: FloatArray,
    term: Array,
    entry: Array | None,
    ratio: FloatArray,
    reward: FloatArray,
    q: FloatArray | None,
    v: FloatArray | None,
    given: bool | None,
    gamma: float,
    factors: FloatArray | None,
    deciding: int,
    by_step: FloatArray | None,
    by_term: FloatArray | None,
    by_row: FloatArray | None,
) -> None:
    """Add the rows to each of the last three arrays that is given. Numba drops the other branches.

    The ratios multiply up, unless the weights are `given`. `factors` has, by step:
    a row's scale and mean, an ended episode's tail, and a weight's scale.
    """
    end = 0
    for episode in range(len(lengths)):
        first, length = end, lengths[episode]
        end += length
        w, total, decided, first_value = weight[episode], 0.0, 0.0, 0.0
        for step in range(length):
            row = max(first + step, 0)  # Then Numba need not test for a negative index.
            here = row if entry is None else entry[row]
            w = ratio[here] if given is not None else w * ratio[here]
            residual = paid = reward[row]
            if q is not None and v is not None:
                residual -= q[here]
                if step == 0:
                    first_value = v[here]
                if row + 1 < end:
                    residual += gamma * v[row + 1 if entry is None else entry[row + 1]]
            if by_step is not None:
                by_step[0, step] += w
                by_step[2, step] += w * paid
                if q is not None:
                    by_step[3, step] += w * residual
            if factors is not None:
                part = w * factors[0, step] * (residual - factors[1, step])
                total += part
                if step <= deciding:
                    decided = w
                if by_row is not None:
                    by_row[row] = part
        if by_step is not None:
            by_step[1, length - 1] += w
        if factors is not None and by_term is not None:
            decided *= factors[3, min(length - 1, deciding)]
            tail, at = w * factors[2, length - 1], term[episode]
            by_term[0, at] += total - tail
            by_term[1, at] += weight[episode] * first_value
            by_term[2, at] += weight[episode]
            by_term[3, at] += decided
            by_term[4, at] += decided * decided
            by_term[5, at] = max(by_term[5, at], decided)
            if by_row is not None:
                by_row[end - 1] -= tail


def _share(logs: Array, log_total: Array | float) -> FloatArray:
    """Return exp(logs − log_total), kept finite, and 0 where both weights are 0."""
    excess = logs - np.where(np.isfinite(log_total), log_total, 0)
    return np.asarray(np.exp(np.minimum(excess, LARGEST_LOG_WEIGHT)))


def _tail_index(weights: FloatArray) -> float:
    """Return Hill's estimate for the largest weights. Above 0.5 their variance looks infinite."""
    positive = weights[weights > 0]
    top = int(min(len(positive) / 5, 3 * math.sqrt(len(positive))))
    if top < 5:
        return 0.0
    largest = np.log(np.sort(np.partition(positive, -top - 1)[-top - 1 :]))
    # Weights that crowd under a ceiling have no tail, however widely the lesser ones spread. In a
    # real tail, the ten largest alone give under half the index only 3% of the time.
    wide, tip = (float(part[1:].mean() - part[0]) for part in (largest, largest[-11:]))
    return min(wide, 2 * tip)
