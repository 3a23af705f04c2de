"""Where a recording is saved: a folder of shards, or one file."""

import dataclasses
import functools
import os
import sys
import threading
import time
import uuid
import weakref
from collections.abc import Sequence
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Any

from opegym_core.data.log import Log, concatenate, with_notes
from opegym_core.errors import OpegymError
from opegym_core.files.atomic import check_writable
from opegym_core.files.recorded import mark_unsaved, merged_notes, running_note
from opegym_envs.recording import workers
from opegym_envs.recording.file_lock import FileLock, in_use
from opegym_envs.recording.tape import PathLike, Tape

SECONDS_BETWEEN_SAVES = 4.0
_VERSIONS_A_RUN = 10**10
_MOST_TIME_SAVING = 0.05  # One file is rewritten whole, so a long run saves it less often.


def is_file(path: Path) -> bool:
    return path.suffix.lower() in (".parquet", ".pq") and not os.path.isdir(path)  # noqa: PTH112


def claim(path: PathLike | None, overwrite: bool) -> Path | None:
    """Return the absolute path, or refuse it before the run if the log cannot or should not go there."""
    if path is None:
        return None
    from opegym_core.files.storage import check_name

    target = Path(path).expanduser().absolute()
    check_name(target)
    # Unlike pathlib's, these two do not raise for a path that is too long or forbidden.
    if os.path.isfile(target) and not (overwrite and is_file(target)):  # noqa: PTH113
        raise OpegymError(
            f"{path} already exists. Choose another path, or pass overwrite=True to replace a .parquet file."
        )
    if os.path.isdir(target) and overwrite:  # noqa: PTH112
        raise OpegymError(
            f"{path} is a folder, which recorders add to and never replace. Leave out overwrite."
        )
    check_writable(target, folder=not is_file(target))
    return target


