"""Runs a pipeline's steps, and finds out what kind of input the first step takes."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from narwhals.dependencies import is_polars_dataframe
from numpy.typing import NDArray
from sklearn.frozen import FrozenEstimator
from sklearn.utils import check_array

from skshap_gpu._common import Indices, class_names, is_sklearn
from skshap_gpu._forest._rules import check_header, check_width
from skshap_gpu._inputs import as_table
from skshap_gpu._inputs._arrays import NoRows
from skshap_gpu._inputs._table import Table

Steps = list[tuple[str, Any]]


@dataclass(frozen=True, eq=False)
class ArrayColumns:
    """A step that does what a bagging wrapper does: it makes a table an array, and picks columns.

    In the array, a categorical column holds its labels, and not its codes. Without ``makes_array``
    a frame stays a frame, as the members of a ``WeightedSum`` need.
    """

    n_features_in_: int
    feature_names_in_: NDArray[Any] | None = None
    chosen: Indices | None = None  # the columns to pick, or None for all
    accepts_gaps: bool = True
    makes_array: bool = True

    def transform(self, X: Any) -> Any:
        names, expected = getattr(X, "column_names", getattr(X, "columns", None)), self.names
        if self.makes_array or names is None:
            X = check_array(X, "csr", dtype=None, ensure_all_finite=not self.accepts_gaps)
        elif not hasattr(X, "iloc"):
            X = nw.from_native(X, eager_only=True)
        check_width(X.shape[1], self.n_features_in_)
        given = None if names is None else tuple(names)
        check_header(given, expected, "the table that the model was trained on")
        if self.chosen is not None:
            X = getattr(X, "iloc", X)[:, self.chosen.tolist()]
        return nw.to_native(X, pass_through=True)

    @property
    def names(self) -> tuple[str, ...] | None:
        return None if self.feature_names_in_ is None else tuple(self.feature_names_in_)

    def get_feature_names_out(self, input_features: Any) -> NDArray[Any]:
        names = np.asarray(input_features, object)
        return names if self.chosen is None else names[self.chosen]


def is_skipped(step: Any) -> bool:
    """Returns whether ``predict`` skips the step, as it skips imbalanced-learn's samplers."""
    return step is None or isinstance(step, str) or hasattr(step, "fit_resample")


def private_copy(table: Table) -> Any:
    """Returns a copy of the table for steps to work on.

    Some steps write to their input, but the table belongs to the user and will be read again.
    """
    return _copy(table.on_host().source)


def _copy(X: Any) -> Any:
    if isinstance(X, np.ndarray):
        return X.copy(order="K")
    if is_polars_dataframe(X):
        return X.clone()
    return X.copy() if hasattr(X, "copy") else X


def pipeline_of(steps: Steps) -> Any:
    from sklearn.pipeline import Pipeline  # slow to import, and few models need it

    return Pipeline(steps)


def is_plain_pipeline(estimator: Any) -> bool:
    """Returns whether the estimator is exactly a ``Pipeline``. A subclass may do more."""
    return class_names(estimator)[0] == "sklearn.Pipeline"


def run_steps(head: Any, table: Table) -> Table:
    """Runs the steps in ``head`` as the whole pipeline's ``predict`` does.

    ``head.transform`` would refuse a last step that has no fitted attributes, and users' own
    transformers often have none.
    """
    return _as_features(_run(head.steps, private_copy(table), table.n_rows), table.n_rows)


def run_branches(heads: Sequence[Any], table: Table) -> Iterator[Table]:
    """Yields what ``run_steps`` gives for each of the ``heads``.

    If neighbouring heads begin with the same step objects, those steps are run only once.
    """
    chains: list[Steps] = [[] if head is None else head.steps for head in heads]
    table = table.on_host()
    for chain, made in zip(chains, _branch(chains, table.source, table.n_rows), strict=True):
        yield _as_features(made, table.n_rows) if chain else table


def _branch(chains: list[Steps], X: Any, n_rows: int) -> Iterator[Any]:
    for _, neighbours in groupby(chains, lambda chain: id(chain[0][1]) if chain else None):
        first, *others = group = list(neighbours)
        if not first:
            yield from [X] * len(group)
            continue
        count = min([len(first), *(_n_common(first, other) for other in others)])
        made = _run(first[:count], _copy(X), n_rows)
        yield from _branch([chain[count:] for chain in group], made, n_rows)


def _n_common(first: Steps, second: Steps) -> int:
    differ = [a is not b for (_, a), (_, b) in zip(first, second, strict=False)]
    return [*differ, True].index(True)


def fit_steps(head: Any, table: Table, y: Any, params: dict[str, Any]) -> Table:
    X = private_copy(table)
    index = _index_of(X)
    made = head.fit_transform(X, y, **params)
    _check_rows("The pipeline", made, table.n_rows, index)
    return _as_features(made, table.n_rows)


