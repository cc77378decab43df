"""Presents a table with text and category columns in the form that a model's library trains on."""

from __future__ import annotations

import re
import sys
from dataclasses import replace
from typing import Any

import numpy as np

from skshap_gpu._inputs import Data
from skshap_gpu._inputs._frames import FrameData, PandasData
from skshap_gpu._readers import library_of
from skshap_gpu._rules import InputRules, Labels

_ILLEGAL_NAMES = {"lightgbm": re.compile(r'[\[\]{}:,"\n\r]|^$'), "xgboost": re.compile(r"[\[\]<]")}


class TrainingTable:
    """Learns each column's levels from ``data``, and codes any table by them."""

    def __init__(self, model: Any, data: Data) -> None:
        self._library, self._params = library_of(model), model.get_params()
        self._levels: dict[int, Labels] = {}
        self._ordered: set[int] = set()
        self._as_pandas = isinstance(data, PandasData)
        self._names = data.names if self._takes_names(data.names or ()) else None
        # Told which columns are categorical, CatBoost reads them itself.
        self.is_unchanged = not isinstance(data, FrameData) or bool(
            self._params.get("cat_features")
        )
        if self.is_unchanged or not isinstance(data, FrameData):
            return
        self._ordered = {column for column in data.label_columns if data.is_ordered(column)}
        # Sorted levels make the model the same whatever order a dtype happens to list them in.
        self._levels = {
            column: data.levels(column) if column in self._ordered else data.present_levels(column)
            for column in data.label_columns
        }
        is_plain = self._as_pandas and set(data.kinds) == {"plain"}
        self.is_unchanged = is_plain and self._names == data.names

    @property
    def _splits_on_sets(self) -> bool:
        """If not, a column's codes are split on as if they were numbers."""
        has_option = self._params.get("categorical_features") is not None
        return self._library in ("lightgbm", "xgboost") or has_option

    def _takes_names(self, names: tuple[str, ...]) -> bool:
        illegal = _ILLEGAL_NAMES.get(self._library or "")
        if illegal is None:
            return True
        distinct = len({name.replace(" ", "_") for name in names}) == len(names)
        return distinct and not any(map(illegal.search, names))

    def _shown_levels(self, column: int) -> Labels:
        """The levels as the model sees them: themselves if every library can hold them."""
        levels = self._levels[column]
        if self._as_pandas and self._splits_on_sets and set(map(type, levels)) in ({str}, {int}):
            return levels
        return tuple(range(len(levels)))

    def convert(self, data: Data) -> Any:
        if self.is_unchanged:
            return data.source
        if not isinstance(data, FrameData):
            raise TypeError("X_val must be the same kind of table as X.")
        rules = InputRules(labels=self._levels)
        columns = [data.encoded(column, rules) for column in range(data.n_columns)]
        if not self._as_pandas:
            return np.array(columns, np.float64).T
        pandas = sys.modules["pandas"]
        for column, levels in self._levels.items():
            if levels and self._splits_on_sets:
                codes = np.nan_to_num(columns[column], nan=-1).astype(np.int32)
                shown, ordered = list(self._shown_levels(column)), column in self._ordered
                columns[column] = pandas.Categorical.from_codes(codes, shown, ordered)
        return pandas.DataFrame(dict(zip(self._names or range(len(columns)), columns, strict=True)))

    def settings(self, n_columns: int) -> tuple[dict[str, Any], dict[str, Any]]:
        """What tells the model of its categorical columns: its parameters, and its fit's."""
        columns = [column for column, levels in self._levels.items() if levels]
        if columns and self._library == "xgboost":
            types = ["c" if column in columns else "q" for column in range(n_columns)]
            declared = {} if self._as_pandas else {"feature_types": types}
            return {"enable_categorical": True, **declared}, {}
        if columns and not self._as_pandas:
            if self._library == "lightgbm":
                return {}, {"categorical_feature": columns}
            if str(self._params.get("categorical_features")) == "from_dtype":
                return {"categorical_features": columns}, {}
        return {}, {}

    def restore_labels(self, rules: InputRules) -> InputRules:
        """The trained model's rules, restated for tables like the one that the user gave."""
        if not self._levels:
            return rules
        labels = dict(rules.labels)
        for column, levels in self._levels.items():
            level_of = dict(zip(self._shown_levels(column), levels, strict=True))
            labels[column] = tuple(level_of[shown] for shown in labels.get(column, level_of))
        closed = rules.closed_columns.difference(self._levels)
        return replace(rules, labels=labels, closed_columns=closed, arrays_hold_codes=False)
