"""The column of query ids that an XGBRanker finds in a frame, and keeps from its trees."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, TypeVar

import narwhals.stable.v2 as nw
import numpy as np

from skshap_gpu._forest._arithmetic import among_features
from skshap_gpu._inputs import Table, as_table
from skshap_gpu._inputs._pandas import PandasTable
from skshap_gpu._models._classes import class_names
from skshap_gpu._models._readers import Reading, is_fitted

_NAME = "qid"
_T = TypeVar("_T")


def find_query_column(model: Any, table: Table) -> int | None:
    if "xgboost.XGBRanker" not in class_names(model):
        return None
    header = table.header or ()
    is_extra = is_fitted(model) and table.n_columns == model.get_booster().num_features() + 1
    return header.index(_NAME) if is_extra and _NAME in header else None


def without_query_column(table: Table) -> Table:
    if isinstance(table, PandasTable):
        return as_table(table.source.drop(columns=_NAME))
    return as_table(nw.from_native(table.source, eager_only=True).drop(_NAME).to_native())


def with_query_column(reading: Reading, place: int) -> Reading:
    """The same trees, for a table with one more column, which none of them splits on."""
    forest, rules = reading.forest, reading.rules

    def moved(by_column: dict[int, _T]) -> dict[int, _T]:
        return {column + (column >= place): value for column, value in by_column.items()}

    names = rules.feature_names
    places = np.delete(np.arange(forest.n_features + 1), place)
    return replace(
        reading,
        forest=among_features(forest, places, forest.n_features + 1),
        rules=replace(
            rules,
            feature_names=names and (*names[:place], _NAME, *names[place:]),
            labels=moved(rules.labels),
            closed_columns=frozenset(moved(dict.fromkeys(rules.closed_columns))),
        ),
        predict=lambda rows: reading.predict(np.delete(rows, place, axis=1)),
    )
