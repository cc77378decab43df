"""The steps of the transformer's ``fit``, and the check that later tables have its columns."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
from sklearn.utils.validation import validate_data

from skshap_gpu._explain._prepare import check_not_empty, prepare, read_fitted
from skshap_gpu._explain._targets import as_target, check_index
from skshap_gpu._forest._rules import check_header
from skshap_gpu._inputs._table import Table
from skshap_gpu._models._features import Features
from skshap_gpu._models._unwrap import is_trained, needs_target, paths_in
from skshap_gpu._models._wrappers._support import check_explainable
from skshap_gpu._sklearn._contract import mark_stored_names, runtime_of, settings_of
from skshap_gpu._training._estimators import default_model, resolve_task
from skshap_gpu._training._fit_params import bare_name
from skshap_gpu._training._folds import Folds, is_auto
from skshap_gpu._training._routing import FitArguments, route
from skshap_gpu._training._train import TrainingSet, train, training_set

_FITTED_ATTRIBUTES = (
    *("_explainer", "estimator_", "classes_", "n_outputs_", "expected_value_", "cross_fitted_"),
    *("_support", "_header", "scores_", "standard_errors_", "pvalues_"),
    *("n_features_in_", "feature_names_in_", "_fitted_with"),
)


@contextmanager
def all_or_nothing(transformer: Any) -> Iterator[None]:
    """Clears the fitted attributes before a fit, and again if that fit fails."""
    _forget(transformer)
    try:
        yield
    except BaseException:
        _forget(transformer)
        raise


def _forget(transformer: Any) -> None:
    for name in _FITTED_ATTRIBUTES:
        vars(transformer).pop(name, None)


def fit(transformer: Any, table: Table | None, y: Any, params: dict[str, Any]) -> Folds | None:
    """Sets the fitted attributes. Returns the folds that ``cv`` asks for, still untrained."""
    settings, estimator, folds = settings_of(transformer), transformer.estimator, None
    runtime = runtime_of(transformer)
    if table is not None:
        record_columns(transformer, table)
    with nullcontext() if table is None else table.device(), runtime.preparing():
        arguments = route(transformer, params)
        if _is_explained_as_it_is(estimator, transformer.cv):
            model, columns = read_fitted(estimator, table, settings)
            if table is None:
                record_columns(transformer, columns)
            explainer = prepare(model, columns, settings, paths_in(estimator))
        elif table is None:
            raise ValueError("fit needs X to train the model. Pass X and y, or a fitted estimator.")
        else:
            estimator, rows = what_to_train(transformer, table, y, arguments, runtime.n_threads)
            explainer = prepare(model := train(estimator, rows, settings), table, settings)
            if transformer.cv is not None:
                folds = Folds(estimator, rows, settings, transformer.cv, arguments.for_splitter)
    transformer.expected_value_ = explainer.expected_value(runtime).copy()
    transformer.n_outputs_ = explainer.selection.columns.n_outputs
    transformer.estimator_, transformer._explainer = model.estimator, explainer
    transformer.cross_fitted_ = False
    mark_stored_names(vars(transformer))
    if model.classes is not None:
        transformer.classes_ = model.classes
    return folds


def what_to_train(
    transformer: Any, table: Table, y: Any, arguments: FitArguments, n_threads: int
) -> tuple[Any, TrainingSet]:
    """Returns the user's estimator or the default model, and the rows to train it on."""
    estimator = transformer.estimator
    target = as_target(y, table.n_rows) if needs_target(estimator) else None
    by_row = arguments.for_model | arguments.for_splitter | {"y": None if target is None else y}
    for name, column in by_row.items():
        if not bare_name(name).startswith("eval_"):
            check_index(table, column, name)
    if estimator is None:
        assert target is not None
        task = resolve_task(transformer.task, y, target)
        estimator = default_model(task, table.n_rows, n_threads)
        estimator.set_params(**transformer._default_model_params())
    return estimator, training_set(estimator, table, target, arguments)


def _is_explained_as_it_is(estimator: Any, cv: Any) -> bool:
    if estimator is not None:
        check_explainable(estimator)
    if is_trained(estimator) and cv is not None and not is_auto(cv):
        raise ValueError(
            "cv trains a model for each fold, but the estimator is already fitted. Pass "
            "an unfitted estimator, or leave cv out."
        )
    return is_trained(estimator)


def record_columns(transformer: Any, table: Table) -> None:
    check_not_empty(table)
    validate_data(transformer, _for_scikit_learn(table), skip_check_array=True)
    if table.names:  # scikit-learn does not find the names in every kind of frame
        transformer.feature_names_in_ = np.array(list(map(str, table.names)), object)


def check_columns_of_fit(transformer: Any, table: Table, features: Features) -> None:
    # scikit-learn's check takes longer than explaining a row, so it runs only if it may object.
    if not features.is_like(table):
        validate_data(transformer, _for_scikit_learn(table), reset=False, skip_check_array=True)
        check_header(table.header, features.input_header, "the table given to fit")


def _for_scikit_learn(table: Table) -> Any:
    """Returns the table to show to ``validate_data``.

    scikit-learn ignores column labels that are not text, and refuses a mix of kinds. So a table
    without text names is shown as an empty array of the same width.
    """
    return table.source if table.names else np.empty((0, table.n_columns))
