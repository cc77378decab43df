"""Feature names and category labels, as plain Python values."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skshap_gpu._forest import Floats, Labels
from skshap_gpu._inputs._objects import plain_label
from skshap_gpu._models._readers._format import RefusedModelError
from skshap_gpu._models._readers._reading import LabelSource

Names = tuple[str, ...] | None


def plain_labels(labels: Iterable[Any]) -> Labels:
    return tuple(map(plain_label, labels))


def given_names(names: Sequence[str], *generated_prefixes: str) -> Names:
    """The names, unless they are only the numbering that stands in for names."""
    for prefix in generated_prefixes:
        if all(name == f"{prefix}{position}" for position, name in enumerate(names)):
            return None
    return tuple(map(str, names)) or None


def column_title(column: int, names: Names) -> str:
    return f"column {names[column]!r}" if names and column < len(names) else f"column {column}"


def levels_as_trained(table: LabelSource, column: int, highest_code: int, names: Names) -> Labels:
    """The labels of a column for which the model knows only codes, up to ``highest_code``."""
    levels = table.declared_levels(column)
    if levels is not None and highest_code < len(levels):
        return plain_labels(levels)
    found = (
        "the column does not declare an order of levels"
        if levels is None
        else f"it knows code {highest_code}, while the column has only {len(levels)} levels"
    )
    raise RefusedModelError(
        f"The model stores no labels for {column_title(column, names)}, only codes, and {found}. "
        "Give the column the categorical dtype that it had in training, with the same levels in "
        "the same order, or pass the codes."
    )


def labelled_rows(rows: Floats, labels: Mapping[int, Labels], missing: object) -> NDArray[Any]:
    """Rows with the labels in place of their codes, for a library that takes no codes."""
    if not labels:
        return rows
    cells = rows.astype(object)
    for column, known in labels.items():
        cells[:, column] = [missing if np.isnan(c) else known[int(c)] for c in rows[:, column]]
    return cells
