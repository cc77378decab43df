"""LightGBM 4, from the text that a Booster saves."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from itertools import compress, repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.utils.validation import has_fit_parameter

from skshap_gpu._common import Floats, Indices, spread, starts_of, warn
from skshap_gpu._forest._links import LOGISTIC_KINDS, Link, LinkKind
from skshap_gpu._forest._rules import Holder, InputRules, Labels
from skshap_gpu._forest._trees import LEAF, ZERO_BAND, Forest
from skshap_gpu._models._ensemble import Member, Rounds
from skshap_gpu._models._readers._library import (
    LabelSource,
    Library,
    ModelSettings,
    Names,
    RefusedModelError,
    Release,
    column_title,
    given_names,
    levels_as_trained,
    major_and_minor,
    parsing,
    require,
)
from skshap_gpu._models._readers._nodes import Nodes, bitset_members, build_forest
from skshap_gpu._models._rounding import OBJECT_ARRAY, OTHER_FRAME

MODEL_CLASSES = ("LGBMClassifier", "LGBMRegressor", "LGBMRanker", "LGBMModel", "Booster")

_NEWEST_KNOWN = (4,)  # the format changes with the major version

Fields = dict[str, str]

_LINKS = {
    "binary": LinkKind.LOGISTIC,
    "cross_entropy": LinkKind.LOGISTIC,
    "cross_entropy_lambda": LinkKind.SOFTPLUS,
    "multiclass": LinkKind.SOFTMAX,
    "multiclassova": LinkKind.LOGISTIC_PER_CLASS,
    "poisson": LinkKind.LOG,
    "gamma": LinkKind.LOG,
    "tweedie": LinkKind.LOG,
    **dict.fromkeys(
        ("regression", "regression_l1", "huber", "fair", "quantile", "mape"), LinkKind.IDENTITY
    ),
    **dict.fromkeys(("lambdarank", "rank_xendcg", "custom"), LinkKind.IDENTITY),
}
_PARAMETERS = re.compile(r"\nparameters:\n(\[\w+: .*\]\n|\n)*end of parameters\n")
_MAX_OUTPUTS = 2**20
# The flags in a split's decision_type, and the values of its bits for the kind of missing value.
_CATEGORICAL, _DEFAULT_LEFT = 1, 2
_NOTHING_IS_MISSING, _ZERO_IS_MISSING = 0, 1


def is_fitted(model: Any) -> bool:
    return _is_booster(model) or model.__sklearn_is_fitted__()


def columns(model: Any) -> tuple[int, list[str]]:
    booster = model if _is_booster(model) else model.booster_
    return booster.num_feature(), booster.feature_name()


def read(model: Any, table: LabelSource) -> Member:
    import lightgbm

    booster, rounded = model, [OBJECT_ARRAY]
    if not _is_booster(model):
        # Before 4.7, an estimator converts every frame that is not from pandas to an array.
        makes_array = major_and_minor(lightgbm.__version__) < (4, 7)
        booster, rounded = model.booster_, [OTHER_FRAME] * makes_array
    _warn_of_cut_predictions(model)
    member = convert(booster.model_to_string(num_iteration=-1), table, rounded=rounded)
    # LightGBM's own predict stops at the best round.
    return member.with_rounds(booster.best_iteration) if booster.best_iteration > 0 else member


def predict_raw(model: Any, member: Member, X: Any) -> Any:
    import lightgbm

    assert member.rounds is not None
    n_rounds = member.forest.n_trees // member.forest.n_outputs
    raw: Any
    settings: dict[str, Any] = {"num_iteration": n_rounds, "raw_score": True, "num_threads": 1}
    if _is_booster(model):
        raw = lightgbm.Booster.predict(model, X, **settings)
    elif getattr(X, "dtype", None) == np.float64:
        raw = model.booster_.predict(X, **settings)
    else:  # The estimator converts some tables before its Booster sees them.
        raw = lightgbm.LGBMModel.predict(model, X, pred_early_stop=False, **settings)
    return raw / max(n_rounds, 1) if member.rounds.is_mean else raw


def convert(
    text: str,
    table: LabelSource,
    library: str = "LightGBM",
    link: Link | None = None,
    rounded: Iterable[Holder] = (),
) -> Member:
    """Returns the member for a model's saved text, with every round that the model stores.

    ``link``, if given, replaces the objective's link. ``rounded`` lists the kinds of table, besides
    arrays and lists, that the model rounds to float32 unless they hold floats.
    """
    stated = re.search(r"^version=v(\d+)$", text[: text.find("\n\n")], re.MULTILINE)
    with parsing(library, stated and Release((int(stated[1]),), _NEWEST_KNOWN)):
        body, footer = text.split("\nend of trees\n", 1)
        header = _header(body)
        forest = _forest(header, _Trees(body), link or _link(header))
        all_names, ranges = header["feature_names"].split(" "), header["feature_infos"].split(" ")
        require(len(all_names) == len(ranges) == forest.n_features, "one name per feature")
        names = given_names(all_names, "Column_", "")
        label_lists = json.loads(footer.rsplit("\npandas_categorical:", 1)[1])
        labels = _labels(label_lists, ranges, _declared_categorical(footer), table, names)
    rules = InputRules(
        feature_names=names,
        spaces_as_underscores=True,
        labels=labels,
        arrays_hold_codes=True,
        integers_as_float32=frozenset({"array", "list", *rounded}),
    )
    is_mean = "average_output" in header
    rounds = Rounds.of(forest, forest.n_outputs, is_mean=is_mean, limit_counts_rounds=True)
    return Member(forest, rules, rounds=rounds)


def _may_skip_trees(model: Any) -> bool:
    # A Booster's predict ignores the parameters that the Booster was trained with.
    params = {} if _is_booster(model) else model.get_params()
    return str(params.get("pred_early_stop")).lower() in ("true", "+")


def _warn_of_cut_predictions(model: Any) -> None:
    if _may_skip_trees(model):
        warn(
            "This LightGBM model has pred_early_stop, so its predict may skip a row's last trees. "
            "The values explain all the trees, and add up to "
            "predict(raw_score=True, pred_early_stop=False)."
        )


def _is_booster(model: Any) -> bool:
    return hasattr(model, "model_to_string")


def _header(text: str) -> Fields:
    lines = text.partition("\n\n")[0].split("\n")
    return {key: value for key, _, value in (line.partition("=") for line in lines)}


# Trees


class _Trees:
    """Reads the text of a model's trees, one field of all the trees at a time."""

    def __init__(self, text: str) -> None:
        self._text, self._count = text, text.count("\nTree=")

    def __len__(self) -> int:
        return self._count

    def lines(self, key: str) -> list[str]:
        return re.findall(f"\n{key}=(.*)", self._text)

    def numbers(self, key: str, counts: Indices, dtype: type = int) -> NDArray[Any]:
        """Returns the numbers of one field, end to end over the trees that have the field.

        ``counts`` says how many numbers each of those trees must have.
        """
        lines = self.lines(key)
        require(len(lines) == len(counts), f"{key} in every tree")
        lines, counts = list(compress(lines, counts.tolist())), counts[counts != 0]
        n_spaces = list(map(str.count, lines, repeat(" ")))
        require(all(lines) and np.array_equal(n_spaces, counts - 1), f"all the entries of {key}")
        numbers = np.loadtxt([" ".join(lines)], comments=None, ndmin=1) if lines else np.empty(0)
        require(len(numbers) == counts.sum(), f"all the entries of {key}")
        require(dtype is float or (numbers == numbers.astype(np.int64)).all(), f"integers in {key}")
        return numbers if dtype is float else numbers.astype(np.int64)

    def one_each(self, key: str) -> Indices:
        return self.numbers(key, np.ones(len(self), np.int64))


