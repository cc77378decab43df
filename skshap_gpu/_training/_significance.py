"""Tests whether held-out SHAP values go with the target, and chooses the columns whose values do.

Take some held-out rows as their own background. A column's mean share of the fall in their loss is
then, up to a constant, the covariance of its raw values with the target: the rest of the loss's
slope is the same in both orders of a pair of rows, and cancels. For a column of noise the expected
covariance is exactly zero, however much the model leans on it.
"""

from __future__ import annotations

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
        shape = len(self._sums), len(rows)
        by_cluster = sparse.csr_array((weights, (self._clusters[rows], range(len(rows)))), shape)
        self._sums += by_cluster @ (values * targets).sum(axis=2)
        self._weights += by_cluster.sum(axis=1)
        spread = np.average(targets**2, axis=0, weights=weights)
        sizes = np.tensordot(weights**2 * self._repeats[rows], values**2, 1)
        self._chance_variance += (sizes * spread).sum(axis=1)

    def test(self) -> tuple[Floats, Floats, Floats]:
        """Returns the covariances, their standard errors, and one-sided p-values."""
        total, n_clusters = self._weights.sum(), np.count_nonzero(self._weights)
        if n_clusters < 2:
            raise ValueError(
                "cv tests fewer than 2 rows or groups of rows that have any weight, so there is no "
                "standard error. Use a splitter that tests more."
            )
        means = self._sums.sum(axis=0) / total
        strays = self._sums - np.outer(self._weights, means)
        seen, freedom = (strays**2).sum(axis=0) * n_clusters / (n_clusters - 1), n_clusters - 1
        if self._is_ordered:
            seen, freedom = _variance_in_order(strays[self._weights > 0])
        # By chance, all rows with a rare word may have the common label. Their products then agree,
        # and only the variance that shuffled targets would give shows how little that means.
        errors = np.sqrt(_OVERLAP_OF_FOLDS * np.maximum(seen, self._chance_variance)) / total
        ratios = np.divide(means, errors, out=np.full_like(means, -np.inf), where=errors > 0)
        return means, errors, scipy.special.stdtr(freedom, -ratios)


def _variance_in_order(strays: Floats) -> tuple[Floats, Any]:
    """Returns the variance of each column's sum, and its degrees of freedom.

    Waves that are slower than a series' memory are nearly independent, and each has the variance of
    the sum. A column with a long memory has few of them.
    """
    count, squares = len(strays), (strays**2).sum(axis=0)
    memory = ((strays[1:] * strays[:-1]).sum(axis=0) / np.where(squares > 0, squares, 1)).clip(0)
    n_waves = np.maximum(count * (1 - memory) / (1 + memory) / 6, _FEWEST_WAVES).astype(np.int64)
    n_waves = np.minimum(n_waves, count - 1)
    powers = np.cumsum(scipy.fft.dct(strays, axis=0, norm="ortho")[1:] ** 2, axis=0)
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
