"""Keeping a second process from recording to the same file."""

import errno
import sys
from pathlib import Path

from opegym_core.errors import OpegymError


def in_use(path: Path) -> OpegymError:
    return OpegymError(
        f"Another run is recording to {path}, and one file takes one recorder. "
        "Give each a file of its own, or give them all one folder."
    )


class FileLock:
    """A lock on a hidden file beside `path`. It ends with the process, and no fork inherits it.

    Windows and some file systems have no such locks. There another run is noticed at the next save.
    """

    def __init__(self, path: Path) -> None:
        self._path = path.with_name(f".{path.name}.lock")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = self._path.open("ab")
        except OSError as error:
            raise OpegymError(f"Cannot write {path}: {error.strerror or error}.") from error
        if sys.platform != "win32":
            import fcntl

            try:
                fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                if error.errno in (errno.EACCES, errno.EAGAIN):
                    self._file.close()
                    raise in_use(path) from None

    def release(self) -> None:
        self._file.close()
        self._path.unlink(missing_ok=True)

    def leave_to_parent(self) -> None:
        """Call this in a forked child, before it locks anything."""
        self._file.close()
