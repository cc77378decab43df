"""What an engine is, and the one that runs the methods on SIMD lanes, with batches on threads."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any, Protocol

import numpy as np

from skshap_gpu._common import round_up
from skshap_gpu._inputs._table import EncodedRows
from skshap_gpu._layout._program import Program
from skshap_gpu._machine._native import cpu_module
from skshap_gpu._machine._resources import share_out

# In row-splits, each of which takes about a nanosecond. The most sets how soon Ctrl-C is heard.
_MOST_BATCH_WORK = 3e7
_LEAST_THREAD_WORK = 5e5
_MOST_BATCH_BYTES = 2**21


@dataclass(slots=True)  # freezing would add a twentieth to the time for one row
class RunOptions:
    """How a call may use the machine. Nothing here but the engine affects the result."""

    engine: Engine
    n_threads: int
    most_rows: int | None = None  # in a batch
    advance: Callable[[float], object] | None = None  # hears of each finished batch

    def report(self, rows: float) -> None:
        if self.advance is not None:
            self.advance(rows)

    def shared_among(self, n_passes: int) -> RunOptions:
        """Returns the options for one of several passes over the same rows."""
        return replace(self, advance=lambda rows: self.report(rows / n_passes))


class Engine(Protocol):
    reads_gpu_memory: bool
    scratch_bytes: int  # the most that a temporary block should take

    def scratch(
        self, shape: tuple[int, int], dtype: np.dtype[Any], on_gpu: bool
    ) -> AbstractContextManager[Any]:
        """Yields a temporary block, where this engine makes values. ``on_gpu`` is true of the
        table."""

    def workspace(self, block: Any) -> AbstractContextManager[ModuleType]:
        """Yields the array module for temporary arrays that several programs read or add to, with
        its device made current."""

    def fill(
        self,
        output: Any,
        program: Program,
        encoded: EncodedRows,
        options: RunOptions,
        weights: Any = None,
    ) -> None:
        """``output`` is a C-ordered (rows, columns) array, on a GPU if ``encoded`` is.

        With float64 ``weights``, each row's values times its weight are added to the output. All
        three must then be on one device.
        """


class CpuEngine:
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
        options: RunOptions,
        weights: Any = None,
    ) -> None:
        if not isinstance(output, np.ndarray):  # the result of a table that is on a GPU
            assert weights is None
            on_host = np.empty(output.shape, output.dtype)
            self.fill(on_host, program, encoded, options)
            output.set(on_host)
            return
        native, n_rows = cpu_module(), encoded.n_rows
        n_threads, step = (1, 1) if n_rows == 1 else _divide(program, encoded, options)
        packed, only_used = program.on_host, encoded.only_used_features

        def work(start: int) -> None:
            stop = min(start + step, n_rows)
            rows, block = encoded.read(start, stop), output[start:stop]
            if weights is None and program.methods[-1].orders_rows:
                order, ordered = np.empty(len(rows), np.uint32), np.empty_like(block)
                native.order_rows(packed, rows, only_used, order)
                native.explain_rows(packed, rows[order], only_used, ordered, None)
                block[order] = ordered
            else:
                some_weights = None if weights is None else weights[start:stop]
                native.explain_rows(packed, rows, only_used, block, some_weights)
            options.report(stop - start)

        share_out(range(0, n_rows, step), n_threads, work)


def _divide(program: Program, encoded: EncodedRows, options: RunOptions) -> tuple[int, int]:
    """Returns the number of threads, and of rows in a batch."""
    n_rows = encoded.n_rows
    n_threads = max(1, min(options.n_threads, int(n_rows * program.work / _LEAST_THREAD_WORK)))
    step = min(
        _MOST_BATCH_WORK / program.work,
        _MOST_BATCH_BYTES / encoded.row_bytes,
        # Several batches for each thread even out their finishing times.
        n_rows / (8 * n_threads) if n_threads > 1 else n_rows,
    )
    multiple = cpu_module().TILE_ROWS
    if least_rows := program.methods[-1].least_rows:
        multiple = min(least_rows, -(-n_rows // n_threads))
    return n_threads, min(round_up(max(1, int(step)), multiple), options.most_rows or n_rows)
