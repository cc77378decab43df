"""Helpers for the whole package: array types, ragged lists, tests of values, and warnings."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Collection, Container, Mapping
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]
Indices = NDArray[np.int64]
Flags = NDArray[np.bool_]

# A warning points at the first caller that is outside these packages.
_INTERNAL_PACKAGES = ("skshap_gpu", "sklearn", "contextlib", "functools")


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def starts_of(lengths: ArrayLike) -> Indices:
    """For lists laid end to end, returns where each one starts, and then where the last ends."""
    return np.concatenate([[0], np.cumsum(np.asarray(lengths, np.int64))])


def spread(lengths: Indices) -> tuple[Indices, Indices]:
    """For lists laid end to end, returns each item's list, and the item's position in that list."""
    owner = np.repeat(np.arange(len(lengths)), lengths)
    return owner, np.arange(len(owner)) - starts_of(lengths)[owner]


def cut(costs: NDArray[Any], limit: float) -> list[range]:
    """Splits items into consecutive runs that each cost at most ``limit``, or hold one item."""
    ends = np.cumsum(costs, dtype=np.float64)
    runs, start = [], 0
    while start < len(ends):
        stop = max(start + 1, int(ends.searchsorted(ends[start] - costs[start] + limit, "right")))
        runs.append(range(start, stop))
        start = stop
    return runs


def is_flag(value: Any) -> bool:
    return isinstance(value, bool | np.bool_)


def is_integer(value: Any) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def is_listing(value: Any) -> bool:
    return hasattr(value, "__len__") and not isinstance(value, str | bytes | Mapping)


def check_choice(name: str, value: Any, choices: Collection[str]) -> None:
    """Raises ``ValueError`` unless the parameter of this ``name`` is one of the ``choices``."""
    if not isinstance(value, str) or value not in choices:
        listed = ", ".join(f'"{choice}"' for choice in choices)
        raise ValueError(f"{name} must be one of {listed}; got {value!r}.")


def package_of(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


def class_names(model: Any) -> tuple[str, ...]:
    """Returns the names of the model's class and then of its bases, as "package.Class"."""
    kind: type = type(model)
    return _names_of(kind)


@lru_cache(256)
def _names_of(kind: type) -> tuple[str, ...]:
    return tuple(f"{package_of(base)}.{base.__name__}" for base in kind.__mro__)


def is_sklearn(model: Any, *names: str) -> bool:
    """Returns whether the model is an instance of a scikit-learn class with one of these names.

    Names are compared because importing the classes is slow: ``Pipeline`` alone takes a second.
    """
    return any(f"sklearn.{name}" in class_names(model) for name in names)


def nearest_class(model: Any, package: str, names: Container[str]) -> str | None:
    """Returns the first of the package's ``names`` among the model's class and then its bases."""
    parts = (name.partition(".") for name in class_names(model))
    return next((name for owner, _, name in parts if owner == package and name in names), None)


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Gives a warning that points at the user's own line, however deep the call is."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _INTERNAL_PACKAGES:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