def _link(header: Fields) -> Link:
    objective, *options = header.get("objective", "custom").split(" ")
    settings = {key: value for key, _, value in (option.partition(":") for option in options)}
    kind = LinkKind.SQUARE_ROOT if "sqrt" in settings else _LINKS.get(objective)
    if kind is None:
        return Link.other(f"that of {objective}")
    return Link(kind, float(settings.get("sigmoid", 1)) if kind in LOGISTIC_KINDS else 1.0)


def _forest(header: Fields, trees: _Trees, link: Link) -> Forest:
    if any(map(int, set(trees.lines("is_linear")))):
        raise RefusedModelError(
            "This LightGBM model has linear models in its leaves, which tree SHAP cannot "
            "explain. Train it with linear_tree=False."
        )
    n_outputs = int(header["num_tree_per_iteration"])
    require(0 < n_outputs <= _MAX_OUTPUTS and len(trees) % n_outputs == 0, "whole rounds")
    return build_forest(
        _nodes(trees, _divisor(header, len(trees))),
        n_features=int(header["max_feature_idx"]) + 1,
        base=np.zeros(n_outputs),  # The first trees' leaves hold the starting average.
        tree_output=np.arange(len(trees)) % n_outputs,
        truncates_negatives=True,
        link=link,
    )


def _divisor(header: Fields, n_trees: int) -> int:
    """Returns what to divide the leaves by, since random-forest mode averages the rounds.

    LightGBM's ``raw_score`` sums the rounds even in that mode, but its ``predict`` averages them.
    """
    rounds = n_trees // int(header["num_tree_per_iteration"])
    return max(rounds, 1) if "average_output" in header else 1


