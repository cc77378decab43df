"""What an engine is, and what it reads."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any, Protocol

import numpy as np

from skshap_gpu._inputs._encoded import EncodedRows
from skshap_gpu._layout._program import Program


@dataclass(slots=True)  # freezing would add a twentieth to the time for one row
class RunOptions:
    """How a call may use the machine. Nothing here but the engine affects the result."""

    engine: Engine
    n_threads: int
    most_rows: int | None = None  # in a batch
    advance: Callable[[float], object] | None = None  # hears of each finished batch

    def report(self, rows: float) -> None:
        if self.advance is not None:
            self.advance(rows)

    def shared_among(self, n_passes: int) -> RunOptions:
        """For one of several passes over the same rows."""
        return replace(self, advance=lambda rows: self.report(rows / n_passes))


class Engine(Protocol):
    reads_gpu_memory: bool
    scratch_bytes: int  # the most that a temporary block should take

    def scratch(
        self, shape: tuple[int, int], dtype: np.dtype[Any], on_gpu: bool
    ) -> AbstractContextManager[Any]:
        """A temporary block, where this engine makes values. ``on_gpu`` is true of the table."""

    def beside(self, block: Any) -> AbstractContextManager[ModuleType]:
        """The array module for temporary arrays that several programs read or add to, with its
        device made current."""

    def fill(
        self,
        output: Any,
        program: Program,
        encoded: EncodedRows,
        options: RunOptions,
        weights: Any = None,
    ) -> None:
        """``output`` is a C-ordered (rows, columns) array, on a GPU if ``encoded`` is.

        With float64 ``weights``, each row's values times its weight are added to the output. All
        three must then be on one device.
        """
