"""Independence: are the episodes separate draws, and enough of them?"""

from collections.abc import Iterator

import numpy as np

from opegym_core.arrays import ratio, totals
from opegym_core.data.log import COUNTED
from opegym_evaluators.data import (
    STRICT,
    Batch,
    CountTable,
    Estimand,
    cached,
    combine,
    effective_count,
    margin,
)
from opegym_evaluators.nuisance.model_errors import first_order_errors
from opegym_evaluators.nuisance.rollout import roll_out
from opegym_evaluators.premises.influence import logged_influence, own_influence, rough_influence
from opegym_evaluators.premises.repeats import (
    Clustering,
    by_labels,
    clusterings,
    copies_p,
    leading,
    replayed_share,
    side_by_side,
)
from opegym_evaluators.results import BiasBound, Finding, Score, assumed, tested, untested

LEAST_SAMPLE_SIZE = 50  # Below this, Student's interval for weighted means covers too seldom.
FEWEST_EPISODES = 20
_CAP = "Keep more of the kind that weighs most, or evaluate that kind apart."
_ENOUGH_TO_TEST, _MOST_THINNING = 2000, 5

_FEWEST_UNITS = 10  # In effect. With fewer, their own spread is too poor a guide.
_FEWEST_UNITS_A_CELL, _MOST_ON_PRIVATE_CELLS = 5, 0.1
_LEAST_EFFECT = 1.25  # A smaller design effect only widens the interval.
_COPIES_IN_A_CELL = 10
_SUMMARIES = (
    "Each observation and action has a single reward, so those may be means or totals, which hide "
    "the noise. Give each outcome a row of its own, such as one for clicks and one for none. If the "
    "rewards truly never vary, say so with unit=False."
)
_MOST_REPLAYED = 0.05  # So many copies make an interval 5% too narrow.
_INDEPENDENT = (
    "The episodes are independent of each other. If several belong to one person, name that column "
    "with read_log(unit=)."
)


def check_independence(estimand: Estimand, score: Score) -> Iterator[Finding]:
    """Yield the checks that the episodes are separate draws, and enough of them."""
    data = estimand.data
    yield check_episode_count(data)
    if data.clusters.declared is not None:
        yield assumed("repeated-units", f"The log's {data.clusters.count:,} units are independent.")
        yield check_unit_count(effective_count(data.clusters.sums(data.weights)))
    elif not data.info.independent:
        yield from _check_repeats(estimand, score)
    if data.is_weighted:
        yield from _check_weights(data)


def check_episode_count(data: Batch) -> Finding:
    """Return the check that there are enough clusters to judge an interval by."""
    count = data.clusters.count
    advice = f"Collect at least {FEWEST_EPISODES - count} more."
    kind = "episodes" if data.clusters.declared is None else "units"
    message = f"{count} {kind} are too few to judge an interval by. {advice}"
    return tested("few-episodes", count, fails=count < FEWEST_EPISODES, message=message)


def _check_weights(data: Batch) -> Iterator[Finding]:
    size = effective_count(data.weights)
    if size < LEAST_SAMPLE_SIZE:
        message = f"The sampling weights leave {size:.1f} episodes in effect. {_CAP}"
        yield tested("low-sample-size", size, fails=True, message=message)
    # A fault could move the estimate, and yet hide from tests on a much smaller log.
    if (left := data.thinned.episodes) < min(_ENOUGH_TO_TEST, size / _MOST_THINNING):
        reason = f"The sampling weights leave only {left:,} episodes to test the log by. {_CAP}"
        yield untested("low-sample-size", reason)


def check_unit_count(effective_units: float) -> Finding:
    return tested(
        "few-units",
        effective_units,
        fails=effective_units < _FEWEST_UNITS,
        message=f"In effect the estimate rests on {effective_units:.0f} units, which is too few to "
        "judge an interval by. Collect more units, not more rows of the same ones.",
    )


