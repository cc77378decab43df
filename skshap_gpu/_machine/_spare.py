"""Gives a large result the memory of one that the user has dropped.

The system clears each page of new memory, which takes longer than a GPU needs to fill the page.
The C library reuses only small blocks, so a loop over batches would pay for that at every call.
"""

from __future__ import annotations

import math
import mmap
import sys
import weakref
from collections import deque
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skshap_gpu._common import round_up

_LEAST_BYTES, _MOST_BYTES = 2**24, 2**30
_HUGE_PAGE = 2**21
_MADV_FREE = 8  # conda-forge's Python is built with old headers, so its mmap lacks this name

_spare: deque[mmap.mmap] = deque(maxlen=1)


def empty_result(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Returns an array like ``np.empty``'s. Its memory becomes the spare once no view is left."""
    count = math.prod(shape)
    size = _whole_pages(count * dtype.itemsize)
    if sys.platform != "linux" or not _LEAST_BYTES <= size <= _MOST_BYTES:
        return np.empty(shape, dtype)
    memory = _take_spare(size) or _new_memory(size)
    # Every view of this array holds the array itself, and not just its memory.
    array = np.frombuffer(memoryview(memory), dtype, count)
    weakref.finalize(array, _keep, memory).atexit = False
    return array.reshape(shape)


def has_spare(n_bytes: int) -> bool:
    """Returns whether a result of this size would need no new memory."""
    return any(_suits(memory, _whole_pages(n_bytes)) for memory in _spare.copy())


def drop_spare() -> None:
    _spare.clear()


def _whole_pages(n_bytes: int) -> int:
    return round_up(n_bytes, _HUGE_PAGE)


def _suits(memory: mmap.mmap, size: int) -> bool:
    return _LEAST_BYTES <= size <= len(memory) <= size * 5 // 4


def _take_spare(size: int) -> mmap.mmap | None:
    """A spare that is of no use is freed, so that it never adds to the peak of a call."""
    with suppress(IndexError):
        if _suits(memory := _spare.pop(), size):
            return memory
    return None


def _new_memory(size: int) -> mmap.mmap:
    try:
        memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError from error
    with suppress(OSError):  # not every kernel has huge pages
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def _keep(memory: mmap.mmap) -> None:
    """The memory is kept only if the kernel agrees to take it back whenever memory runs short."""
    with suppress(OSError):
        memory.madvise(_MADV_FREE)
        _spare.append(memory)
