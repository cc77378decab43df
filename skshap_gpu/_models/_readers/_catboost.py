"""CatBoost, from the file that it saves: symmetric and non-symmetric trees, and every split."""

from __future__ import annotations

import copy
import json
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skshap_gpu._common import Floats, Indices, spread, starts_of
from skshap_gpu._forest._links import Link, LinkKind, logistic
from skshap_gpu._forest._rules import InputRules, Labels
from skshap_gpu._forest._trees import LEAF
from skshap_gpu._inputs._label_hash import HASH_RANGE, label_hash
from skshap_gpu._inputs._statistics import (
    HAS_LABEL,
    IS_ABOVE,
    IS_ABOVE_OR_MISSING,
    LABEL,
    Statistics,
)
from skshap_gpu._models._ensemble import Member, Rounds, Units
from skshap_gpu._models._readers._catboost_file import Record, parse, save
from skshap_gpu._models._readers._catboost_statistics import (
    Element,
    players_of,
    read_statistics,
    trained_hashes,
)
from skshap_gpu._models._readers._library import (
    UNSEEN_LABEL,
    LabelSource,
    Library,
    Names,
    RefusedModelError,
    column_title,
    given_names,
    labelled_rows,
    parsing,
    plain_labels,
    require,
)
from skshap_gpu._models._readers._nodes import Nodes, build_forest, flatten

MODEL_CLASSES = ("CatBoostClassifier", "CatBoostRegressor", "CatBoostRanker", "CatBoost")

_GAPS_ARE_HIGH = 2  # the gap_rule of a numeric feature that reads NaN as infinity
# A test sends a row right if the row's value is above the border. If the test's hash is not -1, it
# instead sends a row right if the row's label has that hash.
_TEST = np.dtype([("feature", "i8"), ("border", "f8"), ("missing_left", "?"), ("hash", "i8")])
_LINKS = {
    "Logloss": LinkKind.LOGISTIC,
    "CrossEntropy": LinkKind.LOGISTIC,
    "MultiClass": LinkKind.SOFTMAX,
    "MultiClassOneVsAll": LinkKind.LOGISTIC_PER_CLASS,
    "MultiLogloss": LinkKind.LOGISTIC_PER_TARGET,
    "MultiCrossEntropy": LinkKind.LOGISTIC_PER_TARGET,
    "Poisson": LinkKind.LOG,
    "Tweedie": LinkKind.LOG,
    "RMSEWithUncertainty": LinkKind.MEAN_AND_LOG_DEVIATION,
}


def is_fitted(model: Any) -> bool:
    return bool(model.is_fitted())


def columns(model: Any) -> tuple[int, list[str]]:
    names = [name or str(column) for column, name in enumerate(model.feature_names_)]
    return len(names), names


def read(model: Any, table: LabelSource) -> Member:
    from catboost import CatBoostClassifier, CatBoostError

    if model.get_text_feature_indices() or model.get_embedding_feature_indices():
        raise RefusedModelError(
            "This CatBoost model has text or embedding features, and splits on numbers that it "
            "derives from them. Turn them into numeric columns first, and train it without "
            "text_features and embedding_features."
        )
    try:
        saved = save(model)
    except CatBoostError as error:
        raise RefusedModelError(
            f"CatBoost models are read from a saved form, and this one fails to save ({error}). "
            'That happens after sum_models with ctr_merge_policy="KeepAllTables". Pass the list of '
            "the models that were summed, which is explained as their mean."
        ) from None
    member = convert(saved, table)
    forest = member.forest
    is_binary = isinstance(model, CatBoostClassifier) and forest.n_outputs == 1
    if is_binary and forest.link != logistic():
        # A binary classifier applies the sigmoid whatever its loss is, even a custom one.
        forest = replace(forest, link=logistic())
    # The outputs need labels, or two targets would be mistaken for a classifier's two classes.
    has_targets = forest.link.kind is LinkKind.LOGISTIC_PER_TARGET
    targets = tuple(range(forest.n_outputs)) if has_targets else None
    return replace(member, forest=forest, rounds=Rounds.of(forest), output_labels=targets)


def _from_codes(member: Member, rows: Floats) -> Any:
    # CatBoost hashes an integer as the text of its digits, but refuses integers beyond int64. So
    # integer labels are passed as text.
    labels = {
        column: tuple(str(int(label)) if isinstance(label, int) else label for label in known)
        for column, known in member.rules.labels.items()
    }
    return labelled_rows(rows, labels, UNSEEN_LABEL)


