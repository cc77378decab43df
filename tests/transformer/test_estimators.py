"""Each kind of ``estimator``: default, unfitted, fitted, frozen, wrapped."""

import copy
import pickle
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from sklearn.base import BaseEstimator, TransformerMixin, clone
from sklearn.datasets import load_diabetes
from sklearn.ensemble import IsolationForest
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.utils import estimator_html_repr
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


@pytest.mark.parametrize("labels", [None, [0, 1], ["a", "b", "c"]])
def test_the_default_model_splits_thirty_rows(labels):
    X, y = numbers(30)
    values = ShapTransformer().fit_transform(X, y if labels is None else classes_of(y, labels))
    assert values[:, 0].std() > 0.1


TARGETS = {
    "text": (lambda y: pd.Series(classes_of(y, ["b", "a", "c"])), ["a", "b", "c"]),
    "bool": (lambda y: y > 1, [False, True]),
    "nullable bool": (lambda y: pd.Series(y > 1, dtype="boolean"), [False, True]),
    "two floats": (lambda y: classes_of(y, [0.5, 1.5]), [0.5, 1.5]),
    "twenty integers": (lambda y: classes_of(y, range(20)).tolist(), list(range(20))),
    "categorical": (lambda y: pd.Categorical(classes_of(y, range(25))), list(range(25))),
    "intervals": (lambda y: pd.cut(y, [-99, 0, 99]), ["(-99, 0]", "(0, 99]"]),
    "three floats": (lambda y: classes_of(y, [0.5, 1.5, 2]), None),
    "decimals": (lambda y: [Decimal(value) for value in y], None),
}


@pytest.mark.parametrize("kind", TARGETS)
def test_the_task_follows_the_target(kind):
    X, y = numbers()
    make, classes = TARGETS[kind]
    transformer = quick().fit(X, make(y))
    assert getattr(transformer, "classes_", np.array(None)).tolist() == classes
    assert transformer.n_outputs_ == (len(classes) if len(classes or ()) > 2 else 1)
    assert transformer.expected_value_.shape == (transformer.n_outputs_,)
    assert transformer.expected_value_.dtype == np.float64


def test_many_integers_regress_with_a_warning():
    X, y = load_diabetes(return_X_y=True)
    assert quick().fit(X, y).n_outputs_ == 1
    assert quick(task="regression").fit(X, y.astype(int)).n_outputs_ == 1
    with pytest.warns(UserWarning, match="task="):
        assert quick().fit(X, y.astype(int)).n_outputs_ == 1


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("labels", [["no", "yes"], [1, 2], [False, True], ["x", "y", "z"]])
def test_an_unfitted_model_is_cloned_and_takes_any_labels(library, labels):
    X, y = numbers()
    y, model = classes_of(y, labels), small_model(library, "Classifier")
    before = pickle.dumps(model)
    transformer = ShapTransformer(model, random_state=0).fit(X, y)
    assert pickle.dumps(model) == before
    assert transformer.classes_.tolist() == labels
    last_output = totals(transformer, X)[:, -1]
    assert last_output[y == labels[-1]].mean() > last_output[y != labels[-1]].mean()


def test_random_state_seeds_a_model_that_has_no_seed():
    X, y = numbers()
    model = small_model("forest", random_state=None)
    first, again, other = (
        ShapTransformer(model, random_state=seed).fit_transform(X, y) for seed in (0, 0, 1)
    )
    assert_array_equal(first, again)
    assert not np.array_equal(first, other)


def searched(model):
    return GridSearchCV(model, {"max_depth": [2, 3]}, cv=2)


FITTED = {
    **{library: lambda X, y, k=library: small_model(k).fit(X, y) for library in LIBRARIES},
    "xgboost booster": lambda X, y: small_model("xgboost").fit(X, y).get_booster(),
    "lightgbm booster": lambda X, y: small_model("lightgbm").fit(X, y).booster_,
    "pipeline": lambda X, y: make_pipeline(StandardScaler(), small_model("forest")).fit(X, y),
    "search": lambda X, y: searched(small_model("forest")).fit(X, y),
}


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [lambda model: model, FrozenEstimator], ids=["bare", "frozen"])
@pytest.mark.parametrize("kind", FITTED)
def test_a_fitted_model_is_never_trained_or_changed(kind, wrap):
    X, y = numbers()
    model = FITTED[kind](X, y)
    before = pickle.dumps(model)
    transformer = ShapTransformer(wrap(model))
    expected = transformer.fit_transform(X)
    twice_cloned = clone(clone(transformer))
    assert_array_equal(twice_cloned.fit_transform(X, -y), expected)
    assert twice_cloned.estimator_ is model
    assert_array_equal(copy.deepcopy(twice_cloned).transform(X), expected)
    for shown in (transformer, twice_cloned, clone(transformer)):
        assert shown.set_params(**shown.get_params()) is shown
        assert "ShapTransformer" in repr(shown)
        assert "ShapTransformer" in estimator_html_repr(make_pipeline(StandardScaler(), shown))
        assert "ShapTransformer" in shown._repr_html_()
        with pytest.raises(ValueError, match="already fitted"):
            shown.set_params(estimator__max_depth=1)
    assert pickle.dumps(model) == before


