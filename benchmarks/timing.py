"""Timing and reporting for the benchmarks. Only ratios from one run mean anything."""

import statistics
import time
import tracemalloc


def _once(work):
    start = time.process_time()
    work()
    return time.process_time() - start


def seconds(work, repeats=5):
    """Return the least processor time that `work` takes, after one run to warm up."""
    work()
    return min(_once(work) for _ in range(repeats))


def ratio(ours, theirs, repeats=21):
    """Return the median, over turns, of the seconds of `theirs` over those of `ours`.

    A shared machine's speed drifts, so only times taken side by side are compared.
    """
    ours(), theirs()
    return statistics.median(_once(theirs) / _once(ours) for _ in range(repeats))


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
