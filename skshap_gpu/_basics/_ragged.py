"""Lists of uneven length, kept flat."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from skshap_gpu._basics._arrays import Indices


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def starts_of(lengths: ArrayLike) -> Indices:
    """Where each list starts, and then where the last one ends."""
    return np.concatenate([[0], np.cumsum(np.asarray(lengths, np.int64))])


def spread(lengths: Indices) -> tuple[Indices, Indices]:
    """For every item, the list that it is in and its place there."""
    owner = np.repeat(np.arange(len(lengths)), lengths)
    return owner, np.arange(len(owner)) - starts_of(lengths)[owner]


def cut(costs: NDArray[Any], limit: float) -> list[range]:
    """Consecutive runs that each cost at most ``limit``, or hold a single item."""
    ends = np.cumsum(costs, dtype=np.float64)
    runs, start = [], 0
    while start < len(ends):
        stop = max(start + 1, int(ends.searchsorted(ends[start] - costs[start] + limit, "right")))
        runs.append(range(start, stop))
        start = stop
    return runs
