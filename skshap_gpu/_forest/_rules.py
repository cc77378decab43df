"""How a model's library reads a table: column names, labels and gaps.

A label is a value of a categorical column, and its code is the number that the trees test. A gap is
a missing value. A header is the tuple of a table's column labels.
"""

from __future__ import annotations

import unicodedata
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

import numpy as np

_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)

Header = tuple[Hashable, ...]

Labels = tuple[Hashable, ...]
# The kind of container that holds a table's integers, which decides how a library rounds them. In
# "columns with floats", the frame's float columns decide the type of the whole frame. The last
# three kinds are rounded to float32 as a whole, unless they convert to an array of floats.
Holder = Literal[
    "array", "list", "columns", "columns with floats", "pandas frame", "other frame", "object array"
]


def spelling(label: Hashable) -> Hashable:
    """Returns a key that ignores a label's case, spaces, Unicode form and float width."""
    if isinstance(label, str):
        return "".join(unicodedata.normalize("NFKC", label).casefold().split())
    if isinstance(label, int | float) and abs(label) <= _LARGEST_FLOAT32:
        return float(np.float32(label))
    return label


class ColumnsError(ValueError):
    """A table does not have the columns that the model takes. The message calls the table X."""


def is_all_text(header: Header) -> bool:
    return all(isinstance(label, str) for label in header)


def _is_numbering(header: Header) -> bool:
    """Returns whether the header is 0, 1, 2 and so on, which a frame without names gets."""
    return header == tuple(range(len(header)))


def text_names(header: Header | None) -> tuple[str, ...] | None:
    """Returns the header's labels as text, or None if none of them is text already."""
    if header is None or not any(isinstance(label, str) for label in header):
        return None
    return tuple(map(str, header))


def with_underscores(name: str) -> str:
    """Returns a column's name as LightGBM stores it: "a b" becomes "a_b"."""
    return name.replace(" ", "_")


def spelled_like(header: Header, stored: Header, underscores: bool = False) -> list[str]:
    """Returns the header as text, spelled as by the library that stored the names ``stored``."""
    # XGBoost joins the levels of a MultiIndex, where the others print the tuple.
    joined = [" ".join(map(str, x)) if isinstance(x, tuple) else str(x) for x in header]
    texts = list(map(str, header)) if set(stored).isdisjoint(joined) else joined
    return list(map(with_underscores, texts)) if underscores else texts


def odd_columns(given: Header | None, expected: Header | None, underscores: bool = False) -> str:
    """Describes how two headers differ, in a clause such as "has the extra column 'target'".

    The result is empty if the headers have no name in common.
    """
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
    """Raises ``ValueError`` if two headers of equal length show that the columns differ."""
    if given is None or expected is None or given == expected:
        return
    seen, wanted = spelled_like(given, expected, underscores), list(map(str, expected))
    reordered = sorted(seen) == sorted(wanted)
    if not reordered and (_is_numbering(given) or _is_numbering(expected)):
        return
    # If one header has numbers and the other has names, the columns may well be the same.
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
    """The rules that turn a user's table into the numbers that a ``Forest`` tests.

    Every field is a plain Python value, because the fields go into pickles.
    """

    feature_names: tuple[str, ...] | None = None  # None if the model was not given any
    spaces_as_underscores: bool = False  # the library renamed "a b" to "a_b"
    # The header of the table that reached the trees in fit, if that table had one.
    header: Header | None = None

    # Columns that hold labels. A label's position is the code that the forest tests.
    labels: dict[int, Labels] = field(default_factory=dict)
    # Columns where a label that is not listed is an error. Elsewhere it counts as missing.
    closed_columns: frozenset[int] = frozenset()
    # Whether the model itself stores the closed columns' labels, so that no table can add to them.
    stores_labels: bool = False
    # Columns whose labels the model knows only by their hashes, with the code for each hash. Any
    # label of such a column can be looked up, even if ``labels`` lacks it. A gap there is an error.
    hash_codes: dict[int, dict[int, int]] = field(default_factory=dict)
    # Whether numeric arrays, unlike frames, already hold codes in the labelled columns.
    arrays_hold_codes: bool = False
    # Whether " yes" is read as the label "Yes". This is allowed only for a model that this package
    # trained, since any other model has to predict exactly as its library does.
    reads_other_spellings: bool = False
    # For each column that the model tests for equality, the sorted numbers that it is compared
    # with. The forest sees a value's rank among them. See _inputs/_ranks.py.
    tested_values: dict[int, tuple[float, ...]] = field(default_factory=dict)
    # The columns that are in the table only for other models, and so may hold anything.
    ignored: frozenset[int] = frozenset()

    # What an entry that a sparse matrix does not store means to the model.
    sparse_absent: Literal["zero", "missing", "error"] = "zero"
    # The containers whose integers the library converts straight to float32. Converting them to
    # float64 first would round large integers twice.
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

    def among_columns(self, places: list[int]) -> InputRules:
        """Returns the rules for a table in which column i of this one is ``places[i]``."""
        return replace(
            self,
            labels={places[column]: each for column, each in self.labels.items()},
            closed_columns=frozenset(places[column] for column in self.closed_columns),
            ignored=frozenset(places[column] for column in self.ignored),
            hash_codes={places[column]: each for column, each in self.hash_codes.items()},
            tested_values={places[column]: each for column, each in self.tested_values.items()},
        )

    def check_columns(self, n_features: int, width: int, header: Header | None) -> None:
        """Raises ``ValueError`` unless a table of this width and header suits the model."""
        if width != n_features:
            expected = self.feature_names or self.header
            check_width(
                width, n_features, odd_columns(header, expected, self.spaces_as_underscores)
            )
        if header != self.header:
            owner = "the table that the model was trained on"
            check_header(header, self.feature_names, owner, self.spaces_as_underscores)
            check_header(header, self.header, "the table that reached the model in fit")
