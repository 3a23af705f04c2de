"""Seeded experiments with known answers. One runner serves them all."""

import importlib
from typing import TYPE_CHECKING

from opegym_core.errors import unknown

if TYPE_CHECKING:
    from opegym.studies.runner import Study

STUDIES = {
    "adaptive": "error on adaptive and shadow logs",
    "fixed-loggers": "predicted against measured error without adaptivity",
    "coverage": "intervals on logs that a learner collected",
    "regret": "the bandit learners, by observed features and log size",
    "features": "the doubly robust estimate when one of its models is wrong",
    "confounding": "error against log size on the maintenance example",
    "hidden-state": "error and coverage of the hidden-state methods",
}


def find(name: str) -> "Study":
    if name not in STUDIES:
        raise unknown("study", name, STUDIES)
    study: Study = importlib.import_module(f"{__name__}.{name.replace('-', '_')}").STUDY
    return study
