"""``tree_limit``, names, and the options that raise or warn."""

import inspect
import pickle
import tomllib
from importlib.metadata import EntryPoint
from pathlib import Path

import numpy as np
import pytest
import sklearn
from face_helpers import ARRAY, LIBRARIES, SCORE, TARGETS, X, assert_same, fitted
from scipy import sparse
from sklearn.base import clone
from sklearn.ensemble import IsolationForest
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from transformer_helpers import assert_close, small_model

from skshap_gpu import ShapTransformer, TreeExplainer

ROWS = X[:6]


@pytest.fixture
def shap():
    return pytest.importorskip("shap")


@pytest.fixture
def model():
    return fitted("lightgbm", "binary")


@pytest.mark.filterwarnings("ignore:LightGBM binary classifier")
@pytest.mark.parametrize("limit", [-1, 3, 7, 1000])
@pytest.mark.parametrize("task", TARGETS)
@pytest.mark.parametrize("library", ["xgboost", "lightgbm"])
def test_tree_limit_as_in_shap(library, task, limit, shap, device):
    model = fitted(library, task)
    ours, theirs = TreeExplainer(model, device=device), shap.TreeExplainer(model)
    # XGBoost refuses a limit past its last tree.
    for own, other in ((limit, limit if limit < 1000 else -1), (None, None)):
        assert_same(
            ours.shap_values(ROWS, tree_limit=own), theirs.shap_values(ROWS, tree_limit=other)
        )
        assert_same(ours.expected_value, theirs.expected_value)
    pairs = ours.shap_interaction_values(ROWS, tree_limit=limit)
    assert_same(pairs.sum(axis=2), ours.shap_values(ROWS, tree_limit=limit))


@pytest.mark.parametrize("data", [None, X[50:70]], ids=["paths", "background"])
@pytest.mark.parametrize("task", ["regression", "multiclass"])
@pytest.mark.parametrize("library", LIBRARIES[:-1])
def test_tree_limit_explains_a_shorter_training_and_keeps_the_model(library, task, data):
    model = fitted(library, task)
    size = {"catboost": "iterations", "histogram": "max_iter"}.get(library, "n_estimators")
    shorter = clone(model).set_params(**{size: 2}).fit(X, TARGETS[task])
    limit = 6 if task == "multiclass" and library in ("xgboost", "histogram", "boosting") else 2
    before = model.predict(X)
    explainer, expected = TreeExplainer(model, data), TreeExplainer(shorter, data)
    assert_same(explainer.shap_values(ROWS, tree_limit=limit), expected.shap_values(ROWS))
    assert_same(explainer.expected_value, expected.expected_value)
    np.testing.assert_array_equal(model.predict(X), before)


def test_tree_limit_in_an_isolation_forest():
    long, short = (IsolationForest(n_estimators=n, random_state=0).fit(X) for n in (5, 2))
    found = TreeExplainer(long).shap_values(ROWS, tree_limit=2)
    assert_same(found, TreeExplainer(short).shap_values(ROWS))


def test_tree_limit_in_a_pipeline():
    long, short = (
        make_pipeline(StandardScaler(), small_model("histogram", max_iter=n)).fit(X, SCORE)
        for n in (5, 2)
    )
    found = TreeExplainer(long).shap_values(ROWS, tree_limit=2)
    assert_same(found, TreeExplainer(short).shap_values(ROWS))


@pytest.mark.parametrize("as_booster", [False, True])
def test_xgboost_stops_at_its_best_round_unless_told_otherwise(as_booster, shap):
    model = small_model("xgboost", n_estimators=30, early_stopping_rounds=3)
    model.fit(X, SCORE, eval_set=[(X, SCORE / 2)], verbose=False)
    best = model.best_iteration
    assert best + 1 < model.get_booster().num_boosted_rounds()
    given = model.get_booster() if as_booster else model
    ours, theirs = TreeExplainer(given), shap.TreeExplainer(given)
    for limit in (None, -1, best + 2):
        assert_same(*(e.shap_values(ROWS, tree_limit=limit) for e in (ours, theirs)))
    assert model.best_iteration == best


def test_tree_limit_keeps_xgboosts_missing_value_and_parallel_trees(shap):
    rows = ARRAY.clip(0)
    model = small_model("xgboost", missing=0, num_parallel_tree=2).fit(rows, SCORE)
    explainer = TreeExplainer(model)
    total = explainer.shap_values(rows, tree_limit=6).sum(axis=1) + explainer.expected_value
    assert_same(total, model.predict(rows, iteration_range=(0, 3)))


def test_bad_tree_limits(model):
    with pytest.raises(ValueError, match="tree_limit must be"):
        TreeExplainer(model).shap_values(ROWS, tree_limit=2.5)
    with pytest.raises(ValueError, match="multiple of 3"):
        TreeExplainer(fitted("histogram", "multiclass")).shap_values(ROWS, tree_limit=2)
    with pytest.raises(ValueError, match="cannot cut a list"):
        TreeExplainer([model, model]).shap_values(ROWS, tree_limit=2)


@pytest.mark.parametrize("name", ["__init__", "__call__", "shap_values", "shap_interaction_values"])
def test_shaps_arguments_are_in_shaps_order(name, shap):
    ours, theirs = (
        list(inspect.signature(getattr(kind, name)).parameters)
        for kind in (TreeExplainer, shap.TreeExplainer)
    )
    assert ours[: len(theirs)] == theirs


