"""Seeds and groups reach every part of training, and a fit that fails leaves nothing."""

import numpy as np
import pytest
import sklearn
from numpy.testing import assert_array_equal
from sklearn.base import clone
from sklearn.ensemble import (
    GradientBoostingClassifier,
    HistGradientBoostingRegressor,
    RandomForestRegressor,
)
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold, RandomizedSearchCV
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.random_projection import GaussianRandomProjection
from sklearn.utils.validation import has_fit_parameter
from transformer_helpers import assert_close, numbers, quick, small_model, totals

from skshap_gpu import ShapTransformer

X, Y = numbers()


def forest():
    return RandomForestRegressor(2, max_depth=3)


def tree():
    return small_model("forest", n_estimators=1)


RANDOM_PARTS = {
    "grid": lambda: {
        "estimator": GridSearchCV(Pipeline([("model", tree())]), {"model": [forest()]}, cv=2)
    },
    "step": lambda: {"estimator": make_pipeline(GaussianRandomProjection(3), tree())},
    "search": lambda: {
        "estimator": RandomizedSearchCV(tree(), {"min_samples_leaf": range(1, 60)}, n_iter=1, cv=2)
    },
    "splitter": lambda: {"estimator": tree(), "cv": KFold(2, shuffle=True)},
    "catboost": lambda: {"estimator": small_model("catboost")},
}


@pytest.mark.parametrize("part", RANDOM_PARTS)
def test_the_seed_reaches(part):
    params = RANDOM_PARTS[part]()
    before = repr(params)
    first, again, other = (
        ShapTransformer(**params, random_state=seed).fit_transform(X, Y) for seed in (0, 0, 1)
    )
    assert_array_equal(first, again)
    assert not np.array_equal(first, other)
    assert repr(params) == before


def test_the_seed_reaches_a_searchs_splitter():
    search = GridSearchCV(tree(), {}, cv=KFold(2, shuffle=True))
    assert ShapTransformer(search, random_state=7).fit(X, Y).estimator_.cv.random_state == 7
    assert search.cv.random_state is None


@pytest.mark.parametrize(("library", "name"), [("catboost", "random_seed"), ("lightgbm", "seed")])
def test_a_seed_under_another_name_is_kept(library, name):
    transformer = ShapTransformer(small_model(library, **{name: 3}), random_state=7).fit(X, Y)
    assert transformer.estimator_.get_params().get("random_state") is None


def test_a_frozen_step_is_not_seeded():
    step = GaussianRandomProjection(3).fit(X)
    ShapTransformer(make_pipeline(FrozenEstimator(step), tree()), random_state=0).fit(X, Y)
    assert step.random_state is None


@pytest.mark.parametrize("routing", [False, True])
@pytest.mark.parametrize("cv", [None, 3, GroupKFold(3)])
@pytest.mark.parametrize("in_pipeline", [False, True])
def test_groups_reach_the_folds_and_a_search(in_pipeline, cv, routing):
    seen = []

    class Recording(GroupKFold):
        def split(self, X, y=None, groups=None):
            seen.append(len(set(groups)))
            return super().split(X, y, groups)

    search = GridSearchCV(tree(), {}, cv=Recording(2))
    transformer = ShapTransformer(
        make_pipeline(StandardScaler(), search) if in_pipeline else search, cv=cv
    )
    with sklearn.config_context(enable_metadata_routing=routing):
        transformer.fit_transform(X, Y, groups=np.arange(len(X)) % 6)
    assert seen == ([6] if cv is None else [6, 4, 4, 4])


@pytest.mark.parametrize(
    ("cv", "message"),
    [
        ([(range(100), range(1000, 1100))], "positions among the 200 rows"),
        ([(np.arange(0), np.arange(200))], "rows to train on"),
    ],
)
def test_folds_that_are_not_rows(cv, message):
    with pytest.raises(ValueError, match=message):
        quick(cv=cv).fit_transform(X, Y)


def test_a_fold_whose_model_has_other_units():
    candidates = [small_model("forest", "Classifier"), GradientBoostingClassifier(n_estimators=2)]
    search = GridSearchCV(
        Pipeline([("model", candidates[0])]),
        {"model": candidates},
        cv=2,
        scoring=lambda model, X, y: float(hasattr(model[-1], "init_") == (len(y) < 75)),
    )
    with pytest.raises(ValueError, match="same units"):
        ShapTransformer(search, cv=2).fit_transform(X, Y > 0)


@pytest.mark.parametrize("method", ["fit", "fit_transform"])
@pytest.mark.parametrize("arguments", [(Y, Y), (X[:0], Y), (X, Y[:5]), (X, None)])
def test_a_failed_fit_leaves_nothing(method, arguments):
    transformer = quick().fit(X, Y > 0)
    with pytest.raises(ValueError, match=r"2D|0 sample|each of 200|requires y"):
        getattr(transformer, method)(*arguments)
    assert not [name for name in vars(transformer) if name.endswith("_")]
    with pytest.raises(NotFittedError):
        transformer.transform(X)


def test_an_unsupported_model_is_named_before_y_is_missed():
    class Oracle:
        pass

    with pytest.raises(TypeError, match="Oracle is not a supported"):
        ShapTransformer(Oracle()).fit(X)


@pytest.mark.parametrize("wrap", [lambda model: model, lambda m: make_pipeline(None, m)])
def test_catboost_with_lists_and_dicts_among_its_parameters(wrap):
    params = {"ignored_features": [3], "class_weights": {0: 1, 1: 3}}
    model = small_model("catboost", "Classifier", **params)
    transformer = clone(ShapTransformer(wrap(model))).fit(X, 1 * (Y > 0))
    expected = small_model("catboost", "Classifier", **params).fit(X, 1 * (Y > 0))
    assert_close(totals(transformer, X), expected.predict(X, "RawFormulaVal"))
    assert not model.is_fitted()


def test_lightgbm_that_cuts_its_predictions_short():
    model = small_model("lightgbm", "Classifier", pred_early_stop=True, pred_early_stop_freq=1)
    model.set_params(pred_early_stop_margin=0.1).fit(X, Y > 0)
    with pytest.warns(UserWarning, match="pred_early_stop=False"):
        transformer = ShapTransformer(model).fit(X)
    assert_close(totals(transformer, X), model.predict(X, raw_score=True, pred_early_stop=False))


def test_a_validation_set_as_long_as_X_keeps_its_weights_in_folds():
    model = HistGradientBoostingRegressor(max_iter=2)
    if not has_fit_parameter(model, "X_val"):
        pytest.skip("this release of scikit-learn takes no validation set")
    transformer, given = ShapTransformer(model, cv=2), {"X_val": X[::-1], "y_val": Y[::-1]}
    weighted = transformer.fit_transform(X, Y, sample_weight_val=np.ones(len(X)), **given)
    assert_array_equal(weighted, transformer.fit_transform(X, Y, **given))
