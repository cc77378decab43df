"""Methods, and the programs that join methods to their input keys and their output columns."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from skshap_gpu._common import Floats, Indices, spread, starts_of
from skshap_gpu._layout._columns import Columns
from skshap_gpu._layout._splits import Encoding
from skshap_gpu._machine._native import Packed, Struct, host_address, record

# The chance that each other feature is known when a feature joins a coalition. It is one half for
# Banzhaf values, and None for Shapley values, which are the mean over all chances.
Presence = float | None

BYTE_WORK = 3  # to build a byte of a table or a record, in splits of a walk
_MOST_DISTINCT_SHARE = 0.6  # of the columns; with more, a program is not narrowed
_MOST_DISTINCT = 2**20  # columns, so that a row of them fits the buffers through which a GPU copies


@dataclass(frozen=True, eq=False)
class Sums:
    """Says what each slot sums: a pair's interaction, or a value if the two features are equal."""

    output: Indices
    features: Indices  # (2, slots)

    def __len__(self) -> int:
        return len(self.output)


@dataclass(frozen=True, eq=False, kw_only=True)
class Method(Struct):
    """The arrays that one algorithm of csrc/methods reads, and the sums that it writes."""

    name: ClassVar[str]  # of its folder in csrc/methods, and its member in the CPU's Program
    # On a CPU, the fewest rows that are worth a batch. None if rows fill the lanes of a tile.
    least_rows: ClassVar[int | None] = None
    orders_rows: ClassVar[bool] = False  # whether a CPU sorts similar rows into the same tile
    sums: Sums
    work: float  # for one row, in splits

    def folded(self) -> tuple[Sums, Indices]:
        """Returns the sums that a CPU keeps, and for each slot the sum that it is folded into."""
        return self.sums, np.arange(len(self.sums))


@dataclass(frozen=True, eq=False, kw_only=True)
class Walk(Struct):
    """What every method that follows splits needs: its chunks of trees, and how to test a key."""

    chunks: NDArray[Any]
    sets: NDArray[np.uint32]
    key_shift: int
    depth: int
    scratch_size: int

    @property
    def n_chunks(self) -> int:
        return len(self.chunks)


@dataclass(frozen=True, kw_only=True)
class WalkKernel:
    """The GPU resources that a walk wants. _engines/_cuda/_kernels.py fits them to a card."""

    macros: tuple[tuple[str, int], ...] = ()
    rows_per_thread: int
    inline_height: int  # tree levels held in registers
    n_warps: int  # to keep on a multiprocessor
    step_bytes: int
    n_edges: int  # the branches of its path that a row has to remember
    frame_floats: int = 0  # the floats that a row keeps for each split that is paused
    keeps_frames_near: bool = False  # whether a deep tree's frames use shared memory too
    adds_more_than_it_reads: bool = False  # so that sums, not keys, gain most from shared memory
    writes_sums_once: bool = False  # so that sums gain nothing from shared memory


@dataclass(frozen=True, eq=False, kw_only=True)
class WalkMethod(Method, ABC):
    """The base of the methods that take a tile of rows through the trees' splits."""

    walk: Walk

    @abstractmethod
    def kernel(self) -> WalkKernel: ...


@dataclass(frozen=True, eq=False)
class Part:
    """Some trees against some of the background's rows. A request's parts add up to its answer."""

    methods: tuple[Method, ...]  # their slots lie end to end
    scales: Floats  # by output, to restore the leaves' size
    # By output, the mean of the leaves over the background, if this one part knows all of it.
    mean: Floats | None = None

    @property
    def nbytes(self) -> int:
        return sum(method.nbytes + 3 * method.sums.output.nbytes for method in self.methods)


@dataclass(frozen=True, eq=False)
class Assembly(Struct):
    """Tells native code which slots add up to each column of the result."""

    column_starts: NDArray[Any]
    addends: NDArray[Any]
    column_scales: Floats
    n_slots: int
    n_columns: int


