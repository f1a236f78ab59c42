"""One side of the `python` rows. `cargo xtask bench` starts and compares these.

`paged.py ENGINE-WAY-POOL_BYTES MILLISECONDS serve` prints its address and serves one client. With
that address for `serve` it moves random pages, one transfer at a time, and prints pages a second.
The other engines listen on every address, so run them in a network namespace.
"""

import base64
import json
import os
import signal
import socket
import sys
import time
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

PAGE: int = 32 << 10
PAGES: int = 256

Offsets = NDArray[np.int64]


class Side(Protocol):
    def describe(self) -> Any: ...
    def serve(self) -> None: ...
    def connect(self, server: Any) -> None: ...
    def move(self, is_read: bool, here: Offsets, there: Offsets) -> None: ...


class Ours:
    def __init__(self, memory: Offsets) -> None:
        import rdma_kit

        self.engine: rdma_kit.Engine = rdma_kit.Engine("127.0.0.1:0")
        self.pool: rdma_kit.Pool = self.engine.pool(memory, "rw")

    def describe(self) -> Any:
        return self.engine.address

    def serve(self) -> None:
        self.peer = self.engine.accept()
        self.peer.share(self.pool, "pool")

    def connect(self, server: Any) -> None:
        self.remote = self.engine.connect(server).pool("pool")

    def move(self, is_read: bool, here: Offsets, there: Offsets) -> None:
        if is_read:
            self.remote.prepare_read(self.pool, there, here, PAGE).start().wait()
        else:
            self.remote.prepare_write(self.pool, here, there, PAGE).start().wait()


class Nixl:
    def __init__(self, memory: Offsets) -> None:
        from nixl_cu12._api import nixl_agent

        self.agent: Any = nixl_agent(str(os.getpid()))
        self.base: int = memory.ctypes.data
        self.agent.register_memory([(self.base, memory.nbytes, 0, "")], "DRAM")

    def describe(self) -> Any:
        return [base64.b64encode(self.agent.get_agent_metadata()).decode(), self.base]

    def serve(self) -> None:
        """Its progress thread does."""

    def connect(self, server: Any) -> None:
        self.name: str = self.agent.add_remote_agent(base64.b64decode(server[0]))
        self.remote_base: int = server[1]

    def move(self, is_read: bool, here: Offsets, there: Offsets) -> None:
        def pages(addresses: Offsets) -> Any:
            columns = addresses, np.full_like(addresses, PAGE), np.zeros_like(addresses)
            return self.agent.get_xfer_descs(np.stack(columns, 1).astype(np.uint64), "DRAM")

        lists: tuple[Any, Any] = pages(here + self.base), pages(there + self.remote_base)
        transfer: Any = self.agent.initialize_xfer(
            "READ" if is_read else "WRITE", *lists, self.name
        )
        state: str = self.agent.transfer(transfer)
        while state == "PROC":
            state = self.agent.check_xfer_state(transfer)
        transfer.release()
        if state != "DONE":
            sys.exit(f"a transfer has ended with {state}")


class Mooncake:
    def __init__(self, memory: Offsets) -> None:
        from mooncake.engine import TransferEngine

        self.engine: Any = TransferEngine()
        self.base: int = memory.ctypes.data
        if self.engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "") or (
            self.engine.register_memory(self.base, memory.nbytes)
        ):
            sys.exit("Mooncake has not started")

    def describe(self) -> Any:
        return [f"127.0.0.1:{self.engine.get_rpc_port()}", self.base]

    def serve(self) -> None:
        """Its threads do."""

    def connect(self, server: Any) -> None:
        self.name: str = server[0]
        self.remote_base: int = server[1]

    def move(self, is_read: bool, here: Offsets, there: Offsets) -> None:
        call: Any = getattr(self.engine, f"batch_transfer_sync_{'read' if is_read else 'write'}")
        lists = (here + self.base).tolist(), (there + self.remote_base).tolist(), [PAGE] * PAGES
        if call(self.name, *lists):
            sys.exit("a transfer has failed")


def serve(side: Side) -> None:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        print(f"listening on 127.0.0.1:{listener.getsockname()[1]}", flush=True)
        client: socket.socket = listener.accept()[0]
        client.sendall(json.dumps(side.describe()).encode() + b"\n")
        side.serve()
        client.recv(1)


def measure(side: Side, memory: Offsets, is_read: bool, seconds: float) -> float:
    random: np.random.Generator = np.random.default_rng()
    # Drawn beforehand, so that only the engines are timed.
    sources, targets = (random.permutation(len(memory)).reshape(-1, PAGES) * PAGE for _ in range(2))
    here, there = (targets, sources) if is_read else (sources, targets)
    for phase in seconds / 4, seconds:
        start, count = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - start) < phase or count == 0:
            side.move(is_read, here[count % len(here)], there[count % len(here)])
            count += 1
    if not is_read:
        side.move(True, targets[0], targets[0])
    if not (memory[targets[0] // PAGE] == sources[0][:, None]).all():
        sys.exit("pages have arrived wrong")
    return count * PAGES / elapsed


def main() -> None:
    workload, milliseconds, role = sys.argv[1:]
    name, way, size = workload.split("-")
    signal.alarm(180)
    # At the source each page is filled with its offset.
    memory: Offsets = np.full((int(size) // PAGE, PAGE // 8), -1)
    if (way == "read") == (role == "serve"):
        memory[:] = np.arange(0, int(size), PAGE)[:, None]
    engines: dict[str, type[Ours | Nixl | Mooncake]] = {
        "ours": Ours,
        "nixl": Nixl,
        "mooncake": Mooncake,
    }
    side: Side = engines[name](memory)
    if role == "serve":
        serve(side)
    else:
        server: socket.socket = socket.create_connection(("127.0.0.1", int(role.split(":")[1])))
        side.connect(json.loads(server.makefile().readline()))
        rate: float = measure(side, memory, way == "read", int(milliseconds) / 1000)
        print(f"figures {rate}", flush=True)
    # NIXL crashes if its memory is freed before it.
    os._exit(0)


if __name__ == "__main__":
    main()
