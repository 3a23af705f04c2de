"""What `auto` says of twelve checkpoints from their training log, against Monte Carlo."""

import argparse
import resource
import time

import numpy as np
import pandas as pd

import opegym
import training_runs
from timing import import_seconds, report

SEED = 1  # The simulator was developed on seed 0.
TRUTH_ERRORS = 2  # A result misses if it is this many of the truth's standard errors from it.


def first_fifth(log):
    return log[: int(np.searchsorted(np.cumsum(log.lengths), log.steps / 5))]


def rows(task, seed, part):
    log, targets, truth = training_runs.load(task, seed)
    start = time.process_time()
    found = opegym.compare(log if part == "whole" else first_fifth(log), targets).estimates
    seconds = time.process_time() - start
    spread = np.ptp([truth[name]["1.0"][0] for name in targets])
    for name in targets:
        estimate = found[name]
        (value, error), (low, high) = truth[name]["1.0"], estimate.interval
        yield {
            "part": part,
            "task": task,
            "target": name,
            "method": estimate.method,
            "truth": value,
            "value": estimate.value,
            "error": abs(estimate.value - value) / spread,
            "width": (high - low) / spread,
            "supported": estimate.verdict == "supported",
            "misses": max(low - value, value - high) > TRUTH_ERRORS * error,
            "misses_exactly": value not in estimate.interval,
            "warnings": " ".join(warning.code for warning in estimate.warnings),
            "seconds": seconds,
        }


def summary(table):
    supported = table[table.supported]
    return pd.Series(
        {
            "error": table.error.mean(skipna=False),
            "rank correlation": table.truth.corr(table.value, method="spearman"),
            "supported": len(supported),
            "miss": supported.misses.sum(),
            "miss, truth taken as exact": supported.misses_exactly.sum(),
            "median width": table.width.median(),
            "seconds": table.seconds.max(),
        }
    )


def judge(table):
    by_task = table.groupby(["part", "task"], sort=False).apply(summary)
    print(by_task.round(3).to_string())
    for part, results in table.groupby("part", sort=False):
        most = 0.07 if part == "whole" else 0.1
        missed = (results.misses & results.supported).sum() / max(results.supported.sum(), 1)
        report(f"{part} logs: supported results that miss", missed, most, at_most=True)
        if part == "whole":
            means = by_task.loc[part].mean(skipna=False)
            report("error over the range of true values", means["error"], 0.05, at_most=True)
            report("rank correlation", means["rank correlation"], 0.9)
            report("results that are supported", results.supported.mean(), 0.7)
            report("median width over that range", results.width.median(), 0.25, at_most=True)


def main(tasks=tuple(training_runs.TASKS), seed=SEED, table_path=None):
    table = pd.DataFrame(
        row for part in ("whole", "fifth") for task in tasks for row in rows(task, seed, part)
    )
    if table_path:
        table.to_csv(table_path, index=False)
    judge(table)
    whole, unit = table[table.part == "whole"].groupby("task").seconds.max(), import_seconds()
    for task, seconds in whole.filter(["CartPole", "Pendulum"]).items():
        report(f"{task}: twelve checkpoints, in imports", seconds / unit, 12, at_most=True)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    report("the process's peak memory, in GB", peak, 2, at_most=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", default=list(training_runs.TASKS))
    parser.add_argument("--seed", type=int, default=SEED)
    parser.add_argument("--table-path", help="a CSV file for the result on each target")
    main(**vars(parser.parse_args()))
