"""Stacks, against brute force on their own predictions."""

import pickle
from functools import cache

import numpy as np
import pytest
from brute_force import shapley
from linked_models import BACKGROUND, COUNTS, ROWS, THREE, X, Y, booster, calibrated
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import linear_model as linear
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.ensemble import (
    StackingClassifier,
    StackingRegressor,
    VotingClassifier,
    VotingRegressor,
)
from sklearn.model_selection import FixedThresholdClassifier, GridSearchCV
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import PolynomialFeatures, StandardScaler
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor
from transformer_helpers import classes_of, one_hot, people, small_model

from skshap_gpu import ShapReport, ShapSelector, ShapTransformer, TreeEffects, TreeExplainer
from skshap_gpu._engines._engine import on_the_cpu
from skshap_gpu._explain._origin import Origin
from skshap_gpu._explain._state import from_state, to_state

TWO, WORDS = Y > 1, classes_of(Y, ["low", "mid", "top"])
# A stack can be put inside another model only if it names its final estimator.
RIDGE, LOGISTIC = linear.Ridge(), linear.LogisticRegression()


def named(members):
    return [(f"m{place}", member) for place, member in enumerate(members)]


def classifier(*members, final=None, **params):
    return StackingClassifier(named(members), final, **{"cv": 2} | params)


def regressor(*members, final=None, **params):
    return StackingRegressor(named(members), final, **{"cv": 2} | params)


def light(**params):
    return small_model("lightgbm", **params)


def forest():
    return booster("forest", n_estimators=4)


def tree():
    return DecisionTreeRegressor(max_depth=4, random_state=0)


def scaled(model):
    return make_pipeline(StandardScaler(), model)


def logged(model):
    return TransformedTargetRegressor(model, func=np.log, inverse_func=np.exp)


# These are sums of trees up to their last link.
PLAIN = {
    "regressors": (lambda: regressor(light(), "drop", small_model("forest")), Y),
    "large target": (lambda: regressor(light(), tree(), final=scaled(linear.Lasso(0.1))), 1e6 + Y),
    "nested regressors": (
        lambda: regressor(regressor(light(), tree(), final=RIDGE), scaled(tree())),
        Y,
    ),
    "forests": (lambda: classifier(forest(), DecisionTreeClassifier(max_depth=3)), WORDS),
    "margins": (lambda: classifier(booster("histogram"), stack_method="decision_function"), THREE),
    "regressors for classes": (lambda: classifier(light(), forest()), TWO),
}
LINKED = {
    "two classes": (lambda: classifier(booster("xgboost"), forest(), booster()), TWO),
    "three classes": (lambda: classifier(booster(), forest()), WORDS),
    "only boosters": (lambda: classifier(booster(), scaled(booster("xgboost"))), WORDS),
    "two softmax outputs": (
        lambda: classifier(booster(objective="multiclass", num_class=2), forest()),
        TWO,
    ),
    "wrappers": (
        lambda: classifier(
            calibrated("sigmoid"),
            OneVsRestClassifier(booster()),
            GridSearchCV(booster(), {"num_leaves": [3, 5]}, cv=2),
            final=scaled(LinearDiscriminantAnalysis()),
        ),
        THREE,
    ),
    "soft voting": (
        lambda: classifier(VotingClassifier(named([forest(), booster()]), voting="soft")),
        TWO,
    ),
    "a stack of forests": (
        lambda: classifier(classifier(forest(), final=LOGISTIC), booster()),
        TWO,
    ),
    "chosen of two": (lambda: classifier(booster(), forest(), stack_method="predict"), TWO),
    "chosen of three": (lambda: classifier(booster(), forest(), stack_method="predict"), THREE),
    "fewer inputs than classes": (lambda: classifier(light(objective="poisson")), THREE),
    "one against the rest": (
        lambda: classifier(booster(), final=linear.SGDClassifier("log_loss", random_state=0)),
        THREE,
    ),
    "counts": (lambda: regressor(light(objective="poisson"), logged(tree()), tree()), COUNTS),
    "transformed": (
        lambda: logged(regressor(light(objective="poisson"), tree(), final=RIDGE)),
        3 + COUNTS,
    ),
    "calibrated": (
        lambda: CalibratedClassifierCV(
            classifier(booster(), forest(), final=LOGISTIC), cv=2, ensemble=False
        ),
        THREE,
    ),
    "generalized": (
        lambda: regressor(light(objective="poisson"), tree(), final=linear.PoissonRegressor()),
        COUNTS,
    ),
}
QUICK = ("regressors", "two classes", "three classes")


def cases(*names):
    return [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in names]


