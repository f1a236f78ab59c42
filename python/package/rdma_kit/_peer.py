"""Another process, with its messages."""

from __future__ import annotations

from typing import NamedTuple

from . import _native
from ._pool import Pool, native_pool
from ._transfer import RemotePool, Transfer
from ._waiting import finish


class Message(NamedTuple):
    """A message, or the notice of the transfer that it names."""

    data: bytes
    transfer: int | None


class Rail(NamedTuple):
    """One way to a peer, and the bytes that this side's transfers have moved over it."""

    device: str
    transport: str
    is_up: bool
    moved: int


class Peer:
    """Comes from `Engine.connect` or `Engine.accept`, and both sides can then do the same.

    Once it is closed or lost, its calls raise `ConnectionError`.
    """

    def __init__(self, native: _native.Peer) -> None:
        self._native: _native.Peer = native

    @property
    def rails(self) -> list[Rail]:
        """Those that have been up at some time."""
        return [Rail(*rail) for rail in self._native.rails()]

    def share(self, pool: Pool, tag: str) -> None:
        """Lets the peer reach all of `pool`, with the pool's access, until either side closes."""
        self._native.share(native_pool(pool), tag)

    def pool(self, tag: str, timeout: float | None = None) -> RemotePool:
        """Waits until the peer has shared a pool with this tag."""
        return RemotePool(self._native.pool(tag).block(timeout))

    async def pool_async(self, tag: str) -> RemotePool:
        """Like `pool`."""
        return RemotePool(await finish(self._native.pool(tag)))

    def send(self, data: bytes | bytearray | memoryview, timeout: float | None = None) -> None:
        """Sends up to 1 MiB. It waits while the peer has that much unread, and for no transfer."""
        self._native.send(memoryview(data).tobytes()).block(timeout)

    async def send_async(self, data: bytes | bytearray | memoryview) -> None:
        """Like `send`. If the task is cancelled, nothing is sent."""
        await finish(self._native.send(memoryview(data).tobytes()))

    def receive(self, timeout: float | None = None) -> Message | None:
        """Takes the next message or notice, or gives `None` once either side has closed."""
        return _message(self._native.receive().block(timeout))

    async def receive_async(self) -> Message | None:
        """Like `receive`. Cancelling the task loses no message."""
        return _message(await finish(self._native.receive()))

    def expect(self, timeout: float | None = None) -> Transfer:
        """Makes the identity of a transfer that the peer is to start with `expected_as`.

        This side can then wait for that transfer, and cancel it even before it has started.
        """
        return Transfer(self._native.expect(timeout))

    def cancel(self, transfer: int) -> None:
        """Like `Transfer.cancel`, for the identity of a transfer of either side."""
        self._native.cancel(transfer).block()

    async def cancel_async(self, transfer: int) -> None:
        """Like `cancel`."""
        await finish(self._native.cancel(transfer))

    def close(self) -> None:
        """Ends its transfers and its access, and returns once it has the last messages."""
        self._native.close().block()

    async def close_async(self) -> None:
        """Like `close`."""
        await finish(self._native.close())


def _message(received: tuple[int | None, bytes] | None) -> Message | None:
    return received and Message(received[1], received[0])
