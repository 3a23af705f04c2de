"""Stated limits. Past one, input is refused before any large allocation.

Input at a limit works within 4 GB of address space, which benchmarks/limits.py checks. The limits
on bytes grow in proportion where the process may use more.
"""

from opegym_core.errors import NotApplicableError

_MEMORY_ASSUMED = 4 * 2**30
HORIZON = 1_000_000
COUNTED_STEPS, SCANNED_COUNTS = 20_000_000, 2_000_000_000  # Of `read_log` and of `scan_log`.
TABLE_ENTRIES = 50_000_000
# A fit gets less than a run, since Arrow, Numba and SciPy reserve 1.8 GB of addresses beside it.
FIT_BYTES = 2_000_000_000
RUN_BYTES = 3_600_000_000
LABELS = 10_000_000  # Actions or observations that can be declared for a log, or a bandit's arms.
EMPTY_CELLS = 2_000_000
FEATURES = 2_000
ACTION_FEATURES = 5_000_000  # Actions times features. A saved log holds them in its footer.
MEMORY_STATES = 10_000
HIDDEN_STATES = 32
POLICIES = 200
FOLDS = 1_000
RESAMPLES = 1_000_000
ROUNDS = 25_000_000
REPLICATIONS = 1_000_000  # Over all of a study's cases.
WORKERS = 1_024
SIMULATOR_FEATURES = 500
SIMULATED_STEPS = 10_000


def check_table(what: str, entries: float, instead: str, bytes_each: float = 8) -> None:
    """Refuse a table past the limit, and say what would work.

    `bytes_each` is what the work on the table holds at its peak for each entry, copies included.
    """
    if entries > TABLE_ENTRIES:
        raise NotApplicableError(
            f"{what} would have {round(entries):,} entries; the limit is {TABLE_ENTRIES:,}. "
            f"{instead}"
        )
    check_fit(what, entries * bytes_each, instead)


def check_fit(what: str, size: float, instead: str) -> None:
    """Refuse work on a log that would hold too many bytes at its peak."""
    _check_bytes(what, size, FIT_BYTES, instead)


def check_run(what: str, size: float, instead: str) -> None:
    """Refuse a run of an environment or a learner that would hold too many bytes at its peak."""
    _check_bytes(what, size, RUN_BYTES, instead)


def usable_memory() -> int:
    """Return the machine's bytes of memory, or this process's cap on them if that is lower."""
    import psutil

    memory: int = psutil.virtual_memory().total
    cap = psutil.Process().rlimit(psutil.RLIMIT_AS)[0] if psutil.LINUX else 0
    return cap if 0 < cap < memory else memory


def _check_bytes(what: str, size: float, limit: int, instead: str) -> None:
    if size > limit:
        limit = max(limit, limit * usable_memory() // _MEMORY_ASSUMED)
    if size > limit:
        raise NotApplicableError(
            f"{what} would need {round(size):,} bytes of memory; the limit is {limit:,}. {instead}"
        )


def too_many(what: str, count: int, limit: int, instead: str) -> NotApplicableError:
    return NotApplicableError(f"There are {count:,} {what}; the limit is {limit:,}. {instead}")