def _nodes(trees: _Trees, divisor: int) -> Nodes:
    """Returns each tree as its splits followed by its leaves."""
    n_leaves = trees.one_each("num_leaves")
    require((n_leaves > 0).all(), "a leaf in every tree")
    leaf_value = trees.numbers("leaf_value", n_leaves, float) / divisor
    n_splits = n_leaves - 1
    is_split = np.repeat(np.tile([True, False], len(trees)), np.c_[n_splits, n_leaves].ravel())

    def splits(key: str, dtype: type) -> NDArray[Any]:
        return trees.numbers(key, n_splits, dtype)

    def children(key: str) -> Indices:
        child, first_leaf = splits(key, int), np.repeat(n_splits, n_splits)
        return np.where(child < 0, first_leaf + ~child, child)

    def per_node(at_splits: NDArray[Any], at_leaves: Any = 0) -> NDArray[Any]:
        merged = np.empty(len(is_split), at_splits.dtype)
        merged[is_split], merged[~is_split] = at_splits, at_leaves
        return merged

    decision, threshold = splits("decision_type", int), splits("threshold", float)
    is_categorical = (decision & _CATEGORICAL) != 0
    missing_type = (decision >> 2) & 3
    # At a split where nothing counts as missing, NaN is read as zero. At a categorical split, NaN
    # goes right.
    missing_left = ~is_categorical & np.where(
        missing_type == _NOTHING_IS_MISSING, threshold >= 0, (decision & _DEFAULT_LEFT) != 0
    )
    # LightGBM 4.0 saves no count for a tree that is a single leaf.
    leaf_count = np.ones(len(leaf_value))
    leaf_count[np.repeat(n_splits > 0, n_leaves)] = trees.numbers(
        "leaf_count", np.where(n_splits > 0, n_leaves, 0), float
    )
    member_set, member_code = _category_sets(trees, threshold[is_categorical])
    return Nodes(
        tree_sizes=n_splits + n_leaves,
        left=per_node(children("left_child"), LEAF),
        right=per_node(children("right_child"), LEAF),
        feature=per_node(splits("split_feature", int)),
        threshold=per_node(_outside_zero_band(threshold)),
        missing_left=per_node(missing_left),
        cover=per_node(splits("internal_count", float), leaf_count),
        value=per_node(np.zeros(len(decision)), leaf_value),
        is_categorical=per_node(is_categorical),
        zero_is_missing=per_node(~is_categorical & (missing_type == _ZERO_IS_MISSING)),
        member_node=np.flatnonzero(is_split)[is_categorical][member_set],
        member_code=member_code,
    )


def _outside_zero_band(threshold: Floats) -> Floats:
    """Moves thresholds so that every tiny value goes where zero goes, as it does in LightGBM."""
    edge = np.where(threshold >= 0, ZERO_BAND, np.nextafter(-ZERO_BAND, -1))
    return np.where(np.abs(threshold) <= ZERO_BAND, edge, threshold)


def _category_sets(trees: _Trees, set_numbers: Floats) -> tuple[Indices, Indices]:
    """Returns (set, category) pairs, with the sets numbered through all the categorical splits."""
    n_sets = trees.one_each("num_cat")
    n_sets = n_sets[n_sets != 0]
    bounds, first = trees.numbers("cat_boundaries", n_sets + 1), starts_of(n_sets + 1)
    set_sizes = np.delete(np.diff(bounds), first[1:-1] - 1)
    require((bounds[first[:-1]] == 0).all() and (set_sizes >= 0).all(), "ordered bitsets")
    words = trees.numbers("cat_threshold", bounds[first[1:] - 1])
    in_order = spread(n_sets)[1]
    require(np.array_equal(set_numbers, in_order), "one bitset per categorical split, in order")
    return bitset_members(words, starts_of(set_sizes))


# Labels