def _run(steps: Steps, X: Any, n_rows: int) -> Any:
    for name, step in steps:
        # The steps of an inner pipeline are checked one by one, since a later step could drop the
        # index that shows that an earlier step reordered the rows.
        if is_plain_pipeline(step):
            X = _run(step.steps, X, n_rows)
        elif not is_skipped(step):
            index = _index_of(X) if n_rows > 1 else None
            X = step.transform(X)
            _check_rows(f"The pipeline's step {name!r}", X, n_rows, index)
    return X


def _as_features(made: Any, n_rows: int) -> Table:
    try:
        table = as_table(made)
    except (TypeError, ValueError) as error:
        error.add_note("Here, X is what the pipeline's steps return for its model.")
        raise
    _check_rows("The pipeline", table.source, n_rows, None)
    return table


def _index_of(X: Any) -> Any:
    pandas = sys.modules.get("pandas")
    return X.index if pandas and isinstance(X, pandas.DataFrame | pandas.Series) else None


def _check_rows(maker: str, made: Any, n_rows: int, index: Any) -> None:
    # A step may hand the next one anything, such as a dict of columns, whose rows cannot be
    # counted.
    shape = getattr(made, "shape", None)
    if shape and shape[0] != n_rows:
        raise ValueError(
            f"{maker} returned {shape[0]} rows for {n_rows}, so values could not be matched to "
            "rows. Drop or add rows before the pipeline, and have each step return one row for "
            "each that it is given."
        )
    if index is not None and _is_reordering(index, _index_of(made)):
        raise ValueError(
            f"{maker} returned rows in another order, as their index shows, so values would be "
            "given to the wrong rows. Sort before the pipeline, or have the step restore the order."
        )


def _is_reordering(before: Any, after: Any) -> bool:
    if after is None or after.names != before.names or after.equals(before):
        return False
    # A step that builds a new frame numbers its rows afresh, whatever their labels were.
    is_range = isinstance(after, sys.modules["pandas"].RangeIndex)
    if is_range and (after.start, after.step) == (0, 1):
        return False
    return bool(after.isin(before).all())


def first_step(steps: Steps) -> Any:
    """Returns the step that receives the user's X, however deeply it is nested, or None."""
    return next(first_steps(steps), None)


def first_steps(steps: Steps) -> Iterator[Any]:
    """Yields the steps that receive the user's X: one for each branch of a union."""
    step: Any = next((step for _, step in steps if not is_skipped(step)), None)
    while isinstance(step, FrozenEstimator):
        step = step.estimator
    if is_sklearn(step, "Pipeline"):
        yield from list(first_steps(step.steps)) or [step]
    elif is_sklearn(step, "FeatureUnion"):
        inner = [first for branch in step.transformer_list for first in first_steps([branch])]
        yield from inner or [step]
    elif step is not None:
        yield step


def is_text_vectorizer(step: Any) -> bool:
    return is_sklearn(step, "CountVectorizer", "HashingVectorizer")


def loops_over_documents(step: Any) -> bool:
    """Returns whether the step is a text vectorizer that loops over X.

    A subclass that overrides ``transform`` does not count, since it may take any kind of input.
    """
    return is_text_vectorizer(step) and type(step).transform.__module__.startswith("sklearn.")


def takes_only_text(vectorizer: Any) -> bool:
    """Returns whether each document must be text. A user's function may accept lists of tokens."""
    has_function = callable(vectorizer.analyzer) or callable(vectorizer.preprocessor)
    has_function |= callable(vectorizer.tokenizer) and not vectorizer.lowercase
    is_subclass = not type(vectorizer).__module__.startswith("sklearn.")
    return vectorizer.input == "content" and not has_function and not is_subclass


def takes_dicts(step: Any) -> bool:
    return is_sklearn(step, "DictVectorizer", "FeatureHasher")


def takes_table(step: Any) -> bool:
    """Returns whether a fitted step is known to take rows and columns, and not documents."""
    return hasattr(step, "n_features_in_")


def names_in(step: Any) -> list[str]:
    """Returns the names of the columns that a step was fitted on, if they had any."""
    names = getattr(step, "feature_names_in_", None)
    return [] if names is None else [str(name) for name in names]


def columns_of(step: Any) -> NoRows | None:
    """Returns the columns that a fitted step takes, or None if the step does not record them.

    Documents and dicts count as one column.
    """
    if takes_table(step):
        names = getattr(step, "feature_names_in_", None)
        return NoRows(step.n_features_in_, None if names is None else tuple(names))
    return NoRows(1, None) if takes_dicts(step) or is_text_vectorizer(step) else None
