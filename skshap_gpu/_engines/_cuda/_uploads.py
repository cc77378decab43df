"""The two forms in which a batch of rows travels to a GPU: dense, and CSR as it is."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from skshap_gpu._basics._ragged import round_up
from skshap_gpu._inputs._encoded import EncodedRows
from skshap_gpu._inputs._sparse import SparseRows
from skshap_gpu._machine._copier import Copier

RowsRecord = tuple[Any, ...]  # the members of Rows in csrc/common/records.h


def upload_for(encoded: EncodedRows, rows: range) -> DenseUpload | SparseUpload:
    if isinstance(encoded, SparseRows):
        return SparseUpload(encoded, rows)
    return DenseUpload(encoded, rows)


def uploaded_row_bytes(encoded: EncodedRows) -> float:
    """On average."""
    if isinstance(encoded, SparseRows):
        return 4 + encoded.n_stored / encoded.n_rows * (4 + encoded.dtype.itemsize)
    return encoded.row_bytes


def dense_record(
    encoded: EncodedRows, address: int, strides: tuple[int, ...], n_rows: int
) -> RowsRecord:
    is_double = encoded.dtype.itemsize == 8
    return (address, *strides, n_rows, is_double, encoded.only_used_features, 0, 0, 0)


class DenseUpload:
    def __init__(self, encoded: EncodedRows, rows: range) -> None:
        self._encoded, self._rows, self.n_bytes = encoded, rows, len(rows) * encoded.row_bytes

    def write(self, stage: NDArray[np.uint8], address: int, copier: Copier) -> RowsRecord:
        """``address`` is where the kernels will find what is written to ``stage``."""
        encoded, rows, by_row = self._encoded, self._rows, self._encoded.order == "C"
        block = np.ndarray((len(rows), encoded.width)[:: 1 if by_row else -1], encoded.dtype, stage)
        encoded.write(rows.start, rows.stop, block, copier)
        return dense_record(encoded, address, (block if by_row else block.T).strides, len(rows))


class SparseUpload:
    def __init__(self, encoded: SparseRows, rows: range) -> None:
        self._encoded = encoded
        self._starts, self._columns, self._values = encoded.stored(rows.start, rows.stop)
        self._columns_at = round_up(len(self._values) * encoded.dtype.itemsize, 8)
        self._starts_at = self._columns_at + 4 * len(self._columns)
        self.n_bytes = self._starts_at + 4 * len(self._starts)

    def write(self, stage: NDArray[np.uint8], address: int, copier: Copier) -> RowsRecord:
        dtype, count = self._encoded.dtype, len(self._values)
        if count:
            copier.concatenate([self._values[None]], np.ndarray(count, dtype, stage))
            columns = np.ascontiguousarray(self._columns, np.int32)
            copier.copy(columns, np.ndarray(count, np.int32, stage, self._columns_at))
        # Only their differences matter, so they may wrap around.
        np.ndarray(len(self._starts), np.uint32, stage, self._starts_at)[:] = self._starts
        dense = (address, 0, dtype.itemsize, len(self._starts) - 1, dtype.itemsize == 8, False)
        return (*dense, address + self._starts_at, address + self._columns_at, self._encoded.absent)
