"""A progress bar that every thread of a call can advance."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress_bar(n_rows: int) -> Iterator[Callable[[float], None]]:
    """Yields a function that any thread can tell of finished rows."""
    from tqdm import TqdmWarning

    with warnings.catch_warnings():
        # Without ipywidgets a notebook gets a text bar, which needs no apology.
        warnings.simplefilter("ignore", TqdmWarning)
        from tqdm.auto import tqdm

    lock, done = threading.Lock(), 0.0
    with tqdm(total=n_rows, desc="SHAP", unit="row") as bar:

        def advance(rows: float) -> None:
            nonlocal done
            with lock:
                done += rows
                bar.update(round(done) - bar.n)

        yield advance
