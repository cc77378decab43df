"""Node arrays as the libraries number them, and their assembly into a ``Forest``."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from skshap_gpu._common import Flags, Indices, starts_of
from skshap_gpu._forest._trees import LEAF, Forest, check_size
from skshap_gpu._machine._native import host_module, record
from skshap_gpu._machine._resources import preparing_threads

# A field has an entry for each node. It is either one array for all trees, or a list with an array
# for each tree. The arrays in a list must already have the type that native code reads.
Field = Any

# For each field, the type in which native code reads it, and the type in which it is written.
_FIELDS = {
    "left": (np.int64, np.int32),
    "right": (np.int64, np.int32),
    "feature": (np.int64, np.int32),
    "threshold": (np.float64, np.float64),
    "missing_left": (np.bool_, np.bool_),
    "cover": (np.float64, np.float64),
    "value": (np.float64, np.float64),
}
_NARROW: dict[type, type] = {np.int64: np.int32, np.float64: np.float32}


def _no_indices() -> Indices:
    return np.empty(0, np.int64)


@dataclass(frozen=True, kw_only=True)
class Nodes:
    """The nodes of a library's trees, laid end to end, from which ``build_forest`` makes a forest.

    The fields mean what they mean in ``Forest``, except where a comment says otherwise.
    """

    tree_sizes: ArrayLike
    # Children count from their own tree's root. At a leaf, only ``left`` has to be LEAF.
    left: Field
    right: Field
    feature: Field
    threshold: Field
    missing_left: Field
    cover: Field
    value: Field
    # The forest's leaves keep these columns of ``value``, multiplied by ``value_scale``.
    value_columns: Sequence[int] = (0,)
    value_scale: float = 1.0
    # Whether the thresholds are float32, and a value goes left only if it is below its threshold.
    is_strict: bool = False
    # Whether only the leaves have covers, so that the splits' covers must be summed from them.
    # Children must then come after their parents.
    sums_covers: bool = False

    is_categorical: Flags | None = None
    zero_is_missing: Flags | None = None
    # Node member_node[i], a position in these arrays, has category member_code[i] in its set.
    member_node: Indices = field(default_factory=_no_indices)
    member_code: Indices = field(default_factory=_no_indices)

    def mirrored(self, where: Flags) -> Nodes:
        """Returns the same trees, with the two sides of the chosen splits exchanged."""
        if not where.any():
            return self
        where = where & (self.left != LEAF)
        return replace(
            self,
            left=np.where(where, self.right, self.left),
            right=np.where(where, self.left, self.right),
            missing_left=self.missing_left ^ where,
        )


def build_forest(nodes: Nodes, **forest_fields: Any) -> Forest:
    """Returns a ``Forest`` of these trees, without whatever the library left in unused fields."""
    tree_start = starts_of(nodes.tree_sizes)
    if (tree_start[1:] <= tree_start[:-1]).any():
        raise ValueError("The model's trees are not valid: a tree has no nodes.")
    check_size(n_nodes := int(tree_start[-1]))
    arrays = _joined(nodes, tree_start)
    for name in ("is_categorical", "zero_is_missing"):
        flags = getattr(nodes, name)
        arrays[name] = (
            np.zeros(n_nodes, bool) if flags is None else flags & (arrays["left"] != LEAF)
        )

    members = np.flatnonzero(arrays["is_categorical"][nodes.member_node])
    members = members[np.argsort(nodes.member_node[members], kind="stable")]
    category_start = np.zeros(n_nodes + 1, np.int32)
    if nodes.is_categorical is not None:
        arrays["threshold"][arrays["is_categorical"]] = 0
        counts = np.bincount(nodes.member_node[members], minlength=n_nodes)
        np.cumsum(counts, out=category_start[1:])
    return Forest(
        tree_start=tree_start,
        category_start=category_start,
        categories=nodes.member_code[members],
        **arrays,
        **forest_fields,
    )


def _joined(nodes: Nodes, tree_start: Indices) -> dict[str, Any]:
    """Returns the nodes' fields as the arrays of a ``Forest``, which csrc/forest/join.h fills."""
    n_nodes, columns = int(tree_start[-1]), np.array(nodes.value_columns, np.int64)
    target = np.zeros(1, record("Forest"))
    target["tree_start"], target["n_trees"] = tree_start.ctypes.data, len(tree_start) - 1
    target["leaf_width"] = len(columns)
    given: dict[str, list[NDArray[Any]]] = {}
    arrays: dict[str, Any] = {}
    for name, (read_as, written_as) in _FIELDS.items():
        values = getattr(nodes, name)
        given[name] = values if isinstance(values, list) else [_readable(values, read_as)]
        arrays[name] = np.empty((n_nodes, len(columns)) if name == "value" else n_nodes, written_as)
        target[name] = arrays[name].ctypes.data
    host_module().join_trees(
        target.tobytes(),
        given["left"],
        given["right"],
        given["feature"],
        given["threshold"],
        given["missing_left"],
        given["cover"],
        given["value"],
        columns,
        nodes.value_scale,
        nodes.is_strict,
        nodes.sums_covers,
        preparing_threads(),
    )
    return arrays


def _readable(values: ArrayLike, dtype: type) -> NDArray[Any]:
    """Native code also reads numbers of half the width, which saves copying them here."""
    is_narrow = np.asarray(values).dtype == _NARROW.get(dtype, dtype)
    return np.ascontiguousarray(values, None if is_narrow else dtype)


def flatten(arrays: Sequence[ArrayLike], dtype: type) -> NDArray[Any]:
    """Returns the arrays' elements end to end. There may be no arrays."""
    wide = np.int64 if dtype is int else dtype
    return np.concatenate([np.empty(0, wide), *arrays], axis=None, dtype=wide, casting="unsafe")


def bitset_members(words: NDArray[Any], first_words: Indices) -> tuple[Indices, Indices]:
    """Returns the (set, member) pairs of bitsets that are stored in 32-bit words.

    Set s starts at the word ``first_words[s]``.
    """
    occupied = np.flatnonzero(words)
    bits = np.unpackbits(words[occupied].astype("<u4").view(np.uint8), bitorder="little")
    position, bit = np.divmod(np.flatnonzero(bits), 32)
    word = occupied[position]
    owner = first_words.searchsorted(word, side="right") - 1
    return owner, (word - first_words[owner]) * 32 + bit
