"""A row gets the same bits in any batch, on any number of threads, and on either device."""

from functools import cache, partial

import numpy as np
import pytest
from every_method import CASES, ON_ONE_MACHINE, STORED
from forests import DESCENT, Run, changed, complete_forest, hard_rows
from numpy.testing import assert_array_equal
from sklearn.datasets import make_classification
from sklearn.ensemble import RandomForestClassifier

from skshap_gpu import TreeExplainer
from skshap_gpu._engines import _engine
from skshap_gpu._forest._links import Link, LinkKind, logistic
from skshap_gpu._machine._native import cpu_module
from skshap_gpu._machine._resources import preparing_on

KINDS = ["values", "interactions", "background", "long background", "probability", "softmax"]


@pytest.mark.parametrize("name", CASES)
def test_a_gpus_stored_results(name, every_device):
    if every_device == "cpu" and not cpu_module().FUSES:
        pytest.skip("needs fused multiply-add")
    assert_array_equal(CASES[name](every_device), np.load(STORED)[name])


@pytest.mark.parametrize("name", ON_ONE_MACHINE)
def test_either_device_of_one_machine(name, cupy):
    if not cpu_module().FUSES:
        pytest.skip("needs fused multiply-add")
    assert_array_equal(ON_ONE_MACHINE[name]("cuda"), ON_ONE_MACHINE[name]("cpu"))


def make_run(kind, device, tuning):
    run = partial(Run, device=device, tuning=tuning)
    forest = complete_forest(0, 40, 6, 9, categorical=[2])
    background = hard_rows(forest, 1, 30)
    if kind == "long background":
        return run(complete_forest(0, 2, 11, 200), background=np.tile(background, 23)[:, :200])
    if kind == "probability":
        return run(changed(forest, link=logistic()), background=background, probability=True)
    if kind == "softmax":
        forest = complete_forest(0, 9, 4, 9, categorical=[2], n_outputs=3)
        forest = changed(forest, link=Link(LinkKind.SOFTMAX))
        return run(forest, background=background, probability=True)
    return run(forest, background=background if kind == "background" else None)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_any_batch(kind, background_method, every_device, monkeypatch):
    if background_method == DESCENT and kind in ("values", "interactions"):
        pytest.skip("the descent needs a background")
    if background_method.method == "tables" and kind == "long background":
        pytest.skip("hardly any of these leaves fits a table, so this would repeat the walk")
    monkeypatch.setattr(_engine, "_LEAST_THREAD_WORK", 1)
    run, pairs = (
        make_run(kind, every_device, background_method),
        "matrix" if kind == "interactions" else (),
    )
    rows = hard_rows(run.solver.ensemble.members[0].forest, 2, 140)
    whole = run.values(rows, pairs)
    assert np.isfinite(whole).all()
    assert np.ptp(whole, axis=0).any()
    for count in (1, 2, 3, 33, 34, 65, 70, 129):  # with one past each size of tile
        assert_array_equal(run.values(rows[7 : 7 + count], pairs), whole[7 : 7 + count])
    assert_array_equal(run.values(rows[::-1], pairs), whole[::-1])
    many = np.tile(rows, (32, 1))  # whose tables a GPU reads by another kernel, and a CPU in blocks
    if kind in ("values", "interactions", "background") and background_method.method == "tables":
        assert_array_equal(run.values(many, pairs)[-len(rows) :], whole)
    assert_array_equal(run.values(rows, pairs, n_threads=5, most_rows=37), whole)
    for count in (1, 70):  # of which the threads share the chunks
        assert_array_equal(run.values(rows[:count], pairs, n_threads=2), whole[:count])


def test_many_batches_on_many_threads(device, method):
    run = make_run("values", device, tuning=method)
    rows = hard_rows(run.solver.ensemble.members[0].forest, 2, 1000)
    repeats = 300 if device == "cuda" else 10
    expected = np.tile(run.values(rows), (repeats, 1, 1))
    assert_array_equal(run.values(np.tile(rows, (repeats, 1)), n_threads=8), expected)


@pytest.mark.parametrize("pairs", [(), "matrix"])
@pytest.mark.parametrize("width", [1, 4])
def test_the_untuned_kernels_of_a_first_call(pairs, width, cupy, monkeypatch, method):
    from skshap_gpu._engines._cuda import _launch, _resident

    if method.method == "leaves":
        pytest.skip("the leaf walk has only one kernel")
    monkeypatch.setattr(_resident, "_MOST_WORK_UNTUNED", 1e12)
    monkeypatch.setattr(_launch, "_modules", modules := {})

    def unrolling():
        macros = [dict(module.macros) for module, _ in modules]
        return max(own.get("INLINE_HEIGHT", own.get("QUADS", 0)) for own in macros)

    forest = complete_forest(0, 5, 9, 9, categorical=[2], n_outputs=width, width=width)
    run, rows = Run(forest, "cuda", tuning=method), hard_rows(forest, 2, 4500)
    first = run.values(rows, pairs)
    assert unrolling() == 1
    assert_array_equal(run.values(rows, pairs), first)
    _launch.finish_compiling()
    assert unrolling() > 1
    assert_array_equal(run.values(rows, pairs), first)


@cache
def large_case(n_background):
    forest = complete_forest(0, 90, 8, 7, categorical=[2], n_outputs=2)
    return forest, hard_rows(forest, 1, n_background) if n_background else None


@pytest.mark.slow
@pytest.mark.parametrize("pairs", [(), "matrix"])
@pytest.mark.parametrize("n_background", [0, 5])
def test_a_layout_is_the_same_on_any_number_of_threads(pairs, n_background, background_method):
    def arrays(n_threads):
        with preparing_on(n_threads):
            forest, background = large_case(n_background)
            forest = changed(forest)  # which surveys the nodes again, on these threads
            programs = Run(forest, "cpu", background, tuning=background_method).programs(pairs)
        for program in programs:
            for struct in (program.encoding, *program.part.methods):
                yield from struct.arrays()

    for alone, shared in zip(arrays(1), arrays(7), strict=True):
        assert_array_equal(alone, shared)


def test_whatever_was_asked_first(device):
    """For these trees, values share a walk among the classes, and interactions do not."""
    X, y = make_classification(1000, 16, n_informative=10, n_classes=4, random_state=0)
    model = RandomForestClassifier(3, min_samples_leaf=3, random_state=0).fit(X, y)
    fresh, used = (TreeExplainer(model, device=device) for _ in range(2))
    used.shap_interaction_values(X[:1])
    assert_array_equal(used.shap_values(X[:20]), fresh.shap_values(X[:20]))
