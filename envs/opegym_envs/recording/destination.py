"""Where a recording is saved: a folder of shards, or one file."""

import threading
import time
from multiprocessing.util import Finalize
from pathlib import Path

from opegym_core.data.log import Log, concatenate
from opegym_core.errors import OpegymError
from opegym_envs.recording.tape import PathLike, Tape

SECONDS_BETWEEN_SAVES = 4.0
_VERSIONS_A_RUN = 10**10
_MOST_TIME_SAVING = 0.05  # One file is rewritten whole, so a long run saves it less often.


def is_file(path: Path) -> bool:
    return path.suffix.lower() in (".parquet", ".pq") and not path.is_dir()


def claim(path: PathLike | None, overwrite: bool) -> Path | None:
    """Refuse a path now, before the run, if the log could not or should not go there."""
    if path is None:
        return None
    from opegym_core.files.storage import check_name

    target = Path(path).expanduser().absolute()
    check_name(target)
    if target.is_file() and not (overwrite and is_file(target)):
        raise OpegymError(
            f"{path} already exists. Choose another path, or pass overwrite=True to replace a .parquet file."
        )
    if target.is_dir() and overwrite:
        raise OpegymError(
            f"{path} is a folder, which recorders add to and never replace. Leave out overwrite."
        )
    return target


class Destination:
    """Saves a tape every few seconds, on request, and when `owner` is dropped or Python exits.

    What cannot be written stays in memory, and the next save from the recording thread raises.
    """

    def __init__(self, owner: object, tape: Tape, path: Path | None, overwrite: bool) -> None:
        self._tape, self._path, self._ours = tape, path, overwrite
        self._saved_steps = 0  # Of those that are still on the tape.
        self._shards: dict[int, Path] = {}
        if path is None:
            return
        from opegym_core.files import folders

        if not is_file(path):
            for shard in folders.shard_files(path)[::-1]:
                try:
                    earlier = folders.header(shard)[0]
                except OpegymError:
                    continue  # A damaged shard must not stop a new run.
                folders.check_fits(tape.info, shard, earlier)
                break
            tape.when_full = self.save
        tape.log.to_arrow()  # Saving imports modules, which is impossible once Python exits.
        self._stopped = threading.Event()
        threading.Thread(target=self._keep_saving, daemon=True).start()
        # Unlike weakref.finalize, this runs when a forked worker exits, and only in our own process.
        Finalize(owner, self.close, exitpriority=0)

    @property
    def log(self) -> Log:
        """This run's episodes, on disk and in memory."""
        with self._tape.lock:
            if not self._tape.handovers:
                return self._tape.log
            from opegym_core.files.shards import read_shard

            logs = [read_shard(self._shards[n]) for n in range(self._tape.handovers)]
            logs.append(self._tape.log)
        return concatenate([log for log in logs if len(log)])

    def reserve_versions(self) -> int:
        """Return the first of a run of policy versions that no other recorder here will use."""
        if self._path is None or is_file(self._path):
            return 0
        from opegym_core.files.folders import reserve_run

        return reserve_run(self._path) * _VERSIONS_A_RUN

    def _keep_saving(self) -> None:
        pause = SECONDS_BETWEEN_SAVES
        while not self._stopped.wait(pause):
            start = time.thread_time()
            try:
                self.save()
            except OpegymError:
                self._tape.urgent = True
            if self._path is not None and is_file(self._path):
                pause = max(SECONDS_BETWEEN_SAVES, (time.thread_time() - start) / _MOST_TIME_SAVING)

    def save(self) -> None:
        if self._path is None:
            return
        with self._tape.lock:
            if is_file(self._path):
                self._save_file(self._path)
            else:
                self._tape.hand_over_ended(self._save_shard)

    def save_all(self) -> None:
        """Save the running episodes too: they are the longer ones, so a log without them is biased.

        They stay on the tape. If they go on, the next shard takes the place of theirs.
        """
        with self._tape.lock:
            self.save()
            if self._path is None or is_file(self._path):
                return
            if (running := self._tape.log).steps > self._saved_steps:
                self._save_shard(running)
                self._saved_steps = running.steps

    def close(self) -> None:
        if self._path is not None:
            self._stopped.set()
        self.save_all()

    def _save_shard(self, log: Log) -> None:
        from opegym_core.files.folders import new_shard

        assert self._path is not None
        # A save that was interrupted keeps its name, so doing it again repeats no episode.
        log.save(self._shards.setdefault(self._tape.handovers, new_shard(self._path)))
        self._saved_steps = 0

    def _save_file(self, path: Path) -> None:
        if (log := self._tape.log).steps == self._saved_steps:
            return
        if path.exists() and not self._ours:
            raise OpegymError(
                f"Another run wrote {path} meanwhile. Save this one with .log.save(path)."
            )
        log.save(path)
        self._ours, self._saved_steps = True, log.steps
