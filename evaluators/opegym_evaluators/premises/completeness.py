"""Completeness: is any episode missing or cut, and can the rest stand in for it?"""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from scipy.special import ndtr

from opegym_core.arrays import ratio
from opegym_core.data.log import NO_TIME_LIMIT
from opegym_core.files.reading.layout import ABSENT_COLUMN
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
from opegym_evaluators.premises.partial import leaving_on_rewards
from opegym_evaluators.results import Finding, Notice, Score, assumed, tested

_HARDLY_ANY_STAY, _MOST_UNMATCHED = 0.05, 0.01
_ARRIVAL = (
    "Whether a reward is still pending depends on the observation and the action, and not on the "
    "reward itself."
)
_LEAVING = (
    "Those who dropped out would have fared like those who stayed with the same observations, action "
    "and reward. No log can show that they did not leave for a reason that it omits."
)
_ENDED = (
    "An episode that ends early earns nothing more. If people dropped out instead, declare horizon= "
    "and flag their last rows as truncated."
)
_UNSAMPLED = (
    "No rows were left out for their action or outcome. If they were sampled at known rates, name "
    "the column of inverse rates with read_log(weight=)."
)
_WEIGHTED = "Each episode was kept with a chance in inverse proportion to its weight."
_FILL_IN = "Add the column to every file. Leave its cells empty only where nobody knew the value."


def check_completeness(estimand: Estimand, score: Score, allowed_for: bool) -> Iterator[Finding]:
    """Yield what the log lacks. `allowed_for` says whether the method weighs for drop-out."""
    data = estimand.data
    info = data.info
    if data.is_weighted or info.from_table:
        yield assumed("sampled-rows", _WEIGHTED if data.is_weighted else _UNSAMPLED)
    if NO_TIME_LIMIT in info.notes:
        yield assumed("unfinished-episodes", NO_TIME_LIMIT)
    if absent := [note for note in info.notes if note.startswith(ABSENT_COLUMN)]:
        yield tested("absent-column", None, fails=True, message=f"{absent[0]} {_FILL_IN}")
    if info.from_table or data.is_censored:
        yield from _check_censoring(estimand, allowed_for)


def check_finished(estimand: Estimand, score: Score) -> Iterator[Finding]:
    """Yield the check that few are unfinished. Long ones are likeliest to be, which is a bias."""
    data, fails = estimand.data.whole, False
    if data.has_drop_out:  # Those who dropped out are weighed for.
        return
    unfinished = data.episodes - data.summary.finished
    if unfinished and (data.ends_early or data.info.from_table):
        errors = logged_returns(estimand.data, estimand.gamma)[1]
        bias = (
            unfinished / data.episodes * math.sqrt(estimand.data.summary.finished * errors @ errors)
        )
        fails = (
            score.influence is None or bias > margin(score.influence, estimand.options.level) / 4
        )
    yield tested(
        "unfinished-episodes",
        unfinished,
        fails=fails,
        notable=unfinished > 0,
        message=f"{unfinished:,} of {data.episodes:,} episodes have no ending and are left out of the "
        "weighted returns. If they ran into a time limit, declare horizon=; otherwise let them finish.",
    )


def _check_censoring(estimand: Estimand, allowed_for: bool) -> Iterator[Finding]:
    """Yield what was lost. A model that merely skips it needs leaving to ignore the reward."""
    data = estimand.data
    if data.ends_early and data.longest > 1:
        yield assumed("drop-out", _ENDED, warning=_note_on_early_endings(data))
    if not data.is_censored:
        return
    log, left = data.log, data.has_drop_out
    pending = data.whole.summary.pending > 0
    lost = np.logical_or.reduceat(data.incomplete, log.first_rows)
    share = float(np.average(lost, weights=data.weights))
    what = " or ".join(["dropped out"] * left + ["have a reward pending"] * pending)
    fault = _fault(estimand, allowed_for) if left else None
    yield tested(
        "drop-out",
        share,
        fails=fault is not None,
        notable=True,
        message=f"{share:.1%} of the episodes {what}. "
        + (fault or "The value is that had none been lost."),
        assumes=(_LEAVING,) * left + (_ARRIVAL,) * pending,
        diagnostics={"lost_share": share},
    )


def _note_on_early_endings(data: Batch) -> Notice | None:
    """Return a note if episodes end early, since those who left an export may look finished."""
    if data.info.horizon is None or data.is_censored:
        return None
    share = data.summary.by_length[: data.horizon, 1].sum() / data.episodes
    message = (
        f"{share:.1%} of the episodes end before the horizon, and count as earning nothing more. If "
        "those people dropped out instead, flag their last rows in a column named truncated."
    )
    return Notice("drop-out", message, serious=False)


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
