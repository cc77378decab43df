"""Refuses a model that cannot be explained. Only types are examined, so no training is needed."""

from __future__ import annotations

import math
from collections.abc import Iterator
from numbers import Real
from typing import Any

import numpy as np

from skshap_gpu._common import class_names
from skshap_gpu._models._readers import library_of, supported_library
from skshap_gpu._models._unwrap import (
    is_collection,
    is_path,
    is_stack,
    is_trained,
    is_weighted_sum,
    unwrap,
)
from skshap_gpu._models._wrappers._final_estimators import check_stack
from skshap_gpu._models._wrappers._kinds import wrapper_of

_ONE_MEMBER = "Explain one fitted member instead, such as model.estimators_[0]."
_CHAIN = "each member reads the predictions of those before it. Use a MultiOutput wrapper instead."
_CUML = "its trees are read through treelite. Pass model.as_treelite()."
_REFUSALS = {
    "sklearn.AdaBoostRegressor": f"it predicts the median of its trees, not a sum. {_ONE_MEMBER}",
    "sklearn.ClassifierChain": _CHAIN,
    "sklearn.RegressorChain": _CHAIN,
    "sklearn.OneVsOneClassifier": f"it counts votes, which are no sum of trees. {_ONE_MEMBER}",
    "cuml.RandomForestClassifier": _CUML,
    "cuml.RandomForestRegressor": _CUML,
    "pyspark.PipelineModel": (
        "its stages run only in Spark. Pass model.stages[-1], and give skshap_gpu.spark.transform "
        "the frame that model.transform returns."
    ),
    "pyspark.CrossValidatorModel": "it only holds the model. Pass model.bestModel.",
    "pyspark.TrainValidationSplitModel": "it only holds the model. Pass model.bestModel.",
    "pyspark.Estimator": "it is not trained. Pass the model that its fit returns in Spark.",
}


def check_explainable(estimator: Any) -> None:
    """Raises ``TypeError`` unless the estimator combines tree models into a sum of trees."""
    model = unwrap(estimator)[1]
    if library_of(model) or is_path(model):
        return
    name, names = type(model).__name__, class_names(model)
    if reason := next(filter(None, map(_REFUSALS.get, names)), None):
        raise TypeError(f"{name} cannot be explained: {reason}")
    if (wrapper := wrapper_of(model)) is None:
        supported_library(model)
        return
    if "sklearn.VotingClassifier" in names and model.voting != "soft":
        raise TypeError(
            f"{name} with hard voting cannot be explained: a majority is no sum of trees. Use "
            f'voting="soft". Or: {_ONE_MEMBER}'
        )
    if is_stack(model):
        check_stack(model)
    if is_weighted_sum(model):
        _check_weights(model)
    if not (members := list(wrapper.given(model))):
        raise ValueError(f"This {name} holds no models. Give it at least one.")
    for member in members:
        _check_member(member, name, must_be_fitted=is_collection(model))
        if "sklearn.AdaBoostClassifier" in names and not _is_one_tree(member):
            raise TypeError(
                f"This {name} cannot be explained: the class that a {type(member).__name__} votes "
                f"for is no sum of trees. Boost a DecisionTreeClassifier. Or: {_ONE_MEMBER}"
            )


def tree_models(estimator: Any) -> Iterator[Any]:
    """Yields the tree models that were given to the estimator, however deeply they are wrapped."""
    model = unwrap(estimator)[1]
    if (wrapper := wrapper_of(model)) is None:
        yield model
    else:
        for member in wrapper.given(model):
            yield from tree_models(member)


def _check_weights(model: Any) -> None:
    models, weights = model.models, np.asarray(model.weights, object)
    if not isinstance(models, list | tuple):
        raise TypeError(
            f"WeightedSum takes a list of fitted models; got {type(models).__name__}. Write it as "
            "in WeightedSum([new, old], [1, -1])."
        )
    if weights.shape != (len(models),) or not all(
        isinstance(weight, Real) and math.isfinite(weight) for weight in weights
    ):
        raise ValueError(
            f"WeightedSum needs one finite number for each of its {len(models)} models; got "
            f"weights={model.weights!r}."
        )
    if models and not any(weights):
        raise ValueError("Every weight of this WeightedSum is zero. Give some model a weight.")


def _is_one_tree(model: Any) -> bool:
    return "sklearn.DecisionTreeClassifier" in class_names(unwrap(model)[1])


def _check_member(member: Any, owner: str, must_be_fitted: bool) -> None:
    if member is None:
        raise TypeError(f"This {owner} was given no tree model to wrap. Give it one.")
    try:
        check_explainable(member)
    except TypeError as error:
        raise TypeError(
            f"This {owner} has a member that cannot be explained. Replace it, or explain the "
            f"other members one by one. {error}"
        ) from None
    if must_be_fitted and not is_trained(member):
        raise ValueError(
            f"A {owner} combines fitted models, but its {type(member).__name__} is not fitted. "
            "Train each first, or pass one unfitted model."
        )
