"""Each raw output that feeds a link, and the ways in which its background can be weighted."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from skshap_gpu._explain._links._stand_ins import StandIns, find_stand_ins
from skshap_gpu._explain._links._units import Points, Units
from skshap_gpu._explain._planner import Plan, Weighting
from skshap_gpu._forest import Floats, Indices
from skshap_gpu._layout._parts import MOST_ROWS_APART
from skshap_gpu._layout._program import Program
from skshap_gpu._models._ensemble import Ensemble

_TABLE_BUDGETS = 3  # that all the weightings may take together


@dataclass(frozen=True, eq=False)
class RawOutput:
    route: int
    output: int  # within the route
    of_ensemble: int
    members: range
    apart: Sequence[Weighting]  # runs of the background, for which each row brings its own weights
    stand_ins: StandIns | None = None
    fixed: Sequence[Weighting] = ()  # one for each stand-in

    def programs(
        self, weighting: Weighting, plan: Plan, n_threads: int
    ) -> Iterator[tuple[int, Program]]:
        """Each with its member."""
        for member in self.members:
            planner, columns = plan[member]
            yield from ((member, own) for own in planner.programs(columns, n_threads, weighting))

    def work(self, weightings: Sequence[Weighting], plan: Plan, n_threads: int) -> float:
        """For one row, in splits, going by the first."""
        return len(weightings) * sum(
            planner.work(columns, n_threads, weightings[0])
            for planner, columns in (plan[member] for member in self.members)
        )

    def cheaper_way(self, plan: Plan, n_threads: int) -> RawOutput:
        """Without tables, every stand-in costs about as much as the whole background."""
        if self.fixed and self.work(self.apart, plan, n_threads) < self.work(
            self.fixed, plan, n_threads
        ):
            return replace(self, stand_ins=None, fixed=())
        return self


def find_raw_outputs(
    ensemble: Ensemble, units: Units, outputs: Indices, background: Points, weights: Floats
) -> list[RawOutput]:
    """Those that feed ``outputs``, with stand-ins wherever a few are accurate."""
    runs = [slice(at, at + MOST_ROWS_APART) for at in range(0, len(weights), MOST_ROWS_APART)]
    sources, first = [], 0
    for route, term in enumerate(ensemble.terms):
        members = range(first, first := first + len(term.members))
        for output, of_ensemble in enumerate(term.outputs):
            apart = [Weighting(of_ensemble, run) for run in runs]
            sources.append(RawOutput(route, output, of_ensemble, members, apart))
    if not units.is_separable:
        return sources
    sources = [source for source in sources if source.of_ensemble in outputs]
    reaches = [np.sum([m.forest.reach() for m in term.members], axis=0) for term in ensemble.terms]

    def with_stand_ins(source: RawOutput) -> RawOutput:
        raw = background.by_route[source.route][0][:, source.output]
        low, high = reaches[source.route][:, source.of_ensemble]
        found = find_stand_ins(units.alone(source.route, source.output), raw, weights, (low, high))
        if found is None:
            return source
        share = min(1, _TABLE_BUDGETS / len(found.shares) / len(sources))
        fixed = [
            Weighting(source.of_ensemble, slice(None), s * weights, share) for s in found.shares
        ]
        return replace(source, stand_ins=found, fixed=fixed)

    return list(map(with_stand_ins, sources))
