"""What a log lacks: episodes that were left out, were still running or are in damaged files, and steps.

The counts are notes of the log, so every copy and slice has them. Saved logs are matched by their words.
"""

import re
import time
import uuid
import warnings
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from opegym_core.files.atomic import writing

_LEFT_OUT = re.compile(r"The recorder left out ([\d,]+) episodes? with a bad ([\w ]+),.*")
_RUNNING = re.compile(
    r"The log lacks ([\d,]+) episodes? that (?:was|were) still running(?: in recorder (\w+))?\."
)
_DAMAGED = re.compile(r"Reading skipped ([\d,]+) of ([\d,]+) files as damaged\.")
_SKIPS = re.compile(r"Steps skip a number ([\d,]+) times, .*")
UNUSED_IDS = re.compile(
    r"The episodes are numbered, and ([\d,]+) of ([\d,]+) numbers are missing\."
)
_UNSAVED = ".unsaved-"
_SECONDS_OF_PATIENCE = 10.0  # Over twice the time between saves. An older mark's worker was killed.


class Missing(NamedTuple):
    left_out: Counter[str]  # Episodes, by cause.
    running: int
    damaged: float  # A share of the files.
    skips: int  # Gaps in the numbers of an episode's steps.
    unused_ids: float  # A share of the numbers from the first episode's to the last's.


def missing(notes: tuple[str, ...]) -> Missing:
    """Return what a log's notes say that it lacks."""
    causes = Counter({x[2]: _count(x[1]) for x in map(_LEFT_OUT.fullmatch, notes) if x})
    running = sum(_count(x[1]) for x in map(_RUNNING.fullmatch, notes) if x)
    skips = sum(_count(x[1]) for x in map(_SKIPS.fullmatch, notes) if x)
    return Missing(causes, running, _share(_DAMAGED, notes), skips, _share(UNUSED_IDS, notes))


def _share(pattern: re.Pattern[str], notes: tuple[str, ...]) -> float:
    return max(
        (_count(x[1]) / _count(x[2]) for x in map(pattern.fullmatch, notes) if x), default=0.0
    )


def _count(text: str) -> int:
    return int(text.replace(",", ""))


def running_note(count: int, recorder: str = "") -> str:
    """Return a shard's note. That of the same `recorder`'s next shard takes its place."""
    episodes = "episode that was" if count == 1 else "episodes that were"
    where = recorder and f" in recorder {recorder}"
    return f"The log lacks {count:,} {episodes} still running{where}."


def skips_note(count: int, first: str) -> str:
    return f"Steps skip a number {count:,} times, first at {first}."


def unused_ids_notes(first: float, last: float, count: int) -> tuple[str, ...]:
    """Return a note if so many episodes do not use every number from the first to the last."""
    span = int(last - first) + 1
    note = f"The episodes are numbered, and {span - count:,} of {span:,} numbers are missing."
    return (note,) * (span > count)


def damaged_notes(skipped: int, files: int) -> tuple[str, ...]:
    return (f"Reading skipped {skipped:,} of {files:,} files as damaged.",) * (skipped > 0)


def left_out_notes(causes: Counter[str]) -> tuple[str, ...]:
    """Return a note for each part of a step, such as "reward", that cost some episodes."""
    return tuple(
        f"The recorder left out {count:,} episode{'s' * (count > 1)} with a bad {cause}, "
        "which can bias estimates."
        for cause, count in causes.items()
    )


def merged_notes(shards: Iterable[tuple[str, ...]]) -> tuple[str, ...]:
    """Return the shards' notes without repeats, and with the missing episodes added up."""
    others: dict[str, None] = {}
    causes: Counter[str] = Counter()
    running: dict[str | int, int] = {}
    for shard, notes in enumerate(shards):
        for note in notes:
            if match := _LEFT_OUT.fullmatch(note):
                causes[match[2]] += _count(match[1])
            elif match := _RUNNING.fullmatch(note):
                running[match[2] or shard] = _count(match[1])
            else:
                others[note] = None
    unsaved = sum(running.values())
    return (*others, *left_out_notes(causes), *[running_note(unsaved)] * (unsaved > 0))


def mark_unsaved(folder: Path) -> Path:
    """Return a new hidden file, which makes readers wait until it is removed."""
    mark = folder / f"{_UNSAVED}{uuid.uuid4().hex}"
    with writing(f"to {folder}"):
        folder.mkdir(parents=True, exist_ok=True)
        mark.touch()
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
