"""Wrappers, ensembles and lists, against brute force on their own predictions."""

import datetime
import decimal
import pickle

import lightgbm
import numpy as np
import pandas as pd
import pytest
from brute_force import shapley
from sklearn import ensemble
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import ColumnTransformer, TransformedTargetRegressor
from sklearn.decomposition import PCA
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import Ridge
from sklearn.model_selection import (
    FixedThresholdClassifier,
    GridSearchCV,
    TunedThresholdClassifierCV,
)
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import MultiOutputClassifier, MultiOutputRegressor, RegressorChain
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor
from transformer_helpers import (
    assert_close,
    classes_of,
    numbers,
    one_hot,
    people,
    small_model,
    totals,
)

from skshap_gpu import ShapTransformer

pytestmark = pytest.mark.filterwarnings("ignore:X does not have valid feature names")

CELLS, Y = numbers()
X = pd.DataFrame(CELLS, columns=list("abcd"))
BINARY, THREE = Y > 1, classes_of(Y, ["low", "mid", "top"])
RARE = np.where(np.arange(len(Y)) < 6, "rare", np.where(BINARY, "yes", "no"))
SEEN = []


def watch(rows):
    SEEN.append(len(rows))
    return rows


def booster(**params):
    return small_model("lightgbm", **params)


def classifier():
    return ensemble.GradientBoostingClassifier(n_estimators=4, random_state=0)


def forest():
    return small_model("forest", "Classifier")


def tree():
    return DecisionTreeRegressor(max_depth=4, random_state=0)


def scaled(model):
    return make_pipeline(StandardScaler(), model)


def only(columns, model):
    return make_pipeline(ColumnTransformer([("kept", "passthrough", columns)]), model)


def voting(*models, kind=ensemble.VotingRegressor, **params):
    return kind([(f"m{place}", model) for place, model in enumerate(models)], **params)


def soft(*models, **params):
    return voting(*models, kind=ensemble.VotingClassifier, voting="soft", **params)


def bagged(model=None, kind=ensemble.BaggingRegressor, **params):
    return kind(model, **{"n_estimators": 4, "random_state": 0} | params)


def bagged_classes(model=None, **params):
    return bagged(model, ensemble.BaggingClassifier, **params)


def predict(model, rows):
    return model.predict(rows)


def decide(model, rows):
    return model.decision_function(rows)


def shares(model, rows):
    found = model.predict_proba(rows)
    blocks = found if isinstance(found, list) else [found]
    return np.hstack([block[:, 1:] if block.shape[1] == 2 else block for block in blocks])


def folds(model, rows):
    return np.mean([decide(fold.estimator, rows) for fold in model.calibrated_classifiers_], 0)


def each(function):
    return lambda model, rows: np.column_stack([function(m, rows) for m in model.estimators_])


def log_of(model, rows):
    return np.log(model.predict(rows))


