"""The host's cores: how many threads to use, and sharing work and copies among them."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import cache
from typing import Any, Self, TypeVar

import joblib
import numpy as np
from numpy.typing import NDArray

from skshap_gpu._common import is_integer
from skshap_gpu._machine._native import host_module

_Task = TypeVar("_Task")
_Answer = TypeVar("_Answer")

_preparing_threads = ContextVar("preparing_threads", default=1)

_affinity_of = getattr(os, "sched_getaffinity", None)  # which only Linux has

_MOST_THREADS = 2**12  # more than any machine has, and native code counts them in an int
_BYTES_PER_THREAD = 2**20  # copying less takes no longer than waking a helper

# What a Copier reads: a 2-D array of numbers, or (memo, first row, end row) for part of a column
# whose cells a memo of csrc/host/memo.h turns into numbers.
Piece = NDArray[Any] | tuple[object, int, int]


def count_threads(n_jobs: int | None) -> int:
    if n_jobs is not None and not (is_integer(n_jobs) and n_jobs):
        raise ValueError(f"n_jobs must be None or a non-zero integer; got {n_jobs!r}.")
    if n_jobs is None:
        return min(_thread_limit(os.environ.get("OMP_NUM_THREADS", "")), _cores())
    return min(n_jobs, _MOST_THREADS) if n_jobs > 0 else max(1, _cores() + 1 + n_jobs)


@cache
def _thread_limit(setting: str) -> int:
    """OpenMP's setting may list a number for each level of nesting, and the first one counts."""
    first = setting.split(",")[0].strip()
    return int(first) if first.isdecimal() and int(first) else _MOST_THREADS


class preparing_on:
    """Sets how many threads may read, check and lay out a model inside the ``with`` block.

    A generator under ``contextmanager`` would add a tenth to the time for one row.
    """

    def __init__(self, n_threads: int) -> None:
        self._n_threads = n_threads

    def __enter__(self) -> None:
        self._token = _preparing_threads.set(self._n_threads)

    def __exit__(self, *_: object) -> None:
        _preparing_threads.reset(self._token)


def preparing_threads() -> int:
    return _preparing_threads.get()


def _cores() -> int:
    return _cores_within(len(_affinity_of(0)) if _affinity_of else 0)


@cache
def _cores_within(_affinity: int) -> int:
    """Counts the usable cores. Reading a container's limits is slow, so the count is cached for
    each number of cores in the affinity mask."""
    return joblib.cpu_count()


def map_on_threads(
    work: Callable[[_Task], _Answer], tasks: Sequence[_Task], n_threads: int
) -> list[_Answer]:
    answers: dict[int, _Answer] = {}

    def answer(index: int) -> None:
        answers[index] = work(tasks[index])

    share_out(range(len(tasks)), n_threads, answer)
    return [answers[index] for index in range(len(tasks))]


def share_out(tasks: Sequence[_Task], n_workers: int, work: Callable[[_Task], None]) -> None:
    """Calls ``work`` for each task, on the calling thread and on others.

    An error or Ctrl-C drops the remaining tasks, and is raised once every worker has stopped.
    """
    if (n_workers := min(n_workers, len(tasks))) <= 1:
        for task in tasks:
            work(task)
    else:
        host_module().share_out(len(tasks), n_workers, lambda index: work(tasks[index]))


class Copier:
    """Copies and converts arrays on a pool of native threads: see csrc/common/thread_pool.h.

    ``traffic`` is about how many bytes will be copied, which limits the number of threads.
    ``output`` is a fresh array that only this copier will fill. Idle threads map its pages.
    """

    def __init__(
        self, most_threads: int = 1, traffic: int = 0, output: NDArray[Any] | None = None
    ) -> None:
        self._native = host_module()
        self._pool = self._native.start_pool(
            min(most_threads, 1 + traffic // _BYTES_PER_THREAD), output
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._native.stop_pool(self._pool)

    def concatenate(self, pieces: Sequence[Piece], target: NDArray[Any]) -> dict[int, bytes]:
        """Lays the pieces end to end in ``target``, each in row order.

        A memo may meet cells that it has not learned yet. For each piece where that happened, the
        result maps the piece's index to the bytes of an int64 array, with a row for each new cell.
        """
        ready = tuple(_readable(piece, target.dtype) for piece in pieces)
        return self._native.concatenate(self._pool, ready, target.reshape(1, -1))

    def copy(self, source: NDArray[Any], target: NDArray[Any]) -> None:
        """Copies between contiguous arrays, byte for byte."""
        self.concatenate([as_bytes(source)], as_bytes(target))

    def pick(self, wide: NDArray[Any], places: NDArray[Any], narrow: NDArray[Any]) -> None:
        """Does ``narrow[:] = wide[:, places]``, for floats of one type."""
        self._native.pick_columns(self._pool, wide, places.astype(np.int64), narrow)

    def spread(self, narrow: NDArray[Any], places: NDArray[Any], wide: NDArray[Any]) -> None:
        """Does ``wide[:, places] = narrow``, for floats of one type."""
        self._native.spread_columns(self._pool, narrow, places.astype(np.int64), wide)

    def expand(self, narrow: NDArray[Any], cells: NDArray[np.void], wide: NDArray[Any]) -> None:
        """Does ``wide[:, cells["place"]] = narrow[:, cells["source"]]``, and clears the rest."""
        self._native.expand_columns(self._pool, narrow, cells, wide)

    def find_ranks(self, index: bytes, inputs: NDArray[Any], ranks: NDArray[Any]) -> None:
        """Fills ``ranks`` with the ranks of CatBoost's statistics: see csrc/host/statistics.h."""
        self._native.find_ranks(self._pool, index, inputs, ranks)


def as_bytes(array: NDArray[Any]) -> NDArray[np.uint8]:
    return array.reshape(1, -1).view(np.uint8)


def _readable(piece: Piece, dtype: np.dtype[Any]) -> Piece:
    """Converts a piece to ``dtype`` if native code could not read it as it is."""
    if isinstance(piece, tuple):
        return piece
    is_exotic = piece.dtype.type in (np.float16, np.longdouble)
    if piece.flags.aligned and piece.dtype.byteorder in "=|" and not is_exotic:
        return piece
    return piece.astype(dtype)
