"""CatBoost's target statistics, which are extra features computed from a table's columns.

A statistic is a number that training stored for each key of a *projection*. A projection is a list
of *elements*. An element is the label of a column or, in a combination of columns, the outcome of a
test on a column. A row's key is a hash of its elements, as csrc/host/records.h defines it.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skshap_gpu._common import Floats, Indices, starts_of
from skshap_gpu._forest._rules import InputRules
from skshap_gpu._inputs._frames import ColumnRows, FrameTable, LazyColumn
from skshap_gpu._inputs._label_hash import label_hash
from skshap_gpu._inputs._labels import check_gaps, labels_meant, unseen_codes
from skshap_gpu._inputs._table import FLOAT32, Table
from skshap_gpu._machine._native import Packed, Struct, constant, record
from skshap_gpu._machine._resources import Copier

LABEL, HAS_LABEL, IS_ABOVE, IS_ABOVE_OR_MISSING = map(
    constant, ("kLabel", "kHasLabel", "kIsAbove", "kIsAboveOrMissing")
)
KEY_FACTOR = constant("kKeyFactor")
NO_KEY = np.uint64(2**64 - 1)

# A directory has this many more bits than its keys need, so most slots hold at most one key.
_SPARE_BITS = 2


@dataclass(frozen=True, eq=False, kw_only=True)
class Statistics:
    """All the statistics of one CatBoost model, as plain arrays that the constructor checks."""

    element_kind: Indices
    element_column: Indices
    element_value: NDArray[np.float64]  # the label's hash, as a signed number, or the border

    projections: Indices  # (projections, most elements), longest first, padded with -1
    # Projection p has keys[key_start[p]:key_start[p + 1]], sorted. The last is NO_KEY, which
    # stands for every key that training never met.
    key_start: Indices
    keys: NDArray[np.uint64]

    projection_of: Indices  # each statistic's projection, in rising order
    # For each statistic in turn, and for each key of its projection, the number of the statistic's
    # borders that the stored value is above.
    ranks: NDArray[np.uint8]

    def __post_init__(self) -> None:
        n_keys, lengths = np.diff(self.key_start), (self.projections >= 0).sum(axis=1)
        is_valid = (
            self.element_kind.shape == self.element_column.shape == self.element_value.shape
            and np.isin(self.element_kind, range(4)).all()
            and np.isin(self.projections, range(-1, len(self.element_kind))).all()
            and (np.diff(lengths) <= 0).all()
            and (self.projections[:, 0] >= 0).all()
            and self.keys.dtype == np.uint64
            and self.ranks.dtype == np.uint8
            and n_keys.shape == lengths.shape
            and (n_keys > 0).all()
            and self.key_start[0] == 0
            and np.array_equal(np.flatnonzero(self.keys == NO_KEY) + 1, self.key_start[1:])
            and ((self.keys[:-1] < self.keys[1:]) | (self.keys[:-1] == NO_KEY)).all()
            and np.array_equal(np.unique(self.projection_of), np.arange(len(lengths)))
            and (np.diff(self.projection_of) >= 0).all()
            and self.ranks.shape == (n_keys[self.projection_of].sum(),)
        )
        if not is_valid:
            raise ValueError("the statistics of the categorical columns do not fit together")

    def __len__(self) -> int:
        return len(self.projection_of)

    @property
    def has_combinations(self) -> bool:
        return self.projections.shape[1] > 1

    @cached_property
    def credited_columns(self) -> list[tuple[int, ...]]:
        """The columns whose labels each statistic reads. CatBoost credits no others."""
        kinds, columns = self.element_kind.tolist(), self.element_column.tolist()
        by_projection = [
            tuple(columns[e] for e in elements if e >= 0 and kinds[e] == LABEL)
            for elements in self.projections.tolist()
        ]
        return [by_projection[projection] for projection in self.projection_of.tolist()]

    @cached_property
    def hashed_columns(self) -> Indices:
        return np.unique(self.element_column[self.element_kind <= HAS_LABEL])

    @cached_property
    def compared_columns(self) -> Indices:
        return np.unique(self.element_column[self.element_kind > HAS_LABEL])

    def fill(self, ranks: NDArray[np.float32], inputs: Floats, copier: Copier) -> None:
        """Writes the rank of every statistic into ``ranks``.

        Both arrays have one column for each row of the table. ``inputs`` has a row of hashes for
        each of ``hashed_columns``, followed by a row of numbers for each of ``compared_columns``.
        """
        copier.find_ranks(self._index, inputs, ranks)

    @cached_property
    def _index(self) -> Packed:
        return _make_index(self).on_host()


@dataclass(frozen=True, eq=False, kw_only=True)
class StatisticsIndex(Struct):
    """The statistics as the lookup tables in which native code finds a row's ranks."""

    elements: NDArray[Any]
    projections: NDArray[Any]
    members: NDArray[np.uint32]
    directory: NDArray[np.uint32]
    keys: NDArray[np.uint64]
    rank_offsets: Indices
    ranks: NDArray[np.uint8]
    n_elements: int
    n_projections: int
    n_statistics: int
    n_inputs: int


