"""The files behind memory-mapped arrays: whether two arrays share one, and room on its disk."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Extent:
    """The range of a file's bytes that an array is mapped from."""

    file: tuple[Any, Any]  # its device and its inode
    path: str
    start: int
    stop: int
    is_written_through: bool  # whether writing to the array changes the file

    def overlaps(self, other: Extent) -> bool:
        return self.file == other.file and self.start < other.stop and other.start < self.stop


def extents_of(arrays: Iterable[NDArray[Any]]) -> list[Extent]:
    """Returns the extents of those arrays that are mapped from files."""
    borrowed = [array for array in arrays if array.size and not _owns_its_memory(array)]
    if not borrowed:
        return []
    if sys.platform == "linux":
        return _from_the_kernels_list(borrowed)
    return [extent for array in borrowed if (extent := _from_numpys_record(array))]


def reserve(extent: Extent) -> None:
    """Reserves the extent's room on its disk, or raises ``OSError``. This works on Linux only.

    A file that NumPy has just made takes no room until it is written to. A full disk would then
    kill the process.
    """
    if sys.platform != "linux":
        return
    # A temporary file may have no name any more, but the map still holds a descriptor for it.
    for link in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):
            if os.readlink(link) == extent.path and link.is_file():
                return _allocate(link, extent)
    if os.path.isfile(extent.path):
        _allocate(Path(extent.path), extent)


def _allocate(path: Path, extent: Extent) -> None:
    with path.open("r+b") as file:
        os.posix_fallocate(file.fileno(), extent.start, extent.stop - extent.start)


def _owner(array: NDArray[Any]) -> NDArray[Any]:
    return _owner(array.base) if isinstance(array.base, np.ndarray) else array


def _owns_its_memory(array: NDArray[Any]) -> bool:
    return _owner(array).flags.owndata


def _addresses(array: NDArray[Any]) -> tuple[int, int]:
    """Returns the start and the end of the memory that the array spans."""
    spans = [(length - 1) * step for length, step in zip(array.shape, array.strides, strict=True)]
    low = array.ctypes.data + sum(min(span, 0) for span in spans)
    return low, low + sum(map(abs, spans)) + array.itemsize


def _from_the_kernels_list(arrays: list[NDArray[Any]]) -> list[Extent]:
    """Reads Linux's list of this process's maps, which has those of any library, such as Arrow."""
    lows, highs = np.array(list(map(_addresses, arrays)), np.uint64).T
    extents = []
    for line in os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines():
        addresses, access, offset, device, inode, *path = line.split(maxsplit=5)
        first, end = (int(address, 16) for address in addresses.split("-"))
        if inode != "0" and (is_inside := (lows < end) & (highs > first)).any():
            low, high = (
                max(int(lows[is_inside].min()), first),
                min(int(highs[is_inside].max()), end),
            )
            shift, is_shared = int(offset, 16) - first, access.endswith("s")
            extents.append(
                Extent((device, inode), "".join(path), low + shift, high + shift, is_shared)
            )
    return extents


def _from_numpys_record(array: NDArray[Any]) -> Extent | None:
    """Returns the extent of an array that is a view of a ``np.memmap``, or else None."""
    owner = _owner(array)
    if not isinstance(owner, np.memmap) or not owner.filename or not os.path.exists(owner.filename):
        return None
    status, shift = os.stat(owner.filename), owner.offset - owner.ctypes.data
    start, stop = (address + shift for address in _addresses(array))
    return Extent(
        (status.st_dev, status.st_ino), str(owner.filename), start, stop, owner.mode != "c"
    )
