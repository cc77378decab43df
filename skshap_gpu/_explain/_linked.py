"""Values through a link: raw values against each background row, times that pair's slope."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skshap_gpu._engines._cpu import CpuEngine
from skshap_gpu._engines._engine import RunOptions
from skshap_gpu._explain._losses import ROUNDED_ZERO
from skshap_gpu._explain._planner import Planner
from skshap_gpu._explain._request import Request
from skshap_gpu._explain._sources import Plan, Source, find_sources
from skshap_gpu._explain._units import Points, Units
from skshap_gpu._forest import PROBABILITY, Floats
from skshap_gpu._inputs import array_module, to_host
from skshap_gpu._inputs._arrays import ArrayRows
from skshap_gpu._inputs._encoded import EncodedRows
from skshap_gpu._layout._parts import MOST_ROWS_APART
from skshap_gpu._machine._threads import map_on_threads, share_out
from skshap_gpu._models._ensemble import Ensemble

Labels = NDArray[Any] | None
Slopes = Callable[[int, int], Floats]

_MOST_SLAB_ROWS = 2**17
_SLAB_CELLS = 2**23  # of sums in float64
_SLOPE_CELLS, _STACKED_CELLS = 2**21, 2**23  # for one place, and for all
_CELLS_PER_THREAD = 2**17
_ROWS_PER_TASK = 2**14
_MOST_GAP = 1e-3


class Linked:
    """Safe to share between threads: at worst, two of them work the same thing out."""

    def __init__(self, ensemble: Ensemble, request: Request, planners: list[Planner]) -> None:
        assert request.background is not None
        self._ensemble, self._request, self._planners = ensemble, request, planners
        self._units, n_rows = Units.of(ensemble, request.loss), len(request.background)
        self._weights = np.full(n_rows, 1 / n_rows) if request.weights is None else request.weights
        self._found: dict[Any, Any] = {}

    def expected_value(self, n_threads: int) -> Floats:
        return (self._weights @ self._background(n_threads).prediction)[self._request.outputs]

    def base_losses(self, labels: NDArray[Any], n_threads: int) -> Floats:
        assert self._units.loss is not None
        return self._units.loss.base(self._background(n_threads).prediction, self._weights, labels)

    def work(self, plan: Plan, n_threads: int) -> float:
        """For one row, in splits."""
        n_passes = 1 if self._units.is_separable else len(self._request.outputs)
        return n_passes * sum(
            source.work(source.fixed or source.apart, plan, n_threads)
            for source in self._sources(plan, n_threads)
        )

    def slab_rows(self, n_columns: int) -> int:
        return max(1, min(_MOST_SLAB_ROWS, _SLAB_CELLS // max(n_columns, self._ensemble.n_used, 1)))

    def fill(
        self, block: Any, rows: list[EncodedRows], labels: Labels, plan: Plan, options: RunOptions
    ) -> None:
        """``rows`` has each member's."""
        sources, quiet = self._sources(plan, options.n_threads), replace(options, advance=None)
        outputs, (n_rows, n_columns) = self._request.outputs.tolist(), block.shape
        with options.engine.beside(block) as xp:
            rows = [_moved(own, xp) for own in rows]
            raw = self._predict(rows, quiet)
            sums = xp.zeros((len(outputs), n_rows, n_columns // len(outputs)))
            for source in (source for source in sources if source.stand_ins):
                own = raw[source.route][:, source.output]
                weights = xp.asarray(_stand_in_weights(source, own, labels, options.n_threads))
                target = sums[outputs.index(source.of_ensemble)]
                for weighting, by_row in zip(source.fixed, weights, strict=True):
                    for member, program in source.programs(weighting, plan, options.n_threads):
                        options.engine.fill(target, program, rows[member], quiet, by_row)
            if exact := [source for source in sources if not source.stand_ins]:
                self._add_each_pair(sums, exact, rows, raw, labels, plan, quiet)
            if any(source.stand_ins is None or source.stand_ins.is_steep for source in sources):
                self._check_totals(to_host(sums.sum(axis=2)).T, raw, labels, options.n_threads)
            values = sums.transpose(1, 0, 2).astype(block.dtype, "C", copy=False)
            if isinstance(block, np.ndarray) and xp is not np:
                values.reshape(block.shape).get(out=block)
            else:
                block[...] = array_module(block).asarray(values.reshape(block.shape))
        options.report(n_rows)

    def _add_each_pair(
        self,
        sums: Any,
        sources: list[Source],
        rows: list[EncodedRows],
        raw: list[Floats],
        labels: Labels,
        plan: Plan,
        options: RunOptions,
    ) -> None:
        """Each row takes its slope to every background row through the walk."""
        units, others = self._units, self._background(options.n_threads)
        members, passes = self._ensemble.members, list(self._passes(sources))
        used = [own.used_values(member.used) for own, member in zip(rows, members, strict=True)]
        n_slopes = min(len(self._weights), MOST_ROWS_APART) * sum(own.shape[1] for own in raw)
        n_places = max(len(places) for places, _ in passes)
        step = min(_SLOPE_CELLS, _STACKED_CELLS // n_places) // max(n_slopes, self._ensemble.n_used)
        points = _finite(units.points(raw), "row of X")
        for start in range(0, len(raw[0]), step := max(1, step)):
            some = slice(start, start + step)
            for number, run in enumerate(weighting.rows for weighting in sources[0].apart):
                own_labels = None if labels is None else labels[some]
                slopes_of = units.slopes(points[some], others[run], own_labels)
                for places, group in passes:
                    weights, scales = self._stack(slopes_of, places, group[0].route, run, options)
                    sums[places, some] += _walk_stack(
                        [own[some] for own in used], weights, scales, group, number, plan, options
                    ).reshape(len(places), -1, sums.shape[2])

    def _stack(
        self, slopes_of: Slopes, places: list[int], route: int, run: slice, options: RunOptions
    ) -> tuple[NDArray[np.float32], Floats]:
        """By raw output, the rows' weights for one place after another, and what restores them.

        One pass for all the places keeps an engine's lanes full where few rows would not.
        """

        def scaled(place: int) -> tuple[NDArray[np.float32], Floats]:
            weights = slopes_of(int(self._request.outputs[place]), route).T * self._weights[run]
            scales = np.maximum(np.abs(weights).max(axis=2), 1e-300)
            _check_finite(scales, "row of X")
            return (weights / scales[..., None]).astype(np.float32, "C"), scales

        first = scaled(places[0])
        n_threads = min(options.n_threads, len(places) * first[0].size // _CELLS_PER_THREAD)
        weights, scales = zip(first, *map_on_threads(scaled, places[1:], n_threads), strict=True)
        return np.hstack(weights), np.hstack(scales)

    def _check_totals(
        self, totals: Floats, raw: list[Floats], labels: Labels, n_threads: int
    ) -> None:
        """A steep link magnifies the rounding of raw values."""
        own, loss = self._units.points(raw).prediction, self._units.loss
        if loss is None or labels is None:
            own, base = own[:, self._request.outputs], self.expected_value(n_threads)
        else:
            own, base = loss(own, labels)[:, None], self.base_losses(labels, n_threads)[:, None]
        gaps = np.abs(totals + base - own)
        if (
            gaps
            > _MOST_GAP * np.maximum(abs(own).max(axis=1, keepdims=True), max(abs(base).max(), 1))
        ).any():
            warnings.warn(
                f"Some rows' values miss their total by up to {gaps.max():.2g}. The model's link "
                "is so steep near them, as an isotonic calibrator can be, that it magnifies "
                'rounding. Use a larger background, another calibrator or model_output="raw".',
                RuntimeWarning,
                stacklevel=2,
            )

    def _passes(self, sources: list[Source]) -> Iterator[tuple[list[int], list[Source]]]:
        """Places among the outputs that are explained, and the sources of one route that feed
        them."""
        units, outputs = self._units, self._request.outputs.tolist()
        if units.is_separable:
            yield from (([outputs.index(source.of_ensemble)], [source]) for source in sources)
            return
        for route, fed in enumerate(route.outputs for route in units.routes):
            places = [i for i, output in enumerate(outputs) if units.loss or output in fed]
            if places:
                yield places, [source for source in sources if source.route == route]

    def _predict(self, rows: Sequence[EncodedRows], options: RunOptions) -> list[Floats]:
        """By term."""
        by_member = iter(zip(self._planners, rows, strict=True))
        raw = []
        for term in self._ensemble.terms:
            total = sum(_predict(*next(by_member), options) for _ in term.members)
            raw.append(own := np.asarray(total)[:, term.outputs.start : term.outputs.stop])
            if all(member.forest.link == PROBABILITY for member in term.members):
                # A logarithm would magnify what rounding leaves of an exact 0 or 1.
                for exact in (0, term.weight):
                    own[np.abs(own - exact) < ROUNDED_ZERO] = exact
        return raw

    def _background(self, n_threads: int) -> Points:
        if "background" not in self._found:
            rows = [planner.request.background for planner in self._planners]
            encoded = [ArrayRows(own, np, own.dtype) for own in rows if own is not None]
            raw = self._predict(encoded, RunOptions(CpuEngine(), n_threads))
            self._found["background"] = _finite(self._units.points(raw), "background row")
        return self._found["background"]

    def _sources(self, plan: Plan, n_threads: int) -> list[Source]:
        if "sources" not in self._found:
            background, outputs = self._background(n_threads), self._request.outputs
            found = find_sources(self._ensemble, self._units, outputs, background, self._weights)
            self._found.setdefault("sources", found)
        if (key := plan[0][1].pair_choice) not in self._found:
            chosen = [source.cheaper_way(plan, n_threads) for source in self._found["sources"]]
            self._found.setdefault(key, chosen)
        return self._found[key]


def _predict(planner: Planner, rows: EncodedRows, options: RunOptions) -> Floats:
    program, centre = planner.prediction()
    if program is None:
        return np.tile(centre, (rows.n_rows, 1))
    parts = rows.xp.empty((rows.n_rows, program.columns.count))
    options.engine.fill(parts, program, rows, options)
    parts = (parts if rows.xp is np else parts.get()).reshape(rows.n_rows, len(centre), -1)
    return sum((parts[..., part] for part in range(parts.shape[2])), centre)


def _stand_in_weights(source: Source, raw: Floats, labels: Labels, n_threads: int) -> Floats:
    stand_ins = source.stand_ins
    assert stand_ins is not None
    weights = np.empty((len(source.fixed), len(raw)))

    def work(start: int) -> None:
        some = slice(start, start + _ROWS_PER_TASK)
        weights[:, some] = own = stand_ins.weights(
            raw[some], None if labels is None else labels[some]
        )
        _check_finite(own, "row of X")

    starts = range(0, len(raw), _ROWS_PER_TASK)
    share_out(starts, min(n_threads, len(starts) // 2), work)
    return weights


def _walk_stack(
    used: list[Any],
    weights: Any,
    scales: Any,
    sources: list[Source],
    run: int,
    plan: Plan,
    options: RunOptions,
) -> Any:
    """Each member's ``used`` values, repeated under each place's weights for a run of the
    background."""
    xp = array_module(used[0])
    weights, scales = xp.asarray(weights), xp.asarray(np.ascontiguousarray(scales))
    stacked = [xp.tile(own, (scales.shape[1] // len(own), 1)) for own in used]
    sums = xp.zeros((scales.shape[1], plan[0][1].count))
    for source in sources:
        for member, program in source.programs(source.apart[run], plan, options.n_threads):
            both = xp.hstack([stacked[member], weights[source.output][:, program.part.rows_apart]])
            encoded = ArrayRows(both, xp, both.dtype)
            options.engine.fill(sums, program, encoded, options, scales[source.output])
    return sums


def _moved(rows: EncodedRows, xp: Any) -> EncodedRows:
    """Read once and for all, as many programs will take them."""
    moved = ArrayRows(xp.asarray(rows.read(0, rows.n_rows)), xp, rows.dtype)
    moved.only_used_features = rows.only_used_features
    return moved


def _finite(points: Points, rows: str) -> Points:
    _check_finite(points.prediction, rows)
    return points


def _check_finite(values: Floats, rows: str) -> None:
    if not np.isfinite(values).all():
        raise ValueError(
            f"The model's prediction for some {rows} is infinite or undefined, so values cannot "
            "add up to it. Leave out the rows for which predict is not finite, or use "
            'model_output="raw".'
        )
