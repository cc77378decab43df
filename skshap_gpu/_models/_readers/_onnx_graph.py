"""Finds the one tree ensemble in an ONNX graph, and what the operators around it do."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from graphlib import TopologicalSorter
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from skshap_gpu._forest._links import EXP, EXPIT, SOFTMAX, Affine, Stages
from skshap_gpu._models._readers._library import RefusedModelError, require

ML_DOMAIN, CLASSIFIER = "ai.onnx.ml", "TreeEnsembleClassifier"
MOST_COLUMNS = 2**22
# ONNX's numbers for the types of a tensor's elements.
FLOAT, _UINT8, _INT32, _INT64, _STRING, _BOOL, DOUBLE = 1, 2, 6, 7, 8, 9, 11

_ENSEMBLES = ("TreeEnsembleRegressor", CLASSIFIER, "TreeEnsemble")
_DOMAINS = ("", "ai.onnx", ML_DOMAIN)
_RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")
_ARITHMETIC = ("Add", "Sub", "Mul", "Div")
_CURVES: dict[str, Stages] = {"Exp": (EXP,), "Sigmoid": (EXPIT,), "Softmax": SOFTMAX}
_LOOKUPS = ("ArrayFeatureExtractor", "Gather")
_OPERATORS = frozenset(
    (
        *(*_ENSEMBLES, *_RESHAPES, *_ARITHMETIC, *_CURVES, *_LOOKUPS),
        *("Identity", "Cast", "Constant", "ZipMap", "Slice", "ArgMax"),
        *("LabelEncoder", "CategoryMapper"),
    )
)


@dataclass(frozen=True)
class Rows:
    """The graph's input, on its way to the trees."""

    width: int | None  # None if the graph does not state it
    element_type: int
    is_rounded: bool  # whether the numbers have been float32 at some point


@dataclass(frozen=True)
class Scores:
    """The output of the trees, on its way out of the graph."""

    name: str  # of the tensor that holds the scores after ``nodes``
    nodes: tuple[Any, ...] = ()  # the operators so far, and the constants that they take
    stages: Stages = ()  # what those operators do to the numbers
    is_table: bool = True  # whether there is still a row for each row, and a column for each output
    classes: NDArray[Any] | None = field(default=None, compare=False)  # a ZipMap's keys


@dataclass(frozen=True)
class _Decisions:
    """Each row's class, which is one of ``labels``. They are in the order of the scores."""

    labels: NDArray[Any]


class _Opaque:
    """A tensor that is computed from constants. It may be an output, but may feed no arithmetic."""


@dataclass(frozen=True)
class Graph:
    """A graph that is one tree ensemble."""

    trees: Any  # the ensemble's node
    rows: Rows
    scores: Scores
    n_scores: int
    classes: NDArray[Any] | None  # None unless the graph chooses or names classes


def attribute(node: Any, name: str, default: Any = None) -> Any:
    """Returns an attribute of a node. Lists and tensors become flat arrays, and bytes text."""
    found = next((each for each in node.attribute if each.name == name), None)
    if found is None:
        return default
    if found.type == found.TENSOR:
        return _array(found.t).ravel()
    if found.type == found.STRINGS:
        return np.array([text.decode() for text in found.strings], object)
    if found.type in (found.INTS, found.FLOATS):
        listed, dtype = (found.ints, "i8") if found.type == found.INTS else (found.floats, "f8")
        return np.fromiter(listed, dtype, len(listed))
    scalars = {found.INT: found.i, found.FLOAT: found.f, found.STRING: found.s.decode()}
    require(found.type in scalars, f"{name} to hold numbers or text")
    return scalars[found.type]


def first_attribute(node: Any, *names: str) -> Any:
    """Returns the first of these attributes that is not empty, or else an empty array."""
    found = (attribute(node, name, ()) for name in names)
    return next((values for values in found if len(values)), np.empty(0))


