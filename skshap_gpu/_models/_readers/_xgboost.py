"""XGBoost 2.1 to 3.5, from the UBJSON document that a Booster saves."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skshap_gpu._common import Floats, Indices, class_names, spread, starts_of, warn
from skshap_gpu._forest._links import Link, LinkKind
from skshap_gpu._forest._rules import Header, InputRules
from skshap_gpu._forest._trees import LEAF, Forest
from skshap_gpu._models._ensemble import Member, Rounds, Units
from skshap_gpu._models._foreign_calls import silenced
from skshap_gpu._models._readers import _ubjson
from skshap_gpu._models._readers._library import (
    ForeignFileError,
    LabelSource,
    Library,
    ModelSettings,
    Names,
    RefusedModelError,
    Release,
    Version,
    dotted,
    given_names,
    major_and_minor,
    parsing,
    require,
)
from skshap_gpu._models._readers._nodes import Nodes, build_forest, flatten
from skshap_gpu._models._readers._ubjson import Document
from skshap_gpu._models._readers._xgboost_labels import read_labels, stored_encoders

MODEL_CLASSES = ("XGBClassifier", "XGBRegressor", "XGBRanker", "XGBModel", "Booster")

_NEWEST_KNOWN = (3, 5)

# Some objectives store the intercept in the units of the prediction and not of the raw output. So a
# model cannot be read unless its objective is listed here.
_OBJECTIVES_BY_LINK = {
    LinkKind.LOGISTIC: "binary:logistic reg:logistic",
    LinkKind.LOG: "count:poisson reg:gamma reg:tweedie survival:cox survival:aft",
    LinkKind.LOG1P: "reg:squaredlog1perror",
    LinkKind.SOFTMAX: "multi:softmax multi:softprob",
    LinkKind.HINGE: "binary:hinge",
    LinkKind.EXPECTILE_GAPS: "reg:expectileerror",
    LinkKind.IDENTITY: (
        "reg:squarederror reg:linear reg:squaredlogerror reg:pseudohubererror reg:absoluteerror "
        "reg:quantileerror reg:normal binary:logitraw rank:pairwise rank:ndcg rank:map"
    ),
}
_LINKS = {name: kind for kind, names in _OBJECTIVES_BY_LINK.items() for name in names.split()}
_EPSILON = np.float32(1e-6)
_INTERCEPTS_KEPT_POSITIVE = ("count:poisson", "reg:tweedie", "survival:cox")  # since XGBoost 3.5
# Advice for a JSON file of another library, listed under a key that only that library writes.
_OTHER_EXPORTS = {
    "features_info": 'CatBoost\'s JSON export. Save it with save_model("model.cbm") instead.',
    "tree_info": 'LightGBM\'s JSON dump. Save it with save_model("model.txt") instead.',
}
_MAX_OUTPUTS = 2**20
_DELETED = 2**31 - 1  # the feature of a node that pruning cut off


def is_fitted(model: Any) -> bool:
    return not _is_wrapper(model) or model.__sklearn_is_fitted__()


def columns(model: Any) -> tuple[int, list[str]]:
    booster = model.get_booster() if _is_wrapper(model) else model
    return booster.num_features(), list(booster.feature_names or ())


def read(model: Any, table: LabelSource) -> Member:
    booster = model.get_booster() if _is_wrapper(model) else model
    missing = model.missing if _is_wrapper(model) and model.missing is not None else np.nan
    with silenced():
        saved = booster.save_raw("ubj")
    member = convert(parse(saved), table, float(missing), hasattr(model, "predict_proba"))
    assert member.rounds is not None
    # The scikit-learn estimator predicts up to the best round, but a Booster uses every round.
    return member.with_rounds(member.rounds.best) if _is_wrapper(model) else member


def predict_raw(model: Any, member: Member, rows: Any) -> Any:
    assert member.rounds is not None
    return (model.get_booster() if _is_wrapper(model) else model).inplace_predict(
        rows,
        iteration_range=(0, int(member.rounds.starts.searchsorted(member.forest.n_trees))),
        predict_type="margin",
        missing=member.forest.missing_value,
        validate_features=False,
    )


def parse(saved: bytes | bytearray) -> Document:
    """Parses a saved model. Its trees become one object, with a column for each field."""
    with parsing("XGBoost"):
        return _ubjson.loads(saved, "trees")


def convert(
    document: Document, table: LabelSource, missing: float = np.nan, is_classifier: bool = False
) -> Member:
    """Returns the member for a parsed model, with every round that the model stores."""
    with parsing("XGBoost"):
        version = _version(document)
    with parsing("XGBoost", Release(version, _NEWEST_KNOWN)):
        learner = document["learner"]
        ensemble, tree_weights = _ensemble(learner["gradient_booster"])
        forest = _forest(learner, ensemble, tree_weights, version, missing, is_classifier)
        names = given_names(learner.get("feature_names", ()), "f", "")
        require(names is None or len(names) == forest.n_features, "one name per feature")
        stored = stored_encoders(ensemble, forest.n_features)
        labels = read_labels(learner, stored, version, forest, table, names)
        rounds = _rounds(forest, ensemble, learner["attributes"].get("best_iteration"))
    rules = InputRules(
        feature_names=names,
        labels=labels,
        closed_columns=frozenset(labels),
        stores_labels=bool(labels) and labels.keys() <= stored.keys(),
        arrays_hold_codes=True,
        sparse_absent="missing",
        integers_as_float32=frozenset({"array", "list", "columns", "columns with floats"}),
    )
    # The outputs need labels, or two targets would be mistaken for a classifier's two classes.
    has_targets = forest.n_outputs > 1 and forest.link.kind is not LinkKind.SOFTMAX
    targets = tuple(range(forest.n_outputs)) if has_targets else None
    return Member(forest, rules, rounds=rounds, output_labels=targets, sums_in_float32=True)


def _rounds(forest: Forest, ensemble: Document, best_round: str | None) -> Rounds:
    starts = np.array(ensemble["iteration_indptr"], np.int64)
    is_rising = starts[0] == 0 and (np.diff(starts) > 0).all()
    require(is_rising and starts[-1] == forest.n_trees, "trees in rounds")
    require(best_round is None or int(best_round) >= 0, "a best round")
    return Rounds(forest, starts, best=None if best_round is None else int(best_round) + 1)


def _version(document: Document) -> Version:
    """Returns the major and minor version of the XGBoost that wrote the document."""
    return tuple(map(int, document["version"][:2]))


def _is_wrapper(model: Any) -> bool:
    return hasattr(model, "get_booster")


# Trees


def _ensemble(booster: Document) -> tuple[Document, Floats]:
    """Returns the part of the document that holds the trees, and each tree's dropout weight."""
    if booster["name"] not in ("gbtree", "dart"):
        raise RefusedModelError(
            f"This XGBoost model has booster={booster['name']!r}, which has no trees to explain. "
            "Train it with booster='gbtree'."
        )
    ensemble = booster.get("gbtree", booster)["model"]
    # The weights moved into the ensemble in 3.4.
    weights = flatten([booster.get("weight_drop", ensemble.get("weight_drop", ()))], float)
    return ensemble, weights if len(weights) else np.ones(len(ensemble["tree_info"]))


