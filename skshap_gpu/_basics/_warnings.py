"""Warnings that point to the user's line."""

from __future__ import annotations

import inspect
import warnings

_BETWEEN = ("skshap_gpu", "sklearn", "contextlib", "functools")


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _BETWEEN:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
