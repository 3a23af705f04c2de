"""Does the log cover the target? What the importance weights say."""

import math
from collections.abc import Iterator

import numpy as np

from opegym_core.arrays import FloatArray
from opegym_core.errors import NotApplicableError
from opegym_evaluators.checks.improbable import LEAST_SAMPLE_SIZE, check_improbable_actions
from opegym_evaluators.checks.units import check_unit_count
from opegym_evaluators.fits.propensities import Counted, Propensities, fit_propensities
from opegym_evaluators.fits.support import (
    MOST_UNCOVERED,
    share_beyond_logged_doses,
    uncovered_share,
    untried_share,
)
from opegym_evaluators.fits.weights import log_importance, log_weights, plain_weights, weight_sums
from opegym_evaluators.results import (
    Allowance,
    Finding,
    Interval,
    Score,
    WeightSummary,
    around,
    short,
    tested,
)
from opegym_evaluators.sample import Question, discounted_sums, margin, mean_and_influence
from opegym_evaluators.sample.excerpt import check_on_excerpt, on_excerpt

_HEAVY_TAIL, _SAMPLE_SIZE_FOR_HEAVY_TAIL = 0.7, 120
_MEAN_WEIGHT_LEVEL = 0.999
_NEGLIGIBLE_SHARE = 0.005


def overlap(question: Question, score: Score) -> Iterator[Finding]:
    """The logger often enough does what the target would. A clip hides nothing from this check."""
    propensities, clip = fit_propensities(question), question.options.clip
    used = score.weights or question.sum_over_parts(weight_sums, propensities, clip).summary()
    yield from _sample_size(used, question.sample.member_count)
    if question.sample.units.declared is not None:
        yield check_unit_count(used.effective_units)
    yield check_improbable_actions(question, score, propensities, used)
    sample = question.sample
    if sample.info.from_table and sample.info.action_space.counts is None:
        yield check_on_excerpt("extrapolation", sample, lambda _: _check_range_of_doses(question))
    unclipped = used
    if clip is not None and question.sum_over_parts(_clipped_rows, propensities):
        unclipped = question.sum_over_parts(weight_sums, propensities, None).summary()
    gap = 1 - unclipped.mean
    off = abs(gap) > margin(unclipped.mean_influence, _MEAN_WEIGHT_LEVEL) + 1e-6
    # With counted propensities, what the untried actions take from the weights is no accident.
    if isinstance(propensities, Counted) and not off:
        gap = untried_share(question, propensities)
        off = gap > 0
    share = uncovered_share(question, propensities) if off and gap > 0 else 0.0
    if share > MOST_UNCOVERED:
        yield no_overlap(question, share, _bound(question, propensities))
        return
    lost = max(gap * off, (1 - used.mean) * (unclipped is not used), 0)
    room = lost * question.returns.possible.width
    yield tested(
        "mean-weight",
        unclipped.mean,
        fails=off and abs(gap) > MOST_UNCOVERED,
        notable=off,
        message=f"The weights are off their total by {abs(gap):.1%}: the log misses some of what "
        "the target does, or the propensities are wrong. Check them, and explore more.",
        allowance=Allowance(room, room),
        assumes=question.returns.assumes if lost else (),
    )


def _check_range_of_doses(question: Question) -> Finding:
    share, returns = share_beyond_logged_doses(on_excerpt(question)), question.returns
    room = share * returns.possible.width * (share > _NEGLIGIBLE_SHARE)
    return tested(
        "extrapolation",
        share,
        fails=share > MOST_UNCOVERED,
        notable=room > 0,
        message=f"In {share:.1%} of its episodes the target gives a dose outside the logged range, "
        "whose outcome the log cannot show. Keep the target within that range.",
        allowance=Allowance(room, room),
        assumes=returns.assumes if room else (),
    )


def weights_fail(question: Question) -> bool:
    """Return whether the target has no weights, or ones that too few episodes carry."""
    try:
        sums = question.sum_over_parts(weight_sums, fit_propensities(question), None)
    except NotApplicableError:
        return True
    findings = _sample_size(sums.summary(), question.sample.member_count)
    return any(finding.outcome == "failed" for finding in findings)


def possible_actions(question: Question, score: Score) -> Iterator[Finding]:
    """Whatever else the logger saw, it could take the target's actions. Then π / μ averages 1."""
    mean, influence = mean_and_influence(*question.sum_over_parts(_step_ratios))
    off = abs(1 - mean) > max(margin(influence, _MEAN_WEIGHT_LEVEL), MOST_UNCOVERED)
    yield tested(
        "mean-weight",
        mean,
        fails=off,
        message=f"A step's weight averages {mean:.2f}, not 1: what the logger saw sometimes ruled "
        "out the target's action, or the propensities are wrong. Check them, and explore more.",
    )


def _step_ratios(part: Question) -> tuple[FloatArray, FloatArray]:
    log, units = part.log, part.sample.units
    assert log.propensity is not None
    sums = np.add.reduceat(part.target.taken / log.propensity, log.first_rows)
    return units.terms(part.sample.weights * sums), units.terms(part.sample.weights * log.lengths)


def no_overlap(question: Question, share: float, bound: Interval) -> Finding:
    return tested(
        "no-overlap",
        share,
        fails=True,
        message=f"In {share:.0%} of its episodes the target takes an action that the logger never takes "
        "there, so the log gives only a bound. Let the logger try those actions.",
        assumes=question.returns.assumes,
        diagnostics={"uncovered_share": share},
        bound=bound,
    )


def _sample_size(weights: WeightSummary, episodes: int) -> Iterator[Finding]:
    size, tail = weights.effective_sample_size, weights.tail_index
    needed = episodes * (4 * LEAST_SAMPLE_SIZE / max(size, 1) - 1)
    yield tested(
        "low-sample-size",
        size,
        fails=size < LEAST_SAMPLE_SIZE,
        message=f"The weights leave an effective sample size of {size:.1f} from {episodes:,} episodes. "
        f"Log with a policy nearer the target, or collect at least {short(float(f'{needed:.1g}'))} "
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


def _clipped_rows(part: Question, propensities: Propensities) -> int:
    clipped = log_importance(part, propensities) > math.log(part.options.clip or math.inf)
    return int(np.count_nonzero(clipped * part.sample.members[part.log.episode]))


def _bound(question: Question, propensities: Propensities) -> Interval:
    """Episodes that the weights do not account for earn the least, and then the most, that is possible."""
    ends = []
    for rest in question.returns.possible:
        value, influence = mean_and_influence(
            *question.sum_over_parts(_completed, propensities, rest)
        )
        ends.append(around(value, margin(influence, question.options.level)))
    return Interval(ends[0].low, ends[1].high)


def _completed(
    part: Question, propensities: Propensities, rest: float
) -> tuple[FloatArray, FloatArray]:
    log, members = part.log, part.sample.members
    final = plain_weights(log_weights(part, propensities, None)[log.last_rows])
    returns = final * (discounted_sums(log, log.reward, part.gamma) - rest) + members * rest
    return part.sample.units.terms(returns), part.sample.units.terms(members)
