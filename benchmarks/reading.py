"""`read_log` on a CSV file: its processor time beside `pandas.read_csv`, and as the rows grow.

One log has episodes, steps and whole-number states. The other has one step, four measurements and
a text label. Both have unused columns. Give `--quick` to leave out ten million rows.
"""

import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

import opegym
from timing import ratio, report, seconds

ROWS, STEPS = 1_000_000, 20
FEATURES = ["x0", "x1", "x2", "x3"]


def unused(rng, rows):
    return {
        "site": pa.array(["north", "south", "east", "west"]).take(rng.integers(4, size=rows)),
        "cost": rng.gamma(2, 10, rows).round(2),
    }


def tabular(rng, rows, first):
    return {
        "episode": (first + np.arange(rows)) // STEPS,
        "step": np.arange(rows) % STEPS,
        "observation": rng.integers(50, size=rows),
        "action": rng.integers(4, size=rows),
        "reward": rng.normal(size=rows).round(4),
        "propensity": rng.choice([0.1, 0.2, 0.3, 0.4], rows),
        "terminated": np.arange(rows) % STEPS == STEPS - 1,
    }


def one_step(rng, rows, first):
    return {
        **{name: rng.normal(size=rows).round(5) for name in FEATURES},
        "action": pa.array(["call", "mail", "wait"]).take(rng.integers(3, size=rows)),
        "reward": rng.normal(size=rows).round(4),
        "propensity": rng.uniform(0.1, 0.9, rows).round(4),
    }


def write(path, columns, rows):
    rng = np.random.default_rng(0)
    options = pyarrow.csv.WriteOptions(include_header=False, quoting_style="none")
    with path.open("wb") as file:
        for first in range(0, rows, ROWS):
            table = pa.table(columns(rng, ROWS, first) | unused(rng, ROWS))
            if first == 0:
                file.write(",".join(table.column_names).encode() + b"\n")
            pyarrow.csv.write_csv(table, file, options)


def main(quick=False):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "log.csv"
        for columns, keywords in ((tabular, {}), (one_step, {"observation": FEATURES})):
            name, read = columns.__name__, partial(opegym.read_log, path, **keywords)
            write(path, columns, ROWS)
            slower = 1 / ratio(read, partial(pd.read_csv, path), repeats=5)
            report(f"{name}: a million rows, over pandas.read_csv", slower, 2, at_most=True)
            if not quick:
                small = seconds(read, repeats=3)
                write(path, columns, 10 * ROWS)
                growth = seconds(read, repeats=3) / small
                report(f"{name}: ten million rows, over one million", growth, 12, at_most=True)


if __name__ == "__main__":
    main(quick="--quick" in sys.argv)
