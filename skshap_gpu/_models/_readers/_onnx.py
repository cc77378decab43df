"""ONNX models whose graph is one tree ensemble.

Where ONNX's specification is silent or onnxruntime departs from it, this reader follows
onnxruntime, since that is what serves the model's predictions.
"""

from __future__ import annotations

import importlib.util
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from skshap_gpu._common import Floats, Indices
from skshap_gpu._forest._links import (
    EXP,
    EXPIT,
    IDENTITY,
    PROBABILITY,
    SOFTMAX,
    Affine,
    Link,
    LinkKind,
    Stages,
)
from skshap_gpu._forest._rules import InputRules
from skshap_gpu._forest._trees import LEAF
from skshap_gpu._models._ensemble import Member
from skshap_gpu._models._readers._library import (
    LabelSource,
    Library,
    RefusedModelError,
    major_and_minor,
    parsing,
    require,
)
from skshap_gpu._models._readers._nodes import build_forest
from skshap_gpu._models._readers._onnx_graph import (
    CLASSIFIER,
    DOUBLE,
    FLOAT,
    ML_DOMAIN,
    Graph,
    attribute,
    first_attribute,
    trace,
)
from skshap_gpu._models._readers._onnx_trees import (
    Unfolded,
    as_nodes,
    check_growth,
    stored_trees,
    unfold,
)

# TreeEnsemble gives these by their positions, and the older operators by their names. The order is
# onnxruntime's: the specification has SOFTMAX before LOGISTIC.
_AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")
_TRANSFORMS = ("NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO", "PROBIT")
_STAGES: dict[str, Stages] = {"NONE": (), "SOFTMAX": SOFTMAX, "LOGISTIC": (EXPIT,)}
# Older releases differ on sets and on two classes, and may take for ever to load nested sets.
_OLDEST_RUNTIME = (1, 32)
_SHARE_ROUNDING = 1e-3  # of the sum of many probabilities, each rounded to float32


class _Parsed:
    """What one read of a model works out once. The model may be edited between reads."""

    def __init__(self, model: Any) -> None:
        with parsing("ONNX"):
            self.graph = trace(model)

    @cached_property
    def trees(self) -> Unfolded:
        with parsing("ONNX"):
            return unfold(stored_trees(self.graph))

    @property
    def width(self) -> int:
        """The stated number of columns, or else the least that the splits need."""
        if self.graph.rows.width:
            return self.graph.rows.width
        splits = self.trees.source[self.trees.if_true != LEAF]
        return 1 + int(self.trees.stored.feature[splits].max(initial=0))


@dataclass(frozen=True)
class _Outputs:
    """How the sums of the leaves become the raw output, and then the graph's own output."""

    # For two classes, the one raw output is the sum of their weights, each times a factor here.
    of_weights: tuple[float, float] | None
    # The same for the two scores that onnxruntime gives without a post_transform.
    of_scores: tuple[float, float] | None
    base: Floats
    # Arithmetic that the graph does before its link, and that belongs to the raw output.
    rescaling: Affine
    link: Link


def _choice(node: Any, name: str, choices: tuple[str, ...], default: str) -> str:
    stated = attribute(node, name, default)
    chosen = dict(enumerate(choices)).get(stated, stated)
    require(chosen in choices, f"{name} to be one of {', '.join(choices)}")
    return chosen


def _outputs(graph: Graph) -> _Outputs:
    node, n_scores = graph.trees, graph.n_scores
    transform = _choice(node, "post_transform", _TRANSFORMS, "NONE")
    base = first_attribute(node, "base_values", "base_values_as_tensor").astype(np.float64)
    of_weights = of_scores = None
    if node.op_type == CLASSIFIER:
        require(n_scores > 1, "at least two classes")
    if node.op_type == CLASSIFIER and n_scores == 2:
        of_weights, of_scores, base, transform = _two_classes(node, base, transform)
    else:
        require(len(base) in (0, n_scores), "a base value for each output")
        base = base if len(base) else np.zeros(n_scores)
        if n_scores == 1 and transform != "PROBIT":  # onnxruntime applies no other to one target
            transform = "NONE"
    if transform not in _STAGES:
        return _Outputs(of_weights, of_scores, base, Affine(1.0), Link.other(transform))
    rescaling, stages = _split_off_arithmetic(_STAGES[transform] + graph.scores.stages)
    return _Outputs(of_weights, of_scores, base, rescaling, _link(stages, graph, len(base)))


