"""Lays out the leaf walk of csrc/methods/leaf_walk."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skshap_gpu._common import Floats, Indices, starts_of
from skshap_gpu._layout._path_walk import quadrature_rule
from skshap_gpu._layout._program import Presence, Walk, WalkKernel, WalkMethod
from skshap_gpu._layout._slots import assign_slots, chunk_trees
from skshap_gpu._layout._splits import Splits
from skshap_gpu._machine._native import constant, host_module, record
from skshap_gpu._machine._resources import preparing_threads

_POINTS, _PASSES = constant("kLeafPoints"), constant("kLeafPasses")
_MOST_FEATURES = min(2 * _POINTS * _PASSES, constant("kWindow"))  # on a path
# The work of a split, of a feature on a leaf's path, and of each point for that feature.
_FORK_WORK, _FEATURE_WORK, _POINT_WORK = 0.4, 0.15, 0.05


@dataclass(frozen=True, eq=False, kw_only=True)
class LeafWalk(WalkMethod):
    """The method that gives path-dependent values leaf by leaf, for trees that are mostly zero."""

    name = "leaf_walk"

    forks: NDArray[Any]
    leaves: NDArray[Any]
    features: NDArray[Any]
    rules: NDArray[Any]

    @property
    def n_leaves(self) -> int:
        return len(self.leaves)

    @property
    def n_features(self) -> int:
        return len(self.features)

    def kernel(self) -> WalkKernel:
        return WalkKernel(
            rows_per_thread=4,
            inline_height=1,
            n_warps=12,
            step_bytes=self.forks.itemsize + 2 * 4 * _POINTS + 16,
            n_edges=2 * self.walk.depth + 1,
            adds_more_than_it_reads=True,
        )


def fits_leaf_walk(splits: Splits) -> bool:
    """Returns whether the walk's small records can describe these trees."""
    feature = record("LeafFeature")
    return bool(
        splits.trees["most_features"].max() <= _MOST_FEATURES
        and 2 * splits.depth <= np.iinfo(feature["edge"]).max
        and len(splits.keys.columns) <= np.iinfo(feature["slot"]).max
        and 2 * _PASSES * splits.trees["total_features"].sum() < 2**32
    )


def leaf_walk_work(splits: Splits, presence: Presence) -> Floats:
    """Returns each tree's work for one row, in the splits of a path walk."""
    n_points = _points_by_size(splits, presence)
    by_feature = (_FEATURE_WORK * (n_points > 0) + _POINT_WORK * n_points).sum(axis=1)
    by_leaf = by_feature * np.arange(len(by_feature))
    return _FORK_WORK * splits.trees["n_splits"] + splits.leaf_counts @ by_leaf


def leaf_walk_bytes(splits: Splits, presence: Presence) -> int:
    n_leaves, n_features = (int(by_tree.sum()) for by_tree in _count_records(splits, presence))
    counts = {"Fork": len(splits), "WeighedLeaf": n_leaves, "LeafFeature": n_features}
    return sum(count * record(name).itemsize for name, count in counts.items())


def lay_out_leaf_walk(splits: Splits, presence: Presence) -> LeafWalk:
    first_leaves, first_features = map(starts_of, _count_records(splits, presence))
    forks, rules = np.empty(len(splits), record("Fork")), _rules(presence)
    leaves = np.empty(first_leaves[-1], record("WeighedLeaf"))
    features = np.empty(first_features[-1], record("LeafFeature"))
    starts = splits.starts, first_leaves, first_features
    host_module().weigh_leaves(
        splits.trees, rules, *starts, forks, leaves, features, preparing_threads()
    )
    work = leaf_walk_work(splits, presence)
    chunks, sums = assign_slots(splits, chunk_trees(splits, work, 0), splits.starts, None)
    return LeafWalk(
        walk=Walk(
            chunks=chunks,
            sets=splits.keys.sets,
            key_shift=splits.keys.encoding.key_shift,
            depth=splits.depth,
            scratch_size=0,
        ),
        forks=forks,
        leaves=leaves,
        features=features,
        rules=rules,
        sums=sums,
        work=float(work.sum()),
    )


def _count_records(splits: Splits, presence: Presence) -> tuple[Indices, Indices]:
    """Returns each tree's records of leaves, and of their features."""
    n_passes = np.count_nonzero(_points_by_size(splits, presence), axis=1)
    return splits.leaf_counts @ n_passes, splits.leaf_counts @ (n_passes * np.arange(len(n_passes)))


def _points_by_size(splits: Splits, presence: Presence) -> NDArray[np.uint32]:
    """Returns the points in each pass, as (features on a path, passes)."""
    return _points_by_pass(presence)[: splits.leaf_counts.shape[1]]


@cache
def _points_by_pass(presence: Presence) -> NDArray[np.uint32]:
    """The planner needs only these counts, and the points themselves take SciPy's slow import."""
    counts = np.zeros((_MOST_FEATURES + 1, _PASSES), np.uint32)
    for n_features in range(1, len(counts)):
        n_points = (n_features + 1) // 2 if presence is None else 1
        n_passes = -(-n_points // _POINTS)
        counts[n_features, :n_passes] = n_points // n_passes
        counts[n_features, : n_points % n_passes] += 1
    return counts


@cache
def _rules(presence: Presence) -> NDArray[Any]:
    """Returns the rule of each pass, as (features on a path, passes)."""
    counts = _points_by_pass(presence)
    rules = np.zeros(counts.shape, record("LeafRule"))
    rules["n_points"] = counts
    rules["t"] = 1  # so that the points that are not used divide by one
    for by_pass, sizes in zip(rules[1:], counts[1:], strict=True):
        passes = np.split(quadrature_rule(int(sizes.sum())), sizes.cumsum()[:-1])
        for rule, points in zip(by_pass, passes, strict=True):
            for name in ("t", "weight", "stray_pull"):
                rule[name][: len(points)] = points[name]
    return rules
