"""The transformer inside scikit-learn's own tools: searches, routing, folds and selection."""

import numpy as np
import pandas as pd
import pytest
import sklearn
from numpy.testing import assert_array_equal
from scipy import sparse
from sklearn.base import clone
from sklearn.compose import ColumnTransformer
from sklearn.feature_selection import RFE, SelectFromModel
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold
from sklearn.pipeline import Pipeline, make_pipeline, make_union
from sklearn.preprocessing import StandardScaler
from sklearn.utils.validation import has_fit_parameter
from transformer_helpers import (
    LIBRARIES,
    NO_WARNINGS,
    assert_close,
    classes_of,
    numbers,
    one_hot,
    people,
    quick,
    small_model,
    totals,
)

from skshap_gpu import ShapTransformer

pytestmark = NO_WARNINGS


@pytest.fixture(params=[False, True], ids=["routing off", "routing on"])
def routing(request):
    with sklearn.config_context(enable_metadata_routing=request.param):
        yield request.param


# Features for a linear model


@pytest.mark.slow
def test_a_parallel_search_tunes_the_default_model(tmp_path):
    X, y = people()
    steps = [("shap", ShapTransformer(device="cpu")), ("linear", LogisticRegression())]
    grid = {"shap__estimator__n_estimators": [1, 20], "shap__estimator__max_depth": [2]}
    search = GridSearchCV(
        Pipeline(steps, memory=str(tmp_path)), grid, cv=2, n_jobs=2, scoring="neg_log_loss"
    ).fit(X, classes_of(y, ["no", "yes"]))
    few, many = search.cv_results_["mean_test_score"]
    assert many > few + 0.05
    assert search.best_estimator_["shap"].estimator_.n_estimators == 20
    assert search.best_estimator_["shap"].estimator is None


def test_a_search_swaps_and_tunes_models():
    X, y = people()
    pipeline = Pipeline([("shap", ShapTransformer()), ("linear", Ridge())])
    grid = {"shap__estimator": [small_model("xgboost")], "shap__estimator__max_depth": [1, 4]}
    search = GridSearchCV(pipeline, grid, cv=2, error_score="raise").fit(X, y)
    assert search.best_estimator_["shap"].estimator_.max_depth == 4


@pytest.mark.parametrize("holder", ["memory", "columns", "union"])
def test_tools_that_clone_keep_a_fitted_model(holder, tmp_path):
    X, y = numbers()
    transformer = ShapTransformer(small_model("xgboost").fit(X, y).get_booster())
    tool = {
        "memory": make_pipeline(transformer, "passthrough", memory=str(tmp_path)),
        "columns": ColumnTransformer([("shap", transformer, [0, 1, 2, 3])]),
        "union": make_union(transformer),
    }[holder]
    assert_array_equal(clone(tool).fit_transform(X, -y), transformer.fit_transform(X))


@pytest.mark.parametrize("inner", ["default", "model", "pipeline"])
def test_sample_weight_reaches_the_model_and_its_folds(routing, inner):
    X, y = numbers()
    y[100:] += 100
    weight = np.where(np.arange(200) < 100, 1, 1e-9)
    model, scaler, linear = small_model("xgboost"), StandardScaler(), Ridge()
    if routing:
        model.set_fit_request(sample_weight=True)
        scaler.set_fit_request(sample_weight=False)
        linear.set_fit_request(sample_weight=False)
    estimator = {"default": None, "model": model, "pipeline": make_pipeline(scaler, model)}[inner]
    transformer = ShapTransformer(estimator, cv=2, include_bias=True)
    name = "sample_weight" if routing else "shap__sample_weight"
    Pipeline([("shap", transformer), ("linear", linear)]).fit(X, y, **{name: weight})
    assert transformer.expected_value_[0] < 25
    assert transformer.fit_transform(X, y, sample_weight=pd.Series(weight))[:, -1].max() < 25


def test_routing_follows_the_models_alias():
    X, y = numbers()
    with sklearn.config_context(enable_metadata_routing=True):
        transformer = ShapTransformer(small_model("forest").set_fit_request(sample_weight="trust"))
        assert transformer.fit(X, y, trust=1.0 * (y > 4)).expected_value_[0] > 4
        with pytest.raises(TypeError, match="not routed"):
            transformer.fit(X, y, doubt=y)


def rounds_of(model):
    for name in ("best_iteration", "best_iteration_", "n_iter_"):
        if hasattr(model, name):
            return getattr(model, name)


@pytest.mark.slow
@pytest.mark.parametrize("library", ["default", *LIBRARIES[:4]])
@pytest.mark.parametrize("has_steps", [False, True])
def test_a_validation_set_stops_training(routing, library, has_steps):
    (X, y), (X_val, y_val) = people(), people(seed=1)
    noise = np.random.default_rng(0).normal(0, 1.5, (2, 240))
    y, y_val = classes_of(y + noise[0], ["no", "yes"]), classes_of(y_val + noise[1], ["no", "yes"])
    model = None
    if library != "default":
        size = {"catboost": "iterations", "histogram": "max_iter"}.get(library, "n_estimators")
        model = small_model(library, "Classifier", **{size: 90, "learning_rate": 0.2})
        if library == "histogram" and not has_fit_parameter(model, "X_val"):
            pytest.skip("this version takes no validation set")
        model = make_pipeline(one_hot(0), model) if has_steps else model
    transformer, prefix = ShapTransformer(model), "" if routing else "shap__"
    pipeline = Pipeline([("shap", transformer), ("linear", LogisticRegression())])
    pipeline.fit(X, y, **{f"{prefix}X_val": X_val, f"{prefix}y_val": y_val})
    trained = transformer.estimator_
    assert 1 < rounds_of(trained[-1] if isinstance(trained, Pipeline) else trained) < 60


