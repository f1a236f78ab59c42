import shutil
import subprocess
import sys

import numpy as np
import pytest

torch = pytest.importorskip("torch")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.float32])
def test_tensors_move_in_place(pair, dtype):
    source, target = torch.randn(4, 64).to(dtype), torch.zeros(5, 64, dtype=dtype)
    offsets = torch.arange(4) * source[0].nbytes
    remote, pool = pair.share(torch.nn.Parameter(source), "r"), pair.user.pool(target[1:])
    remote.prepare_read(pool, offsets, offsets.flip(0), source[0].nbytes).start().wait()
    assert torch.equal(target[1:].float(), source.float().flip(0))


def test_a_tensor_in_a_pool_cannot_be_resized(engine):
    tensor = torch.zeros(8, dtype=torch.bfloat16)
    pool = engine.pool(tensor)
    for resize in lambda: tensor.resize_(1 << 20), lambda: tensor.untyped_storage().resize_(0):
        with pytest.raises(RuntimeError, match="not resizable"):
            resize()
    assert pool.regions == [16]


def test_a_wrong_tensor_is_refused(engine):
    for tensor in torch.zeros(2, 3).T, torch.zeros(1).expand(8):
        with pytest.raises(ValueError, match="not contiguous"):
            engine.pool(tensor)


@pytest.mark.parametrize("left", [0, 16])
def test_a_tensor_whose_storage_has_shrunk_is_refused(engine, left):
    tensor = torch.zeros(1024)
    tensor.untyped_storage().resize_(left)
    with pytest.raises(ValueError, match="too short"):
        engine.pool(tensor)


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
def test_a_tensor_of_a_read_only_file_is_refused(engine, tmp_path):
    (tmp_path / "weights").write_bytes(bytes(4096))
    with pytest.raises(ValueError, match="read-only"):
        engine.pool(torch.from_numpy(np.memmap(tmp_path / "weights", mode="r")))


def test_a_tensor_whose_memory_is_not_its_values_is_refused(engine):
    plain = torch.zeros(4, dtype=torch.cfloat)
    views = plain.conj(), torch._neg_view(plain)
    for tensor in *views, plain.to_sparse(), plain.to("meta"), torch._efficientzerotensor(4):
        with pytest.raises(ValueError, match="array 0"):
            engine.pool(tensor)


RANK = """
import os, sys, torch.distributed, rdma_kit
if sys.argv[1] == "gloo":
    torch.distributed.init_process_group("gloo")
with rdma_kit.Engine("127.0.0.1:0") as engine:
    peers = rdma_kit.meet(engine, timeout=40)
    for peer in peers.values():
        peer.send(os.environ["RANK"].encode())
    assert [int(peer.receive(20).data) for peer in peers.values()] == list(peers)
    os.write(1, f"met {len(peers)}\\n".encode())
"""


@pytest.mark.timeout(180)
@pytest.mark.parametrize("group", ["gloo", "none"])
def test_ranks_meet_under_torchrun(tmp_path, group):
    # Its store listens on every address.
    alone = ["unshare", "-rn", "sh", "-ec", 'PATH=$PATH:/sbin; ip link set lo up; exec "$@"', "-"]
    if not shutil.which("unshare") or subprocess.run([*alone, "true"]).returncode:
        pytest.skip("it needs a network namespace")
    (tmp_path / "rank.py").write_text(RANK)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=3"]
    command = [*alone, *torchrun, "--master-addr=127.0.0.1", "--master-port=29500"]
    output = subprocess.check_output([*command, tmp_path / "rank.py", group], timeout=170)
    assert output.count(b"met 2\n") == 3
