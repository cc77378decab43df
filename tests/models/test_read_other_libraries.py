"""The libraries that are no dependency, each against its own prediction."""

import copy
import pickle
import warnings

import numpy as np
import pytest
from sklearn.ensemble import IsolationForest, RandomForestClassifier
from sklearn.linear_model import Ridge

from skshap_gpu import ShapTransformer, TreeEffects, TreeExplainer

pd = pytest.importorskip("pandas")
RNG = np.random.default_rng(0)
X = np.column_stack([RNG.normal(size=(200, 3)), RNG.integers(6, size=200)])
Y = X[:, 0] + X[:, 1] * X[:, 2] + X[:, 3] % 2
HOLED = np.where(RNG.random(X.shape) < 0.1, np.nan, X)
CLASSES = np.digitize(Y, [0, 1])
GROUPS = np.arange(200) % 3


def assert_close(found, expected):
    expected = np.reshape(expected, np.shape(found))
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-5 * np.abs(expected).max())


def assert_explains(model, expected, rows=X):
    """Through both classes and their pickles, with a background and without."""
    for background in (None, rows[:10]):
        explainer = pickle.loads(pickle.dumps(TreeExplainer(model, background)))
        values = explainer.shap_values(rows)
        assert_close(values.sum(axis=1) + explainer.expected_value, expected)
        assert_close(explainer.model.predict(rows), expected)
        transformer = ShapTransformer(model, background=background).fit(rows)
        assert_close(pickle.loads(pickle.dumps(transformer)).shap_values(rows), values)
        assert_close(copy.deepcopy(transformer).shap_values(rows), values)


def assert_follows_link(model, units, expected):
    explainer = TreeExplainer(model, X[:10], units)
    assert_close(explainer.shap_values(X).sum(axis=1) + explainer.expected_value, expected)


def test_gpboost():
    gpboost = pytest.importorskip("gpboost")
    frame = pd.DataFrame(HOLED, columns=list("abcd")).assign(d=pd.Categorical(GROUPS * 5))
    settings = {"objective": "binary", "verbose": -1, "num_threads": 1, "min_data_per_group": 2}
    model = gpboost.train(settings, gpboost.Dataset(frame, Y + GROUPS % 2 > 1), 4)
    assert_explains(model, model.predict(frame, pred_latent=True), frame)
    theirs = model.predict(frame, pred_contrib=True)[:, :-1]
    assert_close(TreeExplainer(model).shap_values(frame), theirs)
    model = gpboost.train(settings, gpboost.Dataset(X, Y > 0), 4)
    assert_follows_link(model, "probability", model.predict(X))
    model = gpboost.train(settings | {"use_nesterov_acc": True}, gpboost.Dataset(X, Y > 0), 4)
    with pytest.raises(ValueError, match="use_nesterov_acc=False"):
        TreeExplainer(model)


def test_gpboosts_estimator():
    model = pytest.importorskip("gpboost").GPBoostRegressor(n_estimators=3, n_jobs=1).fit(X, Y)
    assert_explains(model, model.booster_.predict(X))


def test_gpboosts_mean_and_scale():
    gpboost = pytest.importorskip("gpboost")
    settings = {"objective": "mean_scale_regression", "verbose": -1, "num_threads": 1}
    model = gpboost.train(settings, gpboost.Dataset(X, Y), 3)
    assert_explains(model, np.c_[(own := model.predict(X))["pred_mean"], np.log(own["pred_var"])])


def test_gpboosts_random_effects_are_left_out_with_a_warning():
    gpboost = pytest.importorskip("gpboost")
    effects = gpboost.GPModel(group_data=GROUPS, num_parallel_threads=1)
    settings = {"verbose": -1, "num_threads": 1}
    model = gpboost.train(settings, gpboost.Dataset(X, Y + GROUPS), 3, gp_model=effects)
    with pytest.warns(UserWarning, match="ignore_gp_model=True"):
        assert_explains(model, model.predict(X, ignore_gp_model=True, pred_latent=True))
    with warnings.catch_warnings(action="ignore"), pytest.raises(ValueError, match="random eff"):
        TreeExplainer(model, X, "predict")


