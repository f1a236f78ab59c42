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


def exportable(array: Any) -> Any:
    """PyTorch lets a tensor be resized under DLPack, but never again once NumPy has seen it."""
    torch: Any = sys.modules.get("torch")
    if torch is None or not isinstance(array, torch.Tensor):
        return array
    if array.is_cpu:
        # It fails only without NumPy.
        with contextlib.suppress(RuntimeError):
            torch.empty(0, dtype=torch.uint8, device="cpu").set_(array.untyped_storage()).numpy()
    return array.detach()