def _array(tensor: Any) -> NDArray[Any]:
    from onnx import numpy_helper

    _check_is_inside(tensor)
    known = (FLOAT, DOUBLE, _UINT8, _INT32, _INT64, _STRING, _BOOL)
    if tensor.data_type not in known:
        _refuse_type("holds a tensor of", tensor.data_type)
    return numpy_helper.to_array(tensor)


def _check_is_inside(tensor: Any) -> None:
    # The onnx package would open whichever file the tensor names.
    if tensor.data_location == tensor.EXTERNAL:
        raise RefusedModelError(
            "This ONNX model keeps a tensor as external data, and skshap_gpu opens no file but the "
            "one it is given. If you trust the model, pass onnx.load(path)."
        )


def _refuse_type(what: str, element_type: int) -> NoReturn:
    from onnx import TensorProto

    raise RefusedModelError(
        f"This ONNX model {what} {TensorProto.DataType.Name(element_type)}, and only trees on "
        "FLOAT or DOUBLE can be explained. Convert the model with one of those types."
    )


def _refuse(operator: str, why: str = "") -> NoReturn:
    raise RefusedModelError(
        f"This ONNX graph has the operator {operator}{why}, and only a graph that is one tree "
        "ensemble can be explained. Pass the model that it was converted from, or convert the "
        "trees alone and give them rows that are already prepared."
    )


def trace(model: Any) -> Graph:
    """Follows the values from the graph's input to its outputs, and refuses any other graph."""
    graph = model.graph
    require(graph.node and graph.output, "a graph with operators and outputs")
    nodes = list(_needed_nodes(graph))
    for node in nodes:
        if node.op_type not in _OPERATORS or node.domain not in _DOMAINS:
            _refuse(node.op_type if node.domain in _DOMAINS else f"{node.domain}.{node.op_type}")
    ensembles = [node for node in nodes if node.op_type in _ENSEMBLES]
    if not ensembles:
        _refuse(nodes[-1].op_type if nodes else graph.node[0].op_type, " but no trees")
    if len(ensembles) > 1:
        _refuse(ensembles[1].op_type, f" {len(ensembles)} times")
    tracer = _Tracer(graph, ensembles[0])
    for node in nodes:
        tracer.follow(node)
    return tracer.finish([output.name for output in graph.output])


def _needed_nodes(graph: Any) -> Iterator[Any]:
    """Yields the nodes on which the outputs depend, each after the nodes that feed it."""
    made = [(name, place) for place, node in enumerate(graph.node) for name in node.output if name]
    require(len(maker := dict(made)) == len(made), "each tensor to be made once")
    feeders: dict[int, list[int]] = {}
    pending = [maker[output.name] for output in graph.output if output.name in maker]
    while pending:
        if (place := pending.pop()) not in feeders:
            feeders[place] = [maker[name] for name in graph.node[place].input if name in maker]
            pending += feeders[place]
    return (graph.node[place] for place in TopologicalSorter(feeders).static_order())


