"""Hand-built ONNX graphs, against onnxruntime and brute force."""

import pickle
from dataclasses import replace
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from onnx_helpers import (
    TRANSFORMS,
    assert_explains,
    classifier,
    model_of,
    newer_trees,
    node,
    older_trees,
    onnx,
    predictor,
    regressor,
    rows_near_splits,
)
from scipy import sparse
from sklearn.base import clone
from transformer_helpers import NO_WARNINGS, assert_close, run_without, totals

from skshap_gpu import ShapTransformer, TreeEffects, TreeExplainer
from skshap_gpu._forest._links import Link, LinkKind
from skshap_gpu._models._readers import _onnx
from skshap_gpu._models._verify import check_reading

X = rows_near_splits(200)
pytestmark = NO_WARNINGS


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("seed", range(6))
def test_random_regressors(seed, dtype, device):
    n_targets, aggregate = 1 + seed % 3, ["SUM", "AVERAGE"][seed % 2]
    trees = older_trees(seed, range(n_targets), dtype=dtype)
    base = [0.5, -2.0, 3.0][:n_targets]
    trees = regressor("X", "y", n_targets, trees, aggregate_function=aggregate, base_values=base)
    model = model_of([trees], dtype=dtype)
    assert_explains(model, predictor(model), device=device)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("seed", range(6))
def test_random_trees_of_the_newer_operator(seed, dtype):
    trees = newer_trees(seed, 1 + seed % 3, dtype, aggregate_function=seed % 2)
    model = model_of([trees], dtype=dtype)
    assert_explains(model, predictor(model))


@pytest.mark.parametrize("n_targets", [1, 3])
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_a_regressors_transform(transform, n_targets):
    for make, stated in ((regressor, transform), (newer_trees, TRANSFORMS.index(transform))):
        model = model_of([make(n_targets=n_targets, post_transform=stated)])
        assert_explains(model, predictor(model_of([make(n_targets=n_targets)])))
        if transform == "PROBIT" or (transform, n_targets) == ("SOFTMAX_ZERO", 3):
            with pytest.raises(ValueError, match=f'cannot follow.*"{transform}"'):
                ShapTransformer(model, background=X, model_output="response").fit()
        else:
            assert_explains(model, predictor(model), model_output="response")


@pytest.mark.parametrize("aggregate", ["MIN", "MAX"])
def test_an_extreme_is_a_sum_only_for_one_tree(aggregate):
    model = model_of([regressor(trees=older_trees(n_trees=1), aggregate_function=aggregate)])
    assert_explains(model, predictor(model))
    with pytest.raises(ValueError, match=f"takes the {aggregate} of its trees"):
        ShapTransformer(model_of([regressor(aggregate_function=aggregate)]), background=X).fit()


@pytest.mark.parametrize("base", [None, [0.1], [0.1, 0.3]])
@pytest.mark.parametrize("weighted", [(0,), (1,), (0, 1)])
@pytest.mark.parametrize("transform", TRANSFORMS[:3])
@pytest.mark.parametrize("low", [-1, 0])
def test_the_second_of_two_classes(low, transform, weighted, base):
    trees = older_trees(1, weighted, "class", low=low)
    trees = classifier(["no", "yes"], trees, post_transform=transform, base_values=base)
    model = model_of([trees], "label y")
    if base and len(base) > len(weighted):
        with pytest.raises(ValueError, match="two base values but weights for one class"):
            ShapTransformer(model, background=X).fit()
        return
    has_link = transform == "LOGISTIC" or (transform == "SOFTMAX" and weighted != (0,))
    predict, units = predictor(model), "probability" if has_link else "raw"
    shap = assert_explains(model, lambda rows: predict(rows)[:, 1], model_output=units)
    assert shap.classes_.tolist() == ["no", "yes"]


def test_a_second_class_that_some_rows_never_score():
    trees = older_trees(1, (0,), "class")
    trees["class_ids"][0] = 1
    with pytest.raises(ValueError, match="second class in only some leaves"):
        ShapTransformer(model_of([classifier([0, 1], trees)]), background=X).fit()


