"""Threads, forks, interruptions, odd memory, and calls without end."""

import _thread
import gc
import multiprocessing
import os
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import psutil
import pytest
from forests import DESCENT, WALK, Run, chain_forest, changed, complete_forest, hard_rows
from numpy.testing import assert_array_equal
from scipy import sparse
from sklearn.ensemble import RandomForestRegressor
from sklearn.tree import DecisionTreeRegressor

from skshap_gpu import ShapTransformer
from skshap_gpu._engines import _engine
from skshap_gpu._engines._devices import find_gpus
from skshap_gpu._explain._explainer import make_solver
from skshap_gpu._forest._links import logistic
from skshap_gpu._forest._rules import InputRules
from skshap_gpu._inputs import as_table
from skshap_gpu._layout import _tables
from skshap_gpu._layout._columns import Columns
from skshap_gpu._layout._program import Part
from skshap_gpu._machine import _memory
from skshap_gpu._machine._resources import count_threads
from skshap_gpu._models._ensemble import Ensemble, Member, Term
from skshap_gpu._planning import _planner
from skshap_gpu._planning._request import Request, Tuning

X = np.random.default_rng(0).normal(size=(2000, 6))
y = X[:, 0] * X[:, 1] + X[:, 2]
MODEL = RandomForestRegressor(5, max_depth=6, random_state=0).fit(X, y)


@pytest.mark.parametrize("settings", [{}, {"interactions": True}, {"background": X[:50]}])
def test_several_threads_from_the_first_call_on(settings, device):
    expected = ShapTransformer(MODEL, device=device, **settings).fit_transform(X)
    shap = ShapTransformer(MODEL, device=device, n_jobs=2, **settings).fit(X)
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda start: shap.transform(X[start:]), range(32)))
    for start, values in enumerate(results):
        assert_array_equal(values, expected[start:])


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_after_a_fork_even_while_a_layout_is_being_built(monkeypatch):
    monkeypatch.setattr(_engine, "_LEAST_THREAD_WORK", 1)
    expected = ShapTransformer(MODEL, device="cpu", n_jobs=3).fit_transform(X)
    shap = ShapTransformer(MODEL, device="cpu", n_jobs=3).fit(X)
    process = multiprocessing.get_context("fork").Process(
        target=lambda: assert_array_equal(shap.transform(X), expected)
    )
    with ThreadPoolExecutor(1) as other_thread:
        other_thread.submit(shap._explainer.solver.planners[0]._plans.lock().acquire).result()
        process.start()
    process.join(60)
    process.kill()
    assert process.exitcode == 0


def test_read_only_mapped_and_misaligned_input(device, tmp_path):
    shap = ShapTransformer(MODEL, device=device).fit(X)
    np.save(tmp_path / "X.npy", X)
    misaligned = np.frombuffer(b"\0" + X.tobytes(), offset=1).reshape(X.shape)
    swapped = X.astype(X.dtype.newbyteorder())
    spelled = swapped.byteswap().view(swapped.dtype.newbyteorder())
    assert ShapTransformer(MODEL, background=spelled[:9]).fit(spelled).feature_importances_.any()
    for rows in (np.load(tmp_path / "X.npy", mmap_mode="r"), misaligned, swapped, spelled):
        assert_array_equal(shap.transform(rows), shap.transform(X))
    repeated = np.broadcast_to(X[0], (5, 6))
    assert_array_equal(shap.transform(repeated), shap.transform(repeated.copy()))


@pytest.mark.usefixtures("_ctrl_c_raises")
@pytest.mark.parametrize("n_threads", [1, 4])
def test_ctrl_c_ends_a_call_after_the_batches_in_flight(n_threads, device):
    run, rows = Run(complete_forest(0, 50, 8, 6), device), np.tile(X, (100, 1))
    done = []

    def advance(count):
        done.append(count)
        if len(done) == 1:
            _thread.interrupt_main()

    with pytest.raises(KeyboardInterrupt):
        run.values(rows, n_threads=n_threads, most_rows=64, advance=advance)
    assert sum(done) < len(rows) / 2
    assert_array_equal(run.values(X[:5]), run.values(X[:70])[:5])


@pytest.mark.parametrize("n_jobs", [1, 3])
def test_a_dropped_result_is_freed_without_the_collector(n_jobs, device):
    shap, rows = ShapTransformer(MODEL, device=device, n_jobs=n_jobs).fit(X), np.tile(X, (50, 1))
    gc.disable()
    try:
        result = weakref.ref(shap.transform(rows))
        assert result() is None
    finally:
        gc.enable()


