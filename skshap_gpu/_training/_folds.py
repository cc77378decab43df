"""Values that no row's own label has shaped: each from the model of the fold that left it out."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse

from skshap_gpu._common import Indices, is_integer, is_listing
from skshap_gpu._explain._explainer import Explainer, Runtime
from skshap_gpu._explain._importances import Importances
from skshap_gpu._explain._prepare import Settings, prepare_solver
from skshap_gpu._explain._results import Dense
from skshap_gpu._explain._selection import group_features
from skshap_gpu._models._ensemble import Ensemble
from skshap_gpu._models._features import Features, describe_features
from skshap_gpu._models._read import given_offset
from skshap_gpu._training._estimators import is_unseeded_splitter
from skshap_gpu._training._train import TrainingSet, train

Split = tuple[Indices, Indices]  # the rows to train on, and those to test


@dataclass(frozen=True)
class Folds:
    """An unfitted estimator, the rows to train it on, and how to divide those."""

    estimator: Any
    rows: TrainingSet
    settings: Settings
    cv: Any
    split_params: dict[str, Any]

    def out_of_fold_values(self, whole: Explainer, runtime: Runtime, is_sparse: bool) -> Any:
        """``whole`` explains the model of all the rows, and its columns are those of the result."""
        table = self.rows.table
        with runtime.with_progress(table.n_rows) as shown, table.device():
            if is_sparse:
                found = [
                    (rows, e.sparse(table.take(rows), shown)) for e, rows in self.explainers(whole)
                ]
                held_out, parts = zip(*found, strict=True)
                return sparse.vstack(parts, "csr")[np.argsort(np.concatenate(held_out))]
            values = Dense(table, whole.selection.columns.count).values
            for explainer, rows in self.explainers(whole):
                values[rows] = explainer.dense(table.take(rows), shown)
            return values

    def explainers(self, whole: Explainer) -> Iterator[tuple[Explainer, Indices]]:
        """Trains each fold's model in turn, and yields its explainer and the rows left out of
        it."""
        target, seed = self.rows.target, self.settings.seed
        stratify = whole.classes is not None and target is not None and target.ndim == 1
        splits = make_splits(self.cv, self.rows, self.split_params, stratify, seed)
        if (times_tested(splits, self.rows.table.n_rows) != 1).any():
            raise ValueError(
                "cv must put every row in exactly one test set, or some would get no value or "
                "several. Use a splitter such as KFold or GroupKFold."
            )
        for kept, rows in splits:
            training = training_rows(self.rows, kept)
            if stratify:
                check_classes(training, whole.classes)
            yield self._explainer(training, whole), rows

    def _explainer(self, training: TrainingSet, whole: Explainer) -> Explainer:
        settings, selection = self.settings, whole.selection
        model = train(self.estimator, training, settings)
        model = given_offset(model) if settings.with_offset else model
        _check_outputs(model.ensemble, whole.ensemble)
        features = describe_features(model.ensemble, training.table, selection.features.input_names)
        if isinstance(settings.feature_groups, str):
            group_of = group_features("input", features)[0]
        else:
            group_of = _match_groups(features, selection.features, selection.columns.group_of)
        outputs = whole.solver.request.outputs
        solver = prepare_solver(model, training.table, settings, outputs, group_of)
        columns = replace(selection.columns, group_of=group_of)
        selection = replace(selection, columns=columns, features=features)
        return Explainer(solver, selection, Importances(), model.estimator, classes=model.classes)


def check_classes(training: TrainingSet, classes: Any) -> None:
    assert training.target is not None
    if len(absent := np.setdiff1d(classes, training.target)):
        raise ValueError(
            f"A fold's training rows lack the class {absent.tolist()[0]!r}. Use a stratified "
            "splitter, or merge or drop the rarest classes."
        )


def _check_outputs(fold: Ensemble, whole: Ensemble) -> None:
    if (fold.n_outputs, fold.link) != (whole.n_outputs, whole.link):
        raise ValueError(
            f"A fold's model has {fold.n_outputs} output(s) with the link {fold.link.name!r}, "
            f"but the model of all rows has {whole.n_outputs} with {whole.link.name!r}, so "
            "their values cannot share columns. Give every fold rows of every class, and "
            "search only among models with the same units."
        )


def _match_groups(fold: Features, whole: Features, group_of: Indices) -> Indices:
    """Returns the group of each of a fold's features. Its encoders may have met other levels."""
    if fold.names == whole.names:
        return group_of
    by_name = dict(zip(whole.names, group_of.tolist(), strict=True))
    by_source: dict[int, set[int]] = {}
    for source, group in zip(
        () if whole.sources is None else whole.sources, group_of, strict=False
    ):
        by_source.setdefault(source, set()).add(group)
    groups = []
    for feature, name in enumerate(fold.names):
        shared = set() if fold.sources is None else by_source.get(fold.sources[feature], set())
        if len(shared) != 1 and (name not in by_name or fold.sources is None):
            raise ValueError(
                f"A fold's pipeline makes the feature {name!r}, which matches no column of the "
                'model trained on all rows. Use feature_groups="input", or fix the features that '
                "the steps make, such as an encoder's categories."
            )
        groups.append(min(shared) if len(shared) == 1 else by_name[name])
    return np.array(groups)


def make_splits(
    cv: Any, training: TrainingSet, split_params: dict[str, Any], stratify: bool, seed: int | None
) -> list[Split]:
    splitter = _splitter(cv, split_params.get("groups") is not None, stratify, seed)
    rows, X = np.arange(training.table.n_rows), training.table.on_host().source
    splits = [
        (_chosen_rows(rows, kept), _chosen_rows(rows, test))
        for kept, test in splitter.split(X, training.target, **split_params)
    ]
    if any(np.isin(test, kept).any() for kept, test in splits):
        raise ValueError("cv trains a fold on its own test rows. Keep the two sets apart.")
    return splits


def times_tested(splits: list[Split], n_rows: int) -> Indices:
    tested = np.concatenate([np.empty(0, np.int64), *(test for _, test in splits)])
    return np.bincount(tested, minlength=n_rows)


def training_rows(training: TrainingSet, kept: Indices) -> TrainingSet:
    n_rows = training.table.n_rows
    params = {name: _rows_of(value, kept, n_rows) for name, value in training.fit_params.items()}
    target = None if training.target is None else training.target[kept]
    return replace(training, table=training.table.take(kept), target=target, fit_params=params)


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


def _splitter(cv: Any, has_groups: bool, stratify: bool, seed: int | None) -> Any:
    from sklearn import model_selection  # which is slow to import

    if is_unseeded_splitter(cv):
        cv = copy.copy(cv)
        cv.random_state = seed
    if not is_integer(cv):
        return model_selection.check_cv(cv)
    if has_groups:
        kind = model_selection.StratifiedGroupKFold if stratify else model_selection.GroupKFold
    else:
        kind = model_selection.StratifiedKFold if stratify else model_selection.KFold
    return kind(cv, shuffle=True, random_state=seed)


def _rows_of(value: Any, rows: Indices, n_rows: int) -> Any:
    """Cuts a fit parameter down to a fold, if it has an entry for each row."""
    per_row = not sparse.issparse(value) and is_listing(value) and len(value) == n_rows
    return np.asarray(value)[rows] if per_row else value
