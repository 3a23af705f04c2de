"""Saving before a process ends without Python's own clean-up, as on SIGTERM and in workers."""

import multiprocessing
import os
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable
from typing import NoReturn

from opegym_envs import FIRST_PROCESS

_INTERRUPTIONS, _SECONDS_BETWEEN_INTERRUPTIONS = 100, 0.05


def in_worker() -> bool:
    """Return whether this process was forked, or started by multiprocessing or joblib."""
    return os.getpid() != FIRST_PROCESS or multiprocessing.parent_process() is not None


def save_on_exit(save: Callable[[], None]) -> None:
    """Have `os._exit`, the usual end of a forked child, call `save` first."""

    def save_and_exit(status: int) -> NoReturn:
        try:
            save()
        finally:
            real_exit(status)

    if not hasattr(real_exit := os._exit, "saves_recordings"):
        vars(save_and_exit)["saves_recordings"] = True
        os._exit = save_and_exit


def save_on_termination(save: Callable[[], None]) -> None:
    """Have SIGTERM, as a scheduler or `with Pool()` sends it, call `save` before it takes effect."""
    if sys.platform == "win32" or signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL:
        return  # A handler is ours already, or the user's, which ends the process another way.
    if threading.current_thread() is threading.main_thread():
        handler = _WorkerTermination if in_worker() else _Termination
        signal.signal(signal.SIGTERM, handler(save))
    elif in_worker():
        warnings.warn(
            "A recorder outside a worker's main thread cannot save when the worker is terminated. "
            "Close the recorder before the task returns.",
            stacklevel=2,
        )


class _Termination:
    """A handler of SIGTERM that saves, and then lets the signal end the process."""

    def __init__(self, save: Callable[[], None]) -> None:
        self._save = save

    def __call__(self, *_: object) -> None:
        is_in_charge = (
            signal.getsignal(signal.SIGTERM) is self
        )  # A later handler may call this one.
        try:
            self._save()
        finally:
            if is_in_charge:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
                signal.raise_signal(signal.SIGTERM)

    def remove(self) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


class _WorkerTermination(_Termination):
    """The handler, and a thread that makes sure that it runs.

    Python runs a handler in the main thread, once the signal has interrupted its wait. A worker
    that is just then losing a race for the pool's lock waits on uninterrupted, and the pool would
    wait for it for ever. So the thread interrupts it again, with a signal that does nothing else.
    """

    def __init__(self, save: Callable[[], None]) -> None:
        super().__init__(save)
        self._reader, self._writer = os.pipe()
        os.set_blocking(self._writer, False)
        earlier = signal.set_wakeup_fd(self._writer, warn_on_full_buffer=False)
        if earlier != -1:  # An event loop has it, and wakes the main thread itself.
            signal.set_wakeup_fd(earlier)
            return
        if signal.getsignal(signal.SIGURG) is signal.SIG_DFL:
            signal.signal(signal.SIGURG, lambda *_: None)
        threading.Thread(target=self._wake, args=[threading.get_ident()], daemon=True).start()

    def _wake(self, main_thread: int) -> None:
        while arrived := os.read(self._reader, 256):
            for _ in range(_INTERRUPTIONS if signal.SIGTERM in arrived else 0):
                time.sleep(_SECONDS_BETWEEN_INTERRUPTIONS)
                signal.pthread_kill(main_thread, signal.SIGURG)

    def remove(self) -> None:
        super().remove()
        if (current := signal.set_wakeup_fd(-1)) not in (self._writer, -1):
            signal.set_wakeup_fd(current)
        os.close(self._reader)
        os.close(self._writer)


def remove_handler() -> None:
    """Give SIGTERM its default action again, if the handler is ours and this thread may."""
    is_main = threading.current_thread() is threading.main_thread()
    if is_main and isinstance(handler := signal.getsignal(signal.SIGTERM), _Termination):
        handler.remove()
