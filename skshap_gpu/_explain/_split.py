"""True values of a sum in which only some terms have a link, as a forest beside a booster."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Self

import numpy as np

from skshap_gpu._common import Floats, Indices
from skshap_gpu._engines._engine import Runtime
from skshap_gpu._explain._solver import NOTHING_BY_ROW, ByRow, RawSolver, Solver
from skshap_gpu._explain._true_values import TrueSolver
from skshap_gpu._inputs import to_host
from skshap_gpu._inputs._table import EncodedRows
from skshap_gpu._layout._columns import Columns
from skshap_gpu._models._ensemble import Ensemble, Member
from skshap_gpu._planning._plan import Plan
from skshap_gpu._planning._request import Request, Tuning


def has_plain_share(ensemble: Ensemble, request: Request) -> bool:
    """Returns whether some terms of a linked output are added to it with no link after them."""
    ends_in_link = request.is_linked and ensemble.combiner and ensemble.combiner.link.stages
    is_mixed = len({bool(term.link.stages) for term in ensemble.terms}) == 2
    return is_mixed and not ends_in_link and request.loss is None


class SplitSolver(Solver):
    """Adds the raw values of the terms that have no link to the true values of those that do.

    The values of a sum are the sums of its parts' values, and raw values are far quicker. The
    linked terms stay one game, so that they share their random orders and one standard error.
    """

    def __init__(
        self, ensemble: Ensemble, request: Request, tuning: Tuning, expected: Floats | None = None
    ) -> None:
        super().__init__(ensemble, request, tuning, expected)
        terms = ensemble.terms
        linked, self._linked_members = ensemble.of_terms([t for t in terms if t.link.stages])
        plain, self._plain_members = ensemble.of_terms([t for t in terms if not t.link.stages])
        if ensemble.combiner is not None:
            plain = replace(plain.with_each(self._with_outputs_only), combiner=None)
        of_plain = replace(self._request_for_some(self._plain_members), is_linked=False)
        self._plain = RawSolver(plain, of_plain, tuning)
        self._linked = TrueSolver(linked, self._request_for_some(self._linked_members), tuning)

    def _with_outputs_only(self, member: Member) -> Member:
        """Drops the outputs that a combiner's plain term has only to make room for other terms."""
        base = member.forest.base[: self.ensemble.n_outputs]
        return replace(member, forest=replace(member.forest, base=base))

    def _request_for_some(self, members: list[int]) -> Request:
        if (background := self.request.background) is not None:
            background = np.hstack([background[:, self.ensemble.used_runs[m]] for m in members])
        return replace(self.request, background=background)

    def plan(self, columns: Columns) -> Plan:
        return Plan.joining([self._plain.plan(columns), self._linked.plan(columns)])

    def work(self, columns: Columns) -> float:
        return self._plain.work(columns) + self._linked.work(columns)

    def lay_out(self, columns: Columns) -> None:
        self._linked.lay_out(columns)
        self._plain.lay_out(columns)

    def samples(self, columns: Columns) -> bool:
        return self._linked.samples(columns)

    def roughly(self, columns: Columns) -> Self:
        rough = copy.copy(self)
        rough._linked = self._linked.roughly(columns)
        return rough

    def meeting_pairs(self) -> Indices:
        return np.hstack([self._linked.meeting_pairs(), self._plain.meeting_pairs()])

    def _mean_output(self, columns: Columns) -> Floats:
        return self._linked.expected_value(columns) + self._plain.expected_value(columns)

    def pace(self, columns: Columns, runtime: Runtime) -> tuple[float, Runtime]:
        paces = (solver.pace(columns, runtime)[0] for solver in (self._plain, self._linked))
        return min(paces), runtime

    def fill_encoded(
        self,
        block: Any,
        by_member: Iterator[EncodedRows],
        by_row: ByRow,
        columns: Columns,
        runtime: Runtime,
    ) -> None:
        rows, of_links = list(by_member), np.empty_like(block)
        plain_rows, linked_rows = (
            (rows[m] for m in members) for members in (self._plain_members, self._linked_members)
        )
        # The linked terms take nearly all of the time, so only they report progress.
        self._plain.fill_encoded(
            block, plain_rows, NOTHING_BY_ROW, columns, replace(runtime, advance=None)
        )
        if self.samples(columns):
            by_row = replace(by_row, added_values=_by_output(to_host(block), columns))
        self._linked.fill_encoded(of_links, linked_rows, by_row, columns, runtime)
        block += of_links


def _by_output(block: Floats, columns: Columns) -> Floats:
    """Returns a result's rows as (rows, outputs, columns of a block), in float64."""
    block = block.astype(np.float64)
    if columns.outputs_last:
        return block.reshape(len(block), -1, columns.n_outputs).swapaxes(1, 2)
    return block.reshape(len(block), columns.n_outputs, -1)
