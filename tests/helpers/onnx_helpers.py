"""Hand-built ONNX graphs, and onnxruntime's predictions for any graph."""

import numpy as np
import pandas as pd
import pytest
from brute_force import shapley
from transformer_helpers import assert_close, totals

from skshap_gpu import ShapTransformer

onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime", "1.32")
helper, tensor = onnx.helper, onnx.numpy_helper.from_array

ML = "ai.onnx.ml"
MODES = ["LEQ", "LT", "GTE", "GT", "EQ", "NEQ", "MEMBER"]
TRANSFORMS = ["NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO", "PROBIT"]
SPLITS = [-np.inf, -1, -0.5, 0, 0.1, 1, 1.5, 2, 3, 1e10, np.inf]
MEMBERS = [-1, 0, 1, 2, 3, 7, 30, 31]  # onnxruntime takes only integers in a set


def rows_near_splits(n_rows, seed=0):
    cells = [*SPLITS, *SPLITS[1:-2], 0.1 + 1e-12, 1 + 1e-12, 1.25, 2.5, -0.25, 7, 30.5, 31, np.nan]
    return pd.DataFrame(np.random.default_rng(seed).choice(cells, (n_rows, 4)), columns=[*"abcd"])


def node(operator, inputs, outputs, **attributes):
    is_ml = operator.startswith(("Tree", "Zip", "Label", "Category", "ArrayF", "Scaler"))
    return helper.make_node(
        operator, inputs.split(), outputs.split(), domain=ML if is_ml else "", **attributes
    )


def model_of(nodes, outputs="y", dtype=np.float32, shape=(None, 4), **constants):
    element_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    graph = helper.make_graph(
        nodes,
        "trees",
        [helper.make_tensor_value_info("X", element_type, shape)],
        [helper.make_empty_tensor_value_info(name) for name in outputs.split()],
        [tensor(np.asarray(value), name) for name, value in constants.items()],
    )
    version = 5 if any(each.op_type == "TreeEnsemble" for each in nodes) else 3
    imports = [helper.make_opsetid(ML, version), helper.make_opsetid("", 17)]
    return helper.make_model(graph, opset_imports=imports, ir_version=8)


def older_trees(seed=0, scores=(0,), prefix="target", n_trees=4, low=-1.0, dtype=np.float32):
    """The attributes of random trees with every mode, whose leaves weigh each of ``scores``."""
    rng, nodes, weights = np.random.default_rng(seed), [], []
    for tree in range(n_trees):
        n_splits = rng.integers(0 if tree else 3, 8)
        ids = rng.permutation(2 * n_splits + 1).tolist()
        for place in range(2 * n_splits + 1):
            is_split = place < n_splits
            mode = f"BRANCH_{rng.choice(MODES[:-1])}" if is_split else "LEAF"
            children = ids[2 * place + 1 : 2 * place + 3] if is_split else (0, 0)
            test = int(rng.integers(4)), float(rng.choice(SPLITS)), int(rng.integers(2))
            nodes.append((3 * tree, ids[place], mode, *children, *test))
            for score in () if is_split else scores:
                weight = rng.uniform(low, 1) / n_trees / len(scores)
                weights.append((3 * tree, ids[place], score, weight))
    names = ["treeids", "nodeids", "modes", "truenodeids", "falsenodeids", "featureids", "values"]
    names = [f"nodes_{name}" for name in (*names, "missing_value_tracks_true")]
    names += [f"{prefix}_{name}" for name in ("treeids", "nodeids", "ids", "weights")]
    columns = [*zip(*nodes, strict=True), *zip(*weights, strict=True)]
    attributes = dict(zip(names, map(list, columns), strict=True))
    for name in ("nodes_values", f"{prefix}_weights") if dtype == np.float64 else ():
        attributes[f"{name}_as_tensor"] = tensor(np.array(attributes.pop(name)))
    return attributes


def regressor(given="X", made="y", n_targets=1, trees=None, **changes):
    trees = trees or older_trees(scores=range(min(n_targets, 3)))
    return node("TreeEnsembleRegressor", given, made, n_targets=n_targets, **trees | changes)


def classifier(labels, trees, **changes):
    kind = "classlabels_strings" if isinstance(labels[0], str) else "classlabels_int64s"
    return node("TreeEnsembleClassifier", "X", "label y", **trees | {kind: labels} | changes)


def newer_trees(seed=0, n_targets=1, dtype=np.float32, **changes):
    """A random TreeEnsemble with every mode, whose splits share leaves."""
    rng, n_splits, n_leaves = np.random.default_rng(seed), 21, 20
    modes = rng.integers(len(MODES), size=n_splits)
    sets = [[*rng.choice(MEMBERS, rng.integers(1, 5), False), np.nan] for m in modes if m == 6]
    attributes = {
        "n_targets": n_targets,
        "tree_roots": [0, 7, 14],
        "nodes_modes": tensor(modes.astype(np.uint8)),
        "nodes_featureids": rng.integers(4, size=n_splits).tolist(),
        "nodes_splits": tensor(rng.choice(SPLITS, n_splits).astype(dtype)),
        "nodes_missing_value_tracks_true": rng.integers(2, size=n_splits).tolist(),
        "membership_values": tensor(np.concatenate(sets).astype(dtype)) if sets else None,
        "leaf_targetids": rng.integers(n_targets, size=n_leaves).tolist(),
        "leaf_weights": tensor(rng.normal(size=n_leaves).astype(dtype)),
    }
    place = np.arange(n_splits)
    for step, side in ((1, "true"), (2, "false")):
        is_leaf, leaf = place % 7 > 2, rng.integers(n_leaves, size=n_splits)
        attributes[f"nodes_{side}leafs"] = is_leaf.astype(int).tolist()
        attributes[f"nodes_{side}nodeids"] = np.where(
            is_leaf, leaf, place + place % 7 + step
        ).tolist()
    return node("TreeEnsemble", "X", "y", **attributes | changes)


def predictor(model, output=-1):
    """Returns a function from rows to one of the graph's outputs, as (rows, scores)."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    given = model.graph.input[0]
    dtype = helper.tensor_dtype_to_np_dtype(given.type.tensor_type.elem_type)

    def predict(rows):
        scores = session.run(None, {given.name: np.asarray(rows).astype(dtype)})[output]
        if isinstance(scores, list):  # of a ZipMap
            scores = [list(row.values()) for row in scores]
        return np.reshape(scores, (len(rows), -1))

    return predict


def assert_explains(model, predict, X=None, **options):
    """Compares a few rows' values with brute force, and all rows' totals with the prediction."""
    X = rows_near_splits(200) if X is None else X
    shap = ShapTransformer(model, background=X[:6], link_method="exact", **options).fit(X)
    found = shap.shap_values(X[6:10])
    assert np.abs(found).max() > 0
    assert_close(found, shapley(predict, X[6:10], X[:6]))
    assert_close(totals(shap, X), predict(X))
    return shap
