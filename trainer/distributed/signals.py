"""Turns SIGTERM and Ctrl-C into a request to save and stop at the end of the step."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import psutil

from ofax.common.console import log
from trainer.distributed import STORE_VARIABLE

_INSIST_SECONDS = 5


class StopRequest:
    def __init__(self) -> None:
        self._signal, self._since = 0, 0.0
        self._launchers = _launchers()

    def note(self, number: int, _frame: object) -> None:
        """Launchers repeat a signal at once. One that comes much later is a person who insists."""
        if not self._signal:
            self._signal, self._since = number, time.monotonic()
            if number == signal.SIGINT:
                log.info(
                    f"Saving after this step. Ctrl-C again, in {_INSIST_SECONDS} s, quits without."
                )
        elif number == signal.SIGINT and time.monotonic() - self._since > _INSIST_SECONDS:
            raise KeyboardInterrupt

    def pending(self) -> int:
        """The number of the signal that asked, or 0."""
        if not self._signal and not all(map(_alive, self._launchers)):
            self._signal = signal.SIGTERM
        return self._signal


def _launchers() -> list[psutil.Process]:
    """The `deepspeed` command dies of SIGTERM without telling its ranks, so they watch it."""
    parents = psutil.Process().parents()
    try:
        if parents and "deepspeed.launcher.launch" in parents[0].cmdline():
            return parents[:2]
    except psutil.Error:
        return []
    return parents[:1] if STORE_VARIABLE in os.environ else []


def _alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@contextmanager
def handling_stop_signals(handler: Callable[[int, Any], object]) -> Iterator[None]:
    in_main = threading.current_thread() is threading.main_thread()  # Only it may set handlers.
    numbers = (signal.SIGINT, signal.SIGTERM) if in_main else ()
    before = [(number, signal.signal(number, handler)) for number in numbers]
    try:
        yield
    finally:
        for number, earlier in before:
            signal.signal(number, earlier)
