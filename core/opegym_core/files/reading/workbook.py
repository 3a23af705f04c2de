"""An Excel workbook: which sheet holds the table, and its cells as a text file would have them."""

import contextlib
import datetime
import itertools
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from opegym_core.data.columns import plain_name
from opegym_core.errors import OpegymError, listing
from opegym_core.files.reading.records import number_as_text
from opegym_core.files.reading.table import Table
from opegym_core.files.reading.text import HEADER_SEARCH_LINES, TextFormat, read_grid

_MOST_ROWS = 2**20  # Excel's own limit. A damaged sheet may claim a row far beyond it.


def read_workbook(path: Path, header: Sequence[str] | None, text: TextFormat) -> Table:
    """Return the visible sheet that has the columns in `header`. None means that it has no header."""
    try:
        import openpyxl
    except ImportError as error:
        raise OpegymError(
            f"{path} is an Excel workbook: install opegym with its 'excel' extra, or save the "
            "sheet as CSV (UTF-8)."
        ) from error
    try:
        with warnings.catch_warnings(), path.open("rb") as file:
            warnings.simplefilter("ignore", UserWarning)  # Remarks on styles that it skips.
            book = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
            with contextlib.closing(book):
                sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
                sheet = _choose(path, sheets, header or ())
                mark = text.decimal or "."
                rows = [[_as_text(cell, mark) for cell in row] for row in _rows(sheet)]
    except OpegymError:
        raise
    except Exception as error:  # openpyxl passes on whatever damaged XML or ZIP data raises.
        raise OpegymError(f"Cannot read {path} as an Excel workbook: {error!r}.") from error
    table = read_grid(path, rows, header, text)
    table.gap_hint = " If cells are merged, unmerge them and fill in each row."
    if len(sheets) > 1:
        table.notes.append(f"The table is the sheet {sheet.title!r}.")
    return table


def _rows(sheet: Any) -> Iterator[tuple[object, ...]]:
    sheet.reset_dimensions()  # Some writers state a size that leaves rows out.
    for place, row in enumerate(sheet.iter_rows(values_only=True)):
        if place == _MOST_ROWS:
            raise ValueError("a sheet has more rows than Excel allows")
        yield row


def _choose(path: Path, sheets: Sequence[Any], wanted: Sequence[str]) -> Any:
    """Return the only sheet that may be meant, since a choice among several would drop rows."""
    names = {plain_name(name) for name in wanted}
    matches = {}
    for sheet in sheets:
        head = itertools.islice(_rows(sheet), HEADER_SEARCH_LINES)
        rows = [{plain_name(cell) for cell in row if cell is not None} for row in head]
        if any(rows):
            matches[sheet] = max(len(names & row) for row in rows)
    if not matches:
        raise OpegymError(f"{path} is empty.")
    # Any log has two of the columns: an action and a reward.
    enough = min(2, max(matches.values()))
    fitting = [sheet for sheet, count in matches.items() if count >= enough]
    if len(fitting) > 1:
        raise OpegymError(
            f"Several sheets of {path} could hold the table: "
            f"{listing([sheet.title for sheet in fitting])}. Name its columns, hide the other "
            "sheets, or read one with pandas.read_excel(path, sheet_name=...) and pass that."
        )
    return fitting[0]


def _as_text(cell: object, decimal: str) -> str:
    """Return a cell's value in full, whatever the format in which Excel shows it."""
    if isinstance(cell, float):
        return number_as_text(cell).removesuffix(".0").replace(".", decimal)
    if isinstance(cell, datetime.datetime) and cell.time() == datetime.time():
        return cell.date().isoformat()
    return "" if cell is None else str(cell)
