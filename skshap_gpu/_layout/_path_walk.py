"""Lays out the path-dependent walk of csrc/methods/path_walk."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import roots_legendre

from skshap_gpu._basics._ragged import round_up, spread, starts_of
from skshap_gpu._forest import Indices
from skshap_gpu._layout._columns import Columns
from skshap_gpu._layout._keys import Keys
from skshap_gpu._layout._method import Walk, WalkKernel, WalkMethod
from skshap_gpu._layout._slots import Slots
from skshap_gpu._layout._splits import Splits
from skshap_gpu._machine._structs import record

# The quadrature points per pass that are compiled for each width. The CPU driver lists them.
POINTS_BY_WIDTH = {1: (1, 2, 3, 4, 6, 8), 4: (2, 4)}
_SHALLOW_SPLIT_COST = 25


@dataclass(frozen=True, eq=False, kw_only=True)
class PathWalk(WalkMethod):
    name = "path_walk"

    passes: NDArray[Any]
    splits: NDArray[Any]
    points: NDArray[Any]
    partners: NDArray[Any] | None
    n_points: int
    width: int

    @property
    def has_pairs(self) -> bool:
        return self.partners is not None

    def kernel(self) -> WalkKernel:
        points, pairs = self.n_points, self.has_pairs
        rows_per_thread, inline_height, n_warps = self._register_plan()
        per_point = 4 * (points if points <= 2 else round_up(points, 4))
        partner_bytes = per_point + 8 if points <= 2 else per_point + 16
        return WalkKernel(
            macros=(("POINTS", points), ("WIDTH", self.width), ("PAIRS", pairs)),
            rows_per_thread=rows_per_thread,
            inline_height=inline_height,
            n_warps=n_warps,
            step_bytes=round_up(self.splits.itemsize + 2 * per_point, 16) + partner_bytes * pairs,
            n_edges=2 * self.walk.depth - 1,
            frame_floats=_frame_floats(points, self.width),
            keeps_frames_near=pairs,
        )

    def _register_plan(self) -> tuple[int, int, int]:
        """Rows per thread, tree levels in registers, and the warps to keep on a multiprocessor.

        More rows share more of a split's overhead, and more levels leave fewer splits to the
        stack, but both take registers, and so warps with which to hide latency.
        """
        if self.width > 1:
            return 1, 2, 12
        if self.has_pairs:
            return 2, 2, 12
        if self.n_points <= 3:
            return 4, 3, 12
        return (2, 4, 16) if self.n_points == 4 else (2, 3, 14)


def path_walk_work(splits: Splits, columns: Columns, banzhaf: bool) -> float:
    """For one row, roughly, in the splits of a shallow tree."""
    if not len(splits):
        return 0
    n_partners = (splits.n_features.mean() - 1) * isinstance(columns.pairs, str)
    return min(_costs(splits, banzhaf).values()) / _SHALLOW_SPLIT_COST * (1 + 0.7 * n_partners)


def _points_needed(splits: Splits, banzhaf: bool) -> Indices:
    """By tree. n points integrate degree 2n - 1, and d features make a degree below d."""
    if banzhaf:  # the integrand at t = 1/2, which is the one-point rule
        return np.ones(splits.n_trees, np.int64)
    return (splits.per_tree(splits.n_features, np.maximum) + 1) // 2


def _costs(splits: Splits, banzhaf: bool) -> dict[int, float]:
    needed, sizes = _points_needed(splits, banzhaf), np.diff(splits.tree_start)
    choices = (1,) if banzhaf else POINTS_BY_WIDTH[splits.width]
    return {
        points: float(-(-needed // points) @ sizes)
        * (10 + 2 * splits.width + points * (2 + 2.5 * splits.width))
        for points in choices
    }


def lay_out_path_walk(splits: Splits, keys: Keys, columns: Columns, banzhaf: bool) -> PathWalk:
    costs = _costs(splits, banzhaf)
    points = min(costs, key=costs.__getitem__)
    n_passes = -(-_points_needed(splits, banzhaf) // points)

    owner, edge = _wanted_partners(splits, columns)
    n_partners = np.bincount(owner, minlength=len(splits))
    work = n_passes * splits.per_tree(1.0 + n_partners)
    pair_features = np.stack([splits.feature[owner], splits.feature[edge // 2]])
    slots = Slots(splits, keys, work, splits.tree[owner], pair_features)

    tree, nth_pass = spread(n_passes)
    rule_sizes, rule = np.unique(n_passes * points, return_inverse=True)
    passes = np.zeros(len(tree), record("Pass"))
    bounds = splits.tree_start[[tree, tree + 1]]
    passes["first_split"], passes["end_split"] = bounds
    passes["first_partner"], passes["end_partner"] = starts_of(n_partners + 1)[bounds]
    passes["first_point"] = starts_of(rule_sizes)[rule[tree]] + nth_pass * points

    records = np.zeros(len(splits), record("Split", splits.width))
    records["test"] = splits.test
    records["share"], records["earlier_share"] = splits.share[:, 0], splits.earlier_share
    records["first"], records["second"] = splits.value[:, 0], splits.value[:, 1]

    return PathWalk(
        walk=Walk(
            chunks=slots.chunks(starts_of(n_passes)),
            sets=keys.sets,
            key_shift=keys.encoding.key_shift,
            depth=splits.depth,
            scratch_size=splits.depth * _frame_floats(points, splits.width),
        ),
        passes=passes,
        splits=records,
        points=np.concatenate([_quadrature_rule(size) for size in rule_sizes]),
        partners=_partner_records(splits, n_partners, edge, slots.of_pair) if len(owner) else None,
        n_points=points,
        width=splits.width,
        sums=slots.sums,
        work=work.sum() * splits.width * (points + 3) / 6,
    )


def _frame_floats(points: int, width: int) -> int:
    return 1 + points + width * points


def _quadrature_rule(size: int) -> NDArray[Any]:
    roots, weights = roots_legendre(size)
    rule = np.zeros(size, record("Point"))
    rule["t"], rule["weight"], rule["stray_pull"] = (1 + roots) / 2, weights / 2, -2 / (1 - roots)
    return rule


def _wanted_partners(splits: Splits, columns: Columns) -> tuple[Indices, Indices]:
    """Each split, and the last edge above it on each feature that it forms a wanted pair with."""
    if not columns.has_pairs:
        return np.zeros(0, np.int64), np.zeros(0, np.int64)
    starts, edge = splits.other_features()
    owner = spread(np.diff(starts))[0]
    wanted = columns.wants(splits.feature[owner], splits.feature[edge // 2])
    return owner[wanted], edge[wanted]


def _partner_records(splits: Splits, counts: Indices, edge: Indices, slot: Indices) -> NDArray[Any]:
    # A split credits its pairs once its children are done, so the lists lie in post-order.
    post_order = np.arange(len(splits)) + splits.size - 1 - splits.level
    lengths = np.empty_like(counts)
    lengths[post_order] = counts + 1
    starts = starts_of(lengths)
    owner, place = spread(counts)
    at = starts[post_order[owner]] + place
    records = np.zeros(starts[-1], record("Partner"))
    records["slot"][at], records["edge"][at] = slot, splits.edge_numbers(edge)
    records["share"][at] = splits.earlier_share[edge // 2] * splits.share.ravel()[edge]
    return records
