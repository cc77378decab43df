"""Chooses the methods for a forest, and cuts a layout that would be too large into parts.

Values are sums over trees and over background rows, so a layout can be cut along both.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skshap_gpu._common import Indices, cut, round_up
from skshap_gpu._layout import _background_walk as background_walk
from skshap_gpu._layout._background import TILE_ROWS, Background
from skshap_gpu._layout._columns import Columns
from skshap_gpu._layout._descent import DescentPlan, count_steps
from skshap_gpu._layout._path_walk import lay_out_path_walk, path_walk_work, split_records
from skshap_gpu._layout._program import Part, Presence
from skshap_gpu._layout._slots import find_pairs
from skshap_gpu._layout._splits import MOST_SHALLOW_DEPTH, Splits
from skshap_gpu._layout._tables import TablePlan, table_budget
from skshap_gpu._machine._memory import lacks_memory
from skshap_gpu._machine._native import record

PART_BYTES = 2**28
# Summaries come to a small share of their bound, and a part needs many trees to fill a GPU.
_SUMMARY_SLACK = 16
_MOST_COUNTED_ROWS = 2**24  # float32 counts them exactly
_LAYOUT_OVERHEAD = 4  # for the temporary arrays
_MOST_LAYOUT_BYTES = 2**33  # keeps every index within 32 bits

# Tables take time and memory to build, so they have to do clearly better than the walk.
_MOST_WORK_WITH_TABLES = 0.6
_MOST_BYTES_PER_WORK = 1800  # with more, it takes thousands of rows to repay their building
_SAMPLE_SPLITS = 2**11
_FEATURES_PER_STEP = 1.5  # at which the descent's warm calls take about twice those of summaries

Recipe = Callable[[int], Part]  # builds a part on this many threads


@dataclass(frozen=True)
class Job:
    ordered: Callable[[int], Splits]  # gives the trees, each with this many outputs
    columns: Columns
    presence: Presence
    n_threads: int
    budget_share: float = 1  # of the tables' budget
    _descents: dict[range, DescentPlan] = field(default_factory=dict, init=False)

    @cached_property
    def splits(self) -> Splits:
        return self.ordered(1)

    @cached_property
    def table_plan(self) -> TablePlan:
        return TablePlan(
            self.splits, self.columns, self.presence, self.n_threads, self.budget_share
        )

    @cached_property
    def rest(self) -> Splits:
        """The splits that the tables leave to a walk."""
        return self.splits.without(self.table_plan.is_tabled, self.n_threads)

    def descent(self, run: range, background: Background, n_threads: int) -> Part:
        """Returns the descent of a run of the trees. A job's backgrounds all have the same number
        of targets, so they share its records."""
        if (plan := self._descents.get(run)) is None:
            trees = self.splits.take(run)
            plan = DescentPlan(trees, self.columns, self.presence, background.n_targets, n_threads)
            self._descents[run] = plan
        return plan.against(background)


def path_recipes(job: Job, walk_width: int) -> list[Recipe]:
    columns, presence = job.columns, job.presence
    work = partial(path_walk_work, columns=columns, presence=presence)
    walked, tabled = job.ordered(walk_width), None
    if len(walked) and _may_suit_tables(job, work(walked)) and _repays_tables(job, work(walked)):
        walked = job.rest
        tabled = Part((job.table_plan.build(None, job.n_threads)[0],), walked.scales)

    def build(run: range, n_threads: int) -> Part:
        records = split_records(walked, n_threads)[
            walked.starts[run.start] : walked.starts[run.stop]
        ]
        walk = lay_out_path_walk(walked.take(run), records, columns, presence, n_threads)
        return Part((walk,), walked.scales)

    runs = [range(walked.n_trees)]
    if columns.has_pairs or not len(walked):
        # Each partner also takes slots and addends.
        runs = _cut_into_parts(3.0 * record("Partner").itemsize * walked.trees["total_features"])
    return _after_tables(tabled, [partial(build, run) for run in runs])


def _repays_tables(job: Job, walk_work: float, kept_share: float = 1) -> bool:
    """``kept_share`` of the planned tables will be built, and the walk will do the others' work."""
    plan, rest = job.table_plan, path_walk_work(job.rest, job.columns, job.presence)
    work = kept_share * (plan.full_work + rest) + (1 - kept_share) * walk_work
    is_faster = work < _MOST_WORK_WITH_TABLES * walk_work
    return bool(plan.work) and is_faster and plan.n_bytes < _MOST_BYTES_PER_WORK * walk_work


