"""Reduces a finished block of values on the device that holds it."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skshap_gpu._common import Floats
from skshap_gpu._engines._reduction_jobs import TopJob, TotalsJob
from skshap_gpu._machine._native import cpu_module
from skshap_gpu._machine._resources import share_out

_CELLS_PER_TASK = 2**17
# A block's rows are cut into strips, each with its own totals, so that no two threads add to the
# same number. There are fewer strips if they would hold more than this many totals together.
_MOST_TOTALS = 3 * 2**20
_CPU_STRIPS, _GPU_THREADS = 16, 2**16


def find_top(block: Any, sign: int, top_values: NDArray[Any], n_threads: int) -> NDArray[np.int32]:
    """Fills ``top_values`` with each row's k top values, and returns their columns, as (rows, k).

    With a ``sign`` of 1 or -1, only values of that sign count. With 0, all are ranked by magnitude.
    """
    (n_rows, width), k = block.shape, top_values.shape[1]
    assert len(top_values) == n_rows
    assert top_values.dtype == block.dtype
    assert top_values.flags.c_contiguous
    assert block.flags.c_contiguous
    places = np.empty(top_values.shape, np.int32)
    job = TopJob(block, places, top_values, n_rows, width, k, block.itemsize == 8, sign)
    if not isinstance(block, np.ndarray):
        from skshap_gpu._engines._cuda._blocks import find_top_on_gpu

        find_top_on_gpu(job, n_threads)
        return places
    packed, step = job.on_host(), max(1, _CELLS_PER_TASK // max(1, width))
    native = cpu_module()
    share_out(range(0, n_rows, step), n_threads, lambda at: native.find_top(packed, at, at + step))
    return places


class Totals:
    """Adds up blocks of values, by column and by segment of the rows.

    It keeps three weighted sums in float64: of the values, their magnitudes and their squares.
    """

    def __init__(self, n_segments: int, width: int) -> None:
        self._shape = (n_segments, 3, width)
        self._by_strip: dict[bool, Any] = {}  # by whether the totals are on the host

    def add(
        self,
        block: Any,
        segments: NDArray[Any] | None,
        weights: NDArray[Any] | None,
        n_threads: int,
    ) -> None:
        on_host, (n_segments, _, width) = isinstance(block, np.ndarray), self._shape
        assert block.shape[1] == width
        assert block.flags.c_contiguous
        assert segments is None or (len(segments) == len(block) and segments.max() < n_segments)
        assert weights is None or (len(weights) == len(block) and weights.flags.c_contiguous)
        wanted = _CPU_STRIPS if on_host else _GPU_THREADS // width
        n_strips = max(1, min(wanted, _MOST_TOTALS // (3 * n_segments * width)))
        if on_host not in self._by_strip:
            # Unlike zeros_like, NumPy's zeros does not write to every page at once.
            shape = (n_strips, *self._shape)
            self._by_strip[on_host] = (np if on_host else sys.modules["cupy"]).zeros(shape)
        totals, is_double = self._by_strip[on_host], block.itemsize == 8
        job = TotalsJob(
            block, segments, weights, totals, len(block), width, n_segments, n_strips, is_double
        )
        if on_host:
            packed, native = job.on_host(), cpu_module()
            n_threads = min(n_threads, 1 + block.size // _CELLS_PER_TASK)
            share_out(range(n_strips), n_threads, lambda strip: native.add_totals(packed, strip))
        else:
            from skshap_gpu._engines._cuda._blocks import add_totals_on_gpu

            add_totals_on_gpu(job)

    def finish(self, segments: slice = slice(None)) -> Floats:
        """Returns the three sums of these segments, as (segments, 3, width)."""
        total = np.zeros((len(range(self._shape[0])[segments]), *self._shape[1:]))
        for on_host, totals in self._by_strip.items():
            some = totals[:, segments]
            total += some.sum(axis=0) if on_host else some.get().sum(axis=0)
        return total
