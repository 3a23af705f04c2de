"""Saving before a worker process ends. Workers often end without Python's own clean-up."""

import multiprocessing
import os
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable
from typing import NoReturn

_FIRST_PROCESS = os.getpid()
_INTERRUPTIONS, _SECONDS_BETWEEN_INTERRUPTIONS = 100, 0.05


def in_worker() -> bool:
    """Return whether this process was forked, or started by multiprocessing or joblib."""
    return os.getpid() != _FIRST_PROCESS or multiprocessing.parent_process() is not None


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
    """Have SIGTERM, which `with Pool()` sends its workers, call `save` before it takes effect."""
    if sys.platform == "win32" or signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL:
        return  # A handler is ours already, or the user's, which ends the process another way.
    if threading.current_thread() is not threading.main_thread():
        warnings.warn(
            "A recorder outside a worker's main thread cannot save when the worker is terminated. "
            "Close the recorder before the task returns.",
            stacklevel=2,
        )
        return
    signal.signal(signal.SIGTERM, _Termination(save))


class _Termination:
    """A handler of SIGTERM, and a thread that makes sure that it runs.

    Python runs a handler in the main thread, once the signal has interrupted its wait. A worker
    that is just then losing a race for the pool's lock waits on uninterrupted, and the pool would
    wait for it for ever. So the thread interrupts it again, with a signal that does nothing else.
    """

    def __init__(self, save: Callable[[], None]) -> None:
        self._save = save
        self._reader, self._writer = os.pipe()
        os.set_blocking(self._writer, False)
        earlier = signal.set_wakeup_fd(self._writer, warn_on_full_buffer=False)
        if earlier != -1:  # An event loop has it, and wakes the main thread itself.
            signal.set_wakeup_fd(earlier)
            return
        if signal.getsignal(signal.SIGURG) is signal.SIG_DFL:
            signal.signal(signal.SIGURG, lambda *_: None)
        threading.Thread(target=self._wake, args=[threading.get_ident()], daemon=True).start()

    def __call__(self, *_: object) -> None:
        try:
            self._save()
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTERM)

    def _wake(self, main_thread: int) -> None:
        while arrived := os.read(self._reader, 256):
            for _ in range(_INTERRUPTIONS if signal.SIGTERM in arrived else 0):
                time.sleep(_SECONDS_BETWEEN_INTERRUPTIONS)
                signal.pthread_kill(main_thread, signal.SIGURG)

    def remove(self) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if (current := signal.set_wakeup_fd(-1)) not in (self._writer, -1):
            signal.set_wakeup_fd(current)
        os.close(self._reader)
        os.close(self._writer)


def forget_parents_handler() -> None:
    """A forked child inherits the handler but not its thread, so it must set its own."""
    if isinstance(handler := signal.getsignal(signal.SIGTERM), _Termination):
        handler.remove()