def predict_raw(model: Any, member: Member, X: Any) -> Any:
    from catboost import CatBoost, Pool

    pool = Pool(X, cat_features=model.get_cat_feature_indices(), thread_count=1)
    # The base class's method is called because a ranker's predict takes no prediction type.
    return CatBoost.predict(model, pool, "RawFormulaVal", thread_count=1)


def convert(saved: bytes, table: LabelSource) -> Member:
    with parsing("CatBoost"):
        model, counts = parse(saved)
        trees, info = model["trees"], {entry["key"]: entry for entry in model["info"]}

        def document(key: str) -> dict[str, Any]:
            return json.loads(info[key]["value"] or "{}") if key in info else {}

        features, width = _Features(trees, counts), trees["n_outputs"]
        require(0 < width <= len(saved), "at least one output")
        _check_classes(document("class_params"), width)
        nodes = _nodes(trees, features.tests)
        labels = {
            c: _column_labels(table, c, features.names) for c in features.categorical.values()
        }
        statistics = features.statistics
        trained = {} if statistics is None else trained_hashes(statistics)
        nodes, hash_codes = _with_codes_for_hashes(nodes, labels, trained)
        loss = document("params").get("loss_function", {}).get("type")
        forest = build_forest(
            nodes,
            n_features=features.count + len(statistics or ()),
            players=None if statistics is None else players_of(statistics, features.count),
            base=np.zeros(width) + (trees["biases"] if len(trees["biases"]) else trees["bias"]),
            tree_output=np.zeros(len(trees["sizes"]), np.int64),
            float32_input=True,
            has_cover=bool(len(trees["leaf_weights"]) or not len(trees["sizes"])),
            link=Link(_LINKS.get(loss, LinkKind.IDENTITY)),
        )
        derived = np.arange(features.count, forest.n_features)
        require(np.isin(derived, forest.used_features).all(), "a split on every statistic")
    rules = InputRules(
        feature_names=features.names,
        labels=labels,
        hash_codes=hash_codes,
        integers_as_float32=frozenset({"array", "columns", "columns with floats"}),
    )
    return Member(forest, rules, statistics=statistics)


def _check_classes(classes: dict[str, Any], n_outputs: int) -> None:
    n_declared = max(classes.get("classes_count", 0), len(classes.get("class_names", ())))
    if 1 < n_outputs == len(classes.get("class_to_label", ())) < n_declared:
        raise RefusedModelError(
            f"This CatBoost model declares {n_declared} classes but was trained on {n_outputs}, so "
            "its raw output for the others is minus infinity. Train it without classes_count and "
            "class_names, or with rows of every class."
        )


# Trees


class _Features:
    """Maps CatBoost's features to the table's columns, and lists every test that a split can use.

    CatBoost numbers its numeric features and its categorical features separately.
    """

    def __init__(self, trees: Record, counts: list[Record]) -> None:
        numeric, categorical = trees["numeric"], trees["categorical"]
        self._numeric = {entry["index"]: entry for entry in numeric}
        self.categorical = {entry["index"]: entry["column"] for entry in categorical}
        names = {entry["column"]: entry["name"] for entry in [*numeric, *categorical]}
        self.count = len(numeric) + len(categorical)
        require(sorted(names) == list(range(self.count)), "one entry per feature")
        self.names: Names = given_names([names[c] or str(c) for c in range(self.count)], "")

        # A split refers to its test by a position in the list of all tests, which has this order.
        tests = [self._numeric_tests(entry["index"], entry["borders"]) for entry in numeric]
        for entry in trees["one_hot"]:
            hashes = entry["hashes"].astype(np.int64) % HASH_RANGE
            tests.append(_tests(self.categorical[entry["index"]], 0 * hashes, hashes=hashes))
        self.statistics: Statistics | None = None
        if listed := trees["statistics"]:
            self.statistics, places = read_statistics(listed, counts, self._elements)
            for entry, place in zip(listed, places, strict=True):
                tests.append(_tests(self.count + place, np.arange(len(entry["borders"]))))
        tests.append(_tests(0, np.zeros(1)))  # a placeholder, which the leaves refer to
        self.tests = np.frombuffer(b"".join(map(np.ndarray.tobytes, tests)), _TEST)

    def _numeric_tests(self, index: int, borders: NDArray[Any]) -> NDArray[Any]:
        entry = self._numeric[index]
        # Even where NaN is read as infinity, it is not above an infinite border, and goes left.
        missing_left = (entry["gap_rule"] != _GAPS_ARE_HIGH) | (borders == np.inf)
        return _tests(entry["column"], borders, missing_left)

    def _elements(self, projection: Record) -> tuple[Element, ...]:
        """Returns a projection's elements, in the order in which CatBoost hashes them."""
        elements: list[Element] = [
            (LABEL, self.categorical[index], 0) for index in projection["labels"].tolist()
        ]
        for index, border in projection["above"].tolist():
            ((column, _, missing_left, _),) = self._numeric_tests(
                index, np.array([border])
            ).tolist()
            elements.append((IS_ABOVE if missing_left else IS_ABOVE_OR_MISSING, column, border))
        for index, hashed in projection["has_label"].tolist():
            elements.append((HAS_LABEL, self.categorical[index], hashed))
        return tuple(elements)


