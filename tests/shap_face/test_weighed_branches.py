"""``data`` with ``feature_perturbation="tree_path_dependent"``."""

import pickle
from functools import partial

import numpy as np
import pytest
from face_helpers import ARRAY, SCORE, X, assert_same, fitted
from sklearn.ensemble import RandomForestRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeRegressor

from skshap_gpu import TreeExplainer

weighed = partial(TreeExplainer, feature_perturbation="tree_path_dependent")


@pytest.mark.parametrize("library", ["lightgbm", "xgboost", "histogram", "boosting", "tree"])
def test_as_in_shap(library, device):
    shap, model = pytest.importorskip("shap"), fitted(library, "binary")
    data = np.r_[ARRAY, ARRAY[ARRAY[:, 0] > 0], ARRAY[ARRAY[:, 1] > 0]]  # which reach every leaf
    masker = shap.maskers.Independent(data, max_samples=len(data))
    theirs = shap.TreeExplainer(model, masker, feature_perturbation="tree_path_dependent")
    ours = weighed(model, data, device=device)
    assert_same(ours.shap_values(X[:9]), theirs.shap_values(X[:9]))
    assert_same(np.ravel(ours.expected_value), np.ravel(theirs.expected_value))
    assert np.abs(ours.shap_values(X[:9]) - TreeExplainer(model).shap_values(X[:9])).max() > 1e-3


@pytest.mark.parametrize("library", ["lightgbm", "xgboost", "catboost", "forest"])
def test_rows_that_miss_leaves_with_a_limit_and_a_pickle(library):
    model = fitted(library, "multiclass")
    explainer = pickle.loads(pickle.dumps(weighed(model, X[:3])))
    for limit in (None, 3):
        values = explainer.shap_values(X, tree_limit=limit)
        outputs = explainer.model.predict(X, tree_limit=limit)
        assert_same(explainer.expected_value, outputs[:3].mean(axis=0))
        assert_same(values.sum(axis=1) + explainer.expected_value, outputs)


def test_the_training_rows_give_the_usual_values_of_a_list_of_pipelines():
    last = DecisionTreeRegressor(max_depth=4), RandomForestRegressor(2, bootstrap=False)
    models = [make_pipeline(StandardScaler(), each).fit(X, SCORE) for each in last]
    assert_same(weighed(models, X).shap_values(X[:9]), TreeExplainer(models).shap_values(X[:9]))


def test_a_summarys_weights_count():
    summary = pytest.importorskip("shap").kmeans(ARRAY, 4)
    summary.weights, model = np.arange(1, 5), fitted("lightgbm", "regression")
    repeated = np.repeat(summary.data, summary.weights, axis=0)
    assert_same(weighed(model, summary).shap_values(X), weighed(model, repeated).shap_values(X))
