"""Each row's largest values, with their names."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skshap_gpu._basics._options import is_integer
from skshap_gpu._engines._engine import RunOptions
from skshap_gpu._engines._reductions import find_top
from skshap_gpu._forest import Indices
from skshap_gpu._inputs import Table
from skshap_gpu._machine._memory import lacks_memory
from skshap_gpu._results._result import Result

_SIGNS = {"abs": 0, "positive": 1, "negative": -1}


def check_ranking(k: Any, direction: Any) -> None:
    if not is_integer(k) or k < 1:
        raise ValueError(f"k must be a positive integer; got {k!r}.")
    if not isinstance(direction, str) or direction not in _SIGNS:
        raise ValueError(f'direction must be "abs", "positive" or "negative"; got {direction!r}.')


class TopFeatures(Result):
    """``names`` and ``values`` are (rows, outputs, k), on the host."""

    def __init__(
        self,
        table: Table,
        n_outputs: int,
        column_names: list[str],
        k: int,
        direction: str,
        excluded: Indices,
    ) -> None:
        super().__init__(table, n_outputs * len(column_names))
        self._labels = np.array([*column_names, None], object)
        self._sign, self._excluded = _SIGNS[direction], excluded
        if shortage := lacks_memory(table.n_rows * n_outputs * int(k) * (8 + self.dtype.itemsize)):
            raise MemoryError(
                f"The top {k:,} of {table.n_rows:,} rows do not fit, as {shortage}. Ask for a "
                "smaller k, or pass fewer rows at a time."
            )
        self.values = np.empty((table.n_rows, n_outputs, k), self.dtype)

    @cached_property
    def names(self) -> NDArray[np.object_]:
        return np.empty(self.values.shape, object)

    def take(self, rows: slice, block: Any, options: RunOptions) -> None:
        by_output, k = block.reshape(-1, len(self._labels) - 1), self.values.shape[2]
        if len(self._excluded):
            by_output[:, self._excluded] = np.nan  # which is never chosen
        top = self.values[rows].reshape(-1, k)
        places = find_top(by_output, self._sign, top, options.n_threads)
        if len(block) == len(self.values):  # which saves filling the names with None first
            self.names = self._labels.take(places, mode="wrap").reshape(self.values.shape)
        else:
            self._labels.take(places, out=self.names[rows].reshape(-1, k), mode="wrap")
