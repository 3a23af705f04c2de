"""Episodes that belong together: those with one label, those that ran side by side, and copies."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.lib.stride_tricks import sliding_window_view
from scipy.special import chdtrc, ndtr

from opegym_core.arrays import FloatArray, IntArray, ratio, totals
from opegym_core.data import spaces
from opegym_core.data.log import Log, concatenate
from opegym_core.policies.replay import table_rows
from opegym_evaluators.data import MOST_TESTED, Batch, cached, combine
from opegym_evaluators.data.independence import matched_chi_square_p
from opegym_evaluators.data.outcomes import outcome_names
from opegym_evaluators.premises.influence import first_actions, start_times

_FEWEST_LABELS = 20  # A shorter list is one of regions or segments, unless its name says otherwise.
_ID_NAME = re.compile(
    r"(?i:(^|[^a-z])(u?u?id|key)s?$|user|person|patient|customer|client|subject|member|account)|[a-z]I[dD]$"
)
_RUN, _MOST_REPLAYED_STEPS = 20, 500_000
_LARGEST_BEND = 10  # In variances. One special value, such as a pulse of 0, must not decide.


class Grouping(NamedTuple):
    """Each episode's group by the column of this `name`. A `measurement`'s groups may follow a trend."""

    name: str
    group: IntArray
    measurement: bool = False


class Clustering(NamedTuple):
    """The p-value that a grouping is of no account, and by how much it multiplies the variance."""

    p_value: float
    design_effect: float
    name: str


def leading(data: Batch) -> Batch:
    """Return the first episodes, since in a random sample few ids would repeat."""
    return _leading(data) if data.is_partial or data.episodes > MOST_TESTED else data


@cached
def _leading(data: Batch) -> Batch:
    return Batch(concatenate(list(data.whole.leading(MOST_TESTED)))[:MOST_TESTED])


@cached
def by_labels(data: Batch) -> list[Grouping]:
    """Return the grouping by each unused column that could hold ids which repeat."""
    if data.log.extras is None or (log := leading(data).log).extras is None:
        return []
    table = log.extras.drop_columns(outcome_names(log))
    table = table if log.steps == len(log) else table.take(log.first_rows)
    columns, action = zip(table.column_names, table.columns, strict=True), first_actions(log)
    found = [x for name, column in columns for x in _by_column(name, column, action)]
    if not log.info.counted_rows:
        return found
    rows = len(np.unique(table_rows(log)[log.first_rows]))
    return [x for x in found if x.group.max() + 1 < rows]  # The others only name the counted rows.


def _by_column(name: str, column: pa.ChunkedArray, action: IntArray) -> Iterator[Grouping]:
    """Yield the grouping by one column, unless its values cannot be ids that repeat."""
    import pandas as pd

    kind = column.type
    if pa.types.is_nested(kind) or pa.types.is_temporal(kind):  # The test for drift reads time.
        return
    values, is_named = column.to_pandas(), _ID_NAME.search(name) is not None
    if pa.types.is_floating(kind) and (values % 1 > 0).any():
        return
    measurement = values.dtype.kind in "iuf" and not is_named
    group, labels = pd.factorize(values, sort=measurement)
    gaps = group < 0
    # Several stores for each action, which each got only that one, are the units of an experiment.
    one_action_each = combine(group, action).max() + 1 == len(labels) + gaps.any()
    is_assigned = one_action_each and action.any() and len(labels) >= 3 * (action.max() + 1)
    fewest = 3 if is_named or is_assigned else _FEWEST_LABELS
    if fewest <= len(labels) < (~gaps).sum() - _FEWEST_LABELS:
        group[gaps] = len(labels) + np.arange(gaps.sum())  # Each may be anyone's.
        yield Grouping(name, group.astype(np.int64), measurement and not is_assigned)


@cached
def side_by_side(data: Batch) -> list[Grouping]:
    """Return the grouping of episodes that parallel environments began at about the same time.

    It is in order, so that a learner's progress does not count.
    """
    if data.log.env_index is None or not np.ptp(data.log.env_index):
        return []
    log = leading(data).log
    wave = combine(start_times(log) // int(np.median(log.lengths)))
    is_testable = _FEWEST_LABELS <= wave.max() < len(wave) // 2
    return [Grouping("", wave, measurement=True)] if is_testable else []


def clusterings(data: Batch, groupings: list[Grouping], terms: FloatArray) -> Iterator[Clustering]:
    """Yield the test of each grouping on the influence terms of the `leading` episodes."""
    terms = ratio(terms, np.abs(terms).max())
    for name, group, measurement in groupings:
        # A column that only repeats the action or the observation groups nobody.
        cell = _first_cells(data) if name else np.zeros_like(group)
        residual = terms - (totals(cell, terms, 0) / np.bincount(cell))[cell]
        if residual @ residual > 1e-12 * (terms @ terms):
            yield Clustering(*(_roughness if measurement else _spread)(group, residual), name)


@cached
def _first_cells(data: Batch) -> IntArray:
    """Return a number for each leading episode's first action, and its observation if that is discrete."""
    log = leading(data).log
    if not data.discrete:
        return first_actions(log)
    seen = spaces.to_index(log.info.observation_space, log.observation[log.first_rows])
    return combine(seen, first_actions(log))


