"""Which actions new rows allow, from columns in the forms that a log's masks take."""

from collections.abc import Mapping

import pandas as pd

from opegym_core.arrays import BoolArray
from opegym_core.data.columns import find_column
from opegym_core.data.spaces import Space
from opegym_core.errors import OpegymError, unknown
from opegym_core.files.reading import masks
from opegym_core.files.reading.declarations import names_in
from opegym_core.files.reading.sources import open_table
from opegym_core.files.reading.text import TextFormat


def read_allowed(frame: pd.DataFrame, given: object, actions: Space) -> BoolArray:
    """Return the mask by (row, action). `given` names columns as `action_mask=` does."""
    known, names = [str(name) for name in frame.columns], []
    for name in names_in(given):
        if (found := find_column(known, name)) is None:
            raise unknown("column of allowed actions", name, known)
        names.append(found)
    columns = {name: frame.iloc[:, known.index(name)] for name in names}
    table = open_table(columns, names, TextFormat("utf-8", None))
    try:
        keys = given if isinstance(given, Mapping) else None
        return masks.allowed_actions(table, names, keys, actions, None, closed=True)[1]
    except OpegymError as error:
        raise OpegymError(f"allowed= is read as read_log reads action_mask=. {error}") from error
