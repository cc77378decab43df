"""Reads a user's fitted object, whatever is wrapped around its trees."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from sklearn.exceptions import NotFittedError

from skshap_gpu._forest._rules import InputRules, spelled_like
from skshap_gpu._forest._trees import among_features
from skshap_gpu._inputs import as_table
from skshap_gpu._inputs._arrays import NoRows
from skshap_gpu._inputs._pandas import PandasTable
from skshap_gpu._inputs._table import Table
from skshap_gpu._models._agreement import DisagreementError
from skshap_gpu._models._ensemble import Ensemble, FittedModel, Member, Rounds, Units
from skshap_gpu._models._features import aligned, stated_columns
from skshap_gpu._models._foreign_calls import safe_after_fork, silenced
from skshap_gpu._models._pipelines._gaps import naming_numbers_in_text
from skshap_gpu._models._pipelines._steps import pipeline_of, run_steps
from skshap_gpu._models._readers import library_of, supported_library
from skshap_gpu._models._readers._library import Library, given_names
from skshap_gpu._models._unwrap import (
    is_collection,
    is_path,
    is_stack,
    is_trained,
    listed_models,
    load_if_saved,
    paths_in,
    thaw,
    unwrap,
)
from skshap_gpu._models._verify import check_blend, check_prediction, check_reading, check_table
from skshap_gpu._models._wrappers._blends import blended, drawing_steps
from skshap_gpu._models._wrappers._kinds import Blend, Wrapper, wrapper_of
from skshap_gpu._models._wrappers._sums import after_steps
from skshap_gpu._models._wrappers._support import check_explainable, tree_models

ALL_TREES = -1
# This many rows are run through a fitted pipeline's steps to see which columns the steps make.
_ROWS_FOR_COLUMNS = 1024


@safe_after_fork
def read(estimator: Any, table: Table | None = None, paths: Any = None) -> FittedModel:
    """Returns the trees of a fitted estimator, with what is needed to feed them a table.

    The estimator is not changed, and the parts of it that are needed later are copied. If the
    caller has already loaded the estimator from files, ``paths`` names those files.
    """
    estimator = load_if_saved(given := thaw(estimator))
    check_explainable(estimator)
    model = _with_files_marked(_read(estimator, table, {}), paths or paths_in(given))
    classes, labels = model.classes, model.output_labels
    if labels is None and (n_outputs := model.ensemble.n_outputs) > 1:
        by_class = classes is not None and np.ndim(classes[0]) == 0 and len(classes) == n_outputs
        labels = tuple(np.asarray(classes).tolist() if by_class else range(n_outputs))
    if (columns := table or stated_columns(model.ensemble)) is None:
        raise ValueError(
            "This pipeline's first step does not record which columns it takes. Pass a few rows "
            "to fit."
        )
    verify = partial(check_prediction, model, table)
    ensemble = aligned(model.ensemble, columns)
    return replace(model, ensemble=ensemble, output_labels=labels, verify=verify)


@safe_after_fork
def preview(estimator: Any) -> Ensemble:
    """Reads a fitted model without rows, for callers that need its shape before any table."""
    with silenced():  # the later call to ``read`` gives the same warnings
        return _read(load_if_saved(thaw(estimator)), None, {}).ensemble


def verify_again(estimator: Any, table: Table, units: Units, paths: Any = None) -> bool:
    """Checks a model's prediction against its trees, long after the model was first read.

    The model may have been trained again since, so it is compared with the trees that it has now.
    Returns whether the model can still be read.
    """
    estimator = thaw(estimator)
    if isinstance(estimator, list | tuple):
        by_member = zip(estimator, paths or [None] * len(estimator), strict=False)
        return all([verify_again(one, table, units, path) for one, path in by_member])  # noqa: C419
    if any(map(_cannot_be_asked, listed_models(estimator) or [estimator])):
        return True
    # A model that ``fit`` trained may accept the table only after ``fit`` has encoded its
    # categories. So if reading with the rows fails, the model is read without them.
    for rows in (table.take(slice(_ROWS_FOR_COLUMNS)).on_host(), None):
        try:
            with silenced():
                model = read(estimator, rows, paths)
        except DisagreementError:
            raise
        except (TypeError, ValueError):
            continue
        check_prediction(model, None if rows is None else table, units)
        return True
    return False


def _cannot_be_asked(model: Any) -> bool:
    """Returns whether a pickle left the model out, or its library (as Spark) takes no table."""
    library = library_of(model)
    return model is None or isinstance(model, str) or bool(library and library.lives_in_a_session)


def predicts_probabilities(model: Any) -> bool:
    # Older wrappers lack scikit-learn's tags.
    return not is_collection(model) and hasattr(model, "predict_proba")


# ---- From the outermost object to the trees ----


def _read(estimator: Any, table: Table | None, copies: dict[int, Any]) -> FittedModel:
    """Reads an estimator, and recursively the pipelines and wrappers inside it.

    ``copies`` is the memo of ``copy.deepcopy``, so that members that share a step also share the
    step's copy.
    """
    steps, model = unwrap(estimator)
    steps = [(name, copy.deepcopy(step, copies)) for name, step in steps]
    table = _output_of(steps, table)
    if not is_trained(model):
        raise NotFittedError(f"This {type(model).__name__} is not fitted. Train it first.")
    if (wrapper := wrapper_of(model)) is None:
        inner = _read_trees(model, table)
    else:
        inner = _read_wrapper(model, wrapper, table, copies)
    if predicts_probabilities(model):
        inner = replace(inner, classes=getattr(model, "classes_", None))
    if thaw(estimator) is model:
        return inner
    ensemble = after_steps(steps, inner.ensemble)
    return FittedModel(
        thaw(estimator), ensemble, inner.classes, inner.output_labels, (inner,), (steps,)
    )


def _read_wrapper(
    model: Any, wrapper: Wrapper, table: Table | None, copies: dict[int, Any]
) -> FittedModel:
    blend = wrapper.blend(model)
    shared, steps_by_member = drawing_steps(model, wrapper, blend, table)
    seen = _output_of(shared, table)
    members = []
    for estimator, steps in zip(blend.members, steps_by_member, strict=True):
        check_explainable(estimator)  # training can put in members of other kinds
        members.append(_read(estimator, _output_of(steps, seen), copies))
    whole = blended(model, blend, members, steps_by_member)
    ensemble = after_steps(shared, whole.ensemble)
    check_blend(model, blend, ensemble, table)
    to_parts = tuple([*shared, *steps] for steps in steps_by_member)
    return replace(whole, ensemble=ensemble, parts=tuple(members), steps_to_parts=to_parts)


def _read_trees(model: Any, table: Table | None) -> FittedModel:
    library = supported_library(model)
    parsed = library.parse(model)
    header = None if table is None else table.header
    ignored = library.ignored_column(model, header or ())
    if table is not None:
        table = table if ignored is None else _without_column(table, ignored)
        _check_columns(library, parsed, table)
    member = as_read = library.read(parsed, table or NoRows())
    check_reading(model, member, parsed)
    if table is not None and not library.states_width(parsed):
        forest = replace(member.forest, n_features=table.n_columns)
        member = replace(member, forest=forest, rounds=Rounds.of(forest))
    if table is not None:
        check_table(model, member, table)
    if ignored is not None and header is not None:
        member = _with_ignored_column(member, ignored, str(header[ignored]))
    ensemble = Ensemble.of(replace(member, rules=replace(member.rules, header=header)))
    classes = library.class_labels(parsed)
    return FittedModel(model, ensemble, classes, member.output_labels, as_read=as_read)


def _check_columns(library: Library, parsed: Any, table: Table) -> None:
    """Raises ``ValueError`` if the table has the wrong columns, before a reader uses the table."""
    n_features, stored = library.columns(parsed)
    if not library.states_width(parsed):
        n_features = max(n_features, table.n_columns)
    # Names such as "f0" or "Column_0" are a library's placeholders. They count as names only if the
    # table's columns are called the same.
    is_same_set = sorted(stored) == sorted(spelled_like(table.header or (), tuple(stored)))
    expected = given_names(stored) if is_same_set else given_names(stored, "f", "Column_", "")
    rules = InputRules(feature_names=expected, spaces_as_underscores=library.renames_spaces)
    rules.check_columns(n_features, table.n_columns, table.header)


def _without_column(table: Table, place: int) -> Table:
    name: Any = (table.header or ())[place]
    if isinstance(table, PandasTable):
        return as_table(table.source.drop(columns=name))
    return as_table(nw.from_native(table.source, eager_only=True).drop(name).to_native())


def _with_ignored_column(member: Member, place: int, name: str) -> Member:
    """Returns the member for a table with one more column, which no tree splits on."""
    rules, rounds, n_features = member.rules, member.rounds, member.n_features + 1
    places, names = np.delete(np.arange(n_features), place), rules.feature_names
    rules = replace(
        rules.among_columns(places.tolist()),
        feature_names=names and (*names[:place], name, *names[place:]),
    )
    if rounds is not None:
        rounds = replace(rounds, forest=among_features(rounds.forest, places, n_features))
    forest = among_features(member.forest, places, n_features)
    return replace(member, forest=forest, rules=rules, rounds=rounds)


def _with_files_marked(model: FittedModel, paths: Any) -> FittedModel:
    if isinstance(paths, list | tuple):
        return replace(model, parts=tuple(map(_with_files_marked, model.parts, paths)))
    return replace(model, is_saved=True) if is_path(paths) else model


def _output_of(steps: list[tuple[str, Any]], table: Table | None) -> Table | None:
    """Returns the table that the steps make of the first rows.

    If that table has categorical columns, all rows are run through the steps, since a reader may
    have to learn the categories from them.
    """
    if table is None or not steps:
        return table
    with naming_numbers_in_text([head := pipeline_of(steps)], table):
        top = run_steps(head, table.take(slice(_ROWS_FOR_COLUMNS)))
        return run_steps(head, table) if table.n_rows > top.n_rows and top.label_columns else top


# ---- The same model, as it predicts in other ways ----


def given_offset(model: FittedModel) -> FittedModel:
    """Returns the model whose raw output is that of a prediction with an offset, less the offset.

    XGBoost uses an offset in place of its intercept, so the intercept is dropped. The other
    libraries add the offset, so their trees are unchanged.
    """
    if any(is_stack(part.estimator) for part in _with_all_parts(model)):
        raise ValueError(
            "with_offset is for a model that takes an offset, and a stack passes none to its "
            "members. Set with_offset=False."
        )
    ways = {supported_library(each).offset: each for each in tree_models(model.estimator)}
    if None in ways:
        raise ValueError(
            f"with_offset is for a model that takes an offset, and {type(ways[None]).__name__} "
            "takes none. Set with_offset=False."
        )
    if len(ways) > 1:
        raise ValueError(
            "with_offset cannot serve XGBoost together with another library, as they apply an "
            "offset in different ways. Explain the members one by one."
        )
    if "is added" in ways:
        return replace(model, has_offset=True)

    def without_intercept(member: Member) -> Member:
        forest = member.forest
        return replace(member, forest=replace(forest, base=np.zeros_like(forest.base)))

    return replace(model, ensemble=model.ensemble.with_each(without_intercept), has_offset=True)


def _with_all_parts(model: FittedModel) -> Iterator[FittedModel]:
    yield model
    for part in model.parts:
        yield from _with_all_parts(part)


def with_tree_limit(model: FittedModel, limit: int | None) -> FittedModel:
    """Returns the model cut to its first ``limit`` trees, in whole rounds, without a new read.

    A limit of None stops at the best round of early stopping, except for a model from a file.
    ``ALL_TREES`` keeps every stored tree, even past the best round.
    """
    return replace(model, ensemble=replace(_cut(model, limit), places=model.ensemble.places))


def _cut(model: FittedModel, limit: int | None) -> Ensemble:
    estimator, member, parts = model.estimator, model.ensemble.members[0], model.parts
    if model.as_read is not None and (rounds := member.rounds) is not None:
        if limit is None and (rounds.best is None or model.is_saved):
            return model.ensemble
        count = rounds.best if limit is None else None if limit < 0 else rounds.within(limit)
        return Ensemble.of(member.with_rounds(count))
    if parts and wrapper_of(estimator) is None:
        inner = _cut(parts[0], limit)
        is_whole = inner is parts[0].ensemble
        return model.ensemble if is_whole else after_steps(model.steps_to_parts[0], inner)
    if isinstance(estimator, list | tuple) and limit in (None, ALL_TREES):
        cut = [replace(part, ensemble=_cut(part, limit)) for part in parts]
        if all(new.ensemble is old.ensemble for new, old in zip(cut, parts, strict=True)):
            return model.ensemble
        return blended(estimator, Blend(cut, "pool", method=None), cut, [[] for _ in cut]).ensemble
    if limit is None or (limit == ALL_TREES and model.as_read is not None):
        return model.ensemble
    raise ValueError(
        "tree_limit counts the trees of one model of XGBoost, LightGBM, CatBoost or scikit-learn, "
        f"and cannot cut a {type(estimator).__name__}. Leave it out, or explain one member."
    )


@safe_after_fork
def predicts_as_read(model: FittedModel) -> bool:
    """Returns whether every library model inside still agrees with the trees read from it."""
    if (member := model.as_read) is None:
        return all(map(predicts_as_read, model.parts))
    try:
        check_reading(model.estimator, member.with_rounds(None) if member.rounds else member)
    except Exception:  # a model that was trained again may not even take the same rows
        return False
    return True
