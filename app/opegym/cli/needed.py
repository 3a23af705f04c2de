"""The flags that ask how many episodes a width or a decision would take."""

from typing import Annotated

import typer

from opegym_core.errors import OpegymError, number

Width = Annotated[
    float | None,
    typer.Option(
        metavar="NUMBER",
        help="Also say how many episodes an interval this wide would take. In a comparison, it is "
        "that of each gain on the logger.",
    ),
]
Decide = Annotated[
    float | None,
    typer.Option(
        metavar="NUMBER",
        help="Also say how many episodes would give an 80% chance of an interval that excludes "
        "NUMBER. In a comparison, 0 asks whether each policy beats the logger.",
    ),
]


def is_asked(width: float | None, decide: float | None) -> bool:
    """Return whether either flag was given, and refuse bad ones before the long work."""
    if width is not None and decide is not None:
        raise OpegymError("Give --width or --decide, and not both.")
    if width is not None and number("--width", width) <= 0:
        raise OpegymError(f"--width must be above 0; found {width:g}.")
    if decide is not None:
        number("--decide", decide)
    return width is not None or decide is not None
