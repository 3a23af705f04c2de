"""Problems that are not kind to the estimators, each with its true value.

To add a kind of problem, write a function from a random generator to a `Problem` and list it in
`development.py`. The families in `held_out.py` are for the final figure only: tune nothing on them.
"""

from opegym.studies.generator import development, held_out
from opegym.studies.generator.problem import Family, Problem

__all__ = ["FAMILIES", "Family", "Problem"]

FAMILIES: dict[str, Family] = {
    **{name: Family(draw, held_out=False) for name, draw in development.DRAWS.items()},
    **{name: Family(draw, held_out=True) for name, draw in held_out.DRAWS.items()},
}
