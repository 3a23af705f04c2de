"""Going through a table's parts once, so that each is then read as it would be in the whole."""

import dataclasses
import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from opegym_core import limits
from opegym_core.data.log import Log, LogInfo
from opegym_core.errors import OpegymError, whole_number
from opegym_core.files import storage
from opegym_core.files.folders import naming
from opegym_core.files.reading import (
    clocks,
    declarations,
    episodes,
    labels,
    masks,
    numerals,
    totals,
)
from opegym_core.files.reading.read import read, read_actions, roles_in, time_limit
from opegym_core.files.reading.roles import ROLES, header_names
from opegym_core.files.reading.sources import open_table
from opegym_core.files.reading.table import Table, is_text
from opegym_core.files.reading.text import TextFormat
from opegym_core.files.reading.whole import Whole
from opegym_core.files.scanning.cuts import cut
from opegym_core.files.scanning.stretches import Stretch
from opegym_core.progress import progress

UNORDERED = (
    "The files do not hold the episodes in the order of collection, and a scan cannot sort them, "
    "so that order is taken as unknown."
)
_COUNT = re.compile(r"[\d,]+(?= (missing values, kept|times[,.]))")


class Rows(Protocol):
    """Whole episodes in some files."""

    @property
    def paths(self) -> Sequence[Path]: ...

    def table(self, names: Collection[str] | None = None) -> Table:
        """Return the rows, with at least the named columns or else with all."""


class Scanned(NamedTuple):
    """How to read one part, and what it holds."""

    read: Callable[[], Log]
    episodes: int
    steps: int
    has_masks: bool


#: The log's metadata, and its parts.
Scan = tuple[LogInfo, Sequence[Scanned]]


def _scan_part(rows: Rows, keywords: Mapping[str, Any], whole: Whole | None) -> tuple[Log, Scanned]:
    log = (again := partial(_read, rows, keywords, whole))()
    return log, Scanned(again, len(log), log.steps, log.action_mask is not None)


def _read(rows: Rows, keywords: Mapping[str, Any], whole: Whole | None) -> Log:
    with naming(*rows.paths):
        return read(dataclasses.replace(rows.table(), whole=whole), **keywords)


def scan_table(rows: Stretch, most: int, keywords: Mapping[str, Any], notes: list[str]) -> Scan:
    """Return the scan of a user's table, in parts of about `most` rows."""
    if len(rows) <= most:
        log, part = _scan_part(rows, keywords, None)
        return dataclasses.replace(log.info, notes=(*notes, *log.info.notes)), [part]
    whole = _with_roles(first := rows.cut(0, most).table(), keywords, notes)
    by_dates = keywords.get("step") is not False and "ordered" not in keywords
    dates = clocks.unused(first, whole.roles) if by_dates else []
    del first
    stored, horizon = storage.stored_info(rows.schema), keywords.get("horizon")
    if horizon is not None:
        whole_number("horizon", horizon, 1, limits.HORIZON)
    found, in_order = cut(rows, most, whole, horizon or (stored.horizon if stored else None), dates)
    if stored is None and keywords.get("weight") is None:
        notes += whole.unused_ids
    _type_text(rows, most, whole, keywords, notes)
    if stored is None or _has_new_actions(keywords):
        _find_actions(found, rows.holders(whole.roles["action"]), whole, keywords)
    if not in_order and keywords.get("ordered") is not False:
        keywords = {**keywords, "ordered": False}
        notes.append(UNORDERED)
    total = totals.RunningTotal()
    scan = _scan_parts(found, keywords, whole, notes, stored, total)
    if stored is None:
        total.refuse(whole.roles["reward"][0], rows.where)
    return scan


def scan_shards(found: Sequence[Rows], keywords: Mapping[str, Any], stored: LogInfo) -> Scan:
    """Return the scan of our own shards, read with other columns or declarations than theirs."""
    notes: list[str] = []
    whole = _with_roles(found[0].table(), keywords, notes)
    if _has_new_actions(keywords):
        _find_actions(found, None, whole, keywords)
    return _scan_parts(found, keywords, whole, notes, stored)


def _find_actions(
    found: Sequence[Rows], columns: list[str] | None, whole: Whole, keywords: Mapping[str, Any]
) -> None:
    """Add every part's actions to `whole`. Masks and propensities can be read only after that."""
    names = whole.roles["action"]
    for part in found:
        with naming(*part.paths):
            table = open_table(
                dataclasses.replace(part.table(columns), whole=whole), names, TextFormat()
            )
            read_actions(table, names, None, keywords.get("actions"))


def _has_new_actions(keywords: Mapping[str, Any]) -> bool:
    return keywords.get("actions") is not None or keywords.get("action") not in (None, "action")


def _with_roles(first: Table, keywords: Mapping[str, Any], notes: list[str]) -> Whole:
    columns = {role: given for role, given in keywords.items() if role in ROLES}
    table = open_table(first, header_names(columns), TextFormat())
    whole = Whole(roles_in(table, columns))
    notes += table.notes
    return whole


