"""Does the log cover the target? What the weights say, and what the unseen ones would have been."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from opegym_core.arrays import FloatArray, ratio, totals
from opegym_core.data import spaces
from opegym_core.errors import NotApplicableError
from opegym_core.policies.base import Policy
from opegym_evaluators.data import STRICT, Batch, Estimand, cached, margin, mean_and_influence
from opegym_evaluators.data.shifted import Shifted
from opegym_evaluators.nuisance.censoring import fit_censoring
from opegym_evaluators.nuisance.fitted_logger import Fitted, rough_probabilities
from opegym_evaluators.nuisance.propensities import (
    Propensities,
    Recorded,
    fit_propensities,
)
from opegym_evaluators.nuisance.shifted_logger import shifted_chances
from opegym_evaluators.nuisance.support import (
    MOST_UNCOVERED,
    Uncovered,
    avoided_share,
    uncovered,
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
    tested,
)

_HEAVY_TAIL, _SAMPLE_SIZE_FOR_HEAVY_TAIL = 0.7, 120
_OFTEN = 30  # An action that is taken this many times is not one whose weights could be missing.
_MOST_FITTED_ACTIONS = 30
# No model of the logger is exact, and enough rows would show its error as a lack of overlap.
_MISFIT = 0.02


def check_coverage(
    estimand: Estimand,
    missed: Uncovered,
    bias_bound: BiasBound | None = None,
    *,
    most: float = MOST_UNCOVERED,
    gaps: Gaps | None = None,
    bound: tuple[Interval, float] | None = None,
    **effects: Any,
) -> Finding:
    """Return the finding for the share of the target's episodes that the log does not show.

    The interval makes room for them: by the `bias_bound`, or else for any possible return. The check
    fails if they are over the `most`, or if a rule keeps them from the log and no declared range
    says what they could earn. A `bound`, with the width that would last, takes the value's place.
    """
    (share, ruled_out), returns = missed, estimand.returns
    # A share so small that the target's own log might lack it is like any other rare outcome.
    least = min(-math.log(STRICT) / estimand.data.whole.episodes, MOST_UNCOVERED)
    unbounded = not returns.is_declared and ruled_out > least
    if bias_bound is None:
        bias_bound = BiasBound(1, 1).times(share * returns.possible.width)
    amount, habit = (ruled_out, "logger never takes") if unbounded else (share, "log never shows")
    percent = float(f"{100 * min(amount, 1):.2g}")
    message = f"In {percent:g}% of its episodes the target takes an action that the {habit} there. "
    if percent == 100 and estimand.data.longest > 1 and not (gaps and gaps.largest):
        message = "No logged episode follows the target throughout, as weights need. "
    if unbounded:
        message += (
            "Nothing bounds what that earns: declare reward_range=, or let the logger try it."
        )
    elif bound is not None:
        message += "So the log gives only a bound. Let the logger try those actions."
    else:
        message += "The interval allows for that; explore more to narrow it."
    lasting = gaps.lasting_share if gaps and gaps.largest else ruled_out / (share or 1)
    if bound is not None:
        effects["bound"], lasting = bound
        effects["diagnostics"] = {"uncovered_share": share}
        if unbounded:
            message += f" If rewards stay in the logged range, the value lies in {bound[0]}."
            effects["bound"] = Interval(-math.inf, math.inf)
    return tested(
        "no-overlap",
        share,
        fails=share > most or unbounded or bound is not None,
        notable=share > 0,
        message=message,
        assumes=returns.assumes if any(bias_bound) and not (unbounded and bound) else (),
        bias_bound=bias_bound,
        lasting=lasting,
        gaps=gaps.largest if gaps else (),
        **effects,
    )


def overlap(estimand: Estimand, score: Score) -> Iterator[Finding]:
    """Yield the checks that the logger often does what the target would. A clip hides nothing."""
    propensities, clip = fit_propensities(estimand), estimand.options.clip
    used = unclipped = score.weights or weight_summary(estimand, clip)
    yield _check_expected_weights(estimand, score, propensities, used)
    if estimand.data.clusters.declared is not None:
        yield check_unit_count(used.effective_units)
    if clip is not None and _clips_rows(estimand, propensities):
        unclipped = weight_summary(estimand, None)
    # What the weights clearly lack is missing too, although no row says where.
    # Fitted weights are no surer than the subsample that their model learned from.
    unsure = 1.0 if isinstance(propensities, Recorded) else score.inflation
    gap = clear_gap(unclipped.mean, unsure * unclipped.mean_influence)
    yield from excess_weight(gap)
    share, ruled_out = uncovered(estimand, propensities)
    if gap > 0 and isinstance(propensities, Fitted):
        ruled_out = max(ruled_out, min(gap, avoided_share(estimand, propensities)))
        gap *= gap > _MISFIT
    elif gap > 0 and isinstance(propensities, Recorded) and not ruled_out:
        ruled_out = gap
    share, bound = max(share, ruled_out, gap), None
    if ruled_out > MOST_UNCOVERED and _has_known_gap(estimand, propensities):
        bound = _bound(estimand, propensities), share * estimand.returns.possible.width
    lost = max(share, (1 - used.mean) * (unclipped is not used))
    yield check_coverage(
        estimand,
        Uncovered(share, ruled_out),
        BiasBound(1, 1).times(lost * estimand.returns.possible.width),
        gaps=find_gaps(estimand) if share else None,
        bound=bound,
    )


def _has_known_gap(estimand: Estimand, propensities: Propensities) -> bool:
    """Return whether rows show a large gap. A mean weight alone may be that of false propensities."""
    discrete = estimand.data.info.action_space.counts is not None
    return discrete and avoided_share(estimand, propensities) > MOST_UNCOVERED


def clear_gap(mean: float, influence: FloatArray) -> float:
    """Return what a mean weight lacks of 1, or 0 if that may be noise."""
    return 1 - mean if abs(1 - mean) > margin(influence, 1 - STRICT) + 1e-6 else 0.0


def excess_weight(gap: float) -> Iterator[Finding]:
    """Yield a failure if the `clear_gap` shows too much weight, which no lack of overlap explains."""
    if -gap > MOST_UNCOVERED:
        message = (
            f"The weights average {1 - gap:.2f}, and true ones average 1. Check the propensities."
        )
        yield tested("wrong-propensities", 1 - gap, fails=True, message=message)


def _terms(estimand: Estimand, scheme: Scheme) -> Terms:
    zeros = np.zeros(estimand.data.longest)
    return weighted_terms(estimand, scheme, Normaliser(zeros, zeros))


def weight_summary(estimand: Estimand, clip: float | None) -> WeightSummary:
    """Return the summary of the whole log's weights."""
    data, options = estimand.data, estimand.options
    censoring = fit_censoring(data, options) if data.is_censored else None
    terms: Terms = estimand.sum(_terms, Scheme(fit_propensities(estimand), censoring, clip=clip))
    return terms.weight_summary()


