"""Cuts a call's rows into batches that fit in memory, and keeps several in flight on each GPU."""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import cycle
from types import ModuleType
from typing import Any

import cupy
import numpy as np

from skshap_gpu._common import round_up
from skshap_gpu._engines._cuda._memory import Kept
from skshap_gpu._engines._cuda._resident import (
    ResidentProgram,
    seconds_to_load,
    start_compiling_for,
)
from skshap_gpu._engines._cuda._transfers import (
    MOST_COPY_THREADS,
    STAGE_BYTES,
    Channel,
    borrowed_channel,
    dense_record,
    needs_stages,
    uploaded_row_bytes,
)
from skshap_gpu._engines._engine import Runtime
from skshap_gpu._inputs._table import EncodedRows
from skshap_gpu._layout._program import Program
from skshap_gpu._machine._resources import Copier

_IN_FLIGHT = 4  # batches on each GPU, so that the copies of some overlap the kernels of others
# The bytes to copy that justify another batch. Overlapping a smaller copy saves no more time than
# the extra batch's kernels take.
_LEAST_BATCH_TRAFFIC = 2**23
# The working memory of all batches in flight on a card. It is below KEPT_BYTES, so the next call
# can reuse the memory.
_MOST_GPU_BYTES = 3 * 2**28
# A smaller block of values goes to the host, which reduces it sooner than another kernel could.
_LEAST_GPU_BLOCK_BYTES = 2**18


class CudaEngine:
    """The ``Engine`` that runs programs on one GPU, or shares their rows among several."""

    reads_gpu_memory = True
    scratch_bytes = 2**27

    def __init__(self, devices: tuple[int, ...]) -> None:
        self.devices = devices

    @contextmanager
    def scratch(self, shape: tuple[int, int], dtype: np.dtype[Any], on_gpu: bool) -> Iterator[Any]:
        size = shape[0] * shape[1] * dtype.itemsize
        if not on_gpu and (len(self.devices) > 1 or size < _LEAST_GPU_BLOCK_BYTES):
            yield np.empty(shape, dtype)
            return
        device = cupy.cuda.Device(None if on_gpu else self.devices[0])
        with device, borrowed_channel(device.id) as channel:
            try:
                memory = cupy.cuda.UnownedMemory(channel.reserve(size), size, channel, device.id)
            except MemoryError:  # the block can live on the host, unless the table is on the GPU
                if on_gpu:
                    raise
                memory = None
            if memory is None:
                yield np.empty(shape, dtype)
            else:
                yield cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, 0))

    @contextmanager
    def workspace(self, block: Any) -> Iterator[ModuleType]:
        if isinstance(block, np.ndarray) and len(self.devices) > 1:
            yield np
            return
        with cupy.cuda.Device(self.devices[0]) if isinstance(block, np.ndarray) else block.device:
            yield cupy

    def seconds_to_load(self, program: Program, n_rows: int) -> float | None:
        return seconds_to_load(_for_host(program), self.devices[0], n_rows)

    def start_compiling(self, program: Program, n_rows: int) -> None:
        start_compiling_for(_for_host(program), self.devices[0], n_rows)

    def fill(
        self,
        output: Any,
        program: Program,
        encoded: EncodedRows,
        runtime: Runtime,
        weights: Any = None,
    ) -> None:
        if weights is not None and encoded.xp is np:
            self.fill(values := np.empty_like(output), program, encoded, runtime)
            output += weights[:, None] * values
            return
        start = time.perf_counter()
        try:
            if encoded.xp is np:
                _explain_from_host(self.devices, program, encoded, output, runtime)
            else:
                _explain_in_place(program, encoded, output, runtime, weights)
        except MemoryError as error:
            raise MemoryError(
                f"The GPU has no room for the model and a single tile of rows ({error}). Free "
                'some of its memory, or use device="cpu".'
            ) from None
        finally:
            Kept.trim(start)


def _for_host(program: Program) -> Program:
    """Returns the program that a GPU runs for a result on the host, which fills in the rest."""
    return program if program.narrowed is None else program.narrowed.program


def _load(program: Program, device: int, n_rows: int) -> ResidentProgram:
    with cupy.cuda.Device(device):
        return ResidentProgram(program, device, n_rows)


def _batch_rows(wanted: float, most: float, resident: ResidentProgram, runtime: Runtime) -> int:
    """Returns the rows in a batch: about ``wanted``, in whole tiles where the limits allow."""
    tile = resident.row_multiple
    most = int(most) // tile * tile or max(1, int(most))
    return min(round_up(max(1, int(wanted)), tile), most, runtime.most_rows or most)


