"""Where a recording is saved."""

import weakref
from pathlib import Path

from opegym_core.errors import OpegymError
from opegym_core.storage import check_name
from opegym_envs.recording.tape import PathLike, Tape


def claim(path: PathLike | None, overwrite: bool) -> Path | None:
    """Refuse a path now, before the run, if the log could not or should not go there."""
    if path is None:
        return None
    target = Path(path).expanduser().absolute()
    check_name(target)
    if target.is_dir() or (target.exists() and not overwrite):
        raise OpegymError(
            f"{path} already exists. Choose another path, or pass overwrite=True to replace a file."
        )
    return target


class Destination:
    """Saves a tape on request, and in any case when `owner` is dropped or Python exits."""

    def __init__(self, owner: object, tape: Tape, path: Path | None, overwrite: bool) -> None:
        self._tape, self._path, self._ours = tape, path, overwrite
        self._saved_steps = 0
        if path is not None:
            tape.log.to_arrow()  # Saving imports modules, which is impossible once Python exits.
            weakref.finalize(owner, self.save)

    def save(self) -> None:
        if self._path is None or (log := self._tape.log).steps == self._saved_steps:
            return
        if self._path.exists() and not self._ours:
            raise OpegymError(
                f"Another run wrote {self._path} meanwhile. Save this one with .log.save(path)."
            )
        log.save(self._path)
        self._ours, self._saved_steps = True, log.steps
