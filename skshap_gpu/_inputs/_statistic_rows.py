"""A table's rows, followed by CatBoost's statistics of them."""

from __future__ import annotations

from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skshap_gpu._forest import Indices, InputRules
from skshap_gpu._inputs._column_rows import ColumnRows, LazyColumn
from skshap_gpu._inputs._encoded import EncodedRows
from skshap_gpu._inputs._frames import FrameTable
from skshap_gpu._inputs._label_hash import label_hash
from skshap_gpu._inputs._statistics import Statistics
from skshap_gpu._inputs._table import FLOAT32, FLOAT64, Table
from skshap_gpu._machine._copier import Copier


class RowsWithStatistics(EncodedRows):
    """The ``used`` columns of a table on the host, and then every statistic."""

    order, dtype = "F", FLOAT32

    def __init__(
        self, statistics: Statistics, table: Table, rules: InputRules, used: Indices
    ) -> None:
        columns = np.union1d(used, statistics.element_column)
        self._statistics, self._plain = statistics, table.encode(rules, columns)
        self.n_rows, self.width = table.n_rows, len(used) + len(statistics)
        self._used, self._compared = (
            columns.searchsorted(wanted) if self._plain.only_used_features else wanted
            for wanted in (used, statistics.compared_columns)
        )
        hashes = [_hashes(table, column, rules) for column in statistics.hashed_columns.tolist()]
        self._hashes = ColumnRows(hashes, [], table.n_rows, FLOAT64)

    def read(self, start: int, stop: int) -> Any:
        block = np.empty((self.width, stop - start), self.dtype)
        self.write(start, stop, block, Copier())
        return block.T

    def write(self, start: int, stop: int, target: NDArray[Any], copier: Copier) -> None:
        plain = np.empty((stop - start, self._plain.width), self._plain.dtype, self._plain.order)
        self._plain.write(start, stop, plain if self._plain.order == "C" else plain.T, copier)
        n_used, n_hashed = len(self._used), self._hashes.width
        inputs = np.empty((n_hashed + len(self._compared), stop - start))
        self._hashes.write(start, stop, inputs[:n_hashed], copier)
        inputs[n_hashed:] = plain.T[self._compared]
        with np.errstate(over="ignore"):  # to CatBoost too, what is beyond float32 is infinite
            target[:n_used] = plain.T[self._used]
        self._statistics.fill(target[n_used:], inputs, copier)


def signed_hashes(labels: list[Any], what: str) -> Indices:
    hashes = list(map(label_hash, labels))
    if None in hashes:
        odd = labels[hashes.index(None)]
        found = "has gaps" if odd is None or odd != odd else f"holds {odd!r}"
        raise ValueError(
            f"{what} {found}, but CatBoost takes only text and integers in a categorical column. "
            "Pass the labels used in training."
        )
    return np.array(hashes, np.uint32).view(np.int32).astype(np.int64)


def _hashes(table: Table, column: int, rules: InputRules) -> NDArray[Any] | LazyColumn:
    if isinstance(table, FrameTable):
        return table.converted(column, rules, _frame_hashes)
    distinct, codes = np.unique(table.values(column), return_inverse=True)
    return signed_hashes(distinct.tolist(), table.describe(column))[codes]


def _frame_hashes(table: FrameTable, column: int, _: InputRules) -> Indices:
    coded = table.coded_labels(column)
    is_present = np.zeros(len(coded.labels) + 1, bool)
    is_present[coded.codes] = True
    labels, hashes = [*coded.labels, None], np.zeros(len(is_present), np.int64)
    hashes[is_present] = signed_hashes([*compress(labels, is_present)], table.describe(column))
    return hashes[coded.codes]
