"""The features that an ensemble's trees see, their names, and the input columns behind them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from skshap_gpu._common import Indices
from skshap_gpu._forest._rules import Header, spelled_like, text_names, with_underscores
from skshap_gpu._inputs._arrays import NoRows
from skshap_gpu._inputs._table import Table
from skshap_gpu._models._ensemble import Ensemble, Member
from skshap_gpu._models._pipelines._provenance import (
    UntraceableError,
    may_mix_columns,
    trace_sources,
)
from skshap_gpu._models._pipelines._steps import columns_of, first_step
from skshap_gpu._models._pipelines._trials import sources_by_trial


@dataclass(frozen=True)
class Features:
    """The columns that a user gives, and the features that the trees see in their place.

    ``sources`` holds, for each feature, the position of the input column that it is made from. If
    the features cannot be traced, ``sources`` is None and ``why_no_sources`` gives the reason.
    """

    input_names: list[str]
    names: list[str]
    sources: Indices | None
    why_no_sources: str = ""
    input_header: Header | None = None  # the input columns' labels as given, of any type
    # Whether the header came from a model whose library stores the name "a b" as "a_b".
    spaces_as_underscores: bool = False

    def is_like(self, table: Table) -> bool:
        """Returns whether a table has exactly the input columns. This is a quick test."""
        if table.header == self.input_header:
            return table.n_columns == len(self.input_names)
        is_renamed = bool(self.spaces_as_underscores and table.header and self.input_header)
        return is_renamed and spelled_like(table.header or (), (), True) == self.input_names


class StoredNames(np.ndarray):
    """The names of a model's columns, from a library that stores the name "a b" as "a_b".

    Such a model does not record which underscores were spaces, so only a table can tell. pandas
    calls a callable key with the frame, so ``frame[names]`` finds the frame's own columns.
    """

    def __call__(self, columns: Iterable[Any]) -> list[Any]:
        """Return the names as they are spelled in a pandas frame, or in a list of its columns."""
        return as_spelled_in(self.tolist(), columns)

    def __repr__(self) -> str:
        return repr(np.asarray(self))


def as_spelled_in(names: Iterable[Any], columns: Iterable[Any]) -> list[Any]:
    """Returns each name, or else the one column that a library would store under that name."""
    present = dict.fromkeys(columns)
    stored = [with_underscores(str(column)) for column in present]
    counts, column_of = Counter(stored), dict(zip(stored, present, strict=True))
    return [column_of[name] if counts[name] == 1 else name for name in names]


def default_names(count: int) -> list[str]:
    return [f"x{i}" for i in range(count)]


def stated_columns(ensemble: Ensemble) -> NoRows | None:
    """Returns the columns that the ensemble was trained on, or None if no member records them."""
    stated = (
        NoRows(member.n_features, member.rules.feature_names)
        if member.steps is None
        else columns_of(first_step(member.steps.steps))
        for member in ensemble.members
    )
    found = [columns for columns in stated if columns is not None]
    return next((columns for columns in found if columns.names), found[0] if found else None)


def has_renamed_spaces(ensemble: Ensemble) -> bool:
    """Returns whether the ensemble's stored names of input columns have "a_b" for "a b"."""
    return any(m.steps is None and m.rules.spaces_as_underscores for m in ensemble.members)


def aligned(ensemble: Ensemble, table: Table) -> Ensemble:
    """Returns the ensemble with each member's features placed in one common list of features.

    Features of different members share a place if they have the same name and source column.
    """
    if len(ensemble.members) == 1 or not ensemble.has_steps:
        return ensemble
    described = _describe_members(ensemble, _input_names(ensemble, table))
    keys = list(map(_keys, described))
    if all(listed == keys[0] for listed in keys):
        return ensemble
    inputs = [(name, source) for source, name in enumerate(described[0].input_names)]
    every = dict.fromkeys(key for listed in keys for key in listed)
    # Features that are input columns come first, in the table's order.
    ordered = dict.fromkeys([*(key for key in inputs if key in every), *every])
    place = {key: place for place, key in enumerate(ordered)}
    return replace(
        ensemble, places=tuple(np.array([place[key] for key in listed]) for listed in keys)
    )


def describe_features(ensemble: Ensemble, table: Table, like: Features | None = None) -> Features:
    """Returns the names of the ensemble's features and the input column behind each.

    A step that is not known to transform each column separately is tried on the table's rows, to
    find out which input each of its outputs depends on. ``like`` describes a clone of the model
    that was trained on other rows, and spares that trial if it has every feature.
    """
    inputs = _input_names(ensemble, table) if like is None else like.input_names
    names = _names(ensemble, inputs)
    if like is not None and (places := _places_among(like, names)) is not None:
        return replace(
            like, names=names, sources=None if like.sources is None else like.sources[places]
        )
    try:
        sources, why = _sources(ensemble, inputs, table), ""
    except UntraceableError as error:
        sources, why = None, str(error)
    is_renamed = isinstance(table, NoRows) and has_renamed_spaces(ensemble)
    return Features(inputs, names, sources, why, table.header, is_renamed)


