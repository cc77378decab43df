"""A subclass that predicts in a way of its own is refused, by its name."""

import copy
from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import (
    BaggingRegressor,
    IsolationForest,
    RandomForestClassifier,
    RandomForestRegressor,
    VotingRegressor,
)
from sklearn.impute import SimpleImputer
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor
from transformer_helpers import NO_WARNINGS, assert_close, classes_of, numbers, small_model, totals

from skshap_gpu import ShapTransformer, TreeExplainer

ARRAY, SCORE = numbers(300)
X = pd.DataFrame(ARRAY, columns=list("abcd"))
BOOSTERS = ["lightgbm", "xgboost", "catboost", "histogram"]
CHANGES = {
    "fills gaps": lambda X: X.fillna({"a": -1.5, "b": 1.5, "c": -1.5, "d": 1.5}),
    "rescales": lambda X: X * 2,
    "passes on": lambda X: X,
}


def with_own(method, change, model):
    """The fitted model, as a subclass whose method changes X first."""
    usual = getattr(type(model), method)

    def changed(self, X, *args, **options):
        return usual(self, change(X), *args, **options)

    changed.__name__ = method
    model.__class__ = type("Tweaked", (type(model),), {method: changed})
    return model


def refusal(method="predict"):
    return pytest.raises(ValueError, match=f"Tweaked has a {method} of its own")


@pytest.mark.slow
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("library", BOOSTERS)
@pytest.mark.parametrize(
    ("method", "n_classes"), [("predict", 0), ("predict", 2), ("predict", 3), ("predict_proba", 3)]
)
def test_raw_values_of_a_model_that_changes_x(library, method, n_classes, change):
    model = small_model(library, "Classifier" if n_classes else "Regressor")
    model.fit(X, classes_of(SCORE, range(n_classes)) if n_classes else SCORE)
    model = with_own(method, CHANGES[change], model)
    for explain in (lambda: ShapTransformer(model).fit(X), lambda: TreeExplainer(model)):
        with nullcontext() if change == "passes on" else refusal(method):
            explain()


def test_a_decision_function_that_fills_gaps():
    model = small_model("histogram", "Classifier").fit(X, SCORE > 0)
    with refusal("decision_function"):
        ShapTransformer(with_own("decision_function", CHANGES["fills gaps"], model)).fit(X)


@pytest.mark.parametrize("library", BOOSTERS)
def test_its_own_units_are_refused(library):
    model = small_model(library, "Classifier").fit(X, SCORE > 0)
    model = with_own("predict_proba", CHANGES["fills gaps"], model)
    with pytest.raises(ValueError, match="Tweaked"):
        ShapTransformer(model, background=5, model_output="probability").fit(X)


@pytest.mark.parametrize("holder", ["pipeline", "list", "calibrator"])
def test_inside_other_models(holder):
    model = small_model("lightgbm", "Classifier")
    if holder == "calibrator":
        outer = CalibratedClassifierCV(model, cv=2).fit(X, SCORE > 0)
        model = outer.calibrated_classifiers_[1].estimator
    elif holder == "pipeline":
        outer = make_pipeline(StandardScaler(), model).fit(X, SCORE > 0)
    else:
        outer = [model.fit(X, SCORE > 0)]
    with_own("predict_proba", lambda rows: np.nan_to_num(rows, nan=-1.5), model)
    with refusal("predict_proba"):
        ShapTransformer(outer).fit(X)


def test_a_check_that_needs_rows_waits_for_them():
    frame = X.assign(kind=pd.Categorical(np.where(X.a > 0, "p", "q")))
    model = small_model("lightgbm").fit(frame, SCORE)
    model = with_own("predict", lambda rows: rows.assign(b=rows["b"] * 2), model)
    transformer = ShapTransformer(model).fit()
    for _ in range(2):
        with refusal():
            transformer.transform(frame)


def test_a_check_that_can_never_run_is_not_taken_for_passed():
    model = with_own("predict", lambda X: 1 / 0, small_model("lightgbm").fit(X, SCORE))
    with pytest.raises(ValueError, match=r"Tweaked has a predict.*could not be run"):
        ShapTransformer(model).fit(X)


def with_one_odd_row(model, mark):
    """The fitted model, as a subclass that is wrong only for rows with this number."""
    usual = type(model).predict

    def predict(self, X):
        return usual(self, X) + (np.asarray(X) == mark).any(axis=1)

    model.__class__ = type("Tweaked", (type(model),), {"predict": predict})
    return model


@pytest.mark.parametrize("holder", ["alone", "list", "pipeline", "vote", "bagging"])
@pytest.mark.parametrize("units", ["raw", "response"])
def test_every_row_is_checked_in_every_unit(holder, units):
    rows, y = numbers(3000)
    tree = DecisionTreeRegressor(max_depth=3)
    if holder == "vote":
        outer = VotingRegressor([("tree", make_pipeline(SimpleImputer(), tree))]).fit(rows, y)
        tree = outer.estimators_[0][-1]
    elif holder == "bagging":
        outer = BaggingRegressor(tree, 2).fit(rows, y)
        tree = outer.estimators_[1]
    elif holder == "pipeline":
        outer = make_pipeline(SimpleImputer(), tree).fit(rows, y)
    else:
        outer = [tree.fit(rows, y)] if holder == "list" else tree.fit(rows, y)
    with_one_odd_row(tree, rows[2777, 1])
    transformer = ShapTransformer(outer, model_output=units)
    transformer.fit(rows[:2777])
    with refusal():
        transformer.fit(rows)
    with refusal():
        transformer.fit().transform(rows)


