"""Refusing, before a command's work starts, an output that would be lost or would destroy data."""

import itertools
import os
from collections.abc import Iterable
from pathlib import Path

from opegym_core.errors import OpegymError
from opegym_core.files.atomic import check_writable

Paths = Iterable[str | Path | None]
# No command reads these from a folder, so a page or picture that is kept there may be made again.
_NEVER_READ = (".html", ".htm", ".png", ".svg", ".pdf", ".npz")


def check_outputs(outputs: Paths, *, inputs: Paths = ()) -> None:
    """Refuse a file that cannot be written, or that is an input or another output by any name.

    An input may be a folder. None stands for a flag that was not given.
    """
    targets, sources = _given(outputs), _given(inputs)
    for target in targets:
        check_writable(target)
    for target, source in itertools.product(targets, sources):
        if _would_change(target, source):
            raise OpegymError(
                f"Writing {target} would change the input {source}. Choose another name."
            )
    for first, second in itertools.combinations(targets, 2):
        if _same_file(first, second):
            raise OpegymError(f"Two outputs would be one file: {first} and {second}.")


def check_picture(path: str | None) -> None:
    """Refuse a picture's name that says no format."""
    if path is not None:
        from opegym.plots import picture_format  # Loads Matplotlib.

        picture_format(path)


def _given(paths: Paths) -> list[Path]:
    return [Path(path).expanduser() for path in paths if path is not None]


def _would_change(target: Path, source: Path) -> bool:
    if not os.path.exists(source):  # noqa: PTH110
        return False  # Reading it says what is wrong.
    target = target.resolve()  # Writing makes any missing folder, as in new/../log.csv.
    if not source.is_dir():
        return _same_file(target, source)
    if not target.exists():  # A new Parquet file would be taken for a shard.
        return target.suffix == ".parquet" and source.resolve() in target.parents
    files = (file for file in source.rglob("*") if file.suffix.lower() not in _NEVER_READ)
    return any(_same_file(target, file) for file in files)


def _same_file(first: Path, second: Path) -> bool:
    if first.exists() and second.exists():
        return first.samefile(second)
    return first.resolve() == second.resolve()
