"""The core's answers, in the shapes and types that shap gives them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from skshap_gpu._common import Floats
from skshap_gpu._engines._engine import Runtime
from skshap_gpu._explain._explainer import Explainer
from skshap_gpu._explain._explanation import build_explanation
from skshap_gpu._forest._links import LinkKind
from skshap_gpu._inputs import array_module
from skshap_gpu._inputs._table import Table
from skshap_gpu._models._features import default_names
from skshap_gpu._shap._rows import Rows

# For these libraries, shap leaves a single expected value in an array, which scripts index.
_KEEP_AN_AXIS = ("sklearn", "pyspark", "builtins", "econml", "gpboost", "ngboost", "pyod")


@dataclass(slots=True)
class Answers:
    """Asks the core for one call's results, and converts them to shap's conventions."""

    explainer: Explainer
    model_output: str | int
    library: str | None  # the package of the model, on which some of shap's conventions depend
    runtime: Runtime

    @property
    def is_binary(self) -> bool:
        classes = self.explainer.origin.classes
        has_two = classes is None or len(classes) == 2
        return has_two and self.explainer.selection.columns.n_outputs == 1

    @property
    def is_share(self) -> bool:
        """Whether the one raw output is a probability, for which shap gives both classes.

        A dict of trees is the exception: it keeps the outputs that it was written with.
        """
        is_probability = self.explainer.ensemble.link.kind is LinkKind.PROBABILITY
        return self.is_binary and is_probability and self.library != "builtins"

    @property
    def has_both_classes(self) -> bool:
        """Whether the explainer's one output is a probability that shap gives as two."""
        if self.model_output == "predict_proba":
            return self.is_binary
        return self.model_output != "log_loss" and self.is_share

    @property
    def is_path_dependent(self) -> bool:
        return self.explainer.request.background is None

    @property
    def dtype(self) -> type[np.floating[Any]]:
        """The dtype that shap gives. Its path-dependent values for XGBoost come from XGBoost
        itself, in float32."""
        return np.float32 if self.library == "xgboost" and self.is_path_dependent else np.float64

    def by_output(self) -> NDArray[Any]:
        """Returns the expected value of each output that shap gives."""
        expected = self.explainer.expected_value(self.runtime)
        if self.has_both_classes:
            expected = self.explainer.ensemble.for_both_classes(expected)
        return expected.astype(self.dtype)

    def expected_value(self) -> Any:
        expected = self.by_output()
        keeps_axis = self.library in _KEEP_AN_AXIS and self.is_path_dependent
        return expected if len(expected) > 1 or keeps_axis else expected[0]

    def shifts(self, rows: Rows) -> Floats:
        """Returns what the rows' offsets add to their outputs, as (rows, outputs)."""
        assert rows.offset is not None
        if self.library != "xgboost":
            return rows.offset
        # XGBoost's offset takes the place of its intercept.
        return rows.offset - sum(member.forest.base for member in self.explainer.ensemble.members)

    def bases(self, rows: Rows, n_rows: int) -> NDArray[Any]:
        """Returns each row's base value: the expected value plus any offset of the row."""
        bases = np.tile(self.by_output(), (n_rows, 1))
        if rows.offset is not None:
            bases += self.shifts(rows)
        return bases if bases.shape[1] > 1 else bases[:, 0]

    def values(self, rows: Rows, table: Table, y: Any, interactions: bool) -> tuple[Any, Any]:
        """Returns the values by row and, for a loss, each row's base value."""
        explainer, base = self.explainer, None
        if self.model_output == "log_loss":
            labels = labels_of(y, rows, interactions)
            values, base = explainer.losses(table, labels, self.runtime, by_objective=True)
        elif not interactions and self._stays_sparse(rows):
            values, X = explainer.sparse(table, self.runtime), rows.source
            values = type(X)(values) if X.format in ("csr", "csc") else values
        else:
            values = explainer.values(table, self.runtime, interactions)
        values = values.astype(self.dtype, copy=False)
        if self.has_both_classes:
            values = array_module(values).stack([0 - values, values], axis=-1)
        return values, base

    def explanation(
        self, rows: Rows, table: Table, values: Any, base: Any, names: list[Any] | None
    ) -> Any:
        base = self.bases(rows, table.n_rows) if base is None else base
        names = self._feature_names(rows, table, names)
        return build_explanation(
            self.explainer, table, values, base, names, is_single=rows.is_single
        )

    def _stays_sparse(self, rows: Rows) -> bool:
        is_sparse_lightgbm = self.library == "lightgbm" and sparse.issparse(rows.source)
        return is_sparse_lightgbm and len(self.by_output()) == 1 and not rows.is_single

    def _feature_names(self, rows: Rows, table: Table, given: list[Any] | None) -> Any:
        if not self.explainer.ensemble.has_steps and table.header is not None:
            return list(table.header)
        known = list(rows.names or self.explainer.selection.group_names)
        return list(given or ()) or (None if known == default_names(len(known)) else known)


def check_offset(rows: Rows, library: str | None, model_output: str | int) -> None:
    """Raises ``ValueError`` if the rows have an offset that the values cannot follow.

    In raw units an offset moves only the base value. In other units it would change the values too.
    """
    if rows.offset is None:
        return
    if library != rows.offset_for:
        raise ValueError(
            f"These rows have an offset, which only a single {rows.offset_for} model can be given. "
            "Pass the rows without it."
        )
    if model_output != "raw":
        raise ValueError(
            f'These rows have an offset, which model_output="{model_output}" cannot follow. Use '
            'model_output="raw", or pass the rows without it.'
        )


def labels_of(y: Any, rows: Rows, interactions: bool = False) -> Any:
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