@pytest.mark.parametrize("kind", ["array", "polars", "records"])
def test_a_method_that_takes_only_frames_is_checked_on_other_tables(kind):
    frame = X if kind == "array" else X.assign(kind=pd.Categorical(np.where(X.a > 0, "p", "q")))
    rows = frame.to_numpy() if kind == "array" else frame.to_dict("records")
    if kind == "polars":
        rows = pytest.importorskip("polars").DataFrame(rows)

    def model(mark):
        fitted = small_model("lightgbm").fit(frame, SCORE)
        return with_own("predict", lambda f: f.assign(b=f.b.mask(f.c == mark, -f.b)), fitted)

    assert_close(totals(ShapTransformer(model(9)).fit(rows), rows), model(9).predict(frame))
    with refusal():
        ShapTransformer(model(X.c[(X.b * X.c).argmax()])).fit(rows)


def test_the_remedy_explains_the_trees_alone():
    model = with_own("predict", CHANGES["rescales"], small_model("forest").fit(X, SCORE))
    with pytest.raises(ValueError, match="copy with __class__ set to RandomForestRegressor"):
        ShapTransformer(model).fit(X)
    plain = copy.copy(model)
    plain.__class__ = RandomForestRegressor
    assert_close(totals(ShapTransformer(plain).fit(X), X), plain.predict(X))


def shares(model, X):
    return model.predict_proba(X)


DECISIONS = {
    "names": (SCORE > 0, lambda m, X: np.where(shares(m, X)[:, 1] > 0.3, "spam", "ham")),
    "unsure": (SCORE > 0, lambda m, X: np.digitize(shares(m, X)[:, 1], [0.4, 0.6]) * 2 % 3),
    "weights": (classes_of(SCORE, range(3)), lambda m, X: (shares(m, X) * [1, 3, 1]).argmax(1)),
    "priority": (
        classes_of(SCORE, range(3)),
        lambda m, X: np.where(shares(m, X)[:, 2] > 0.2, 2, shares(m, X).argmax(1)),
    ),
    "two labels": (np.c_[X.a > 0, X.b > 0] * 1, lambda m, X: shares(m, X) > [0.3, 0.7]),
}


@NO_WARNINGS
@pytest.mark.parametrize("kind", DECISIONS)
def test_any_thresholds_are_sound(kind):
    y, predict = DECISIONS[kind]
    model = small_model("xgboost", "Classifier").fit(X, y)
    expected = model.predict(X, output_margin=True)
    model.__class__ = type("Strict", (type(model),), {"predict": predict})
    assert_close(totals(ShapTransformer(model).fit(X), X), expected)


@NO_WARNINGS
def test_sound_subclasses_of_models_with_other_methods():
    class Alarm(IsolationForest):
        def predict(self, X):
            return self.score_samples(X) < -0.52

        def decision_function(self, X):
            return super().decision_function(X)

    class Scored(RandomForestClassifier):
        def decision_function(self, X):
            return self.predict_proba(X[list("abcd")])[:, 1] - 0.5

    for kind in (Alarm, Scored):
        own, plain = (
            each(n_estimators=3, random_state=0).fit(X, SCORE > 0) for each in kind.__mro__[:2]
        )
        assert_close(*(ShapTransformer(model).fit_transform(X) for model in (own, plain)))


@NO_WARNINGS
def test_another_threshold_is_sound():
    model = small_model("lightgbm", "Classifier").fit(X, SCORE > 0)
    strict = {"predict": lambda self, X: self.predict_proba(X)[:, 1] > 0.7}
    model.__class__ = type("Strict", (type(model),), strict)
    assert_close(
        totals(ShapTransformer(model).fit(X), X), model.booster_.predict(X, raw_score=True)
    )


@pytest.mark.parametrize("library", ["lightgbm", "xgboost"])
def test_no_share_of_the_rows_is_forgiven(library):
    class Capped(CalibratedClassifierCV):
        def predict_proba(self, X):
            shares = super().predict_proba(X)
            return np.where(np.asarray(X)[:, :1] > 1.7, shares * 0.99, shares)

    model = Capped(small_model(library, "Classifier"), cv=2).fit(X, SCORE > 0)
    with pytest.raises(ValueError, match="Capped"):
        ShapTransformer(model, background=5, model_output="probability").fit(X)


def test_one_against_the_rest_where_every_member_says_no(device):
    model = OneVsRestClassifier(DecisionTreeClassifier(random_state=0))
    model.fit(X[:150], classes_of(SCORE[:150], range(4)))
    with np.errstate(invalid="ignore"):  # older releases of scikit-learn divide 0 by 0
        expected = np.nan_to_num(model.predict_proba(X))
    assert not expected.any(axis=1).all()
    settings = {"background": X[150:], "model_output": "probability", "device": device}
    transformer = ShapTransformer(model, **settings).fit(X[:150])
    assert_close(totals(transformer, X), expected)
    assert_close(transformer.expected_value_, expected[150:].mean(axis=0))
