"""A forest's splits in the order of the walk, with what each needs to know of its ancestors."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skshap_gpu._basics._ragged import spread, starts_of
from skshap_gpu._forest import Flags, Floats, Forest, Indices
from skshap_gpu._layout._keys import Keys
from skshap_gpu._machine._structs import constant, record


@dataclass(frozen=True, eq=False)
class Splits:
    """One entry per split, in pre-order, with the trees sorted by output.

    Split ``s`` has the edges ``2 s`` and ``2 s + 1``, to its first and second child. References
    are relative, so any run of whole trees stands on its own.
    """

    test: NDArray[np.void]
    feature: Indices  # that gets the credit; the test says which is read
    output: Indices  # the first output that the tree feeds, by place among the chosen ones
    level: Indices
    size: Indices  # splits in the subtree
    edge_back: Indices  # 2 s minus the edge that leads here
    n_features: Indices  # distinct, on the path down to and including this split
    earlier_share: Floats
    share: Floats  # (splits, 2)
    is_leaf: Flags  # (splits, 2)
    has_value: Flags  # (splits, 2): a leaf that is not zero
    value: Floats  # (splits, 2, width), less the tree's centre

    def __len__(self) -> int:
        return len(self.feature)

    @property
    def width(self) -> int:
        return int(self.value.shape[2])

    @property
    def depth(self) -> int:
        return int(self.level.max(initial=-1)) + 1

    @cached_property
    def tree_start(self) -> Indices:
        return np.append(np.flatnonzero(self.level == 0), len(self))

    @property
    def n_trees(self) -> int:
        return len(self.tree_start) - 1

    @cached_property
    def tree(self) -> Indices:
        return np.cumsum(self.level == 0) - 1

    def per_tree(self, values: NDArray[Any], reduce: np.ufunc = np.add) -> NDArray[Any]:
        return reduce.reduceat(values, self.tree_start[:-1])

    def trees(self, run: range) -> Splits:
        rows = slice(self.tree_start[run.start], self.tree_start[run.stop])
        return Splits(*(getattr(self, field.name)[rows] for field in fields(self)))

    def of_output(self, output: int) -> Splits:
        """As if it were the only one."""
        first, end = self.output[self.tree_start[:-1]].searchsorted([output, output + 1])
        own = self.trees(range(first, end))
        return replace(own, output=np.zeros_like(own.output))

    def scaled(self, n_outputs: int) -> tuple[Splits, Floats]:
        """With leaves of size 1 at most, and the power of two that restores each output."""
        output = self.output[:, None] + np.arange(self.width)
        largest = np.zeros(n_outputs + self.width)
        np.maximum.at(largest, output.ravel(), np.abs(self.value).max(axis=1).ravel())
        scales = np.ldexp(1.0, np.frexp(largest)[1])
        return replace(self, value=self.value / scales[output][:, None, :]), scales

    def without(self, leaves: Flags) -> Splits:
        """With these leaves made zero, and every subtree that is then all zero made a leaf."""
        has_value = self.has_value & ~leaves
        first, values_before = np.arange(len(self)), starts_of(has_value.sum(axis=1))
        is_kept = values_before[first + self.size] > values_before[:-1]
        kept, place = np.flatnonzero(is_kept), starts_of(is_kept)
        rest = Splits(*(getattr(self, field.name)[kept] for field in fields(self)))

        old_arrival = 2 * kept - rest.edge_back
        arrival = 2 * place[old_arrival // 2] + old_arrival % 2
        is_leaf, height = np.ones((len(kept), 2), bool), np.ones(len(kept), np.int64)
        is_leaf.ravel()[arrival[rest.level > 0]] = False
        for splits in reversed(rest.by_level()[1:]):
            np.maximum.at(height, arrival[splits] // 2, height[splits] + 1)
        rest.test["shape"] &= ~np.uint32(_subtree_bits(2**31, np.ones((1, 2), bool))[0])
        rest.test["shape"] |= _subtree_bits(height, is_leaf).astype(np.uint32)
        return replace(
            rest,
            size=place[kept + rest.size] - place[kept],
            edge_back=2 * np.arange(len(kept)) - arrival,
            is_leaf=is_leaf,
            has_value=has_value[kept],
            value=rest.value * has_value[kept, :, None],
        )

    def by_level(self) -> list[Indices]:
        return np.split(np.argsort(self.level), np.cumsum(np.bincount(self.level)))

    def edge_numbers(self, edges: Indices) -> Indices:
        """The numbers by which the engines know these edges."""
        return _edge_numbers(self.level, edges)

    def other_features(self) -> tuple[Indices, Indices]:
        """For each split, the last edge above it on each other feature: (starts, edges)."""
        starts = starts_of(self.n_features - 1)
        edges = np.empty(starts[-1], np.int64)
        for splits in self.by_level()[1:]:
            arrival = 2 * splits - self.edge_back[splits]
            owner, inherited = self.path_to(arrival, starts, edges)
            kept = inherited[self.feature[inherited // 2] != self.feature[splits[owner]]]
            owner, place = spread(self.n_features[splits] - 1)
            edges[starts[splits[owner]] + place] = kept
        return starts, edges

    def path_to(self, ends: Indices, starts: Indices, others: Indices) -> tuple[Indices, Indices]:
        """The last edge on each feature of the paths that end in ``ends``: (path, edge)."""
        owner, place = spread(self.n_features[ends // 2])
        edges = ends[owner]
        above = place < self.n_features[edges // 2] - 1
        edges[above] = others[starts[edges[above] // 2] + place[above]]
        return owner, edges


def order_splits(
    forest: Forest, keys: Keys, outputs: Indices, centres: Floats, width: int
) -> Splits:
    """The splits of the trees that feed ``outputs``, each tree carrying ``width`` of them.

    ``centres`` is subtracted from each tree's leaves. That changes no attribution, and keeps
    float32 from losing the differences between leaves that lie near it.
    """
    levels = list(forest.levels())
    pieces = [
        _order(forest, keys, levels, *piece)
        for piece in _split_outputs(forest, outputs, centres, width)
    ]
    if len(pieces) == 1:
        return pieces[0]
    return Splits(*(np.concatenate([getattr(p, f.name) for p in pieces]) for f in fields(Splits)))


def _split_outputs(
    forest: Forest, outputs: Indices, centres: Floats, width: int
) -> Iterator[tuple[Indices, Indices, Floats]]:
    """Yields trees, the first output that each feeds, and centred values as (nodes, width)."""
    tree_of_node = np.repeat(np.arange(forest.n_trees), np.diff(forest.tree_start))
    if forest.leaf_width == 1:
        place = np.full(forest.n_outputs, -1)
        place[outputs] = np.arange(len(outputs))
        output = place[forest.tree_output]
        trees = np.argsort(output, kind="stable")[np.count_nonzero(output < 0) :]
        yield trees, output[trees], forest.value - centres[tree_of_node]
        return
    for first in range(0, len(outputs), width):
        value = np.zeros((len(forest.left), width))
        for lane, output in enumerate(outputs[first : first + width]):
            column = output - forest.tree_output[tree_of_node]
            nodes = np.flatnonzero((column >= 0) & (column < forest.leaf_width))
            value[nodes, lane] = (
                forest.value[nodes, column[nodes]] - centres[tree_of_node[nodes], column[nodes]]
            )
        yield np.arange(forest.n_trees), np.full(forest.n_trees, first), value


def _order(
    forest: Forest,
    keys: Keys,
    levels: list[Indices],
    trees: Indices,
    output: Indices,
    value: Floats,
) -> Splits:
    size, height = _measure_subtrees(forest, levels, value)
    roots = forest.roots[trees]
    n_splits = int(size[roots].sum())
    node, level, edge_back = np.zeros((3, n_splits), np.int64)

    def children(nodes: Indices) -> Indices:
        both = np.stack([forest.left[nodes], forest.right[nodes]], axis=1)
        return np.where(keys.right_is_first[nodes, None], both[:, ::-1], both)

    by_level: list[Indices] = []
    nodes, at = roots, starts_of(size[roots])[:-1]
    arrival = 2 * at
    while (live := size[nodes] > 0).any():
        nodes, at = nodes[live], at[live]
        node[at], level[at], edge_back[at] = nodes, len(by_level), 2 * at - arrival[live]
        by_level.append(at)
        first, second = children(nodes).T
        nodes, arrival = np.concatenate([first, second]), np.concatenate([2 * at, 2 * at + 1])
        at = np.concatenate([at + 1, at + 1 + size[first]])

    feature, child = forest.player_of[forest.feature[node]], children(node)
    share = np.sort(np.stack(forest.cover_shares(node), axis=1), axis=1)
    is_leaf = size[child] == 0
    earlier = _earlier_edges(feature, level, edge_back)
    earlier_share, n_features = np.ones(n_splits), np.ones(n_splits, np.int64)
    for at in by_level[1:]:
        n_features[at] = n_features[(2 * at - edge_back[at]) // 2] + (earlier[at] < 0)
        again = at[earlier[at] >= 0]
        earlier_share[again] = earlier_share[earlier[again] // 2] * share.ravel()[earlier[again]]

    test = np.zeros(n_splits, record("Test"))
    test["column"], test["low"], test["span"] = keys.column[node], keys.low[node], keys.span[node]
    test["shape"] = (
        _subtree_bits(height[node], is_leaf)
        | forest.is_categorical[node] * constant("kIsCategorical")
        | np.where(earlier < 0, 0, _edge_numbers(level, earlier)) << constant("kEarlierShift")
    )
    return Splits(
        test=test,
        feature=feature,
        output=np.repeat(output, size[roots]),
        level=level,
        size=size[node],
        edge_back=edge_back,
        n_features=n_features,
        earlier_share=earlier_share,
        share=share,
        is_leaf=is_leaf,
        has_value=is_leaf & value.any(axis=1)[child],
        value=np.where(is_leaf[:, :, None], value[child], 0),
    )


def _subtree_bits(height: Indices | int, is_leaf: Flags) -> Indices:
    """The parts of a test's shape that tell what lies below it."""
    leaf_bits = is_leaf @ [constant("kFirstIsLeaf"), constant("kSecondIsLeaf")]
    return np.minimum(height, constant("kMostHeight")) | leaf_bits


