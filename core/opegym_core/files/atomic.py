"""Writing a file whole or not at all."""

import os
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from opegym_core.errors import OpegymError


@contextmanager
def writing(what: object) -> Iterator[None]:
    """Turn a failure to write into an error that names `what`."""
    try:
        yield
    except OSError as error:
        raise OpegymError(f"Cannot write {what}: {error.strerror or error}.") from error


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Yield a file that replaces `path` only once it is complete and on disk."""
    target = Path(path).expanduser()
    draft = target.parent / f".{uuid.uuid4().hex}.tmp"
    with writing(target), ExitStack() as afterwards:
        target.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("wb") as file:
            afterwards.callback(draft.unlink, missing_ok=True)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
        # The new name must reach the disk too. Windows and some mounts cannot sync a folder.
        with suppress(OSError):
            afterwards.callback(os.close, folder := os.open(target.parent, os.O_RDONLY))
            os.fsync(folder)


def check_writable(path: str | os.PathLike[str], *, folder: bool = False) -> None:
    """Refuse a file, or a `folder` of files, that could not be written. This leaves no trace."""
    target = Path(path).expanduser().absolute()
    with writing(path):
        if target.exists() and not (target.is_dir() if folder else target.is_file()):
            raise OpegymError(f"Cannot write {path}: it is not a {'folder' if folder else 'file'}.")
        folders = [target, *target.parents] if folder else target.parents
        nearest = next(x for x in folders if os.path.lexists(x))
        # Permissions alone do not tell, as for root or on a read-only mount.
        tempfile.TemporaryFile(dir=nearest, prefix=".").close()
