"""A transformer's answers, in the shapes and types that shap gives them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from skshap_gpu._explain._explanation import import_shap, shown_data
from skshap_gpu._forest import Floats
from skshap_gpu._inputs import Table, array_module, to_host
from skshap_gpu._models._features import default_names
from skshap_gpu._models._pipelines._unwrap import unwrap
from skshap_gpu._models._readers import library_of
from skshap_gpu._shap._rows import Rows
from skshap_gpu._sklearn._inside import Inside
from skshap_gpu._sklearn._transformer import ShapTransformer


@dataclass(frozen=True)
class Answers:
    transformer: ShapTransformer
    model_output: str
    library: str | None

    @classmethod
    def of(cls, transformer: ShapTransformer, model_output: str) -> Answers:
        return cls(transformer, model_output, library_of(unwrap(transformer.estimator_)[1]))

    @property
    def n_features(self) -> int:
        return len(Inside(self.transformer).selection.group_names)

    @property
    def has_both_classes(self) -> bool:
        """Whether the transformer's one output is a probability that shap gives as two."""
        transformer = self.transformer
        if transformer.n_outputs_ > 1 or self.model_output == "log_loss":
            return False
        is_share = Inside(transformer).ensemble.link.name == "probability"
        has_two = len(getattr(transformer, "classes_", (0, 1))) == 2
        return has_two and (is_share or self.model_output == "predict_proba")

    @property
    def dtype(self) -> type[np.floating[Any]]:
        """shap has XGBoost work out path-dependent values, which it does in float32."""
        is_xgboosts = self.library == "xgboost" and self.transformer.background is None
        return np.float32 if is_xgboosts else np.float64

    def by_output(self) -> Floats:
        expected = self.transformer.expected_value_
        return np.concatenate([1 - expected, expected]) if self.has_both_classes else expected

    def expected_value(self) -> Any:
        expected = self.by_output().astype(self.dtype)
        # Scripts index it for these models, where shap leaves it as an array of one.
        keeps_axis = self.library in ("sklearn", "pyspark") and self.transformer.background is None
        return expected if len(expected) > 1 or keeps_axis else expected[0]

    def values(self, rows: Rows, y: Any, interactions: bool) -> tuple[Any, Any]:
        """With the base values, both by row."""
        transformer, X = self.transformer, rows.source
        if self.model_output == "log_loss":
            values, base = transformer.loss_values(X, _labels(y, rows, interactions))
            return values.astype(self.dtype, copy=False), base
        if interactions:
            values = transformer.shap_interaction_values(X)
        elif self._stays_sparse(rows):
            values = transformer.transform(X)
            values = type(X)(values) if X.format in ("csr", "csc") else values
        else:
            values = transformer.shap_values(X)
        values = values.astype(self.dtype, copy=False)
        if self.has_both_classes:
            values = array_module(values).stack([0 - values, values], axis=-1)
        expected = self.by_output().astype(self.dtype)
        base = np.tile(expected, (values.shape[0], 1))
        return values, base if len(expected) > 1 else base[:, 0]

    def explanation(
        self, rows: Rows, table: Table, values: Any, base: Any, names: list[Any] | None
    ) -> Any:
        inside = Inside(self.transformer)
        values, data, display_data = to_host(values), rows.source, None
        if not sparse.issparse(values):
            data, display_data = shown_data(inside.ensemble, inside.selection, table.on_host())
        row = 0 if rows.is_single else slice(None)
        return import_shap().Explanation(
            values[row] if rows.is_single else values,
            base_values=to_host(base)[row],
            data=data[row] if rows.is_single else data,
            display_data=None if display_data is None else display_data[row],
            feature_names=self._feature_names(rows, table, names),
        )

    def _stays_sparse(self, rows: Rows) -> bool:
        has_two_axes = len(self.by_output()) == 1 and not rows.is_single
        return self.library == "lightgbm" and sparse.issparse(rows.source) and has_two_axes

    def _feature_names(self, rows: Rows, table: Table, given: list[Any] | None) -> Any:
        inside = Inside(self.transformer)
        if not inside.ensemble.has_steps and table.header is not None:
            return list(table.header)
        known = list(rows.names or inside.selection.group_names)
        return list(given or ()) or (None if known == default_names(len(known)) else known)


def _labels(y: Any, rows: Rows, interactions: bool) -> Any:
    if interactions:
        raise ValueError(
            'Interactions of the loss are not available. Use model_output="raw" for interactions.'
        )
    if y is None:
        raise ValueError(
            'model_output="log_loss" needs each row\'s label. Pass them too, as in '
            "shap_values(X, y)."
        )
    return [y] if rows.is_single and np.ndim(y) == 0 else y