def test_ngboost():
    ngboost = pytest.importorskip("ngboost")
    settings = {"n_estimators": 4, "verbose": False, "col_sample": 0.7, "random_state": 0}
    model = ngboost.NGBRegressor(**settings).fit(X, Y)
    assert_explains(model, model.pred_param(HOLED), HOLED)
    scale = pickle.loads(pickle.dumps(TreeExplainer(model, model_output=1)))
    for limit in (None, 2):
        sums = scale.shap_values(X, tree_limit=limit).sum(axis=1) + scale.expected_value
        assert_close(sums, model.pred_param(X, limit)[:, 1])
    with pytest.raises(ValueError, match="from 0 to 1"):
        TreeExplainer(model, model_output=2)
    with pytest.raises(ValueError, match="boosts a Ridge"):
        TreeExplainer(ngboost.NGBRegressor(Base=Ridge(), **settings).fit(X, Y))

    model = ngboost.NGBClassifier(**settings).fit(X, (Y > 0).astype(int))
    assert_follows_link(model, "predict_proba", model.predict_proba(X))
    assert_close(TreeExplainer(model, model_output=0).model.predict(X), model.pred_param(X))
    model = ngboost.NGBClassifier(Dist=ngboost.distns.k_categorical(3), **settings).fit(X, CLASSES)
    assert_explains(model, model.pred_param(X))
    assert_follows_link(model, "predict_proba", model.predict_proba(X))
    last = TreeExplainer(model, model_output=1)
    assert_close(last.shap_values(X).sum(axis=1) + last.expected_value, model.pred_param(X)[:, 1])
    values, base = ShapTransformer(model, background=X[:3]).fit().loss_values(X, CLASSES)
    assert_close(values.sum(axis=1) + base, -np.log(model.predict_proba(X)[range(len(X)), CLASSES]))


@pytest.mark.parametrize("name", ["Poisson", "Exponential", "NormalFixedVar"])
def test_ngboosts_distributions_of_one_parameter(name):
    ngboost = pytest.importorskip("ngboost")
    model = ngboost.NGBRegressor(getattr(ngboost.distns, name), n_estimators=4, verbose=False)
    model.fit(X, CLASSES + 1)
    assert_explains(model, model.pred_param(X))
    assert_follows_link(model, "predict", model.predict(X))


def test_pyod():
    kind = pytest.importorskip("pyod.models.iforest").IForest
    model = kind(5, max_features=3, max_samples=2**6, random_state=0).fit(X)
    mean_search = 2 * (np.log(63) + np.euler_gamma) - 2 * 63 / 64
    scores = model.decision_function(X) - model.detector_.offset_
    assert_explains(model, -np.log2(scores) * mean_search)
    with pytest.raises(ValueError, match="NaN"):
        TreeExplainer(model).shap_values(HOLED)
    trained = ShapTransformer(kind(**model.get_params())).fit(X)
    assert_close(trained.transform(X), TreeExplainer(model).shap_values(X))


def test_econml():
    grf = pytest.importorskip("econml.grf")
    settings = {"n_estimators": 4, "n_jobs": 1, "random_state": 0}
    model = grf.CausalForest(**settings).fit(X, np.eye(3)[GROUPS, 1:], Y * GROUPS)
    with pytest.warns(UserWarning, match="predict_tree_average"):
        assert_explains(model, model.predict_tree_average(X))
    with warnings.catch_warnings(action="ignore"), pytest.raises(ValueError, match="tree_average"):
        TreeExplainer(model, X, "predict")
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert_explains(model[0], model[0].predict(X))
        model = grf.RegressionForest(**settings).fit(X, Y)
        assert_explains(model, model.predict(X))
    model = grf.MultiOutputGRF(grf.CausalForest(**settings)).fit(X, GROUPS, np.c_[Y, Y * GROUPS])
    with pytest.warns(UserWarning, match="predict_tree_average"):
        assert_explains(model, np.hstack([m.predict_tree_average(X) for m in model.estimators_]))
    with warnings.catch_warnings(action="ignore"), pytest.raises(ValueError, match="NaN"):
        TreeExplainer(model).shap_values(HOLED)


@pytest.mark.parametrize(
    "name",
    [
        "CausalTreeRegressor",
        "CausalRandomForestRegressor",
        "UpliftTreeClassifier",
        "UpliftRandomForestClassifier",
    ],
)
def test_causalml(name):
    kind = getattr(pytest.importorskip("causalml.inference.tree"), name)
    settings = {"n_estimators": 3, "n_jobs": 1} if "Forest" in name else {}
    groups, outcome = GROUPS, (X[:, 0] > 0) * GROUPS * 5 + Y
    if "Uplift" in name:
        groups, outcome = groups.astype(str), (outcome > 1).astype(int)
    else:
        settings |= {"min_group_samples": 3, "min_samples_split": 20}
    model = kind(control_name=groups[1], min_samples_leaf=20, random_state=0, **settings)
    model.fit(X=X, treatment=groups, y=outcome)
    assert np.ptp(model.predict(X), axis=0).any()
    assert_explains(model, model.predict(X))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("RandomSurvivalForest", {}),
        ("ExtraSurvivalTrees", {"low_memory": True}),
        ("GradientBoostingSurvivalAnalysis", {"dropout_rate": 0.3}),
        ("GradientBoostingSurvivalAnalysis", {"loss": "squared"}),
    ],
)
def test_scikit_survival(name, settings):
    kind = getattr(pytest.importorskip("sksurv.ensemble"), name)
    outcomes = pytest.importorskip("sksurv.util").Surv.from_arrays(GROUPS > 0, np.exp(Y))
    rows = X if "Boosting" in name else HOLED
    model = kind(n_estimators=4, random_state=0, **settings).fit(rows, outcomes)
    risk = model.predict(rows)
    assert_explains(model, np.log(risk) if "loss" in settings else risk, rows)
    assert_follows_link(model, "predict", model.predict(X))
    if "Boosting" not in name:
        assert_explains(model[0], model[0].predict(rows), rows)
    damaged = copy.copy(model)
    damaged.estimators_ = np.array([[None]])
    with pytest.raises(ValueError, match="Cannot read this scikit-survival model"):
        TreeExplainer(damaged)


