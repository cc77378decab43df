"""Plans a request for one forest, builds the plan's parts on demand, and keeps them."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace
from weakref import WeakValueDictionary

import numpy as np

from skshap_gpu._common import Floats
from skshap_gpu._forest._trees import Forest, predict_raw
from skshap_gpu._layout._columns import Columns
from skshap_gpu._layout._program import Part, Program
from skshap_gpu._planning._build import lay_out_part
from skshap_gpu._planning._cache import Cache
from skshap_gpu._planning._choose import check_memory, plan
from skshap_gpu._planning._groundwork import Groundwork, OrderedForest
from skshap_gpu._planning._plan import MethodName, Plan
from skshap_gpu._planning._request import Request, Tuning


@dataclass(frozen=True, eq=False)
class _Shared:
    """What all the planners of one forest have in common."""

    ordered: OrderedForest
    # A groundwork lasts for as long as some planner has a plan that was made from it.
    groundworks: WeakValueDictionary[Hashable, Groundwork] = field(
        default_factory=WeakValueDictionary
    )


class Planner:
    """Turns one request for one forest into programs for the engines. Threads may share it.

    Columns that want the same pairs share a plan and its parts. A program joins a part to the
    columns that its sums go to.
    """

    def __init__(
        self,
        shared: _Shared,
        request: Request,
        tuning: Tuning,
        outputs: range | None = None,
    ) -> None:
        self.request, self.tuning, self.ordered = request, tuning, shared.ordered
        self._shared, self._outputs = shared, outputs
        self._plans: Cache[Hashable, tuple[Plan, Groundwork]] = Cache()
        self._parts: Cache[tuple[Hashable, int], Part] = Cache()
        self._programs: Cache[tuple[Columns, int], Program] = Cache()

    @classmethod
    def of(cls, forest: Forest, request: Request, tuning: Tuning) -> Planner:
        return cls(_Shared(OrderedForest(forest, request)), request, tuning)

    def reweighted(
        self,
        outputs: range,
        rows: slice = slice(None),
        weights: Floats | None = None,
        n_targets: int = 0,
        table_share: float = 1,
        n_passes: int = 1,
    ) -> Planner:
        """Returns a planner for a run of the outputs, against some rows of the background with
        other weights. It shares this planner's ordered forest."""
        assert self.request.background is not None
        request = replace(
            self.request,
            outputs=self.request.outputs[outputs.start : outputs.stop],
            background=self.request.background[rows],
            weights=weights,
            n_targets=n_targets,
        )
        tuning = replace(self.tuning, table_share=table_share, n_passes=n_passes)
        return Planner(self._shared, request, tuning, outputs)

    def plan(self, columns: Columns) -> Plan:
        return self._plan_and_groundwork(columns)[0]

    def programs(self, columns: Columns) -> Iterator[Program]:
        """Yields the programs whose results add up to ``columns``."""
        chosen, _ = self._plans.kept(columns.pair_choice) or self._plan_and_groundwork(columns)
        for index in range(len(chosen.parts)):
            yield self._programs.kept((columns, index)) or self._program(columns, index)

    def work(self, columns: Columns) -> float:
        """Returns the work for one row, going by the first part as it has been built. That is more
        exact than the plan's estimate, which cannot know how a background's rows will group."""
        n_parts = len(self.plan(columns).parts)
        return self._program(columns, 0).work * n_parts if n_parts else 1

    def expected_value(self, columns: Columns) -> Floats:
        """Returns each output's mean. With a background, this also builds the first part for
        ``columns``, whose tables may have counted the background at every leaf."""
        forest, request, centre = self.ordered.forest, self.request, self.ordered.centre
        if request.background is None:
            return forest.total(forest.tree_means)[self.ordered.outputs]
        if not self.plan(columns).parts:
            return centre
        mean = self._part(columns, 0).mean
        if mean is not None and request.weights is None:
            return centre + mean
        raw = predict_raw(forest, request.background, forest.used_features)
        return np.average(raw[:, request.outputs], axis=0, weights=request.weights)

    def _plan_and_groundwork(self, columns: Columns) -> tuple[Plan, Groundwork]:
        def make() -> tuple[Plan, Groundwork]:
            ground = Groundwork(
                self.ordered, self._outputs, columns, self.request.presence, self.tuning
            )
            key = columns.pair_choice, self._outputs, self.tuning, self.request.n_targets
            ground = self._shared.groundworks.setdefault(key, ground)
            return plan(ground, self.request), ground

        return self._plans.get(columns.pair_choice, make)

    def _part(self, columns: Columns, index: int) -> Part:
        def build() -> Part:
            chosen, ground = self._plan_and_groundwork(columns)
            if index == 0:
                check_memory(chosen)
            part = lay_out_part(ground, self.request, chosen, index)
            if self._outputs is None:  # so no reweighted planner will fill the same patches
                ground.drop_patches(MethodName.TABLES in chosen.methods)
            return part

        return self._parts.get((columns.pair_choice, index), build)

    def _program(self, columns: Columns, index: int) -> Program:
        def build() -> Program:
            encoding, part = self.ordered.keys.encoding, self._part(columns, index)
            if not (n_targets := self.request.n_targets):
                return Program(encoding, part, columns)
            # A long background has hundreds of passes, whose slots all add up in the same way.
            program = Program(encoding, part, replace(columns, n_outputs=n_targets))
            _, ground = self._plan_and_groundwork(columns)
            first = ground.weighing_programs.get((columns, index), lambda: program)
            return replace(program, assembled_like=first)

        return self._programs.get((columns, index), build)
