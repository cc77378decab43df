"""Traces each feature that a pipeline produces back to the input column that it comes from.

Tracing follows each step's fitted attributes, and needs no rows. Those attributes can be trusted
only for well-known plain steps, so this module also finds the steps that must be tried on rows.
"""

from __future__ import annotations

from collections import UserList
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from sklearn.frozen import FrozenEstimator

from skshap_gpu._common import Indices, is_sklearn
from skshap_gpu._models._pipelines._steps import ArrayColumns, is_skipped, names_in

# Each output of these steps depends on one input alone, so they need no trial on rows. Other steps
# may mix columns and still keep the columns' names, as Normalizer and KNNImputer do.
_COLUMN_BY_COLUMN = (
    *("Binarizer", "MaxAbsScaler", "MinMaxScaler", "RobustScaler", "StandardScaler"),
    *("KBinsDiscretizer", "PowerTransformer", "QuantileTransformer", "SplineTransformer"),
    *("OneHotEncoder", "OrdinalEncoder", "TargetEncoder"),
    *("MissingIndicator", "SimpleImputer", "SelectorMixin"),
)
# The encoders of these packages apply what they learnt in training to each row apart.
_ENCODER_PACKAGES = ("category_encoders.", "feature_engine.encoding.")
# So do these steps of skrub, which its TableVectorizer gives the columns to.
_SKRUB_ROW_BY_ROW = (
    *("DatetimeEncoder", "MinHashEncoder", "StringEncoder"),
    *("Drop", "PassThrough", "ToCategorical"),
)


class UntraceableError(ValueError):
    """A feature cannot be traced to one input column. The message is a clause that says why."""


def may_mix_rows(head: Any) -> list[str]:
    """Returns the classes of the steps that may reorder rows, or read other rows."""
    return _classes(step for step in _leaves(head, 1) if not _goes_row_by_row(step))


def may_mix_columns(head: Any) -> list[str]:
    """Returns the classes of the steps that may make a feature from several columns."""
    return _classes(step for step in _leaves(head, 2) if not _goes_column_by_column(step))


def may_impute_across_columns(head: Any) -> bool:
    """Returns whether a step may read other columns only in the rows that have gaps."""
    return not all(_goes_column_by_column(step) or is_encoder(step) for step in _leaves(head, 2))


def _classes(steps: Iterable[Any]) -> list[str]:
    return list(dict.fromkeys(type(step).__name__ for step in steps))


def _leaves(step: Any, least_columns: int) -> Iterator[Any]:
    """Yields the innermost steps, which do the work of a pipeline, a union or a ColumnTransformer.

    A branch of a ColumnTransformer that gets fewer than ``least_columns`` columns is skipped.
    """
    inner: list[Any] = []
    if isinstance(step, FrozenEstimator):
        inner = [step.estimator]
    elif is_skipped(step) or is_identity(step) or isinstance(step, ArrayColumns):
        return
    elif not _runs_sklearn_code(step):
        yield step
    elif is_sklearn(step, "Pipeline"):
        inner = [each for _, each in step.steps]
    elif is_sklearn(step, "FeatureUnion"):
        inner = [each for _, each in step.transformer_list]
    elif is_sklearn(step, "ColumnTransformer"):
        inner = [
            each
            for _, each, columns in step.transformers_
            if len(selected_positions(columns, step, step.n_features_in_)) >= least_columns
        ]
    else:
        yield step
    for each in inner:
        yield from _leaves(each, least_columns)


def _goes_row_by_row(step: Any) -> bool:
    if not type(step).__module__.startswith("skrub."):
        return _runs_sklearn_code(step) or is_encoder(step)
    if type(step).__name__ == "TableVectorizer":
        return not any(map(may_mix_rows, step.transformers_.values()))
    return type(step).__name__ in _SKRUB_ROW_BY_ROW


def is_encoder(step: Any) -> bool:
    """A user's subclass does not count, and nor does a wrapper, which may hold any step."""
    kind = type(step)
    return kind.__module__.startswith(_ENCODER_PACKAGES) and kind.__name__.endswith("Encoder")


def _runs_sklearn_code(step: Any) -> bool:
    """Returns whether the step runs only code of scikit-learn or NumPy, and none of a subclass."""
    if is_sklearn(step, "FunctionTransformer") and not isinstance(step.func, np.ufunc):
        return False
    return _package_of_transform(step) == "sklearn"


def _package_of_transform(step: Any) -> str:
    return str(getattr(getattr(type(step), "transform", None), "__module__", "")).partition(".")[0]


