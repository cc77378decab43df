"""scikit-learn 1.6 to 1.10: trees, forests, both gradient boostings and isolation forests."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import chain
from operator import attrgetter, methodcaller
from typing import Any

import numpy as np
import sklearn
from numpy.typing import NDArray
from sklearn.base import is_classifier
from sklearn.utils import get_tags

from skshap_gpu._common import Floats, Indices, nearest_class, starts_of
from skshap_gpu._forest._links import IDENTITY, PROBABILITY, Link, LinkKind, logistic
from skshap_gpu._forest._rules import InputRules, Labels
from skshap_gpu._forest._trees import LEAF
from skshap_gpu._models._ensemble import Member, Rounds
from skshap_gpu._models._readers._library import (
    LabelSource,
    Library,
    RefusedModelError,
    Release,
    inherited,
    labelled_rows,
    major_and_minor,
    parsing,
    plain_labels,
    require,
)
from skshap_gpu._models._readers._nodes import Nodes, bitset_members, build_forest, flatten

_NEWEST_KNOWN = (1, 10)
_BITSET_SPLIT, _HASH_SPLIT = 1, 2
_BITSET_WORDS = 8
# A hashed split is listed label by label, and about half of these tests add a member to a set.
_MAX_HASH_TESTS, _HASH_TESTS_AT_ONCE = 2**27, 2**22
_LINKS = {
    "IdentityLink": IDENTITY,
    "LogLink": Link(LinkKind.LOG),
    "LogitLink": logistic(),
    "HalfLogitLink": logistic(slope=2.0),
    "MultinomialLogit": Link(LinkKind.SOFTMAX),
}


def is_fitted(model: Any) -> bool:
    return any(hasattr(model, name) for name in ("tree_", "estimators_", "_predictors"))


def columns(model: Any) -> tuple[int, list[str]]:
    return model.n_features_in_, list(getattr(model, "feature_names_in_", ()))


def read(model: Any, table: LabelSource) -> Member:
    """Reads a model. The table is not needed, because these models store their own labels."""
    kind = nearest_class(model, "sklearn", _READERS)
    assert kind is not None
    with parsing("scikit-learn", Release(major_and_minor(sklearn.__version__), _NEWEST_KNOWN)):
        return _READERS[kind](model)


# One function per family of models


def _read_averaged_trees(model: Any) -> Member:
    estimators = getattr(model, "estimators_", [model])
    labels = _labels(model, getattr(model, "_categorical_encoder", None))
    targets, classes, output_labels = _outputs(model)
    trees = _each(estimators, "tree_")
    columns = np.array(targets) * trees[0].max_n_classes + classes
    nodes = replace(nodes_of(trees), value_columns=columns.tolist(), value_scale=1 / len(trees))
    forest = build_forest(
        _with_categories(nodes, trees, labels) if labels else nodes,
        n_features=model.n_features_in_,
        base=np.zeros(len(targets)),
        tree_output=np.zeros(len(trees), np.int64),
        float32_input=True,
        link=PROBABILITY if is_classifier(model) else IDENTITY,
    )

    rules = rules_of(model, labels, accepts_nan=takes_nan(estimators[0]), accepts_inf=False)
    return replace(member_of(Rounds.of(forest, is_mean=True), rules), output_labels=output_labels)


def mean_of_trees(
    model: Any, values_of: Callable[[Any], Floats], float32_input: bool = True, **rules: Any
) -> Member:
    """Reads a tree or a forest of a library that builds on scikit-learn's trees.

    ``values_of`` takes one tree estimator, and returns its predictions as (nodes, outputs).
    """
    estimators = getattr(model, "estimators_", [model])
    value = np.concatenate(list(map(values_of, estimators))) / len(estimators)
    nodes = nodes_of(_each(estimators, "tree_"))
    forest = build_forest(
        replace(nodes, value=value, value_columns=range(value.shape[1])),
        n_features=estimators[0].tree_.n_features,
        base=np.zeros(value.shape[1]),
        tree_output=np.zeros(len(estimators), np.int64),
        float32_input=float32_input,
    )
    rounds = Rounds.of(forest, is_mean=True)
    return member_of(rounds, rules_of(model, {}, accepts_inf=False, **rules))


def _read_gradient_boosting(model: Any) -> Member:
    n_rounds, n_outputs = model.estimators_.shape
    trees = _each(model.estimators_.ravel(), "tree_")
    forest = build_forest(
        replace(nodes_of(trees), value_scale=model.learning_rate),
        n_features=model.n_features_in_,
        base=constant_start(model),
        tree_output=np.tile(np.arange(n_outputs), n_rounds),
        float32_input=True,
        link=_boosting_link(model),
    )
    rules = rules_of(model, {}, accepts_nan=get_tags(model).input_tags.allow_nan, accepts_inf=False)
    return member_of(Rounds.of(forest, n_outputs), rules)


def _read_histogram_boosting(model: Any) -> Member:
    columns, labels = np.arange(model.n_features_in_), {}
    if model._preprocessor is not None:
        labels = _labels(model, model._preprocessor.named_transformers_["encoder"])
        # The trees see the categorical columns first.
        columns = np.argsort(~model.is_categorical_, kind="stable")
    n_outputs = model.n_trees_per_iteration_
    trees = list(chain.from_iterable(model._predictors))
    forest = build_forest(
        _histogram_nodes(trees, columns),
        n_features=model.n_features_in_,
        base=np.ravel(model._baseline_prediction),
        tree_output=np.arange(len(trees)) % n_outputs,
        link=_boosting_link(model),
    )
    rules = rules_of(model, labels, sparse_absent="error")
    return member_of(Rounds.of(forest, n_outputs), rules)


def _read_isolation_forest(model: Any) -> Member:
    """Reads a forest whose output is the mean path length. ``score_samples`` rises with it."""
    trees = _each(model.estimators_, "tree_")
    depths = flatten(list(map(methodcaller("compute_node_depths"), trees)), float)
    length = depths - 1 + _mean_search_length(flatten(_each(trees, "n_node_samples"), int))
    nodes = replace(nodes_of(trees), value=length, value_scale=1 / len(trees))
    # A tree that drew all the columns was trained on them in their original order.
    if (drawn := np.array(model.estimators_features_)).shape[1] < model.n_features_in_:
        tree = np.repeat(np.arange(len(trees)), _each(trees, "node_count"))
        nodes = replace(nodes, feature=drawn[tree, flatten(nodes.feature, int).clip(0)])
    forest = build_forest(
        nodes,
        n_features=model.n_features_in_,
        base=np.zeros(1),
        tree_output=np.zeros(len(trees), np.int64),
        float32_input=True,
        link=Link(LinkKind.ANOMALY_SCORE),
    )
    return member_of(Rounds.of(forest, is_mean=True), rules_of(model, {}))


_READERS: dict[str, Callable[[Any], Member]] = {
    "DecisionTreeClassifier": _read_averaged_trees,
    "DecisionTreeRegressor": _read_averaged_trees,
    "ExtraTreeClassifier": _read_averaged_trees,
    "ExtraTreeRegressor": _read_averaged_trees,
    "RandomForestClassifier": _read_averaged_trees,
    "RandomForestRegressor": _read_averaged_trees,
    "ExtraTreesClassifier": _read_averaged_trees,
    "ExtraTreesRegressor": _read_averaged_trees,
    "GradientBoostingClassifier": _read_gradient_boosting,
    "GradientBoostingRegressor": _read_gradient_boosting,
    "HistGradientBoostingClassifier": _read_histogram_boosting,
    "HistGradientBoostingRegressor": _read_histogram_boosting,
    "IsolationForest": _read_isolation_forest,
}
MODEL_CLASSES = tuple(_READERS)


# Input and output


def quiet(model: Any) -> Any:
    """Returns a shallow copy that predicts on one thread, and prints nothing."""
    model = copy.copy(model)
    vars(model).update(n_jobs=1, verbose=0)
    return model


def predict_raw(model: Any, member: Member, X: Any) -> Any:
    model = quiet(model)
    family = _READERS[nearest_class(model, "sklearn", _READERS) or ""]
    if family is _read_histogram_boosting:
        return model._raw_predict(X, n_threads=1)
    if family is _read_isolation_forest:
        return -np.log2(-model.score_samples(X)) * _mean_search_length(np.array(model.max_samples_))
    if not is_classifier(model):
        return inherited(model, "predict", "sklearn")(X)
    if family is _read_gradient_boosting:
        return inherited(model, "decision_function", "sklearn")(X)
    shares, (targets, classes, _) = inherited(model, "predict_proba", "sklearn")(X), _outputs(model)
    per_target = shares if isinstance(shares, list) else [shares]
    return np.column_stack([per_target[t][:, c] for t, c in zip(targets, classes, strict=True)])


def member_of(rounds: Rounds, rules: InputRules) -> Member:
    # If a model has labels, its encoder converts the whole table to float64 first.
    if rounds.forest.float32_input and not rules.labels:
        rules = replace(rules, integers_as_float32=frozenset({"array", "columns"}))
    return Member(rounds.forest, rules, rounds=rounds)


def rules_of(model: Any, labels: dict[int, Labels], **others: Any) -> InputRules:
    names = getattr(model, "feature_names_in_", None)
    if labels:
        others["sparse_absent"] = "error"
    return InputRules(
        feature_names=None if names is None else tuple(map(str, names)), labels=labels, **others
    )


def takes_nan(tree: Any) -> bool:
    return bool(tree._support_missing_values(np.zeros((1, 1))))


def _labels(model: Any, encoder: Any) -> dict[int, Labels]:
    if getattr(model, "is_categorical_", None) is None:
        return {}
    columns = np.flatnonzero(model.is_categorical_).tolist()
    # NaN is listed last if training met it, but has no code. None is a label like any other.
    return {
        column: tuple(label for label in plain_labels(categories) if label == label)
        for column, categories in zip(columns, encoder.categories_, strict=True)
    }


def _outputs(model: Any) -> tuple[list[int], list[int], Labels | None]:
    """Returns each output's target and class, and the outputs' labels if a classifier needs them.

    Only a classifier of several targets needs labels for its outputs.
    """
    if not is_classifier(model):
        return list(range(model.n_outputs_)), [0] * model.n_outputs_, None
    classes = model.classes_ if model.n_outputs_ > 1 else [model.classes_]
    pairs = [
        (target, position)
        for target, labels in enumerate(classes)
        for position in ([1] if len(labels) == 2 else range(len(labels)))
    ]
    names = tuple(f"{target}_{classes[target][position]}" for target, position in pairs)
    targets, positions = map(list, zip(*pairs, strict=True))
    return targets, positions, names if model.n_outputs_ > 1 else None


def _boosting_link(model: Any) -> Link:
    """Returns the link of the fitted loss, since the ``loss`` parameter may be a user's object."""
    name = type(model._loss.link).__name__
    return _LINKS.get(name, Link.other(name))


