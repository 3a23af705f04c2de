"""What `exam.py` runs in the release: for each line of input, draw a problem and evaluate it."""

import importlib
import json
import math
import sys
import time
from pathlib import Path

import numpy as np

import opegym
from opegym import studies

REFUSED = {
    "value": math.nan,
    "interval": [-math.inf, math.inf],
    "method": "refused",
    "verdict": "unidentified",
}


def families():
    """Load this checkout's generator, which the release lacks, on top of the release's `read_log`."""
    studies.__path__.append(str(Path(__file__).parents[1] / "app/opegym/studies"))
    return importlib.import_module("opegym.studies.generator").FAMILIES


def answer(problem):
    try:
        found = opegym.evaluate(problem.log, problem.target)
    except opegym.OpegymError:
        return REFUSED
    interval = [found.interval.low, found.interval.high]
    return {
        "value": found.value,
        "interval": interval,
        "method": found.method,
        "verdict": found.verdict,
    }


def main():
    by_name = families()
    for name, seed in map(json.loads, sys.stdin):
        problem = by_name[name].draw(np.random.default_rng(seed))
        start = time.process_time()
        found = answer(problem) | {"seconds": time.process_time() - start}
        known = {"truth": problem.truth, "kind": problem.kind, "traits": problem.traits}
        print(json.dumps(found | known), flush=True)


if __name__ == "__main__":
    main()
