"""Keeps what is slow to build, for every thread that shares an explainer."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar
from weakref import WeakKeyDictionary

_Key = TypeVar("_Key", bound=Hashable)
_Value = TypeVar("_Value")


class Cache(Generic[_Key, _Value]):
    """Builds the value for each key once. A thread that wants the same value waits for it."""

    def __init__(self) -> None:
        self._values: dict[_Key, _Value] = {}
        self._locks: dict[int, threading.RLock] = {}
        self.kept: Callable[[_Key], _Value | None] = self._values.get  # which builds nothing

    def get(
        self,
        key: _Key,
        build: Callable[[], _Value],
        may_keep: Callable[[_Value], bool] | None = None,
    ) -> _Value:
        """A value that ``may_keep`` turns down is returned, and is built again the next time."""
        if key not in self._values:
            with self.lock():
                if key not in self._values:
                    value = build()
                    if may_keep is not None and not may_keep(value):
                        return value
                    self._values[key] = value
        return self._values[key]

    def lock(self) -> threading.RLock:
        # A forked child must not wait on a lock that one of its parent's threads was holding.
        return self._locks.setdefault(os.getpid(), threading.RLock())


class Budget:
    """The bytes that some holders may keep between calls. A holder's bytes are free again as soon
    as nothing refers to that holder."""

    def __init__(self, n_bytes: float) -> None:
        self._n_bytes = n_bytes
        self._held: WeakKeyDictionary[object, int] = WeakKeyDictionary()

    def take(self, holder: object, size: int, is_essential: bool) -> bool:
        """Returns whether the holder may keep this many more bytes, and counts them if so."""
        if not is_essential and sum(self._held.copy().values()) + size > self._n_bytes:
            return False
        self._held[holder] = self._held.get(holder, 0) + size
        return True
