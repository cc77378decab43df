"""treelite 4, the format in which cuML and others hand over their forests."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from skshap_gpu._common import Flags, Floats, spread, starts_of
from skshap_gpu._forest._links import LOGISTIC_KINDS, Link, LinkKind
from skshap_gpu._forest._rules import InputRules
from skshap_gpu._forest._trees import LEAF
from skshap_gpu._models._ensemble import Member
from skshap_gpu._models._readers._library import (
    LabelSource,
    Library,
    RefusedModelError,
    Release,
    parsing,
    require,
)
from skshap_gpu._models._readers._nodes import Nodes, build_forest, flatten

_NEWEST_KNOWN = (4,)  # the format changes with the major version
_NUMERIC, _CATEGORICAL = 1, 2
_LESS, _AT_MOST, _GREATER, _AT_LEAST = 2, 3, 4, 5
_LINKS = {
    "identity": LinkKind.IDENTITY,
    "identity_multiclass": LinkKind.PROBABILITY,
    "sigmoid": LinkKind.LOGISTIC,
    "multiclass_ova": LinkKind.LOGISTIC_PER_CLASS,
    "softmax": LinkKind.SOFTMAX,
    "exponential": LinkKind.LOG,
    "logarithm_one_plus_exp": LinkKind.SOFTPLUS,
    "hinge": LinkKind.HINGE,
    "signed_square": LinkKind.SQUARE_ROOT,
}


class _Trees:
    """Reads the fields of a treelite model's trees, each as one array over all the nodes."""

    def __init__(self, model: Any) -> None:
        self._trees = [model.get_tree_accessor(number) for number in range(model.num_tree)]
        self.sizes = np.array(list(map(len, self._each("cleft"))), np.int64)

    def _each(self, name: str) -> list[Any]:
        return [tree.get_field(name) for tree in self._trees]

    def field(self, name: str, dtype: type = int) -> NDArray[Any]:
        found = self._each(name)
        require(np.array_equal(list(map(len, found)), self.sizes), f"{name} for every node")
        return flatten(found, dtype)

    def lists(self, name: str, where: Flags, dtype: type) -> tuple[NDArray[Any], NDArray[Any]]:
        """Returns the items of a list field at the nodes in ``where``, and each item's node."""
        stored = self._each(name)
        lengths = np.array(list(map(len, stored)), np.int64)
        begin, end = self.field(f"{name}_begin")[where], self.field(f"{name}_end")[where]
        is_inside = (begin >= 0) & (begin <= end) & (end <= lengths.repeat(self.sizes)[where])
        require(is_inside.all(), f"each node's part of {name} to lie within it")
        owner, place = spread(end - begin)
        first = starts_of(lengths)[:-1].repeat(self.sizes)[where] + begin
        return flatten(stored, dtype)[first[owner] + place], np.flatnonzero(where)[owner]

    def cover(self) -> Floats | None:
        for name in ("sum_hess", "data_count"):
            if flatten(self._each(f"{name}_present"), bool).sum() == self.sizes.sum():
                return self.field(name, float)
        return None


def read(model: Any, table: LabelSource) -> Member:
    header = model.get_header_accessor().get_field
    with parsing("treelite", Release((int(header("major_ver")[0]),), _NEWEST_KNOWN)):
        trees = _Trees(model)
        exists, (n_targets, n_classes) = _outputs(model), header("leaf_vector_shape")
        # A tree whose leaves hold every target has the target -1, and likewise for classes.
        targets, classes = header("target_id").clip(0), header("class_id").clip(0)
        tree_output = starts_of(header("num_class"))[targets] + classes
        held = exists[:n_targets, :n_classes].ravel()
        require(n_targets == 1 or n_classes == exists.shape[1], "leaves with every class")
        value = _leaves(trees, len(held))[:, held]
        if header("average_tree_output")[0]:
            value /= np.bincount(tree_output)[tree_output].repeat(trees.sizes)[:, None]
        cover = trees.cover()
        forest = build_forest(
            _nodes(trees, value, np.ones(len(value)) if cover is None else cover),
            n_features=model.num_feature,
            base=header("base_scores")[exists.ravel()].astype(np.float64),
            tree_output=tree_output,
            float32_input=model.input_type == "float32",
            has_cover=cover is not None,
            link=_link(header("postprocessor"), float(header("sigmoid_alpha")[0]), len(exists)),
        )
    rules = InputRules(sparse_absent="missing")
    return Member(forest, rules, sums_in_float32=model.output_type == "float32")


