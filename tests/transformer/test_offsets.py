"""With an offset, values + expected_value_ + offset is the library's raw output."""

import pickle

import numpy as np
import pytest
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from transformer_helpers import assert_close, classes_of, numbers, small_model, totals

from skshap_gpu import ShapTransformer

X, SCORE = numbers()
OFFSET = np.log(np.linspace(0.1, 1, len(X)))
COUNTS = np.random.default_rng(0).poisson(np.exp(OFFSET + SCORE / 4 + 1))


def poisson():
    return small_model("xgboost", objective="count:poisson")


@pytest.mark.parametrize("background", [None, 9])
def test_training_with_an_offset_implies_it(background):
    trained = ShapTransformer(poisson(), background=background).fit(X, COUNTS, base_margin=OFFSET)
    given = ShapTransformer(trained.estimator_, background=background, with_offset=True).fit(X)
    margin = trained.estimator_.predict(X, base_margin=OFFSET, output_margin=True)
    for transformer in (trained, given, pickle.loads(pickle.dumps(trained))):
        assert_close(totals(transformer, X)[:, 0] + OFFSET, margin)
    plain = ShapTransformer(trained.estimator_).fit(X)
    assert_close(totals(plain, X), trained.estimator_.predict(X, output_margin=True))


def test_an_offset_for_each_class():
    offsets = np.outer(OFFSET, [1, -1, 0])
    transformer = ShapTransformer(small_model("xgboost", "Classifier"))
    transformer.fit(X, classes_of(SCORE, [0, 1, 1, 1, 2]), base_margin=offsets)
    margin = transformer.estimator_.predict(X, base_margin=offsets, output_margin=True)
    assert_close(totals(transformer, X) + offsets, margin)


def test_through_a_pipeline_in_a_search():
    search = GridSearchCV(make_pipeline(StandardScaler(), poisson()), {}, cv=2)
    transformer = ShapTransformer(search).fit(X, COUNTS, xgbregressor__base_margin=OFFSET)
    best = transformer.estimator_.best_estimator_
    margin = best.predict(X, base_margin=OFFSET, output_margin=True)
    assert_close(totals(transformer, X)[:, 0] + OFFSET, margin)


def test_each_fold_has_its_own_rows_offsets():
    transformer = ShapTransformer(poisson(), cv=KFold(2), include_bias=True)
    found = transformer.fit_transform(X, COUNTS, base_margin=OFFSET).sum(axis=1) + OFFSET
    model = poisson().fit(X[100:], COUNTS[100:], base_margin=OFFSET[100:])
    assert_close(found[:100], model.predict(X[:100], base_margin=OFFSET[:100], output_margin=True))


@pytest.mark.parametrize("is_trained_with_it", [False, True])
def test_catboost_adds_its_baseline(is_trained_with_it):
    pool = pytest.importorskip("catboost").Pool(X, SCORE + 5, baseline=OFFSET)
    model = small_model("catboost").fit(*([pool] if is_trained_with_it else [X, SCORE + 5]))
    transformer = ShapTransformer(model, with_offset=True).fit(X)
    assert_close(totals(transformer, X)[:, 0] + OFFSET, model.predict(pool))


def test_lightgbm_leaves_its_offset_to_the_user():
    model = small_model("lightgbm", objective="poisson").fit(X, COUNTS, init_score=OFFSET)
    transformer = ShapTransformer(model, with_offset=True).fit(X)
    assert_close(totals(transformer, X), model.predict(X, raw_score=True))


def test_a_model_that_takes_no_offset():
    with pytest.raises(ValueError, match="RandomForestRegressor takes none"):
        ShapTransformer(small_model("forest"), with_offset=True).fit(X, SCORE)


def test_a_validation_set_without_its_offset():
    with pytest.raises(ValueError, match="base_margin_eval_set"):
        ShapTransformer(poisson()).fit(X, COUNTS, base_margin=OFFSET, X_val=X, y_val=COUNTS)
