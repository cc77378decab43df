"""Fitted tree models of each library, read into the neutral forest.

A reader is a module that ends with a ``Library``. It imports its library only once it is handed
one of that library's models.
"""

from __future__ import annotations

from typing import Any

from sklearn.utils.validation import check_is_fitted

from skshap_gpu._common import class_names
from skshap_gpu._models._readers._catboost import CATBOOST
from skshap_gpu._models._readers._causal_forests import CAUSALML, ECONML
from skshap_gpu._models._readers._gpboost import GPBOOST
from skshap_gpu._models._readers._library import Library
from skshap_gpu._models._readers._lightgbm import LIGHTGBM
from skshap_gpu._models._readers._ngboost import NGBOOST
from skshap_gpu._models._readers._onnx import ONNX
from skshap_gpu._models._readers._pyod import PYOD
from skshap_gpu._models._readers._scikit_learn import SCIKIT_LEARN
from skshap_gpu._models._readers._scikit_survival import SCIKIT_SURVIVAL
from skshap_gpu._models._readers._spark import SPARK
from skshap_gpu._models._readers._tree_dicts import TREE_DICTS
from skshap_gpu._models._readers._treelite import TREELITE
from skshap_gpu._models._readers._unsupported import unsupported
from skshap_gpu._models._readers._xgboost import XGBOOST

LIBRARIES = (
    *(XGBOOST, LIGHTGBM, CATBOOST, SCIKIT_LEARN, SPARK, GPBOOST, NGBOOST, PYOD, ECONML, CAUSALML),
    *(SCIKIT_SURVIVAL, TREELITE, ONNX, TREE_DICTS),
)
_BY_CLASS = {f"{each.package}.{name}": each for each in LIBRARIES for name in each.classes}


def library_of(model: Any) -> Library | None:
    """Returns the library whose reader takes the model's class or one of its bases, if any does."""
    library = next(filter(None, map(_BY_CLASS.get, class_names(model))), None)
    return library if library and library.takes(model) else None


def is_fitted(model: Any) -> bool:
    """Returns whether the model is trained, and False for an object that is not a model."""
    if library := library_of(model):
        return bool(library.is_fitted(model))
    try:
        check_is_fitted(model)
    except (AttributeError, TypeError, ValueError):
        return False
    return True


def supported_library(model: Any) -> Library:
    """Raises ``TypeError`` unless a reader takes this kind of model, fitted or not."""
    if library := library_of(model):
        return library
    parts = {} if isinstance(model, type) else getattr(model, "__dict__", {})
    readable = [name for name, part in parts.items() if library_of(part) and is_fitted(part)]
    raise unsupported(model, readable)
