"""Rows of numbers, as the engines read them a batch at a time."""

from __future__ import annotations

from abc import ABC, abstractmethod
from types import ModuleType
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from skshap_gpu._forest import Indices
from skshap_gpu._machine._copier import Copier


class EncodedRows(ABC):
    """Floats, with NaN for gaps and codes for labels. Safe to read from several threads."""

    n_rows: int
    width: int
    dtype: np.dtype[Any]  # float32 or float64
    only_used_features: bool = True  # otherwise all of the model's features
    order: Literal["C", "F"] = "C"  # in which the values are quickest to copy
    xp: ModuleType = np  # CuPy for rows that are on a GPU

    @property
    def row_bytes(self) -> int:
        return self.width * self.dtype.itemsize

    @abstractmethod
    def read(self, start: int, stop: int) -> Any:
        """These rows, without a copy if possible. The caller must not change them."""

    def used_values(self, used: Indices) -> Any:
        """Every row, with the ``used`` features alone."""
        block = self.read(0, self.n_rows)
        return block if self.only_used_features else block[:, used]

    def write(self, start: int, stop: int, target: NDArray[Any], copier: Copier) -> None:
        """Copies these rows to ``target``, which is transposed if ``order`` is "F"."""
        block = self.read(start, stop)
        copier.concatenate([block if self.order == "C" else block.T], target)