@pytest.mark.slow
@pytest.mark.skipif("asan" in os.environ.get("LD_PRELOAD", ""), reason="ASan keeps freed memory")
def test_memory_does_not_grow_over_many_calls(device):
    shap = ShapTransformer(MODEL, device=device).fit(X)

    def resident_after(n_calls):
        for call in range(n_calls):
            shap.transform(X[: 1 + call % 40])
        gc.collect()
        return psutil.Process().memory_info().rss

    # A leak shows in every round, whereas the system may map a large page in any one.
    assert np.diff([resident_after(3000) for _ in range(4)]).min() < 2**18


def working_bytes(call):
    tracemalloc.start()
    try:
        result = call()
        return tracemalloc.get_traced_memory()[1] - result.nbytes
    finally:
        tracemalloc.stop()


@pytest.mark.slow
@pytest.mark.parametrize("form", ["int16", "frame", "sparse"])
def test_working_memory_does_not_follow_the_row_count(form, device):
    model = DecisionTreeRegressor(max_depth=4).fit(X, y)
    shap, rows = ShapTransformer(model, device=device, n_jobs=2).fit(X), np.tile(X, (2000, 1))
    if form == "frame":
        rows = pytest.importorskip("pandas").DataFrame(rows).astype("Float64")
    else:
        rows = sparse.csr_array(rows) if form == "sparse" else rows.astype(form)
    shap.transform(X)
    assert working_bytes(lambda: shap.transform(rows)) < 80 * 2**20  # of 183 MiB as float64


def test_chosen_pairs_never_build_the_matrix(device):
    run = Run(complete_forest(0, 20, 6, 20_000), device)
    rows, pair = (
        np.ones((10, 20_000)),
        tuple(run.solver.ensemble.members[0].forest.feature[:2].tolist()),
    )
    Run(complete_forest(1, 20, 6, 20_000), device).values(rows, (pair,))  # compiles the kernel
    assert working_bytes(lambda: run.values(rows, (pair,))) < 20 * 2**20


def test_one_pair_with_a_background_on_a_long_path():
    forest, rows = chain_forest(0, 600, 600), np.full((2, 600), 2.0)
    run = Run(forest, "cpu", rows * [[0], [1]])
    assert working_bytes(lambda: run.values(rows, ((0, 1),))) < 64 * 2**20


def test_every_pair_on_a_long_path_is_refused_before_it_fills_the_memory():
    run = Run(chain_forest(0, 1500, 1500), "cpu", np.ones((1, 1500)), tuning=WALK)
    with pytest.raises(MemoryError, match="fewer pairs"):
        run.matrix(np.ones((1, 1500)))


def test_the_passes_over_a_long_background_share_what_adds_up_their_columns():
    forest, rows = complete_forest(0, 2, 3, 300, link=logistic()), np.ones((8000, 300))
    run = Run(forest, "cpu", rows, probability=True, tuning=Tuning(rescaling="pairs"))
    assert working_bytes(lambda: run.matrix(rows[:1])) < 16 * 2**20  # not 16 times 0.7 MB more


def parts_in_memory():
    gc.collect()
    return {each for each in gc.get_objects() if type(each) is Part}


def test_a_link_s_stand_ins_share_the_budget_for_leaves_tables():
    tuning = replace(WALK, stand_in_budgets=1, leaf_table_bytes=(budget := 2**18))
    forest = complete_forest(0, 10, 6, 12, link=logistic())
    run = Run(forest, "cpu", rows := hard_rows(forest, 0, 2000), probability=True, tuning=tuning)
    before = parts_in_memory()
    run.values(rows[:1])
    kept = [method for part in parts_in_memory() - before for method in part.methods]
    kept = [method for method in kept if method.name != "prediction"]
    # The descent was laid out too, to compare, but is not kept.
    assert {method.name for method in kept} == {"background_walk"}
    assert len(kept) > 6
    assert sum(method.tables.nbytes for method in kept) < 3 * budget


