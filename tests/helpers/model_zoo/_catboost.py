"""The cases of CatBoost."""

import numpy as np
import pytest

from model_zoo._common import (
    ACCENTED,
    case,
    mostly_zero,
    numbers,
    on_thresholds,
    thirds,
    towns,
    with_cells,
    with_new_town,
)


def cat_model(kind="CatBoostRegressor", **params):
    defaults = {"iterations": 4, "depth": 3, "learning_rate": 0.5, "random_seed": 0}
    quiet = {"thread_count": 1, "verbose": False, "allow_writing_files": False}
    return getattr(pytest.importorskip("catboost"), kind)(**defaults | quiet | params)


def cat_case(model, X):
    return model, X, model.predict(X, prediction_type="RawFormulaVal", thread_count=1)


@case
def cat_on_borders():
    X, y = numbers()
    model = cat_model(depth=6).fit(X, y)
    splits = [(f, border) for f, borders in model.get_borders().items() for border in borders]
    return cat_case(model, on_thresholds(X, splits))


@case
def cat_binary_with_gaps():
    X, y = numbers()
    X[y > 3, 0] = np.nan
    model = cat_model("CatBoostClassifier", nan_mode="Max").fit(X, y > 2)
    return cat_case(model, with_cells(X, np.nan, np.inf, -np.inf))


@case
def cat_multiclass():
    X, y = numbers()
    return cat_case(cat_model("CatBoostClassifier").fit(X, thirds(y)), X)


@case
def cat_scaled():
    train, y, rows = mostly_zero()
    model = cat_model().fit(train, y)
    model.set_scale_and_bias(0.25, [7.0])
    return cat_case(model, rows)


@case
def cat_leafwise_labels():
    frame, y = towns(ACCENTED, gaps=False)
    model = cat_model("CatBoostClassifier", grow_policy="Lossguide", one_hot_max_size=9)
    return cat_case(model.fit(frame, thirds(y), cat_features=["town"]), with_new_town(frame))


@case
def cat_integer_labels():
    frame, y = towns([30, -4, 7, 1000, 2], gaps=False)
    frame = frame.astype({"town": int})
    return cat_case(cat_model(one_hot_max_size=9).fit(frame, y, cat_features=["town"]), frame)
