"""What only a GPU can show: arrays that live there, several GPUs, and running out of memory."""

import gc
import multiprocessing
import os
import weakref
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
from forests import Run, complete_forest, tables_of
from numpy.testing import assert_array_equal
from sklearn.ensemble import GradientBoostingRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeRegressor

from skshap_gpu import ShapTransformer
from skshap_gpu._engines import _auto

pytestmark = pytest.mark.usefixtures("cupy")

X = np.random.default_rng(0).normal(size=(3000, 8)).astype(np.float32) * 3
y = X[:, 0] * X[:, 1] + np.sin(X[:, 2])


@pytest.fixture(scope="module")
def shap():
    return ShapTransformer(device="cuda", include_bias=True).fit(X, y)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int8", "int64", "bool"])
@pytest.mark.parametrize("view", [np.s_[:], np.s_[::-3], np.s_[:0]])
@pytest.mark.parametrize("order", "CF")
def test_cupy_in_gives_cupy_out(shap, cupy, dtype, view, order):
    rows = X.astype(dtype, order)
    values, expected = shap.transform(cupy.asarray(rows)[view]), shap.transform(rows[view])
    assert isinstance(values, cupy.ndarray)
    assert_array_equal(values.get(), expected, strict=True)


@pytest.mark.parametrize(
    "settings",
    [
        {"device": "cpu"},
        {"cv": 3, "random_state": 0},
        {"interactions": 3, "batch_size": 100},
        {"background": 200, "model_output": "probability", "random_state": 0},
        {"estimator": make_pipeline(StandardScaler(), DecisionTreeRegressor(random_state=0))},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_options_on_gpu_arrays(cupy, settings):
    target = (y > 0).astype(int)
    on_host, on_gpu = ShapTransformer(**settings), ShapTransformer(**settings)
    expected, rows = on_host.fit_transform(X, target), cupy.asarray(X)
    assert_array_equal(on_gpu.fit_transform(rows, cupy.asarray(target)).get(), expected)
    assert_array_equal(on_gpu.top_features(rows)[1], on_host.top_features(X)[1])
    matrix = on_gpu.shap_interaction_values(rows[:5])
    assert_array_equal(matrix.get(), on_host.shap_interaction_values(X[:5]))


def test_input_rules_hold_on_the_gpu(cupy):
    shap = ShapTransformer(GradientBoostingRegressor(n_estimators=3)).fit(X, y)
    rows = cupy.asarray(X)
    assert_array_equal(shap.transform(rows).get(), shap.transform(X))
    rows[5] = np.nan
    with pytest.raises(ValueError, match="NaN"):
        shap.transform(rows)


def test_gpu_rows_are_read_in_stream_order(shap, cupy):
    source, busy = cupy.asarray(X), cupy.ones((4096, 4096))
    expected = shap.transform(X)
    with cupy.cuda.Stream(non_blocking=True):
        rows = cupy.zeros_like(source)
        for _ in range(200):
            cupy.sin(busy, out=busy)
        rows[...] = source
        assert_array_equal(shap.transform(rows).get(), expected)


def test_torch_tensors_are_read_in_their_stream_order(shap):
    torch = pytest.importorskip("torch")
    source, busy = torch.from_numpy(X).cuda(), torch.ones(8192, 8192, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        rows = torch.zeros_like(source)
        for _ in range(200):
            busy.sin_()
        rows.copy_(source)
        values = shap.transform(rows.requires_grad_())
    assert_array_equal(values.get(), shap.transform(X))


def test_gpu_rows_are_not_copied(shap, cupy):
    rows = cupy.asarray(X)
    table = shap._explainer.ensemble.members[0].encode(shap._check_input(rows))
    assert table.read(0, len(X)).data.ptr == rows.data.ptr


def test_one_card_listed_twice_gives_the_bits_of_one(shap):
    rows = np.tile(X, (40, 1))
    shared = ShapTransformer(shap.estimator_, device=["cuda:0", 0], include_bias=True).fit(X)
    assert_array_equal(shared.transform(rows), shap.transform(rows))
    assert_array_equal(shared.transform(X[:1]), shap.transform(X[:1]))


def test_a_gpu_that_is_not_there(shap):
    with pytest.raises(RuntimeError, match="not there"):
        ShapTransformer(shap.estimator_, device="cuda:99").fit(X).transform(X)


@pytest.fixture(params=["pool", "plain allocator"])
def gpu_memory_limited_to(request, cupy):
    """The second is like RMM's: it has no pool, and raises a plain MemoryError."""
    from skshap_gpu._engines._cuda._memory import Kept

    @contextmanager
    def limited_to(size):
        Kept.drop_all()
        pool, held = cupy.get_default_memory_pool(), weakref.WeakSet()

        class Memory(cupy.cuda.memory.Memory):
            pass

        def allocate(wanted):
            if wanted + sum(memory.size for memory in held) > size:
                raise MemoryError("std::bad_alloc")
            held.add(memory := Memory(wanted))
            return cupy.cuda.MemoryPointer(memory, 0)

        pool.free_all_blocks()
        pool.set_limit(pool.total_bytes() + size)
        try:
            with cupy.cuda.using_allocator(pool.malloc if request.param == "pool" else allocate):
                yield held
        finally:
            pool.set_limit(0)

    return limited_to


def test_input_larger_than_the_free_memory_streams_through(shap, gpu_memory_limited_to):
    rows, expected = np.tile(X, (300, 1)), np.tile(shap.transform(X), (300, 1))
    with gpu_memory_limited_to(rows.nbytes // 2) as held:
        assert_array_equal(shap.transform(rows), expected)
        assert len(held) == 0 or len(held) > 2  # the program, and several batches in flight


def test_it_still_works_after_running_out_of_memory(gpu_memory_limited_to):
    forest = complete_forest(0, 200, 9, 300)
    run, rows = Run(forest, "cuda"), np.random.default_rng(0).normal(size=(5, 300))
    with gpu_memory_limited_to(512), pytest.raises(MemoryError, match="GPU has no room"):
        run.matrix(rows)
    np.testing.assert_allclose(run.matrix(rows), Run(forest, "cpu").matrix(rows), atol=1e-5)


def test_at_most_a_gibibyte_is_kept_between_calls(cupy):
    pool, rows = cupy.get_default_memory_pool(), np.tile(X, (100, 8))
    pool.free_all_blocks()
    before = pool.total_bytes()
    runs = [Run(complete_forest(seed, 100, 6, 64), "cuda") for seed in range(3)]
    with ThreadPoolExecutor(6) as threads:
        results = list(threads.map(lambda run: run.values(rows)[-9:], runs * 2))
    assert_array_equal(results[:3], results[3:])
    assert pool.total_bytes() - before <= 2**30
    assert_array_equal(runs[0].values(rows[-9:]), results[0])  # though it may have been let go


def test_a_dropped_model_leaves_the_gpu(cupy):
    from skshap_gpu._engines._cuda._memory import Kept

    run, pool = Run(complete_forest(0, 400, 6, 8), "cuda"), cupy.get_default_memory_pool()
    Kept.drop_all()  # or the model may be cut from a block that something else holds on to
    gc.collect()
    pool.free_all_blocks()
    empty = pool.total_bytes()
    run.values(X[:1])
    size, before = tables_of(run.programs()[0]).nbytes, pool.total_bytes()
    assert before >= empty + size
    del run
    gc.collect()
    assert pool.total_bytes() <= before - size


def test_a_result_too_large_for_the_gpu_is_refused(cupy):
    shap = ShapTransformer(DecisionTreeRegressor()).fit(np.tile(X[:50], 100), y[:50])
    rows = cupy.broadcast_to(cupy.zeros(800), (1_000_000, 800))
    with pytest.raises(MemoryError, match=r"GB.*fewer rows"):
        shap.shap_interaction_values(rows)


def test_gpu_memory_does_not_grow(shap, cupy):
    pools = cupy.get_default_memory_pool()
    for count in range(1, 200):
        shap.transform(X[:count])
    before = pools.total_bytes()
    for call in range(1000):
        shap.transform(X[: 1 + call % 199])
    assert pools.total_bytes() <= before


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_falls_back_to_the_cpu(shap, monkeypatch):
    expected, automatic = shap.transform(X), ShapTransformer(shap.estimator_).fit(X)

    def child():
        assert_array_equal(automatic.transform(X), expected[:, :-1])
        monkeypatch.setattr(_auto, "_START_SECONDS", 0)
        with pytest.warns(RuntimeWarning, match="Running on the CPU"):
            found = automatic.set_params(n_jobs=1).transform(np.tile(X, (100, 1)))
        assert_array_equal(found[: len(X)], expected[:, :-1])

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join(60)
    process.kill()
    assert process.exitcode == 0


@pytest.mark.parametrize("order", "CF")
def test_rows_and_results_larger_than_a_stage(shap, order, monkeypatch):
    from skshap_gpu._engines._cuda import _transfers

    expected = shap.shap_interaction_values(X[:400])
    monkeypatch.setattr(_transfers, "STAGE_BYTES", 1000)
    monkeypatch.setattr(_transfers, "_DIRECT_BYTES", 0)
    monkeypatch.setattr(_transfers, "_idle", defaultdict(list))
    assert_array_equal(shap.shap_interaction_values(X[:400].copy(order)), expected)
