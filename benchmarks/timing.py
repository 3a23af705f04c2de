"""Timing and reporting for the benchmarks. Only ratios from one run mean anything."""

import multiprocessing
import resource
import signal
import statistics
import subprocess
import sys
import time
import tracemalloc
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

IMPORTS = ["-c", "import pandas, scipy.stats"]


class Timed(NamedTuple):
    about: str
    seconds: float
    result: str
    loaded_torch: bool


def process_seconds(arguments, python=sys.executable, **settings):
    """Return the processor time of a new Python process, summed over its threads."""
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    subprocess.run([python, *arguments], stdout=subprocess.PIPE, check=True, **settings)
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def import_seconds():
    """Return the unit of waiting: the time to start Python and import pandas and scipy.stats."""
    return statistics.median(process_seconds(IMPORTS) for _ in range(3))


def forked(function, *arguments):
    """Return the function's result from a copy of this process, so that it leaves nothing warm."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        return process.submit(function, *arguments).result()


def first_call(prepare, limit):
    """Time the call that `prepare` returns beside its description, in a fork, for `limit` seconds."""
    return forked(_first_call, prepare, limit)


def _first_call(prepare, limit):
    about, call = prepare()
    signal.signal(signal.SIGPROF, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_PROF, limit)
    start = time.process_time()
    try:
        result = call()
    except KeyboardInterrupt:
        result = "stopped"
    seconds = time.process_time() - start
    signal.setitimer(signal.ITIMER_PROF, 0)
    return Timed(about, seconds, result if isinstance(result, str) else "", "torch" in sys.modules)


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
