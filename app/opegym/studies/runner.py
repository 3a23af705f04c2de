"""Running a study's replications in parallel."""

import hashlib
import json
import os
import pkgutil
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from threadpoolctl import threadpool_limits

from opegym import plots
from opegym.studies import STUDIES
from opegym.studies.entrants import Entrant, check_entrant
from opegym.studies.scoring import Row
from opegym_core import limits
from opegym_core.errors import OpegymError, unknown, whole_number
from opegym_core.files.atomic import atomic_write
from opegym_core.parallel import ordered_map
from opegym_core.progress import progress

Case = Mapping[str, Any]
ENDINGS = (".csv", "-summary.csv", ".png")


@dataclass(frozen=True)
class Study:
    """`replicate` runs one case once and returns rows; `summarise` and `plot` see them all.

    The case that `replicate` gets also holds the number of the `replication`.
    """

    cases: Sequence[Case]
    replications: int
    replicate: Callable[[Case, np.random.Generator], list[Row]]
    summarise: Callable[[pd.DataFrame], pd.DataFrame]
    plot: Callable[[pd.DataFrame], Figure]
    #: The part of the summary to print.
    headline: Callable[[pd.DataFrame], pd.DataFrame] = pd.DataFrame.copy


@dataclass(frozen=True)
class StudyResult:
    """A tidy `table` with one row for each result, its `summary`, and a `figure`."""

    table: pd.DataFrame
    summary: pd.DataFrame
    figure: Figure

    def save(self, folder: str | os.PathLike[str], name: str) -> list[Path]:
        """Return the paths of the two tables and the picture, once they are written."""
        paths = [Path(folder, name + end) for end in ENDINGS]
        for path, frame in zip(paths, (self.table, self.summary), strict=False):
            with atomic_write(path) as file:
                frame.to_csv(file, index=False)
        plots.save(self.figure, paths[2])
        return paths


def study(
    name: str,
    *,
    replications: int | None = None,
    seed: int = 0,
    workers: int | None = None,
    only: Mapping[str, Any] | None = None,
    scheduler: str | None = None,
    estimator: Entrant | None = None,
) -> StudyResult:
    """Return the results of one of the seeded experiments of `opegym study`, with known answers.

    Parameters
    ----------
    name : str
        One of "trust", "ranking", "adaptive", "fixed-loggers", "coverage", "thompson", "regret",
        "features", "confounding", "hidden-state" and "improvement". docs/commands.md says what each
        measures.
    replications : int, optional
        How often to run each case. Each study has its own default.
    seed : int, default 0
        The seed, from which each replication's own follows.
    workers : int, optional
        How many replications run at once. It does not change the results.
    only : dict, optional
        Settings that a case must have in order to be run.
    scheduler : str, optional
        The address of a Dask scheduler to run the replications on.
    estimator : Estimator or callable, optional
        For the trust study, your own to score beside opegym's, in any form that `benchmark` takes.

    Returns
    -------
    StudyResult
        It has a data frame `table` with one row for each result, its `summary`, and a `figure`.

    Examples
    --------
    >>> import opegym
    >>> result = opegym.study("fixed-loggers", replications=3, only={"logger": "uniform"}, workers=1)
    >>> result.summary[["target", "source"]]
        target     source
    0  uniform   measured
    1  uniform  predicted
    2  optimal   measured
    3  optimal  predicted
    """
    return run(find(name, estimator), replications, seed, workers, only, scheduler)


def find(name: str, estimator: Entrant | None = None) -> Study:
    """Return the study of this name, which also scores `estimator` if there is one."""
    if name not in STUDIES:
        raise unknown("study", name, STUDIES)
    found: Study = pkgutil.resolve_name(f"opegym.studies.{STUDIES[name][0]}")
    if estimator is None:
        return found
    if name != "trust":
        raise OpegymError("Only the trust study takes an estimator.")
    check_entrant(estimator)
    replicate: Callable[..., Any] = found.replicate
    return replace(found, replicate=partial(replicate, estimator=estimator))


def run(
    study: Study,
    replications: int | None = None,
    seed: int = 0,
    workers: int | None = None,
    only: Case | None = None,
    scheduler: str | None = None,
    resume: str | os.PathLike[str] | None = None,
) -> StudyResult:
    """Return a study's results. Seeds follow from the case and number, so workers change nothing.

    The folder `resume` keeps the rows of each replication, unless an estimator crashed in it.
    """
    count = whole_number(
        "replications", study.replications if replications is None else replications
    )
    cases = [case for case in study.cases if (only or {}).items() <= case.items()]
    if not cases:
        raise OpegymError(f"No case matches {only}. The cases look like {dict(study.cases[0])}.")
    whole_number("seed", seed, 0)
    if (total := count * len(cases)) > limits.REPLICATIONS:
        instead = "Ask for fewer, or run some cases with only=."
        raise limits.too_many("replications of all cases", total, limits.REPLICATIONS, instead)
    workers = workers and whole_number("workers", workers, 1, limits.WORKERS)
    jobs = [(case, seed, number) for number in range(count) for case in cases]
    files = [Path(resume, _file_name(job)).expanduser() if resume else None for job in jobs]
    done = {n: rows for n, path in enumerate(files) if path and (rows := _kept(path)) is not None}
    left = [n for n in range(len(jobs)) if n not in done]
    results = ordered_map(
        _replicate, [(study.replicate, *jobs[n]) for n in left], scheduler, workers
    )
    for rows, n in zip(progress(results, "Replicating", len(left)), left, strict=True):
        done[n] = rows
        if (path := files[n]) and all(row["chosen"] != "failed" for row in rows):
            with atomic_write(path) as file:
                file.write(json.dumps(rows).encode())
    table = pd.DataFrame([row for n in sorted(done) for row in done[n]])
    summary = study.summarise(table)
    return StudyResult(table, summary, study.plot(summary))


def _kept(path: Path) -> list[Row] | None:
    """Return a replication's saved rows. If they are missing or damaged, it is run again."""
    try:
        rows = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None
    return rows if isinstance(rows, list) and all(isinstance(x, dict) for x in rows) else None


def _file_name(job: tuple[Case, int, int]) -> str:
    return hashlib.sha256(repr(job).encode()).hexdigest()[:32] + ".json"


def seeds(seed: int, case: Case, number: int) -> list[int]:
    """Return what seeds one replication of a case."""
    return [seed, zlib.crc32(repr(dict(case)).encode()), number]


def _replicate(
    replicate: Callable[[Case, np.random.Generator], list[Row]], case: Case, seed: int, number: int
) -> list[Row]:
    rng = np.random.default_rng(seeds(seed, case, number))
    numbered = {**case, "replication": number}
    with threadpool_limits(1):  # Sums must not depend on how many threads share them.
        return [numbered | row for row in replicate(numbered, rng)]
