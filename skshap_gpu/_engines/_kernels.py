"""Chooses the shape of the CUDA kernels for a program and a card, and gathers their source."""

from __future__ import annotations

import re
from dataclasses import dataclass, fields, replace
from functools import cache
from importlib.resources import files
from typing import Any

from skshap_gpu._engines._engine import round_up
from skshap_gpu._layout._program import Program
from skshap_gpu._layout._records import split_record

WARP_THREADS = 32
_STEP_BYTES = 96  # PausedStep in csrc/tile.h
_MOST_NEAR_FRAMES = 4
_WINDOW = 32  # kWindow in csrc/stream.h
_BLOCK_WARPS = 2
_LEAST_WARP_BYTES = 2**13  # with less shared memory than this each, fewer warps do better
_RESERVED_BYTES = 1024  # of shared memory, by the driver for each block


@dataclass(frozen=True)
class Card:
    n_multiprocessors: int
    shared_bytes: int  # per multiprocessor


@dataclass(frozen=True)
class Shape:
    """The macros that csrc/cuda_driver.cu describes."""

    points: int
    width: int
    pairs: bool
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

    @property
    def tile_rows(self) -> int:
        return WARP_THREADS * self.lane_parts

    @property
    def options(self) -> tuple[str, ...]:
        macros = (f"-D{f.name.upper()}={int(getattr(self, f.name))}" for f in fields(self))
        return ("--std=c++17", "--fmad=false", *macros)  # csrc/lanes.h says why no fusing


@dataclass(frozen=True)
class WarpMemory:
    """The bytes that one warp of the walk needs for each purpose."""

    sums: int
    keys: int
    path: int
    fixed: int  # what the kernel declares itself: its windows and its near frames

    @classmethod
    def of(cls, program: Program, shape: Shape) -> WarpMemory:
        depth, paused_bytes = program.numbers["depth"], _STEP_BYTES * (shape.points > 0)
        n_edges = 1 + 2 * (depth - (shape.points > 0))
        n_paused = max(0, depth - shape.inline_height)
        frame = (1 + shape.points + shape.width * shape.points) * shape.tile_rows * 4
        per_point = 4 * (shape.points if shape.points <= 2 else round_up(shape.points, 4))
        step = round_up(split_record(shape.width).itemsize + 2 * per_point, 16)
        partner = round_up(per_point + 8, 16) * shape.pairs
        return cls(
            sums=int(program.arrays["chunks"]["n_slots"].max()) * shape.tile_rows * 4,
            keys=program.numbers["n_key_columns"] * shape.tile_rows * shape.key_bits // 8,
            path=(n_edges + n_paused) * WARP_THREADS + n_paused * paused_bytes,
            fixed=_WINDOW * (step + partner) + shape.near_frames * frame,
        )

    def shared(self, shape: Shape) -> tuple[int, int, int]:
        """Where the keys and the path start in the memory given at launch, and its size."""
        keys_at = self.sums * shape.shared_sums
        path_at = keys_at + self.keys * shape.shared_keys
        return keys_at, path_at, path_at + self.path * shape.shared_path


def _register_plan(points: int, width: int, pairs: bool) -> tuple[int, int, int]:
    """Rows per thread, tree levels in registers, and the warps to keep on a multiprocessor.

    More rows share more of a split's overhead, and more levels leave fewer splits to the
    stack, but both take registers, and so warps with which to hide latency.
    """
    if not points:
        return 4, 1, 24
    if width > 1:
        return 1, 2, 12
    if pairs:
        return 2, 2, 12
    if points <= 3:
        return 4, 3, 12
    return (2, 4, 16) if points == 4 else (2, 3, 14)


def choose_shape(program: Program, card: Card) -> Shape:
    numbers = program.numbers
    points, width, pairs = numbers["n_points"], numbers["width"], bool(numbers["has_pairs"])
    depth = numbers["depth"]
    lane_parts, height, n_warps = _register_plan(points, width, pairs)
    height = min(height, depth)
    n_warps = min(n_warps, card.shared_bytes // _LEAST_WARP_BYTES)
    shape = Shape(
        points=points,
        width=width,
        pairs=pairs,
        lane_parts=lane_parts,
        inline_height=height,
        key_bits=max(32 - numbers["key_shift"], 32 // lane_parts),
        has_categories=len(program.arrays["sets"]) > 0,
        far_frames=not points or depth > height,
        min_blocks=n_warps // _BLOCK_WARPS,
    )
    # Shared memory goes to whatever still fits, in the order of what it saves.
    n_frames = min(depth - height, _MOST_NEAR_FRAMES) if points else 0
    frames = [{"near_frames": n + 1, "far_frames": depth > height + n + 1} for n in range(n_frames)]
    # A deep tree needs far frames anyway, and those need room in the cache.
    early, late = (frames, []) if pairs or depth <= height + n_frames else (frames[:1], frames[1:2])
    others: list[dict[str, Any]] = [{"shared_keys": True}, {"shared_sums": True}]
    wishes: list[dict[str, Any]] = [{"shared_path": True}, *early]
    wishes += [*(others if points else others[::-1]), *late]
    budget = card.shared_bytes / n_warps - _RESERVED_BYTES / _BLOCK_WARPS
    for wish in wishes:
        wider = replace(shape, **wish)
        memory = WarpMemory.of(program, wider)
        if memory.fixed + memory.shared(wider)[-1] <= budget:
            shape = wider
    return shape


@cache
def kernel_source() -> str:
    """The driver with its headers pasted in, because CuPy's cache ignores included files."""
    folder, seen = files("skshap_gpu.csrc"), set()

    def paste(name: str) -> str:
        if name in seen:
            return ""
        seen.add(name)
        text = folder.joinpath(name).read_text(encoding="utf-8").replace("#pragma once", "")
        return re.sub(r'#include "(.+)"', lambda match: paste(match[1]), text)

    return paste("cuda_driver.cu")
