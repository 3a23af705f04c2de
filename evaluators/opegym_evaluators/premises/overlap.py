"""Does the log cover the target? What the weights say, and what the unseen ones would have been."""

import math
from collections.abc import Iterator

import numpy as np

from opegym_core.arrays import FloatArray, ratio, totals, vecdot
from opegym_core.data import spaces
from opegym_core.errors import NotApplicableError
from opegym_core.policies.base import Policy
from opegym_evaluators.data import Batch, Estimand, cached, margin, mean_and_influence
from opegym_evaluators.nuisance.censoring import fit_censoring
from opegym_evaluators.nuisance.fitted_logger import Fitted, rough_probabilities
from opegym_evaluators.nuisance.propensities import (
    Counted,
    Propensities,
    Recorded,
    fit_propensities,
)
from opegym_evaluators.nuisance.support import (
    MOST_UNCOVERED,
    share_beyond_logged_doses,
    uncovered_share,
    untried_share,
)
from opegym_evaluators.nuisance.td_sums import (
    Normaliser,
    Scheme,
    Terms,
    deciding_step,
    weighted_terms,
)
from opegym_evaluators.nuisance.weights import (
    log_importance,
    log_weights,
    plain_weights,
    weight_on_arrival,
)
from opegym_evaluators.premises.gaps import Gaps, find_gaps
from opegym_evaluators.premises.independence import LEAST_SAMPLE_SIZE, check_unit_count
from opegym_evaluators.results import (
    BiasBound,
    Finding,
    Interval,
    Score,
    WeightSummary,
    around,
    passed,
    tested,
)

_HEAVY_TAIL, _SAMPLE_SIZE_FOR_HEAVY_TAIL = 0.7, 120
_MEAN_WEIGHT_LEVEL = 0.999
_NEGLIGIBLE_SHARE = 0.005
_OFTEN = 30  # An action that is taken this many times is not one whose weights could be missing.
_MOST_FITTED_ACTIONS = 30


def overlap(estimand: Estimand, score: Score) -> Iterator[Finding]:
    """Yield the checks that the logger often does what the target would. A clip hides nothing."""
    propensities, clip = fit_propensities(estimand), estimand.options.clip
    used = score.weights or weight_summary(estimand, clip)
    yield from _sample_size(used, estimand.data.whole.analysed_episodes)
    if estimand.data.clusters.declared is not None:
        yield check_unit_count(used.effective_units)
    yield check_improbable_actions(estimand, score, propensities, used)
    data = estimand.data
    if data.info.from_table and data.info.action_space.counts is None:
        yield _check_range_of_doses(estimand)
    unclipped = used
    if clip is not None and _clips_rows(estimand, propensities):
        unclipped = weight_summary(estimand, None)
    gap = 1 - unclipped.mean
    off = abs(gap) > margin(unclipped.mean_influence, _MEAN_WEIGHT_LEVEL) + 1e-6
    # With counted propensities, what the untried actions take from the weights is no accident.
    if isinstance(propensities, Counted) and not off:
        gap = untried_share(estimand, propensities)
        off = gap > 0
    share = uncovered_share(estimand, propensities) if off and gap > 0 else 0.0
    if share > MOST_UNCOVERED:
        lasting, bound = share * estimand.returns.possible.width, _bound(estimand, propensities)
        yield no_overlap(estimand, share, bound, lasting, find_gaps(estimand))
        return
    lost = max(gap * off, (1 - used.mean) * (unclipped is not used), 0)
    gaps = find_gaps(estimand) if lost and clip is None else Gaps()
    bias = lost * estimand.returns.possible.width
    yield tested(
        "mean-weight",
        unclipped.mean,
        fails=off and abs(gap) > MOST_UNCOVERED,
        notable=off,
        message=f"The weights are off their total by {abs(gap):.1%}: the log misses some of what "
        "the target does, or the propensities are wrong. Check them, and explore more.",
        bias_bound=BiasBound(bias, bias),
        assumes=estimand.returns.assumes if lost else (),
        lasting=gaps.lasting_share,
        gaps=gaps.largest,
    )


def _terms(estimand: Estimand, scheme: Scheme) -> Terms:
    zeros = np.zeros(estimand.data.longest)
    return weighted_terms(estimand, scheme, Normaliser(zeros, zeros))


