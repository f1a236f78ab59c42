import asyncio

import pytest

import rdma_kit


class Store(dict):
    set = dict.__setitem__

    def check(self, keys):
        return all(key in self for key in keys)

    def get(self, key):
        return self[key].encode()


def test_every_rank_meets_every_other_despite_a_stale_address():
    with rdma_kit.Engine("127.0.0.1:0") as earlier:
        store = Store({"rdma_kit/0": earlier.address})

    async def join(rank):
        await asyncio.sleep(0.2 if rank == 0 else 0)
        engine = rdma_kit.Engine("127.0.0.1:0")
        return engine, await rdma_kit.meet_async(engine, store, rank, 4, timeout=20)

    async def main():
        return await asyncio.gather(*map(join, range(4)))

    ranks = asyncio.run(main())
    for rank, (_, peers) in enumerate(ranks):
        assert list(peers) == [other for other in range(4) if other != rank]
        for other, peer in peers.items():
            peer.send(bytes([rank, other]))
            assert ranks[other][1][rank].receive(10).data == bytes([rank, other])


def test_missing_ranks_are_named(engine):
    with pytest.raises(TimeoutError, match=r"\[1, 2\]"):
        rdma_kit.meet(engine, Store(), 0, 3, timeout=0.1)
    with pytest.raises(TimeoutError, match="rdma_kit/0"):
        rdma_kit.meet(engine, Store(), 1, 3, timeout=0.1)
    with pytest.raises(ValueError, match="3 of 3"):
        rdma_kit.meet(engine, Store(), 3, 3)
