"""Replaces numbers by their ranks among the values that a model tests them against.

A forest's categorical split looks at the integer part of a number, so it cannot tell 1.5 from 1.
With ranks in place of the numbers, such a split can test any number for equality.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skshap_gpu._common import Indices
from skshap_gpu._inputs._table import EncodedRows


def ranks_of(values: Any, tested: Sequence[float], xp: ModuleType = np) -> Any:
    """Returns 2i + 1 for a value equal to ``tested[i]``, and the even numbers for those between."""
    known, values = xp.asarray(tested, np.float64), values.astype(np.float64)
    ranks = xp.searchsorted(known, values, "left") + xp.searchsorted(known, values, "right")
    return xp.where(xp.isnan(values), np.nan, ranks)


def value_of_each_rank(tested: Sequence[float], in_float32: bool) -> NDArray[np.float64]:
    """Returns a value for each rank, in rising order.

    Where no float lies between two tested values, the rank between them repeats the lower one.
    """
    known: NDArray[Any] = np.asarray(tested, np.float32 if in_float32 else np.float64)
    with np.errstate(all="ignore"):
        below, above = np.nextafter(known, -np.inf), np.nextafter(known[-1:], np.inf)
    return np.append(np.column_stack([below, known]), above).astype(np.float64)


class RankedRows(EncodedRows):
    """Wraps rows to give ranks in the columns that have tested values, block by block."""

    def __init__(
        self,
        rows: EncodedRows,
        tested: Mapping[int, Sequence[float]],
        used: Indices,
        in_float32: bool,
    ) -> None:
        self.n_rows, self.width, self.dtype = rows.n_rows, rows.width, rows.dtype
        self.only_used_features, self.order, self.xp = rows.only_used_features, rows.order, rows.xp
        features = used if rows.only_used_features else np.arange(rows.width)
        places = np.flatnonzero(np.isin(features, list(tested)))
        self._tested = {place: tested[features[place]] for place in places.tolist()}
        self._rows, self._compared_as = rows, np.float32 if in_float32 else np.float64

    def read(self, start: int, stop: int) -> Any:
        block = self._rows.read(start, stop).copy(order="K")
        for place, tested in self._tested.items():
            with np.errstate(over="ignore"):
                values = block[:, place].astype(self._compared_as)
            block[:, place] = ranks_of(values, tested, self.xp)
        return block
