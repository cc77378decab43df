"""The core of effects: each row's prediction over a grid of one or two columns' values."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, Literal

import numpy as np

from skshap_gpu._common import Flags, Floats, Indices
from skshap_gpu._engines._devices import start
from skshap_gpu._engines._engine import Runtime
from skshap_gpu._explain._bins import check_bins, find_bins
from skshap_gpu._explain._column_trials import StepSearch, seeds_of, takes_for_labels
from skshap_gpu._explain._explainer import Explainer
from skshap_gpu._explain._grids import Axis, Dates, Labels, Numbers, Variable, kind_of_variable
from skshap_gpu._explain._origin import Origin
from skshap_gpu._explain._predictor import LaidOut, encode_for, side_by_side
from skshap_gpu._explain._request import check_units
from skshap_gpu._explain._results import Individual, Result, Summary, allocate
from skshap_gpu._explain._selection import Selection
from skshap_gpu._forest._links import LinkKind
from skshap_gpu._inputs._arrays import UsedValuesTable
from skshap_gpu._inputs._segments import Segments
from skshap_gpu._inputs._table import Table
from skshap_gpu._layout._curves import MOST_POINTS, lay_out_curves
from skshap_gpu._models._ensemble import Ensemble, FittedModel, Units
from skshap_gpu._models._features import describe_features
from skshap_gpu._models._output import OutputTransform, check_finite
from skshap_gpu._models._pipelines._provenance import may_mix_columns
from skshap_gpu._models._refusals import RequestError
from skshap_gpu._models._verify import DisagreementError
from skshap_gpu._planning._cache import Cache
from skshap_gpu._planning._request import Request

MOST_GRID_POINTS = 2**20
_USUAL_ROWS = 64
_MOST_KEPT_CELLS = 2**26  # of the transformed rows that are cached for a pipeline
_LINKS_OF_ONE_TARGET = {LinkKind.SOFTMAX, LinkKind.LOGISTIC_PER_CLASS}


def checked_units(model: FittedModel, wanted: Units | Literal["auto"]) -> Units:
    """Returns the units, after checking that the model and its trees predict alike in them.

    "auto" is the probability or the response. If the trees cannot give that, it is the raw output.
    """
    if wanted == "auto":
        try:
            return checked_units(model, "response" if model.classes is None else "probability")
        except (RequestError, DisagreementError):
            if model.ensemble.why_no_raw_output:
                raise
        return checked_units(model, "raw")
    _check_units(model, wanted)
    Origin.of(model, wanted)
    return wanted


def _check_units(model: FittedModel, units: Units) -> None:
    if units == "raw" and (why := model.ensemble.why_no_raw_output):
        raise RequestError(
            f'{why}, so it has no raw output. Use model_output="auto", or take its members one by '
            "one."
        )
    check_units(model.ensemble, units, model.classes)


def outputs_with_curves(model: FittedModel) -> Indices:
    """Returns the outputs that get a curve.

    As in scikit-learn, a binary classifier has one curve, for its second class. A multilabel model
    with two labels has two curves.
    """
    ensemble, classes = model.ensemble, model.classes
    is_binary = (
        classes is not None
        and ensemble.n_outputs == len(classes) == 2
        and {member.forest.link.kind for member in ensemble.members} <= _LINKS_OF_ONE_TARGET
    )
    return np.arange(int(is_binary), ensemble.n_outputs)


class Effects:
    """Works out the grids and the curves of one model, over the rows of one table."""

    def __init__(
        self, explainer: Explainer, units: Units, table: Table, weights: Floats | None
    ) -> None:
        """The explainer gives the trees and the outputs. No values are asked of it."""
        self.explainer, self.units, self.table, self.weights = explainer, units, table, weights
        ensemble = self.ensemble = explainer.ensemble
        self.outputs = explainer.request.outputs
        self.features, self.predictor = explainer.selection.features, explainer.solver.predictor
        is_linked = check_units(ensemble, units, None)
        self._transform = (OutputTransform.of if is_linked else OutputTransform.raw)(ensemble)
        self._variables: Cache[int, Variable] = Cache()

    @classmethod
    def of(
        cls,
        ensemble: Ensemble,
        outputs: Indices,
        units: Units,
        table: Table,
        weights: Floats | None,
    ) -> Effects:
        selection = Selection.of_features(
            describe_features(ensemble, table), tuple(outputs.tolist())
        )
        # Curves need no mean output, and a model without branch weights has none.
        no_mean = np.zeros(len(outputs))
        explainer = Explainer(ensemble, Request(outputs), selection, known_mean=no_mean)
        return cls(explainer, units, table, weights)

    def check_rows(self) -> None:
        """Raises now, and not at the first curve, if the model or its steps refuse the rows."""
        _ = self._usual

    @cached_property
    def _usual(self) -> Any:
        """The used features of a few rows, from all over the table."""
        n_rows = self.table.n_rows
        rows = self.table.take(np.arange(0, n_rows, 1 + n_rows // _USUAL_ROWS))
        return self.ensemble.used_values(rows)

    # ---- Grids ----

    def variable(self, column: int) -> Variable:
        def find() -> Variable:
            variable = kind_of_variable(self.table, column)(self.table, column)
            if type(variable) is Labels or (
                isinstance(variable, Numbers) and self._takes_for_labels(variable)
            ):
                return Labels(self.table, column, self._learnt_none(column))
            return variable

        return self._variables.get(column, find)

    def axis(self, column: int, resolution: int | None, percentiles: Any) -> Axis:
        variable = self.variable(column)
        if isinstance(variable, Labels):
            return variable.whole_axis()
        if resolution is not None:
            return variable.even_axis(resolution, percentiles)
        why = self._why_no_walk if self.ensemble.n_used else ""
        if isinstance(variable, Dates):
            why = f"{variable} holds dates, of which a pipeline may make any number of steps"
        if why:
            raise ValueError(
                f"grid_resolution=None cannot find the model's steps, because {why}. Pass a number "
                "of points, or custom_values."
            )
        assert isinstance(variable, Numbers)
        if not self.ensemble.n_used:
            return variable.axis_at(seeds_of(variable)[:1])
        encoding, is_varied = self._laid_out.trees.encoding, self._is_varied([column])
        search = StepSearch(self.ensemble, variable, encoding, is_varied)
        return variable.axis_at(search.run(checks_mixing=self._is_traced_by_trial))

    def _takes_for_labels(self, variable: Numbers) -> bool:
        is_declared = self._reaches_labels(variable.column)
        if not self.ensemble.has_steps:
            return is_declared
        # Fractions may have been put into bins on their way to an encoder.
        if is_declared and not (np.nan_to_num(variable.numbers()) % 1).any():
            return True
        return takes_for_labels(self.ensemble, variable)

    def _reaches_labels(self, column: int) -> bool:
        """Returns whether the trees or a known encoder treat the column's values as categories."""
        ensemble, sources = self.ensemble, self.features.sources
        if column in ensemble.trained_gaps.encoded:
            return True
        for m, member in enumerate(ensemble.members if sources is not None else ()):
            by_sets = np.unique(member.forest.feature[member.forest.is_categorical]).tolist()
            labelled = [f for f in {*by_sets, *member.rules.labels} if f < member.n_features]
            if column in np.asarray(sources)[ensemble.places_of(m)[labelled]]:
                return True
        return False

    def _learnt_none(self, column: int) -> bool:
        """Returns whether the gaps in a column of text were None when the model was trained."""
        header = self.table.header or range(self.table.n_columns)
        no_cells = np.empty((0, len(header)), object)
        return column in self.ensemble.trained_gaps.none_columns(header, no_cells)

    # ---- Curves ----

    def average(
        self, axes: Sequence[Axis], runtime: Runtime, bins: Segments | None = None
    ) -> Floats:
        """Returns the mean curve as (outputs, points), with a first axis for any ``bins``."""
        means, passes = [], list(self._passes(axes))
        runtime = runtime.shared_among(len(passes))
        for points in passes:
            n_columns = len(self.outputs) * len(points)
            summary = Summary(self.table, n_columns, bins, self.weights)
            centres = self._run(axes, points, summary, runtime)
            centred = summary.moments()[0].reshape(-1, len(self.outputs), len(points))
            check_finite(centred[summary.weights > 0], "row of X with some value of the grid")
            means.append(centred + centres[:, None])
        return np.concatenate(means, axis=2)[0 if bins is None else slice(None)]

    def individual(self, axes: Sequence[Axis], runtime: Runtime) -> Floats:
        """Returns each row's curve, as (outputs, rows, points)."""
        passes, n_outputs, n_rows = list(self._passes(axes)), len(self.outputs), self.table.n_rows
        remedy = 'Use kind="average", fewer rows or a smaller grid.'
        curves = allocate(n_rows, n_outputs * passes[-1].stop, np.dtype(np.float64), np, remedy)
        curves, runtime = curves.reshape(n_outputs, n_rows, -1), runtime.shared_among(len(passes))
        for points in passes:
            block = curves[..., points.start : points.stop]
            block += self._run(axes, points, Individual(self.table, block), runtime)[:, None, None]
            check_finite(block, "row of X with some value of the grid")
        return curves

    def local_effects(
        self, column: int, bins: int | str, runtime: Runtime
    ) -> tuple[Any, Floats, Indices]:
        """Returns the edges of the bins, the accumulated effects there, and each bin's rows."""
        check_bins(bins)
        if type(variable := self.variable(column)) is Labels:
            raise ValueError(
                f"{variable} holds categories, which have no order to accumulate along. Use "
                "partial_dependence for it."
            )
        edges, of_row = find_bins(variable.numbers(), self.weights, bins)
        if not len(edges):
            raise ValueError(f"{variable} has only missing values. Pass rows that have values.")
        axis, counts = variable.axis_at(edges), np.bincount(of_row, minlength=len(edges))
        curve = np.zeros((len(self.outputs), len(edges)))
        if len(edges) > 1:
            rises = self._mean_rises(
                axis, Segments(edges, counts, of_row.astype(np.uint32)), runtime
            )
            curve[:, 1:] = np.cumsum(rises, axis=0).T
            sizes = np.bincount(of_row, self.weights)[: len(rises)]
            curve -= np.average(curve[:, :-1] + curve[:, 1:], 1, sizes)[:, None] / 2
        return axis.values, curve, counts[:-1]

    def _mean_rises(self, edges: Axis, bins: Segments, runtime: Runtime) -> Floats:
        """Returns the mean change of each bin's rows from edge to edge, as (bins, outputs)."""
        each = np.arange(len(edges) - 1)
        if self._can_walk:
            means = self.average([edges], runtime, bins)
            return means[each, :, each + 1] - means[each, :, each]
        lower, at_edges = np.minimum(np.asarray(bins.of_row), each[-1]), []
        for places in (lower, lower + 1):
            summary = Summary(self.table, len(self.outputs), bins, self.weights)
            self._predict([edges], [places], summary, start(runtime.shared_among(2)))
            at_edges.append(summary.moments()[0][each])
            check_finite(at_edges[-1], "row of X at an edge of its bin")
        return at_edges[1] - at_edges[0]

    def _passes(self, axes: Sequence[Axis]) -> Iterator[range]:
        if (n_points := math.prod(map(len, axes))) > MOST_GRID_POINTS:
            raise ValueError(
                f"The grid has {n_points:,} points, and at most {MOST_GRID_POINTS:,} are taken. "
                "Use a smaller grid_resolution, or custom_values."
            )
        step = MOST_POINTS if self._can_walk else 1
        return (range(at, min(at + step, n_points)) for at in range(0, n_points, step))

    def _run(self, axes: Sequence[Axis], points: range, result: Result, runtime: Runtime) -> Floats:
        """Gives ``result`` the curves at these points, minus a centre for each output.

        Returns the centres, which the caller adds back.
        """
        on_axes = np.unravel_index(points, list(map(len, axes)))
        if not self._can_walk:
            by_row = [np.broadcast_to(places, self.table.n_rows) for places in on_axes]
            self._predict(axes, by_row, result, start(runtime))
            return np.zeros(len(self.outputs))
        runtime, laid_out = start(runtime, lambda: self._laid_out), self._laid_out
        grid = np.zeros((len(points), self.ensemble.n_used))
        for axis, places in zip(axes, on_axes, strict=True):
            positions = laid_out.trees.encoding.columns["position"][self._is_varied([axis.column])]
            grid[:, positions] = self.ensemble.used_values(axis.points.take(places))[:, positions]
        is_varied = self._is_varied([axis.column for axis in axes])
        program = lay_out_curves(laid_out.trees, laid_out.model, is_varied, grid, laid_out.scales)

        def fill(block: Any, slab: Table, _: slice) -> None:
            rows = side_by_side(self.ensemble, list(encode_for(runtime, self.ensemble, slab)))
            runtime.engine.fill(block, program, rows, runtime)

        result.collect(self._rows, self.ensemble.slab_rows(self._rows), fill, runtime)
        return laid_out.centres

    def _predict(
        self, axes: Sequence[Axis], points: list[Indices], result: Result, runtime: Runtime
    ) -> None:
        """Gives ``result`` each row's prediction, with the row set to its point on each axis.

        This is the slow way, which runs a pipeline's steps again for every point.
        """
        table = self.table.on_host()
        for rows, slab in table.slabs(self.ensemble.slab_rows(table)):
            for axis, places in zip(axes, points, strict=True):
                slab = axis.put_into(slab, places[rows].astype(np.int64))
            predicted = self.predictor.predict(slab, self._transform, runtime)
            result.take(rows, np.ascontiguousarray(predicted[:, self.outputs]), runtime)

    @cached_property
    def _why_no_walk(self) -> str:
        """The reason why one walk of the trees cannot give a whole curve, or "" if it can."""
        return (
            self.ensemble.why_splits_mix_columns
            or self.features.why_no_sources
            or self.predictor.why_leaves_are_too_large(self._usual_raw)
        )

    @property
    def _can_walk(self) -> bool:
        return not (self._why_no_walk or self._is_traced_by_trial) and self.ensemble.n_used > 0

    @cached_property
    def _is_traced_by_trial(self) -> bool:
        """Whether only a trial on X's rows has shown which features come from which column.

        Such a trial says nothing of how the pipeline treats the new rows that a grid makes.
        """
        heads = (member.steps for member in self.ensemble.members)
        return self.table.n_columns > 1 and any(map(may_mix_columns, heads))

    @cached_property
    def _laid_out(self) -> LaidOut:
        usual = self._usual_raw
        return self.predictor.lay_out(self._transform, self.outputs, usual)

    @cached_property
    def _usual_raw(self) -> list[Floats]:
        return self.predictor.raw_of_used(self._usual)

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
