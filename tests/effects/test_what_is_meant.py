"""Which model, outputs, units and features the curves are of."""

import numpy as np
import pandas as pd
import pytest
from effect_helpers import curves
from numpy.testing import assert_array_equal
from rescaling import assert_near
from sklearn.ensemble import IsolationForest, RandomForestRegressor
from sklearn.exceptions import NotFittedError
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from transformer_helpers import NO_WARNINGS, classes_of, numbers, people, quick, small_model

from skshap_gpu import ShapTransformer, TreeEffects

ARRAY, Y = numbers(150)
X = pd.DataFrame(ARRAY, columns=list("abcd"))
PEOPLE, SCORE = people(150)
ENDS = [-1.0, 1.0]


def at_ends(effects):
    return effects.partial_dependence("a", custom_values={"a": ENDS}).average


def expected_at_ends(predict):
    return curves(predict, X, ["a"], [ENDS]).mean(axis=1)


TWO_LABELS = {
    "xgboost": lambda: small_model("xgboost", "Classifier"),
    "catboost": lambda: small_model("catboost", "Classifier", loss_function="MultiLogloss"),
    "one against rest": lambda: OneVsRestClassifier(small_model("lightgbm", "Classifier")),
    "forests": lambda: make_pipeline(
        StandardScaler(), OneVsRestClassifier(small_model("forest", "Classifier"))
    ),
}


@pytest.mark.parametrize("name", TWO_LABELS)
def test_two_labels_have_a_curve_each(name):
    model = TWO_LABELS[name]().fit(X, (ARRAY[:, :2] > 0) * 1)
    for given in (model, ShapTransformer(model).fit(X)):
        found = at_ends(TreeEffects(given, X))
        assert found.shape == (2, 2)
        assert_near(found, expected_at_ends(model.predict_proba))


def test_two_classes_have_one_curve_even_from_two_outputs():
    model = small_model("catboost", "Classifier", loss_function="MultiClass")
    effects = TreeEffects(model.fit(X, classes_of(Y, ["no", "yes"])), X)
    assert at_ends(effects).shape == (1, 2)
    assert_near(at_ends(effects), expected_at_ends(model.predict_proba)[1:])
    pytest.importorskip("matplotlib")
    with pytest.raises(ValueError, match=r"curves are for \['yes'\]"):
        effects.plot(["a"], target="no")


@NO_WARNINGS
@pytest.mark.parametrize("name", ["isolation", "hinge", "poisson"])
def test_the_default_units_are_raw_where_there_are_no_others(name):
    if name == "isolation":
        model = IsolationForest(n_estimators=3, random_state=0).fit(X)
    elif name == "hinge":
        model = small_model("xgboost", "Classifier", objective="binary:hinge").fit(X, Y > 1)
    else:
        options = small_model("catboost", loss_function="Poisson").get_params()
        model = pytest.importorskip("catboost").CatBoost(options).fit(X, abs(Y))
    effects = TreeEffects(model, X)
    assert effects.model_output == "raw"
    assert_near(at_ends(effects), expected_at_ends(ShapTransformer(model).fit().predict_output))


def test_raw_units_are_no_way_around_a_prediction_that_differs_from_the_trees():
    class Capped(RandomForestRegressor):
        def predict(self, X):
            return np.minimum(super().predict(X), 1)

    with pytest.raises(ValueError, match="Capped"):
        TreeEffects(Capped(2).fit(X, Y), X)


def test_an_offset_takes_the_place_of_xgboosts_intercept():
    offset, counts = np.log(1 + abs(X.d)), np.round(9 * abs(Y))
    model = small_model("xgboost", objective="count:poisson")
    transformer = ShapTransformer(model).fit(X, counts, base_margin=offset)
    model = transformer.estimator_
    expected = expected_at_ends(lambda rows: model.predict(rows, base_margin=np.zeros(len(rows))))
    for given, with_offset in [(model, True), (transformer, False), (transformer, True)]:
        assert_near(at_ends(TreeEffects(given, X, with_offset=with_offset)), expected)
    plain = ShapTransformer(model).fit(X)
    assert_near(at_ends(TreeEffects(plain, X, with_offset=True)), expected)
    assert_near(at_ends(TreeEffects(plain, X)), expected_at_ends(model.predict))
    with pytest.raises(ValueError, match="takes none"):
        TreeEffects(small_model("forest").fit(X, Y), X, with_offset=True)