TARGETS = np.c_[BINARY, np.digitize(X.d, [-1, 1])]
# The model, its target, and its raw output.
CASES = {
    "calibrated": lambda: (CalibratedClassifierCV(classifier(), cv=2), BINARY, folds),
    "calibrated_pipelines": lambda: (
        CalibratedClassifierCV(scaled(classifier()), method="isotonic", cv=2),
        THREE,
        folds,
    ),
    "calibrated_frozen": lambda: (
        CalibratedClassifierCV(FrozenEstimator(classifier().fit(X, BINARY))),
        BINARY,
        folds,
    ),
    "fixed_threshold": lambda: (FixedThresholdClassifier(forest(), threshold=0.3), BINARY, shares),
    "tuned_threshold": lambda: (TunedThresholdClassifierCV(classifier(), cv=2), BINARY, decide),
    "target_of_a_vote": lambda: (
        TransformedTargetRegressor(voting(booster(), tree()), func=np.log, inverse_func=np.exp),
        np.exp(Y),
        log_of,
    ),
    "several_targets": lambda: (MultiOutputRegressor(scaled(booster())), np.c_[Y, X.d], predict),
    "several_counts": lambda: (
        MultiOutputRegressor(booster(objective="poisson")),
        np.c_[Y, X.d] ** 2,
        log_of,
    ),
    "several_forests": lambda: (MultiOutputClassifier(forest()), TARGETS, shares),
    "several_boosters": lambda: (MultiOutputClassifier(classifier()), TARGETS, each(decide)),
    "one_against_rest": lambda: (OneVsRestClassifier(classifier()), THREE, decide),
    "one_against_one_other": lambda: (OneVsRestClassifier(classifier()), BINARY, decide),
    "forests_against_rest": lambda: (OneVsRestClassifier(forest()), THREE, each(shares)),
    "several_labels": lambda: (
        OneVsRestClassifier(forest()),
        np.c_[BINARY, X.d > 0].astype(int),
        each(shares),
    ),
    "vote_of_libraries": lambda: (
        voting(booster(), "drop", small_model("xgboost"), tree(), weights=[1, 9, 3, 0]),
        Y,
        predict,
    ),
    "vote_on_other_columns": lambda: (
        voting(only(["d", "a"], booster()), tree(), only(["c", "b", "a"], tree())),
        Y,
        predict,
    ),
    "soft_vote": lambda: (soft(forest(), scaled(forest()), weights=[2, 1]), THREE, shares),
    "bagging": lambda: (bagged(tree(), max_features=3, bootstrap_features=True), Y, predict),
    "bagged_pipelines": lambda: (bagged(scaled(booster()), max_features=2), Y, predict),
    "bagged_classes": lambda: (bagged_classes(max_features=3), BINARY, shares),
    "bagged_without_a_class": lambda: (
        bagged_classes(scaled(DecisionTreeClassifier()), max_samples=20, n_estimators=6),
        RARE,
        shares,
    ),
    "adaboost": lambda: (ensemble.AdaBoostClassifier(n_estimators=6), BINARY, decide),
    "adaboost_classes": lambda: (
        ensemble.AdaBoostClassifier(DecisionTreeClassifier(max_depth=3), n_estimators=5),
        THREE,
        decide,
    ),
    "nested": lambda: (
        scaled(
            MultiOutputRegressor(
                voting(bagged(tree()), GridSearchCV(tree(), {"max_depth": [2, 3]}, cv=2))
            )
        ),
        np.c_[Y, X.d],
        predict,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_values_are_those_of_the_objects_own_prediction(name, device):
    model, target, raw = CASES[name]()
    model.fit(X, target)
    settings = {"feature_groups": "input", "device": device}
    shap = ShapTransformer(model, background=X[50:58], **settings).fit(X)
    assert_close(shap.shap_values(X[:4]), shapley(lambda r: raw(model, r), X[:4], X[50:58]))
    assert_close(totals(shap, X), raw(model, X))
    loaded = pickle.loads(pickle.dumps(shap))
    np.testing.assert_array_equal(loaded.transform(X), shap.transform(X))
    without_rows = ShapTransformer(model, include_bias=True, **settings).fit()
    assert_close(totals(without_rows, X), raw(model, X))


@pytest.mark.parametrize("name", ["calibrated_frozen", "vote_on_other_columns", "nested"])
def test_an_unfitted_wrapper_is_cloned_and_trained(name, device):
    model, target, raw = CASES[name]()
    shap = ShapTransformer(model, device=device).fit(X, target)
    assert not hasattr(model, "n_features_in_")
    assert_close(totals(shap, X), raw(shap.estimator_, X))


def test_an_unfitted_wrapper_takes_text_as_its_members_would():
    frame, y = people()
    shap = ShapTransformer(MultiOutputRegressor(booster())).fit(frame, np.c_[y, -y])
    alone = ShapTransformer(booster()).fit(frame, y).transform(frame)
    assert_close(shap.shap_values(frame)[..., 0], alone)


@pytest.mark.parametrize("library", ["polars", "pyarrow"])
def test_an_unfitted_wrapper_takes_text_in_any_frame(library):
    frame, y = people()
    module = pytest.importorskip(library)
    columns = frame.astype(object).where(frame.notna(), None).to_dict("list")
    other = module.DataFrame(columns) if library == "polars" else module.table(columns)
    model = voting(booster(), tree())
    expected = ShapTransformer(model).fit(frame, y).transform(frame)
    assert_close(ShapTransformer(model).fit(other, y).transform(other), expected)


@pytest.mark.parametrize("cell", ["text", datetime.date(2020, 1, 1), decimal.Decimal(1)])
def test_a_column_that_would_crash_a_member_is_refused(cell):
    frame = pytest.importorskip("polars").DataFrame({"a": [1.0, 2.0], "odd": [cell, cell]})
    model = voting(booster(), make_pipeline(OneHotEncoder(), tree()))
    with pytest.raises(ValueError, match=r"'odd' holds .* LGBMRegressor .* in a Pipeline"):
        ShapTransformer(model).fit(frame, [0.5, 1.5])


def test_catboost_does_not_crash_on_text_that_it_was_not_told_of():
    catboost = pytest.importorskip("catboost")
    frame = pytest.importorskip("polars").DataFrame({"told": ["a", "b"], "other": ["c", "d"]})
    model = catboost.CatBoostRegressor(1, cat_features=["told"], allow_writing_files=False)
    with pytest.raises(catboost.CatBoostError, match="Cannot convert"):
        ShapTransformer(model).fit(frame, [0.5, 1.5])


def test_out_of_fold_values_of_a_wrapper():
    halves = [(range(100), range(100, 200)), (range(100, 200), range(100))]
    model = voting(only(["d", "a"], booster()), tree())
    values = ShapTransformer(model, cv=halves).fit_transform(X, Y)
    assert_close(values[100:], ShapTransformer(model).fit(X[:100], Y[:100]).transform(X[100:]))


def test_outputs_have_names():
    several = ShapTransformer(MultiOutputClassifier(forest()), outputs=["0_1", "1_2"])
    assert several.fit(X, TARGETS).get_feature_names_out()[::4].tolist() == [
        "shap_0_1_a",
        "shap_1_2_a",
    ]
    shap = ShapTransformer(OneVsRestClassifier(classifier()), outputs=["top"]).fit(X, THREE)
    assert_close(totals(shap, X), shap.estimator_.decision_function(X)[:, 2])


def test_interactions_and_importances_add_over_members(device):
    model = voting(booster(), only(["d", "b", "c"], tree()), weights=[3, 1]).fit(X, Y)
    settings = {"feature_groups": "input", "device": device}
    first, second = (ShapTransformer(m, **settings).fit(X) for m in model.estimators_)
    shap = ShapTransformer(model, interactions=1, **settings).fit(X)
    expected = 0.75 * first.shap_interaction_values(X) + 0.25 * second.shap_interaction_values(X)
    assert_close(shap.shap_interaction_values(X), expected)
    assert shap.get_feature_names_out()[-1] == "shap_b*c"
    assert_close(shap.feature_importances_, np.abs(expected.sum(axis=2)).mean(axis=0))


def test_folds_that_met_other_labels_share_columns_by_name():
    frame, y = people()
    parts = [frame.town != "north", frame.town != "east"]
    models = [make_pipeline(one_hot(0), booster()).fit(frame[rows], y[rows]) for rows in parts]

    def values(model):
        return ShapTransformer(model).set_output(transform="pandas").fit_transform(frame)

    found, expected = values(models), values(models[0]).add(values(models[1]), fill_value=0) / 2
    assert sorted(found) == sorted(expected)
    assert_close(found, expected[found.columns])
    explanation = pytest.importorskip("shap") and ShapTransformer(models).fit(frame).explain(frame)
    np.testing.assert_array_equal(explanation[:, "text__town_north"].data, frame.town == "north")


def test_unnamed_features_of_different_steps_stay_apart():
    model = voting(
        make_pipeline(FunctionTransformer(np.fliplr), tree()),
        make_pipeline(FunctionTransformer(np.negative), tree()),
        make_pipeline(PCA(2), tree()),
    )
    shap = ShapTransformer(model).fit(CELLS, Y)
    names = shap.get_feature_names_out()
    assert names[::4].tolist() == ["shap_member0_x0", "shap_member1_x0", "shap_pca0"]
    assert_close(totals(shap, CELLS), shap.estimator_.predict(CELLS))


@pytest.mark.parametrize("batch_size", ["auto", 64])
def test_a_shared_step_sees_each_row_once(batch_size, device):
    members = [model.fit(CELLS, Y) for model in (scaled(tree()), booster(), tree())]
    want = np.mean([member.predict(CELLS) for member in members], axis=0)
    members[0][0].copy = False  # which must not reach the other members
    listed = make_pipeline(FunctionTransformer(watch), FrozenEstimator(members))
    shap = ShapTransformer(listed, batch_size=batch_size, device=device).fit(CELLS)
    shap = pickle.loads(pickle.dumps(shap))
    shap.transform(CELLS)  # The first call tries the step on rearranged rows too.
    SEEN.clear()
    assert_close(totals(shap, CELLS), want)
    assert sum(SEEN) == len(CELLS)


def test_bagged_members_see_categories_as_their_labels():
    frame = X.assign(d=pd.Categorical(np.digitize(X.d, [-1, 0, 1]) * 10, [30, 0, 20, 10]))
    model = bagged(booster()).fit(frame, Y)
    assert_close(totals(ShapTransformer(model).fit(frame), frame), model.predict(frame))


def test_bagged_pipelines_take_text():
    frame = people()[0][["town", "owns home"]].astype(str)
    member = make_pipeline(OneHotEncoder(handle_unknown="ignore"), tree())
    model = bagged(member).fit(frame, people()[1])
    assert_close(totals(ShapTransformer(model).fit(frame), frame), model.predict(frame))


def test_members_that_read_alike_are_one_forest_unless_each_has_a_link():
    def terms(name):
        model, target, _ = CASES[name]()
        found = ShapTransformer(model).fit(X, target)._explainer.ensemble.terms
        return [(len(term.members), term.weight) for term in found]

    assert terms("bagging") == terms("adaboost") == terms("one_against_rest") == [(1, 1)]
    assert terms("calibrated") == [(1, 0.5), (1, 0.5)]


def test_rows_on_a_gpu(cupy):
    for model in (voting(booster(), tree()), voting(booster(), scaled(tree()))):
        shap = ShapTransformer(model, include_bias=True, device="cuda").fit(CELLS, Y)
        assert_close(shap.transform(cupy.asarray(CELLS)).get(), shap.transform(CELLS))


# Lists


def test_a_list_is_the_mean_of_its_models(device):
    frame, y = people()
    frame = frame.astype({"job": "category", "town": "category"})
    others = frame.assign(town=frame.town.cat.reorder_categories(["south", "east", "north"]))
    models = [booster().fit(f[k::3], y[k::3]) for k, f in enumerate([frame, frame, others])]
    expected = np.mean([model.predict(frame, pred_contrib=True) for model in models], axis=0)
    shap = clone(ShapTransformer(models, include_bias=True, device=device))
    assert_close(shap.fit_transform(frame), expected)


def test_the_probability_of_a_list_is_that_of_its_mean_margin(device):
    models = [classifier().fit(X[k::2], BINARY[k::2]) for k in range(2)]
    shap = ShapTransformer(models, background=9, model_output="probability", device=device).fit(X)
    margin = np.mean([decide(model, X) for model in models], axis=0)
    assert_close(totals(shap, X), 1 / (1 + np.exp(-margin)))
    assert shap.classes_.tolist() == [False, True]


def test_lightgbms_cv_booster(device):
    params = {"verbose": -1, "num_threads": 1, "learning_rate": 0.9, "early_stopping_round": 2}
    found = lightgbm.cv(
        params, lightgbm.Dataset(X, Y), 60, nfold=3, stratified=False, return_cvbooster=True
    )["cvbooster"]
    shap = ShapTransformer(found, include_bias=True, device=device)
    assert shap.get_params()["estimator"] is found
    expected = np.mean(found.predict(X, pred_contrib=True), axis=0)
    for same in (shap, clone(shap), pickle.loads(pickle.dumps(shap))):
        assert "ShapTransformer" in repr(same)
        assert_close(same.fit(X).transform(X), expected)


def test_an_offset_replaces_every_members_intercept():
    models = [small_model("xgboost").fit(X[k::2], Y[k::2]) for k in range(2)]
    expected = np.mean([m.predict(X, base_margin=np.zeros(len(X))) for m in models], axis=0)
    assert_close(totals(ShapTransformer(models, with_offset=True).fit(X), X), expected)
    with pytest.raises(ValueError, match="another library"):
        ShapTransformer([*models, booster().fit(X, Y)], with_offset=True).fit(X)


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (lambda: booster(), "LGBMRegressor is not fitted"),
        (lambda: booster().fit(X[list("abc")], Y), "3 and 4 columns"),
        (lambda: booster().fit(X[list("bacd")], Y), "another order"),
        (lambda: tree().fit(X, np.c_[Y, Y]), "1 and 2 outputs"),
        (lambda: booster(objective="poisson").fit(X, Y**2), "different units.*'log'"),
    ],
)
def test_a_list_whose_models_have_no_mean(second, message):
    with pytest.raises(ValueError, match=message):
        ShapTransformer([booster().fit(X, Y), second()]).fit()


