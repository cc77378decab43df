"""Selects a table's columns by their share of the held-out loss, with one model for each fold."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from skshap_gpu._common import Flags, Floats, Indices
from skshap_gpu._explain._explainer import Runtime
from skshap_gpu._explain._selection import group_features
from skshap_gpu._explain._targets import find_classes
from skshap_gpu._forest._rules import text_names
from skshap_gpu._inputs._table import Table
from skshap_gpu._models._features import Features, default_names
from skshap_gpu._models._read import predicts_probabilities
from skshap_gpu._models._unwrap import unwrap
from skshap_gpu._training._folds import (
    Folds,
    Split,
    check_classes,
    make_splits,
    times_tested,
    training_rows,
)
from skshap_gpu._training._held_out import FoldModel
from skshap_gpu._training._near_copies import find_originals
from skshap_gpu._training._significance import Covariances, find_clusters, holm
from skshap_gpu._training._train import TrainingSet, train


@dataclass(frozen=True)
class Scores:
    """The figures are by family: columns that are tested as one, such as a group or near copies."""

    group_of: Indices  # by column; one that is in none of the user's groups has its own
    family_of: Indices  # by column
    falls: Floats  # in the held-out loss
    standard_errors: Floats
    pvalues: Floats

    def support(self, alpha: float, most_groups: int | None) -> Flags:
        """Returns which columns to keep. Under a limit, copies come after all other groups."""
        firsts = np.unique(self.group_of, return_index=True)[1]
        families = self.family_of[firsts]
        is_copy = np.ones(len(families), bool)
        is_copy[np.unique(families, return_index=True)[1]] = False
        ranked = np.lexsort((-self.falls[families], is_copy))
        kept = ranked[holm(self.pvalues, alpha)[families[ranked]]]
        return np.isin(self.group_of, kept[:most_groups])


def input_columns(table: Table) -> Features:
    names = list(text_names(table.header) or default_names(table.n_columns))
    return Features(names, names, np.arange(len(names)), input_header=table.header)


def score_columns(folds: Folds, runtime: Runtime) -> Scores:
    table, target = folds.rows.table.on_host(), folds.rows.target
    assert target is not None
    if target.ndim != 1:
        raise ValueError(
            f"ShapSelector takes one target, but y has shape {target.shape}. Select for each "
            "target in turn."
        )
    folds = replace(folds, rows=replace(folds.rows, table=table))
    group_of = group_features(folds.settings.feature_groups, input_columns(table))[0]
    weights = _row_weights(folds.rows)
    classes = find_classes(target) if predicts_probabilities(unwrap(folds.estimator)[1]) else None
    splits = _splits(folds, weights, stratify=classes is not None)
    repeats = times_tested(splits, table.n_rows)
    clusters = find_clusters(splits, folds.split_params.get("groups"), table.n_rows)

    models = []
    with runtime.with_progress(int(repeats.sum())) as shown:
        for kept, test in splits:
            models.append(_fold_model(folds, kept, classes))
            if shown.advance:  # training takes most of the time, so the bar follows that
                shown.advance(len(test))
    used = np.unique(np.concatenate([model.used_columns for model in models]))
    family_of = _join_near_copies(table, group_of, used)

    # Only the families that some model uses get a column of values, as the others' are all zero.
    tested = np.union1d(family_of[used], [0])
    sums = np.where(np.isin(family_of, tested), tested.searchsorted(family_of), 0)
    alone, beside = (Covariances(len(tested), clusters, repeats) for _ in range(2))
    quiet = replace(runtime, verbose=False)
    for model, (_, test) in zip(models, splits, strict=True):
        for block in model.blocks(table, target, weights, test[weights[test] > 0], sums, quiet):
            alone.add(block.rows, weights[block.rows], block.values, block.targets)
            beside.add(block.rows, weights[block.rows], block.values, block.residuals)

    # A column that only corrects another, as a town's population corrects its number of rooms, may
    # have no covariance with the target. It has one with what the other columns leave unexplained.
    falls, errors, pvalues = alone.test()
    pvalues = np.minimum(2 * np.minimum(pvalues, beside.test()[2]), 1)
    figures = np.tile([[0.0], [0.0], [1.0]], family_of.max() + 1)
    figures[:, tested] = falls, errors, pvalues
    return Scores(group_of, family_of, *figures)


def _row_weights(rows: TrainingSet) -> Floats:
    """Returns the weights that the model is trained with, which weigh the held-out loss too."""
    given = [v for name, v in rows.fit_params.items() if name.split("__")[-1] == "sample_weight"]
    if not given:
        return np.ones(rows.table.n_rows)
    weights = np.asarray(given[-1], np.float64)
    is_valid = np.isfinite(weights).all() and (weights >= 0).all() and weights.any()
    if weights.shape != (rows.table.n_rows,) or not is_valid:
        raise ValueError(
            f"sample_weight must hold a finite number for each of X's {rows.table.n_rows} rows. "
            "None may be negative, and not all may be zero."
        )
    return weights / weights.max()


def _splits(folds: Folds, weights: Floats, stratify: bool) -> list[Split]:
    """Leaves out splits that test a single row, whose values against itself are all zero."""
    splits = make_splits(folds.cv, folds.rows, folds.split_params, stratify, folds.settings.seed)
    if splits := [(kept, test) for kept, test in splits if np.count_nonzero(weights[test]) > 1]:
        return splits
    raise ValueError(
        "ShapSelector compares held-out rows with each other, but no test set of cv has two that "
        "have any weight. Use fewer folds, or more rows."
    )


def _fold_model(folds: Folds, kept: Indices, classes: Any) -> FoldModel:
    training = training_rows(folds.rows, kept)
    assert training.target is not None
    # An early fold in time may well lack a class, and is scored on those that it has.
    if classes is not None and len(np.unique(training.target)) < 2:
        check_classes(training, classes)
    return FoldModel.of(train(folds.estimator, training, folds.settings), training.table)


def _join_near_copies(table: Table, group_of: Indices, used: Indices) -> Indices:
    """Returns each column's family. Copies divide their credit, so that each alone might fail."""
    ungrouped = used[np.bincount(group_of)[group_of[used]] == 1]
    joined = group_of.copy()
    joined[ungrouped] = group_of[find_originals(table, ungrouped)]
    return np.unique(joined, return_inverse=True)[1]
