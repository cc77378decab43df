"""How the checks call a library's code or a user's: silently, from any thread, and after a fork."""

from __future__ import annotations

import os
import threading
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar, copy_context
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import joblib
import numpy as np
from sklearn import config_context, get_config

_Arguments = ParamSpec("_Arguments")
_Answer = TypeVar("_Answer")

_is_silenced = ContextVar("is_silenced", default=False)
_FIRST_PROCESS = os.getpid()
_started_in = threading.local()


class _MatchesWhileSilenced(type):
    """A metaclass that makes every warning a subclass while the thread is in ``silenced``."""

    def __subclasscheck__(cls, subclass: type) -> bool:
        return subclass is cls or _is_silenced.get()


class _SilencedWarning(Warning, metaclass=_MatchesWhileSilenced):
    """A category for a filter, which matches every warning of a thread that is in ``silenced``."""


@contextmanager
def silenced() -> Iterator[None]:
    """Hides the warnings of the current thread only.

    ``warnings.catch_warnings`` would replace the filters of the whole process. If two threads use
    it at overlapping times, they can leave every warning ignored for good.
    """
    filters: Any = warnings.filters
    entry, token = ("ignore", None, _SilencedWarning, None, 0), _is_silenced.set(True)
    filters.insert(0, entry)
    try:
        with np.errstate(all="ignore"):
            yield
    finally:
        _is_silenced.reset(token)
        with suppress(ValueError):  # The code that was called may have reset the filters.
            filters.remove(entry)


def safe_after_fork(function: Callable[_Arguments, _Answer]) -> Callable[_Arguments, _Answer]:
    """In a forked process, runs the function on a new thread.

    GNU OpenMP keeps a team of workers for each thread that has used it. A fork copies the team but
    not its workers, so LightGBM, XGBoost and scikit-learn would wait for them for ever. A new
    thread gets a new team, however deep in a pipeline or a user's code the library is called.
    """

    @wraps(function)
    def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Answer:
        if getattr(_started_in, "process", _FIRST_PROCESS) == os.getpid():
            return function(*args, **kwargs)
        settings = get_config()

        def on_new_thread() -> _Answer:
            _started_in.process = os.getpid()
            # joblib's pool of processes does not survive a fork either.
            with config_context(**settings), joblib.parallel_backend("sequential"):
                return function(*args, **kwargs)

        with ThreadPoolExecutor(1) as pool:
            return pool.submit(copy_context().run, on_new_thread).result()

    return call
