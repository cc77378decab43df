"""ONNX graphs that are not one tree ensemble, and damaged files."""

import numpy as np
import pytest
from onnx_helpers import (
    model_of,
    newer_trees,
    node,
    older_trees,
    onnx,
    onnxruntime,
    regressor,
    rows_near_splits,
    tensor,
)

from skshap_gpu import ShapTransformer

X = rows_near_splits(5)


def fit(model):
    return ShapTransformer(model, background=X).fit()


@pytest.mark.parametrize(
    ("nodes", "named"),
    [
        ([node("MatMul", "X c", "y")], "MatMul"),
        ([node("Identity", "X", "y")], "Identity but no trees"),
        ([node("Scaler", "X", "z", scale=[2.0]), regressor("z")], "Scaler"),
        ([node("Mul", "X c", "z"), regressor("z")], "Mul before"),
        ([node("Cast", "X", "z", to=onnx.TensorProto.INT64), regressor("z")], "Cast before"),
        ([node("Reshape", "X pairs", "z"), regressor("z")], "Reshape before"),
        ([regressor(made="z"), node("Relu", "z", "y")], "Relu"),
        ([regressor(made="z"), node("Cast", "z", "y", to=onnx.TensorProto.INT64)], "Cast after"),
        ([regressor(made="z"), node("Div", "c z", "y")], "Div after"),
        ([regressor(made="z"), node("Add", "z X", "y")], "Add after"),
        ([regressor(made="z"), node("Softmax", "z", "y", axis=0)], "Softmax after"),
        ([regressor(made="z"), regressor("z")], "TreeEnsembleRegressor 2 times"),
        ([regressor(made="z"), onnx.helper.make_node("Exp", "z", "y", domain="my")], "my.Exp"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_another_graph_is_refused_by_its_operator(nodes, named):
    with pytest.raises(ValueError, match=f"has the operator {named}"):
        fit(model_of(nodes, c=np.float32(2), pairs=[-1, 2]))


def test_half_precision_and_a_session():
    with pytest.raises(ValueError, match="takes rows of FLOAT16"):
        fit(model_of([regressor()], dtype=np.float16))
    with pytest.raises(TypeError, match=r"Pass the path of the \.onnx file"):
        fit(onnxruntime.InferenceSession(model_of([regressor()]).SerializeToString()))


def changed(name, value, place=0):
    trees = older_trees()
    trees[name][place] = value
    return model_of([regressor(trees=trees)])


def ladder(n_splits, both_sides):
    """Splits that each lead to the next one, and perhaps by both of their sides."""
    following, is_last = [*range(1, n_splits), 0], [0] * (n_splits - 1) + [1]
    trees = newer_trees(
        tree_roots=[0],
        nodes_modes=tensor(np.zeros(n_splits, np.uint8)),
        nodes_featureids=[0] * n_splits,
        nodes_splits=tensor(np.zeros(n_splits, np.float32)),
        nodes_missing_value_tracks_true=None,
        membership_values=None,
        nodes_truenodeids=following,
        nodes_trueleafs=is_last,
        nodes_falsenodeids=following if both_sides else [0] * n_splits,
        nodes_falseleafs=is_last if both_sides else [1] * n_splits,
    )
    return model_of([trees])


IDS = older_trees()["nodes_nodeids"]
DAMAGED = {
    "start with its root": lambda: changed("nodes_truenodeids", IDS[0], 1),
    "have no cycle": lambda: changed("nodes_truenodeids", IDS[1], 1),
    "trees that have no cycle": lambda: model_of([newer_trees(nodes_trueleafs=[0] * 21)]),
    "nodes are in a cycle": lambda: model_of([regressor("z"), node("Identity", "y", "z")]),
    "nodes that exist": lambda: changed("nodes_falsenodeids", 99),
    "ids of nodes that exist": lambda: changed("target_nodeids", 99),
    "the ids of nodes": lambda: model_of([newer_trees(nodes_truenodeids=[-1] * 21)]),
    "ids of a usual size": lambda: changed("nodes_nodeids", 2**62),
    "listed once": lambda: changed("nodes_nodeids", IDS[1]),
    "roots that exist": lambda: model_of([newer_trees(tree_roots=[21])]),
    "columns that exist": lambda: changed("nodes_featureids", 4),
    "splits on columns": lambda: changed("nodes_featureids", -1),
    "outputs that exist": lambda: changed("target_ids", 1),
    "finite weights": lambda: changed("target_weights", np.nan),
    "BRANCH_ODD": lambda: changed("nodes_modes", "BRANCH_ODD"),
    "entries of nodes_values": lambda: model_of([regressor(nodes_values=[0.0])]),
    "set of values": lambda: model_of([newer_trees(membership_values=tensor(np.full(9, np.nan)))]),
    "a base value for each": lambda: model_of([regressor(base_values=[1.0, 2.0])]),
    "post_transform to be": lambda: model_of([regressor(post_transform="ODD")]),
    "a tensor named 'z'": lambda: model_of([regressor("z")]),
    "usual number of targets": lambda: model_of([regressor(n_targets=2**40)]),
    "so many outputs": lambda: model_of([regressor(n_targets=2**21)]),
    "at most [0-9,]+ columns": lambda: model_of([regressor()], shape=(None, 2**40)),
    "shares so many nodes": lambda: ladder(64, both_sides=True),
    "splits deep": lambda: ladder(30_000, both_sides=False),
}


@pytest.mark.parametrize("cause", DAMAGED)
def test_damage_is_named(cause):
    with pytest.raises(ValueError, match=cause):
        fit(DAMAGED[cause]())


def test_a_tensor_that_claims_to_be_huge():
    huge = tensor(np.zeros(21, np.float32))
    huge.dims[0] = 2**50
    with pytest.raises(ValueError, match="Cannot read this ONNX model"):
        fit(model_of([newer_trees(nodes_splits=huge)]))


@pytest.mark.parametrize("name", ["leaf_weights", "nodes_hitrates", "constant"])
def test_external_data_is_not_read(name, tmp_path, monkeypatch):
    outside = tensor(np.ones({"leaf_weights": 20, "nodes_hitrates": 21}.get(name, 1), "f4"), "c")
    (tmp_path / "other.bin").write_bytes(outside.raw_data)
    onnx.external_data_helper.set_external_data(outside, "other.bin")
    outside.ClearField("raw_data")
    if name == "constant":
        model = model_of([newer_trees(), node("Mul", "y c", "z")], "z")
        model.graph.initializer.append(outside)
    else:
        model = model_of([newer_trees(**{name: outside})])
    (path := tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=r"external data.*pass onnx\.load\(path\)"):
        fit(path)
    assert fit(onnx.load(path)).n_features_in_ == 4


@pytest.mark.parametrize("make", [regressor, newer_trees])
def test_cut_and_garbled_files(make, tmp_path):
    whole, path = model_of([make()]).SerializeToString(), tmp_path / "model.onnx"
    for size in range(0, len(whole), 37):
        path.write_bytes(whole[:size])
        with pytest.raises(ValueError, match=r"model\.onnx' is damaged"):
            fit(path)
    rng, n_refused = np.random.default_rng(0), 0
    for _ in range(40):
        garbled = np.frombuffer(whole, np.uint8).copy()
        garbled[rng.integers(len(whole))] = rng.integers(256)
        path.write_bytes(garbled.tobytes())
        try:
            fit(path)
        except ValueError:
            n_refused += 1
    assert n_refused > 12
