"""The structs of csrc/results/records.h, which both devices take to reduce a block of values.

On its way to a kernel, each array in a job is replaced by its address on the GPU.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from skshap_gpu._machine._native import Struct


@dataclass(frozen=True, eq=False)
class TopJob(Struct):
    """Asks for the ``k`` top values in each row of a block, and for their columns."""

    values: Any
    top_places: Any
    top_values: Any
    n_rows: int
    width: int
    k: int
    is_double: bool
    sign: int


@dataclass(frozen=True, eq=False)
class TotalsJob(Struct):
    """Asks for the rows of a block to be added to the totals of their segments."""

    values: Any
    segments: Any
    weights: Any
    totals: Any
    n_rows: int
    width: int
    n_segments: int
    n_strips: int
    is_double: bool