def weight_summary(estimand: Estimand, clip: float | None) -> WeightSummary:
    """Return the summary of the whole log's weights."""
    data, options = estimand.data, estimand.options
    censoring = fit_censoring(data, options) if data.is_censored else None
    terms: Terms = estimand.sum(_terms, Scheme(fit_propensities(estimand), censoring, clip=clip))
    return terms.weight_summary()


def _check_range_of_doses(estimand: Estimand) -> Finding:
    share, returns = share_beyond_logged_doses(estimand), estimand.returns
    bias = share * returns.possible.width * (share > _NEGLIGIBLE_SHARE)
    return tested(
        "extrapolation",
        share,
        fails=share > MOST_UNCOVERED,
        notable=bias > 0,
        message=f"In {share:.1%} of its episodes the target gives a dose outside the logged range, "
        "whose outcome the log cannot show. Keep the target within that range.",
        bias_bound=BiasBound(bias, bias),
        assumes=returns.assumes if bias else (),
    )


def weights_fail(estimand: Estimand) -> bool:
    """Return whether the target has no weights, or ones that too few episodes carry."""
    try:
        weights = _terms(estimand, Scheme(fit_propensities(estimand))).weight_summary()
    except NotApplicableError:
        return True
    findings = _sample_size(weights, estimand.data.analysed_episodes)
    return any(finding.outcome == "failed" for finding in findings)


def possible_actions(estimand: Estimand, score: Score) -> Iterator[Finding]:
    """Yield the check that π / μ averages 1, as it does if the target's actions were always possible."""
    data, log = estimand.data, estimand.log
    assert log.propensity is not None
    sums = (data.discounted_sums(estimand.target.taken / log.propensity, 1), log.lengths)
    mean, influence = mean_and_influence(*(data.clusters.sums(data.weights * x) for x in sums))
    off = abs(1 - mean) > max(margin(influence, _MEAN_WEIGHT_LEVEL), MOST_UNCOVERED)
    yield tested(
        "mean-weight",
        mean,
        fails=off,
        message=f"A step's weight averages {mean:.2f}, not 1: what the logger saw sometimes ruled "
        "out the target's action, or the propensities are wrong. Check them, and explore more.",
    )


def no_overlap(
    estimand: Estimand, share: float, bound: Interval, lasting: float, gaps: Gaps
) -> Finding:
    return tested(
        "no-overlap",
        share,
        fails=True,
        message=f"In {share:.0%} of its episodes the target takes an action that the logger never takes "
        "there, so the log gives only a bound. Let the logger try those actions.",
        assumes=estimand.returns.assumes,
        diagnostics={"uncovered_share": share},
        bound=bound,
        lasting=lasting,
        gaps=gaps.largest,
    )


def _sample_size(weights: WeightSummary, episodes: int) -> Iterator[Finding]:
    size, tail = weights.effective_sample_size, weights.tail_index
    needed = episodes * (4 * LEAST_SAMPLE_SIZE / max(size, 1) - 1)
    yield tested(
        "low-sample-size",
        size,
        fails=size < LEAST_SAMPLE_SIZE,
        message=f"The weights leave an effective sample size of {size:.1f} from {episodes:,} episodes. "
        f"Log with a policy nearer the target, or collect at least {float(f'{needed:.1g}'):,.0f} "
        "more episodes.",
        diagnostics={
            "effective_sample_size": size,
            "mean_weight": weights.mean,
            "largest_weight": weights.largest,
            "weight_tail_index": tail,
        },
    )
    if size >= LEAST_SAMPLE_SIZE:
        yield tested(
            "heavy-tailed-weights",
            tail,
            fails=tail > _HEAVY_TAIL and size < min(_SAMPLE_SIZE_FOR_HEAVY_TAIL, episodes / 4),
            message=f"The weights have a heavy tail (index {tail:.2f}), so the episodes that matter most "
            "may be missing. Log with a policy nearer the target.",
        )


def _clips_rows(estimand: Estimand, propensities: Propensities) -> bool:
    """Return whether the clip may bite. It may outside a subsample, although it does not in one."""
    data = estimand.data
    clipped = log_importance(estimand, propensities) > math.log(estimand.options.clip or math.inf)
    counted = data.analysis_weights[data.log.episode] > 0
    return data.is_partial or bool((clipped & counted).any())


