"""Lays out the path-dependent walk of csrc/methods/path_walk."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import scipy
from numpy.typing import NDArray

from skshap_gpu._common import Indices, round_up, spread, starts_of
from skshap_gpu._layout._columns import Columns
from skshap_gpu._layout._program import Presence, Walk, WalkKernel, WalkMethod
from skshap_gpu._layout._slots import PairChoice, assign_slots, chunk_trees, find_pairs
from skshap_gpu._layout._splits import MOST_SHALLOW_DEPTH, MOST_WIDTH, Splits
from skshap_gpu._machine._native import constant_list, host_module, record
from skshap_gpu._machine._resources import preparing_threads

# The quadrature points per pass that are compiled for each width.
_POINTS_BY_WIDTH = {1: constant_list("NARROW_POINTS"), MOST_WIDTH: constant_list("WIDE_POINTS")}
_SHALLOW_SPLIT_COST = 25


@dataclass(frozen=True, eq=False, kw_only=True)
class PathWalk(WalkMethod):
    """The method that gives path-dependent values of any tree, by quadrature along each path."""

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
        """Returns the rows per thread, the tree levels in registers, and the warps to keep on a
        multiprocessor.

        More rows share more of a split's overhead, and more levels leave fewer splits to the
        stack, but both take registers, and so warps with which to hide latency. A deep tree waits
        on its stack instead, so it gains from fewer warps that each have more shared memory.
        """
        if self.width > 1:
            return 1, 2, 12
        if self.has_pairs:
            return 2, 2, 12
        if self.n_points <= 3:
            return 4, 3, 12
        if self.walk.depth > MOST_SHALLOW_DEPTH:
            return 2, 4, 12 if self.n_points == 4 else 8
        return {4: (2, 4, 16), 6: (2, 3, 14)}.get(self.n_points, (2, 3, 12))


def path_walk_work(splits: Splits, columns: Columns, presence: Presence) -> float:
    """Returns the rough work for one row, in the splits of a shallow tree."""
    if not len(splits):
        return 0
    n_features = splits.trees["total_features"].sum() / len(splits)
    n_partners = (n_features - 1) * isinstance(columns.pairs, str)
    return min(_costs(splits, presence).values()) / _SHALLOW_SPLIT_COST * (1 + 0.7 * n_partners)


def _points_needed(splits: Splits, presence: Presence) -> Indices:
    """Returns the number of quadrature points that each tree needs.

    n points are exact up to degree 2n - 1, and a path with d features has a degree below d.
    """
    if presence is not None:
        assert presence == 0.5  # where the one-point rule takes the integrand
        return np.ones(splits.n_trees, np.int64)
    return (splits.trees["most_features"].astype(np.int64) + 1) // 2


def _costs(splits: Splits, presence: Presence) -> dict[int, float]:
    needed, sizes = _points_needed(splits, presence), np.diff(splits.starts)
    choices = _POINTS_BY_WIDTH[splits.width] if presence is None else (1,)
    return {
        points: float(-(-needed // points) @ sizes)
        * (10 + 2 * splits.width + points * (2 + 2.5 * splits.width))
        for points in choices
    }


@cache
def quadrature_rule(size: int) -> NDArray[Any]:
    roots, weights = scipy.special.roots_legendre(size)
    rule = np.zeros(size, record("Point"))
    rule["t"], rule["weight"], rule["stray_pull"] = (1 + roots) / 2, weights / 2, -2 / (1 - roots)
    return rule


def _frame_floats(points: int, width: int) -> int:
    return 1 + points + width * points


def lay_out_path_walk(
    all_splits: Splits, trees: range, columns: Columns, presence: Presence
) -> PathWalk:
    splits, starts = all_splits.take(trees), all_splits.starts
    records = all_splits.path_walk_records[starts[trees.start] : starts[trees.stop]]
    keys, costs = splits.keys, _costs(splits, presence)
    points = min(costs, key=costs.__getitem__)
    n_passes = -(-_points_needed(splits, presence) // points)

    pairs, n_partners = find_pairs(splits, columns)
    list_lengths = n_partners + splits.trees["n_splits"]  # each split's list has an end mark
    first_partners, work = starts_of(list_lengths), n_passes * list_lengths.astype(np.float64)
    first_trees = chunk_trees(splits, work, pairs.shape[1])
    partners = chunk_pairs = None
    if pairs.size:
        partners = np.empty(first_partners[-1], record("Partner"))
        choice = PairChoice.of(keys, columns).on_host()
        chunk_pairs = host_module().write_partners(
            splits.trees,
            choice,
            len(keys.columns),
            first_trees,
            first_partners,
            partners,
            preparing_threads(),
        )
    chunks, sums = assign_slots(splits, first_trees, starts_of(n_passes), chunk_pairs)

    tree, nth_pass = spread(n_passes)
    rule_sizes, rule = np.unique(n_passes * points, return_inverse=True)
    passes = np.zeros(len(tree), record("Pass"))
    passes["first_split"], passes["end_split"] = splits.starts[[tree, tree + 1]]
    passes["first_partner"], passes["end_partner"] = first_partners[[tree, tree + 1]]
    passes["first_point"] = starts_of(rule_sizes)[rule[tree]] + nth_pass * points

    return PathWalk(
        walk=Walk(
            chunks=chunks,
            sets=keys.sets,
            key_shift=keys.encoding.key_shift,
            depth=splits.depth,
            scratch_size=splits.depth * _frame_floats(points, splits.width),
        ),
        passes=passes,
        splits=records,
        points=np.concatenate([quadrature_rule(size) for size in rule_sizes.tolist()]),
        partners=partners,
        n_points=points,
        width=splits.width,
        sums=sums,
        work=work.sum() * splits.width * (points + 3) / 6,
    )