class Destination:
    """Saves a tape every few seconds, on request, and when `owner` is dropped or the process ends.

    It opens at the first step in each process, so a forked child saves its own episodes and no
    others. What cannot be written stays in memory, and the next save from the recording thread
    raises.
    """

    def __init__(self, owner: object, tape: Tape, path: Path | None, overwrite: bool) -> None:
        self._tape, self._path, self._overwrite = tape, path, overwrite
        self._process = os.getpid()  # The one whose episodes are on the tape.
        self._saved: tuple[int, tuple[str, ...]] = (0, ())  # Of what is still on the tape.
        self._shards: dict[int, Path] = {}
        self._name = ""  # By which the shards count the running episodes, once there were any.
        if path is None:
            return
        from opegym_core.files import folders

        self._owner = weakref.ref(owner)
        self._is_file, self._has_opened = is_file(path), False
        self._stamp = _stamp(path) if overwrite else None  # Of the file that we may replace.
        self._is_writing = False
        self._file_lock: FileLock | None = None
        self._unsaved_mark: Path | None = None
        if not self._is_file:
            for shard in folders.shard_files(path)[::-1]:
                try:
                    earlier = folders.header(shard)[0]
                except OpegymError:
                    continue  # A damaged shard must not stop a new run.
                folders.check_fits(tape.info, shard, earlier)
                break
            tape.when_full = self.save
        tape.log.to_arrow()  # Saving imports modules, which is impossible once Python exits.
        tape.when_stepped = self._stepped
        tape.call_at_next_step()
        _ALIVE.add(self)
        _watch_forks()

    def __getstate__(self) -> dict[str, Any]:
        if self._path is not None:
            raise OpegymError(
                f"A recorder that saves to {self._path} cannot be pickled or copied, since both "
                "copies would save its episodes. Make a recorder in each worker, all on one folder."
            )
        return vars(self)

    @property
    def inherited(self) -> bool:
        """Whether this is a forked child that has yet to take a step."""
        return self._process != os.getpid()

    @property
    def log(self) -> Log:
        """This run's episodes, on disk and in memory."""
        with self._tape.lock:
            logs = [self._tape.log]
            if self._tape.handovers:
                from opegym_core.files.reading.read import read_shard

                logs[:0] = [read_shard(self._shards[n]) for n in range(self._tape.handovers)]
        self._tape.warn_of_bad_steps()
        log = concatenate([log for log in logs if len(log)] or logs[-1:])
        none_missing = (running_note(0, self._name),)
        notes = merged_notes([*(part.info.notes for part in logs), none_missing])
        info = dataclasses.replace(log.info, notes=notes, horizon=_horizon(logs))
        return dataclasses.replace(log, info=info)

    def reserve_versions(self) -> int:
        """Return the first of a run of policy versions that no other recorder here will use."""
        if self._path is None or self._is_file:
            return 0
        from opegym_core.files.folders import reserve_run

        return reserve_run(self._path) * _VERSIONS_A_RUN

    def _stepped(self, running: Sequence[int]) -> None:
        assert self._path is not None
        if self not in _OPEN:
            self._open(self._path, running)
        if workers.in_worker() and not self._is_file and self._unsaved_mark is None:
            self._unsaved_mark = mark_unsaved(self._path)

    def _open(self, path: Path, running: Sequence[int]) -> None:
        if self._is_file:
            self._take_file(path)
        elif self.inherited:
            self._tape.start_afresh(running)
            self._saved, self._shards, self._name = (0, ()), {}, ""
        self._process, self._has_opened = os.getpid(), True
        self._stopped = threading.Event()
        threading.Thread(target=self._keep_saving, args=[self._stopped], daemon=True).start()
        # Unlike weakref.finalize, this runs when a forked worker exits, and only in our own process.
        self._finalizer = Finalize(self._owner(), self.close, exitpriority=0)
        _OPEN.append(self)
        if workers.in_worker():
            workers.save_on_exit(_close_all)
        workers.save_on_termination(_close_all)

    def _take_file(self, path: Path) -> None:
        """Become the file's only recorder, or refuse."""
        replaces = self._overwrite and not self._has_opened and not self.inherited
        for earlier in [x for x in _OPEN if x._path and x._path.resolve() == path.resolve()]:
            if not replaces:
                raise in_use(path)
            earlier.close()  # As when a notebook's cell runs again.
        lock = FileLock(path)
        if not replaces and _stamp(path) not in (None, self._stamp):
            lock.release()
            raise in_use(path)
        self._file_lock, self._stamp = lock, _stamp(path)

    def _keep_saving(self, stopped: threading.Event) -> None:
        pause = SECONDS_BETWEEN_SAVES
        while not stopped.wait(pause):
            start = time.thread_time()
            try:
                self.save()
            except OpegymError:
                self._tape.urgent = True
            if self._is_file:
                pause = max(SECONDS_BETWEEN_SAVES, (time.thread_time() - start) / _MOST_TIME_SAVING)

    def save(self) -> None:
        """Save the episodes that have ended, or for one file all of them."""
        assert self._path is not None
        with self._tape.lock:
            if self._is_file:
                self._save_file(self._path)
                return
            if self._unsaved_mark is not None:
                self._tape.call_at_next_step()  # First, so that a step too late for us marks anew.
            self._tape.hand_over_ended(self._save_shard)
            if self._unsaved_mark is not None:
                self._unsaved_mark.unlink(missing_ok=True)
                self._unsaved_mark = None

    def close(self) -> None:
        """Save the running episodes too: they are the longer ones, so a log without them is biased.

        They stay on the tape. If they go on, the next shard takes the place of theirs.
        """
        with self._tape.lock:
            if self in _OPEN:
                self.save()
                if not self._is_file and _extent(running := self._tape.log) != self._saved:
                    self._save_shard(running, 0)
                    self._saved = _extent(running)
                self._stopped.set()
                self._finalizer.cancel()
                if self._file_lock is not None:
                    self._file_lock.release()
                self._tape.call_at_next_step()
                _OPEN.remove(self)
                if not _OPEN and not workers.in_worker():
                    workers.remove_handler()
            elif self.inherited:
                return
            self._tape.check_new_rows()
        self._tape.warn_of_bad_steps()

    def leave_to_parent(self) -> None:
        """In a forked child, let go of what the parent holds."""
        if self._file_lock is not None:
            self._file_lock.leave_to_parent()
        self._unsaved_mark = None
        self._tape.call_at_next_step()

    def _save_shard(self, log: Log, running: int) -> None:
        from opegym_core.files.folders import new_shard

        assert self._path is not None
        if running or self._name:
            self._name = self._name or uuid.uuid4().hex[:12]
            log = with_notes(log, running_note(running, self._name))
        # A save that was interrupted keeps its name, so doing it again repeats no episode.
        log.save(self._shards.setdefault(self._tape.handovers, new_shard(self._path)))
        self._saved = (0, ())

    def _save_file(self, path: Path) -> None:
        if _extent(log := self._tape.log) == self._saved:
            return
        if not self._is_writing and _stamp(path) not in (None, self._stamp):
            raise OpegymError(
                f"Another run wrote {path} meanwhile. Save this one with .log.save(path)."
            )
        self._is_writing = True  # If this is interrupted, the file is ours whatever its stamp.
        log.save(path)
        self._stamp, self._saved, self._is_writing = _stamp(path), _extent(log), False


def _extent(log: Log) -> tuple[int, tuple[str, ...]]:
    """Return what changes whenever a tape's log does."""
    return log.steps, log.info.notes


def _horizon(logs: list[Log]) -> int | None:
    horizons = [log.info.horizon for log in logs]
    return None if None in horizons else horizons[0]


def _stamp(path: Path) -> tuple[int, int] | None:
    """Return what changes whenever a file is written, or None if there is none."""
    if not path.is_file():
        return None
    status = path.stat()
    return status.st_size, status.st_mtime_ns


#: Those that have episodes to save, or may soon, in this process.
_OPEN: list[Destination] = []
#: Those with a path, which a forked child may go on with.
_ALIVE = weakref.WeakSet[Destination]()


def _close_all() -> None:
    """The process is ending, so nobody could catch an error, and one must not stop the rest."""
    for destination in _OPEN[:]:
        try:
            destination.close()
        except (OpegymError, Warning) as error:
            print(f"opegym: {error}", file=sys.stderr, flush=True)


def _after_fork() -> None:
    if _ALIVE:
        workers.save_on_exit(_close_all)  # Now, since os._exit(work()) looks it up before any step.
    workers.remove_handler()  # A child sets its own, if it records.
    while _OPEN:
        _OPEN.pop().leave_to_parent()


@functools.cache
def _watch_forks() -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_after_fork)