@NO_WARNINGS
@pytest.mark.parametrize("outputs", [None, ["z", "x"]], ids=str)
def test_a_transformer_brings_its_encoders_and_its_outputs(outputs, device):
    transformer = ShapTransformer(small_model("forest", "Classifier"), outputs=outputs)
    transformer.fit(PEOPLE, classes_of(SCORE, list("xyz")))
    for rows in (PEOPLE, PEOPLE.to_dict("records")):
        effects = TreeEffects(transformer, rows, device=device)
        found = effects.partial_dependence(["job", "age"], kind="individual", grid_resolution=3)
        expected = curves(transformer.predict_output, PEOPLE, ["job", "age"], found.grid_values)
        assert_near(found.individual, expected)
    assert effects.h_statistic().overall.shape == (5, transformer.n_outputs_)
    with pytest.raises(ValueError, match="order"):
        TreeEffects(transformer, PEOPLE.iloc[:, ::-1])
    with pytest.raises(NotFittedError):
        TreeEffects(quick(), PEOPLE)


@pytest.mark.parametrize("rows", [ARRAY, X], ids=["array", "frame"])
def test_later_changes_to_x_change_no_curve(rows):
    model, rows = small_model("forest").fit(rows, Y), rows.copy()
    effects = TreeEffects(model, rows)
    before = effects.partial_dependence(1).average
    getattr(rows, "iloc", rows)[:, :] = 0
    assert_array_equal(effects.partial_dependence(1).average, before)


def with_header(*header):
    return TreeEffects(small_model("forest").fit(ARRAY, Y), X.set_axis(list(header), axis=1))


def test_a_mask_chooses_features():
    effects, mask = with_header(0, 1, 2, 3), [False, True, True, False]
    expected = effects.partial_dependence([1, 2], grid_resolution=3).average
    for given in (mask, np.array(mask), pd.Series(mask)):
        assert effects.h_statistic(given).pairs == [(1, 2)]
        assert_array_equal(effects.partial_dependence(given, grid_resolution=3).average, expected)
    for given, message in [
        ([False, True], "each of X's 4 columns"),
        (True, "True, which is not a feature"),
        ([2, True], "True, which is not a feature"),
        (pd.Series(mask).sort_values(), "another order"),
    ]:
        with pytest.raises(ValueError, match=message):
            effects.partial_dependence(given)


def test_a_number_that_is_both_a_position_and_another_label_is_refused():
    effects, plain = with_header(1, 2, 3, 2020), with_header(0, 1, 2, 3)
    for feature, position in [(0, 0), ("1", 0), ("2", 1), (2020, 3)]:
        expected = plain.partial_dependence(position).average
        assert_array_equal(effects.partial_dependence(feature).average, expected)
    with pytest.raises(ValueError, match="'2' for the first, or '1' for the second"):
        effects.partial_dependence(1)


@pytest.mark.filterwarnings("ignore:X has feature names")
def test_a_name_that_two_columns_share_is_refused():
    effects = with_header("a", "b", "b", "d")
    with pytest.raises(ValueError, match=r"positions, \[1, 2\]"):
        effects.partial_dependence("b")
    assert effects.h_statistic().features == ["a", 1, 2, "d"]


def test_custom_values_are_never_dropped_for_a_default_grid():
    effects, both = with_header(0, 1, 2, 3), {0: ENDS, 1: [0]}
    assert effects.partial_dependence(1, custom_values=both).grid_values == [0]
    with pytest.raises(ValueError, match="custom_values has 0, for which no"):
        effects.partial_dependence(2, custom_values=both)
    with pytest.raises(ValueError, match="twice"):
        effects.partial_dependence(0, custom_values={0: ENDS, "0": ENDS})
    pytest.importorskip("matplotlib")
    with pytest.raises(ValueError, match="custom_values has 0, for which no"):
        effects.plot([0], kind="ale", custom_values=both)
