"""The trees and forests of econml and causalml, whose outputs are effects of treatments."""

from __future__ import annotations

from typing import Any

import numpy as np

from skshap_gpu._common import Floats, class_names, warn
from skshap_gpu._models._ensemble import Member
from skshap_gpu._models._readers._library import LabelSource, Library, parsing
from skshap_gpu._models._readers._scikit_learn import columns, is_fitted, mean_of_trees, quiet

_NOT_THE_MEAN = "solves an equation over all its trees, and is not their mean"


def _read_econml(model: Any, table: LabelSource) -> Member:
    if hasattr(model, "estimators_") and "econml.RegressionForest" not in class_names(model):
        warn(
            f"The predict of a {type(model).__name__} {_NOT_THE_MEAN}. The values add up to "
            "predict_tree_average, which is."
        )
    with parsing("econml"):
        return mean_of_trees(
            model,
            lambda each: each.tree_.value[:, :, 0],
            float32_input=False,
            accepts_nan=False,
            sparse_absent="error",
        )


def _read_causalml(model: Any, table: LabelSource) -> Member:
    """Reads a model whose leaves hold each group's mean outcome, with the control group first."""

    def predicted(each: Any) -> Floats:
        outcomes = each.tree_.value[:, :, 0]
        if "causalml.CausalTreeRegressor" in class_names(each):
            effects = outcomes[:, 1:] - outcomes[:, :1]
            return np.hstack([outcomes, effects]) if each._with_outcomes else effects
        # An uplift tree may not have seen every group. A group that a leaf lacks counts as 0.
        shares = np.zeros((len(outcomes), len(model.classes_)))
        shares[:, list(map(list(model.classes_).index, each.classes_))] = np.nan_to_num(outcomes)
        return shares if each is model else shares[:, 1:] - shares[:, :1]

    with parsing("causalml"):
        return mean_of_trees(model, predicted, accepts_nan=_takes_nan(model))


def _takes_nan(model: Any) -> bool:
    try:
        quiet(model).predict(np.full((1, model.n_features_in_), np.nan))
    except ValueError:
        return False
    return True


def _tree_average(model: Any, member: Member, rows: Any) -> Any:
    return getattr(quiet(model), "predict_tree_average", model.predict)(rows)


ECONML = Library(
    package="econml",
    title="econml",
    classes=("CausalForest", "CausalIVForest", "RegressionForest", "BaseGRF", "GRFTree"),
    is_fitted=is_fitted,
    columns=lambda model: columns(getattr(model, "estimators_", [model])[0]),
    read=_read_econml,
    predict_raw=_tree_average,
    link_remedy=lambda model, link: (
        f'Its predict {_NOT_THE_MEAN}. Explain predict_tree_average, with model_output="raw".'
    ),
)
CAUSALML = Library(
    package="causalml",
    title="causalml",
    classes=(
        *("CausalRandomForestRegressor", "CausalTreeRegressor"),
        *("UpliftRandomForestClassifier", "UpliftTreeClassifier"),
    ),
    is_fitted=is_fitted,
    columns=columns,
    read=_read_causalml,
    predict_raw=lambda model, member, rows: quiet(model).predict(rows),
)
