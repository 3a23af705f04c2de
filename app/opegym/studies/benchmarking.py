"""Any estimators on the same logs of problems with known answers."""

import math
import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from opegym import plots
from opegym.studies.entrants import Entrant, attempts, check_entrant
from opegym.studies.problem import Problem
from opegym.studies.runner import Case, Study, StudyResult, run
from opegym.studies.scoring import Row, standings
from opegym.studies.suite import VERSION, Selection, benchmark_problems
from opegym_core.errors import OpegymError

MEASURES = [
    *("rmse", "coverage", "width", "answered", "confidently_wrong"),
    *("rank_correlation", "regret", "seconds"),
]
_CLEAR_RANGE = 6  # Standard errors.


class BenchmarkResult(StudyResult):
    """It prints a table for each track, from its `summary`, and `figure` draws them."""

    def to_pandas(self, by: str | None = None) -> pd.DataFrame:
        """Return a row for each estimate, or the measures `by` "track" or "problem"."""
        if by not in (None, "track", "problem"):
            raise OpegymError(f"by must be 'track' or 'problem'; found {by!r}.")
        return self.table.copy() if by is None else standings(self.table, by)

    def __repr__(self) -> str:
        tracks = self.summary.groupby("track", sort=False)
        parts = [f"{track}\n{cells(rows).to_string(index=False)}" for track, rows in tracks]
        for name, rows in self.table[self.table.chosen == "failed"].groupby("estimator"):
            first = rows.iloc[0]
            parts.append(
                f"{name} failed {len(rows)} times, first on {first.problem}: {first.message}"
            )
        return "\n\n".join(parts)


def cells(summary: pd.DataFrame) -> pd.DataFrame:
    """Return each estimator's measures as text, with the standard errors that are known."""
    shown = summary[["estimator"]].copy()
    for name in MEASURES:
        digits = "{:.3f}" if name in ("rmse", "confidently_wrong", "regret") else "{:.2f}"
        text = summary[name].map(digits.format) + summary[f"{name}_se"].map(f" ± {digits}".format)
        shown[name.replace("_", " ")] = text.str.removesuffix(" ± nan").replace("nan", "-")
    return shown


def benchmark(
    estimators: Mapping[str, Entrant],
    problems: Selection = None,
    *,
    replications: int = 10,
    seed: int = 0,
    workers: int | None = None,
    scheduler: str | None = None,
    resume: str | os.PathLike[str] | None = None,
) -> BenchmarkResult:
    """Return how well each estimator values the targets of problems with known answers.

    Parameters
    ----------
    estimators : dict of str to str, Estimator or function
        Each is a method's name, an `Estimator`, or a function of `(log, policy)` that returns a
        value, `(value, (low, high))`, an `Estimate`, or None to refuse. A crash counts as a failure.
    problems : str, Problem or list of them, optional
        Names of tracks or problems, and problems of your own. The default is the whole frozen set.
    replications : int, default 10
        How many logs to draw of each problem. All estimators get the same ones.
    seed, workers, scheduler
        These are as for `study`.
    resume : str or path-like, optional
        A folder that keeps finished work, which is then not run again. It knows estimators and
        problems by their names, so rename one that you change.

    Returns
    -------
    BenchmarkResult
        docs/benchmark.md defines its measures.

    Examples
    --------
    >>> import opegym
    >>> result = opegym.benchmark({"ours": "wpdis"}, "random-mdp", replications=2, workers=1)
    >>> result.to_pandas()[["problem", "estimator", "target", "error"]].shape
    (8, 4)
    """
    if not isinstance(estimators, Mapping) or not estimators:
        raise OpegymError(f"estimators must be a dict from names to them; found {estimators!r}.")
    for entrant in estimators.values():
        check_entrant(entrant)
    chosen = benchmark_problems(problems)
    for problem in chosen.values():
        _require_a_range(problem)
    cases: Sequence[Case] = [
        {"track": problem.track, "problem": problem.name, "estimator": name}
        for problem in chosen.values()
        for name in estimators
    ]
    study = Study(
        cases, replications, partial(_replicate, estimators, chosen, seed), standings, _plot
    )
    folder = resume and Path(resume, f"version-{VERSION}")
    found = run(study, seed=seed, workers=workers, scheduler=scheduler, resume=folder)
    for name, target, truth in found.table[["problem", "target", "truth"]].to_numpy():
        if not math.isclose(truth, chosen[name].truths.get(target, math.nan), rel_tol=1e-6):
            raise OpegymError(
                f"{resume} holds results of another problem named {name!r}. Rename this one."
            )
    return BenchmarkResult(found.table, found.summary, found.figure)


def _require_a_range(problem: Problem) -> None:
    """Raise unless the true values, whose range is the unit of every error, clearly differ."""
    truths = list(problem.truths.values())
    noise = max(getattr(truth, "standard_error", 0) for truth in truths)
    if np.ptp(truths) <= _CLEAR_RANGE * noise:
        raise OpegymError(
            f"{problem.name!r} needs targets whose true values differ, by more than the noise of "
            "any simulation. Give other targets, or raise simulations=."
        )


def _replicate(
    estimators: Mapping[str, Entrant],
    problems: Mapping[str, Problem],
    seed: int,
    case: Case,
    _: np.random.Generator,
) -> list[Row]:
    problem = problems[case["problem"]]
    log = problem.log(seed, case["replication"])
    rows = attempts(estimators[case["estimator"]], log, problem.targets, problem.truths)
    # A refusal's interval is the whole line, which is no coverage to be proud of.
    return [row | {"covered": row["covered"] and math.isfinite(row["value"])} for row in rows]


def _plot(summary: pd.DataFrame) -> Figure:
    return plots.dots(summary, "track", MEASURES, "estimator")
