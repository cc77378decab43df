"""Rescaled values: the raw values against each background row, times the slope of the link between
that row's output and the explained row's.

There are two ways to get them. The descent can weigh every pair of rows with that pair's slope. Or
a few stand-ins can replace the background's outputs, each with fixed weights: see _skeleton.py.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skshap_gpu._common import Floats, Indices
from skshap_gpu._engines._engine import Runtime
from skshap_gpu._explain._linked import LinkedSolver
from skshap_gpu._explain._skeleton import Skeleton, find_skeleton
from skshap_gpu._explain._solver import ByRow
from skshap_gpu._inputs import array_module, to_host
from skshap_gpu._inputs._arrays import ArrayRows
from skshap_gpu._inputs._table import EncodedRows
from skshap_gpu._layout._columns import Columns
from skshap_gpu._layout._program import Program
from skshap_gpu._machine._native import host_module
from skshap_gpu._machine._resources import share_out
from skshap_gpu._models._ensemble import Ensemble
from skshap_gpu._models._output import (
    OutputTransform,
    Points,
    Targets,
    check_finite,
    finite,
)
from skshap_gpu._planning._cache import Cache
from skshap_gpu._planning._plan import Plan
from skshap_gpu._planning._planner import Planner
from skshap_gpu._planning._request import Request, Tuning

_ROWS_PER_TASK = 2**14
_MOST_GAP = 1e-3  # between a row's total and its prediction, relative to the prediction

# Each pair of rows has a weight for each raw output and target.
_RUN_ROWS = 512  # of the background, in one pass
_WEIGHTS_AT_ONCE = 2**25
_SLOPES_PER_TASK = 2**16


class RescalingSolver(LinkedSolver):
    """Stretches raw values until they add up to the prediction or the loss, as shap does."""

    def __init__(
        self, ensemble: Ensemble, request: Request, tuning: Tuning, expected: Floats | None = None
    ) -> None:
        super().__init__(ensemble, request, tuning, expected)
        self._ways_by_pairs: Cache[Hashable, list[Way]] = Cache()

    @property
    def is_smooth(self) -> bool:
        """Whether a few stand-ins give the link's slopes, and those do not magnify rounding."""
        return all(source.skeleton and not source.skeleton.is_steep for source in self._sources)

    def _columns_of_programs(self, columns: Columns) -> Columns:
        return replace(columns, n_outputs=1, outputs_last=False)

    def plan(self, columns: Columns) -> Plan:
        by_member = self._by_member(columns)
        return Plan.joining(way.plan(by_member) for way in self._ways(by_member))

    def lay_out(self, columns: Columns) -> None:
        self._ways(self._by_member(columns))

    def work(self, columns: Columns) -> float:
        by_member = self._by_member(columns)
        return sum(way.work(by_member) for way in self._ways(by_member))

    def _values(
        self, rows: list[EncodedRows], by_row: ByRow, columns: Columns, runtime: Runtime
    ) -> Any:
        by_member, quiet = self._by_member(columns), replace(runtime, advance=None)
        ways, raw = self._ways(by_member), self.predictor.raw(rows, quiet)
        slab = Slab(rows, raw, self._transform, by_row.labels, by_member, quiet)
        sums = rows[0].xp.zeros((len(self.request.outputs), rows[0].n_rows, columns.block_width))
        for way in ways:
            if way.skeleton:
                _add_stand_ins(sums, way, way.skeleton, slab)
            else:
                self._add_each_pair(sums, way, slab)
        if any(way.skeleton is None or way.skeleton.is_steep for way in ways):
            self._check_totals(to_host(sums.sum(axis=2)).T, slab)
        runtime.report(rows[0].n_rows)
        return sums

    def _add_each_pair(self, sums: Any, way: Way, slab: Slab) -> None:
        """Adds values that weigh each pair of rows, in one descent per run of the background."""
        source = way.source
        xp, runtime, members = array_module(sums), slab.runtime, self.ensemble.members
        used = {m: slab.rows[m].used_values(members[m].used) for m in source.members}
        transform, route = self._transform, source.route
        points = finite(slab.points, "row of X")
        others = self._background
        if transform.is_separable:
            transform, outputs = transform.alone(route, source.outputs.start), list(source.outputs)
            points, others = (
                transform.points([both.by_route[route][0][:, outputs]]) for both in (points, others)
            )
            route = 0
        n_weights = source.targets.size * min(len(self._weights), _RUN_ROWS)
        step = max(1, _WEIGHTS_AT_ONCE // max(n_weights, self.ensemble.n_used))
        for start in range(0, sums.shape[1], step):
            some = slice(start, start + step)
            labels = None if slab.labels is None else slab.labels[some]
            for run, planners in zip(self._runs, way.passes, strict=True):
                pairs = Pairs(points[some], labels, others[run], self._weights[run])
                weighed = pairs.weigh(transform, route, source.targets, runtime.n_threads)
                weights, scales = map(xp.asarray, weighed)
                values = xp.empty((len(weights), len(source.targets), sums.shape[2]))
                for member, program in _programs(planners, slab.columns):
                    both = xp.hstack([used[member][some], weights])
                    encoded = ArrayRows(both, xp, both.dtype)
                    runtime.engine.fill(values.reshape(len(both), -1), program, encoded, runtime)
                    sums[source.places, some] += (values * scales[..., None]).swapaxes(0, 1)

    def _check_totals(self, totals: Floats, slab: Slab) -> None:
        """Raises unless the values add up, as a steep link can magnify raw values' rounding."""
        wanted, base = self._ends(slab.points.prediction, slab.labels)
        gaps = np.abs(totals + base - wanted)
        sizes = np.maximum(abs(wanted).max(axis=1, keepdims=True), max(abs(base).max(), 1))
        if (gaps > _MOST_GAP * sizes).any():
            raise ValueError(
                f"Some rows' values would miss their total by up to {gaps.max():.2g}. The model's "
                "link is so steep near them, as an isotonic calibrator can be, that rescaling "
                'magnifies rounding. Use link_method="auto", a larger background, another '
                'calibrator or model_output="raw".'
            )

    @cached_property
    def _runs(self) -> list[slice]:
        return [slice(at, at + _RUN_ROWS) for at in range(0, len(self._weights), _RUN_ROWS)]

    @cached_property
    def _sources(self) -> list[Source]:
        sources = find_sources(self.ensemble, self._transform, self.request.outputs, self.tuning)
        if not self._transform.is_separable or self.tuning.rescaling == "pairs":
            return sources
        reaches = [term.reach for term in self.ensemble.terms]

        def with_skeleton(source: Source) -> Source:
            route, output = source.route, source.outputs.start
            low, high = reaches[route][:, source.fed.start]
            raw, alone = (
                self._background.by_route[route][0][:, output],
                self._transform.alone(route, output),
            )
            return replace(source, skeleton=find_skeleton(alone, raw, self._weights, (low, high)))

        return list(map(with_skeleton, sources))

    def _ways(self, by_member: list[Columns]) -> list[Way]:
        return self._ways_by_pairs.get(
            by_member[0].pair_choice,
            lambda: [self._cheaper_way(source, by_member) for source in self._sources],
        )

    def _cheaper_way(self, source: Source, by_member: list[Columns]) -> Way:
        """Returns the cheaper of weighing each pair of rows and using the skeleton's stand-ins.

        Without tables, each stand-in costs about as much as the whole background. That cost depends
        on how the background's rows group at the leaves, so one pass of each way is built to
        measure it. The dearer way is then freed. Where summaries would not be repaid, each stand-in
        takes a descent, and so the stand-ins are the dearer way.
        """

        sizes = {m: self.planners[m].tuning.table_share for m in source.members}

        def planners(table_share: float = 1, **changes: Any) -> dict[int, Planner]:
            # The source's members divide its share of the tables' budgets by their sizes.
            total = sum(sizes.values()) or 1
            return {
                m: self.planners[m].reweighted(
                    source.fed, table_share=table_share * (size / total), **changes
                )
                for m, size in sizes.items()
            }

        n_targets, skeleton = len(source.targets), source.skeleton
        by_pair = Way(source, None, [planners(rows=run, n_targets=n_targets) for run in self._runs])
        if skeleton is None:
            return by_pair
        share = min(1, self.tuning.stand_in_budgets / len(skeleton.shares) / len(self._sources))
        weights = (shares * self._weights for shares in skeleton.shares)
        passes = [planners(share, weights=w, n_passes=len(skeleton.shares)) for w in weights]
        by_stand_in = Way(source, skeleton, passes)
        if self.tuning.rescaling == "stand-ins":
            return by_stand_in
        return by_pair if by_pair.work(by_member) < by_stand_in.work(by_member) else by_stand_in


def _programs(
    planners: dict[int, Planner], columns: list[Columns]
) -> Iterator[tuple[int, Program]]:
    """Yields each program of one pass, with its member."""
    for member, planner in planners.items():
        yield from ((member, program) for program in planner.programs(columns[member]))


def _add_stand_ins(sums: Any, way: Way, skeleton: Skeleton, slab: Slab) -> None:
    """Adds the values against each stand-in, times each row's slope to that stand-in."""
    source, labels, runtime = way.source, slab.labels, slab.runtime
    raw = slab.raw[source.route][:, source.outputs.start]
    weights = np.empty((len(way.passes), len(raw)))

    def work(start: int) -> None:
        some = slice(start, start + _ROWS_PER_TASK)
        weights[:, some] = skeleton.weights(raw[some], None if labels is None else labels[some])
        check_finite(weights[:, some], "row of X")

    starts = range(0, len(raw), _ROWS_PER_TASK)
    share_out(starts, min(runtime.n_threads, len(starts) // 2), work)
    for planners, by_row in zip(way.passes, array_module(sums).asarray(weights), strict=True):
        for member, program in _programs(planners, slab.columns):
            runtime.engine.fill(sums[source.places[0]], program, slab.rows[member], runtime, by_row)


@dataclass(frozen=True)
class Slab:
    """The rows that are explained together, and how they are to be run."""

    rows: list[EncodedRows]  # by member
    raw: list[Floats]  # by term
    transform: OutputTransform
    labels: Targets
    columns: list[Columns]  # by member
    runtime: Runtime

    @cached_property
    def points(self) -> Points:
        return self.transform.points(self.raw)


@dataclass(frozen=True, eq=False)
class Source:
    """Some raw outputs of one route, and the targets that they feed.

    A target is an output that is explained, or the loss. Each source is rescaled separately.
    """

    route: int
    outputs: range  # numbered within the route
    fed: range  # the same outputs, numbered within the ensemble
    targets: Floats  # how much of each raw output goes to each target, as (targets, outputs)
    places: list[int]  # of the targets, among those that are explained
    members: range
    skeleton: Skeleton | None = None  # if a few stand-ins are accurate


@dataclass(frozen=True, eq=False)
class Way:
    """How one source's values are worked out, in several passes over the explained rows.

    With a skeleton there is a pass for each stand-in. Without one there is a pass for each run of
    the background, to which each explained row brings its own weights.
    """

    source: Source
    skeleton: Skeleton | None
    passes: list[dict[int, Planner]]  # each with a planner for each of the source's members

    def plan(self, columns: list[Columns]) -> Plan:
        return Plan.joining(
            planner.plan(columns[member])
            for each in self.passes
            for member, planner in each.items()
        )

    def work(self, columns: list[Columns]) -> float:
        """Returns the work for one row, in splits, going by the first pass."""
        first = self.passes[0].items()
        return len(self.passes) * sum(planner.work(columns[member]) for member, planner in first)


def find_sources(
    ensemble: Ensemble, transform: OutputTransform, outputs: Indices, tuning: Tuning
) -> list[Source]:
    """Returns the sources that feed ``outputs``.

    If the link does not mix raw outputs, each raw output is a source. Targets that are too many for
    one descent are divided among several sources.
    """
    wanted, sources, first = outputs.tolist(), [], 0
    for route, term in enumerate(ensemble.terms):
        members, n_outputs = range(first, first := first + len(term.members)), len(term.outputs)
        together = 1 if transform.is_separable else n_outputs
        step = max(1, tuning.most_slots // (together * max(1, ensemble.n_used)))
        for lowest in range(0, n_outputs, together):
            raw = range(lowest, lowest + together)
            fed = term.outputs[raw.start : raw.stop]
            every = [output for output in wanted if transform.loss or output in fed]
            for targets in (every[at : at + step] for at in range(0, len(every), step)):
                places = list(map(wanted.index, targets))
                parts = np.equal.outer(targets, fed) | (transform.loss is not None)
                sources.append(Source(route, raw, fed, parts.astype(np.float64), places, members))
    return sources


@dataclass(frozen=True)
class Pairs:
    """Pairs each explained row with each row in a run of the background, to weigh the pairs."""

    rows: Points
    labels: Targets
    others: Points
    shares: Floats  # each background row's weight in the whole background

    def weigh(
        self, transform: OutputTransform, route: int, targets: Floats, n_threads: int
    ) -> tuple[NDArray[np.float32], Floats]:
        """Returns each row's weights as the descent reads them, and their scales.

        There is a scale for each row and target, which keeps the weights within float32's range.
        """
        n_rows, n_others, n_outputs = len(self.rows.prediction), len(self.shares), targets.shape[1]
        weights = np.empty((n_rows, targets.size * n_others), np.float32)
        scales, shares = np.empty((n_rows, len(targets))), np.ascontiguousarray(self.shares)
        step = max(1, _SLOPES_PER_TASK // (n_others * n_outputs))

        def work(start: int) -> None:
            some = slice(start, start + step)
            labels = None if self.labels is None else self.labels[some]
            steps = transform.slopes(self.rows[some], self.others, labels, route)
            stages = np.empty((len(steps), 3, n_others, len(scales[some]), n_outputs))
            for stage, slopes in zip(stages, steps, strict=True):
                stage[0], stage[1], stage[2] = (0 if part is None else part for part in slopes)
            host_module().weigh_pairs(
                stages, targets, n_outputs, shares, weights[some], scales[some]
            )

        share_out(range(0, n_rows, step), n_threads, work)
        check_finite(scales, "row of X")
        return weights, scales
