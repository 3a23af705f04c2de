"""`auto` on 50,000 steps of each Markov panel, in a new process, over the time to import pandas and SciPy."""

import resource
import statistics
import subprocess
import sys
from unittest import mock

import numpy as np

from timing import report

FAMILIES = ("clinic", "warehouse", "subscribers", "stages", "heating")
STEPS, LOGS, SEED = 50_000, 4, 11


def once(family, number):
    """Print the seconds of a process's first call, and whether that loaded PyTorch."""
    import time

    import opegym
    from opegym.studies.generator import FAMILIES, process

    with mock.patch.multiple(process, log_size=lambda rng: STEPS, _TRUTH_FACTOR=1, _CELL_FACTOR=1):
        problem = FAMILIES[family].draw(np.random.default_rng([SEED, int(number)]))
    log, start = problem.log, time.process_time()
    found = opegym.evaluate(log, problem.target)
    print(
        time.process_time() - start,
        "torch" in sys.modules,
        found.method,
        problem.traits["drop_out"],
    )


def import_seconds():
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run([sys.executable, "-c", "import pandas, scipy.stats"], check=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main():
    ratios = []
    for family in FAMILIES:
        unit = min(import_seconds(), import_seconds())
        for number in range(LOGS):
            command = [sys.executable, __file__, family, str(number)]
            seconds, torch, method, drop_out = subprocess.check_output(command, text=True).split()
            ratios.append(float(seconds) / unit)
            print(f"{family:<12} {ratios[-1]:5.2f}  {method}, PyTorch {torch}, drop-out {drop_out}")
    report("the median, in imports", statistics.median(ratios), 2, at_most=True)
    report("the slowest, in imports", max(ratios), 2, at_most=True)


if __name__ == "__main__":
    once(*sys.argv[1:]) if sys.argv[1:] else main()
