"""How the time and memory of `auto` grow with ten times the rows, length, features, actions or policies.

Each job is `read_log` and then `evaluate`, or `compare` for several policies. It runs in a process
of its own, forked from one that other logs have warmed up. Memory is the peak beyond what that
process held at the start. Name cases to run only those: `python benchmarks/growth.py features`.
"""

import resource
import sys
import time

import numpy as np

import opegym
from draws import Size, draw_table, draw_targets, read
from timing import forked, report

MOST_GROWTH = 12


# Each base takes a second or more, so that fixed costs do not hide the growth.
CASES = {
    "table-rows": (Size(140_000, 10), "episodes"),
    "table-length": (Size(30_000, 50), "length"),
    "table-actions": (Size(170_000, 10, actions=10), "actions"),
    "table-policies": (Size(55_000, 10, policies=10), "policies"),
    "rows": (Size(50_000, features=10), "episodes"),
    "features": (Size(10_000, features=100), "features"),
    "actions": (Size(50_000, features=10, actions=20), "actions"),
    "policies": (Size(20_000, features=10, policies=10), "policies"),
    "episodes": (Size(18_000, 10, features=10), "episodes"),
    "length": (Size(18_000, 10, features=10), "length"),
    "features-in-episodes": (Size(20_000, 5, features=30), "features"),
    "actions-in-episodes": (Size(36_000, 5, features=10), "actions"),
    "policies-in-episodes": (Size(3_500, 5, features=10, policies=10), "policies"),
}


def answer(table, size):
    """Targets are near enough to the logger for weights to serve at every length."""
    log, targets = read(table, size), draw_targets(size, 0.05)
    if size.policies == 1:
        return opegym.evaluate(log, targets["policy 0"])
    return opegym.compare(log, targets).estimates["policy 0"]


def peak_bytes():
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def measure_here(size):
    held = peak_bytes()
    table, start = draw_table(size), time.process_time()
    found = answer(table, size)
    result = f"{found.value:.6f} {found.interval} by {found.method}, {found.verdict}"
    return time.process_time() - start, peak_bytes() - held, result


def measure(size):
    seconds, memory, result = forked(measure_here, size)
    print(f"    {size}: {seconds:.2f} s, {memory / 1e6:.0f} MB, {result}", flush=True)
    return np.array([seconds, memory])


def warm_up():
    """Compile every loop, so that no base includes that."""
    for size in (Size(30_000, 10, policies=2), Size(1000, features=2), Size(35_000, 3, features=2)):
        answer(draw_table(size), size)


def main(names=()):
    warm_up()
    for name in names or CASES:
        base, grown = CASES[name]
        before = measure(base)
        growth = measure(base._replace(**{grown: 10 * getattr(base, grown)})) / before
        for what, figure in zip(("time", "memory"), growth, strict=True):
            report(f"{name}: {what} at ten times the {grown}", figure, MOST_GROWTH, at_most=True)


if __name__ == "__main__":
    main(sys.argv[1:])
