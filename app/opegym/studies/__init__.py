"""Seeded experiments with known answers. One runner serves them all."""

import dataclasses
import functools
import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from opegym_core.errors import OpegymError, unknown

if TYPE_CHECKING:
    from opegym.studies.runner import Study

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
