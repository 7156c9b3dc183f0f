"""Running ahead on threads, in order and in bounded memory."""

import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def ordered_map(
    function: Callable[[T], R], items: Iterable[T], threads: int, ahead: int
) -> Iterator[R]:
    """Like `Executor.map`, but takes only `ahead` items beyond the one being consumed."""
    pool = ThreadPoolExecutor(threads)
    pending: deque[Future[R]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


class Waiting:
    """Adds up how long a thread has waited for what others make ahead of it."""

    def __init__(self) -> None:
        self._seconds = 0.0

    def on(self, items: Iterable[T]) -> Iterator[T]:
        asked = time.perf_counter()
        for item in items:
            self.add(time.perf_counter() - asked)
            yield item
            asked = time.perf_counter()

    def add(self, seconds: float) -> None:
        self._seconds += seconds

    def take(self) -> float:
        """The seconds since the last call."""
        seconds = self._seconds
        self._seconds = 0.0
        return seconds


def usable_cores() -> int:
    """Those that this process may run on, which under a scheduler are not all the machine's."""
    return len(os.sched_getaffinity(0))
