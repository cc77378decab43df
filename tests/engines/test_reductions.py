"""Top values and totals, on the device that holds the block, against NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from skshap_gpu._engines._reductions import Totals, find_top

BLOCK = np.random.default_rng(0).integers(-9, 10, (20_000, 13)) / 4  # with many ties


@pytest.fixture
def place(device, request):
    return np.asarray if device == "cpu" else request.getfixturevalue("cupy").asarray


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("k", [1, 4, 13, 20])
@pytest.mark.parametrize("sign", [0, 1, -1])
def test_top(sign, k, dtype, place):
    top = np.empty((len(BLOCK), k), dtype)
    places = find_top(place(BLOCK.astype(dtype)), sign, top, 3)
    scores = BLOCK * sign if sign else np.abs(BLOCK)
    order = np.argsort(-scores, axis=1, kind="stable")[:, :k]
    counts = (np.take_along_axis(scores, order, 1) > 0) | (sign == 0)
    assert_array_equal(places[:, :13], np.where(counts, order, -1))
    assert_array_equal(top[:, :13], np.where(counts, np.take_along_axis(BLOCK, order, 1), np.nan))
    assert (places[:, 13:] == -1).all()
    assert np.isnan(top[:, 13:]).all()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("n_segments", [None, 3, 100_000])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_totals(is_weighted, n_segments, dtype, place):
    segments = np.random.default_rng(1).integers(0, n_segments or 1, len(BLOCK), np.uint32)
    weights = np.arange(len(BLOCK)) % 5 / 2 if is_weighted else np.ones(len(BLOCK))
    totals, expected = Totals(n_segments or 1, 13), np.zeros((n_segments or 1, 3, 13))
    for rows in (slice(3), slice(3, None)):
        own = n_segments and segments[rows], weights[rows] if is_weighted else None
        totals.add(place(BLOCK[rows].astype(dtype)), *own, 3)
    moments = np.stack([BLOCK, np.abs(BLOCK), BLOCK**2], axis=1)
    np.add.at(expected, segments, weights[:, None, None] * moments)
    assert_allclose(totals.finish(), expected, rtol=1e-14)
