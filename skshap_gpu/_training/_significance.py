"""Tests whether held-out SHAP values go with the target, and chooses the columns whose values do.

Take some held-out rows as their own background. A column's mean share of the fall in their loss is
then, up to a constant, the covariance of its raw values with the target: the rest of the loss's
slope is the same in both orders of a pair of rows, and cancels. For a column of noise the expected
covariance is exactly zero, however much the model leans on it.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import scipy
from scipy import sparse

from skshap_gpu._common import Flags, Floats, Indices
from skshap_gpu._inputs._segments import find_segments
from skshap_gpu._training._folds import Split

# A chance agreement of two rows in different folds is counted twice, as each trains the model that
# tests the other. That doubles the variance that independent rows would give.
_OVERLAP_OF_FOLDS = 2
_MOST_CLUSTERS = 1024  # more would take memory, and hardly sharpen a variance


def find_clusters(splits: list[Split], groups: Any, n_rows: int) -> Indices:
    """Returns each row's cluster. Rows of different clusters count as independent."""
    rows = np.arange(n_rows)
    if groups is not None:
        if np.shape(groups) != (n_rows,):
            raise ValueError(f"groups must hold one label for each of X's {n_rows} rows.")
        of_row = find_segments(groups, n_rows).of_row
        assert of_row is not None
        return of_row.astype(np.int64) % _MOST_CLUSTERS
    if all((np.diff(test) == 1).all() for _, test in splits):
        # Folds that keep the rows' order suggest a series in time, whose neighbours are alike.
        n_tested = sum(len(test) for _, test in splits)
        return rows // math.isqrt(min(n_tested, n_rows)) % _MOST_CLUSTERS
    return rows % _MOST_CLUSTERS


class Covariances:
    """Adds up each column's covariance with a target over blocks of rows, and tests it."""

    def __init__(self, n_columns: int, clusters: Indices, repeats: Indices) -> None:
        """``clusters`` and ``repeats`` give each row's cluster, and how often it will be added."""
        self._clusters, self._repeats = clusters, repeats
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
        seen = (strays**2).sum(axis=0) * n_clusters / (n_clusters - 1)
        # By chance, all rows with a rare word may have the common label. Their products then agree,
        # and only the variance that shuffled targets would give shows how little that means.
        errors = np.sqrt(_OVERLAP_OF_FOLDS * np.maximum(seen, self._chance_variance)) / total
        ratios = np.divide(means, errors, out=np.full_like(means, -np.inf), where=errors > 0)
        return means, errors, scipy.special.stdtr(n_clusters - 1, -ratios)


def holm(pvalues: Floats, alpha: float) -> Flags:
    """Returns which pass, such that the chance of any false pass is at most ``alpha``."""
    order = np.argsort(pvalues, kind="stable")
    is_small = pvalues[order] * np.arange(len(order), 0, -1) < alpha
    passes = np.empty(len(order), bool)
    passes[order] = np.logical_and.accumulate(is_small)
    return passes
