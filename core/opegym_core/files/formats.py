"""Which format a file is in."""

from pathlib import Path

from opegym_core.errors import OpegymError

_FIRST_BYTES = {b"PAR1": "parquet", b"ARROW1": "arrow"}
FORMATS = {
    **dict.fromkeys((".csv", ".tsv", ".txt"), "text"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".feather", ".arrow", ".arrows", ".ipc"), "arrow"),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    **dict.fromkeys((".xlsx", ".xlsm"), "excel"),
    **dict.fromkeys((".xls", ".xlsb", ".ods"), "other spreadsheet"),
}
POLICY_SUFFIXES = (*FORMATS, ".npy", ".gz")


def file_format(path: Path) -> str:
    """Return a value of `FORMATS`, by the file's first bytes or else by its name."""
    if not path.is_file():
        raise OpegymError(f"There is no file {path}.")
    try:
        with path.open("rb") as file:
            start = file.read(8)
    except OSError as error:
        raise OpegymError(f"Cannot read {path}: {error}") from error
    by_name = FORMATS.get(Path(path.name.lower().removesuffix(".gz")).suffix, "text")
    return next((kind for mark, kind in _FIRST_BYTES.items() if start.startswith(mark)), by_name)
