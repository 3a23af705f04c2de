"""Problems that are not kind to the estimators, each with its true value.

To add a kind of problem, write a function from a random generator to a `Problem` and list it in
`development.py`, or in `people.py` if it needs a declaration such as `unit=`. The families in
`held_out.py` are for the final figure only: tune nothing on them. `spoilers.py` puts ordinary
faults into any family's problems.
"""

from opegym.studies.generator import development, held_out, people
from opegym.studies.generator.problem import Family, Problem

__all__ = ["FAMILIES", "Family", "Problem"]

_SOURCES = {"development": development.DRAWS, "held-out": held_out.DRAWS, "tables": people.DRAWS}
FAMILIES = {
    name: Family(draw, source) for source, draws in _SOURCES.items() for name, draw in draws.items()
}
