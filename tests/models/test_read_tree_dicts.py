"""shap's dict of trees, against the scikit-learn model that it is written from."""

import pickle

import numpy as np
import pytest
from sklearn.ensemble import GradientBoostingClassifier

from skshap_gpu import ShapTransformer, TreeExplainer

X = np.random.default_rng(0).normal(size=(100, 4)) * [1, 1, 1, 0]
MODEL = GradientBoostingClassifier(n_estimators=3, init="zero").fit(X, X[:, 0] > X[:, 1] * X[:, 2])
STUMP = {
    "children_left": [1, -1, -1],
    "children_right": [2, -1, -1],
    "children_default": [2, -1, -1],
    "features": [1, -2, -2],
    "thresholds": [0.5, 0, 0],
    "values": [[0.0], [-1], [3]],
    "node_sample_weight": [4, 3, 1],
}


def written(model):
    trees = [
        {
            "children_left": tree.children_left,
            "children_right": tree.children_right,
            "children_default": tree.children_left,
            "feature": tree.feature,
            "threshold": tree.threshold,
            "value": tree.value[:, 0] * model.learning_rate,
            "node_sample_weight": tree.weighted_n_node_samples,
        }
        for tree in (each.tree_ for each in model.estimators_[:, 0])
    ]
    return {"trees": trees, "input_dtype": np.float32, "tree_output": "log_odds"}


@pytest.mark.parametrize("units", ["raw", "probability"])
def test_it_gives_the_values_of_its_source(units):
    background = None if units == "raw" else X[:10]
    expected = TreeExplainer(MODEL, background, units)
    explainer = TreeExplainer(written(MODEL), background, units)
    np.testing.assert_allclose(explainer.expected_value, expected.expected_value, atol=1e-9)
    for limit in (2, None, 1):
        values = explainer.shap_values(X, tree_limit=limit)
        np.testing.assert_allclose(values, expected.shap_values(X, tree_limit=limit), atol=1e-6)
        explainer = pickle.loads(pickle.dumps(explainer))
    options = {"background": background, "model_output": units, "link_method": "rescale"}
    transformer = ShapTransformer(written(MODEL), **options)
    np.testing.assert_allclose(transformer.fit_transform(X), expected.shap_values(X), atol=1e-6)


def test_a_table_has_any_width_that_holds_its_features():
    explainer = TreeExplainer({"trees": [STUMP], "base_offset": 2}, feature_names=list("abc"))
    assert explainer.expected_value == 2
    assert explainer.shap_values([[0, 0.5, 0], [0, np.nan, 0]]).tolist() == [[0, -1, 0], [0, 3, 0]]
    assert explainer.shap_values([0, 1]).tolist() == [0, 3]
    with pytest.raises(ValueError, match="X has 1 features, but the model is expecting 2"):
        explainer.shap_values([[0]])


def test_it_learns_no_names_from_a_call():
    frame = pytest.importorskip("pandas").DataFrame
    explainer = TreeExplainer({"trees": [STUMP]})
    for names in ("abc", "xyz"):
        assert explainer.shap_values(frame([[1, 1, 1]], columns=list(names)))[0, 1] == 3


def test_without_weights_it_needs_a_background():
    model = {"trees": [STUMP | {"node_sample_weight": None}]}
    with pytest.raises(ValueError, match="Pass a background"):
        TreeExplainer(model)
    assert TreeExplainer(model, [[0, 0, 0]]).shap_values([1, 1, 1]).tolist() == [0, 4, 0]


@pytest.mark.parametrize(
    "change",
    [
        {"children_left": [0, -1, -1]},
        {"children_left": [2, -1, -1]},
        {"children_left": [3, -1, -1]},
        {"children_left": [-5, -1, -1]},
        {"children_left": [1.5, -1, -1]},
        {"children_left": [2**32 + 1, -1, -1]},
        {"children_left": 1},
        {"children_right": [2, 0, -1]},
        {"children_default": [0, -1, -1]},
        {"features": [-1, -2, -2]},
        {"features": None},
        {"thresholds": [np.nan, 0, 0]},
        {"thresholds": [0.5]},
        {"thresholds": ["0.5", "0", "0"]},
        {"values": [[0], [np.inf], [1]]},
        {"values": [[0], [1, 2], [1]]},
        {"values": [[0, 0], [1, 2], [1, 1]]},
        {"node_sample_weight": [4, -1, 5]},
        {"node_sample_weight": [4, np.nan, 1]},
    ],
    ids=str,
)
def test_a_damaged_tree_is_refused(change):
    with pytest.raises(ValueError, match="not valid"):
        TreeExplainer({"trees": [STUMP | change, STUMP]})