def _explain_from_host(
    devices: tuple[int, ...],
    program: Program,
    encoded: EncodedRows,
    output: Any,
    runtime: Runtime,
) -> None:
    """Sends batches of the host's rows to the GPUs in turn, and collects their values in order.

    ``output`` may be for only the first rows. If a GPU runs out of memory, the batches become
    smaller, or fewer are kept in flight.
    """
    on_host = isinstance(output, np.ndarray)
    if not on_host:
        devices = (output.device.id,)
        with output.device:
            cupy.cuda.get_current_stream().synchronize()  # the caller may still be using the output
    narrowed = program.narrowed if on_host else None
    gpus = [_load(_for_host(program) if on_host else program, d, len(output)) for d in devices]
    n_rows, resident = len(output), gpus[0]
    with cupy.cuda.Device(resident.device):
        is_staged = narrowed is not None or needs_stages(output)
    row_bytes = uploaded_row_bytes(encoded)
    traffic = math.ceil(row_bytes + output.shape[1] * output.itemsize * on_host)  # for each row
    # A tile takes the same working memory however few rows it holds. So a batch is smaller than a
    # tile only if its rows or their values are too large to copy at once.
    tile_cap = min(_MOST_GPU_BYTES / (resident.row_bytes + traffic), resident.most_rows)
    most_rows = min(
        max(tile_cap / _IN_FLIGHT, resident.row_multiple),
        STAGE_BYTES / row_bytes,
        _MOST_GPU_BYTES / _IN_FLIGHT / traffic,
    )
    tile_bytes = resident.row_bytes * resident.row_multiple
    most_flights = len(gpus) * min(_IN_FLIGHT, 1 + _MOST_GPU_BYTES // tile_bytes)
    n_batches = len(gpus) * min(_IN_FLIGHT, 1 + n_rows * traffic // _LEAST_BATCH_TRAFFIC)
    step = _batch_rows(-(-n_rows // n_batches), most_rows, resident, runtime)
    batches_per_gpu = math.ceil(min(most_flights, n_rows / step) / len(gpus))
    flights: deque[tuple[Channel, Any]] = deque()

    def land() -> None:
        channel, target = flights[0]
        if narrowed is not None:
            channel.receive_narrowed(target, narrowed, copier)
        elif is_staged:
            channel.receive(target, copier)
        flights.popleft()[0].release()
        runtime.report(len(target))

    start, turns = 0, cycle(gpus)
    n_threads = min(runtime.n_threads, MOST_COPY_THREADS)
    with Copier(n_threads, n_rows * traffic, output if is_staged else None) as copier:
        try:
            while start < n_rows:
                if len(flights) >= most_flights:
                    land()
                resident, rows = next(turns), range(start, min(start + step, n_rows))
                channel, target = Channel.borrow(resident.device), output[start : rows.stop]
                flights.append((channel, target))
                try:
                    channel.send(
                        resident, batches_per_gpu, encoded, rows, target, is_staged, copier
                    )
                    start = rows.stop
                except MemoryError:
                    flights.pop()[0].release()
                    if flights and len(rows) <= resident.row_multiple:
                        most_flights = len(flights)  # a smaller batch would need as much memory
                    elif not (step := len(rows) // 2):
                        raise
                    while flights:
                        land()
            while flights:
                land()
        finally:
            for channel, _ in flights:
                channel.release()


def _explain_in_place(
    program: Program, encoded: EncodedRows, output: Any, runtime: Runtime, weights: Any
) -> None:
    """Runs on the GPU that holds the rows, in the order of the caller's current stream."""
    resident, n_rows = _load(program, output.device.id, encoded.n_rows), encoded.n_rows
    most_rows = min(_MOST_GPU_BYTES / (encoded.row_bytes + resident.row_bytes), resident.most_rows)
    most_rows = max(most_rows, resident.row_multiple)
    n_batches = -(-n_rows // int(most_rows))
    start, step = 0, _batch_rows(-(-n_rows // n_batches), most_rows, resident, runtime)
    with borrowed_channel(resident.device) as channel:
        while start < n_rows:
            target = output[start : start + step]
            try:
                launches = resident.launches(len(target), n_batches=1)
                memory_at = channel.reserve(launches.n_bytes)
                rows = encoded.read(start, start + len(target))
            except MemoryError:
                if not (step := len(target) // 2):
                    raise
                continue
            record = dense_record(encoded, rows.data.ptr, rows.strides, len(target))
            weights_at = 0 if weights is None else weights[start:].data.ptr
            resident.launch(launches, record, target.data.ptr, target, memory_at, weights_at)
            # Waiting for each batch keeps Ctrl-C prompt, and lets the caller overwrite the rows as
            # soon as the call returns.
            cupy.cuda.get_current_stream().synchronize()
            runtime.report(len(target))
            start += len(target)
