"""Each column's mean and mean size, over all rows or by segment."""

from __future__ import annotations

from typing import Any

from skshap_gpu._engines._engine import RunOptions
from skshap_gpu._engines._reductions import Totals
from skshap_gpu._forest import Floats
from skshap_gpu._inputs import Table
from skshap_gpu._inputs._segments import Segments, find_segments
from skshap_gpu._results._result import Result


class Summary(Result):
    def __init__(self, table: Table, n_columns: int, by: Any = None) -> None:
        super().__init__(table, n_columns)
        self.segments: Segments = find_segments(by, table.n_rows)
        self._totals = Totals(len(self.segments.counts), n_columns)

    def take(self, rows: slice, block: Any, options: RunOptions) -> None:
        of_row = self.segments.of_row
        self._totals.add(block, None if of_row is None else of_row[rows], options.n_threads)

    def means(self) -> tuple[Floats, Floats]:
        """Of the values and of their sizes, each as (segments, columns)."""
        means = self._totals.finish() / self.segments.counts[:, None, None]
        return means[:, 0], means[:, 1]
