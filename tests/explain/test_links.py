"""Rescaled probabilities and responses follow their definition, and add up to the model's own."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from rescaling import assert_near, through_curve, through_softmax
from scipy.special import expit
from sklearn import ensemble
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import MultiOutputClassifier, MultiOutputRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PowerTransformer, QuantileTransformer, StandardScaler
from sklearn.tree import DecisionTreeRegressor
from transformer_helpers import NO_WARNINGS, classes_of, numbers, small_model, totals, tuned

from skshap_gpu import ShapTransformer
from skshap_gpu._engines._engine import Runtime
from skshap_gpu._explain._prepare import Settings, prepare, read_fitted
from skshap_gpu._planning._request import Tuning

X, Y = numbers(600)
ROWS, BACKGROUND = X[:12], X[100:400]
COUNTS = np.random.default_rng(0).poisson(np.exp(Y / 4)) + 0.5
BOOSTERS = ["lightgbm", "xgboost", "catboost", "histogram"]


def explained(model, model_output="probability", background=BACKGROUND, tuning=None, **options):
    options |= {"background": background, "model_output": model_output, "link_method": "rescale"}
    transformer = ShapTransformer(model, **options).fit(X)
    return tuned(transformer, tuning) if tuning else transformer


def lightgbm(target, task="Classifier", **params):
    model = small_model("lightgbm", task, **{"n_estimators": 20} | params).fit(X, target)
    return model, lambda rows: model.predict(rows, raw_score=True)


def probabilities(model, rows):
    found = model.predict_proba(rows)
    blocks = found if isinstance(found, list) else [found]
    return np.hstack([block[:, 1:] if block.shape[1] == 2 else block for block in blocks])


def uses_stand_ins(transformer):
    solver, columns = transformer._explainer.solver, transformer._explainer.selection.columns
    return all(way.skeleton for way in solver._ways(solver._by_member(columns)))


@pytest.fixture(params=["stand-ins", "pairs"])
def way(request):
    """Even if it is more work."""
    return Tuning(rescaling=request.param)


CURVES = {
    "probability": (Y > 1, {}),
    "a steeper sigmoid": (Y > 1, {"sigmoid": 3}),
    "a rare class": (np.quantile(Y, 0.99) < Y, {"n_estimators": 60}),
    "huge logits": (np.quantile(Y, 0.97) < Y, {"learning_rate": 30, "min_child_weight": 1e-9}),
    "deep trees": (np.sin(9 * Y) > 0, {"num_leaves": 200, "min_child_samples": 1}),
    "poisson": (COUNTS, {"objective": "poisson", "learning_rate": 0.5}),
}


@pytest.mark.parametrize("case", CURVES)
def test_one_output_follows_the_definition(case, way, device):
    target, params = CURVES[case]
    is_count = case == "poisson"
    model, raw = lightgbm(target, "Regressor" if is_count else "Classifier", **params)
    curve = np.exp if is_count else lambda m: expit(params.get("sigmoid", 1) * m)
    rows = np.vstack([ROWS, X[np.argsort(raw(X))[[0, 1, -2, -1]]], 50 * ROWS[:3]])
    # The last background lies at one end, far from most rows.
    for background in (BACKGROUND, BACKGROUND[:1], X[np.argsort(raw(X))[:150]]):
        units = "response" if is_count else "probability"
        transformer = explained(model, units, background, way, device=device)
        assert_near(transformer.shap_values(rows), through_curve(raw, curve, rows, background))
        assert_near(totals(transformer, rows), curve(raw(rows)))
        assert (
            uses_stand_ins(transformer) == (way.rescaling == "stand-ins") or case == "huge logits"
        )


def test_the_work_does_not_grow_with_the_background():
    model, _ = lightgbm(Y > 1, max_depth=4)
    works = []
    for size in (1000, 30_000):
        transformer = explained(model, background=numbers(size, seed=1)[0])
        assert_near(totals(transformer, X), probabilities(model, X))
        works.append(transformer._explainer.solver.work(transformer._explainer.selection.columns))
    assert works[1] < 1.3 * works[0]


@pytest.mark.parametrize("learning_rate", [0.3, 30])
def test_softmax_follows_the_definition(learning_rate, device):
    model, raw = lightgbm(classes_of(Y, list("abcd")), learning_rate=learning_rate, n_estimators=5)
    transformer = explained(model, device=device)
    expected = through_softmax(raw, ROWS, BACKGROUND)[0]
    assert_near(transformer.shap_values(ROWS), expected)
    assert_near(totals(transformer, ROWS), model.predict_proba(ROWS))
    some = explained(model, outputs=["d", "b"], device=device)
    assert_near(some.shap_values(ROWS), expected[..., [3, 1]])


def test_many_classes_go_in_several_passes(device):
    model, raw = lightgbm(classes_of(Y, list("abcd")), n_estimators=5)
    transformer = explained(model, tuning=Tuning(most_slots=3 * 4 * X.shape[1]), device=device)
    assert_near(transformer.shap_values(ROWS), through_softmax(raw, ROWS, BACKGROUND)[0])
    assert [len(own.targets) for own in transformer._explainer.solver._sources] == [3, 1]


@pytest.mark.slow
@NO_WARNINGS
@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("library", [*BOOSTERS, "forest"])
@pytest.mark.parametrize("method", [None, "sigmoid", "isotonic", "temperature"])
def test_probabilities_add_up_to_predict_proba(method, library, n_classes, device):
    model = small_model(library, "Classifier")
    if method == "temperature":
        pytest.importorskip("sklearn", minversion="1.8")
    if method:
        model = CalibratedClassifierCV(model, method=method, cv=2)
    model.fit(X, classes_of(Y, range(n_classes)))
    transformer = explained(model, background=BACKGROUND[:140], device=device)
    rows = numbers(40, seed=5)[0]
    assert_near(totals(transformer, rows), probabilities(model, rows), 2e-5)
    assert_near(transformer.expected_value_, probabilities(model, BACKGROUND[:140]).mean(axis=0))
    assert_array_equal(
        pickle.loads(pickle.dumps(transformer)).transform(rows), transformer.transform(rows)
    )


def test_calibration_follows_the_definition(device):
    inner = small_model("histogram", "Classifier")
    model = CalibratedClassifierCV(inner, method="isotonic", cv=3).fit(X, Y > 1)
    expected = []
    for fold in model.calibrated_classifiers_:
        raw, isotonic = fold.estimator.decision_function, fold.calibrators[0]
        # What the calibrator is given depends on scikit-learn's version.
        takes_raw = np.allclose(isotonic.predict(raw(X)), fold.predict_proba(X)[:, 1])

        def curve(m, first=np.positive if takes_raw else expit, isotonic=isotonic):
            return isotonic.predict(first(m).ravel()).reshape(m.shape)

        expected.append(through_curve(raw, curve, ROWS, BACKGROUND))
    assert_near(explained(model, device=device).shap_values(ROWS), np.mean(expected, axis=0))


def booster(library="lightgbm", **params):
    return small_model(library, "Classifier", **params)


def voters():
    scaled = make_pipeline(StandardScaler(), booster("histogram"))
    members = [("a", booster()), ("b", scaled), ("c", booster("forest"))]
    return ensemble.VotingClassifier(members, voting="soft", weights=[3, 1, 2])


CLASSIFIERS = {
    "soft voting": voters,
    "bagging": lambda: ensemble.BaggingClassifier(booster(), 3, max_features=3, random_state=0),
    "one against the rest": lambda: OneVsRestClassifier(booster(sigmoid=2)),
    "forests against the rest": lambda: OneVsRestClassifier(booster("forest")),
    "AdaBoost": lambda: ensemble.AdaBoostClassifier(n_estimators=9),
    "GradientBoosting": lambda: ensemble.GradientBoostingClassifier(n_estimators=9),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("name", CLASSIFIERS)
def test_other_classifiers_add_up(name, n_classes, device):
    model = CLASSIFIERS[name]().fit(X, classes_of(Y, range(n_classes)))
    assert_near(totals(explained(model, device=device), ROWS), probabilities(model, ROWS))


@pytest.mark.parametrize(
    ("library", "params"),
    [
        ("lightgbm", {"objective": "multiclassova", "sigmoid": 2}),
        ("catboost", {"loss_function": "MultiClassOneVsAll"}),
        ("xgboost", {"objective": "multi:softmax"}),
    ],
)
def test_other_objectives_for_several_classes(library, params):
    model = booster(library, **params).fit(X, classes_of(Y, range(3)))
    assert_near(totals(explained(model), ROWS), model.predict_proba(ROWS))


def test_several_targets(device):
    targets = np.c_[Y > 1, classes_of(X[:, 0], range(3))]
    model = MultiOutputClassifier(booster()).fit(X, targets)
    assert_near(totals(explained(model, device=device), ROWS), probabilities(model, ROWS))
    model = MultiOutputRegressor(small_model("lightgbm", objective="poisson")).fit(X, targets)
    assert_near(totals(explained(model, "response", device=device), ROWS), model.predict(ROWS))


@NO_WARNINGS
@pytest.mark.parametrize(
    ("library", "params"),
    [
        *(("lightgbm", {"objective": name}) for name in ("poisson", "gamma", "tweedie")),
        ("lightgbm", {"reg_sqrt": True}),
        *(("xgboost", {"objective": n}) for n in ("count:poisson", "reg:gamma", "reg:tweedie")),
        ("catboost", {"loss_function": "Poisson"}),
        ("catboost", {"loss_function": "Tweedie:variance_power=1.5"}),
        *(("histogram", {"loss": name}) for name in ("poisson", "gamma")),
        ("forest", {"criterion": "poisson"}),
    ],
)
def test_responses_add_up_to_predict(library, params, device):
    model = small_model(library, **params).fit(X, COUNTS)
    assert_near(totals(explained(model, "response", device=device), X), model.predict(X))


@NO_WARNINGS
@pytest.mark.parametrize(
    "transform",
    [
        {"func": np.log1p, "inverse_func": np.expm1},
        {"transformer": StandardScaler()},
        {"transformer": PowerTransformer("box-cox")},
        {"transformer": QuantileTransformer(n_quantiles=20)},
    ],
    ids=str,
)
def test_a_transformed_target(transform, device):
    model = TransformedTargetRegressor(small_model("histogram"), **transform).fit(X, COUNTS)

    def inverse(raw):
        return model.transformer_.inverse_transform(raw.reshape(-1, 1)).reshape(raw.shape)

    transformer = explained(model, "response", device=device)
    expected = through_curve(model.regressor_.predict, inverse, ROWS, BACKGROUND)
    assert_near(transformer.shap_values(ROWS), expected)
    assert_near(totals(pickle.loads(pickle.dumps(transformer)), X), model.predict(X))


@pytest.mark.parametrize(
    ("library", "name"), [("xgboost", "base_margin"), ("lightgbm", "init_score")]
)
def test_with_an_offset_the_response_is_per_unit_of_exposure(library, name):
    exposure = np.linspace(0.2, 3, len(X))
    model = small_model(library, objective="count:poisson" if library == "xgboost" else "poisson")
    model.fit(X, COUNTS * exposure, **{name: np.log(exposure)})
    if library == "xgboost":
        claims = model.predict(X, base_margin=np.log(exposure))
    else:
        claims = model.predict(X) * exposure
    rates = totals(explained(model, "response", with_offset=True), X)
    assert_near(rates[:, 0] * exposure, claims)


def test_an_identity_link_needs_no_background():
    model, _ = lightgbm(Y, "Regressor")
    raw = ShapTransformer(model).fit_transform(X)
    assert_array_equal(explained(model, "response", None).transform(X), raw)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_every_result_works_in_these_units(n_classes, way, device):
    model, _ = lightgbm(classes_of(Y, range(n_classes)), n_estimators=6)
    plain = explained(model, tuning=way, device=device)
    values = plain.shap_values(ROWS).reshape(len(ROWS), 4, -1)
    matrix = plain.shap_interaction_values(ROWS)
    assert_near(matrix.sum(axis=2), values)
    assert_near(plain.top_features(ROWS, 1, "abs")[1] ** 2, (values**2).max(axis=1))
    assert_near(
        plain.feature_importances_,
        abs(plain.shap_values(X)).mean(axis=0).reshape(4, -1).mean(axis=1),
    )

    options = {"feature_groups": {"both": [0, 2]}, "interactions": 2, "include_bias": True}
    rich = explained(model, tuning=way, device=device, **options)
    dense = rich.transform(ROWS)
    assert_near(totals(rich, ROWS), probabilities(model, ROWS))
    assert_near(rich.shap_values(ROWS)[:, 0], values[:, 0] + values[:, 2])
    assert_near(rich.summarize(ROWS).mean_abs, abs(dense).mean(axis=0))
    assert_array_equal(rich.set_params(batch_size=5, n_jobs=3).transform(ROWS), dense)
    assert_array_equal(rich.set_params(sparse_output=True).transform(ROWS).toarray(), dense)


def test_gpu_arrays_stay_on_the_gpu(cupy, way):
    transformer = explained(lightgbm(Y > 1)[0], tuning=way, device="cuda")
    found = transformer.transform(cupy.asarray(X, np.float32))
    assert isinstance(found, cupy.ndarray)
    assert_array_equal(found.get(), transformer.transform(X.astype(np.float32)))
    assert_near(
        transformer.set_params(device="cpu").transform(cupy.asarray(X, np.float32)).get(),
        found.get(),
    )


@pytest.mark.parametrize("model_output", ["raw", "probability"])
def test_a_weighted_background(model_output, way, device):
    model, raw = lightgbm(Y > 1)
    weights = np.random.default_rng(0).dirichlet(np.ones(len(BACKGROUND)))
    settings = Settings(
        link_method="rescale",
        background=BACKGROUND,
        background_weights=weights,
        model_output=model_output,
    )
    transformer = ShapTransformer(model, device=device).fit()
    transformer._explainer = prepare(*read_fitted(model, None, settings), settings)
    transformer.expected_value_ = transformer._explainer.expected_value(Runtime(device, 1))
    transformer = tuned(pickle.loads(pickle.dumps(transformer)), way)
    curve = expit if model_output == "probability" else np.positive
    assert_near(transformer.transform(ROWS), through_curve(raw, curve, ROWS, BACKGROUND, weights))
    assert_near(totals(transformer, ROWS), curve(raw(ROWS)))


def test_a_model_without_a_split():
    model, _ = lightgbm(Y > 1, min_child_samples=999)
    transformer = explained(model)
    assert not transformer.transform(ROWS).any()
    assert_near(transformer.expected_value_, (Y > 1).mean())


def test_a_link_too_steep_for_the_values_to_add_up_is_refused():
    rows = np.array([[0.0, 0], [0, 1], [1, 0], [1, 1]])
    tree = DecisionTreeRegressor()
    model = TransformedTargetRegressor(tree, check_inverse=False, func=np.positive)
    model.set_params(inverse_func=lambda m: expit(1e7 * m)).fit(rows, [1e-7, 0.7, -0.3, -1e-7])
    transformer = ShapTransformer(
        model, background=rows[:1], model_output="response", link_method="rescale"
    ).fit()
    with pytest.raises(ValueError, match="miss their total"):
        transformer.transform(rows)


def test_an_infinite_prediction_is_refused():
    model = TransformedTargetRegressor(small_model("histogram"), check_inverse=False)
    model.set_params(func=np.positive, inverse_func=np.log).fit(X, Y)
    transformer = explained(model, "response", X[model.regressor_.predict(X) > 0])
    with pytest.raises(ValueError, match="some row of X is infinite or undefined"):
        transformer.transform(X)
    with pytest.raises(ValueError, match="some background row is infinite or undefined"):
        explained(model, "response")


@pytest.mark.parametrize(
    ("make", "target", "options", "message"),
    [
        (ensemble.IsolationForest, None, {}, 'cannot follow .* "anomaly score"'),
        (booster, Y > 1, {}, 'a classifier. Use model_output="probability"'),
        (
            lambda: TransformedTargetRegressor(small_model("forest"), transformer=StandardScaler()),
            np.c_[Y, Y],
            {},
            "cannot follow .*StandardScaler, for several targets",
        ),
        (
            lambda: small_model("histogram", loss="poisson"),
            COUNTS,
            {"background": None},
            "needs a background",
        ),
        (
            lambda: small_model("histogram", loss="poisson"),
            COUNTS,
            {"attribution": "banzhaf"},
            "Banzhaf values do not",
        ),
    ],
)
def test_what_has_no_response_is_refused_by_name(make, target, options, message):
    with pytest.raises(ValueError, match=message):
        explained(make().fit(X, target), "response", **options)


def test_binary_probability_agrees_with_shap():
    shap = pytest.importorskip("shap")
    model, background = booster("xgboost").fit(X, Y > 1), BACKGROUND[:100]
    theirs = shap.TreeExplainer(model, background, "probability").shap_values(ROWS)
    assert_near(explained(model, background=background).shap_values(ROWS), theirs, 1e-4)
