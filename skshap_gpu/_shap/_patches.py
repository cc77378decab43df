"""The methods that ``accelerate_shap`` wraps. Importing this imports shap, and changes nothing.

They are wrapped inside their classes, so it does not matter who has already imported those.
"""

from __future__ import annotations

import functools
import inspect
import pickle
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import shap
from joblib.parallel import LokyBackend

from skshap_gpu._models._readers import library_of
from skshap_gpu._shap._accelerated import AcceleratedTreeExplainer
from skshap_gpu._shap._tree_explainer import TreeExplainer
from skshap_gpu._shap._workers import with_acceleration

Function = Callable[..., Any]

# shap takes long to say that it reads the first three, and does not know the others. Of any other
# model it is asked itself, since a library that hears "no" may go on to explain other units.
_ANSWERED_HERE = ("xgboost", "lightgbm", "catboost", "sksurv", "treelite")
_SUBMIT = "submit" if hasattr(LokyBackend, "submit") else "apply_async"  # before joblib 1.5


class _Patch:
    """Our wrapper around a method, which another library may have wrapped before, or may later."""

    def __init__(self, owner: type, name: str, ours: Function) -> None:
        """``ours`` takes the method that it wraps, and then that method's arguments."""
        self._owner, self._name, self._is_on = owner, name, True
        self._previous = inspect.getattr_static(owner, name)
        is_unbound = isinstance(self._previous, classmethod | staticmethod)
        theirs = self._previous.__func__ if is_unbound else self._previous

        @functools.wraps(theirs)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return ours(theirs, *args, **kwargs) if self._is_on else theirs(*args, **kwargs)

        self._wrapper = type(self._previous)(wrapper) if is_unbound else wrapper
        setattr(owner, name, self._wrapper)

    def remove(self) -> None:
        """Under another library's wrapper, ours has to stay, and only passes calls on."""
        self._is_on = False
        if vars(self._owner).get(self._name) is self._wrapper:
            setattr(self._owner, self._name, self._previous)


def _init(theirs: Function, self: Any, *args: Any, **kwargs: Any) -> None:
    if type(self) is not shap.TreeExplainer:  # a subclass may rely on shap's insides
        theirs(self, *args, **kwargs)
        return
    self.__class__ = AcceleratedTreeExplainer  # as shap.Explainer turns itself into a subclass
    self.__init__(*args, **kwargs)


def _supports(theirs: Function, model: Any, masker: Any) -> bool:
    library = library_of(model)
    is_ours = library is not None and library.package in _ANSWERED_HERE
    if is_ours and TreeExplainer.supports_model_with_masker(model, masker):
        return True
    return theirs(model, masker)


def _load(theirs: Function, cls: Any, in_file: Any, *args: Any, **kwargs: Any) -> Any:
    """shap's files begin with a class, and those of our ``TreeExplainer`` with the explainer."""
    instantiates = kwargs.get("instantiate", args[2] if len(args) > 2 else True)
    if instantiates and in_file.seekable():
        start = in_file.tell()
        if isinstance(first := pickle.load(in_file), TreeExplainer):
            return first
        in_file.seek(start)
    return theirs(cls, in_file, *args, **kwargs)


def _submit(theirs: Function, self: Any, func: Function, *args: Any, **kwargs: Any) -> Any:
    return theirs(self, with_acceleration(func, f"{__name__}:switched_on"), *args, **kwargs)


_OURS: tuple[tuple[type, str, Function], ...] = (
    (shap.TreeExplainer, "__init__", _init),
    (shap.TreeExplainer, "supports_model_with_masker", _supports),
    (shap.Explainer, "load", _load),
    (LokyBackend, _SUBMIT, _submit),
)
_applied: list[_Patch] = []
_LOCK = threading.Lock()


def switch(on: bool) -> bool:
    """Returns whether it was on before."""
    with _LOCK:
        was_on = bool(_applied)
        if on and not was_on:
            _applied.extend(_Patch(*each) for each in _OURS)
        while _applied and not on:
            _applied.pop().remove()
    return was_on


@contextmanager
def switched_on() -> Iterator[None]:
    """Keeps the patches applied while a worker runs one batch of tasks."""
    was_on = switch(on=True)
    try:
        yield
    finally:
        if not was_on:
            switch(on=False)
