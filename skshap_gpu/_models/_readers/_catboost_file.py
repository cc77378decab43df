"""Reads CatBoost's binary format: FlatBuffers, with the schema in catboost/libs/model/flatbuffers.

CatBoost's JSON export is not used because it is far slower to write and to read, refuses infinite
borders, and sometimes gives the same name to different tables of statistics.
"""

from __future__ import annotations

import tempfile
from pathlib import Path
from struct import unpack_from
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skshap_gpu._models._readers._library import require

_MARK = b"CBM1"
# The fields of each kind of FlatBuffers table, in order. A number is described by its struct format
# and its default, a string by "text", and a nested table by the name of its kind. A list is
# described by its items in brackets, with a NumPy type for numbers. None marks a field that is
# never read.
_SCHEMA: dict[str, dict[str, Any]] = {
    "model": {"version": "text", "trees": "trees", "info": ["entry"], "parts": ["text"]},
    "entry": {"key": "text", "value": "text"},
    "trees": {
        "n_outputs": ("i", 0),
        "splits": ["<i4"],
        "sizes": ["<i4"],
        "starts": ["<i4"],
        "categorical": ["categorical"],
        "numeric": ["numeric"],
        "one_hot": ["one hot"],
        "statistics": ["statistic with borders"],
        "leaf_values": ["<f8"],
        "leaf_weights": ["<f8"],
        "steps": ["(2,)<u2"],
        "leaf_of_node": ["<u4"],
        "text_features": None,
        "estimated_features": None,
        "scale": ("d", 1.0),
        "bias": ("d", 0.0),
        "biases": ["<f8"],
    },
    "categorical": {"index": ("i", -1), "column": ("i", -1), "name": "text"},
    "numeric": {
        "has_gaps": None,
        "index": ("i", -1),
        "column": ("i", -1),
        "borders": ["<f4"],
        "name": "text",
        "gap_rule": ("b", 0),
    },
    "one hot": {"index": ("i", -1), "hashes": ["<i4"]},
    "statistic with borders": {"statistic": "statistic", "borders": ["<f4"]},
    "statistic": {
        "base": "base",
        "target_border": ("i", 0),
        "prior_part": ("f", 0.0),
        "prior_whole": ("f", 1.0),
        "shift": ("f", 0.0),
        "scale": ("f", 1.0),
    },
    "base": {"projection": "projection", "kind": ("b", 0), "target_classifier": ("i", 0)},
    "projection": {"labels": ["<i4"], "above": ["<i4,<f4"], "has_label": ["<i4,<i4"]},
    "counts": {
        "base": "base",
        "index": ["u1"],
        "counts": ["u1"],
        "denominator": ("i", 0),
        "n_classes": ("i", 0),
    },
}
_PLACES = {kind: {name: at for at, name in enumerate(fields)} for kind, fields in _SCHEMA.items()}


class Record:
    """A FlatBuffers table, whose fields are read as they are asked for."""

    def __init__(self, data: memoryview, kind: str, pointer: int = 0) -> None:
        self._data, self._kind = data, kind
        self._start = self._follow(pointer)
        directory = self._start - self._number("i", self._start)
        n_fields = (self._number("H", directory) - 4) // 2
        self._offsets = self._array("<u2", directory + 4, n_fields).tolist()

    def __getitem__(self, name: str) -> Any:
        kind, place = _SCHEMA[self._kind][name], _PLACES[self._kind][name]
        offset = self._offsets[place] if place < len(self._offsets) else 0
        at = self._start + offset
        if isinstance(kind, tuple):
            return self._number(kind[0], at) if offset else kind[1]
        if not isinstance(kind, list):
            require(offset or kind == "text", f"the field {name}")
            return self._object(kind, at) if offset else ""
        first, count = self._list(at) if offset else (0, 0)
        if kind[0] != "text" and kind[0] not in _SCHEMA:
            return self._array(kind[0], first, count)
        return [self._object(kind[0], pointer) for pointer in range(first, first + 4 * count, 4)]

    def _object(self, kind: str, pointer: int) -> Any:
        if kind != "text":
            return Record(self._data, kind, pointer)
        return self._array("u1", *self._list(pointer)).tobytes().decode(errors="replace")

    def _list(self, pointer: int) -> tuple[int, int]:
        """Returns where the items of the list at ``pointer`` start, and how many there are."""
        at = self._follow(pointer)
        return at + 4, self._number("I", at)

    def _follow(self, pointer: int) -> int:
        return pointer + int(self._number("I", pointer))

    def _number(self, code: str, at: int) -> Any:
        require(0 <= at <= len(self._data) - np.dtype(code).itemsize, "fields within the file")
        return unpack_from(f"<{code}", self._data, at)[0]

    def _array(self, dtype: str, at: int, count: int) -> NDArray[Any]:
        require(count >= 0, "a length that is not negative")
        return np.frombuffer(self._data, dtype, count, at)


def save(model: Any) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        model.save_model(str(path := Path(folder, "model.cbm")))
        return path.read_bytes()


def parse(saved: bytes) -> tuple[Record, list[Record]]:
    """Returns the model, and the tables of counts that its statistics come from."""
    require(saved.startswith(_MARK), "CatBoost's mark")
    data, at = memoryview(saved), len(_MARK)

    def take(n_bytes: int) -> memoryview:
        nonlocal at
        require(n_bytes <= len(data) - at, "a whole file")
        return data[at : (at := at + n_bytes)]

    def take_size() -> int:
        size = int.from_bytes(take(4), "little")
        return size if size < 2**32 - 1 else int.from_bytes(take(8), "little")

    model = Record(take(take_size()), "model")
    n_tables = take_size() if model["parts"] else 0
    return model, [Record(take(take_size()), "counts") for _ in range(n_tables)]
