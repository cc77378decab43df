"""``WeightedSum``, a fitted model that adds up the outputs of other fitted models."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

from numpy.typing import NDArray
from sklearn.base import BaseEstimator

from skshap_gpu._common import Floats
from skshap_gpu._engines._engine import on_the_cpu
from skshap_gpu._explain._origin import Origin
from skshap_gpu._explain._predictor import Predictor
from skshap_gpu._explain._prepare import check_not_empty
from skshap_gpu._explain._request import check_units
from skshap_gpu._inputs._table import Table
from skshap_gpu._models._ensemble import FittedModel, Units
from skshap_gpu._models._given import table_for_fit
from skshap_gpu._models._output import OutputTransform
from skshap_gpu._models._read import read
from skshap_gpu._models._wrappers._support import check_explainable
from skshap_gpu._types import Model, TableLike


class WeightedSum(BaseEstimator):
    """A fitted model whose output is the weighted sum of other models' outputs.

    Pass it to ``ShapTransformer`` to explain a blend of models. What is added up follows
    ``model_output``, so "probability" explains the weighted sum of the probabilities. With the
    weights ``[1, -1]``, the values say why two models score a row differently.

    Parameters
    ----------
    models : list
        Fitted models, pipelines or paths of saved models, from any supported libraries. They must
        have the same outputs and classes. If they were trained on different columns, X has to be a
        frame, from which each takes its own by name.
    weights : list of float
        One for each model. They may be negative, and are not scaled to add up to 1.

    Notes
    -----
    The methods that predict read the models' trees at each call, so give them all rows at once.

    Examples
    --------
    >>> from lightgbm import LGBMRegressor
    >>> from sklearn.datasets import load_diabetes
    >>> from skshap_gpu import ShapTransformer, WeightedSum
    >>> X, y = load_diabetes(return_X_y=True, as_frame=True)
    >>> old = LGBMRegressor(verbose=-1).fit(X[["age", "bmi"]], y)
    >>> new = LGBMRegressor(verbose=-1).fit(X, y)
    >>> change = WeightedSum([new, old], [1, -1])
    >>> shap = ShapTransformer(change, background=100).fit(X)
    >>> totals = shap.transform(X).sum(axis=1) + shap.expected_value_
    >>> bool(abs(totals - (new.predict(X) - old.predict(X[["age", "bmi"]]))).max() < 1e-3)
    True
    """

    def __init__(self, models: Sequence[Model], weights: Sequence[float] | NDArray[Any]) -> None:
        self.models = models
        self.weights = weights

    def fit(self, X: object = None, y: object = None) -> Self:
        """Check the models and the weights. Nothing is trained, and X and y are ignored."""
        check_explainable(self)
        return self

    def predict(self, X: TableLike) -> Floats:
        """Return the weighted sum of the predictions of regressors.

        Parameters
        ----------
        X : table of shape (n_samples, n_features)
            With the columns of all the models.

        Returns
        -------
        predictions : ndarray of shape (n_samples,) or (n_samples, n_outputs)
            The last axis is there only if there are several targets.
        """
        model, table = self._read(X)
        if model.classes is not None:
            raise ValueError(
                "This WeightedSum holds classifiers, whose classes cannot be added up. Use "
                "predict_proba or decision_function."
            )
        return _without_single_axis(_predict(model, table, "response"))

    def predict_proba(self, X: TableLike) -> Floats:
        """Return the weighted sum of the probabilities of classifiers.

        Parameters
        ----------
        X : table of shape (n_samples, n_features)
            With the columns of all the models.

        Returns
        -------
        probabilities : ndarray of shape (n_samples, n_classes)
            They are true probabilities only if the weights are positive and add up to 1.
        """
        model, table = self._read(X)
        found = _predict(model, table, "probability")
        return found if found.shape[1] > 1 else model.ensemble.for_both_classes(found)

    def decision_function(self, X: TableLike) -> Floats:
        """Return the weighted sum of the raw outputs, such as log-odds.

        Parameters
        ----------
        X : table of shape (n_samples, n_features)
            With the columns of all the models.

        Returns
        -------
        outputs : ndarray of shape (n_samples,) or (n_samples, n_outputs)
            The last axis is there only if there are several outputs.
        """
        return _without_single_axis(_predict(*self._read(X), "raw"))

    def _read(self, X: TableLike) -> tuple[FittedModel, Table]:
        check_not_empty(table := table_for_fit(X, self).on_host())
        return read(self, table), table

    def __sklearn_is_fitted__(self) -> bool:
        return True

    def __sklearn_clone__(self) -> Self:
        # Cloning the models would lose their training, which nothing here can repeat.
        return type(self)(self.models, self.weights)


def _predict(model: FittedModel, table: Table, units: Units) -> Floats:
    ensemble = model.ensemble
    is_linked = check_units(ensemble, units, model.classes)
    Origin.of(model, units)
    transform = (OutputTransform.of if is_linked else OutputTransform.raw)(ensemble)
    return Predictor(ensemble).predict(table, transform, on_the_cpu())


def _without_single_axis(outputs: Floats) -> Floats:
    return outputs[:, 0] if outputs.shape[1] == 1 else outputs
