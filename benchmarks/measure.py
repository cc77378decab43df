"""Clocks and memory gauges."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import statistics
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import psutil
from scipy import sparse

from skshap_gpu._machine._spare import drop_spare


def once(call: Callable[[], Any]) -> tuple[float, Any]:
    """Seconds and the result. Freeing the result is left off the clock."""
    start = time.perf_counter()
    result = call()
    return time.perf_counter() - start, result


def median_ms(call: Callable[[], Any], most_runs: int = 15, budget: float = 2) -> float:
    """Repeats a call until the runs or the seconds are used up. The first run is a warm-up."""
    times: list[float] = []
    while len(times) < 2 or (len(times) < most_runs and sum(times) < budget):
        times.append(once(call)[0])
    return 1e3 * statistics.median(times[1:])


def warm_ms(call: Callable[[], Any], most_runs: int = 15) -> float:
    call()
    if compiler := sys.modules.get("skshap_gpu._engines._cuda._launch"):
        call()  # which starts to compile the tuned kernels
        compiler.finish_compiling()
    return median_ms(call, most_runs)


def in_new_memory_ms(call: Callable[[], Any]) -> float:
    """For a call whose result cannot reuse the memory of the one before."""
    times = []
    for _ in range(7):
        drop_spare()
        times.append(once(call)[0])
    return 1e3 * statistics.median(times)


def check(ours: Any, theirs: Any, tolerance: float = 3e-5) -> float:
    """The largest difference as a share of the largest value. A NaN fails.

    The default leaves room for XGBoost, whose GPU sums stray by 1e-5 on deep models.
    """
    error = float(np.abs(ours - theirs).max() / np.abs(theirs).max())
    if not error <= tolerance:
        raise AssertionError(f"The values differ from the peer's by {error:.1e} of the largest.")
    return error


def _bytes_of(result: Any) -> int:
    if sparse.issparse(result):
        result = (result.data, result.indices)
    return sum(map(_bytes_of, result)) if type(result) is tuple else getattr(result, "nbytes", 0)


def peak_memory(call: Callable[[], Any], on_gpu: bool) -> tuple[float, float, float]:
    """Seconds, then the most MiB held on the host beyond the result, and on the GPU."""
    gc.collect()
    drop_spare()
    with contextlib.suppress(OSError):  # or memory freed earlier would hide new use
        ctypes.CDLL("libc.so.6").malloc_trim(0)
    if on_gpu:
        import cupy

        from skshap_gpu._engines._cuda._memory import Kept

        pool = cupy.get_default_memory_pool()
        Kept.drop_all()
        pool.free_all_blocks()
    process, done = psutil.Process(), threading.Event()
    samples = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.005):
            samples.append(process.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        seconds, result = once(call)
        samples.append(process.memory_info().rss)
    finally:
        done.set()
        watcher.join()
    host = max(samples) - samples[0] - _bytes_of(result)
    return seconds, max(host, 0) / 2**20, pool.total_bytes() / 2**20 if on_gpu else 0
