"""Pulls scattered pages from another process, pushes them back, and checks both ways."""

import multiprocessing
import sys
from multiprocessing.connection import Connection

import numpy as np
from numpy.typing import NDArray

import rdma_kit

PAGE: int = 32 << 10
PAGES: int = 64
PATIENCE: float = 30


def numbered_pages() -> NDArray[np.uint32]:
    return np.arange(PAGES * PAGE // 4, dtype=np.uint32).reshape(PAGES, -1)


def own(address: Connection) -> None:
    """Shares its pages, and an empty array for their return."""
    cache: NDArray[np.uint32] = numbered_pages()
    returned: NDArray[np.uint32] = np.zeros_like(cache)
    with rdma_kit.Engine("127.0.0.1:0") as engine:
        address.send(engine.address)
        peer: rdma_kit.Peer = engine.accept(PATIENCE)
        peer.share(engine.pool(cache, "r"), "cache")
        peer.share(engine.pool(returned, "w"), "returned")
        # A notice comes once every page of its transfer has landed.
        if peer.receive(PATIENCE) is None or not np.array_equal(returned, cache):
            sys.exit("the pages came back wrong")


def main() -> None:
    spawning = multiprocessing.get_context("spawn")
    ours, theirs = spawning.Pipe()
    owner = spawning.Process(target=own, args=(theirs,), daemon=True)
    owner.start()
    theirs.close()

    pages: NDArray[np.uint32] = np.zeros((PAGES, PAGE // 4), np.uint32)
    order: NDArray[np.int64] = np.random.default_rng().permutation(PAGES)
    there: NDArray[np.int64] = order * PAGE
    here: NDArray[np.int64] = np.arange(PAGES) * PAGE
    with rdma_kit.Engine() as engine:
        peer: rdma_kit.Peer = engine.connect(ours.recv())
        pool: rdma_kit.Pool = engine.pool(pages)
        peer.pool("cache", PATIENCE).prepare_read(pool, there, here, PAGE).start().wait()
        if not np.array_equal(pages, numbered_pages()[order]):
            sys.exit("the pages arrived wrong")
        back: rdma_kit.PageList = peer.pool("returned").prepare_write(pool, here, there, PAGE)
        back.start(notice=b"done").wait()
        transport: str = peer.rails[0].transport
        owner.join(PATIENCE)
    if owner.exitcode != 0:
        sys.exit("the other process has failed")
    print(f"{PAGES} pages of {PAGE >> 10} KiB went both ways over {transport}")


if __name__ == "__main__":
    main()
