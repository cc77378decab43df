"""Chooses the shape of the CUDA kernels for a program and a card, and gathers their source."""

from __future__ import annotations

import re
from dataclasses import dataclass, fields, replace
from functools import cache
from importlib.resources import files

from skshap_gpu._layout._program import Program

WARP_THREADS = 32
_STEP_BYTES = 96  # PausedStep in csrc/tile.h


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
    near_frames: int
    far_frames: bool
    key_bits: int
    has_categories: bool
    shared_sums: bool
    shared_keys: bool
    shared_path: bool
    block_warps: int
    min_blocks: int
    prefetch: bool = False
    variant: int = 0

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
        n_paused = max(0, depth - shape.inline_height)
        frame = (1 + shape.points + shape.width * shape.points) * shape.tile_rows * 4
        return cls(
            sums=int(program.arrays["chunks"]["n_slots"].max()) * shape.tile_rows * 4,
            keys=program.numbers["n_key_columns"] * shape.tile_rows * shape.key_bits // 8,
            path=(1 + 2 * depth + n_paused) * WARP_THREADS + n_paused * paused_bytes,
            fixed=32 * (_STEP_BYTES + 48 * shape.pairs) + shape.near_frames * frame,
        )

    def shared(self, shape: Shape) -> tuple[int, int, int]:
        """Where the keys and the path start in the memory given at launch, and its size."""
        keys_at = self.sums * shape.shared_sums
        path_at = keys_at + self.keys * shape.shared_keys
        return keys_at, path_at, path_at + self.path * shape.shared_path


def choose_shape(program: Program, card: Card) -> Shape:
    numbers = program.numbers
    points, width, pairs = numbers["n_points"], numbers["width"], bool(numbers["has_pairs"])
    lane_parts = 4 if points * width <= 4 else 2 if width == 1 else 1
    height = 2 if pairs else 3
    near = min(2, max(0, numbers["depth"] - height)) if points else 0
    shape = Shape(
        points=points,
        width=width,
        pairs=pairs,
        lane_parts=lane_parts,
        inline_height=height,
        near_frames=near,
        far_frames=not points or numbers["depth"] > height + near,
        key_bits=max(32 - numbers["key_shift"], 32 // lane_parts),
        has_categories=len(program.arrays["sets"]) > 0,
        shared_sums=False,
        shared_keys=False,
        shared_path=False,
        block_warps=2,
        min_blocks=1,
    )
    memory = WarpMemory.of(program, shape)
    return replace(shape, shared_sums=memory.sums < 8000, shared_keys=memory.keys < 4000, shared_path=memory.path < 6000)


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
