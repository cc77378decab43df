"""The columns that a user chooses with ``feature_groups``, ``interactions`` and ``outputs``, and
their names."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from skshap_gpu._common import Indices, is_flag, is_integer, is_listing
from skshap_gpu._explain._names import find_feature, places_by_name
from skshap_gpu._forest._rules import Labels
from skshap_gpu._layout._columns import Columns, Pairs
from skshap_gpu._models._features import Features

_ONE_SIDE = " A binary model explains its second class. Negate its values for the first."

# XGBoost or LightGBM refuses these in a feature's name.
_ILLEGAL_IN_NAMES = re.compile(r'[\[\]{}<:,"]')


@dataclass(frozen=True, eq=False)
class Selection:
    """The result's columns, with the features, groups and outputs that they stand for."""

    columns: Columns
    features: Features
    group_names: list[str]
    output_labels: Labels | None  # of the chosen outputs; None if the model has only one

    @classmethod
    def of_features(cls, features: Features, labels: Labels) -> Selection:
        """Returns one column for each feature, in a block for each output of these ``labels``."""
        n_features = len(features.names)
        return cls(
            Columns(np.arange(n_features), n_features, len(labels)),
            features,
            features.names,
            labels,
        )

    @classmethod
    def of_groups(cls, columns: Columns, features: Features) -> Selection:
        """Returns these columns for every output, with each group named by its number."""
        labels = tuple(range(columns.n_outputs))
        return cls(columns, features, list(map(str, range(columns.n_groups))), labels)

    @cached_property
    def column_names(self) -> NDArray[np.object_]:
        """The columns' names, which are cached because ``set_output`` asks at every call."""
        return np.array(name_columns(self.columns, self.group_names, self.output_labels), object)

    @cached_property
    def by_group(self) -> Columns:
        """The columns with one value for each group and output."""
        is_plain = not (self.columns.has_pairs or self.columns.include_bias)
        return self.columns if is_plain else replace(self.columns, pairs=(), include_bias=False)

    @cached_property
    def of_loss(self) -> Columns:
        return replace(self.by_group, n_outputs=1)

    @cached_property
    def matrix(self) -> Columns:
        """The columns with each output's whole matrix of the groups' interactions."""
        return replace(self.columns, pairs="matrix", include_bias=False)

    @cached_property
    def with_outputs_last(self) -> dict[Columns, Columns]:
        """Maps ``by_group`` and ``matrix`` to the same columns in the order of shap's axes."""
        return {each: replace(each, outputs_last=True) for each in (self.by_group, self.matrix)}


def chosen_pairs(
    interactions: Any, group_names: list[str], strongest: Callable[[int], Pairs]
) -> Literal["all"] | Pairs:
    if is_flag(interactions) or (is_integer(interactions) and interactions == 0):
        return "all" if interactions else ()
    if is_integer(interactions):
        return strongest(int(interactions))
    return _listed_pairs(interactions, group_names)


def group_features(feature_groups: Any, features: Features) -> tuple[Indices, list[str]]:
    """Returns each feature's group, and the groups' names."""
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
    places, made_from = places_by_name(features.names), _features_by_input(features)
    for group, members in feature_groups.items():
        if not is_listing(members) or not len(members):
            raise ValueError(f"feature_groups[{group!r}] must list at least one feature.")
        for member in members:
            # One of the model's features, or all that come from one of a pipeline's inputs.
            if isinstance(member, str) and member not in places and member in made_from:
                named = made_from[member]
            else:
                named = [find_feature(member, features.names, places, "feature_groups")]
            for feature in named:
                if listed.setdefault(feature, str(group)) != str(group):
                    raise ValueError(
                        f"feature_groups puts {features.names[feature]!r} in both "
                        f"{listed[feature]!r} and {group!r}. Keep it in one, so that values add up."
                    )
    return listed


def _features_by_input(features: Features) -> dict[Hashable, list[int]]:
    if features.sources is None:
        return {}
    made: list[list[int]] = [[] for _ in features.input_names]
    for feature, source in enumerate(features.sources.tolist()):
        made[source].append(feature)
    return {name: made[found[0]] for name, found in places_by_name(features.input_names).items()}


def _listed_pairs(interactions: Sequence[Any], names: list[str]) -> Pairs:
    pairs: dict[frozenset[int], tuple[int, int]] = {}
    places = places_by_name(names)
    for pair in interactions:
        if not is_listing(pair) or len(pair) != 2:
            raise ValueError(
                f'interactions must list pairs, such as [("age", "hours")]; got {pair!r} in it.'
            )
        first, second = (find_feature(member, names, places, "interactions") for member in pair)
        if first == second or frozenset((first, second)) in pairs:
            raise ValueError(
                f"interactions lists {tuple(pair)!r}, which repeats a feature or an earlier pair. "
                "List each pair of two different features once."
            )
        pairs[frozenset((first, second))] = (first, second)
    return tuple(pairs.values())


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
            binary = _ONE_SIDE * (classes is not None and not labels)
            raise ValueError(f"outputs lists {output!r}, but the model's are {known}.{binary}")
    if not chosen or len(set(chosen)) < len(chosen):
        raise ValueError(f"outputs must list at least one output, and each once; got {outputs!r}.")
    return np.array(chosen)


def excluded_groups(exclude: Any, selection: Selection) -> Indices:
    """Returns the positions of the groups that ``exclude`` lists.

    A name stands for every group of that name, or else for all features made from that input.
    """
    members = exclude if is_listing(exclude) or isinstance(exclude, Set) else [exclude]
    if exclude is None or not len(members):
        return np.empty(0, np.int64)
    names, places = selection.group_names, places_by_name(selection.group_names)
    is_ungrouped = names == selection.features.names
    made_from = _features_by_input(selection.features) if is_ungrouped else {}
    groups: list[int] = []
    for member in members:
        if isinstance(member, str) and member in places:
            groups += places[member]
        elif isinstance(member, str) and member in made_from:
            groups += made_from[member]
        else:
            groups.append(find_feature(member, names, places, "exclude"))
    return np.unique(np.array(groups, np.int64))


def name_columns(
    columns: Columns, group_names: Sequence[str], labels: Sequence[Hashable] | None
) -> list[str]:
    """``labels`` names the outputs, or is None if the model has only one."""
    block, pairs = list(group_names), columns.pairs
    if isinstance(pairs, str):
        pairs = tuple(zip(*np.triu_indices(columns.n_groups, 1), strict=True))
    if pairs:
        block = [f"{name}*{name}" for name in block]
        block += [f"{group_names[a]}*{group_names[b]}" for a, b in pairs]
    block += ["bias"] * columns.include_bias
    prefixes = ["shap_"]
    if labels is not None:
        prefixes = [f"shap_{_ILLEGAL_IN_NAMES.sub('_', str(label))}_" for label in labels]
    return _made_unique([prefix + name for prefix in prefixes for name in block])


def _made_unique(names: list[str]) -> list[str]:
    taken, unique = set(names), []
    last_copy: dict[str, int] = {}
    for name in names:
        candidate, copy = name, last_copy.get(name, 1)
        while name in last_copy and candidate in taken:
            copy += 1
            candidate = f"{name}_{copy}"
        last_copy[name] = copy
        taken.add(candidate)
        unique.append(candidate)
    return unique
