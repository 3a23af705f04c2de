"""The other outcomes of a decision. People may leave because of any of them."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from opegym_core.arrays import FloatArray
from opegym_core.data.log import Log

# A mark on the column itself follows it into every group and resample.
_MARK = {b"opegym_role": b"outcome"}


def with_outcomes_marked(log: Log, names: Collection[str]) -> Log:
    """Return the log with these extra columns marked as outcomes, and the reward added to them."""
    import pyarrow as pa

    if log.extras is None:
        return log
    table, own = log.extras, log.info.outcome
    if own not in table.column_names:
        table = table.append_column(own, pa.array(log.reward))
    fields = [f.with_metadata(_MARK) if f.name in (own, *names) else f for f in table.schema]
    return replace(log, extras=pa.Table.from_arrays(table.columns, schema=pa.schema(fields)))


def outcome_names(log: Log) -> list[str]:
    return [] if log.extras is None else [f.name for f in log.extras.schema if f.metadata == _MARK]


def all_outcomes(log: Log) -> list[FloatArray]:
    """Return the reward and each other outcome, by row. One that is pending holds 0."""
    found = [log.reward]
    for name in outcome_names(log):
        if log.extras is not None and name != log.info.outcome:
            found.append(np.nan_to_num(log.extras[name].cast("float64", safe=False).to_numpy()))
    return found
