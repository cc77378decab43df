"""Values that are written to the user's own array, or to a few columns of a wide one."""

import copy
import errno
import os
import sys
from functools import cache
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse
from sklearn.datasets import load_iris
from sklearn.ensemble import GradientBoostingClassifier, RandomForestRegressor

from skshap_gpu import ShapTransformer
from skshap_gpu._explain import _explainer
from skshap_gpu._machine import _mapped_files

X, Y = load_iris(return_X_y=True)
NARROW = X.astype(np.float32)
METHODS = ["shap_values", "shap_interaction_values"]


@cache
def fitted(kind, device="cpu"):
    model = RandomForestRegressor(5) if kind == "one output" else GradientBoostingClassifier()
    settings = {"background": 20, "model_output": "probability"} if kind == "softmax" else {}
    model.set_params(n_estimators=5, random_state=0)
    return ShapTransformer(model, device=device, random_state=0, **settings).fit(X, Y)


def misaligned(shape):
    return np.zeros(4 * np.prod(shape) + 1, np.uint8)[1:].view(np.float32).reshape(shape)


def with_outputs_first(shape):
    return np.moveaxis(np.empty((shape[0], shape[-1], *shape[1:-1]), np.float32), 1, -1)


LAYOUTS = {
    "C": lambda shape: np.empty(shape, np.float32),
    "Fortran": lambda shape: np.empty(shape, np.float32, "F"),
    "every other row": lambda shape: np.empty((2 * shape[0], *shape[1:]), np.float32)[::-2],
    "as a result": with_outputs_first,
    "misaligned": misaligned,
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("kind", ["one output", "classes", "softmax"])
def test_it_gets_the_same_bits(kind, method, layout, device):
    explain = getattr(fitted(kind, device), method)
    for rows in (NARROW, NARROW[:1], NARROW[:0]):
        expected = explain(rows)
        out = LAYOUTS[layout](expected.shape)
        out[...] = np.nan
        assert explain(rows, out=out) is out
        assert_array_equal(out, expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_memory_map_for_a_float64_table(dtype, device, tmp_path):
    shap = fitted("classes", device)
    out = np.lib.format.open_memmap(tmp_path / "values.npy", "w+", dtype, (150, 4, 3))
    assert shap.shap_values(X, out=out) is out
    out.flush()
    assert_array_equal(np.load(tmp_path / "values.npy"), shap.shap_values(X).astype(dtype))


@pytest.mark.parametrize("batch_size", ["auto", 50_000])
def test_a_pinned_array_is_filled_by_the_gpu_itself(batch_size, cupy):
    shap, rows = fitted("classes", "cuda"), np.tile(NARROW, (2000, 1))
    out = pytest.importorskip("cupyx").empty_pinned((len(rows), 4, 3), np.float32)
    copy.copy(shap).set_params(batch_size=batch_size).shap_values(rows, out=out)
    assert_array_equal(out, np.tile(shap.shap_values(NARROW), (2000, 1, 1)))


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("engine", ["cpu", "cuda"])
def test_a_gpu_array(order, engine, cupy):
    shap, rows = fitted("classes", engine), cupy.asarray(NARROW)
    out = cupy.zeros((150, 4, 3), np.float32, order)
    with pytest.raises(ValueError, match="out is on GPU 0, but X is on the host"):
        shap.shap_values(NARROW, out=out)
    with pytest.raises(ValueError, match="out is on the host, but X is on GPU 0"):
        shap.shap_values(rows, out=out.get())
    assert not out.any()
    assert shap.shap_values(rows, out=out) is out
    assert_array_equal(out.get(), shap.shap_values(NARROW))


@pytest.mark.parametrize(
    ("out", "error", "message"),
    [
        (np.ones((150, 5), np.float32), ValueError, r"one of the shape \(150, 4\)"),
        (np.ones((150, 4)), TypeError, "holds float64 .* array of float32"),
        (np.ones((150, 4), ">f4"), TypeError, "holds >f4"),
        (np.broadcast_to(np.float32(1), (150, 4)), ValueError, "read-only"),
        (np.ndarray((150, 4), "f4", np.ones(4, "f4"), 0, (0, 4)), ValueError, "broadcast"),
        (np.ones((150, 4)).tolist(), TypeError, "out is a list"),
        (pd.DataFrame(np.ones((150, 4), np.float32)), TypeError, "out is a DataFrame"),
    ],
)
def test_an_unfit_array_is_refused_and_left_alone(out, error, message):
    with pytest.raises(error, match=message):
        fitted("one output").shap_values(NARROW, out=out)
    assert_array_equal(out, 1)


HOLDERS = {
    "array": np.asarray,
    "frame": lambda rows: pd.DataFrame(rows, copy=False),
    "masked": lambda rows: np.ma.masked_greater(rows, 99, copy=False),
    "list of rows": list,
    "sparse": lambda rows: sparse.csc_array((rows.ravel(), [*range(150)] * 4, range(0, 601, 150))),
}


@pytest.mark.parametrize("wrap", HOLDERS.values(), ids=HOLDERS)
def test_the_table_itself_is_refused(wrap):
    rows = NARROW.copy()
    with pytest.raises(ValueError, match="overlap X"):
        fitted("one output").shap_values(wrap(rows), out=rows)
    assert_array_equal(rows, NARROW)


@pytest.mark.parametrize("platform", [sys.platform, "darwin"])
@pytest.mark.parametrize("wrap", HOLDERS.values(), ids=HOLDERS)
def test_another_map_of_the_tables_file_is_refused(wrap, platform, tmp_path, monkeypatch):
    monkeypatch.setattr(_mapped_files, "sys", SimpleNamespace(platform=platform))
    np.save(path := tmp_path / "both.npy", np.stack([NARROW, NARROW]))
    os.link(path, other_name := tmp_path / "link.npy")
    rows, out = np.load(path, "r")[0], np.load(other_name, "r+")
    with pytest.raises(ValueError, match="overlap X"):
        fitted("one output").shap_values(wrap(rows), out=out[0])
    fitted("one output").shap_values(rows, out=np.load(path, "c")[0])
    fitted("one output").shap_values(rows, out=out[1])
    assert_array_equal(np.load(path), [NARROW, fitted("one output").shap_values(NARROW)])


@pytest.mark.skipif(sys.platform != "linux", reason="space is reserved on Linux")
@pytest.mark.parametrize("is_deleted", [False, True])
def test_a_maps_space_is_reserved_before_anything_is_written(is_deleted, tmp_path, monkeypatch):
    out = np.lib.format.open_memmap(path := tmp_path / "values.npy", "w+", np.float32, (150, 4))
    inode, requests = path.stat().st_ino, []
    if is_deleted:
        path.unlink()

    def on_a_full_disk(descriptor, start, size):
        requests.append((os.fstat(descriptor).st_ino, start, size))
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "posix_fallocate", on_a_full_disk)
    with pytest.raises(OSError, match="nothing was written") as raised:
        fitted("one output").shap_values(NARROW, out=out)
    assert raised.value.errno == errno.ENOSPC
    assert requests == [(inode, out.offset, out.nbytes)]
    assert not out.any()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "settings", [{}, {"include_bias": True}, {"background": 9, "model_output": "probability"}]
)
def test_a_wide_result_that_is_mostly_zero(settings, dtype, device, monkeypatch):
    wide = np.zeros((150, 120), dtype)[::-1, ::2]
    wide[:, [3, 17, 18, 59]] = X
    model = GradientBoostingClassifier(n_estimators=3, random_state=0)
    shap = ShapTransformer(model, device=device, random_state=0, **settings).fit(wide, Y)
    calls = shap.transform, shap.shap_interaction_values
    expected = [call(np.asfortranarray(wide)) for call in calls]
    monkeypatch.setattr(_explainer, "_LEAST_SPREAD_CELLS", 0)
    for call, whole in zip(calls, expected, strict=True):
        assert_array_equal(call(wide), whole, strict=True)


@pytest.mark.parametrize("library", ["polars", "pyarrow"])
def test_it_may_not_overlap_the_columns_of_any_frame(library):
    rows = np.asfortranarray(NARROW)
    columns = dict(zip("abcd", rows.T, strict=True))
    module = pytest.importorskip(library)
    frame = module.DataFrame(columns) if library == "polars" else module.table(columns)
    with pytest.raises(ValueError, match="overlap X"):
        ShapTransformer().fit(frame, Y == 1).shap_values(frame, out=rows)
