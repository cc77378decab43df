"""What true and rescaled values through a link have in common."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skshap_gpu._common import Floats
from skshap_gpu._engines._engine import Runtime
from skshap_gpu._explain._solver import ByRow, Solver
from skshap_gpu._inputs import array_module, to_host
from skshap_gpu._inputs._arrays import ArrayRows
from skshap_gpu._inputs._table import EncodedRows
from skshap_gpu._layout._columns import Columns
from skshap_gpu._models._ensemble import Ensemble
from skshap_gpu._models._output import OutputTransform, Points, Targets, finite
from skshap_gpu._planning._request import Request, Tuning

_MOST_SLAB_ROWS = 2**17
_SLAB_CELLS = 2**23  # the most float64 sums in a slab


class LinkedSolver(Solver):
    """The base of the solvers whose values come through a link, as those of a probability do.

    Such values always need a background, and the model's outputs for the background's rows.
    """

    def __init__(
        self, ensemble: Ensemble, request: Request, tuning: Tuning, expected: Floats | None = None
    ) -> None:
        super().__init__(ensemble, request, tuning, expected)
        self._transform = (
            OutputTransform.of(ensemble, request.loss)
            if request.is_linked
            else OutputTransform.raw(ensemble)
        )

    @abstractmethod
    def _values(
        self, rows: list[EncodedRows], by_row: ByRow, columns: Columns, runtime: Runtime
    ) -> Any:
        """Returns the values as (outputs, rows, columns of a block), on the rows' device."""

    def base_losses(self, labels: NDArray[Any]) -> Floats:
        assert self._transform.loss is not None
        return self._transform.loss.base(self._background.prediction, self._weights, labels)

    def _request_for(self, member: int) -> Request:
        """Asks the member for every output, because a link may mix the outputs."""
        every = np.arange(self.ensemble.n_forest_outputs)
        return replace(super()._request_for(member), outputs=every)

    def _mean_output(self, columns: Columns) -> Floats:
        return self._mean_prediction

    def pace(self, columns: Columns, runtime: Runtime) -> tuple[float, Runtime]:
        most_rows = _SLAB_CELLS // max(columns.count, self.ensemble.n_used, 1)
        return max(1, min(most_rows, _MOST_SLAB_ROWS, runtime.most_rows or most_rows)), runtime

    def _workspace(
        self, block: Any, columns: Columns, runtime: Runtime
    ) -> AbstractContextManager[ModuleType]:
        """Yields the array module for the rows and their values."""
        return runtime.engine.workspace(block)

    def _ends(self, prediction: Floats, labels: Targets) -> tuple[Floats, Floats]:
        """Returns where the rows' values end and where they start. Both broadcast to (rows,
        outputs)."""
        if self._transform.loss is None or labels is None:
            return prediction[:, self.request.outputs], self._starts(labels)
        return self._transform.loss(prediction, labels)[:, None], self._starts(labels)

    def _starts(self, labels: Targets) -> Floats:
        """Returns the background's mean output or loss, which broadcasts to (rows, outputs)."""
        if self._transform.loss is None or labels is None:
            return self._mean_prediction
        return self.base_losses(labels)[:, None]

    def fill_encoded(
        self,
        block: Any,
        by_member: Iterator[EncodedRows],
        by_row: ByRow,
        columns: Columns,
        runtime: Runtime,
    ) -> None:
        with self._workspace(block, columns, runtime) as xp:
            rows = [_moved(encoded, xp) for encoded in by_member]
            axes = (1, 2, 0) if columns.outputs_last else (1, 0, 2)
            values = self._values(rows, by_row, columns, runtime).transpose(axes)
            values = values.astype(block.dtype, "C", copy=False).reshape(block.shape)
            if isinstance(block, np.ndarray) and xp is not np:
                values.get(out=block)
            else:
                block[...] = array_module(block).asarray(values)

    @cached_property
    def _weights(self) -> Floats:
        assert self.request.background is not None
        n_rows, weights = len(self.request.background), self.request.weights
        return np.full(n_rows, 1 / n_rows) if weights is None else weights

    @cached_property
    def _mean_prediction(self) -> Floats:
        return (self._weights @ self._background.prediction)[self.request.outputs]

    @cached_property
    def _background(self) -> Points:
        """The background's rows, before and after each stage of the link."""
        raw = self.predictor.raw_of_used(self.request.background)
        return finite(self._transform.points(raw), "background row")


def _moved(rows: EncodedRows, xp: Any) -> EncodedRows:
    """Reads the rows into one array of the workspace, since many programs will take them."""
    move = to_host if xp is np else xp.asarray
    moved = ArrayRows(move(rows.read(0, rows.n_rows)), xp, rows.dtype)
    moved.only_used_features = rows.only_used_features
    return moved
