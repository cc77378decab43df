"""Fits each method's kernel to a card: the macros to compile it with, its grid and its memory."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from functools import cache, cached_property
from typing import Any, NamedTuple

from skshap_gpu._common import round_up
from skshap_gpu._layout._chains import Chains
from skshap_gpu._layout._cubes import Cubes
from skshap_gpu._layout._descent import Descent
from skshap_gpu._layout._program import Method, Program, WalkMethod
from skshap_gpu._layout._splits import Encoding
from skshap_gpu._layout._tables import LookupTables
from skshap_gpu._machine._native import constant, record, source_files

FLAGS = ("--std=c++17", "--fmad=false")  # csrc/common/lanes.h says why no fusing
WARP_THREADS = constant("kWarpThreads")
_RESERVED_BYTES = 1024  # the shared memory that the driver takes for each block
# A block that reads tables spends a fixed time waiting, which is as long as this many warps take.
_IDLE_WARPS = 12
_MOST_FEW_ROWS_BLOCKS = 4096  # the kernel for few rows has a block for each row and chunk
_MOST_NEAR_FRAMES = 4  # the levels of a walk's stack that may be in shared memory
_BLOCK_WARPS = 2
_LEAST_WARP_BYTES = 2**13  # fewer warps are faster than warps with less shared memory than this
_MOST_STACK_BYTES = 2**27  # very deep trees run on fewer warps rather than take more memory
_CHAIN_WARPS = 24  # on a multiprocessor. More would leave the chains too few registers.

Macros = tuple[tuple[str, int], ...]


class Module(NamedTuple):
    """A file of csrc/cuda, and the macros that it is compiled with."""

    file: str
    macros: Macros = ()

    def source(self) -> str:
        """Returns the file's text, with the macros and the headers pasted in.

        CuPy's cache would not notice a change to an included header. And macros that were passed as
        options would make CuPy start the compiler, even with the result in its cache.
        """
        defined = "".join(f"#define {name} {int(value)}\n" for name, value in self.macros)
        return defined + _with_headers(f"cuda/{self.file}")


@dataclass(frozen=True)
class Card:
    """The sizes of a GPU that decide how a kernel is compiled and launched."""

    n_multiprocessors: int
    shared_bytes: int  # on a multiprocessor
    block_shared_bytes: int  # the most that one block can have
    n_batches: int = 1  # that are in flight on the card together


@dataclass(frozen=True)
class Grid:
    """How one kernel is launched for a batch, and what it needs in the struct ``Batch``.

    ``members`` has values for members of that struct, which is in csrc/cuda/records.h. ``memory``
    has the bytes of working memory that other members must point to.
    """

    n_blocks: int
    block: tuple[int, ...]
    shared_bytes: int = 0
    members: dict[str, int] = field(default_factory=dict)
    memory: dict[str, int] = field(default_factory=dict)


# From a block's threads and shared bytes, to the blocks that a multiprocessor holds at once.
Occupancy = Callable[[int, int], int]


class MethodShape(ABC):
    """One method's kernel, as it is compiled for a model and a card."""

    key_bits: int  # the bits for each key in Batch.keys, or 0 if the kernel does not read those

    @property
    @abstractmethod
    def tile_rows(self) -> int:
        """The most rows that a tile may have."""

    @property
    def row_multiple(self) -> int:
        return self.tile_rows

    def rows_to_fill(self, method: Any, card: Card) -> int:
        """Returns how many rows the card can take side by side, in about the time of one row."""
        return 0

    @abstractmethod
    def quick_to_compile(self) -> MethodShape:
        """Returns a shape with the least unrolling. Its results have the same bits."""

    @abstractmethod
    def row_bytes(self, encoding: Encoding) -> dict[str, int]:
        """Returns the bytes of working memory for each row, by the member of ``Batch``."""

    @abstractmethod
    def kernel(self, method: Any, tile_rows: int, n_rows: int) -> tuple[str, Module]:
        """Returns the name and the module of the kernel for a batch of ``n_rows``."""

    @abstractmethod
    def grid(
        self, method: Any, encoding: Encoding, n_rows: int, card: Card, occupancy: Occupancy
    ) -> Grid:
        """Returns how the kernel is launched for a batch of ``n_rows``."""


