"""What a method is: one way of working out sums, laid out for some of a forest's leaves."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from skshap_gpu._forest import Indices
from skshap_gpu._machine._structs import Struct


@dataclass(frozen=True, eq=False)
class Sums:
    """What each slot sums: one feature's value (the same feature twice) or a pair's."""

    output: Indices
    features: Indices  # (2, slots)

    def __len__(self) -> int:
        return len(self.output)


@dataclass(frozen=True, eq=False, kw_only=True)
class Method(Struct):
    name: ClassVar[str]  # of its folder in csrc/methods, and its member in the CPU's Program
    sums: Sums
    work: float  # for one row, in splits

    def sums_on_cpu(self) -> Sums:
        return self.sums


@dataclass(frozen=True, eq=False, kw_only=True)
class Walk(Struct):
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
    """What a walk asks of a GPU. _engines/_cuda/_kernels.py fits that to a card."""

    macros: tuple[tuple[str, int], ...] = ()
    rows_per_thread: int
    inline_height: int  # tree levels held in registers
    n_warps: int  # to keep on a multiprocessor
    step_bytes: int
    n_edges: int  # that a row has to remember
    frame_floats: int = 0  # that a row keeps for each split that is paused, if any are
    keeps_frames_near: bool = False  # all that fit, even if a deep tree needs far ones too
    adds_more_than_it_reads: bool = False  # so that sums, not keys, gain most from shared memory


@dataclass(frozen=True, eq=False, kw_only=True)
class WalkMethod(Method, ABC):
    """Takes a tile of rows through every split."""

    walk: Walk

    @abstractmethod
    def kernel(self) -> WalkKernel: ...
