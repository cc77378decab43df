"""Picks each row's largest values."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skshap_gpu._selection import is_integer

_SCORES = {"abs": np.abs, "positive": np.positive, "negative": np.negative}


def rank_features(
    blocks: Iterable[tuple[slice, Any]],
    shape: tuple[int, int],
    dtype: Any,
    names: list[str],
    k: int,
    direction: str,
) -> tuple[NDArray[Any], NDArray[Any]]:
    """Names and values as (rows, outputs, k), for a ``shape`` of (rows, outputs)."""
    if not is_integer(k) or k < 1:
        raise ValueError(f"k must be a positive integer; got {k!r}.")
    if not isinstance(direction, str) or direction not in _SCORES:
        raise ValueError(f'direction must be "abs", "positive" or "negative"; got {direction!r}.')
    top_names, top_values = np.full((*shape, k), None, object), np.full((*shape, k), np.nan, dtype)
    labels = np.array([*names, None], object)
    for rows, block in blocks:
        values = (block.get() if hasattr(block, "get") else block).reshape(-1, shape[1], len(names))
        scores = _SCORES[direction](values)
        order = np.argsort(-scores, axis=2, kind="stable")[..., :k]
        counts = (direction == "abs") | (np.take_along_axis(scores, order, 2) > 0)
        found = np.s_[rows, :, : order.shape[2]]
        top_names[found] = labels[np.where(counts, order, -1)]
        top_values[found] = np.where(counts, np.take_along_axis(values, order, 2), np.nan)
    return top_names, top_values
