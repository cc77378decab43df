"""Values that no row's own label has shaped: each from the model of the fold that left it out."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain
from typing import Any

import numpy as np
from scipy import sparse

from skshap_gpu._common import Floats, Indices
from skshap_gpu._engines._engine import Runtime, on_the_cpu
from skshap_gpu._explain._explainer import Explainer
from skshap_gpu._explain._results import Dense
from skshap_gpu._inputs._table import Table
from skshap_gpu._models._output import OutputTransform
from skshap_gpu._models._pipelines._steps import Steps
from skshap_gpu._training._estimators import with_search_settled, with_splits_cut
from skshap_gpu._training._fit_params import named
from skshap_gpu._training._fold_explainer import FoldExplainer, explain_fold
from skshap_gpu._training._folds import (
    Folds,
    Split,
    check_classes,
    is_auto,
    make_splits,
    times_tested,
    training_rows,
    with_queries,
)
from skshap_gpu._training._kept_steps import find_steps_to_keep, with_kept_steps
from skshap_gpu._training._optimism import Targets
from skshap_gpu._training._side_by_side import train_each
from skshap_gpu._training._stand_ins import ATTEMPTS, Attempt, with_stand_ins
from skshap_gpu._training._train import Reading, start_training


@dataclass(frozen=True)
class Fold:
    """A fold's model, and the rows that were left out of it."""

    explainer: FoldExplainer
    rows: Indices
    predictions: Floats | None  # for those rows, if cv is "auto"


def cross_fit(folds: Folds, whole: Explainer, runtime: Runtime, is_sparse: bool) -> Any:
    """Returns each row's out-of-fold values, or None if cv is "auto" and finds them needless.

    ``whole`` explains the model of all the rows, and its columns are those of the result.
    """
    table = folds.rows.table
    if is_auto(folds.cv) and (folds.rows.target is None or table.n_rows < 2):
        return None
    fitter = FoldFitter(folds, whole, runtime.n_threads)
    if not is_auto(folds.cv):
        return _gather(fitter.train(fitter.splits), table, whole, runtime, is_sparse)[0]

    first = next(fitter.train(fitter.splits[:1]))
    if fitter.is_harmless(first.rows, first.predictions, is_sample=True):
        return None
    every = chain([first], fitter.train(fitter.splits[1:]))
    values, predictions = _gather(every, table, whole, runtime, is_sparse)
    # One fold of a small table can show little, where all of them together show more.
    rows = np.concatenate([rows for _, rows in fitter.splits])
    return None if fitter.is_harmless(rows, np.vstack(predictions), is_sample=False) else values


def _gather(
    folds: Iterable[Fold], table: Table, whole: Explainer, runtime: Runtime, is_sparse: bool
) -> tuple[Any, list[Any]]:
    """Returns the values in the table's order, and each fold's predictions."""
    held_out, blocks, predictions = [], [], []
    values = None if is_sparse else Dense(table, whole.selection.columns.count).values
    with runtime.with_progress(table.n_rows) as shown, table.device():
        for fold in folds:
            block = fold.explainer.values(table.take(fold.rows), shown, is_sparse)
            if values is None:
                blocks.append(block)
            else:
                values[fold.rows] = block
            held_out.append(fold.rows)
            predictions.append(fold.predictions)
    if values is None:
        values = sparse.vstack(blocks, "csr")[np.argsort(np.concatenate(held_out))]
    return values, predictions


