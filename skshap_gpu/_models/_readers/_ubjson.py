"""The part of Universal Binary JSON that XGBoost writes. csrc/host/ubjson.h does the reading."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from skshap_gpu._common import Indices
from skshap_gpu._machine._native import host_module

Document = dict[str, Any]

_FORMATS = {"i": ">b", "U": ">B", "I": ">h", "l": ">i", "L": ">q", "d": ">f", "D": ">d"}
_DTYPES = {ord(marker): np.dtype(code) for marker, code in _FORMATS.items()}


class Joined(NamedTuple):
    """The arrays that a list of objects has under one key, end to end, with each one's length."""

    values: NDArray[Any]
    lengths: Indices


def loads(data: bytes | bytearray, table_key: str | None = None) -> Any:
    """Returns the parsed document, or raises ``ValueError`` if the data is not valid.

    A list of objects under ``table_key`` becomes one object, whose values are ``Joined`` arrays.
    """
    return host_module().read_ubjson(data, _make_array, table_key)


def _make_array(marker: int, numbers: bytes, lengths: bytes | None = None) -> Any:
    values = np.frombuffer(numbers, _DTYPES[marker])
    return values if lengths is None else Joined(values, np.frombuffer(lengths, np.int64))