@cached
def weights_in_hand(estimand: Estimand) -> WeightSummary:
    """Return the summary of the subsample's weights, which takes no pass over shards."""
    return _terms(estimand, Scheme(fit_propensities(estimand))).weight_summary()


def weights_fail(estimand: Estimand) -> bool:
    """Return whether the target has no weights, or ones that too few episodes carry."""
    try:
        weights = weights_in_hand(estimand)
    except NotApplicableError:
        return True
    return _check_sample_size(weights, estimand.data.analysed_episodes).outcome == "failed"


def missed_by_rows(estimand: Estimand) -> Uncovered:
    """Return the share in which what the logger saw, and the log omits, ruled out the target's action.

    A propensity of 1 shows that, and so does a π / μ that averages less than 1.
    """
    data, log, taken = estimand.data, estimand.log, estimand.target.taken
    assert log.propensity is not None
    certain, ratios, steps = (
        data.clusters.sums(data.weights * data.discounted_sums(x, 1))
        for x in ((log.propensity >= 1) * (1 - taken), taken / log.propensity, np.ones(log.steps))
    )
    by_step = max(certain.sum() / steps.sum(), clear_gap(*mean_and_influence(ratios, steps)))
    share = min(by_step * log.steps / len(log), 1.0) * (by_step > 1e-9)
    return Uncovered(share, share)