def constant_start(model: Any) -> Floats:
    from sklearn.dummy import DummyClassifier, DummyRegressor

    start = model.init_
    is_dummy = type(start) in (DummyClassifier, DummyRegressor)
    if not (isinstance(start, str) or (is_dummy and start.strategy != "stratified")):
        raise RefusedModelError(
            f"This {type(model).__name__} starts from init={start!r}, whose prediction can vary "
            "by row and is not a tree's. Train it with init=None or init='zero'."
        )
    return model._raw_predict_init(np.zeros((1, model.n_features_in_), np.float32))[0]


def _mean_search_length(n_rows: NDArray[Any]) -> Floats:
    """Returns the splits that an isolation tree is expected to need for the rows left in a leaf."""
    n = np.maximum(n_rows, 2)
    estimate = 2 * (np.log(n - 1) + np.euler_gamma) - 2 * (n - 1) / n
    return np.where(n_rows > 2, estimate, n_rows == 2)


# Trees


def _each(objects: Iterable[Any], attribute: str) -> list[Any]:
    return list(map(attrgetter(attribute), objects))


def nodes_of(trees: list[Any]) -> Nodes:
    """Returns the nodes as views of the trees' memory, which only ``build_forest`` copies."""
    return Nodes(
        tree_sizes=_each(trees, "node_count"),
        left=_each(trees, "children_left"),
        right=_each(trees, "children_right"),
        feature=_each(trees, "feature"),
        threshold=_each(trees, "threshold"),
        missing_left=[_missing_left(tree) for tree in trees],
        cover=_each(trees, "weighted_n_node_samples"),
        value=_each(trees, "value"),
    )


