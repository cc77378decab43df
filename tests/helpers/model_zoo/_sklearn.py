"""The cases of scikit-learn."""

import numpy as np
from sklearn import ensemble, tree

from model_zoo._common import (
    case,
    coded,
    mostly_zero,
    needs,
    numbers,
    on_thresholds,
    thirds,
    towns,
    with_cells,
    with_new_town,
)


def skl_forest(kind, **params):
    return getattr(ensemble, kind)(**{"n_estimators": 3, "random_state": 0} | params)


@case
def skl_tree_on_thresholds():
    X, y = numbers()
    model = tree.ExtraTreeRegressor(max_depth=4, random_state=0).fit(X, y)
    splits = zip(model.tree_.feature, model.tree_.threshold, strict=True)
    rows = on_thresholds(X, [split for split in splits if split[0] >= 0])
    return model, rows, model.predict(rows)


@case
def skl_binary_tree_with_gaps():
    X, y = numbers()
    X[y > 3, 1] = np.nan
    model = tree.DecisionTreeClassifier(max_depth=3, random_state=0)
    rows = with_cells(X, np.nan)
    return model.fit(X, np.where(y > 2, "yes", "no")), rows, model.predict_proba(rows)[:, 1]


@case
def skl_multiclass_forest():
    X, y = numbers()
    model = skl_forest("RandomForestClassifier").fit(X, thirds(y), sample_weight=X[:, 2] ** 2)
    return model, X, model.predict_proba(X)


@case
def skl_two_target_regressor():
    train, y, rows = mostly_zero()
    model = skl_forest("ExtraTreesRegressor", max_depth=5).fit(train, np.c_[y, y**2])
    return model, rows, model.predict(rows)


@case
def skl_two_target_classifier():
    X, y = numbers()
    model = skl_forest("ExtraTreesClassifier", max_depth=4).fit(X, np.c_[X[:, 1] > 0, thirds(y)])
    first, second = model.predict_proba(X)
    return model, X, np.c_[first[:, 1], second]


@case
def skl_forest_labels():
    needs("sklearn", 1, 10)
    frame, y = towns()
    model = skl_forest("RandomForestRegressor", max_depth=4, categorical_features=["town"])
    rows = with_new_town(frame)
    return model.fit(frame, y), rows, model.predict(rows)


@case
def skl_hashed_labels():
    needs("sklearn", 1, 10)
    X, y, odd = coded(300)
    model = skl_forest("ExtraTreesRegressor", max_depth=5, categorical_features=[1])
    return model.fit(X, y), odd, model.predict(odd)


@case
def skl_boosting_regressor():
    X, y = numbers()
    model = skl_forest("GradientBoostingRegressor", loss="huber", subsample=0.6).fit(X, y)
    return model, X, model.predict(X)


@case
def skl_boosting_exponential():
    X, y = numbers()
    model = skl_forest("GradientBoostingClassifier", loss="exponential").fit(X, y > 3)
    return model, X, model.decision_function(X)


@case
def skl_boosting_multiclass():
    X, y = numbers()
    model = skl_forest("GradientBoostingClassifier").fit(X, np.digitize(y, [-2, 0]))
    return model, X, model.decision_function(X)


@case
def skl_histogram_labels():
    frame, y = towns()
    model = ensemble.HistGradientBoostingClassifier(max_iter=3).fit(frame, thirds(y))
    rows = with_new_town(frame)
    return model, rows, model.decision_function(rows)


@case
def skl_histogram_numeric_labels():
    X, y, odd = coded()
    X[:, 1], odd[:, 1] = 3 * X[:, 1], 3 * odd[:, 1]
    odd[::7, 0] = np.inf
    model = ensemble.HistGradientBoostingRegressor(
        loss="poisson", max_iter=3, categorical_features=[1]
    )
    return model.fit(X, y**2), odd, np.log(model.predict(odd))


@case
def skl_isolation_forest():
    X, _ = numbers()
    model = skl_forest("IsolationForest", max_samples=32, max_features=3).fit(X)
    mean_length = 2 * (np.log(31) + np.euler_gamma) - 2 * 31 / 32
    return model, X, -mean_length * np.log2(-model.score_samples(X))
