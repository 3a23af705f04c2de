"""Can the episodes that stayed, and the rewards that arrived, stand in for the rest?"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from opegym_evaluators.checks.partial import leaving_on_rewards
from opegym_evaluators.fits.censoring import censoring_chances, may_leave
from opegym_evaluators.results import Finding, Notice, assumed, tested, untested
from opegym_evaluators.sample import LEVEL, Question, Sample, cached, combine, independence_p
from opegym_evaluators.sample.outcomes import all_outcomes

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


def check_censoring(question: Question, allowed_for: bool) -> Iterator[Finding]:
    """Report what was lost. A model that merely skips it needs leaving to ignore the reward."""
    sample = question.sample
    if sample.ends_early and sample.census.longest > 1:
        yield assumed("drop-out", _ENDED, warning=_note_on_early_endings(sample))
    if not sample.in_memory and sample.census.finished < sample.episodes:
        yield untested("drop-out", "Shards cannot be weighed for it. Open the log with read_log.")
    if not sample.is_censored:
        return
    log, left = sample.log, bool(sample.replaced_episodes.any())
    lost = np.logical_or.reduceat(sample.incomplete, log.first_rows)
    share = float(np.average(lost, weights=sample.weights))
    what = " or ".join(
        ["dropped out"] * left + ["have a reward pending"] * (log.pending is not None)
    )
    fault = _fault(question, allowed_for) if left else None
    yield tested(
        "drop-out",
        share,
        fails=fault is not None,
        notable=True,
        message=f"{share:.1%} of the episodes {what}. "
        + (fault or "The value is that had none been lost."),
        assumes=(_LEAVING,) * left + (_ARRIVAL,) * (log.pending is not None),
        diagnostics={"lost_share": share},
    )


def _note_on_early_endings(sample: Sample) -> Notice | None:
    """An export seldom says why a person's rows stop, and those who left then look finished."""
    if sample.info.horizon is None or sample.is_censored:
        return None
    share = sample.census.by_length[: sample.horizon, 1].sum() / sample.episodes
    message = (
        f"{share:.1%} of the episodes end before the horizon, and count as earning nothing more. If "
        "those people dropped out instead, flag their last rows in a column named truncated."
    )
    return Notice("drop-out", message, serious=False)


def _fault(question: Question, allowed_for: bool) -> str | None:
    sample = question.sample
    if not allowed_for and _leaving_follows_an_outcome(sample.thinned):
        return "Leaving follows the outcome, which this method does not allow for. Use 'wdr'."
    staying = censoring_chances(sample, question.options).staying[sample.log.last_rows]
    unmatched = float(np.average(staying < _HARDLY_ANY_STAY, weights=sample.weights))
    if unmatched > _MOST_UNMATCHED:
        return (
            f"{unmatched:.1%} left where hardly anyone stays, so no one shows how they would have "
            "fared. If such an episode is over, flag it as terminated."
        )
    return None


@cached
def _leaving_follows_an_outcome(sample: Sample) -> bool:
    log = replace(sample.log, info=replace(sample.info, reward_range=None))
    others = (Sample(replace(log, reward=outcome)) for outcome in all_outcomes(log)[1:])
    return _leaving_follows_rewards(sample) or any(map(_leaving_follows_rewards, others))


def _leaving_follows_rewards(sample: Sample) -> bool:
    rows = may_leave(sample)
    if not sample.discrete:
        return leaving_on_rewards(sample, rows).matters
    cells = sample.cells
    cell = combine(sample.log.step, cells.pair)[rows]
    left = sample.incomplete[rows].astype(np.int64)
    return independence_p(cell, cells.reward_class[rows], left, np.ones(len(cell))) < LEVEL
