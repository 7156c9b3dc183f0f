"""Keeps the memory that requests hold within a budget, however many clients there are."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from starlette.requests import Request

_SMALL_BYTES = 1 << 20
"""Such a request never waits. The limit on connections bounds their sum."""


class Admission:
    """A request that does not fit waits unread, which holds its client back through TCP."""

    def __init__(self, budget: int, largest: int) -> None:
        self._free = budget
        self._largest = largest
        self._released = asyncio.Event()
        self._queue = asyncio.Lock()  # It is fair, so small requests cannot starve a large one.

    @asynccontextmanager
    async def room_for(self, request: Request) -> AsyncIterator[None]:
        size = int(request.headers.get("content-length", self._largest))
        if size <= _SMALL_BYTES or size > self._largest:  # The latter is refused unread.
            yield
            return
        async with self._queue:
            while size > self._free:
                self._released.clear()
                await self._released.wait()
            self._free -= size
        try:
            yield
        finally:
            self._free += size
            self._released.set()
