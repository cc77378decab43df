"""``TreeExplainer.model``, which predicts from the trees as they were read."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from skshap_gpu._inputs._table import Table
from skshap_gpu._shap._answers import Answers, check_offset, labels_of
from skshap_gpu._shap._options import check_output, units_for
from skshap_gpu._shap._rows import Rows
from skshap_gpu._types import (
    Label,
    ShapOutput,
    ShapRows,
    Target,
    Values,
)

_MODEL_TYPES = ("xgboost", "lightgbm", "catboost", "gpboost", "pyspark")


@dataclass(frozen=True, eq=False)
class TreeModel:
    """The model that a ``TreeExplainer`` explains, with the members of shap's ``TreeEnsemble``."""

    model_output: str | int
    _model: Any = field(repr=False)
    _library: str | None = field(repr=False)
    _prepare: Callable[[Any, Any], tuple[Answers, Rows, Table]] = field(repr=False)

    @property
    def model_type(self) -> str:
        """The library of a booster or of a Spark model, and "internal" for any other."""
        return self._library if self._library in _MODEL_TYPES else "internal"

    @property
    def original_model(self) -> Any:
        """The model as it was given, or the ``Booster`` inside a scikit-learn wrapper."""
        model = self._model
        if hasattr(type(model), "get_booster"):
            return model.get_booster()
        return model.booster_ if hasattr(type(model), "booster_") else model

    def predict(
        self,
        X: ShapRows,
        y: Target | Label | None = None,
        output: ShapOutput | None = None,
        tree_limit: int | None = None,
    ) -> Values:
        """Return what each row's values and ``expected_value`` add up to.

        Parameters
        ----------
        X, y, tree_limit
            As for ``shap_values``.
        output : str, default=None
            Another ``model_output`` than the explainer's. None of them needs a background.

        Returns
        -------
        outputs : array of shape (n_samples,) or (n_samples, n_outputs)
            A number for a single row with one output.
        """
        chosen = self.model_output if output is None else check_output(output)
        answers, rows, table = self._prepare(X, tree_limit)
        explainer, table = answers.explainer, table.on_host()
        units = units_for(self._model, chosen)
        check_offset(rows, self._library, chosen)
        if chosen == "log_loss":
            found = explainer.predict_losses(table, labels_of(y, rows), answers.runtime)[:, None]
        else:
            found = explainer.predict(table, answers.runtime, units)
        if rows.offset is not None:
            found = found + answers.shifts(rows)
        # As in shap, a booster's "predict_proba" has both classes in its values, but not here.
        if answers.is_share and chosen != "log_loss":
            found = explainer.ensemble.for_both_classes(found)
        if found.shape[1] > 1:
            return found
        return found[0, 0] if rows.is_single else found[:, 0]
