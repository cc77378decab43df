"""Documents: a list of anything, for a pipeline's first step to make sense of."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skshap_gpu._forest import Indices, InputRules
from skshap_gpu._inputs._encoded import EncodedRows
from skshap_gpu._inputs._table import Table


def are_documents(X: Any) -> bool:
    """Whether X has one dimension."""
    if isinstance(X, list | tuple):
        return not X or isinstance(X[0], str | bytes) or not hasattr(X[0], "__len__")
    return len(getattr(X, "shape", ())) == 1 and not hasattr(X, "__cuda_array_interface__")


def check_documents(X: Any, step: str, only_text: bool) -> None:
    """For a step that loops over X, and so would take a frame's column names for documents."""
    takes = f"but the pipeline's {step} takes a list of documents."
    columns = getattr(X, "column_names", getattr(X, "columns", None))
    n_axes = len(getattr(X, "shape", ()))
    if columns is not None and n_axes != 1:
        name = repr(next(iter(columns))) if len(columns) == 1 else "name"
        raise TypeError(f"X is a frame, {takes} Pass the column of text, as X[{name}].")
    if isinstance(X, Mapping) and n_axes == 0:
        if only_text:
            raise TypeError(f"X is a record, {takes} Pass its text, as [X[{_text_key(X)}]].")
    elif n_axes > 1 and only_text:
        raise TypeError(f"X is a table, {takes} Pass the column of text, as X[:, 0].")
    elif not (n_axes or isinstance(X, list | tuple)):
        raise TypeError(f"X is a {type(X).__name__}, {takes} Pass a list of strings.")
    elif only_text:
        for row, document in enumerate(X):
            if not isinstance(document, str | bytes):
                raise TypeError(f"Row {row} of X is {_no_text(document, takes)}")


def _no_text(document: Any, takes: str) -> str:
    if isinstance(document, Mapping):
        return f"a record, {takes} Pass [record[{_text_key(document)}] for record in X]."
    if hasattr(document, "__len__"):
        return f"a {type(document).__name__}, {takes} Pass one string for each row."
    return f'{document!r}, {takes} Pass one string for each row, with "" for a gap.'


def _text_key(record: Mapping[Any, Any]) -> str:
    keys = [key for key, value in record.items() if isinstance(value, str)]
    return repr(keys[0]) if len(keys) == 1 else "key"


class DocumentTable(Table):
    n_columns = 1

    def __init__(self, documents: Any) -> None:
        self.source, self.n_rows = documents, len(documents)

    @property
    def is_float32(self) -> bool:
        return False

    def take(self, rows: slice | Indices) -> Table:
        documents = getattr(self.source, "iloc", self.source)
        if isinstance(documents, list | tuple) and not isinstance(rows, slice):
            return DocumentTable([documents[row] for row in rows])
        return DocumentTable(documents[rows])

    def encode(self, rules: InputRules, used: Indices) -> EncodedRows:
        raise ValueError(
            "X has one dimension, and the pipeline's steps do not make a table of it. Reshape it "
            "with X.reshape(1, -1) if it is a single row, or X.reshape(-1, 1) if it is one feature."
        )

    def values(self, column: int) -> NDArray[Any]:
        return np.fromiter(self.source, object, self.n_rows)
