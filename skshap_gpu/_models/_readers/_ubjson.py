"""The part of Universal Binary JSON that XGBoost writes. csrc/host/ubjson.h does the reading."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skshap_gpu._common import Indices, starts_of
from skshap_gpu._machine._native import host_module
from skshap_gpu._machine._resources import preparing_threads

Document = dict[str, Any]

_FORMATS = {"i": ">b", "U": ">B", "I": ">h", "l": ">i", "L": ">q", "d": ">f", "D": ">d"}
_DTYPES = {ord(marker): np.dtype(code) for marker, code in _FORMATS.items()}


@dataclass(frozen=True)
class Column:
    """The arrays that a list of objects has under one key. They are copied when they are read."""

    data: bytes | bytearray
    dtype: np.dtype[Any]
    places: Indices  # in the data
    lengths: Indices

    def join(self, count: int) -> NDArray[Any]:
        """Returns the first ``count`` arrays, end to end."""
        starts = starts_of(self.lengths[:count])
        numbers = np.empty(starts[-1], self.dtype.newbyteorder("="))
        pieces = self.data, self.places[:count], starts, numbers.itemsize
        host_module().join_numbers(*pieces, numbers.view(np.uint8), preparing_threads())
        return numbers


def loads(data: bytes | bytearray, table_key: str | None = None) -> Any:
    """Returns the parsed document, or raises ``ValueError`` if the data is not valid.

    A list of objects under ``table_key`` becomes one object, with a ``Column`` for their arrays.
    """

    def make_array(marker: int, numbers: bytes, lengths: bytes | None = None) -> Any:
        if lengths is None:
            return np.frombuffer(numbers, _DTYPES[marker])
        places = np.frombuffer(numbers, np.int64)
        return Column(data, _DTYPES[marker], places, np.frombuffer(lengths, np.int64))

    return host_module().read_ubjson(data, make_array, table_key)