@dataclass(frozen=True)
class TableShape(MethodShape):
    """The shape of the kernel that reads tables. csrc/cuda/tables.cu describes these macros."""

    entry_copies: int
    page_patches: int
    table_threads: int = 512
    quads: int = 2
    key_bits = 0

    @classmethod
    def of(cls, card: Card) -> TableShape:
        """Returns the fastest shape that fits in shared memory. More copies of each entry save more
        time than longer pages do, as long as a page holds two patches."""
        room = min(card.shared_bytes - _RESERVED_BYTES, card.block_shared_bytes)
        shapes = (cls(4, 3), cls(4, 2), cls(1, 4), cls(1, 2))
        return next(shape for shape in shapes if shape.shared_bytes <= room)

    @property
    def tile_rows(self) -> int:
        return WARP_THREADS * constant("kQuadRows")

    @property
    def row_multiple(self) -> int:
        return self.tile_rows * self.quads  # the rows of a warp

    @property
    def page_bytes(self) -> int:
        entries = constant("kMostEntries") * record("Entry").itemsize * self.entry_copies
        return round_up(self.page_patches * (entries + record("Patch").itemsize), 128)

    @property
    def shared_bytes(self) -> int:
        return 2 * self.page_bytes

    def quick_to_compile(self) -> TableShape:
        return replace(self, quads=1)

    def row_bytes(self, encoding: Encoding) -> dict[str, int]:
        return {"table_keys": 2 * encoding.n_columns}

    def kernel(self, method: LookupTables, tile_rows: int, n_rows: int) -> tuple[str, Module]:
        name = "tables_for_few_rows" if _has_few_rows(method, n_rows) else "tables"
        macros = [(member.upper(), value) for member, value in vars(self).items()]
        macros += [("PAGE_BYTES", self.page_bytes), ("LANE_PARTS", tile_rows // WARP_THREADS)]
        return f"read_{name}", Module(f"{name}.cu", tuple(macros))

    def grid(
        self,
        method: LookupTables,
        encoding: Encoding,
        n_rows: int,
        card: Card,
        occupancy: Occupancy,
    ) -> Grid:
        members = {"n_table_slots": len(method.sums)}
        if _has_few_rows(method, n_rows):
            return Grid(n_rows * method.n_chunks, (constant("kFewRowsThreads"),), 0, members)
        n_warps, at_once = -(-n_rows // self.row_multiple), card.n_multiprocessors

        def n_blocks(warps_with_rows: int) -> int:
            return -(-n_warps // warps_with_rows) * method.n_chunks

        def duration(warps: int) -> int:
            return -(-n_blocks(warps) * card.n_batches // at_once) * (warps + _IDLE_WARPS)

        # Fewer rows in a block make more blocks, which may leave fewer multiprocessors idle.
        best = min(range(1, self.table_threads // WARP_THREADS + 1), key=duration)
        members["warps_with_rows"] = best
        return Grid(n_blocks(best), (self.table_threads,), self.shared_bytes, members)


def _has_few_rows(tables: LookupTables, n_rows: int) -> bool:
    return n_rows * tables.n_chunks <= _MOST_FEW_ROWS_BLOCKS


@dataclass(frozen=True)
class WalkShape(MethodShape):
    """The shape of a walk's kernel. csrc/cuda/walk.cu describes these macros."""

    method_macros: Macros
    step_bytes: int
    lane_parts: int
    inline_height: int
    key_bits: int
    has_categories: bool
    far_frames: bool
    min_blocks: int
    near_frames: int = 0
    shared_sums: bool = False
    shared_keys: bool = False
    shared_path: bool = False
    block_warps: int = _BLOCK_WARPS

    @classmethod
    def of(cls, encoding: Encoding, method: WalkMethod, card: Card) -> WalkShape:
        kernel, depth = method.kernel(), method.walk.depth
        height, has_stack = min(kernel.inline_height, depth), kernel.frame_floats > 0
        n_warps = min(kernel.n_warps, card.shared_bytes // _LEAST_WARP_BYTES)
        shape = cls(
            method_macros=((method.name.upper(), 1), *kernel.macros),
            step_bytes=kernel.step_bytes,
            lane_parts=kernel.rows_per_thread,
            inline_height=height,
            key_bits=max(32 - encoding.key_shift, 32 // kernel.rows_per_thread),
            has_categories=len(method.walk.sets) > 0,
            far_frames=not has_stack or depth > height,
            min_blocks=n_warps // _BLOCK_WARPS,
        )
        # Each wish moves one thing into shared memory. The wishes that save the most time come
        # first, and each is granted if it still fits.
        n_frames = min(depth - height, _MOST_NEAR_FRAMES) if has_stack else 0
        frames = [
            {"near_frames": n + 1, "far_frames": depth > height + n + 1} for n in range(n_frames)
        ]
        # A deep tree keeps some frames in global memory anyway. Those need the cache, which shrinks
        # as shared memory grows, so such a tree gets few near frames.
        wants_all = kernel.keeps_frames_near or depth <= height + n_frames
        early, late = (frames, []) if wants_all else (frames[:1], frames[1:2])
        others: list[dict[str, Any]] = [{"shared_keys": True}]
        others += [{"shared_sums": True}] * (not kernel.writes_sums_once)
        wishes: list[dict[str, Any]] = [{"shared_path": True}, *early]
        wishes += [*(others[::-1] if kernel.adds_more_than_it_reads else others), *late]
        budget = card.shared_bytes / n_warps - _RESERVED_BYTES / _BLOCK_WARPS
        for wish in wishes:
            wider = replace(shape, **wish)
            memory = WarpMemory.of(encoding, method, wider)
            if memory.fixed + memory.shared(wider)[-1] <= budget:
                shape = wider
        return shape

    @property
    def tile_rows(self) -> int:
        return WARP_THREADS * self.lane_parts

    def rows_to_fill(self, method: WalkMethod, card: Card) -> int:
        n_warps = card.n_multiprocessors * self.min_blocks * self.block_warps
        return n_warps // method.walk.n_chunks * self.tile_rows

    def quick_to_compile(self) -> WalkShape:
        if self.inline_height == 1:
            return self
        return replace(self, inline_height=1, near_frames=0, far_frames=True)

    def row_bytes(self, encoding: Encoding) -> dict[str, int]:
        return {"keys": encoding.n_columns * self.key_bits // 8}

    def kernel(self, method: WalkMethod, tile_rows: int, n_rows: int) -> tuple[str, Module]:
        macros = ((each.name.upper(), getattr(self, each.name)) for each in fields(self)[1:])
        return "walk_chunks", Module("walk.cu", (*macros, *self.method_macros))

    def grid(
        self, method: WalkMethod, encoding: Encoding, n_rows: int, card: Card, occupancy: Occupancy
    ) -> Grid:
        memory, warps = WarpMemory.of(encoding, method, self), self.block_warps
        keys_at, path_at, warp_bytes = memory.shared(self)
        members = {"shared_keys_at": keys_at, "shared_path_at": path_at}
        members |= {"shared_bytes": warp_bytes, "path_bytes": memory.path}
        scratch = warps * method.walk.scratch_size * self.tile_rows * 4 * self.far_frames
        paths = warps * memory.path * (not self.shared_path)
        n_jobs = -(-n_rows // self.tile_rows) * method.walk.n_chunks
        return _grid_for_jobs(n_jobs, members, scratch, paths, card, occupancy)


def _grid_for_jobs(
    n_jobs: int, members: dict[str, int], scratch: int, paths: int, card: Card, occupancy: Occupancy
) -> Grid:
    """Returns a grid whose warps take jobs until none is left. ``scratch`` and ``paths`` are the
    bytes of global memory that one block needs."""
    shared_bytes = _BLOCK_WARPS * members["shared_bytes"]
    n_blocks = min(
        occupancy(_BLOCK_WARPS * WARP_THREADS, shared_bytes) * card.n_multiprocessors,
        _MOST_STACK_BYTES // max(1, scratch + paths),
        -(-n_jobs // _BLOCK_WARPS),
    )
    n_blocks = max(1, n_blocks)
    sizes = {"next_job": 4, "scratch": n_blocks * scratch, "paths": n_blocks * paths}
    return Grid(n_blocks, (WARP_THREADS, _BLOCK_WARPS), shared_bytes, members, sizes)


@dataclass(frozen=True)
class WarpMemory:
    """The bytes that one warp of the walk needs for each purpose."""

    sums: int
    keys: int
    path: int
    fixed: int  # what the kernel declares itself: its windows and its near frames

    @classmethod
    def of(cls, encoding: Encoding, method: WalkMethod, shape: WalkShape) -> WarpMemory:
        kernel, walk = method.kernel(), method.walk
        n_paused = max(0, walk.depth - shape.inline_height)
        paused_bytes = record("PausedStep").itemsize * (kernel.frame_floats > 0)
        frame_bytes = kernel.frame_floats * shape.tile_rows * 4
        return cls(
            sums=int(walk.chunks["n_slots"].max()) * shape.tile_rows * 4,
            keys=encoding.n_columns * shape.tile_rows * shape.key_bits // 8,
            path=(kernel.n_edges + n_paused) * WARP_THREADS + n_paused * paused_bytes,
            fixed=constant("kWindow") * kernel.step_bytes + shape.near_frames * frame_bytes,
        )

    def shared(self, shape: WalkShape) -> tuple[int, int, int]:
        """Returns where the keys and the path start in a warp's dynamic shared memory, and then the
        size of that memory."""
        keys_at = self.sums * shape.shared_sums
        path_at = keys_at + self.keys * shape.shared_keys
        return keys_at, path_at, path_at + self.path * shape.shared_path


@dataclass(frozen=True)
class RowShape(MethodShape):
    """The shape of a kernel whose warps each take one row at a time: see csrc/cuda/row_jobs.h."""

    name: str
    file: str
    method_macros: Macros
    warp_bytes: int  # the global memory that each warp has to itself
    n_warps: int = 32  # on a multiprocessor
    key_bits = 32

    @classmethod
    def of_descent(cls, method: Descent) -> RowShape:
        macros = (("PAIRS", method.partners is not None),)
        return cls("descend_chunks", "descent.cu", macros, method.path_bytes * WARP_THREADS)

    @property
    def tile_rows(self) -> int:
        return WARP_THREADS * 4

    def rows_to_fill(self, method: Descent | Cubes | Chains, card: Card) -> int:
        return card.n_multiprocessors * self.n_warps // method.walk.n_chunks

    def quick_to_compile(self) -> RowShape:
        return self

    def row_bytes(self, encoding: Encoding) -> dict[str, int]:
        return {"keys": 4 * encoding.n_columns}

    def kernel(
        self, method: Descent | Cubes | Chains, tile_rows: int, n_rows: int
    ) -> tuple[str, Module]:
        macros = {
            "HAS_CATEGORIES": len(method.walk.sets) > 0,
            "BLOCK_WARPS": _BLOCK_WARPS,
            "MIN_BLOCKS": self.n_warps // _BLOCK_WARPS,
        }
        return self.name, Module(self.file, (*self.method_macros, *macros.items()))

    def grid(
        self,
        method: Descent | Cubes | Chains,
        encoding: Encoding,
        n_rows: int,
        card: Card,
        occupancy: Occupancy,
    ) -> Grid:
        members = {"shared_bytes": 0, "path_bytes": self.warp_bytes}
        scratch = _BLOCK_WARPS * self.tile_rows * 4 * method.walk.scratch_size
        paths = _BLOCK_WARPS * self.warp_bytes
        n_jobs = n_rows * method.walk.n_chunks
        return _grid_for_jobs(n_jobs, members, scratch, paths, card, occupancy)


@dataclass(frozen=True)
class Shape:
    """The shapes of all of a program's kernels."""

    methods: tuple[MethodShape, ...]

    @classmethod
    def of(cls, program: Program, card: Card) -> Shape:
        def shape_of(method: Method) -> MethodShape:
            if isinstance(method, WalkMethod):
                return WalkShape.of(program.encoding, method, card)
            if isinstance(method, Descent):
                return RowShape.of_descent(method)
            if isinstance(method, Cubes):
                return RowShape("play_chunks", "cubes.cu", (), method.slice_bytes)
            if isinstance(method, Chains):
                return RowShape(
                    "play_chains_in_chunks", "chains.cu", (), method.memory_bytes, _CHAIN_WARPS
                )
            assert isinstance(method, LookupTables)
            return TableShape.of(card)

        return cls(tuple(map(shape_of, program.methods)))

    @cached_property
    def tile_rows(self) -> int:
        return min(method.tile_rows for method in self.methods)

    @cached_property
    def row_multiple(self) -> int:
        """A batch's working memory is for a multiple of this many rows."""
        return max(method.row_multiple for method in self.methods)

    @cached_property
    def quick_to_compile(self) -> Shape:
        return Shape(tuple(method.quick_to_compile() for method in self.methods))

    def row_bytes(self, program: Program) -> dict[str, int]:
        """Returns the bytes of working memory for each row, by the member of ``Batch``."""
        sizes = {"sums": 4 * program.n_slots}
        for method in self.methods:
            sizes |= method.row_bytes(program.encoding)
        return sizes

    def kernels(self, program: Program, n_rows: int) -> dict[str, tuple[str, Module]]:
        """Returns the name and the module of each kernel that a batch runs, in order.

        Each key names the struct of the program that the kernel takes. The modules are kept small,
        so that they compile side by side and no kernel is compiled in vain.
        """
        key_bits = max(method.key_bits for method in self.methods)
        macros = ("LANE_PARTS", self.tile_rows // WARP_THREADS), ("KEY_BITS", key_bits)
        kernels = {"encoding": ("encode_keys", rows := Module("rows.cu", macros))}
        for method, shape in zip(program.methods, self.methods, strict=True):
            kernels[method.name] = shape.kernel(method, self.tile_rows, n_rows)
        return kernels | {"assembly": ("assemble_columns", rows)}


@cache
def _with_headers(file: str) -> str:
    """Returns the text of a file of csrc, with each header pasted where it is first included."""
    seen = set()

    def paste(name: str) -> str:
        if name in seen:
            return ""
        seen.add(name)
        text = source_files()[name].replace("#pragma once", "")
        return re.sub(r'#include "(.+)"', lambda match: paste(match[1]), text)

    return paste(file)
