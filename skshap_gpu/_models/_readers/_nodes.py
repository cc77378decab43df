"""Node arrays as the libraries number them, and their assembly into a ``Forest``."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from skshap_gpu._basics._ragged import starts_of
from skshap_gpu._forest import LEAF, Flags, Floats, Forest, Indices

_PER_NODE = ("left", "right", "feature", "threshold", "missing_left", "cover", "value")
_OPTIONAL_FLAGS = ("is_categorical", "zero_is_missing")


def _no_indices() -> Indices:
    return np.empty(0, np.int64)


@dataclass(frozen=True, kw_only=True)
class Nodes:
    """One or more trees, end to end. Fields mean what they do in ``Forest``, except as noted."""

    tree_sizes: ArrayLike
    # Children count from their own tree's root. At a leaf, only ``left`` has to be LEAF.
    left: Indices
    right: Indices
    feature: Indices
    threshold: Floats
    missing_left: Flags
    cover: Floats
    value: Floats
    is_categorical: Flags | None = None
    zero_is_missing: Flags | None = None
    # Node member_node[i], a position in these arrays, has category member_code[i] in its set.
    member_node: Indices = field(default_factory=_no_indices)
    member_code: Indices = field(default_factory=_no_indices)

    def flags(self, name: str) -> Flags:
        flags: Flags | None = getattr(self, name)
        return np.zeros(len(self.left), bool) if flags is None else flags

    def mirrored(self, where: Flags) -> Nodes:
        """The same trees, with the two sides of the chosen splits exchanged."""
        where = where & (self.left != LEAF)
        return replace(
            self,
            left=np.where(where, self.right, self.left),
            right=np.where(where, self.left, self.right),
            missing_left=self.missing_left ^ where,
        )


def join_trees(parts: Sequence[Nodes], leaf_width: int) -> Nodes:
    """All the parts' trees, in order."""
    first_nodes = starts_of([len(part.left) for part in parts])
    arrays: dict[str, Any] = {
        name: flatten([getattr(part, name) for part in parts], dtype)
        for name, dtype in zip(_PER_NODE, (int, int, int, float, bool, float, float), strict=True)
    }
    arrays["value"] = arrays["value"].reshape(-1, leaf_width)
    for name in _OPTIONAL_FLAGS:
        arrays[name] = flatten([part.flags(name) for part in parts], bool)
    return Nodes(
        tree_sizes=flatten([part.tree_sizes for part in parts], int),
        member_node=flatten(
            [part.member_node + first for part, first in zip(parts, first_nodes, strict=False)], int
        ),
        member_code=flatten([part.member_code for part in parts], int),
        **arrays,
    )


def build_forest(nodes: Nodes, **forest_fields: Any) -> Forest:
    """A ``Forest`` of these trees, cleared of whatever the library left in unused fields."""
    sizes = np.asarray(nodes.tree_sizes, np.int64)
    tree_start = starts_of(sizes)
    root = np.repeat(tree_start[:-1], sizes)
    is_split = nodes.left != LEAF
    if ((nodes.left < 1) | (nodes.right < 1))[is_split].any():
        raise ValueError("The model's trees are not valid: a child lies outside its tree.")
    is_categorical = nodes.flags("is_categorical") & is_split
    members = np.flatnonzero(is_categorical[nodes.member_node])
    members = members[np.argsort(nodes.member_node[members], kind="stable")]
    return Forest(
        tree_start=tree_start,
        left=np.where(is_split, nodes.left + root, LEAF),
        right=np.where(is_split, nodes.right + root, LEAF),
        feature=np.where(is_split, nodes.feature, 0),
        threshold=np.where(is_split & ~is_categorical, nodes.threshold, 0.0),
        missing_left=nodes.missing_left & is_split,
        zero_is_missing=nodes.flags("zero_is_missing") & is_split,
        is_categorical=is_categorical,
        category_start=starts_of(np.bincount(nodes.member_node[members], minlength=len(root))),
        categories=nodes.member_code[members],
        cover=nodes.cover,
        value=np.where(is_split[:, None], 0.0, nodes.value),
        **forest_fields,
    )


def flatten(arrays: Sequence[ArrayLike], dtype: type) -> NDArray[Any]:
    """The arrays' elements end to end. There may be no arrays."""
    wide = np.int64 if dtype is int else dtype
    return np.concatenate([np.empty(0, wide), *arrays], axis=None, dtype=wide, casting="unsafe")


def bitset_members(words: NDArray[Any], first_words: Indices) -> tuple[Indices, Indices]:
    """The (set, member) pairs of 32-bit bitsets, where set s starts at ``first_words[s]``."""
    occupied = np.flatnonzero(words)
    bits = np.unpackbits(words[occupied].astype("<u4").view(np.uint8), bitorder="little")
    position, bit = np.divmod(np.flatnonzero(bits), 32)
    word = occupied[position]
    owner = first_words.searchsorted(word, side="right") - 1
    return owner, (word - first_words[owner]) * 32 + bit