class _Tracer:
    """Works out what each tensor stands for: rows, scores, decisions or a constant array."""

    def __init__(self, graph: Any, trees: Any) -> None:
        self._trees, self._is_classifier = trees, trees.op_type == CLASSIFIER
        self._stored = {tensor.name: tensor for tensor in graph.initializer}
        self._inputs = {each.name: each.type.tensor_type for each in graph.input}
        self._values: dict[str, Any] = {}
        self._labels = first_attribute(trees, "classlabels_strings", "classlabels_int64s")
        self._n_scores = len(self._labels) if self._is_classifier else attribute(trees, "n_targets")
        require(0 < self._n_scores <= MOST_COLUMNS, "a usual number of targets or classes")
        # The runtime is given the ensemble with all of its attributes, even those not read here.
        for each in trees.attribute:
            _check_is_inside(each.t)

    def _value(self, name: str) -> Any:
        if name not in self._values:
            require(name in self._stored or name in self._inputs, f"a tensor named {name!r}")
            is_stored = name in self._stored
            self._values[name] = _array(self._stored[name]) if is_stored else self._rows(name)
        return self._values[name]

    def _rows(self, name: str) -> Rows:
        given = self._inputs[name]
        if given.elem_type not in (FLOAT, DOUBLE, _INT32, _INT64):
            _refuse_type("takes rows of", given.elem_type)
        sizes = [max(size.dim_value, 0) for size in given.shape.dim]
        width = math.prod(sizes[1:] or sizes or [0])
        return Rows(width or None, given.elem_type, given.elem_type == FLOAT)

    def follow(self, node: Any) -> None:
        given = [self._value(name) for name in node.input if name]
        varying = [value for value in given if not isinstance(value, np.ndarray)]
        if node.op_type in _ENSEMBLES:
            require(isinstance(given[0], Rows), "the trees to read the graph's input")
            made: Any = Scores(node.output[self._is_classifier])
            if self._is_classifier:
                self._values[node.output[0]] = _Decisions(self._labels)
            self._values[made.name] = made
            return
        if node.op_type == "Constant":
            stated = node.attribute[0]
            made = _array(stated.t) if stated.name == "value" else attribute(node, stated.name)
            made = np.asarray(made)
        elif len(varying) > 1:
            made = None
        elif not varying and node.op_type in ("Identity", "Cast"):
            made = given[0]
        elif not varying:  # skl2onnx can give the list of classes as an output
            made = _Opaque()
        elif isinstance(varying[0], Rows):
            made = _next_rows(node, *given) if varying[0] is given[0] else None
        elif isinstance(varying[0], Scores):
            made = self._next_scores(node, varying[0], given)
        elif isinstance(varying[0], _Decisions):
            made = _next_decisions(node, varying[0], given)
        else:
            made = varying[0] if node.op_type == "Identity" else None
        if made is None:
            is_before = varying and isinstance(varying[0], Rows)
            _refuse(node.op_type, f" {'before' if is_before else 'after'} its trees")
        self._values[node.output[0]] = made

    def _next_scores(self, node: Any, scores: Scores, given: list[Any]) -> Any:
        operator, stages = node.op_type, _stages(node, given)
        reads_rows = scores.is_table and attribute(node, "axis") in (1, -1)
        if operator == "ZipMap" and scores.is_table:
            keys = first_attribute(node, "classlabels_strings", "classlabels_int64s")
            return replace(scores, classes=keys)
        if operator == "ArgMax" and reads_rows:
            return _Decisions(np.arange(self._n_scores))
        if operator == "Slice" and self._is_classifier:  # an output for each class
            return replace(scores, is_table=False)
        if operator in _RESHAPES:
            keeps_shape = _width_after(node, given[1:], self._n_scores) == self._n_scores
            return replace(scores, is_table=scores.is_table and keeps_shape)
        # A classifier has its link in its own operator.
        if stages is None or (stages and self._is_classifier):
            return None
        if operator == "Softmax" and not (scores.is_table and attribute(node, "axis", 1) % 2):
            return None
        nodes = (*scores.nodes, *self._for_runtime(node, scores, given))
        return replace(scores, name=node.output[0], nodes=nodes, stages=scores.stages + stages)

    def _for_runtime(self, node: Any, scores: Scores, given: list[Any]) -> Iterator[Any]:
        """Yields a copy of a node that reads the scores before any reshape, after its constant."""
        from onnx import helper, numpy_helper

        output = node.output[0]
        names = [scores.name if value is scores else f"{output} constant" for value in given]
        for name, value in zip(names, given, strict=True):
            if value is not scores:
                yield helper.make_node("Constant", [], [name], value=numpy_helper.from_array(value))
        options = {"to": attribute(node, "to")} if node.op_type == "Cast" else {}
        yield helper.make_node(node.op_type, names, [output], **options)

    def finish(self, outputs: list[str]) -> Graph:
        values = list(map(self._value, outputs))
        given_out = [value for value in values if isinstance(value, Scores)]
        # A graph that gives only classes is explained by the scores that choose them.
        every = [value for value in self._values.values() if isinstance(value, Scores)]
        scores = max(given_out or every, key=lambda each: len(each.stages))
        named = [value.classes for value in given_out if value.classes is not None]
        chosen = [value.labels for value in values if isinstance(value, _Decisions)]
        classes = next(iter([*chosen, *named]), self._labels if self._is_classifier else None)
        if classes is not None and len(set(classes.tolist())) < len(classes):
            classes = self._labels if self._is_classifier else None  # a map has merged some
        require(classes is None or len(classes) == self._n_scores, "a label for each class")
        rows = self._value(self._trees.input[0])
        require((rows.width or 1) <= MOST_COLUMNS, f"at most {MOST_COLUMNS:,} columns")
        return Graph(self._trees, rows, scores, self._n_scores, classes)