@pytest.mark.parametrize("transform", TRANSFORMS[:3])
def test_several_classes_behind_a_zipmap(transform):
    trees = older_trees(2, range(3), "class", low=0)
    nodes = [
        classifier([7, 8, 9], trees, post_transform=transform, base_values=[0.0, 0.01, 0.02]),
        node("Cast", "label", "cast", to=onnx.TensorProto.INT64),
        node("ZipMap", "y", "map", classlabels_int64s=[7, 8, 9]),
    ]
    model = model_of(nodes, "cast map")
    shap = assert_explains(model, predictor(model), model_output="probability")
    assert shap.get_feature_names_out()[0].count("7") == 1


@pytest.mark.parametrize(
    "class_map",
    [
        node("Gather", "names best", "label"),
        node("ArrayFeatureExtractor", "names best", "label"),
        node("LabelEncoder", "best", "label", keys_int64s=[2, 0, 1], values_strings=[*"zxy"]),
        node("CategoryMapper", "best", "label", cats_int64s=[2, 0, 1], cats_strings=[*"zxy"]),
    ],
    ids=lambda each: each.op_type,
)
def test_class_maps_name_the_classes(class_map):
    nodes = [regressor(n_targets=3), node("Softmax", "y", "p"), node("ArgMax", "p", "best", axis=1)]
    model = model_of([*nodes, class_map], "label p", names=np.array([*"xyz"], object))
    shap = assert_explains(model, predictor(model), model_output="probability")
    chosen = shap.classes_[totals(shap, X).argmax(axis=1)]
    assert chosen.tolist() == predictor(model, 0)(X).ravel().tolist()


def test_casts_reshapes_and_arithmetic():
    nodes = [
        node("Cast", "X", "narrow", to=onnx.TensorProto.FLOAT),
        node("Identity", "narrow", "same"),
        node("Reshape", "same table", "rows"),
        regressor("rows", "sum"),
        node("Reshape", "sum flat", "column"),
        node("Div", "column two", "half"),
        node("Sub", "two half", "raw"),
        node("Exp", "raw", "rate"),
        node("Mul", "two rate", "doubled"),
        node("Add", "doubled two", "y"),
    ]
    constants = {"table": [-1, 4], "flat": [-1], "two": np.float32(2)}
    for count, output in ((7, "raw"), (9, "doubled"), (10, "y")):
        model = model_of(nodes[:count][::-1], output, np.float64, **constants)
        assert_explains(model, predictor(model), model_output="response")
    # The factor is the intercept of a model with a log link.
    model = model_of(nodes[:9], "doubled", np.float64, **constants)
    assert_explains(model, lambda rows: np.log(predictor(model)(rows)))


