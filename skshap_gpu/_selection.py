"""Resolves the options that choose columns: ``feature_groups``, ``interactions``, ``outputs``."""

from __future__ import annotations

import difflib
import itertools
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from skshap_gpu._explainer import Model
from skshap_gpu._forest import Floats, Indices
from skshap_gpu._inputs import Data
from skshap_gpu._pipelines._provenance import UntraceableError, trace
from skshap_gpu._rules import Labels

Pairs = tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Features:
    """The features that a model's trees see, and the input columns behind them."""

    input_names: list[str]
    names: list[str]
    sources: Indices | None
    why_no_sources: str = ""


def default_names(count: int) -> list[str]:
    return [f"x{i}" for i in range(count)]


def describe_features(model: Model, data: Data, input_names: list[str] | None = None) -> Features:
    count = model.forest.n_features
    if model.steps is None:
        names = list(input_names or data.names or model.rules.feature_names or default_names(count))
        return Features(names, names, np.arange(count))
    inputs = list(input_names or data.names or default_names(data.n_columns))
    names = _names_after_steps(model, inputs)
    try:
        sources = trace(model.steps, inputs)[1]
    except UntraceableError as error:
        return Features(inputs, names, None, str(error))
    if len(sources) != count:
        return Features(inputs, names, None, "its steps name more or fewer columns than they make")
    return Features(inputs, names, sources)


def names_for_inputs(
    names: list[str], features: Features, model: Model, input_names: list[str]
) -> list[str]:
    """The groups' ``names``, had the input columns been called ``input_names``."""
    renamed = dict(zip(features.input_names, input_names, strict=True))
    if model.steps is not None:
        renamed |= zip(features.names, _names_after_steps(model, input_names), strict=True)
    return [renamed.get(name, name) for name in names]


def _names_after_steps(model: Model, input_names: list[str]) -> list[str]:
    count = model.forest.n_features
    with suppress(AttributeError, TypeError, ValueError):
        if len(names := model.steps.get_feature_names_out(input_names)) == count:
            return [str(name) for name in names]
    return list(model.rules.feature_names or default_names(count))


def group_features(feature_groups: Any, features: Features) -> tuple[Indices, list[str]]:
    """Each feature's group, and the groups' names."""
    if feature_groups is None:
        return np.arange(len(features.names)), features.names
    if not isinstance(feature_groups, Mapping):
        if features.sources is None:
            raise ValueError(
                'feature_groups="input" cannot follow this pipeline: '
                f"{features.why_no_sources}. Or pass a mapping from group names to features."
            )
        return features.sources, features.input_names
    listed = _listed_groups(feature_groups, features)
    places: dict[str | int, int] = {}  # a group stands where its first feature did
    keys = [listed.get(feature, feature) for feature in range(len(features.names))]
    group_of = np.array([places.setdefault(key, len(places)) for key in keys])
    return group_of, [key if isinstance(key, str) else features.names[key] for key in places]


def _listed_groups(feature_groups: Mapping[Any, Any], features: Features) -> dict[int, str]:
    listed: dict[int, str] = {}
    for group, members in feature_groups.items():
        if not is_listing(members) or not len(members):
            raise ValueError(f"feature_groups[{group!r}] must list at least one feature.")
        for member in members:
            for feature in _features_named(member, features):
                if listed.setdefault(feature, str(group)) != str(group):
                    raise ValueError(
                        f"feature_groups puts {features.names[feature]!r} in both "
                        f"{listed[feature]!r} and {group!r}. Keep it in one, so that values add up."
                    )
    return listed


def _features_named(member: Any, features: Features) -> list[int]:
    """One of the model's features, or all that come from one of a pipeline's input columns."""
    is_input = (
        isinstance(member, str) and member not in features.names and member in features.input_names
    )
    if is_input and features.sources is not None:
        return np.flatnonzero(features.sources == features.input_names.index(member)).tolist()
    return [_position(member, features.names, "feature_groups")]


def listed_pairs(interactions: Sequence[Any], names: list[str]) -> Pairs:
    pairs: dict[frozenset[int], tuple[int, int]] = {}
    for pair in interactions:
        if not is_listing(pair) or len(pair) != 2:
            raise ValueError(
                f'interactions must list pairs, such as [("age", "hours")]; got {pair!r} in it.'
            )
        first, second = (_position(member, names, "interactions") for member in pair)
        if first == second or frozenset((first, second)) in pairs:
            raise ValueError(
                f"interactions lists {tuple(pair)!r}, which repeats a feature or an earlier pair. "
                "List each pair of two different features once."
            )
        pairs[frozenset((first, second))] = (first, second)
    return tuple(pairs.values())


def strongest_pairs(
    count: int, meeting: Indices, n_groups: int, strengths: Callable[[Pairs], Floats]
) -> Pairs:
    """Strongest first. ``meeting`` holds, as (2, pairs), the only groups that can interact."""
    meeting = np.unique(np.sort(meeting[:, meeting[0] != meeting[1]], axis=0), axis=1)
    candidates = tuple((first, second) for first, second in meeting.T.tolist())
    sizes = strengths(candidates) if candidates else np.zeros(0)
    chosen = [candidates[i] for i in np.argsort(-sizes, kind="stable")[:count].tolist()]
    # Pairs that never meet are all zero, but they keep the number of columns predictable.
    taken = set(chosen)
    others = (pair for pair in itertools.combinations(range(n_groups), 2) if pair not in taken)
    return (*chosen, *itertools.islice(others, count - len(chosen)))


def chosen_outputs(outputs: Any, labels: Labels | None, classes: Any) -> Indices:
    """``labels`` names the model's outputs, or is None if it has only one."""
    known = list(labels or ([0] if classes is None else np.asarray(classes).tolist()[-1:]))
    if outputs is None:
        return np.arange(len(known))
    # Among numeric classes a number is always a class, or [1] could mean two things.
    takes_positions = not any(isinstance(label, int | float) for label in known)
    chosen = []
    for output in outputs if is_listing(outputs) else [outputs]:
        if output in known and not (is_integer(output) and takes_positions):
            chosen.append(known.index(output))
        elif takes_positions and is_integer(output) and 0 <= output < len(known):
            chosen.append(int(output))
        else:
            binary = " A binary model explains its second class." * (
                classes is not None and not labels
            )
            raise ValueError(f"outputs lists {output!r}, but the model's are {known}.{binary}")
    if not chosen or len(set(chosen)) < len(chosen):
        raise ValueError(f"outputs must list at least one output, and each once; got {outputs!r}.")
    return np.array(chosen)


def _position(member: Any, names: list[str], parameter: str) -> int:
    if is_integer(member) and 0 <= member < len(names):
        return int(member)
    if isinstance(member, str) and member in names:
        return names.index(member)
    similar = difflib.get_close_matches(str(member), names) or names[:3]
    raise ValueError(
        f"{parameter} refers to {member!r}, which is not a feature. Use a position below "
        f"{len(names)} or a name, such as {', '.join(map(repr, similar))}."
    )


def is_integer(value: Any) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def is_listing(value: Any) -> bool:
    return hasattr(value, "__len__") and not isinstance(value, str | bytes | Mapping)
