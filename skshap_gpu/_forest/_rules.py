"""How a model's library reads a table: its columns' names, its labels and its gaps."""

from __future__ import annotations

import unicodedata
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import numpy as np

_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)

Header = tuple[Hashable, ...]

Labels = tuple[Hashable, ...]
# What holds a table's integers. In the fourth, a frame's floats set the type of the whole. The last
# three are rounded as a whole, unless the array that they give holds floats.
Holder = Literal[
    "array", "list", "columns", "columns with floats", "pandas frame", "other frame", "object array"
]


def spelling(label: Hashable) -> Hashable:
    """Returns a key that is equal for labels that differ only in case, spaces, Unicode form or
    float width."""
    if isinstance(label, str):
        return "".join(unicodedata.normalize("NFKC", label).casefold().split())
    if isinstance(label, int | float) and abs(label) <= _LARGEST_FLOAT32:
        return float(np.float32(label))
    return label


class ColumnsError(ValueError):
    """A table that the message calls X has other columns than the model takes."""


def is_all_text(header: Header) -> bool:
    return all(isinstance(label, str) for label in header)


def _is_numbering(header: Header) -> bool:
    """Returns whether these are the labels that a frame gets when it is given none."""
    return header == tuple(range(len(header)))


def text_names(header: Header | None) -> tuple[str, ...] | None:
    """Returns the labels as names, if at least one is a name already."""
    if header is None or not any(isinstance(label, str) for label in header):
        return None
    return tuple(map(str, header))


def spelled_like(header: Header, stored: Header, underscores: bool = False) -> list[str]:
    """Returns the labels as text, written as they are by the library that keeps the names
    ``stored``."""
    # XGBoost joins the levels of a MultiIndex, where the others print the tuple.
    joined = [" ".join(map(str, x)) if isinstance(x, tuple) else str(x) for x in header]
    texts = list(map(str, header)) if set(stored).isdisjoint(joined) else joined
    return [text.replace(" ", "_") for text in texts] if underscores else texts


def odd_columns(given: Header | None, expected: Header | None, underscores: bool = False) -> str:
    """Returns a clause such as "has the extra column 'target'". Empty unless the headers have names
    in common."""
    if not given or not expected:
        return ""
    seen, wanted = spelled_like(given, expected, underscores), list(map(str, expected))
    both = set(seen).intersection(wanted)
    extra = [label for label, name in zip(given, seen, strict=True) if name not in both]
    absent = [label for label, name in zip(expected, wanted, strict=True) if name not in both]
    return " and ".join(
        f"{verb} column {labels[0]!r}" + f" ({len(labels)} in all)" * (len(labels) > 1)
        for verb, labels in (("has the extra", extra), ("lacks the", absent))
        if labels and both
    )


def check_width(width: int, n_features: int, difference: str = "") -> None:
    if width != n_features:
        raise ColumnsError(
            f"X has {width} features, but the model is expecting {n_features} features as "
            f"input{difference and ': X '}{difference}. Pass the columns that it was trained on."
        )


def check_header(
    given: Header | None, expected: Header | None, owner: str, underscores: bool = False
) -> None:
    """Raises if two headers of one width show that their tables have different columns."""
    if given is None or expected is None or given == expected:
        return
    seen, wanted = spelled_like(given, expected, underscores), list(map(str, expected))
    reordered = sorted(seen) == sorted(wanted)
    if not reordered and (_is_numbering(given) or _is_numbering(expected)):
        return
    # Numbers in place of names, or names in place of numbers, say nothing either way.
    if is_all_text(given) != is_all_text(expected) and set(seen).isdisjoint(wanted):
        return
    for place, (name, wanted_name) in enumerate(zip(seen, wanted, strict=True)):
        if wanted_name not in (name, name or str(place)):  # CatBoost numbers a blank name
            raise ValueError(
                f"The feature names are {'in another order than' if reordered else 'not'} those "
                f"of {owner}: column {place} is {given[place]!r}, in place of "
                f"{expected[place]!r}. Select those columns, in that order."
            )


@dataclass(frozen=True, kw_only=True)
class InputRules:
    """What it takes to turn a user's table into the numbers that a ``Forest`` tests.

    Everything here is a plain Python value, because it goes into pickles.
    """

    feature_names: tuple[str, ...] | None = None  # None if the model was not given any
    spaces_as_underscores: bool = False  # the library renamed "a b" to "a_b"
    header: Header | None = None  # of the table that reached the trees in fit, if it had one

    # Columns that hold labels. A label's position is the code that the forest tests.
    labels: dict[int, Labels] = field(default_factory=dict)
    # Columns where a label that is not listed is an error. Elsewhere it counts as missing.
    closed_columns: frozenset[int] = frozenset()
    # Whether those columns' labels are the model's own, so that no table can add to them.
    stores_labels: bool = False
    # Columns that the model knows by its labels' hashes, with the code for each hash. Any label
    # can be looked up there, listed or not, and a gap is an error.
    hash_codes: dict[int, dict[int, int]] = field(default_factory=dict)
    # Whether numeric arrays, unlike frames, already hold codes in the labelled columns.
    arrays_hold_codes: bool = False
    # Whether " yes" stands for the label "Yes". Only a model that was trained here may read it so,
    # since any other has to predict as its library does.
    reads_other_spellings: bool = False

    sparse_absent: Literal["zero", "missing", "error"] = "zero"
    # Where integers become float32 at once. By way of float64, large ones would round twice.
    integers_as_float32: frozenset[Holder] = frozenset()
    accepts_nan: bool = True
    accepts_inf: bool = True

    @cached_property
    def codes(self) -> dict[int, dict[Hashable, int]]:
        """Each label's code, by column."""
        return {
            column: {label: code for code, label in enumerate(known)}
            for column, known in self.labels.items()
        }

    @cached_property
    def by_spelling(self) -> dict[int, dict[Hashable, list[Hashable]]]:
        """The labels that have each spelling, by column."""
        found: dict[int, dict[Hashable, list[Hashable]]] = {column: {} for column in self.labels}
        for column, known in self.labels.items():
            for label in known:
                found[column].setdefault(spelling(label), []).append(label)
        return found

    def check_columns(self, n_features: int, width: int, header: Header | None) -> None:
        """Raises unless a table of this width, with this header if any, suits the model."""
        if width != n_features:
            expected = self.feature_names or self.header
            check_width(
                width, n_features, odd_columns(header, expected, self.spaces_as_underscores)
            )
        if header != self.header:
            owner = "the table that the model was trained on"
            check_header(header, self.feature_names, owner, self.spaces_as_underscores)
            check_header(header, self.header, "the table that reached the model in fit")
