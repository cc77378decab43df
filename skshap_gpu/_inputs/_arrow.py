"""Arrow's rarer layouts, which pandas, Narwhals and Arrow's own functions only partly support."""

from __future__ import annotations

import sys
from itertools import chain, pairwise
from typing import Any

import numpy as np

from skshap_gpu._common import starts_of
from skshap_gpu._inputs._labels import Coded
from skshap_gpu._inputs._records import factorize


def is_arrow(held: Any) -> bool:
    return type(held).__module__.startswith("pyarrow")


def plain_column(column: Any) -> Any:
    """Returns a chunked array in a layout that pandas, Narwhals and Arrow all support.

    Most columns have such a layout already, and are returned unchanged.
    """
    import pyarrow as pa

    def plain(kind: Any) -> Any:
        views = {"string_view": pa.large_string(), "binary_view": pa.large_binary()}
        return views.get(str(kind), kind)

    kind = column.type
    if not pa.types.is_dictionary(kind):
        return column if plain(kind) == kind else column.cast(plain(kind))
    values = plain(kind.value_type)
    has_null_values = any(chunk.dictionary.null_count for chunk in column.chunks)
    is_signed = pa.types.is_signed_integer(kind.index_type)
    if values == kind.value_type and is_signed and not has_null_values:
        return column
    chunks = [chunk.dictionary.cast(values).take(chunk.indices) for chunk in column.chunks]
    return pa.chunked_array(chunks, values).dictionary_encode()


def plain_table(table: Any) -> Any:
    for place, column in enumerate(table.columns):
        if (plain := plain_column(column)) is not column:
            table = table.set_column(place, table.column_names[place], plain)
    return table


def plain_series(series: Any) -> Any:
    """Applies ``plain_column`` to a pandas series of Arrow data, and leaves others unchanged."""
    if not hasattr(getattr(series, "dtype", None), "pyarrow_dtype") or not hasattr(series, "iloc"):
        return series
    column, pandas = series.array.__arrow_array__(), sys.modules["pandas"]
    if (plain := plain_column(column)) is column:
        return series
    return pandas.Series(pandas.arrays.ArrowExtensionArray(plain), series.index, name=series.name)


def code_dictionary(column: Any, what: str) -> Coded:
    """Returns the codes and labels of a dictionary column. Each chunk has its own dictionary."""
    values = [chunk.dictionary.to_pylist() for chunk in column.chunks]
    distinct = factorize(list(chain.from_iterable(values)), what)
    codes, starts = [np.empty(0, np.int64)], starts_of(list(map(len, values)))
    for chunk, (start, stop) in zip(column.chunks, pairwise(starts), strict=True):
        lookup = np.append(distinct.codes[start:stop], -1)
        codes.append(lookup[chunk.indices.fill_null(-1).to_numpy()])
    return Coded(np.concatenate(codes), distinct.labels)
