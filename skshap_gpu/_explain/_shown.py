"""The values of a table that stand beside each group's SHAP value, in plots and in frames."""

from __future__ import annotations

from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skshap_gpu._explain._selection import Selection
from skshap_gpu._inputs._table import Table
from skshap_gpu._models._ensemble import Ensemble

GAP = "(missing)"


class ShownColumns:
    """Finds the column to show for each group.

    A group shows the input column that it stands for, or else its only feature. Any other group has
    nothing to show.
    """

    def __init__(self, ensemble: Ensemble, selection: Selection, table: Table) -> None:
        self._ensemble, self.table = ensemble, table.on_host()
        group_of, self._sources = selection.columns.group_of, selection.features.sources
        self.sizes = np.bincount(group_of, minlength=len(selection.group_names))
        self._members = np.split(np.argsort(group_of), np.cumsum(self.sizes))
        self._n_made = None if self._sources is None else np.bincount(self._sources)
        self._is_by_input = selection.group_names == selection.features.input_names

    def input_of(self, group: int) -> int | None:
        """Returns the column of the table that the group stands for, if there is one."""
        members = self._members[group]
        source = self.source_of(group)
        if self._is_by_input and (source == group or self._sources is None or not len(members)):
            return int(group)
        if source is None or self._n_made is None:
            return None
        return source if self._n_made[source] == len(members) else None

    def source_of(self, group: int) -> int | None:
        """Returns the only column of the table from which the group's features are made."""
        if self._sources is None:
            return None
        inputs = np.unique(self._sources[self._members[group]])
        return int(inputs[0]) if len(inputs) == 1 else None

    def values(self, group: int) -> NDArray[Any] | None:
        if (column := self.input_of(group)) is not None:
            with suppress(TypeError):  # A pipeline may take cells that are lists or dicts.
                return self.table.values(column)
        if self.sizes[group] == 1 and self.table.n_rows:
            return self._feature_values(int(self._members[group][0]))
        return None

    def placeholder(self, group: int) -> str:
        """Returns the text for a group that has no values to show."""
        return f"({self.sizes[group]} features)"

    @cached_property
    def _by_member(self) -> list[Table]:
        return list(self._ensemble.features(self.table))

    def _feature_values(self, feature: int) -> NDArray[Any]:
        """Returns a feature's values as the first member that has it sees them."""
        if self._ensemble.places is None:
            return self._by_member[0].values(feature)
        return next(
            table.values(int(np.argmax(places == feature)))
            for table, places in zip(self._by_member, self._ensemble.places, strict=True)
            if feature in places
        )


def numbers_or_texts(column: NDArray[Any]) -> NDArray[Any]:
    """Returns the column as float64 if it holds only numbers and gaps, and otherwise as texts."""
    if column.dtype != object:
        return column.astype(np.float64)
    if all(value is None or isinstance(value, int | float) for value in column):
        return column.astype(np.float64)
    # shap's scatter plot cannot sort a column that mixes text with NaN.
    return np.array([GAP if value is None else str(value) for value in column], object)
