"""Presents a table with text and category columns in the form that a model's library trains on."""

from __future__ import annotations

import sys
from dataclasses import replace
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from scipy import sparse

from skshap_gpu._forest._rules import InputRules, Labels, text_names, with_underscores
from skshap_gpu._inputs._frames import FrameTable
from skshap_gpu._inputs._labels import refuse_numbers_as_text
from skshap_gpu._inputs._narwhals import NarwhalsTable
from skshap_gpu._inputs._pandas import PandasTable
from skshap_gpu._inputs._table import Table, exact_float
from skshap_gpu._models._ensemble import Member
from skshap_gpu._models._readers import library_of, supported_library
from skshap_gpu._models._readers._library import ModelSettings


class TrainingEncoder:
    """Learns each column's levels from ``table``, and codes any table by them.

    A wrapper gives all its ``models`` the same table, so that has a form which each of them takes.
    """

    def __init__(self, models: list[Any], table: Table, fit_params: dict[str, Any]) -> None:
        self._models = models
        self._levels: dict[int, Labels] = {}
        self._ordered: set[int] = set()
        self._as_pandas = isinstance(table, PandasTable)
        self._given_names = text_names(table.header) or ()
        takes_header = self._takes_names(tuple(map(str, table.header or ())))
        self._names = self._given_names if takes_header and self._given_names else None
        # Told which columns are categorical, CatBoost reads them itself.
        told = [
            p["cat_features"]
            for p in (fit_params, models[0].get_params())
            if p.get("cat_features") is not None
        ]
        self._is_told, self._told_columns = bool(told), told[0] if told else ()
        if self._is_told or not isinstance(table, FrameTable):
            self.is_unchanged = not _needs_pandas_for_catboost(table)
            return
        self._ordered = {column for column in table.label_columns if table.is_ordered(column)}
        # Sorted levels make the model the same whatever order a dtype happens to list them in.
        self._levels = {
            column: table.levels(column)
            if column in self._ordered
            else table.present_levels(column)
            for column in table.label_columns
        }
        for column, levels in self._levels.items():
            if table.kinds[column] != "category":
                refuse_numbers_as_text(levels, table.describe(column))
        is_plain = self._as_pandas and set(table.kinds) == {"plain"}
        self.is_unchanged = is_plain and takes_header and self._names == table.names

    def _splits_on_sets(self, column: int) -> bool:
        """Returns False if the column's codes are split on as if they were numbers."""
        return all(
            supported_library(model).splits_on_categories
            or isinstance(_chosen_categories(model), str)
            or column in self._listed_columns(model)
            for model in self._models
        )

    def _listed_columns(self, model: Any) -> list[int]:
        """Returns the columns that a scikit-learn model's ``categorical_features`` names, numbers
        or masks."""
        chosen = _chosen_categories(model)
        listed = np.array([] if chosen is None else chosen)
        if listed.dtype == bool:
            return np.flatnonzero(listed).tolist()
        places = {name: column for column, name in enumerate(self._given_names)}
        return [places.get(column, column) for column in listed.tolist()]

    def _takes_names(self, names: tuple[str, ...]) -> bool:
        illegal = {supported_library(model).illegal_in_names for model in self._models}
        if not (patterns := list(filter(None, illegal))):
            return len(set(names)) == len(names)
        distinct = len(set(map(with_underscores, names))) == len(names)
        return distinct and not any(each.search(name) for each in patterns for name in names)

    def _shown_levels(self, column: int) -> Labels:
        """Returns the levels as the model sees them: themselves if every library can hold them."""
        levels = self._levels[column]
        if (
            self._as_pandas
            and self._splits_on_sets(column)
            and set(map(type, levels)) in ({str}, {int})
        ):
            return levels
        return tuple(range(len(levels)))

    def _refuse_gaps_for_catboost(self, table: Table) -> None:
        if not isinstance(table, FrameTable):
            return
        told = set(np.array(self._told_columns, object).ravel().tolist())
        for column, name in enumerate(self._given_names or range(table.n_columns)):
            if not told.isdisjoint((column, name)) and table.has_gaps(column):
                raise ValueError(
                    f"{table.describe(column)} has missing values, which CatBoost does not take in "
                    "a column that cat_features lists. Fill them with a label of their own, such "
                    'as "missing", here and in every later table.'
                )

    def convert(self, table: Table) -> Any:
        self._refuse_gaps_for_catboost(table)
        if self._is_told and _needs_pandas_for_catboost(table):
            return _as_pandas_with_text(table)
        if self._is_told or self.is_unchanged:
            return _as_trainable(table.source)
        if not isinstance(table, FrameTable):
            raise TypeError("X_val must be the same kind of table as X.")
        rules = InputRules(labels=self._levels, reads_other_spellings=True)
        columns = [table.encoded_column(column, rules) for column in range(table.n_columns)]
        if not self._as_pandas:
            return np.array(columns, np.float64).T
        pandas = sys.modules["pandas"]
        for column, levels in self._levels.items():
            if levels and self._splits_on_sets(column):
                codes = np.nan_to_num(columns[column], nan=-1).astype(np.int32)
                shown, ordered = list(self._shown_levels(column)), column in self._ordered
                columns[column] = pandas.Categorical.from_codes(codes, shown, ordered)
        return pandas.DataFrame(dict(zip(self._names or range(len(columns)), columns, strict=True)))

    def settings(self, model: Any, n_columns: int) -> ModelSettings:
        """Returns what tells one of the models of its categorical columns."""
        columns = [column for column, levels in self._levels.items() if levels]
        if self._is_told or self.is_unchanged:
            return {}, {}
        if declare := supported_library(model).declare_categories:
            return declare(columns, n_columns, self._names, self._as_pandas)
        if self._as_pandas:
            return {}, {}
        # Any other frame has become an array, with neither dtypes nor names.
        if isinstance(chosen := _chosen_categories(model), str):
            return {"categorical_features": columns or None}, {}
        return ({} if chosen is None else {"categorical_features": self._listed_columns(model)}), {}

    def restore_labels(self, rules: InputRules) -> InputRules:
        """Returns the trained model's rules, restated for tables like the one that the user
        gave."""
        rules = replace(rules, reads_other_spellings=True)
        if not self._levels:
            return rules
        labels = dict(rules.labels)
        for column, levels in self._levels.items():
            level_of = dict(zip(self._shown_levels(column), levels, strict=True))
            labels[column] = tuple(level_of[shown] for shown in labels.get(column, level_of))
        # A new label counts as missing, where the model can take that.
        closed = rules.closed_columns.difference(self._levels)
        # LightGBM narrows only arrays, and a frame that is not pandas became float64.
        rounds_frames = rules.integers_as_float32 & {"columns", "pandas frame"}
        keeps_integers = self._as_pandas and rounds_frames
        return replace(
            rules,
            labels=labels,
            closed_columns=closed if rules.accepts_nan else closed.union(self._levels),
            stores_labels=False,
            arrays_hold_codes=False,
            integers_as_float32=rules.integers_as_float32 if keeps_integers else frozenset(),
        )


