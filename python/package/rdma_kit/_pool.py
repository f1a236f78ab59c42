"""The memory that pages move from and to."""

from __future__ import annotations

import contextlib
import mmap
import sys
from collections.abc import Sequence
from typing import Any

from . import _native


class Pool:
    """Long-lived memory of one or more regions. Offsets count through all of them, end to end.

    It comes from `Engine.pool` or `Engine.allocate`. Its arrays are kept for as long as a device or
    a peer can reach them.
    """

    def __init__(self, native: _native.Pool, arrays: Sequence[Any]) -> None:
        self._native: _native.Pool = native
        self.arrays: tuple[Any, ...] = tuple(arrays)
        """Its regions: those that it was given, or else `memoryview`s or `GpuRegion`s."""

    @property
    def regions(self) -> list[int]:
        """The length of each region in bytes."""
        return self._native.regions()

    @property
    def gpu_paths(self) -> dict[str, str]:
        """For a pool on a GPU, its path to each device: `DmaBuf`, `PeerMemory` or `Staged`."""
        return self._native.gpu_paths()


def host_region(nbytes: int) -> memoryview:
    mapping: mmap.mmap = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
    # A kernel without huge pages refuses the advice.
    with contextlib.suppress(OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(mapping)


def native_pool(pool: Pool) -> _native.Pool:
    if not isinstance(pool, Pool):
        raise TypeError(f"it takes a Pool from `Engine.pool`, not a {type(pool).__name__}")
    return pool._native


def exportable(index: int, array: Any) -> Any:
    numpy: Any = sys.modules.get("numpy")
    if numpy and isinstance(array, numpy.ndarray) and array.itemsize and not array.dtype.hasobject:
        # Neither protocol knows every type, such as dates or a bfloat16 from another package.
        return numpy.asarray(array).view(f"V{array.itemsize}")
    torch: Any = sys.modules.get("torch")
    if torch is None or not isinstance(array, torch.Tensor):
        return array
    if array.is_neg():
        raise ValueError(f"array {index} is a negated view; use `resolve_neg()`")
    if array.layout == torch.strided and array.is_contiguous() and array.numel():
        end: int = (array.storage_offset() + array.numel()) * array.element_size()
        if array.untyped_storage().nbytes() < end:
            raise ValueError(f"array {index} has a storage that is too short, or has been freed")
        if array.is_cpu:
            # It can be resized under DLPack, but never again once NumPy has seen it. This fails
            # only without NumPy.
            with contextlib.suppress(RuntimeError):
                whole: Any = torch.empty(0, dtype=torch.uint8, device="cpu")
                whole.set_(array.untyped_storage()).numpy()
    return array.detach()
