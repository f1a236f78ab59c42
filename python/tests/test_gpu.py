import json
import subprocess
from pathlib import Path

import pytest

ROUND_TRIP = """
        def round_trip(on_gpu, **options):
            source, target = np.arange(1 << 18), np.zeros(1 << 18, np.int64)
            to_user.share(owner.pool([source, target], "rw"), "host")
            host, pages = to_owner.pool("host"), np.arange(64) << 15
            host.prepare_read(on_gpu, pages, pages[::-1], 1 << 15).start().wait()
            back = host.prepare_write(on_gpu, pages[::-1], pages + (2 << 20), 1 << 15)
            return source, target, back.start(**options)
"""


@pytest.fixture(scope="module")
def stand_in():
    """The environment in which the driver is the suite's stand-in."""
    build = ["cargo", "build", "--quiet", "--message-format=json", "--workspace", "--example=cuda"]
    lines = subprocess.check_output(build, cwd=Path(__file__).parents[2]).splitlines()
    files = [Path(it) for line in lines for it in json.loads(line).get("filenames", [])]
    return {"LD_LIBRARY_PATH": str(next(it for it in files if it.name == "libcuda.so").parent)}


def test_a_missing_gpu_is_a_clear_error(run):
    program = """
        try:
            owner.allocate(1, gpu=99)
        except Exception as error:
            print(error)
    """
    output = run(program)
    assert "CUDA" in output or "GPU" in output


@pytest.mark.timeout(900)
def test_a_staged_transfer_waits_for_its_event(run, stand_in):
    program = f"""{ROUND_TRIP}
        import ctypes
        from types import SimpleNamespace as Fields
        happened, pool = ctypes.c_uint32(0), user.allocate(1 << 20, regions=2, gpu=0)
        event = Fields(device=Fields(index=0), cuda_event=ctypes.addressof(happened))
        source, target, transfer = round_trip(pool, after=event)
        time.sleep(0.1)
        assert not target.any()
        happened.value = 1
        transfer.wait()
        print(np.array_equal(source, target), pool.gpu_paths)
    """
    assert run(program, **stand_in) == "True {'soft0': 'Staged'}"


@pytest.mark.timeout(900)
def test_gpu_memory_is_adopted_by_dlpack(run, stand_in):
    program = f"""{ROUND_TRIP}
        import ctypes, struct
        region, shape = rdma_kit.GpuRegion(0, 2 << 20), ctypes.c_int64(1 << 20)
        new_capsule = ctypes.pythonapi.PyCapsule_New
        new_capsule.restype = ctypes.py_object

        class Tensor:
            def __init__(self, address):
                fields = address, 2, 0, 1, 2, 16, 1, ctypes.addressof(shape), 0, 0, 0, 0
                self.bytes = struct.pack("PiiiBBHPPQPP", *fields)

            def __dlpack__(self):
                return new_capsule(self.bytes, b"dltensor", None)

        address = region.__cuda_array_interface__["data"][0]
        source, target, transfer = round_trip(pool := user.pool(Tensor(address)))
        transfer.wait()
        print(np.array_equal(source, target))
        try:
            user.pool(Tensor(address + (1 << 40)))
        except ValueError as error:
            print("not memory of GPU 0" in str(error))
    """
    assert run(program, **stand_in) == "True\nTrue"


def test_kernels_see_what_lands_on_a_real_gpu(pair):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("it needs a GPU")
    pool = pair.owner.allocate(2 << 20, "w", gpu=0)
    source, event = torch.zeros(1 << 19, device="cuda"), torch.cuda.Event()
    pages = pair.share(pool, None).prepare_write(pair.user.pool(source), [0], [0], 2 << 20)
    source.normal_()
    event.record()
    pages.start(after=event).wait()
    assert torch.equal(torch.as_tensor(pool.arrays[0], device="cuda").view(torch.float32), source)