@cache
def trained(name):
    make, target = (PLAIN | LINKED)[name]
    return make().fit(X, target)


def prediction_of(model):
    if not hasattr(model, "classes_"):
        return "response", model.predict
    return "probability", lambda rows: model.predict_proba(rows)[:, int(len(model.classes_) == 2) :]


def raw_of(model):
    if isinstance(model, CalibratedClassifierCV):
        return model.calibrated_classifiers_[0].estimator.decision_function
    model = getattr(model, "regressor_", model)
    if isinstance(model.final_estimator_, linear.PoissonRegressor):
        return lambda rows: np.log(model.predict(rows))
    return model.decision_function if hasattr(model, "classes_") else model.predict


def assert_same(found, wanted, share=1e-5):
    assert_allclose(found, np.reshape(wanted, np.shape(found)), 0, share * np.abs(wanted).max())


@pytest.mark.parametrize("name", cases(*PLAIN, *LINKED))
def test_values_are_those_of_brute_force(name, device):
    model = trained(name)
    for units, predict in (("raw", raw_of(model)), prediction_of(model)):
        wanted = shapley(predict, ROWS, BACKGROUND)
        shap = ShapTransformer(model, background=BACKGROUND, model_output=units, device=device)
        assert_same(shap.fit(X).shap_values(ROWS), wanted)
        assert_same(shap.expected_value_, predict(BACKGROUND).mean(axis=0))
        assert_same(pickle.loads(pickle.dumps(shap)).shap_values(ROWS), wanted)
        values, errors = (
            shap.set_params(link_method="sample").fit(X).shap_values(ROWS, return_std=True)
        )
        assert_same(values, wanted, 0.04)
        assert_same(values.sum(axis=1), wanted.sum(axis=1), 1e-4)
        by_row = [np.abs(each).reshape(len(ROWS), -1).max(axis=1) for each in (errors, values)]
        assert (by_row[0] <= 0.01 * by_row[1]).all()


@pytest.mark.parametrize("name", cases(*PLAIN))
def test_sums_of_trees_need_no_background(name, device):
    shap = ShapTransformer(model := trained(name), device=device).fit(X)
    assert_same(shap.shap_values(X).sum(axis=1) + shap.expected_value_, raw_of(model)(X), 1e-6)


def test_a_forest_stays_out_of_the_raw_outputs_game():
    shap = ShapTransformer(trained("three classes"), background=BACKGROUND).fit(X)
    methods = shap._explainer.plan(on_the_cpu()).methods
    assert "cubes" in methods
    assert len(set(methods)) > 1


@pytest.mark.parametrize("name", cases("two classes", "three classes"))
def test_other_kinds_of_values(name, device):
    model, groups = trained(name), {"ab": ["a", "b"], "c": ["c"], "d": ["d"]}
    raw = model.decision_function

    def fit(**settings):
        return ShapTransformer(model, background=BACKGROUND, device=device, **settings).fit(X)

    wanted = shapley(raw, ROWS, BACKGROUND)
    assert_same(fit().shap_interaction_values(ROWS).sum(axis=2), wanted)
    banzhaf = fit(attribution="banzhaf").shap_values(ROWS)
    assert_same(banzhaf, shapley(raw, ROWS, BACKGROUND, banzhaf=True))
    joint = fit(feature_groups=groups, group_method="joint").shap_values(ROWS)
    assert_same(joint, shapley(raw, ROWS, BACKGROUND, list(groups.values())))
    last = fit(outputs=model.classes_[-1:].tolist(), include_bias=True).transform(ROWS)
    assert_same(last[:, :-1], wanted[..., -1])
    sampled = fit(link_method="sample")
    values = sampled.shap_values(ROWS)
    assert_array_equal(sampled.shap_values(ROWS, out=np.empty(values.shape)), values)
    assert_array_equal(sampled.shap_values(ROWS[2:3]), values[2:3])
    assert sampled.feature_importances_.argmax() == 0


@pytest.mark.parametrize("name", cases("two classes", "three classes", "forests", "counts"))
def test_losses(name, device):
    model, label = trained(name), (PLAIN | LINKED)[name][1][0]

    def loss(rows):
        if not hasattr(model, "classes_"):
            return (model.predict(rows) - label) ** 2
        return -np.log(model.predict_proba(rows)[:, model.classes_.tolist().index(label)])

    shap = ShapTransformer(model, background=BACKGROUND, device=device).fit(X)
    assert_same(shap.loss_values(ROWS, [label] * len(ROWS))[0], shapley(loss, ROWS, BACKGROUND))