def _two_classes(
    node: Any, base: Floats, transform: str
) -> tuple[tuple[float, float], tuple[float, float], Floats, str]:
    """Returns the first three fields of ``_Outputs``, and the transform of that one raw output.

    The output is that of the second class. What onnxruntime makes it of depends on which classes
    have weights, and on the number of base values.
    """
    require(len(base) <= 2, "at most a base value for each class")
    weighted, is_softmax = set(np.unique(attribute(node, "class_ids"))), transform == "SOFTMAX"
    first_base = base[:1] if len(base) else np.zeros(1)
    if len(base) == 2 and weighted != {0, 1}:
        raise RefusedModelError(
            "This ONNX classifier has two base values but weights for one class, and onnxruntime "
            "then gives scores that are not those of its two classes. Convert it again with a "
            "newer converter, or pass the model that it was converted from."
        )
    if weighted == {0}:
        # The weights are filed under the first class, but score the second. No softmax is applied.
        return (1, 0), (0, 1), first_base, "NONE" if "SOFTMAX" in transform else transform
    if len(base) == 2:
        # The second class's weights are ignored, and the two scores are opposite.
        factor = 2 if is_softmax else 1
        of_weights, base = (factor, 0), factor * base[1:]
    else:
        # One base value goes to the first class, and only if that class has weights.
        of_weights = (-1, 1) if is_softmax else (0, 1)
        base = of_weights[0] * first_base * (0 in weighted)
    # A softmax of two scores is the logistic function of their difference.
    of_scores = (-1, 1) if is_softmax else (0, 1)
    return of_weights, of_scores, base, "LOGISTIC" if is_softmax else transform


def _split_off_arithmetic(stages: Stages) -> tuple[Affine, Stages]:
    """Returns the arithmetic that can be moved into the leaves, and the stages that remain."""
    scale, shift, rest = 1.0, 0.0, list(stages)
    while rest and isinstance(first := rest[0], Affine):
        scale, shift, rest = first.scale * scale, first.scale * shift + first.shift, rest[1:]
    match rest:
        # XGBoost's intercept under a log link is converted to a factor after the Exp.
        case [curve, Affine(scale=factor, shift=0)] if curve == EXP and factor > 0:
            return Affine(scale, shift + math.log(factor)), (EXP,)
    return Affine(scale, shift), tuple(rest)


def _link(stages: Stages, graph: Graph, n_outputs: int) -> Link:
    if stages == (EXPIT,) and n_outputs > 1:
        by_class = graph.classes is not None
        return Link(LinkKind.LOGISTIC_PER_CLASS if by_class else LinkKind.LOGISTIC_PER_TARGET)
    kinds = (LinkKind.IDENTITY, LinkKind.LOGISTIC, LinkKind.SOFTMAX, LinkKind.LOG)
    known = (link for link in map(Link, kinds) if link.stages == stages)
    return next(known, Link.other("the operators after its trees", stages))


# ---- The leaves ----


