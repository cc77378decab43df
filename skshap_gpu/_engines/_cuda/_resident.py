"""A program's arrays on one GPU, which stay there between calls while there is room."""

from __future__ import annotations

import threading
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import cupy
import numpy as np
from cupy.cuda import runtime
from numpy.typing import NDArray

from skshap_gpu._engines._cuda._kernels import Module, Shape
from skshap_gpu._engines._cuda._launch import (
    Launches,
    are_compiled,
    find_card,
    lay_end_to_end,
    start_compiling,
)
from skshap_gpu._engines._cuda._memory import Allocation, Kept
from skshap_gpu._layout._program import Program
from skshap_gpu._machine._native import Struct

RowsRecord = tuple[Any, ...]  # the members of Rows in csrc/common/records.h

_MOST_REMEMBERED_SIZES = 256
# Work is counted in row-splits: one row taken through one split.
_MOST_WORK_IN_FLIGHT = 2e10  # which sets how soon Ctrl-C is heard
_MOST_WORK_UNTUNED = 2e10  # which takes about a tenth of a second, with tuned kernels or without
_UPLOAD_SECONDS, _BYTES_A_SECOND = 2e-3, 5e9  # for any program, and for its size


@dataclass
class _Remembered:
    """What one GPU keeps of a program from one call to the next.

    This must hold no reference to its ``Program``, which is its weak key in ``_remembered``.
    Otherwise the program would never be collected, and its memory on the GPU never freed.
    """

    shape: Shape
    row_bytes: int
    rows_to_fill: int
    arrays: Kept
    arguments: dict[str, NDArray[np.void]] = field(default_factory=dict)
    launches: dict[tuple[int, int, bool], Launches] = field(default_factory=dict)
    lock: threading.Lock = field(default_factory=threading.Lock)


_remembered: WeakKeyDictionary[Program, dict[int, _Remembered]] = WeakKeyDictionary()


def _recall(program: Program, device: int) -> _Remembered:
    by_device = _remembered.setdefault(program, {})
    if device not in by_device:
        shape = Shape.of(program, card := find_card(device))
        fitted = zip(shape.methods, program.methods, strict=True)
        n_to_fill = max(each.rows_to_fill(method, card) for each, method in fitted)
        n_bytes = sum(shape.row_bytes(program).values())
        by_device.setdefault(device, _Remembered(shape, n_bytes, n_to_fill, Kept(device)))
    return by_device[device]


def _modules_of(shape: Shape, program: Program, n_rows: int) -> list[Module]:
    return [module for _, module in shape.kernels(program, n_rows).values()]


def _shape_for(program: Program, device: int, n_rows: int) -> Shape:
    """Returns the tuned shape if the call is long or its kernels are compiled, or a plain one."""
    tuned = _recall(program, device).shape
    is_long = n_rows * program.work > _MOST_WORK_UNTUNED
    if is_long or are_compiled(_modules_of(tuned, program, n_rows), device):
        return tuned
    return tuned.quick_to_compile


def start_compiling_for(program: Program, device: int, n_rows: int) -> None:
    start_compiling(_modules_of(_shape_for(program, device, n_rows), program, n_rows), device)


def seconds_to_load(program: Program, device: int, n_rows: int) -> float | None:
    """Returns how long a call would wait for the upload, or None if it would wait for a kernel."""
    known = _recall(program, device)
    if (n_rows, 1, True) not in known.launches:
        modules = _modules_of(_shape_for(program, device, n_rows), program, n_rows)
        if not are_compiled(modules, device):
            return None
    return 0 if known.arrays.get() else _UPLOAD_SECONDS + program.part.nbytes / _BYTES_A_SECOND


class ResidentProgram:
    """A program that is ready to run on one GPU, with its arrays uploaded and its kernels chosen.

    It lasts for one call, during which it keeps the arrays from being freed. ``device`` must be the
    current device when it is created, and when it launches a batch.
    """

    def __init__(self, program: Program, device: int, n_rows: int) -> None:
        self._program, self.device, self._known = program, device, _recall(program, device)
        self.row_multiple, self.row_bytes = self._known.shape.row_multiple, self._known.row_bytes
        self.n_columns = program.n_columns
        # A batch with too few rows to fill the card would not finish any sooner.
        self.most_rows = max(_MOST_WORK_IN_FLIGHT / program.work, self._known.rows_to_fill)
        with self._known.lock:
            self._shape = self._choose_shape(n_rows)  # first, to compile during the upload
            self._arrays = self._known.arrays.get() or self._upload()
            self._arguments = self._known.arguments

    def _choose_shape(self, n_rows: int) -> Shape:
        """Returns the shape for this call, and starts to compile its kernels.

        Tuned kernels take seconds to compile, which a short call would not win back. So a short
        call runs on plainer kernels. From a program's second call on, the tuned kernels compile in
        the background, and later calls use them.
        """
        program, known, device = self._program, self._known, self.device
        if (n_rows, 1, True) in known.launches:
            return known.shape
        shape = _shape_for(program, device, n_rows)
        start_compiling(_modules_of(shape, program, n_rows), device)
        if known.arguments:
            start_compiling(_modules_of(known.shape, program, n_rows), device)
        return shape

    def _upload(self) -> Allocation:
        program = self._program
        structs: dict[str, Struct] = {
            "encoding": program.encoding,
            "assembly": program.assembly_on_gpu(),
        }
        structs |= {method.name: method for method in program.methods}
        arrays = {id(array): array for struct in structs.values() for array in struct.arrays()}
        *offsets, total = lay_end_to_end(array.nbytes for array in arrays.values())
        allocation, places = (
            self._known.arrays.allocate(total),
            dict(zip(arrays, offsets, strict=True)),
        )

        def address_of(array: NDArray[Any]) -> int:
            return allocation.address + places[id(array)]

        stream, kind = cupy.cuda.get_current_stream(), runtime.memcpyHostToDevice
        for array in arrays.values():
            runtime.memcpyAsync(
                address_of(array), array.ctypes.data, array.nbytes, kind, stream.ptr
            )
        stream.synchronize()  # other streams will read the arrays
        self._known.arguments = {n: s.pack(address_of) for n, s in structs.items()}
        return self._known.arrays.keep(allocation)

    def launches(self, n_rows: int, n_batches: int) -> Launches:
        """Returns the launches for a batch of ``n_rows``. ``n_batches`` is how many batches the
        caller keeps on the card together."""
        known, sizes = self._known.launches, (n_rows, n_batches)
        key = (*sizes, self._shape is self._known.shape)
        if (launches := known.get(key)) is None:
            if len(known) >= _MOST_REMEMBERED_SIZES:
                known.clear()
            launches = known[key] = Launches(self._program, self._shape, self.device, *sizes)
        return launches

    def launch(
        self,
        launches: Launches,
        rows: RowsRecord,
        output_at: int,
        target: Any,
        memory_at: int,
        weights_at: int = 0,
    ) -> None:
        """Queues a batch on the current stream.

        ``output_at``, ``memory_at`` and ``weights_at`` are the addresses of the values, of the
        working memory and of any weights. The values have the type of ``target``.
        """
        words = launches.batch.view(np.uint64) + launches.is_offset.view(np.uint64) * memory_at
        batch = words.view(launches.batch.dtype)
        batch["rows"], batch["weights"] = rows, weights_at
        batch["output"], batch["output_is_double"] = output_at, target.itemsize == 8
        runtime.setDevice(self.device)  # the driver needs a context on a new thread too
        stream = cupy.cuda.get_current_stream().ptr
        for struct, launch in launches.launches.items():
            launch.queue(stream, self._arguments[struct], batch)
