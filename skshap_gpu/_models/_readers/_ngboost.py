"""NGBoost. Each parameter of its distribution is an output, on the scale that it is boosted in."""

from __future__ import annotations

from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from skshap_gpu._common import is_sklearn
from skshap_gpu._forest._links import Link, logistic
from skshap_gpu._models._ensemble import Member, Rounds
from skshap_gpu._models._readers._library import LabelSource, Library, RefusedModelError, parsing
from skshap_gpu._models._readers._nodes import build_forest, flatten
from skshap_gpu._models._readers._scikit_learn import member_of, nodes_of, rules_of, takes_nan


def read(model: Any, table: LabelSource) -> Member:
    with parsing("NGBoost"):
        learners, n_outputs = list(chain(*model.base_models)), len(model.base_models[0])
        for learner in learners:
            if not is_sklearn(learner, "DecisionTreeRegressor"):
                raise RefusedModelError(
                    f"This {type(model).__name__} boosts a {type(learner).__name__}, which is no "
                    "single tree. Train it with a DecisionTreeRegressor as Base."
                )
        features, values = [], []
        for trees, scale, drawn in zip(
            model.base_models, model.scalings, model.col_idxs, strict=True
        ):
            features += [np.asarray(drawn)[each.tree_.feature.clip(0)] for each in trees]
            values += [each.tree_.value * (-model.learning_rate * scale) for each in trees]
        nodes = nodes_of([learner.tree_ for learner in learners])
        is_binary = model.Dist.__name__ == "Categorical" and n_outputs == 1
        forest = build_forest(
            replace(nodes, feature=flatten(features, int), value=flatten(values, float)),
            n_features=model.n_features,
            base=np.zeros(n_outputs) + model.init_params,
            tree_output=np.arange(len(learners)) % n_outputs,
            float32_input=True,
            link=logistic() if is_binary else Link(f"that of {model.Dist.__name__}"),
        )
        rules = rules_of(model, {}, accepts_nan=takes_nan(learners[0]), accepts_inf=False)
        return member_of(Rounds.of(forest, n_outputs, limit_counts_rounds=True), rules)


NGBOOST = Library(
    package="ngboost",
    title="NGBoost",
    classes=("NGBClassifier", "NGBRegressor", "NGBSurvival", "NGBoost"),
    is_fitted=lambda model: bool(getattr(model, "base_models", None)),
    columns=lambda model: (model.n_features, []),
    read=read,
    predict_raw=lambda model, member, rows: model.pred_param(rows),
)
