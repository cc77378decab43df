"""The one loop that takes a table's rows through an ensemble's programs to a result."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from skshap_gpu._common import Floats, Indices
from skshap_gpu._engines._engine import Runtime
from skshap_gpu._explain._predictor import Predictor, encode_for
from skshap_gpu._explain._request import joint_players
from skshap_gpu._explain._results import Result
from skshap_gpu._inputs import array_module
from skshap_gpu._inputs._table import EncodedRows, Table
from skshap_gpu._layout._columns import Columns
from skshap_gpu._models._ensemble import Ensemble
from skshap_gpu._models._output import Targets
from skshap_gpu._models._refusals import check_pairs
from skshap_gpu._planning._cache import Cache
from skshap_gpu._planning._plan import Plan
from skshap_gpu._planning._planner import Planner
from skshap_gpu._planning._request import Request, Tuning

# Every part reads a slab's rows again, and adds a block of its own to the first.
_SLAB_CELLS_WITH_PARTS = 2**24


@dataclass(frozen=True)
class ByRow:
    """What some calls have for each row, besides its features and its values."""

    labels: Targets = None  # which a loss needs
    # Zeros as (rows, outputs, groups), which a solver that samples sets to the standard errors.
    errors: Any = None
    # Values that will be added to the solver's, in the same shape. A tolerance is for the sum.
    added_values: Any = None

    def __getitem__(self, rows: slice) -> ByRow:
        return ByRow(*(None if each is None else each[rows] for each in vars(self).values()))


NOTHING_BY_ROW = ByRow()


class Solver(ABC):
    """Works out the values that one request asks of one ensemble. Threads may share it.

    Each member of the ensemble has a planner. A subclass says how the results of their programs
    become values: they are added up, or taken through a link.
    """

    def __init__(
        self, ensemble: Ensemble, request: Request, tuning: Tuning, expected: Floats | None = None
    ) -> None:
        """``expected`` is each output's mean, if that is known already."""
        self.ensemble, self.request, self.tuning = ensemble, request, tuning
        n_nodes = [len(member.forest.left) for member in ensemble.members]
        # The members divide the budgets by their sizes.
        self.planners = [
            Planner.of(
                ensemble.members[m].forest,
                self._request_for(m),
                replace(tuning, table_share=share),
            )
            for m, share in enumerate(np.divide(n_nodes, max(1, sum(n_nodes))).tolist())
        ]
        self._expected = expected
        self._member_columns: Cache[Columns, list[Columns]] = Cache()
        self._credited: Cache[tuple[Columns, int], Columns] = Cache()

    # ---- What differs between raw values and those through a link ----

    @abstractmethod
    def plan(self, columns: Columns) -> Plan:
        """Returns the parts that each row goes through, one member after another."""

    @abstractmethod
    def work(self, columns: Columns) -> float:
        """Returns the work for one row, in splits."""

    @abstractmethod
    def lay_out(self, columns: Columns) -> None:
        """Prepares what the first rows will need, which otherwise happens when they come."""

    @abstractmethod
    def _mean_output(self, columns: Columns) -> Floats: ...

    @abstractmethod
    def pace(self, columns: Columns, runtime: Runtime) -> tuple[float, Runtime]:
        """Returns the most rows in a slab, and the runtime with which to run each slab."""

    @abstractmethod
    def fill_encoded(
        self,
        block: Any,
        by_member: Iterator[EncodedRows],
        by_row: ByRow,
        columns: Columns,
        runtime: Runtime,
    ) -> None:
        """Does the work of ``fill``, less the bias, on rows that are encoded for each member."""

    def samples(self, columns: Columns) -> bool:
        """Returns whether these columns are estimated by sampling."""
        return False

    def roughly(self, columns: Columns) -> Self:
        """Returns a solver for ``columns`` that is accurate enough for a mean over many rows."""
        return self

    def _request_for(self, member: int) -> Request:
        ensemble, request = self.ensemble, self.request
        if request.background is not None:
            background = np.ascontiguousarray(request.background[:, ensemble.used_runs[member]])
            request = replace(request, background=background)
        if request.players is not None:
            groups = request.players[ensemble.places_of(member)]
            request = replace(request, players=joint_players(ensemble.members[member], groups))
        return request

    def _columns_of_programs(self, columns: Columns) -> Columns:
        """Returns the columns that the members' programs fill, for a result with ``columns``."""
        return columns

    def _check_pairs(self) -> None:
        check_pairs(self.ensemble)

    # ---- What is the same ----

    @cached_property
    def predictor(self) -> Predictor:
        forests = [planner.ordered for planner in self.planners]
        has_every_output = np.array_equal(forests[0].outputs, range(self.ensemble.n_forest_outputs))
        return Predictor(self.ensemble, forests if has_every_output else None)

    def expected_value(self, columns: Columns) -> Floats:
        """Returns each output's mean.

        The mean is the same for any ``columns``. But finding it may summarize a background, and a
        summary that is made for these columns can be reused for their values.
        """
        if self._expected is None:
            self._by_member(columns)  # which refuses columns that cannot be given
            self._expected = self._mean_output(columns)
        return self._expected

    def meeting_pairs(self) -> Indices:
        """Returns the pairs that share a path, as (2, pairs). No others can interact."""
        self._check_pairs()
        places_of = self.ensemble.places_of
        found = [planner.ordered.meeting_pairs() for planner in self.planners]
        return np.hstack([places_of(member)[pairs] for member, pairs in enumerate(found)])

    def credited(self, columns: Columns, n_spare: int) -> Columns:
        """Returns the columns that can differ from zero, plus the first ``n_spare`` of the rest."""

        def find() -> Columns:
            features, width = np.tile(self.ensemble.credited, (2, 1)), columns.whole_width
            if columns.has_pairs:
                meeting = self.meeting_pairs()
                features = np.hstack([features, meeting[:, columns.wants(*meeting)]])
            kept = columns.addends(np.zeros_like(features[0]), *features)[1]
            kept = np.union1d(kept, np.arange(width - columns.include_bias, width))
            spare = np.setdiff1d(np.arange(min(len(kept) + n_spare, width)), kept)
            return replace(columns, kept=np.union1d(kept, spare[:n_spare]))

        return self._credited.get((columns, n_spare), find)

    def explain(
        self,
        table: Table,
        columns: Columns,
        result: Result,
        runtime: Runtime,
        by_row: ByRow = NOTHING_BY_ROW,
    ) -> None:
        """Gives ``result`` the table's values, a slab at a time."""
        if not table.n_rows:
            return
        most_rows, runtime = self.pace(columns, runtime)

        def fill(block: Any, slab: Table, rows: slice) -> None:
            self.fill(block, slab, columns, runtime, by_row[rows])

        result.collect(table, min(self.ensemble.slab_rows(table), most_rows), fill, runtime)

    def fill(
        self,
        block: Any,
        slab: Table,
        columns: Columns,
        runtime: Runtime,
        by_row: ByRow = NOTHING_BY_ROW,
    ) -> None:
        """Writes the values of one slab, which is as many rows as a pipeline takes at once."""
        encoded = encode_for(runtime, self.ensemble, slab)
        self.fill_encoded(block, encoded, by_row, columns, runtime)
        if columns.include_bias:
            expected = self.expected_value(columns)
            block[:, columns.bias_columns] = array_module(block).asarray(expected)

    def _by_member(self, columns: Columns) -> list[Columns]:
        """Returns ``columns`` in terms of each member's own features."""

        def translate() -> list[Columns]:
            if columns.has_pairs:
                self._check_pairs()
            whole, places_of = self._columns_of_programs(columns), self.ensemble.places_of
            return [
                whole.for_forest(places_of(m), member.forest.n_features, member.shared_credit)
                for m, member in enumerate(self.ensemble.members)
            ]

        return self._member_columns.get(columns, translate)


