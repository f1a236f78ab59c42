import asyncio
import gc
import os
import weakref

import numpy as np
import pytest

import rdma_kit


def test_every_call_can_be_awaited(engine):
    async def main():
        user = rdma_kit.Engine()
        to_owner, to_user = await asyncio.gather(
            user.connect_async(engine.address), engine.accept_async()
        )
        source, target = np.arange(4096), np.zeros(4096, np.int64)
        waiting = asyncio.create_task(to_owner.pool_async("source"))
        to_user.share(engine.pool(source, "r"), "source")
        remote, pool = await waiting, user.pool(target)
        lists = [remote.prepare_read(pool, [at], [at], 512) for at in range(0, source.nbytes, 512)]
        await asyncio.gather(*(pages.start().wait_async() for pages in lists))
        assert np.array_equal(source, target)

        for cancel in lambda it: it.cancel_async(), lambda it: to_user.cancel_async(it.id):
            expected = to_user.expect()
            await cancel(expected)
            with pytest.raises(rdma_kit.TransferCancelled):
                await expected.wait_async()

        await to_owner.send_async(b"last")
        await user.close_async()
        assert (await to_user.receive_async()).data == b"last"
        assert await to_user.receive_async() is None
        await to_user.close_async()

    asyncio.run(main())


def test_a_cancelled_receive_loses_no_message(pair):
    async def main():
        received = []
        for number in range(200):
            task = asyncio.create_task(pair.to_user.receive_async())
            await pair.to_owner.send_async(bytes([number]))
            await asyncio.sleep(number % 5 * 1e-4)
            task.cancel()
            received += [it for it in await asyncio.gather(task, return_exceptions=True)]
        received = [it.data[0] for it in received if isinstance(it, rdma_kit.Message)]
        while len(received) < 200:
            received.append((await pair.to_user.receive_async()).data[0])
        assert received == list(range(200))

    asyncio.run(main())


def test_a_cancelled_task_may_drop_its_array(pair):
    remote = pair.share(np.ones(64 << 20, np.uint8), "r")

    async def read():
        pool = pair.user.pool(np.empty(64 << 20, np.uint8))
        await remote.prepare_read(pool, [0], [0], 64 << 20).start().wait_async()

    async def main():
        for delay in 0, 0.001, 0.003, 0.01:
            task = asyncio.create_task(read())
            await asyncio.sleep(delay)
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)
            del task
            gc.collect()

    asyncio.run(main())
    target = bytearray(1)
    remote.prepare_read(pair.user.pool(target), [0], [0], 1).start().wait()
    assert target == b"\1"


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_closed_loop_leaves_nothing(pair):
    gc.collect()
    before, loops = len(os.listdir("/proc/self/fd")), []
    for _ in range(20):
        loop = asyncio.new_event_loop()
        loop.set_exception_handler(lambda *_: None)
        loop.create_task(pair.to_user.receive_async())
        loop.run_until_complete(asyncio.sleep(0))
        loop.close()
        loops.append(weakref.ref(loop))
    del loop
    gc.collect()
    assert not any(loop() for loop in loops)
    assert len(os.listdir("/proc/self/fd")) < before + 10
