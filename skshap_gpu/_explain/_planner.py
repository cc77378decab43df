"""Lays a request's programs out on demand, and keeps as many as a budget allows."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from skshap_gpu._common import Floats, Indices
from skshap_gpu._explain._request import Request
from skshap_gpu._forest._trees import Forest, median_leaves, predict_raw
from skshap_gpu._layout._background import Background
from skshap_gpu._layout._columns import Columns
from skshap_gpu._layout._parts import Job, Recipe, background_recipes, meeting_pairs, path_recipes
from skshap_gpu._layout._path_walk import path_walk_work
from skshap_gpu._layout._prediction import lay_out_prediction
from skshap_gpu._layout._program import Part, Program
from skshap_gpu._layout._splits import MOST_WIDTH, Keys, Splits, order_splits

KEPT_BYTES = 2**30  # parts beyond this are rebuilt when needed
_SAMPLE_NODES = 2**13
_FLOAT32_RANGE = 1e25  # below the largest leaf, with room for digits and for coalitions' weights

_T = TypeVar("_T")


@dataclass(frozen=True, eq=False)
class Weighting:
    """Some outputs against some rows of the background, in place of the request as it stands."""

    outputs: range
    rows: slice
    weights: Floats | None = None  # None if each row that is explained brings its own
    table_share: float = 1  # of the tables' budget
    n_targets: int = 0  # into which the weights that a row brings mix the outputs


class Planner:
    """Safe to share between threads."""

    def __init__(self, forest: Forest, request: Request, budget_share: float = 1) -> None:
        self.forest, self.request, self._budget_share = forest, request, budget_share
        self._remembered: dict[Hashable, Any] = {}
        self._kept_bytes = 0
        self._locks: dict[int, threading.RLock] = {}

    def programs(
        self, columns: Columns, n_threads: int, weighting: Weighting | None = None
    ) -> Iterator[Program]:
        """Yields the programs whose results add up to ``columns``."""
        for index in range(len(self._recipes(columns, n_threads, weighting))):
            program = self._remembered.get(("program", columns, weighting, index))
            yield program or self._program(columns, weighting, index, n_threads)

    def n_parts(self, columns: Columns, n_threads: int, weighting: Weighting | None = None) -> int:
        return len(self._recipes(columns, n_threads, weighting))

    def work(self, columns: Columns, n_threads: int, weighting: Weighting | None = None) -> float:
        """Returns the work for one row, in splits, going by the first part."""
        first = next(self.programs(columns, n_threads, weighting), None)
        return first.work * self.n_parts(columns, n_threads, weighting) if first else 1

    def forget(self, columns: Columns, weighting: Weighting) -> None:
        """Frees what ``work`` laid out for a weighting that will not be used."""
        with self._lock():
            for key in (
                ("program", columns, weighting, 0),
                ("part", columns.pair_choice, weighting, 0),
                ("recipes", columns.pair_choice, weighting),
                _job_key(columns, weighting),
            ):
                self._kept_bytes -= getattr(self._remembered.pop(key, None), "nbytes", 0)

    def expected_value(self, columns: Columns, n_threads: int) -> Floats:
        """Returns each output's mean. With a background, this also prepares the first part for
        ``columns``, whose tables may have counted the background at every leaf."""
        forest, request = self.forest, self.request
        centre = self.centre()
        if request.background is None or not self.n_parts(columns, n_threads):
            return centre
        mean = self._part(columns, None, 0, n_threads).mean
        if mean is not None and request.weights is None:
            return centre + mean
        raw = predict_raw(forest, request.background, forest.used_features)
        return np.average(raw[:, request.outputs], axis=0, weights=request.weights)

    def centre(self) -> Floats:
        """Returns the raw outputs that the leaves of every layout are added to."""
        return self._once(
            "centre", lambda: self.forest.total(self._centres())[self.request.outputs]
        )

    def prediction(self, n_threads: int) -> Program | None:
        """Returns a program whose blocks add up to the leaves, or None if no tree splits."""
        splits = self.splits(n_threads)
        return self._once(
            "prediction", lambda: lay_out_prediction(splits, n_threads) if len(splits) else None
        )

    def meeting_pairs(self, n_threads: int) -> Indices:
        return meeting_pairs(self.splits(n_threads), n_threads)

    def _lock(self) -> threading.RLock:
        # A forked child must not wait on a lock that one of its parent's threads was holding.
        return self._locks.setdefault(os.getpid(), threading.RLock())

    def _once(self, key: Hashable, build: Callable[[], _T]) -> _T:
        if (found := self._remembered.get(key)) is not None:
            return found
        with self._lock():
            if key not in self._remembered:
                self._remembered[key] = build()
            return self._remembered[key]

    def _program(
        self, columns: Columns, weighting: Weighting | None, index: int, n_threads: int
    ) -> Program:
        part = self._part(columns, weighting, index, n_threads)
        with self._lock():
            if (key := ("program", columns, weighting, index)) in self._remembered:
                return self._remembered[key]
            filled = columns
            if weighting is not None and weighting.n_targets:
                filled = replace(columns, n_outputs=weighting.n_targets)
            program = Program(self._keys(n_threads).encoding, part, filled)
            if ("part", columns.pair_choice, weighting, index) in self._remembered:
                self._keep(key, program, program.nbytes, _comes_first(weighting, index))
            return program

    def _part(
        self, columns: Columns, weighting: Weighting | None, index: int, n_threads: int
    ) -> Part:
        with self._lock():
            if (key := ("part", columns.pair_choice, weighting, index)) in self._remembered:
                return self._remembered[key]
            part = self._recipes(columns, n_threads, weighting)[index](n_threads)
            self._keep(key, part, part.nbytes, _comes_first(weighting, index))
            return part

    def _keep(self, key: Hashable, built: object, size: int, always: bool) -> None:
        if always or self._kept_bytes + size <= KEPT_BYTES * self._budget_share:
            self._kept_bytes += size
            self._remembered[key] = built

    def _recipes(
        self, columns: Columns, n_threads: int, weighting: Weighting | None
    ) -> list[Recipe]:
        key = ("recipes", columns.pair_choice, weighting)
        if weighting is None:
            return self._once(key, lambda: self._plain_recipes(columns, n_threads))
        return self._once(key, lambda: self._weighted_recipes(columns, n_threads, weighting))

    def _plain_recipes(self, columns: Columns, n_threads: int) -> list[Recipe]:
        ordered, presence = partial(self.splits, n_threads), self.request.presence
        job = Job(ordered, columns, presence, n_threads, self._budget_share)
        if (rows := self.request.background) is not None:
            return background_recipes(job, Background.weighted(rows, self.request.weights))
        return path_recipes(job, self._walk_width(job))

    def _walk_width(self, job: Job) -> int:
        """Returns how many outputs should share a walk, going by the first few trees. Each output
        alone may keep so little of a tree that sharing is more work."""
        forest, outputs = self.forest, self.request.outputs
        if forest.leaf_width == 1 or len(outputs) == 1 or job.presence is not None:
            return 1
        keys = self._keys(job.n_threads)
        sample = range(min(forest.n_trees, int(forest.tree_start.searchsorted(_SAMPLE_NODES))))

        def work(width: int) -> float:
            splits = order_splits(keys, outputs, self._centres(), width, sample, job.n_threads)
            return path_walk_work(splits, job.columns, job.presence)

        return min(1, MOST_WIDTH, key=work)

    def _weighted_recipes(self, columns: Columns, n_threads: int, how: Weighting) -> list[Recipe]:
        def plan() -> Job:
            splits = self.splits(n_threads).of_outputs(how.outputs)
            return Job(lambda _: splits, columns, None, n_threads, how.table_share)

        job = self._once(_job_key(columns, how), plan)
        assert self.request.background is not None
        rows = self.request.background[how.rows]
        if how.weights is None:
            return background_recipes(job, Background(rows, 1.0, n_targets=how.n_targets))
        return background_recipes(job, Background.weighted(rows, how.weights))

    def _keys(self, n_threads: int) -> Keys:
        return self._once("keys", lambda: Keys(self.forest, n_threads, self.request.players))

    def _centres(self) -> Floats:
        """Returns a typical leaf of each tree. A huge leaf that no background row reaches has no
        say."""
        forest, background = self.forest, self.request.background
        if background is None:
            return forest.tree_means
        return self._once("centres", partial(_median_leaves, forest, background))

    def splits(self, n_threads: int, width: int = 1) -> Splits:
        def order() -> Splits:
            keys, trees = self._keys(n_threads), range(self.forest.n_trees)
            return order_splits(
                keys, self.request.outputs, self._centres(), width, trees, n_threads
            )

        return self._once(("splits", width), order)


Plan = Sequence[tuple[Planner, Columns]]  # by member; through a link, the columns of one output


def _median_leaves(forest: Forest, background: Floats) -> Floats:
    medians = median_leaves(forest, background, forest.used_features)
    if forest.largest_leaf > _FLOAT32_RANGE * max(1, np.abs(medians).max(initial=0)):
        raise ValueError(
            f"This model has a leaf of {forest.largest_leaf:.1g}, which would swamp its others: "
            f"values below {forest.largest_leaf / _FLOAT32_RANGE:.1g} would be lost. Its training "
            "has probably diverged, so use a smaller learning rate, or more regularization."
        )
    return medians


def _job_key(columns: Columns, how: Weighting) -> Hashable:
    """Weightings that differ only in their rows and weights share a job, and so its plans."""
    return "job", columns.pair_choice, how.outputs, how.table_share, how.n_targets


def _comes_first(weighting: Weighting | None, index: int) -> bool:
    """Returns whether this is the first part of a request, which is kept whatever its size."""
    return index == 0 and (weighting is None or not weighting.rows.start)
