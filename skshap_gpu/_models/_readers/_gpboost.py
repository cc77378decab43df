"""GPBoost's trees, which are saved in LightGBM's format. Random effects are not explained."""

from __future__ import annotations

from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np
from sklearn.utils import check_array

from skshap_gpu._common import class_names, warn
from skshap_gpu._forest._links import Link
from skshap_gpu._models._ensemble import Member
from skshap_gpu._models._readers._library import LabelSource, RefusedModelError, inherited
from skshap_gpu._models._readers._lightgbm import LIGHTGBM, convert
from skshap_gpu._models._rounding import OBJECT_ARRAY, OTHER_FRAME, PANDAS_FRAME


def _booster(model: Any) -> Any:
    return model if hasattr(model, "model_to_string") else model._Booster


def read(model: Any, table: LabelSource) -> Member:
    booster, link = _booster(model), None
    # Saving a model with random effects makes GPBoost predict for all of its training rows, which
    # it may have freed. So the trees are saved from a stand-in that has no random effects.
    trees_alone = SimpleNamespace(**vars(booster) | {"has_gp_model": False})
    text = type(booster).model_to_string(trees_alone, num_iteration=-1)
    if "\n[use_nesterov_acc: 1]" in text:
        raise RefusedModelError(
            "This GPBoost model adds momentum as it predicts, so its prediction is not the sum of "
            "the trees that it stores. Train it with use_nesterov_acc=False."
        )
    if booster.has_gp_model:
        link = Link.other("that of GPBoost's random effects")
        warn(
            "The values explain this GPBoost model's trees, and not its random effects. They add "
            "up to the Booster's predict(X, ignore_gp_model=True, pred_latent=True)."
        )
    rounded = [PANDAS_FRAME, OBJECT_ARRAY if model is booster else OTHER_FRAME]
    member = convert(text, table, "GPBoost", link, rounded)
    return member.with_rounds(booster.best_iteration) if booster.best_iteration > 0 else member


def predict_raw(model: Any, member: Member, X: Any) -> Any:
    assert member.rounds is not None
    n_rounds = member.forest.n_trees // member.forest.n_outputs
    if model is not (booster := _booster(model)) and "pandas.DataFrame" not in class_names(X):
        # GPBoost's estimators convert X in the same way.
        X = check_array(X, accept_sparse=True, ensure_all_finite=False)
    raw = inherited(booster, "predict", "gpboost")(
        X, num_iteration=n_rounds, pred_latent=True, ignore_gp_model=True, num_threads=1
    )
    if isinstance(raw, dict):  # The trees of mean_scale_regression add up to a log variance.
        raw = np.c_[raw["pred_mean"], np.log(raw["pred_var"])]
    return raw / max(n_rounds, 1) if member.rounds.is_mean else raw


GPBOOST = replace(
    LIGHTGBM,
    package="gpboost",
    title="GPBoost",
    classes=("GPBoostClassifier", "GPBoostRegressor", "GPBoostRanker", "GPBoostModel", "Booster"),
    is_fitted=lambda model: _booster(model) is not None,
    read=read,
    predict_raw=predict_raw,
    loaders={},
)
