"""Fits the transformer that answers a call, and keeps it for the next."""

from __future__ import annotations

import warnings
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from skshap_gpu._explain._request import RequestError
from skshap_gpu._forest import Floats
from skshap_gpu._forest._headers import check_header
from skshap_gpu._inputs import Table
from skshap_gpu._models._features import stated_columns
from skshap_gpu._models._given import may_take_documents, table_for_fit, takes_documents
from skshap_gpu._models._pipelines._unwrap import thaw, unwrap
from skshap_gpu._models._read import read
from skshap_gpu._models._readers import library_of
from skshap_gpu._shap._first_trees import first_trees, in_place_of, to_best_round
from skshap_gpu._shap._rows import Rows
from skshap_gpu._shap._same_model import check_same_trees
from skshap_gpu._sklearn._inside import Inside
from skshap_gpu._sklearn._transformer import ShapTransformer


@dataclass(eq=False)
class Transformers:
    model: Any
    background: Any
    weights: Floats | None
    model_output: Any
    # For the model as it predicts. None until a pipeline that states no columns has met a table.
    usual: ShapTransformer | None = None
    # One more, for the last tree limit or table that needed its own.
    _latest: tuple[Hashable, ShapTransformer] | None = field(default=None, init=False)

    def fit(
        self, model: Any, X: Any, checks_predictions: bool = True, **run_options: Any
    ) -> ShapTransformer:
        transformer = ShapTransformer(
            model, background=self.background, model_output=self.model_output, **run_options
        )
        try:
            return Inside(transformer).fit(X, self.weights, checks_predictions)
        except RequestError as error:
            error.add_note(
                "TreeExplainer's background is data, which takes rows and no count, and its name "
                'for "response" is "predict".'
            )
            raise

    def takes_documents(self) -> bool:
        """Whether a 1-D X is many rows, and not one."""
        if self.usual is None:
            return may_take_documents(self.model)
        usual = Inside(self.usual)
        return takes_documents(usual.ensemble, usual.selection.features)

    def for_rows(
        self, rows: Rows, tree_limit: int | None, **run_options: Any
    ) -> tuple[ShapTransformer, Table]:
        """A transformer that is the caller's to change, and the rows as it reads them."""
        if self.usual is None:
            self.usual = self.fit(self.model, rows.source, **run_options)
        table = Inside(transformer := self.usual).table(rows.source)
        check_rows(transformer, table, rows)
        levels = _unknown_levels(transformer, table)
        if (key := (tree_limit, levels)) != (None, None):
            if (latest := self._latest) is None or latest[0] != key:
                again = self._fit_again(Inside(transformer), rows, *key, **run_options)
                latest = self._latest = key, again
            transformer = latest[1]
        return Inside(transformer).copy_for(table, sparse_output=True, **run_options), table

    def _fit_again(
        self,
        usual: Inside,
        rows: Rows,
        tree_limit: int | None,
        levels: Hashable,
        **run_options: Any,
    ) -> ShapTransformer:
        """From the user's object, which they may have trained again since."""
        needs_rows = levels is not None or (usual.ensemble.has_steps and self.background is None)
        X = rows.source if needs_rows else None
        model = _as_it_is_now(usual.transformer.estimator, self.model)
        wanted = model if tree_limit is None else self._cut(usual, tree_limit)
        given = self.background if X is None else X
        table = None if given is None else table_for_fit(given, model, None, usual.ensemble)
        with warnings.catch_warnings(action="ignore"):  # the fit below gives them
            check_same_trees(usual.ensemble, read(model, table).ensemble)
        return self.fit(wanted, X, usual.checks_predictions, **run_options)

    def _cut(self, usual: Inside, tree_limit: int) -> Any:
        steps, model = unwrap(self.model)
        cut = first_trees(model, None if tree_limit < 0 else tree_limit)
        if steps and library_of(model):  # its own copy of them is as they were
            steps = usual.ensemble.members[0].steps.steps
        return in_place_of(self.model, steps, cut)


def _as_it_is_now(explained: Any, model: Any) -> Any:
    """What was explained is the model itself, or a copy that stops at its best round."""
    if isinstance(explained, list | tuple):
        return list(map(_as_it_is_now, explained, thaw(model)))
    return model if explained is model else to_best_round(model)


def check_rows(transformer: ShapTransformer, table: Table, rows: Rows) -> None:
    """Ahead of the transformer, whose messages speak of a call to ``fit``, and which does not see
    the names of a ``DMatrix`` or a ``Pool``."""
    ensemble = Inside(transformer).ensemble
    for member in ensemble.members:
        if member.steps is None:
            member.rules.check_columns(
                member.n_features, table.n_columns, rows.names or table.header
            )
    stated = stated_columns(ensemble) if rows.names and ensemble.has_steps else None
    if stated is not None and stated.n_columns == table.n_columns:
        check_header(rows.names, stated.header, "the table that the model was trained on")


def _unknown_levels(transformer: ShapTransformer, table: Table) -> Hashable:
    """Some models store a category's codes but not its labels, which only a table can supply.

    Returns what such a table declares, or None if the model needs nothing from it.
    """
    for member in Inside(transformer).ensemble.members:
        if not member.rules.arrays_hold_codes or (member.steps is None and not table.label_columns):
            continue
        columns = set(member.forest.feature[member.forest.is_categorical].tolist())
        if member.steps is None:
            given = table.label_columns
            columns = {c for c in given if c in columns or table.declared_levels(c) is not None}
        if table.n_rows and not member.rules.labels.keys() >= columns:
            return tuple((c, table.declared_levels(c)) for c in table.label_columns)
    return None