def _labels(
    label_lists: list[list[Any]] | None,
    ranges: list[str],
    declared: set[int],
    table: LabelSource,
    names: Names,
) -> dict[int, Labels]:
    in_table = sorted(column for column in table.label_columns if column < len(ranges))
    categorical = declared | {c for c, seen in enumerate(ranges) if seen[0] not in "[n"}
    if label_lists is None:
        # The model was trained on an array, so LightGBM reads a categorical column by that column's
        # own codes.
        return {
            column: levels_as_trained(table, column, _highest_seen(ranges[column]), names)
            for column in in_table
            if column in categorical or table.declared_levels(column) is not None
        }
    if not label_lists:
        return {}
    lists = [tuple(map(_hashable, labels)) for labels in label_lists]
    typed = [column for column in in_table if table.declared_levels(column) is not None]
    sizes = [len(labels) for labels in lists]
    # The model does not say which columns the lists belong to, only that they are in order.
    for columns in (
        typed,
        in_table,
        sorted(categorical | set(in_table)),
        _only_possible_columns(sizes, ranges),
    ):
        if (
            len(columns) == len(lists)
            and set(typed) <= set(columns)
            and all(_holds_codes(ranges[c], size) for c, size in zip(columns, sizes, strict=True))
        ):
            return dict(zip(columns, lists, strict=True))
    if not in_table:
        # The table holds only codes, which need no labels.
        return {}
    raise RefusedModelError(
        f"This LightGBM model was trained with {len(lists)} categorical column(s), which cannot "
        f"be matched to those of X ({', '.join(column_title(c, names) for c in in_table)}). Pass "
        "the columns in their training order, with the category dtype on exactly those that had it."
    )


def _hashable(label: Any) -> Any:
    """Turns the lists that JSON made of tuples back into tuples."""
    require(not isinstance(label, dict), "labels that are text or numbers")
    return tuple(map(_hashable, label)) if isinstance(label, list) else label


def _declared_categorical(footer: str) -> set[int]:
    """Returns the columns that were declared categorical in training.

    The features' ranges do not show them all, since a nearly constant column has no range.
    """
    listed = footer.partition("\n[categorical_feature: ")[2].partition("]")[0]
    return {int(word) for word in listed.split(",") if word.isdecimal()}


def _seen_values(seen: str) -> list[float]:
    """Returns the values that a feature's entry in ``feature_infos`` mentions.

    The entry is "[lowest:highest]", or "code:code:..." with -1 for missing, or "none".
    """
    if seen == "none":
        return []
    values = [float(word) for word in seen.strip("[]").split(":")]
    return values if seen.startswith("[") else [value for value in values if value >= 0]


def _highest_seen(seen: str) -> int:
    return int(min(max(_seen_values(seen), default=-1), 2**63))


def _holds_codes(seen: str, n_labels: int) -> bool:
    return all(value.is_integer() and 0 <= value < n_labels for value in _seen_values(seen))


def _only_possible_columns(sizes: list[int], ranges: list[str]) -> list[int]:
    """Returns the columns that could hold the codes of lists of labels with these ``sizes``.

    The result is empty unless exactly one choice of columns fits.
    """

    def first_fit(sizes: Iterable[int], columns: Iterable[int]) -> list[int]:
        remaining = iter(columns)
        return [next((c for c in remaining if _holds_codes(ranges[c], n)), -1) for n in sizes]

    earliest = first_fit(sizes, range(len(ranges)))
    latest = first_fit(reversed(sizes), reversed(range(len(ranges))))[::-1]
    return earliest if earliest == latest and -1 not in earliest else []


# Files and training


def _load(saved: bytes) -> Any:
    import lightgbm

    # LightGBM ends the process if the list of parameters is broken, or if the trees are not at the
    # byte offsets that tree_sizes gives, as after a change of line endings. LightGBM can load a
    # model without tree_sizes, so that line is removed.
    text = re.sub(r"\ntree_sizes=.*", "", saved.decode().replace("\r\n", "\n"), count=1)
    require(
        "\nend of trees\n" in text and "\0" not in text and _PARAMETERS.search(text), "a whole file"
    )
    return lightgbm.Booster(model_str=text)


def _early_stopping(model: Any, X_val: Any, y_val: Any, patience: int | None) -> ModelSettings:
    params = {"early_stopping_round": patience} if patience else {}
    if has_fit_parameter(model, "eval_X"):
        return params, {"eval_X": X_val, "eval_y": y_val}
    return params, {"eval_set": [(X_val, y_val)]}


def _declare_categories(
    categorical: list[int], _: int, names: Names, is_pandas: bool
) -> ModelSettings:
    told = {"categorical_feature": categorical, "feature_name": list(names or ())}
    return {}, {name: value for name, value in told.items() if value and not is_pandas}


LIGHTGBM = Library(
    package="lightgbm",
    title="LightGBM",
    classes=MODEL_CLASSES,
    is_fitted=is_fitted,
    columns=columns,
    read=read,
    predict_raw=predict_raw,
    loaders={".txt": _load},
    renames_spaces=True,
    offset="is added",
    predicts_all_trees=lambda model: not _may_skip_trees(model),
    illegal_in_names=re.compile(r'[\[\]{}:,"]|[^\S ]|^$'),
    splits_on_categories=True,
    # LightGBM 4.7 codes the classes of y, but not those of eval_y.
    needs_class_codes=lambda has_validation_set: has_validation_set,
    early_stopping=_early_stopping,
    declare_categories=_declare_categories,
)
