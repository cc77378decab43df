"""Finds the cases in which shap explains another quantity than ``TreeExplainer`` does.

shap is not wrong in these cases, so under ``accelerate_shap`` they are left to shap.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from skshap_gpu._common import class_names
from skshap_gpu._forest._links import IDENTITY, LinkKind
from skshap_gpu._models._ensemble import Ensemble
from skshap_gpu._models._readers import library_of
from skshap_gpu._shap._rows import has_offset

# For these models shap explains each group's outcome, but predict gives the groups' differences.
_BY_OUTCOME = {"causalml.CausalRandomForestRegressor", "causalml.CausalTreeRegressor"}
_SQUARED_ERRORS = (None, "regression", "regression_l2", "mse")


def differs_from_shap(model: Any, ensemble: Ensemble, model_output: str | int) -> bool:
    if (library := library_of(model)) is None:  # shap reads no pipeline or wrapper
        return False
    if _BY_OUTCOME.intersection(class_names(model)):
        return True
    if library.package in ("lightgbm", "gpboost"):
        member = ensemble.members[0]
        rounds = member.rounds
        assert rounds is not None
        # shap sums the rounds of a forest, and goes past a best round, as in a fold of lgb.cv.
        if rounds.is_mean or member.forest.n_trees < rounds.forest.n_trees:
            return True
    # shap divides a forest's probabilities by its number of targets.
    if isinstance(getattr(model, "classes_", None), list):
        return True
    return model_output == "log_loss" and _has_another_loss(model, ensemble)


def _has_another_loss(model: Any, ensemble: Ensemble) -> bool:
    # shap takes each class's probability for a log-odds, and gives a loss for each.
    if ensemble.link.kind is LinkKind.PROBABILITY:
        return True
    # shap takes a label for the position of its class.
    classes = np.asarray(getattr(model, "classes_", ()))
    if classes.dtype.kind in "iuf" and not np.array_equal(classes, np.arange(len(classes))):
        return True
    # Where a criterion or a parameter suggests it, shap gives the squared error of the raw output.
    kinds = class_names(model)
    if "sklearn.GradientBoostingClassifier" in kinds:
        return getattr(model, "criterion", None) == "friedman_mse"
    if "lightgbm.Booster" in kinds:
        return model.params.get("objective") in _SQUARED_ERRORS and ensemble.link != IDENTITY
    is_squared = "lightgbm.LGBMRegressor" in kinds and model.objective in _SQUARED_ERRORS
    return is_squared and ensemble.link != IDENTITY


def reads_rows_otherwise(model: Any, X: Any) -> bool:
    """Returns whether shap would read X differently.

    shap takes the first row's offset for all rows. It also gives a DMatrix to the booster
    unchanged, and so ignores the model's ``missing``.
    """
    if "xgboost.DMatrix" not in class_names(X):
        return has_offset(X)
    missing = getattr(model, "missing", None)
    return has_offset(X) or not (missing is None or np.isnan(missing))
