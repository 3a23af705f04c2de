"""This checkout beside the latest release: which results differ, and how the speed compares."""

import collections
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from timing import report

RELEASE = "efd4a00"
ROOT = Path(__file__).parents[1]
PACKAGES = ("app", "agents", "envs", "evaluators", "core")
TURNS = 9


def extract(folder, release=RELEASE):
    archive = subprocess.check_output(["git", "archive", release], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)


def start(checkout, script, *arguments):
    path = os.pathsep.join(str(Path(checkout, package)) for package in PACKAGES)
    return subprocess.Popen(
        [sys.executable, ROOT / "benchmarks" / script, *arguments],
        env=os.environ | {"PYTHONPATH": path},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def agree(theirs, ours):
    if isinstance(theirs, dict) and isinstance(ours, dict):
        return all(agree(value, ours.get(key)) for key, value in theirs.items())
    if isinstance(theirs, float) and isinstance(ours, float):
        both_nan = math.isnan(theirs) and math.isnan(ours)
        return both_nan or math.isclose(theirs, ours, rel_tol=1e-9, abs_tol=1e-9)
    return theirs == ours


def differences(theirs, ours):
    """Return the logs on which each method and field differs."""
    found = collections.defaultdict(list)
    for key, released in theirs.items():
        run, log = key.split(" | ")
        for field in ("refusal", "value", "interval", "verdict", "method"):
            if not agree(released.get(field), ours[key].get(field)):
                found[run, field].append(log)
    return found


def compare_results(release):
    workers = [start(checkout, "release_jobs.py", "results") for checkout in (release, ROOT)]
    theirs, ours = (json.loads(worker.communicate()[0]) for worker in workers)
    print(f"{len(theirs):,} results. These differ from the release's by more than 1e-9:")
    for (run, field), logs in sorted(differences(theirs, ours).items()):
        print(f"    {run}, {field}: {', '.join(logs)}")


def ask(worker, line):
    print(line, file=worker.stdin, flush=True)
    return worker.stdout.readline().strip()


def compare_speed(release):
    """The two checkouts take turns, since a shared machine's speed drifts."""
    theirs, ours = (start(checkout, "release_jobs.py", "times") for checkout in (release, ROOT))
    name, _ = theirs.stdout.readline().strip(), ours.stdout.readline()
    while name:
        ratios = [float(ask(ours, "run")) / float(ask(theirs, "run")) for _ in range(1 + TURNS)]
        report(f"{name}: time / the release's", statistics.median(ratios[1:]), 1.2, at_most=True)
        name, _ = ask(theirs, ""), ask(ours, "")


def main():
    with tempfile.TemporaryDirectory() as release:
        extract(release)
        compare_results(release)
        compare_speed(release)
