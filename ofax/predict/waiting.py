"""Requests side by side, in a way that Ctrl-C can end and that says when nothing comes."""

import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, wait
from contextlib import suppress
from typing import TypeVar

from ofax.common.console import log

T = TypeVar("T")
R = TypeVar("R")

QUIET_SECONDS = 20


def side_by_side(
    ask: Callable[[T], R], items: Sequence[T], size: int, stopped: threading.Event, address: str
) -> list[R]:
    """After an error, requests that are under way may finish, so that their replies are kept.

    The threads are daemons. Python would wait at its exit for those of a `ThreadPoolExecutor`.
    """
    futures: list[Future[R]] = [Future() for _ in items]
    waiting: queue.SimpleQueue[tuple[T, Future[R]]] = queue.SimpleQueue()
    for pair in zip(items, futures, strict=True):
        waiting.put(pair)
    errors: list[Exception] = []

    def work() -> None:
        with suppress(queue.Empty):
            while True:
                item, future = waiting.get_nowait()
                if stopped.is_set():
                    future.set_exception(CancelledError())
                    continue
                try:
                    future.set_result(ask(item))
                except Exception as error:
                    errors.append(error)
                    stopped.set()
                    future.set_exception(error)

    for _ in range(min(size, len(items))):
        threading.Thread(target=work, daemon=True).start()
    try:
        _wait_aloud(set(futures), address)
    except BaseException:
        stopped.set()
        raise
    if errors:
        raise errors[0]
    return [future.result() for future in futures]


def _wait_aloud(pending: set[Future[R]], address: str) -> None:
    patience = QUIET_SECONDS
    while pending:
        done, pending = wait(pending, patience, FIRST_COMPLETED)
        if not done:
            log.warning(
                f"No answer from {address} for {patience:g} seconds: it is busy, or has stalled. "
                "Still waiting. Ctrl-C stops."
            )
            patience *= 2
