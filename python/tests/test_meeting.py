import asyncio
import time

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


def test_a_rank_and_a_size_hold_with_the_default_store(engine, monkeypatch):
    monkeypatch.setattr("rdma_kit._meeting._of_torch", lambda: (Store(), 5, 8))
    assert rdma_kit.meet(engine, rank=0, size=1, timeout=0.1) == {}
    with pytest.raises(TimeoutError, match=r"\[1, 2, 3, 4, 5, 6, 7\]"):
        rdma_kit.meet(engine, rank=0, timeout=0.1)
    with pytest.raises(ValueError, match="5 of 2"):
        rdma_kit.meet(engine, size=2)


def test_missing_ranks_are_named(engine):
    with pytest.raises(TimeoutError, match=r"\[1, 2\]"):
        rdma_kit.meet(engine, Store(), 0, 3, timeout=0.1)
    with pytest.raises(TimeoutError, match="rdma_kit/0"):
        rdma_kit.meet(engine, Store(), 1, 3, timeout=0.1)
    with pytest.raises(ValueError, match="3 of 3"):
        rdma_kit.meet(engine, Store(), 3, 3)


def test_a_cancelled_meeting_takes_no_more_peers(engine):
    async def main():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(rdma_kit.meet_async(engine, Store(), 0, 2), 0.1)

    asyncio.run(main())
    rdma_kit.Engine().connect(engine.address).send(b"1")
    assert engine.accept(10).receive(10).data == b"1"


def test_a_silent_stranger_holds_up_no_meeting(engine):
    stranger, store = rdma_kit.Engine().connect(engine.address), Store()
    store.set("rdma_kit/0", engine.address)
    peers = rdma_kit.meet(rdma_kit.Engine("127.0.0.1:0"), store, 1, 2)
    assert (list(peers), list(rdma_kit.meet(engine, store, 0, 2, timeout=10))) == ([0], [1])
    assert stranger.receive(10) is None


def test_the_store_may_end_once_rank_0_has_met_everyone():
    class Hosted(Store):
        has_ended = False

        def check(self, keys):
            time.sleep(0.1)
            assert not self.has_ended
            return super().check(keys)

    store = Hosted()

    async def join(rank):
        peers = await rdma_kit.meet_async(
            rdma_kit.Engine("127.0.0.1:0"), store, rank, 4, timeout=20
        )
        store.has_ended |= rank == 0
        return peers

    async def main():
        return await asyncio.gather(*map(join, range(4)))

    assert [len(peers) for peers in asyncio.run(main())] == [3] * 4


def test_a_name_serves_for_one_meeting_after_another():
    store = Store()

    async def join(rank):
        await asyncio.sleep(0.2 if rank == 1 else 0)
        engine = rdma_kit.Engine("127.0.0.1:0")
        return [await rdma_kit.meet_async(engine, store, rank, 3, timeout=10) for _ in range(3)]

    async def main():
        return await asyncio.gather(*map(join, range(3)))

    for meeting in zip(*asyncio.run(main()), strict=True):
        for rank, peers in enumerate(meeting):
            for other, peer in peers.items():
                peer.send(b"same")
                assert meeting[other][rank].receive(10).data == b"same"
