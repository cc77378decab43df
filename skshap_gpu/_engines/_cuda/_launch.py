"""Compiles kernels through CuPy, several at a time, and launches them on a batch."""

from __future__ import annotations

from array import array
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace
from functools import cache, partial
from itertools import accumulate
from typing import Any, NamedTuple

import cupy
import numpy as np
from numpy.typing import NDArray

from skshap_gpu._common import round_up
from skshap_gpu._engines._cuda._kernels import FLAGS, WARP_THREADS, Card, Grid, Module, Shape
from skshap_gpu._layout._program import Program
from skshap_gpu._machine._native import constant, host_address, record

_threads = ThreadPoolExecutor(4, "skshap_gpu-compiler")
_modules: dict[tuple[Module, int], Future[Any]] = {}


def start_compiling(modules: Iterable[Module], device: int) -> list[Future[Any]]:
    """Returns a future for each module, and starts to compile those that have none yet.

    A module that failed to compile, as it may on a full card, is tried again.
    """
    futures = []
    for module in modules:
        future = _modules.get((module, device))
        if future is None or (future.done() and future.exception()):
            future = _modules[module, device] = _threads.submit(_compile, module, device)
        futures.append(future)
    return futures


def are_compiled(modules: Iterable[Module], device: int) -> bool:
    futures = (_modules.get((module, device)) for module in modules)
    return all(future and future.done() for future in futures)


def finish_compiling() -> None:
    wait(list(_modules.values()))


def _compile(module: Module, device: int) -> Any:
    with cupy.cuda.Device(device):
        compiled = cupy.RawModule(code=module.source(), options=FLAGS)
        compiled.compile()
        return compiled


@cache
def find_kernel(name: str, module: Module, device: int) -> Any:
    """Returns a kernel, once its module is compiled. ``device`` must be the current device."""
    kernel = start_compiling([module], device)[0].result().get_function(name)
    if name in ("read_tables", "walk_chunks"):
        limit = cupy.cuda.Device(device).attributes["MaxSharedMemoryPerBlockOptin"]
        kernel.max_dynamic_shared_size_bytes = limit - kernel.shared_size_bytes
    return kernel


@cache
def find_card(device: int) -> Card:
    attributes = cupy.cuda.Device(device).attributes
    return Card(
        attributes["MultiProcessorCount"],
        attributes["MaxSharedMemoryPerMultiprocessor"],
        attributes["MaxSharedMemoryPerBlockOptin"],
    )


def lay_end_to_end(sizes: Iterable[int]) -> list[int]:
    """Returns where arrays of these sizes start in one allocation, and then the total size."""
    return list(accumulate((round_up(size, 256) for size in sizes), initial=0))


class Launch(NamedTuple):
    """A compiled kernel, and the grid that it runs on."""

    kernel: Any
    grid: Grid

    def queue(self, stream: int, *structs: NDArray[np.void]) -> None:
        """Queues the kernel on a stream, with the structs as its arguments.

        This calls the driver directly, because CuPy's own call spends longer on the arguments than
        the GPU spends on a row.
        """
        pointers = array("Q", map(host_address, structs))
        n_blocks, block = self.grid.n_blocks, (*self.grid.block, 1, 1)[:3]
        sizes = n_blocks, 1, 1, *block, self.grid.shared_bytes
        cupy.cuda.driver.launchKernel(
            self.kernel.kernel.ptr, *sizes, stream, pointers.buffer_info()[0], 0
        )


class Launches:
    """The launches for a batch of ``n_rows``, and the ``Batch`` that they are given."""

    def __init__(
        self, program: Program, shape: Shape, device: int, n_rows: int, n_batches: int
    ) -> None:
        kernels = {
            struct: find_kernel(*kernel, device)
            for struct, kernel in shape.kernels(program, n_rows).items()
        }
        encoding, card = program.encoding, replace(find_card(device), n_batches=n_batches)
        n_tiles, padded = -(-n_rows // shape.tile_rows), round_up(n_rows, shape.row_multiple)
        at_once = constant("kEncodeColumns")
        n_blocks = padded // shape.tile_rows * -(-encoding.n_columns // at_once)
        grids = {"encoding": Grid(n_blocks, (WARP_THREADS, at_once))}
        for method, fitted in zip(program.methods, shape.methods, strict=True):
            occupancy = partial(
                cupy.cuda.driver.occupancyMaxActiveBlocksPerMultiprocessor,
                kernels[method.name].kernel.ptr,
            )
            grids[method.name] = fitted.grid(method, encoding, n_rows, card, occupancy)
        n_blocks = n_tiles * -(-program.n_columns // constant("kAssembleColumns"))
        grids["assembly"] = Grid(n_blocks, (WARP_THREADS, constant("kAssembleWarps")))
        # The launches are in the order in which they run. Each key names the struct of the program
        # that the kernel takes as its first argument.
        self.launches = {struct: Launch(kernels[struct], grid) for struct, grid in grids.items()}

        members = {"n_tiles": n_tiles, "n_key_columns": encoding.n_columns}
        members["n_slots"] = program.n_slots
        sizes = {name: size * padded for name, size in shape.row_bytes(program).items()}
        for grid in grids.values():
            members, sizes = members | grid.members, sizes | grid.memory
        *offsets, self.n_bytes = lay_end_to_end(sizes.values())
        self.batch = _batch(members | dict(zip(sizes, offsets, strict=True)))
        # The batch's pointers are still offsets into working memory. This mask has a 1 in place of
        # each, so that one multiplication and one addition turn them all into addresses.
        self.is_offset = _batch(dict.fromkeys(sizes, 1))


def _batch(members: dict[str, int]) -> NDArray[np.void]:
    batch = np.zeros(1, record("Batch"))
    for name, value in members.items():
        batch[name] = value
    return batch
