"""Completeness: is any episode missing or cut, and can the rest stand in for it?"""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from scipy.special import ndtr

from opegym_core.arrays import ratio
from opegym_core.data.log import NO_TIME_LIMIT
from opegym_core.files.reading.stretches import ABSENT_COLUMN
from opegym_evaluators.data import (
    LEVEL,
    Batch,
    Estimand,
    cached,
    combine,
    independence_p,
    logged_returns,
    margin,
)
from opegym_evaluators.data.outcomes import all_outcomes
from opegym_evaluators.nuisance.censoring import censoring_chances, may_leave
from opegym_evaluators.premises.losses import Loss, losses
from opegym_evaluators.premises.partial import leaving_on_rewards
from opegym_evaluators.premises.resets import unflagged_time_limit
from opegym_evaluators.results import BiasBound, Finding, Score, assumed, tested

_HARDLY_ANY_STAY, _MOST_UNMATCHED = 0.05, 0.01
_ARRIVAL = (
    "Whether a reward is still pending depends on the observation and the action, and not on the "
    "reward itself."
)
_LEAVING = (
    "Those who dropped out would have fared like those who stayed with the same observations, action "
    "and rewards. No log can show that they did not leave for a reason that it omits."
)
_ENDED = (
    "An episode that ends early earns nothing more. If people dropped out instead, flag their last "
    "rows as truncated, or give truncated=True if all of them did."
)
_AS_IF_WHOLE = "The value is that had none been lost."
_RESETS = (
    "Every {0:,} steps, the rows jump back to where episodes start, as after a time limit that no "
    "flag marks. If so, read the table with horizon={0}. If not, give the true one, such as {1}."
)
_UNSAMPLED = (
    "No rows were left out for their action or outcome. If they were sampled at known rates, name "
    "the column of inverse rates with read_log(weight=)."
)
_WEIGHTED = "Each episode was kept with a chance in inverse proportion to its weight."
_FILL_IN = "Add the column to every file. Leave its cells empty only where nobody knew the value."


def check_completeness(
    estimand: Estimand, score: Score, allowed_for: bool, skips_unfinished: bool
) -> Iterator[Finding]:
    """Yield what the log lacks.

    `allowed_for` says whether the method weighs for drop-out, and `skips_unfinished` whether it
    leaves out the episodes that a recording cut.
    """
    data = estimand.data
    info = data.info
    if data.is_weighted or info.from_table:
        yield assumed("sampled-rows", _WEIGHTED if data.is_weighted else _UNSAMPLED)
    if info.from_table and data.ends_early and data.longest > 1:
        yield assumed("drop-out", _ENDED)
    if absent := [note for note in info.notes if note.startswith(ABSENT_COLUMN)]:
        yield tested("absent-column", None, fails=True, message=f"{absent[0]} {_FILL_IN}")
    if NO_TIME_LIMIT in info.notes:
        yield assumed("drop-out", NO_TIME_LIMIT)
        if (limit := unflagged_time_limit(data)) is not None:
            message = _RESETS.format(limit, data.longest)
            yield tested("drop-out", limit, fails=True, message=message)
    yield _check_censoring(estimand, score, allowed_for, list(losses(estimand, skips_unfinished)))


def _check_censoring(
    estimand: Estimand, score: Score, allowed_for: bool, unweighted: list[Loss]
) -> Finding:
    """Return the check that weights make up for what was lost, or that it hardly moves the value."""
    data, said, fault = estimand.data, [loss.message for loss in unweighted], None
    left, pending, diagnostics = data.has_drop_out, data.whole.summary.pending > 0, {}
    share = sum(loss.share for loss in unweighted)
    bias, is_small = _bias(estimand, score, unweighted)
    if data.is_censored:
        lost = np.logical_or.reduceat(data.incomplete, data.log.first_rows)
        diagnostics["lost_share"] = weighted = float(np.average(lost, weights=data.weights))
        what = " or ".join(["dropped out"] * left + ["have a reward pending"] * pending)
        fault, share = _fault(estimand, allowed_for) if left else None, share + weighted
        said += [f"{weighted:.1%} of the episodes {what}.", fault or _AS_IF_WHOLE]
    bound = bias if is_small else 0.0
    return tested(
        "drop-out",
        share,
        fails=fault is not None or not is_small,
        notable=bool(said),
        message=" ".join(said + ["The interval has room for the episodes lost."] * (bound > 0)),
        assumes=(_LEAVING,) * left + (_ARRIVAL,) * pending,
        diagnostics=diagnostics,
        bias_bound=BiasBound(bound, bound),
        lasting=float(any(loss.lasts for loss in unweighted)),
    )


