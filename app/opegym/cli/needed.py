"""The flags that ask how many episodes a width or a decision would take."""

from typing import Annotated

import typer

Width = Annotated[
    float | None,
    typer.Option(
        metavar="NUMBER",
        help="Also say how many episodes an interval this wide would take. In a comparison, it is "
        "that of each gain on the logger.",
    ),
]
Threshold = Annotated[
    float | None,
    typer.Option(
        metavar="NUMBER",
        help="Also say how many episodes would give an 80% chance of an interval that excludes "
        "NUMBER. In a comparison, 0 asks whether each policy beats the logger.",
    ),
]


def is_asked(width: float | None, threshold: float | None) -> bool:
    """Return whether either flag was given, and refuse bad ones before the long work."""
    if width is None and threshold is None:
        return False
    from opegym_evaluators.decisions.episodes_needed import check_goal  # Keeps --help quick.

    check_goal(width, threshold, prefix="--")
    return True
