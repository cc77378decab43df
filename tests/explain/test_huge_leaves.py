"""A model that has diverged: one leaf dwarfs the others, and the rows at hand do not reach it."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

from skshap_gpu import ShapTransformer, TreeEffects

ROWS = np.array([[1.0, 0], [1, 1]])
SHARES = expit([-1.3, 2.1])
SIZES = [1e9, 1e15, 1e20, 1e60]


def with_leaf(size):
    def stump(feature, left, right):
        children = {"children_left": [1, -1, -1], "children_right": [2, -1, -1]}
        test = {"features": [feature, 0, 0], "thresholds": [0.5, 0, 0]}
        rest = {"children_default": [1, -1, -1], "node_sample_weight": [2, 1, 1]}
        return children | test | rest | {"values": [0, left, right]}

    return {"trees": [stump(0, size, 0.0), stump(1, -1.3, 2.1)], "tree_output": "log_odds"}


@pytest.mark.parametrize("size", SIZES)
def test_predictions_and_curves_keep_their_digits(size, device):
    fitted = ShapTransformer(with_leaf(size), device=device).fit(ROWS)
    assert_allclose(fitted.predict_output(ROWS, "probability"), SHARES, atol=1e-6)
    effects = TreeEffects(with_leaf(size), ROWS, model_output="probability", device=device)
    curve = effects.partial_dependence(0, custom_values={0: [0, 1]})
    assert_allclose(curve.average[0], [1, SHARES.mean()], atol=1e-6)


@pytest.mark.parametrize("link_method", ["rescale", "exact", "sample", "auto"])
@pytest.mark.parametrize("size", SIZES)
def test_values_are_right_or_refused(size, link_method, device):
    options = {"background": ROWS[:1], "model_output": "probability", "link_method": link_method}
    explain = ShapTransformer(with_leaf(size), device=device, **options).fit_transform
    if size > (1e10 if link_method == "exact" else 1e25):
        with pytest.raises(ValueError, match="would swamp its others"):
            explain(ROWS)
    else:
        assert_allclose(explain(ROWS), [[0, 0], [0, SHARES[1] - SHARES[0]]], atol=1e-6)
