"""Weighted sums of models, against brute force on the members' own predictions."""

import pickle
from functools import cache

import numpy as np
import pytest
from brute_force import shapley
from linked_models import BACKGROUND, COUNTS, ROWS, THREE, X, Y, booster, calibrated
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from transformer_helpers import small_model

from skshap_gpu import ShapReport, ShapTransformer, TreeEffects, TreeExplainer, WeightedSum
from skshap_gpu._report._wording import describe_units

TWO = Y > 1
MEMBERS = {
    "lightgbm": (booster, list("abcd")),
    "xgboost": (lambda: booster("xgboost"), list("ca")),
    "forest": (lambda: booster("forest"), list("bcd")),
    "pipeline": (lambda: make_pipeline(StandardScaler(), booster("histogram")), list("ab")),
    "calibrated": (lambda: calibrated("sigmoid", "lightgbm"), list("abc")),
}


@cache
def member(name, n_classes=2):
    make, columns = MEMBERS[name]
    return make().fit(X[columns], TWO if n_classes == 2 else THREE)


def probabilities(names, weights, n_classes=2):
    return lambda rows: sum(
        weight * member(name, n_classes).predict_proba(rows[MEMBERS[name][1]])
        for name, weight in zip(names, weights, strict=True)
    )


def assert_same(found, wanted, share=1e-5):
    assert_allclose(found, np.reshape(wanted, np.shape(found)), 0, share * np.abs(wanted).max())


@pytest.mark.parametrize("seed", range(4))
def test_probabilities_are_those_of_brute_force(seed, device):
    rng, n_classes = np.random.default_rng(seed), 2 + seed % 2
    names = ["lightgbm", *rng.choice(list(MEMBERS), 2, replace=False)]
    weights = rng.normal(size=3)
    model = WeightedSum([member(name, n_classes) for name in names], weights)
    predict = probabilities(names, weights, n_classes)
    assert_same(model.predict_proba(ROWS), predict(ROWS))
    wanted = shapley(predict, ROWS, BACKGROUND)[..., int(n_classes == 2) :]
    for method, share in (("exact", 1e-5), ("sample", 0.04), ("rescale", None)):
        shap = ShapTransformer(model, background=BACKGROUND, model_output="probability")
        values = shap.set_params(link_method=method, device=device).fit(X).shap_values(ROWS)
        assert_same(values.sum(axis=1), wanted.sum(axis=1), 1e-4)
        if share:
            assert_same(values, wanted, share)
    assert_array_equal(pickle.loads(pickle.dumps(shap)).shap_values(ROWS), values)


def test_raw_values_are_the_members_and_need_no_background(device):
    new, old = member("lightgbm"), member("xgboost")
    change = WeightedSum([new, old], [1, -1])
    wanted = ShapTransformer(new).fit().transform(X)
    wanted[:, [2, 0]] -= ShapTransformer(old).fit().transform(X[["c", "a"]])
    for rows in (X, None):
        assert_same(ShapTransformer(change, device=device).fit(rows).transform(X), wanted)
    assert_same(TreeExplainer(change, device=device).shap_values(X), wanted)
    margins = new.predict(X, raw_score=True) - old.predict(X[["c", "a"]], output_margin=True)
    assert_same(change.decision_function(X), margins)
    nested = WeightedSum([change, old], [2, 2])
    assert_same(nested.decision_function(X), 2 * new.predict(X, raw_score=True))


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_columns_are_taken_by_name(library):
    convert = pytest.importorskip(library).DataFrame
    frame = X.assign(id="row")[["id", "d", "c", "b", "a"]]
    frame = convert({name: column.tolist() for name, column in frame.items()})
    for other, names in (("forest", list("dcba")), ("pipeline", list("cba"))):
        model = WeightedSum([member("xgboost"), member(other)], [1, -1])
        shap = ShapTransformer(model, background=frame[100:112], model_output="probability")
        values = dict(zip(frame.columns, shap.fit().transform(frame[:5]).T, strict=True))
        wanted = shapley(probabilities(["xgboost", other], [1, -1]), ROWS, BACKGROUND)[..., 1]
        assert_same([values[name] for name in names], wanted.T[list(map("abcd".index, names))])
        assert not values["id"].any()


@pytest.mark.parametrize("library", ["lightgbm", "xgboost", "forest"])
def test_integer_labels_are_refused_with_a_remedy_that_works(library):
    def models(frame):
        parts = frame, frame.iloc[:, :2]
        return [small_model(library).fit(part, Y) for part in parts]

    numbered = X.set_axis(range(4), axis=1)
    for rows in (numbered, None):
        with pytest.raises(ValueError, match=r"takes 2 of 4 columns.*Integer labels.*add_prefix"):
            ShapTransformer(WeightedSum(models(numbered), [1, -1])).fit(rows)
    new, old = models(named := numbered.add_prefix("x"))
    wanted = new.predict(named) - old.predict(named[["x0", "x1"]])
    assert_same(WeightedSum([new, old], [1, -1]).predict(named), wanted)


