"""Can the episodes that stayed, and the rewards that arrived, stand in for the rest?"""

from collections.abc import Iterator

import numpy as np

from opegym_evaluators.checks.partial import leaving_on_rewards
from opegym_evaluators.fits.censoring import may_leave
from opegym_evaluators.results import Finding, assumed, tested
from opegym_evaluators.sample import LEVEL, Sample, cached, combine, independence_p

_ARRIVAL = (
    "Whether a reward is still pending depends on the observation and the action, and not on the "
    "reward itself."
)
_LEAVING = (
    "Those who dropped out would have fared like those who stayed with the same observation, action "
    "and reward. No log can show that they did not leave for a reason that it omits."
)
_ENDED = (
    "An episode that ends early earns nothing more. If people dropped out instead, declare horizon= "
    "and flag their last rows as truncated."
)


def check_censoring(sample: Sample, allowed_for: bool) -> Iterator[Finding]:
    """Report what was lost. A model that merely skips it needs leaving to ignore the reward."""
    if sample.ends_early and sample.census.longest > 1:
        yield assumed("drop-out", _ENDED)
    if not sample.is_censored:
        return
    log = sample.log
    lost = np.logical_or.reduceat(sample.incomplete, log.first_rows)
    share, left = (
        float(np.average(lost, weights=sample.weights)),
        bool(sample.replaced_episodes.any()),
    )
    what = " or ".join(
        ["dropped out"] * left + ["have a reward pending"] * (log.pending is not None)
    )
    biased = left and not allowed_for and _leaving_follows_rewards(sample.unweighted)
    advice = "The value is that had none been lost."
    if biased:
        advice = "Leaving follows the reward, which this method does not allow for. Use 'wdr'."
    yield tested(
        "drop-out",
        share,
        fails=biased,
        notable=True,
        message=f"{share:.1%} of the episodes {what}. {advice}",
        assumes=(_LEAVING,) * left + (_ARRIVAL,) * (log.pending is not None),
        diagnostics={"lost_share": share},
    )


@cached
def _leaving_follows_rewards(sample: Sample) -> bool:
    rows = may_leave(sample)
    if not sample.discrete:
        return leaving_on_rewards(sample, rows).matters
    cells = sample.cells
    cell = combine(sample.log.step, cells.pair)[rows]
    left = sample.incomplete[rows].astype(np.int64)
    return independence_p(cell, cells.reward_class[rows], left, np.ones(len(cell))) < LEVEL
