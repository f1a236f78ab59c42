"""A process's devices, and what is made on them."""

from __future__ import annotations

import atexit
import sys
import threading
from collections.abc import Sequence
from typing import Any

from . import _native
from ._peer import Peer
from ._pool import Pool, exportable, host_region
from ._waiting import finish

_MAX_REGIONS: int = 4096
_MAX_SECRET: int = 959
_worker_exit: Any = None


class Engine:
    """Makes pools and peers. As a context manager it closes at the end.

    `listen` is a `host:port`, where port 0 picks a free one. Without it the engine only connects.
    `devices` names the NICs to spread transfers over; by default it takes the best one, or else the
    software device. Peers that RDMA cannot reach get TCP, unless `tcp` is false. A listener takes
    only peers with the same `secret`, which travels in the clear. The time-outs are in seconds.
    """

    def __init__(
        self,
        listen: str | None = None,
        *,
        devices: Sequence[str] | str | None = None,
        tcp: bool = True,
        secret: bytes | str = b"",
        peer_timeout: float | None = None,
        fence_timeout: float | None = None,
    ) -> None:
        names: Sequence[str] | None = (
            devices.replace(",", " ").split() if isinstance(devices, str) else devices
        )
        token: bytes = secret.encode() if isinstance(secret, str) else secret
        if len(token) > _MAX_SECRET:
            raise ValueError(f"a `secret` has at most {_MAX_SECRET} bytes, not {len(token)}")
        _shut_down_with_worker()
        self._native: _native.Engine = _native.Engine(
            names, tcp, token, peer_timeout, fence_timeout
        )
        self._address: str | None = None if listen is None else self._native.listen(listen).block()

    @property
    def address(self) -> str:
        """What a peer's `connect` takes. It is a short text, which can travel through any store."""
        if self._address is None:
            raise ValueError('the engine does not listen; make it with listen="host:port"')
        return self._address

    def pool(self, arrays: Any, access: str = "", *, numa_node: int | None = None) -> Pool:
        """Makes a pool of an array, or of a list of them, with no copy.

        Each has the buffer protocol or DLPack, and is writable and contiguous. `access` is what the
        peers that it is shared with may do: "r", "w" or "rw". This side's own transfers need none.
        """
        regions: Sequence[Any] = arrays if isinstance(arrays, list | tuple) else [arrays]
        exports: list[Any] = [exportable(index, region) for index, region in enumerate(regions)]
        return Pool(self._native.pool(exports, access, numa_node), regions)

    def allocate(
        self, nbytes: int, access: str = "", *, regions: int = 1, gpu: int | None = None
    ) -> Pool:
        """Makes a pool of `regions` times `nbytes` zeroed bytes, on the host or on that GPU.

        No library can free it by force. Wrap its `arrays` with `numpy.frombuffer`,
        `torch.frombuffer`, or for a GPU `torch.as_tensor`.
        """
        if nbytes < 1 or not 1 <= regions <= _MAX_REGIONS:
            raise ValueError(f"a pool has 1 to {_MAX_REGIONS} regions of at least 1 byte")
        arrays: list[object] = [
            host_region(nbytes) if gpu is None else _native.GpuRegion(gpu, nbytes)
            for _ in range(regions)
        ]
        return self.pool(arrays, access)

    def connect(self, address: str | bytes, timeout: float = 10, *, retry: bool = False) -> Peer:
        """Adds the peer at an engine's `address`, or at a plain `host:port`.

        With `retry`, it waits for a listener that is not there yet.
        """
        return Peer(self._dial(address, timeout, retry).block())

    async def connect_async(
        self, address: str | bytes, timeout: float = 10, *, retry: bool = False
    ) -> Peer:
        """Like `connect`."""
        return Peer(await finish(self._dial(address, timeout, retry)))

    def accept(self, timeout: float | None = None) -> Peer:
        """Takes the next peer that has connected."""
        return Peer(self._native.accept().block(timeout))

    async def accept_async(self) -> Peer:
        """Like `accept`. Cancelling the task loses no peer."""
        return Peer(await finish(self._native.accept()))

    def close(self) -> None:
        """Stops listening, and closes its peers. A program's exit does so too."""
        self._native.close().block()

    async def close_async(self) -> None:
        """Like `close`."""
        await finish(self._native.close())

    def __enter__(self) -> Engine:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _dial(
        self, address: str | bytes, timeout: float, retry: bool
    ) -> _native.Operation[_native.Peer]:
        text: str = address.decode() if isinstance(address, bytes) else address
        return self._native.connect(text, timeout, retry)


def _shut_down_with_worker() -> None:
    """A worker that `multiprocessing` has forked ends without our `atexit` function."""
    global _worker_exit
    util: Any = sys.modules.get("multiprocessing.util")
    if util is None or util.process.parent_process() is None:
        return
    if sys.modules["multiprocessing"].get_start_method(allow_none=True) == "spawn":
        return
    if _worker_exit is None or not _worker_exit.still_active():
        _worker_exit = util.Finalize(None, _end_worker, exitpriority=-sys.maxsize)


def _end_worker() -> None:
    # The worker's threads may still use their peers, and it would join them only after this.
    getattr(threading, "_shutdown", lambda: None)()
    _native.shut_down()


atexit.register(_native.shut_down)
