"""Connects every rank of a job to every other, through a store that they already have."""

from __future__ import annotations

import asyncio
import importlib
import time
from typing import Any, Protocol

from ._engine import Engine
from ._peer import Message, Peer

_PAUSE: float = 0.05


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
    that is not initialized. Give each meeting of a job its own `name`.
    """
    if store is None:
        store, rank, size = _of_torch()
    if rank is None or size is None or not 0 <= rank < size:
        raise ValueError(f"a store needs a rank below a size, not {rank} of {size}")
    deadline: float = time.monotonic() + timeout
    store.set(f"{name}/{rank}", engine.address)
    peers: dict[int, Peer] = {}
    for other in range(rank):
        peers[other] = _dial(engine, store, f"{name}/{other}", deadline)
        peers[other].send(str(rank).encode())
    while len(peers) < size - 1:
        try:
            peer: Peer = engine.accept(_left(deadline))
            greeting: Message | None = peer.receive(_left(deadline))
        except ConnectionError:
            continue
        except TimeoutError:
            missing: list[int] = [it for it in range(rank + 1, size) if it not in peers]
            raise TimeoutError(f"ranks {missing[:32]} have not come in time") from None
        if greeting and greeting.data[:10].isdigit() and rank < int(greeting.data[:10]) < size:
            peers[int(greeting.data[:10])] = peer
    return dict(sorted(peers.items()))


async def meet_async(
    engine: Engine,
    store: Store | None = None,
    rank: int | None = None,
    size: int | None = None,
    *,
    name: str = "rdma_kit",
    timeout: float = 300,
) -> dict[int, Peer]:
    """Like `meet`, on a thread, because a store blocks."""
    return await asyncio.to_thread(meet, engine, store, rank, size, name=name, timeout=timeout)


def _of_torch() -> tuple[Store, int, int]:
    distributed: Any = importlib.import_module("torch.distributed")
    if distributed.is_initialized():
        store: Store = distributed.distributed_c10d._get_default_store()
        return store, distributed.get_rank(), distributed.get_world_size()
    found: tuple[Store, int, int] = next(distributed.rendezvous("env://"))
    return found


def _dial(engine: Engine, store: Store, key: str, deadline: float) -> Peer:
    """The store may still have the address from before a restart, so it is asked each time."""
    failure: OSError | None = None
    while _left(deadline) > 0:
        if store.check([key]):
            try:
                return engine.connect(store.get(key), min(10, _left(deadline)))
            except OSError as error:
                failure = error
        time.sleep(_PAUSE)
    raise TimeoutError(f"the rank at {key!r} has not come in time") from failure


def _left(deadline: float) -> float:
    return max(0, deadline - time.monotonic())
