"""Allocates GPU memory, and limits how much of it is kept between calls."""

from __future__ import annotations

import os
import threading
import time
import weakref
from collections import Counter
from functools import cache
from typing import Any, ClassVar

import cupy

KEPT_BYTES = 2**30  # on each card


class Allocation:
    """Memory on the current device, from CuPy's current allocator, which may be RMM's.

    When this object is collected, the memory goes back to the card and not just to CuPy's pool.
    """

    def __init__(self, size: int) -> None:
        device = cupy.cuda.Device()
        stream = _pool_stream(device.id, os.getpid())
        with stream:
            held = [cupy.cuda.alloc(size)]
        stream.synchronize()  # an allocator may hand memory over in stream order
        self.address, self.size = held[0].ptr, size
        weakref.finalize(self, _free, held, device, stream, os.getpid()).atexit = False


@cache
def _pool_stream(_device: int, _process: int) -> Any:
    """Returns the stream on which we allocate. CuPy's pool keeps freed memory by stream, so we can
    release our memory and leave the user's in the pool."""
    return cupy.cuda.Stream(non_blocking=True)


def _free(held: list[Any], device: Any, stream: Any, process: int) -> None:
    if process == os.getpid():  # a forked child cannot use its parent's GPU
        with cupy.cuda.Device(device.id):
            held.clear()
            cupy.get_default_memory_pool().free_all_blocks(stream)


class Kept:
    """Holds an allocation between calls, unless the card would then keep more than ``KEPT_BYTES``.

    A call that uses the memory holds its own reference to the allocation, so memory in use is
    never freed.
    """

    _all: ClassVar[weakref.WeakSet[Kept]] = weakref.WeakSet()
    _lock = threading.RLock()
    _has_grown = False

    def __init__(self, device: int) -> None:
        self._device, self._last_used = device, 0.0
        self._allocation: Allocation | None = None

    def get(self) -> Allocation | None:
        self._last_used = time.perf_counter()
        return self._allocation

    def allocate(self, size: int) -> Allocation:
        """Drops the old allocation and returns a new one. Pass that to ``keep`` once it is ready.

        If the card is full, all kept memory is dropped to make room.
        """
        self._allocation = None
        try:
            return Allocation(size)
        except MemoryError:  # RMM raises a plain one, and CuPy a subclass
            Kept.drop_all()
            return Allocation(size)

    def keep(self, allocation: Allocation) -> Allocation:
        with Kept._lock:
            self._allocation, self._last_used = allocation, time.perf_counter()
            Kept._all.add(self)
            Kept._has_grown = True
        return allocation

    @classmethod
    def drop_all(cls) -> None:
        with cls._lock:
            for kept in cls._all:
                kept._allocation = None

    @classmethod
    def trim(cls, call_start: float) -> None:
        """Drops allocations until each card keeps at most ``KEPT_BYTES``.

        Allocations that were not used since ``call_start`` go first, from the oldest on. The others
        go from the largest on, as an earlier call may have left one larger than this call needed.
        """

        def precedence(held: tuple[Kept, int]) -> tuple[float, int]:
            return -min(held[0]._last_used, call_start), held[1]

        if not cls._has_grown:
            return
        with cls._lock:
            cls._has_grown, totals = False, Counter[int]()
            held = [(kept, found.size) for kept in cls._all if (found := kept._allocation)]
            for kept, size in sorted(held, key=precedence):
                if totals[kept._device] + size > KEPT_BYTES:
                    kept._allocation = None
                else:
                    totals[kept._device] += size
