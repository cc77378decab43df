"""Refuses what cannot fit, before any work is spent on it."""

from __future__ import annotations

from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

_ALWAYS_FITS = 2**28
_MOST_COLUMNS = 2**31
_BYTES_PER_COLUMN = 32  # to list what adds up to each column
_LAYOUT_OVERHEAD = 4  # for the temporary arrays
_MOST_LAYOUT_BYTES = 2**33  # keeps every index within 32 bits
_REMEDY = (
    "Pass fewer rows at a time, or ask for fewer columns with `outputs`, `feature_groups`, or "
    "`interactions` set to a number or a list of pairs."
)


def allocate_result(n_rows: int, n_columns: int, dtype: Any, xp: ModuleType) -> Any:
    size = n_rows * n_columns * np.dtype(dtype).itemsize
    what = f"The result would be {n_rows:,} rows by {n_columns:,} columns ({size / 1e9:,.1f} GB)"
    on_host = size * (xp is np) + n_columns * _BYTES_PER_COLUMN
    if on_host > _ALWAYS_FITS and on_host > (available := _available_bytes()):
        raise MemoryError(
            f"{what}, but only {available / 1e9:,.1f} GB of memory is available. {_REMEDY}"
        )
    if n_columns >= _MOST_COLUMNS:
        raise MemoryError(f"{what}, and a row can have at most {_MOST_COLUMNS:,}. {_REMEDY}")
    try:
        return xp.empty((n_rows, n_columns), dtype)
    except MemoryError:
        place = "memory" if xp is np else "the GPU's memory"
        raise MemoryError(f"{what}, which does not fit in {place}. {_REMEDY}") from None


def check_layout_fits(size: float) -> None:
    """``size`` is that of the largest tree's layout, which has to be built in one piece."""
    peak = size * _LAYOUT_OVERHEAD
    if peak > _ALWAYS_FITS and (size > _MOST_LAYOUT_BYTES or peak > _available_bytes()):
        raise MemoryError(
            f"One tree has so many features on its paths that preparing it would take about "
            f"{peak / 1e9:,.1f} GB. Ask for fewer pairs, or train with a smaller max_depth."
        )


def _available_bytes() -> int:
    import psutil

    available = int(psutil.virtual_memory().available)
    # A container is killed at its own limit, however much the machine has.
    for limit in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        try:
            room = int(Path(limit).read_text()) - psutil.Process().memory_info().rss
        except (OSError, ValueError):
            continue
        available = min(available, room)
    return available
