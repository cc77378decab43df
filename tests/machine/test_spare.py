"""A large result gets the memory of a dropped one, and never of one that is still in use."""

import os
import pickle
import sys

import joblib
import numpy as np
import pytest
from sklearn.tree import DecisionTreeRegressor

from skshap_gpu import ShapTransformer
from skshap_gpu._machine import _memory, _spare

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux keeps a spare")

X = np.random.default_rng(0).random((300_000, 8))


@pytest.fixture
def shap():
    _spare.drop_spare()
    # A model that used few of the features would get new memory, which is already zero.
    model = DecisionTreeRegressor(max_depth=3).fit(X[:99], X[:99].sum(axis=1))
    return ShapTransformer(model).fit()


def test_a_dropped_result_is_overwritten_whole(shap):
    expected, dropped = shap.transform(X).copy(), shap.transform(X)
    dropped[:], address = np.nan, dropped.ctypes.data
    del dropped
    assert _spare._spare
    values = shap.transform(X)
    assert values.ctypes.data == address
    np.testing.assert_array_equal(values, expected)


@pytest.mark.parametrize(
    "view", [lambda values: values[5:9].T, memoryview, lambda values: values.view(np.recarray)]
)
def test_any_view_keeps_its_result(view, shap):
    kept = view(shap.transform(X))
    expected = np.array(kept)
    assert not _spare._spare
    shap.transform(1 - X)
    np.testing.assert_array_equal(kept, expected)


@pytest.mark.slow
def test_such_a_result_travels_like_any_array(shap):
    values = shap.transform(X)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(values)), values)
    assert joblib.Parallel(2)([joblib.delayed(np.sum)(values)]) == [values.sum()]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_has_a_copy_of_its_own(shap):
    expected = (values := shap.transform(X)).copy()
    if not (child := os.fork()):
        values[:] = 0
        os._exit(0)
    os.waitpid(child, 0)
    np.testing.assert_array_equal(values, expected)


def test_the_spare_gives_way_when_memory_is_short(shap, monkeypatch):
    shap.transform(X)
    monkeypatch.setattr(_memory, "_available_bytes", lambda: 0 if _spare._spare else 2**30)
    assert _spare._spare
    assert _memory.lacks_memory(2**30) is None
