import pickle
import subprocess
import sys
import warnings

import numpy as np
import pytest
from model_zoo import CASES, cat_model, lgb_model, numbers, skl_forest, xgb_model
from reader_helpers import assert_reproduces, read
from sklearn.ensemble import AdaBoostRegressor, RandomForestRegressor
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import Ridge

from skshap_gpu._models import _read
from skshap_gpu._models._readers import is_fitted, library_of, supported_library


@pytest.mark.parametrize("name", CASES)
def test_the_forest_predicts_what_the_library_does(name, capfd):
    model, X, margin = CASES[name]()
    capfd.readouterr()
    with warnings.catch_warnings(record=True, action="always") as caught:
        reading = read(model, X)
    assert not caught
    assert capfd.readouterr() == ("", "")
    assert_reproduces(reading, X, margin)
    assert reading.forest.has_cover
    for labels in (*reading.rules.labels.values(), reading.output_labels or ()):
        assert {type(label) for label in labels} <= {str, int, float, bool}


UNFITTED = {
    "xgboost": lambda: xgb_model(n_jobs=2),
    "lightgbm": lambda: lgb_model(n_jobs=2),
    "catboost": cat_model,
    "sklearn": lambda: skl_forest("RandomForestRegressor", n_jobs=2),
}


@pytest.mark.parametrize("library", UNFITTED)
def test_a_model_is_recognised_and_left_unchanged(library):
    model = UNFITTED[library]()
    supported_library(model)
    assert library_of(model).package == library
    assert not is_fitted(model)
    with pytest.raises(NotFittedError):
        _read.read(model)
    assert is_fitted(model.fit(*numbers()))
    before = pickle.dumps(model)
    read(model)
    assert pickle.dumps(model) == before


def test_a_subclass_is_read_like_its_base():
    class Mine(RandomForestRegressor):
        pass

    X, y = numbers()
    model = Mine(2).fit(X, y)
    assert library_of(model).package == "sklearn"
    assert_reproduces(read(model), X, model.predict(X))


@pytest.mark.parametrize("thing", [Ridge(), AdaBoostRegressor(), None, "forest", np.zeros(2)])
def test_an_unknown_model_is_told_what_to_pass(thing):
    assert library_of(thing) is None
    assert not is_fitted(thing)
    with pytest.raises(TypeError, match=r"not a supported tree model: .*(XGBoost|a table)"):
        supported_library(thing)


def test_a_class_is_not_a_model():
    assert not is_fitted(RandomForestRegressor)
    with pytest.raises(TypeError, match="not its class"):
        supported_library(RandomForestRegressor)


@pytest.mark.slow
def test_no_library_is_imported_for_another_s_model():
    script = (
        "import sys, sklearn.tree, skshap_gpu._models._read as readers;"
        "readers.read(sklearn.tree.DecisionTreeRegressor().fit([[0], [1]], [0, 1]), None);"
        "assert not {'xgboost', 'lightgbm', 'catboost'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    ("build", "groups"),
    [
        (lambda: xgb_model("XGBRanker"), {"qid": np.arange(160) // 20}),
        (lambda: lgb_model("LGBMRanker"), {"group": [20] * 8}),
        (lambda: cat_model("CatBoostRanker"), {"group_id": np.arange(160) // 20}),
    ],
)
def test_rankers(build, groups):
    X, y = numbers()
    model = build().fit(X, (y > 2).astype(int), **groups)
    assert_reproduces(read(model), X, model.predict(X))
