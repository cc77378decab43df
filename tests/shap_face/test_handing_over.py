"""Under ``accelerate_shap``, a script gets shap's numbers, unless brute force shows those wrong."""

import io
import pickle

import lightgbm as lgb
import numpy as np
import pytest
from sklearn import ensemble
from sklearn.base import clone

from skshap_gpu import TreeExplainer, accelerate_shap

shap, xgb = pytest.importorskip("shap"), pytest.importorskip("xgboost")
from brute_force import shapley  # noqa: E402
from face_helpers import ARRAY, SCORE, TARGETS, X, assert_same, fitted  # noqa: E402
from transformer_helpers import small_model  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:LightGBM binary classifier")
ROWS, LABELS = X[:8], TARGETS["binary"]


def assert_unchanged(script):
    expected = script()
    with accelerate_shap():
        found = script()
    for ours, theirs in zip(found, expected, strict=True):
        assert_same(ours, theirs)


@pytest.mark.parametrize("classes", [(1, 2), (-1, 1), (0, 2), ("a", "b")], ids=str)
def test_the_labels_of_a_loss(classes):
    model = small_model("lightgbm", "Classifier").fit(X, np.take(classes, LABELS))

    def script():
        explainer = shap.TreeExplainer(model, X[:20], "log_loss")
        values = [explainer.shap_values(ROWS, np.full(8, label)) for label in (0, 1, 2)]
        return *values, explainer.expected_value(1), explainer.expected_value(LABELS[:20])

    assert_unchanged(script)


def test_the_loss_in_the_trees_own_units():
    model = small_model("lightgbm", reg_sqrt=True).fit(X, SCORE)
    assert_unchanged(
        lambda: [shap.TreeExplainer(model, X[:20], "log_loss").shap_values(ROWS, SCORE[:8])]
    )


@pytest.mark.filterwarnings("ignore:This Capped")
@pytest.mark.parametrize("output", ["raw", "probability"])
def test_a_prediction_of_the_users_own(output):
    class Capped(ensemble.RandomForestClassifier):
        def predict_proba(self, X):
            return super().predict_proba(X).clip(0.4, 0.6)

    model = Capped(3, max_depth=3).fit(X, LABELS)
    assert_unchanged(lambda: [shap.TreeExplainer(model, X[:20], output).shap_values(ROWS)])


def several_labels():
    return small_model("forest", "Classifier").fit(X, np.c_[LABELS, X.a > 0])


def fold_that_stopped_early():
    noisy = lgb.Dataset(X, np.random.default_rng(0).normal(size=len(X)))
    stop = lgb.early_stopping(2, verbose=False)
    found = lgb.cv(
        {"verbose": -1}, noisy, nfold=2, stratified=False, callbacks=[stop], return_cvbooster=True
    )
    fold = found["cvbooster"].boosters[0]
    assert fold.best_iteration < fold.current_iteration()
    return fold


@pytest.mark.parametrize("make", [several_labels, fold_that_stopped_early])
def test_a_model_that_shap_reads_otherwise(make):
    model = make()

    def script():
        explainer = shap.TreeExplainer(model)
        return explainer.shap_values(ROWS), explainer.shap_interaction_values(ROWS)

    assert_unchanged(script)


