"""Timing and reporting for the benchmarks. Only ratios from one run mean anything."""

import time
import tracemalloc


def seconds(work, repeats=5):
    """Return the least processor time that `work` takes, after one run to warm up."""
    work()
    times = []
    for _ in range(repeats):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return min(times)


def ratio(ours, theirs, repeats=7):
    """Return the seconds of `theirs` over those of `ours`, taking turns so that load hits both."""
    pairs = [(seconds(ours, 1), seconds(theirs, 1)) for _ in range(repeats)]
    return min(pair[1] for pair in pairs) / min(pair[0] for pair in pairs)


def peak_bytes(work):
    """Return the most memory that Python and NumPy hold during `work`, beyond its inputs."""
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def report_memory(ours, theirs):
    print(f"    peak memory: ours {ours / 1e6:.1f} MB, theirs {theirs / 1e6:.1f} MB", flush=True)


def report(what, figure, target, at_most=False):
    met = figure <= target if at_most else figure >= target
    goal = f"at {'most' if at_most else 'least'} {target:g}"
    print(f"{what:<72} {figure:>9.3g}  ({goal}: {'met' if met else 'MISSED'})", flush=True)
