"""A question about a forest, and the programs that answer it within bounded memory."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

from skshap_gpu._columns import Columns
from skshap_gpu._engines._cpu import summarize
from skshap_gpu._forest import Floats, Forest, Indices
from skshap_gpu._layout import _background_walk as background_walk
from skshap_gpu._layout._keys import Keys
from skshap_gpu._layout._path_walk import POINTS_BY_WIDTH, lay_out_path_walk, walk_cost
from skshap_gpu._layout._program import Program
from skshap_gpu._layout._ragged import cut, spread
from skshap_gpu._layout._records import PARTNER
from skshap_gpu._layout._splits import Splits, order_splits
from skshap_gpu._memory import check_layout_fits
from skshap_gpu._predict import median_leaves, predict_raw

# Values are sums over trees and over background rows, so a layout that would be too large is cut
# into parts along both. Parts are kept up to a budget, and the rest are rebuilt when needed.
PART_BYTES = 2**28
KEPT_BYTES = 2**30
_MOST_COUNTED_ROWS = 2**24  # float32 counts them exactly
_MOST_ROWS_APART = 128  # each takes working memory in every tile

_T = TypeVar("_T")
# Builds one part on some threads. Also returns what the part adds to the background's mean.
_Recipe = Callable[[int], tuple[Program, Floats | float]]


@dataclass(frozen=True, eq=False)
class Question:
    """Which values are wanted."""

    outputs: Indices
    background: NDArray[Any] | None = None  # the used features' values
    banzhaf: bool = False
    probability: bool = False  # through the forest's logistic link


class Plan:
    """Lays a forest out on demand, and remembers the result. Safe to share between threads."""

    def __init__(self, forest: Forest, question: Question) -> None:
        self.forest, self.question = forest, question
        self._remembered: dict[Hashable, Any] = {}
        self._kept_bytes = 0
        self._locks: dict[int, threading.RLock] = {}

    def programs(self, columns: Columns, n_threads: int) -> Iterator[Program]:
        """The programs whose results add up to ``columns``."""
        for part in range(self.n_parts(columns)):
            program = self._remembered.get(("program", columns, part))
            yield program or self._program(columns, part, n_threads)

    def n_parts(self, columns: Columns) -> int:
        return len(self._recipes(columns))

    def expected_value(self, columns: Columns, n_threads: int) -> Floats:
        """By output. With a background, this also prepares the summaries for ``columns``."""
        if self.question.probability:
            return expit(self._background_logits()).mean(keepdims=True)
        expected = self.forest.total(self._centres())[self.question.outputs]
        if self.question.background is not None:
            for part in range(self.n_parts(columns)):
                expected = expected + self._part(columns, part, n_threads)[1]
        return expected

    def meeting_pairs(self) -> Indices:
        """The pairs of features that share a path, as (2, pairs). No others can interact."""
        splits, radix = self._splits(), self.forest.n_features
        found = [np.zeros(0, np.int64)]
        for run in self._runs_for_pairs(splits):
            part = splits.trees(run)
            starts, edges = part.other_features()
            a, b = part.feature[spread(np.diff(starts))[0]], part.feature[edges // 2]
            found.append(np.unique(np.minimum(a, b) * radix + np.maximum(a, b)))
        return np.stack(np.divmod(np.unique(np.concatenate(found)), radix))

    def _lock(self) -> threading.RLock:
        # A forked child must not wait on a lock that one of its parent's threads was holding.
        return self._locks.setdefault(os.getpid(), threading.RLock())

    def _once(self, key: Hashable, build: Callable[[], _T]) -> _T:
        if key not in self._remembered:
            with self._lock():
                if key not in self._remembered:
                    self._remembered[key] = build()
        return self._remembered[key]

    def _program(self, columns: Columns, part: int, n_threads: int) -> Program:
        walk = self._part(columns, part, n_threads)[0]
        with self._lock():
            if (key := ("program", columns, part)) in self._remembered:
                return self._remembered[key]
            program = walk.with_columns(columns)
            if ("walk", _pair_choice(columns), part) in self._remembered:
                self._keep(key, program, program.nbytes - walk.nbytes, part)
            return program

    def _part(self, columns: Columns, part: int, n_threads: int) -> tuple[Program, Floats | float]:
        with self._lock():
            if (key := ("walk", _pair_choice(columns), part)) in self._remembered:
                return self._remembered[key]
            built = self._recipes(columns)[part](n_threads)
            self._keep(key, built, built[0].nbytes, part)
            return built

    def _keep(self, key: Hashable, built: object, size: int, part: int) -> None:
        if part == 0 or self._kept_bytes + size <= KEPT_BYTES:
            self._kept_bytes += size
            self._remembered[key] = built

    def _keys(self) -> Keys:
        return self._once("keys", lambda: Keys(self.forest, self.question.probability))

    def _centres(self) -> Floats:
        """A typical leaf of each tree. A huge leaf that no background row reaches has no say."""
        forest, background = self.forest, self.question.background
        if background is None:
            return self._once("centres", forest.tree_means)
        return self._once(
            "centres", lambda: median_leaves(forest, background, forest.used_features)
        )

    def _splits(self) -> Splits:
        return self._once("splits", self._cheapest_splits)

    def _cheapest_splits(self) -> Splits:
        """Vector leaves can share one walk, or each take a walk of only the splits it needs."""
        question = self.question
        order = partial(order_splits, self.forest, self._keys(), question.outputs, self._centres())
        separate = order(1)
        can_share = self.forest.leaf_width > 1 and len(question.outputs) > 1 and len(separate) > 0
        if not can_share or question.background is not None or question.banzhaf:
            return separate
        return min(separate, order(max(POINTS_BY_WIDTH)), key=lambda s: walk_cost(s, False))

    def _background_logits(self) -> Floats:
        def build() -> Floats:
            assert self.question.background is not None
            raw = predict_raw(self.forest, self.question.background, self.forest.used_features)
            return raw[:, 0] * self.forest.link_slope

        return self._once("logits", build)

    def _recipes(self, columns: Columns) -> list[_Recipe]:
        def build() -> list[_Recipe]:
            if not len(splits := self._splits()):
                return []
            if self.question.background is None:
                return self._path_recipes(splits, columns)
            return self._background_recipes(splits, columns, self.question.background)

        return self._once(("recipes", _pair_choice(columns)), build)

    @staticmethod
    def _runs_for_pairs(splits: Splits) -> list[range]:
        # Each partner also takes slots and addends.
        return _cut_into_parts(splits.per_tree(splits.n_features) * PARTNER.itemsize * 3)

    def _path_recipes(self, splits: Splits, columns: Columns) -> list[_Recipe]:
        def build(run: range, _: int) -> tuple[Program, float]:
            banzhaf = self.question.banzhaf
            return lay_out_path_walk(splits.trees(run), self._keys(), columns, banzhaf), 0.0

        runs = self._runs_for_pairs(splits) if columns.has_pairs else [range(splits.n_trees)]
        return [partial(build, run) for run in runs]

    def _background_recipes(
        self, splits: Splits, columns: Columns, background: NDArray[Any]
    ) -> list[_Recipe]:
        rows_apart = self.question.probability
        weight = (self.forest.link_slope if rows_apart else 1) / len(background)
        most_table_features = background_walk.table_features(splits, columns)

        def build(run: range, rows: slice, n_threads: int) -> tuple[Program, Floats]:
            block = background[rows]
            if rows_apart:
                block = np.column_stack([block, self._background_logits()[rows]])
            return background_walk.lay_out_background_walk(
                splits.trees(run),
                self._keys(),
                columns,
                background_walk.BackgroundBlock(block, weight, rows_apart),
                banzhaf=self.question.banzhaf,
                most_table_features=most_table_features,
                summarize=partial(summarize, n_threads=n_threads),
            )

        cost = partial(background_walk.summary_cost, splits, columns, rows_apart=rows_apart)
        step = min(len(background), _MOST_ROWS_APART if rows_apart else _MOST_COUNTED_ROWS)
        while cost(step).max() > max(PART_BYTES, 2 * cost(1).max()):
            step = (step + 1) // 2
        return [
            partial(build, run, slice(start, start + step))
            for run in _cut_into_parts(cost(step))
            for start in range(0, len(background), step)
        ]


def _cut_into_parts(tree_bytes: NDArray[Any]) -> list[range]:
    check_layout_fits(float(tree_bytes.max(initial=0)))
    return cut(tree_bytes, PART_BYTES)


def _pair_choice(columns: Columns) -> Hashable:
    """Columns that want the same pairs can share a walk."""
    if not columns.has_pairs:
        return "no pairs"
    return columns if isinstance(columns.pairs, tuple) else ("all", columns.group_of.tobytes())