def _may_suit_tables(job: Job, walk_work: float) -> bool:
    """Returns whether tables would repay on some splits from the middle, so that a large model is
    not planned in vain."""
    splits = job.splits
    if len(splits) < 8 * _SAMPLE_SPLITS:
        return True
    start, stop = ((len(splits) + sign * _SAMPLE_SPLITS) // 2 for sign in (-1, 1))
    first, last = splits.starts.searchsorted([start, stop], "right") - 1
    trees = splits.take(range(first, last + 1))
    is_outside = np.ones((len(trees), 2), bool)
    is_outside[start - splits.starts[first] : stop - splits.starts[first]] = False
    sample = trees.without(is_outside, 1)
    if not len(sample):
        return True
    trial, share = replace(job, ordered=lambda _: sample), len(sample) / len(splits)
    room = table_budget(job.budget_share) * share
    return _repays_tables(trial, walk_work * share, min(1, room / max(1, trial.table_plan.n_bytes)))


def background_recipes(job: Job, background: Background) -> list[Recipe]:
    splits = job.splits
    if not len(splits):
        return []
    if not background.n_targets and not _suits_descent(splits, len(background.rows)):
        return _summary_recipes(job, background)
    _check_fits(4.0 * int(splits.trees["most_features"].max()) ** 2)  # the coalitions' weights
    runs = [range(splits.n_trees)]
    if job.columns.has_pairs:
        runs = _cut_into_parts(
            3.0 * record("PartnerAbove").itemsize * splits.trees["total_features"]
        )
    return [partial(job.descent, run, background) for run in runs]


def _suits_descent(splits: Splits, n_rows: int) -> bool:
    """Summaries take work for each feature of each leaf. The descent visits a share of the splits
    that falls as trees grow, but does so for each row of the background."""
    n_steps = count_steps(splits.trees["n_splits"]).sum() * round_up(n_rows, TILE_ROWS)
    return bool(splits.trees["total_features"].sum() > _FEATURES_PER_STEP * n_steps)


def _summary_recipes(job: Job, background: Background) -> list[Recipe]:
    # The recipes are kept, so they must not refer to the job, which holds the tables' plan.
    columns, presence, walked, tabled = job.columns, job.presence, job.splits, None
    scales = walked.scales * background.weight
    # A deep forest of many classes has few leaves for each, and against few rows those have short
    # lists of patterns. Tables of either kind would triple its set-up, and hardly speed it up.
    is_sparse = walked.keys.forest.leaf_width > 1 and walked.depth > MOST_SHALLOW_DEPTH
    with_tables = not is_sparse or len(background.rows) > TILE_ROWS
    if with_tables and job.table_plan.work:
        walked = job.rest
        tables, totals = job.table_plan.build(background, job.n_threads)
        tabled = Part((tables,), scales, None if len(walked) else totals * scales)
    if not len(walked):
        return _after_tables(tabled, [])
    leaf_counts = background_walk.count_leaves(walked, job.n_threads)
    most_table_features = (
        background_walk.table_features(leaf_counts, columns, job.budget_share) if with_tables else 0
    )

    def build(run: range, rows: slice, n_threads: int) -> Part:
        walk = background_walk.lay_out_background_walk(
            walked.take(run),
            leaf_counts[run.start : run.stop],
            columns,
            background.take(rows),
            presence=presence,
            most_table_features=most_table_features,
            n_threads=n_threads,
        )
        return Part((walk,), scales)

    n_rows = len(background.rows)
    cost = partial(background_walk.summary_cost, leaf_counts, columns, presence)
    step = min(n_rows, _MOST_COUNTED_ROWS)
    while cost(step).max() > max(PART_BYTES, 2 * cost(1).max()):
        step = (step + 1) // 2
    walks: list[Recipe] = [
        partial(build, run, slice(start, start + step))
        for run in _cut_into_parts(cost(step), _SUMMARY_SLACK)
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
        return Part(tabled.methods + walk.methods, tabled.scales)

    return [build_first, *walks[1:]]


def meeting_pairs(splits: Splits, n_threads: int) -> Indices:
    """Returns the pairs of features that share a path, as (2, pairs). No others can interact."""
    n_features = splits.keys.forest.n_features
    return find_pairs(splits, Columns(np.arange(n_features), n_features, 1, "all"), n_threads)[0]


def _cut_into_parts(tree_bytes: NDArray[Any], slack: int = 1) -> list[range]:
    _check_fits(float(tree_bytes.max(initial=0)))  # a tree has to be built in one piece
    return cut(tree_bytes, PART_BYTES * slack)


def _check_fits(largest: float) -> None:
    if largest > _MOST_LAYOUT_BYTES or lacks_memory(largest * _LAYOUT_OVERHEAD):
        raise MemoryError(
            "One tree has so many features on its paths that preparing it would take about "
            f"{largest * _LAYOUT_OVERHEAD / 1e9:,.1f} GB. Ask for fewer pairs, or train with a "
            "smaller max_depth."
        )
