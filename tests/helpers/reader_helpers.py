"""A small stand-in for the transformer's input handling, so that readers are tested alone."""

import numpy as np
import pandas as pd
from scipy import sparse

from skshap_gpu._forest._trees import predict_raw
from skshap_gpu._models._readers import supported_library
from skshap_gpu._models._verify import check_reading


class Table:
    """A ``LabelSource`` over an array, a sparse matrix or a pandas frame."""

    def __init__(self, X=None):
        self.frame = pd.DataFrame(None if sparse.issparse(X) else X)
        self.label_columns = [
            column
            for column, dtype in enumerate(self.frame.dtypes)
            if not pd.api.types.is_numeric_dtype(dtype)
        ]

    def declared_levels(self, column):
        values = self.frame.iloc[:, column]
        return tuple(values.cat.categories) if values.dtype == "category" else None

    def levels(self, column):
        distinct = self.frame.iloc[:, column].dropna().unique()
        return self.declared_levels(column) or tuple(sorted(distinct))


def read(model, X=None):
    library = supported_library(model)
    member = library.read(library.parse(model), Table(X))
    check_reading(model, member)
    return member


def encode(X, rules):
    """The float64 rows that the rules make of X."""
    if sparse.issparse(X):
        cells = X.tocoo()
        rows = np.full(X.shape, np.nan if rules.sparse_absent == "missing" else 0.0)
        rows[cells.row, cells.col] = cells.data
        return rows
    if (
        isinstance(X, np.ndarray)
        and X.dtype.kind in "iu"
        and "array" in rules.integers_as_float32
        and not rules.hash_codes
    ):
        X = X.astype(np.float32)
    labels = {} if isinstance(X, np.ndarray) and rules.arrays_hold_codes else rules.labels
    columns = []
    for column, (_, values) in enumerate(pd.DataFrame(X).items()):
        if column in labels:
            codes = {label: code for code, label in enumerate(labels[column])}
            columns.append([codes.get(label, np.nan) for label in values])
        else:
            columns.append(values.to_numpy(float, na_value=np.nan))
    return np.column_stack(columns).astype(float)


def assert_reproduces(reading, X, margin):
    raw = predict_raw(reading.forest, encode(X, reading.rules))
    margin = np.reshape(margin, (len(raw), -1))
    assert raw.shape == margin.shape
    tolerance = 2e-6 if reading.sums_in_float32 else 1e-12
    np.testing.assert_allclose(raw, margin, rtol=0, atol=tolerance * np.abs(margin).max())


def expected_value(reading):
    return reading.forest.total(reading.forest.tree_means)


def sigmoid(raw):
    return 1 / (1 + np.exp(-raw))