def test_class_weights_keep_their_classes_with_a_validation_set():
    X, y = numbers()
    y = classes_of(y, [1, 2])
    model = small_model("lightgbm", "Classifier", class_weight={1: 20})
    transformer = ShapTransformer(model).fit(X, y, X_val=X, y_val=y)
    assert_close(totals(transformer, X), model.fit(X, y).predict(X, raw_score=True))


def test_a_logging_callback_does_not_turn_early_stopping_off():
    import lightgbm

    X, y = numbers()
    log = {}
    callbacks = [lightgbm.record_evaluation(log)]
    ShapTransformer().fit(X, y, X_val=X, y_val=-y, callbacks=callbacks)
    assert len(log["valid_0"]["l2"]) == 11


def test_a_raw_validation_set_cannot_skip_a_pipeline():
    X, y = numbers()
    transformer = ShapTransformer(make_pipeline(StandardScaler(), small_model("xgboost")))
    with pytest.raises(ValueError, match="Pass X_val and y_val instead"):
        transformer.fit(X, y, xgbregressor__eval_set=[(X, y)])


# Out-of-fold values


@pytest.mark.parametrize("cv", [3, KFold(3), list(KFold(3).split(range(600)))], ids=type)
def test_out_of_fold_values_carry_no_signal_from_random_labels(cv):
    X, y = numbers(600)[0], np.random.default_rng(1).integers(0, 2, 600)
    model = small_model("forest", "Classifier", max_depth=None, n_estimators=5)
    transformer = ShapTransformer(model, cv=cv, random_state=0)
    assert abs(roc_auc_score(y, transformer.fit_transform(X, y).sum(axis=1)) - 0.5) < 0.08
    assert roc_auc_score(y, transformer.transform(X).sum(axis=1)) > 0.95


@pytest.mark.parametrize("cv", ["auto", 3, GroupKFold(3)], ids=type)
def test_groups_keep_near_copies_of_a_row_together(routing, cv):
    groups = np.arange(900) % 300
    X, y = numbers(300)[0][groups], np.random.default_rng(1).integers(0, 2, 300)[groups]
    X += np.random.default_rng(2).normal(0, 1e-6, X.shape)
    model = small_model("forest", "Classifier", max_depth=None)
    pipeline = Pipeline([("shap", ShapTransformer(model, cv=cv, random_state=0))])
    values = pipeline.fit_transform(X, y, **{"groups" if routing else "shap__groups": groups})
    assert abs(roc_auc_score(y, values.sum(axis=1)) - 0.5) < 0.1
    assert roc_auc_score(y, pipeline.set_params(shap__cv=3).fit_transform(X, y).sum(axis=1)) > 0.8


@pytest.mark.parametrize("feature_groups", [None, "input"])
def test_folds_may_meet_other_levels_and_another_sparsity(feature_groups):
    X, y = people()
    X["town"] = [town if row < 120 else f"village {row // 4}" for row, town in enumerate(X["town"])]
    pipeline = make_pipeline(one_hot(0.2), small_model("xgboost"))
    transformer = ShapTransformer(
        pipeline, cv=KFold(2), feature_groups=feature_groups, include_bias=True
    )
    values, kinds = transformer.fit_transform(X, y), set()
    assert values.shape[1] == len(transformer.get_feature_names_out())
    for train, test in KFold(2).split(X):
        pipeline.fit(X.iloc[train], y[train])
        kinds.add(sparse.issparse(pipeline[0].transform(X)))
        assert_close(values[test].sum(axis=1), pipeline.predict(X.iloc[test]))
    assert kinds == {False, True}


def test_a_fold_that_lacks_a_class_is_an_error():
    X, _ = numbers()
    with pytest.raises(ValueError, match="lack the class 'a'"):
        quick(cv=KFold(2)).fit_transform(X, ["a"] * 20 + ["b", "c"] * 90)


# Selection


def test_select_from_model_takes_a_raw_frame():
    X, y = people()
    X.insert(1, "noise", np.random.default_rng(0).choice(["p", "q"], 240))
    selector = SelectFromModel(quick(), threshold=-np.inf, max_features=5)
    selected = selector.set_output(transform="pandas").fit_transform(X, y)
    assert selected.columns.tolist() == X.columns.drop("noise").tolist()


def test_recursive_elimination():
    X, y = numbers(400, 8)
    assert RFE(quick(), n_features_to_select=3).fit(X, y).get_support(True).tolist() == [0, 1, 2]


def test_importances_are_by_input_column_whatever_the_output():
    X, y = people()
    y = classes_of(y, [0, 1, 2])
    expected = np.abs(quick().fit(X, y).shap_values(X)).mean(axis=(0, 2))
    transformer = quick(interactions=2, feature_groups={"work": [1, 2]}, include_bias=True)
    transformer.fit(X, y).feature_importances_[:] = 0
    assert_close(transformer.feature_importances_, expected)


# Reason codes


def test_reason_codes_read_sparse_features_as_xgboost_does(device):
    X, y = people()
    pipeline = make_pipeline(one_hot(), small_model("xgboost", "Classifier")).fit(X, y > 4)
    margin = pipeline.predict(X, output_margin=True)
    dense = pipeline[-1].predict(pipeline[0].transform(X).toarray(), output_margin=True)
    assert np.abs(margin - dense).max() > 0.1
    transformer = ShapTransformer(pipeline, feature_groups="input", device=device).fit(X)
    assert_close(totals(transformer, X), margin)
    names, _ = transformer.top_features(X, k=2, direction="negative")
    assert set(names.ravel()) == {"age", "job", "job_years", "town", None}
