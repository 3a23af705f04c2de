"""The families that are kept out of development. Do not read them while tuning an estimator."""

from collections.abc import Callable

from opegym.studies.generator.problem import Problem, Rng

DRAWS: dict[str, Callable[[Rng], Problem]] = {}
