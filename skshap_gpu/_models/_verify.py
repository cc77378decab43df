"""Checks what was read from a model against that model's own predictions.

Formats change without notice, links are known only by name, and a subclass may do anything. So
there are three checks: of a library's trees, of a wrapper's blend, and of the links that lead to
the user's own prediction. If a check needs rows and there are none, the check waits for the first
rows that are explained.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import repeat
from typing import Any

import numpy as np
from sklearn.utils import check_array

from skshap_gpu._forest._links import IDENTITY, PROBABILITY
from skshap_gpu._inputs import as_table
from skshap_gpu._inputs._arrays import ArrayTable, SparseTable
from skshap_gpu._inputs._pandas import PandasTable
from skshap_gpu._inputs._ranks import value_of_each_rank
from skshap_gpu._inputs._records import LabelledCells
from skshap_gpu._inputs._table import FLOAT32, FLOAT64, Table
from skshap_gpu._models._agreement import (
    Bounded,
    by_output,
    difference_on,
    follows_links,
    method_for,
    raw_by_term,
    raw_output,
    raw_total,
    through_links,
    without_zero_by_zero,
)
from skshap_gpu._models._agreement import DisagreementError as DisagreementError
from skshap_gpu._models._ensemble import Ensemble, FittedModel, Member, Units
from skshap_gpu._models._foreign_calls import safe_after_fork, silenced
from skshap_gpu._models._overrides import check_overrides
from skshap_gpu._models._pipelines._steps import Steps, pipeline_of, private_copy, run_steps
from skshap_gpu._models._probe_rows import forms_for_library, made_up_table, rows_on_splits
from skshap_gpu._models._readers import library_of, supported_library
from skshap_gpu._models._readers._library import Library
from skshap_gpu._models._unwrap import is_collection, is_stack, unwrap
from skshap_gpu._models._wrappers._kinds import Blend, is_subclass_of_wrapper

_N_ROWS = 128  # the number of a user's rows that a check uses
_LINK_OF_RAW = {"predict": IDENTITY, "predict_proba": PROBABILITY}


def _spaced_rows(table: Table) -> Table:
    rows = np.linspace(0, table.n_rows - 1, min(table.n_rows, _N_ROWS)).astype(np.int64)
    return table.take(rows).on_host()


# ---- A library's trees ----


def check_reading(model: Any, member: Member, parsed: Any = None) -> None:
    """Raises ``ValueError`` unless the member's forest gives the same raw output as the library.

    ``parsed`` is what ``Library.parse`` gave for the model, if the caller has that.
    """
    library = supported_library(model)
    if library.run is not None:
        _check_runtime(library.parse(model) if parsed is None else parsed, member, library)
    if library.predict_raw is None:
        return
    for rows in rows_on_splits(member):
        # Ours comes first, since a library's threads keep the cores busy after its call.
        ours = raw_output(member, rows)
        with silenced():
            X = library.from_codes(member, rows[:, : member.n_features])
            theirs = library.predict_raw(model, member, X)
        theirs = np.asarray(theirs, np.float64).reshape(len(rows), -1)
        ours.check(theirs, f"{library.title} model")


def _check_runtime(parsed: Any, member: Member, library: Library) -> None:
    """Checks the link as well as the trees, since the model has no method to check later."""
    assert library.run is not None
    for rows in rows_on_splits(member):
        with silenced():
            for column, tested in member.rules.tested_values.items():
                # In such a column, the rows hold ranks, and the runtime needs the numbers.
                by_rank = value_of_each_rank(tested, member.forest.float32_input)
                is_known = ~np.isnan(ranks := rows[:, column])
                ranks[is_known] = by_rank.take(ranks[is_known].astype(np.int64), mode="clip")
            encoded = member.encode(as_table(rows)).used_values(member.used)
            expected = {True: (raw := raw_output(member, encoded, member.used))}
            if member.forest.link.stages:
                expected[False] = through_links(Ensemble.of(member), [raw])
            for is_raw, ours in expected.items():
                if (theirs := library.run(parsed, rows, is_raw)) is not None:
                    ours.check(theirs, f"{library.title} model")


def check_table(model: Any, member: Member, table: Table) -> None:
    """Raises ``ValueError`` unless the library reads some of the user's rows as the member does.

    Each library converts frames, integers and sparse matrices in a way of its own, which made-up
    floats do not show. A table that the library does not take has no prediction to differ from.
    """
    library = supported_library(model)
    if library.predict_raw is None or not _is_converted_by_library(table, member):
        return
    with silenced():
        try:
            # The library gets the array that a list became, so the member has to read that too.
            rows = as_table(_spaced_rows(table).source)
            ours, X = raw_by_term(Ensemble.of(member), rows)[0], private_copy(rows)
            # The libraries do not validate a sparse matrix, and could crash on a damaged one.
            if isinstance(rows, SparseTable):
                X.check_format()
                X.sum_duplicates()
            theirs = np.asarray(library.predict_raw(model, member, X), np.float64)
        except Exception:  # Each library has error types of its own.
            return
    if difference := ours.difference(theirs.reshape(rows.n_rows, -1)):
        raise DisagreementError(
            f"{library.title} reads this {type(X).__name__} in a way that skshap_gpu does not know "
            f"(on one of its rows, the trees give {difference}), so the values would be wrong. "
            "Convert its numbers to float64, for the model too, and report this with the output "
            "of skshap_gpu.show_versions()."
        )


def _is_converted_by_library(table: Table, member: Member) -> bool:
    if not table.n_rows or isinstance(table, LabelledCells):  # No library takes records.
        return False
    if isinstance(table, ArrayTable):
        return table.source.dtype not in (FLOAT32, FLOAT64)
    if isinstance(table, PandasTable) and not member.rules.labels:
        return set(table.source.dtypes) not in ({FLOAT32}, {FLOAT64})
    # In a frame that is not from pandas, a library may mistake labels for codes, or crash.
    is_plain = isinstance(table, PandasTable | SparseTable)
    return is_plain or not (member.rules.labels or table.label_columns)


# ---- A wrapper's blend ----


def check_blend(model: Any, blend: Blend, ensemble: Ensemble, table: Table | None) -> None:
    """Raises ``ValueError`` unless the wrapper blends its members as ``blend`` says."""
    # A wrapper that has no raw output is explained only through its links, and ``check_prediction``
    # checks those.
    if blend.method is None or ensemble.why_no_raw_output:
        return
    name = type(model).__name__
    if (rows := made_up_table(ensemble)) is None and table is not None:
        rows = table.take(slice(_N_ROWS // 4)).on_host()
    if rows is None:
        if is_subclass_of_wrapper(model):
            raise ValueError(
                f"{name} may predict in a way of its own, which takes rows to check. Pass a few "
                "to fit."
            )
        return
    with silenced():
        try:
            predicted = getattr(model, blend.method)(private_copy(rows))
        except Exception as error:
            error.add_note(f"This is {name}'s own {blend.method}, which fit checks its trees with.")
            raise
        if blend.method == "decision_function" or ensemble.link == _LINK_OF_RAW[blend.method]:
            ours = raw_total(ensemble, raw_by_term(ensemble, rows))
            theirs = by_output(predicted, ensemble.n_outputs)
        elif blend.how == "stack":
            ours = through_links(ensemble, raw_by_term(ensemble, rows))
            theirs = by_output(predicted)
        else:
            blended, theirs = by_output(_from_members(blend, rows)), by_output(predicted)
            ours = Bounded(blended, np.zeros_like(blended)).after_arithmetic()
    ours.check(without_zero_by_zero(theirs, ensemble), name)


def _from_members(blend: Blend, rows: Table) -> Any:
    assert blend.method is not None
    predictions = []
    for place, predictor in enumerate(blend.predictors or blend.members):
        X = private_copy(rows)
        if blend.columns is not None:
            X = check_array(X, "csr", dtype=None, ensure_all_finite=False)[:, blend.columns[place]]
        predictions.append(by_output(getattr(predictor, blend.method)(X)))
    if blend.how == "side by side":
        return blend.finish(np.hstack(predictions))
    return blend.finish(np.average(predictions, axis=0, weights=blend.shares))


# ---- The user's own prediction ----


@safe_after_fork
def check_prediction(model: FittedModel, table: Table | None, units: Units) -> bool:
    """Raises ``ValueError`` unless the values will add up to the model's prediction in ``units``.

    Every method that the user has overridden must agree with the trees too. Returns False if there
    were no rows and some check needs rows.
    """
    table = table if table is not None and table.n_rows else None
    has_overrides = check_overrides(model, table, units)
    is_checked = _check_links(model, table, units)
    if table is not None:
        return True
    return is_checked and not (has_overrides or lacks_labels(model.ensemble) or _awaits_rows(model))


def _awaits_rows(model: FittedModel) -> bool:
    """Returns whether the model holds a stack that ``check_blend`` cannot make up rows for.

    Even a stack's raw output depends on its members' links, which nothing else checks.
    """
    if is_stack(model.estimator) and made_up_table(model.ensemble) is None:
        return True
    return any(map(_awaits_rows, model.parts))


def lacks_labels(ensemble: Ensemble) -> bool:
    """Returns whether a member knows a column only by hashes, and has no labels to test it with."""
    rules = [member.rules for member in ensemble.members]
    return any(not each.labels[column] for each in rules for column in each.hash_codes)


def _check_links(model: FittedModel, table: Table | None, units: Units) -> bool:
    """Compares the trees and links with the prediction of the outermost object that can predict.

    The first table that the object accepts is used. Returns False if the check needs rows.
    """
    estimator, ensemble = model.estimator, model.ensemble
    if model.is_saved or units == "raw":
        return True
    if is_collection(estimator):
        tables = (_table_of_part(table, steps) for steps in model.steps_to_parts)
        return all(list(map(_check_links, model.parts, tables, repeat(units))))
    method, can_predict = method_for(estimator, units), follows_links(model)
    for rows in _tables_to_try(ensemble, table) if can_predict else ():
        if (difference := difference_on(rows, model, method, units)) == "":
            return True
        if difference:
            library = library_of(inner := unwrap(estimator)[1])
            remedy = library.link_remedy(inner, ensemble.link) if library else ""
            raise DisagreementError(
                f"The trees of this {type(estimator).__name__}, through the link "
                f'"{ensemble.link.name}", do not reproduce its {method} (on a test row, they give '
                f"{difference}), so values in those units would be wrong. "
                f"{remedy or _remedy_without_links(ensemble)}"
            )
    inner_checks = [_check_links(part, None, units) for part in model.parts]
    return not can_predict or (bool(inner_checks) and all(inner_checks))


def _table_of_part(table: Table | None, steps: Steps) -> Table | None:
    return run_steps(pipeline_of(steps), _spaced_rows(table)) if table and steps else table


def _tables_to_try(ensemble: Ensemble, table: Table | None) -> Iterator[Table]:
    if table is not None:
        yield from forms_for_library(_spaced_rows(table), ensemble)
    if (made_up := made_up_table(ensemble)) is not None:
        yield made_up


def _remedy_without_links(ensemble: Ensemble) -> str:
    if ensemble.why_no_raw_output:
        return "Explain its members one by one."
    return 'Explain the sum of its trees, with model_output="raw".'