class FoldFitter:
    """Trains the folds' models, and compares them with the model of all the rows."""

    def __init__(self, folds: Folds, whole: Explainer, n_threads: int) -> None:
        self._n_threads = n_threads
        self._whole, self._is_auto, self._estimator = whole, is_auto(folds.cv), folds.estimator
        # A seed makes the result the same at every call, in whichever order the threads run.
        self._settings = replace(folds.settings, seed=folds.settings.seed or 0)
        rows = replace(folds.rows, table=folds.rows.table.on_host())
        if self._is_auto:
            self._estimator, params = with_search_settled(
                folds.estimator, whole.origin.estimator, rows.fit_params
            )
            rows = replace(rows, fit_params=params)
        self._rows = rows = with_queries(rows, folds.estimator)
        self._stratify = whole.origin.classes is not None and getattr(rows.target, "ndim", 0) == 1
        self.splits = make_splits(
            folds.cv, rows, folds.split_params, self._stratify, self._settings.seed
        )
        if (times_tested(self.splits, rows.table.n_rows) != 1).any():
            raise ValueError(
                "cv must put every row in exactly one test set, or some would get no value or "
                "several. Use a splitter such as KFold or GroupKFold."
            )

    def train(self, splits: list[Split]) -> Iterator[Fold]:
        steps = self._steps_to_keep if self._is_auto else []
        jobs = [partial(self._start, split, ATTEMPTS[0], steps) for split in splits]
        # The model of all the rows has given the same warnings already.
        with warnings.catch_warnings(action="ignore"):
            readings = train_each(self._estimator, self._rows, jobs, self._n_threads)
        for split in splits:
            with warnings.catch_warnings(action="ignore"):
                fold = self._finish(split, next(readings))
            yield fold

    def is_harmless(self, rows: Indices, predictions: Floats | None, is_sample: bool) -> bool:
        """Returns whether these rows' own labels make no difference worth having folds for."""
        whole, training = self._whole, self._rows
        assert training.target is not None
        assert predictions is not None
        # An offset, a ranking or an unknown link leaves no prediction to compare with the target.
        if (
            whole.request.has_offset
            or training.queries is not None
            or not whole.ensemble.knows_links
        ):
            return False
        # A stack may weigh a member negatively. What its members owe to a row's label can then
        # cancel in the prediction, and still show in the values.
        if whole.ensemble.has_stack:
            return False
        weights = named(training.fit_params, "sample_weight")
        targets = Targets.of(
            training.target, whole.origin.classes, whole.ensemble.n_outputs, weights
        )
        if targets is None:
            return False
        seen = self._predict(whole, rows)
        return targets.optimism(rows, seen, predictions).is_harmless(is_sample)

    @cached_property
    def _steps_to_keep(self) -> Steps:
        with warnings.catch_warnings(action="ignore"):
            return find_steps_to_keep(self._estimator, self._whole.origin.estimator, self._rows)

    def _start(self, split: Split, attempt: Attempt, steps: Steps, estimator: Any) -> Reading:
        """An error is kept for when the model is read, so that it stops no other fold."""
        try:
            if self._is_auto:
                is_classifier = self._whole.origin.classes is not None
                training = with_stand_ins(self._rows, split, is_classifier, attempt)
            else:
                training = training_rows(self._rows, split[0])
                if self._stratify:
                    check_classes(training, self._whole.origin.classes)
            estimator = with_kept_steps(estimator, steps)
            if not attempt.keeps_size:
                assert training.positions is not None
                estimator = with_splits_cut(estimator, training.positions, self._rows.table.n_rows)
            return start_training(estimator, training, self._settings)
        except Exception as error:  # each library has error types of its own
            return partial(_raise, error)

    def _finish(self, split: Split, reading: Reading) -> Fold:
        if not self._is_auto:
            return self._finish_as_asked(split, reading)
        try:
            return self._read(split, reading)
        except Exception as error:  # as an encoder raises at a label that it has not seen
            for attempt in ATTEMPTS[1:]:
                with suppress(Exception):
                    return self._try_again(split, attempt)
            error.add_note(
                'This happened in one of the folds that cv="auto" trains, so that no '
                "row's values carry its own label. If that does not matter, set cv=None."
            )
            raise

    def _finish_as_asked(self, split: Split, reading: Reading) -> Fold:
        """The user's own folds fit every step again, unless the columns then fail to match."""
        fold = self._read(split, reading)
        if fold.explainer.wanted is None or not self._steps_to_keep:
            return fold
        return self._try_again(split, ATTEMPTS[0])

    def _try_again(self, split: Split, attempt: Attempt) -> Fold:
        return self._read(split, self._start(split, attempt, self._steps_to_keep, self._estimator))

    def _read(self, split: Split, reading: Reading) -> Fold:
        kept, held_out = split
        table = self._rows.table.take(kept)
        found = explain_fold(reading(), table, self._settings, self._whole)
        predictions = self._predict(found.explainer, held_out) if self._is_auto else None
        return Fold(found, held_out, predictions)

    def _predict(self, explainer: Explainer, rows: Indices) -> Floats:
        """This runs on the CPU, so that every machine comes to the same decision."""
        ensemble = explainer.ensemble
        transform = (OutputTransform.of if ensemble.knows_links else OutputTransform.raw)(ensemble)
        in_order = np.sort(rows)  # on which some steps rely
        found = explainer.solver.predictor.predict(
            self._rows.table.take(in_order), transform, on_the_cpu()
        )
        return found[in_order.searchsorted(rows)]


def _raise(error: Exception) -> Any:
    raise error