def _chosen_categories(model: Any) -> Any:
    return model.get_params().get("categorical_features")


def reading_other_spellings(member: Member) -> Member:
    return replace(member, rules=replace(member.rules, reads_other_spellings=True))


def special_columns(table: Table) -> list[int]:
    """Returns the columns of a polars or Arrow frame that are not ordinary numbers or booleans.

    LightGBM and CatBoost end the process when they meet a type there that they do not expect.
    """
    if not isinstance(table, NarwhalsTable):
        return []
    dtypes = nw.from_native(table.source, eager_only=True).schema.dtypes()
    return [
        column
        for column, dtype in enumerate(dtypes)
        if not (dtype.is_integer() or dtype.is_float() or dtype == nw.Boolean)
    ]


def refuse_crashing_columns(member: Any, table: Table) -> None:
    """Raises if a wrapper's member would end the process on a table that is not coded for it."""
    library = library_of(member)
    if library is None or library.package not in ("lightgbm", "catboost"):
        return
    listed = []
    if library.package == "catboost":
        listed = np.array(member.get_params().get("cat_features"), object).ravel().tolist()
        listed += member.get_cat_feature_indices() if member.is_fitted() else []
    for column in special_columns(table):
        name, dtype = list(nw.from_native(table.source, eager_only=True).schema.items())[column]
        if dtype != nw.String or not (column in listed or name in listed):
            raise ValueError(
                f"{table.describe(column)} holds {dtype} values, which {type(member).__name__} "
                "cannot read from this kind of frame, and the other members need the table as it "
                "is. Put that member in a Pipeline that turns the column into numbers, as "
                "OrdinalEncoder does for text."
            )


def _needs_pandas_for_catboost(table: Table) -> bool:
    """CatBoost refuses an Arrow table, and may crash on a polars frame's special columns."""
    if not isinstance(table, NarwhalsTable):
        return False
    is_polars = nw.from_native(table.source, eager_only=True).implementation.is_polars()
    return not is_polars or bool(special_columns(table))


def _as_pandas_with_text(table: Table) -> Any:
    import pandas  # which CatBoost depends on

    frame, labelled = nw.from_native(table.source, eager_only=True), set(table.label_columns)
    return pandas.DataFrame(
        {
            name: table.values(column) if column in labelled else frame[name].to_numpy()
            for column, name in enumerate(frame.columns)
        }
    )


def _as_trainable(X: Any) -> Any:
    """Converts what some libraries refuse: sparse counts and flags, and rare kinds of float."""
    if sparse.issparse(X):
        return sparse.csr_matrix(X, dtype=exact_float(X.dtype))
    if isinstance(X, np.ndarray) and X.dtype.kind in "bf":
        return X.astype(exact_float(X.dtype), copy=False)
    return X
