"""What a user's own table takes for granted, whatever the method."""

from collections.abc import Iterator

from opegym_core.arrays import FloatArray
from opegym_core.data.time_limit import NO_TIME_LIMIT
from opegym_core.files.reading.layout import ABSENT_COLUMN
from opegym_core.files.scanning.survey import UNORDERED
from opegym_evaluators.checks.censoring import check_censoring
from opegym_evaluators.checks.improbable import LEAST_SAMPLE_SIZE
from opegym_evaluators.checks.reward_drift import check_reward_drift
from opegym_evaluators.checks.units import check_independence, check_unit_count
from opegym_evaluators.results import Finding, assumed, tested, untested
from opegym_evaluators.sample import Question, Sample, effective_count
from opegym_evaluators.sample.excerpt import check_on_excerpt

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


def check_table(question: Question, allows_for_drop_out: bool) -> Iterator[Finding]:
    sample = question.sample
    info, units = sample.info, sample.units
    if units.declared is not None:
        yield assumed("repeated-units", f"The log's {units.count:,} units are independent.")
        yield check_unit_count(effective_count(sample.shared_sum(_weight_sums)[0]))
    elif info.from_table and not info.independent:
        yield check_independence(sample)
    if sample.is_weighted or info.from_table:
        yield assumed("sampled-rows", _WEIGHTED if sample.is_weighted else _UNSAMPLED)
    if NO_TIME_LIMIT in info.notes:
        yield assumed("unfinished-episodes", NO_TIME_LIMIT)
    if absent := [note for note in info.notes if note.startswith(ABSENT_COLUMN)]:
        yield tested("absent-column", None, fails=True, message=f"{absent[0]} {_FILL_IN}")
    if sample.is_weighted:
        yield from _check_weights(sample)
    if info.from_table or sample.is_censored:
        yield from check_censoring(question, allows_for_drop_out)
    if info.from_table and not sample.in_memory and "action_mask" not in sample.census.lacks:
        yield untested("no-overlap", "Masks do not apply on shards. Open the log with read_log.")
    if info.from_table and sample.census.longest == 1:
        if info.ordered:
            yield check_on_excerpt("reward-drift", sample.thinned, check_reward_drift)
        elif UNORDERED in info.notes:
            yield untested("reward-drift", _NOT_SORTED)


def _weight_sums(part: Sample) -> tuple[FloatArray, float]:
    """Return the sampling weights by influence term, and the sum of their squares."""
    return part.units.terms(part.weights), float(part.weights @ part.weights)


def _check_weights(sample: Sample) -> Iterator[Finding]:
    size = sample.episodes**2 / sample.shared_sum(_weight_sums)[1]
    if size < LEAST_SAMPLE_SIZE:
        message = f"The sampling weights leave {size:.1f} episodes in effect. {_CAP}"
        yield tested("low-sample-size", size, fails=True, message=message)
    # A fault could move the estimate, and yet hide from tests on a much smaller log.
    if (left := sample.thinned.episodes) < min(_ENOUGH_TO_TEST, size / _MOST_THINNING):
        reason = f"The sampling weights leave only {left:,} episodes to test the log by. {_CAP}"
        yield untested("sampled-rows", reason)
