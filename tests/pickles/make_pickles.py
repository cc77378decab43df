"""Adds a pickle of each kind of fitted state in the current format, with its values.

Run it once for each new format, with the oldest supported libraries and CatBoost. Never replace a
released pickle. The models are LightGBM's, whose own pickles load in any of its later releases.
"""

import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import BaggingRegressor, StackingClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.tree import DecisionTreeClassifier

from skshap_gpu import ShapTransformer, WeightedSum
from skshap_gpu._explain._state import FORMAT

NUMBERS = [10, 20, 30, 40]


def table():
    step = np.arange(90)
    frame = pd.DataFrame({"a": step * 7 % 10, "b": step * 5 % 7 / 2, "c": step % 3})
    return frame.assign(town=np.array(["Åre", "Bonn", "Cork", "Derry"])[step * step % 11 % 4])


def columns_for(shap):
    if not hasattr(shap, "feature_names_in_"):
        return table().set_axis(NUMBERS, axis=1)
    return table()[list(shap.feature_names_in_)]


def results(shap):
    rows = columns_for(shap)[:4]
    has_pairs = not shap._explainer.ensemble.why_splits_mix_columns
    has_pairs &= shap.link_method == "rescale"
    return {
        "transform": np.asarray(shap.transform(rows)).tolist(),
        **({"interactions": shap.shap_interaction_values(rows[:1]).tolist()} if has_pairs else {}),
        "expected_value": shap.expected_value_.tolist(),
        "importances": shap.feature_importances_.tolist(),
    }


def fitted_transformers():
    X = table()
    numbers, y = X[["a", "b", "c"]], X["a"] * X["b"] + 9 * (X["town"] == "Bonn") + X["c"]
    small = LGBMRegressor(n_estimators=3, num_leaves=5, min_child_samples=3, verbose=-1)
    booster = LGBMRegressor(**small.get_params()).fit(numbers, y).booster_

    def default(**settings):
        return ShapTransformer(**settings).set_params(
            estimator__n_estimators=2, estimator__num_leaves=4
        )

    classes = np.array(["low", "mid", "high"])[np.digitize(y, [8, 18])]
    encoded = make_pipeline(OneHotEncoder(sparse_output=False), small)
    open_ended = clone(encoded).set_params(onehotencoder__handle_unknown="ignore")
    folds = [clone(open_ended).fit(X[X["c"] != c], y[X["c"] != c]) for c in range(2)]
    return {
        "classes": default(outputs=["mid", "high"], include_bias=True, cv=2).fit(X, classes),
        "booster": ShapTransformer(booster, interactions=True).fit(numbers),
        "pairs": ShapTransformer(small, interactions=1, feature_groups={"bc": ["b", "c"]}).fit(
            X, y
        ),
        "pipeline": ShapTransformer(encoded, feature_groups="input").fit(X, y),
        "numbered": ShapTransformer(small, with_offset=True).fit(X.set_axis(NUMBERS, axis=1), y),
        "folds": ShapTransformer(folds, background=9).fit(X),
        "bagged": ShapTransformer(BaggingRegressor(small, 2, max_features=2)).fit(numbers, y),
        "banzhaf": ShapTransformer(small, background=20, attribution="banzhaf").fit(X, y),
        "probability": default(background=10, model_output="probability").fit(X, y > 12),
        "exact": default(background=10, model_output="probability", link_method="exact")
        .set_params(feature_groups={"ab": ["a", "b"]}, group_method="joint")
        .fit(X, classes),
        "sampled": default(background=10, model_output="probability", link_method="sample")
        .set_params(tol=0.02, random_state=3)
        .fit(X, classes),
    }


def with_statistics():
    """Without its CatBoost model, as on a cluster's workers, so that it loads anywhere."""
    from catboost import CatBoostRegressor

    X = table()
    y = X["a"] + 9 * ((X["town"].factorize()[0] + X["c"]) % 2)
    model = CatBoostRegressor(200, depth=3, verbose=0, allow_writing_files=False)
    model.fit(X, y, cat_features=["c", "town"]).shrink(30)
    shap = ShapTransformer(model).fit(X)
    assert shap._explainer.ensemble.members[0].shared_credit
    return without_estimator(shap)


def calibrated(method):
    X, inner = table()[["a", "b", "c"]], LGBMClassifier(n_estimators=2, num_leaves=4, verbose=-1)
    model = CalibratedClassifierCV(inner, method=method, cv=2).fit(X, (X["a"] + X["c"]) // 4)
    return without_estimator(
        ShapTransformer(model, background=9, model_output="probability").fit(X)
    )


def stack():
    X, inner = table()[["a", "b", "c"]], LGBMClassifier(n_estimators=2, num_leaves=4, verbose=-1)
    members = [("boosted", inner), ("tree", DecisionTreeClassifier(max_depth=2, random_state=0))]
    model = StackingClassifier(members, cv=2).fit(X, (X["a"] + X["c"]) // 4)
    return without_estimator(ShapTransformer(model, background=9).fit(X))


def weighted_sum():
    """Of LightGBM's boosters, one of which takes only some of the columns."""
    X, small = table().astype({"town": "category"}), LGBMClassifier(n_estimators=2, verbose=-1)
    y = (X["a"] > 4) | (X["town"] == "Bonn")
    models = [clone(small).fit(rows, y).booster_ for rows in (X, X[["b", "a"]])]
    change = WeightedSum(models, [1, -1])
    return ShapTransformer(change, background=9, model_output="probability").fit(X)


def without_estimator(shap):
    """Without scikit-learn's objects, whose own pickles load only in one version."""
    vars(shap).update(estimator=None, estimator_=None)
    return shap


if __name__ == "__main__":
    folder = Path(__file__).parent / f"format_{FORMAT}"
    folder.mkdir()
    samples = fitted_transformers() | {"statistics": with_statistics()}
    samples |= {"stack": stack(), "weighted_sum": weighted_sum()}
    for name, shap in (
        samples | {name: calibrated(name) for name in ("sigmoid", "isotonic")}
    ).items():
        (folder / f"{name}.pkl").write_bytes(pickle.dumps(shap, protocol=4))
        record = {"names": shap.get_feature_names_out().tolist(), **results(shap)}
        (folder / f"{name}.json").write_text(json.dumps(record) + "\n")
