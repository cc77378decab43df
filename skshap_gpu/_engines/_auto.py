"""The engine of ``device="auto"``, which gives each job to the device that will finish it sooner.

Both devices give the same bits, so the choice changes nothing but the time. A GPU is started, and
its kernels are compiled, only once the time that the CPU loses would have paid for that. The CPU
goes on working meanwhile.
"""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from skshap_gpu._common import Floats
from skshap_gpu._engines._engine import CpuEngine, Engine, Runtime, cpu_work
from skshap_gpu._engines._timings import Timings
from skshap_gpu._inputs._table import EncodedRows
from skshap_gpu._layout._program import Program
from skshap_gpu._machine._native import cpu_module

# The seconds that a GPU has to promise to save, before it is started and before it compiles.
_START_SECONDS, _COMPILE_SECONDS = 0.35, 0.02
_LEAST_GPU_WORK = 5e4  # which one thread finishes before a GPU could begin
_PIECE_SECONDS = 0.02  # how often a CPU that waits for the GPU looks whether that is ready
# A smaller block of values stays on the host, even where a GPU may fill it.
_LEAST_GPU_BLOCK_BYTES = 2**18


class GpuEngine(Engine, Protocol):
    """An engine that has to get ready for each program."""

    def seconds_to_load(self, program: Program, n_rows: int) -> float | None:
        """Returns how long uploading the program would take, or None if it needs compiling."""

    def start_compiling(self, program: Program, n_rows: int) -> None:
        """Starts on the kernels that a job of this size needs, and does not wait for them."""


class Starter:
    """Starts a process's GPU on another thread, once enough time has been lost without it."""

    def __init__(self, start: Callable[[], Any], has_started: Callable[[], bool]) -> None:
        """``start`` returns the engine of the thread's current GPU, or a CPU's if there is none."""
        self.start, self._has_started = start, has_started
        self._lost = 0.0
        self._starting: list[Future[Any]] = []

    def running(self) -> GpuEngine | None:
        """Returns the GPU's engine if that needs no more starting."""
        if not self._has_started() or self.is_starting:
            return None
        return None if isinstance(engine := self.start(), CpuEngine) else engine

    @property
    def is_starting(self) -> bool:
        return not all(future.done() for future in self._starting)

    def lose(self, seconds: float) -> None:
        """Hears that a job is about to take this much longer than it would on a GPU."""
        self._lost += seconds
        if self._lost < _START_SECONDS or self.is_starting:
            return
        self._lost = 0  # a GPU that fails to start has to be earned again
        if "cupy" in sys.modules:  # so the user may have made another GPU this thread's current one
            self.start()
            return
        thread = ThreadPoolExecutor(1, "skshap_gpu-starter")
        self._starting = [thread.submit(self.start)]
        thread.shutdown(wait=False)

    def finish(self) -> None:
        wait(self._starting)


@dataclass(slots=True)
class _Job:
    """One run of a program. The CPU takes rows from the end, and a GPU all those that are left."""

    output: NDArray[Any]
    program: Program
    encoded: EncodedRows
    runtime: Runtime
    weights: Floats | None
    timings: Timings
    n_left: int

    def take_last_rows(self, cpu: CpuEngine, most: int | None = None) -> None:
        """Takes a piece of at most ``most`` rows, or else all that are left."""
        if rows := range(max(0, self.n_left - (most or self.n_left)), self.n_left):
            start, job = time.perf_counter(), (self.output, self.program, self.encoded)
            cpu.fill_rows(rows, *job, self.runtime, self.weights, is_piece=most is not None)
            self.timings.note(len(rows), self.runtime, False, time.perf_counter() - start)
            self.n_left = rows.start

    def finish_on(self, gpu: GpuEngine, is_loaded: bool) -> None:
        """Leaves the rows as they are if the GPU has no room for them."""
        start, left = time.perf_counter(), slice(self.n_left)
        weights = None if self.weights is None else self.weights[left]
        try:
            gpu.fill(self.output[left], self.program, self.encoded, self.runtime, weights)
        except MemoryError:
            self.timings.lost = -_START_SECONDS  # which has to be lost before the next try
            return
        if is_loaded:
            self.timings.note(self.n_left, self.runtime, True, time.perf_counter() - start)
        self.n_left = 0


class AutoEngine:
    """The ``Engine`` that chooses between the CPU and a GPU for each run of a program."""

    def __init__(self, starter: Starter) -> None:
        self._starter, self._cpu = starter, CpuEngine()
        if hasattr(os, "register_at_fork"):  # a child could not finish importing CuPy
            os.register_at_fork(before=starter.finish)

    @property
    def reads_gpu_memory(self) -> bool:
        """Only a table that is on a GPU asks this, and such a table stays there."""
        return self._starter.start().reads_gpu_memory

    @property
    def scratch_bytes(self) -> int:
        return (self._starter.running() or self._cpu).scratch_bytes

    def scratch(
        self, shape: tuple[int, int], dtype: np.dtype[Any], on_gpu: bool
    ) -> AbstractContextManager[Any]:
        n_bytes = shape[0] * shape[1] * dtype.itemsize
        return self._holder(n_bytes, on_gpu).scratch(shape, dtype, on_gpu)

    def workspace(self, block: Any) -> AbstractContextManager[ModuleType]:
        return self._holder(block.nbytes, not isinstance(block, np.ndarray)).workspace(block)

    def fill(
        self,
        output: Any,
        program: Program,
        encoded: EncodedRows,
        runtime: Runtime,
        weights: Any = None,
    ) -> None:
        if encoded.xp is not np or not isinstance(output, np.ndarray):
            self._starter.start().fill(output, program, encoded, runtime, weights)
            return
        if cpu_work(program, len(output)) < _LEAST_GPU_WORK:
            self._cpu.fill(output, program, encoded, runtime, weights)
            return
        timings, gpu = Timings.of(program), self._starter.running()
        on_cpu, on_gpu = timings.estimate(program, encoded.row_bytes, output, runtime, bool(gpu))
        job = _Job(output, program, encoded, runtime, weights, timings, n_left=len(output))
        if on_gpu < on_cpu:
            timings.lost += on_cpu - on_gpu
            if gpu is None:
                self._starter.lose(on_cpu - on_gpu)
            piece_rows = max(cpu_module().TILE_ROWS, int(job.n_left * _PIECE_SECONDS / on_cpu))
            while job.n_left and self._offer_to_gpu(job):
                job.take_last_rows(self._cpu, piece_rows)
        job.take_last_rows(self._cpu)

    def _offer_to_gpu(self, job: _Job) -> bool:
        """Has the GPU finish the job if it is ready and worth it. Returns whether it is getting
        ready, in which case the CPU should take only a piece before the next offer."""
        if (gpu := self._starter.running()) is None:
            return self._starter.is_starting
        seconds = gpu.seconds_to_load(job.program, job.n_left)
        if job.timings.lost <= (_COMPILE_SECONDS if seconds is None else seconds):
            return False
        if seconds is None:
            gpu.start_compiling(job.program, job.n_left)
            return True
        job.finish_on(gpu, is_loaded=not seconds)
        return False

    def _holder(self, n_bytes: int, is_on_gpu: bool) -> Engine:
        """Returns the engine on whose device a temporary array of this size should be."""
        if is_on_gpu:
            return self._starter.start()
        return (n_bytes >= _LEAST_GPU_BLOCK_BYTES and self._starter.running()) or self._cpu
