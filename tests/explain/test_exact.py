"""Exact values through a link, and predict_output, against the model's own predictions."""

import pickle
from functools import cache

import numpy as np
import pandas as pd
import pytest
from brute_force import shapley
from numpy.testing import assert_array_equal
from rescaling import assert_near
from sklearn import ensemble
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import MultiOutputClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PowerTransformer, QuantileTransformer, StandardScaler
from transformer_helpers import NO_WARNINGS, classes_of, numbers, people, quick, small_model, totals

from skshap_gpu import ShapTransformer

ARRAY, Y = numbers(300)
X = pd.DataFrame(ARRAY, columns=list("abcd"))
ROWS, BACKGROUND = X[:5], X[100:112]
THREE, COUNTS = classes_of(Y, range(3)), np.exp(Y / 4)


def booster(library="lightgbm", **params):
    return small_model(library, "Classifier", **params)


def voters():
    # Their keys differ in width, and one tests sets of categories.
    deep = booster("forest", n_estimators=9, max_depth=None, max_features=1)
    scaled = make_pipeline(StandardScaler(), booster("histogram"))
    members = [("a", booster()), ("b", scaled), ("c", deep)]
    return ensemble.VotingClassifier(members, voting="soft", weights=[3, 1, 2])


def transformed(**transform):
    return TransformedTargetRegressor(small_model("histogram"), **transform)


def calibrated(method, library="histogram"):
    return CalibratedClassifierCV(booster(library), method=method, cv=2)


MODELS = {
    "logistic": (lambda: booster("xgboost"), Y > 1),
    "softmax": (booster, THREE),
    "forest": (lambda: booster("forest", max_depth=None), THREE),
    "binary forest": (lambda: booster("forest", max_depth=None), Y > 1),
    "sigmoid": (lambda: calibrated("sigmoid"), THREE),
    "isotonic": (lambda: calibrated("isotonic"), Y > 1),
    "voting": (voters, Y > 1),
    "bagging": (lambda: ensemble.BaggingClassifier(booster(), 2, max_features=3), THREE),
    "one against the rest": (lambda: OneVsRestClassifier(booster()), THREE),
    "identity": (lambda: small_model("lightgbm"), 1e6 + Y),
    "poisson": (lambda: small_model("lightgbm", objective="poisson"), COUNTS),
    "square root": (lambda: small_model("lightgbm", reg_sqrt=True), Y),
    "logarithm": (lambda: transformed(func=np.log1p, inverse_func=np.expm1), 1e40 * COUNTS),
    "box-cox": (lambda: transformed(transformer=PowerTransformer("box-cox")), COUNTS),
    "quantiles": (lambda: transformed(transformer=QuantileTransformer(n_quantiles=20)), COUNTS),
}


@cache
def trained(name):
    make, target = MODELS[name]
    model = make().fit(X, target)
    if not hasattr(model, "predict_proba"):
        return model, "response", model.predict
    return model, "probability", lambda rows: model.predict_proba(rows)[:, int(target.max() == 1) :]


def exact(model, model_output="probability", background=BACKGROUND, X=X, **options):
    options |= {"background": background, "model_output": model_output, "link_method": "exact"}
    return ShapTransformer(model, **options).fit(X)


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
@pytest.mark.parametrize("name", MODELS)
def test_values_and_losses_equal_brute_force(name, device):
    model, units, predict = trained(name)
    transformer = exact(model, units, device=device)
    assert_near(transformer.shap_values(ROWS), shapley(predict, ROWS, BACKGROUND))
    assert_near(transformer.predict_output(ROWS), predict(ROWS), 1e-6)
    assert_near(totals(transformer, ROWS), predict(ROWS))

    labels = MODELS[name][1][:5]

    def loss(rows):
        own = np.resize(np.repeat(labels, len(BACKGROUND)), len(rows))
        if units == "response":
            return (model.predict(rows) - own) ** 2
        shares = model.predict_proba(rows)[np.arange(len(rows)), own.astype(int)]
        return -np.log(shares.astype(float).clip(np.finfo(float).eps))

    assert_near(transformer.loss_values(ROWS, labels)[0], shapley(loss, ROWS, BACKGROUND))


def test_members_with_categories_and_targets_of_their_own(device):
    frame, score = people()
    frame = frame.astype({"job": "category", "town": "category"})
    targets = np.c_[score > 4, classes_of(frame.age.to_numpy(), range(3))]
    model = ShapTransformer(MultiOutputClassifier(booster())).fit(frame, targets).estimator_

    def predict(rows):
        first, second = model.predict_proba(rows)
        return np.c_[first[:, 1], second]

    found = exact(model, background=frame[50:58], X=frame, device=device).shap_values(frame[:4])
    assert_near(found, shapley(predict, frame[:4], frame[50:58]))


