"""How a model's library reads a table, as data."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from skshap_gpu._forest._headers import Header, check_header, check_width, odd_columns
from skshap_gpu._forest._spellings import spelling

Labels = tuple[Hashable, ...]
# What holds a table's integers. In the last, a frame's floats set the type of the whole.
Holder = Literal["array", "list", "columns", "columns with floats"]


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

    sparse_absent: Literal["zero", "missing", "error"] = "zero"
    # Where integers become float32 at once. By way of float64, large ones would round twice.
    integers_as_float32: frozenset[Holder] = frozenset()
    accepts_nan: bool = True
    accepts_inf: bool = True

    @cached_property
    def codes(self) -> dict[int, dict[Hashable, int]]:
        """By column, each label's code."""
        return {
            column: {label: code for code, label in enumerate(known)}
            for column, known in self.labels.items()
        }

    @cached_property
    def by_spelling(self) -> dict[int, dict[Hashable, Hashable]]:
        """By column, the label that has each spelling."""
        return {
            column: {spelling(label): label for label in known}
            for column, known in self.labels.items()
        }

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