def _width_after(node: Any, constants: list[Any], width: int | None) -> int | None:
    """Returns the width of the table that a reshape makes, or -1 if it makes no table of rows."""
    if node.op_type == "Flatten":
        return width if attribute(node, "axis", 1) == 1 else -1
    if node.op_type != "Reshape" or constants[0].shape != (2,):
        return -1
    n_rows, stated = constants[0].tolist()
    return stated if stated > 0 else width if n_rows == 0 or stated == 0 else -1


def _next_rows(node: Any, rows: Rows, *constants: Any) -> Rows | None:
    if node.op_type == "Cast" and (to := attribute(node, "to")) in (FLOAT, DOUBLE):
        return replace(rows, element_type=to, is_rounded=rows.is_rounded or to == FLOAT)
    if node.op_type in _RESHAPES:
        width = _width_after(node, list(constants), rows.width)
        return replace(rows, width=width) if width != -1 and rows.width in (None, width) else None
    return rows if node.op_type == "Identity" else None


def _stages(node: Any, given: list[Any]) -> Stages | None:
    """Returns what an operator does to the scores, or None unless that can be part of a link."""
    operator = node.op_type
    if operator == "Identity" or (operator == "Cast" and attribute(node, "to") in (FLOAT, DOUBLE)):
        return ()
    if operator not in _ARITHMETIC:
        return _CURVES.get(operator)
    scores_lead = isinstance(given[0], Scores)
    constant = given[scores_lead]
    if constant.size != 1 or (operator == "Div" and not scores_lead):
        return None
    number = float(constant.item())
    if operator in ("Mul", "Div"):
        scale, shift = number if operator == "Mul" else 1 / number, 0.0
    elif operator == "Sub":
        scale, shift = (1.0, -number) if scores_lead else (-1.0, number)
    else:
        scale, shift = 1.0, number
    require(math.isfinite(scale + shift), "finite constants")
    return () if (scale, shift) == (1, 0) else (Affine(scale, shift),)


def _next_decisions(node: Any, decisions: _Decisions, given: list[Any]) -> _Decisions | None:
    operator, labels = node.op_type, decisions.labels
    if operator in ("Identity", "Cast", *_RESHAPES):
        return decisions
    if operator in _LOOKUPS and given[1] is decisions:
        return _Decisions(given[0].ravel()[labels])
    if operator == "CategoryMapper":
        keys, values = (attribute(node, name) for name in ("cats_int64s", "cats_strings"))
        keys, values = (values, keys) if labels.dtype == object else (keys, values)
    elif operator == "LabelEncoder":
        kinds = ("strings", "int64s", "floats", "tensor")
        keys, values = (
            first_attribute(node, *(f"{side}_{kind}" for kind in kinds))
            for side in ("keys", "values")
        )
        if len(listed := first_attribute(node, "classes_strings")):  # the operator's first version
            keys, values = np.arange(len(listed)), listed
    else:
        return None
    mapped = dict(zip(keys.tolist(), values.tolist(), strict=True))
    if not mapped.keys() >= set(labels.tolist()):
        return decisions
    return _Decisions(np.array([mapped[label] for label in labels.tolist()], values.dtype))
