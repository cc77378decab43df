"""What an engine is, and what it reads."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Protocol

from skshap_gpu._layout._program import Program
from skshap_gpu._table import Table


@dataclass(frozen=True)
class Effort:
    """How a call may use the machine. None of it changes a bit of the result."""

    n_threads: int
    most_rows: int | None = None  # in a batch
    advance: Callable[[float], object] | None = None  # hears of each finished batch

    def report(self, rows: float) -> None:
        if self.advance is not None:
            self.advance(rows)

    def shared_among(self, n_passes: int) -> Effort:
        """For one of several passes over the same rows."""
        return replace(self, advance=lambda rows: self.report(rows / n_passes))


class Engine(Protocol):
    reads_gpu_memory: bool

    def explain(self, program: Program, table: Table, output: Any, effort: Effort) -> None:
        """Fills ``output``, a C-ordered (rows, columns) array that lives where ``table`` does."""


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
