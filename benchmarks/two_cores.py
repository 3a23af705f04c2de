"""A comparison of ten policies on two cores and on one, in wall time. It needs an idle machine.

Beside it is the same for the policies after the first, whose time includes the fits that all share.
"""

import os
import statistics
import subprocess
import sys
import time

import opegym
from draws import Size, draw_table, draw_targets, read
from timing import report

LOGS = {
    "a table of 2 million steps": Size(200_000, 10, policies=10),
    "one step with features": Size(100_000, features=20, policies=10),
    "episodes with features": Size(6_000, 5, features=10, policies=10),
}


def once(name):
    size = LOGS[name]
    table, targets = draw_table(size), draw_targets(size, 0.05)
    # Threads never call a user's policy, so each is given by its probabilities on the rows.
    if size.features:
        log = read(table, size)
        targets = {x: opegym.TargetRows(log, y).probabilities() for x, y in targets.items()}
    for asked in (1, 1, 10):  # The first only warms up.
        log, start = read(table, size), time.perf_counter()
        found = opegym.compare(log, dict(list(targets.items())[:asked]))
        print(time.perf_counter() - start)
    print(hash(tuple(x.interval for x in found.estimates.values())))


def run(name, cores):
    names = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
    settings = os.environ | dict.fromkeys(names, str(cores))
    _, *figures = subprocess.check_output([sys.executable, __file__, name], env=settings).split()
    return float(figures[0]), float(figures[1]), figures[2]


def main(turns=3):
    for name in LOGS:
        whole, later = [], []
        for _ in range(turns):
            (first, one, digits), (_, two, same_digits) = run(name, 1), run(name, 2)
            assert digits == same_digits, "The results depend on the number of cores."
            whole.append(one / two)
            later.append((one - first) / (two - first))
        report(f"{name}: times as fast on two cores", statistics.median(whole), 1.7)
        print(
            f"    {statistics.median(later):.2f} after the first, which is {first / one:.0%} of the work"
        )


if __name__ == "__main__":
    once(sys.argv[1]) if sys.argv[1:] else main()
