"""One part's sums for a weighted estimate.

A compiled loop serves the usual large log: recorded propensities, tables, and weights that fit in
plain numbers. Logarithms serve all the rest, and the tests hold the two equal.
"""

from typing import NamedTuple

import numpy as np

from opegym_core import compiling
from opegym_core.arrays import FloatArray, ratio, totals
from opegym_evaluators.data import Estimand, Means, Peak, cached, discounted_sums, entries, share
from opegym_evaluators.data.clusters import Clusters
from opegym_evaluators.estimators.weighted_loops import (
    Tables,
    sum_by_slot,
    sum_by_step,
    sum_single_steps,
)
from opegym_evaluators.estimators.weighted_tables import tables_for
from opegym_evaluators.nuisance.propensities import Counted, Propensities, Recorded
from opegym_evaluators.nuisance.q_functions import QFunction
from opegym_evaluators.nuisance.weights import (
    LARGEST_LOG_WEIGHT,
    WeightSums,
    deciding_step,
    log_weights,
    logarithm,
    plain_weights,
    running_sum,
    weight_sums,
)


class Scheme(NamedTuple):
    propensities: Propensities
    whole_episodes: bool  # Whether the last weight applies to the whole return.
    q_function: QFunction | None


class Scales(NamedTuple):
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
    """Sums over the sample's members, by influence term."""

    scaled: FloatArray
    first_values: FloatArray
    weights: WeightSums
    #: For counted propensities, by entry of their visits: the sum of all that its weight scales.
    downstream: FloatArray | None = None


def step_means(part: Estimand, scheme: Scheme) -> tuple[Means, Means]:
    """Return the weighted payoffs by step, and the weighted returns by the step that ends them."""
    log, steps = part.log, part.data.summary.longest
    if (sums := _compiled_steps(part, scheme)) is not None:
        weight, paid, ending = sums
        return Means(logarithm(weight), ratio(paid, weight)), Means(
            logarithm(ending), np.zeros(steps)
        )
    logs = log_weights(part, scheme.propensities, part.options.clip)
    payoff = _payoffs(part, scheme.q_function)[0]
    ended = Means.of(
        log.lengths - 1, logs[log.last_rows], discounted_sums(log, payoff, part.gamma), steps
    )
    return Means.of(log.step, logs, payoff, steps), ended


def episode_terms(part: Estimand, scheme: Scheme, scales: Scales) -> Terms:
    """Return each episode's Σ γ^t · w_t / total_t · (payoff_t − mean_t), summed into terms."""
    log, units, propensities = part.log, part.data.clusters, scheme.propensities
    discount = part.gamma ** np.arange(part.data.summary.longest, dtype=np.float64)
    if (compiled := _compiled_terms(part, scheme, scales, discount)) is not None:
        return compiled
    logs = log_weights(part, propensities, part.options.clip)
    (payoff, first_values), last = _payoffs(part, scheme.q_function), logs[log.last_rows]
    if scheme.whole_episodes:
        rows, excess = (
            np.zeros(log.steps),
            discounted_sums(log, payoff, part.gamma) - scales.mean[0],
        )
        rows[log.last_rows] = _shares(last, scales.log_total[0]) * excess
    else:
        excess = payoff - scales.mean[log.step]
        rows = discount[log.step] * _shares(logs, scales.log_total[log.step]) * excess
        positive, negative = (tail[log.lengths - 1] for tail in scales.log_tails(discount))
        rows[log.last_rows] -= np.exp(last + positive) - np.exp(last + negative)
    by_episode, downstream = np.add.reduceat(rows, log.first_rows), None
    if isinstance(propensities, Counted):
        from_here_on = by_episode[log.episode] - running_sum(log, rows) + rows
        entry = entries(part.data, propensities.visits)
        downstream = totals(entry, from_here_on, len(propensities.counts))
    weights = weight_sums(part, propensities, part.options.clip)
    first_values = units.sums(first_values * part.data.analysis_weights)
    return Terms(units.sums(by_episode), first_values, weights, downstream)


def _compiled_steps(part: Estimand, scheme: Scheme) -> FloatArray | None:
    if not (tables := _tables(part, scheme)):
        return None
    if (steps := part.data.summary.longest) > 1:
        return sum_by_step(tables, steps)
    if (sums := _single_steps(part, scheme)) is None:
        return None
    paid, weight = sums[0].sum(), sums[3].sum()
    return np.array([[weight], [paid], [weight]])


def _compiled_terms(
    part: Estimand, scheme: Scheme, scales: Scales, discount: FloatArray
) -> Terms | None:
    if not (tables := _tables(part, scheme)):
        return None
    positive, negative = map(plain_weights, scales.log_tails(discount))
    scale = discount * plain_weights(-scales.log_total)
    if len(discount) > 1:
        by_step = np.array([scale, scales.mean, positive - negative])
        sums = sum_by_slot(tables, by_step, deciding_step(part), _slots(part))
    else:
        sums = _single_steps(part, scheme)
    if sums is None:
        return None
    scaled, first_values, members, weights, largest = _by_term(part.data.clusters, sums[:5])
    if len(discount) == 1:
        scaled = scale * (scaled - scales.mean * weights)
    moments = Means(logarithm(np.array([weights.sum(), sums[5].sum()])), np.zeros(2))
    return Terms(
        scaled, first_values, WeightSums(members, weights, Peak(logarithm(largest)), moments)
    )


@cached
def _single_steps(part: Estimand, scheme: Scheme) -> FloatArray | None:
    """With one step, the mean and the scale can be applied afterwards, so one pass serves both."""
    tables = _tables(part, scheme)
    return sum_single_steps(tables, _slots(part)) if tables else None


def _slots(part: Estimand) -> int:
    units = part.data.clusters
    return units.term_count if units.declared is None else len(part.log)


def _by_term(units: Clusters, by_slot: FloatArray) -> FloatArray:
    """Gather slots into influence terms. The last row is a maximum, and the others are sums."""
    if units.declared is None:  # Episodes take the terms in turn, as they do the slots.
        return np.roll(by_slot, units.first, axis=1) if units.first else by_slot
    largest = np.zeros(units.term_count)
    np.maximum.at(largest, units.term, by_slot[-1])
    return np.array([*map(units.sums, by_slot[:-1]), largest])


def _shares(logs: FloatArray, log_total: FloatArray) -> FloatArray:
    return share(np.minimum(logs, log_total + LARGEST_LOG_WEIGHT), log_total)


@cached
def _payoffs(part: Estimand, q_function: QFunction | None) -> tuple[FloatArray, FloatArray]:
    """Return each row's reward or residual, and each episode's first value."""
    log = part.log
    if q_function is None:
        return log.reward, np.zeros(len(log))
    q, v = q_function.on_rows(part)
    following = np.roll(v, -1)
    following[log.last_rows] = 0
    return log.reward - q + part.gamma * following, v[log.first_rows]


@cached
def _tables(part: Estimand, scheme: Scheme) -> Tables | None:
    """Return what the compiled loops read, or None if they do not apply."""
    plain = isinstance(scheme.propensities, Recorded) and part.options.clip is None
    plain = plain and not (part.data.is_weighted or part.data.is_censored)
    if not plain or scheme.whole_episodes or part.data.steps < compiling.MANY_ROWS:
        return None
    return tables_for(part, scheme.q_function)
