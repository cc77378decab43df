"""Which trees are explained, and which columns they are taken to have."""

import pickle

import numpy as np
import pytest
from face_helpers import ARRAY, SCORE, X, assert_same, fitted
from model_zoo import xgb_stopped_early
from sklearn.base import clone
from sklearn.ensemble import VotingRegressor
from sklearn.feature_extraction.text import CountVectorizer, HashingVectorizer, TfidfTransformer
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeRegressor

from skshap_gpu import ShapTransformer, TreeExplainer
from skshap_gpu._models import _read


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
@pytest.mark.parametrize("has_steps", [False, True])
@pytest.mark.parametrize(("library", "holder"), [("xgboost", "DMatrix"), ("catboost", "Pool")])
def test_a_librarys_own_table_keeps_its_names(library, holder, has_steps):
    hold, model = getattr(pytest.importorskip(library), holder), fitted(library, "regression")
    if has_steps:
        model = make_pipeline(StandardScaler(), clone(model)).fit(X, SCORE)
    reordered = hold(X.iloc[:9, ::-1])
    with pytest.raises(ValueError, match="another order"):
        TreeExplainer(model, reordered)
    with pytest.raises(ValueError, match="another order"):
        TreeExplainer(model).shap_values(reordered)
    assert_same(TreeExplainer(model, hold(X[:9])).expected_value, model.predict(X[:9]).mean())


@pytest.mark.parametrize("library", ["lightgbm", "xgboost", "catboost", "forest"])
def test_a_model_that_is_trained_again_is_never_taken_for_the_first(library):
    model = clone(fitted(library, "regression")).fit(X, SCORE)
    explainer = TreeExplainer(model)
    before = explainer.shap_values(X)
    model.fit(X, -SCORE)
    for limit in (None, -1):
        with pytest.raises(ValueError, match="Make a new TreeExplainer"):
            explainer.shap_values(X, tree_limit=limit)
        assert_same(explainer.shap_values(X, tree_limit=limit, check_additivity=False), before)


@pytest.mark.parametrize("library", ["lightgbm", "xgboost", "catboost", "forest"])
def test_the_same_training_again_is_no_change(library):
    model = make_pipeline(StandardScaler(), clone(fitted(library, "regression"))).fit(X, SCORE)
    explainer = TreeExplainer(model)
    before = explainer.shap_values(X)
    model.fit(X, SCORE)
    assert_same(explainer.shap_values(X), before)


@pytest.mark.parametrize("library", ["lightgbm", "xgboost", "catboost"])
def test_one_row_is_enough_to_notice_new_training(library):
    model = clone(fitted(library, "multiclass")).fit(X, np.arange(len(X)) % 3)
    explainer = TreeExplainer(model)
    assert explainer.shap_values(X[:1]).any()
    model.fit(X, np.arange(len(X)) // 2 % 3)
    with pytest.raises(ValueError, match="has been trained or changed"):
        explainer.shap_values(X[:1])


def small_tree():
    return DecisionTreeRegressor(max_depth=3, random_state=0)


def refit(model):
    model.fit(X, -SCORE)


def one_more_round(model):
    matrix = pytest.importorskip("xgboost").DMatrix(X, SCORE)
    model.get_booster().update(matrix, 99)


CHANGES = {
    "a round": ("xgboost", one_more_round),
    "a leaf": ("lightgbm", lambda model: model.booster_.set_leaf_output(0, 0, 9.0)),
    "a scale": ("catboost", lambda model: model.set_scale_and_bias(2.0, [0.0])),
    "a tree less": ("forest", lambda model: model.estimators_.pop()),
    "the leaves": (small_tree(), lambda model: model.tree_.value.fill(1)),
    "a step": (make_pipeline(StandardScaler(), small_tree()), lambda model: model[0].fit(X + 1)),
    "a vote": (VotingRegressor([("a", small_tree()), ("b", small_tree())]), refit),
    "a search": (GridSearchCV(small_tree(), {}, cv=2), refit),
}


@pytest.mark.parametrize(("model", "change"), CHANGES.values(), ids=CHANGES)
def test_check_additivity_notices_a_change(model, change):
    model = clone(fitted(model, "regression") if isinstance(model, str) else model).fit(X, SCORE)
    explainer = TreeExplainer(model)
    before = explainer.shap_values(X)
    change(model)
    for each in (explainer, pickle.loads(pickle.dumps(explainer))):
        with pytest.raises(ValueError, match="has been trained or changed"):
            each.shap_values(X)
        assert_same(each.shap_values(X, check_additivity=False), before)


def test_a_model_that_was_pickled_with_its_explainer_is_watched_too():
    model = small_tree().fit(X, SCORE)
    model, explainer = pickle.loads(pickle.dumps((model, TreeExplainer(model))))
    assert explainer.shap_values(X).any()
    refit(model)
    with pytest.raises(ValueError, match="has been trained or changed"):
        explainer.shap_values(X)


def test_a_booster_in_a_list_stops_where_it_does_alone():
    model, rows = xgb_stopped_early()
    alone, listed = TreeExplainer(model.get_booster()), TreeExplainer([model.get_booster()])
    for limit in (None, -1):
        assert_same(*(each.shap_values(rows, tree_limit=limit) for each in (listed, alone)))


def test_one_column_of_numbers_is_no_list_of_documents():
    column = ARRAY[:, :1]
    model = make_pipeline(StandardScaler(), DecisionTreeRegressor(max_depth=3)).fit(column, SCORE)
    transformer = ShapTransformer(model).fit(column)
    expected = transformer.transform(column[:1])
    assert_same(TreeExplainer(model).shap_values(column[0]), expected[0])
    assert_same(transformer.transform([{"x0": column[0, 0]}]), expected)


@pytest.mark.parametrize(
    "step", [HashingVectorizer(n_features=8), make_pipeline(CountVectorizer(), TfidfTransformer())]
)
def test_a_vectorizer_needs_no_rows(step):
    documents = ["aa bb cc", "dd ee", "bb ff", "cc dd"]
    model = make_pipeline(step, DecisionTreeRegressor()).fit(documents, [0, 1, 2, 3])
    assert_same(ShapTransformer(model).fit().expected_value_, [1.5])
    assert_same(TreeExplainer(model).expected_value, [1.5])
    assert len(TreeExplainer(model, documents).shap_values(documents)) == 4


def test_a_polars_series_is_one_row():
    polars, explainer = pytest.importorskip("polars"), TreeExplainer(fitted("lightgbm", "binary"))
    row = np.array([np.nan, *ARRAY[0, 1:]])
    found = explainer.shap_values(polars.Series([None, *row[1:]]))
    assert_same(found, explainer.shap_values(row))


@pytest.mark.parametrize("library", ["lightgbm", "xgboost", "catboost", "forest"])
def test_a_tree_limit_reads_no_model_again(library, monkeypatch):
    explainer = TreeExplainer(fitted(library, "regression"))
    whole = explainer.shap_values(X)
    monkeypatch.delattr(_read, "_read_trees")
    assert np.abs(explainer.shap_values(X, tree_limit=2) - whole).max() > 1e-3
    assert_same(explainer.shap_values(X, tree_limit=-1), whole)
