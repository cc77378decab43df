"""Lays out the path-dependent walk of csrc/walk.h."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import roots_legendre

from skshap_gpu._columns import Columns
from skshap_gpu._forest import Indices
from skshap_gpu._layout._keys import Keys
from skshap_gpu._layout._program import Program, scale_leaves, shared_fields
from skshap_gpu._layout._ragged import spread, starts_of
from skshap_gpu._layout._records import PARTNER, PASS, POINT, split_record
from skshap_gpu._layout._slots import Slots
from skshap_gpu._layout._splits import Splits

# The quadrature points per pass that are compiled for each width. cpu_driver.h lists the same.
POINTS_BY_WIDTH = {1: (1, 2, 3, 4, 6, 8), 4: (2, 4)}


def walk_cost(splits: Splits, banzhaf: bool) -> float:
    """Instructions per row, roughly; good for comparing two layouts of one forest."""
    return min(_costs(splits, banzhaf).values())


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


def lay_out_path_walk(splits: Splits, keys: Keys, columns: Columns, banzhaf: bool) -> Program:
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
    passes = np.zeros(len(tree), PASS)
    bounds = splits.tree_start[[tree, tree + 1]]
    passes["first_split"], passes["end_split"] = bounds
    passes["first_partner"], passes["end_partner"] = starts_of(n_partners + 1)[bounds]
    passes["first_point"] = starts_of(rule_sizes)[rule[tree]] + nth_pass * points

    values, scales = scale_leaves(splits, columns.n_outputs)
    records = np.zeros(len(splits), split_record(splits.width))
    records["test"] = splits.test
    records["share"], records["earlier_share"] = splits.share[:, 0], splits.earlier_share
    records["first"], records["second"] = values[:, 0], values[:, 1]

    arrays, numbers = shared_fields(splits, keys, slots, slots.chunks(starts_of(n_passes)))
    arrays |= {
        "passes": passes,
        "splits": records,
        "points": np.concatenate([_quadrature_rule(size) for size in rule_sizes]),
    }
    if len(owner):
        arrays["partners"] = _partner_records(splits, n_partners, edge, slots.of_pair)
    frame_size = 1 + points + splits.width * points
    numbers |= {"n_points": points, "scratch_size": splits.depth * frame_size}
    return Program(arrays, numbers, slots, scales, work.sum() * splits.width * (points + 3) / 6)


def _quadrature_rule(size: int) -> NDArray[Any]:
    roots, weights = roots_legendre(size)
    rule = np.zeros(size, POINT)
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
    records = np.zeros(starts[-1], PARTNER)
    records["slot"][at], records["edge"][at] = slot, splits.edge_numbers(edge)
    records["share"][at] = splits.earlier_share[edge // 2] * splits.share.ravel()[edge]
    return records
