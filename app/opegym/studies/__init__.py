"""Seeded experiments with known answers. One runner serves them all."""

import dataclasses
import functools
import importlib
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from opegym_core.data.log import Log
from opegym_core.errors import OpegymError, unknown

if TYPE_CHECKING:
    from opegym.studies.runner import Study, StudyResult

STUDIES = {
    "trust": "how often a supported result is wrong",
    "ranking": "how often compare is right",
    "adaptive": "error on adaptive and shadow logs",
    "fixed-loggers": "predicted against measured error without adaptivity",
    "coverage": "intervals on logs that a learner collected",
    "regret": "the bandit learners, by observed features and log size",
    "features": "the doubly robust estimate when one of its models is wrong",
    "confounding": "error against log size on the maintenance example",
    "hidden-state": "error and coverage of the hidden-state methods",
    "improvement": "how good improve's policy is, and how honest its gain",
}


def find(name: str, estimator: Callable[..., Any] | None = None) -> "Study":
    if name not in STUDIES:
        raise unknown("study", name, STUDIES)
    study: Study = importlib.import_module(f"{__name__}.{name.replace('-', '_')}").STUDY
    if estimator is None:
        return study
    if name != "trust" or not callable(estimator):
        raise OpegymError(
            "Only the trust study takes an estimator, which is a function of (log, policy)."
        )
    replicate: Callable[..., Any] = study.replicate
    return dataclasses.replace(study, replicate=functools.partial(replicate, estimator=estimator))


def study(
    name: str,
    *,
    replications: int | None = None,
    seed: int = 0,
    workers: int | None = None,
    only: Mapping[str, Any] | None = None,
    scheduler: str | None = None,
    estimator: Callable[[Log, Any], Any] | None = None,
) -> "StudyResult":
    """Run one of the seeded experiments of `opegym study`, whose true answers are known.

    Parameters
    ----------
    name : str
        One of "trust", "ranking", "adaptive", "fixed-loggers", "coverage", "regret", "features",
        "confounding", "hidden-state" and "improvement". docs/commands.md says what each measures.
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
    estimator : callable, optional
        For the trust study, your own `estimator(log, policy)` to score beside opegym's. It returns
        an `Estimate`, a tuple (value, low, high), or None to abstain.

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
    from opegym.studies.runner import run  # Loads pandas and Matplotlib.

    return run(find(name, estimator), replications, seed, workers, only, scheduler=scheduler)