@pytest.mark.parametrize("rescaling", ["stand-ins", "pairs"])
def test_the_members_of_each_term_divide_its_tables_by_their_sizes(rescaling):
    def term(*n_trees):
        forests = (complete_forest(count, count, 3, 5, link=logistic()) for count in n_trees)
        return Term(
            tuple(Member(each, InputRules()) for each in forests), logistic(), range(1), 0.5
        )

    model = Ensemble((term(1, 3), term(12)))
    background = model.used_values(as_table(hard_rows(model.members[2].forest, 0, 100)))
    request = Request(np.arange(1), background, is_linked=True)
    solver = make_solver(model, request, Tuning(rescaling=rescaling, stand_in_budgets=1))
    ways = solver._ways(solver._by_member(Columns(np.arange(5), 5, 1)))
    for way, parts in zip(ways, ([0.25, 0.75], [1.0]), strict=True):
        shares = [[each.tuning.table_share for each in own.values()] for own in way.passes]
        # The stand-ins of both terms have one budget among them, whatever the terms' sizes.
        budget = 0.5 if rescaling == "stand-ins" else 1
        np.testing.assert_allclose(np.sum(shares, axis=0), budget * np.array(parts))


def test_no_part_is_built_twice(monkeypatch):
    forest = complete_forest(0, 4, 4, 6)
    run = Run(forest, "cpu", rows := hard_rows(forest, 0, 3), tuning=replace(DESCENT, part_bytes=1))
    first = run.matrix(rows)
    assert len(run.plan("matrix").parts) == forest.n_trees
    monkeypatch.delattr(_planner, "lay_out_part")
    np.testing.assert_array_equal(run.matrix(rows), first)


@pytest.mark.parametrize("n_background", [0, 3])
def test_parts_that_fit_only_one_at_a_time_are_refused_at_once(n_background, monkeypatch):
    forest = complete_forest(0, 40, 6, 12)
    rows, tuning = hard_rows(forest, 0, 3), replace(DESCENT, part_bytes=1)
    run = Run(forest, "cpu", rows if n_background else None, tuning=tuning)
    half = sum(step.n_bytes for (step,) in run.plan("matrix").parts) / 2
    monkeypatch.setattr(_memory, "_ALWAYS_FITS", 0)
    monkeypatch.setattr(_memory, "_available_bytes", lambda: half)
    monkeypatch.delattr(_planner, "lay_out_part")
    with pytest.raises(MemoryError, match=r"Preparing this model.*fewer pairs"):
        run.matrix(rows)


def test_the_patches_are_not_kept_once_their_tables_are_filled():
    forest = complete_forest(0, 4, 10, 30)
    run = Run(forest, "cpu", hard_rows(forest, 0, 2000))
    gc.collect()
    before = sum(type(each) is _tables.Patches for each in gc.get_objects())
    assert [method.name for method in run.programs()[0].methods] == ["tables", "background_walk"]
    gc.collect()
    assert sum(type(each) is _tables.Patches for each in gc.get_objects()) == before


@pytest.mark.slow
def test_too_many_sets_of_categories_are_refused_before_they_fill_the_memory():
    forest = complete_forest(0, 1, 15, 1)
    is_split = forest.left != -1
    starts = np.cumsum([0, 2**21, *is_split[1:]])
    sets = {"category_start": starts, "categories": 2 * np.arange(starts[-1])}
    with pytest.raises(ValueError, match=r"more than 16 GiB.*fewer categories"):
        Run(changed(forest, is_categorical=is_split, **sets), "cpu").values(np.zeros((1, 1)))


def test_more_threads_than_an_int_holds():
    values = [ShapTransformer(MODEL, n_jobs=n, device="cpu").fit_transform(X) for n in (1, 2**32)]
    np.testing.assert_array_equal(*values)


def test_a_result_too_large_is_refused_with_its_size(device):
    shap = ShapTransformer(DecisionTreeRegressor(), device=device).fit(np.tile(X[:9], 500), y[:9])
    with pytest.raises(MemoryError, match=r"72,000\.0 GB.*fewer rows"):
        shap.shap_interaction_values(np.broadcast_to(0.0, (1_000_000, 3000)))


def test_omp_num_threads_limits_the_default(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert count_threads(None) == count_threads(-1)
    monkeypatch.setenv("OMP_NUM_THREADS", "1,4")
    assert (count_threads(None), count_threads(3), count_threads(-1000)) == (1, 3, 1)


def test_an_unknown_instruction_set(monkeypatch):
    monkeypatch.setenv("SKSHAP_GPU_INSTRUCTION_SET", "mmx")
    with pytest.raises(ValueError, match=r"'mmx'.*scalar"):
        ShapTransformer(MODEL, device="cpu").fit_transform(X)


def test_cuda_without_a_gpu_names_the_remedy():
    if find_gpus().count:
        pytest.skip("needs a machine without a GPU")
    with pytest.raises(RuntimeError, match=r'needs a GPU.*device="cpu"'):
        ShapTransformer(MODEL, device="cuda").fit_transform(X)
