"""NGBoost. Each parameter of the distribution is an output, on the scale used for boosting."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
from sklearn.utils import check_array

from skshap_gpu._common import is_sklearn
from skshap_gpu._forest._links import IDENTITY, Link, LinkKind, logistic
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
        link = _link(model.Dist, n_outputs)
        # Among several classes, the first has no parameter and a logit of zero.
        n_fixed = int(link.kind is LinkKind.SOFTMAX)
        forest = build_forest(
            replace(nodes, feature=flatten(features, int), value=flatten(values, float)),
            n_features=model.n_features,
            base=np.pad(np.zeros(n_outputs) + np.ravel(model.init_params), (n_fixed, 0)),
            tree_output=n_fixed + np.arange(len(learners)) % n_outputs,
            float32_input=True,
            link=link,
        )
        rules = rules_of(model, {}, accepts_nan=takes_nan(learners[0]), accepts_inf=False)
        return member_of(Rounds.of(forest, n_outputs, limit_counts_rounds=True), rules)


def _link(distribution: Any, n_parameters: int) -> Link:
    """Returns the link from the distribution's parameters to the prediction.

    A regressor predicts the distribution's mean. If the distribution has one parameter, a few trial
    values show how the mean depends on that parameter.
    """
    if distribution.__name__ == "Categorical":
        return logistic() if n_parameters == 1 else Link(LinkKind.SOFTMAX)
    if n_parameters == 1:
        raw = np.linspace(-2, 2, 5)
        with suppress(Exception):  # A user's distribution need not have a mean.
            mean = distribution(raw[None]).predict()
            for link, expected in [(IDENTITY, raw), (Link(LinkKind.LOG), np.exp(raw))]:
                if np.allclose(mean, expected):
                    return link
    return Link.other(f"that of {distribution.__name__}")


def predict_raw(model: Any, member: Member, X: Any) -> Any:
    # NGBoost's predict converts X in the same way.
    X = check_array(X, accept_sparse=True, ensure_all_finite="allow-nan")
    raw = model.pred_param(X)
    return np.pad(raw, ((0, 0), (member.forest.n_outputs - raw.shape[1], 0)))


NGBOOST = Library(
    package="ngboost",
    title="NGBoost",
    classes=("NGBClassifier", "NGBRegressor", "NGBSurvival", "NGBoost"),
    is_fitted=lambda model: bool(getattr(model, "base_models", None)),
    columns=lambda model: (model.n_features, []),
    read=read,
    predict_raw=predict_raw,
)
