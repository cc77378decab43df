"""Records the columns that ``fit`` is given, and holds later tables to them."""

from __future__ import annotations

from typing import Any

import numpy as np
from sklearn.utils.validation import validate_data

from skshap_gpu._forest._headers import check_header, spelled_like
from skshap_gpu._inputs import Table
from skshap_gpu._inputs._no_rows import NoRows
from skshap_gpu._models._features import Features


def record_columns(transformer: Any, table: Table) -> None:
    if not (table.n_rows and table.n_columns) and not isinstance(table, NoRows):
        raise ValueError(
            f"Found array with 0 {'feature' if table.n_rows else 'sample'}(s) (shape="
            f"{table.n_rows, table.n_columns}) while a minimum of 1 is required by fit."
        )
    validate_data(transformer, _for_scikit_learn(table), skip_check_array=True)
    if table.names:  # scikit-learn does not find them in every kind of frame
        transformer.feature_names_in_ = np.array(list(map(str, table.names)), object)


def check_columns_of_fit(transformer: Any, table: Table, features: Features) -> None:
    fit_header = features.input_header
    # scikit-learn's check takes longer than explaining a row, so it runs only if it may object.
    if table.header != fit_header or table.n_columns != transformer.n_features_in_:
        is_renamed = features.spaces_as_underscores and table.header and fit_header
        if is_renamed and spelled_like(table.header or (), (), True) == features.input_names:
            return
        validate_data(transformer, _for_scikit_learn(table), reset=False, skip_check_array=True)
        check_header(table.header, fit_header, "the table given to fit")


def _for_scikit_learn(table: Table) -> Any:
    """It ignores labels that are not text, and refuses a mix, which the boosters take."""
    return table.source if table.names else np.empty((0, table.n_columns))
