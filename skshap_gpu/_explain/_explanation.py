"""Builds the ``shap.Explanation`` that shap's plots take."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from skshap_gpu._engines._engine import Runtime
from skshap_gpu._explain._explainer import Explainer
from skshap_gpu._explain._shown import GAP, ShownColumns, numbers_or_texts
from skshap_gpu._inputs import to_host
from skshap_gpu._inputs._table import Table


def import_shap(caller: str = "explain") -> Any:
    try:
        import shap
    except ImportError as error:
        raise ImportError(
            f"{caller} needs the shap package. Run `pip install shap`, or use shap_values."
        ) from error
    return shap


def explain_for_plots(
    explainer: Explainer, table: Table, runtime: Runtime, interactions: bool
) -> Any:
    """Returns an explanation that all of shap's plots can draw.

    Some plots do arithmetic on ``data``, so a column of text has codes there, and its labels are
    in ``display_data``.
    """
    shap, shown = import_shap(), ShownColumns(explainer.ensemble, explainer.selection, table)
    if interactions:
        values, errors = explainer.values(shown.table, runtime, interactions), None
    else:
        values, errors = explainer.values_and_errors(shown.table, runtime)
    bases = np.tile(explainer.expected_value(runtime), (table.n_rows, 1))
    data, display_data = _shown_data(shown)
    if data.dtype == object:
        display_data = data if display_data is None else display_data
        data = np.stack([_codes(column, shown, group) for group, column in enumerate(data.T)], 1)
    has_several = bases.shape[1] > 1
    return shap.Explanation(
        values,
        base_values=bases if has_several else bases[:, 0],
        data=data,
        display_data=display_data,
        feature_names=list(explainer.selection.group_names),
        output_names=_output_names(explainer) if has_several else None,
        error_std=errors,
    )


def build_explanation(
    explainer: Explainer,
    table: Table,
    values: Any,
    base_values: Any,
    feature_names: list[Any] | None,
    is_single: bool = False,
) -> Any:
    """Returns the table's values, which have shap's shape, together with the rows to show.

    With ``is_single``, the table has one row, and the explanation has no axis for rows.
    """
    if sparse.issparse(values):
        data, display_data = table.given, None
    else:
        data, display_data = _shown_data(
            ShownColumns(explainer.ensemble, explainer.selection, table)
        )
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
    )


def _output_names(explainer: Explainer) -> list[str]:
    """An explanation takes a number for a position, so no name is a number that is another's."""
    labels = list(explainer.selection.output_labels or ())
    has_numbers = any(isinstance(label, int | float) for label in labels)
    if not has_numbers or labels == list(range(len(labels))):
        return list(map(str, labels))
    noun = "output" if explainer.origin.classes is None else "class"
    return [f"{noun} {label}" for label in labels]


def _shown_data(shown: ShownColumns) -> tuple[NDArray[Any], NDArray[Any] | None]:
    """Returns the rows as the user knows them, and again with placeholders if a group needs one."""
    columns = list(map(shown.values, range(len(shown.sizes))))
    blank = np.full(shown.table.n_rows, np.nan)
    data = np.stack([blank if each is None else numbers_or_texts(each) for each in columns], axis=1)
    if not (hidden := [group for group, column in enumerate(columns) if column is None]):
        return data, None
    # NaN in data keeps a group grey in a beeswarm, but a waterfall would print the NaN.
    display_data = data.astype(object)
    display_data[:, hidden] = list(map(shown.placeholder, hidden))
    return data, display_data


def _codes(column: NDArray[Any], shown: ShownColumns, group: int) -> NDArray[np.float64]:
    """Numbers the labels in their declared order, or else sorted, with the gap last."""
    if not (len(column) and isinstance(column[0], str)):
        return column.astype(np.float64)
    source = shown.input_of(group)
    declared = (source is not None and shown.table.declared_levels(source)) or ()
    places = {str(label): place for place, label in enumerate(declared)}
    labels = sorted(set(column), key=lambda label: (label == GAP, places.get(label, 0), label))
    codes = {label: code for code, label in enumerate(labels)}
    return np.array([codes[label] for label in column], np.float64)
