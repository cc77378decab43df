"""Every value of the columns that a model can credit, as a CSR matrix."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import sparse
from sklearn import get_config

from skshap_gpu._engines._engine import RunOptions
from skshap_gpu._inputs import Table
from skshap_gpu._layout._columns import Columns
from skshap_gpu._machine._copier import Copier
from skshap_gpu._results._dense import Dense, allocate

_REMEDY = "Pass fewer rows at a time, or use top_features or summarize."


class Sparse(Dense):
    """Every row stores the same columns, so the dense values of those are the matrix's data."""

    remedy = _REMEDY

    def __init__(self, table: Table, columns: Columns) -> None:
        super().__init__(table, columns.count)
        self._width = columns.n_outputs * columns.whole_width
        dtype = np.dtype(np.int32 if max(self.values.size, self._width) < 2**31 else np.int64)
        self._indices = allocate(table.n_rows, columns.count, dtype, np, _REMEDY)
        self._stored = columns.places_in_whole().astype(dtype)

    def take(self, rows: slice, block: Any, options: RunOptions) -> None:
        indices = self._indices[rows].view(np.uint8)
        with Copier(options.n_threads, indices.nbytes, indices) as copier:
            stored = np.broadcast_to(self._stored.view(np.uint8), indices.shape)
            copier.concatenate([stored], indices)

    def matrix(self) -> Any:
        n_rows = len(self.values)
        starts = np.arange(n_rows + 1, dtype=self._indices.dtype) * self.n_columns
        is_array = get_config().get("sparse_interface") == "sparray"
        return (sparse.csr_array if is_array else sparse.csr_matrix)(
            (self.values.ravel(), self._indices.ravel(), starts), (n_rows, self._width)
        )
