"""`auto` on logs of many items: its time beside the first release's, and its time and memory by items.

Each row has five categorical columns, an item drawn uniformly, its recorded propensity and a click.
The target is uniform. A time is of `read_log` and `evaluate`, in a process of its own that a small
log has warmed up.
"""

import json
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

import opegym
import release
from timing import report

CATEGORIES, CLICK_RATE = (3, 3, 5, 8, 8), 0.1
TURNS = 3
FIRST_RELEASE = "1abf003"  # The goal of a tenth is a tenth of its time.


def clicks(rows, items):
    rng = np.random.default_rng(0)
    table = {
        f"user{place}": np.array([f"c{label}" for label in range(count)])[
            rng.integers(count, size=rows)
        ]
        for place, count in enumerate(CATEGORIES)
    }
    action, reward = rng.integers(items, size=rows), 1.0 * (rng.random(rows) < CLICK_RATE)
    return pd.DataFrame(table).assign(action=action, reward=reward, propensity=1 / items)


def evaluated(table):
    log = opegym.read_log(table, observation=list(table)[: len(CATEGORIES)])
    return opegym.evaluate(log, "uniform")


def measure_here(rows, items):
    evaluated(clicks(1000, 3))
    table = clicks(rows, items)
    start = time.process_time()
    found = evaluated(table)
    seconds = time.process_time() - start
    peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]
    return {
        "seconds": seconds,
        "bytes": int(peak) * 1024,
        "result": f"{found.value:.4f} {found.interval} by {found.method}, {found.verdict}",
    }


def measure(checkout, rows, items):
    worker = release.start(checkout, Path(__file__).name, str(rows), str(items))
    found = json.loads(worker.communicate()[0])
    print(
        f"    {'ours' if checkout == release.ROOT else 'release'}, {rows:,} rows, {items:,} items: "
        f"{found['seconds']:.2f} s, {found['bytes'] / 1e9:.2f} GB, {found['result']}"
    )
    return found


def beside_the_release():
    with tempfile.TemporaryDirectory() as folder:
        release.extract(folder, FIRST_RELEASE)
        theirs, ours = (measure(checkout, 10_000, 80) for checkout in (folder, release.ROOT))
    share = ours["seconds"] / theirs["seconds"]
    report("10,000 rows, 80 items: time / the first release's", share, 0.1, at_most=True)


def by_items():
    turns = [[measure(release.ROOT, 100_000, items) for items in (20, 2000)] for _ in range(TURNS)]
    growth = statistics.median(many["seconds"] / few["seconds"] for few, many in turns)
    report("100,000 rows: time for 2,000 items / for 20", growth, 3, at_most=True)
    peak = max(many["bytes"] for _, many in turns)
    report("100,000 rows, 2,000 items: GB, whole process", peak / 1e9, 1, at_most=True)


def main():
    print(f"True value {CLICK_RATE}")
    beside_the_release()
    by_items()


if __name__ == "__main__":
    print(json.dumps(measure_here(*map(int, sys.argv[1:]))))
