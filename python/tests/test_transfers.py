import signal
import time

import numpy as np
import pytest

import rdma_kit

PAGE = 4096


def noise(*shape):
    return np.random.default_rng(1).integers(1, 256, shape, np.uint8)


def test_pages_are_read_across_regions(pair):
    layers, target = [noise(16, PAGE), noise(16, PAGE) // 2], np.zeros((32, PAGE), np.uint8)
    remote = pair.share(layers, "r")
    order = np.random.default_rng(2).permutation(32)
    pages = remote.prepare_read(pair.user.pool(target), order * PAGE, np.arange(32) * PAGE, PAGE)
    assert (remote.regions, pages.nbytes) == ([16 * PAGE] * 2, 32 * PAGE)
    for _ in range(2):
        target[:] = 0
        transfer = pages.start()
        transfer.wait()
        assert np.array_equal(target, np.concatenate(layers)[order])
        assert transfer.moved == 32 * PAGE


def test_a_notice_follows_its_pages(pair):
    source, target = noise(1 << 20), np.zeros(1 << 20, np.uint8)
    pages = pair.share(target, "w").prepare_write(pair.user.pool(source), [0], [0], [1 << 20])
    transfer = pages.start(notice=b"\0request 7")
    assert pair.to_user.receive(10) == (b"\0request 7", transfer.id)
    assert np.array_equal(source, target)
    transfer.wait()


@pytest.mark.parametrize(
    "make",
    [
        list,
        tuple,
        lambda it: np.array(it, np.uint16),
        lambda it: np.array(it, ">i8"),
        lambda it: np.repeat(np.array(it), 2)[::2],
        lambda it: range(it[0], it[1] + 1, it[1] - it[0]),
    ],
)
def test_a_page_list_is_any_array_of_integers(pair, make):
    target = bytearray(8)
    remote = pair.share(bytearray(b"abcdefgh"), "r")
    lists = make([1, 5]), make([0, 4]), make([2, 3])
    remote.prepare_read(pair.user.pool(target), *lists).start().wait()
    assert target == b"bc\0\0fgh\0"


@pytest.mark.parametrize(
    ("lists", "kind", "cause"),
    [
        (([0], [0], 101), ValueError, "100"),
        (([200], [0], 1), ValueError, "200"),
        (([0, 10], [0, 5], 10), ValueError, "overlap"),
        (([0, 10], [0], 10), ValueError, "too short"),
        (([0, 10], [0, 10], [1]), ValueError, "too short"),
        (([-1], [0], 1), ValueError, "negative"),
        (([0], [0], -1), ValueError, "negative"),
        ((np.array([2**63], np.uint64), [0], 1), ValueError, "`sources` .* out of range"),
        (([0], [0], 2**64), ValueError, "`lengths` .* out of range"),
        ((np.array([True, False]), [0, 1], 1), TypeError, "booleans"),
        ((np.ma.array([1, 2], mask=[0, 1]), [0, 1], 1), TypeError, "integers"),
        ((np.zeros(1), [0], 1), TypeError, "integers"),
        ((np.zeros((1, 1), np.int64), [0], 1), TypeError, "flat"),
        (([2**63 - 1], [0], 2**63 - 1), ValueError, "9223372036854775807"),
    ],
)
def test_wrong_pages_are_refused(pair, lists, kind, cause):
    with pytest.raises(kind, match=cause):
        pair.share(noise(200), "r").prepare_read(pair.user.pool(noise(100)), *lists)


def test_an_array_is_not_taken_for_a_pool(pair):
    with pytest.raises(TypeError, match="Engine.pool"):
        pair.to_user.share(noise(8), "tag")
    with pytest.raises(TypeError, match="Engine.pool"):
        pair.share(noise(8), "r").prepare_read(noise(8), [0], [0], 8)


def test_a_notice_is_anything_that_a_message_can_be(pair):
    pages = pair.share(noise(8), "r").prepare_read(pair.user.pool(noise(8)), [0], [0], 8)
    pages.start(notice=bytearray(b"done")).wait()
    assert pair.to_user.receive(10).data == b"done"


def test_access_is_kept_to(pair):
    with pytest.raises(ValueError, match="writ"):
        pair.share(noise(8), "r").prepare_write(pair.user.pool(noise(8)), [0], [0], 8)
    with pytest.raises(ValueError, match="access"):
        pair.owner.pool(noise(8), "x")


def test_an_expected_transfer_that_is_cancelled_never_starts(pair):
    target = np.zeros(PAGE, np.uint8)
    pages = pair.share(target, "w").prepare_write(pair.user.pool(noise(PAGE)), [0], [0], PAGE)
    expected = pair.to_user.expect()
    expected.cancel()
    for wait in expected.wait, lambda: pages.start(expected_as=expected.id).wait():
        with pytest.raises(rdma_kit.TransferCancelled):
            wait()
    with pytest.raises(TimeoutError):
        pair.to_user.expect(0.01).wait()
    assert not target.any()
    expected = pair.to_user.expect(10)
    transfer = pages.start(expected_as=expected.id)
    expected.wait()
    assert target.all()
    transfer.wait()


WRITER = """
    import sys, numpy as np, rdma_kit
    engine = rdma_kit.Engine()
    peer = engine.connect(sys.argv[1])
    source = engine.pool(np.ones(1 << 20, np.uint8))
    targets = np.arange(256) << 20
    pages = peer.pool("target").prepare_write(source, targets * 0, targets, 1 << 20)
    try:
        pages.start(expected_as=int(peer.receive().data)).wait()
    except rdma_kit.TransferCancelled:
        pass
    peer.send(b"awake")
    peer.receive()
"""


def test_nothing_lands_after_a_cancel_though_the_writer_was_frozen(engine, start):
    pool = engine.allocate(256 << 20, "w")
    target = np.frombuffer(pool.arrays[0], np.uint8)
    writer = start(WRITER, engine.address, before="")
    peer = engine.accept(20)
    peer.share(pool, "target")
    transfer = peer.expect()
    peer.send(str(transfer.id).encode())
    deadline = time.monotonic() + 20
    while not target[0]:
        assert time.monotonic() < deadline
    writer.send_signal(signal.SIGSTOP)
    transfer.cancel()
    target[:] = 0
    writer.send_signal(signal.SIGCONT)
    assert peer.receive(20).data == b"awake"
    assert not target.any()
