"""Gives each member of a weighted sum its own columns of a frame, by the names that it stores."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from skshap_gpu._forest._rules import ColumnsError, spelled_like, with_underscores
from skshap_gpu._forest._trees import among_features
from skshap_gpu._inputs._table import Table
from skshap_gpu._models._ensemble import Ensemble, Member
from skshap_gpu._models._pipelines._steps import ArrayColumns, Steps, first_step, names_in
from skshap_gpu._models._readers import library_of
from skshap_gpu._models._readers._library import given_names
from skshap_gpu._models._rounding import PANDAS_FRAME
from skshap_gpu._models._unwrap import load_if_saved, unwrap
from skshap_gpu._models._wrappers._kinds import wrapper_of

Names = tuple[str, ...]


def have_other_columns(models: Sequence[Any]) -> bool:
    return _differ([_stored_names(load_if_saved(model)) for model in models])


def steps_to_own_columns(models: Sequence[Any], table: Table | None) -> list[Steps]:
    """Returns a step for each model that picks its columns, unless all take the same ones.

    Without a table that has names, the columns are those of all the models, in the order in which
    they first appear. A model that stores no names takes the whole table.
    """
    by_model = list(map(_stored_names, models))
    _check_unnamed(models, by_model, table)
    if not _differ(by_model):
        return [[] for _ in models]
    if table is not None and table.header is None:
        raise ColumnsError(
            "The models of this WeightedSum were trained on different columns, which only their "
            "names can tell apart. Pass X as a frame that has the columns of all of them."
        )
    header = _stated_header(models, by_model) if table is None else table.header or ()
    given = np.empty(len(header), object)
    given[:] = header

    def picker(model: Any, names: Names) -> ArrayColumns:
        spelled = spelled_like(header, names)
        place = {name: at for at, name in enumerate(spelled)}
        place = {with_underscores(name): at for name, at in place.items()} | place
        if absent := [name for name in names if with_underscores(name) not in place]:
            raise ColumnsError(
                f"X lacks the column {absent[0]!r}, which a {type(unwrap(model)[1]).__name__} in "
                "this WeightedSum was trained on. Give X the columns of all its models."
            )
        chosen = np.array([place.get(name, place[with_underscores(name)]) for name in names])
        return ArrayColumns(len(header), given, chosen, makes_array=False)

    return [
        [("own_columns", picker(model, names))] if names else []
        for model, names in zip(models, by_model, strict=True)
    ]


def on_whole_table(ensemble: Ensemble, picker: ArrayColumns) -> Ensemble | None:
    """Returns the ensemble with its features renumbered, so that it needs no step to pick them.

    Returns None if what some member reads depends on its columns as a whole.
    """
    if any(
        member.steps is not None
        or member.statistics is not None
        or member.forest.players is not None
        or PANDAS_FRAME in member.rules.integers_as_float32
        for member in ensemble.members
    ):
        return None
    places, header = picker.chosen, picker.names
    assert places is not None
    assert header is not None

    def renumbered(member: Member) -> Member:
        names = spelled_like(header, member.rules.feature_names or ())
        rules = member.rules.among_columns(places.tolist())
        rules = replace(
            rules,
            ignored=rules.ignored | set(range(len(header))).difference(places.tolist()),
            feature_names=tuple(names),
            spaces_as_underscores=not any(" " in name for name in names),
            header=None,
        )
        return replace(
            member, forest=among_features(member.forest, places, len(header)), rules=rules
        )

    return ensemble.with_each(renumbered)


def _stated_header(models: Sequence[Any], by_model: list[Names]) -> Names:
    """Returns the columns of all the models. If one cannot say which of its underscores were
    spaces, all are spelled in its way, which matches either spelling."""
    has_steps = any(unwrap(model)[0] for model in models)
    renames = any(library.renames_spaces for library in filter(None, map(library_of, models)))
    return (
        tuple(map(with_underscores, _union(by_model)))
        if renames and not has_steps
        else _union(by_model)
    )


def _stored_names(estimator: Any) -> Names:
    """Returns the names of the columns that a fitted estimator takes, if it stores any."""
    steps, model = unwrap(estimator)
    if steps:
        return tuple(names_in(first_step(steps)))
    if library := library_of(model):
        return given_names(library.columns(library.parse(model))[1], "f", "Column_", "") or ()
    if (wrapper := wrapper_of(model)) is None or wrapper.makes_array:
        return tuple(names_in(model))
    return _union([_stored_names(member) for member in wrapper.blend(model).members])


def _check_unnamed(models: Sequence[Any], by_model: list[Names], table: Table | None) -> None:
    """Raises ``ColumnsError`` if a model takes only some of the columns, and cannot say which."""
    if all(by_model) or len(models) == 1:
        return
    widths = [_stored_width(model, table) for model in models]
    n_columns = max(widths) if table is None else table.n_columns
    for model, names, width in zip(models, by_model, widths, strict=True):
        if not names and 0 < width < n_columns:
            raise ColumnsError(
                f"A {type(unwrap(model)[1]).__name__} in this WeightedSum takes {width} of "
                f"{n_columns} columns, and stores no names that say which. Integer labels do not "
                "count as names. Pass only the columns that it was trained on. If the models take "
                "different ones, train them on frames whose labels are text, such as "
                'X.add_prefix("x"), or give each a Pipeline that selects its own.'
            )


def _stored_width(estimator: Any, table: Table | None) -> int:
    """Returns how many of the table's columns a library's model takes, or 0 if that is unknown."""
    steps, model = unwrap(estimator)
    if steps or (library := library_of(model)) is None:
        return 0
    if not library.states_width(parsed := library.parse(model)):
        return 0
    header = () if table is None else table.header or ()
    return library.columns(parsed)[0] + (library.ignored_column(model, header) is not None)


def _differ(by_model: list[Names]) -> bool:
    return len({tuple(map(with_underscores, names)) for names in by_model if names}) > 1


def _union(by_model: list[Names]) -> Names:
    every = dict.fromkeys(name for names in by_model for name in names)
    with_spaces = {with_underscores(name): name for name in every if " " in name}
    return tuple(dict.fromkeys(with_spaces.get(name, name) for name in every))
