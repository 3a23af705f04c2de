"""Random problems for the questions that go beyond one fixed policy's value.

Each module's `answers(rng)` draws a problem, asks through the public API, and returns a label, an
estimate and the truth for each answer.
"""

import importlib
import pkgutil

import numpy as np

from opegym.studies.scoring import Row, scored

QUESTIONS = "questions"
CASES = [{"scenario": x.name, "source": QUESTIONS} for x in pkgutil.iter_modules(__path__)]


def rows(name: str, rng: np.random.Generator) -> list[Row]:
    """Return a scored row for each answer to a fresh problem of one kind."""
    answers = importlib.import_module(f"{__name__}.{name}").answers(rng)
    about = {"kind": "answerable", "method": "auto"}
    return [about | {"target": label} | scored(found, truth) for label, found, truth in answers]
