"""Chooses the shape of the CUDA kernels for a program and a card, and gathers their source."""

from __future__ import annotations

import re
from dataclasses import dataclass, fields
from functools import cache
from importlib.resources import files

from skshap_gpu._layout._program import Program

WARP_THREADS = 32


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
    shared_sums: bool
    shared_agreeing: bool
    block_warps: int
    min_blocks: int

    @property
    def tile_rows(self) -> int:
        return WARP_THREADS * self.lane_parts

    @property
    def options(self) -> tuple[str, ...]:
        macros = (f"-D{f.name.upper()}={int(getattr(self, f.name))}" for f in fields(self))
        return ("--std=c++17", "--fmad=false", *macros)  # csrc/lanes.h says why no fusing


def sums_bytes(program: Program, lane_parts: int) -> int:
    """Shared memory for one warp's sums."""
    return int(program.arrays["chunks"]["n_slots"].max()) * WARP_THREADS * lane_parts * 4


def agreeing_bytes(program: Program) -> int:
    return (1 + 2 * program.numbers["depth"]) * WARP_THREADS


def shared_bytes(program: Program, shape: Shape) -> int:
    """What a block of the walk is given at launch."""
    sums = sums_bytes(program, shape.lane_parts) * shape.shared_sums
    return shape.block_warps * (sums + agreeing_bytes(program) * shape.shared_agreeing)


def choose_shape(program: Program, card: Card) -> Shape:
    numbers = program.numbers
    points, width, pairs = numbers["n_points"], numbers["width"], bool(numbers["has_pairs"])
    lane_parts = 4 if points * width <= 4 else 2 if width == 1 else 1
    return Shape(
        points=points,
        width=width,
        pairs=pairs,
        lane_parts=lane_parts,
        inline_height=2 if pairs else 3,
        key_bits=max(32 - numbers["key_shift"], 32 // lane_parts),
        has_categories=len(program.arrays["sets"]) > 0,
        shared_sums=12 * sums_bytes(program, lane_parts) <= card.shared_bytes * 0.8,
        shared_agreeing=16 * agreeing_bytes(program) <= card.shared_bytes * 0.2,
        block_warps=2,
        min_blocks=1,
    )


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
