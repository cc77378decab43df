"""A pickle or a copy of TreeEffects keeps its trees, and those of every released format load."""

import copy
import pickle
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.tree import DecisionTreeRegressor
from transformer_helpers import classes_of, one_hot, people, quick, small_model

from skshap_gpu import TreeEffects
from skshap_gpu._sklearn._effects import EFFECTS_FORMAT

PEOPLE, SCORE = people(150)
AGES = PEOPLE[["age"]].fillna(40)


@pytest.mark.parametrize("number", range(1, EFFECTS_FORMAT + 1))
def test_a_released_pickle_gives_its_curve(number):
    effects = pickle.loads((Path(__file__).parent / f"effects_format_{number}.pkl").read_bytes())
    assert_allclose(effects.partial_dependence(0).average, [[0.5, 2.5]], atol=1e-6)


def from_format_1(model, units):
    """Loads what release 0.3.0 stored for this model."""
    state = {"_format": 1, "model": model, "X": AGES, "sample_weight": None}
    effects = TreeEffects.__new__(TreeEffects)
    effects.__setstate__(state | {"model_output": units, "device": "cpu", "n_jobs": 1})
    return effects


def curve(effects):
    return effects.partial_dependence("age").average


def test_format_1_loads_a_subclass_that_is_now_refused():
    class Capped(DecisionTreeRegressor):
        def predict(self, X):
            return np.minimum(super().predict(X), np.median(SCORE))

    capped, plain = (kind(max_depth=3).fit(AGES, SCORE) for kind in (Capped, DecisionTreeRegressor))
    with pytest.raises(ValueError, match="of its own"):
        TreeEffects(capped, AGES, model_output="raw")
    assert_allclose(curve(from_format_1(capped, "raw")), curve(TreeEffects(plain, AGES)))


def test_format_1_keeps_the_curves_of_unsorted_quantiles():
    xgboost = pytest.importorskip("xgboost")
    settings = {"objective": "reg:quantileerror", "quantile_alpha": [0.1, 0.9], "n_estimators": 2}
    model = xgboost.XGBRegressor(**settings).fit(AGES, SCORE)
    raw = TreeEffects(model, AGES, model_output="raw")
    assert_allclose(curve(from_format_1(model, "response")), curve(raw))


def test_format_1_loads_steps_that_read_other_rows_and_refuses_their_curves():
    centre = FunctionTransformer(lambda rows: rows - rows.mean())
    model = make_pipeline(centre, DecisionTreeRegressor(max_depth=3)).fit(AGES, SCORE)
    with pytest.raises(ValueError, match="other rows"):
        TreeEffects(model, AGES, model_output="raw")
    loaded = from_format_1(model, "response")
    for method in (loaded.partial_dependence, loaded.accumulated_local_effects):
        with pytest.raises(ValueError, match="other rows"):
            method("age")


@pytest.mark.parametrize("name", ["pipeline", "transformer"])
def test_copies_keep_the_trees_of_a_model_that_is_refitted(name):
    model = make_pipeline(one_hot(0), small_model("lightgbm", "Classifier"))
    model = (quick() if name == "transformer" else model).fit(PEOPLE, classes_of(SCORE, [3, 2, 1]))
    effects = TreeEffects(model, PEOPLE, sample_weight=np.arange(150))
    expected = effects.partial_dependence(["job", "age"]).average
    model.fit(PEOPLE, SCORE > 3)
    saved = pickle.dumps(effects)
    assert b"skshap_gpu._" not in saved
    for copied in (pickle.loads(saved), copy.copy(effects), copy.deepcopy(effects)):
        assert copied.model_output == "probability"
        assert_allclose(copied.partial_dependence(["job", "age"]).average, expected, 1e-12)


@pytest.mark.parametrize("key", ["trees", "trees_format", "X", "_format"])
def test_a_pickle_that_lacks_a_part_is_called_damaged(key):
    rows = PEOPLE[["age"]]
    state = TreeEffects(small_model("forest").fit(rows, SCORE), rows).__getstate__()
    del state[key]
    with pytest.raises(ValueError, match="damaged"):
        TreeEffects.__new__(TreeEffects).__setstate__(state)


@pytest.mark.parametrize("part", ["leaf", "row"])
def test_a_flipped_bit_is_an_error(part):
    rows, y = np.array([[0.25], [0.123456789]]), [0, 0.987654321]
    saved = bytearray(pickle.dumps(TreeEffects(DecisionTreeRegressor().fit(rows, y), rows)))
    saved[saved.index(np.float64(y[1] if part == "leaf" else rows[1, 0]).tobytes()) + 6] ^= 16
    with pytest.raises(ValueError, match="damaged"):
        pickle.loads(saved)