@pytest.mark.parametrize(
    "change",
    [
        {"trees": []},
        {"trees": STUMP},
        {"trees": [None]},
        {"base_offset": [1, 2]},
        {"base_offset": np.nan},
        {"input_dtype": np.int32},
    ],
    ids=str,
)
def test_a_damaged_model_is_refused(change):
    with pytest.raises(ValueError, match="not valid"):
        ShapTransformer({"trees": [STUMP]} | change).fit(X)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"trees": [STUMP], "base_ofset": 2}, "'base_ofset'. Rename it to 'base_offset'"),
        ({"trees": [STUMP], "intercept": 2}, "'intercept'. Remove it"),
        ({"trees": [STUMP, STUMP | {"weight": 2}]}, "tree 1 has the unknown key 'weight'"),
        ({"trees": [STUMP | {"value": [0, 1, 2]}]}, "unknown key 'value'"),
    ],
)
def test_an_unknown_key_is_refused(model, message):
    with pytest.raises(ValueError, match=message):
        TreeExplainer(model)


def changed(change):
    model = written(MODEL)
    return model | {"trees": [tree | change(tree) for tree in model["trees"]]}


def weights_at_leaves(tree):
    return {"node_sample_weight": tree["node_sample_weight"] * (tree["children_left"] < 0)}


def leaves_marked_otherwise(tree):
    sides = ("children_left", "children_right", "children_default")
    return {side: np.where(tree[side] < 0, -2, tree[side]) for side in sides}


def children_first(tree):
    """The root has to stay in front."""
    order = np.r_[0, len(tree["feature"]) - 1 : 0 : -1]
    tree = {key: cells[order] for key, cells in (tree | weights_at_leaves(tree)).items()}
    sides = (key for key in tree if key.startswith("children"))
    return tree | {side: np.where(tree[side] < 0, -1, order[tree[side]]) for side in sides}


@pytest.mark.parametrize("change", [weights_at_leaves, leaves_marked_otherwise, children_first])
def test_other_ways_to_write_the_same_trees(change):
    explainer, expected = TreeExplainer(changed(change)), TreeExplainer(MODEL)
    np.testing.assert_allclose(explainer.expected_value, MODEL.decision_function(X).mean())
    np.testing.assert_allclose(explainer.shap_values(X), expected.shap_values(X), atol=1e-6)


def test_weights_that_contradict_each_other_need_a_background():
    model = changed(lambda tree: {"node_sample_weight": np.ones(len(tree["feature"]))})
    with pytest.raises(ValueError, match=r"Pass a background.*the sum of its children's"):
        TreeExplainer(model)
    found = TreeExplainer(model, X, feature_perturbation="tree_path_dependent").shap_values(X)
    np.testing.assert_allclose(found, TreeExplainer(MODEL).shap_values(X), atol=1e-6)


@pytest.mark.parametrize("units", [None, "raw_value", "log_odds"])
@pytest.mark.parametrize("objective", ["squared_error", "binary_crossentropy"])
def test_the_loss_is_the_objectives(objective, units):
    model = {"trees": [STUMP], "objective": objective, "tree_output": units}
    raw, y = np.where(X[:, 1] > 0.5, 3, -1), (X[:, 0] > 0) * 1
    loss = (raw - y) ** 2 if objective == "squared_error" else np.logaddexp(0, raw) - y * raw
    explainer = TreeExplainer(model, X[:9], "log_loss")
    found = explainer.shap_values(X, y).sum(axis=1) + explainer.expected_value(y)
    np.testing.assert_allclose(found, loss, atol=1e-5)
    values, base = ShapTransformer(model, background=X[:9]).fit(X).loss_values(X, y)
    np.testing.assert_allclose(values.sum(axis=1) + base, loss, atol=1e-5)


def test_probabilities_follow_tree_output_whatever_the_loss():
    model = written(MODEL) | {"objective": "squared_error"}
    found, expected = (TreeExplainer(each, X[:9], "probability") for each in (model, MODEL))
    np.testing.assert_allclose(found.shap_values(X), expected.shap_values(X), atol=1e-6)


def test_another_objective_has_raw_values_and_no_loss():
    model = {"trees": [STUMP], "objective": "absolute_error"}
    assert TreeExplainer(model).shap_values([0, 1]).tolist() == [0, 3]
    with pytest.raises(ValueError, match="got 'absolute_error'"):
        TreeExplainer(model, X[:9], "log_loss")
    with pytest.raises(ValueError, match="that of absolute_error"):
        ShapTransformer(model, background=X[:9]).fit(X).loss_values(X, X[:, 0])


def test_an_edit_is_noticed():
    explainer = TreeExplainer(model := written(MODEL))
    explainer.shap_values(X)
    model["trees"][1]["value"] *= 2
    with pytest.raises(ValueError, match="has been trained or changed"):
        explainer.shap_values(X)
