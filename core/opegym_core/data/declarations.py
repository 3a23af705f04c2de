"""What a user can declare of a table's rows, which no method may ignore."""

from collections.abc import Collection

from opegym_core.data.log import Log
from opegym_core.errors import NotApplicableError


def require_honoured(log: Log, who: str, honours: Collection[str], instead: str) -> None:
    """Refuse a log with a declaration that is not among those which `who` honours."""
    for name in ("unit", "weight", "pending"):
        if getattr(log, name) is not None and name not in honours:
            raise NotApplicableError(f"{who} cannot honour the log's {name}=. {instead}")
