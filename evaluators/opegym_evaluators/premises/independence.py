"""Do several episodes belong to one person?"""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from scipy.special import chdtrc

from opegym_core.arrays import FloatArray, IntArray, ratio, totals
from opegym_core.data import spaces
from opegym_core.data.joining import join_extras
from opegym_core.data.log import Log
from opegym_evaluators.data import (
    Batch,
    CountTable,
    Estimand,
    cached,
    combine,
    common,
    effective_count,
)
from opegym_evaluators.data.outcomes import outcome_names
from opegym_evaluators.nuisance.model_errors import first_order_errors
from opegym_evaluators.nuisance.propensities import design_effect
from opegym_evaluators.nuisance.rollout import roll_out
from opegym_evaluators.results import Finding, Score, assumed, tested, untested

LEAST_SAMPLE_SIZE = 50  # Below this, Student's interval for weighted means covers too seldom.
_FEWEST_EPISODES = 20
_CAP = "Keep more of the kind that weighs most, or evaluate that kind apart."
_ENOUGH_TO_TEST, _MOST_THINNING = 2000, 5

_FEWEST_UNITS = 10  # In effect. With fewer, their own spread is too poor a guide.
_FEWEST_UNITS_A_CELL, _MOST_ON_PRIVATE_CELLS = 5, 0.1
_FEWEST_GROUPS, _MANY_GROUPS = 10, 100
_LEAST_EFFECT, _LEVEL = 1.25, 1e-3
_SMOOTH = 0.4  # Neighbouring ages have like outcomes, and neighbouring ids do not.
_MOST_EPISODES, _MOST_ACTIONS = 200_000, 20
_ID_NAME = re.compile(
    r"(?i:(^|[^a-z])(u?u?id|key)s?$|user|person|patient|customer|client|subject|member|account)|[a-z]I[dD]$"
)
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
    elif data.info.from_table and not data.info.independent:
        yield _check_columns(data)
    if data.is_weighted:
        yield from _check_weights(data)


def check_episode_count(data: Batch) -> Finding:
    count = data.clusters.count
    advice = f"Collect at least {_FEWEST_EPISODES - count} more."
    kind = "episodes" if data.clusters.declared is None else "units"
    message = f"{count} {kind} are too few to judge an interval by. {advice}"
    return tested("few-episodes", count, fails=count < _FEWEST_EPISODES, message=message)


def _check_weights(data: Batch) -> Iterator[Finding]:
    size = effective_count(data.weights)
    if size < LEAST_SAMPLE_SIZE:
        message = f"The sampling weights leave {size:.1f} episodes in effect. {_CAP}"
        yield tested("low-sample-size", size, fails=True, message=message)
    # A fault could move the estimate, and yet hide from tests on a much smaller log.
    if (left := data.thinned.episodes) < min(_ENOUGH_TO_TEST, size / _MOST_THINNING):
        reason = f"The sampling weights leave only {left:,} episodes to test the log by. {_CAP}"
        yield untested("sampled-rows", reason)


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


@cached
def _check_columns(data: Batch) -> Finding:
    """Return the check that no unused column of ids groups episodes with like returns."""
    if data.log.extras is None:
        return assumed("repeated-units", _INDEPENDENT)
    # It reads the first episodes, since in a random sample few ids would repeat.
    logs = data.whole.leading(_MOST_EPISODES) if data.is_partial else [data.log]
    parts = list(map(_Episodes.of, logs))
    if all(part.columns is None for part in parts):
        return assumed("repeated-units", _INDEPENDENT)
    firsts = join_extras([(part.columns, len(part.returns)) for part in parts])[:_MOST_EPISODES]
    residual = _residuals(parts)[:_MOST_EPISODES]
    found = [
        (_looks_like_ids(name, groups), design_effect(groups, residual), name)
        for name, column in zip(firsts.column_names, firsts.columns, strict=True)
        if (groups := _repeating_groups(column)) is not None
        and _share_residuals(
            groups, residual, ordered=column.type not in ("string", "large_string")
        )
    ]
    are_ids, effect, name = max(found, default=(False, 1.0, ""))
    return tested(
        "repeated-units",
        effect,
        fails=are_ids,
        notable=bool(found),
        message=f"Episodes with the same {name!r} have like outcomes. If that is one person, the "
        f"interval may be {effect**0.5:.1f} times too narrow: read the log with unit={name!r}. If "
        "the episodes are independent, say so with unit=False.",
        assumes=(_INDEPENDENT,),
    )


class _Episodes(NamedTuple):
    """Each episode's return and first action, and the unused columns of the first ones."""

    returns: FloatArray
    action: IntArray
    columns: pa.Table | None

    @classmethod
    def of(cls, log: Log) -> "_Episodes":
        actions, action = log.info.action_space, np.zeros(len(log), dtype=np.int64)
        if spaces.is_finite(actions):
            action = spaces.to_index(actions, log.action[log.first_rows])
        columns = log.extras
        if columns is not None:
            columns = columns.drop_columns(outcome_names(log)).take(log.first_rows[:_MOST_EPISODES])
        return cls(np.add.reduceat(log.reward, log.first_rows), action, columns)


def _residuals(parts: Sequence[_Episodes]) -> FloatArray:
    """Return each episode's return, less the mean of those that began with its action."""
    returns = np.concatenate([part.returns for part in parts])
    action = common(combine(np.concatenate([part.action for part in parts])), _MOST_ACTIONS)
    return returns - ratio(totals(action, returns, 0), np.bincount(action))[action]


def _repeating_groups(column: pa.ChunkedArray) -> IntArray | None:
    """Return each episode's group in sorted order, if the column could hold ids that repeat."""
    import pandas as pd

    values = column.to_pandas()
    is_whole = values.dtype.kind in "iu" or (values.dtype.kind == "f" and (values % 1 == 0).all())
    if not is_whole and column.type not in ("string", "large_string"):
        return None
    groups, labels = pd.factorize(values, sort=True, use_na_sentinel=False)
    return groups.astype(np.int64) if _FEWEST_GROUPS <= len(labels) <= 0.9 * len(groups) else None


def _share_residuals(groups: IntArray, residual: FloatArray, ordered: bool) -> bool:
    if design_effect(groups, residual) < _LEAST_EFFECT:
        return False
    sizes, sums = np.bincount(groups), totals(groups, residual, 0)
    scores = sums / np.sqrt(sizes * residual.var())
    # Rare large rewards make the groups' squares vary more than χ² would.
    kurtosis = np.mean(residual**4) / residual.var() ** 2
    spread = 1 + max(kurtosis - 3, 0) * np.mean(1 / sizes) / 2
    if chdtrc(len(sizes) / spread, scores @ scores / spread) > _LEVEL:
        return False
    return not ordered or scores[1:] @ scores[:-1] < _SMOOTH * (scores @ scores)


def _looks_like_ids(name: str, groups: IntArray) -> bool:
    """Return whether a column seems to name people. A short list may be regions, which do no harm."""
    return groups.max() >= _MANY_GROUPS or _ID_NAME.search(name) is not None