def test_files_categories_and_names_with_spaces(tmp_path):
    frame = X.rename(columns={"a": "a a", "d": "d d"})
    frame["c"] = np.array(["x", "y", "z"])[THREE]
    frame = frame.astype({"c": "category"})
    new = small_model("lightgbm", objective="poisson").fit(frame, COUNTS)
    old = small_model("xgboost", enable_categorical=True).fit(frame[["c", "a a"]], COUNTS)
    new.booster_.save_model(tmp_path / "new.txt")
    old.save_model(tmp_path / "old.json")
    change = WeightedSum([tmp_path / "new.txt", old], [1, -1])
    wanted = new.predict(frame) - old.predict(frame[["c", "a a"]])
    assert_same(change.predict(frame), wanted)
    shap = ShapTransformer(change, background=9, model_output="response").fit(frame)
    assert_same(shap.transform(frame).sum(axis=1) + shap.expected_value_, wanted)
    with pytest.raises(ValueError, match=r"different units.*'identity', 'log'"):
        ShapTransformer(change).fit(frame)

    older = small_model("lightgbm", objective="poisson").fit(frame[["d d", "c"]], COUNTS)
    explainer = TreeExplainer(WeightedSum([older, str(tmp_path / "new.txt")], [-1, 1]))
    frame = frame[["d d", "c", "a a", "b"]]
    totals = pickle.loads(pickle.dumps(explainer)).shap_values(frame).sum(axis=1)
    ratios = new.predict(frame[["a a", "b", "c", "d d"]]) / older.predict(frame[["d d", "c"]])
    assert_same(totals + explainer.expected_value, np.log(ratios))


def test_both_classes_in_the_explainer():
    for names in (["lightgbm", "xgboost"], ["forest", "forest"]):
        model = WeightedSum(list(map(member, names)), [1, -3])
        rows = X[list("bcd")] if "forest" in names else X
        explainer = TreeExplainer(model, rows[:9], model_output="predict_proba")
        totals = explainer.shap_values(rows[:5]).sum(axis=1) + explainer.expected_value
        assert_same(totals, probabilities(names, [1, -3])(ROWS))


def test_effects(device):
    names = ["lightgbm", "xgboost"]
    effects = TreeEffects(WeightedSum(list(map(member, names)), [1, -1]), X, device=device)
    found = effects.partial_dependence("c", grid_resolution=3)
    predict = probabilities(names, [1, -1])
    assert_same(found.average, [predict(X.assign(c=c))[:, 1].mean() for c in found.grid_values[0]])


@pytest.mark.slow
def test_report():
    pytest.importorskip("jinja2")
    change = WeightedSum([member("lightgbm"), member("xgboost")], [1, -1])
    shap = ShapTransformer(change, background=9, model_output="probability").fit(X)
    assert "weighted sum of each model" in ShapReport(shap, X[:60], TWO[:60])._repr_html_()


@pytest.mark.slow
def test_a_report_calls_no_difference_a_probability():
    pytest.importorskip("jinja2")
    shap = ShapTransformer(WeightedSum([member("lightgbm"), member("xgboost")], [1, -1])).fit(X)
    assert "Probability" not in ShapReport(shap, X[:60], max_features=1)._repr_html_()


@pytest.mark.parametrize("weights", [[1, -1], [0.5, 0.5]])
def test_a_report_names_the_raw_units_that_the_models_share(weights):
    def described(models):
        shap = ShapTransformer(WeightedSum(models, weights)).fit(X)
        return describe_units(shap._explainer, "raw")

    names = ["lightgbm", "xgboost"]
    assert "sum of each model's log-odds" in described(list(map(member, names)))
    assert "raw score" in described([member(name, 3) for name in names])
    counts = small_model("lightgbm", objective="poisson").fit(X, COUNTS)
    assert "sum of each model's log prediction" in described([counts, counts])


def test_only_a_mean_has_a_log_loss():
    names = ["lightgbm", "forest"]

    def losses(weights):
        model = WeightedSum(list(map(member, names)), weights)
        shap = ShapTransformer(model, background=BACKGROUND, model_output="probability").fit(X)
        return shap.loss_values(ROWS, [True] * len(ROWS))[0]

    mean = probabilities(names, [0.7, 0.3])
    assert_same(losses([0.7, 0.3]), shapley(lambda r: -np.log(mean(r)[:, 1]), ROWS, BACKGROUND))
    with pytest.raises(ValueError, match="has no log loss"):
        losses([2, -1])


def test_clones_and_pickles_keep_the_models():
    model = WeightedSum([member("lightgbm"), member("xgboost")], [1, -1])
    pickled = pickle.dumps(model)
    assert b"_weighted_sum" not in pickled
    for copy in (clone(model), pickle.loads(pickled)):
        assert_array_equal(copy.predict_proba(ROWS), model.predict_proba(ROWS))
    shap = ShapTransformer(model)
    assert_array_equal(clone(shap).fit_transform(X, TWO), shap.fit(X).transform(X))


def test_refusals():
    light, regressor = member("lightgbm"), small_model("lightgbm").fit(X, Y)
    words = booster().fit(X, np.where(TWO, "yes", "no"))
    for models, weights, rows, message in (
        ([light, light], [1], X, "one finite number for each of its 2"),
        ([light], [np.nan], X, "one finite number"),
        ([light], [0], X, "Every weight"),
        ([], [], X, "holds no models"),
        ([light, booster()], [1, 1], X, "LGBMClassifier is not fitted"),
        ([light, words], [1, 1], X, "different classes"),
        ([light, member("lightgbm", 3).booster_], [1, 1], X, "1 and 3 outputs"),
        ([light, regressor], [1, 1], X, "a classifier and a regressor"),
        ([light, member("forest")], [1, 1], X, 'different units.*model_output="probability"'),
        ([light, member("xgboost")], [1, 1], X[list("abc")], "lacks the column 'd'"),
        ([light, member("xgboost")], [1, 1], X.to_numpy(), "Pass X as a frame"),
    ):
        with pytest.raises(ValueError, match=message):
            ShapTransformer(WeightedSum(models, weights)).fit(rows)
    with pytest.raises(TypeError, match="takes a list"):
        WeightedSum(light, [1]).fit()
    with pytest.raises(ValueError, match="Use predict_proba"):
        WeightedSum([light], [1]).predict(X)