def _type_text(
    rows: Stretch, most: int, whole: Whole, keywords: Mapping[str, Any], notes: list[str]
) -> None:
    """Settle whether text is labels or numbers, on the rows that `read` samples from a column."""
    wanted: dict[str, labels.Role] = {}
    if keywords.get("observations") is None:
        for role in ("observation", "next_observation"):
            wanted |= dict.fromkeys(whole.roles.get(role, ()), "feature")
    if keywords.get("actions") is None:
        wanted |= dict.fromkeys(whole.roles["action"], "action")
    empty = open_table(rows.schema.empty_table(), list(wanted), TextFormat()).data
    names = [name for name in wanted if _may_be_text(Table(empty).column(name))]
    if not names:
        return
    chosen, first, taken = numerals.sample_rows(len(rows)), 0, []
    for block in rows.blocks(names, most):
        taken.append(block.take(chosen[(chosen >= first) & (chosen < first + len(block))] - first))
        first += len(block)
    sample = Table(pa.concat_tables(taken), notes=notes, whole=whole)
    sample.origin = lambda row: rows.where(int(chosen[row]))
    for name in names:
        labels.typed(open_table(sample, names, TextFormat()), name, wanted[name])


def _may_be_text(column: pa.Array) -> bool:
    return is_text(column) or bool(pa.types.is_struct(column.type))


def _scan_parts(
    found: Sequence[Rows],
    keywords: Mapping[str, Any],
    whole: Whole,
    notes: list[str],
    stored: LogInfo | None,
    total: totals.RunningTotal | None = None,
) -> Scan:
    saved = () if stored is None else stored.notes  # What they count is for the whole log already.
    parts, by_part, unflagged = [], [], Counter[int]()
    longest, has_weight, has_reward, widest = 0, False, False, Whole()
    splits_at_limit = not (whole.restarts or whole.roles.keys() & {"episode", "truncated"})
    for rows in progress(found, "Scanning files"):
        log, part = _scan_part(rows, keywords, whole)
        parts.append(part)
        by_part.append([note for note in log.info.notes if note not in saved])
        lengths, counts = np.unique(log.lengths[~log.finished], return_counts=True)
        unflagged.update(dict(zip(lengths.tolist(), counts.tolist(), strict=True)))
        longest = max(longest, int(log.lengths.max()))
        has_weight |= log.weight is None or bool(log.weight.any())
        paying = slice(None) if whole.pays_early else log.last_rows
        has_reward |= log.pending is None or not log.pending[paying].all()
        whole.text_units |= log.unit is not None and log.unit.dtype.kind == "U"
        widest.share("action", log.info.action_space)
        if total is not None:
            total.add(log.reward, log.table_row)
        info = log.info
        if splits_at_limit and info.horizon and rows is not found[-1] and not log.finished[-1]:
            by_part[-1].append(episodes.SPLIT_AT_LIMIT.format(info.horizon, 1))  # The part's end.
        del log
    for part, own in zip(parts, by_part, strict=True):
        # A later part may show that this one's blanks are missing or pending.
        if whole.pays_early and (final := declarations.FINAL_OUTCOME.format(info.outcome)) in own:
            own.remove(final)
            part.read()
    if not has_weight:
        raise OpegymError(declarations.NO_WEIGHT.format(info.weight_name))
    if not has_reward:
        raise OpegymError(declarations.ALL_PENDING.format(info.outcome))
    if "action_mask" in whole.roles:
        _check_masks_agree(found, by_part)
    notes += [note for note in _merged(by_part) if not note.startswith(masks.NEVER_TAKEN)]
    if any(note.startswith(masks.NEVER_TAKEN) for own in by_part for note in own):
        notes.append(f"{masks.NEVER_TAKEN} {widest.spaces['action']}.")
    whole.spaces |= widest.spaces
    limit = info.horizon or longest
    has_flag = "truncated" in whole.roles and keywords.get("truncated") is not True
    whole.time_limit = time_limit(limit, unflagged[limit], info, has_flag, notes)
    whole.settled = True
    info = dataclasses.replace(
        info,
        observation_space=whole.spaces["observation"],
        action_space=whole.spaces["action"],
        notes=tuple(dict.fromkeys([*(note for note in info.notes if note in saved), *notes])),
    )
    return info, parts


def _check_masks_agree(found: Sequence[Rows], by_part: Sequence[Sequence[str]]) -> None:
    """Refuse lists of 0 and 1 that are flags in one part and labels in another."""
    as_flags = [any(masks.FLAG_FOR_EACH in note for note in notes) for notes in by_part]
    if any(as_flags) and not all(as_flags):
        one, other = (found[as_flags.index(kind)].paths[0] for kind in (True, False))
        raise OpegymError(
            f"The masks look like flags in {one}, and like lists of actions in {other}. Give each "
            "action a column of flags, or load the table whole with read_log."
        )


def _merged(by_part: Sequence[Sequence[str]]) -> list[str]:
    """Return the parts' notes without repeats, and with what they count added up."""
    first: dict[str, str] = {}
    sums: Counter[str] = Counter()
    for notes in by_part:
        for note in notes:
            count = _COUNT.search(note)
            key = note[: count.start()] + count[1] if count else note
            first.setdefault(key, note)
            sums[key] += int(count[0].replace(",", "")) if count else 0
    return [_COUNT.sub(f"{sums[key]:,}", note, count=1) for key, note in first.items()]
