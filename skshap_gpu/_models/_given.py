"""Turns a user's X into a table. The meaning of records and lists depends on the model."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from skshap_gpu._forest._rules import Header, spelled_like
from skshap_gpu._inputs import as_table
from skshap_gpu._inputs._frames import FrameTable
from skshap_gpu._inputs._pandas import PandasTable
from skshap_gpu._inputs._records import (
    DocumentTable,
    MissingKeyError,
    RecordTable,
    are_documents,
    are_records,
    check_documents,
    first_record,
)
from skshap_gpu._inputs._table import Table
from skshap_gpu._models._ensemble import Ensemble
from skshap_gpu._models._features import (
    Features,
    as_spelled_in,
    default_names,
    has_renamed_spaces,
    stated_columns,
)
from skshap_gpu._models._pipelines._steps import (
    Steps,
    columns_of,
    first_step,
    first_steps,
    loops_over_documents,
    takes_dicts,
    takes_only_text,
    takes_table,
)
from skshap_gpu._models._read import preview
from skshap_gpu._models._unwrap import is_trained, is_weighted_sum, unwrap
from skshap_gpu._models._wrappers._columns import have_other_columns
from skshap_gpu._models._wrappers._kinds import wrapper_of
from skshap_gpu._models._wrappers._support import check_explainable


class _FrameOfRecords(PandasTable):
    """A frame that was built from records, so that its row numbers are not the user's index."""

    index = None


def table_for_fit(
    X: Any, estimator: Any, like: Table | None = None, ensemble: Ensemble | None = None
) -> Table:
    """Returns X as a table for ``fit``.

    Records become a frame. Its columns are those of ``like``, or else a fitted model's names, or
    else the records' keys. ``ensemble`` is what was read from the estimator, if it has been read.
    """
    if estimator is not None:
        check_explainable(estimator)
    chains = list(_chains(estimator))
    if vectorizers := _text_vectorizers(chains):
        return _documents(X, vectorizers)
    first = next((step for step in map(first_step, chains) if step is not None), None)
    if are_records(X):
        if takes_dicts(first):
            return _documents(X)
        if ensemble is None and is_trained(estimator):
            ensemble = preview(estimator)
        records = RecordTable.of(X, (like and like.header) or _keys(X, ensemble))
        if ensemble is None and isinstance(like, FrameTable):  # ``like`` is the training table
            return _FrameOfRecords(records.as_frame(like.none_columns()))
        return _FrameOfRecords(_as_frame(records, ensemble))
    if first is not None and are_documents(X) and getattr(first, "n_features_in_", 1) == 1:
        return _documents(X)
    return as_table(X)


def table_for_model(X: Any, ensemble: Ensemble, features: Features) -> Table:
    if _is_one_column_for_steps(ensemble, features):
        chains = [member.steps.steps for member in ensemble.members if member.steps is not None]
        if (vectorizers := _text_vectorizers(chains)) or (
            _takes_no_table(ensemble) if are_records(X) else are_documents(X) or isinstance(X, str)
        ):
            return _documents(X, vectorizers)
    if not (are_records(X) or (type(X) is list and not X)):
        return as_table(X)
    header = features.input_header or tuple(features.input_names)
    if features.spaces_as_underscores:
        header = tuple(as_spelled_in(header, first_record(X)))
    try:
        records = RecordTable.of(X, header)
    except MissingKeyError:
        if features.input_header is None and list(header) == default_names(len(header)):
            raise ValueError(
                "The model has no column names, as it was trained on an array, so a record cannot "
                "be matched to it. Pass [row], with the values in their training order, or give "
                "fit a frame that names the columns in that order."
            ) from None
        raise
    if features.input_header is None:  # the names only served to put the values in order
        records.header = records.names = None
    if not ensemble.has_steps:
        return records
    frame = _as_frame(records, ensemble)
    return _FrameOfRecords(frame) if records.header else as_table(frame.to_numpy())


def states_columns(estimator: Any) -> bool:
    """Returns whether a fitted model records its columns, and so can be read without a table."""
    return any(step is None or columns_of(step) is not None for step in _first_steps(estimator))


def columns_of_steps(estimator: Any) -> Table | None:
    """Returns the columns that a fitted pipeline's first step records."""
    return next((columns_of(step) for step in _first_steps(estimator) if takes_table(step)), None)


def may_take_documents(estimator: Any) -> bool:
    """Returns whether X may be a list of documents, judging by a fitted model's first steps."""
    return not any(step is None or takes_table(step) for step in _first_steps(estimator))


def takes_documents(ensemble: Ensemble, features: Features) -> bool:
    return _is_one_column_for_steps(ensemble, features) and _takes_no_table(ensemble)


def _keys(X: Any, ensemble: Ensemble | None) -> Header | None:
    """Returns the model's column names, spelled as the keys of the first record are."""
    if ensemble is None or (stated := stated_columns(ensemble)) is None:
        return None
    given = tuple(first_record(X))
    if stated.names is None:
        numbered = tuple(default_names(stated.n_columns))
        return numbered if set(numbered) <= set(given) else None
    spelled = spelled_like(given, stated.names, has_renamed_spaces(ensemble))
    keys = dict(zip(spelled, given, strict=True))
    return tuple(name if name in given else keys.get(name, name) for name in stated.names)


def _as_frame(records: RecordTable, ensemble: Ensemble | None) -> Any:
    if ensemble is None:
        return records.as_frame()
    header = records.header or range(records.n_columns)
    return records.as_frame(ensemble.trained_gaps.none_columns(header, records.source))


def _is_one_column_for_steps(ensemble: Ensemble, features: Features) -> bool:
    return len(features.input_names) == 1 and features.input_header is None and ensemble.has_steps


def _takes_no_table(ensemble: Ensemble) -> bool:
    return not any(
        m.steps is None or takes_table(first_step(m.steps.steps)) for m in ensemble.members
    )


def _text_vectorizers(chains: list[Steps]) -> list[Any]:
    """Returns the text vectorizers that receive the user's X directly."""
    return [step for steps in chains for step in first_steps(steps) if loops_over_documents(step)]


def _documents(X: Any, vectorizers: list[Any] | None = None) -> Table:
    if isinstance(X, str):
        raise TypeError("X is a single text. Pass a list of documents, such as [X].")
    if vectorizers:
        check_documents(X, type(vectorizers[0]).__name__, any(map(takes_only_text, vectorizers)))
    return DocumentTable([X] if isinstance(X, Mapping) else X)


def _first_steps(estimator: Any) -> Iterator[Any]:
    """Yields each member's first step, or None for a model that has no steps."""
    return map(first_step, _chains(estimator))


def _chains(estimator: Any) -> Iterator[Steps]:
    """Yields the steps of the estimator's pipeline, or of each member's."""
    steps, model = unwrap(estimator)
    if steps or (wrapper := wrapper_of(model)) is None or wrapper.makes_array:
        yield steps
    elif is_weighted_sum(model) and have_other_columns(model.models):
        yield []  # The table has to have the columns of all the members.
    else:
        for member in wrapper.blend(model).members if is_trained(model) else wrapper.given(model):
            yield from _chains(member)
