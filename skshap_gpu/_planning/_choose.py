"""Chooses the methods for a request, and cuts a layout that would be too large into parts.

Without a background, the path walk serves any tree, and the leaf walk is quicker if most leaves are
zero. Tables take the leaves on short paths if they are clearly faster. With a background, that is
summarized if the work is repaid, in tables and for the background walk. Otherwise it takes the
descent.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skshap_gpu._common import Floats, cut
from skshap_gpu._layout import _background_walk as background_walk
from skshap_gpu._layout._background import TILE_ROWS
from skshap_gpu._layout._descent import descent_work
from skshap_gpu._layout._leaf_walk import fits_leaf_walk, leaf_walk_bytes, leaf_walk_work
from skshap_gpu._layout._path_walk import path_walk_work
from skshap_gpu._layout._program import BYTE_WORK
from skshap_gpu._layout._splits import MOST_WIDTH, Splits
from skshap_gpu._layout._tables import Patches
from skshap_gpu._machine._memory import lacks_memory
from skshap_gpu._machine._native import record
from skshap_gpu._planning._groundwork import Groundwork
from skshap_gpu._planning._plan import MethodName, Plan, Step
from skshap_gpu._planning._repayment import pattern_words_if_repaid
from skshap_gpu._planning._request import Request, Tuning

# summary_cost is a loose upper bound, and a part needs many trees to fill a GPU. So a part of
# summaries may be estimated at this many times Tuning.part_bytes.
_SUMMARY_SLACK = 16
_MOST_COUNTED_ROWS = 2**24  # float32 counts them exactly
_LAYOUT_OVERHEAD = 4  # for the temporary arrays

# Tables take time and memory to build, so they have to do clearly better than the walk.
_MOST_WORK_WITH_TABLES = 0.6
_MOST_BYTES_PER_WORK = 1800  # with more, it takes thousands of rows to repay their building
# Tables of large trees can take a second to build, and only halve the work. So they get this many
# bytes for each unit of work, times their gain in speed.
_MOST_BYTES_PER_GAIN = 800
_SAMPLE_SPLITS, _SAMPLE_NODES = 2**11, 2**13


def plan(ground: Groundwork, request: Request) -> Plan:
    if request.background is None:
        return _without_background(ground)
    if not len(ground.splits):
        return Plan()
    rows = range(len(request.background))
    words = pattern_words_if_repaid(ground, request)
    return _by_descent(ground, rows) if words is None else _by_summaries(ground, rows, words)


def check_memory(chosen: Plan) -> None:
    """Raises unless there is room for all the parts, since they are kept once they are built."""
    n_bytes = sum(step.n_bytes for part in chosen.parts for step in part)
    if shortage := lacks_memory(n_bytes):
        raise MemoryError(
            f"Preparing this model would take about {n_bytes / 1e9:,.1f} GB, and {shortage}. Ask "
            "for fewer pairs, if any, or train fewer or smaller trees."
        )


# ---- Without a background ----


def _without_background(ground: Groundwork) -> Plan:
    width = _outputs_per_walk(ground)
    has_tables = _suits_tables(ground, ground.walked(False, width))
    tables = _tables(ground, range(0)) if has_tables else None
    walked, runs = ground.walked(has_tables, width), []
    if _work_by_leaves(ground, walked) < _work_by_paths(ground, walked):
        return _tables_first(tables, [_leaf_walk(ground, walked)])
    # Each pair of features on a path takes a record, and also slots and addends.
    partner_bytes = 3.0 * record("Partner").itemsize * walked.trees["total_features"]
    if len(walked):
        has_pairs = ground.columns.has_pairs
        runs = (
            _cut_into_parts(partner_bytes, ground.tuning) if has_pairs else [range(walked.n_trees)]
        )

    def walk(run: range) -> Step:
        trees = walked.take(run)
        n_bytes = len(trees) * record("Split", trees.width).itemsize
        n_bytes += ground.columns.has_pairs * partner_bytes[run.start : run.stop].sum()
        return Step(
            method=MethodName.PATH_WALK,
            trees=run,
            build_work=BYTE_WORK * n_bytes,
            row_work=_work_by_paths(ground, trees),
            n_bytes=n_bytes,
            outputs_per_walk=trees.width,
        )

    return _tables_first(tables, list(map(walk, runs)))


def _leaf_walk(ground: Groundwork, walked: Splits) -> Step:
    n_bytes = leaf_walk_bytes(walked, ground.presence)
    return Step(
        method=MethodName.LEAF_WALK,
        trees=range(walked.n_trees),
        build_work=BYTE_WORK * n_bytes,
        row_work=leaf_walk_work(walked, ground.presence).sum(),
        n_bytes=n_bytes,
    )


def _work_by_paths(ground: Groundwork, walked: Splits) -> float:
    return path_walk_work(walked, ground.columns, ground.presence)


def _work_by_leaves(ground: Groundwork, walked: Splits) -> float:
    """Returns the leaf walk's work, going by a few trees, or infinity if it cannot be used."""
    method = ground.tuning.method
    is_allowed = method in ("auto", "tables", "leaves") and not ground.columns.has_pairs
    if not (is_allowed and len(walked) and walked.width == 1 and fits_leaf_walk(walked)):
        return np.inf
    if method == "leaves":
        return 0
    sample = replace(walked, trees=walked.trees[:: 1 + len(walked) // _SAMPLE_NODES].copy())
    return leaf_walk_work(sample, ground.presence).sum() * len(walked) / len(sample)


def _walk_work(ground: Groundwork, walked: Splits) -> float:
    return min(_work_by_paths(ground, walked), _work_by_leaves(ground, walked))


def _outputs_per_walk(ground: Groundwork) -> int:
    """Returns how many outputs should share a walk, going by the first few trees. Each output
    alone may keep so little of a tree that sharing is more work."""
    ordered, forest = ground.ordered, ground.ordered.forest
    if forest.leaf_width == 1 or len(ordered.outputs) == 1 or ground.presence is not None:
        return 1
    sample = range(min(forest.n_trees, int(forest.tree_start.searchsorted(_SAMPLE_NODES))))
    return min(
        (1, MOST_WIDTH),
        key=lambda width: path_walk_work(ordered.order(sample, width), ground.columns, None),
    )


def _suits_tables(ground: Groundwork, walked: Splits) -> bool:
    """``walked`` is what a walk would take if there were no tables."""
    if not len(walked) or ground.tuning.method not in ("auto", "tables"):
        return False
    if ground.tuning.method == "tables":
        return bool(ground.patches.work)
    walk_work = _walk_work(ground, walked)
    # A large model is first tried on a sample, so that its patches are not found in vain.
    if (sample := _middle_splits(ground.splits)) is not None:
        share = len(sample) / len(ground.splits)
        patches = Patches(sample, ground.columns, ground.presence, ground.table_bytes)
        kept_share = min(1, ground.table_bytes * share / max(1, patches.n_bytes))
        untabled = sample.without(patches.is_tabled)
        if not _repays(ground, patches, untabled, walk_work * share, kept_share):
            return False
    return _repays(ground, ground.patches, ground.untabled, walk_work)


def _middle_splits(splits: Splits) -> Splits | None:
    """Returns a sample from the middle of a large model, and None for a small one."""
    if len(splits) < 8 * _SAMPLE_SPLITS:
        return None
    start, stop = ((len(splits) + sign * _SAMPLE_SPLITS) // 2 for sign in (-1, 1))
    first, last = splits.starts.searchsorted([start, stop], "right") - 1
    trees = splits.take(range(first, last + 1))
    is_outside = np.ones((len(trees), 2), bool)
    is_outside[start - splits.starts[first] : stop - splits.starts[first]] = False
    sample = trees.without(is_outside)
    return sample if len(sample) else None


def _repays(
    ground: Groundwork, patches: Patches, untabled: Splits, walk_work: float, kept_share: float = 1
) -> bool:
    """Returns whether tables beat a walk of ``walk_work``. The budget has room for ``kept_share``
    of the patches, and the walk will do the work of the others."""
    rest = _walk_work(ground, untabled)
    with_tables = kept_share * (patches.full_work + rest) + (1 - kept_share) * walk_work
    if not patches.work or with_tables >= _MOST_WORK_WITH_TABLES * walk_work:
        return False
    most_bytes = _MOST_BYTES_PER_WORK * walk_work
    if ground.has_large_trees:
        gain = walk_work / with_tables - 1
        most_bytes = min(most_bytes, _MOST_BYTES_PER_GAIN * gain * walk_work / kept_share)
    return patches.n_bytes < most_bytes


# ---- With a background ----


def _by_descent(ground: Groundwork, rows: range) -> Plan:
    splits, has_pairs = ground.splits, ground.columns.has_pairs
    weight_bytes = 4.0 * int(splits.trees["most_features"].max()) ** 2  # of the coalitions
    _check_fits(weight_bytes, ground.tuning)
    partner_bytes = 3.0 * record("PartnerAbove").itemsize * splits.trees["total_features"]
    runs = _cut_into_parts(partner_bytes, ground.tuning) if has_pairs else [range(splits.n_trees)]
    n_tiles, by_tree = -(-len(rows) // TILE_ROWS), descent_work(splits, ground.columns)

    def descent(run: range) -> Step:
        n_bytes = len(splits.take(run)) * record("LinkedSplit").itemsize
        n_bytes += has_pairs * partner_bytes[run.start : run.stop].sum()
        return Step(
            method=MethodName.DESCENT,
            trees=run,
            background_rows=rows,
            build_work=BYTE_WORK * n_bytes,
            row_work=n_tiles * by_tree[run.start : run.stop].sum(),
            n_bytes=n_bytes,
        )

    return _tables_first(None, list(map(descent, runs)))


def _by_summaries(ground: Groundwork, rows: range, words: Floats) -> Plan:
    """``words`` is the length of a leaf's list of patterns, by the features on the leaf's path."""
    columns, tuning = ground.columns, ground.tuning
    wants_tables = ground.wants_tables(len(rows)) and tuning.method in ("auto", "tables")
    has_tables = wants_tables and bool(ground.patches.work)
    tables, walked = _tables(ground, rows) if has_tables else None, ground.walked(has_tables)
    if not len(walked):
        return _tables_first(tables, [])

    leaf_counts, table_features = walked.leaf_counts, ground.leaf_table_features(walked, len(rows))
    words = words[: leaf_counts.shape[1]]

    def bytes_by_tree(n_rows: int) -> NDArray[Any]:
        return background_walk.summary_cost(leaf_counts, columns, n_rows)

    part_rows = min(len(rows), _MOST_COUNTED_ROWS)
    while bytes_by_tree(part_rows).max() > max(tuning.part_bytes, 2 * bytes_by_tree(1).max()):
        part_rows = (part_rows + 1) // 2

    def walk(run: range, some: range) -> Step:
        n_leaves = leaf_counts[run.start : run.stop].sum(axis=0)
        in_tables = background_walk.table_bytes(n_leaves[: table_features + 1], columns).sum()
        return Step(
            method=MethodName.BACKGROUND_WALK,
            trees=run,
            background_rows=some,
            build_work=background_walk.build_work(n_leaves, columns, len(some), table_features),
            row_work=background_walk.row_work(n_leaves, columns, words, table_features),
            n_bytes=background_walk.summary_bytes(n_leaves, columns, words) + in_tables,
            leaf_table_features=table_features,
        )

    runs = _cut_into_parts(bytes_by_tree(part_rows), tuning, _SUMMARY_SLACK)
    walks = [walk(run, rows[at : at + part_rows]) for run in runs for at in rows[::part_rows]]
    return _tables_first(tables, walks)


# ---- Parts ----


def _tables(ground: Groundwork, rows: range) -> Step:
    patches = ground.patches
    return Step(
        method=MethodName.TABLES,
        trees=range(ground.splits.n_trees),
        background_rows=rows,
        build_work=BYTE_WORK * patches.n_bytes + patches.work * len(rows),
        row_work=patches.full_work,
        n_bytes=patches.n_bytes,
    )


def _tables_first(tables: Step | None, others: list[Step]) -> Plan:
    """Gives each of the ``others`` a part. Any tables join the first part, and share its keys and
    its columns."""
    first = (*([tables] if tables else []), *others[:1])
    return Plan((first, *((step,) for step in others[1:])) if first else ())


def _cut_into_parts(tree_bytes: NDArray[Any], tuning: Tuning, slack: int = 1) -> list[range]:
    _check_fits(float(tree_bytes.max(initial=0)), tuning)  # a tree has to be built in one piece
    return cut(tree_bytes, tuning.part_bytes * slack)


def _check_fits(largest: float, tuning: Tuning) -> None:
    if largest > tuning.most_tree_bytes or lacks_memory(largest * _LAYOUT_OVERHEAD):
        raise MemoryError(
            "One tree has so many features on its paths that preparing it would take about "
            f"{largest * _LAYOUT_OVERHEAD / 1e9:,.1f} GB. Ask for fewer pairs, or train with a "
            "smaller max_depth."
        )
