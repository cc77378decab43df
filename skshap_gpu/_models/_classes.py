"""Tells a model's kind by the names of its classes, so that no library has to be imported."""

from __future__ import annotations

from collections.abc import Container, Iterator
from typing import Any


def package_of(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


def class_names(model: Any) -> Iterator[str]:
    """Of its class and then the bases, as "package.Class"."""
    return (f"{package_of(base)}.{base.__name__}" for base in type(model).__mro__)


def nearest_class(model: Any, package: str, names: Container[str]) -> str | None:
    """The first of the package's ``names`` that the model's class is, or derives from."""
    parts = (name.partition(".") for name in class_names(model))
    return next((name for owner, _, name in parts if owner == package and name in names), None)
