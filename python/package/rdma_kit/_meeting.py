"""Connects every rank of a job to every other, through a store that they already have."""

from __future__ import annotations

import asyncio
import contextlib
import importlib
import os
import time
from collections.abc import Generator, Iterator
from typing import Any, Protocol

from ._engine import Engine
from ._peer import Message, Peer

_PAUSE: float = 0.02
# By rank and name, the entries of the last meeting. They stay in the store until the next begins.
_spent: dict[tuple[int, str], set[bytes]] = {}


class Store(Protocol):
    """What is needed of `torch.distributed.Store`."""

    def set(self, key: str, value: str, /) -> object: ...
    def check(self, keys: list[str], /) -> bool: ...
    def get(self, key: str, /) -> bytes: ...


def meet(
    engine: Engine,
    store: Store | None = None,
    rank: int | None = None,
    size: int | None = None,
    *,
    name: str = "rdma_kit",
    timeout: float = 300,
) -> dict[int, Peer]:
    """Gives a peer for each other rank. Every rank calls it, with an engine that listens.

    By default the store, the rank and the size are those of `torch.distributed`, or of torchrun if
    that is not initialized. Meetings that share a store at the same time each need a `name`.
    """
    steps: Iterator[dict[int, Peer] | float] = _steps(engine, store, rank, size, name, timeout)
    while not isinstance(step := next(steps), dict):
        time.sleep(step)
    return step


async def meet_async(
    engine: Engine,
    store: Store | None = None,
    rank: int | None = None,
    size: int | None = None,
    *,
    name: str = "rdma_kit",
    timeout: float = 300,
) -> dict[int, Peer]:
    """Like `meet`. Cancelling the task ends the meeting."""
    steps: Iterator[dict[int, Peer] | float] = _steps(engine, store, rank, size, name, timeout)
    # On a thread, because a store blocks.
    while not isinstance(step := await asyncio.to_thread(steps.__next__), dict):
        await asyncio.sleep(step)
    return step


def _steps(
    engine: Engine,
    store: Store | None,
    rank: int | None,
    size: int | None,
    name: str,
    timeout: float,
) -> Iterator[dict[int, Peer] | float]:
    """Gives the pauses between short steps, and at last the peers."""
    if store is None:
        store, world_rank, world_size = _of_torch()
        rank, size = world_rank if rank is None else rank, world_size if size is None else size
    if rank is None or size is None or not 0 <= rank < size:
        raise ValueError(f"a store needs a rank below a size, not {rank} of {size}")
    deadline: float = time.monotonic() + timeout
    yield 0
    store.set(f"{name}/{rank}", f"{engine.address} {os.urandom(8).hex()}")
    peers: dict[int, Peer] = {}
    spent: set[bytes] = _spent.get((rank, name), set())
    entries: set[bytes] = set()
    # Rank 0 comes last, because the store may end once that has met everyone.
    for other in reversed(range(rank)):
        peers[other], entry = yield from _dial(engine, store, f"{name}/{other}", spent, deadline)
        entries.add(entry)
        peers[other].send(str(rank).encode())
        yield 0
    unnamed: list[Peer] = []
    while len(peers) < size - 1:
        if _left(deadline) == 0:
            missing: list[int] = [it for it in range(rank + 1, size) if it not in peers]
            raise TimeoutError(f"ranks {missing[:32]} have not come in time")
        yield _PAUSE
        with contextlib.suppress(TimeoutError):
            for _ in range(size - 1 - len(peers)):
                unnamed.append(engine.accept(0))
        # None is waited for, so one that stays silent holds up no other.
        for peer in list(unnamed):
            greeting: Message | None = None
            try:
                with contextlib.suppress(ConnectionError):
                    greeting = peer.receive(0)
            except TimeoutError:
                continue
            unnamed.remove(peer)
            if greeting and greeting.data[:10].isdigit() and rank < int(greeting.data[:10]) < size:
                peers[int(greeting.data[:10])] = peer
    _spent[rank, name] = entries
    yield dict(sorted(peers.items()))


def _of_torch() -> tuple[Store, int, int]:
    distributed: Any = importlib.import_module("torch.distributed")
    if distributed.is_initialized():
        store: Store = distributed.distributed_c10d._get_default_store()
        return store, distributed.get_rank(), distributed.get_world_size()
    found: tuple[Store, int, int] = next(distributed.rendezvous("env://"))
    return found


def _dial(
    engine: Engine, store: Store, key: str, spent: set[bytes], deadline: float
) -> Generator[float, None, tuple[Peer, bytes]]:
    """The store may still have the address from before a restart, so it is asked each time."""
    failure: OSError | None = None
    while _left(deadline) > 0:
        if store.check([key]) and (entry := store.get(key)) not in spent:
            try:
                return engine.connect(entry.partition(b" ")[0], min(10, _left(deadline))), entry
            except OSError as error:
                failure = error
        yield _PAUSE
    raise TimeoutError(f"the rank at {key!r} has not come in time") from failure


def _left(deadline: float) -> float:
    return max(0, deadline - time.monotonic())
