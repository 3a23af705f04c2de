"""What recorders tell a folder's readers: episodes that were left out, or are not saved yet."""

import re
import time
import uuid
import warnings
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from opegym_core.errors import OpegymError

_LEFT_OUT = re.compile(r"The recorder left out ([\d,]+) episodes? with a bad ([\w ]+),.*")
_UNSAVED = ".unsaved-"
_SECONDS_OF_PATIENCE = 10.0  # Over twice the time between saves. An older mark's worker was killed.


def left_out_notes(causes: Counter[str]) -> tuple[str, ...]:
    """Return a note for each part of a step, such as "reward", that cost some episodes."""
    return tuple(
        f"The recorder left out {count:,} episode{'s' * (count > 1)} with a bad {cause}, "
        "which can bias estimates."
        for cause, count in causes.items()
    )


def merged_notes(shards: Iterable[tuple[str, ...]]) -> tuple[str, ...]:
    """Return the shards' notes without repeats, and with the episodes left out added up."""
    others: dict[str, None] = {}
    causes: Counter[str] = Counter()
    for notes in shards:
        for note in notes:
            if match := _LEFT_OUT.fullmatch(note):
                causes[match[2]] += int(match[1].replace(",", ""))
            else:
                others[note] = None
    return (*others, *left_out_notes(causes))


def mark_unsaved(folder: Path) -> Path:
    """Return a new hidden file, which makes readers wait until it is removed."""
    mark = folder / f"{_UNSAVED}{uuid.uuid4().hex}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        mark.touch()
    except OSError as error:
        raise OpegymError(f"Cannot write to {folder}: {error.strerror or error}.") from error
    return mark


def wait_for_workers(folder: Path) -> None:
    """Wait until worker processes have saved the episodes that they hold now.

    A pool's workers outlive their tasks, so a task may return before its episodes are on disk.
    """
    latest = time.time() + _SECONDS_OF_PATIENCE  # A file server's clock may be ahead of ours.
    stale = sum(not _goes_away(mark, latest) for mark in list(folder.glob(f"{_UNSAVED}*")))
    if stale:
        warnings.warn(
            f"{folder} lacks the last seconds of {stale} worker process{'es' * (stale > 1)}, which "
            f"did not get to save them. Delete its {_UNSAVED}* files to silence this.",
            stacklevel=5,
        )


def _goes_away(mark: Path, latest: float) -> bool:
    try:
        while time.time() < min(mark.stat().st_mtime + _SECONDS_OF_PATIENCE, latest):
            time.sleep(0.02)
    except FileNotFoundError:
        return True
    return False
