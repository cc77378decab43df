"""Turns the ``device`` parameter into an engine, and says why a GPU cannot be used."""

from __future__ import annotations

import importlib.util
import os
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

from skshap_gpu._common import warn
from skshap_gpu._engines._auto import AutoEngine, Starter
from skshap_gpu._engines._engine import CpuEngine, Engine, Runtime
from skshap_gpu._machine._native import cpu_module

_GPU_NAME = re.compile(r"cuda(?::(\d+))?")
_NO_DRIVER, _NO_DEVICE = 35, 100  # CUDA's error codes
# One of these exists wherever there is a driver: on Linux, under WSL2, and on Windows.
_DRIVER_FILES = (
    "/dev/nvidiactl",
    "/dev/dxg",
    os.path.expandvars(r"%SystemRoot%\System32\nvcuda.dll"),
)

_processes_that_started: set[int] = set()
_running_processes: set[int] = set()  # in which CUDA has finished starting


@dataclass(frozen=True)
class Gpus:
    """The usable GPUs, or why there are none."""

    count: int = 0
    problem: str = ""
    is_broken: bool = False  # there is a GPU, so the user would want to hear of the problem
    # Why not, for each card that the kernels cannot be compiled for, if they can for another.
    unsupported: dict[int, str] = field(default_factory=dict)


def parse_device(device: Any) -> tuple[int | None, ...]:
    """Returns the GPUs that ``device`` names, with None for the current one. "auto" and "cpu" name
    none."""
    if isinstance(device, str) and device in ("auto", "cpu"):
        return ()
    names = device if isinstance(device, list | tuple) else [device]
    matches = [_GPU_NAME.fullmatch(f"cuda:{n}" if type(n) is int else str(n)) for n in names]
    if not matches or not all(matches):
        raise ValueError(
            'device must be "auto", "cpu", "cuda", "cuda:1" or the like, or a list of GPUs; '
            f"got {device!r}."
        )
    return tuple(int(match[1]) if match[1] else None for match in matches if match)


def start(runtime: Runtime, meanwhile: Callable[[], object] | None = None) -> Runtime:
    """Gives the runtime its engine. ``meanwhile`` is work that may be done while a GPU starts."""
    if isinstance(runtime.device, str) and runtime.device == "auto" and _has_the_bits_of_a_gpu():
        runtime.started = _auto_engine(os.getpid())
    else:  # a CPU that rounds differently leaves every call to the GPU, for the same bits in all
        runtime.started = choose_engine(runtime.device, meanwhile)
    return runtime


def _has_the_bits_of_a_gpu() -> bool:
    return bool(cpu_module().FUSES)


@cache
def _auto_engine(process: int) -> Engine:
    if importlib.util.find_spec("cupy") is None:
        return CpuEngine()
    return AutoEngine(
        Starter(partial(choose_engine, "auto"), lambda: process in _running_processes)
    )


def choose_engine(device: Any, meanwhile: Callable[[], object] | None = None) -> Engine:
    """Returns the engine of the ``device``, where "auto" stands for any GPU that works.

    Starting CUDA takes a process a third of a second, in which ``meanwhile`` is called.
    """
    if isinstance(device, str) and device == "cpu":
        return CpuEngine()
    if meanwhile and os.getpid() not in _processes_that_started:
        _processes_that_started.add(os.getpid())
        if not any(parse_device(device)):
            with ThreadPoolExecutor(1) as helper, suppress(Exception):  # Errors recur below.
                helper.submit(copy_context().run, meanwhile)
                _start_current_device()
    wanted, gpus = parse_device(device), find_gpus()
    if max(filter(None, wanted), default=0) >= gpus.count > 0:
        raise RuntimeError(
            f"device={device!r} names a GPU that is not there: this process sees {gpus.count}, "
            "numbered from 0. Choose one of those, or check CUDA_VISIBLE_DEVICES."
        )
    if gpus.count:
        try:
            devices = _numbered(wanted or (None,))
            if not (problem := next(filter(None, map(gpus.unsupported.get, devices)), "")):
                return _start_engine(devices)
            gpus = Gpus(problem=problem, is_broken=True)
        except RuntimeError as error:  # not remembered, as a full or busy card may free up
            gpus = _broken(error)
    if wanted:
        raise RuntimeError(f'device={device!r} needs a GPU: {gpus.problem} Or use device="cpu".')
    if gpus.is_broken:
        warn(f"Running on the CPU: {gpus.problem}", RuntimeWarning)
    return CpuEngine()


def _start_current_device() -> None:
    import cupy

    cupy.cuda.runtime.free(0)  # of CuPy's calls that start CUDA, this one lets other threads run


def _numbered(wanted: tuple[int | None, ...]) -> tuple[int, ...]:
    import cupy

    return tuple(cupy.cuda.runtime.getDevice() if n is None else n for n in wanted)


def _start_engine(devices: tuple[int, ...]) -> Engine:
    from skshap_gpu._engines._cuda._batches import CudaEngine

    for device in devices:
        _create_context(device, os.getpid())
    _running_processes.add(os.getpid())
    return CudaEngine(devices)


@cache
def _create_context(device: int, _process: int) -> None:
    import cupy

    with cupy.cuda.Device(device):
        _start_current_device()


def _broken(error: Exception) -> Gpus:
    return Gpus(
        problem=f"CUDA failed to start ({error}). Check that the GPU has free memory and that the "
        "driver suits CuPy's CUDA version. A process forked after its parent used CUDA cannot use "
        "it: spawn it instead.",
        is_broken=True,
    )


def find_gpus() -> Gpus:
    return _find_gpus(os.getpid())  # a forked child has to look again


@cache
def _find_gpus(_process: int) -> Gpus:
    if importlib.util.find_spec("cupy") is None:
        return Gpus(problem="CuPy is not installed. Install the cuda12 or cuda13 extra.")
    try:
        import cupy

        count = cupy.cuda.runtime.getDeviceCount()
        unsupported = {n: problem for n in range(count) if (problem := _compiler_problem(n))}
    except Exception as error:
        if _has_no_gpu(error):
            return Gpus(problem="no NVIDIA GPU or driver was found. Check nvidia-smi.")
        return _broken(error)
    if len(unsupported) == count > 0:
        return Gpus(problem=unsupported[0], is_broken=True)
    return Gpus(count, unsupported=unsupported)


def _compiler_problem(device: int) -> str:
    import cupy

    # Device.compute_capability would create a context on every card, used or not.
    properties = cupy.cuda.runtime.getDeviceProperties(device)
    capability = 10 * properties["major"] + properties["minor"]
    targets = cupy.cuda.nvrtc.getSupportedArchs()
    # For a newer card CuPy compiles for the newest target, which runs within its major version.
    newest = max(targets)
    if capability in targets or (capability > newest and capability // 10 == newest // 10):
        return ""
    major, minor = cupy.cuda.nvrtc.getVersion()
    remedy = "Use a newer card."
    if capability > min(targets):
        remedy = "Upgrade CuPy and its CUDA libraries."
    elif major > 12:
        remedy = "Uninstall this CuPy, and install the cuda12 extra."
    return (
        f"GPU {device} has compute capability {capability / 10}, for which the installed NVRTC "
        f"{major}.{minor} cannot compile. {remedy}"
    )


def _has_no_gpu(error: Exception) -> bool:
    status = getattr(error, "status", None)
    if status == _NO_DRIVER:  # also reported for a driver that is too old
        import cupy

        return cupy.cuda.runtime.driverGetVersion() == 0
    return status == _NO_DEVICE or (status is None and not any(map(os.path.exists, _DRIVER_FILES)))
