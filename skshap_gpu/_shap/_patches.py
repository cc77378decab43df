"""The methods that ``accelerate_shap`` replaces. Importing this imports shap, and changes nothing.

They are replaced inside shap's classes, so it does not matter who has already imported those.
"""

from __future__ import annotations

import functools
import pickle
import sys
import threading
from collections.abc import Callable, Sized
from typing import Any

import joblib
import shap

from skshap_gpu._models._readers import library_of
from skshap_gpu._shap._accelerate import call_accelerated
from skshap_gpu._shap._accelerated import SHAPS_INIT, AcceleratedTreeExplainer
from skshap_gpu._shap._tree_explainer import TreeExplainer

# shap takes long to say that it reads the first three, and does not know the others. Of any other
# model it is asked itself, since a library that hears "no" may go on to explain other units.
_ANSWERED_HERE = ("xgboost", "lightgbm", "catboost", "sksurv", "treelite")
_SHAPS_SUPPORTS = shap.TreeExplainer.supports_model_with_masker
_SHAPS_LOAD = shap.Explainer.load.__func__
_JOBLIBS_CALL = joblib.Parallel.__call__
_LOCK = threading.Lock()


@functools.wraps(SHAPS_INIT)
def _init(self: Any, *args: Any, **kwargs: Any) -> None:
    if type(self) is not shap.TreeExplainer:  # a subclass may rely on shap's insides
        SHAPS_INIT(self, *args, **kwargs)
        return
    self.__class__ = AcceleratedTreeExplainer  # as shap.Explainer turns itself into a subclass
    self.__init__(*args, **kwargs)


@functools.wraps(_SHAPS_SUPPORTS)
def _supports(model: Any, masker: Any) -> bool:
    library = library_of(model)
    is_ours = library is not None and library.package in _ANSWERED_HERE
    if is_ours and TreeExplainer.supports_model_with_masker(model, masker):
        return True
    return _SHAPS_SUPPORTS(model, masker)


@functools.wraps(_SHAPS_LOAD)
def _load(cls: Any, in_file: Any, *args: Any, **kwargs: Any) -> Any:
    """shap's files begin with a class, and those of our ``TreeExplainer`` with the explainer."""
    instantiates = kwargs.get("instantiate", args[2] if len(args) > 2 else True)
    if instantiates and in_file.seekable():
        start = in_file.tell()
        if isinstance(first := pickle.load(in_file), TreeExplainer):
            return first
        in_file.seek(start)
    return _SHAPS_LOAD(cls, in_file, *args, **kwargs)


@functools.wraps(_JOBLIBS_CALL)
def _in_parallel(self: Any, iterable: Any) -> Any:
    """joblib's workers have a shap of their own, so a task brings the acceleration along. Only
    the tasks of packages that use shap do, or every worker would have to import it."""
    uses_shap = functools.cache(_uses_shap)

    def wrapped(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        module = getattr(getattr(function, "func", function), "__module__", None)
        if uses_shap(str(module).partition(".")[0]):
            return call_accelerated, (function, *args), kwargs
        return function, args, kwargs

    tasks = (wrapped(*task) for task in iterable)
    return _JOBLIBS_CALL(self, list(tasks) if isinstance(iterable, Sized) else tasks)


def _uses_shap(package: str) -> bool:
    """Returns whether one of the package's modules has imported shap, or one of its explainers."""
    if package == "skshap_gpu":  # whose own tasks never do
        return False
    marks = {id(shap), id(shap.explainers), id(shap.Explainer), id(shap.TreeExplainer)}
    modules = [each for name, each in sys.modules.copy().items() if name.split(".")[0] == package]
    names = (getattr(module, "__dict__", {}).copy() for module in modules)
    return any(not marks.isdisjoint(map(id, each.values())) for each in names)


_OURS: dict[tuple[type, str], Any] = {
    (shap.TreeExplainer, "__init__"): _init,
    (shap.TreeExplainer, "supports_model_with_masker"): staticmethod(_supports),
    (shap.Explainer, "load"): classmethod(_load),
    (joblib.Parallel, "__call__"): _in_parallel,
}
_SHAPS = {(owner, name): vars(owner)[name] for owner, name in _OURS}


def switch(on: bool) -> bool:
    """Returns whether it was on before."""
    with _LOCK:
        was_on = shap.TreeExplainer.__init__ is _init
        for (owner, name), method in (_OURS if on else _SHAPS).items():
            setattr(owner, name, method)
    return was_on
