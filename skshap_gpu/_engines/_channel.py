"""A stream and its pinned memory: one thread's way to and from a GPU."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import cupy
import numpy as np
from cupy.cuda import runtime
from numpy.typing import NDArray

from skshap_gpu._table import Table

# Pinned memory moves about ten times as fast as other memory but is slow to allocate, so each
# channel keeps a fixed amount and passes everything through it.
STAGE_BYTES = 2**23

_idle: defaultdict[int, list[Channel]] = defaultdict(list)


class Channel:
    def __init__(self) -> None:
        self.stream = cupy.cuda.Stream(non_blocking=True)
        self._pin(STAGE_BYTES)

    def _pin(self, size: int) -> None:
        self._pinned = cupy.cuda.alloc_pinned_memory(size)
        self._stage = np.frombuffer(self._pinned, np.uint8, size)

    def upload(self, table: Table, start: int, stop: int) -> tuple[Any, tuple[int, ...]]:
        """Queues a copy of these rows, and returns the memory they go to and their strides."""
        shape = (stop - start, table.width)
        size = shape[0] * table.row_bytes
        if size > len(self._stage):  # a single enormous row
            self._pin(size)
        memory = cupy.cuda.alloc(size)
        block: NDArray[Any] = np.ndarray(shape, table.dtype, self._stage, order=table.order)
        table.write(start, stop, block)
        runtime.memcpyAsync(
            memory.ptr, self._pinned.ptr, size, runtime.memcpyHostToDevice, self.stream.ptr
        )
        return memory, block.strides

    def download(self, address: int, output: NDArray[Any]) -> None:
        """Waits for the queued work, and fills ``output`` from the GPU's memory."""
        target = output.reshape(-1).view(np.uint8)
        for start in range(0, len(target), STAGE_BYTES):
            piece = target[start : start + STAGE_BYTES]
            runtime.memcpyAsync(
                self._pinned.ptr,
                address + start,
                len(piece),
                runtime.memcpyDeviceToHost,
                self.stream.ptr,
            )
            self.stream.synchronize()
            piece[:] = self._stage[: len(piece)]


@contextmanager
def borrow_channel(device: int) -> Iterator[Channel]:
    """An idle channel, with its device and its stream made current."""
    with cupy.cuda.Device(device):
        try:
            channel = _idle[device].pop()
        except IndexError:
            channel = Channel()
        with channel.stream:
            try:
                yield channel
            except BaseException:
                channel.stream.synchronize()  # a copy may still be using the pinned memory
                raise
            finally:
                _idle[device].append(channel)
