"""Checks shap's options, and warns of those that are not honoured."""

from __future__ import annotations

from typing import Any

from skshap_gpu._basics._options import is_integer, is_listing
from skshap_gpu._basics._warnings import warn

# What the transformer is asked for. Its losses do not depend on that.
TRANSFORMER_OUTPUTS = {
    "raw": "raw",
    "predict": "response",
    "probability": "probability",
    "predict_proba": "probability",
    "log_loss": "raw",
}
_PERTURBATIONS = ("auto", "interventional", "tree_path_dependent")


def _check_choice(name: str, value: Any, choices: Any) -> None:
    if not isinstance(value, str) or value not in choices:
        listed = ", ".join(f'"{choice}"' for choice in choices)
        raise ValueError(f"{name} must be one of {listed}; got {value!r}.")


class NoBackgroundError(ValueError):
    pass


def settle_perturbation(feature_perturbation: Any, model_output: Any, has_data: bool) -> str:
    _check_choice("feature_perturbation", feature_perturbation, _PERTURBATIONS)
    _check_choice("model_output", model_output, TRANSFORMER_OUTPUTS)
    if has_data and feature_perturbation != "tree_path_dependent":
        return "interventional"
    if model_output not in ("raw", "predict"):
        raise NoBackgroundError(
            f'model_output="{model_output}" needs a background. Pass its rows as data, with '
            'feature_perturbation="auto" or "interventional".'
        )
    if has_data:
        warn(
            'With feature_perturbation="tree_path_dependent", data is not used: branches are '
            "weighted as in training, where shap counts the rows of data. Leave data out, or set "
            'feature_perturbation="interventional" to explain against it.'
        )
    elif feature_perturbation == "interventional":
        warn(
            'feature_perturbation="interventional" needs a background, so these values are '
            'path-dependent. Pass data, or set feature_perturbation="auto".',
            FutureWarning,
        )
    return "tree_path_dependent"


def warn_of_link(link: Any, linearize_link: Any) -> None:
    if getattr(link, "__name__", link) not in (None, "identity") or linearize_link:
        warn(
            "link and linearize_link have no effect on tree SHAP values, here or in shap. Choose "
            "the units with model_output."
        )


def warn_of_approximate(approximate: Any) -> None:
    if approximate:
        warn(
            "approximate=True gives exact SHAP values here, which differ from shap's "
            "approximation. Leave it out."
        )


def settle_tree_limit(tree_limit: Any) -> int | None:
    """-1 for every tree. The boosters also write that as 0."""
    if tree_limit is None:
        return None
    if not is_integer(tree_limit):
        raise ValueError(
            f"tree_limit must be None, a number of trees, or -1 for all; got {tree_limit!r}."
        )
    return int(tree_limit) if tree_limit > 0 else -1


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
