"""Computes covers: the training weight that reaches each node of a forest.

Path-dependent SHAP values weigh the two branches of a split by their covers.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from skshap_gpu._common import Floats, Indices
from skshap_gpu._forest._trees import LEAF, Forest, reached_values


def summed_covers(forest: Forest, at_leaves: Floats) -> Floats:
    """Returns, for each node, the sum of ``at_leaves`` over the leaves below that node."""
    levels, nodes = [], forest.tree_start[:-1]
    while len(splits := nodes[forest.left[nodes] != LEAF]):
        levels.append(splits)
        nodes = np.concatenate([forest.left[splits], forest.right[splits]])
    cover = at_leaves.copy()
    for splits in reversed(levels):
        cover[splits] = cover[forest.left[splits]] + cover[forest.right[splits]]
    return cover


def covered_by(forest: Forest, rows: Floats, features: Indices, weights: Floats | None) -> Forest:
    """Returns the forest with each node's cover set to the weight of the rows that reach the node.

    The columns of ``rows`` are ``features``, in rising order. Without ``weights``, each row counts
    once.
    """
    n_nodes, start = len(forest.left), 0
    weights = np.ones(len(rows)) if weights is None else weights
    numbered = replace(forest, value=np.arange(n_nodes, dtype=np.float64)[:, None])
    at_leaves = np.zeros(n_nodes)
    for reached in reached_values(numbered, rows, features):
        leaves = reached[..., 0].astype(np.int64)
        block_weights = weights[start : (start := start + leaves.shape[1])]
        at_leaves += np.bincount(leaves.ravel(), np.tile(block_weights, forest.n_trees), n_nodes)
    return replace(forest, cover=summed_covers(forest, at_leaves), has_cover=True)