def _tests(
    feature: int, borders: NDArray[Any], missing_left: Any = True, hashes: Any = -1
) -> NDArray[Any]:
    tests = np.empty(len(borders), _TEST)
    tests["feature"], tests["border"] = feature, borders
    tests["missing_left"], tests["hash"] = missing_left, hashes
    return tests


def _nodes(trees: Record, tests: NDArray[Any]) -> Nodes:
    values = trees["leaf_values"].reshape(-1, trees["n_outputs"])
    unfold = _nested_trees if len(trees["steps"]) else _symmetric_trees
    sizes, left, right, split, leaf = unfold(trees, len(values))
    numbers = trees["splits"][split[left != LEAF]]
    require(((numbers >= 0) & (numbers < len(tests) - 1)).all(), "a test for every split")
    test = np.full(len(left), -1)
    test[left != LEAF] = numbers
    weights = trees["leaf_weights"] if len(trees["leaf_weights"]) else np.ones(len(values))
    hashes = tests["hash"].take(test)
    is_one_hot = hashes >= 0
    return Nodes(
        tree_sizes=sizes,
        left=left,
        right=right,
        feature=tests["feature"].take(test),
        threshold=tests["border"].take(test),
        missing_left=tests["missing_left"].take(test),
        cover=weights.take(leaf),
        sums_covers=True,
        value=values.take(leaf, axis=0),
        value_columns=range(values.shape[1]),
        value_scale=trees["scale"],
        is_categorical=is_one_hot if is_one_hot.any() else None,
        member_node=np.flatnonzero(is_one_hot),
        # ``_with_codes_for_hashes`` later replaces these hashes with codes.
        member_code=hashes[is_one_hot],
    )


# The next two functions return the trees' sizes and four arrays over the nodes: the left child, the
# right child, the position among the model's splits, and the position among the model's leaves.
# Only one of the two positions is meaningful for any node.


def _symmetric_trees(trees: Record, n_leaves: int) -> tuple[Indices, ...]:
    """Unfolds symmetric trees into full binary trees, level by level.

    CatBoost lists the splits of a tree from the deepest level up, so the root's split is last.
    """
    depths = trees["sizes"].astype(np.int64)
    require(((depths >= 0) & (depths < 32)).all(), "depths within range")
    n_splits = 2**depths - 1
    require((n_splits + 1).sum() == n_leaves, "values for every leaf")
    tree, node = spread(sizes := 2 * n_splits + 1)
    left = np.where(node < n_splits[tree], 2 * node + 1, LEAF)
    level = np.frexp(node + 1)[1] - 1
    split = (trees["starts"] + depths - 1)[tree] - level
    leaf = (starts_of(n_splits + 1)[:-1] - n_splits)[tree] + node
    return sizes, left, left + 1, split, leaf.clip(0)


