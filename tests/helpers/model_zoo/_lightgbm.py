"""The cases of LightGBM."""

from importlib import import_module

import numpy as np
import pandas as pd

from model_zoo._common import (
    ACCENTED,
    case,
    coded,
    mostly_zero,
    numbers,
    on_thresholds,
    thirds,
    towns,
    with_cells,
    with_new_town,
)


def lgb_model(kind="LGBMRegressor", **params):
    defaults = {"n_estimators": 4, "num_leaves": 7, "min_child_samples": 4, "random_state": 0}
    quiet = {"n_jobs": 1, "verbose": -1, "min_data_per_group": 4, "cat_smooth": 1}
    return getattr(import_module("lightgbm"), kind)(**defaults | quiet | params)


def lgb_case(model, X):
    return model, X, model.predict(X, raw_score=True)


@case
def lgb_on_thresholds():
    X, y = numbers()
    model = lgb_model().fit(X, y)
    nodes = model.booster_.trees_to_dataframe().dropna(subset="threshold")
    splits = zip(nodes["split_feature"].str[-1].astype(int), nodes["threshold"], strict=True)
    return lgb_case(model, on_thresholds(X, splits))


@case
def lgb_binary_with_gaps():
    X, y = numbers()
    X[y > 2, 1] = np.nan  # This makes a split on being missing, with an infinite threshold.
    model = lgb_model("LGBMClassifier").fit(X, y > 2)
    return lgb_case(model, with_cells(X, np.nan, np.inf, -np.inf))


@case
def lgb_tiny_values():
    X, _ = numbers()
    X = X.round()
    model = lgb_model().fit(X, np.sign(X).sum(axis=1))
    edge = float(np.float32(1e-35))
    beyond = np.nextafter(edge, 1)
    return lgb_case(model, with_cells(X, edge, -edge, beyond, -beyond, -1e-40))


@case
def lgb_zero_as_missing():
    X, y = numbers()
    X = X.round()
    model = lgb_model(zero_as_missing=True).fit(X, y + 9 * (X[:, 0] == 0))
    return lgb_case(model, with_cells(X, np.nan, 1e-37, -1e-37, 1e-30, -0.0))


@case
def lgb_large_integers():
    X = 2**25 + np.arange(120).reshape(60, 2)
    return lgb_case(lgb_model(min_data_in_bin=1).fit(X.astype(float), np.sin(X[:, 0] / 9)), X)


@case
def lgb_sparse():
    train, y, rows = mostly_zero()
    return lgb_case(lgb_model("LGBMClassifier").fit(train, thirds(y)), rows)


@case
def lgb_labels():
    frame, y = towns(ACCENTED)
    return lgb_case(lgb_model().fit(frame, y), with_new_town(frame))


@case
def lgb_ordered_labels():
    frame, y = towns()
    grades = pd.cut(frame["age"], 3, labels=["low", "mid", "high"])
    frame = frame.assign(age=grades).rename(columns={"pay": "net pay"})
    return lgb_case(lgb_model().fit(frame, y), frame)


@case
def lgb_codes():
    X, y, odd = coded()
    return lgb_case(lgb_model().fit(X, y, categorical_feature=[1]), odd)


@case
def lgb_random_forest():
    X, y = numbers()
    model = lgb_model(boosting_type="rf", subsample=0.5, subsample_freq=1).fit(X, y)
    return model, X, model.predict(X)


@case
def lgb_dart():
    X, y = numbers()
    return lgb_case(lgb_model(boosting_type="dart", drop_rate=0.5, skip_drop=0).fit(X, y), X)


@case
def lgb_single_leaf():
    X, y = numbers()
    return lgb_case(lgb_model(min_child_samples=500).fit(X, y), X)


@case
def lgb_booster_stops_early():
    import lightgbm

    X, y = numbers()
    booster = lightgbm.train(
        {"learning_rate": 0.4, "num_threads": 1, "verbose": -1, "early_stopping_round": 3},
        lightgbm.Dataset(X, y),
        valid_sets=[lightgbm.Dataset(X, y / 2)],
        keep_training_booster=True,
    )
    assert booster.best_iteration < booster.current_iteration()
    return lgb_case(booster, X)
