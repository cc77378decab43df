"""Tests whether held-out SHAP values go with the target, and chooses the columns whose values do.

Take some held-out rows as their own background. A column's mean share of the fall in their loss is
then, up to a constant, the covariance of its raw values with the target: the rest of the loss's
slope is the same in both orders of a pair of rows, and cancels. For a column of noise the expected
covariance is exactly zero, however much the model leans on it.
"""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import numpy as np
import scipy
from scipy import sparse

from skshap_gpu._common import Flags, Floats, Indices

# A chance agreement of two rows in different folds is counted twice, as each trains the model that
# tests the other. That doubles the variance that independent rows would give.
_OVERLAP_OF_FOLDS = 2
_FEWEST_WAVES = 4


class Covariances:
    """Adds up each column's covariance with a target over blocks of rows, and tests it."""

    def __init__(
        self, n_columns: int, clusters: Indices, repeats: Indices, is_ordered: bool = False
    ) -> None:
        """``clusters`` and ``repeats`` give each row's cluster, and how often it will be added.
        Clusters count as independent, unless they are ordered."""
        self._clusters, self._repeats, self._is_ordered = clusters, repeats, is_ordered
        self._sums = np.zeros((clusters.max() + 1, n_columns))
        self._weights = np.zeros(len(self._sums))
        self._chance_variance = np.zeros(n_columns)

    def add(self, rows: Indices, weights: Floats, values: Floats, targets: Floats) -> None:
        """``values`` is (rows, columns, outputs) with a mean of zero, and ``targets`` broadcasts to
        that."""
        targets = targets - np.average(targets, axis=0, weights=weights)
        by_cluster = self._by_cluster(rows, weights)
        self._sums += by_cluster @ (values * targets).sum(axis=2)
        self._weights += by_cluster.sum(axis=1)
        spread = np.average(targets**2, axis=0, weights=weights)
        sizes = np.tensordot(weights**2 * self._repeats[rows], values**2, 1)
        self._chance_variance += (sizes * spread).sum(axis=1)

    def _by_cluster(self, rows: Indices, weights: Floats) -> Any:
        shape = len(self._sums), len(rows)
        return sparse.csr_array((weights, (self._clusters[rows], range(len(rows)))), shape)

    def test(self) -> tuple[Floats, Floats, Floats]:
        """Returns the covariances, their standard errors, and one-sided p-values."""
        has_rows = self._weights > 0
        if np.count_nonzero(has_rows) < 2:
            raise ValueError(
                "cv tests fewer than 2 rows or groups of rows that have any weight, so there is no "
                "standard error. Use a splitter that tests more."
            )
        variance, freedom = self._variance(has_rows)
        total = self._weights.sum()
        means = self._sums.sum(axis=0) / total
        # By chance, all rows with a rare word may have the common label. Their products then agree,
        # and only the variance that shuffled targets would give shows how little that means.
        errors = np.sqrt(_OVERLAP_OF_FOLDS * np.maximum(variance, self._chance_variance)) / total
        ratios = np.divide(means, errors, out=np.full_like(means, -np.inf), where=errors > 0)
        return means, errors, scipy.special.stdtr(freedom, -ratios)

    def _variance(self, has_rows: Flags) -> tuple[Floats, Any]:
        """Returns the variance of each column's sum, and its degrees of freedom."""
        sums, weights = self._sums[has_rows], self._weights[has_rows]
        if self._is_ordered:
            return _variance_in_order(_strays(sums, weights))
        return _squared_strays(sums, weights), len(sums) - 1


