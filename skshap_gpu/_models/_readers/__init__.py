"""Fitted tree models of each library, read into the neutral forest.

A reader is a module with ``MODEL_CLASSES`` (the names of the classes it takes), ``is_fitted``,
``columns`` and ``read``. It imports its library only once it is handed one of that library's
models.
"""

from __future__ import annotations

import inspect
from types import ModuleType
from typing import Any

from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import check_is_fitted

from skshap_gpu._forest import Header, InputRules
from skshap_gpu._forest._headers import spelled_like
from skshap_gpu._models._classes import class_names
from skshap_gpu._models._readers import _catboost, _lightgbm, _sklearn, _spark, _xgboost
from skshap_gpu._models._readers._names import given_names
from skshap_gpu._models._readers._probe import check_reading
from skshap_gpu._models._readers._reading import LabelSource, Reading
from skshap_gpu._models._readers._statistics_probe import check_statistics

__all__ = [
    "LabelSource",
    "Reading",
    "check_model_takes",
    "check_supported",
    "is_fitted",
    "library_of",
    "may_skip_trees",
    "may_sort_outputs",
    "read_model",
]

# By the name of the package that defines the model's class.
_READERS: dict[str, ModuleType] = {
    "xgboost": _xgboost,
    "lightgbm": _lightgbm,
    "catboost": _catboost,
    "sklearn": _sklearn,
    "pyspark": _spark,
}
_LIBRARIES = {
    f"{library}.{name}": library
    for library, reader in _READERS.items()
    for name in reader.MODEL_CLASSES
}


def read_model(model: Any, table: LabelSource) -> Reading:
    """A fitted model in neutral form, checked against the model's own predictions."""
    library = _fitted_library(model)
    reading: Reading = _READERS[library].read(model, table)
    if reading.statistics is None:
        check_reading(reading, library)
    else:
        check_statistics(reading, reading.statistics)
    return reading


def check_model_takes(model: Any, width: int, header: Header | None) -> None:
    """Raise ``ValueError`` for a table with the wrong columns, before a reader looks in it."""
    library = _fitted_library(model)
    n_features, stored = _READERS[library].columns(model)
    # Mere numbering names nothing, unless the table is numbered the same way.
    is_same_set = sorted(stored) == sorted(spelled_like(header or (), tuple(stored)))
    expected = given_names(stored) if is_same_set else given_names(stored, "f", "Column_", "")
    rules = InputRules(feature_names=expected, spaces_as_underscores=library == "lightgbm")
    rules.check_columns(n_features, width, header)


def library_of(model: Any) -> str | None:
    """The library whose reader takes the model's class or one of its bases, if any does."""
    return next(filter(None, map(_LIBRARIES.get, class_names(model))), None)


def is_fitted(model: Any) -> bool:
    """Whether the model is trained. False for whatever is not a model."""
    if library := library_of(model):
        return bool(_READERS[library].is_fitted(model))
    try:
        check_is_fitted(model)
    except (AttributeError, TypeError, ValueError):
        return False
    return True


def may_skip_trees(model: Any) -> bool:
    """Whether its ``predict`` may stop short of a row's last trees."""
    return library_of(model) == "lightgbm" and _lightgbm.may_skip_trees(model)


def may_sort_outputs(model: Any) -> bool:
    """Whether its ``predict`` may put a row's outputs in order, which values do not follow."""
    return library_of(model) == "xgboost" and _xgboost.has_quantiles(model)


def check_supported(model: Any) -> None:
    """Raise ``TypeError`` unless a reader takes this kind of model, fitted or not."""
    _supported_library(model)


def _fitted_library(model: Any) -> str:
    library = _supported_library(model)
    if not is_fitted(model):
        raise NotFittedError(f"This {type(model).__name__} is not fitted. Train it first.")
    return library


def _supported_library(model: Any) -> str:
    if library := library_of(model):
        return library
    if isinstance(model, type):
        raise TypeError(f"Pass a model, such as {model.__name__}(), and not its class.")
    if inspect.isroutine(model):
        raise TypeError(
            "Pass the model itself, and not a function such as its predict: the values come from "
            "its trees. Choose their units with model_output."
        )
    supported = "; ".join(
        f"{library}: {', '.join(reader.MODEL_CLASSES)}" for library, reader in _READERS.items()
    )
    raise TypeError(
        f"{type(model).__name__} is not a supported tree model: only a sum of trees has exact "
        f"tree SHAP values. Use one of these, or a subclass of one. {supported}."
    )
