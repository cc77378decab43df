"""Chooses the methods for a forest, and cuts a layout that would be too large into parts.

Values are sums over trees and over background rows, so a layout can be cut along both.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skshap_gpu._basics._ragged import cut, spread
from skshap_gpu._forest import Floats, Indices
from skshap_gpu._layout import _background_walk as background_walk
from skshap_gpu._layout._background_walk import Background
from skshap_gpu._layout._columns import Columns
from skshap_gpu._layout._keys import Keys
from skshap_gpu._layout._path_walk import lay_out_path_walk, path_walk_work
from skshap_gpu._layout._program import Part
from skshap_gpu._layout._splits import Splits
from skshap_gpu._layout._tables import TablePlan
from skshap_gpu._machine._memory import lacks_memory
from skshap_gpu._machine._structs import record

PART_BYTES = 2**28
_MOST_COUNTED_ROWS = 2**24  # float32 counts them exactly
MOST_ROWS_APART = 128  # each takes working memory in every tile
_LAYOUT_OVERHEAD = 4  # for the temporary arrays
_MOST_LAYOUT_BYTES = 2**33  # keeps every index within 32 bits

# Tables take time and memory to build, so they have to do clearly better than the walk.
_MOST_WORK_WITH_TABLES = 0.6
_SAMPLE_SPLITS = 2**12

Recipe = Callable[[int], Part]  # builds a part on this many threads


@dataclass(frozen=True)
class Job:
    splits: Splits  # with one output to a tree
    keys: Keys
    columns: Columns
    banzhaf: bool
    n_threads: int
    budget_share: float = 1  # of the tables' budget

    @cached_property
    def scaled(self) -> tuple[Splits, Floats]:
        splits, scales = self.splits.scaled(self.columns.n_outputs)
        return splits, scales[: self.columns.n_outputs]

    @cached_property
    def table_plan(self) -> TablePlan:
        settings = self.columns, self.banzhaf, self.n_threads, self.budget_share
        return TablePlan(self.scaled[0], self.keys, *settings)

    @cached_property
    def rest(self) -> Splits:
        """What the tables leave to a walk."""
        return self.scaled[0].without(self.table_plan.is_tabled)


def path_recipes(job: Job, shared: Splits) -> list[Recipe]:
    """``shared`` has the job's trees, each with as many outputs as can share a walk."""
    keys, columns, banzhaf = job.keys, job.columns, job.banzhaf
    work = partial(path_walk_work, columns=columns, banzhaf=banzhaf)
    walked, tabled = min(job.splits, shared, key=work), None
    if _may_suit_tables(job, work(walked)):
        plan, scales = job.table_plan, job.scaled[1]
        if plan.work and plan.full_work + work(job.rest) < _MOST_WORK_WITH_TABLES * work(walked):
            walked, tabled = job.rest, Part((plan.build(None, job.n_threads)[0],), scales)
    if tabled is None:
        walked, scales = walked.scaled(columns.n_outputs)

    def build(run: range, _: int) -> Part:
        return Part((lay_out_path_walk(walked.trees(run), keys, columns, banzhaf),), scales)

    runs = (
        _runs_for_pairs(walked) if columns.has_pairs or not len(walked) else [range(walked.n_trees)]
    )
    return _after_tables(tabled, [partial(build, run) for run in runs])


def _may_suit_tables(job: Job, walk_work: float) -> bool:
    """Going by a few trees from the middle, so that a large model is not planned in vain."""
    splits = job.splits
    if len(splits) < 4 * _SAMPLE_SPLITS:
        return True
    first = int(splits.tree[(len(splits) - _SAMPLE_SPLITS) // 2])
    sample = splits.trees(range(first, int(splits.tree[(len(splits) + _SAMPLE_SPLITS) // 2]) + 1))
    share = len(sample) / len(splits)
    plan = TablePlan(sample, job.keys, job.columns, job.banzhaf, 1, share * job.budget_share)
    rest = path_walk_work(sample.without(plan.is_tabled), job.columns, job.banzhaf)
    return plan.work + rest < _MOST_WORK_WITH_TABLES * walk_work * share


def background_recipes(job: Job, background: Background) -> list[Recipe]:
    keys, columns, rows_apart = job.keys, job.columns, background.rows_apart
    (walked, scales), tabled = job.scaled, None
    if not rows_apart and job.table_plan.work:
        walked, weighted = job.rest, scales * background.weight
        tables, totals = job.table_plan.build(background, job.n_threads)
        tabled = Part((tables,), weighted, totals * weighted)
    if not len(walked):
        return _after_tables(tabled, [])
    most_table_features = background_walk.table_features(walked, columns)

    def build(run: range, rows: slice, n_threads: int) -> Part:
        walk, mean = background_walk.lay_out_background_walk(
            walked.trees(run),
            keys,
            columns,
            background.take(rows),
            banzhaf=job.banzhaf,
            most_table_features=most_table_features,
            n_threads=n_threads,
        )
        return Part(
            (walk,), scales * background.weight, mean * scales, rows if rows_apart else None
        )

    n_rows = len(background.rows)
    cost = partial(background_walk.summary_cost, walked, columns, rows_apart=rows_apart)
    step = min(n_rows, MOST_ROWS_APART if rows_apart else _MOST_COUNTED_ROWS)
    while cost(step).max() > max(PART_BYTES, 2 * cost(1).max()):
        step = (step + 1) // 2
    walks: list[Recipe] = [
        partial(build, run, slice(start, start + step))
        for run in _cut_into_parts(cost(step))
        for start in range(0, n_rows, step)
    ]
    return _after_tables(tabled, walks)


def _after_tables(tabled: Part | None, walks: list[Recipe]) -> list[Recipe]:
    """The tables join the first part, which is always kept, and share its keys and its columns."""
    if tabled is None:
        return walks

    def build_first(n_threads: int) -> Part:
        if not walks:
            return tabled
        walk = walks[0](n_threads)
        return Part(tabled.methods + walk.methods, tabled.scales, tabled.mean + walk.mean)

    return [build_first, *walks[1:]]


def meeting_pairs(splits: Splits, n_features: int) -> Indices:
    """The pairs of features that share a path, as (2, pairs). No others can interact."""
    found = [np.zeros(0, np.int64)]
    for run in _runs_for_pairs(splits):
        part = splits.trees(run)
        starts, edges = part.other_features()
        a, b = part.feature[spread(np.diff(starts))[0]], part.feature[edges // 2]
        found.append(np.unique(np.minimum(a, b) * n_features + np.maximum(a, b)))
    return np.stack(np.divmod(np.unique(np.concatenate(found)), n_features))


def _runs_for_pairs(splits: Splits) -> list[range]:
    # Each partner also takes slots and addends.
    return _cut_into_parts(splits.per_tree(splits.n_features) * record("Partner").itemsize * 3)


def _cut_into_parts(tree_bytes: NDArray[Any]) -> list[range]:
    largest = float(tree_bytes.max(initial=0))  # a tree has to be built in one piece
    if largest > _MOST_LAYOUT_BYTES or lacks_memory(largest * _LAYOUT_OVERHEAD):
        raise MemoryError(
            "One tree has so many features on its paths that preparing it would take about "
            f"{largest * _LAYOUT_OVERHEAD / 1e9:,.1f} GB. Ask for fewer pairs, or train with a "
            "smaller max_depth."
        )
    return cut(tree_bytes, PART_BYTES)
