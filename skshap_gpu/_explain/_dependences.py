"""Counts rows into the partial dependences of csrc/dependences, and evaluates those."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from skshap_gpu._common import Floats, cut
from skshap_gpu._inputs._table import EncodedRows
from skshap_gpu._layout._background import Background
from skshap_gpu._layout._columns import Columns
from skshap_gpu._layout._dependences import lay_out_dependences
from skshap_gpu._layout._splits import Splits
from skshap_gpu._machine._native import constant, cpu_module
from skshap_gpu._machine._resources import map_on_threads, preparing_threads, share_out

_Task = TypeVar("_Task")
_Answer = TypeVar("_Answer")

_TASKS_PER_WAVE = 4  # for each thread, which evens out their finishing times
# Ctrl-C goes unheard while a run of trees with this many terms counts this many rows.
_COUNTED_ROWS, _COUNTED_TERMS = 2**14, 2**17
_RUNS_PER_THREAD = 4  # which evens out the threads' finishing times
# A pair's table has a line for each distinct key of a block's rows. So if a column has more keys
# than this, a block gets only this many rows.
_MOST_LINES = 1024
# A run of trees is evaluated into a block of its own, which its terms have to repay.
_EVALUATED_TERMS, _TERMS_PER_SUM = 2**18, 16


class ForestDependences:
    """One forest's partial dependences on each group of features, and on some pairs of groups.

    All the rows are first counted, as the background. Threads may then evaluate any rows.
    """

    def __init__(self, splits: Splits, columns: Columns) -> None:
        self._splits, self._layout = splits, lay_out_dependences(splits, columns)
        self._packed = self._layout.on_host()
        self._work = splits.trees["total_features"].astype(np.float64)
        limit = max(_EVALUATED_TERMS, _TERMS_PER_SUM * columns.count)
        self._evaluated_runs = cut(self._work, limit) or [range(0)]

    @property
    def most_rows(self) -> int:
        """How many rows a block should have at most."""
        has_few_keys = self._splits.keys.columns["n_thresholds"].max(initial=0) < _MOST_LINES
        return constant("kMostDependenceRows") if has_few_keys else _MOST_LINES

    def count(self, rows: EncodedRows, weight: float, weights: Floats | None) -> None:
        """Adds rows to the background. A row weighs ``weight``, times any entry in ``weights``.

        Each tree takes the rows in order, so its sums do not depend on the number of threads.
        """
        n_threads, work = preparing_threads(), self._work
        runs = cut(work, min(_COUNTED_TERMS, work.sum() / (_RUNS_PER_THREAD * n_threads)))
        parts = in_parts(rows.n_rows, _COUNTED_ROWS)
        all_keys = map_on_threads(partial(self._keys, rows), parts, n_threads)
        for part, keys in zip(parts, all_keys, strict=True):
            own = None if weights is None else weights[part.start : part.stop]
            share_out(runs, n_threads, partial(self._count, keys, len(part), weight, own))

    def blocks(self, rows: EncodedRows, part: range, n_threads: int) -> Iterator[Floats]:
        """Yields blocks that add up to some rows' DependenceSums, of csrc/dependences/sums.h.

        Each block is for a run of trees, and the runs do not depend on the number of threads.
        """
        keys, layout = self._keys(rows, part), self._layout
        size = (1 + 2 * layout.n_groups + layout.n_pairs) * len(part) + layout.n_pairs

        def evaluate(trees: range) -> Floats:
            block = np.zeros((layout.n_outputs, size))
            cpu_module().add_dependences(
                self._packed, trees.start, trees.stop, keys, len(part), block
            )
            return block

        return map_in_waves(evaluate, self._evaluated_runs, n_threads)

    def _count(
        self,
        keys: NDArray[np.uint32],
        n_rows: int,
        weight: float,
        weights: Floats | None,
        trees: range,
    ) -> None:
        cpu_module().count_dependences(
            self._packed, trees.start, trees.stop, keys, n_rows, weight, weights
        )

    def _keys(self, rows: EncodedRows, part: range) -> NDArray[np.uint32]:
        values, keys = rows.read(part.start, part.stop), self._splits.keys
        if not rows.only_used_features:
            values = values[:, keys.forest.used_features]
        return Background(values, 1).keys(keys.encoding)


def map_in_waves(
    work: Callable[[_Task], _Answer], tasks: Sequence[_Task], n_threads: int
) -> Iterator[_Answer]:
    """Yields what ``map_on_threads`` would return, but holds only a few answers for each thread."""
    step = _TASKS_PER_WAVE * n_threads if n_threads > 1 else 1
    for start in range(0, len(tasks), step):
        yield from map_on_threads(work, tasks[start : start + step], n_threads)


def in_parts(n_rows: int, step: int) -> list[range]:
    return [range(start, min(start + step, n_rows)) for start in range(0, n_rows, step)]
