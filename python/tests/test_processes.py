import subprocess
import sys

import pytest

BUSY = """
        target, source = np.zeros(64 << 20, np.uint8), np.ones(64 << 20, np.uint8)
        to_user.share(owner.pool(target, "w"), "target")
        pages = to_owner.pool("target").prepare_write(user.pool(source), [0], [0], 64 << 20)
        transfers = [pages.start() for _ in range(8)]
"""


@pytest.mark.parametrize(
    "last",
    [
        "pass",
        "del owner, user, target, source",
        "threading.Thread(target=to_user.receive, daemon=True).start()",
        "threading.Thread(target=owner.accept, daemon=True).start()",
        "threading.Thread(target=lambda: [pages.start().wait for _ in range(9999)], daemon=True)"
        ".start()",
    ],
)
def test_a_program_exits_cleanly_while_pages_move(start, last):
    process = start(f"{BUSY}\n        import threading\n        {last}\n        print('end')")
    output, errors = process.communicate(timeout=50)
    assert (process.returncode, output) == (0, "end\n"), errors
    assert "panic" not in errors


@pytest.mark.parametrize("profile", ["default", "remote"])
@pytest.mark.parametrize(
    "program",
    [
        "engine = Engine(); peer = engine.connect(argv[1]); peer.send(bytes(900_000))",
        "peer = Engine().connect(argv[1]); peer.send(bytes(900_000))",
        "Engine().connect(argv[1]).send(bytes(900_000))",
    ],
)
def test_the_last_message_before_an_exit_arrives(engine, run, program, profile):
    before = "from sys import argv; from rdma_kit import Engine\n"
    run(program, engine.address, before=before, RDMA_SOFT_PROFILE=profile)
    peer = engine.accept(10)
    assert [peer.receive(10), peer.receive(10)] == [(bytes(900_000), None), None]


WORKER = """
import multiprocessing, sys, threading, rdma_kit

def work(address):
    peer = rdma_kit.Engine().connect(address)
    peer.send(b"first")
    threading.Timer(0.1, peer.send, [bytes(900_000)]).start()

if __name__ == "__main__":
    worker = multiprocessing.get_context(sys.argv[1]).Process(target=work, args=[sys.argv[2]])
    worker.start()
    worker.join()
    sys.exit(worker.exitcode)
"""


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_the_last_message_of_a_worker_arrives(engine, tmp_path, method):
    (tmp_path / "worker.py").write_text(WORKER)
    command = [sys.executable, tmp_path / "worker.py", method, engine.address]
    assert subprocess.check_output(command, stderr=subprocess.STDOUT, timeout=50) == b""
    peer = engine.accept(10)
    assert [peer.receive(10) for _ in range(3)] == [(b"first", None), (bytes(900_000), None), None]


def test_a_forked_child_is_refused_and_disturbs_nothing(run):
    assert (
        run(f"""{BUSY}
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        calls = [
            pages.start, transfers[-1].wait, transfers[-1].cancel, to_user.receive, owner.accept,
            to_user.expect, lambda: to_owner.send(b""), lambda: user.connect(owner.address),
            lambda: user.pool(bytearray(1)), lambda: to_owner.pool("none"),
        ]
        if (child := os.fork()) == 0:
            for index, call in enumerate(calls):
                try:
                    call()
                    print("allowed", index)
                except (ValueError, rdma_kit.Error) as error:
                    assert "fork" in str(error), error
            own = rdma_kit.Engine()
            peer = own.connect(owner.address)
            peer.send(b"child")
            del calls, call, pages, transfers, to_user, target, source
            sys.exit()
        assert owner.accept(20).receive(20).data == b"child"
        assert os.waitpid(child, 0)[1] == 0
        for transfer in transfers:
            transfer.wait()
        source[:] = 2
        pages.start().wait()
        print((target == 2).all())
    """)
        == "True"
    )
