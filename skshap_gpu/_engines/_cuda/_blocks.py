"""Reduces a block of values on the GPU that holds it, with the kernels of csrc/cuda/results.cu."""

from __future__ import annotations

from dataclasses import replace

import cupy

from skshap_gpu._engines._cuda._kernels import Grid, Module
from skshap_gpu._engines._cuda._launch import Launch, find_kernel, lay_end_to_end
from skshap_gpu._engines._cuda._transfers import MOST_COPY_THREADS, borrowed_channel
from skshap_gpu._engines._reduction_jobs import TopJob, TotalsJob
from skshap_gpu._machine._native import Struct
from skshap_gpu._machine._resources import Copier

_BLOCK_THREADS = 128


def find_top_on_gpu(job: TopJob, n_threads: int) -> None:
    """Fills the job's ``top_places`` and ``top_values`` on the host, from its values on a GPU."""
    places, top = job.top_places, job.top_values
    places_at, top_at, size = lay_end_to_end([places.nbytes, top.nbytes])
    with job.values.device as device, borrowed_channel(device.id) as channel:
        memory_at = channel.reserve(size)
        places_at, top_at = memory_at + places_at, memory_at + top_at
        on_gpu = replace(job, values=job.values.data.ptr, top_places=places_at, top_values=top_at)
        _run("find_top", on_gpu, job.n_rows)
        with Copier(min(n_threads, MOST_COPY_THREADS), size, top) as copier:
            channel.download(places_at, places, copier)
            channel.download(top_at, top, copier)


def add_totals_on_gpu(job: TotalsJob) -> None:
    """Adds the job's values to its totals, both on a GPU. The segments and weights are uploaded."""
    with job.values.device:
        segments, weights = (
            x if x is None else cupy.asarray(x) for x in (job.segments, job.weights)
        )
        on_gpu = replace(
            job,
            values=job.values.data.ptr,
            segments=None if segments is None else segments.data.ptr,
            weights=None if weights is None else weights.data.ptr,
            totals=job.totals.data.ptr,
        )
        _run("add_totals", on_gpu, job.n_strips * job.width)


def _run(name: str, job: Struct, n_threads: int) -> None:
    """Runs a kernel on ``n_threads`` threads of the current GPU, and waits for it."""
    cupy.cuda.runtime.setDevice(device := cupy.cuda.Device().id)
    kernel = find_kernel(name, Module("results.cu"), device)
    launch = Launch(kernel, Grid(-(-n_threads // _BLOCK_THREADS), (_BLOCK_THREADS,)))
    stream = cupy.cuda.get_current_stream()
    launch.queue(stream.ptr, job.pack())
    stream.synchronize()
