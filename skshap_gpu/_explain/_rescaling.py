"""Rescaled values: raw values against each background row, times that pair's slope."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skshap_gpu._common import Floats, Indices
from skshap_gpu._engines._engine import RunOptions
from skshap_gpu._explain._linked import LinkedSolver
from skshap_gpu._explain._planner import Plan, Weighting
from skshap_gpu._explain._request import Request
from skshap_gpu._explain._skeleton import Skeleton, find_skeleton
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

_ROWS_PER_TASK = 2**14
_MOST_GAP = 1e-3

_TABLE_BUDGETS = 3  # that all the weightings may take together

# Each pair of rows has a weight for each raw output and target.
_RUN_ROWS = 512  # of the background, in one pass
_WEIGHTS_AT_ONCE = 2**25
_MOST_SLOTS = 2**19  # raw outputs times features times targets; more targets go in several passes
_SLOPES_PER_TASK = 2**16


class RescalingSolver(LinkedSolver):
    def __init__(
        self, ensemble: Ensemble, request: Request, expected: Floats | None = None
    ) -> None:
        super().__init__(ensemble, request, expected)
        self._candidates: list[Source] | None = None
        self._chosen: dict[Hashable, list[Source]] = {}  # by the choice of pairs

    def _columns_for_members(self, columns: Columns) -> Columns:
        return replace(columns, n_outputs=1, outputs_last=False)

    def lay_out(self, columns: Columns, n_threads: int) -> None:
        self._sources(self._plan(columns), n_threads)

    def work(self, columns: Columns, n_threads: int) -> float:
        plan = self._plan(columns)
        return sum(
            source.work(source.fixed or source.runs, plan, n_threads)
            for source in self._sources(plan, n_threads)
        )

    def _values(
        self, rows: list[EncodedRows], labels: Targets, columns: Columns, options: RunOptions
    ) -> Any:
        plan, quiet = self._plan(columns), replace(options, advance=None)
        sources = self._sources(plan, options.n_threads)
        slab = Slab(rows, self.predictor.raw(rows, quiet), self._transform, labels, plan, quiet)
        sums = rows[0].xp.zeros((len(self.request.outputs), rows[0].n_rows, columns.block_width))
        for source in sources:
            if source.skeleton:
                _add_skeleton(sums, source, slab)
            else:
                self._add_each_pair(sums, source, slab)
        if any(source.skeleton is None or source.skeleton.is_steep for source in sources):
            self._check_totals(to_host(sums.sum(axis=2)).T, slab)
        options.report(rows[0].n_rows)
        return sums

    def _add_each_pair(self, sums: Any, source: Source, slab: Slab) -> None:
        """Adds the values of one descent for each run of the background, for all targets."""
        xp, options, members = array_module(sums), slab.options, self.ensemble.members
        used = {m: slab.rows[m].used_values(members[m].used) for m in source.members}
        transform, route = self._transform, source.route
        points = finite(slab.points, "row of X")
        others = self._background(options.n_threads)
        if transform.is_separable:
            transform, own = transform.alone(route, source.outputs.start), list(source.outputs)
            points, others = (
                transform.points([both.by_route[route][0][:, own]]) for both in (points, others)
            )
            route = 0
        n_weights = source.targets.size * min(len(self._weights), _RUN_ROWS)
        step = max(1, _WEIGHTS_AT_ONCE // max(n_weights, self.ensemble.n_used))
        for start in range(0, sums.shape[1], step):
            some = slice(start, start + step)
            labels = None if slab.labels is None else slab.labels[some]
            for run in source.runs:
                pairs = Pairs(points[some], labels, others[run.rows], self._weights[run.rows])
                weighed = pairs.weigh(transform, route, source.targets, options.n_threads)
                weights, scales = map(xp.asarray, weighed)
                values = xp.empty((len(weights), len(source.targets), sums.shape[2]))
                for member, program in source.programs(run, slab.plan, options.n_threads):
                    both = xp.hstack([used[member][some], weights])
                    encoded = ArrayRows(both, xp, both.dtype)
                    options.engine.fill(values.reshape(len(both), -1), program, encoded, options)
                    sums[source.places, some] += (values * scales[..., None]).swapaxes(0, 1)

    def _check_totals(self, totals: Floats, slab: Slab) -> None:
        """A steep link magnifies the rounding of raw values."""
        labels, plan, n_threads = slab.labels, slab.plan, slab.options.n_threads
        own, loss = slab.points.prediction, self._transform.loss
        if loss is None or labels is None:
            own, base = own[:, self.request.outputs], self._mean_output(plan, n_threads)
        else:
            own, base = loss(own, labels)[:, None], self.base_losses(labels, n_threads)[:, None]
        gaps = np.abs(totals + base - own)
        if (
            gaps
            > _MOST_GAP * np.maximum(abs(own).max(axis=1, keepdims=True), max(abs(base).max(), 1))
        ).any():
            raise ValueError(
                f"Some rows' values would miss their total by up to {gaps.max():.2g}. The model's "
                "link is so steep near them, as an isotonic calibrator can be, that rescaling "
                'magnifies rounding. Use link_method="exact", a larger background, another '
                'calibrator or model_output="raw".'
            )

    def _sources(self, plan: Plan, n_threads: int) -> list[Source]:
        if (key := plan[0][1].pair_choice) not in self._chosen:
            background, outputs = self._background(n_threads), self.request.outputs
            found = self._candidates = self._candidates or find_sources(
                self.ensemble, self._transform, outputs, background, self._weights
            )
            self._chosen.setdefault(key, [own.cheaper_way(plan, n_threads) for own in found])
        return self._chosen[key]


def _add_skeleton(sums: Any, source: Source, slab: Slab) -> None:
    """Adds the values against each stand-in, times each row's weight for it."""
    skeleton, labels, options = source.skeleton, slab.labels, slab.options
    assert skeleton is not None
    raw = slab.raw[source.route][:, source.outputs.start]
    weights = np.empty((len(source.fixed), len(raw)))

    def work(start: int) -> None:
        some = slice(start, start + _ROWS_PER_TASK)
        weights[:, some] = skeleton.weights(raw[some], None if labels is None else labels[some])
        check_finite(weights[:, some], "row of X")

    starts = range(0, len(raw), _ROWS_PER_TASK)
    share_out(starts, min(options.n_threads, len(starts) // 2), work)
    for weighting, by_row in zip(source.fixed, array_module(sums).asarray(weights), strict=True):
        for member, program in source.programs(weighting, slab.plan, options.n_threads):
            options.engine.fill(sums[source.places[0]], program, slab.rows[member], options, by_row)


@dataclass(frozen=True)
class Slab:
    """The rows of one turn of the loop, and how they are to be run."""

    rows: list[EncodedRows]  # by member
    raw: list[Floats]  # by term
    transform: OutputTransform
    labels: Targets
    plan: Plan
    options: RunOptions

    @cached_property
    def points(self) -> Points:
        return self.transform.points(self.raw)


@dataclass(frozen=True, eq=False)
class Source:
    """Some raw outputs of one route, and the targets that they feed: outputs, or a loss."""

    route: int
    outputs: range  # within the route
    targets: Floats  # how much of each output each one is, as (targets, outputs)
    places: list[int]  # of the targets, among those that are explained
    members: range
    runs: Sequence[Weighting]  # of the background, for which each row brings its own weights
    skeleton: Skeleton | None = None
    fixed: Sequence[Weighting] = ()  # one for each stand-in

    def programs(
        self, weighting: Weighting, plan: Plan, n_threads: int
    ) -> Iterator[tuple[int, Program]]:
        """Yields each program with its member."""
        for member in self.members:
            planner, columns = plan[member]
            yield from ((member, own) for own in planner.programs(columns, n_threads, weighting))

    def work(self, weightings: Sequence[Weighting], plan: Plan, n_threads: int) -> float:
        """Returns the work for one row, in splits, going by the first weighting."""
        return len(weightings) * sum(
            planner.work(columns, n_threads, weightings[0])
            for planner, columns in (plan[member] for member in self.members)
        )

    def cheaper_way(self, plan: Plan, n_threads: int) -> Source:
        """Without tables, every stand-in costs about as much as the whole background."""
        if not self.fixed:
            return self
        by_pair, by_stand_in = (self.work(way, plan, n_threads) for way in (self.runs, self.fixed))
        if by_pair < by_stand_in:
            chosen, unused = replace(self, skeleton=None, fixed=()), self.fixed[0]
        else:
            chosen, unused = self, self.runs[0]
        for planner, columns in (plan[member] for member in self.members):
            planner.forget(columns, unused)
        return chosen


def find_sources(
    ensemble: Ensemble,
    transform: OutputTransform,
    outputs: Indices,
    background: Points,
    weights: Floats,
) -> list[Source]:
    """Returns what feeds ``outputs``. Where the link keeps raw outputs apart, each is a source,
    with a skeleton if a small one is accurate."""
    runs = [slice(at, at + _RUN_ROWS) for at in range(0, len(weights), _RUN_ROWS)]
    wanted, sources, first = outputs.tolist(), [], 0
    for route, term in enumerate(ensemble.terms):
        members, n_outputs = range(first, first := first + len(term.members)), len(term.outputs)
        together = 1 if transform.is_separable else n_outputs
        step = max(1, _MOST_SLOTS // (together * max(1, ensemble.n_used)))
        for start in range(0, n_outputs, together):
            own = range(start, start + together)
            fed = term.outputs[own.start : own.stop]
            every = [output for output in wanted if transform.loss or output in fed]
            for targets in (every[at : at + step] for at in range(0, len(every), step)):
                by_run = [Weighting(fed, run, n_targets=len(targets)) for run in runs]
                places = list(map(wanted.index, targets))
                parts = np.equal.outer(targets, fed) | (transform.loss is not None)
                sources.append(
                    Source(route, own, parts.astype(np.float64), places, members, by_run)
                )
    if not transform.is_separable:
        return sources
    reaches = [term.reach for term in ensemble.terms]

    def with_skeleton(source: Source) -> Source:
        route, output, fed = source.route, source.outputs.start, source.runs[0].outputs
        low, high = reaches[route][:, fed.start]
        raw = background.by_route[route][0][:, output]
        found = find_skeleton(transform.alone(route, output), raw, weights, (low, high))
        if found is None:
            return source
        share = min(1, _TABLE_BUDGETS / len(found.shares) / len(sources))
        fixed = [Weighting(fed, slice(None), each * weights, share) for each in found.shares]
        return replace(source, skeleton=found, fixed=fixed)

    return list(map(with_skeleton, sources))


@dataclass(frozen=True)
class Pairs:
    """Each of some rows that are explained, with each of some rows of the background."""

    rows: Points
    labels: Targets
    others: Points
    shares: Floats  # of those in the whole background

    def weigh(
        self, transform: OutputTransform, route: int, targets: Floats, n_threads: int
    ) -> tuple[NDArray[np.float32], Floats]:
        """Returns each row's weights as the descent reads them, and by row and target the scale
        that keeps them within float32's range."""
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
