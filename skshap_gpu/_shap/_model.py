"""``TreeExplainer.model``: the trees as they were read, with the ``predict`` of shap's."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from skshap_gpu._common import Floats
from skshap_gpu._explain._explainer import Explainer
from skshap_gpu._explain._request import _check_links
from skshap_gpu._explain._targets import loss_classes, loss_labels
from skshap_gpu._forest._trees import predict_raw
from skshap_gpu._inputs._table import Table
from skshap_gpu._models._ensemble import Units
from skshap_gpu._models._output import OutputTransform
from skshap_gpu._shap._answers import Answers, labels_of
from skshap_gpu._shap._options import check_output, units_for
from skshap_gpu._shap._rows import Rows

_MODEL_TYPES = ("xgboost", "lightgbm", "catboost", "gpboost", "pyspark")


@dataclass(frozen=True, eq=False)
class TreeModel:
    """The model that a ``TreeExplainer`` explains."""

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
        self, X: Any, y: Any = None, output: str | None = None, tree_limit: int | None = None
    ) -> Any:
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
        if chosen == "log_loss":
            found = _losses(explainer, table, labels_of(y, rows))[:, None]
        else:
            found = _predicted(explainer, table, units_for(self._model, chosen))
        # As in shap, a booster's "predict_proba" has both classes in its values, but not here.
        if answers.is_share and chosen != "log_loss":
            found = np.hstack([1 - found, found])
        if found.shape[1] > 1:
            return found
        return found[0, 0] if rows.is_single else found[:, 0]


def _raw_by_term(explainer: Explainer, table: Table) -> list[Floats]:
    ensemble = explainer.ensemble
    values, runs = ensemble.used_values(table), iter(ensemble.used_runs)
    return [
        np.sum([predict_raw(m.forest, values[:, next(runs)], m.used) for m in term.members], axis=0)
        for term in ensemble.terms
    ]


def _through(transform: OutputTransform, raw: list[Floats]) -> Floats:
    fed = (route.outputs for route in transform.routes)
    return transform.points([r[:, outputs] for r, outputs in zip(raw, fed, strict=True)]).prediction


def _predicted(explainer: Explainer, table: Table, units: Units) -> Floats:
    """Returns the explainer's outputs as (rows, outputs)."""
    ensemble, outputs = explainer.ensemble, explainer.solver.request.outputs
    if units == "raw":
        if ensemble.why_no_raw_output:
            raise ValueError(f"{ensemble.why_no_raw_output}, so it has no raw output.")
        return np.sum(_raw_by_term(explainer, table), axis=0)[:, outputs]
    _check_links(ensemble, "predict", units == "probability")
    explainer._verify(table, units)
    return _through(OutputTransform.of(ensemble), _raw_by_term(explainer, table))[:, outputs]


def _losses(explainer: Explainer, table: Table, y: Any) -> Floats:
    ensemble = explainer.ensemble
    classes = loss_classes(ensemble, explainer.estimator, explainer.classes, by_objective=True)
    _check_links(ensemble, "predict", classes is not None)
    transform = OutputTransform.of(ensemble, "squared" if classes is None else "log")
    assert transform.loss is not None
    predicted = _through(transform, _raw_by_term(explainer, table))
    return transform.loss(predicted, loss_labels(y, table, classes))
