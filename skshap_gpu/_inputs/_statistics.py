"""CatBoost's target statistics, as more features that are worked out from a table's columns.

A statistic is a number that training stored for each key of a *projection*. A projection lists
*elements*: the labels of some columns and, in a combination, the answers to some tests. Its key
is a hash of those.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skshap_gpu._forest import Indices, InputRules
from skshap_gpu._inputs._encoded import EncodedRows
from skshap_gpu._inputs._frames import FrameTable
from skshap_gpu._inputs._label_hash import label_hash
from skshap_gpu._inputs._table import FLOAT32, Table

# The kinds of element: a column's label, or whether it has one label, or is above a border.
LABEL, HAS_LABEL, IS_ABOVE, IS_ABOVE_OR_MISSING = range(4)
# From zero, each element x takes a key to KEY_FACTOR * (key + KEY_FACTOR * x), in 64 bits.
KEY_FACTOR = 0x4906BA494954CB65
NO_KEY = np.uint64(2**64 - 1)

_BLOCK_CELLS = 2**15  # projections x rows, so that the temporary arrays stay in the cache
_SPARE_BITS = 2  # of a directory, which leave most of its slots with one key at most


@dataclass(frozen=True, eq=False, kw_only=True)
class Statistics:
    """Plain arrays, which are checked on construction."""

    element_kind: Indices
    element_column: Indices
    element_value: NDArray[np.float64]  # the label's hash, as a signed number, or the border

    projections: Indices  # (projections, most elements), longest first, padded with -1
    # Projection p has keys[key_start[p]:key_start[p + 1]], sorted. The last is NO_KEY, which
    # stands for every key that training never met.
    key_start: Indices
    keys: NDArray[np.uint64]

    projection_of: Indices  # by statistic, in order
    # For each statistic in turn, at each of its projection's keys: how many borders it is above.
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
        """By statistic, the columns whose labels it reads. CatBoost credits no others."""
        kinds, columns = self.element_kind.tolist(), self.element_column.tolist()
        by_projection = [
            tuple(columns[e] for e in elements if e >= 0 and kinds[e] == LABEL)
            for elements in self.projections.tolist()
        ]
        return [by_projection[projection] for projection in self.projection_of.tolist()]

    @cached_property
    def hashed_columns(self) -> Indices:
        return np.unique(self.element_column[self.element_kind <= HAS_LABEL])

    def encode(self, table: Table, rules: InputRules, used: Indices) -> EncodedRows:
        """The ``used`` columns of a table on the host, and then every statistic."""
        columns = np.union1d(used, self.element_column)
        plain = table.encode(rules, columns)
        hashes = np.array([_hashes(table, column) for column in self.hashed_columns.tolist()])
        return _RowsWithStatistics(self, plain, columns, used, hashes)

    def fill(self, ranks: NDArray[Any], hashes: Indices, numbers: NDArray[np.float32]) -> None:
        """Each array has a column for each row. ``hashes`` has a row for each of
        ``hashed_columns``, and ``numbers`` one for each element that compares with a border."""
        index = self._index
        terms = self._elements(hashes, numbers)[index.term_element] * index.term_factor
        step = max(1, _BLOCK_CELLS // ranks.shape[1])
        for first in range(0, len(self.projections), step):
            chosen = slice(first, first + step)
            places = index.find(terms, chosen)
            own = slice(*self.projection_of.searchsorted([first, first + step]))
            at = places[self.projection_of[own] - first]
            at += index.rank_offset[own]
            ranks[own] = self.ranks.take(at)

    def _elements(self, hashes: Indices, numbers: NDArray[np.float32]) -> NDArray[np.uint64]:
        kind, value = self.element_kind, self.element_value[:, None]
        elements = np.empty((len(kind), hashes.shape[1]), np.int64)
        hashed, tested, compared = kind <= HAS_LABEL, kind == HAS_LABEL, kind > HAS_LABEL
        elements[hashed] = hashes[self.hashed_columns.searchsorted(self.element_column[hashed])]
        elements[tested] = elements[tested] == value[tested]
        takes_gaps = (kind[compared] == IS_ABOVE_OR_MISSING)[:, None]
        elements[compared] = (numbers > value[compared]) | (np.isnan(numbers) & takes_gaps)
        return elements.view(np.uint64)

    @cached_property
    def _index(self) -> _Index:
        return _Index(self)


class _Index:
    """Finds the keys of many projections and rows at once, faster than a binary search would.

    A key is a sum of terms, each an element times a power of KEY_FACTOR. Its highest bits pick a
    slot of the projection's directory, which points at the first stored key that is not lower.
    """

    def __init__(self, statistics: Statistics) -> None:
        projections, key_start = statistics.projections, statistics.key_start
        self._keys, is_element = statistics.keys, projections >= 0
        power = is_element.sum(axis=1, keepdims=True) + 1 - np.arange(projections.shape[1])
        terms, term = np.unique(
            np.c_[projections[is_element], power[is_element]], axis=0, return_inverse=True
        )
        self._terms = np.full(projections.shape, -1)
        self._terms[is_element] = term.ravel()
        self.term_element = terms[:, 0]
        factors = [[pow(KEY_FACTOR, power, 2**64)] for power in terms[:, 1].tolist()]
        self.term_factor = np.array(factors, np.uint64)

        n_keys = np.diff(key_start)
        bits = np.frexp(n_keys)[1].astype(np.int64) + _SPARE_BITS
        self._shift = (64 - bits).astype(np.uint64)[:, None]
        self._first_slot = (np.cumsum(2**bits) - 2**bits)[:, None]
        owner = np.repeat(np.arange(len(n_keys)), n_keys)
        slot = (self._keys >> self._shift[owner, 0]).view(np.int64) + self._first_slot[owner, 0]
        counts = np.bincount(slot)
        self._directory = np.cumsum(counts) - counts
        self._unseen = key_start[1:, None] - 1

        n_ranks = n_keys[statistics.projection_of]
        first_rank = np.cumsum(n_ranks) - n_ranks
        self.rank_offset = (first_rank - key_start[statistics.projection_of])[:, None]

    def find(self, terms: NDArray[np.uint64], chosen: slice) -> Indices:
        """Where each row's key is stored, as (chosen projections, rows)."""
        first, *others = self._terms[chosen].T
        keys = terms[first]
        for term in others:
            if count := np.count_nonzero(term >= 0):
                keys[:count] += terms[term[:count]]
        slots = (keys >> self._shift[chosen]).view(np.int64)
        slots += self._first_slot[chosen]
        places = self._directory.take(slots)
        stored = self._keys.take(places)
        flat_keys, flat_places, flat_stored = keys.ravel(), places.ravel(), stored.ravel()
        behind = np.flatnonzero(flat_stored < flat_keys)
        while len(behind):
            flat_places[behind] = moved = flat_places[behind] + 1
            flat_stored[behind] = found = self._keys.take(moved)
            behind = behind[found < flat_keys[behind]]
        np.copyto(places, self._unseen[chosen], where=stored != keys)
        return places


