"""scikit-survival's trees, forests and gradient boosting, on the risk score."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from skshap_gpu._common import Floats, class_names
from skshap_gpu._forest._links import IDENTITY, Link, LinkKind
from skshap_gpu._models._ensemble import Member, Rounds
from skshap_gpu._models._readers import _scikit_learn as sklearn
from skshap_gpu._models._readers._library import LabelSource, Library, inherited, parsing
from skshap_gpu._models._readers._nodes import build_forest, flatten

_BOOSTING = "GradientBoostingSurvivalAnalysis"


def read(model: Any, table: LabelSource) -> Member:
    with parsing("scikit-survival"):
        if f"sksurv.{_BOOSTING}" in class_names(model):
            return _read_boosting(model)
        first = getattr(model, "estimators_", [model])[0]
        return sklearn.mean_of_trees(model, _risk, accepts_nan=sklearn.takes_nan(first))


def _risk(tree: Any) -> Floats:
    """Returns each node's risk score: the cumulative hazard, summed over the times of events.

    A tree that was trained with ``low_memory`` stores that sum already.
    """
    hazard = tree.tree_.value[:, :, 0]
    return hazard if tree.low_memory else hazard.sum(1, where=tree.is_event_time_, keepdims=True)


def _read_boosting(model: Any) -> Member:
    trees = [each.tree_ for each in model.estimators_[:, 0]]
    # Dropout gives each tree a scale of its own.
    scales = model.learning_rate * getattr(model, "_scale", np.ones(len(trees)))
    values = [tree.value * scale for tree, scale in zip(trees, scales, strict=False)]
    forest = build_forest(
        replace(sklearn.nodes_of(trees), value=flatten(values, float)),
        n_features=model.n_features_in_,
        base=sklearn.constant_start(model),
        tree_output=np.zeros(len(trees), np.int64),
        float32_input=True,
        # Every loss but Cox's predicts a time, whose logarithm the trees add up to.
        link=IDENTITY if model.loss == "coxph" else Link(LinkKind.LOG),
    )
    rules = sklearn.rules_of(model, {}, accepts_nan=False, accepts_inf=False)
    return sklearn.member_of(Rounds.of(forest), rules)


def predict_raw(model: Any, member: Member, X: Any) -> Any:
    predicted = inherited(sklearn.quiet(model), "predict", "sksurv")(X)
    return predicted if member.forest.link == IDENTITY else np.log(predicted)


SCIKIT_SURVIVAL = Library(
    package="sksurv",
    title="scikit-survival",
    classes=("RandomSurvivalForest", "ExtraSurvivalTrees", "SurvivalTree", _BOOSTING),
    is_fitted=sklearn.is_fitted,
    columns=sklearn.columns,
    read=read,
    predict_raw=predict_raw,
)
