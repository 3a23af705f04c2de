"""Episodes that are missing or cut, and for which no weights make up."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from opegym_core.arrays import Array, ratio, totals
from opegym_core.data.log import NO_END_FLAGS
from opegym_core.files.recorded import missing
from opegym_evaluators.data import (
    STRICT,
    Batch,
    Dataset,
    Estimand,
    cached,
    logged_returns,
    margin,
)


class Loss(NamedTuple):
    """A `share` of all episodes, whose returns may be `reach` away from what stands in for them."""

    share: float
    reach: float
    message: str
    #: Whether a longer log would lose the same share.
    lasts: bool = True


def losses(estimand: Estimand, skips_unfinished: bool) -> Iterator[Loss]:
    """Yield each loss. `skips_unfinished` says that the method leaves out episodes with no ending."""
    data, returns = estimand.data.whole, estimand.returns
    left_out, running, damaged, skips, unused_ids = missing(data.info.notes)
    begun, anything = data.episodes + left_out.total() + running, returns.possible.width
    if count := left_out.total():
        # A bad step is often a crash, whose reward no episode that was kept shows.
        is_given = estimand.options.reward_range is not None
        is_bounded = is_given or (returns.is_declared and "reward" not in left_out)
        yield Loss(
            count / begun,
            anything if is_bounded else math.inf,
            f"The recorder left out {count:,} of {begun:,} episodes for a bad "
            f"{' or '.join(left_out)}. Mend the environment and record again. If they are few, it "
            "is enough to give the reward_range= of their steps too.",
        )
    if damaged:
        yield Loss(
            damaged,
            anything,
            f"{damaged:.1%} of the files were skipped as damaged. Restore them, or move them out of "
            "the folder if their episodes were like the others.",
        )
    if unused_ids:
        yield Loss(
            unused_ids,
            anything,
            f"The episodes are numbered, and {unused_ids:.1%} of the numbers are missing. If those were "
            "left out for how they went, put them back. If it was by chance, or for what was known at "
            "their start, say so with weight=False (--unbiased-sample on the command line).",
        )
    if not returns.is_declared and (code := _code_for_unknown(estimand.data)) is not None:
        count = int((estimand.log.reward == code).sum())
        yield Loss(
            count / estimand.data.episodes,
            abs(code - float(np.median(estimand.log.reward))),
            f"{count:,} rewards are {code:g}, far from all others, like a code for an unknown value. If "
            "so, leave them empty and read the log with pending=True. If not, declare reward_range=.",
        )
    if skips:
        yield Loss(
            skips / data.episodes,
            anything,
            f"The steps skip a number or a date {skips:,} times, as if rows were missing. Put those "
            "back, with pending=True if their rewards are unknown. If none is missing, sort the rows "
            "and read them with step=False (--file-order on the command line).",
        )
    if count := int(_stopped_short(data, data.summary.by_length)):
        given = data.summary.weight_by_length
        weights: Array = data.summary.by_length if given is None else given
        yield Loss(
            _stopped_short(data, weights) / weights[:, 0].sum(),
            anything,
            f"{count:,} of {data.episodes:,} episodes stop before step {data.horizon:,}, and nothing "
            "says why. If they ended, read the log with terminated=True (--ended on the command "
            "line). If they dropped out, read it with truncated=True (--dropped-out).",
        )
    if running:
        yield Loss(
            running / begun,
            _reach_of_long_episodes(estimand) if data.ends_early else 0.0,
            f"The log lacks {running:,} of {begun:,} episodes, which were still running when the "
            "recorder last saved. Close the recorder before you read its folder, or record more.",
            lasts=False,
        )
    if skips_unfinished and (count := data.episodes - data.analysed_episodes):
        matters = data.ends_early or data.info.from_table or _unfinished_differ(estimand.data)
        yield Loss(
            count / begun,
            _reach_of_long_episodes(estimand) if matters else 0.0,
            f"{count:,} of {begun:,} episodes have no ending, and are left out. If they ran into a "
            "time limit, declare horizon=. Otherwise let them finish, or record more.",
            lasts=False,
        )


@cached
def _code_for_unknown(data: Batch) -> float | None:
    """Return a table's most extreme reward, if it is all nines and lies apart from the others."""
    reward = data.log.reward
    for extreme in data.summary.rewards if data.info.from_table else ():
        if re.fullmatch(r"-9+|99+", f"{extreme:g}") and (reward == extreme).sum() > 1:
            others = reward[reward != extreme]
            if len(np.unique(others)) > 2 and np.abs(others - extreme).min() > others.std():
                return extreme
    return None


def _stopped_short(data: Dataset, by_length: Array) -> float:
    """Return how many episodes count as ended before the horizon, though no flag says so."""
    _, finished, truncated = by_length[: data.horizon or 0].sum(axis=0)
    if NO_END_FLAGS in data.info.notes:
        return float(finished)
    # Before a declared horizon, a table's truncated episodes are weighed for as drop-outs.
    return float(truncated) if data.info.from_table and data.info.horizon is None else 0.0


def _reach_of_long_episodes(estimand: Estimand) -> float:
    """Return how far the mean return of the episodes that a recording cuts may be from the others'.

    They are caught in proportion to their lengths. That moves the mean by at most the returns'
    standard deviation, unless lengths vary more than geometric ones do, as what was earned may show.
    """
    data = estimand.data
    if not data.summary.finished:
        return math.inf
    mean, errors = logged_returns(data, estimand.gamma)
    so_far = data.discounted_sums(data.log.reward, estimand.gamma)[~data.log.finished]
    gap = abs(so_far.mean() - mean) if len(so_far) else 0.0
    return max(math.sqrt(data.summary.finished * errors @ errors), float(gap))


def _unfinished_differ(data: Batch) -> bool:
    """Return whether unfinished episodes earned otherwise than the rest did at the same steps."""
    log = data.log
    usual = ratio(totals(log.step, log.reward, 0), np.bincount(log.step))
    excess = data.discounted_sums(log.reward - usual[log.step], 1)[~log.finished]
    if np.allclose(excess, 0):
        return False
    return bool(abs(excess.sum()) > margin(excess - excess.mean(), 1 - STRICT))
