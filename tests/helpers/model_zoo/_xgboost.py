"""The cases of XGBoost."""

import numpy as np
import pytest

from model_zoo._common import (
    ACCENTED,
    TOWNS,
    case,
    coded,
    mostly_zero,
    needs,
    numbers,
    on_thresholds,
    thirds,
    towns,
    with_cells,
)


def xgb_model(kind="XGBRegressor", **params):
    defaults = {"n_estimators": 4, "max_depth": 3, "n_jobs": 1, "random_state": 0}
    return getattr(pytest.importorskip("xgboost"), kind)(**defaults | params)


def xgb_case(model, X):
    return model, X, model.predict(X, output_margin=True)


def xgb_stopped_early():
    X, y = numbers()
    model = xgb_model(n_estimators=30, learning_rate=1, early_stopping_rounds=3)
    model.fit(X, y, eval_set=[(X, y / 2)], verbose=False)
    assert model.best_iteration + 1 < model.get_booster().num_boosted_rounds()
    return model, X


@case
def xgb_on_thresholds():
    X, y = numbers()
    model = xgb_model().fit(X, y)
    nodes = model.get_booster().trees_to_dataframe().dropna(subset="Split")
    splits = zip(nodes["Feature"].str[1:].astype(int), nodes["Split"], strict=True)
    return xgb_case(model, on_thresholds(X, splits))


@case
def xgb_binary_with_gaps():
    X, y = numbers()
    X[y > 3, 0] = np.nan
    model = xgb_model("XGBClassifier").fit(X, y > 2)
    return xgb_case(model, with_cells(X, np.nan, np.inf, -np.inf, 1e300))


@case
def xgb_sentinel():
    X, y = numbers()
    model = xgb_model(missing=-0.1).fit(with_cells(X, -0.1), y)
    return xgb_case(model, with_cells(X, -0.1, np.nan, -0.1 + 1e-12, -0.1001))


@case
def xgb_sparse():
    train, y, rows = mostly_zero()
    return xgb_case(xgb_model().fit(train, y), rows)


@case
def xgb_labels():
    frame, y = towns()
    return xgb_case(xgb_model(enable_categorical=True).fit(frame, y), frame)


@case
def xgb_labels_reordered():
    needs("xgboost", 3, 1)
    frame, y = towns()
    model = xgb_model(enable_categorical=True).fit(frame, y)
    return xgb_case(model, frame.assign(town=frame["town"].cat.reorder_categories(sorted(TOWNS))))


@case
def xgb_labels_not_ascii():
    frame, y = towns(ACCENTED)
    return xgb_case(xgb_model(enable_categorical=True).fit(frame, y), frame)


@case
def xgb_integer_labels():
    frame, y = towns([30, -4, 7, 1000, 2])
    return xgb_case(xgb_model(enable_categorical=True, max_cat_to_onehot=9).fit(frame, y), frame)


@case
def xgb_codes():
    X, y, odd = coded()
    model = xgb_model(enable_categorical=True, feature_types=["q", "c", "q", "q"])
    return xgb_case(model.fit(X, y), odd)


@case
def xgb_wrapper_stops_early():
    return xgb_case(*xgb_stopped_early())


@case
def xgb_booster_keeps_all_rounds():
    model, X = xgb_stopped_early()
    booster = model.get_booster()
    return booster, X, booster.inplace_predict(X, predict_type="margin")


@case
def xgb_dart():
    X, y = numbers()
    return xgb_case(xgb_model(booster="dart", rate_drop=0.5, one_drop=1).fit(X, y), X)


@case
def xgb_pruned():
    X, y = numbers()
    return xgb_case(xgb_model(tree_method="exact", gamma=40, n_estimators=10).fit(X, y), X)


@case
def xgb_absolute_error():
    X, y = numbers()
    return xgb_case(xgb_model(objective="reg:absoluteerror").fit(X, y), X)


@case
def xgb_parallel_trees_per_class():
    X, y = numbers()
    model = xgb_model("XGBClassifier", n_estimators=2, num_parallel_tree=2, subsample=0.6)
    return xgb_case(model.fit(X, np.digitize(y, [-2, 0])), X)


@case
def xgb_random_forest():
    X, y = numbers()
    return xgb_case(xgb_model("XGBRFRegressor").fit(X, y), X)


@case
def xgb_two_targets():
    X, y = numbers()
    return xgb_case(xgb_model().fit(X, np.c_[y, 20 - X[:, 1]]), X)


@case
def xgb_two_labels_per_row():
    X, y = numbers()
    return xgb_case(xgb_model("XGBClassifier").fit(X, np.c_[y > 2, X[:, 1] > 0].astype(int)), X)


@case
def xgb_vector_leaves():
    needs("xgboost", 3, 2)  # Earlier versions store no cover for these.
    X, y = numbers()
    model = xgb_model("XGBClassifier", multi_strategy="multi_output_tree")
    return xgb_case(model.fit(X, thirds(y)), with_cells(X, np.nan))
