"""Matches the features of a fold's pipeline with those of the model of all the rows.

They are matched by the values that they hold on the same rows. A name only breaks a tie, since it
may be a mere position, or a number that an encoder gave out in order of appearance.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.frozen import FrozenEstimator

from skshap_gpu._common import Floats, Indices
from skshap_gpu._inputs._arrays import SparseTable
from skshap_gpu._inputs._table import Table
from skshap_gpu._models._ensemble import Ensemble
from skshap_gpu._models._features import Features
from skshap_gpu._models._pipelines._steps import is_skipped

UNMATCHED = -1

# A scaler or a target encoder that is fitted on other rows gives similar values, not equal ones.
# Two features match if they share half their variance, or less if their names agree as well.
_LEAST_CORRELATION, _LEAST_WITH_NAME = 0.5**0.5, 0.4
_TIE = 1e-6  # correlations that are this close count as equal
_COMPARED_AT_ONCE = 128


def match_groups(
    fold: Ensemble,
    features: Features,
    whole: Ensemble,
    known: Features,
    group_of: Indices,
    table: Table,
) -> Indices:
    """Returns the group of each of a fold's ``features``, or ``UNMATCHED``.

    ``group_of`` has the groups of the ``known`` features, which are the whole model's.
    """
    if _has_fixed_features(fold) and features.names == known.names:
        return group_of
    ours, theirs = _Contents.of(fold, table), _Contents.of(whole, table)
    names = np.array(known.names, object)
    groups = np.zeros(fold.n_features, np.int64)  # a feature that no tree uses adds 0 to any group
    for start in range(0, len(fold.credited), _COMPARED_AT_ONCE):
        chosen = fold.credited[start : start + _COMPARED_AT_ONCE]
        for feature, found in zip(chosen, ours.correlations(chosen, theirs), strict=True):
            is_akin = np.ones(len(names), bool)
            if is_traced := features.sources is not None and known.sources is not None:
                is_akin = known.sources == features.sources[feature]
            best = _best_match(found, is_akin, names == features.names[feature])
            groups[feature] = UNMATCHED if best is None else group_of[best]
            # All that is made of one input may share a group. But where that group is one feature,
            # a flag that does not match it stands for another of the input's levels.
            is_one_group = is_traced and len(np.unique(group_of[is_akin])) == 1
            if best is None and is_one_group and (is_akin.sum() > 1 or not ours.is_flag(feature)):
                groups[feature] = group_of[is_akin][0]
    return groups


def _has_fixed_features(ensemble: Ensemble) -> bool:
    steps = (step for m in ensemble.members if m.steps is not None for _, step in m.steps.steps)
    return all(is_skipped(step) or isinstance(step, FrozenEstimator) for step in steps)


def _best_match(correlations: Floats, is_akin: Any, has_name: Any) -> int | None:
    sizes = np.abs(correlations)
    sizes[~is_akin & (sizes < 1 - _TIE)] = 0
    best = int((sizes + _TIE * (4 * is_akin + 2 * (correlations > 0) + has_name)).argmax())
    least = _LEAST_WITH_NAME if has_name[best] else _LEAST_CORRELATION
    return best if sizes[best] >= least else None


@dataclass(frozen=True)
class _Contents:
    """The values of an ensemble's features on some rows, with the moments of each feature."""

    matrix: Any  # an array or a CSC matrix, as (rows, features)
    means: Floats
    deviations: Floats

    @classmethod
    def of(cls, ensemble: Ensemble, table: Table) -> _Contents:
        blocks = []
        for member, features in zip(ensemble.members, ensemble.features(table), strict=True):
            member.encode(features)  # which refuses columns that the trees were not trained on
            blocks.append(_as_matrix(features))
        matrix = blocks[0]
        if ensemble.places is not None:
            firsts = np.unique(np.concatenate(ensemble.places), return_index=True)[1]
            if any(map(sparse.issparse, blocks)):
                matrix = sparse.hstack(list(map(sparse.csc_array, blocks)), "csc")[:, firsts]
            else:
                matrix = np.hstack(blocks)[:, firsts]
        means = matrix.mean(axis=0)
        return cls(matrix, means, np.sqrt(np.maximum((matrix**2).mean(axis=0) - means**2, 0)))

    def correlations(self, features: Indices, other: _Contents) -> Floats:
        """Returns a row for each of the ``features``. A constant correlates with nothing."""
        products = _dense(self.matrix[:, features].T @ other.matrix) / self.matrix.shape[0]
        scales = np.outer(self.deviations[features], other.deviations)
        covariances = products - np.outer(self.means[features], other.means)
        return covariances / np.where(scales > 0, scales, np.inf)

    def is_flag(self, feature: int) -> bool:
        return len(np.unique(_dense(self.matrix[:, [feature]]))) <= 2


def _dense(matrix: Any) -> Floats:
    return matrix.toarray() if sparse.issparse(matrix) else matrix


def _as_matrix(table: Table) -> Any:
    if isinstance(table, SparseTable):
        matrix = sparse.csc_array(table.source, dtype=np.float64, copy=True)
        matrix.data[~np.isfinite(matrix.data)] = -1
        return matrix
    return np.array([_as_numbers(table, column) for column in range(table.n_columns)]).T


def _as_numbers(table: Table, column: int) -> Floats:
    """Labels are numbered in the order of their text, and a gap lies below every number."""
    values = table.values(column)
    if values.dtype.kind not in "biuf":
        values = np.unique(values.astype(str), return_inverse=True)[1]
    numbers = values.astype(np.float64)
    if not (is_finite := np.isfinite(numbers)).any():
        return np.zeros(len(numbers))
    # Numbers from 0 to 1 lose no digits to a large mean, and their squares cannot overflow.
    numbers -= numbers[is_finite].min()
    return np.where(is_finite, numbers / (numbers[is_finite].max() or 1), -1)