def _check_sample_size(
    weights: WeightSummary, episodes: int, expected: float = math.inf, **effects: Any
) -> Finding:
    """Return the check that enough episodes carry the weights: those seen, and those `expected`."""
    size, tail = weights.effective_sample_size, weights.tail_index
    heavy = tail > _HEAVY_TAIL and size < min(_SAMPLE_SIZE_FOR_HEAVY_TAIL, episodes / 4)
    message = f"The weights leave an effective sample size of {size:.1f} from {episodes:,} episodes"
    if size < LEAST_SAMPLE_SIZE:
        needed = episodes * (4 * LEAST_SAMPLE_SIZE / max(size, 1) - 1)
        message += (
            ". Log with a policy nearer the target, or collect at least "
            f"{float(f'{needed:.1g}'):,.0f} more episodes."
        )
    elif expected < LEAST_SAMPLE_SIZE:
        message += (
            f", but about {expected:.0f} with those of actions that the logger all but never takes. "
            "Explore more."
        )
    else:
        message += (
            f", and have a heavy tail (index {tail:.2f}), so the episodes that matter most may be "
            "missing. Log with a policy nearer the target."
        )
    return tested(
        "low-sample-size",
        size,
        fails=min(size, expected) < LEAST_SAMPLE_SIZE or heavy,
        message=message,
        diagnostics={
            "effective_sample_size": size,
            "mean_weight": weights.mean,
            "largest_weight": weights.largest,
            "weight_tail_index": tail,
        },
        **effects,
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


def _check_expected_weights(
    estimand: Estimand, score: Score, propensities: Propensities, seen: WeightSummary
) -> Finding:
    """Return the check of the sample size, allowing for huge weights that never occurred.

    Every logged row shows all that the target might do there, and not only what the logger did.
    """
    episodes = estimand.data.whole.analysed_episodes
    if not _may_hide_weights(estimand, propensities):
        return _check_sample_size(seen, episodes)
    sums = _expected_weights(estimand, propensities, seen.largest)
    second_moment, of_unseen, beyond = sums[:, : deciding_step(estimand) + 1].max(axis=1)
    size = episodes / max(second_moment, 1)
    bias = beyond * np.ptp(estimand.data.summary.rewards) / 2
    if score.influence is not None:
        # Up to the largest weight, the terms measure their own variance.
        measured = max(seen.effective_sample_size, 1)
        expected = max(size, LEAST_SAMPLE_SIZE, 1 / (1 / measured + of_unseen / episodes))
        inflation = math.sqrt(max(measured / expected, 1))
        bias += (inflation - 1) * margin(score.influence, estimand.options.level)
        # Half a standard error hardly lowers the coverage, and a whole one counts in full.
        bias = np.clip(2 * bias - np.linalg.norm(score.influence), 0, bias)
    hidden = size < LEAST_SAMPLE_SIZE <= seen.effective_sample_size
    gaps = find_gaps(estimand).largest if hidden else ()
    return _check_sample_size(seen, episodes, size, bias_bound=BiasBound(bias, bias), gaps=gaps)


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
    """Return, by step: E[W²], its part above the `largest`, and the target's mass far above that."""
    data, (target, logger) = estimand.data, _all_actions(estimand, propensities)
    mass = weight_on_arrival(estimand, propensities)[:, None] * target
    # No weight counts for more than the whole log.
    weights = np.minimum(ratio(mass, logger), data.whole.analysed_episodes)
    # The skew of the terms already allows for weights a little over the largest.
    by_row = (
        np.vecdot(mass, x) for x in (weights, weights * (weights > largest), weights > 2 * largest)
    )
    sums = np.array([totals(data.log.step, values, data.longest) for values in by_row])
    return sums / data.analysed_episodes


def _all_actions(estimand: Estimand, propensities: Propensities) -> tuple[FloatArray, FloatArray]:
    """Return the target's and the logger's probabilities by (row, action or class of actions)."""
    data, target = estimand.data, estimand.target
    has_rows, actions = isinstance(target.policy, Policy), data.info.action_space
    if isinstance(target.policy, Shifted) and isinstance(propensities, Fitted):
        return shifted_chances(data, target.policy, propensities), propensities.probabilities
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