def _bound(estimand: Estimand, propensities: Propensities) -> Interval:
    """Return the value if episodes that the weights miss earn the least, and the most, that they can."""
    data, log, ends = estimand.data, estimand.log, []
    final = plain_weights(log_weights(estimand, propensities, None)[log.last_rows])
    returns, weights = data.discounted_sums(log.reward, estimand.gamma), data.analysis_weights
    for rest in estimand.returns.possible:
        sums = (final * (returns - rest) + weights * rest, weights)
        value, influence = mean_and_influence(*map(data.clusters.sums, sums))
        ends.append(around(value, margin(influence, estimand.options.level)))
    return Interval(ends[0].low, ends[1].high)


def check_improbable_actions(
    estimand: Estimand, score: Score, propensities: Propensities, seen: WeightSummary
) -> Finding:
    """Return the check of huge weights that never occurred, and so look like good overlap.

    Every logged row shows all that the target might do there, and not only what the logger did.
    """
    if not _may_hide_weights(estimand, propensities):
        return passed("improbable-actions", "No action is so improbable that its weights hide.")
    episodes = estimand.data.whole.analysed_episodes
    sums = _expected_weights(estimand, propensities, seen.largest)
    second_moment, beyond = sums[:, : deciding_step(estimand) + 1].max(axis=1)
    size = episodes / max(second_moment, 1)
    bias = beyond * np.ptp(estimand.data.summary.rewards) / 2
    if score.influence is not None:
        inflation = math.sqrt(max(seen.effective_sample_size / max(size, LEAST_SAMPLE_SIZE), 1))
        bias += (inflation - 1) * margin(score.influence, estimand.options.level)
    fails = size < LEAST_SAMPLE_SIZE <= seen.effective_sample_size
    return tested(
        "improbable-actions",
        size,
        fails=fails,
        message="The target often takes actions that the logger all but never does. Allowing for "
        f"the weights that those would have, about {size:.0f} episodes are left. Explore more.",
        bias_bound=BiasBound(bias, bias),
        gaps=find_gaps(estimand).largest if fails else (),
    )


def _may_hide_weights(estimand: Estimand, propensities: Propensities) -> bool:
    """Return whether an action may be improbable. Counts have only untried ones, as the mean shows."""
    whole = estimand.data.whole
    if estimand.data.info.action_space.counts is None:
        return False
    if isinstance(propensities, Recorded):
        all_but_certain = whole.analysed_episodes * (1 - whole.summary.propensities[1]) < _OFTEN
        return all_but_certain or _has_no_floor(estimand.data)
    return isinstance(propensities, Fitted)


@cached
def _has_no_floor(data: Batch) -> bool:
    """Return whether the propensities of a log with features thin out towards 0."""
    if data.discrete or (propensity := data.log.propensity) is None:
        return False
    return bool((propensity < 2 * data.summary.propensities[0]).sum() < _OFTEN)


def _expected_weights(estimand: Estimand, propensities: Propensities, largest: float) -> FloatArray:
    """Return, by step, the mean of E[W²] and of the target's mass on weights above the `largest`."""
    data, (target, logger) = estimand.data, _all_actions(estimand, propensities)
    mass = weight_on_arrival(estimand, propensities)[:, None] * target
    # No weight counts for more than the whole log.
    weights = np.minimum(ratio(mass, logger), data.whole.analysed_episodes)
    by_row = (vecdot(mass, weights), vecdot(mass, weights > 1.01 * largest))
    sums = np.array([totals(data.log.step, values, data.longest) for values in by_row])
    return sums / data.analysed_episodes


def _all_actions(estimand: Estimand, propensities: Propensities) -> tuple[FloatArray, FloatArray]:
    """Return the target's and the logger's probabilities by (row, action or class of actions)."""
    data, target = estimand.data, estimand.target
    has_rows, actions = isinstance(target.policy, Policy), data.info.action_space
    if has_rows and isinstance(propensities, Fitted):
        return target.probabilities, propensities.probabilities
    # A propensity also gives the other actions' total. If that is 0, the mean weight shows it.
    taken, chance = target.taken, propensities.on_rows(data)
    several = has_rows and 2 < spaces.size(actions) <= _MOST_FITTED_ACTIONS
    if not (several and _has_no_floor(data)):
        return np.column_stack([taken, 1 - taken]), np.column_stack([chance, 1 - chance])
    # The actions that were not taken may differ widely, so a quick model shares that total out.
    logged = (np.arange(len(chance)), spaces.to_index(actions, data.log.action))
    logger = rough_probabilities(data).copy()
    logger[logged] = 0
    logger *= ((1 - chance) / logger.sum(axis=1))[:, None]
    logger[logged] = chance
    return target.probabilities, logger