@dataclass(frozen=True, eq=False)
class Program:
    """All that an engine needs to take rows to output columns."""

    encoding: Encoding
    part: Part
    columns: Columns
    assembled_like: Program | None = None  # one with the same slots, scales and columns
    only: Indices | None = None  # if not None, the output has just these columns, in rising order

    @property
    def methods(self) -> tuple[Method, ...]:
        return self.part.methods

    @property
    def n_columns(self) -> int:
        return self.columns.count if self.only is None else len(self.only)

    @cached_property
    def narrowed(self) -> Narrowed | None:
        """The program for the distinct columns alone, or None if most columns are distinct."""
        if self.assembled_like is not None or self.only is not None:
            return None
        places = np.unique(self._addends()[1])
        distinct, sources = np.unique(self.columns.above_diagonal(places), return_inverse=True)
        if not 0 < len(distinct) <= min(_MOST_DISTINCT_SHARE * self.n_columns, _MOST_DISTINCT):
            return None
        cells = np.empty(len(places), record("ExpandedCell"))
        cells["place"], cells["source"] = places, sources
        return Narrowed(replace(self, only=distinct), cells)

    @cached_property
    def n_slots(self) -> int:
        return sum(len(method.sums) for method in self.methods)

    @cached_property
    def work(self) -> float:
        """The work for one row, in splits."""
        assembling = (self.n_columns + self._most_addends) / 4
        return assembling + sum(method.work for method in self.methods)

    @property
    def _most_addends(self) -> int:
        return self.n_slots * (4 if self.columns.has_pairs else 1)

    def assembly_on_gpu(self) -> Assembly:
        """Each addend of a CPU becomes a run of the slots that a CPU would have folded into it. So
        both devices add the same numbers in the same order."""
        by_method = [method.folded() for method in self.methods]
        starts = starts_of(np.array([len(sums) for sums, _ in by_method]))
        sum_of = np.concatenate(
            [into + at for (_, into), at in zip(by_method, starts, strict=False)]
        )
        on_cpu, counts = self._assembly_on_cpu, np.bincount(sum_of)
        lengths = counts[on_cpu.addends["slot"]]
        which, place = spread(lengths)
        addends = on_cpu.addends[which]
        addends["slot"] = np.argsort(sum_of, kind="stable")[
            starts_of(counts)[addends["slot"]] + place
        ]
        addends["factor"][place + 1 < lengths[which]] = 0
        column_starts = starts_of(lengths)[on_cpu.column_starts]
        return replace(on_cpu, column_starts=column_starts, addends=addends, n_slots=len(sum_of))

    @cached_property
    def on_host(self) -> Packed:
        """The Program of csrc/cpu/records.h."""
        assembly = self._assembly_on_cpu
        methods = {method.name: method.pack() for method in self.methods}
        packed = np.zeros(1, record("Program"))
        packed["encoding"] = self.encoding.pack()
        packed["assembly"] = assembly.pack()
        for name, method in methods.items():
            packed[name] = host_address(method)
        program = Packed(packed.tobytes())
        program.pointed_to = [self.encoding, self.part, assembly, methods]
        return program

    @cached_property
    def _assembly_on_cpu(self) -> Assembly:
        if self.assembled_like is not None:
            return self.assembled_like._assembly_on_cpu
        slot, column, factor = self._addends()
        scales = self.columns.by_column(self.part.scales)
        if self.only is not None:
            is_kept = np.isin(column, self.only)
            slot, factor, scales = slot[is_kept], factor[is_kept], scales[self.only]
            column = self.only.searchsorted(column[is_kept])
        # Mirrored cells get the same addends in the same order, and so the same bits.
        order = np.lexsort([slot, column])
        addends = np.zeros(len(order), record("Addend"))
        addends["slot"], addends["factor"] = slot[order], factor[order]
        return Assembly(
            column_starts=starts_of(np.bincount(column, minlength=self.n_columns)),
            addends=addends,
            column_scales=scales,
            n_slots=sum(len(method.folded()[0]) for method in self.methods),
            n_columns=self.n_columns,
        )

    def _addends(self) -> tuple[Indices, Indices, Floats]:
        """Returns where the sums of a CPU go, as (slot, column, factor)."""
        sums = [method.folded()[0] for method in self.methods]
        features = np.concatenate([each.features for each in sums], axis=1)
        return self.columns.addends(np.concatenate([each.output for each in sums]), *features)


@dataclass(frozen=True, eq=False)
class Narrowed:
    """A program that leaves out zeros and mirror images, and where its columns go in the whole."""

    program: Program
    cells: NDArray[np.void]  # ExpandedCell of csrc/host/records.h
