"""The core of effects: each row's prediction over a grid of one or two columns' values."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skshap_gpu._common import Flags, Floats, Indices, is_integer, warn
from skshap_gpu._engines._engine import RunOptions
from skshap_gpu._explain import _grids
from skshap_gpu._explain._explainer import Runtime
from skshap_gpu._explain._grids import Axis
from skshap_gpu._explain._predictor import LaidOut, Predictor, encode_for, side_by_side
from skshap_gpu._explain._request import check_units
from skshap_gpu._explain._results import Individual, Result, Summary, allocate
from skshap_gpu._inputs._arrays import UsedValuesTable
from skshap_gpu._inputs._segments import Segments
from skshap_gpu._inputs._table import Table
from skshap_gpu._layout._background import Background
from skshap_gpu._layout._curves import MOST_POINTS, lay_out_curves
from skshap_gpu._models._ensemble import FittedModel, Units
from skshap_gpu._models._features import describe_features, why_columns_may_mix
from skshap_gpu._models._output import OutputTransform, check_finite

MOST_GRID_POINTS = 2**20
_USUAL_ROWS = 64
_MOST_KEPT_CELLS = 2**26  # of what a pipeline's steps have made of the rows
_MOST_SEEDS = 1024  # of a column's own values, from which its steps are searched for


class Effects:
    def __init__(
        self, model: FittedModel, table: Table, weights: Floats | None, units: Units, n_threads: int
    ) -> None:
        self.ensemble, self.table, self.weights = model.ensemble, table, weights
        is_linked = check_units(self.ensemble, units, model.classes)
        if units not in model.verified and not model.verify(units):
            warn(
                f"This {type(model.estimator).__name__} could not predict for these rows, so its "
                "trees have not been checked against its prediction. Compare a few yourself."
            )
        self.features = describe_features(self.ensemble, table)
        self.why_columns_may_mix = why_columns_may_mix(self.ensemble, self.features)
        self.predictor, self._n_threads = Predictor(self.ensemble), n_threads
        self._transform = (OutputTransform.of if is_linked else OutputTransform.raw)(self.ensemble)
        # As in scikit-learn, two classes have one curve, for the second.
        n_outputs, classes = self.ensemble.n_outputs, model.classes
        is_binary = (
            classes is not None and n_outputs == len(classes) == 2 and not np.ndim(classes[0])
        )
        self.outputs = np.arange(is_binary, n_outputs)
        self._usual = self.ensemble.used_values(
            table.take(np.arange(0, table.n_rows, 1 + table.n_rows // _USUAL_ROWS))
        )

    # ---- Grids ----

    def is_categorical(self, column: int) -> bool:
        table, sources = self.table, self.features.sources
        if column in table.label_columns or column in self.ensemble.trained_gaps.encoded:
            return True
        if np.asarray(table.take(slice(1)).column(column)).dtype == bool:
            return True
        for m, member in enumerate(self.ensemble.members if sources is not None else ()):
            by_sets = np.unique(member.forest.feature[member.forest.is_categorical]).tolist()
            own = [f for f in {*by_sets, *member.rules.labels} if f < member.n_features]
            if column in np.asarray(sources)[self.ensemble.places_of(m)[own]]:
                return True
        return False

    def axis(self, column: int, resolution: int | None, percentiles: Any) -> Axis:
        if self.is_categorical(column):
            return _grids.label_axis(self.table, column)
        if resolution is None:
            return _grids.axis_at(self.table, column, self._one_in_each_step(column))
        return _grids.even_axis(self.table, column, resolution, percentiles, self._n_threads)

    def _one_in_each_step(self, column: int) -> NDArray[Any]:
        """Returns a value for each way in which the splits can answer, one of X's if possible."""
        numbers = _grids.numbers_in(self.table, column)
        dtype = np.result_type(numbers.dtype if numbers.dtype.kind == "f" else np.float64)
        seen = np.unique(numbers[np.isfinite(numbers)]).astype(dtype)
        seen = np.append(
            seen[:: 1 + len(seen) // _MOST_SEEDS], seen[-1] if len(seen) else dtype.type()
        )
        if self.ensemble.n_used and not self._can_walk:
            raise ValueError(
                "grid_resolution=None cannot find the model's steps, because "
                f"{self._why_no_walk}. Pass a number of points, or custom_values."
            )
        if not self.ensemble.n_used or not (is_varied := self._is_varied([column])).any():
            return seen[:1]
        encoding = self._laid_out.trees.encoding

        def keys_at(values: NDArray[Any]) -> Indices:
            points = _grids.axis_at(self.table, column, values).points
            keys = Background(self.ensemble.used_values(points), 1).keys(encoding)
            return keys[is_varied, : len(values)].T.astype(np.int64)

        # Where no step has changed the column, its thresholds say where the model's steps are.
        found = [seen.astype(dtype)]
        for own in encoding.columns[is_varied] if not self.ensemble.has_steps else ():
            with np.errstate(over="ignore"):
                on = encoding.thresholds[own["first_threshold"] :][: own["n_thresholds"]].astype(
                    dtype
                )
            on = on[abs(on) < np.finfo(np.float32).max]
            found += [on, np.nextafter(on, -np.inf), np.nextafter(on, np.inf)]
        # Elsewhere, neighbours are halved until no key skips a rank between them.
        values = np.concatenate(found)
        keys = keys_at(values)
        while True:
            order = np.argsort(values)
            low, high = values[order[:-1]], values[order[1:]]
            middle, skips = low / 2 + high / 2, abs(np.diff(keys[order], axis=0)).sum(axis=1) > 1
            if not len(new := middle[skips & (low < middle) & (middle < high)]):
                # A pipeline's step may come back to a key, so only neighbours share a step.
                starts = np.flatnonzero(np.diff(keys[order], axis=0, prepend=-1).any(axis=1))
                return values[np.minimum.reduceat(order, starts)]
            values, keys = np.append(values, new), np.vstack([keys, keys_at(new)])

    # ---- Curves ----

    def average(
        self, axes: Sequence[Axis], runtime: Runtime, bins: Segments | None = None
    ) -> Floats:
        """Returns the mean curve as (outputs, points), with a first axis for any ``bins``."""
        means = []
        for points in self._passes(axes):
            n_columns = len(self.outputs) * len(points)
            summary = Summary(self.table, n_columns, bins, self.weights)
            centres = self._run(axes, points, summary, runtime)
            own = summary.moments()[0].reshape(-1, len(self.outputs), len(points))
            check_finite(own[summary.weights > 0], "row of X with some value of the grid")
            means.append(own + centres[:, None])
        return np.concatenate(means, axis=2)[0 if bins is None else slice(None)]

    def individual(self, axes: Sequence[Axis], runtime: Runtime) -> Floats:
        """Returns each row's curve, as (outputs, rows, points)."""
        passes, n_outputs, n_rows = list(self._passes(axes)), len(self.outputs), self.table.n_rows
        remedy = 'Use kind="average", fewer rows or a smaller grid.'
        curves = allocate(n_rows, n_outputs * passes[-1].stop, np.dtype(np.float64), np, remedy)
        curves = curves.reshape(n_outputs, n_rows, -1)
        for points in passes:
            own = curves[..., points.start : points.stop]
            own += self._run(axes, points, Individual(self.table, own), runtime)[:, None, None]
            check_finite(own, "row of X with some value of the grid")
        return curves

    def local_effects(
        self, column: int, n_bins: int, runtime: Runtime
    ) -> tuple[Any, Floats, Indices]:
        """Returns the edges of the bins, the accumulated effects there, and each bin's rows."""
        table = self.table
        if not is_integer(n_bins) or not 1 <= n_bins <= _MOST_SEEDS:
            raise ValueError(f"bins must be a number from 1 to {_MOST_SEEDS}; got {n_bins!r}.")
        if self.is_categorical(column):
            raise ValueError(
                f"{table.describe(column)} holds categories, which have no order to accumulate "
                "along. Use partial_dependence for it."
            )
        edges, of_row = _grids.quantile_bins(_grids.numbers_in(table, column), self.weights, n_bins)
        if not len(edges):
            raise ValueError(f"{table.describe(column)} has only gaps. Pass rows that have values.")
        counts, each = np.bincount(of_row, minlength=len(edges)), np.arange(len(edges) - 1)
        curve = np.zeros((len(self.outputs), len(edges)))
        if len(each):
            bins = Segments(edges, counts, of_row.astype(np.uint32))
            means = self.average([_grids.axis_at(table, column, edges)], runtime, bins)
            curve[:, 1:] = np.cumsum(means[each, :, each + 1] - means[each, :, each], axis=0).T
            sizes = np.bincount(of_row, self.weights)[each]
            curve -= np.average(curve[:, :-1] + curve[:, 1:], 1, sizes)[:, None] / 2
        return edges, curve, counts[each]

    def _passes(self, axes: Sequence[Axis]) -> Iterator[range]:
        if (n_points := math.prod(map(len, axes))) > MOST_GRID_POINTS:
            raise ValueError(
                f"The grid has {n_points:,} points, and at most {MOST_GRID_POINTS:,} are taken. "
                "Use a smaller grid_resolution, or custom_values."
            )
        step = MOST_POINTS if self._can_walk else 1
        return (range(at, min(at + step, n_points)) for at in range(0, n_points, step))

    def _run(self, axes: Sequence[Axis], points: range, result: Result, runtime: Runtime) -> Floats:
        """Hands ``result`` the curves at those points, less the centres that are returned."""
        on_axes = np.unravel_index(points, list(map(len, axes)))
        if not self._can_walk:
            self._predict(axes, [int(own[0]) for own in on_axes], result, runtime.options())
            return np.zeros(len(self.outputs))
        options, laid_out = runtime.options(lambda: self._laid_out), self._laid_out
        grid = np.zeros((len(points), self.ensemble.n_used))
        for axis, places in zip(axes, on_axes, strict=True):
            positions = laid_out.trees.encoding.columns["position"][self._is_varied([axis.column])]
            grid[:, positions] = self.ensemble.used_values(axis.points.take(places))[:, positions]
        is_varied = self._is_varied([axis.column for axis in axes])
        program = lay_out_curves(laid_out.trees, laid_out.model, is_varied, grid, laid_out.scales)

        def fill(block: Any, slab: Table, _: slice) -> None:
            rows = side_by_side(self.ensemble, list(encode_for(options, self.ensemble, slab)))
            options.engine.fill(block, program, rows, options)

        result.collect(self._rows, self.ensemble.slab_rows(self._rows), fill, options)
        return laid_out.centres

    def _predict(
        self, axes: Sequence[Axis], point: list[int], result: Result, options: RunOptions
    ) -> None:
        """Runs a pipeline's steps on the rows as they are at one point."""
        table = self.table.on_host()
        for rows, slab in table.slabs(self.ensemble.slab_rows(table)):
            for axis, place in zip(axes, point, strict=True):
                slab = axis.put_into(slab, place)
            predicted = self.predictor.predict(slab, self._transform, options)
            result.take(rows, np.ascontiguousarray(predicted[:, self.outputs]), options)

    @cached_property
    def _why_no_walk(self) -> str:
        if any(member.has_combinations for member in self.ensemble.members):
            return "this CatBoost model splits on statistics of combinations of columns"
        return self.why_columns_may_mix or self.predictor.why_leaves_swamp(self._usual_raw)

    @property
    def _can_walk(self) -> bool:
        return not self._why_no_walk and self.ensemble.n_used > 0

    @cached_property
    def _laid_out(self) -> LaidOut:
        usual = self._usual_raw
        return self.predictor.lay_out(self._transform, self.outputs, usual, self._n_threads)

    @cached_property
    def _usual_raw(self) -> list[Floats]:
        return self.predictor.raw_of_used(self._usual, self._n_threads)

    @cached_property
    def _rows(self) -> Table:
        ensemble, table = self.ensemble, self.table
        if ensemble.has_steps and table.n_rows * ensemble.n_used <= _MOST_KEPT_CELLS:
            return UsedValuesTable(ensemble.used_values(table), np)
        return table

    def _is_varied(self, columns: list[int]) -> Flags:
        """Returns whether each key column comes from one of these columns of the table."""
        assert self.features.sources is not None
        return np.isin(self.features.sources[self._laid_out.trees.players], columns)