class RawSolver(Solver):
    """Gives raw values, by adding up the results of every part of every member."""

    def plan(self, columns: Columns) -> Plan:
        return Plan.joining(map(Planner.plan, self.planners, self._by_member(columns)))

    def work(self, columns: Columns) -> float:
        return sum(map(Planner.work, self.planners, self._by_member(columns)))

    def lay_out(self, columns: Columns) -> None:
        for programs in map(Planner.programs, self.planners, self._by_member(columns)):
            next(programs, None)

    def _mean_output(self, columns: Columns) -> Floats:
        means = map(Planner.expected_value, self.planners, self._by_member(columns))
        return np.sum(list(means), axis=0)

    def pace(self, columns: Columns, runtime: Runtime) -> tuple[float, Runtime]:
        plans = map(Planner.plan, self.planners, self._by_member(columns))
        if (n_parts := sum([len(plan.parts) for plan in plans])) <= 1:
            return math.inf, runtime
        most_rows = _SLAB_CELLS_WITH_PARTS // max(columns.count, self.ensemble.n_used)
        return max(1, most_rows), runtime.shared_among(n_parts)

    def fill_encoded(
        self,
        block: Any,
        by_member: Iterator[EncodedRows],
        by_row: ByRow,
        columns: Columns,
        runtime: Runtime,
    ) -> None:
        """The first program fills the block. Each later one fills a buffer that is added on."""
        target = None
        members = zip(self.planners, self._by_member(columns), by_member, strict=True)
        for planner, wanted, encoded in members:
            program = None
            for program in planner.programs(wanted):
                if target is None:
                    runtime.engine.fill(target := block, program, encoded, runtime)
                    continue
                if target is block:
                    target = np.empty_like(block)
                runtime.engine.fill(target, program, encoded, runtime)
                block += target
            if program is None:  # No tree has a split, but bad input is still an error.
                encoded.read(0, encoded.n_rows)
        if target is None:
            block[...] = 0