def test_feature_names(model, shap):
    named = TreeExplainer(model, feature_names=np.array(list("pqrs")))
    assert named(ARRAY[:6]).feature_names == list("pqrs")
    assert named(ROWS).feature_names == list(X)
    assert TreeExplainer(model, X[:9])(ARRAY[:6]).feature_names == list(X)
    unnamed = small_model("forest").fit(ARRAY, SCORE)
    assert TreeExplainer(unnamed)(ARRAY[:6]).feature_names is None


@pytest.mark.parametrize(
    ("options", "warning"),
    [
        ({"approximate": True}, "exact"),
        ({"feature_perturbation": "interventional"}, "needs a background"),
    ],
)
def test_what_is_not_honoured_warns(model, options, warning):
    with pytest.warns(Warning, match=warning) as caught:
        explainer = TreeExplainer(model, **options)
    assert caught[0].filename == __file__
    assert explainer.feature_perturbation == "tree_path_dependent"
    assert_same(explainer.shap_values(ROWS), TreeExplainer(model).shap_values(ROWS))


def test_approximate_values_are_exact(model):
    with pytest.warns(UserWarning, match="exact"):
        found = TreeExplainer(model).shap_values(ROWS, approximate=True)
    assert_same(found, TreeExplainer(model).shap_values(ROWS))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"model": Ridge()}, TypeError, "not a supported tree model"),
        ({"model": None}, TypeError, "not a supported tree model"),
        ({"model": small_model("forest")}, NotFittedError, "Train it first"),
        ({"model_output": "margin"}, ValueError, "model_output must be one of"),
        ({"model_output": "predict"}, ValueError, "needs a regressor"),
        ({"model_output": "probability"}, ValueError, "Pass its rows as data"),
        ({"model_output": "log_loss"}, ValueError, "Pass its rows as data"),
        ({"feature_perturbation": "independent"}, ValueError, "must be one of"),
        ({"feature_names": ["a"]}, ValueError, "one name for each"),
        ({"feature_names": "abcd"}, TypeError, "list of names"),
        ({"data": 100}, TypeError, "shap.sample"),
        ({"data": X[:0]}, ValueError, "empty"),
        ({"data": ARRAY[:, :3]}, ValueError, "3 features"),
        ({"device": "abacus"}, ValueError, "device"),
        ({"link": "logit"}, ValueError, "cannot follow a link"),
        ({"n_jobs": 0}, ValueError, "n_jobs"),
    ],
)
def test_bad_arguments(model, options, error, message):
    with pytest.raises(error, match=message):
        TreeExplainer(**{"model": model} | options)


def test_bad_maskers_and_summaries(model, shap):
    with pytest.raises(TypeError, match="Independent"):
        TreeExplainer(model, shap.maskers.Partition(ARRAY[:20], clustering=np.zeros((3, 4))))
    summary = shap.kmeans(X, 3)
    summary.weights[0] = np.nan
    with pytest.raises(ValueError, match=r"data\.weights must be finite"):
        TreeExplainer(model, summary)


def test_bad_rows(model):
    with pytest.raises(ValueError, match="another order"):
        TreeExplainer(model).shap_values(ROWS.iloc[:, ::-1])
    with pytest.raises(ValueError, match="3 features"):
        TreeExplainer(model).shap_values(ARRAY[0, :3])


def test_the_loss_needs_labels_and_has_no_interactions(model):
    explainer = TreeExplainer(model, X[:9], "log_loss")
    with pytest.raises(ValueError, match="label"):
        explainer.shap_values(ROWS)
    with pytest.raises(ValueError, match="Interactions of the loss"):
        explainer.shap_interaction_values(ROWS, np.ones(6))


def test_an_expected_value_that_a_script_sets_is_kept(model):
    explainer = TreeExplainer(model)
    explainer.expected_value = 7
    explainer.shap_values(ROWS)
    assert pickle.loads(pickle.dumps(explainer)).expected_value == 7


def test_settings_cannot_change_under_the_values(model):
    explainer = TreeExplainer(model, X[:9])
    for name in ("model", "data", "model_output", "feature_perturbation"):
        with pytest.raises(AttributeError, match="Make a new TreeExplainer"):
            setattr(explainer, name, None)
    with pytest.raises(ValueError, match="read-only"):
        explainer.data[0] = 0


def test_the_entry_point_for_shap():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    ((name, target),) = project["entry-points"]["shap.tree_backends"].items()
    assert name == "skshap_gpu"
    assert EntryPoint(name, target, "shap.tree_backends").load() is TreeExplainer


@pytest.mark.parametrize("are_shares", [False, True])
@pytest.mark.parametrize(
    ("library", "objective"), [("xgboost", "reg:logistic"), ("lightgbm", "cross_entropy")]
)
def test_log_loss_follows_a_regressors_objective(library, objective, are_shares):
    labels = 1 / (1 + np.exp(-SCORE)) if are_shares else (SCORE > 0) * 1.0
    model = small_model(library, objective=objective).fit(X, labels)
    explainer, chance = TreeExplainer(model, X[:20], "log_loss"), model.predict(X)
    found = explainer.shap_values(X, labels).sum(axis=1) + explainer.expected_value(labels)
    assert_close(found, -labels * np.log(chance) - (1 - labels) * np.log(1 - chance))
    values, base = ShapTransformer(model, background=X[:20]).fit().loss_values(X, labels)
    assert_close(values.sum(axis=1) + base, (chance - labels) ** 2)


def test_scikit_learns_setting_for_outputs_changes_nothing():
    rows = sparse.csr_matrix(X.where(X > 0, 0))
    explainer = TreeExplainer(small_model("lightgbm").fit(rows, SCORE))
    with sklearn.config_context(transform_output="pandas"):
        found = explainer.shap_values(rows)
    assert (found != explainer.shap_values(rows)).nnz == 0