def _make_index(statistics: Statistics) -> StatisticsIndex:
    hashed, compared = statistics.hashed_columns, statistics.compared_columns
    elements = np.zeros(len(statistics.element_kind), record("Element"))
    elements["kind"], elements["value"] = statistics.element_kind, statistics.element_value
    elements["input"] = np.where(
        statistics.element_kind <= HAS_LABEL,
        hashed.searchsorted(statistics.element_column),
        len(hashed) + compared.searchsorted(statistics.element_column),
    )

    key_start, projection_of = statistics.key_start, statistics.projection_of
    n_keys, is_member = np.diff(key_start), statistics.projections >= 0
    bits = np.frexp(n_keys)[1].astype(np.int64) + _SPARE_BITS
    projections = np.zeros(len(n_keys), record("Projection"))
    projections["shift"], projections["last_key"] = 64 - bits, key_start[1:] - 1
    projections["first_slot"] = starts_of(2**bits)[:-1]
    for name, counts in (
        ("member", is_member.sum(axis=1)),
        ("statistic", np.bincount(projection_of)),
    ):
        starts = starts_of(counts)
        projections[f"first_{name}"], projections[f"end_{name}"] = starts[:-1], starts[1:]
    shifts, first_slots = (np.repeat(projections[n], n_keys) for n in ("shift", "first_slot"))
    slots = ((statistics.keys >> shifts) + first_slots).astype(np.int64)

    return StatisticsIndex(
        elements=elements,
        projections=projections,
        members=statistics.projections[is_member].astype(np.uint32),
        directory=starts_of(np.bincount(slots)).astype(np.uint32),
        keys=np.ascontiguousarray(statistics.keys),
        rank_offsets=starts_of(n_keys[projection_of])[:-1] - key_start[projection_of],
        ranks=np.ascontiguousarray(statistics.ranks),
        n_elements=len(elements),
        n_projections=len(projections),
        n_statistics=len(statistics),
        n_inputs=len(hashed) + len(compared),
    )


class RowsWithStatistics(ColumnRows):
    """Rows that have the ``used`` columns of a table on the host, followed by every statistic."""

    def __init__(
        self, statistics: Statistics, table: Table, rules: InputRules, used: Indices
    ) -> None:
        hashed = statistics.hashed_columns.tolist()
        super().__init__([_hashes(table, c, rules) for c in hashed], [], table.n_rows, FLOAT32)
        self.width, self._statistics = len(used) + len(statistics), statistics
        # A frame's labels are checked while they are hashed, so they need not be read again.
        if isinstance(table, FrameTable):
            columns = np.union1d(used, statistics.compared_columns)
            self._plain = table.encode(rules, columns, hashed)
        else:
            self._plain = table.encode(
                rules, columns := np.union1d(used, statistics.element_column)
            )
        self._used, self._compared = (
            columns.searchsorted(wanted) if self._plain.only_used_features else wanted
            for wanted in (used, statistics.compared_columns)
        )

    def write(self, start: int, stop: int, target: NDArray[Any], copier: Copier) -> None:
        plain = np.empty((stop - start, self._plain.width), self._plain.dtype, self._plain.order)
        self._plain.write(start, stop, plain if self._plain.order == "C" else plain.T, copier)
        n_used, n_hashed = len(self._used), len(self._columns)
        inputs = np.empty((n_hashed + len(self._compared), stop - start))
        super().write(start, stop, inputs[:n_hashed], copier)
        inputs[n_hashed:] = plain.T[self._compared]
        # In CatBoost too, a number that is too large for float32 becomes infinite.
        with np.errstate(over="ignore"):
            target[:n_used] = plain.T[self._used]
        self._statistics.fill(target[n_used:], inputs, copier)


def signed_hashes(labels: list[Any], what: str) -> Indices:
    hashes = list(map(label_hash, labels))
    if None in hashes:
        odd = labels[hashes.index(None)]
        found = "has missing values" if odd is None or odd != odd else f"holds {odd!r}"
        raise ValueError(
            f"{what} {found}, but CatBoost takes only text and integers in a categorical column. "
            "Pass the labels used in training."
        )
    return np.array(hashes, np.uint32).view(np.int32).astype(np.int64)


def _hashes(table: Table, column: int, rules: InputRules) -> NDArray[Any] | LazyColumn:
    if isinstance(table, FrameTable):
        return table.converted(column, rules, _frame_hashes)
    distinct, codes = np.unique(table.values(column), return_inverse=True)
    return signed_hashes(distinct.tolist(), table.describe(column))[codes]


def _frame_hashes(table: FrameTable, column: int, rules: InputRules) -> Floats:
    coded, what = table.coded_labels(column), table.describe(column)
    check_gaps(coded.codes < 0, rules, column, what)
    present = coded.present()
    unseen = [label for label in present if label not in rules.codes[column]]
    unseen_codes(unseen, rules, column, what)
    meant = labels_meant(unseen, rules, column, what)
    hashes = signed_hashes([meant.get(label, label) for label in present], what)
    return coded.mapped(dict(zip(present, hashes.tolist(), strict=True)))
