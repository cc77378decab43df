"""shap's dict of trees, in which any other library's model can be written down."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skshap_gpu._forest._covers import summed_covers
from skshap_gpu._forest._links import IDENTITY, PROBABILITY, Link, LinkKind, logistic
from skshap_gpu._forest._rules import InputRules
from skshap_gpu._forest._trees import LEAF, Forest
from skshap_gpu._models._ensemble import Member, Rounds
from skshap_gpu._models._readers._library import LabelSource, Library
from skshap_gpu._models._readers._nodes import Nodes, build_forest, flatten

_INDICES = ("children_left", "children_right", "children_default", "features")
_OLDER_KEYS = {"features": "feature", "thresholds": "threshold", "values": "value"}
_KEYS = ("trees", "base_offset", "input_dtype", "internal_dtype", "objective", "tree_output")
_COVER = "node_sample_weight"
# A split's weight may differ by this share from the sum of its leaves' weights, since a dump may
# have printed only a few digits.
_COVER_ROUNDING = 1e-3
_SQUARED_ERROR, _LOG_LOSS = "squared_error", "binary_crossentropy"

Tree = dict[str, NDArray[Any]]


def columns(model: Any) -> tuple[int, list[str]]:
    return _least_width(_trees(model)), []


def read(model: Any, table: LabelSource) -> Member:
    trees = _trees(model)
    joined = {key: flatten([tree[key] for tree in trees], float) for key in trees[0]}
    left, right, default, feature = (joined[key].astype(np.int64) for key in _INDICES)
    width, cover = trees[0]["values"].shape[1], joined[_COVER]
    base = _numbers(model.get("base_offset", 0), "base_offset").ravel()
    _expect(len(base) in (1, width), f"base_offset must be one number, or {width}")
    with np.errstate(over="ignore"):
        threshold = joined["thresholds"].astype(_float_type(model, "internal_dtype"))
    nodes = Nodes(
        tree_sizes=[len(tree["values"]) for tree in trees],
        left=left,
        right=right,
        feature=feature,
        threshold=threshold,
        missing_left=default == left,
        cover=cover,
        value=joined["values"].reshape(-1, width),
        value_columns=range(width),
    )
    forest = build_forest(
        nodes,
        n_features=_least_width(trees),
        base=np.zeros(width) + base,
        tree_output=np.zeros(len(trees), np.int64),
        float32_input=_float_type(model, "input_dtype") == np.float32,
        has_cover=all(tree[_COVER].any() or len(tree[_COVER]) == 1 for tree in trees),
        link=_link(model, width),
    )
    forest = _with_all_covers(forest)
    return Member(forest, InputRules(), rounds=Rounds.of(forest))


def check_loss(model: Any) -> None:
    """Raises ``ValueError`` if the model is a dict whose objective is not a supported loss."""
    objective = model.get("objective") if isinstance(model, dict) else None
    if objective not in (None, _SQUARED_ERROR, _LOG_LOSS):
        raise ValueError(
            f'The loss of a dict of trees is its objective, which must be "{_SQUARED_ERROR}" or '
            f'"{_LOG_LOSS}"; got {objective!r}. Name one of those, or explain the raw output.'
        )


def without_squared_error(model: Any) -> Any:
    """Returns a dict of trees without its squared-error objective, and any other model unchanged.

    That objective makes the dict a regressor here, but shap takes probabilities from
    ``tree_output`` whatever the objective is.
    """
    is_regressor = isinstance(model, dict) and model.get("objective") == _SQUARED_ERROR
    return model | {"objective": None} if is_regressor else model


def _with_all_covers(forest: Forest) -> Forest:
    """Returns the forest with each split that has no weight given the sum of its leaves' weights.

    If a split's weight contradicts its leaves, the covers are marked unusable, and only a
    background can weigh the branches.
    """
    given, summed = forest.cover, summed_covers(forest, forest.cover)
    agrees = (given == 0) | (np.abs(given - summed) <= _COVER_ROUNDING * summed)
    cover = np.where(given == 0, summed, given)
    return replace(forest, cover=cover, has_cover=forest.has_cover and bool(agrees.all()))


def _trees(model: Any) -> list[Tree]:
    _check_keys(model, _KEYS, "it")
    listed = model["trees"]
    _expect(isinstance(listed, list | tuple) and listed, "trees must be a list, and not empty")
    trees = [_tree(given, f"tree {number}") for number, given in enumerate(listed)]
    widths = {tree["values"].shape[1] for tree in trees}
    _expect(len(widths) == 1, "the values of every tree must have the same number of columns")
    return trees


def _tree(given: Any, title: str) -> Tree:
    _expect(isinstance(given, Mapping), f"{title} must be a dict of arrays")
    tree: Tree = {}
    keys = (*_INDICES, "thresholds", "values", _COVER)
    spelling = {key: _OLDER_KEYS[key] for key in _OLDER_KEYS.keys() - given.keys()}
    spelling = {key: older for key, older in spelling.items() if older in given}
    _check_keys(given, [spelling.get(key, key) for key in keys], title)
    for key in keys:
        cells = given.get(spelling.get(key, key))
        if cells is None and key == _COVER:
            cells = np.zeros(len(tree["values"]))
        _expect(cells is not None, f"{title} must have {key}")
        tree[key] = array = _numbers(cells, f"{key} of {title}")
        is_flat = array.ndim == 1 or (key == "values" and array.ndim == 2)
        _expect(
            is_flat and array.size and len(array) == len(tree["children_left"]),
            f"{key} of {title} must have one entry for each node",
        )
        if key in _INDICES:
            is_whole = (np.abs(array) < 2**31 - 1) & (array == np.round(array))
            _expect(is_whole.all(), f"{key} of {title} must hold 32-bit integers")
    for side in _INDICES[:2]:  # shap reads any negative child as "no child"
        tree[side] = np.maximum(tree[side], LEAF)
    left, right, default, _ = (tree[key] for key in _INDICES)
    _expect(((left == LEAF) == (right == LEAF)).all(), f"a leaf of {title} must have no child")
    is_child = (left == LEAF) | (default == left) | (default == right)
    _expect(is_child.all(), f"children_default of {title} must be one of each split's children")
    return tree | {"values": tree["values"].reshape(len(left), -1)}


def _check_keys(given: Mapping[Any, Any], known: Collection[str], title: str) -> None:
    """Raises ``ValueError`` for an unknown key.

    A dict has no prediction of its own, so no later check could show that a key was ignored.
    """
    for key in (key for key in given if key not in known):
        meant = difflib.get_close_matches(str(key), set(known) - given.keys(), 1, 0.8)
        remedy = f"Rename it to {meant[0]!r}" if meant else "Remove it if it changes no prediction"
        raise ValueError(
            f"This dict of trees is not valid: {title} has the unknown key {key!r}. {remedy}. The "
            f"keys are {', '.join(known)}."
        )


def _least_width(trees: list[Tree]) -> int:
    used = (tree["features"][tree["children_left"] != LEAF] for tree in trees)
    return 1 + int(max(features.max(initial=0) for features in used))


def _numbers(cells: Any, title: str) -> NDArray[np.float64]:
    try:
        array = np.asarray(cells)
    except ValueError:  # the rows of ``cells`` differ in length
        array = np.array(None)
    _expect(array.dtype.kind in "iuf", f"{title} must hold numbers")
    return array.astype(np.float64)


def _float_type(model: Any, key: str) -> np.dtype[Any]:
    given = model.get(key, np.float64)
    known = (np.float32, np.float64, float, "float32", "float64")
    _expect(isinstance(given, type | str | np.dtype) and given in known, f"{key} must be a float")
    return np.dtype(given)


def _link(model: Any, width: int) -> Link:
    """Returns the dict's link. As in shap, the objective decides the loss, and not tree_output."""
    objective, units = model.get("objective"), str(model.get("tree_output") or "raw_value")
    log_odds = logistic() if width == 1 else Link(LinkKind.LOGISTIC_PER_CLASS)
    if objective == _SQUARED_ERROR:
        return IDENTITY
    if objective == _LOG_LOSS and units == "raw_value":
        return log_odds
    # An objective that is not known here may have any link and any loss.
    if objective is not None and units == "raw_value":
        return Link.other(f"that of {objective}")
    links = {"raw_value": IDENTITY, "probability": PROBABILITY, "log_odds": log_odds}
    return links.get(units, Link.other(f"that of {units}"))


def _expect(condition: object, rule: str) -> None:
    if not condition:
        raise ValueError(f"This dict of trees is not valid: {rule}.")


TREE_DICTS = Library(
    package="builtins",
    title="dict of trees",
    classes=("dict",),
    takes=lambda model: "trees" in model,
    is_fitted=lambda model: True,
    columns=columns,
    states_width=lambda model: False,
    read=read,
    predict_raw=None,
    predicts_all_trees=lambda model: False,  # a dict has no predict method
)
