"""An Excel workbook: which sheet holds the table, and its cells as a text file would have them."""

import contextlib
import datetime
import itertools
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from opegym_core.data.columns import plain_name
from opegym_core.errors import OpegymError, listing
from opegym_core.files.reading.table import Table
from opegym_core.files.reading.text import HEADER_SEARCH_LINES, TextFormat, below, find_header
from opegym_core.files.reading.types import as_text

_MOST_ROWS = 2**20  # Excel's own limit. A damaged sheet may claim a row far beyond it.


def read_workbook(path: Path, header: Sequence[str] | None, text: TextFormat) -> Table:
    """Return the visible sheet that has the columns in `header`. None means that it has no header."""
    with _sheets(path, data_only=True) as sheets:
        title = _choose(path, sheets, header or ())
        rows = list(_rows(sheets[title]))
    grid = [[_as_text(cell.value, text.decimal or ".") for cell in row] for row in rows]
    columns = [pa.array(cells, pa.large_string()) for cells in itertools.zip_longest(*grid)]
    head = (row + [""] * (len(columns) - len(row)) for row in grid[:HEADER_SEARCH_LINES])
    skipped, _ = find_header(path, ((n, ",", row) for n, row in enumerate(head)), header or ())
    table = below([x[skipped:] for x in columns], np.arange(skipped, len(rows)) + 1, header)
    table.decimal = text.decimal
    table.gap_hint = " If cells are merged, unmerge them and fill in each row."
    table.notes += [f"The table is the sheet {title!r}."] * (len(sheets) > 1)
    # A formula whose result is empty text has the type "str", and a gap has no place.
    blanks = [x for row in rows for x in row if x.value is None and x.data_type == "n"]
    if suspects := {cell.coordinate for cell in blanks if hasattr(cell, "coordinate")}:
        with _sheets(path, data_only=False) as sheets:
            for cell in itertools.chain.from_iterable(_rows(sheets[title])):
                if cell.data_type == "f" and cell.coordinate in suspects and cell.row > skipped:
                    table.faults[table.data.column_names[cell.column - 1]] = (
                        f"Cell {cell.coordinate} of {path} has a formula that was never computed. "
                        "Open the workbook in a spreadsheet program and save it, or write values."
                    )
    return table


@contextlib.contextmanager
def _sheets(path: Path, data_only: bool) -> Iterator[dict[str, Any]]:
    """Yield the visible sheets, with the values that were last stored or else with formulas."""
    try:
        import openpyxl
    except ImportError as error:
        raise OpegymError(
            f"{path} is an Excel workbook: install opegym with its 'excel' extra, or save the "
            "sheet as CSV (UTF-8)."
        ) from error
    try:
        # It remarks on styles that it skips.
        with (
            warnings.catch_warnings(action="ignore", category=UserWarning),
            path.open("rb") as file,
        ):
            book = openpyxl.load_workbook(file, True, data_only=data_only, keep_links=False)
            yield {x.title: x for x in book.worksheets if x.sheet_state == "visible"}
    except OpegymError:
        raise
    except Exception as error:  # openpyxl passes on whatever damaged XML or ZIP data raises.
        raise OpegymError(f"Cannot read {path} as an Excel workbook: {error!r}.") from error


def _rows(sheet: Any) -> Iterator[tuple[Any, ...]]:
    sheet.reset_dimensions()  # Some writers state a size that leaves rows out.
    for place, row in enumerate(sheet.iter_rows()):
        if place == _MOST_ROWS:
            raise ValueError("a sheet has more rows than Excel allows")
        yield row


def _choose(path: Path, sheets: dict[str, Any], wanted: Sequence[str]) -> str:
    """Return the only sheet that may be meant, since a choice among several would drop rows."""
    names, matches = set(map(plain_name, wanted)), {}
    for title, sheet in sheets.items():
        head = itertools.islice(_rows(sheet), HEADER_SEARCH_LINES)
        rows = [{plain_name(x.value) for x in row if x.value is not None} for row in head]
        if any(rows):
            # Any log has two of the columns: an action and a reward.
            matches[title] = min(2, max(len(names & row) for row in rows))
    if not matches:
        raise OpegymError(f"{path} is empty.")
    fitting = [title for title, count in matches.items() if count == max(matches.values())]
    if len(fitting) > 1:
        raise OpegymError(
            f"Several sheets of {path} could hold the table: {listing(fitting)}. Name its columns, "
            "hide the other sheets, or read one with pandas.read_excel(path, sheet_name=...) and "
            "pass that."
        )
    return fitting[0]


def _as_text(cell: object, decimal: str) -> str:
    """Return a cell's value in full, whatever the format in which Excel shows it."""
    if isinstance(cell, float):
        return as_text(cell).removesuffix(".0").replace(".", decimal)
    if isinstance(cell, datetime.datetime) and cell.time() == datetime.time():
        return cell.date().isoformat()
    return "" if cell is None else str(cell)