def _outputs(model: Any) -> Flags:
    """Returns which (target, class) pairs exist, as treelite pads targets to one length."""
    counts = model.get_header_accessor().get_field("num_class")
    return np.arange(counts.max()) < counts[:, None]


def _link(postprocessor: str, slope: float, n_targets: int) -> Link:
    if (kind := _LINKS.get(postprocessor)) is None:
        return Link.other(postprocessor)
    if n_targets > 1 and kind is LinkKind.SOFTMAX:
        return Link.other("softmax per target")
    if n_targets > 1 and kind is LinkKind.LOGISTIC:
        kind = LinkKind.LOGISTIC_PER_TARGET
    return Link(kind, slope if kind in LOGISTIC_KINDS else 1.0)


def _leaves(trees: _Trees, width: int) -> Floats:
    is_leaf = trees.field("cleft") == LEAF
    value = np.zeros((len(is_leaf), width))
    value[:, 0] = trees.field("leaf_value", float)
    numbers, nodes = trees.lists("leaf_vector", is_leaf, float)
    is_whole = np.array_equal(nodes, np.flatnonzero(is_leaf).repeat(width))
    require(is_whole or width == 1, "every output in every leaf")
    value[nodes[::width]] = numbers.reshape(-1, width)
    return value


def _nodes(trees: _Trees, value: Floats, cover: Floats) -> Nodes:
    kind, test = trees.field("node_type"), trees.field("cmp")
    is_numeric, is_categorical = kind == _NUMERIC, kind == _CATEGORICAL
    if not np.isin(test[is_numeric], (_LESS, _AT_MOST, _GREATER, _AT_LEAST)).all():
        raise RefusedModelError(
            "This treelite model tests a number for equality, which is no threshold. Build that "
            "split as a categorical test."
        )
    threshold = trees.field("threshold", float)
    is_strict = np.isin(test, (_LESS, _AT_LEAST))
    # Nothing is below -inf, so such a split gets an infinite threshold and has its sides exchanged.
    never_below = is_numeric & is_strict & (threshold == -np.inf)
    threshold = np.where(is_strict, np.nextafter(threshold, -np.inf), threshold)
    codes, owners = trees.lists("category_list", is_categorical, int)
    lists_right = is_categorical & trees.field("category_list_right_child", bool)
    return Nodes(
        tree_sizes=trees.sizes,
        left=trees.field("cleft"),
        right=trees.field("cright"),
        feature=trees.field("split_index"),
        threshold=np.where(never_below, np.inf, threshold),
        missing_left=trees.field("default_left", bool),
        cover=cover,
        value=value,
        value_columns=range(value.shape[1]),
        is_categorical=is_categorical,
        member_node=owners,
        member_code=codes,
    ).mirrored(lists_right | ((is_numeric & (test >= _GREATER)) ^ never_below))


def _predict(model: Any, X: Any, is_raw: bool) -> Any:
    from treelite import gtil

    X = sparse.csr_matrix(X) if sparse.issparse(X) else np.asarray(X)
    predicted = gtil.predict(model, X, nthread=1, pred_margin=is_raw)
    return predicted[:, _outputs(model)]


TREELITE = Library(
    package="treelite",
    title="treelite",
    classes=("Model",),
    is_fitted=lambda model: True,
    columns=lambda model: (model.num_feature, []),
    read=read,
    predict_raw=lambda model, member, rows: _predict(model, rows, is_raw=True),
    predict=lambda model, outer, method, X, units: _predict(model, X, units == "raw"),
    lives_in_a_session=True,
)
