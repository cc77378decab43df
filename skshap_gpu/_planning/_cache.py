"""Keeps what is slow to build, for every thread that shares an explainer."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

_Key = TypeVar("_Key", bound=Hashable)
_Value = TypeVar("_Value")


class Cache(Generic[_Key, _Value]):
    """Builds the value for each key once. A thread that wants the same value waits for it."""

    def __init__(self) -> None:
        self._values: dict[_Key, _Value] = {}
        self._locks: dict[int, threading.RLock] = {}
        self.kept: Callable[[_Key], _Value | None] = self._values.get  # which builds nothing

    def get(self, key: _Key, build: Callable[[], _Value]) -> _Value:
        if key not in self._values:
            with self.lock():
                if key not in self._values:
                    self._values[key] = build()
        return self._values[key]

    def lock(self) -> threading.RLock:
        # A forked child must not wait on a lock that one of its parent's threads was holding.
        return self._locks.setdefault(os.getpid(), threading.RLock())
