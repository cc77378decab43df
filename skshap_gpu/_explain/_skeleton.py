"""A skeleton: a few outputs that stand in for all of a background's outputs, so that a large
background costs no more for each explained row than a small one.

Through a smooth link, the slope between a row's output m and a background row's r has low rank:
``slope(m, r) = sum over j of slope(m, r_j) * shares[j, r]``. A row's values are then the sum of
``slope(m, r_j)`` times its raw values against the background weighted by ``shares[j]``.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import linalg

from skshap_gpu._common import Floats
from skshap_gpu._models._output import OutputTransform, Points

MOST_SKELETON_ROWS = 48
_TOLERANCE = 2e-6  # as a share of the summed absolute values of all pairs of rows
_FLOAT32_ROUNDING = 6e-8  # of each weighted explanation, which cancellation magnifies
_NOTICEABLE = 1e-4  # an error, relative to the prediction, above which the totals are checked
_GRID_POINTS = 40  # of each kind of spacing
_CHECKED_AT_ONCE = 1024


@dataclass(frozen=True)
class Skeleton:
    """A few outputs that stand in for the background's, each with its share of every row."""

    transform: OutputTransform  # of one raw output
    points: Points
    shares: Floats  # (stand-ins, background rows)
    is_steep: bool  # whether the slopes can magnify the rounding of raw values noticeably

    def weights(self, raw: Floats, labels: NDArray[Any] | None) -> Floats:
        """Returns each row's slope to each of the skeleton's points, as (points, rows)."""
        points = self.transform.points([raw[:, None]])
        return self.transform.chords(points, self.points, labels)


def find_skeleton(
    transform: OutputTransform, outputs: Floats, weights: Floats, reach: tuple[float, float]
) -> Skeleton | None:
    """Returns None if it would take more than MOST_SKELETON_ROWS stand-ins to be accurate.

    ``outputs`` and ``weights`` are the background's, and ``reach`` bounds any row's output.
    """
    distinct, place = np.unique(outputs, return_inverse=True)
    points = transform.points([distinct[:, None]])
    try:
        trial = _Trial(transform, points, np.bincount(place, weights), reach)
        found = trial.fewest()
    except ValueError:  # a user's inverse need not take every point of the grid
        return None
    if found is None:
        return None
    chosen, shares = found
    return Skeleton(transform, points[chosen], shares[:, place], trial.is_steep(chosen))


class _Trial:
    """Searches for a skeleton. It fits shares on a grid of possible outputs, and checks their
    accuracy at the grid's points and halfway between them."""

    def __init__(
        self,
        transform: OutputTransform,
        others: Points,
        weights: Floats,
        reach: tuple[float, float],
    ) -> None:
        self._transform, self._others, self._weights = transform, others, weights
        self._outputs = others.by_route[0][0][:, 0]
        grid = _grid(self._outputs, reach)
        self._raw = np.insert(grid, np.arange(1, len(grid)), (grid[:-1] + grid[1:]) / 2)
        self._is_fitted = np.arange(len(self._raw)) % 2 == 0
        self._labels = None
        if transform.loss is not None:
            typical = transform.loss.typical_labels(others.prediction)
            self._labels = np.repeat(typical, len(self._raw))
            self._raw, self._is_fitted = (
                np.tile(self._raw, len(typical)),
                np.tile(self._is_fitted, len(typical)),
            )
        self._own = transform.points([self._raw[:, None]])
        # Even where two outputs are equal, values of about this size can cancel.
        self._spread = np.subtract(*np.quantile(self._outputs, [0.75, 0.25])) or 1.0

    def fewest(self) -> tuple[NDArray[np.intp], Floats] | None:
        """Returns the fewest outputs that make an accurate skeleton, and their shares."""
        ranks = np.linspace(0, len(self._outputs) - 1, 4 * _GRID_POINTS).astype(np.intp)
        spaced = self._outputs.searchsorted(_grid(self._outputs, self._outputs[[0, -1]]))
        candidates = np.union1d(ranks, spaced.clip(max=len(self._outputs) - 1))
        slopes = self._slopes(candidates)
        if not np.isfinite(slopes).all():
            return None
        # Every row's error counts in proportion to its own values.
        self._row_scales = 1 / np.maximum(np.abs(slopes).mean(axis=1, keepdims=True), 1e-300)
        scaled = (slopes * self._row_scales)[self._is_fitted]
        sizes = np.maximum(np.abs(scaled).max(axis=0), 1e-300)
        order = candidates[linalg.qr(scaled / np.sqrt(sizes), mode="r", pivoting=True)[1]]
        # Each candidate stands for the rows up to the next one.
        their_weights = np.add.reduceat(self._weights, candidates)
        everyone = np.arange(len(self._outputs))
        for count in range(1, min(MOST_SKELETON_ROWS, len(order)) + 1):
            if self._shares(order[:count], candidates, their_weights, slopes) is None:
                continue
            if (shares := self._shares(order[:count], everyone, self._weights)) is not None:
                return order[:count], shares
        return None

    def is_steep(self, chosen: NDArray[np.intp]) -> bool:
        rounding = _FLOAT32_ROUNDING * np.ptp(self._raw) * np.abs(self._slopes(chosen))
        return bool((rounding > _NOTICEABLE * np.maximum(np.abs(self._own.prediction), 1)).any())

    def _slopes(self, others: NDArray[np.intp]) -> Floats:
        return self._transform.chords(self._own, self._others[others], self._labels).T

    def _shares(
        self,
        chosen: NDArray[np.intp],
        others: NDArray[np.intp],
        weights: Floats,
        known: Floats | None = None,
    ) -> Floats | None:
        """Returns the shares as (chosen, others), or None if they are not accurate enough.

        ``known`` has the slopes to ``others``, if those have been worked out already.
        """
        basis = self._slopes(chosen)
        q, r = np.linalg.qr((basis * self._row_scales)[self._is_fitted])
        solver = np.linalg.pinv(r, 1e-14) @ (q * self._row_scales[self._is_fitted]).T
        shares, (error, size) = np.empty((len(chosen), len(others))), np.zeros((2, len(basis)))
        for start in range(0, len(others), _CHECKED_AT_ONCE):
            run = slice(start, start + _CHECKED_AT_ONCE)
            slopes = self._slopes(others[run]) if known is None else known[:, run]
            shares[:, run] = found = solver @ slopes[self._is_fitted]
            wrong = np.abs(basis @ found - slopes) + _FLOAT32_ROUNDING * np.abs(basis) @ np.abs(
                found
            )
            value_sizes = np.abs(self._raw[:, None] - self._outputs[others[run]]) + self._spread
            error += (wrong * value_sizes) @ weights[run]
            size += (np.abs(slopes) * value_sizes) @ weights[run]
        return shares if np.all(error <= _TOLERANCE * size) else None


def _grid(outputs: Floats, reach: Any) -> Floats:
    """Returns points that are dense among the sorted ``outputs`` and near zero, where links bend,
    and sparse far away."""
    low, high = min(reach[0], outputs[0]), max(reach[1], outputs[-1])
    even, steps = np.linspace(0, 1, _GRID_POINTS), np.geomspace(1e-2, 1, _GRID_POINTS // 4)
    from_zero = np.geomspace(0.1, max(1, -low, high), _GRID_POINTS // 2)
    grid = [
        np.quantile(outputs, even),
        outputs[0] + even * (outputs[-1] - outputs[0]),
        outputs[0] + steps * (low - outputs[0]),
        outputs[-1] + steps * (high - outputs[-1]),
        from_zero,
        -from_zero,
    ]
    return np.unique(np.concatenate(grid).clip(low, high))
