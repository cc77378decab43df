"""Checksums of a pickled state, so that a damaged number is an error and not another answer.

They cover arrays and Python's plain values. Other libraries' objects, such as the user's model, are
left out, since their contents may change with their library's version.
"""

from __future__ import annotations

import struct
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from skshap_gpu._explain._state import State, damaged

_KEY = "_checksums"


def with_checksums(state: State, keys: Iterable[str]) -> State:
    """Adds checksums of these ``keys`` alone, so that a subclass is free to change other keys."""
    return state | {_KEY: {key: _checksum(state[key]) for key in keys if key in state}}


def without_checksums(state: State, owner: str) -> State:
    """Raises if the state has changed. Pickles of release 0.3.0 and earlier have no checksums."""
    rest = dict(state)
    for key, checksum in rest.pop(_KEY, {}).items():
        if key not in rest or _checksum(rest[key]) != checksum:
            raise damaged(owner, f"Its {key!r} does not match its checksum.")
    return rest


def _checksum(value: Any) -> int:
    total = 0
    for piece in _pieces(value):
        total = zlib.crc32(piece, total)
    return total


def _pieces(value: Any) -> Iterator[Any]:
    """Yields the same bytes on every platform, and with every version of Python and NumPy."""
    kind = type(value)
    if kind is dict:
        yield from _pieces(list(value.items()))
    elif kind in (list, tuple):
        for item in value:
            yield from _pieces(item)
    elif kind in (set, frozenset):
        yield from _pieces(sorted(map(_checksum, value)))
    elif kind in (np.ndarray, np.memmap) or isinstance(value, np.number | np.bool_):
        array = np.asarray(value)
        if array.dtype.kind in "biuf" and array.itemsize <= 8:
            yield f"{array.dtype.kind}{array.shape}".encode()
            yield np.ascontiguousarray(array, array.dtype.newbyteorder("<")).ravel().view(np.uint8)
        elif array.dtype.kind in "OU":
            yield from _pieces(array.ravel().tolist())
    elif kind is float:
        yield struct.pack("<d", value)
    elif kind in (str, int, bool, bytes, type(None)):
        yield f"{value!a};".encode()
