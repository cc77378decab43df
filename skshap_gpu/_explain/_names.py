"""Finds the feature that a user refers to, by name or by position."""

from __future__ import annotations

import difflib
from collections.abc import Hashable, Sequence
from typing import Any

from skshap_gpu._common import is_flag, is_integer

Places = dict[Hashable, list[int]]  # for each name, the positions of the features that have it


def places_by_name(names: Sequence[Hashable]) -> Places:
    places: Places = {}
    for place, name in enumerate(names):
        places.setdefault(name, []).append(place)
    return places


def places_named(reference: Any, places: Places) -> list[int]:
    """Returns the positions of all the features that have ``reference`` as their name."""
    try:
        return [] if is_flag(reference) else places.get(reference, [])  # True would find the name 1
    except TypeError:  # a list, for example, is no name
        return []


def find_feature(reference: Any, names: Sequence[str], places: Places, parameter: str) -> int:
    """Returns the position that ``reference`` is, or else that of the first feature of that name.

    If there is no such feature, the error names the ``parameter`` and suggests some of ``names``.
    """
    if is_integer(reference) and 0 <= reference < len(names):
        return int(reference)
    if found := places_named(reference, places):
        return found[0]
    similar = difflib.get_close_matches(str(reference), names) or names[:3]
    raise ValueError(
        f"{parameter} refers to {reference!r}, which is not a feature. Use a position below "
        f"{len(names)} or a name, such as {', '.join(map(repr, similar))}."
    )
