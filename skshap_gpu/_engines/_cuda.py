"""The CUDA engine: batches sized to memory, and shared among threads and GPUs.

Each thread takes a batch from the input through the GPU to the output on a stream of its own,
so one batch's copies overlap the walks of the others.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import cupy
import numpy as np

from skshap_gpu._engines._channel import STAGE_BYTES, Channel, borrow_channel
from skshap_gpu._engines._engine import Effort, round_up
from skshap_gpu._engines._launch import LoadedProgram
from skshap_gpu._engines._threads import share_out
from skshap_gpu._layout._program import Program
from skshap_gpu._table import Table

_MOST_THREADS_PER_GPU = 8
_BATCHES_PER_THREAD = 2
_LEAST_BATCH_TRAFFIC = 2**20  # bytes; copying less takes no longer than handing it to a thread
_MOST_BATCH_BYTES = 2**28  # on the GPU, for each thread
_MOST_RESIDENT_BYTES = 2**30  # for rows that are already there, which one thread handles
_MOST_WORK_IN_FLIGHT = 2e10  # row-splits; sets how soon Ctrl-C is heard

_loaded: WeakKeyDictionary[Program, dict[int, LoadedProgram]] = WeakKeyDictionary()


def _load(program: Program, device: int) -> LoadedProgram:
    copies = _loaded.setdefault(program, {})
    if device not in copies:
        with cupy.cuda.Device(device):
            copies[device] = LoadedProgram(program, device)
    return copies[device]


class CudaEngine:
    reads_gpu_memory = True

    def __init__(self, devices: tuple[int, ...]) -> None:
        self.devices = devices

    def explain(self, program: Program, table: Table, output: Any, effort: Effort) -> None:
        try:
            if table.xp is np:
                self._explain_from_host(program, table, output, effort)
            else:
                _explain_in_place(program, table, output, effort)
        except cupy.cuda.memory.OutOfMemoryError as error:
            raise MemoryError(
                f"The GPU has no room for the model and a single tile of rows ({error}). Free "
                'some of its memory, or use device="cpu".'
            ) from None

    def _explain_from_host(
        self, program: Program, table: Table, output: Any, effort: Effort
    ) -> None:
        loaded = [_load(program, device) for device in self.devices]
        n_threads = max(len(loaded), min(effort.n_threads, _MOST_THREADS_PER_GPU * len(loaded)))
        traffic = table.row_bytes + output.shape[1] * output.itemsize  # for each row
        most_rows = min(
            STAGE_BYTES / table.row_bytes,
            _MOST_BATCH_BYTES / (traffic + loaded[0].row_bytes),
            _MOST_WORK_IN_FLIGHT * len(loaded) / n_threads / program.work,
        )
        even_share = max(
            table.n_rows / (_BATCHES_PER_THREAD * n_threads), _LEAST_BATCH_TRAFFIC / traffic
        )
        step = min(even_share, -(-table.n_rows // len(loaded)))
        step = _batch_rows(step, most_rows, loaded[0], effort)

        def work(worker: int, starts: Iterator[int]) -> None:
            gpu = worker % len(loaded)
            with borrow_channel(self.devices[gpu]) as channel:
                run = partial(_run_from_host, loaded[gpu], channel, table, output)
                _run_batches(run, starts, step, table.n_rows, effort)

        starts = range(0, table.n_rows, step)
        try:
            share_out(starts, min(n_threads, len(starts)), work)
        except cupy.cuda.memory.OutOfMemoryError:
            if min(n_threads, len(starts)) == 1:
                raise
            share_out(starts, 1, work)  # the threads may have starved one another


def _batch_rows(wanted: float, most: float, loaded: LoadedProgram, effort: Effort) -> int:
    """Whole tiles, unless rows are so large that copying them matters more than walking them."""
    tile = loaded.shape.tile_rows
    rows = max(1, int(min(wanted, most)))
    if wanted >= tile and most >= tile:
        rows = min(round_up(rows, tile), int(most) // tile * tile)
    return min(rows, effort.most_rows or rows)


def _run_batches(
    run: Callable[[int, int], None], starts: Iterator[int], step: int, n_rows: int, effort: Effort
) -> None:
    """Runs each batch, in smaller pieces from the moment that memory runs out."""
    piece = step
    for start in starts:
        end = min(start + step, n_rows)
        while start < end:
            stop = min(start + piece, end)
            try:
                run(start, stop)
            except cupy.cuda.memory.OutOfMemoryError:
                if stop - start == 1:
                    raise
                piece = (stop - start) // 2
            else:
                effort.report(stop - start)
                start = stop


def _describe(table: Table, address: int, strides: tuple[int, ...], count: int) -> tuple[int, ...]:
    return (address, *strides, count, table.dtype.itemsize == 8, table.only_used_features)


def _run_from_host(
    loaded: LoadedProgram, channel: Channel, table: Table, output: Any, start: int, stop: int
) -> None:
    target = output[start:stop]
    result = cupy.cuda.alloc(target.nbytes)
    rows, strides = channel.upload(table, start, stop)
    try:
        loaded.launch(
            _describe(table, rows.ptr, strides, stop - start), result.ptr, output.itemsize == 8
        )
    except cupy.cuda.memory.OutOfMemoryError:
        channel.stream.synchronize()  # the next attempt writes where this upload reads
        raise
    channel.download(result.ptr, target)


def _explain_in_place(program: Program, table: Table, output: Any, effort: Effort) -> None:
    """Runs on the GPU that holds the rows, in the order of the caller's current stream."""
    loaded = _load(program, output.device.id)
    most_rows = min(
        _MOST_RESIDENT_BYTES / (table.row_bytes + loaded.row_bytes),
        _MOST_WORK_IN_FLIGHT / program.work,
    )
    n_batches = -(-table.n_rows // max(1, int(most_rows)))
    step = _batch_rows(-(-table.n_rows // n_batches), most_rows, loaded, effort)

    def run(start: int, stop: int) -> None:
        rows = table.read(start, stop)
        described = _describe(table, rows.data.ptr, rows.strides, stop - start)
        loaded.launch(described, output[start:stop].data.ptr, output.itemsize == 8)
        # Waiting keeps Ctrl-C prompt, and lets the rows' owner reuse them once the call returns.
        cupy.cuda.get_current_stream().synchronize()

    _run_batches(run, iter(range(0, table.n_rows, step)), step, table.n_rows, effort)