def test_treelite_gives_the_values_of_the_model_that_it_was_made_from():
    treelite, xgboost = pytest.importorskip("treelite"), pytest.importorskip("xgboost")
    from lightgbm import LGBMClassifier

    light = LGBMClassifier(n_estimators=2, min_data_per_group=2, verbose=-1)
    light.fit(HOLED, CLASSES, categorical_feature=[3])
    extreme = xgboost.XGBClassifier(n_estimators=3, feature_types=list("qqqc"))
    extreme.set_params(enable_categorical=True).fit(HOLED, CLASSES > 0)
    forest = RandomForestClassifier(3, max_depth=3, random_state=0).fit(HOLED, CLASSES)
    for source, model in [
        (light, treelite.frontend.from_lightgbm(light.booster_)),
        (extreme, treelite.frontend.from_xgboost(extreme.get_booster())),
        (forest, treelite.sklearn.import_model(forest)),
    ]:
        assert_explains(model, treelite.gtil.predict(model, HOLED, pred_margin=True), HOLED)
        assert_follows_link(model, "probability", treelite.gtil.predict(model, X))
        values = TreeExplainer(model).shap_values(HOLED)
        assert_close(values, TreeExplainer(source).shap_values(HOLED))


def test_treelites_other_outputs():
    treelite = pytest.importorskip("treelite")
    forest = RandomForestClassifier(2, max_depth=3).fit(X, np.c_[CLASSES > 0, CLASSES])
    assert_explains(treelite.sklearn.import_model(forest), np.hstack(forest.predict_proba(X)))
    model = treelite.sklearn.import_model(IsolationForest(n_estimators=2).fit(X))
    assert_explains(model, treelite.gtil.predict(model, X, pred_margin=True))
    loaded = pickle.loads(pickle.dumps(TreeEffects(model, X[:1])))
    curve = loaded.partial_dependence(0).average
    assert_close(curve, treelite.gtil.predict(model, X[:1], pred_margin=True))


def treelite_stump(test, threshold=2.0):
    pytest.importorskip("treelite")
    from treelite.model_builder import Metadata, ModelBuilder, PostProcessorFunc, TreeAnnotation

    builder = ModelBuilder(
        threshold_type="float32",
        leaf_output_type="float32",
        metadata=Metadata(4, "kRegressor", False, 1, [1], (1, 1)),
        tree_annotation=TreeAnnotation(1, [0], [0]),
        postprocessor=PostProcessorFunc("identity"),
        base_scores=[0.5],
    )
    builder.start_tree()
    for node in range(3):
        builder.start_node(node)
        if node:
            builder.leaf(float(node))
        else:
            sides = {"default_left": True, "left_child_key": 1, "right_child_key": 2}
            builder.numerical_test(3, threshold, opname=test, **sides)
        builder.end_node()
    builder.end_tree()
    return builder.commit()


@pytest.mark.parametrize("test", ["<", "<=", ">", ">="])
@pytest.mark.parametrize("threshold", [-np.inf, np.inf])
def test_treelites_infinite_thresholds(test, threshold):
    model, rows = treelite_stump(test, threshold), np.zeros((4, 4))
    rows[:, 3] = -np.inf, 0, np.inf, np.nan
    transformer = ShapTransformer(model, background=X[:1]).fit()
    sums = transformer.transform(rows).sum(axis=1) + transformer.expected_value_
    assert_close(sums, pytest.importorskip("treelite").gtil.predict(model, rows))


@pytest.mark.parametrize("test", ["<", "<=", ">", ">=", "=="])
def test_treelite_without_counts_needs_a_background(test):
    treelite, model = pytest.importorskip("treelite"), treelite_stump(test)
    with pytest.raises(ValueError, match="equality" if test == "==" else "Pass a background"):
        TreeExplainer(model)
    if test != "==":
        transformer = ShapTransformer(model, background=X).fit()
        sums = transformer.transform(HOLED).sum(axis=1) + transformer.expected_value_
        assert_close(sums, treelite.gtil.predict(model, HOLED))
        model.get_tree_accessor(0).set_field("cright", np.array([7, -1, -1], np.int32))
        with pytest.raises(ValueError, match="not valid"):
            TreeExplainer(model, X)


def test_an_unsupported_model_is_named_with_its_module_and_not_as_supported():
    with pytest.raises(TypeError, match=r"^other\.basic\.Booster is not a supported") as caught:
        TreeExplainer(type("Booster", (), {"__module__": "other.basic"})())
    assert " Booster" not in str(caught.value)
