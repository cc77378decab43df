"""A small model for each kind of link that true values can follow."""

from functools import cache

import numpy as np
import pandas as pd
from sklearn import ensemble
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PowerTransformer, QuantileTransformer, StandardScaler
from transformer_helpers import classes_of, numbers, small_model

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
