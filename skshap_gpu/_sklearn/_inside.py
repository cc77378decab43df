"""What ``TreeExplainer`` needs of a transformer beyond its public interface."""

from __future__ import annotations

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np

from skshap_gpu._explain._selection import Selection
from skshap_gpu._forest import Floats
from skshap_gpu._inputs import Table
from skshap_gpu._models._ensemble import Ensemble
from skshap_gpu._models._given import table_for_model
from skshap_gpu._sklearn._transformer import ShapTransformer


@dataclass(frozen=True)
class Inside:
    transformer: ShapTransformer

    def fit(self, X: Any, weights: Floats | None, checks_predictions: bool) -> ShapTransformer:
        """``weights`` are the background's. A model from a file has no predictions to check."""
        self.transformer._background_weights = weights
        self.transformer._checks_predictions = checks_predictions
        return self.transformer.fit(X)

    @property
    def checks_predictions(self) -> bool:
        return self.transformer._checks_predictions

    @property
    def ensemble(self) -> Ensemble:
        return self.transformer._fitted.explainer.ensemble

    @property
    def selection(self) -> Selection:
        return self.transformer._fitted.selection

    def table(self, X: Any) -> Table:
        return table_for_model(X, self.ensemble, self.selection.features)

    def copy_for(self, table: Table, **parameters: Any) -> ShapTransformer:
        """One that takes the table without scikit-learn's warning that names came or went.
        Columns in another order are still refused."""
        own = copy.copy(self.transformer)
        own.__dict__.update(parameters)  # set_params takes longer than explaining a row
        own.__dict__.pop("feature_names_in_", None)
        if table.names:
            own.feature_names_in_ = np.array(table.names, object)
        return own
