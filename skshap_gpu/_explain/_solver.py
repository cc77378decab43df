"""The one loop that takes a table's rows through an ensemble's programs to a result."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skshap_gpu._common import Floats, Indices
from skshap_gpu._engines._engine import RunOptions
from skshap_gpu._explain._planner import Plan, Planner
from skshap_gpu._explain._predictor import Predictor, encode_for
from skshap_gpu._explain._request import Request, check_pairs, joint_players
from skshap_gpu._explain._results import Result
from skshap_gpu._inputs import array_module
from skshap_gpu._inputs._table import EncodedRows, Table
from skshap_gpu._layout._columns import Columns
from skshap_gpu._models._ensemble import Ensemble
from skshap_gpu._models._output import Targets

# Every part reads a slab's rows again, and adds a block of its own to the first.
_SLAB_CELLS_WITH_PARTS = 2**24


class Solver(ABC):
    """Works out the values that one request asks of one ensemble. Threads may share it."""

    def __init__(
        self, ensemble: Ensemble, request: Request, expected: Floats | None = None
    ) -> None:
        self.ensemble, self.request = ensemble, request
        n_nodes = [len(member.forest.left) for member in ensemble.members]
        shares = np.divide(n_nodes, max(1, sum(n_nodes))).tolist()  # of the memory's budgets
        self.planners = [
            Planner(member.forest, self._request_for(m), shares[m])
            for m, member in enumerate(ensemble.members)
        ]
        self._expected = expected
        self._plans: dict[Columns, Plan] = {}
        self._credited: dict[tuple[Columns, int], Columns] = {}

    # ---- What differs between raw values and those through a link ----

    @abstractmethod
    def work(self, columns: Columns, n_threads: int) -> float:
        """Returns the work for one row, in splits."""

    @abstractmethod
    def lay_out(self, columns: Columns, n_threads: int) -> None:
        """Prepares what the first rows will need, which otherwise happens when they come."""

    @abstractmethod
    def _mean_output(self, plan: Plan, n_threads: int) -> Floats: ...

    @abstractmethod
    def _slabs(self, columns: Columns, options: RunOptions) -> tuple[float, RunOptions]:
        """Returns the most rows in a slab, and the options with which to run each."""

    @abstractmethod
    def _fill(
        self,
        block: Any,
        by_member: Iterator[EncodedRows],
        labels: Targets,
        columns: Columns,
        options: RunOptions,
    ) -> None: ...

    def _request_for(self, member: int) -> Request:
        ensemble, request = self.ensemble, self.request
        if request.background is not None:
            own = np.ascontiguousarray(request.background[:, ensemble.used_runs[member]])
            request = replace(request, background=own)
        if request.players is not None:
            groups = request.players[ensemble.places_of(member)]
            request = replace(request, players=joint_players(ensemble.members[member], groups))
        return request

    def _columns_for_members(self, columns: Columns) -> Columns:
        return columns

    def _check_pairs(self) -> None:
        check_pairs(self.ensemble)

    # ---- What is the same ----

    @cached_property
    def predictor(self) -> Predictor:
        every_output = np.arange(self.ensemble.n_outputs)
        has_all = np.array_equal(self.planners[0].request.outputs, every_output)
        return Predictor(self.ensemble, self.planners if has_all else None)

    def expected_value(self, columns: Columns, n_threads: int) -> Floats:
        """Returns each output's mean. That is the same for any ``columns``, but a background is
        summarized for those on the way."""
        if self._expected is None:
            self._expected = self._mean_output(self._plan(columns), n_threads)
        return self._expected

    def meeting_pairs(self, n_threads: int) -> Indices:
        """Returns the pairs that share a path, as (2, pairs). No others can interact."""
        self._check_pairs()
        places_of = self.ensemble.places_of
        found = [planner.meeting_pairs(n_threads) for planner in self.planners]
        return np.hstack([places_of(member)[pairs] for member, pairs in enumerate(found)])

    def credited(self, columns: Columns, n_spare: int, n_threads: int) -> Columns:
        """Returns the columns that can differ from zero, and the first ``n_spare`` others."""
        if (found := self._credited.get((columns, n_spare))) is None:
            features = np.tile(self.ensemble.credited, (2, 1))
            if columns.has_pairs:
                meeting = self.meeting_pairs(n_threads)
                features = np.hstack([features, meeting[:, columns.wants(*meeting)]])
            kept = columns.addends(np.zeros_like(features[0]), *features)[1]
            kept = np.union1d(
                kept, np.arange(columns.whole_width - columns.include_bias, columns.whole_width)
            )
            spare = np.setdiff1d(np.arange(min(len(kept) + n_spare, columns.whole_width)), kept)
            found = replace(columns, kept=np.union1d(kept, spare[:n_spare]))
            found = self._credited.setdefault((columns, n_spare), found)
        return found

    def explain(
        self,
        table: Table,
        columns: Columns,
        result: Result,
        options: RunOptions,
        labels: NDArray[Any] | None = None,
    ) -> None:
        """Hands ``result`` the table's values, a slab of rows at a time. A loss needs
        ``labels``."""
        if not table.n_rows:
            return
        most_rows, options = self._slabs(columns, options)

        def fill(block: Any, slab: Table, rows: slice) -> None:
            self.fill(block, slab, columns, options, labels if labels is None else labels[rows])

        result.collect(table, min(self.ensemble.slab_rows(table), most_rows), fill, options)

    def fill(
        self,
        block: Any,
        slab: Table,
        columns: Columns,
        options: RunOptions,
        labels: NDArray[Any] | None = None,
    ) -> None:
        """Runs one turn of the loop, for rows that are few enough to go through the steps at
        once."""
        encoded = encode_for(options, self.ensemble, slab)
        self._fill(block, encoded, labels, columns, options)
        if columns.include_bias:
            expected = self.expected_value(columns, options.n_threads)
            block[:, columns.bias_columns] = array_module(block).asarray(expected)

    def _plan(self, columns: Columns) -> Plan:
        """Returns each member's planner, with ``columns`` in terms of its features."""
        if (plan := self._plans.get(columns)) is None:
            if columns.has_pairs:
                self._check_pairs()
            whole = self._columns_for_members(columns)
            by_member = (
                whole.for_forest(
                    self.ensemble.places_of(m), member.forest.n_features, member.shared_credit
                )
                for m, member in enumerate(self.ensemble.members)
            )
            plan = self._plans.setdefault(columns, list(zip(self.planners, by_member, strict=True)))
        return plan


