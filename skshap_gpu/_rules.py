"""How a model's library reads a table, as data."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Literal

Labels = tuple[Hashable, ...]


@dataclass(frozen=True, kw_only=True)
class InputRules:
    """What it takes to turn a user's table into the numbers that a ``Forest`` tests.

    Everything here is a plain Python value, because it goes into pickles.
    """

    feature_names: tuple[str, ...] | None = None  # None if the model was not given any
    spaces_as_underscores: bool = False  # the library renamed "a b" to "a_b"

    # Columns that hold labels. A label's position is the code that the forest tests.
    labels: dict[int, Labels] = field(default_factory=dict)
    # Columns where a label that is not listed is an error. Elsewhere it counts as missing.
    closed_columns: frozenset[int] = frozenset()
    # Whether numeric arrays, unlike frames, already hold codes in the labelled columns.
    arrays_hold_codes: bool = False

    sparse_absent: Literal["zero", "missing", "error"] = "zero"
    integer_arrays_as_float32: bool = False
    accepts_nan: bool = True
    accepts_inf: bool = True
