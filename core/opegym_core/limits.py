"""Stated limits. Past one, input is refused before any large allocation."""

from opegym_core.errors import NotApplicableError

HORIZON = 1_000_000
TABLE_ENTRIES = 50_000_000
LABELS = 1_000_000  # Actions or observations that can be declared for a log.
MEMORY_STATES = 10_000
HIDDEN_STATES = 32
POLICIES = 200
SIMULATOR_FEATURES = 500
SIMULATED_STEPS = 10_000


def check_table(what: str, entries: float, instead: str) -> None:
    """Refuse a table past the limit, and say what would work."""
    if entries > TABLE_ENTRIES:
        raise NotApplicableError(
            f"{what} would have {entries:,.0f} entries; the limit is {TABLE_ENTRIES:,}. {instead}"
        )


def too_many(what: str, count: int, limit: int, instead: str) -> NotApplicableError:
    return NotApplicableError(f"There are {count:,} {what}; the limit is {limit:,}. {instead}")