def _bias(estimand: Estimand, score: Score, unweighted: list[Loss]) -> tuple[float, bool]:
    """Return how far the losses could move the value, and whether that is under half its margin.

    An episode moves a target's value by more than it moves the logger's, as much as its noise does.
    """
    bias, data = float(sum(loss.share * loss.reach for loss in unweighted)), estimand.data
    if not bias or score.influence is None or score.bounds or not data.summary.finished:
        return bias, not bias
    logged = logged_returns(data, estimand.gamma)[1] * math.sqrt(data.steps / data.whole.steps)
    noise = math.sqrt(logged @ logged)
    bias *= max(1.0, math.sqrt(score.influence @ score.influence) / noise) if noise else 1.0
    return bias, bias <= margin(score.influence, estimand.options.level, score.extra_variance) / 2


def _fault(estimand: Estimand, allowed_for: bool) -> str | None:
    data = estimand.data
    if not allowed_for and _leaving_follows_an_outcome(data.thinned):
        return "Leaving follows the outcome, which this method does not allow for. Use 'wdr'."
    if estimand.options.dropout_model is not None and _imbalance_p(estimand) < LEVEL:
        return (
            "Weighted by the given dropout_model, those who stayed do not resemble all who could "
            "have. Give a better model, or leave the default."
        )
    staying = censoring_chances(data, estimand.options).staying[data.log.last_rows]
    unmatched = float(np.average(staying < _HARDLY_ANY_STAY, weights=data.weights))
    if unmatched > _MOST_UNMATCHED:
        return (
            f"{unmatched:.1%} left where hardly anyone stays, so no one shows how they would have "
            "fared. If such an episode is over, flag it as terminated."
        )
    return None


def _imbalance_p(estimand: Estimand) -> float:
    """Return the p-value that the weighted stayers match those at risk, in number and in kind."""
    data, options = estimand.data, estimand.options
    at_risk, own = may_leave(data), censoring_chances(data, options).staying
    default = censoring_chances(data, replace(options, dropout_model=None)).staying
    excess = at_risk * (~data.incomplete / own - 1) * data.weights[data.log.episode]
    traits = [1.0, *(x - x[at_risk].mean() for x in (data.log.reward, default))]
    sums = np.array([data.clusters.sums(data.discounted_sums(excess * x, 1)) for x in traits])
    z = ratio(np.abs(sums.sum(axis=1)), np.linalg.norm(sums, axis=1))
    return float(len(traits) * 2 * ndtr(-z.max()))


@cached
def _leaving_follows_an_outcome(data: Batch) -> bool:
    log = replace(data.log, info=replace(data.info, reward_range=None))
    others = (Batch(replace(log, reward=outcome)) for outcome in all_outcomes(log)[1:])
    return _leaving_follows_rewards(data) or any(map(_leaving_follows_rewards, others))


def _leaving_follows_rewards(data: Batch) -> bool:
    rows = may_leave(data)
    if not data.discrete:
        return leaving_on_rewards(data, rows).matters
    cells = data.cells
    cell = combine(data.log.step, cells.pair)[rows]
    left = data.incomplete[rows].astype(np.int64)
    return independence_p(cell, cells.reward_class[rows], left, np.ones(len(cell))) < LEVEL
