"""A policy's table from a file: bare numbers, or rows and columns with labels."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from opegym_core.arrays import SUM_TOLERANCE
from opegym_core.data import spaces
from opegym_core.data.columns import plain_name
from opegym_core.data.spaces import Finite, Product, Space
from opegym_core.errors import OpegymError, listing
from opegym_core.files.reading import values
from opegym_core.files.reading.sources import open_table
from opegym_core.files.reading.table import Table
from opegym_core.files.reading.text import TextFormat, read_text


def read_policy(path: Path, observations: Space, actions: Space) -> object:
    """Return a table or a dict by label, as `as_policy` takes them."""
    try:
        if path.suffix.lower() == ".npy":
            return np.load(path, allow_pickle=False)
        if path.suffix.lower() == ".json":
            return _typed_keys(json.loads(path.read_bytes()), observations, actions)
    except (OSError, ValueError, EOFError) as error:
        raise OpegymError(f"Cannot read the policy in {path}: {error}") from error
    table = open_table(path, (), TextFormat())
    if table.lines is not None and _is_data(table.data.column_names, len(table.data), observations):
        table = read_text(path, None, TextFormat())
    return from_table(table, observations, actions)


def from_frame(frame: Any, observations: Space, actions: Space) -> object:
    """A pandas table with a column for each action and no other is keyed by its index."""
    if hasattr(frame, "to_frame") and hasattr(frame, "index"):
        return dict(frame.items())
    labels = {plain_name(label) for label in getattr(actions, "labels", ())}
    if hasattr(frame, "index") and {plain_name(name) for name in frame.columns} <= labels:
        keyed = frame.index.name or list(frame.index) != list(range(len(frame)))
        frame = frame.reset_index() if keyed else frame
    return from_table(open_table(frame, (), TextFormat()), observations, actions)


def _is_data(first_line: Sequence[str], rows: int, observations: Space) -> bool:
    """Tell a first row of probabilities from a header, which may well be "0,1"."""
    try:
        total = sum(float(cell.replace(",", ".")) for cell in first_line)
    except ValueError:
        return False
    counts_up = [cell.strip() for cell in first_line] == [str(n) for n in range(len(first_line))]
    return not counts_up or (total == 1 and rows + 1 == spaces.size(observations))


def from_table(table: Table, observations: Space, actions: Space) -> object:
    """Read observation columns, then either one column for each action or a column of actions."""
    if not len(table.data):
        raise OpegymError("The policy's table has a header but no rows.")
    names = table.data.column_names
    labels = list(actions.labels) if isinstance(actions, Finite) else []
    by_action = {label: found for label in labels if (found := table.find(label)) is not None}
    keys = len(observations.parts) if isinstance(observations, Product) else 1
    if (
        len(names) == spaces.size(actions)
        and not table.find("observation")
        and not table.find("action")
    ):
        order = list(by_action.values()) if len(by_action) == len(names) else names
        if len(by_action) == len(names) or table.data.column_names[0] == "column_1":
            numbers = np.column_stack([values.floats(table, name) for name in order])
            if len(numbers) > 1 and table.lines is not None and _has_text_labels(observations):
                raise OpegymError(
                    "The policy's rows do not say which observation each is for. Add a first "
                    f"column with the observations, which are {observations}."
                )
            shape = (*spaces.table_shape(observations), -1) if len(numbers) > 1 else (-1,)
            return (
                numbers.reshape(shape)
                if len(numbers) in (1, spaces.size(observations))
                else numbers
            )
    key_names = [name for name in names if name not in by_action.values()]
    chosen = None if by_action else table.find("action") or key_names[-1]
    key_names = [name for name in key_names if name != chosen]
    # Remarks and empty columns may follow. Numbers there may be a misspelt action, so they stay.
    last = max(names.index(name) for name in [*by_action.values(), chosen] if name is not None)
    if len([name for name in key_names if name in names[:last]]) == keys:
        key_names = [n for n in key_names if n in names[:last] or _has_numbers(table, n)]
    if len(key_names) != keys and not (observations == spaces.CONSTANT and not key_names):
        raise OpegymError(
            f"A policy's table needs {keys} observation column(s), then a column for each action "
            f"({listing(labels)}) or one column of actions; found {listing(names)}."
        )
    if isinstance(observations, Product) and all(table.find(name) for name in observations.names):
        key_names = [str(table.find(name)) for name in observations.names] or key_names
    rows: list[Any]
    if chosen is None:
        chances = np.column_stack([values.floats(table, name) for name in by_action.values()])
        chances[np.isnan(chances)] = 0
        if (wrong := np.abs(chances.sum(axis=1) - 1) > SUM_TOLERANCE).any():
            first = int(wrong.argmax())
            raise OpegymError(
                f"The policy's probabilities in {table.where(first)} sum to "
                f"{chances[first].sum():.6g}, and must sum to 1. A blank counts as 0."
            )
        rows = [dict(zip(by_action, row, strict=True)) for row in chances]
    else:
        rows = [{_typed(x, actions): 1.0} for x in table.column(chosen).to_pylist()]
    if not key_names:
        return rows[0]
    parts = observations.parts if isinstance(observations, Product) else [observations]
    columns = [
        [_typed(x, part) for x in table.column(n).to_pylist()]
        for n, part in zip(key_names, parts, strict=True)
    ]
    policy: dict[Any, Any] = {}
    for key, row in zip(zip(*columns, strict=True) if keys > 1 else columns[0], rows, strict=True):
        if policy.setdefault(key, row) != row:
            raise OpegymError(f"The policy's table has two different rows for {key!r}.")
    return policy


def _has_text_labels(space: Space) -> bool:
    parts = space.parts if isinstance(space, Product) else [space]
    return any(isinstance(part, Finite) and isinstance(part.labels[0], str) for part in parts)


def _has_numbers(table: Table, name: str) -> bool:
    try:
        return not np.isnan(values.floats(table, name)).all()
    except OpegymError:
        return False


def _typed(text: object, space: Space) -> object:
    """Return the label that a file's text or number stands for."""
    if isinstance(space, Finite) and text not in space.labels:
        return next((x for x in space.labels if plain_name(x) == plain_name(text)), text)
    return text


def _typed_keys(data: Any, observations: Space, actions: Space) -> Any:
    """JSON keys are always text, whatever the labels are."""
    if not isinstance(data, dict):
        return data
    if observations == spaces.CONSTANT and not any(
        isinstance(x, dict | list) for x in data.values()
    ):
        return {_typed(key, actions): chance for key, chance in data.items()}
    return {
        _typed(key, observations): _typed_keys(row, spaces.CONSTANT, actions)
        for key, row in data.items()
    }
