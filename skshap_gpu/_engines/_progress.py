"""A progress bar that every thread of a call can advance."""

from __future__ import annotations

import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_PATIENCE = 2.0  # seconds


@contextmanager
def progress_bar(n_rows: int, waits: bool) -> Iterator[Callable[[float], None]]:
    """Yields a function that any thread can tell of finished rows.

    If it ``waits``, the bar appears only in a long call, and only where someone can watch it.
    """
    lock, done, due = threading.Lock(), 0.0, time.monotonic() + _PATIENCE
    bar = None if waits else _open_bar(n_rows, 0)

    def advance(rows: float) -> None:
        nonlocal bar, done
        with lock:
            done += rows
            if bar is not None:
                bar.update(round(done) - bar.n)
            elif round(done) < n_rows and time.monotonic() > due and _is_watched():
                bar = _open_bar(n_rows, round(done))

    try:
        yield advance
    finally:
        if bar is not None:
            bar.close()


def _is_watched() -> bool:
    """Returns whether errors are written to a terminal or a notebook, and not to a log."""
    is_notebook = type(sys.stderr).__module__.startswith("ipykernel")
    return is_notebook or bool(getattr(sys.stderr, "isatty", bool)())


def _open_bar(n_rows: int, n_done: int) -> Any:
    from tqdm import TqdmWarning

    with warnings.catch_warnings():
        # Without ipywidgets a notebook gets a text bar, which needs no apology.
        warnings.simplefilter("ignore", TqdmWarning)
        from tqdm.auto import tqdm

    return tqdm(total=n_rows, initial=n_done, desc="SHAP", unit="row")
