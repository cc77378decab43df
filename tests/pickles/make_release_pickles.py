"""Adds a pickle of each public class as a release writes it, with its results.

A class can store more under the same format number, and some classes store a transformer's state
under a number of its own. So each release gets a folder, beside those of the formats:

    python make_release_pickles.py 0.4.0

Run that with the oldest supported libraries, and then with the extras, for the samples that need
them. A sample that exists is left alone. Never replace a released pickle.
"""

import hashlib
import json
import pickle
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from lightgbm import LGBMClassifier, LGBMRegressor
from make_pickles import table, without_estimator

import skshap_gpu

X = table()[["a", "b", "c"]]
SCORE = (X["a"] * X["b"] + X["c"]).to_numpy()
LABELS = (SCORE > 8).astype(int)
ROWS = X.to_numpy()
SMALL = {"n_estimators": 3, "num_leaves": 4, "min_child_samples": 3, "verbose": -1}


def results(sample):
    """Returns what a sample of any class gives, as values that JSON can hold."""
    if isinstance(sample, skshap_gpu.ShapTransformer):
        found = {
            "names": sample.get_feature_names_out(),
            "values": sample.transform(ROWS[:4]),
            "expected_value": sample.expected_value_,
            "importances": sample.feature_importances_,
            "cross_fitted": sample.cross_fitted_,
        }
    elif isinstance(sample, skshap_gpu.TreeExplainer):
        values = sample.shap_values(ROWS[:4])
        found = {"values": values, "expected_value": sample.expected_value}
    elif isinstance(sample, skshap_gpu.TreeEffects):
        found = {
            "units": sample.model_output,
            "curve": sample.partial_dependence("town").average,
            "local": sample.accumulated_local_effects("a").average,
            "strength": sample.h_statistic().strength,
        }
    elif isinstance(sample, skshap_gpu.ShapSelector):
        found = {name: vars(sample)[name] for name in ("scores_", "standard_errors_", "pvalues_")}
        found["kept"] = sample.transform(table()).columns
    elif isinstance(sample, skshap_gpu.ShapReport):
        found = {"page": hashlib.sha256(sample._repr_html_().encode()).hexdigest()}
    else:
        found = {"raw": sample.decision_function(ROWS[:4]), "sum": sample.predict_proba(ROWS[:4])}
    return {name: np.asarray(value).tolist() for name, value in found.items()}


def booster(**changes):
    return LGBMClassifier(**SMALL | changes).fit(ROWS, LABELS).booster_


def out_of_fold():
    shap = skshap_gpu.ShapTransformer(LGBMRegressor(**SMALL), cv=2)
    shap.fit_transform(ROWS, SCORE)
    return shap


def onnx():
    """Without the graph, so that it loads where onnx is not installed."""
    from onnxmltools import convert_lightgbm
    from onnxmltools.convert.common.data_types import FloatTensorType

    # A category's test for equality is stored in a way that no other library needs.
    regressor = LGBMRegressor(**SMALL).fit(ROWS, SCORE + 9 * (X["c"] == 1), categorical_feature=[2])
    graph = convert_lightgbm(regressor, initial_types=[("X", FloatTensorType([None, 3]))])
    return without_estimator(skshap_gpu.ShapTransformer(graph, background=9).fit(ROWS))


def explainer():
    return skshap_gpu.TreeExplainer(booster(), ROWS[:9], "probability", link_method="sample")


def explainer_of_paths():
    return skshap_gpu.TreeExplainer(booster(), ROWS, feature_perturbation="tree_path_dependent")


def accelerated():
    import shap

    with skshap_gpu.accelerate_shap():
        return shap.TreeExplainer(booster(), ROWS[:9])


def effects():
    rows = table()
    labels = (rows["a"] > 4) ^ (rows["town"] == "Bonn")
    shap = skshap_gpu.ShapTransformer(LGBMClassifier(**SMALL)).fit(rows, labels)
    return skshap_gpu.TreeEffects(shap, rows[:30], sample_weight=np.arange(1, 31))


def selector():
    return skshap_gpu.ShapSelector().set_params(estimator__n_estimators=9).fit(table(), SCORE)


def weighted_sum():
    return skshap_gpu.WeightedSum([booster(), booster(n_estimators=1)], [0.75, 0.25])


def report():
    rows = pd.DataFrame({"a": X["a"][:8]})
    shap = skshap_gpu.ShapTransformer(LGBMRegressor(**SMALL)).fit(rows, SCORE[:8])
    return skshap_gpu.ShapReport(shap, rows)


MAKERS = (
    *(out_of_fold, onnx, explainer, explainer_of_paths, accelerated),
    *(effects, selector, weighted_sum, report),
)

if __name__ == "__main__":
    folder = Path(__file__).parent / f"release_{sys.argv[1]}"
    folder.mkdir(exist_ok=True)
    for make in MAKERS:
        if (path := folder / f"{make.__name__}.pkl").exists():
            continue
        try:
            sample = make()
        except ImportError as error:
            print(f"{path.name} is still to be made: {error}")
            continue
        path.write_bytes(pickle.dumps(sample, protocol=4))
        path.with_suffix(".json").write_text(json.dumps(results(sample)) + "\n")
