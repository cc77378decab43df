"""XGBoost 2.1 to 3.4, from the UBJSON document that a Booster saves."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skshap_gpu._basics._ragged import starts_of
from skshap_gpu._forest import LEAF, Floats, Forest, Indices, InputRules, Labels, Link
from skshap_gpu._models._readers import _ubjson
from skshap_gpu._models._readers._format import RefusedModelError, parsing, require
from skshap_gpu._models._readers._names import Names, column_title, given_names, levels_as_trained
from skshap_gpu._models._readers._nodes import Nodes, build_forest, flatten
from skshap_gpu._models._readers._reading import LabelSource, Reading

MODEL_CLASSES = ("XGBClassifier", "XGBRegressor", "XGBRanker", "XGBModel", "Booster")

Document = dict[str, Any]

# The intercept is stored after the link for some objectives, so an unlisted one cannot be read.
_OBJECTIVES_BY_LINK = {
    "logistic": "binary:logistic reg:logistic",
    "log": "count:poisson reg:gamma reg:tweedie survival:cox survival:aft",
    "softmax": "multi:softmax multi:softprob",
    "hinge": "binary:hinge",
    "expectile gaps": "reg:expectileerror",
    "identity": (
        "reg:squarederror reg:linear reg:squaredlogerror reg:pseudohubererror reg:absoluteerror "
        "reg:quantileerror binary:logitraw rank:pairwise rank:ndcg rank:map"
    ),
}
_LINKS = {name: link for link, names in _OBJECTIVES_BY_LINK.items() for name in names.split()}
_EPSILON = np.float32(1e-6)
_MAX_OUTPUTS = 2**20
_DELETED = 2**31 - 1  # the feature of a node that pruning cut off
# Unsigned labels are saved in signed arrays, with one of these type codes.
_UNSIGNED_BITS = {10: 8, 12: 16, 14: 32, 16: 64}


def is_fitted(model: Any) -> bool:
    return not _is_wrapper(model) or model.__sklearn_is_fitted__()


def columns(model: Any) -> tuple[int, list[str]]:
    booster = model.get_booster() if _is_wrapper(model) else model
    return booster.num_features(), list(booster.feature_names or ())


def read(model: Any, table: LabelSource) -> Reading:
    booster, missing, rounds = model, np.nan, None
    if _is_wrapper(model):
        booster = model.get_booster()
        missing = np.nan if model.missing is None else float(model.missing)
        # Only the wrapper stops at the best round.
        rounds = model.best_iteration + 1 if hasattr(model, "best_iteration") else None
    with _silence():
        saved = bytes(booster.save_raw("ubj"))
    with parsing("XGBoost"):
        document = _ubjson.loads(saved)
    forest, rules = convert(document, table, missing=missing, rounds=rounds)
    # Without labels of their own, two targets would be taken for a classifier's two classes.
    has_targets = forest.n_outputs > 1 and forest.link.name != "softmax"
    return Reading(
        forest=forest,
        rules=rules,
        predict=_margin_function(saved, missing, rounds),
        output_labels=tuple(range(forest.n_outputs)) if has_targets else None,
        sums_in_float32=True,
    )


def convert(
    document: Document, table: LabelSource, *, missing: float = np.nan, rounds: int | None = None
) -> tuple[Forest, InputRules]:
    """The first ``rounds`` rounds of a saved model, or all of them."""
    with parsing("XGBoost"):
        learner, version = document["learner"], tuple(document["version"][:2])
        ensemble, tree_weights = _ensemble(learner["gradient_booster"])
        forest = _forest(learner, ensemble, tree_weights, version, missing, rounds)
        names = given_names(learner.get("feature_names", ()), "f", "")
        require(names is None or len(names) == forest.n_features, "one name per feature")
        stored = _stored_encoders(ensemble, forest.n_features)
        labels = _labels(learner, stored, version, forest, table, names)
    return forest, InputRules(
        feature_names=names,
        labels=labels,
        closed_columns=frozenset(labels),
        stores_labels=bool(labels) and labels.keys() <= stored.keys(),
        arrays_hold_codes=True,
        sparse_absent="missing",
        integers_as_float32=frozenset({"array", "list", "columns", "columns with floats"}),
    )


def has_quantiles(model: Any) -> bool:
    if _is_wrapper(model):
        return bool(model.objective == "reg:quantileerror")
    return '"reg:quantileerror"' in model.save_config()


def _is_wrapper(model: Any) -> bool:
    return hasattr(model, "get_booster")


@contextmanager
def _silence() -> Iterator[None]:
    import xgboost

    with xgboost.config_context(verbosity=0), warnings.catch_warnings(action="ignore"):
        yield


def _margin_function(
    saved: bytes, missing: float, rounds: int | None
) -> Callable[[Floats], Floats]:
    import xgboost

    # A reloaded copy runs on the CPU, and on one thread, whatever the user's model is set to.
    @cache
    def private_copy() -> Any:
        return xgboost.Booster({"nthread": 1}, model_file=bytearray(saved))

    def predict(rows: Floats) -> Floats:
        with _silence():
            margin = private_copy().inplace_predict(
                rows,
                iteration_range=(0, rounds or 0),
                predict_type="margin",
                missing=missing,
                validate_features=False,
            )
        return np.array(margin, np.float64).reshape(len(rows), -1)

    return predict


# Trees


def _ensemble(booster: Document) -> tuple[Document, Floats]:
    """The part that holds the trees, and each tree's dropout weight."""
    if booster["name"] not in ("gbtree", "dart"):
        raise RefusedModelError(
            f"This XGBoost model has booster={booster['name']!r}, which has no trees to explain. "
            "Train it with booster='gbtree'."
        )
    ensemble = booster.get("gbtree", booster)["model"]
    # The weights moved into the ensemble in 3.4.
    weights = flatten([booster.get("weight_drop", ensemble.get("weight_drop", ()))], float)
    return ensemble, weights if len(weights) else np.ones(len(ensemble["trees"]))


