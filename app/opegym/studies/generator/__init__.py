"""Problems that are not kind to the estimators, each with its true value.

To add a kind of problem, write a function from a random generator to a `Problem` and list it in
`development.py`, in `people.py` if it needs a declaration such as `unit=`, or in `panels.py` if it has
several steps with features. The families in `held_out.py` and `held_out_panels.py` are for the final
figures only: tune nothing on them. `spoilers/` puts ordinary faults into other families' problems.
"""

from collections.abc import Callable, Mapping

from opegym.studies.generator import development, held_out, held_out_panels, panels, people
from opegym.studies.generator.problem import Family, Problem, Rng

__all__ = ["CASES", "FAMILIES", "Family", "Problem"]

_SOURCES: dict[str, Mapping[str, Callable[[Rng], Problem]]] = {
    "development": development.DRAWS,
    "held-out": held_out.DRAWS,
    "tables": people.DRAWS,
    "panels": panels.DRAWS,
    "held-out panels": held_out_panels.DRAWS,
}
FAMILIES = {
    name: Family(draw, source) for source, draws in _SOURCES.items() for name, draw in draws.items()
}
CASES = [{"scenario": name, "source": family.source} for name, family in FAMILIES.items()]