@NO_WARNINGS
def test_every_result_and_option_works(device):
    model, _, predict = trained("softmax")
    plain, expected = exact(model, device=device), shapley(predict, ROWS, BACKGROUND)
    assert_near(plain.top_features(ROWS, 1)[1] ** 2, (expected**2).max(axis=1))
    assert_near(plain.summarize(ROWS).mean, expected.mean(axis=0).T)
    assert_near(plain.feature_importances_, abs(plain.shap_values(X)).mean(axis=(0, 2)))
    assert_near(plain.shap_values(ROWS, out=np.empty((5, 4, 3), np.float32)), expected)
    banzhaf = exact(model, attribution="banzhaf", device=device)
    assert_near(banzhaf.shap_values(ROWS), shapley(predict, ROWS, BACKGROUND, banzhaf=True))

    options = {"feature_groups": {"ac": ["a", "c"]}, "outputs": [2, 0], "include_bias": True}
    rich = exact(model, device=device, **options)
    dense = rich.transform(ROWS)
    assert_near(rich.shap_values(ROWS)[:, 0], (expected[:, 0] + expected[:, 2])[:, [2, 0]])
    assert_near(totals(rich, ROWS), rich.predict_output(ROWS))
    assert_array_equal(pickle.loads(pickle.dumps(rich)).transform(ROWS), dense)
    assert_array_equal(rich.set_params(batch_size=2, n_jobs=3).transform(ROWS), dense)
    assert_array_equal(rich.set_params(sparse_output=True).transform(ROWS).toarray(), dense)


def test_gpu_arrays_stay_on_the_gpu(cupy):
    transformer = exact(booster().fit(ARRAY, Y > 1), background=ARRAY[:9], X=ARRAY, device="cuda")
    for method in (transformer.transform, transformer.predict_output):
        assert_array_equal(method(cupy.asarray(ARRAY)).get(), method(ARRAY))


def test_a_feature_that_changes_nothing_is_no_reason():
    rows = np.array([[0.0, 0], [0, 1], [1, 0], [1, 1]] * 5)
    model = ensemble.GradientBoostingClassifier(n_estimators=3).fit(rows, rows.min(axis=1))
    transformer = exact(model, background=rows[:1], X=rows)
    assert not transformer.transform(rows[:3]).any()
    flat = booster(min_child_samples=999).fit(X, Y > 1)
    assert not exact(flat).transform(ROWS).any()


def test_too_many_players_are_refused_unless_they_need_no_link():
    wide = np.random.default_rng(0).normal(size=(400, 24))
    model = booster(num_leaves=30).fit(wide, wide.sum(axis=1) > 0)
    with pytest.raises(ValueError, match=r'at most 20 .* 24 features.*group_method="joint"'):
        exact(model, background=2, X=wide)
    raw = exact(model, "raw", 2, wide)
    assert_near(totals(raw, wide), model.predict(wide, raw_score=True))
    with pytest.raises(ValueError, match="at most 20"):
        raw.loss_values(wide, wide[:, 0] > 0)
    groups = {"feature_groups": {"first": range(5)}, "group_method": "joint"}
    twenty = exact(model, background=wide[:1], X=wide, **groups)
    assert_near(totals(twenty, wide[1:2]), model.predict_proba(wide[1:2])[:, 1])


@pytest.mark.parametrize("interactions", [True, 2, [("a", "b")]])
def test_interactions_are_refused(interactions):
    with pytest.raises(ValueError, match="gives no interactions"):
        exact(trained("softmax")[0], interactions=interactions)
    with pytest.raises(ValueError, match="gives no interactions"):
        exact(trained("softmax")[0]).shap_interaction_values(ROWS)


def test_a_mixture_without_a_prediction_is_refused(device):
    rows = np.array([[0.0, 0], [0, 1], [1, 0], [1, 1]])
    model = transformed(func=np.positive, inverse_func=np.log, check_inverse=False)
    model.set_params(regressor=small_model("forest", bootstrap=False)).fit(rows, [1, -1, 2, 3])
    transformer = exact(model, "response", rows[:1], rows[::2], device=device)
    assert_near(transformer.transform(rows[2:3]), [np.log(2), 0])
    with pytest.raises(ValueError, match=r"mixture .* infinite or undefined"):
        transformer.transform(rows[3:])


@NO_WARNINGS
def test_predict_output_takes_the_raw_frame_in_any_units(device):
    frame, score = people()
    transformer = quick(device=device).fit(frame, np.where(score > 4, "yes", "no"))
    raw = transformer.predict_output(frame)
    assert (raw.shape, raw.dtype) == ((len(frame),), np.float64)
    assert_near(raw, totals(transformer, frame))
    assert_near(transformer.predict_output(frame, "probability"), 1 / (1 + np.exp(-raw)), 1e-12)
    assert_array_equal(transformer.predict_output(frame.iloc[7].to_dict()), raw[7:8])
    assert transformer.predict_output(frame[:0]).shape == (0,)
    for units, message in [("response", "is a classifier"), ("odds", "must be")]:
        with pytest.raises(ValueError, match=message):
            transformer.predict_output(frame, units)


def test_predict_output_of_some_outputs_and_of_a_model_without_a_raw_one():
    model = trained("softmax")[0]
    some = ShapTransformer(model, outputs=[2, 1]).fit()
    assert_near(some.predict_output(X, "probability"), model.predict_proba(X)[:, [2, 1]], 1e-9)
    with pytest.raises(ValueError, match="no raw output"):
        exact(trained("voting")[0]).predict_output(X, "raw")