def _forest(
    learner: Document,
    ensemble: Document,
    tree_weights: Floats,
    version: tuple[int, ...],
    missing: float,
    rounds: int | None,
) -> Forest:
    shape = learner["learner_model_param"]
    n_outputs = max(int(shape["num_class"]), int(shape["num_target"]), 1)
    require(n_outputs <= _MAX_OUTPUTS, "fewer outputs")
    link = _link(learner["objective"]["name"])
    used = slice(None if rounds is None else ensemble["iteration_indptr"][rounds])
    trees = ensemble["trees"][used]
    has_cover = all("sum_hessian" in tree for tree in trees)
    return build_forest(
        _nodes(trees, tree_weights[used], has_cover),
        n_features=int(shape["num_feature"]),
        base=_intercept(shape["base_score"], link, n_outputs, version),
        tree_output=ensemble["tree_info"][used],
        float32_input=True,
        missing_value=float(np.float32(missing)),
        has_cover=has_cover,
        link=Link("logistic per target" if link == "logistic" and n_outputs > 1 else link),
    )


def _link(objective: str) -> str:
    if objective not in _LINKS:
        raise RefusedModelError(
            f"The XGBoost objective {objective!r} is not known, so the model's intercept cannot "
            f"be read. Train with one of: {', '.join(_LINKS)}."
        )
    return _LINKS[objective]


def _intercept(stored: str, link: str, n_outputs: int, version: tuple[int, ...]) -> Floats:
    """``base_score`` as a margin, computed in float32 because XGBoost's rounding shows."""
    one = np.float32(1)
    score = np.array(stored.strip("[]").split(","), np.float64).astype(np.float32)
    score = np.broadcast_to(score, n_outputs)
    if link == "logistic":
        if version >= (3, 2):
            score = score.clip(_EPSILON, one - _EPSILON)
        score = -np.log(one / score - one)
    elif link == "log":
        score = np.log(score)
    elif link == "expectile gaps":
        gaps = np.maximum(np.diff(score) - _EPSILON, _EPSILON)
        score = np.concatenate([score[:1], gaps + np.log(-np.expm1(-gaps))])
    return score.astype(np.float64)


def _nodes(trees: list[Document], tree_weights: Floats, has_cover: bool) -> Nodes:
    sizes = [len(tree["left_children"]) for tree in trees]

    def per_node(key: str, dtype: type) -> NDArray[Any]:
        arrays = [tree[key] for tree in trees]
        require([len(array) for array in arrays] == sizes, f"one entry of {key} per node")
        return flatten(arrays, dtype)

    left, feature = per_node("left_children", int), per_node("split_indices", int)
    condition = per_node("split_conditions", np.float32)
    is_categorical = per_node("split_type", int) == 1
    member_node, member_code = _category_sets(trees, starts_of(sizes))
    value = _leaf_values(trees, condition) * np.repeat(tree_weights, sizes)[:, None]
    # XGBoost tests x < t. Nothing is below -inf: there, all that is not missing goes the other way.
    never_left = np.isneginf(condition)
    threshold = np.where(never_left, np.inf, np.nextafter(condition, np.float32(-np.inf)))
    return Nodes(
        tree_sizes=sizes,
        left=left,
        right=per_node("right_children", int),
        feature=feature,
        threshold=threshold.astype(np.float64),
        missing_left=per_node("default_left", bool),
        cover=per_node("sum_hessian", float) if has_cover else np.ones(len(left)),
        value=np.where((feature == _DELETED)[:, None], 0.0, value),
        is_categorical=is_categorical,
        member_node=member_node,
        member_code=member_code,
    ).mirrored(is_categorical | never_left)


