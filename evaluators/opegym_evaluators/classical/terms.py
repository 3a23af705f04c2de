"""One part's sums for a weighted estimate.

A compiled loop serves the usual case: recorded propensities, tables, and weights that fit in
plain numbers. Logarithms serve all the rest, and the tests hold the two equal.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from opegym_core.arrays import FloatArray, ratio, totals
from opegym_core.data import spaces
from opegym_evaluators import compiled
from opegym_evaluators.classical.baseline import Baseline, GivenQ
from opegym_evaluators.classical.weighing import weigh
from opegym_evaluators.classical.weights import LARGEST_LOG_WEIGHT, plain_weights, running_sum
from opegym_evaluators.compiled import fixed, index
from opegym_evaluators.merging import TERMS, Means, Peak, share
from opegym_evaluators.question import Question

_NEGLIGIBLE_DISCOUNT = 0.01


class Scheme(NamedTuple):
    source: str  # Of the propensities.
    whole_episodes: bool  # Whether the last weight applies to the whole return.
    baseline: Baseline | None


@dataclass(frozen=True)
class Scales:
    """By step: a row counts as w / exp(`log_total`) · (payoff − `mean`)."""

    log_total: FloatArray
    mean: FloatArray

    def log_tails(self, discount: FloatArray) -> list[FloatArray]:
        """After its end an episode falls short of each later mean, by w · Σ γ^t mean_t / total_t.

        Return the logarithms of that sum's positive and negative parts, by the episode's last step.
        """
        tails = []
        for paid in (discount * self.mean, -discount * self.mean):
            terms, some = np.full(len(paid) + 1, -np.inf), paid > 0
            terms[:-1][some] = np.log(paid[some]) - self.log_total[some]
            tails.append(np.logaddexp.accumulate(terms[::-1])[::-1][1:])
        return tails


class Terms(NamedTuple):
    """Folded sums over finished episodes. A deciding weight is the last that the discount leaves a say."""

    scaled: FloatArray
    first_values: FloatArray
    members: FloatArray
    deciding: FloatArray
    largest_logs: Peak
    moments: Means  # Its log-weights are those of Σw and Σw².
    downstream: FloatArray | None  # By entry of `visits`, for counted propensities.


def step_means(part: Question, scheme: Scheme) -> tuple[Means, Means]:
    """Return the weighted payoffs by step, and the weighted returns by the step that ends them."""
    log, steps = part.log, part.evidence.longest
    sums = np.zeros((steps, 3))
    if (tables := _tables(part, scheme)) and compiled.sum_weights(*tables, sums):
        weight, paid, ending = sums.T
        return Means(_log(weight), ratio(paid, weight)), Means(_log(ending), np.zeros(steps))
    logs, payoff = weigh(part, scheme.source), _payoffs(part, scheme)[0]
    ended = Means.of(log.lengths - 1, logs[log.last_rows], _returns(part, payoff), steps)
    return Means.of(log.step, logs, payoff, steps), ended


def episode_terms(part: Question, scheme: Scheme, scales: Scales) -> Terms:
    gamma, evidence = part.gamma, part.evidence
    discount, deciding_step = (
        gamma ** np.arange(evidence.longest, dtype=np.float64),
        evidence.longest,
    )
    if gamma < 1:
        deciding_step = int(math.log(_NEGLIGIBLE_DISCOUNT) / math.log(gamma)) if gamma else 0
    tails = scales.log_tails(discount)
    terms = np.zeros((min(evidence.episodes, TERMS), 6))
    if tables := _tables(part, scheme):
        scale = discount * plain_weights(-scales.log_total)
        by_step = np.column_stack(
            [scale, scales.mean, plain_weights(tails[0]) - plain_weights(tails[1])]
        )
        if compiled.weigh_episodes(
            *tables, by_step, deciding_step, evidence.first_episode % TERMS, terms
        ):
            scaled, first, members, deciding, squares, largest = terms.T
            moments = Means(_log(np.array([deciding.sum(), squares.sum()])), np.zeros(2))
            return Terms(scaled, first, members, deciding, Peak(_log(largest)), moments, None)

    log, logs, (payoff, first) = part.log, weigh(part, scheme.source), _payoffs(part, scheme)
    last = logs[log.last_rows]
    if scheme.whole_episodes:
        rows = np.zeros(log.steps)
        rows[log.last_rows] = _shares(last, scales.log_total[0]) * (
            _returns(part, payoff) - scales.mean[0]
        )
    else:
        rows = _shares(logs, scales.log_total[log.step]) * (payoff - scales.mean[log.step])
        rows *= discount[log.step]
        rows[log.last_rows] -= np.exp(last + tails[0][log.lengths - 1]) - np.exp(
            last + tails[1][log.lengths - 1]
        )
    by_episode, downstream = np.add.reduceat(rows, log.first_rows), None
    if scheme.source == "counted":
        later = by_episode[log.episode] - running_sum(log, rows) + rows
        downstream = totals(evidence.visit, later, len(evidence.visits.rows))
    deciding = logs[np.minimum(log.last_rows, log.first_rows + deciding_step)]
    largest = np.full(len(terms), -np.inf)
    np.maximum.at(largest, evidence.episode[log.first_rows] % TERMS, deciding)
    powers = np.concatenate([deciding, 2 * deciding])
    moments = Means.of(np.arange(2).repeat(len(log)), powers, np.zeros(len(powers)), 2)
    sums = (by_episode, first * log.finished, log.finished, plain_weights(deciding))
    scaled, first, members, weights = map(evidence.folded, sums)
    return Terms(scaled, first, members, weights, Peak(largest), moments, downstream)


def _shares(logs: FloatArray, log_total: FloatArray) -> FloatArray:
    return share(np.minimum(logs, log_total + LARGEST_LOG_WEIGHT), log_total)


def _log(values: FloatArray) -> FloatArray:
    return np.asarray(np.log(values, out=np.full(len(values), -np.inf), where=values > 0))


def _returns(part: Question, payoff: FloatArray) -> FloatArray:
    discounted = payoff if part.gamma == 1 else payoff * part.gamma**part.log.step
    return np.add.reduceat(discounted, part.log.first_rows)


def _payoffs(part: Question, scheme: Scheme) -> tuple[FloatArray, FloatArray]:
    """Return each row's reward or residual, and each episode's first value."""
    log = part.log
    if scheme.baseline is None:
        return log.reward, np.zeros(len(log))
    q, v = part.once("baseline on rows", scheme.baseline)
    following = np.roll(v, -1)
    following[log.last_rows] = 0
    return log.reward - q + part.gamma * following, v[log.first_rows]


def _tables(part: Question, scheme: Scheme) -> tuple[Any, ...]:
    """Return the compiled loops' first arguments, or nothing if they do not apply."""
    log, baseline = part.log, scheme.baseline
    if scheme.source != "recorded" or scheme.whole_episodes or part.options.clip is not None:
        return ()
    if (lookup := part.target.lookup) is None:
        return ()
    (target, place), q, v = lookup, np.zeros((0, 0, 0)), np.zeros((0, 0))
    if isinstance(baseline, GivenQ) and target.shape[1:] == baseline.table.shape[1:]:
        steps = max(min(len(x), part.evidence.longest) for x in (baseline.table, target))
        q, v = baseline.table, (baseline.table[:steps] * target[:steps]).sum(axis=2)
    elif baseline is not None:
        return ()
    episodes = (fixed(log.lengths, np.int64), fixed(log.finished, bool))
    cells = (index(place), index(spaces.to_index(log.info.action_space, log.action)))
    return (
        *episodes,
        *cells,
        *map(fixed, (log.reward, log.propensity, target, q, v)),
        float(part.gamma),
    )
