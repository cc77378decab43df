"""Turns the attributes of ONNX's tree operators into plain trees.

In ONNX, several splits may lead to one node, and a split may test a number for equality.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from skshap_gpu._common import Flags, Floats, Indices, spread, starts_of
from skshap_gpu._forest._trees import LEAF
from skshap_gpu._inputs._ranks import value_of_each_rank
from skshap_gpu._models._readers._library import RefusedModelError, require
from skshap_gpu._models._readers._nodes import Nodes
from skshap_gpu._models._readers._onnx_graph import (
    CLASSIFIER,
    MOST_COLUMNS,
    Graph,
    attribute,
    first_attribute,
)

# The kinds of node, in the order in which TreeEnsemble numbers them.
_MODES = (*(f"BRANCH_{test}" for test in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ", "MEMBER")), "LEAF")
_AT_MOST, _LESS, _AT_LEAST, _GREATER, _EQUAL, _UNEQUAL, _MEMBER, _LEAF = range(len(_MODES))
# onnxruntime loads a tree by recursion, and a far deeper tree overflows its stack.
_MOST_DEPTH = 4096
_LARGEST_IN_SMALL_SET = 30
# A small file may describe huge trees, by sharing nodes or by leaving out weights that are zero. So
# the trees may outgrow the file by this factor, or up to this many numbers, and no more.
_MOST_GROWTH, _ALWAYS_ALLOWED = 64, 2**22

TestedValues = dict[int, tuple[float, ...]]


@dataclass(frozen=True, kw_only=True)
class StoredTrees:
    """The nodes of any of the three operators. A node is known by its position in these arrays."""

    roots: Indices
    mode: Indices
    feature: Indices
    split: Floats
    if_true: Indices
    if_false: Indices
    missing_is_true: Flags
    # The set of node member_node[i] has the numbers from member_range[i, 0] to member_range[i, 1].
    member_node: Indices
    member_range: Floats
    # Leaf weight_node[i] adds weight[i] to the score weight_score[i].
    weight_node: Indices
    weight_score: Indices
    weight: Floats


@dataclass(frozen=True)
class Unfolded:
    """Trees in which every node has one parent. The children count from their own tree's root."""

    stored: StoredTrees
    source: Indices  # for each node, the stored node of which it is a copy
    tree: Indices
    if_true: Indices  # the child for a false test is the node after this one


def stored_trees(graph: Graph) -> StoredTrees:
    node = graph.trees
    trees = _from_leaf_lists(node) if node.op_type == "TreeEnsemble" else _from_node_ids(node)
    is_split = trees.mode != _LEAF
    width = graph.rows.width or MOST_COLUMNS
    require(_are_below(trees.feature[is_split], width), "splits on columns that exist")
    require(_are_below(trees.weight_score, graph.n_scores), "weights for outputs that exist")
    require(np.isfinite(trees.weight).all(), "finite weights")
    on_leaf = ~is_split[trees.weight_node]  # onnxruntime ignores any other weight
    names = ("weight_node", "weight_score", "weight")
    return replace(trees, **{name: getattr(trees, name)[on_leaf] for name in names})


def check_growth(size: int, stored: StoredTrees, cause: str) -> None:
    if size > max(_ALWAYS_ALLOWED, _MOST_GROWTH * (len(stored.mode) + len(stored.weight))):
        raise RefusedModelError(
            f"This ONNX model {cause} that its trees, written out, would be over {_MOST_GROWTH} "
            "times as large as the file. If it is not damaged, pass the model that it was "
            "converted from."
        )


def _are_below(values: Indices, limit: int) -> bool:
    return bool(((values >= 0) & (values < limit)).all())


def _integers(node: Any, name: str, count: int | None = None) -> Indices:
    found = np.asarray(attribute(node, name, np.empty(0, np.int64)))
    is_whole = found.ndim == 1 and found.dtype.kind in "iu" and count in (None, len(found))
    require(is_whole, f"all the entries of {name}")
    return found.astype(np.int64)


def _floats(node: Any, name: str, count: int) -> Floats:
    found = first_attribute(node, name, f"{name}_as_tensor")
    require(found.dtype.kind == "f" and len(found) == count, f"all the entries of {name}")
    return found.astype(np.float64)


def _missing_is_true(node: Any, count: int) -> Flags:
    stated = _integers(node, "nodes_missing_value_tracks_true")
    require(len(stated) in (0, count), "a rule for missing values at every node")
    return stated != 0 if len(stated) else np.zeros(count, bool)


