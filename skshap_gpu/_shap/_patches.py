"""The methods of shap and joblib that ``accelerate_shap`` wraps.

Each method is replaced inside its class, so a patch also reaches code that imported the class
earlier. Importing this module imports shap, and applies no patch.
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

# For these libraries, this package says whether a model is supported: shap is slow to answer for
# the first three, and does not know the others. For any other model shap's answer stands, because a
# caller that is told "no" may go on to explain the model in other units.
_DECIDED_HERE = ("xgboost", "lightgbm", "catboost", "sksurv", "treelite")
_SUBMIT = "submit" if hasattr(LokyBackend, "submit") else "apply_async"  # before joblib 1.5


class _Patch:
    """A removable wrapper around one method, which another library may wrap as well."""

    def __init__(self, owner: type, name: str, replacement: Function) -> None:
        """``replacement`` takes the original method, and then that method's arguments."""
        self._owner, self._name, self._is_on = owner, name, True
        self._previous = inspect.getattr_static(owner, name)
        is_unbound = isinstance(self._previous, classmethod | staticmethod)
        original = self._previous.__func__ if is_unbound else self._previous

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return (
                replacement(original, *args, **kwargs) if self._is_on else original(*args, **kwargs)
            )

        self._wrapper = type(self._previous)(wrapper) if is_unbound else wrapper
        setattr(owner, name, self._wrapper)

    def remove(self) -> None:
        """Restores the original method. If another library has wrapped this wrapper, the wrapper
        has to stay, and from now on only passes calls through."""
        self._is_on = False
        if vars(self._owner).get(self._name) is self._wrapper:
            setattr(self._owner, self._name, self._previous)


def _init(original: Function, self: Any, *args: Any, **kwargs: Any) -> None:
    if type(self) is not shap.TreeExplainer:  # a subclass may rely on shap's internals
        original(self, *args, **kwargs)
        return
    self.__class__ = AcceleratedTreeExplainer  # as shap.Explainer turns itself into a subclass
    self.__init__(*args, **kwargs)


def _supports(original: Function, model: Any, masker: Any) -> bool:
    library = library_of(model)
    is_known = library is not None and library.package in _DECIDED_HERE
    if is_known and TreeExplainer.supports_model_with_masker(model, masker):
        return True
    return original(model, masker)


def _load(original: Function, cls: Any, in_file: Any, *args: Any, **kwargs: Any) -> Any:
    """Loads a file of this package's ``TreeExplainer``, and leaves any other file to shap.

    The first pickle tells the two apart: it is the explainer itself, where shap's is a class.
    """
    instantiates = kwargs.get("instantiate", args[2] if len(args) > 2 else True)
    if instantiates and in_file.seekable():
        start = in_file.tell()
        if isinstance(first := pickle.load(in_file), TreeExplainer):
            return first
        in_file.seek(start)
    return original(cls, in_file, *args, **kwargs)


def _submit(original: Function, self: Any, func: Function, *args: Any, **kwargs: Any) -> Any:
    return original(self, with_acceleration(func, f"{__name__}:switched_on"), *args, **kwargs)


_REPLACEMENTS: tuple[tuple[type, str, Function], ...] = (
    (shap.TreeExplainer, "__init__", _init),
    (shap.TreeExplainer, "supports_model_with_masker", _supports),
    (shap.Explainer, "load", _load),
    (LokyBackend, _SUBMIT, _submit),
)
_applied: list[_Patch] = []
_LOCK = threading.Lock()


def switch(on: bool) -> bool:
    """Applies or removes the patches. Returns whether they were applied before the call."""
    with _LOCK:
        was_on = bool(_applied)
        if on and not was_on:
            _applied.extend(_Patch(*each) for each in _REPLACEMENTS)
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
