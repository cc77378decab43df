"""Lays out the tables of csrc/methods/tables, whose planning and filling are native."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import roots_legendre

from skshap_gpu._basics._ragged import starts_of
from skshap_gpu._forest import Flags, Floats, Indices
from skshap_gpu._layout._background_walk import Background
from skshap_gpu._layout._columns import Columns
from skshap_gpu._layout._keys import Keys
from skshap_gpu._layout._method import Method, Sums
from skshap_gpu._layout._splits import Splits
from skshap_gpu._machine._native import cpu_module
from skshap_gpu._machine._structs import Struct, constant, record
from skshap_gpu._machine._threads import map_on_threads

TABLE_BYTES = 2**28  # the most that one request's tables take

# Sections are planned apart, each on a thread. Larger ones find more patches to merge.
_SECTION_SPLITS = 2**14
_PATCHES_PER_TASK = 64
_COUNTED_CELLS = 2**17  # of a background, between two looks for Ctrl-C on each thread
_LEAST_CHUNKS = 8
# In splits of the walk.
_PATCH_WORK, _STEP_WORK, _MAP_WORK, _FLUSH_WORK = 0.5, 0.04, 0.4, 0.4


@dataclass(frozen=True, eq=False, kw_only=True)
class Tables(Method):
    name = "tables"

    chunks: NDArray[Any]
    patches: NDArray[Any]
    entries: NDArray[np.float32]
    maps: NDArray[np.uint8]
    folded_slots: NDArray[np.uint32]
    folded_sums: Sums

    @property
    def n_chunks(self) -> int:
        return len(self.chunks)

    @property
    def n_folded_slots(self) -> int:
        return len(self.folded_sums)

    def sums_on_cpu(self) -> Sums:
        return self.folded_sums


@dataclass(frozen=True, eq=False, kw_only=True)
class TableSource(Struct):
    tests: NDArray[Any]
    sizes: Indices
    shares: Floats
    values: Floats
    is_tabled: Flags
    columns: NDArray[Any]
    sets: NDArray[np.uint32]
    rules: NDArray[Any]
    groups: Indices
    listed_pairs: Indices
    n_listed_pairs: int
    wants_all_pairs: bool
    key_shift: int


class TablePlan:
    """Which leaves go into which patches. That depends on the model and the columns alone."""

    def __init__(
        self,
        splits: Splits,
        keys: Keys,
        columns: Columns,
        banzhaf: bool,
        n_threads: int,
        budget_share: float = 1,
    ) -> None:
        self._native, self._keys, self._n_outputs = cpu_module(), keys, columns.n_outputs
        self._source = _source(splits, keys, columns, banzhaf)  # the native plans point into it
        self.is_tabled = self._source.is_tabled
        bounds, source = _section_bounds(splits), self._source.on_host()
        self._outputs = splits.output[bounds[:-1]]

        def plan(section: int) -> tuple[Any, ...]:
            first, end = bounds[section : section + 2].tolist()
            share = (end - first) / len(splits)
            budget, least_chunks = int(TABLE_BYTES * share * budget_share), _LEAST_CHUNKS * share
            return self._native.plan_tables(source, first, end, budget, least_chunks)

        sections = map_on_threads(plan, range(len(bounds) - 1), n_threads)
        self._plans, patches, maps, chunks, terms, n_entries = zip(*sections, strict=True)
        self._first_entries = starts_of(np.array(n_entries))
        closing = bytes(record("Patch").itemsize)
        self._patches, self._first_patches = _join((*patches, closing), record("Patch"))
        self._maps, first_maps = _join(maps, np.dtype(np.uint8))
        self._chunks, first_chunks = _join(chunks, record("Chunk"))
        self._terms, self._first_slots = _join(terms, np.dtype(np.int64))

        def shift(values: NDArray[Any], starts: Indices, by: Indices) -> None:
            values.T[...] += np.repeat(by[: len(starts) - 1], np.diff(starts)).astype(np.uint32)

        shift(self._patches["first_entry"], self._first_patches, self._first_entries)
        shift(self._patches["maps"], self._first_patches, first_maps)
        shift(self._patches["slots"], self._first_patches, self._first_slots)
        shift(self._chunks["begin"], first_chunks, self._first_patches)
        shift(self._chunks["end"], first_chunks, self._first_patches)
        shift(self._chunks["first_slot"], first_chunks, self._first_slots)

        real = self._patches[:-1]
        self.work = float(
            _PATCH_WORK * len(real)
            + _STEP_WORK * real["n_steps"].sum()
            + _MAP_WORK * np.unpackbits(real["mapped_axes"]).sum()
            + _FLUSH_WORK * np.unpackbits(real["flushed_lanes"]).sum()
        )
        # With the adding up of the slots, which a walk has few of.
        self.full_work = self.work + len(self._terms) * (1 if columns.has_pairs else 0.25)

    def build(self, background: Background | None, n_threads: int) -> tuple[Tables, Floats]:
        """The tables and, by output, the total of their leaves that the background reaches."""
        output = np.repeat(self._outputs, np.diff(self._first_slots))
        sums = Sums(output, np.stack(np.divmod(self._terms, 2**32)))
        term = np.unique(self._terms, return_inverse=True)[1]
        _, firsts, folded = np.unique(
            output * len(term) + term, return_index=True, return_inverse=True
        )
        tables = Tables(
            chunks=self._chunks,
            patches=self._patches,
            entries=_aligned_entries(int(self._first_entries[-1])),
            maps=self._maps,
            folded_slots=folded.astype(np.uint32),
            sums=sums,
            folded_sums=Sums(output[firsts], sums.features[:, firsts]),
            work=self.work,
        )
        counts = None if background is None else self._count(tables, background, n_threads)
        tasks = [
            (section, begin, min(begin + _PATCHES_PER_TASK, n_patches))
            for section, n_patches in enumerate(np.diff(self._first_patches[:-1]).tolist())
            for begin in range(0, n_patches, _PATCHES_PER_TASK)
        ]

        def fill(task: tuple[int, int, int]) -> float:
            section, begin, end = task
            own = slice(*self._first_entries[section : section + 2])
            own_counts = None if counts is None else counts[own]
            plan = self._plans[section]
            return self._native.fill_tables(plan, begin, end, tables.entries[own], own_counts)

        totals = map_on_threads(fill, tasks, n_threads)
        outputs = self._outputs[[section for section, _, _ in tasks]]
        return tables, np.bincount(outputs, totals, self._n_outputs).astype(np.float64)

    def _count(self, tables: Tables, background: Background, n_threads: int) -> Floats:
        """The background's rows in each entry. Finding a row's entry is itself a lookup."""
        counts, n_patches = np.zeros((len(tables.entries), 1)), len(tables.patches) - 1
        rows, weights = background.rows, background.weight_column
        packed, encoding = tables.on_host(), self._keys.encoding.on_host()
        step = max(256, _COUNTED_CELLS // max(1, len(self._keys.columns)))
        n_patches_each = min(16 * _PATCHES_PER_TASK, -(-n_patches // n_threads))
        for start in range(0, len(rows), step * n_threads):
            firsts = range(start, min(start + step * n_threads, len(rows)), step)
            blocks = map_on_threads(
                lambda first: self._native.table_keys(encoding, rows[first : first + step]),
                firsts,
                n_threads,
            )

            def count(begin: int, blocks: list[Any] = blocks, firsts: range = firsts) -> None:
                end = min(begin + n_patches_each, n_patches)
                for first, keys in zip(firsts, blocks, strict=True):
                    own = None if weights is None else weights[first : first + step]
                    self._native.count_rows(packed, begin, end, keys, own, counts)

            map_on_threads(count, range(0, n_patches, n_patches_each), n_threads)
        return counts


def _source(splits: Splits, keys: Keys, columns: Columns, banzhaf: bool) -> TableSource:
    listed = np.array(columns.pairs if isinstance(columns.pairs, tuple) else (), np.int64)
    return TableSource(
        tests=splits.test,
        sizes=splits.size,
        shares=np.ascontiguousarray(splits.share),
        values=np.ascontiguousarray(splits.value),
        is_tabled=np.zeros((len(splits), 2), bool),
        columns=keys.columns,
        sets=keys.sets,
        rules=_quadrature_rules(banzhaf),
        groups=np.ascontiguousarray(columns.group_of, np.int64),
        listed_pairs=np.sort(np.sort(listed.reshape(-1, 2), axis=1) @ [2**32, 1]),
        n_listed_pairs=len(listed),
        wants_all_pairs=isinstance(columns.pairs, str),
        key_shift=keys.encoding.key_shift,
    )


@cache
def _quadrature_rules(banzhaf: bool) -> NDArray[Any]:
    """By the number of features on a path. The Banzhaf value is the one-point rule."""
    rules = np.zeros(constant("kMostAxes") + 1, record("Quadrature"))
    for n_features, rule in enumerate(rules[1:], 1):
        rule["n_points"] = n_points = 1 if banzhaf else (n_features + 1) // 2
        roots, weights = roots_legendre(n_points)
        rule["t"][:n_points], rule["weight"][:n_points] = (1 + roots) / 2, weights / 2
    return rules


def _section_bounds(splits: Splits) -> Indices:
    """Runs of whole trees of one output, of about equal size."""
    roots = splits.tree_start[:-1]
    output = splits.output[roots]
    first, end = (splits.output.searchsorted(output, side) for side in ("left", "right"))
    section = (roots - first) * -(-(end - first) // _SECTION_SPLITS) // (end - first)
    starts = np.append(True, (np.diff(section) != 0) | (np.diff(output) != 0))
    return np.append(roots[starts], len(splits))


def _join(pieces: tuple[bytes, ...], dtype: np.dtype[Any]) -> tuple[NDArray[Any], Indices]:
    """The pieces' records end to end, and where each piece starts."""
    sizes = np.array([len(piece) // dtype.itemsize for piece in pieces])
    return np.frombuffer(b"".join(pieces), np.uint8).copy().view(dtype), starts_of(sizes)


def _aligned_entries(count: int) -> NDArray[np.float32]:
    """None lies across two cache lines."""
    size = record("Entry").itemsize
    memory = np.empty((count + 1) * size, np.uint8)
    start = -memory.ctypes.data % size
    return memory[start : start + count * size].view(np.float32).reshape(count, -1)
