"""Awaits native operations. They are polled on the loop's thread, so a cancel loses no result."""

from __future__ import annotations

import asyncio
import itertools
import weakref
from typing import TypeVar

from ._native import Operation, Wakeups

T = TypeVar("T")


class _Waiters:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.wakeups: Wakeups = Wakeups()
        self.futures: dict[int, asyncio.Future[None]] = {}
        loop.add_reader(self.wakeups.fileno(), self._wake)

    def _wake(self) -> None:
        for token in self.wakeups.take():
            future: asyncio.Future[None] | None = self.futures.pop(token, None)
            if future is not None and not future.done():
                future.set_result(None)


# Only its loop keeps each, as a reader. Its futures would otherwise keep a closed loop for ever.
_waiters: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, weakref.ref[_Waiters]]
_waiters = weakref.WeakKeyDictionary()
_tokens: itertools.count[int] = itertools.count()


async def finish(operation: Operation[T]) -> T:
    loop: asyncio.AbstractEventLoop = asyncio.get_running_loop()
    waiters: _Waiters | None = _waiters[loop]() if loop in _waiters else None
    if waiters is None:
        waiters = _Waiters(loop)
        _waiters[loop] = weakref.ref(waiters)
    token: int = next(_tokens)
    try:
        while (result := operation.poll(waiters.wakeups, token)) is None:
            woken: asyncio.Future[None] = loop.create_future()
            waiters.futures[token] = woken
            await woken
        return result[0]
    finally:
        operation.abandon()
        waiters.futures.pop(token, None)
