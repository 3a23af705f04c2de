"""Is the generator a real exam? The latest release should fail it, on logs that can be answered."""

import argparse
import json
import tempfile

import pandas as pd

from opegym.studies import trust
from opegym.studies.generator import CASES
from opegym.studies.runner import seeds
from opegym.studies.scoring import scored
from opegym_evaluators.results.estimate import Estimate
from opegym_evaluators.results.score import Interval
from release import extract, start
from timing import report

LOGS = 25  # Of each family.


def sit(worker, case, seed):
    """Return the release's row for the log that `opegym study trust` draws from this seed."""
    print(json.dumps([case["scenario"], seed]), file=worker.stdin, flush=True)
    found = json.loads(worker.stdout.readline())
    interval = Interval(*found["interval"])
    estimate = Estimate(found["value"], interval, found["method"], found["verdict"], 0.95)
    graded = scored(estimate, found["truth"]) | {name: found[name] for name in ("kind", "traits")}
    return {**case, "method": "release", **graded, "seconds": found["seconds"]}


def main(logs=LOGS, seed=0, table_path=None):
    with tempfile.TemporaryDirectory() as release:
        extract(release)
        with start(release, "exam_jobs.py") as worker:
            table = pd.DataFrame(
                sit(worker, case, seeds(seed, case, number))
                for number in range(logs)
                for case in CASES
                if case["source"] != "tables"  # The release cannot read these.
            )
    if table_path:
        table.to_csv(table_path, index=False)
    summary = trust.summarise(table).set_index("scenario")
    print(summary.drop(columns=["strength", "method"]).round(2).to_string())
    missed = summary.wrong_among_supported[trust.GENERATOR]
    report("the release's supported results that miss, unrevealable logs aside", missed, 0.15)
    report("logs that are answerable, of all", (table.kind == "answerable").mean(), 0.6)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--logs", type=int, default=LOGS, help="of each family")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--table-path", help="a CSV file for the result on each log")
    main(**vars(parser.parse_args()))
