"""A policy from a file or a data frame: bare numbers, a dict by label, or a table."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from opegym_core.data import spaces
from opegym_core.data.spaces import Space
from opegym_core.errors import OpegymError
from opegym_core.files.formats import file_format
from opegym_core.files.learned import from_document, is_learned
from opegym_core.files.reading import records, sources
from opegym_core.files.reading.policy_table import STANDARD_NAMES, Labels, bare_numbers, from_table
from opegym_core.files.reading.text import TextFormat


def read_policy(
    path: Path,
    observations: Space,
    actions: Space,
    names: tuple[str, str] = STANDARD_NAMES,
    trust: bool = False,
) -> object:
    """Return a table, a dict by label or a learned policy, as `as_policy` takes them.

    `names` are the log's own names for its observation and its action.
    """
    kind = file_format(path)
    if path.suffix.lower() == ".npy":
        return _array(path)
    if kind == "json":
        data = records.read_document(path)
        if is_learned(data):
            return from_document(data, path, trust=trust)
        if not isinstance(data, list) or not any(isinstance(row, dict) for row in data):
            return _typed_keys(data, observations, Labels(actions))
    header = [*names, *STANDARD_NAMES, *getattr(observations, "names", ())]
    table = sources.open_table(path, header, TextFormat())
    first_row = table.data.column_names
    if kind in ("text", "excel") and _is_data(first_row, len(table.data), observations):
        table = sources.open_file(path, None, TextFormat())
        return bare_numbers(table, table.data.column_names, observations)
    return from_table(table, observations, actions, names)


def from_frame(
    frame: Any, observations: Space, actions: Space, names: tuple[str, str] = STANDARD_NAMES
) -> object:
    """Return the policy in a data frame, which is read as its CSV file would be."""
    if hasattr(frame, "index"):
        if not any(frame.index.names) and list(frame.index) != list(range(len(frame))):
            frame = frame.rename_axis([f"column_{n + 1}" for n in range(frame.index.nlevels)])
        frame = frame.rename(columns=str)
    return from_table(sources.open_table(frame, (), TextFormat()), observations, actions, names)


def _array(path: Path) -> object:
    try:
        # Mapping the file checks the size that its header claims, before any memory is taken.
        return np.array(np.lib.format.open_memmap(path, mode="r"))
    except Exception as error:  # NumPy parses the header as Python, which fails in many ways.
        raise OpegymError(f"Cannot read the policy in {path}: {error}") from error


def _is_data(first_row: Sequence[str], rows: int, observations: Space) -> bool:
    """Tell a first row of probabilities from a header, which may well be "0,1" or "1,2"."""
    try:
        numbers = [float(cell.replace(",", ".")) for cell in first_row]
    except ValueError:
        return False
    if list(first_row) == ["0", "1"]:
        return rows + 1 == spaces.size(observations)
    is_whole = all(number.is_integer() for number in numbers)
    return not is_whole or math.isclose(sum(numbers), 1)


def _typed_keys(data: Any, observations: Space, actions: Labels) -> Any:
    """JSON keys are always text, whatever the labels are."""
    if not isinstance(data, dict):
        return actions.typed(data) if isinstance(data, str) and actions.exact else data
    is_flat = not any(isinstance(row, dict | list) for row in data.values())
    if observations == spaces.CONSTANT and is_flat:
        return {actions.typed(key): chance for key, chance in data.items()}
    keys = Labels(observations)
    return {
        keys.typed(key): _typed_keys(row, spaces.CONSTANT, actions) for key, row in data.items()
    }
