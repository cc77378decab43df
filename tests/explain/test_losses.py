"""Rescaled ``loss_values`` follow their definition, and add up to each row's loss."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from rescaling import assert_near, through_curve, through_softmax
from sklearn import ensemble
from sklearn.calibration import CalibratedClassifierCV
from sklearn.metrics import log_loss
from sklearn.multiclass import OneVsRestClassifier
from transformer_helpers import NO_WARNINGS, classes_of, numbers, small_model

from skshap_gpu import ShapTransformer

X, Y = numbers(600)
ROWS, BACKGROUND = X[:16], X[100:400]
NAMES = np.array(["no", "yes"])


def losses(model, y, rows=ROWS, **options):
    options = {"background": BACKGROUND, "link_method": "rescale"} | options
    return ShapTransformer(model, **options).fit().loss_values(rows, y)


def raw_of(model):
    return lambda rows: model.predict(rows, raw_score=True)


@NO_WARNINGS
@pytest.mark.parametrize("learning_rate", [0.3, 20])
def test_log_loss(learning_rate, device):
    model = small_model("lightgbm", "Classifier", learning_rate=learning_rate)
    model.fit(X, NAMES[(Y > 1) * 1])
    y = (Y[:16] > 1) ^ (np.arange(16) % 3 == 0)  # some are confidently wrong

    def loss(m):
        return np.logaddexp(0, m) - y.reshape(-1, *[1] * (m.ndim - 1)) * m

    values, base = losses(model, pd.Series(NAMES[y * 1]), device=device, batch_size=7)
    assert_near(values, through_curve(raw_of(model), loss, ROWS, BACKGROUND))
    assert_near(values.sum(axis=1) + base, loss(raw_of(model)(ROWS)))
    assert_array_equal(losses(model.booster_, y, device=device)[0], values)


def test_log_loss_of_several_classes(device):
    y = classes_of(Y, [5, 7, 9])
    model = small_model("lightgbm", "Classifier").fit(X, y)
    expected = -through_softmax(raw_of(model), ROWS, BACKGROUND)[1]
    values, _ = losses(model, y[:16], device=device, outputs=[7], model_output="probability")
    assert_near(values, expected[np.arange(16), :, model.classes_.searchsorted(y[:16])])


def booster():
    return small_model("histogram", "Classifier")


CLASSIFIERS = {
    "booster": booster,
    "forest with pure leaves": lambda: small_model("forest", "Classifier", max_depth=None),
    "sigmoid": lambda: CalibratedClassifierCV(booster(), cv=2),
    "isotonic": lambda: CalibratedClassifierCV(booster(), method="isotonic", ensemble=False, cv=2),
    "soft voting": lambda: ensemble.VotingClassifier(
        [("a", booster()), ("b", small_model("forest", "Classifier"))], voting="soft"
    ),
    "one against the rest": lambda: OneVsRestClassifier(booster()),
}


@pytest.mark.slow
@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("name", CLASSIFIERS)
def test_log_loss_adds_up(name, n_classes, device):
    model = CLASSIFIERS[name]().fit(X, classes_of(Y, range(n_classes)))
    y, shares = np.arange(16) % n_classes, model.predict_proba(ROWS)
    values, base = losses(model, y, device=device, model_output="probability")
    expected = [log_loss([c], [p], labels=model.classes_) for c, p in zip(y, shares, strict=True)]
    assert_near(values.sum(axis=1) + base, expected, 3e-5)


@pytest.mark.parametrize(("objective", "shift"), [("l2", 0), ("l2", 1e6), ("poisson", 0)])
def test_squared_error(objective, shift, device):
    target = np.exp(Y / 4) + shift
    model = small_model("lightgbm", objective=objective, learning_rate=0.4).fit(X, target)
    y = target[:16] + np.linspace(-3, 3, 16)
    response = np.exp if objective == "poisson" else np.positive
    values, base = losses(model, y, device=device)
    expected = through_curve(
        raw_of(model), lambda m: (response(m) - y[:, None, None]) ** 2, ROWS, BACKGROUND
    )
    assert_near(values, expected)
    assert_near(values.sum(axis=1) + base, (model.predict(ROWS) - y) ** 2)
    grouped = losses(model, y, device=device, feature_groups={"g": [0, 1]}, include_bias=True)[0]
    assert_near(grouped, np.c_[values[:, :2].sum(axis=1), values[:, 2:]])


def test_a_regressor_of_shares_has_a_squared_error():
    y = 1 / (1 + np.exp(-Y))
    model = small_model("lightgbm", objective="cross_entropy").fit(X, y)
    values, base = losses(model, y[:16])
    assert_near(values.sum(axis=1) + base, (model.predict(ROWS) - y[:16]) ** 2)


def test_log_loss_agrees_with_shap():
    shap = pytest.importorskip("shap")
    model, y = small_model("xgboost", "Classifier").fit(X, Y > 1), (Y[:16] > 0) * 1
    theirs = shap.TreeExplainer(model, BACKGROUND[:100], "log_loss").shap_values(ROWS, y)
    assert_near(losses(model, y, background=BACKGROUND[:100])[0], theirs, 1e-4)


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        (None, {}, "needs y"),
        (["no"] * 15, {}, "one entry for each of 16 rows"),
        (["no"] * 15 + [None], {}, "missing values"),
        (
            ["no"] * 15 + ["maybe"],
            {},
            r"holds 'maybe', but the model's classes are \['no', 'yes'\]",
        ),
        ([1] * 16, {}, "holds 1, but"),
        (np.full((16, 2), "no"), {}, "one label for each row"),
        (["no"] * 16, {"background": None}, "needs a background"),
        (["no"] * 16, {"attribution": "banzhaf"}, "Banzhaf"),
        (["no"] * 16, {"with_offset": True}, "takes an offset"),
    ],
)
def test_bad_labels_and_options_are_refused(y, options, message):
    model = small_model("lightgbm", "Classifier").fit(X, NAMES[(Y > 1) * 1])
    with pytest.raises(ValueError, match=message):
        losses(model, y, **options)


def test_models_without_one_loss_are_refused():
    for task, targets in [("Regressor", np.c_[Y, Y]), ("Classifier", np.c_[Y > 0, Y > 1])]:
        with pytest.raises(ValueError, match="separate targets"):
            losses(small_model("forest", task).fit(X, targets), Y[:16])
    with pytest.raises(TypeError, match="text, but the model is a regressor"):
        losses(small_model("forest").fit(X, Y), ["a"] * 16)


def test_standard_errors_take_memory_only_if_they_are_asked_for(monkeypatch):
    model = small_model("lightgbm").fit(X, Y)
    shap = ShapTransformer(model, background=BACKGROUND[:9], link_method="sample").fit()
    values, base, errors = shap.loss_values(ROWS, Y[:16], return_std=True)
    assert errors.any()
    monkeypatch.delattr("skshap_gpu._explain._explainer._zero_errors")
    for found, wanted in zip(shap.loss_values(ROWS, Y[:16]), (values, base), strict=True):
        assert_array_equal(found, wanted)
