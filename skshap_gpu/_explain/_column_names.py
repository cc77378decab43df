"""The names of the output columns."""

from __future__ import annotations

import re
from collections.abc import Hashable, Sequence

import numpy as np

from skshap_gpu._layout._columns import Columns

# XGBoost or LightGBM refuses these in a feature's name.
_ILLEGAL_IN_NAMES = re.compile(r'[\[\]{}<:,"]')


def name_columns(
    columns: Columns, group_names: Sequence[str], labels: Sequence[Hashable] | None
) -> list[str]:
    """``labels`` names the outputs, or is None if the model has only one."""
    block, pairs = list(group_names), columns.pairs
    if isinstance(pairs, str):
        pairs = tuple(zip(*np.triu_indices(columns.n_groups, 1), strict=True))
    if pairs:
        block = [f"{name}*{name}" for name in block]
        block += [f"{group_names[a]}*{group_names[b]}" for a, b in pairs]
    block += ["bias"] * columns.include_bias
    prefixes = ["shap_"]
    if labels is not None:
        prefixes = [f"shap_{_ILLEGAL_IN_NAMES.sub('_', str(label))}_" for label in labels]
    return _made_unique([prefix + name for prefix in prefixes for name in block])


def _made_unique(names: list[str]) -> list[str]:
    taken, seen, unique = set(names), set(), []
    for name in names:
        candidate, copy = name, 1
        while name in seen and candidate in taken:
            copy += 1
            candidate = f"{name}_{copy}"
        seen.add(name)
        taken.add(candidate)
        unique.append(candidate)
    return unique
