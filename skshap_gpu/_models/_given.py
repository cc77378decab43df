"""A user's X as a table. What records and lists stand for depends on the model."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from skshap_gpu._forest import Header
from skshap_gpu._inputs import Table, as_table
from skshap_gpu._inputs._documents import DocumentTable, are_documents
from skshap_gpu._inputs._pandas import PandasTable
from skshap_gpu._inputs._records import RecordTable, are_records
from skshap_gpu._models._ensemble import Ensemble
from skshap_gpu._models._features import Features
from skshap_gpu._models._pipelines._first_step import (
    columns_of,
    first_step,
    takes_dicts,
    takes_table,
)
from skshap_gpu._models._pipelines._unwrap import is_trained, unwrap
from skshap_gpu._models._wrappers._kinds import wrapper_of


def table_for_fit(X: Any, estimator: Any, header: Header | None = None) -> Table:
    """Records become a frame, with ``header`` or else the first one's keys."""
    if are_records(X) or are_documents(X):
        first = next((step for step in _first_steps(estimator) if step is not None), None)
        if are_records(X) and not takes_dicts(first):
            return PandasTable(RecordTable.of(X, header).as_frame())
        if first is not None:
            return _documents(X)
    return as_table(X)


def table_for_model(X: Any, ensemble: Ensemble, features: Features) -> Table:
    if _is_one_column_for_steps(ensemble, features) and (
        _takes_no_table(ensemble) if are_records(X) else are_documents(X) or isinstance(X, str)
    ):
        return _documents(X)
    if not are_records(X):
        return as_table(X)
    header = features.input_header or tuple(features.input_names)
    if features.spaces_as_underscores:
        keys = {str(key).replace(" ", "_"): key for key in (X if isinstance(X, Mapping) else X[0])}
        header = tuple(keys.get(str(name), name) for name in header)
    records = RecordTable.of(X, header)
    if features.input_header is None:  # the names only served to put the values in order
        records.header = records.names = None
    if not ensemble.has_steps:
        return records
    frame = records.as_frame()
    return as_table(frame if records.header else frame.to_numpy())


def states_columns(estimator: Any) -> bool:
    """If not, a fitted model can only be read along with a table."""
    return any(step is None or columns_of(step) is not None for step in _first_steps(estimator))


def may_take_documents(estimator: Any) -> bool:
    """By the account of a fitted model's first steps."""
    return not any(step is None or takes_table(step) for step in _first_steps(estimator))


def takes_documents(ensemble: Ensemble, features: Features) -> bool:
    return _is_one_column_for_steps(ensemble, features) and _takes_no_table(ensemble)


def _is_one_column_for_steps(ensemble: Ensemble, features: Features) -> bool:
    return len(features.input_names) == 1 and features.input_header is None and ensemble.has_steps


def _takes_no_table(ensemble: Ensemble) -> bool:
    return not any(
        m.steps is None or takes_table(first_step(m.steps.steps)) for m in ensemble.members
    )


def _documents(X: Any) -> Table:
    if isinstance(X, str):
        raise TypeError("X is a single text. Pass a list of documents, such as [X].")
    return DocumentTable([X] if isinstance(X, Mapping) else X)


def _first_steps(estimator: Any) -> Iterator[Any]:
    """Of the estimator's pipeline, or of each member's. None stands for one that has no steps."""
    steps, model = unwrap(estimator)
    if steps or (wrapper := wrapper_of(model)) is None or wrapper.makes_array:
        yield first_step(steps)
    else:
        for member in wrapper.blend(model).members if is_trained(model) else wrapper.given(model):
            yield from _first_steps(member)