class _RowsWithStatistics(EncodedRows):
    order, dtype = "F", FLOAT32

    def __init__(
        self,
        statistics: Statistics,
        plain: EncodedRows,
        columns: Indices,
        used: Indices,
        hashes: Indices,
    ) -> None:
        self._statistics, self._plain, self._hashes = statistics, plain, hashes
        self.n_rows, self.width = plain.n_rows, len(used) + len(statistics)
        compared = statistics.element_column[statistics.element_kind > HAS_LABEL]
        self._used, self._compared = (
            columns.searchsorted(wanted) if plain.only_used_features else wanted
            for wanted in (used, compared)
        )

    def read(self, start: int, stop: int) -> Any:
        with np.errstate(over="ignore"):  # to CatBoost too, what is beyond float32 is infinite
            plain = self._plain.read(start, stop).T.astype(np.float32, copy=False)
        block, n_used = np.empty((self.width, stop - start), np.float32), len(self._used)
        block[:n_used] = plain[self._used]
        self._statistics.fill(block[n_used:], self._hashes[:, start:stop], plain[self._compared])
        return block.T


def signed_hashes(labels: list[Any], what: str) -> Indices:
    hashes = list(map(label_hash, labels))
    if None in hashes:
        odd = labels[hashes.index(None)]
        found = "has gaps" if odd is None or odd != odd else f"holds {odd!r}"
        raise ValueError(
            f"{what} {found}, but CatBoost takes only text and integers in a categorical column. "
            "Pass the labels used in training."
        )
    return np.array(hashes, np.uint32).view(np.int32).astype(np.int64)


def _hashes(table: Table, column: int) -> Indices:
    what = table.describe(column)
    if isinstance(table, FrameTable):
        coded = table.coded_labels(column)
        is_present = np.zeros(len(coded.labels) + 1, bool)
        is_present[coded.codes] = True
        hashes = np.zeros(len(is_present), np.int64)
        hashes[is_present] = signed_hashes([*compress([*coded.labels, None], is_present)], what)
        return hashes[coded.codes]
    distinct, codes = np.unique(table.values(column), return_inverse=True)
    return signed_hashes(distinct.tolist(), what)[codes]
