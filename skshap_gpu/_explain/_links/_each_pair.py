"""The exact way through any link: each row takes its slope to every background row on a walk."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skshap_gpu._engines._engine import RunOptions
from skshap_gpu._explain._links._raw_outputs import RawOutput
from skshap_gpu._explain._links._units import Points, Targets, Units, check_finite, finite
from skshap_gpu._explain._planner import Plan
from skshap_gpu._forest import Floats
from skshap_gpu._inputs import array_module
from skshap_gpu._inputs._arrays import ArrayRows
from skshap_gpu._inputs._encoded import EncodedRows
from skshap_gpu._layout._parts import MOST_ROWS_APART
from skshap_gpu._machine._threads import map_on_threads
from skshap_gpu._models._ensemble import Ensemble

Slopes = Callable[[int, int], Floats]

_SLOPE_CELLS, _STACKED_CELLS = 2**21, 2**23  # for one place among the outputs, and for all
_CELLS_PER_THREAD = 2**17


@dataclass(frozen=True)
class EachPair:
    ensemble: Ensemble
    units: Units
    outputs: list[int]  # those that are explained
    others: Points  # the background
    weights: Floats  # of its rows

    def add(
        self,
        sums: Any,
        sources: list[RawOutput],
        rows: list[EncodedRows],
        raw: list[Floats],
        labels: Targets,
        plan: Plan,
        options: RunOptions,
    ) -> None:
        units, others = self.units, self.others
        members, passes = self.ensemble.members, list(self._passes(sources))
        used = [own.used_values(member.used) for own, member in zip(rows, members, strict=True)]
        n_slopes = min(len(self.weights), MOST_ROWS_APART) * sum(own.shape[1] for own in raw)
        n_places = max(len(places) for places, _ in passes)
        step = min(_SLOPE_CELLS, _STACKED_CELLS // n_places) // max(n_slopes, self.ensemble.n_used)
        points = finite(units.points(raw), "row of X")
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
            weights = slopes_of(self.outputs[place], route).T * self.weights[run]
            scales = np.maximum(np.abs(weights).max(axis=2), 1e-300)
            check_finite(scales, "row of X")
            return (weights / scales[..., None]).astype(np.float32, "C"), scales

        first = scaled(places[0])
        n_threads = min(options.n_threads, len(places) * first[0].size // _CELLS_PER_THREAD)
        weights, scales = zip(first, *map_on_threads(scaled, places[1:], n_threads), strict=True)
        return np.hstack(weights), np.hstack(scales)

    def _passes(self, sources: list[RawOutput]) -> Iterator[tuple[list[int], list[RawOutput]]]:
        """Places among the outputs that are explained, and the sources of one route that feed
        them."""
        units, outputs = self.units, self.outputs
        if units.is_separable:
            yield from (([outputs.index(source.of_ensemble)], [source]) for source in sources)
            return
        for route, fed in enumerate(route.outputs for route in units.routes):
            places = [i for i, output in enumerate(outputs) if units.loss or output in fed]
            if places:
                yield places, [source for source in sources if source.route == route]


def _walk_stack(
    used: list[Any],
    weights: Any,
    scales: Any,
    sources: list[RawOutput],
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