def _spread(group: IntArray, terms: FloatArray) -> tuple[float, float]:
    """Return the p-value and the design effect, from how far the groups' sums vary (Kish, 1965)."""
    sums, squares, fourths = (totals(group, terms**power, 0) for power in (1, 2, 4))
    by_group, by_episode = float(sums @ sums), float(squares.sum())
    # Rare, large terms may meet in one group by chance.
    variance = max(2 * float(squares @ squares - fourths.sum()), 0) + 4 * float(np.max(terms**4))
    return matched_chi_square_p(by_group, by_episode, variance), by_group / by_episode


def _roughness(group: IntArray, terms: FloatArray) -> tuple[float, float]:
    """Return the p-value and the design effect from second differences, which take out any trend."""
    sizes, near = np.bincount(group), np.ones(3)
    bends = np.diff(totals(group, terms, 0) / sizes, 2)
    squares, rows = (np.convolve(x, near, "valid") for x in (totals(group, terms**2, 0), sizes))
    variance = squares / rows * np.convolve(1 / sizes, [1, 4, 1], "valid")
    effect = float(np.average(ratio(bends**2, variance).clip(max=_LARGEST_BEND), weights=rows - 3))
    freedom = (rows - 3).sum() ** 2 / ((rows - 3) ** 2).sum() / 2  # Neighbouring bends overlap.
    return float(chdtrc(freedom, freedom * effect)), effect


@cached
def copies_p(data: Batch) -> float:
    """Return the p-value that equal episodes are no more frequent than independent draws make them.

    If f(k) episodes occur k times each, then k!·f(k) is log-convex whatever they are drawn from. A
    log in which many occur twice, and few once or three times, breaks that.
    """
    digests = np.concatenate(data.whole.sum(_digests, 1 + data.whole.episodes // MOST_TESTED))
    times = np.unique(digests, return_counts=True)[1]
    frequency = np.bincount(times, minlength=3).astype(np.float64)
    roots, k = np.sqrt(np.append(frequency, 0)), np.arange(2, len(frequency))
    # The root of a count has a standard error of a half.
    allowed = np.sqrt(np.sqrt((k + 1) / k) * (roots[k - 1] + 1) * (roots[k + 1] + 1))
    return float(ndtr(-2 * (roots[k] - allowed).max()))


@cached
def replayed_share(data: Batch) -> float:
    """Return the share of a log that repeats an earlier run of varied episodes, as a reused seed does.

    Single episodes of an environment recur by chance, and such runs do not. A long log gets 0 unread.
    """
    if data.episodes <= _RUN or data.is_partial or data.steps > _MOST_REPLAYED_STEPS:
        return 0.0
    runs = sliding_window_view(_digests(data, 1)[0], _RUN)
    keys = runs @ np.arange(1, 2 * _RUN, 2)
    repeated = np.delete(np.arange(len(keys)), np.unique(keys, return_index=True)[1])
    some = np.sort(runs[repeated[:: 1 + len(repeated) // 1000]], axis=1)
    is_varied = np.count_nonzero(np.diff(some), axis=1) >= _RUN / 2
    return float(ratio(is_varied.sum(), len(some))) * len(repeated) / len(keys)


def _digests(batch: Batch, one_in: int) -> list[IntArray]:
    """Return a number for each episode's rows, of `one_in` so many. Copies are kept or left together."""
    log = batch.log
    rows = log.reward * np.pi + log.step
    for values in (log.observation, log.action, *_time_stamps(log)):
        columns = np.nan_to_num(values.reshape(log.steps, -1))
        rows = rows * np.e + np.einsum(
            "ij,j->i", columns, np.sqrt(np.arange(columns.shape[1]) + 2.1)
        )
    bits = rows.view(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    digests = np.add.reduceat(bits ^ (bits >> np.uint64(32)), log.first_rows)
    return [digests[digests % np.uint64(one_in) == 0].astype(np.int64)]


def _time_stamps(log: Log) -> list[FloatArray]:
    """Return the unused columns of times, which tell copies from rows that are equal by chance."""
    columns = [] if log.extras is None else log.extras.columns
    stamps = (x.cast("int64") for x in columns if pa.types.is_timestamp(x.type))
    return [x.fill_null(0).to_numpy() % 1_000_003 / 7 for x in stamps]
