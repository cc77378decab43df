"""Checks shap's options, and translates them to the core's."""

from __future__ import annotations

from typing import Any, get_args

from skshap_gpu._common import check_choice, class_names, is_integer, is_listing, warn
from skshap_gpu._models._ensemble import Units
from skshap_gpu._models._read import ALL_TREES, predicts_probabilities, preview
from skshap_gpu._models._readers._tree_dicts import check_loss
from skshap_gpu._models._refusals import check_takes_background
from skshap_gpu._models._unwrap import is_collection, is_trained, unwrap
from skshap_gpu._models._wrappers._kinds import wrapper_of
from skshap_gpu._models._wrappers._support import check_explainable, tree_models
from skshap_gpu._types import (
    Perturbation,
    ShapOutput,
)

# The core's units for each of shap's outputs. A loss is the same in any units.
_UNITS: dict[str, Units] = {
    "raw": "raw",
    "predict": "response",
    "probability": "probability",
    "predict_proba": "probability",
    "log_loss": "raw",
}


def check_output(model_output: Any) -> str:
    check_choice("model_output", model_output, get_args(ShapOutput))
    return model_output


def parameter_of(model_output: str | int) -> int | None:
    """Returns the parameter of NGBoost's distribution that a numeric ``model_output`` chooses."""
    return None if isinstance(model_output, str) else int(model_output)


def settle_perturbation(
    model: Any, feature_perturbation: Any, model_output: Any, has_data: bool
) -> Perturbation:
    check_choice("feature_perturbation", feature_perturbation, get_args(Perturbation))
    is_parameter = is_integer(model_output) and "ngboost.NGBoost" in class_names(unwrap(model)[1])
    if not is_parameter:
        check_output(model_output)
    if has_data and feature_perturbation != "tree_path_dependent":
        return "interventional"
    if not is_parameter and model_output not in ("raw", "predict"):
        _check_background_would_help(model, model_output)
        raise ValueError(
            f'model_output="{model_output}" needs a background. Pass its rows as data, with '
            'feature_perturbation="auto" or "interventional".'
        )
    if feature_perturbation == "interventional":
        warn(
            'feature_perturbation="interventional" needs a background, so these values are '
            'path-dependent. Pass data, or set feature_perturbation="auto".',
            FutureWarning,
        )
    return "tree_path_dependent"


def check_link(link: Any) -> None:
    if getattr(link, "__name__", link) not in (None, "identity"):
        raise ValueError(
            "Tree SHAP values cannot follow a link, which shap ignores too. Leave it out, and "
            "choose the units with model_output."
        )


def warn_of_approximate(approximate: Any) -> None:
    if approximate:
        warn(
            "approximate=True gives exact SHAP values here, which differ from shap's "
            "approximation. Leave it out."
        )


def settle_tree_limit(tree_limit: Any) -> int | None:
    """Returns the limit in the core's terms. Both -1 and 0 mean all trees, as in the boosters."""
    if tree_limit is None:
        return None
    if not is_integer(tree_limit):
        raise ValueError(
            f"tree_limit must be None, a number of trees, or -1 for all; got {tree_limit!r}."
        )
    return int(tree_limit) if tree_limit > 0 else ALL_TREES


def settle_names(feature_names: Any) -> list[Any] | None:
    if feature_names is None:
        return None
    if not is_listing(feature_names):
        raise TypeError(f"feature_names must be a list of names; got {feature_names!r}.")
    return list(feature_names)


def check_names(feature_names: list[Any] | None, n_features: int) -> None:
    if feature_names is not None and len(feature_names) != n_features:
        raise ValueError(
            f"feature_names has {len(feature_names)} names, but the model has {n_features} "
            "features. Give one name for each."
        )


def _check_background_would_help(model: Any, model_output: str) -> None:
    """Raises if the model takes no background, so that no error advises the user to pass one."""
    check_explainable(model)
    if is_trained(model):
        subject = f'model_output="{model_output}" needs a background, which'
        check_takes_background(preview(model), subject)


def units_for(model: Any, model_output: str | int) -> Units:
    if not isinstance(model_output, str):
        return "raw"
    inner = unwrap(model)[1]
    if model_output == "predict" and predicts_probabilities(inner):
        raise ValueError(
            'model_output="predict" needs a regressor, as a class is no sum. Use "predict_proba" '
            'or "raw".'
        )
    if model_output == "log_loss":
        for each in tree_models(model):
            check_loss(each)
    if model_output == "log_loss" and wrapper_of(inner) and not is_collection(inner):
        # A mean of predictions has a loss, but may have no raw output.
        return "probability" if predicts_probabilities(inner) else "response"
    return _UNITS[model_output]
