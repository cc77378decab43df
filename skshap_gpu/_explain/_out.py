"""Checks the array that a user passes as ``out``, before anything is written to it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy import sparse

from skshap_gpu._inputs import as_cupy
from skshap_gpu._inputs._frames import FrameTable
from skshap_gpu._inputs._table import Table
from skshap_gpu._machine._mapped_files import extents_of, reserve


def checked_out(out: Any, shape: tuple[int, ...], table: Table) -> Any:
    """Returns a plain view of ``out``, or raises if the values cannot be written to it."""
    on_gpu = as_cupy(out)
    if on_gpu is None and (not isinstance(out, np.ndarray) or np.ma.isMaskedArray(out)):
        raise TypeError(
            f"out is a {type(out).__name__}. Pass a NumPy array, a memory map or a GPU array."
        )
    array = np.asarray(out) if on_gpu is None else on_gpu
    place = "the host" if on_gpu is None else f"GPU {on_gpu.device.id}"
    wanted = "the host" if table.xp is np else f"GPU {table.source.device.id}"
    if place != wanted:
        raise ValueError(f"out is on {place}, but X is on {wanted}. Put both on one device.")
    if array.shape != shape:
        raise ValueError(f"out has the shape {array.shape}. Pass one of the shape {shape}.")
    if array.dtype not in (np.float32, table.output_dtype):
        allowed = "float32" if table.is_float32 else "float32 or float64"
        raise TypeError(f"out holds {array.dtype} values. For this X, pass an array of {allowed}.")
    if on_gpu is None and not array.flags.writeable:
        raise ValueError(
            'out is read-only. Pass a writable array, or a map with mode "r+" or "w+".'
        )
    if array.size and any(n > 1 and not step for n, step in zip(shape, array.strides, strict=True)):
        raise ValueError("out is a broadcast view, whose cells share memory. Pass a whole array.")
    held = [source for source in _arrays_of(table) if isinstance(source, table.xp.ndarray)]
    overlaps = any(table.xp.may_share_memory(source, array) for source in held)
    written = [] if on_gpu is not None else [e for e in extents_of([array]) if e.is_written_through]
    if written and not overlaps:
        overlaps = any(read.overlaps(extent) for read in extents_of(held) for extent in written)
    if overlaps:
        raise ValueError(
            "out may overlap X, which it would overwrite. Pass a separate array, or a map of "
            "another file."
        )
    for extent in written:
        try:
            reserve(extent)
        except OSError as error:
            raise OSError(
                error.errno,
                f"out's file cannot take its {array.nbytes / 1e6:,.1f} MB ({error.strerror}), so "
                "nothing was written. Free some space, or put the file on another disk",
                extent.path,
            ) from None
    return array


def _arrays_of(table: Table) -> Iterator[Any]:
    """Yields the arrays that hold the user's X. The table itself may be a copy of those."""
    for X in (table.source, table.given):
        if sparse.issparse(X):
            yield getattr(X, "data", None)
        elif isinstance(X, list | tuple):
            yield from (np.asarray(row) for row in X if hasattr(row, "__array__"))
        else:
            yield X
    if isinstance(table, FrameTable):
        numeric = (c for c, kind in enumerate(table.kinds) if kind in ("plain", "number"))
        for column in map(table.column, numeric):
            yield from map(np.asarray, getattr(column, "chunks", [column]))