def _measure_subtrees(
    forest: Forest, levels: list[Indices], value: Floats
) -> tuple[Indices, Indices]:
    """Each node's splits and height, once subtrees with a single value have become leaves.

    Their value moves up in ``value``. One class's view of a fully grown forest is mostly such
    subtrees, all of them zero.
    """
    size, height = np.zeros((2, len(forest.left)), np.int64)
    for splits in reversed(levels):
        left, right = forest.left[splits], forest.right[splits]
        below = size[left] + size[right]
        matters = (below > 0) | (value[left] != value[right]).any(axis=1)
        value[splits] = value[left]
        size[splits] = (below + 1) * matters
        height[splits] = (np.maximum(height[left], height[right]) + 1) * matters
    return size, height


def _earlier_edges(feature: Indices, level: Indices, edge_back: Indices) -> Indices:
    """For each split, the nearest edge above it on the same feature, or -1."""
    earlier = np.full(len(feature), -1)
    splits = ancestors = np.flatnonzero(level > 0)
    while len(splits):
        edges = 2 * ancestors - edge_back[ancestors]
        ancestors = edges // 2
        found = feature[ancestors] == feature[splits]
        earlier[splits[found]] = edges[found]
        searching = ~found & (level[ancestors] > 0)
        splits, ancestors = splits[searching], ancestors[searching]
    return earlier


def _edge_numbers(level: Indices, edges: Indices) -> Indices:
    return 1 + 2 * level[edges // 2] + edges % 2
