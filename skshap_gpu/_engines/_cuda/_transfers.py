"""Carries a batch of rows to a GPU, and its values back, through buffers of pinned memory."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import cupy
import numpy as np
from cupy.cuda import runtime
from numpy.typing import NDArray

from skshap_gpu._common import round_up
from skshap_gpu._engines._cuda._launch import lay_end_to_end
from skshap_gpu._engines._cuda._memory import Allocation, Kept
from skshap_gpu._engines._cuda._resident import ResidentProgram, RowsRecord
from skshap_gpu._inputs._arrays import SparseRows
from skshap_gpu._inputs._table import EncodedRows
from skshap_gpu._layout._program import Narrowed
from skshap_gpu._machine._native import record
from skshap_gpu._machine._resources import Copier, as_bytes

# Pinned memory moves about ten times as fast as other memory but is slow to allocate, so each
# channel keeps two stages of a fixed size and passes everything through them.
STAGE_BYTES = 2**23
# The kernels read and write a batch up to this size in the stages, which is quicker than copying.
_DIRECT_BYTES = 2**15
MOST_COPY_THREADS = 16
_GRANULE = 2**21  # the driver hands out memory in multiples of this size anyway
_MOST_IDLE = 16  # the unused channels that are kept for each card

_ZERO_ROWS = dict.fromkeys(record("Rows").names or (), 0)

_idle: defaultdict[int, list[Channel]] = defaultdict(list)


def upload_for(encoded: EncodedRows, rows: range) -> DenseUpload | SparseUpload:
    if isinstance(encoded, SparseRows):
        return SparseUpload(encoded, rows)
    return DenseUpload(encoded, rows)


def uploaded_row_bytes(encoded: EncodedRows) -> float:
    """Returns the bytes that a row takes on its way to a GPU, on average."""
    if isinstance(encoded, SparseRows):
        return 4 + encoded.n_stored / encoded.n_rows * (4 + encoded.dtype.itemsize)
    return encoded.row_bytes


def dense_record(
    encoded: EncodedRows, address: int, strides: tuple[int, ...], n_rows: int
) -> RowsRecord:
    """Describes dense rows that the kernels will find at ``address``."""
    return _rows_record(
        data=address,
        row_stride=strides[0],
        column_stride=strides[1],
        count=n_rows,
        is_double=encoded.dtype.itemsize == 8,
        only_used_features=encoded.only_used_features,
    )


def _rows_record(**members: float) -> RowsRecord:
    """Puts the members in the order of the struct, with zero for those that are not given."""
    return tuple((_ZERO_ROWS | members).values())


def needs_stages(output: Any) -> bool:
    """Returns whether values must pass through the stages on their way to ``output``. They need not
    if it is on the GPU or in pinned memory."""
    if not isinstance(output, np.ndarray):
        return False
    if output.nbytes < STAGE_BYTES:  # too small to repay asking the driver
        return True
    ends = output.ctypes.data, output.ctypes.data + output.nbytes - 1
    return any(runtime.pointerGetAttributes(end).type != runtime.memoryTypeHost for end in ends)


class DenseUpload:
    """A batch of dense rows to be written to a stage, in the memory order of their table."""

    def __init__(self, encoded: EncodedRows, rows: range) -> None:
        self._encoded, self._rows, self.n_bytes = encoded, rows, len(rows) * encoded.row_bytes

    def write(self, stage: NDArray[np.uint8], address: int, copier: Copier) -> RowsRecord:
        """Writes the rows to ``stage``, and describes them as they will lie at ``address``."""
        encoded, rows, by_row = self._encoded, self._rows, self._encoded.order == "C"
        block = np.ndarray((len(rows), encoded.width)[:: 1 if by_row else -1], encoded.dtype, stage)
        encoded.write(rows.start, rows.stop, block, copier)
        return dense_record(encoded, address, (block if by_row else block.T).strides, len(rows))


class SparseUpload:
    """A batch of CSR rows to be written to a stage, as values, columns and row starts."""

    def __init__(self, encoded: SparseRows, rows: range) -> None:
        self._encoded = encoded
        self._starts, self._columns, self._values = encoded.stored(rows.start, rows.stop)
        self._columns_at = round_up(len(self._values) * encoded.dtype.itemsize, 8)
        self._starts_at = self._columns_at + 4 * len(self._columns)
        self.n_bytes = self._starts_at + 4 * len(self._starts)

    def write(self, stage: NDArray[np.uint8], address: int, copier: Copier) -> RowsRecord:
        dtype, count = self._encoded.dtype, len(self._values)
        if count:
            copier.concatenate([self._values[None]], np.ndarray(count, dtype, stage))
            columns = np.ascontiguousarray(self._columns, np.int32)
            copier.copy(columns, np.ndarray(count, np.int32, stage, self._columns_at))
        # The kernels use only the differences between row starts, so the starts may wrap around.
        np.ndarray(len(self._starts), np.uint32, stage, self._starts_at)[:] = self._starts
        return _rows_record(
            data=address,
            column_stride=dtype.itemsize,
            count=len(self._starts) - 1,
            is_double=dtype.itemsize == 8,
            row_starts=address + self._starts_at,
            columns=address + self._columns_at,
            absent=self._encoded.absent,
        )


class _Stage:
    """A buffer of pinned host memory, which both the host and a GPU can address."""

    def __init__(self, size: int) -> None:
        self._memory = cupy.cuda.alloc_pinned_memory(size)
        self.address, self.size = self._memory.ptr, size
        self.bytes = np.frombuffer(self._memory, np.uint8, size)


class Channel:
    """A stream, two stages and working memory on one GPU, which carry one batch at a time.

    The steps are ``borrow``, ``send``, later ``receive``, and at last ``release``.
    """

    def __init__(self, device: int) -> None:
        self._device = cupy.cuda.Device(device)
        with self._device:
            self._stream = cupy.cuda.Stream(non_blocking=True)
            self._stages = [_Stage(STAGE_BYTES), _Stage(STAGE_BYTES)]
        self._kept = Kept(device)
        self._memory: Allocation | None = None  # held while a batch is on its way
        # The values that are on their way: their address, their bytes, and the bytes for a stage.
        self._result_at = self._n_bytes = self._step = 0

    @classmethod
    def borrow(cls, device: int) -> Channel:
        try:
            return _idle[device].pop()
        except IndexError:
            return cls(device)

    def release(self) -> None:
        self._stream.synchronize()  # after an error, a copy may still be using the stages
        self._memory = None
        if len(idle := _idle[self._device.id]) < _MOST_IDLE:
            idle.append(self)

    def reserve(self, size: int) -> int:
        """Returns the address of ``size`` bytes of working memory. The channel keeps the memory for
        later batches, because freeing it would wait for every stream."""
        self._memory = self._kept.get()
        if self._memory is None or self._memory.size < size:
            self._memory = None
            self._memory = self._kept.keep(self._kept.allocate(round_up(size, _GRANULE)))
        return self._memory.address

    def send(
        self,
        resident: ResidentProgram,
        n_batches: int,
        encoded: EncodedRows,
        rows: range,
        target: Any,
        is_staged: bool,
        copier: Copier,
    ) -> None:
        """Queues the upload of the rows, the kernels, and the download of the values.

        ``target`` is on the host, or on this GPU. If it ``is_staged``, only the first stage of
        values is downloaded here, and the caller must then call ``receive`` or
        ``receive_narrowed``. ``n_batches`` is how many batches the caller keeps on this GPU.
        """
        upload, is_wanted_back = upload_for(encoded, rows), isinstance(target, np.ndarray)
        launches = resident.launches(len(rows), n_batches)
        row_bytes = resident.n_columns * target.itemsize
        n_bytes = len(rows) * row_bytes
        sizes = [launches.n_bytes, upload.n_bytes, n_bytes * is_wanted_back]
        _, rows_at, result_at, total = lay_end_to_end(sizes)
        with self._device, self._stream:
            if upload.n_bytes > self._stages[1].size:  # the rows are too large for the usual stage
                self._stages[1] = _Stage(upload.n_bytes)
            outgoing, incoming = self._stages
            memory_at = self.reserve(total)
            if is_staged and upload.n_bytes + n_bytes <= _DIRECT_BYTES:
                written = upload.write(incoming.bytes, incoming.address, copier)
                resident.launch(launches, written, outgoing.address, target, memory_at)
                self._n_bytes = self._step = n_bytes
                return
            written = upload.write(incoming.bytes, memory_at + rows_at, copier)
            self._queue_copy(
                memory_at + rows_at, incoming.address, upload.n_bytes, runtime.memcpyHostToDevice
            )
            self._result_at = memory_at + result_at if is_wanted_back else target.data.ptr
            resident.launch(launches, written, self._result_at, target, memory_at)
            if is_staged:
                self._start_download(n_bytes, row_bytes)
            elif is_wanted_back:
                kind = runtime.memcpyDeviceToHost
                self._queue_copy(target.ctypes.data, self._result_at, n_bytes, kind)

    def receive(self, target: NDArray[Any], copier: Copier) -> None:
        """Fills ``target`` with the values that are on their way."""
        values = as_bytes(target)
        for start, piece in self._arrivals():
            copier.concatenate([piece[None]], values[:, start : start + piece.size])

    def receive_narrowed(self, target: NDArray[Any], narrowed: Narrowed, copier: Copier) -> None:
        """Fills ``target`` from the values of its distinct columns."""
        for start, piece in self._arrivals():
            block = piece.view(target.dtype).reshape(-1, narrowed.program.n_columns)
            first = start // block[0].nbytes
            copier.expand(block, narrowed.cells, target[first : first + len(block)])

    def download(self, address: int, target: NDArray[Any], copier: Copier) -> None:
        """Fills ``target`` from ``address`` on this GPU, which must be the current device. The
        kernels that write there must have finished."""
        self._result_at = address
        self._start_download(target.nbytes, 1)
        self.receive(target, copier)

    def _start_download(self, n_bytes: int, row_bytes: int) -> None:
        """Queues the first stage of values. A stage gets whole rows, if one fits."""
        self._n_bytes, self._step = n_bytes, STAGE_BYTES // row_bytes * row_bytes or STAGE_BYTES
        self._queue_download(0)

    def _arrivals(self) -> Iterator[tuple[int, NDArray[np.uint8]]]:
        """Yields where each piece of the values starts, and the stage that holds the piece. The GPU
        meanwhile fills the other stage."""
        for turn, start in enumerate(range(0, self._n_bytes, self._step)):
            self._stream.synchronize()
            if start + self._step < self._n_bytes:
                with self._device:
                    self._queue_download(turn + 1)
            yield start, self._stages[turn % 2].bytes[: min(self._step, self._n_bytes - start)]

    def _queue_download(self, turn: int) -> None:
        start, stage = turn * self._step, self._stages[turn % 2]
        size = min(self._step, self._n_bytes - start)
        self._queue_copy(stage.address, self._result_at + start, size, runtime.memcpyDeviceToHost)

    def _queue_copy(self, target: int, source: int, size: int, kind: int) -> None:
        runtime.memcpyAsync(target, source, size, kind, self._stream.ptr)


@contextmanager
def borrowed_channel(device: int) -> Iterator[Channel]:
    """Lends a channel for work on the caller's current stream, and waits for that stream before it
    takes the channel back."""
    start, channel = time.perf_counter(), Channel.borrow(device)
    try:
        yield channel
    finally:
        cupy.cuda.get_current_stream().synchronize()
        channel.release()
        Kept.trim(start)
