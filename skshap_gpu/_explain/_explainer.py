"""The core object. Every public class translates its convention into calls of an Explainer."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from sklearn.utils import Bunch

from skshap_gpu._common import Floats
from skshap_gpu._engines._devices import start
from skshap_gpu._engines._engine import Runtime
from skshap_gpu._explain._importances import Importances
from skshap_gpu._explain._linked import LinkedSolver
from skshap_gpu._explain._origin import Origin
from skshap_gpu._explain._request import check_units, loss_request
from skshap_gpu._explain._rescaling import RescalingSolver
from skshap_gpu._explain._results import (
    Dense,
    Given,
    Result,
    Sparse,
    Spread,
    Summary,
    TopFeatures,
    allocate,
    check_ranking,
    check_summary_fits,
)
from skshap_gpu._explain._selection import Selection, excluded_groups
from skshap_gpu._explain._solver import NOTHING_BY_ROW, ByRow, RawSolver, Solver
from skshap_gpu._explain._split import SplitSolver, has_plain_share
from skshap_gpu._explain._targets import (
    are_shares,
    as_weights,
    loss_classes,
    loss_labels,
    warn_of_other_index,
)
from skshap_gpu._explain._true_values import TrueSolver
from skshap_gpu._inputs._segments import segments_of
from skshap_gpu._inputs._table import Table
from skshap_gpu._layout._columns import Columns
from skshap_gpu._models._ensemble import Ensemble, Units
from skshap_gpu._models._given import table_for_model
from skshap_gpu._models._output import OutputTransform
from skshap_gpu._planning._cache import Cache
from skshap_gpu._planning._plan import Plan
from skshap_gpu._planning._request import Request, Tuning

# Of the features that a model never uses, a ranking keeps this many to fill up with.
_SPARE_COLUMNS = 64
_MOST_COLUMNS_UNCHECKED = 2**20  # one row of this many columns always fits in memory
# Only the credited columns of a result are written, if they are few and the result is large.
_SPREAD_RATIO, _LEAST_SPREAD_CELLS = 4, 2**21

_Result = TypeVar("_Result", bound=Result)


@dataclass(frozen=True, eq=False)
class Explainer:
    """Answers every question about one model under one set of settings.

    For each call it chooses the columns and the kind of result, and its solver does the work. No
    call changes its answers, so threads and copies of a public object share one Explainer.
    """

    ensemble: Ensemble
    request: Request
    selection: Selection
    origin: Origin = field(default_factory=Origin)
    importances: Importances = field(default_factory=Importances)
    known_mean: Floats | None = None  # each output's expected value, if it is known already
    tuning: Tuning = field(default_factory=Tuning)
    solver: Solver = field(init=False)

    def __post_init__(self) -> None:
        solver = make_solver(self.ensemble, self.request, self.tuning, self.known_mean)
        object.__setattr__(self, "solver", solver)

    def __deepcopy__(self, _memo: object) -> Explainer:
        return self

    def plan(self, runtime: Runtime, columns: Columns | None = None) -> Plan:
        """Returns the printable plan for ``columns``, which by default are the selection's."""
        with runtime.preparing():
            return self.solver.plan(columns or self.selection.columns)

    def expected_value(self, runtime: Runtime) -> Floats:
        with runtime.preparing():
            return self.solver.expected_value(self.selection.columns)

    def feature_importances(self, runtime: Runtime) -> Floats | None:
        with runtime.preparing():
            return self.importances.get(self.solver, self.selection.features)

    def as_table(self, X: Any) -> Table:
        table = table_for_model(X, self.ensemble, self.selection.features)
        table.given = X
        return table

    # ---- Answers ----

    def dense(self, table: Table, runtime: Runtime, columns: Columns | None = None) -> Any:
        """Returns the values as (rows, columns). By default the columns are the selection's."""
        columns = columns or self.selection.columns
        is_small = table.n_rows == 1 and columns.count <= _MOST_COLUMNS_UNCHECKED
        if is_small and table.xp is np and runtime.verbose is not True:
            # The loop's bookkeeping would take longer than the row does.
            values = np.empty((1, columns.count), table.output_dtype)
            with runtime.preparing():
                started = self._start(self.solver, table, columns, runtime)
                self.solver.fill(values, table, columns, started)
            return values
        is_mostly_zero = _SPREAD_RATIO * len(self.ensemble.credited) < columns.n_groups
        if is_mostly_zero and table.xp is np and table.n_rows * columns.count > _LEAST_SPREAD_CELLS:
            stored = self._credited(columns, 1, runtime)
            return self._run(table, stored, Spread(table, stored), runtime).values
        return self._run(table, columns, Dense(table, columns.count), runtime).values

    def sparse(self, table: Table, runtime: Runtime, columns: Columns | None = None) -> Any:
        """Returns ``dense`` as a CSR matrix, which stores the columns that can differ from zero."""
        table = table.on_host()
        stored = self._credited(columns or self.selection.columns, 0, runtime)
        return self._run(table, stored, Sparse(table, stored), runtime).matrix()

    def values(
        self, table: Table, runtime: Runtime, interactions: bool = False, out: Any = None
    ) -> Any:
        """Returns each group's value, or the groups' matrix of interactions, in shap's shape."""
        columns = self.selection.matrix if interactions else self.selection.by_group
        n_rows, n_outputs = table.n_rows, columns.n_outputs
        groups = (columns.n_groups,) * (2 if interactions else 1)
        if out is None:
            values = self.dense(table, runtime, columns)
            return _outputs_last(values.reshape(n_rows, n_outputs, *groups))
        return self._fill_out(out, table, columns, groups, runtime)

    def values_and_errors(self, table: Table, runtime: Runtime, out: Any = None) -> tuple[Any, Any]:
        """Returns each group's value and its standard error, which is zero unless it is sampled."""
        columns = self.selection.by_group
        by_row = ByRow(errors=_zero_errors(table, columns))
        if out is None:
            found = self._run(table, columns, Dense(table, columns.count), runtime, by_row=by_row)
            out = _outputs_last(found.values.reshape(by_row.errors.shape))
        else:
            self._fill_out(out, table, columns, (columns.n_groups,), runtime, by_row)
        return out, _outputs_last(by_row.errors)

    def top(
        self,
        table: Table,
        runtime: Runtime,
        k: int,
        direction: str,
        exclude: Any,
        names: Sequence[Any] | None = None,
    ) -> tuple[NDArray[Any], NDArray[Any]]:
        """Returns the names and the values of each row's largest values.

        ``names`` has something to return for each group, in place of its name.
        """
        check_ranking(k, direction)
        columns, names = self.selection.by_group, list(names or self.selection.group_names)
        excluded = excluded_groups(exclude, self.selection)
        if k + len(excluded) <= _SPARE_COLUMNS < columns.n_groups:
            columns = self._credited(columns, _SPARE_COLUMNS, runtime)
            assert columns.kept is not None
            names = [names[group] for group in columns.kept.tolist()]
            excluded = np.flatnonzero(np.isin(columns.kept, excluded))
        top = TopFeatures(table, columns.n_outputs, names, k, direction, excluded)
        self._run(table, columns, top, runtime)
        return _outputs_last(top.names), _outputs_last(top.values)

    def summary(self, table: Table, runtime: Runtime, by: Any, sample_weight: Any = None) -> Bunch:
        """Returns each column's mean, mean size and spread, over all rows or by segment."""
        if not table.n_rows:
            raise ValueError("X has no rows, so there is no mean to take. Pass at least one.")
        warn_of_other_index(table, by, "by")
        segments, weights = segments_of(table, by), as_weights(sample_weight, table)
        columns = self._credited(self.selection.columns, 1, runtime)
        check_summary_fits(len(segments.labels), columns.count, self.selection.columns.count)
        summary = Summary(table, columns.count, segments, weights)
        self._run(table, columns, summary, runtime)
        moments = summary.moments(columns.places_in_whole(), self.selection.columns.count)
        found = Bunch(feature_names=self.selection.column_names.copy())
        if by is None:
            found.count, moments = table.n_rows, moments[:, 0]
        else:
            found.update(count=segments.counts, segments=segments.labels)
        found.mean, found.mean_abs, found.std = moments
        return found

    def predict(self, table: Table, runtime: Runtime, units: Units | None = None) -> Any:
        """Returns the chosen outputs as (rows, outputs), by default in the units of the values."""
        ensemble, is_linked = self.ensemble, self.request.is_linked
        if units is not None:
            is_linked = check_units(ensemble, units, self.origin.classes)
        self.origin.verify(table, units)
        transform = (OutputTransform.of if is_linked else OutputTransform.raw)(ensemble)
        found = self._predict(table, runtime, transform)[:, self.request.outputs]
        with table.device():
            return table.xp.asarray(found)

    def predict_losses(self, table: Table, y: Any, runtime: Runtime) -> Floats:
        """Returns each row's loss on the host: log loss if the model predicts probabilities."""
        classes = loss_classes(
            self.ensemble, self.origin.estimator, self.origin.classes, by_objective=True
        )
        check_units(self.ensemble, "response" if classes is None else "probability", None)
        transform = OutputTransform.of(self.ensemble, "squared" if classes is None else "log")
        assert transform.loss is not None
        return transform.loss(
            self._predict(table, runtime, transform), loss_labels(y, table, classes)
        )

    def losses(
        self,
        table: Table,
        y: Any,
        runtime: Runtime,
        by_objective: bool = False,
        with_errors: bool = False,
    ) -> tuple[Any, ...]:
        """Returns each group's part in each row's loss, and the base that the parts start from.
        With ``with_errors``, the parts' standard errors follow.

        With ``by_objective``, any model that predicts probabilities gets log loss, even a
        regressor.
        """
        classes = loss_classes(
            self.ensemble, self.origin.estimator, self.origin.classes, by_objective
        )
        solver, columns = self.loss_solver(classes is not None), self.selection.of_loss
        if by_objective and self.origin.classes is None and classes == [0, 1] and are_shares(y):
            # Such a model may be trained on shares, and its loss is linear in the label.
            with table.device():
                share = table.xp.asarray(loss_labels(y, table, None))
                ends = (np.full(table.n_rows, label) for label in classes)
                no, yes = (self.losses(table, end, runtime, True, with_errors) for end in ends)
                return tuple((a.T + share * (b - a).T).T for a, b in zip(no, yes, strict=True))
        labels = loss_labels(y, table, classes)
        self.origin.verify(table, "response" if classes is None else "probability")
        by_row = ByRow(labels, _zero_errors(table, columns) if with_errors else None)
        result = self._run(table, columns, Dense(table, columns.count), runtime, solver, by_row)
        with table.device(), runtime.preparing():
            found = result.values, table.xp.asarray(solver.base_losses(labels))
        return (*found, by_row.errors[:, 0]) if with_errors else found

    # ---- What the answers share ----

    def _fill_out(
        self,
        out: Any,
        table: Table,
        columns: Columns,
        groups: tuple[int, ...],
        runtime: Runtime,
        by_row: ByRow = NOTHING_BY_ROW,
    ) -> Any:
        if (given := Given(table, columns.n_outputs, groups, out)).has_outputs_last:
            columns = self.selection.with_outputs_last[columns]
        self._run(table, columns, given, runtime, by_row=by_row)
        return out

    def _credited(self, columns: Columns, n_spare: int, runtime: Runtime) -> Columns:
        with runtime.preparing():
            return self.solver.credited(columns, n_spare)

    def _predict(self, table: Table, runtime: Runtime, transform: OutputTransform) -> Floats:
        predictor = self.solver.predictor
        with runtime.with_progress(table.n_rows) as shown, runtime.preparing():
            return predictor.predict(table, transform, start(shown, predictor.prepare))

    def loss_solver(self, is_classifier: bool) -> LinkedSolver:
        def make() -> LinkedSolver:
            request = loss_request(self.ensemble, self.request, is_classifier)
            return _linked_solver(request)(self.ensemble, request, self.tuning)

        return self._loss_solvers.get(is_classifier, make)

    @cached_property
    def _loss_solvers(self) -> Cache[bool, LinkedSolver]:
        return Cache()

    def _start(self, solver: Solver, table: Table, columns: Columns, runtime: Runtime) -> Runtime:
        if self.origin.pending:
            self.origin.verify(table)
        return start(runtime, partial(solver.lay_out, columns))

    def _run(
        self,
        table: Table,
        columns: Columns,
        result: _Result,
        runtime: Runtime,
        solver: Solver | None = None,
        by_row: ByRow = NOTHING_BY_ROW,
    ) -> _Result:
        solver = solver or self.solver
        with runtime.with_progress(table.n_rows) as shown, runtime.preparing():
            started = self._start(solver, table, columns, shown)
            solver.explain(table, columns, result, started, by_row)
        return result


def make_solver(
    ensemble: Ensemble, request: Request, tuning: Tuning, expected: Floats | None = None
) -> Solver:
    if not request.is_linked and ensemble.combiner is None:
        return RawSolver(ensemble, request, tuning, expected)
    kind = _linked_solver(request)
    if kind is TrueSolver and has_plain_share(ensemble, request):
        return SplitSolver(ensemble, request, tuning, expected)
    return kind(ensemble, request, tuning, expected)


def _linked_solver(request: Request) -> type[LinkedSolver]:
    return RescalingSolver if request.rescales else TrueSolver


def _zero_errors(table: Table, columns: Columns) -> Any:
    """Returns zeros as (rows, outputs, groups), on the table's device."""
    with table.device():
        zeros = allocate(
            table.n_rows, columns.count, table.output_dtype, table.xp, Dense.remedy, True
        )
    return zeros.reshape(table.n_rows, columns.n_outputs, columns.n_groups)


def _outputs_last(values: Any) -> Any:
    """Takes (rows, outputs, ...) to shap's order, which has no axis for a single output."""
    if values.shape[1] == 1:
        return values[:, 0]
    return values.transpose(0, *range(2, values.ndim), 1)
