import array
import ctypes
import gc
import mmap
import threading
import time
import weakref

import numpy as np
import pytest


class OnlyDlpack:
    def __init__(self, inner):
        self.inner = inner

    def __dlpack__(self, **options):
        return self.inner.__dlpack__(**options)


class OldDlpack(OnlyDlpack):
    def __dlpack__(self):
        return self.inner.__dlpack__()


def read_into(pair, target):
    pool = pair.user.pool(target)
    source = bytearray(range(pool.regions[0]))
    pair.share(source, "r").prepare_read(pool, [0], [0], len(source)).start().wait()
    return source


def eventually_freed(reference):
    deadline = time.monotonic() + 20
    while reference() is not None and time.monotonic() < deadline:
        time.sleep(0.01)
    return reference() is None


@pytest.mark.parametrize(
    "make",
    [
        lambda: bytearray(64),
        lambda: array.array("d", [0] * 8),
        lambda: mmap.mmap(-1, 64),
        lambda: (ctypes.c_int * 16)(),
        lambda: np.zeros((2, 4, 4), np.float16),
        lambda: np.zeros(8, [("One", "i4"), ("two", "f4")]),
        lambda: np.zeros(100, np.uint8)[3:67],
        lambda: np.zeros((), "V64"),
    ],
)
def test_a_buffer_is_filled_in_place(pair, make):
    target = make()
    assert read_into(pair, target) == bytes(memoryview(target)) == bytes(range(64))


@pytest.mark.parametrize("wrap", [OnlyDlpack, OldDlpack])
def test_dlpack_is_filled_in_place(pair, wrap):
    whole = np.zeros((3, 1, 8), np.int32)
    assert read_into(pair, wrap(whole[1:])) == whole[1:].tobytes() == bytes(range(64))
    assert not whole[0].any()


@pytest.mark.parametrize(
    ("wrong", "kind", "cause"),
    [
        (b"bytes", ValueError, "array 1 is read-only"),
        (np.frombuffer(b"bytes", np.uint8), ValueError, "read-only"),
        (OnlyDlpack(np.frombuffer(b"bytes", np.uint8)), ValueError, "read-only"),
        (np.zeros(8)[::2], ValueError, "not contiguous"),
        (np.zeros(8)[::-1], ValueError, "not contiguous"),
        (np.zeros((2, 3)).T, ValueError, "not contiguous"),
        (OnlyDlpack(np.zeros((2, 3)).T), ValueError, "not contiguous"),
        (np.zeros(0), ValueError, "empty"),
        (np.array([None]), ValueError, "Python objects"),
        (np.array(["text"], "T"), ValueError, "array 1 cannot be exported"),
        ("text", TypeError, "neither the buffer protocol nor DLPack"),
    ],
)
def test_a_wrong_array_is_refused_with_its_cause(engine, wrong, kind, cause):
    with pytest.raises(kind, match=cause):
        engine.pool([bytearray(8), wrong])


def test_an_array_in_a_pool_cannot_be_resized(engine):
    arrays = bytearray(8), np.zeros(8), mmap.mmap(-1, 8)
    pool = engine.pool(arrays)
    for resize in lambda: arrays[0].clear(), lambda: arrays[1].resize(9), arrays[2].close:
        with pytest.raises((BufferError, ValueError)):
            resize()
    assert pool.regions == [8, 64, 8]


def test_an_array_of_dates_is_filled_in_place(pair):
    target = np.zeros(8, "datetime64[s]")
    assert read_into(pair, target) == target.tobytes()


def test_the_memory_under_an_array_cannot_be_closed(engine, tmp_path):
    mapping, data = mmap.mmap(-1, 64), bytearray(64)
    mapped = np.memmap(tmp_path / "file", mode="w+", shape=64)
    # The first is how `multiprocessing.shared_memory` is used.
    arrays = np.ndarray(64, np.uint8, memoryview(mapping))[8:], np.ndarray(8, float, data), mapped
    pool = engine.pool(arrays)
    for free in mapping.close, data.clear, mapped._mmap.close:
        with pytest.raises(BufferError):
            free()
    assert pool.regions == [56, 64, 64]


def test_an_array_is_freed_while_the_main_thread_is_blocked(engine):
    freed = []

    def work():
        array = np.zeros(8)
        reference = weakref.ref(array)
        engine.pool(array)
        del array
        for _ in range(500):
            with pytest.raises(TimeoutError):
                engine.accept(0.01)
            if reference() is None:
                return freed.append(True)

    worker = threading.Timer(0.1, work)
    worker.start()
    worker.join()
    assert freed


def test_an_allocated_pool_outlives_its_views(pair):
    pool = pair.owner.allocate(1 << 20, "r", regions=2)
    pool.arrays[1][:2] = b"hi"
    remote, mapping = pair.share(pool, None), pool.arrays[1].obj
    pool.arrays[1].release()
    with pytest.raises(BufferError):
        mapping.close()
    target = bytearray(2)
    remote.prepare_read(pair.user.pool(target), [1 << 20], [0], 2).start().wait()
    assert target == b"hi"


@pytest.mark.parametrize("wrap", [lambda it: it, OnlyDlpack])
def test_a_dropped_array_lives_as_long_as_a_peer_can_reach_it(pair, wrap):
    source = np.full(64 << 20, 7, np.uint8)
    remote, reference = pair.share(wrap(source), "r"), weakref.ref(source)
    del source
    gc.collect()
    target = bytearray(1)
    remote.prepare_read(pair.user.pool(target), [60 << 20], [0], 1).start().wait()
    assert target == b"\7"
    assert reference() is not None
    pair.to_user.close()
    assert eventually_freed(reference)


def test_an_array_is_freed_after_its_dropped_transfer(pair):
    remote, target = pair.share(np.ones(64 << 20, np.uint8), "r"), np.zeros(64 << 20, np.uint8)
    reference = weakref.ref(target)
    transfer = remote.prepare_read(pair.user.pool(target), [0], [0], 64 << 20).start()
    del target, transfer
    assert eventually_freed(reference)


def test_a_large_pool_works_under_the_usual_limit(run):
    limit = """if True:
        import ctypes, resource
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (8 << 20, 8 << 20))
        # No capabilities, for root too.
        assert ctypes.CDLL(None).capset((ctypes.c_int * 2)(0x20080522, 0), bytes(24)) == 0
    """
    program = """
        import numpy as np, rdma_kit
        owner, user = rdma_kit.Engine("127.0.0.1:0"), rdma_kit.Engine()
        to_owner, to_user = user.connect(owner.address), owner.accept(10)
        target = np.zeros(64 << 20, np.uint8)
        to_user.share(owner.pool(np.ones_like(target), "r"), "all")
        to_owner.pool("all").prepare_read(user.pool(target), [0], [0], 64 << 20).start().wait()
        print(target.all())
    """
    before = "import numpy, rdma_kit\n" + limit + "\n"
    for profile in "default", "remote":
        assert run(program, before=before, RDMA_SOFT_PROFILE=profile) == "True"
