"""A peer's pool, lists of pages, and transfers."""

from __future__ import annotations

from typing import Any

from . import _native
from ._pool import Pool, native_pool
from ._waiting import finish


class Transfer:
    """One movement of pages. Dropping it cancels it, but does not wait for that.

    Once it has any outcome at the side that receives its bytes, none of them will land.
    """

    def __init__(self, native: _native.Transfer) -> None:
        self._native: _native.Transfer = native

    @property
    def id(self) -> int:
        """Its identity, which is the same on both sides."""
        return self._native.id()

    @property
    def moved(self) -> int:
        """How many of its bytes have landed."""
        return self._native.moved()

    def wait(self) -> None:
        """Returns once every page has landed.

        It raises `TransferCancelled`, `TimeoutError`, `ConnectionError` or `Error`, each of which
        is an outcome. An interrupt is none, and the transfer goes on.
        """
        self._native.wait().block()

    async def wait_async(self) -> None:
        """Like `wait`. Cancelling the task leaves the transfer running."""
        await finish(self._native.wait())

    def cancel(self) -> None:
        """Stops it, and returns once it has an outcome, even if the peer is frozen."""
        self._native.cancel().block()

    async def cancel_async(self) -> None:
        """Like `cancel`."""
        await finish(self._native.cancel())


class PageList:
    """Pages that have been checked and merged. It can be started any number of times."""

    def __init__(self, native: _native.PageList) -> None:
        self._native: _native.PageList = native

    @property
    def nbytes(self) -> int:
        """The bytes of all its pages."""
        return self._native.nbytes()

    def start(
        self,
        *,
        notice: bytes | bytearray | memoryview | None = None,
        timeout: float | None = None,
        expected_as: int | None = None,
        after: Any = None,
    ) -> Transfer:
        """Starts a transfer, and does not wait.

        The peer receives `notice` once every page has landed. After `timeout` seconds the transfer
        is cancelled. `expected_as` is the identity from the peer's `expect`. Nothing moves before
        `after`, a recorded `torch.cuda.Event`, has happened.
        """
        event: tuple[int, int, object] | None = None
        if after is not None:
            if not hasattr(after, "cuda_event"):
                raise TypeError(f"`after` is a torch.cuda.Event, not a {type(after).__name__}")
            if after.device is None:
                raise ValueError("the event has not been recorded")
            event = (after.device.index, after.cuda_event, after)
        data: bytes | None = None if notice is None else memoryview(notice).tobytes()
        return Transfer(self._native.start(data, timeout, expected_as, event))


class RemotePool:
    """A pool that a peer has shared."""

    def __init__(self, native: _native.RemotePool) -> None:
        self._native: _native.RemotePool = native

    @property
    def regions(self) -> list[int]:
        """The length of each region in bytes."""
        return self._native.regions()

    def prepare_read(self, local: Pool, sources: Any, targets: Any, lengths: Any) -> PageList:
        """Prepares to read pages from `sources` in this pool to `targets` in `local`.

        Those are arrays of offsets in bytes. `lengths` is another, or one number for all. A page
        that is out of range, or targets that overlap, raise `ValueError`.
        """
        return PageList(self._native.prepare(True, native_pool(local), sources, targets, lengths))

    def prepare_write(self, local: Pool, sources: Any, targets: Any, lengths: Any) -> PageList:
        """Like `prepare_read`, from `sources` in `local` to `targets` in this pool."""
        return PageList(self._native.prepare(False, native_pool(local), sources, targets, lengths))