def shared_cells(estimand: Estimand, score: Score, weighted: bool = False) -> Iterator[Finding]:
    """Yield the checks that many units show each cell. One unit's errors in a cell add up to 0."""
    if estimand.data.clusters.declared is None:
        return
    rollout = roll_out(estimand, weighted)
    model, ratios = rollout.model, first_order_errors(estimand, rollout).marginal_ratio
    data, cell = estimand.data, model.cells_of(estimand.data)
    term = data.clusters.term[data.log.episode].astype(np.int64)
    yield check_unit_count(effective_count(totals(term, ratios[cell], 0)))
    in_cell = np.bincount(CountTable.of((cell, term)).keys[0], minlength=model.size)
    pull = ratios * model.visits
    private = (in_cell < _FEWEST_UNITS_A_CELL) & (model.visits > 2 * in_cell)
    share = float(ratio(pull @ private, pull.sum()))
    yield tested(
        "few-units",
        share,
        fails=share > _MOST_ON_PRIVATE_CELLS,
        message=f"{share:.0%} of the estimate rests on observations and actions that only a few "
        "units show. Use 'wdr', or collect more units.",
    )


def _check_repeats(estimand: Estimand, score: Score) -> Iterator[Finding]:
    """Yield the check that nothing which the log shows groups episodes with like influence."""
    data, groupings = estimand.data, by_labels(estimand.data) + side_by_side(estimand.data)
    assumes = (_INDEPENDENT,) * data.info.from_table
    is_counted = COUNTED in data.info.notes
    if is_counted and _are_summaries(data):
        yield tested("repeated-units", None, fails=True, message=_SUMMARIES, assumes=assumes)
        return
    if data.info.from_table and not is_counted and copies_p(data) < STRICT:
        message = (
            "Many episodes are exact copies of others, as after a bad join or overlapping exports, so "
            "the interval is too narrow. Drop the copies, or say that they are separate draws with "
            "unit=False. If a column says how many episodes each row stands for, name it as count=."
        )
        yield tested("repeated-units", copies_p(data), fails=True, message=message, assumes=assumes)
        return
    if not data.info.from_table and (share := replayed_share(data)) > _MOST_REPLAYED:
        message = (
            f"{share:.0%} of the episodes repeat earlier ones in the same order, so the interval is "
            "too narrow. Give each run its own seed."
        )
        yield tested("repeated-units", share, fails=True, message=message)
        return
    if not groupings:
        yield from (assumed("repeated-units", text) for text in assumes)
        return
    first, own = leading(data), own_influence(data, score)
    if own is None:
        own = rough_influence(estimand, first, first.log.reward)
    found = [*clusterings(data, groupings, own), *_in_logged_returns(data)]
    clear = [x for x in found if x.p_value * len(found) < STRICT]
    effect, name = max(((x.design_effect, x.name) for x in clear), default=(1.0, ""))
    noise = (
        0.0
        if score.influence is None or not clear
        else margin(score.influence, estimand.options.level)
    )
    wider = f"have like outcomes, which makes the interval {effect**0.5:.1f} times as wide."
    message = f"Episodes that ran side by side {wider}"
    if name:
        message = (
            f"Episodes with the same {name!r} {wider} If they are copies, as after a bad join, "
            f"drop those. If that is one person or site, read the log with unit={name!r}. If the "
            "episodes are independent, say so with unit=False."
        )
    yield tested(
        "repeated-units",
        effect,
        fails=bool(name) and effect > _LEAST_EFFECT,
        notable=bool(clear),
        message=message,
        assumes=assumes,
        bias_bound=BiasBound(noise, noise).times(effect**0.5 - 1),
    )


@cached
def _are_summaries(data: Batch) -> bool:
    """Return whether counted rewards take many values, yet only one in each cell that recurs."""
    if data.longest > 1 or not data.finite:
        return False
    cell, kinds = combine(data.cells.state, data.cells.action), np.unique(data.log.reward)
    pairs = combine(cell, np.searchsorted(kinds, data.log.reward))
    return bool(len(kinds) > 2 and pairs.max() == cell.max() < data.episodes / _COPIES_IN_A_CELL)


@cached
def _in_logged_returns(data: Batch) -> list[Clustering]:
    """Return the tests of the columns on all episodes' returns, which show a person's level best."""
    first = leading(data)
    return list(clusterings(data, by_labels(data), logged_influence(first, first.log.reward)))
