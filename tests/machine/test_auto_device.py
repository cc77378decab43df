"""``device="auto"`` takes the device that is sooner, here mostly with a stand-in for the GPU."""

import subprocess
import sys
import threading

import numpy as np
import pytest
from forests import WALK, Run, complete_forest, hard_rows
from numpy.testing import assert_array_equal
from transformer_helpers import numbers, small_model

from skshap_gpu import ShapTransformer
from skshap_gpu._engines import _auto, _devices, _timings
from skshap_gpu._engines._auto import AutoEngine, Starter
from skshap_gpu._engines._engine import CpuEngine, Runtime

FOREST = complete_forest(0, 20, 6, 9)
ROWS = hard_rows(FOREST, 0, 400)


class StandIn:
    """A GPU that starts and compiles only when the test lets it."""

    reads_gpu_memory, scratch_bytes = False, 2**20

    def __init__(self):
        self.may_start, self.has_started = threading.Event(), False
        self.is_compiling = self.is_compiled = self.is_full = False
        self.rows_filled = []

    def start(self):
        assert self.may_start.wait(60)
        self.has_started = True
        return self

    def seconds_to_load(self, program, n_rows):
        return 0 if self.is_compiled else None

    def start_compiling(self, program, n_rows):
        self.is_compiling = True

    def fill(self, output, program, encoded, runtime, weights):
        if self.is_full:
            raise MemoryError
        CpuEngine().fill(output, program, encoded, runtime, weights)
        self.rows_filled.append(len(output))


@pytest.fixture
def gpu(monkeypatch):
    """By the estimates, a row takes the CPU about a millisecond, and the GPU nothing more."""
    gpu = StandIn()
    gpu.starter = Starter(gpu.start, lambda: gpu.has_started)
    engine = AutoEngine(gpu.starter)
    monkeypatch.setattr(_devices, "_auto_engine", lambda _: engine)
    monkeypatch.setattr(_devices, "_has_the_bits_of_a_gpu", lambda: True)
    monkeypatch.delitem(sys.modules, "cupy", raising=False)
    (program,) = Run(FOREST, "cpu", tuning=WALK).programs()
    monkeypatch.setattr(_timings, "_THREAD_SPEED", 1e3 * program.work)
    monkeypatch.setattr(_timings, "_TRUSTED_RUNS", 10**9)
    monkeypatch.setattr(_timings.Timings, "note", lambda *_: None)
    yield gpu
    gpu.may_start.set()


def test_many_small_calls_earn_the_start(gpu):
    run = Run(FOREST, "auto", tuning=WALK)
    expected = run.values(ROWS[:64])
    assert not gpu.starter.is_starting
    for _ in range(12):
        assert_array_equal(run.values(ROWS[:64]), expected)
    assert gpu.starter.is_starting
    gpu.may_start.set(), gpu.starter.finish()
    assert_array_equal(run.values(ROWS[:64]), expected)
    assert gpu.is_compiling
    assert not gpu.rows_filled
    gpu.is_compiled = True
    assert_array_equal(run.values(ROWS[:64]), expected)
    assert gpu.rows_filled == [64]


def test_a_long_call_moves_over_once_the_gpu_is_ready(gpu):
    rows, heard = np.tile(ROWS, (3, 1)), []

    def advance(count):
        heard.append(count)
        if len(heard) == 2:
            gpu.may_start.set(), gpu.starter.finish()
        gpu.is_compiled = len(heard) >= 4

    found = Run(FOREST, "auto", tuning=WALK).values(rows, advance=advance)
    assert_array_equal(found, Run(FOREST, "cpu", tuning=WALK).values(rows))
    assert gpu.rows_filled == [len(rows) - sum(heard[:4])]
    assert sum(heard) == len(rows)


def test_a_full_gpu_leaves_the_job_to_the_cpu(gpu):
    gpu.may_start.set()
    gpu.has_started = gpu.is_compiled = gpu.is_full = True
    assert_array_equal(*(Run(FOREST, d, tuning=WALK).values(ROWS) for d in ("auto", "cpu")))


@pytest.mark.parametrize("is_gpu_faster", [True, False])
def test_the_clock_overrules_the_estimates(is_gpu_faster):
    (program,) = Run(FOREST, "cpu").programs()
    timings, output, runtime = _timings.Timings(), np.empty((400, 9)), Runtime("auto", 1)
    for _ in range(3):
        timings.note(300, runtime, on_gpu=is_gpu_faster, seconds=3)
        timings.note(300, runtime, on_gpu=not is_gpu_faster, seconds=6)
    expected = (8, 4) if is_gpu_faster else (4, 8)
    assert timings.estimate(program, 72, output, runtime, True) == pytest.approx(expected)


@pytest.mark.slow
def test_a_small_job_does_not_import_cupy():
    pytest.importorskip("cupy")
    code = (
        "import sys, numpy as np; from sklearn.ensemble import ExtraTreesRegressor;"
        "from skshap_gpu import ShapTransformer; X = np.random.rand(500, 5);"
        "shap = ShapTransformer(ExtraTreesRegressor(5)).fit(X, X[:, 0]);"
        "shap.transform(X), shap.summarize(X), shap.predict_output(X);"
        "assert 'cupy' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_real_gpu_takes_over_with_the_same_bits(cupy, monkeypatch):
    from skshap_gpu._engines._cuda._batches import CudaEngine
    from skshap_gpu._engines._cuda._launch import finish_compiling

    X, y = numbers(100_000, 8)
    model, filled, fill = small_model("forest", max_depth=14).fit(X, y), [], CudaEngine.fill
    monkeypatch.setattr(CudaEngine, "fill", lambda *given: filled.append(fill(*given)))
    monkeypatch.setattr(_auto, "_START_SECONDS", 0)
    auto, on_cpu = (ShapTransformer(model, device=d, n_jobs=2).fit() for d in ("auto", "cpu"))
    expected = on_cpu.transform(X)
    for _ in range(2):
        assert_array_equal(auto.transform(X), expected)
        finish_compiling()
    assert filled
    assert_array_equal(auto.top_features(X, 2), on_cpu.top_features(X, 2))
    assert_array_equal(auto.transform(cupy.asarray(X[:3])).get(), expected[:3])
