"""A walk's arrays, joined to the columns that are wanted from it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skshap_gpu._columns import Columns
from skshap_gpu._forest import Floats
from skshap_gpu._layout._keys import Keys
from skshap_gpu._layout._ragged import starts_of
from skshap_gpu._layout._records import ADDEND, PROGRAM
from skshap_gpu._layout._slots import Slots
from skshap_gpu._layout._splits import Splits


@dataclass(frozen=True, eq=False)
class Program:
    """The ``Program`` of csrc/program.h, with what it takes to plan a call."""

    arrays: dict[str, NDArray[Any]]
    numbers: dict[str, int]
    slots: Slots
    scales: Floats  # by output
    work: float  # for one row, in splits

    @property
    def nbytes(self) -> int:
        arrays = [*self.arrays.values(), self.slots.features, self.slots.output]
        return sum(array.nbytes for array in arrays)

    def pack(self, address_of: Callable[[NDArray[Any]], int]) -> NDArray[np.void]:
        """The struct itself, pointing to wherever ``address_of`` puts each array."""
        packed = np.zeros(1, PROGRAM)
        for name, array in self.arrays.items():
            packed[name] = address_of(array)
        for name, number in self.numbers.items():
            packed[name] = number
        return packed

    @cached_property
    def on_host(self) -> bytes:
        """The struct for the CPU engine; valid while this object lives."""
        return self.pack(lambda array: array.ctypes.data).tobytes()

    def with_columns(self, columns: Columns) -> Program:
        slot, column, factor = columns.addends(self.slots.output, *self.slots.features)
        # Mirrored cells get the same addends in the same order, and so the same bits.
        order = np.lexsort([slot, column])
        addends = np.zeros(len(order), ADDEND)
        addends["slot"], addends["factor"] = slot[order], factor[order]
        arrays = {
            "column_starts": starts_of(np.bincount(column, minlength=columns.count)),
            "addends": addends,
            "column_scales": np.repeat(self.scales[: columns.n_outputs], columns.block_width),
        }
        return Program(
            self.arrays | arrays,
            self.numbers | {"n_columns": columns.count},
            self.slots,
            self.scales,
            self.work + (columns.count + len(addends)) / 4,
        )


def shared_fields(
    splits: Splits, keys: Keys, slots: Slots, chunks: NDArray[Any]
) -> tuple[dict[str, NDArray[Any]], dict[str, int]]:
    """The arrays and numbers that every kind of walk has."""
    arrays = {"key_columns": keys.columns, "edges": keys.edges, "sets": keys.sets, "chunks": chunks}
    numbers = {
        "n_key_columns": len(keys.columns),
        "n_chunks": len(chunks),
        "n_slots": len(slots),
        "key_shift": 32 - keys.bits,
        "depth": splits.depth,
        "width": splits.width,
        "has_pairs": int(len(slots.of_pair) > 0),
    }
    return arrays, numbers


def scale_leaves(splits: Splits, n_outputs: int) -> tuple[Floats, Floats]:
    """Leaves of size 1 at most, and the power of two that restores each output."""
    output = splits.output[:, None] + np.arange(splits.width)
    largest = np.zeros(n_outputs + splits.width)
    np.maximum.at(largest, output.ravel(), np.abs(splits.value).max(axis=1).ravel())
    scales = np.ldexp(1.0, np.frexp(largest)[1])
    return splits.value / scales[output][:, None, :], scales