class WaveCovariances(Covariances):
    """Tests covariances over stretches of rows against the variance that unrelated series give.

    A real effect may be strong in some stretches and weak in others, which the spread of the sums
    takes for chance. Here, what differs between stretches is split into waves. A wave of noise is
    as likely to oppose the target's wave as to follow it, so each product of two waves counts as
    one piece of evidence. What holds within a stretch counts as another.
    """

    def __init__(self, n_columns: int, stretch_of: Indices, repeats: Indices) -> None:
        super().__init__(n_columns, stretch_of, repeats)
        # The arrays are (stretches, columns, outputs). They are kept apart by the number of
        # outputs, since an early fold in time may lack a class.
        self._value_sums: dict[int, Any] = defaultdict(float)
        self._target_sums: dict[int, Any] = defaultdict(float)

    def add(self, rows: Indices, weights: Floats, values: Floats, targets: Floats) -> None:
        super().add(rows, weights, values, targets)
        by_stretch = self._by_cluster(rows, weights)

        def summed(array: Floats) -> Floats:
            return (by_stretch @ array.reshape(len(rows), -1)).reshape(-1, *array.shape[1:])

        n_outputs, centred = values.shape[2], targets - np.average(targets, axis=0, weights=weights)
        self._value_sums[n_outputs] += summed(values)
        self._target_sums[n_outputs] += summed(centred)

    def _variance(self, has_rows: Flags) -> tuple[Floats, Any]:
        weights = self._weights[has_rows]
        values, targets = (
            np.dstack(list(sums.values()))[has_rows] / np.sqrt(weights)[:, None, None]
            for sums in (self._value_sums, self._target_sums)
        )
        within = self._sums[has_rows] - (values * targets).sum(axis=2)
        between = (_waves(values) * _waves(targets)).sum(axis=2)
        variance = (between**2).sum(axis=0) + _squared_strays(within, weights)
        # Waves hide that both series may be at their largest in the same few stretches.
        if_independent, freedom = super()._variance(has_rows)
        return np.maximum(variance, if_independent), freedom


def _strays(sums: Floats, weights: Floats) -> Floats:
    """Returns how far each cluster's sum is from its share of the total."""
    return sums - np.outer(weights, sums.sum(axis=0) / weights.sum())


def _squared_strays(sums: Floats, weights: Floats) -> Floats:
    """Returns the variance of the total, if the clusters are independent."""
    return (_strays(sums, weights) ** 2).sum(axis=0) * len(sums) / (len(sums) - 1)


def _waves(series: Floats) -> Floats:
    return scipy.fft.dct(series, axis=0, norm="ortho")


def _variance_in_order(strays: Floats) -> tuple[Floats, Any]:
    """Returns the variance of each column's sum, and its degrees of freedom.

    Waves that are slower than a series' memory are nearly independent, and each has the variance of
    the sum. A column with a long memory has few of them.
    """
    count, squares = len(strays), (strays**2).sum(axis=0)
    memory = ((strays[1:] * strays[:-1]).sum(axis=0) / np.where(squares > 0, squares, 1)).clip(0)
    n_waves = np.maximum(count * (1 - memory) / (1 + memory) / 6, _FEWEST_WAVES).astype(np.int64)
    n_waves = np.minimum(n_waves, count - 1)
    powers = np.cumsum(_waves(strays)[1:] ** 2, axis=0)
    return count * powers[n_waves - 1, np.arange(len(n_waves))] / n_waves, n_waves


def innovations(values: Floats, residuals: Floats) -> tuple[Floats, Floats]:
    """Takes out of both what the row before foretells of the residuals.

    Two slow series agree by chance in their levels, but not in their steps. So the steps can show
    an effect that a few slow waves leave in doubt.
    """
    residuals = residuals - residuals.mean(axis=0)
    squares = (residuals**2).sum(axis=(0, 2))
    memory = (residuals[1:] * residuals[:-1]).sum(axis=(0, 2)) / np.where(squares > 0, squares, 1)
    memory = memory.clip(0)[:, None]

    def steps(series: Floats) -> Floats:
        first = np.sqrt(1 - memory**2) * series[:1]
        return np.concatenate([first, series[1:] - memory * series[:-1]])

    return steps(values), steps(residuals)


def holm(pvalues: Floats, alpha: float) -> Flags:
    """Returns which pass, such that the chance of any false pass is at most ``alpha``."""
    order = np.argsort(pvalues, kind="stable")
    is_small = pvalues[order] * np.arange(len(order), 0, -1) < alpha
    passes = np.empty(len(order), bool)
    passes[order] = np.logical_and.accumulate(is_small)
    return passes
