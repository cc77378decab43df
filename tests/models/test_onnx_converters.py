"""What skl2onnx, onnxmltools and CatBoost make of fitted models."""

import lightgbm
import numpy as np
import pandas as pd
import pytest
from onnx_helpers import assert_explains, onnx, predictor
from sklearn import ensemble
from transformer_helpers import assert_close

from skshap_gpu import ShapTransformer

RNG = np.random.default_rng(0)
FULL = pd.DataFrame(RNG.normal(size=(400, 4)), columns=[*"abcd"], dtype=np.float32)
FULL["d"] = RNG.integers(12, size=400).astype(np.float32)
Y = FULL.eval("a + b * c").to_numpy() + 2 * FULL["d"].isin([1, 4, 7, 9]).to_numpy()
HOLED = FULL.mask(RNG.random(FULL.shape) < 0.1)
TARGETS = {
    "numbers": Y,
    "two integers": (Y > 0.5) * 1,
    "three integers": np.digitize(Y, [0, 1.5]),
    "two texts": np.array(["no", "yes"])[(Y > 0.5) * 1],
    "three texts": np.array([*"xyz"])[np.digitize(Y, [0, 1.5])],
}


def converted(model, **options):
    package = type(model).__module__.partition(".")[0]
    skl2onnx = pytest.importorskip("skl2onnx")
    if package == "sklearn":
        return skl2onnx.to_onnx(model, FULL[:1].to_numpy(), **options)
    tools = pytest.importorskip("onnxmltools")
    types = [("X", tools.convert.common.data_types.FloatTensorType([None, 4]))]
    return getattr(tools, f"convert_{package}")(model, initial_types=types, **options)


def assert_same_model(model, graph, X):
    """The graph's values are those of onnxruntime's prediction, and those of the model itself."""
    classes, predict = getattr(model, "classes_", ()), predictor(graph)
    units = "probability" if len(classes) else "response"
    first = int(len(classes) == 2)
    shap = assert_explains(graph, lambda rows: predict(rows)[:, first:], X, model_output=units)
    assert list(getattr(shap, "classes_", ())) == list(classes)
    rows = X.to_numpy()
    ours, theirs = (ShapTransformer(each, background=rows[:20]).fit() for each in (graph, model))
    assert_close(ours.transform(rows), theirs.transform(rows))
    assert_close(ours.expected_value_, theirs.expected_value_)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("kind", ["RandomForest", "GradientBoosting", "HistGradientBoosting"])
def test_scikit_learn(kind, target):
    pytest.importorskip("skl2onnx")
    make = getattr(ensemble, kind + ("Regressor" if target == "numbers" else "Classifier"))
    size = {"max_iter" if kind.startswith("Hist") else "n_estimators": 3}
    X = HOLED if kind.startswith("Hist") else FULL  # skl2onnx drops a forest's rule for gaps
    model = make(max_depth=4, random_state=0, **size).fit(X.to_numpy(), TARGETS[target])
    assert_same_model(model, converted(model), X)


@pytest.mark.parametrize("target", TARGETS)
def test_lightgbm_with_categories(target):
    make = lightgbm.LGBMRegressor if target == "numbers" else lightgbm.LGBMClassifier
    model = make(n_estimators=3, num_leaves=8, min_data_per_group=5, verbose=-1)
    model.fit(HOLED.to_numpy(), TARGETS[target], categorical_feature=[3])
    graph = converted(model, **{"zipmap": False} if target == "three integers" else {})
    assert b"BRANCH_EQ" in graph.SerializeToString()
    assert_same_model(model, graph, HOLED)
    # LightGBM would take 1.5 for the category 1, and the graph does not.
    predict, first = predictor(graph), int(target.startswith("two"))
    units = "response" if target == "numbers" else "probability"
    odd = HOLED.assign(d=HOLED["d"] * 1.5 - 2)
    assert_explains(graph, lambda rows: predict(rows)[:, first:], odd, model_output=units)


@pytest.mark.parametrize("target", list(TARGETS)[:3])
def test_xgboost(target):
    xgboost = pytest.importorskip("xgboost")
    make = xgboost.XGBRegressor if target == "numbers" else xgboost.XGBClassifier
    model = make(n_estimators=3, max_depth=3).fit(HOLED.to_numpy(), TARGETS[target])
    assert_same_model(model, converted(model), HOLED)


def test_a_log_link():
    xgboost = pytest.importorskip("xgboost")
    for model in (
        xgboost.XGBRegressor(n_estimators=3, objective="count:poisson"),
        lightgbm.LGBMRegressor(n_estimators=3, objective="poisson", verbose=-1),
    ):
        assert_same_model(model.fit(HOLED.to_numpy(), abs(Y)), converted(model), HOLED)


@pytest.mark.parametrize("option", [{"zipmap": "columns"}, {"output_class_labels": True}])
def test_the_other_outputs_of_skl2onnx(option):
    rows = FULL.to_numpy()
    model = ensemble.RandomForestClassifier(2, max_depth=3).fit(rows, TARGETS["three texts"])
    graph = converted(model, options={"zipmap": False} | option)
    assert_explains(graph, lambda rows: model.predict_proba(rows.to_numpy()), FULL)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["numbers", "two integers", "three texts"])
def test_catboost(target, tmp_path):
    catboost = pytest.importorskip("catboost")
    make = catboost.CatBoostRegressor if target == "numbers" else catboost.CatBoostClassifier
    model = make(iterations=3, depth=3, verbose=0, allow_writing_files=False, thread_count=1)
    model.fit(HOLED.to_numpy(), TARGETS[target])
    model.save_model(path := str(tmp_path / "model.onnx"), format="onnx")
    graph, first = onnx.load(path), int(target.startswith("two"))
    predict, units = predictor(graph), "response" if target == "numbers" else "probability"
    assert_explains(path, lambda rows: predict(rows)[:, first:], HOLED, model_output=units)
