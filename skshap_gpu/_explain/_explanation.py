"""Builds the ``shap.Explanation`` that shap's plots take."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from skshap_gpu._explain._explainer import Explainer
from skshap_gpu._explain._selection import Selection
from skshap_gpu._inputs import to_host
from skshap_gpu._inputs._table import Table
from skshap_gpu._models._ensemble import Ensemble

_GAP = "(missing)"  # shap's scatter plot cannot sort a column that mixes text with NaN


def import_shap(caller: str = "explain") -> Any:
    try:
        import shap
    except ImportError as error:
        raise ImportError(
            f"{caller} needs the shap package. Run `pip install shap`, or use shap_values."
        ) from error
    return shap


def build_explanation(
    explainer: Explainer,
    table: Table,
    values: Any,
    base_values: Any,
    feature_names: list[Any] | None,
    output_names: list[str] | None = None,
    is_single: bool = False,
) -> Any:
    """Returns the table's values, which have shap's shape, together with the rows to show.

    With ``is_single``, the table has one row, and the explanation has no axis for rows.
    """
    if sparse.issparse(values):
        data, display_data = table.given, None
    else:
        data, display_data = _shown_data(explainer.ensemble, explainer.selection, table.on_host())
    values, base_values = to_host(values), to_host(base_values)
    if is_single:
        values, base_values, data = values[0], base_values[0], data[0]
        display_data = None if display_data is None else display_data[0]
    return import_shap().Explanation(
        values,
        base_values=base_values,
        data=data,
        display_data=display_data,
        feature_names=feature_names,
        output_names=output_names,
    )


def _shown_data(
    ensemble: Ensemble, selection: Selection, table: Table
) -> tuple[NDArray[Any], NDArray[Any] | None]:
    """Returns an explanation's ``data`` and ``display_data``."""
    data, placeholders = _shown_values(ensemble, selection, table)
    if not placeholders:
        return data, None
    # NaN in data keeps a group grey in a beeswarm, but a waterfall would print the NaN.
    display_data = data.astype(object)
    display_data[:, list(placeholders)] = list(placeholders.values())
    return data, display_data


def _shown_values(
    ensemble: Ensemble, selection: Selection, table: Table
) -> tuple[NDArray[Any], dict[int, str]]:
    """Returns the column of data to show for each group, and placeholders by group.

    A group shows the input column that it stands for, or else its only feature. Any other group has
    NaN for data, and a placeholder text to display.
    """
    group_of, sources = selection.columns.group_of, selection.features.sources
    members = np.split(np.argsort(group_of), np.cumsum(np.bincount(group_of)))
    members += [members[-1]] * len(selection.group_names)  # inputs that a pipeline drops have none
    n_made = None if sources is None else np.bincount(sources)
    is_by_input = selection.group_names == selection.features.input_names
    features: list[Table] = []
    columns, placeholders = [], {}
    for group in range(len(selection.group_names)):
        in_group = members[group]
        inputs = set() if sources is None else set(sources[in_group].tolist())
        if is_by_input and inputs <= {group}:
            column = table.values(group)
        elif n_made is not None and len(inputs) == 1 and n_made[min(inputs)] == len(in_group):
            column = table.values(min(inputs))
        elif len(in_group) == 1 and table.n_rows:
            features = features or list(ensemble.features(table))
            column = _feature_values(ensemble, features, int(in_group[0]))
        else:
            column, placeholders[group] = (
                np.full(table.n_rows, np.nan),
                f"({len(in_group)} features)",
            )
        columns.append(_plottable(column))
    return np.stack(columns, axis=1), placeholders


def _feature_values(ensemble: Ensemble, by_member: list[Table], feature: int) -> NDArray[Any]:
    """Returns a feature's values as the first member that has it sees them."""
    if ensemble.places is None:
        return by_member[0].values(feature)
    return next(
        table.values(int(np.argmax(places == feature)))
        for table, places in zip(by_member, ensemble.places, strict=True)
        if feature in places
    )


def _plottable(column: NDArray[Any]) -> NDArray[Any]:
    if column.dtype != object:
        return column.astype(np.float64)
    if all(value is None or isinstance(value, int | float) for value in column):
        return column.astype(np.float64)
    return np.array([_GAP if value is None else str(value) for value in column], object)
