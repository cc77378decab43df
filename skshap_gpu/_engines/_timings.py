"""How long a program takes on each device: first by its plan's work, and then by the clock."""

from __future__ import annotations

from typing import Any, ClassVar
from weakref import WeakKeyDictionary

from numpy.typing import NDArray

from skshap_gpu._engines._engine import Runtime, cpu_work
from skshap_gpu._layout._program import Program

# A plan's units of work in a second, on one thread of a CPU and on a whole GPU.
_THREAD_SPEED, _GPU_SPEED = 7e8, 2e11
_THREAD_SHARE = 0.7  # of a thread's speed that each further thread adds
_GPU_CALL_SECONDS, _GPU_BYTES_A_SECOND = 2e-4, 1e10
# The plan's work is only right to a factor of two or so. Once one device has been timed, the other
# gets this much benefit of the doubt, so that it is timed too if it may be faster.
_DOUBT = 0.5
_TRUSTED_RUNS = 3  # the first runs find the caches cold and the threads asleep


class Timings:
    """The best times of one program, by device and by the rough number of rows."""

    _by_program: ClassVar[WeakKeyDictionary[Program, Timings]] = WeakKeyDictionary()

    def __init__(self) -> None:
        self.lost = 0.0  # the seconds that a GPU could have saved so far
        # The least seconds for a row, and the number of runs that were timed.
        self._best: dict[tuple[int, int, bool], tuple[float, int]] = {}

    @classmethod
    def of(cls, program: Program) -> Timings:
        return cls._by_program.get(program) or cls._by_program.setdefault(program, cls())

    def note(self, n_rows: int, runtime: Runtime, on_gpu: bool, seconds: float) -> None:
        key = n_rows.bit_length(), runtime.n_threads, on_gpu
        best, n_runs = self._best.get(key, (seconds, 0))
        self._best[key] = min(best, seconds / n_rows), n_runs + 1

    def estimate(
        self,
        program: Program,
        row_bytes: float,
        output: NDArray[Any],
        runtime: Runtime,
        may_try_gpu: bool,
    ) -> tuple[float, float]:
        """Returns the seconds that filling ``output`` takes the CPU, and a GPU that is ready.

        Trying a GPU that has not started costs too much, so it gets no benefit of the doubt.
        """
        n_rows, size, n_threads = len(output), len(output).bit_length(), runtime.n_threads
        cpu_best, cpu_runs = self._best.get((size, n_threads, False), (0, 0))
        gpu_best, gpu_runs = self._best.get((size, n_threads, True), (0, 0))
        if min(cpu_runs, gpu_runs) >= _TRUSTED_RUNS:
            return n_rows * cpu_best, n_rows * gpu_best
        speed = _THREAD_SPEED * (1 + _THREAD_SHARE * (n_threads - 1))
        copying = (n_rows * row_bytes + output.nbytes) / _GPU_BYTES_A_SECOND
        on_cpu = cpu_work(program, n_rows) / speed + copying
        on_gpu = _GPU_CALL_SECONDS + max(n_rows * program.work / _GPU_SPEED, copying)
        if cpu_runs >= _TRUSTED_RUNS:
            return n_rows * cpu_best, on_gpu * (_DOUBT if may_try_gpu else 1)
        if gpu_runs >= _TRUSTED_RUNS:
            return _DOUBT * on_cpu, n_rows * gpu_best
        return min(on_cpu, n_rows * cpu_best or on_cpu), on_gpu