def _leaf_values(trees: list[Document], condition: NDArray[np.float32]) -> Floats:
    widths = {max(int(tree["tree_param"]["size_leaf_vector"]), 1) for tree in trees}
    if widths <= {1}:
        return condition.astype(np.float64)[:, None]
    if len(widths) > 1:
        raise RefusedModelError(
            "This XGBoost model mixes trees of one output with trees of several. Train all its "
            "rounds with the same multi_strategy."
        )
    (width,) = widths
    return np.concatenate([_leaf_vectors(tree, width) for tree in trees], dtype=np.float64)


def _leaf_vectors(tree: Document, width: int) -> NDArray[Any]:
    is_leaf = tree["left_children"] == LEAF
    if "leaf_weights" not in tree:  # up to 3.1
        return np.reshape(tree["base_weights"], (len(is_leaf), width))
    vectors = np.reshape(tree["leaf_weights"], (-1, width))
    require(len(is_leaf) < 2 * len(vectors), "a vector for each leaf")
    return vectors[np.where(is_leaf, tree["right_children"], 0)]


def _category_sets(trees: list[Document], tree_start: Indices) -> tuple[Indices, Indices]:
    owners, codes = [], []
    for tree, first, end in zip(trees, tree_start, tree_start[1:], strict=False):
        if not len(tree["categories_nodes"]):
            continue
        nodes, sizes = (flatten([tree[f"categories_{key}"]], int) for key in ("nodes", "sizes"))
        n_codes = len(tree["categories"])
        require(
            ((nodes >= 0) & (nodes < end - first) & (sizes >= 0) & (sizes <= n_codes)).all()
            and np.array_equal(starts_of(sizes), [*tree["categories_segments"], n_codes]),
            "the categorical nodes to divide the categories among them",
        )
        owners.append(np.repeat(first + nodes, sizes))
        codes.append(tree["categories"])
    return flatten(owners, int), flatten(codes, int)


# Labels


def _stored_encoders(ensemble: Document, n_features: int) -> dict[int, Document]:
    encoders = ensemble.get("cats", {}).get("enc", ())  # from 3.1, if trained on a frame
    require(len(encoders) in (0, n_features), "one category encoder per feature")
    return {
        column: encoder
        for column, encoder in enumerate(encoders)
        if len(encoder["values"]) or len(encoder.get("offsets", ())) > 1
    }


def _labels(
    learner: Document,
    stored: dict[int, Document],
    version: tuple[int, ...],
    forest: Forest,
    table: LabelSource,
    names: Names,
) -> dict[int, Labels]:
    categorical = {c for c, kind in enumerate(learner.get("feature_types", ())) if kind == "c"}
    categorical.update(np.unique(forest.feature[forest.is_categorical]).tolist())
    code_feature = np.repeat(forest.feature, np.diff(forest.category_start))
    in_table = set(table.label_columns)

    labels: dict[int, Labels] = {}
    for column in sorted(categorical | stored.keys()):
        if column not in stored:
            if column in in_table:
                highest = int(forest.categories[code_feature == column].max(initial=-1))
                labels[column] = levels_as_trained(table, column, highest, names)
        elif "offsets" not in stored[column]:
            labels[column] = _integer_labels(stored[column])
        else:
            levels = table.levels(column) if column in in_table else ()
            if (text := _text_labels(stored[column], version, levels)) is not None:
                labels[column] = text
            elif column in in_table:
                raise RefusedModelError(
                    f"XGBoost 3.1 to 3.3 damage labels that are not ASCII, and what this model "
                    f"stores for {column_title(column, names)} does not match the column's "
                    "levels. Give the column the categorical dtype that it had in training, with "
                    "the same levels in the same order, or train with XGBoost 3.4 or later."
                )
    return labels


def _integer_labels(encoder: Document) -> Labels:
    values = [int(value) for value in encoder["values"]]
    bits = _UNSIGNED_BITS.get(encoder["type"])
    return tuple(values if bits is None else (value % 2**bits for value in values))


def _text_labels(encoder: Document, version: tuple[int, ...], levels: Labels) -> Labels | None:
    """The labels, or None if they are damaged and ``levels`` are not the originals."""
    data = flatten([encoder["values"]], np.uint8).tobytes()
    offsets = flatten([encoder["offsets"]], int).tolist()
    require(offsets == sorted(offsets) and offsets[0] == 0, "label offsets that count up")
    if not data.isascii():
        # Before 3.4, offsets from pandas count characters, and the bytes stop at the last one.
        originals = tuple(str(level) for level in levels)
        if starts_of([len(label) for label in originals]).tolist() == offsets and (
            "".join(originals).encode()[: offsets[-1]] == data
        ):
            return originals
    try:
        labels = tuple(data[start:end].decode() for start, end in pairwise(offsets))
    except UnicodeDecodeError:
        return None
    # Damaged bytes can decode by luck, so an old version's labels need the table's support.
    trusted = data.isascii() or version >= (3, 4) or set(labels) <= set(levels)
    return labels if trusted else None
