"""Selects a table's columns by their share of the held-out loss, with one model for each fold."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from skshap_gpu._common import Flags, Floats, Indices, is_integer
from skshap_gpu._engines._engine import Runtime
from skshap_gpu._explain._selection import group_features
from skshap_gpu._explain._targets import checked_weights, find_classes
from skshap_gpu._forest._rules import text_names
from skshap_gpu._inputs._table import Table
from skshap_gpu._models._features import Features, default_names
from skshap_gpu._models._read import predicts_probabilities
from skshap_gpu._models._unwrap import unwrap
from skshap_gpu._training._dependence import (
    Dependence,
    find_dependences,
    find_stretches,
    splits_in_order,
)
from skshap_gpu._training._fit_params import named
from skshap_gpu._training._folds import (
    AUTO_FOLDS,
    Folds,
    Split,
    check_classes,
    is_auto,
    make_splits,
    numbered_groups,
    times_tested,
    training_rows,
    with_queries,
)
from skshap_gpu._training._held_out import FoldModel
from skshap_gpu._training._near_copies import find_originals
from skshap_gpu._training._outliers import without_outliers
from skshap_gpu._training._significance import Covariances, WaveCovariances, holm, innovations
from skshap_gpu._training._train import TrainingSet, train

_MOST_CLUSTERS = 1024  # more would take memory, and hardly sharpen a variance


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
    group_of = group_features(folds.settings.feature_groups, input_columns(table))[0]
    weights = _row_weights(folds.rows)
    classes = find_classes(target) if predicts_probabilities(unwrap(folds.estimator)[1]) else None
    if classes is None and target.dtype.kind in "iuf":
        target = without_outliers(target, weights)
    rows = with_queries(replace(folds.rows, table=table, target=target), folds.estimator)
    folds = replace(folds, rows=rows)
    trials = [
        _Trial(dependence, _usable(splits, weights))
        for dependence, splits in _ways_to_split(folds, has_classes=classes is not None)
    ]

    n_tested = sum(len(test) for trial in trials for _, test in trial.splits)
    model = None
    with runtime.with_progress(n_tested) as shown:
        for trial in trials:
            for kept, test in trial.splits:
                trial.models.append(model := _fold_model(folds, kept, classes, model))
                if shown.advance:  # training takes most of the time, so the bar follows that
                    shown.advance(len(test))
    used = np.unique(np.concatenate([m.used_columns for trial in trials for m in trial.models]))
    family_of = _join_near_copies(table, group_of, used)

    # Only the families that some model uses get a column of values, as the others' are all zero.
    tested = np.union1d(family_of[used], [0])
    sums = np.where(np.isin(family_of, tested), tested.searchsorted(family_of), 0)
    quiet = replace(runtime, verbose=False)
    found = np.array([trial.test(folds.rows, weights, sums, quiet) for trial in trials])
    # Each family shows the figures of the trial in which it did worst, of those that it must pass.
    must_pass = [np.isin(tested, family_of[trial.dependence.columns]) for trial in trials]
    worst = np.where(must_pass, found[:, 2], -1).argmax(axis=0)
    figures = np.tile([[0.0], [0.0], [1.0]], family_of.max() + 1)
    figures[:, tested] = found[worst, :, np.arange(len(tested))].T
    return Scores(group_of, family_of, *figures)


@dataclass(frozen=True)
class _Trial:
    """One cross-validation, whose folds and errors allow for one way in which rows are alike."""

    dependence: Dependence
    splits: list[Split]
    models: list[FoldModel] = field(default_factory=list)

    def test(self, rows: TrainingSet, weights: Floats, sums: Indices, runtime: Runtime) -> Floats:
        """Returns the falls, their standard errors and the p-values, for each of the ``sums``."""
        assert rows.target is not None
        stretch_of, repeats = self.dependence.stretch_of, times_tested(self.splits, len(weights))
        is_ordered = stretch_of is not None
        clusters = self.dependence.group_of % _MOST_CLUSTERS if stretch_of is None else stretch_of
        n_sums = int(sums.max()) + 1
        alone, beside = (Covariances(n_sums, clusters, repeats, is_ordered) for _ in "ab")
        # Waves need stretches of neighbouring rows, even where the folds' take from every class.
        by_waves = WaveCovariances(n_sums, find_stretches(self.dependence.group_of), repeats)
        with_target = [alone, by_waves] if is_ordered else [alone]
        whole_falls = []
        for model, (_, test) in zip(self.models, self.splits, strict=True):
            counted = test[weights[test] > 0]
            for block in model.blocks(rows.table, rows.target, weights, counted, sums, runtime):
                for each in with_target:
                    each.add(block.rows, weights[block.rows], block.values, block.targets)
                pair = block.values, block.residuals
                beside.add(
                    block.rows, weights[block.rows], *innovations(*pair) if is_ordered else pair
                )
                whole_falls.append(block.fall)

        # A column that only corrects another, as a town's population corrects its number of rooms,
        # may have no covariance with the target. It has one with what the others leave unexplained.
        falls, errors, _ = alone.test()
        by_test = [each.test()[2] for each in (*with_target, beside)]
        pvalues = np.minimum(len(by_test) * np.min(by_test, axis=0), 1)
        # First-order shares are scaled to add up to the whole fall, unless their sum is mere noise.
        if None not in whole_falls and falls.sum() > 2 * np.linalg.norm(errors):
            whole = sum(filter(None, whole_falls)) / (weights @ repeats)
            scale = whole / falls.sum() if whole > 0 else 1
            falls, errors = scale * falls, scale * errors
        return np.array([falls, errors, pvalues])


def _ways_to_split(folds: Folds, has_classes: bool) -> Iterator[tuple[Dependence, list[Split]]]:
    """Given a number of folds, we find how rows are alike. A user's splitter is used as it is."""
    rows, seed, n_rows = folds.rows, folds.settings.seed, folds.rows.table.n_rows
    assert rows.target is not None
    if not (is_auto(folds.cv) or is_integer(folds.cv)):
        splits = make_splits(folds.cv, rows, folds.split_params, has_classes, seed)
        groups = _given_groups(folds)
        # Folds that keep the rows' order suggest a series in time, whose neighbours are alike.
        is_ordered = groups is None and all((np.diff(test) == 1).all() for _, test in splits)
        group_of = np.arange(n_rows) if groups is None else groups
        yield Dependence(group_of, find_stretches(group_of) if is_ordered else None), splits
        return
    n_folds = AUTO_FOLDS if is_auto(folds.cv) else folds.cv
    for dependence in find_dependences(rows.table, rows.target, has_classes, _given_groups(folds)):
        group_of = dependence.group_of
        if dependence.stretch_of is not None:
            yield dependence, splits_in_order(dependence.stretch_of, n_folds, rows.target)
        else:
            together = {"groups": group_of} if group_of.max() + 1 < n_rows else {}
            yield dependence, make_splits(folds.cv, rows, together, has_classes, seed)


