"""The arguments of a model's ``fit`` that refer to rows: weights, offsets, a ranker's queries and
validation sets. They have to follow the rows into a fold, and through the coding of labels."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from typing import Any, Literal

import numpy as np
from scipy import sparse

from skshap_gpu._common import Indices, is_listing, spread
from skshap_gpu._inputs._segments import find_segments
from skshap_gpu._inputs._table import Table

Params = dict[str, Any]

# These are never by row, even where their length happens to be the number of rows.
_NOT_BY_ROW = (
    *("callbacks", "cat_features", "categorical_feature", "feature_name", "feature_weights"),
    *("base_margin_eval_set", "sample_weight_eval_set", "sample_weight_val"),
)
# These have an entry for each validation set, which has a value for each of that set's rows.
_BY_VALIDATION_ROW = (
    *("eval_y", "eval_sample_weight", "eval_init_score", "eval_qid"),
    *("base_margin_eval_set", "sample_weight_eval_set", "sample_weight_val"),
)


def bare_name(name: str) -> str:
    """Returns an argument's name without those of the pipeline's steps that lead to the model."""
    return name.rpartition("__")[2]


def named(params: Params, *bare_names: str) -> Any:
    """Returns the last argument that has one of these names, or None."""
    return next((params[key] for key in reversed(params) if bare_name(key) in bare_names), None)


def find_queries(params: Params, table: Table, is_ranker: bool) -> Indices | None:
    """Returns each row's query, if the model is given any."""
    if (sizes := named(params, "group")) is not None:
        return spread(np.asarray(sizes, np.int64))[0]
    labels = named(params, "qid", "group_id")
    if labels is None and is_ranker and "qid" in (header := table.header or ()):
        labels = table.column(header.index("qid"))
    return None if labels is None else np.asarray(find_segments(labels, table.n_rows).of_row, int)


def for_rows(params: Params, rows: Indices, n_rows: int, queries: Indices | None) -> Params:
    """Returns the arguments for a model that is trained on some ``rows`` of ``n_rows``."""
    pairs = named(params, "pairs")
    if pairs is not None:
        places = np.full(n_rows, -1)
        places[rows] = np.arange(len(rows))
        pairs = places[np.asarray(pairs, np.int64)]

    def cut(name: str, value: Any) -> Any:
        if name == "callbacks":  # which keep state, such as the log of the user's own model
            return _own_copy(value)
        if name in ("pairs", "pairs_weight"):
            return (pairs if name == "pairs" else np.asarray(value))[(pairs >= 0).all(axis=1)]
        is_listed = is_listing(value) and not sparse.issparse(value)
        if not is_listed or name in _NOT_BY_ROW or name.startswith("eval_"):
            return value
        if name in ("init_score", "base_margin") and np.ndim(value) == 1 and len(value) > n_rows:
            # For several outputs, LightGBM lists one output after another, and XGBoost one row.
            order: Literal["F", "C"] = "F" if name == "init_score" else "C"
            return np.asarray(value).reshape((n_rows, -1), order=order)[rows].ravel(order)
        if queries is not None:
            present, sizes = np.unique(queries[rows], return_counts=True)
            if name == "group":
                return sizes
            if len(value) == queries.max() + 1 < n_rows:  # as XGBoost takes a ranker's weights
                return np.asarray(value)[present]
        return np.asarray(value)[rows] if len(value) == n_rows else value

    return {name: cut(bare_name(name), value) for name, value in params.items()}


def _own_copy(value: Any) -> Any:
    """Returns a deep copy that shares whatever cannot be copied, such as an open file."""
    try:
        return copy.deepcopy(value)
    except Exception:  # the error depends on what is held
        if isinstance(value, list | tuple):
            return type(value)(map(_own_copy, value))
    try:
        twin = copy.copy(value)
        vars(twin).update({name: _own_copy(part) for name, part in vars(value).items()})
    except Exception:
        return value
    return twin


def validation_columns(params: Params, X_val: Any) -> Iterator[tuple[str, Any, Any]]:
    """Yields each validation set's labels, weights and offsets, after their name and their X."""
    tables = [] if X_val is None else [X_val]
    if (sets := named(params, "eval_set")) is not None:
        pairs = [sets] if _is_one_set(sets) else sets
        pairs = [pair if isinstance(pair, tuple | list) else (pair, None) for pair in pairs]
        yield from (("y_val", pair[0], pair[1]) for pair in pairs if len(pair) == 2)
        tables = [pair[0] for pair in pairs if pair]
    elif (given := named(params, "eval_X")) is not None:
        tables = list(given) if isinstance(given, tuple) else [given]
    for name, value in params.items():
        if bare_name(name) in _BY_VALIDATION_ROW:
            columns = value if isinstance(value, tuple | list) else [value]
            yield from ((name, *pair) for pair in zip(tables, columns, strict=False))


def _is_one_set(eval_set: Any) -> bool:
    if isinstance(eval_set, tuple):
        return len(eval_set) == 2 and not isinstance(eval_set[0], tuple)
    return not isinstance(eval_set, list)


def find_validation_sets(params: Params) -> str | None:
    """Returns the name of an argument that gives the model's library validation sets."""
    return next((name for name in params if bare_name(name) in ("eval_set", "eval_X")), None)


def with_validation_sets(
    params: Params,
    change_X: Callable[[Any], Any] = lambda X: X,
    change_y: Callable[[Any], Any] = lambda y: y,
) -> Params:
    """Returns the arguments with each validation set changed, as X or y has been."""

    def change_pair(pair: Any) -> Any:
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise ValueError(
                f"eval_set holds a {type(pair).__name__}, whose labels cannot be coded as those of "
                "X and y are. Pass eval_set=[(X_val, y_val)], or X_val and y_val."
            )
        return change_X(pair[0]), change_y(pair[1])

    def change(name: str, value: Any) -> Any:
        if name == "eval_set":
            return change_pair(value) if _is_one_set(value) else list(map(change_pair, value))
        if name in ("eval_X", "eval_y"):
            change_one = change_X if name == "eval_X" else change_y
            return tuple(map(change_one, value)) if isinstance(value, tuple) else change_one(value)
        return value

    return {name: change(bare_name(name), value) for name, value in params.items()}
