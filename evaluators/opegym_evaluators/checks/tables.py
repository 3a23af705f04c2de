"""What a user's own table takes for granted, whatever the method."""

from collections.abc import Iterator

from opegym_evaluators.checks.censoring import check_censoring
from opegym_evaluators.checks.reward_drift import check_reward_drift
from opegym_evaluators.checks.units import check_independence, check_unit_count
from opegym_evaluators.results import Finding, assumed
from opegym_evaluators.sample import Sample, effective_count

_UNSAMPLED = (
    "No rows were left out for their action or outcome. If they were sampled at known rates, name "
    "the column of inverse rates with read_log(weight=)."
)
_WEIGHTED = "Each episode was kept with a chance in inverse proportion to its weight."


def check_table(sample: Sample, allows_for_drop_out: bool) -> Iterator[Finding]:
    info, units = sample.info, sample.units
    if units.declared is not None:
        yield assumed("repeated-units", f"The log's {units.count:,} units are independent.")
        yield check_unit_count(effective_count(units.terms(sample.weights)))
    elif info.from_table and not info.independent:
        yield check_independence(sample)
    if sample.is_weighted or info.from_table:
        yield assumed("sampled-rows", _WEIGHTED if sample.is_weighted else _UNSAMPLED)
    if info.from_table or sample.is_censored:
        yield from check_censoring(sample, allows_for_drop_out)
    if info.from_table and sample.in_memory and sample.census.longest == 1 and info.ordered:
        yield check_reward_drift(sample)
