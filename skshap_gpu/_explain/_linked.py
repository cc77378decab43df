"""What the two ways of taking values through a link have in common."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skshap_gpu._common import Floats
from skshap_gpu._engines._engine import RunOptions
from skshap_gpu._explain._planner import Plan
from skshap_gpu._explain._request import Request
from skshap_gpu._explain._solver import Solver
from skshap_gpu._inputs import array_module
from skshap_gpu._inputs._arrays import ArrayRows
from skshap_gpu._inputs._table import EncodedRows
from skshap_gpu._layout._columns import Columns
from skshap_gpu._models._ensemble import Ensemble
from skshap_gpu._models._output import OutputTransform, Points, Targets, finite

_MOST_SLAB_ROWS = 2**17
_SLAB_CELLS = 2**23  # of sums in float64


class LinkedSolver(Solver):
    """Threads may share it. At worst, two of them work the same thing out."""

    def __init__(
        self, ensemble: Ensemble, request: Request, expected: Floats | None = None
    ) -> None:
        super().__init__(ensemble, request, expected)
        assert request.background is not None
        self._transform = OutputTransform.of(ensemble, request.loss)
        n_rows = len(request.background)
        self._weights = np.full(n_rows, 1 / n_rows) if request.weights is None else request.weights
        self._points: Points | None = None  # of the background

    @abstractmethod
    def _values(
        self, rows: list[EncodedRows], labels: Targets, columns: Columns, options: RunOptions
    ) -> Any:
        """Returns them as (outputs, rows, the columns of a block), where the members' rows are."""

    def base_losses(self, labels: NDArray[Any], n_threads: int) -> Floats:
        assert self._transform.loss is not None
        return self._transform.loss.base(
            self._background(n_threads).prediction, self._weights, labels
        )

    def _request_for(self, member: int) -> Request:
        """A link may mix the outputs, so every member gives them all."""
        return replace(super()._request_for(member), outputs=np.arange(self.ensemble.n_outputs))

    def _mean_output(self, plan: Plan, n_threads: int) -> Floats:
        return (self._weights @ self._background(n_threads).prediction)[self.request.outputs]

    def _slabs(self, columns: Columns, options: RunOptions) -> tuple[float, RunOptions]:
        most_rows = _SLAB_CELLS // max(columns.count, self.ensemble.n_used, 1)
        return max(1, min(most_rows, _MOST_SLAB_ROWS, options.most_rows or most_rows)), options

    def _fill(
        self,
        block: Any,
        by_member: Iterator[EncodedRows],
        labels: Targets,
        columns: Columns,
        options: RunOptions,
    ) -> None:
        with options.engine.workspace(block) as xp:
            rows = [_moved(encoded, xp) for encoded in by_member]
            axes = (1, 2, 0) if columns.outputs_last else (1, 0, 2)
            values = self._values(rows, labels, columns, options).transpose(axes)
            values = values.astype(block.dtype, "C", copy=False).reshape(block.shape)
            if isinstance(block, np.ndarray) and xp is not np:
                values.get(out=block)
            else:
                block[...] = array_module(block).asarray(values)

    def _background(self, n_threads: int) -> Points:
        if self._points is None:
            raw = self.predictor.raw_of_used(self.request.background, n_threads)
            self._points = finite(self._transform.points(raw), "background row")
        return self._points


def _moved(rows: EncodedRows, xp: Any) -> EncodedRows:
    """Returns the rows read once and for all, as many programs will take them."""
    moved = ArrayRows(xp.asarray(rows.read(0, rows.n_rows)), xp, rows.dtype)
    moved.only_used_features = rows.only_used_features
    return moved