def test_a_list_of_classifiers_with_other_classes():
    models = [forest().fit(X, classes_of(Y, labels)) for labels in (["a", "b"], ["a", "c"])]
    with pytest.raises(ValueError, match="different classes"):
        ShapTransformer(models).fit(X)


# Refusals


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (voting(forest(), kind=ensemble.VotingClassifier), "hard voting.*estimators_"),
        (ensemble.AdaBoostRegressor(), "AdaBoostRegressor.*median.*estimators_"),
        (RegressorChain(tree()), "RegressorChain.*MultiOutput"),
        (scaled(voting(tree(), scaled(Ridge()))), "VotingRegressor has a member.*Ridge is not"),
        (CalibratedClassifierCV(), "CalibratedClassifierCV was given no tree model"),
        (ensemble.AdaBoostClassifier(forest()), "RandomForestClassifier votes"),
        ({"model": tree()}, "dict is not a supported tree model"),
    ],
)
def test_a_refusal_comes_before_any_complaint_about_y(model, message):
    for rows in (X, None):
        with pytest.raises(TypeError, match=message):
            ShapTransformer(model).fit(rows)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (CalibratedClassifierCV(soft(classifier(), forest()), cv=2), "cannot follow.*sigmoid cal"),
        (TransformedTargetRegressor(tree()), "TransformedTargetRegressor's inverse"),
    ],
)
def test_a_link_that_cannot_be_followed_is_named(model, message):
    with pytest.raises(ValueError, match=message):
        ShapTransformer(model, background=5, model_output="probability").fit(X, BINARY * 1)


def test_a_soft_vote_of_boosters_has_no_raw_output():
    with pytest.raises(ValueError, match="no raw output"):
        ShapTransformer(soft(classifier(), forest())).fit(X, BINARY)


@pytest.mark.parametrize("name", ["adaboost", "fixed_threshold", "soft_vote"])
def test_probabilities_through_a_wrapper(name, device):
    model, target, _ = CASES[name]()
    shap = ShapTransformer(model, background=9, model_output="probability", device=device)
    assert_close(totals(shap.fit(X, target), X), shares(shap.estimator_, X))


@pytest.mark.parametrize("name", ["bagging", "several_targets", "target_of_a_vote"])
def test_a_subclass_that_predicts_otherwise(name):
    model, target, _ = CASES[name]()
    kind = type(model.fit(X, target))
    model.__class__ = type("Mine", (kind,), {"predict": lambda m, r: 1.1 * kind.predict(m, r)})
    with pytest.raises(ValueError, match="Mine do not reproduce its predictions"):
        ShapTransformer(model).fit(X)
    with pytest.raises(ValueError, match="Mine"):
        ShapTransformer(model).fit()
