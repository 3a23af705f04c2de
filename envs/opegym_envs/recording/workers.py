"""Saving before a worker process ends. Workers often end without Python's own clean-up."""

import multiprocessing
import os
import signal
import threading
import warnings
from collections.abc import Callable
from typing import NoReturn

_FIRST_PROCESS = os.getpid()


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

    def save_and_terminate(*_: object) -> None:
        try:
            save()
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTERM)

    if signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL:
        return  # Ours already, or the user's, which ends the process in one of the other ways.
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, save_and_terminate)
    else:
        warnings.warn(
            "A recorder outside a worker's main thread cannot save when the worker is terminated. "
            "Close the recorder before the task returns.",
            stacklevel=2,
        )
