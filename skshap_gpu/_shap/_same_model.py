"""The check that a model which must be read again is still the one that was read first."""

from __future__ import annotations

from itertools import pairwise

import numpy as np

from skshap_gpu._forest import LEAF
from skshap_gpu._models._ensemble import Ensemble


def check_same_trees(before: Ensemble, now: Ensemble) -> None:
    bases = [sum(member.forest.base for member in each.members) for each in (before, now)]
    if _trees(before) != _trees(now) or not np.allclose(bases[0], bases[1], rtol=1e-6, atol=1e-6):
        raise ValueError(
            "This call has to read the model again, for tree_limit or for the labels of its "
            "categories, but the model has been trained or changed since this TreeExplainer was "
            "made. Make a new TreeExplainer."
        )


def _trees(ensemble: Ensemble) -> list[int]:
    """A hash of each, without what depends on a table: features' places and categories' codes."""
    found = []
    for forest in (member.forest for member in ensemble.members):
        is_numeric = (forest.left != LEAF) & ~forest.is_categorical
        nodes = np.column_stack([np.where(is_numeric, forest.threshold, 0), forest.value])
        found += [hash(nodes[a:b].tobytes()) for a, b in pairwise(forest.tree_start.tolist())]
    return sorted(found)
