"""Lays out the tables of csrc/methods/tables, whose patches native code finds and fills."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skshap_gpu._common import Floats, Indices
from skshap_gpu._layout._background import Background
from skshap_gpu._layout._columns import Columns
from skshap_gpu._layout._program import Method, Presence, Sums
from skshap_gpu._layout._slots import PairChoice, unpack_pairs
from skshap_gpu._layout._splits import Splits
from skshap_gpu._machine._native import Struct, constant, cpu_module, record
from skshap_gpu._machine._resources import preparing_threads

# Each section of the trees is planned on one thread. A larger section has more patches to merge,
# unless its trees are large, since large trees have few patches in common.
_SECTION_SPLITS, _LARGE_TREE_SPLITS = 2**14, 128
_COUNTED_CELLS = 2**17  # background cells that a thread counts between checks for Ctrl-C
_LEAST_CHUNKS = 8
# The cost of each operation of a look-up, in splits of a walk.
_PATCH_WORK, _STEP_WORK, _MAP_WORK, _FLUSH_WORK = 0.5, 0.04, 0.4, 0.4


@dataclass(frozen=True, eq=False, kw_only=True)
class LookupTables(Method):
    """The method that looks up values, stored for every way a row can meet a few splits."""

    name = "tables"

    chunks: NDArray[Any]
    patches: NDArray[Any]
    entries: NDArray[Any]
    maps: NDArray[np.uint8]
    folded_slots: NDArray[np.uint32]
    folded_sums: Sums

    @property
    def n_chunks(self) -> int:
        return len(self.chunks)

    @property
    def n_folded_slots(self) -> int:
        return len(self.folded_sums)

    def folded(self) -> tuple[Sums, Indices]:
        return self.folded_sums, self.folded_slots.astype(np.int64)


@dataclass(frozen=True, eq=False, kw_only=True)
class TableSource(Struct):
    """What native code needs, beside the trees, to find the patches and fill their tables."""

    pairs: PairChoice
    sets: NDArray[np.uint32]
    rules: NDArray[Any]
    key_shift: int


class Patches:
    """The groups of leaves that each get a table.

    The patches depend on the model and the columns alone, so they serve several backgrounds.
    """

    def __init__(
        self,
        splits: Splits,
        columns: Columns,
        presence: Presence,
        most_bytes: int,
    ) -> None:
        keys, self._native = splits.keys, cpu_module()
        self._encoding, self._n_outputs = keys.encoding, columns.n_outputs
        self._source = TableSource(  # which the native plan points into
            pairs=PairChoice.of(keys, columns),
            sets=keys.sets,
            rules=_quadrature_rules(presence),
            key_shift=keys.encoding.key_shift,
        ).on_host()
        self.is_tabled = np.zeros((len(splits), 2), bool)
        sections = splits.trees, splits.starts, _first_trees_of_sections(splits)
        limits = most_bytes, _LEAST_CHUNKS
        self._plan, patches, maps, chunks, terms, outputs = self._native.plan_tables(
            self._source, *sections, *limits, self.is_tabled, preparing_threads()
        )
        self._patches = np.frombuffer(patches, record("Patch"))
        self._maps = np.frombuffer(maps, np.uint8)
        self._chunks = np.frombuffer(chunks, record("Chunk"))
        self._sums = Sums(np.frombuffer(outputs, np.int64), unpack_pairs(terms))

        real, self._n_entries = self._patches[:-1], int(self._patches["first_entry"][-1])
        self.n_bytes = self._n_entries * record("Entry").itemsize
        self.work = float(
            _PATCH_WORK * len(real)
            + _STEP_WORK * real["n_steps"].sum()
            + _MAP_WORK * np.unpackbits(real["mapped_axes"]).sum()
            + _FLUSH_WORK * np.unpackbits(real["flushed_lanes"]).sum()
        )
        # This includes adding up the slots, of which tables have many more than a walk does.
        self.full_work = self.work + len(self._sums) * (1 if columns.has_pairs else 0.25)

    def fill(self, background: Background | None) -> tuple[LookupTables, Floats]:
        """Returns the tables, and for each output the sum of the tabled leaves that the
        background's rows reach."""
        output, features = self._sums.output, self._sums.features
        term = np.unique(features[0] << 32 | features[1], return_inverse=True)[1]
        _, firsts, folded = np.unique(
            output * len(term) + term, return_index=True, return_inverse=True
        )
        tables = LookupTables(
            chunks=self._chunks,
            patches=self._patches,
            entries=_aligned_entries(self._n_entries),
            maps=self._maps,
            folded_slots=folded.astype(np.uint32),
            sums=self._sums,
            folded_sums=Sums(output[firsts], features[:, firsts]),
            work=self.work,
        )
        counts = None if background is None else self._count(tables, background)
        reached = np.zeros(self._n_outputs)
        self._native.fill_tables(self._plan, counts, tables.entries, reached, preparing_threads())
        return tables, reached

    def _count(self, tables: LookupTables, background: Background) -> Floats:
        """Returns the background's rows in each entry."""
        counts, records = (
            np.zeros(len(tables.entries)),
            (tables.on_host(), self._encoding.on_host()),
        )
        step = preparing_threads() * max(256, _COUNTED_CELLS // max(1, self._encoding.n_columns))
        for start in range(0, len(background.rows), step):
            some = background.take(slice(start, start + step))
            self._native.count_background(
                *records, some.rows, some.weights, counts, preparing_threads()
            )
        return counts


@cache
def _quadrature_rules(presence: Presence) -> NDArray[Any]:
    """Returns a rule for each number of features on a path."""
    rules = np.zeros(constant("kMostAxes") + 1, record("Quadrature"))
    for n_features, rule in enumerate(rules[1:], 1):
        rule["n_points"] = n_points = (n_features + 1) // 2 if presence is None else 1
        roots, weights = np.polynomial.legendre.leggauss(n_points)
        rule["t"][:n_points] = (1 + roots) / 2 if presence is None else presence
        rule["weight"][:n_points] = weights / 2
    return rules


def _first_trees_of_sections(splits: Splits) -> Indices:
    """Sections are runs of whole trees of one output, of about equal size."""
    roots, output = splits.starts[:-1], splits.outputs
    first, end = (splits.starts[output.searchsorted(output, side)] for side in ("left", "right"))
    size = _SECTION_SPLITS // (4 if len(splits) > _LARGE_TREE_SPLITS * splits.n_trees else 1)
    section = (roots - first) * -(-(end - first) // size) // (end - first)
    ends = np.flatnonzero((np.diff(section) != 0) | (np.diff(output) != 0)) + 1
    return np.concatenate([[0], ends, [len(roots)]])


def _aligned_entries(count: int) -> NDArray[Any]:
    """Returns room for entries, none of which lies across two cache lines."""
    size = record("Entry").itemsize
    memory = np.empty((count + 1) * size, np.uint8)
    start = -memory.ctypes.data % size
    return memory[start : start + count * size].view(record("Entry"))
