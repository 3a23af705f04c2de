"""What a user's own table takes for granted, whatever the method."""

from collections.abc import Iterator

from opegym_core.data.time_limit import NO_TIME_LIMIT
from opegym_core.files.reading.layout import ABSENT_COLUMN
from opegym_core.files.scanning.survey import UNORDERED
from opegym_evaluators.data import Batch, Estimand, effective_count
from opegym_evaluators.premises.censoring import check_censoring
from opegym_evaluators.premises.improbable import LEAST_SAMPLE_SIZE
from opegym_evaluators.premises.reward_drift import check_reward_drift
from opegym_evaluators.premises.units import check_independence, check_unit_count
from opegym_evaluators.results import Finding, assumed, tested, untested

_UNSAMPLED = (
    "No rows were left out for their action or outcome. If they were sampled at known rates, name "
    "the column of inverse rates with read_log(weight=)."
)
_WEIGHTED = "Each episode was kept with a chance in inverse proportion to its weight."
_CAP = "Keep more of the kind that weighs most, or evaluate that kind apart."
_NOT_SORTED = (
    "A scan cannot put the rows in order of time. Sort the files, or open the log with read_log. If "
    "their order means nothing, say so with ordered=False."
)
_FILL_IN = "Add the column to every file. Leave its cells empty only where nobody knew the value."
_ENOUGH_TO_TEST, _MOST_THINNING = 2000, 5


def check_table(estimand: Estimand, allows_for_drop_out: bool) -> Iterator[Finding]:
    data = estimand.data
    info, clusters = data.info, data.clusters
    if clusters.declared is not None:
        yield assumed("repeated-units", f"The log's {clusters.count:,} units are independent.")
        yield check_unit_count(effective_count(data.clusters.sums(data.weights)))
    elif info.from_table and not info.independent:
        yield check_independence(data)
    if data.is_weighted or info.from_table:
        yield assumed("sampled-rows", _WEIGHTED if data.is_weighted else _UNSAMPLED)
    if NO_TIME_LIMIT in info.notes:
        yield assumed("unfinished-episodes", NO_TIME_LIMIT)
    if absent := [note for note in info.notes if note.startswith(ABSENT_COLUMN)]:
        yield tested("absent-column", None, fails=True, message=f"{absent[0]} {_FILL_IN}")
    if data.is_weighted:
        yield from _check_weights(data)
    if info.from_table or data.is_censored:
        yield from check_censoring(estimand, allows_for_drop_out)
    if info.from_table and data.longest == 1:
        if info.ordered:
            yield check_reward_drift(data)
        elif UNORDERED in info.notes:
            yield untested("reward-drift", _NOT_SORTED)


def _check_weights(data: Batch) -> Iterator[Finding]:
    size = effective_count(data.weights)
    if size < LEAST_SAMPLE_SIZE:
        message = f"The sampling weights leave {size:.1f} episodes in effect. {_CAP}"
        yield tested("low-sample-size", size, fails=True, message=message)
    # A fault could move the estimate, and yet hide from tests on a much smaller log.
    if (left := data.thinned.episodes) < min(_ENOUGH_TO_TEST, size / _MOST_THINNING):
        reason = f"The sampling weights leave only {left:,} episodes to test the log by. {_CAP}"
        yield untested("sampled-rows", reason)
