"""The type of a function that makes a method's own checks."""

from collections.abc import Callable, Iterable

from opegym_evaluators.data import Estimand
from opegym_evaluators.results import Finding, Score

Assumption = Callable[[Estimand, Score], Iterable[Finding]]