class RawSolver(Solver):
    """Raw values are the sum of what each part of each member gives."""

    def work(self, columns: Columns, n_threads: int) -> float:
        return sum(planner.work(wanted, n_threads) for planner, wanted in self._plan(columns))

    def lay_out(self, columns: Columns, n_threads: int) -> None:
        for planner, wanted in self._plan(columns):
            next(planner.programs(wanted, n_threads), None)

    def _mean_output(self, plan: Plan, n_threads: int) -> Floats:
        return np.sum([planner.expected_value(wanted, n_threads) for planner, wanted in plan], 0)

    def _slabs(self, columns: Columns, options: RunOptions) -> tuple[float, RunOptions]:
        plan = self._plan(columns)
        n_parts = sum([planner.n_parts(wanted, options.n_threads) for planner, wanted in plan])
        if n_parts <= 1:
            return math.inf, options
        most_rows = _SLAB_CELLS_WITH_PARTS // max(columns.count, self.ensemble.n_used)
        return max(1, most_rows), options.shared_among(n_parts)

    def _fill(
        self,
        block: Any,
        by_member: Iterator[EncodedRows],
        labels: Targets,
        columns: Columns,
        options: RunOptions,
    ) -> None:
        target = None
        for (planner, wanted), encoded in zip(self._plan(columns), by_member, strict=True):
            program = None
            for program in planner.programs(wanted, options.n_threads):
                if target is None:
                    options.engine.fill(target := block, program, encoded, options)
                    continue
                if target is block:
                    target = np.empty_like(block)
                options.engine.fill(target, program, encoded, options)
                block += target
            if program is None:  # no tree has a split, but bad input is still an error
                encoded.read(0, encoded.n_rows)
        if target is None:
            block[...] = 0
