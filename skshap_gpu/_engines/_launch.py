"""A program on one GPU: its arrays there, its kernels, and the launches for a batch."""

from __future__ import annotations

from functools import cache
from itertools import accumulate
from typing import Any

import cupy
import numpy as np
from numpy.typing import NDArray

from skshap_gpu._engines import _kernels
from skshap_gpu._engines._engine import round_up
from skshap_gpu._engines._kernels import WARP_THREADS, Card, Shape, WarpMemory
from skshap_gpu._layout._program import Program
from skshap_gpu._layout._records import ROWS, pointers, record, words
from skshap_gpu._table import Table

# These mirror csrc/cuda_driver.cu.
_BATCH = record(
    rows=ROWS,
    **pointers("keys", "sums", "next_job", "scratch", "paths", "output"),
    **words("n_tiles", "output_is_double"),
    **words("shared_keys_at", "shared_path_at", "shared_bytes", "path_bytes"),
)
_ENCODE_COLUMNS = 8
_ASSEMBLE_COLUMNS, _ASSEMBLE_WARPS = 32, 8

_MOST_STACK_BYTES = 2**28  # very deep trees run on fewer warps rather than take more


@cache
def _card(device: int) -> Card:
    attributes = cupy.cuda.Device(device).attributes
    return Card(attributes["MultiProcessorCount"], attributes["MaxSharedMemoryPerMultiprocessor"])


@cache
def _compile(shape: Shape, device: int) -> tuple[Any, Any, Any]:
    module = cupy.RawModule(code=_kernels.kernel_source(), options=shape.options)
    walk = module.get_function("walk_chunks")
    limit = cupy.cuda.Device(device).attributes["MaxSharedMemoryPerBlockOptin"]
    walk.max_dynamic_shared_size_bytes = limit - walk.shared_size_bytes
    return module.get_function("encode_keys"), walk, module.get_function("assemble_columns")


@cache
def _opaque(size: int) -> np.dtype[np.void]:
    return np.dtype([("words", "u8", (size // 8,))])


def _as_argument(struct: NDArray[np.void]) -> NDArray[np.void]:
    """Hides the fields, which CuPy would otherwise list anew at every launch."""
    return struct.view(_opaque(struct.itemsize))


class LoadedProgram:
    """Create and use with its device current."""

    def __init__(self, program: Program, device: int) -> None:
        card = _card(device)
        self.shape = shape = _kernels.choose_shape(program, card)
        self._encode, self._walk, self._assemble = _compile(shape, device)
        self._numbers = numbers = program.numbers
        self._arrays: list[Any] = []
        self._packed = _as_argument(program.pack(self._upload))
        cupy.cuda.get_current_stream().synchronize()  # other streams will read the arrays

        memory = WarpMemory.of(program, shape)
        self._memory_plan = (*memory.shared(shape), memory.path)
        self._shared_bytes = shape.block_warps * memory.shared(shape)[-1]
        self._tile_bytes = (memory.keys, numbers["n_slots"] * shape.tile_rows * 4)
        self._block_bytes = (
            shape.block_warps * numbers["scratch_size"] * shape.tile_rows * 4 * shape.far_frames,
            shape.block_warps * memory.path * (not shape.shared_path),
        )
        resident = cupy.cuda.driver.occupancyMaxActiveBlocksPerMultiprocessor(
            self._walk.kernel.ptr, shape.block_warps * WARP_THREADS, self._shared_bytes
        )
        affordable = _MOST_STACK_BYTES // max(1, sum(self._block_bytes))
        self._most_blocks = max(1, min(resident * card.n_multiprocessors, affordable))

    def _upload(self, array: NDArray[Any]) -> int:
        self._arrays.append(cupy.asarray(array.reshape(-1).view(np.uint8)))
        return self._arrays[-1].data.ptr

    @property
    def row_bytes(self) -> int:
        """Working memory for each row of a batch."""
        return sum(self._tile_bytes) // self.shape.tile_rows

    def launch(
        self, table: Table, rows_at: int, strides: tuple[int, ...], output_at: int, target: Any
    ) -> None:
        """Queues a batch on the current stream. The output is shaped like ``target``."""
        numbers, shape = self._numbers, self.shape
        rows = (rows_at, *strides, len(target), table.dtype.itemsize == 8, table.only_used_features)
        n_tiles = -(-len(target) // shape.tile_rows)
        n_blocks = min(self._most_blocks, -(-n_tiles * numbers["n_chunks"] // shape.block_warps))
        sizes = [n_tiles * size for size in self._tile_bytes]
        sizes += [4, *(n_blocks * size for size in self._block_bytes)]
        *offsets, total = accumulate((round_up(size, 256) for size in sizes), initial=0)
        # The pool hands this memory out again only to later work on the same stream.
        memory = cupy.cuda.alloc(total)
        addresses = [memory.ptr + offset for offset in offsets]
        batch = (rows, *addresses, output_at, n_tiles, target.itemsize == 8, *self._memory_plan)
        arguments = (self._packed, _as_argument(np.array([batch], _BATCH)))

        encode_blocks = n_tiles * -(-numbers["n_key_columns"] // _ENCODE_COLUMNS)
        assemble_blocks = n_tiles * -(-numbers["n_columns"] // _ASSEMBLE_COLUMNS)
        self._encode((encode_blocks,), (WARP_THREADS, _ENCODE_COLUMNS), arguments)
        self._walk(
            (n_blocks,), (WARP_THREADS, shape.block_warps), arguments, shared_mem=self._shared_bytes
        )
        self._assemble((assemble_blocks,), (WARP_THREADS, _ASSEMBLE_WARPS), arguments)