def _from_node_ids(node: Any) -> StoredTrees:
    """Reads the two older operators, which know a node by its tree's id and its own."""
    numbers = {name: number for number, name in enumerate(_MODES) if number != _MEMBER}
    mode = np.array([numbers[name] for name in attribute(node, "nodes_modes", ())], np.int64)
    require(count := len(mode), "at least one tree")
    tree_id, node_id = (_integers(node, f"nodes_{name}ids", count) for name in ("tree", "node"))

    def keys(trees: Indices, nodes: Indices) -> Indices:
        require(_are_below(trees, 2**31) and _are_below(nodes, 2**31), "ids of a usual size")
        return trees << 31 | nodes

    known, places = np.unique(keys(tree_id, node_id), return_index=True)
    require(len(known) == count, "each node to be listed once")

    def find(trees: Indices, nodes: Indices) -> Indices:
        found = known.searchsorted(wanted := keys(trees, nodes)).clip(max=count - 1)
        require((known[found] == wanted).all(), "the ids of nodes that exist")
        return places[found]

    def children(side: str) -> Indices:
        stated = _integers(node, f"nodes_{side}nodeids", count)
        return find(tree_id, np.where(mode == _LEAF, node_id, stated))

    # As in onnxruntime, the root is the first node that a tree lists.
    roots = np.flatnonzero(np.diff(tree_id, prepend=-1))
    require(len(roots) == len(np.unique(tree_id)), "each tree's nodes to be listed together")
    prefix = "class" if node.op_type == CLASSIFIER else "target"
    n_weights = len(weight_score := _integers(node, f"{prefix}_ids"))
    weighted = (_integers(node, f"{prefix}_{name}ids", n_weights) for name in ("tree", "node"))
    trees = StoredTrees(
        roots=roots,
        mode=mode,
        feature=_integers(node, "nodes_featureids", count),
        split=_floats(node, "nodes_values", count),
        if_true=children("true"),
        if_false=children("false"),
        missing_is_true=_missing_is_true(node, count),
        member_node=np.empty(0, np.int64),
        member_range=np.empty((0, 2)),
        weight_node=find(*weighted),
        weight_score=weight_score,
        weight=_floats(node, f"{prefix}_weights", n_weights),
    )
    is_child = np.isin(roots, [trees.if_true[mode != _LEAF], trees.if_false[mode != _LEAF]])
    require(not is_child.any(), "each tree to start with its root, and to have no cycle")
    return trees


def _from_leaf_lists(node: Any) -> StoredTrees:
    """Reads TreeEnsemble, which lists its leaves apart from its splits."""
    n_splits = len(mode := _integers(node, "nodes_modes"))
    n_leaves = len(weight_score := _integers(node, "leaf_targetids"))
    roots = _integers(node, "tree_roots")
    require(_are_below(mode, _LEAF), "known modes of nodes")
    require(len(roots) and _are_below(roots, n_splits), "roots that exist")

    def with_leaves(of_splits: NDArray[Any]) -> NDArray[Any]:
        return np.pad(of_splits, (0, n_leaves))

    def children(side: str) -> Indices:
        stated = _integers(node, f"nodes_{side}nodeids", n_splits)
        is_leaf = _integers(node, f"nodes_{side}leafs", n_splits) != 0
        exist = _are_below(stated[is_leaf], n_leaves) and _are_below(stated[~is_leaf], n_splits)
        require(exist, "the ids of nodes that exist")
        return with_leaves(stated + n_splits * is_leaf)

    # Each set of values ends with a NaN.
    listed, owners = first_attribute(node, "membership_values"), np.flatnonzero(mode == _MEMBER)
    is_end = np.isnan(listed)
    n_sets = is_end.sum() + (len(listed) > 0 and not is_end[-1])
    require(n_sets == len(owners), "a set of values for each test of membership")
    member_node = owners[is_end.cumsum()[~is_end]]
    return StoredTrees(
        roots=roots,
        mode=np.append(mode, np.full(n_leaves, _LEAF)),
        feature=with_leaves(_integers(node, "nodes_featureids", n_splits)),
        split=with_leaves(_floats(node, "nodes_splits", n_splits)),
        if_true=children("true"),
        if_false=children("false"),
        missing_is_true=with_leaves(_missing_is_true(node, n_splits)),
        member_node=member_node,
        member_range=_member_ranges(member_node, listed[~is_end].astype(np.float64)),
        weight_node=n_splits + np.arange(n_leaves),
        weight_score=weight_score,
        weight=_floats(node, "leaf_weights", n_leaves),
    )