def _given_groups(folds: Folds) -> Indices | None:
    groups, n_rows = folds.split_params.get("groups"), folds.rows.table.n_rows
    return None if groups is None else numbered_groups(groups, n_rows)


def _row_weights(rows: TrainingSet) -> Floats:
    """Returns the weights that the model is trained with, which weigh the held-out loss too."""
    if (given := named(rows.fit_params, "sample_weight")) is None:
        return np.ones(rows.table.n_rows)
    weights = checked_weights(given, rows.table.n_rows)
    return weights / weights.max()


def _usable(splits: list[Split], weights: Floats) -> list[Split]:
    """Leaves out splits that test a single row, whose values against itself are all zero."""
    if splits := [(kept, test) for kept, test in splits if np.count_nonzero(weights[test]) > 1]:
        return splits
    raise ValueError(
        "ShapSelector compares held-out rows with each other, but no test set of cv has two that "
        "have any weight. Use fewer folds, or more rows."
    )


def _fold_model(folds: Folds, kept: Indices, classes: Any, like: FoldModel | None) -> FoldModel:
    training = training_rows(folds.rows, kept)
    assert training.target is not None
    # An early fold in time may well lack a class, and is scored on those that it has.
    if classes is not None and len(np.unique(training.target)) < 2:
        check_classes(training, classes)
    return FoldModel.of(train(folds.estimator, training, folds.settings), training.table, like)


def _join_near_copies(table: Table, group_of: Indices, used: Indices) -> Indices:
    """Returns each column's family. Copies divide their credit, so that each alone might fail."""
    ungrouped = used[np.bincount(group_of)[group_of[used]] == 1]
    joined = group_of.copy()
    joined[ungrouped] = group_of[find_originals(table, ungrouped)]
    return np.unique(joined, return_inverse=True)[1]