def _nested_trees(trees: Record, n_leaves: int) -> tuple[Indices, ...]:
    """Unfolds non-symmetric trees, in which a stored node has a step to each of its children.

    A step of 0 means that a row on that side ends with the stored node's own value. That can happen
    on one side only, so each stored node becomes two nodes here: a split, and a leaf for its value.
    """
    sizes, steps = trees["sizes"].astype(np.int64), trees["steps"].astype(np.int64)
    require((sizes > 0).all() and sizes.sum() == len(steps), "steps for every node")
    stored = spread(sizes)[1][:, None]
    children = np.full((len(steps), 2, 2), LEAF)
    children[:, 0] = np.where(steps > 0, 2 * (stored + steps), 2 * stored + 1)
    children[(steps == 0).all(axis=1), 0] = LEAF
    has_value = (steps == 0).any(axis=1)
    leaf = np.where(has_value, trees["leaf_of_node"].astype(np.int64) // trees["n_outputs"], 0)
    require((leaf < n_leaves).all(), "values for every leaf")
    left, right = children.reshape(-1, 2).T
    return 2 * sizes, left, right, np.arange(2 * len(steps)) // 2, np.repeat(leaf, 2)


# Labels


def _column_labels(table: LabelSource, column: int, names: Names) -> Labels:
    """Returns a categorical column's labels from the table, since the model stores only hashes."""
    try:
        levels = plain_labels(table.levels(column))
    except IndexError:
        raise RefusedModelError(f"X lacks the model's {column_title(column, names)}.") from None
    labels = tuple(int(x) if isinstance(x, float) and x.is_integer() else x for x in levels)
    for label in labels:
        if not isinstance(label, str | bytes | int):
            raise RefusedModelError(
                f"CatBoost takes only text and integers in a categorical column, but "
                f"{column_title(column, names)} holds {label!r}. Pass the labels used in training."
            )
    return labels


def _with_codes_for_hashes(
    nodes: Nodes, labels: dict[int, Labels], trained: dict[int, list[int]]
) -> tuple[Nodes, dict[int, dict[int, int]]]:
    """Returns the trees with codes in their category sets, and each column's code for each hash.

    A label's code is its position in ``labels``. A hash that a split tests or that is in
    ``trained``, but that belongs to none of the labels, gets a code after the labels' codes.
    """
    member_column = nodes.feature[nodes.member_node].tolist()
    tests = list(zip(member_column, nodes.member_code.tolist(), strict=True))
    codes_by_test: dict[tuple[int, Any], list[int]] = {}
    next_code = {column: len(labels[column]) for column in {*member_column, *trained}}
    for column in next_code:
        for code, label in enumerate(labels[column]):
            codes_by_test.setdefault((column, label_hash(label)), []).append(code)
    known = {(column, hashed) for column, hashes in trained.items() for hashed in hashes}
    for column, hashed in sorted(known.union(tests) - codes_by_test.keys()):
        codes_by_test[column, hashed] = [next_code[column]]
        next_code[column] += 1
    sets = [codes_by_test[test] for test in tests]
    nodes = replace(
        nodes,
        member_node=np.repeat(nodes.member_node, np.array([len(codes) for codes in sets], int)),
        member_code=flatten(sets, int),
    )
    hash_codes: dict[int, dict[int, int]] = {column: {} for column in labels}
    for (column, hashed), codes in codes_by_test.items():
        hash_codes[column][hashed] = codes[0]
    return nodes if nodes.is_categorical is None else nodes.mirrored(
        nodes.is_categorical
    ), hash_codes


# Files, predictions and training


def _load(saved: bytes) -> Any:
    import catboost

    # The file starts with four marker bytes and the size of the trees. If the file is shorter than
    # that size, CatBoost would read past its end.
    if len(saved) < 8 + int.from_bytes(saved[4:8], "little"):
        raise ValueError("it was cut short")
    return catboost.CatBoost().load_model(blob=saved)


def _predict(_: Any, outer: Any, method: str, X: Any, units: Units) -> Any:
    if (units, method) == ("probability", "predict"):
        return outer.predict(X, prediction_type="Probability")
    return getattr(outer, method)(X)


def _link_remedy(model: Any, link: Link) -> str:
    if type(model).__name__ != "CatBoost":
        return ""
    linked = "pass catboost.to_regressor(model), whose predict applies the link"
    if link.gives_probabilities:
        linked = 'set model_output="probability"'
    return f'A plain CatBoost predicts its raw output. Set model_output="raw", or {linked}.'


CATBOOST = Library(
    package="catboost",
    title="CatBoost",
    classes=MODEL_CLASSES,
    is_fitted=is_fitted,
    columns=columns,
    read=read,
    predict_raw=predict_raw,
    from_codes=_from_codes,
    loaders={".cbm": _load},
    offset="is added",
    predict=_predict,
    link_remedy=_link_remedy,
    # CatBoost's get_params returns copies of lists and dicts, which scikit-learn's clone refuses.
    clone=copy.deepcopy,
    always_takes_a_seed=True,
    # Given a validation set, CatBoost keeps the best round by default, so no patience is set.
    early_stopping=lambda _, X_val, y_val, patience: ({}, {"eval_set": (X_val, y_val)}),
)