def _member_ranges(nodes: Indices, values: Floats) -> Floats:
    """Returns the lowest and the highest number that each member of a set stands for.

    onnxruntime keeps a set of small numbers as equality tests. In any other set, it looks up a
    number's integer part.
    """
    is_looked_up = np.isin(nodes, nodes[(values < 0) | (values > _LARGEST_IN_SMALL_SET)])
    is_looked_up &= (values % 1 == 0) & (np.abs(values) < 2**31)
    low = np.where(is_looked_up & (values <= 0), np.nextafter(values - 1, np.inf), values)
    high = np.where(is_looked_up & (values >= 0), np.nextafter(values + 1, -np.inf), values)
    return np.column_stack([low, high])


# ---- From stored nodes to trees ----


def unfold(stored: StoredTrees) -> Unfolded:
    """Returns the trees with a copy of a shared node for each way to that node."""
    splits = np.flatnonzero(stored.mode != _LEAF)
    edges = np.tile(splits, 2), np.append(stored.if_true[splits], stored.if_false[splits])
    has_cycle = _components(edges, len(stored.mode), "strong")[0] < len(stored.mode)
    require(not has_cycle and (edges[0] != edges[1]).all(), "trees that have no cycle")
    stored, height = _with_chains_as_sets(_in_two_modes(stored))

    nodes, tree = stored.roots, np.arange(len(stored.roots))
    depth, levels, count = np.zeros(len(nodes), np.int64), [], 0
    while len(nodes):
        check_growth(count := count + len(nodes), stored, "shares so many nodes")
        is_split = stored.mode[nodes] != _LEAF
        levels.append((nodes, tree, np.where(is_split, count + 2 * is_split.cumsum() - 2, LEAF)))
        splits = nodes[is_split]
        depth, tree = (depth[is_split] + height[splits]).repeat(2), tree[is_split].repeat(2)
        nodes = np.column_stack([stored.if_true[splits], stored.if_false[splits]]).ravel()
        if depth.max(initial=0) > _MOST_DEPTH:
            raise RefusedModelError(
                f"This ONNX model has a tree more than {_MOST_DEPTH:,} splits deep. Pass the model "
                "that it was converted from."
            )
    source, tree, child = map(np.concatenate, zip(*levels, strict=True))
    order, in_tree = np.argsort(tree, kind="stable"), np.empty(count, np.int64)
    in_tree[order] = spread(np.bincount(tree))[1]
    if_true = np.where(child == LEAF, LEAF, in_tree[child])
    return Unfolded(stored, source[order], tree[order], if_true[order])


def _components(edges: tuple[Indices, Indices], count: int, kind: str) -> tuple[int, Indices]:
    from scipy.sparse.csgraph import connected_components

    ends = tuple(end.astype(np.int32) for end in edges)
    graph = sparse.csr_array((np.ones(len(edges[0])), ends), shape=(count, count))
    return connected_components(graph, connection=kind)


def _in_two_modes(stored: StoredTrees) -> StoredTrees:
    """Returns the same trees with only tests of "at most" and of membership."""
    mode, split = stored.mode, stored.split
    is_equality, is_ordering = np.isin(mode, (_EQUAL, _UNEQUAL)), mode <= _GREATER
    is_strict, is_opposite = np.isin(mode, (_LESS, _AT_LEAST)), np.isin(mode, (_AT_LEAST, _GREATER))
    # No number is below -inf, and none passes a test against NaN. Such a split becomes its
    # opposite, which every number passes.
    is_never = is_ordering & (np.isnan(split) | (is_strict & (split == -np.inf)))
    is_opposite = (is_opposite & ~np.isnan(split)) ^ is_never | (mode == _UNEQUAL)
    has_member = np.flatnonzero(is_equality & ~np.isnan(split))
    return replace(
        stored,
        mode=np.select([is_ordering, is_equality], [_AT_MOST, _MEMBER], mode),
        split=np.select([is_never, is_strict], [np.inf, np.nextafter(split, -np.inf)], split),
        if_true=np.where(is_opposite, stored.if_false, stored.if_true),
        if_false=np.where(is_opposite, stored.if_true, stored.if_false),
        # NaN is unequal to everything, whatever the rule for missing values says.
        missing_is_true=(stored.missing_is_true | (mode == _UNEQUAL)) ^ is_opposite,
        member_node=np.append(stored.member_node, has_member),
        member_range=np.vstack([stored.member_range, split[has_member, None].repeat(2, axis=1)]),
    )