def _forest(
    learner: Document,
    ensemble: Document,
    tree_weights: Floats,
    version: Version,
    missing: float,
    is_classifier: bool,
) -> Forest:
    shape = learner["learner_model_param"]
    n_outputs = max(int(shape["num_class"]), int(shape["num_target"]), 1)
    require(n_outputs <= _MAX_OUTPUTS, "fewer outputs")
    objective = learner["objective"]["name"]
    link = _link(objective, n_outputs, version, is_classifier)
    trees = _Trees(ensemble["trees"], len(ensemble["tree_info"]))
    return build_forest(
        _nodes(trees, tree_weights),
        n_features=int(shape["num_feature"]),
        base=_intercept(shape["base_score"], objective, n_outputs, version),
        tree_output=ensemble["tree_info"],
        float32_input=True,
        missing_value=float(np.float32(missing)),
        has_cover=trees.has("sum_hessian"),
        link=link,
    )


def _link(objective: str, n_outputs: int, version: Version, is_classifier: bool) -> Link:
    if objective not in _LINKS:
        remedy = f"Train with one of: {', '.join(_LINKS)}."
        if (release := Release(version, _NEWEST_KNOWN)).is_newer:
            remedy = release.why_unreadable("XGBoost")
        raise RefusedModelError(
            f"The XGBoost objective {objective!r} is not known, so the model's intercept cannot "
            f"be read. {remedy}"
        )
    # From 3.5, a classifier's predict_proba applies the sigmoid that this objective leaves out.
    if objective == "binary:logitraw" and is_classifier and version >= (3, 5):
        objective = "binary:logistic"
    if n_outputs > 1 and _LINKS[objective] is LinkKind.LOGISTIC:
        return Link(LinkKind.LOGISTIC_PER_TARGET)
    # Where quantiles cross, predict reorders them, so no prediction is one output's sum of trees.
    if n_outputs > 1 and objective == "reg:quantileerror" and version >= (3, 4):
        return Link.other("sorted quantiles")
    return Link(_LINKS[objective])