def trace_sources(step: Any, names: Sequence[str]) -> tuple[list[str], Indices]:
    """Returns a fitted step's output names, and the position of the input behind each output."""
    if isinstance(step, FrozenEstimator):
        return trace_sources(step.estimator, names)
    if is_identity(step):
        return list(names), np.arange(len(names))
    if isinstance(step, ArrayColumns):
        chosen = np.arange(len(names)) if step.chosen is None else step.chosen
        return [names[place] for place in chosen], chosen
    if is_sklearn(step, "Pipeline"):
        sources = np.arange(len(names))
        for _, inner in step.steps:
            names, inner_sources = trace_sources(inner, names)
            sources = sources[inner_sources]
        return list(names), sources
    if is_sklearn(step, "ColumnTransformer"):
        branches = [
            (name, inner, selected_positions(columns, step, len(names)))
            for name, inner, columns in step.transformers_
        ]
        widths = {name: run.stop - run.start for name, run in step.output_indices_.items()}
        return _trace_branches(branches, names, widths)
    if is_sklearn(step, "FeatureUnion"):
        everything = np.arange(len(names))
        branches = [(name, inner, everything) for name, inner in step.transformer_list]
        return _trace_branches(branches, names, {})
    return _trace_single(step, names)


def _goes_column_by_column(step: Any) -> bool:
    if hasattr(step, "output_to_input_"):
        return _package_of_transform(step) == "skrub"
    return _runs_sklearn_code(step) and is_sklearn(step, "FunctionTransformer", *_COLUMN_BY_COLUMN)


def is_identity(step: Any) -> bool:
    if is_sklearn(step, "FunctionTransformer"):
        return step.func is None
    return step is None or step == "passthrough"


def selected_positions(columns: Any, step: Any, n_inputs: int) -> Indices:
    """Returns the inputs that one of a ColumnTransformer's column selections picks."""
    place = {name: i for i, name in enumerate(names_in(step))}
    if isinstance(columns, slice):
        stop = place[columns.stop] + 1 if isinstance(columns.stop, str) else columns.stop
        return np.arange(n_inputs)[place.get(columns.start, columns.start) : stop : columns.step]
    # In scikit-learn 1.6, the remainder's columns are a list that warns when it is read.
    if isinstance(columns, UserList):
        columns = columns.data
    listed: list[Any] = [columns] if np.isscalar(columns) else list(columns)
    if not listed:
        return np.zeros(0, np.int64)
    return np.arange(n_inputs)[[place[c] if isinstance(c, str) else c for c in listed]]


def _trace_branches(
    branches: list[tuple[str, Any, Indices]],
    names: Sequence[str],
    widths: dict[str, int],
) -> tuple[list[str], Indices]:
    outputs, sources = [], [np.zeros(0, np.int64)]
    for prefix, step, positions in branches:
        if step == "drop" or not len(positions):
            continue
        try:
            inner_names, inner_sources = trace_sources(step, [names[i] for i in positions])
        except UntraceableError:
            if len(positions) > 1 or prefix not in widths:
                raise
            # If a branch gets a single column, all of its outputs come from that column.
            inner_names = [f"x{i}" for i in range(widths[prefix])]
            inner_sources = np.zeros(widths[prefix], np.int64)
        outputs += [f"{prefix}__{name}" for name in inner_names]
        sources.append(positions[inner_sources])
    return outputs, np.concatenate(sources)


def _trace_single(step: Any, names: Sequence[str]) -> tuple[list[str], Indices]:
    inputs = names_in(step) or list(names)
    try:
        outputs = [str(name) for name in step.get_feature_names_out(inputs)]
    except (AttributeError, TypeError):
        raise UntraceableError(f"{type(step).__name__} does not name its outputs") from None
    if hasattr(step, "output_to_input_"):  # skrub's TableVectorizer
        place = {name: i for i, name in enumerate(inputs)}
        return outputs, np.array([place[step.output_to_input_[name]] for name in outputs], np.int64)
    sources = _expanded_sources(step, len(inputs), len(outputs))
    if sources is not None:
        return outputs, sources
    place = {name: i for i, name in enumerate(inputs)}
    indicator = getattr(step, "indicator_", None)  # an imputer's flags for gaps come last
    flagged = [] if indicator is None else list(indicator.features_)
    kept = outputs[: len(outputs) - len(flagged)]
    if not place.keys() >= set(kept):
        raise UntraceableError(f"{type(step).__name__} makes features from several columns at once")
    return outputs, np.array([place[name] for name in kept] + flagged, np.int64)


def _expanded_sources(step: Any, n_inputs: int, n_outputs: int) -> Indices | None:
    """Returns each output's input, for steps that turn each column into a run of new ones."""
    inputs = np.arange(n_inputs)
    if n_inputs == 1:
        return np.zeros(n_outputs, np.int64)
    if is_sklearn(step, "OneHotEncoder"):
        counts = [len(levels) for levels in step.categories_]
        for i, rare in enumerate(getattr(step, "infrequent_categories_", ())):
            counts[i] -= 0 if rare is None else len(rare) - 1
        for i, dropped in enumerate(() if step.drop_idx_ is None else step.drop_idx_):
            counts[i] -= dropped is not None
        return np.repeat(inputs, counts)
    if is_sklearn(step, "KBinsDiscretizer") and step.encode != "ordinal":
        return np.repeat(inputs, step.n_bins_)
    if is_sklearn(step, "SplineTransformer", "TargetEncoder"):
        return np.repeat(inputs, n_outputs // n_inputs)
    if is_sklearn(step, "MissingIndicator"):
        return np.asarray(step.features_)
    return None