def test_training_the_model_again_does_not_reach_the_transformer():
    X, y = numbers()
    model = FITTED["pipeline"](X, y)
    transformer = ShapTransformer(model).fit(X)
    expected = transformer.transform(X)
    model.fit(X + 5, -y)
    assert_array_equal(transformer.transform(X), expected)


class Doubler(TransformerMixin, BaseEstimator):
    """Keeps no fitted attribute and names no outputs."""

    def fit(self, X, y=None):
        return self

    def transform(self, X):
        return 2 * X


class HalvingPipeline(Pipeline):
    """Like imbalanced-learn's, it trains on other rows than it is given."""

    def fit(self, X, y):
        return super().fit(X[::2], y[::2])


def scaled_forest():
    return Pipeline([("scale", StandardScaler()), ("model", small_model("forest"))])


WRAPPED = {
    "own step": lambda: make_pipeline(Doubler(), small_model("forest")),
    "skipped steps": lambda: Pipeline([("a", "passthrough"), ("b", None), ("c", scaled_forest())]),
    "one step": lambda: make_pipeline(small_model("forest")),
    "subclass": lambda: HalvingPipeline(scaled_forest().steps),
    "search": lambda: searched(small_model("forest")),
    "search last": lambda: make_pipeline(StandardScaler(), searched(small_model("forest"))),
    "search first": lambda: GridSearchCV(scaled_forest(), {"model__max_depth": [2, 3]}, cv=2),
}


@pytest.mark.parametrize("kind", WRAPPED)
def test_wrapped_models_fitted_or_not(kind):
    X, y = numbers()
    fitted = WRAPPED[kind]().fit(X, y)
    for transformer in (ShapTransformer(fitted).fit(X), ShapTransformer(WRAPPED[kind]()).fit(X, y)):
        assert_close(totals(transformer, X), fitted.predict(X))
        assert_close(transformer.estimator_.predict(X), fitted.predict(X))


def test_a_pipeline_with_memory(tmp_path):
    X, y = people()
    pipeline = make_pipeline(one_hot(), small_model("xgboost"), memory=str(tmp_path))
    transformer = ShapTransformer(pipeline).fit(X, y)
    assert_close(totals(transformer, X), transformer.estimator_.predict(X))


@pytest.mark.parametrize("library", ["xgboost", "lightgbm", "catboost"])
def test_levels_that_a_pipeline_makes_come_from_all_rows(library):
    X, y = people(1800)
    order = np.argsort(X["town"].to_numpy())  # the last level comes after the first 1,024 rows
    X, y = X[["age", "town"]].iloc[order], y[order]
    params = {
        "xgboost": {"enable_categorical": True},
        "catboost": {"cat_features": ["town"], "one_hot_max_size": 9},
    }
    step = FunctionTransformer(lambda frame: frame.astype({"town": "category"}))
    pipeline = make_pipeline(step, small_model(library, **params.get(library, {}))).fit(X, y)
    transformer = ShapTransformer(pipeline).fit(X)
    assert_close(totals(transformer, X[-3:]), pipeline.predict(X)[-3:])


def test_an_isolation_forest_needs_no_target():
    X, _ = numbers()
    X[0] = 9
    transformer = ShapTransformer(IsolationForest(n_estimators=20), cv=2, random_state=0)
    assert transformer.fit_transform(X).shape == X.shape
    scores = transformer.estimator_.score_samples(X)
    assert_array_equal(totals(transformer, X)[:, 0].argsort()[:5], scores.argsort()[:5])


@pytest.mark.parametrize("library", ["xgboost", "forest"])
def test_several_targets(library):
    X, y = numbers()
    transformer = ShapTransformer(small_model(library), cv=2)
    assert transformer.fit_transform(X, np.c_[y, -y]).shape == (200, 8)
    assert_close(totals(transformer, X), transformer.estimator_.predict(X))
    assert transformer.get_feature_names_out()[[0, 4]].tolist() == ["shap_0_x0", "shap_1_x0"]


def test_a_model_without_a_split():
    X, _ = numbers()
    transformer = quick(task="regression", interactions=1, background=5).fit(X, np.full(200, 3.0))
    assert_array_equal(transformer.transform(X), np.zeros((200, 5)))
    assert_array_equal(transformer.feature_importances_, np.zeros(4))
    assert_close(transformer.expected_value_, 3)