EDITS = {
    "output": lambda explainer, _: setattr(explainer.model, "model_output", "probability"),
    "limit": lambda explainer, _: setattr(explainer.model, "tree_limit", 2),
    "thresholds": lambda explainer, _: explainer.model.thresholds.fill(0.5),
    "data": lambda explainer, _: explainer.data.fill(0),
    "masker": lambda explainer, _: explainer.masker.data.fill(0),
    "gaps": lambda explainer, _: explainer.data_missing.fill(True),
    "the user's array": lambda _, data: data.fill(0),
    "method": lambda explainer, _: setattr(
        explainer, "feature_perturbation", "tree_path_dependent"
    ),
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_an_edit(edit):
    def script():
        explainer = shap.TreeExplainer(fitted("xgboost", "binary"), data := ARRAY[:50].copy())
        before = explainer.shap_values(ROWS)
        edit(explainer, data)
        loaded = pickle.loads(pickle.dumps(explainer))
        after = [each.shap_values(ROWS, check_additivity=False) for each in (explainer, loaded)]
        assert not np.allclose(before, after[0])
        return before, *after

    assert_unchanged(script)


def test_new_data_reaches_the_mean_loss():
    def script():
        explainer = shap.TreeExplainer(fitted("lightgbm", "binary"), ARRAY[:20], "log_loss")
        explainer.data = ARRAY[20:40]
        return explainer.expected_value(1), explainer.shap_values(ROWS, LABELS[:8])

    assert_unchanged(script)


def test_a_look_at_the_model_is_no_edit():
    with accelerate_shap():
        explainer = shap.TreeExplainer(fitted("xgboost", "binary"), X[:20])
    explainer.model.predict(explainer.data)
    explainer.shap_values(ROWS, approximate=True, check_additivity=False)
    explainer.save(io.BytesIO())
    explainer.shap_values(ROWS)
    assert isinstance(explainer, TreeExplainer)


@pytest.mark.parametrize("data", [None, X[:20]], ids=["paths", "background"])
@pytest.mark.parametrize("library", ["lightgbm", "xgboost"])
def test_a_booster_that_is_trained_further(library, data):
    def script():
        if library == "xgboost":
            booster = xgb.train({"max_depth": 3}, matrix := xgb.DMatrix(X, SCORE), 3)
        else:
            booster = lgb.train({"verbose": -1}, lgb.Dataset(X, SCORE), 3, keep_training_booster=1)
        explainer = shap.TreeExplainer(booster, data)
        booster.update(*((matrix, 3) if library == "xgboost" else ()))
        values = [explainer.shap_values(ROWS, tree_limit=limit) for limit in (None, -1)]
        return *values, explainer.expected_value

    assert_unchanged(script)


@pytest.mark.parametrize("library", ["lightgbm", "xgboost", "catboost", "forest"])
def test_a_model_that_is_fitted_again(library):
    def script():
        model = clone(fitted(library, "regression")).fit(X, SCORE)
        explainer = shap.TreeExplainer(model)
        model.fit(X, -SCORE)
        is_approximate = library in ("xgboost", "forest")
        return explainer.shap_values(ROWS), explainer.shap_values(ROWS, approximate=is_approximate)

    assert_unchanged(script)


def test_a_matrix_that_the_booster_reads_otherwise():
    model = small_model("xgboost", missing=0).fit(X.clip(lower=0), -SCORE)
    matrices = xgb.QuantileDMatrix(ROWS, missing=0), xgb.DMatrix(ROWS.clip(lower=0))
    for given in (model, model.get_booster()):
        assert_unchanged(lambda m=given: list(map(shap.TreeExplainer(m).shap_values, matrices)))


CODES, ZEROS = X.assign(d=np.arange(len(X)) % 6.0), X.clip(lower=0)
GAPS = X.where(X > -0.5)


def categories(kind):
    if "categorical_features" not in kind().get_params():
        pytest.skip("This release has no categories there.")
    size = "max_iter" if "max_iter" in kind().get_params() else "n_estimators"
    model = kind(categorical_features=[3], max_depth=3, random_state=0, **{size: 4})
    return model.fit(CODES, SCORE + 3 * (CODES.d % 2)), CODES


WRONG_IN_SHAP = {
    "histogram's categories": lambda: categories(ensemble.HistGradientBoostingRegressor),
    "forest's categories": lambda: categories(ensemble.RandomForestRegressor),
    "dart": lambda: (small_model("xgboost", booster="dart", rate_drop=0.5).fit(X, SCORE), X),
    "missing": lambda: (small_model("xgboost", missing=0).fit(ZEROS, -SCORE * X.a), ZEROS),
    "zeros": lambda: (small_model("lightgbm", zero_as_missing=True).fit(ZEROS, X.a**2), ZEROS),
    "new gaps": lambda: (fitted("lightgbm", "regression"), GAPS),
    "gaps are largest": lambda: (small_model("catboost", nan_mode="Max").fit(GAPS, SCORE), GAPS),
    "exponential": lambda: (
        ensemble.GradientBoostingClassifier(loss="exponential", n_estimators=4).fit(X, SCORE > 1),
        X,
    ),
    "intercept": lambda: (
        small_model("catboost", "Classifier", boost_from_average=True).fit(X, SCORE > 1),
        X,
    ),
}


@pytest.mark.filterwarnings("ignore:.*booster=dart")
@pytest.mark.parametrize("make", WRONG_IN_SHAP.values(), ids=WRONG_IN_SHAP)
def test_where_shap_is_wrong(make):
    model, table = make()
    rows, data = table[:8], table[20:40]
    is_classifier = hasattr(model, "predict_proba")

    def explain():
        explainer = shap.TreeExplainer(model, data, "probability" if is_classifier else "raw")
        return explainer.shap_values(rows, check_additivity=False), explainer.expected_value

    theirs = explain()
    with accelerate_shap():
        ours = explain()
    if is_classifier:  # whose values are rescaled, so that only their sums are defined
        expected = model.predict_proba(rows)[:, 1]
        ours, theirs = (values.sum(axis=1) + base for values, base in (ours, theirs))
    else:
        expected, ours, theirs = shapley(model.predict, rows, data)[..., 0], ours[0], theirs[0]
    assert_same(ours, expected)
    assert np.abs(theirs - expected).max() > 1e-3


def test_the_mean_of_a_bootstrapped_isolation_forest():
    model = ensemble.IsolationForest(n_estimators=4, max_samples=64, bootstrap=True, random_state=0)
    theirs = shap.TreeExplainer(model.fit(X))
    with accelerate_shap():
        ours = shap.TreeExplainer(model)
    values = ours.shap_values(ROWS)
    assert_same(values.sum(axis=1) + ours.expected_value, theirs.model.predict(ROWS))
    assert abs(ours.expected_value - theirs.expected_value) > 1e-3