def _missing_left(tree: Any) -> Any:
    """Returns whether each node sends a missing value left.

    Some libraries copied scikit-learn's tree before it supported missing values, and lack the
    field.
    """
    sides = getattr(tree, "missing_go_to_left", None)
    return np.zeros(tree.node_count, bool) if sides is None else sides


def _with_categories(nodes: Nodes, trees: list[Any], labels: dict[int, Labels]) -> Nodes:
    kind = np.where(flatten(nodes.left, int) == LEAF, 0, flatten(_each(trees, "split_kind"), int))
    require(np.isin(kind, (0, _BITSET_SPLIT, _HASH_SPLIT)).all(), "known kinds of split")
    bitsets, feature = np.concatenate(_each(trees, "_left_cat_bitset")), flatten(nodes.feature, int)
    hashed = {c: np.flatnonzero((kind == _HASH_SPLIT) & (feature == c)) for c in labels}
    _check_hash_splits(sum(len(hashed[column]) * len(known) for column, known in labels.items()))
    listed = np.flatnonzero(kind == _BITSET_SPLIT)
    members = [_listed_members(listed, bitsets[listed])]
    for column, splits in hashed.items():
        step = max(1, _HASH_TESTS_AT_ONCE // max(1, len(labels[column])))
        for some in np.split(splits, range(step, len(splits), step)):
            members.append(_hashed_members(some, bitsets[some, 0], len(labels[column])))
    member_node, member_code = (flatten(parts, int) for parts in zip(*members, strict=True))
    return replace(nodes, is_categorical=kind > 0, member_node=member_node, member_code=member_code)


def _histogram_nodes(predictors: list[Any], columns: Indices) -> Nodes:
    records, bitsets = _each(predictors, "nodes"), _each(predictors, "raw_left_cat_bitsets")
    nodes = np.frombuffer(b"".join(map(np.ndarray.tobytes, records)), records[0].dtype)
    sizes, is_split = list(map(len, records)), nodes["is_leaf"] == 0
    is_categorical = is_split & (nodes["is_categorical"] != 0)
    listed = np.flatnonzero(is_categorical)
    first_bitset = np.repeat(starts_of(list(map(len, bitsets)))[:-1], sizes)
    bitset_of: Indices = first_bitset[listed] + nodes["bitset_idx"][listed]
    member_node, member_code = _listed_members(listed, np.concatenate(bitsets)[bitset_of])
    return Nodes(
        tree_sizes=sizes,
        left=np.where(is_split, nodes["left"].astype(np.int64), LEAF),
        right=nodes["right"],
        feature=columns[nodes["feature_idx"]],
        threshold=nodes["num_threshold"],
        missing_left=nodes["missing_go_to_left"],
        cover=nodes["count"],
        value=nodes["value"],
        is_categorical=is_categorical,
        member_node=member_node,
        member_code=member_code,
    )


def _listed_members(nodes: Indices, bitsets: NDArray[np.uint32]) -> tuple[Indices, Indices]:
    owner, code = bitset_members(bitsets.ravel(), np.arange(len(nodes)) * _BITSET_WORDS)
    return nodes[owner], code


def _hashed_members(
    nodes: Indices, seeds: NDArray[np.uint32], n_labels: int
) -> tuple[Indices, Indices]:
    """Returns the (node, code) pairs for the codes that go left at hashed categorical splits.

    An extra tree sends a code left if the hash of the code and the node's seed is odd.
    """
    mixed = seeds[:, None] ^ np.arange(n_labels, dtype=np.uint32)
    mixed = (mixed ^ (mixed >> 16)) * np.uint32(0x7FEB352D)
    mixed = (mixed ^ (mixed >> 15)) * np.uint32(0x846CA68B)
    owner, code = np.nonzero((mixed ^ (mixed >> 16)) & 1)
    return nodes[owner], code


def _check_hash_splits(n_tests: int) -> None:
    if n_tests > _MAX_HASH_TESTS:
        raise RefusedModelError(
            f"The random categorical splits of this model, times their columns' labels, number "
            f"{n_tests:,}: too many to list in memory (the limit is {_MAX_HASH_TESTS:,}). Train "
            "it with a larger min_samples_leaf or fewer trees, or merge rare labels."
        )


SCIKIT_LEARN = Library(
    package="sklearn",
    title="scikit-learn",
    classes=MODEL_CLASSES,
    is_fitted=is_fitted,
    columns=columns,
    read=read,
    predict_raw=predict_raw,
    from_codes=lambda member, rows: labelled_rows(rows, member.rules.labels, np.nan),
)