@pytest.mark.parametrize("name", cases("two classes", "three classes"))
def test_the_explainer_gives_true_values_and_follows_the_model(name, device):
    model = pickle.loads(pickle.dumps(trained(name)))
    for units, predict in (("raw", model.decision_function), prediction_of(model)):
        explainer = TreeExplainer(model, BACKGROUND, model_output=units, device=device)
        assert_same(explainer.shap_values(ROWS), shapley(predict, ROWS, BACKGROUND))
        assert_same(explainer.model.predict(ROWS), predict(ROWS))
    model.final_estimator_.coef_ *= 2
    with pytest.raises(ValueError, match="changed"):
        explainer.shap_values(ROWS)


@pytest.mark.parametrize("name", cases("regressors", "two classes", "only boosters"))
def test_partial_dependence(name, device):
    model = trained(name)
    found = TreeEffects(model, X[:40], device=device).partial_dependence("a", grid_resolution=5)
    predict = prediction_of(model)[1]
    means = [predict(X[:40].assign(a=a)).mean(axis=0) for a in found.grid_values[0]]
    assert_same(found.average, np.transpose(means))


@pytest.mark.slow
def test_report():
    pytest.importorskip("jinja2")
    shap = ShapTransformer(trained("two classes"), background=BACKGROUND, link_method="rescale")
    page = ShapReport(shap.fit(X), X[:60], TWO[:60])._repr_html_()
    assert "StackingClassifier" in page
    assert "log loss" in page
    assert "rescaled" not in page


@pytest.mark.slow
def test_training_with_folds_and_text():
    frame, score = people()
    labels = classes_of(score, ["no", "yes"])
    for model in (
        classifier(booster(), booster(num_leaves=3)),
        make_pipeline(one_hot(0), classifier(booster(), forest())),
    ):
        shap = ShapTransformer(model, background=10, feature_groups="input", cv=2, random_state=0)
        held_out = shap.fit_transform(frame, labels)
        assert shap.cross_fitted_
        assert shap.classes_.tolist() == ["no", "yes"]
        assert np.corrcoef(held_out.sum(axis=1), shap.transform(frame).sum(axis=1))[0, 1] > 0.5


def test_a_negative_weight_hides_no_leak():
    rng = np.random.default_rng(0)
    rows, noise = rng.normal(size=(200, 3)), rng.normal(size=200)
    stack = regressor(DecisionTreeRegressor(random_state=0), final=RIDGE)
    nested = VotingRegressor([("stack", stack)])
    searched = GridSearchCV(Pipeline([("model", tree())]), {"model": [stack]}, cv=2)
    for model in (stack, make_pipeline(StandardScaler(), stack), nested, searched):
        shap = ShapTransformer(model)
        values = shap.fit_transform(rows, noise)
        assert np.corrcoef(shap.predict_output(rows), noise)[0, 1] < -0.99
        assert abs(np.corrcoef(values.sum(axis=1), noise)[0, 1]) < 0.2


@pytest.mark.slow
@pytest.mark.parametrize("other", ["xgboost", "histogram", "forest", "catboost"])
def test_members_of_several_libraries_take_text(other):
    frame, score = people()
    frame = frame.rename(columns={"age": "age < 70", "job_years": "job: years"})
    stack = regressor(small_model("lightgbm"), small_model(other))
    shap = ShapTransformer(stack).fit(frame, score)
    coded = frame.astype({"job": "category", "town": "category"})
    if other in ("forest", "catboost"):
        for name in ("job", "town"):
            coded[name] = coded[name].cat.codes.replace(-1, np.nan)
    wanted = shap.estimator_.predict(coded.astype({"owns home": float}).set_axis(range(5), axis=1))
    assert_allclose(shap.transform(frame).sum(axis=1) + shap.expected_value_, wanted, atol=1e-4)


def test_prefit_members_are_kept_and_unchanged():
    members = [light().fit(X, Y), small_model("xgboost").fit(X, Y)]
    model = regressor(*members, cv="prefit")
    shap = clone(ShapTransformer(None, cv=None, random_state=1)).set_params(estimator=model)
    totals = shap.fit_transform(X, Y).sum(axis=1) + shap.expected_value_
    assert members[0].random_state is None
    assert_same(totals, model.fit(X, Y).predict(X))


