"""The bins of accumulated local effects. Edges are values that occur, so no bin is empty."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from skshap_gpu._common import Floats, Indices, is_integer

MOST_BINS = 1024
_LEAST_AUTO_BINS, _MOST_AUTO_BINS = 20, 100  # counting the bins of equal weight
_ROWS_IN_A_BIN = 16  # with fewer, the curve would show which rows fell where
_MOST_DISCRETE_VALUES, _LEAST_REPEATS = 256, 8


def check_bins(bins: Any) -> None:
    is_auto = isinstance(bins, str) and bins == "auto"
    if not (is_auto or (is_integer(bins) and 1 <= bins <= MOST_BINS)):
        raise ValueError(f'bins must be "auto" or a number from 1 to {MOST_BINS}; got {bins!r}.')


def find_bins(
    numbers: NDArray[Any], weights: Floats | None, bins: int | str
) -> tuple[NDArray[Any], Indices]:
    """Returns the edges, and each row's bin. A bin includes its upper edge.

    A row with a gap or with no weight gets the number after the last bin's.
    """
    counts = np.isfinite(numbers) & (True if weights is None else weights > 0)
    if not counts.any():
        return numbers[:0], np.zeros(len(numbers), np.int64)
    distinct, sizes = np.unique(numbers[counts], return_counts=True)
    shares: NDArray[Any] = sizes
    if weights is not None:
        shares = np.bincount(distinct.searchsorted(numbers[counts]), weights[counts])
    if isinstance(bins, str):
        edges = distinct[_enough_edges(distinct, sizes, shares)]
    else:
        edges = distinct[_quantile_edges(shares, min(bins, int(sizes.sum())))]
    of_row = (edges.searchsorted(numbers) - 1).clip(0)
    return edges, np.where(counts, of_row, len(edges) - 1)


def _quantile_edges(shares: NDArray[Any], n_bins: int) -> Indices:
    totals = np.cumsum(shares, dtype=np.float64)
    # A share that is reached exactly must not hang on the rounding of a sum.
    return np.unique(totals.searchsorted(np.linspace(0, totals[-1], n_bins + 1) * (1 - 1e-12)))


def _enough_edges(distinct: NDArray[Any], sizes: Indices, shares: NDArray[Any]) -> Indices:
    """Returns the edges for bins="auto", as positions among the ``distinct`` values.

    ``sizes`` has the number of rows with each value, and ``shares`` has the weight of those rows.
    """
    filled = np.minimum(sizes, _ROWS_IN_A_BIN).sum() // _ROWS_IN_A_BIN
    n_bins = int(np.clip(filled, _LEAST_AUTO_BINS, _MOST_AUTO_BINS))
    # A bin that spans several values of a discrete column would needlessly blur the steps.
    if len(distinct) <= max(n_bins + 1, min(_MOST_DISCRETE_VALUES, sizes.sum() / _LEAST_REPEATS)):
        return np.arange(len(distinct))
    # A value that many rows share takes one bin, and leaves the other bins to the other values.
    heaviest = -np.sort(np.partition(-shares, n_bins)[:n_bins])
    rests = (shares.sum() - np.cumsum(heaviest) + heaviest) / np.arange(n_bins, 0, -1)
    full_bin = max(rests.min(), heaviest[-1])
    tied = np.flatnonzero(shares >= full_bin)
    # Bins of equal weight would be so wide in a long tail as to hide where the model steps.
    even = distinct.searchsorted(np.linspace(distinct[0], distinct[-1], _LEAST_AUTO_BINS + 1))
    by_weight = _quantile_edges(np.minimum(shares, full_bin), n_bins)
    # The rows of a tied value move only as far as its neighbour.
    places = np.concatenate([by_weight, even, tied, abs(tied - 1), [len(distinct) - 1]])
    return np.unique(places.clip(max=len(distinct) - 1))
