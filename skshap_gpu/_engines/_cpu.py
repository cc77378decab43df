"""The CPU engine: the walk on SIMD lanes, with batches shared among threads."""

from __future__ import annotations

import importlib
import importlib.util
import os
from functools import cache
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skshap_gpu._engines._engine import Effort, round_up
from skshap_gpu._engines._threads import share_out
from skshap_gpu._layout._program import Program
from skshap_gpu._table import Table

_OVERRIDE = "SKSHAP_GPU_INSTRUCTION_SET"

# In row-splits, each of which takes about a nanosecond. The most sets how soon Ctrl-C is heard.
_MOST_BATCH_WORK = 3e7
_LEAST_THREAD_WORK = 5e5
_MOST_BATCH_BYTES = 2**21


def _module_name(instruction_set: str) -> str:
    return f"skshap_gpu._engines._walk_{instruction_set}"


@cache
def instruction_sets() -> tuple[str, ...]:
    """Those that were built and that this processor has, best first."""
    optional = _load("scalar").wide_instruction_sets()
    return tuple(
        name
        for name in ("avx512", "avx2", "simd128", "scalar")
        if optional.get(name, True) and importlib.util.find_spec(_module_name(name))
    )


def instruction_set() -> str:
    name = os.environ.get(_OVERRIDE) or instruction_sets()[0]
    if name not in instruction_sets():
        raise ValueError(
            f"{_OVERRIDE} is {name!r}, but this machine runs {', '.join(instruction_sets())}. "
            "Set it to one of those, or unset it."
        )
    return name


@cache
def _load(name: str) -> ModuleType:
    try:
        return importlib.import_module(_module_name(name))
    except ModuleNotFoundError as error:
        raise ImportError(
            "The compiled CPU engine of skshap_gpu is missing. If Python is importing the package "
            "from a source checkout, run `pip install -e .` there or start Python elsewhere."
        ) from error


class CpuEngine:
    reads_gpu_memory = False

    def explain(self, program: Program, table: Table, output: Any, effort: Effort) -> None:
        native, n_rows = _load(instruction_set()), table.n_rows
        n_threads = max(1, min(effort.n_threads, int(n_rows * program.work / _LEAST_THREAD_WORK)))
        step = min(
            _MOST_BATCH_WORK / program.work,
            _MOST_BATCH_BYTES / table.row_bytes,
            # Several batches for each thread even out their finishing times.
            n_rows / (8 * n_threads) if n_threads > 1 else n_rows,
        )
        step = min(round_up(max(1, int(step)), native.TILE_ROWS), effort.most_rows or n_rows)

        def work(start: int) -> None:
            stop = min(start + step, n_rows)
            rows = table.read(start, stop)
            native.explain(program.on_host, rows, table.only_used_features, output[start:stop])
            effort.report(stop - start)

        starts = range(0, n_rows, step)
        share_out(starts, min(n_threads, len(starts)), work)


def summarize(
    program: Program, background: NDArray[Any], rows_apart: bool, n_threads: int
) -> list[NDArray[np.uint32]]:
    """Fills in a background program's leaves and tables, and returns each chunk's groups."""
    native, chunks = _load(instruction_set()), range(program.numbers["n_chunks"])
    groups = {}

    def work(chunk: int) -> None:
        found = native.summarize(program.on_host, background, chunk, rows_apart)
        groups[chunk] = np.frombuffer(found, np.uint32)

    share_out(chunks, min(n_threads, len(chunks)), work)
    return [groups[chunk] for chunk in chunks]