def test_a_chain_of_equality_tests_is_one_split():
    # Twelve sets of eight, one below the other. Unfolded test by test, they would have 8^12 paths.
    place = np.arange(96)
    trees = {
        "nodes_treeids": [0] * 109,
        "nodes_nodeids": list(range(109)),
        "nodes_modes": ["BRANCH_EQ"] * 96 + ["LEAF"] * 13,
        "nodes_featureids": [*(place // 8 % 4).tolist(), *[0] * 13],
        "nodes_values": [*(place % 8 + place // 32.0).tolist(), *[0.0] * 13],
        "nodes_truenodeids": [*(place // 8 * 8 + 8).tolist(), *[0] * 13],
        "nodes_falsenodeids": [*np.where(place % 8 < 7, place + 1, 97 + place // 8), *[0] * 13],
        "target_treeids": [0] * 13,
        "target_nodeids": list(range(96, 109)),
        "target_ids": [0] * 13,
        "target_weights": np.arange(13.0).tolist(),
    }
    model = model_of([regressor(trees=trees)])
    rows = pd.DataFrame(np.random.default_rng(0).integers(9, size=(99, 4)), columns=[*"abcd"])
    shap = assert_explains(model, predictor(model), rows)
    assert len(shap._explainer.ensemble.members[0].forest.left) == 25


@pytest.mark.parametrize("shape", [None, (None, None), ("rows", "columns"), (1, 4)])
def test_any_stated_shape(shape):
    model = model_of([regressor()], shape=shape)
    assert_explains(model, predictor(model_of([regressor()])))
    assert_close(TreeExplainer(model, X[:9]).model.predict(X), totals(fitted(model), X))


def fitted(model, rows=X):
    return ShapTransformer(model, background=rows[:20]).fit(rows)


def test_every_kind_of_table():
    model, rows = model_of([regressor()]), X.clip(-9, 9).fillna(0).round()
    before = rows.copy()
    tables = [rows, rows.astype("Int64"), rows.to_numpy(int), rows.to_numpy(np.float32)]
    tables += [sparse.csr_array(rows), rows.to_numpy().tolist(), rows.to_dict("records")]
    for table in tables:
        shap = fitted(model, table)
        assert_close(
            shap.shap_values(table).sum(axis=1) + shap.expected_value_, predictor(model)(rows)
        )
    pd.testing.assert_frame_equal(rows, before)
    with pytest.raises(ValueError, match="categorical dtype, but the model has no labels"):
        fitted(model, rows.astype("category"))
    with pytest.raises(ValueError, match="X has 3 features, but the model is expecting 4"):
        fitted(model, rows.iloc[:, 1:])


@pytest.mark.parametrize("as_path", [str, lambda path: path], ids=["str", "Path"])
def test_a_file_through_every_face_and_pickles(as_path, tmp_path):
    model, rows = model_of([regressor()]), X.clip(-9, 9)
    onnx.save(model, path := tmp_path / "model.onnx")
    predict, given = predictor(model), as_path(path)
    with pytest.raises(ValueError, match=r"Pass a background.*ONNX"):
        ShapTransformer(given).fit(rows)
    faces = clone(fitted(given)).fit(X), TreeExplainer(given, X[:20]), TreeEffects(given, rows)
    path.unlink()
    shap, explainer, effects = pickle.loads(pickle.dumps(faces))
    assert_close(totals(shap, X), predict(X))
    assert_close(explainer.shap_values(X), shap.shap_values(X))
    for name in rows:
        curve = effects.partial_dependence(name)
        expected = [predict(rows.assign(**{name: x})).mean() for x in curve["grid_values"][0]]
        assert_close(curve["average"], expected)


def test_a_list_of_models_and_a_loss():
    trees = (older_trees(seed, (0,), "class") for seed in (0, 1))
    models = [model_of([classifier([3, 5], t, post_transform="LOGISTIC")]) for t in trees]
    log_odds = [np.diff(np.log(predictor(model)(X))) for model in models]
    assert_close(totals(fitted(models), X), np.mean(log_odds, axis=0))
    losses = TreeExplainer(models[0], X[:9], model_output="log_loss").model.predict(X, [5] * 200)
    assert_close(losses, -np.log(predictor(models[0])(X)[:, 1]))


@pytest.mark.parametrize("make", [regressor, newer_trees])
def test_a_misreading_is_caught_by_onnxruntime(make):
    model = model_of([make(), node("Exp", "y", "rate")], "rate")
    member = fitted(model)._explainer.ensemble.members[0]
    forest = member.forest
    for change in ({"missing_left": ~forest.missing_left}, {"link": Link(LinkKind.SOFTPLUS)}):
        with pytest.raises(ValueError, match="ONNX model do not reproduce its predictions"):
            check_reading(model, replace(member, forest=replace(forest, **change)))


@pytest.mark.slow
def test_onnxruntime_is_not_needed(tmp_path):
    onnx.save(model := model_of([regressor()]), path := tmp_path / "model.onnx")
    code = (
        "from skshap_gpu import ShapTransformer as T;"
        f"print(*T({str(path)!r}, background=[[0, 1, 2, 3]]).fit().expected_value_)"
    )
    assert_close(float(run_without(("onnxruntime",), code)), predictor(model)([[0, 1, 2, 3]]))


@pytest.mark.parametrize("width", [4, None])
def test_one_read_traces_the_graph_and_unfolds_the_trees_once(width):
    model = model_of([regressor()], shape=(None, width))
    with (
        mock.patch.object(_onnx, "trace", wraps=_onnx.trace) as trace,
        mock.patch.object(_onnx, "unfold", wraps=_onnx.unfold) as unfold,
    ):
        ShapTransformer(model, background=X).fit(X)
    assert (trace.call_count, unfold.call_count) == (1, 1)
