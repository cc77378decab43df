"""Decides whether a background is worth summarizing, or is left to the descent.

The descent needs next to nothing built, but takes each explained row against each background row.
Summaries can take seconds and gigabytes to build, and may then be a hundred times faster or none.
A row's bits depend on the choice, so it goes by the trees and the background alone.
"""

from __future__ import annotations

from skshap_gpu._common import Floats, round_up
from skshap_gpu._layout import _background_walk as background_walk
from skshap_gpu._layout._background import TILE_ROWS
from skshap_gpu._layout._descent import count_steps, descent_work
from skshap_gpu._planning._groundwork import Groundwork
from skshap_gpu._planning._request import Request

_FEATURES_PER_VISIT = 1.5  # at which the descent's warm calls take about twice those of summaries
_DESCENT_SLOWNESS = 3  # a unit of its work takes a CPU this many times as long as one of summaries
_CHEAP_WORK = 3e7  # about a twentieth of a second
# The more that summaries would speed a row up, the more is lost by doing without them. So they have
# this many rows in which to repay their building, for each time that they are as fast.
_ROWS_PER_SPEEDUP = 6


def pattern_words_if_repaid(ground: Groundwork, request: Request) -> Floats | None:
    """Returns the words in a leaf's list of patterns, by the number of features on the leaf's path.
    Returns None if the descent should be used instead."""
    assert request.background is not None
    splits, method, n_rows = ground.splits, ground.tuning.method, len(request.background)
    if request.n_targets or method == "descent" or (method == "auto" and _is_few(ground, n_rows)):
        return None
    most = background_walk.most_words(splits, n_rows)
    if method != "auto" or _is_repaid(ground, n_rows, most):
        return most
    if not _is_repaid(ground, n_rows, 0 * most):
        return None
    # Real rows often share patterns, so that lists are a tenth as long as they could be.
    usual = background_walk.sampled_words(
        splits, ground.columns, ground.presence, request.weighted_background()
    )
    return usual if _is_repaid(ground, n_rows, usual) else None


def _is_few(ground: Groundwork, n_rows: int) -> bool:
    """Summaries take work for each feature of each leaf. The descent visits a share of the splits
    that falls as trees grow, but does so for each row of the background."""
    trees = ground.splits.trees
    n_visits = count_steps(trees["n_splits"]).sum() * round_up(n_rows, TILE_ROWS)
    return bool(trees["total_features"].sum() > _FEATURES_PER_VISIT * n_visits)


def _is_repaid(ground: Groundwork, n_rows: int, words: Floats) -> bool:
    """Finding a deep forest's patches takes longer than the descent's whole first call. So the
    costs are those of a background walk that has the budgets of both kinds of table."""
    splits, columns, tuning = ground.splits, ground.columns, ground.tuning
    n_leaves = splits.leaf_counts.sum(axis=0)
    n_bytes = background_walk.summary_bytes(n_leaves, columns, words)
    if n_bytes > tuning.summary_bytes * tuning.table_share:
        return False
    if splits.depth <= tuning.leaf_table_features:  # so a row's work is the same for any background
        return True
    table_features = ground.leaf_table_features(splits, n_rows, ground.table_bytes)
    # The tables of smaller trees are mostly patches, which are quicker to build and to read.
    costly_features = table_features if ground.has_large_trees else 0
    build_work = background_walk.build_work(n_leaves, columns, n_rows, costly_features)
    row_work = background_walk.row_work(n_leaves, columns, words, table_features)
    # A GPU takes whole tiles of the background, and a CPU only the rows that there are.
    n_tiles = (n_rows + round_up(n_rows, TILE_ROWS)) / 2 / TILE_ROWS
    by_descent = _DESCENT_SLOWNESS * n_tiles * descent_work(splits, columns).sum() / tuning.n_passes
    if (saved := by_descent - row_work) <= 0:
        return False
    n_explained = _ROWS_PER_SPEEDUP * saved / max(1, row_work)
    return bool(build_work < max(_CHEAP_WORK / tuning.n_passes, n_explained * saved))
