"""Divides the training rows into folds, so that related rows stay on one side of each split."""

from __future__ import annotations

import copy
import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skshap_gpu._common import Indices, class_names, is_integer
from skshap_gpu._explain._prepare import Settings
from skshap_gpu._inputs._segments import find_segments
from skshap_gpu._models._unwrap import unwrap
from skshap_gpu._training._duplicates import find_copies, in_order_of_appearance
from skshap_gpu._training._estimators import is_unseeded_splitter
from skshap_gpu._training._fit_params import find_queries, for_rows
from skshap_gpu._training._kin import joined
from skshap_gpu._training._train import TrainingSet

Split = tuple[Indices, Indices]  # the rows to train on, and those to test

AUTO_FOLDS = 5


@dataclass(frozen=True)
class Folds:
    """An unfitted estimator, the rows to train it on, and how to divide those."""

    estimator: Any
    rows: TrainingSet
    settings: Settings
    cv: Any
    split_params: dict[str, Any]


def is_auto(cv: Any) -> bool:
    return isinstance(cv, str) and cv == "auto"


def with_queries(training: TrainingSet, estimator: Any) -> TrainingSet:
    is_ranker = "xgboost.XGBRanker" in class_names(unwrap(estimator)[1])
    return replace(training, queries=find_queries(training.fit_params, training.table, is_ranker))


def make_splits(
    cv: Any, training: TrainingSet, split_params: dict[str, Any], stratify: bool, seed: int | None
) -> list[Split]:
    """Without a seed, the splits are still the same at every call."""
    from sklearn.model_selection import check_cv  # which is slow to import

    training, seed = replace(training, table=training.table.on_host()), seed or 0
    if is_auto(cv) or is_integer(cv):
        return _shuffled_splits(cv, training, split_params.get("groups"), stratify, seed)
    if is_unseeded_splitter(cv):
        cv = copy.copy(cv)
        cv.random_state = seed
    rows = np.arange(training.table.n_rows)
    splits = [
        (_chosen_rows(rows, kept), _chosen_rows(rows, test))
        for kept, test in check_cv(cv).split(training.table.source, training.target, **split_params)
    ]
    if any(np.isin(test, kept).any() for kept, test in splits):
        raise ValueError("cv trains a fold on its own test rows. Keep the two sets apart.")
    return splits


def numbered_groups(groups: Any, n_rows: int) -> Indices:
    """Returns a number for each row's group, in the order of the groups' first rows."""
    if np.shape(groups) not in ((n_rows,), (n_rows, 1)):
        raise ValueError(f"groups must hold one label for each of X's {n_rows} rows.")
    labels = groups if np.ndim(groups) == 1 else np.ravel(groups)
    return in_order_of_appearance(np.asarray(find_segments(labels, n_rows, "groups").of_row))


def times_tested(splits: list[Split], n_rows: int) -> Indices:
    tested = np.concatenate([np.empty(0, np.int64), *(test for _, test in splits)])
    return np.bincount(tested, minlength=n_rows)


def training_rows(
    training: TrainingSet, kept: Indices, labels: Indices | None = None
) -> TrainingSet:
    """Returns the ``kept`` rows, with their own labels or with those of the rows ``labels``."""
    labels, queries = kept if labels is None else labels, training.queries
    if queries is not None:  # a ranker needs the rows of a query to be neighbours
        order = np.argsort(kept, kind="stable")
        kept, labels = kept[order], labels[order]
    return replace(
        training,
        table=training.table.take(kept),
        target=None if training.target is None else training.target[labels],
        fit_params=for_rows(training.fit_params, kept, training.table.n_rows, queries),
        queries=None,
        positions=kept,
    )


def check_classes(training: TrainingSet, classes: Any) -> None:
    assert training.target is not None
    if len(absent := np.setdiff1d(classes, training.target)):
        raise ValueError(
            f"A fold's training rows lack the class {absent.tolist()[0]!r}. Use a stratified "
            "splitter, or merge or drop the rarest classes."
        )


def _chosen_rows(rows: Indices, chosen: Any) -> Indices:
    try:
        picked = rows[chosen]
    except IndexError as error:
        raise ValueError(
            f"cv must give positions among the {len(rows)} rows of X, and not the labels of an "
            f"index: {error}."
        ) from None
    if picked.ndim != 1 or not len(picked):
        raise ValueError("cv must give each fold a flat list of rows to train on, and one to test.")
    return picked


def _shuffled_splits(
    cv: Any, training: TrainingSet, groups: Any, stratify: bool, seed: int
) -> list[Split]:
    """Deals out whole clusters of related rows. "auto" makes fewer folds if there are few."""
    from sklearn.model_selection import KFold, StratifiedKFold

    n_folds = AUTO_FOLDS if is_auto(cv) else cv
    cluster_of = _find_clusters(training, groups, n_folds)
    n_clusters = int(cluster_of.max()) + 1
    if n_clusters < (2 if is_auto(cv) else n_folds):
        unit = "row" if groups is None and training.queries is None else "group"
        raise ValueError(
            f"cv={cv!r} cannot divide {n_clusters} {unit}(s) (n_samples={len(cluster_of)}) into "
            "folds. Pass more of them, or ask for fewer folds."
        )
    n_folds, strata = min(n_folds, n_clusters), np.zeros(n_clusters, np.int64)
    if stratify:
        assert training.target is not None
        strata = _rarest_classes(training.target, cluster_of)
    kind = StratifiedKFold if stratify and np.bincount(strata).max() >= n_folds else KFold
    # A class with fewer rows than there are folds is no cause for scikit-learn's warning.
    with warnings.catch_warnings(action="ignore"):
        by_cluster = list(kind(n_folds, shuffle=True, random_state=seed).split(strata, strata))
    are_tested = (np.isin(cluster_of, tested) for _, tested in by_cluster)
    return [(np.flatnonzero(~is_tested), np.flatnonzero(is_tested)) for is_tested in are_tested]


def _find_clusters(training: TrainingSet, groups: Any, n_folds: int) -> Indices:
    """Returns each row's cluster: the rows that it is tied to by groups, queries and copies.

    Queries and copies tie rows only as long as that leaves enough clusters for the folds.
    """
    n_rows = training.table.n_rows
    clusters = np.arange(n_rows) if groups is None else numbered_groups(groups, n_rows)
    for ties in (training.queries, find_copies(training.table, training.target)):
        if ties is not None and ties.max() + 1 < n_rows:
            wider = joined(clusters, ties)
            # A few copies can chain many groups into one, and that would leave a fold few rows.
            sizes = np.bincount(wider)
            is_chained = groups is not None and sizes.max() > n_rows / 2
            if len(sizes) >= min(n_folds, int(clusters.max()) + 1) and not is_chained:
                clusters = wider
    return clusters


def _rarest_classes(target: NDArray[Any], cluster_of: Indices) -> Indices:
    """Returns the rank of each cluster's rarest class, so that this class reaches every fold."""
    _, codes, counts = np.unique(target, return_inverse=True, return_counts=True)
    ranks = np.full(cluster_of.max() + 1, len(counts))
    np.minimum.at(ranks, cluster_of, np.argsort(np.argsort(counts, kind="stable"))[codes])
    return ranks