def _places_among(known: Features, names: list[str]) -> list[int] | None:
    """Returns None unless each name identifies a known feature, which "x0" or "pca0" does not."""
    place = {name: position for position, name in enumerate(known.names)}
    if len(place) < len(known.names) or not place.keys() >= set(names):
        return None
    guesses = zip(names, _named_after(names, known.input_names), strict=True)
    if any(name[-1:].isdigit() and guess < 0 for name, guess in guesses):
        return None
    return [place[name] for name in names]


def names_for_inputs(
    names: list[str], features: Features, ensemble: Ensemble, input_names: list[str]
) -> list[str]:
    """Returns what the groups' ``names`` would be if the inputs were called ``input_names``."""
    renamed = dict(zip(features.input_names, input_names, strict=True))
    if ensemble.has_steps:
        renamed |= zip(features.names, _names(ensemble, input_names), strict=True)
    return [renamed.get(name, name) for name in names]


def _input_names(ensemble: Ensemble, table: Table) -> list[str]:
    stored = (member.rules.feature_names for member in ensemble.members if member.steps is None)
    names = text_names(table.header) or next(filter(None, stored), None)
    return list(names or default_names(table.n_columns))


def _keys(features: Features) -> list[Hashable]:
    if features.sources is not None:
        return list(zip(features.names, features.sources.tolist(), strict=True))
    seen: Counter[str] = Counter()
    keys: list[Hashable] = []
    for name in features.names:
        seen[name] += 1
        keys.append((name, -seen[name]))
    return keys


def _names(ensemble: Ensemble, inputs: list[str]) -> list[str]:
    if ensemble.places is None:
        first = ensemble.members[0]
        return inputs if first.steps is None else _names_after_steps(first, inputs)
    names = np.empty(ensemble.n_features, object)
    for features, places in zip(_describe_members(ensemble, inputs), ensemble.places, strict=True):
        names[places] = features.names
    return names.tolist()


def _sources(ensemble: Ensemble, inputs: list[str], table: Table) -> Indices:
    if not ensemble.has_steps:
        return np.arange(ensemble.n_features)
    sources = np.full(ensemble.n_features, -1)
    for place, member in enumerate(ensemble.members):
        traced, places = _member_sources(member, inputs, table), ensemble.places_of(place)
        if ((sources[places] >= 0) & (sources[places] != traced)).any():
            raise UntraceableError("its members make features of one name from different columns")
        sources[places] = traced
    return sources


def _member_sources(member: Member, inputs: list[str], table: Table) -> Indices:
    stated = _describe_member(member, inputs)
    if stated.sources is not None and (len(inputs) == 1 or not may_mix_columns(member.steps)):
        return stated.sources
    if len(inputs) == 1:
        raise UntraceableError(stated.why_no_sources)
    guess = _named_after(stated.names, inputs) if stated.sources is None else stated.sources
    return sources_by_trial(member.steps, table, member.used[member.used < len(guess)], guess)


def _named_after(names: list[str], inputs: list[str]) -> Indices:
    """Guesses each feature's source from its name, as ``town_north`` comes from ``town``.

    Returns the position of the longest input name that the feature's name starts with, or -1. It is
    only a guess, since ``education_num`` looks like a level of ``education``.
    """
    if names == default_names(len(names)):
        return np.full(len(names), -1)
    place = {name: position for position, name in enumerate(inputs)}

    def source(name: str) -> int:
        words = name.rpartition("__")[2].split("_")
        starts = ("_".join(words[:count]) for count in range(len(words), 0, -1))
        return next((place[start] for start in starts if start in place), -1)

    return np.array(list(map(source, names)), np.int64)


def _describe_members(ensemble: Ensemble, inputs: list[str]) -> list[Features]:
    described = [_describe_member(member, inputs) for member in ensemble.members]
    if all(features.sources is not None for features in described):
        return described
    # Default names such as "x0" identify the same feature in two members only if the members have
    # the same steps. Otherwise the names get a prefix that tells the members apart.
    recipes = [
        "" if member.steps is None else member.steps.__repr__(N_CHAR_MAX=2**31)
        for member in ensemble.members
    ]
    return [
        replace(
            features, names=[f"member{recipes.index(recipe)}_{name}" for name in features.names]
        )
        if features.sources is None
        and features.names == default_names(len(features.names))
        and len({*recipes}) > 1
        else features
        for features, recipe in zip(described, recipes, strict=True)
    ]


def _describe_member(model: Member, inputs: list[str]) -> Features:
    if model.steps is None:
        return Features(inputs, inputs, np.arange(model.n_features))
    names = _names_after_steps(model, inputs)
    try:
        sources = trace_sources(model.steps, inputs)[1]
    except UntraceableError as error:
        return Features(inputs, names, None, str(error))
    if len(sources) != model.n_features:
        return Features(inputs, names, None, "its steps name more or fewer columns than they make")
    return Features(inputs, names, sources)


def _names_after_steps(model: Member, input_names: list[str]) -> list[str]:
    with suppress(AttributeError, TypeError, ValueError):
        if len(names := model.steps.get_feature_names_out(input_names)) == model.n_features:
            return [str(name) for name in names]
    return list(model.rules.feature_names or default_names(model.n_features))