def _leaves(graph: Graph, trees: Unfolded, outputs: _Outputs) -> tuple[Floats, Indices]:
    """Returns the nodes' values, and the first output that each tree feeds."""
    stored, n_trees = trees.stored, len(trees.stored.roots)
    aggregate = _choice(graph.trees, "aggregate_function", _AGGREGATES, "SUM")
    cells = stored.weight, (stored.weight_node, stored.weight_score)
    by_node = sparse.csr_array(cells, shape=(len(stored.mode), graph.n_scores))
    check_growth(int(np.diff(by_node.indptr)[trees.source].sum()), stored, "shares so many nodes")
    weights = by_node[trees.source].tocoo()
    node, score = weights.row, weights.col.astype(np.int64)
    weight = weights.data * outputs.rescaling.scale / (n_trees if aggregate == "AVERAGE" else 1)
    tree, fed = np.divmod(np.unique(trees.tree[node] * graph.n_scores + score), graph.n_scores)
    if aggregate in ("MIN", "MAX") and len(np.unique(fed)) < len(fed):
        raise RefusedModelError(
            f"This ONNX model takes the {aggregate} of its trees, and only a sum of trees has "
            "exact tree SHAP values. Explain a model whose aggregate_function is SUM or AVERAGE."
        )
    tree_output = np.zeros(n_trees, np.int64)
    if outputs.of_weights is not None:
        _check_second_class(trees, node[score == 1])
        weight = weight * np.take(outputs.of_weights, score)
    elif len(np.unique(tree)) == len(tree):  # each tree feeds one output, as in a booster
        tree_output[tree] = fed
    else:
        check_growth(len(trees.source) * graph.n_scores // 4, stored, "has so many outputs")
        shape = len(trees.source), graph.n_scores
        return sparse.coo_array((weight, (node, score)), shape=shape).toarray(), tree_output
    return np.bincount(node, weight, len(trees.source))[:, None].astype(np.float64), tree_output


def _check_second_class(trees: Unfolded, weighted: Indices) -> None:
    """Refuses a model that may leave the second of two classes without a weight for some rows."""
    is_bare = trees.if_true == LEAF
    is_bare[weighted] = False
    if len(weighted) and len(np.unique(trees.tree[is_bare])) == len(trees.stored.roots):
        raise RefusedModelError(
            "This ONNX classifier has weights for its second class in only some leaves. For rows "
            "that reach none of those, onnxruntime gives that class the first class's score. Give "
            "every leaf a weight for the second class, even if it is zero."
        )


def _are_shares(graph: Graph, trees: Unfolded, value: Floats, base: Floats) -> bool:
    """Returns whether a classifier's raw outputs are probabilities, as a forest's are."""
    if graph.classes is None or (trees.stored.weight < 0).any() or (base < 0).any():
        return False
    largest = np.zeros(len(trees.stored.roots))
    np.maximum.at(largest, trees.tree, value.sum(axis=1))
    return bool(largest.sum() + base.sum() <= 1 + _SHARE_ROUNDING)


def _compares_in_float32(graph: Graph) -> bool:
    return graph.rows.is_rounded or graph.rows.element_type != DOUBLE


def read(parsed: _Parsed, table: LabelSource) -> Member:
    graph, trees = parsed.graph, parsed.trees
    with parsing("ONNX"):
        check_growth(graph.n_scores * 2**10, trees.stored, "has so many outputs")
        outputs, in_float32 = _outputs(graph), _compares_in_float32(graph)
        value, tree_output = _leaves(graph, trees, outputs)
        base, link = outputs.rescaling(outputs.base), outputs.link
        nodes, tested = as_nodes(trees, value, in_float32)
        is_share = link == IDENTITY and _are_shares(graph, trees, value, base)
        forest = build_forest(
            nodes,
            n_features=parsed.width,
            base=base,
            tree_output=tree_output,
            float32_input=in_float32,
            has_cover=False,
            link=PROBABILITY if is_share else link,
        )
    rules = InputRules(
        tested_values=tested,
        # A categorical dtype is then refused, as its labels may not be the numbers of training.
        arrays_hold_codes=True,
        integers_as_float32=frozenset({"array", "list", "columns"} if in_float32 else ()),
    )
    return Member(forest, rules, sums_in_float32=True)


# ---- onnxruntime's own predictions ----


def _run(parsed: _Parsed, rows: Floats, is_raw: bool) -> Floats | None:
    """Returns onnxruntime's output, or None if no recent release is here to run the model."""
    if importlib.util.find_spec("onnxruntime") is None:
        return None
    import onnxruntime

    if major_and_minor(onnxruntime.__version__) < _OLDEST_RUNTIME:
        return None
    graph = parsed.graph
    if _compares_in_float32(graph):
        rows = rows.astype(np.float32)
    element_type = DOUBLE if graph.rows.element_type == DOUBLE else FLOAT
    rows = rows.astype(np.float64 if element_type == DOUBLE else np.float32)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    serialized = _trees_alone(graph, element_type, is_raw).SerializeToString()
    try:
        # With its fallback, onnxruntime would print the error and try again.
        providers = ["CPUExecutionProvider"]
        session = onnxruntime.InferenceSession(serialized, options, providers, enable_fallback=0)
        (scores,) = session.run(None, {graph.trees.input[0]: rows})
    except Exception:  # Its errors have no common base. It takes fewer models than ONNX allows.
        return None
    outputs, scores = _outputs(graph), scores.astype(np.float64).reshape(len(rows), -1)
    if outputs.of_scores is not None:
        scores = scores @ np.reshape(outputs.of_scores if is_raw else (0, 1), (2, 1))
    return outputs.rescaling(scores) if is_raw else scores


def _trees_alone(graph: Graph, element_type: int, is_raw: bool) -> Any:
    """Returns a model of only the nodes that were read, which takes any number of rows."""
    from onnx import helper

    trees = graph.trees
    nodes = [trees] if is_raw else [trees, *graph.scores.nodes]
    output = trees.output[trees.op_type == CLASSIFIER] if is_raw else graph.scores.name
    rows = helper.make_tensor_value_info(trees.input[0], element_type, [None, None])
    alone = helper.make_graph(nodes, "trees", [rows], [helper.make_empty_tensor_value_info(output)])
    stated = alone.node[0].attribute
    for place in reversed(range(len(stated)) if is_raw else ()):
        if stated[place].name == "post_transform":
            del stated[place]
    versions = {"": 13, ML_DOMAIN: 5 if trees.op_type == "TreeEnsemble" else 3}
    imports = [helper.make_opsetid(*version) for version in versions.items()]
    return helper.make_model(alone, opset_imports=imports, ir_version=8)


def _load(saved: bytes) -> Any:
    import onnx

    model = onnx.load_model_from_string(saved)
    # The operator sets come after the graph, so a file that was cut at the graph's end lacks them.
    require(model.graph.node and model.opset_import, "a graph and its operator sets")
    return model


ONNX = Library(
    package="onnx",
    title="ONNX",
    classes=("ModelProto",),
    is_fitted=lambda model: True,
    parse=_Parsed,
    columns=lambda parsed: (parsed.width, []),
    states_width=lambda parsed: parsed.graph.rows.width is not None,
    class_labels=lambda parsed: parsed.graph.classes,
    read=read,
    predict_raw=None,
    run=_run,
    loaders={".onnx": _load},
    predicts_all_trees=lambda model: False,  # it has no predict method
)
