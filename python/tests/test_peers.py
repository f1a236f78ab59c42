import signal
import threading
import time

import pytest

import rdma_kit


def test_messages_keep_their_order_and_outlast_a_close(pair):
    messages = [b"", b"one", bytes(300_000)]
    for message in messages:
        pair.to_owner.send(message)
    pair.to_owner.close()
    assert [pair.to_user.receive(10).data for _ in messages] == messages
    assert pair.to_user.receive(10) is None
    with pytest.raises(ConnectionError):
        pair.to_user.send(b"late")


def test_a_wait_that_times_out_loses_nothing(pair):
    for wait in pair.to_user.receive, pair.owner.accept, lambda t: pair.to_user.pool("none", t):
        with pytest.raises(TimeoutError):
            wait(0.01)
    pair.to_owner.send(b"kept")
    assert pair.to_user.receive(10).data == b"kept"


def test_wrong_arguments_are_named(pair):
    for seconds in -1, float("nan"):
        with pytest.raises(ValueError, match="time-out"):
            pair.to_user.receive(seconds)
    with pytest.raises(ValueError, match="listen"):
        pair.user.accept()
    with pytest.raises((ValueError, rdma_kit.Error), match="1048576|1 MiB"):
        pair.to_user.send(bytes(2 << 20))


def test_an_address_may_come_as_a_store_gives_it(engine):
    with rdma_kit.Engine() as user:
        for address in engine.address.encode(), f" {engine.address}\n":
            peer = user.connect(address)
            peer.send(b"here")
            assert engine.accept(10).receive(10).data == b"here"


def test_a_listener_takes_only_its_secret():
    with rdma_kit.Engine("127.0.0.1:0", secret=b"ours") as owner:
        for secret in b"", b"hers", b"ours too":
            with pytest.raises(ConnectionError, match="secret"):
                rdma_kit.Engine(secret=secret).connect(owner.address)
        assert rdma_kit.Engine(secret=b"ours").connect(owner.address).rails[0].is_up
        assert rdma_kit.Engine(secret="ours").connect(owner.address).rails[0].is_up


def test_the_longest_secret_works_and_a_longer_one_is_refused_at_once():
    with rdma_kit.Engine("127.0.0.1:0", secret=b"s" * 959) as owner:
        assert rdma_kit.Engine(secret=b"s" * 959).connect(owner.address).rails[0].is_up
    for listen in None, "127.0.0.1:0":
        with pytest.raises(ValueError, match="at most 959 bytes"):
            rdma_kit.Engine(listen, secret="\u00e9" * 480)


def test_a_peer_that_is_killed_is_a_connection_error(engine, start):
    program = "peer = rdma_kit.Engine().connect(sys.argv[1]); print(); input()"
    process = start(program, engine.address, before="import sys, rdma_kit\n")
    peer = engine.accept(20)
    process.stdout.readline()
    process.kill()
    with pytest.raises(ConnectionError):
        peer.receive(20)


def test_other_threads_run_while_one_waits(pair):
    received = []
    waiter = threading.Thread(target=lambda: received.append(pair.to_user.receive(20)))
    waiter.start()
    time.sleep(0.1)
    pair.to_owner.send(b"meanwhile")
    waiter.join()
    assert received == [(b"meanwhile", None)]


@pytest.mark.parametrize(
    "wait",
    [
        "to_user.receive()",
        "owner.accept()",
        "to_user.pool('none')",
        "to_user.expect().wait()",
        "asyncio.run(to_user.receive_async())",
    ],
)
def test_ctrl_c_ends_a_wait(start, wait):
    process = start(f"""
        import asyncio, signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            print()
            {wait}
        except KeyboardInterrupt:
            to_owner.send(b"goes on")
            print(to_user.receive(10).data.decode())
    """)
    process.stdout.readline()
    time.sleep(0.1)
    process.send_signal(signal.SIGINT)
    assert process.communicate(timeout=20) == ("goes on\n", "")


def test_an_interrupt_loses_no_message_that_follows_it(run):
    program = """
        import signal, threading
        signal.signal(signal.SIGINT, signal.default_int_handler)
        def interrupt():
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(0.005)
            to_owner.send(b"bye")
        for _ in range(5):
            try:
                threading.Timer(0.12, interrupt).start()
                to_user.receive()
            except KeyboardInterrupt:
                print(to_user.receive(5).data.decode())
    """
    assert run(program).split() == ["bye"] * 5


def test_a_peer_stays_open_while_its_pool_is_held_and_closes_with_its_engine(engine):
    user, target = rdma_kit.Engine(), bytearray(4)
    peer, to_user = user.connect(engine.address), engine.accept(10)
    to_user.share(engine.pool(bytearray(b"open"), "r"), "pool")
    pages = peer.pool("pool").prepare_read(user.pool(target), [0], [0], 4)
    del peer
    with pytest.raises(TimeoutError):
        to_user.receive(0.1)
    pages.start().wait()
    assert target == b"open"
    user.close()
    assert to_user.receive(10) is None
    with pytest.raises(ValueError, match="closed"):
        user.connect(engine.address)


def test_closing_ends_a_wait_for_peers(engine):
    threading.Timer(0.3, engine.close).start()
    with pytest.raises(ConnectionError):
        engine.accept(20)


def test_a_closed_engine_frees_its_port(engine):
    place, kept = "127.0.0.1:0", []
    for _ in range(20):
        with rdma_kit.Engine(place) as owner:
            place = owner.address.split("/")[0]
            kept += [engine.connect(place), owner.accept(10)]
    assert kept[-2].receive(10) is None


def test_an_absent_device_is_told_from_the_present_ones():
    with pytest.raises(rdma_kit.Error, match="nonesuch.*this machine has.*soft0") as refusal:
        rdma_kit.Engine(devices="nonesuch")
    assert "feature" not in str(refusal.value)
