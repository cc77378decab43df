"""How a call may run, what an engine is, and the engine of the CPU."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from skshap_gpu._common import Floats, round_up
from skshap_gpu._engines._progress import progress_bar
from skshap_gpu._inputs._table import EncodedRows
from skshap_gpu._layout._program import Program, WalkMethod
from skshap_gpu._machine._native import cpu_module
from skshap_gpu._machine._resources import preparing_on, preparing_threads, share_out
from skshap_gpu._types import Verbose

# In a plan's units of work, each a nanosecond or more. The most sets how soon Ctrl-C is heard.
_MOST_BATCH_WORK = 3e7
_LEAST_THREAD_WORK = 3e4
_MOST_BATCH_BYTES = 2**21


@dataclass(slots=True)  # freezing would add a twentieth to the time for one row
class Runtime:
    """How one call may use the machine, which changes its time and not its values."""

    device: Any
    n_threads: int
    most_rows: int | None = None  # in a batch
    verbose: Verbose = False
    advance: Callable[[float], object] | None = None  # hears of each finished batch
    started: Engine | None = None  # set by _devices.start, once there is work for an engine

    @property
    def engine(self) -> Engine:
        assert self.started is not None
        return self.started

    def preparing(self) -> AbstractContextManager[None]:
        """Lets whatever reads, checks or lays out a model in the block use this call's threads."""
        return preparing_on(self.n_threads)

    def report(self, rows: float) -> None:
        if self.advance is not None:
            self.advance(rows)

    def shared_among(self, n_passes: float) -> Runtime:
        """Returns the runtime for one of several passes over the same rows."""
        return replace(self, advance=lambda rows: self.report(rows / n_passes))

    @contextmanager
    def with_progress(self, n_rows: int) -> Iterator[Runtime]:
        """Yields a runtime whose calls all advance one bar, if this one is verbose."""
        if not self.verbose:
            yield self
            return
        with progress_bar(n_rows, waits=self.verbose == "auto") as advance:
            yield replace(self, verbose=False, advance=advance)


def on_the_cpu() -> Runtime:
    """Returns a runtime for the work of preparing, which has to be the same on every machine."""
    return Runtime("cpu", preparing_threads(), started=CpuEngine())


class Engine(Protocol):
    """Runs programs on one kind of device."""

    @property
    def reads_gpu_memory(self) -> bool: ...

    @property
    def scratch_bytes(self) -> int:
        """The most that a temporary block should take."""

    def scratch(
        self, shape: tuple[int, int], dtype: np.dtype[Any], on_gpu: bool
    ) -> AbstractContextManager[Any]:
        """Yields a temporary block, where this engine makes values. ``on_gpu`` says whether the
        user's table is on a GPU."""

    def workspace(self, block: Any) -> AbstractContextManager[ModuleType]:
        """Yields the array module for temporary arrays that several programs read or add to, with
        its device made current."""

    def fill(
        self,
        output: Any,
        program: Program,
        encoded: EncodedRows,
        runtime: Runtime,
        weights: Any = None,
    ) -> None:
        """``output`` is a C-ordered (rows, columns) array, on a GPU if ``encoded`` is.

        With float64 ``weights``, each row's values times its weight are added to the output. All
        three must then be on one device.
        """


class CpuEngine:
    """Runs a program on SIMD lanes, with batches of rows shared among threads."""

    reads_gpu_memory = False
    scratch_bytes = 2**25

    def scratch(
        self, shape: tuple[int, int], dtype: np.dtype[Any], on_gpu: bool
    ) -> AbstractContextManager[Any]:
        return nullcontext(np.empty(shape, dtype))

    def workspace(self, block: Any) -> AbstractContextManager[ModuleType]:
        return nullcontext(np)

    def fill(
        self,
        output: Any,
        program: Program,
        encoded: EncodedRows,
        runtime: Runtime,
        weights: Any = None,
    ) -> None:
        if not isinstance(output, np.ndarray):  # the result of a table that is on a GPU
            assert weights is None
            on_host = np.empty(output.shape, output.dtype)
            self.fill(on_host, program, encoded, runtime)
            output.set(on_host)
            return
        self.fill_rows(range(len(output)), output, program, encoded, runtime, weights)

    def fill_rows(
        self,
        wanted: range,
        output: NDArray[Any],
        program: Program,
        encoded: EncodedRows,
        runtime: Runtime,
        weights: Floats | None,
        is_piece: bool = False,
    ) -> None:
        """Does what ``fill`` does for the ``wanted`` rows alone.

        A piece is short, and runs while another thread starts a GPU. It is not cut into batches,
        since each of those would have to wait for that thread to give up the GIL.
        """
        native, n_rows = cpu_module(), len(wanted)
        n_threads, step = _divide(program, n_rows, encoded.row_bytes, runtime)
        if is_piece:
            step = runtime.most_rows or n_rows
        # Where there are fewer batches than threads, native code shares out each batch in turn.
        n_workers = n_threads if n_rows >= step * n_threads else 1
        batch_threads = n_threads // n_workers
        packed, only_used = program.on_host, encoded.only_used_features

        def work(start: int) -> None:
            stop = min(start + step, wanted.stop)
            rows, block = encoded.read(start, stop), output[start:stop]
            if weights is None and program.methods[-1].orders_rows:
                order, ordered = np.empty(len(rows), np.uint32), np.empty_like(block)
                native.order_rows(packed, rows, only_used, order)
                native.explain_rows(packed, rows[order], only_used, ordered, None, batch_threads)
                block[order] = ordered
            else:
                some_weights = None if weights is None else weights[start:stop]
                native.explain_rows(packed, rows, only_used, block, some_weights, batch_threads)
            runtime.report(stop - start)

        share_out(wanted[::step], n_workers, work)


def cpu_work(program: Program, n_rows: int) -> float:
    """Returns the work for this many rows. A walk takes as long for one row as for a whole tile."""
    is_walked = isinstance(program.methods[-1], WalkMethod)
    return program.work * (round_up(n_rows, cpu_module().TILE_ROWS) if is_walked else n_rows)


def _divide(program: Program, n_rows: int, row_bytes: float, runtime: Runtime) -> tuple[int, int]:
    """Returns the number of threads, and of rows in a batch."""
    work, most_rows = cpu_work(program, n_rows), runtime.most_rows or max(1, n_rows)
    n_threads = max(1, min(runtime.n_threads, int(work / _LEAST_THREAD_WORK)))
    if work <= n_threads * _MOST_BATCH_WORK and n_rows * row_bytes <= _MOST_BATCH_BYTES:
        return n_threads, most_rows
    step = min(
        _MOST_BATCH_WORK / program.work,
        _MOST_BATCH_BYTES / row_bytes,
        # Several batches for each thread even out their finishing times.
        n_rows / (8 * n_threads) if n_threads > 1 else n_rows,
    )
    multiple = cpu_module().TILE_ROWS
    if least_rows := program.methods[-1].least_rows:
        multiple = min(least_rows, -(-n_rows // n_threads))
    return n_threads, min(round_up(max(1, int(step)), multiple), most_rows)