def _with_chains_as_sets(stored: StoredTrees) -> tuple[StoredTrees, Indices]:
    """Joins each chain of equality tests that lead to one node into a single test of a set.

    That is how converters write a split on categories. Also returns each node's length of chain.
    """
    count, is_set, is_split = len(stored.mode), stored.mode == _MEMBER, stored.mode != _LEAF
    reached = np.concatenate([stored.roots, stored.if_true[is_split], stored.if_false[is_split]])
    upper = np.flatnonzero(is_set)
    lower = stored.if_false[upper]
    goes_on = (
        is_set[lower]
        & (np.bincount(reached, minlength=count)[lower] == 1)
        & (stored.feature[upper] == stored.feature[lower])
        & (stored.if_true[upper] == stored.if_true[lower])
    )
    upper, lower = upper[goes_on], lower[goes_on]
    n_chains, chain = _components((upper, lower), count, "weak")
    first, last = np.empty((2, n_chains), np.int64)
    for end, inner in ((first, lower), (last, upper)):
        outer = np.delete(np.arange(count), inner)
        end[chain[outer]] = outer
    joined = replace(
        stored,
        if_false=stored.if_false[last[chain]],
        missing_is_true=np.bincount(chain, stored.missing_is_true)[chain] > 0,
        member_node=first[chain[stored.member_node]],
    )
    return joined, np.bincount(chain)[chain]


def as_nodes(trees: Unfolded, value: Floats, in_float32: bool) -> tuple[Nodes, TestedValues]:
    """Returns the nodes, and the tested values of the columns that the nodes read as ranks."""
    stored, source = trees.stored, trees.source
    threshold, members, tested = _on_ranks(stored, in_float32)
    check_growth(int(np.diff(members.indptr)[source].sum()), stored, "shares so many nodes")
    members = members[source].tocoo()
    nodes = Nodes(
        tree_sizes=np.bincount(trees.tree),
        left=trees.if_true,
        right=trees.if_true + 1,
        feature=stored.feature[source],
        threshold=threshold[source],
        missing_left=stored.missing_is_true[source],
        cover=np.ones(len(source)),
        value=value,
        value_columns=range(value.shape[1]),
        is_categorical=stored.mode[source] == _MEMBER,
        member_node=members.row.astype(np.int64),
        member_code=members.col.astype(np.int64),
    )
    return nodes, tested


def _on_ranks(stored: StoredTrees, in_float32: bool) -> tuple[Floats, Any, TestedValues]:
    """Returns the thresholds, the sets as a sparse matrix of (nodes, ranks), and the tested values.

    Only the columns that some node tests for equality are read as ranks.
    """
    threshold, tested, owners, ranks = stored.split.copy(), {}, [], []
    ordering = np.flatnonzero(stored.mode == _AT_MOST)
    columns = np.unique(stored.feature[stored.member_node])
    for column, splits, members in zip(
        columns.tolist(),
        _grouped(stored.feature[ordering], columns),
        _grouped(stored.feature[stored.member_node], columns),
        strict=True,
    ):
        splits, ranges = ordering[splits], stored.member_range[members]
        values = np.append(threshold[splits], ranges)
        if in_float32:
            near = values.astype(np.float32)
            values = np.where(near > values, np.nextafter(near, -np.inf), near)
        tested[column] = tuple(np.unique(values).tolist())
        by_rank = value_of_each_rank(tested[column], in_float32)
        threshold[splits] = by_rank.searchsorted(threshold[splits], "right") - 1
        low, high = by_rank.searchsorted(ranges[:, 0]), by_rank.searchsorted(ranges[:, 1], "right")
        check_growth(int((high - low).sum()), stored, "has sets so large")
        which, step = spread(high - low)
        owners.append(stored.member_node[members][which])
        ranks.append(low[which] + step)
    rows, codes = (np.concatenate([np.empty(0, np.int64), *parts]) for parts in (owners, ranks))
    shape = len(threshold), codes.max(initial=0) + 1
    return threshold, sparse.csr_array((np.ones(len(rows)), (rows, codes)), shape=shape), tested


def _grouped(features: Indices, columns: Indices) -> list[Indices]:
    """Returns, for each of the sorted ``columns``, the positions in ``features`` that have it."""
    order = np.flatnonzero(np.isin(features, columns))
    order = order[np.argsort(features[order], kind="stable")]
    starts = starts_of(np.bincount(columns.searchsorted(features[order]), minlength=len(columns)))
    return np.split(order, starts[1:])[:-1]