@pytest.mark.parametrize(
    "final",
    [
        linear.SGDClassifier("log_loss", alpha=1e-3, random_state=0),
        linear.SGDClassifier("modified_huber", random_state=0),
        linear.RidgeClassifier(),
        GridSearchCV(linear.LogisticRegression(), {"fit_intercept": [False]}, cv=2),
    ],
    ids=lambda final: type(final).__name__,
)
def test_final_classifiers(final):
    model = classifier(trained("two classes").estimators_[2], final=final, cv="prefit").fit(X, TWO)
    shap = ShapTransformer(model, background=BACKGROUND)
    assert_same(shap.fit(X).transform(ROWS), shapley(model.decision_function, ROWS, BACKGROUND))
    shap.set_params(model_output="probability")
    if hasattr(final, "predict_proba"):
        assert_same(shap.fit(X).transform(ROWS), shapley(prediction_of(model)[1], ROWS, BACKGROUND))
    else:
        with pytest.raises(ValueError, match="RidgeClassifier's choice of a class"):
            shap.fit(X)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (regressor(tree(), passthrough=True), "passthrough=False"),
        (regressor(tree(), final=tree()), "DecisionTreeRegressor is neither"),
        (regressor(tree(), final=make_pipeline(PolynomialFeatures(), linear.Ridge())), "Polynom"),
        (regressor(tree(), linear.Ridge()), "has a member that cannot be explained.*Ridge"),
    ],
)
def test_refused_before_training(model, message):
    with pytest.raises(TypeError, match=message):
        ShapTransformer(model).fit(X, None)


def test_refusals():
    model, small = trained("two classes"), DecisionTreeClassifier(max_depth=2)
    with pytest.raises(ValueError, match=r"through a link.*background=100"):
        ShapTransformer(model).fit(X)
    with pytest.raises(ValueError, match="cannot be combined with other models"):
        ShapTransformer([model, model], background=5).fit(X)
    with pytest.raises(ValueError, match="h_statistic needs a raw output that is a sum"):
        TreeEffects(model, X).h_statistic()
    with pytest.raises(ValueError, match="ShapSelector needs a raw output that is a sum"):
        ShapSelector(classifier(booster()), cv=2).fit(X, TWO)
    with pytest.raises(ValueError, match="a stack passes none"):
        ShapTransformer(regressor(light()).fit(X, Y), with_offset=True).fit(X)
    with pytest.raises(ValueError, match="one stack for each label"):
        ShapTransformer(
            classifier(small, final=linear.RidgeClassifier()).fit(X, X.to_numpy() > 0)
        ).fit(X)
    own_rule = classifier(FixedThresholdClassifier(small, threshold=0.4), stack_method="predict")
    with pytest.raises(ValueError, match='stack_method="auto"'):
        ShapTransformer(own_rule.fit(X, TWO), background=5).fit(X)


class Halved(StackingRegressor):
    def transform(self, X):
        return super().transform(X) / 2


class Capped(linear.Ridge):
    def predict(self, X):
        return super().predict(X).clip(-1, 1)


def test_stacks_are_held_to_their_own_predictions():
    with pytest.raises(ValueError, match="do not reproduce"):
        ShapTransformer(Halved(named([tree()]), cv=2).fit(X, Y)).fit()
    with pytest.raises(ValueError, match="Capped do not reproduce"):
        ShapTransformer(regressor(tree(), final=Capped()).fit(X, Y)).fit()
    # No rows can be made up for a pipeline, so its check waits for the first ones.
    model = regressor(scaled(tree())).fit(X, Y)
    model.transform = lambda rows: np.zeros((len(rows), 1))
    shap = ShapTransformer(model).fit()
    with pytest.raises(ValueError, match="do not reproduce"):
        shap.transform(X)


@pytest.mark.parametrize(
    "damage",
    [{"coefficients": np.ones((2, 3))}, {"intercept": np.full(3, np.nan)}, {"intercept": None}],
)
def test_a_damaged_combiner_is_refused(damage):
    shap = ShapTransformer(trained("three classes"), background=BACKGROUND).fit()
    state = to_state(shap._explainer, on_the_cpu())
    state["ensemble"]["combiner"] |= damage
    with pytest.raises(ValueError, match="damaged"):
        from_state(state, "ShapTransformer", 5, Origin())


@pytest.mark.parametrize("seed", range(4))
def test_any_coefficients(seed, device):
    """The coefficients have zeros, repeated rows and very different sizes."""
    rng, model = np.random.default_rng(seed), pickle.loads(pickle.dumps(trained("only boosters")))
    final = model.final_estimator_
    final.coef_ = (
        rng.normal(size=(3, 6)) * 10.0 ** rng.integers(-3, 2, 6) * (rng.random((3, 6)) < 0.6)
    )
    final.coef_[seed % 3] = final.coef_[0]
    units, predict = prediction_of(model) if seed % 2 else ("raw", model.decision_function)
    shap = ShapTransformer(model, background=BACKGROUND, model_output=units, device=device).fit(X)
    assert_same(shap.shap_values(ROWS), shapley(predict, ROWS, BACKGROUND))