def _intercept(stored: str, objective: str, n_outputs: int, version: Version) -> Floats:
    """Returns ``base_score`` as a margin, computed in float32 because XGBoost's rounding shows."""
    one, kind = np.float32(1), _LINKS[objective]
    score = np.array(stored.strip("[]").split(","), np.float64).astype(np.float32)
    score = np.broadcast_to(score, n_outputs)
    if kind is LinkKind.LOGISTIC:
        if version >= (3, 2):
            score = score.clip(_EPSILON, one - _EPSILON)
        score = -np.log(one / score - one)
    elif kind is LinkKind.LOG:
        if version >= (3, 5) and objective in _INTERCEPTS_KEPT_POSITIVE:
            score = np.maximum(score, _EPSILON)
        score = np.log(score)
    elif kind is LinkKind.LOG1P:
        score = np.log1p(score)
    elif kind is LinkKind.EXPECTILE_GAPS:
        gaps = np.maximum(np.diff(score) - _EPSILON, _EPSILON)
        score = np.concatenate([score[:1], gaps + np.log(-np.expm1(-gaps))])
    return score.astype(np.float64)


class _Trees:
    """The fields of a model's first ``count`` trees."""

    def __init__(self, table: Document, count: int) -> None:
        self._table, self.count = table, count
        self.sizes = self.lengths("left_children")

    def has(self, key: str) -> bool:
        column = self._table.get(key)
        return self.count <= (len(column.lengths) if isinstance(column, _ubjson.Column) else 0)

    def lengths(self, key: str) -> Indices:
        require(self.has(key), f"{key} in every tree")
        return self._table[key].lengths[: self.count] if self.count else np.empty(0, np.int64)

    def field(self, key: str, dtype: type) -> NDArray[Any]:
        """Returns the trees' numbers end to end. Integers keep the 32 bits that they may have."""
        values = self._table[key].join(self.count) if len(self.lengths(key)) else np.empty(0)
        is_narrow = dtype is int and values.dtype == np.int32
        return values if is_narrow else values.astype(dtype, copy=False)

    def per_node(self, key: str, dtype: type, width: int = 1) -> NDArray[Any]:
        is_whole = np.array_equal(self.lengths(key), self.sizes * width)
        require(is_whole, f"one entry of {key} per node")
        return self.field(key, dtype)

    def leaf_width(self) -> int:
        stated = self._table["tree_param"]["size_leaf_vector"] if self.count else []
        if len(widths := {max(int(width), 1) for width in set(stated[: self.count])}) > 1:
            raise RefusedModelError(
                "This XGBoost model mixes trees of one output with trees of several. Train all its "
                "rounds with the same multi_strategy."
            )
        return max(widths, default=1)


def _nodes(trees: _Trees, tree_weights: Floats) -> Nodes:
    left, right = trees.per_node("left_children", int), trees.per_node("right_children", int)
    feature = trees.per_node("split_indices", int)
    condition = trees.per_node("split_conditions", np.float32)
    is_categorical = trees.per_node("split_type", np.uint8) == 1
    member_node, member_code = _category_sets(trees)
    value = condition[:, None] if trees.leaf_width() == 1 else _leaf_vectors(trees, left, right)
    if len(tree_weights) != trees.count or (tree_weights != 1).any():
        value = value * np.repeat(tree_weights, trees.sizes)[:, None]
    value[feature == _DELETED] = 0
    has_cover = trees.has("sum_hessian")
    return Nodes(
        tree_sizes=trees.sizes,
        left=left,
        right=right,
        feature=feature,
        threshold=condition,
        is_strict=True,
        missing_left=trees.per_node("default_left", bool),
        cover=trees.per_node("sum_hessian", np.float32) if has_cover else np.ones(len(left)),
        value=value,
        value_columns=range(value.shape[1]),
        is_categorical=is_categorical if is_categorical.any() else None,
        member_node=member_node,
        member_code=member_code,
    ).mirrored(is_categorical)


def _leaf_vectors(trees: _Trees, left: Indices, right: Indices) -> Floats:
    width = trees.leaf_width()
    # XGBoost 3.1 and earlier keep the vectors in base_weights
    if not trees.has("leaf_weights"):
        return trees.per_node("base_weights", float, width).reshape(-1, width)
    # At a leaf, the field for the right child holds the position of the leaf's vector in its tree.
    vectors = trees.field("leaf_weights", float)
    n_vectors, vector = trees.lengths("leaf_weights") // width, np.where(left == LEAF, right, 0)
    require(
        (trees.sizes < 2 * n_vectors).all()
        and ((vector >= 0) & (vector < np.repeat(n_vectors, trees.sizes))).all(),
        "a vector for each leaf",
    )
    return vectors.reshape(-1, width)[vector + np.repeat(starts_of(n_vectors)[:-1], trees.sizes)]


