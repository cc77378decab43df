"""The core object. Every public class holds one, and translates its own convention to it."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from sklearn.utils import Bunch

from skshap_gpu._common import Floats
from skshap_gpu._engines._devices import choose_engine
from skshap_gpu._engines._engine import RunOptions
from skshap_gpu._explain._exact import ExactSolver
from skshap_gpu._explain._importances import Importances
from skshap_gpu._explain._linked import LinkedSolver
from skshap_gpu._explain._request import Request, check_units, loss_request
from skshap_gpu._explain._rescaling import RescalingSolver
from skshap_gpu._explain._results import (
    Dense,
    Given,
    Result,
    Sparse,
    Spread,
    Summary,
    TopFeatures,
    check_ranking,
    check_summary_fits,
)
from skshap_gpu._explain._selection import Selection, excluded_groups
from skshap_gpu._explain._solver import RawSolver, Solver
from skshap_gpu._explain._targets import (
    are_shares,
    as_weights,
    loss_classes,
    loss_labels,
    warn_of_other_index,
)
from skshap_gpu._inputs._segments import segments_of
from skshap_gpu._inputs._table import Table
from skshap_gpu._layout._columns import Columns
from skshap_gpu._models._ensemble import Ensemble, Units
from skshap_gpu._models._given import table_for_model
from skshap_gpu._models._output import OutputTransform, Targets
from skshap_gpu._models._read import verify_again

# Of the features that a model never uses, a ranking keeps this many to fill up with.
_SPARE_COLUMNS = 64
_MOST_COLUMNS_UNCHECKED = 2**20  # a row of so few always fits in memory
# A result is filled by its credited columns alone, if they are few enough and it is large enough.
_SPREAD_RATIO, _LEAST_SPREAD_CELLS = 4, 2**21

_Result = TypeVar("_Result", bound=Result)


@dataclass(slots=True)  # freezing would add a twentieth to the time for one row
class Runtime:
    """The options that a user may change between calls. Only the device affects the result."""

    device: Any
    n_threads: int
    most_rows: int | None = None  # in a batch
    verbose: bool = False
    advance: Callable[[float], object] | None = None  # hears of each finished batch

    def options(self, meanwhile: Callable[[], object] | None = None) -> RunOptions:
        """``meanwhile`` is work that may be done while a GPU starts."""
        engine = choose_engine(self.device, meanwhile)
        return RunOptions(engine, self.n_threads, self.most_rows, self.advance)

    @contextmanager
    def with_progress(self, n_rows: int) -> Iterator[Runtime]:
        """Yields a runtime whose calls all advance one bar, if this one is verbose."""
        if not self.verbose:
            yield self
            return
        with _progress_bar(n_rows) as advance:
            yield replace(self, verbose=False, advance=advance)


@dataclass(eq=False)
class Explainer:
    """A model that is ready to be explained in one way. No call changes its answers, so threads
    and copies of a public object share it."""

    solver: Solver
    selection: Selection
    importances: Importances
    estimator: Any = None  # the user's object, if there is one to ask for its predictions
    paths: Any = None  # from which that was loaded
    classes: Any = None
    # The units in which its predictions have been checked, and those in which they are still to be.
    verified: set[Units] = field(default_factory=set)
    pending: set[Units] = field(default_factory=set)
    _loss_solver: LinkedSolver | None = field(default=None, init=False)

    def __deepcopy__(self, _memo: object) -> Explainer:
        return self

    @property
    def ensemble(self) -> Ensemble:
        return self.solver.ensemble

    def expected_value(self, n_threads: int) -> Floats:
        return self.solver.expected_value(self.selection.columns, n_threads)

    def feature_importances(self, n_threads: int) -> Floats | None:
        return self.importances.get(self.solver, self.selection.features, n_threads)

    def as_table(self, X: Any) -> Table:
        table = table_for_model(X, self.ensemble, self.selection.features)
        table.given = X
        return table

    # ---- Answers ----

    def dense(self, table: Table, runtime: Runtime, columns: Columns | None = None) -> Any:
        """Returns the selection's columns, or these, as (rows, columns)."""
        columns = columns or self.selection.columns
        is_small = table.n_rows == 1 and columns.count <= _MOST_COLUMNS_UNCHECKED
        if is_small and table.xp is np and not runtime.verbose:
            # The loop's bookkeeping would take longer than the row does.
            values = np.empty((1, columns.count), table.output_dtype)
            options = self._start(self.solver, table, columns, runtime)
            self.solver.fill(values, table, columns, options)
            return values
        is_mostly_zero = _SPREAD_RATIO * len(self.ensemble.credited) < columns.n_groups
        if is_mostly_zero and table.xp is np and table.n_rows * columns.count > _LEAST_SPREAD_CELLS:
            stored = self.solver.credited(columns, 1, runtime.n_threads)
            return self._run(table, stored, Spread(table, stored), runtime).values
        return self._run(table, columns, Dense(table, columns.count), runtime).values

    def sparse(self, table: Table, runtime: Runtime, columns: Columns | None = None) -> Any:
        """Returns the same as a CSR matrix, which stores the columns that can differ from zero."""
        table = table.on_host()
        stored = self.solver.credited(columns or self.selection.columns, 0, runtime.n_threads)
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
        if (given := Given(table, n_outputs, groups, out)).has_outputs_last:
            columns = self.selection.with_outputs_last[columns]
        self._run(table, columns, given, runtime)
        return out

    def top(
        self, table: Table, runtime: Runtime, k: int, direction: str, exclude: Any
    ) -> tuple[NDArray[Any], NDArray[Any]]:
        """Returns the names and the values of each row's largest values."""
        check_ranking(k, direction)
        columns, names = self.selection.by_group, self.selection.group_names
        excluded = excluded_groups(exclude, self.selection)
        if k + len(excluded) <= _SPARE_COLUMNS < columns.n_groups:
            columns = self.solver.credited(columns, _SPARE_COLUMNS, runtime.n_threads)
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
        columns = self.solver.credited(self.selection.columns, 1, runtime.n_threads)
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
        ensemble, is_linked = self.ensemble, self.solver.request.is_linked
        if units is not None:
            is_linked = check_units(ensemble, units, self.classes)
        for own in [*self.pending, *filter(None, [units])]:
            self._verify(table, own)
        transform = (OutputTransform.of if is_linked else OutputTransform.raw)(ensemble)
        found = self._predict(table, runtime, transform)[:, self.solver.request.outputs]
        with table.device():
            return table.xp.asarray(found)

    def predict_losses(self, table: Table, y: Any, runtime: Runtime) -> Floats:
        """Returns each row's loss on the host: log loss if the model predicts probabilities."""
        classes = loss_classes(self.ensemble, self.estimator, self.classes, by_objective=True)
        check_units(self.ensemble, "response" if classes is None else "probability", None)
        transform = OutputTransform.of(self.ensemble, "squared" if classes is None else "log")
        assert transform.loss is not None
        return transform.loss(
            self._predict(table, runtime, transform), loss_labels(y, table, classes)
        )

    def losses(
        self, table: Table, y: Any, runtime: Runtime, by_objective: bool = False
    ) -> tuple[Any, Any]:
        """Returns each group's part in each row's loss, and the base that the parts start from.

        ``by_objective`` gives log loss to whatever predicts probabilities, even to a regressor.
        """
        classes = loss_classes(self.ensemble, self.estimator, self.classes, by_objective)
        solver, columns = self._solver_for_loss(classes), self.selection.of_loss
        if by_objective and self.classes is None and classes == [0, 1] and are_shares(y):
            # Such a model may be trained on shares, and its loss is linear in the label.
            with table.device():
                share = table.xp.asarray(loss_labels(y, table, None))
                ends = (np.full(table.n_rows, label) for label in classes)
                (no, base_no), (yes, base_yes) = (
                    self.losses(table, e, runtime, True) for e in ends
                )
                return no + share[:, None] * (yes - no), base_no + share * (base_yes - base_no)
        labels = loss_labels(y, table, classes)
        self._verify(table, "response" if classes is None else "probability")
        result = self._run(table, columns, Dense(table, columns.count), runtime, solver, labels)
        with table.device():
            return result.values, table.xp.asarray(solver.base_losses(labels, runtime.n_threads))

    # ---- The way to them ----

    def _predict(self, table: Table, runtime: Runtime, transform: OutputTransform) -> Floats:
        predictor = self.solver.predictor
        with runtime.with_progress(table.n_rows) as shown:
            options = shown.options(partial(predictor.prepare, runtime.n_threads))
            return predictor.predict(table, transform, options)

    def _solver_for_loss(self, classes: list[Any] | None) -> LinkedSolver:
        if self._loss_solver is None:
            request = loss_request(self.ensemble, self.solver.request, classes is not None)
            self._loss_solver = _linked_solver(request)(self.ensemble, request)
        return self._loss_solver

    def _verify(self, table: Table, units: Units) -> None:
        if units in self.verified or not table.n_rows:
            return
        verify_again(self.estimator, table, units, self.paths)
        self.verified.add(units)
        self.pending.discard(units)

    def _start(
        self, solver: Solver, table: Table, columns: Columns, runtime: Runtime
    ) -> RunOptions:
        if self.pending:
            self._verify(table, min(self.pending))
        return runtime.options(partial(solver.lay_out, columns, runtime.n_threads))

    def _run(
        self,
        table: Table,
        columns: Columns,
        result: _Result,
        runtime: Runtime,
        solver: Solver | None = None,
        labels: Targets = None,
    ) -> _Result:
        solver = solver or self.solver
        with runtime.with_progress(table.n_rows) as shown:
            solver.explain(
                table, columns, result, self._start(solver, table, columns, shown), labels
            )
        return result


def make_solver(ensemble: Ensemble, request: Request, expected: Floats | None = None) -> Solver:
    kind = _linked_solver(request) if request.is_linked else RawSolver
    return kind(ensemble, request, expected)


def _linked_solver(request: Request) -> type[LinkedSolver]:
    return ExactSolver if request.is_exact else RescalingSolver


def _outputs_last(values: Any) -> Any:
    """Takes (rows, outputs, ...) to shap's order, which has no axis for a single output."""
    if values.shape[1] == 1:
        return values[:, 0]
    return values.transpose(0, *range(2, values.ndim), 1)


@contextmanager
def _progress_bar(n_rows: int) -> Iterator[Callable[[float], None]]:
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