def _category_sets(trees: _Trees) -> tuple[Indices, Indices]:
    nodes = trees.field("categories_nodes", np.int64)
    if not len(nodes):
        return nodes, nodes
    sizes, starts = (trees.field(f"categories_{key}", np.int64) for key in ("sizes", "segments"))
    codes, n_codes = trees.field("categories", np.int64), trees.lengths("categories")
    tree = spread(trees.lengths("categories_nodes"))[0]
    require(
        ((nodes >= 0) & (nodes < trees.sizes[tree]) & (sizes >= 0) & (sizes <= len(codes))).all()
        and np.array_equal(starts_of(sizes), np.r_[starts_of(n_codes)[tree] + starts, len(codes)]),
        "the categorical nodes to divide the categories among them",
    )
    return np.repeat(starts_of(trees.sizes)[tree] + nodes, sizes), codes


# Files, predictions and training


def _load(parse: Callable[[bytes], Any], saved: bytes) -> Any:
    import xgboost

    # XGBoost ends the process if a file was cut short, or if a node's parent is out of range.
    document = parse(saved)
    for key, export in _OTHER_EXPORTS.items():
        if key in document:
            raise ForeignFileError(export)
    require("learner" in document, "an XGBoost model")
    trained = document["learner"]["gradient_booster"]
    for tree in trained.get("gbtree", trained)["model"].get("trees", ()):
        parents = np.asarray(tree["parents"])
        require(((parents >= 0) & (parents < len(parents)))[1:].all(), "a parent for each node")
    try:
        booster = xgboost.Booster(model_file=bytearray(saved))
    except xgboost.core.XGBoostError:
        if (version := _version(document)) > major_and_minor(xgboost.__version__):
            raise ForeignFileError(
                f"from a newer release, XGBoost {dotted(version)}, and the installed XGBoost "
                f"{xgboost.__version__} cannot load it. Upgrade XGBoost."
            ) from None
        raise
    return _with_rounds_as_saved(booster)


def _with_rounds_as_saved(booster: Any) -> Any:
    """Returns the booster with the rounds that the object that saved the file predicts with.

    After early stopping, a scikit-learn estimator predicts up to its best round, but a Booster uses
    every round. An estimator marks the files that it saves, so the two can be told apart.
    """
    best = booster.attr("best_iteration")
    if best is None or int(best) + 1 >= booster.num_boosted_rounds():
        return booster
    if booster.attr("scikit_learn") is not None:
        return booster[: int(best) + 1]
    warn(
        f"This XGBoost model stopped early, and its best round is {best}. A Booster saved the "
        "file, so every round is explained, as a Booster predicts with them all. To stop at the "
        "best, load it into an XGBClassifier or XGBRegressor and pass that."
    )
    return booster


def _query_column(model: Any, header: Header) -> int | None:
    """Returns the position of a "qid" column, which an XGBRanker does not pass to its trees."""
    is_ranker = "xgboost.XGBRanker" in class_names(model)
    is_extra = is_ranker and "qid" in header and len(header) == columns(model)[0] + 1
    return header.index("qid") if is_extra else None


def _predict(model: Any, outer: Any, method: str, X: Any, _: Units) -> Any:
    import xgboost

    if _is_wrapper(model):
        return getattr(outer, method)(X)
    matrix = xgboost.DMatrix(X, enable_categorical=True, nthread=1)
    return outer.predict(matrix, validate_features=False)


def _early_stopping(_: Any, X_val: Any, y_val: Any, patience: int | None) -> ModelSettings:
    params = {"early_stopping_rounds": patience} if patience else {}
    return params, {"eval_set": [(X_val, y_val)], "verbose": False}


def _declare_categories(
    categorical: list[int], n_columns: int, _: Names, is_pandas: bool
) -> ModelSettings:
    types = ["c" if column in categorical else "q" for column in range(n_columns)]
    params = {"enable_categorical": True} | ({} if is_pandas else {"feature_types": types})
    return params if categorical else {}, {}


XGBOOST = Library(
    package="xgboost",
    title="XGBoost",
    classes=MODEL_CLASSES,
    is_fitted=is_fitted,
    columns=columns,
    read=read,
    predict_raw=predict_raw,
    loaders={".json": partial(_load, json.loads), ".ubj": partial(_load, _ubjson.loads)},
    ignored_column=_query_column,
    offset="replaces the intercept",
    predict=_predict,
    illegal_in_names=re.compile(r"[\[\]<]"),
    splits_on_categories=True,
    needs_class_codes=lambda has_validation_set: True,
    early_stopping=_early_stopping,
    declare_categories=_declare_categories,
)
