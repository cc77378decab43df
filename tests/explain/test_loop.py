"""The loop from a table to a result, and the core without a transformer around it."""

import numpy as np
import pytest
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from transformer_helpers import assert_close, numbers, small_model, tuned

from skshap_gpu import ShapTransformer
from skshap_gpu._engines._engine import Runtime
from skshap_gpu._explain._prepare import Settings, prepare, read_fitted
from skshap_gpu._planning._request import Tuning

X, y = numbers()
SEEN = []


def watch(rows):
    SEEN.append(rows)
    return rows


@pytest.mark.parametrize("method", ["transform", "shap_interaction_values", "top_features"])
@pytest.mark.parametrize("batch_size", ["auto", 64])
@pytest.mark.parametrize("link_method", [None, "rescale", "exact"])
def test_steps_see_each_row_once_however_many_parts(method, batch_size, link_method, device):
    model = make_pipeline(FunctionTransformer(watch), small_model("lightgbm", "Classifier"))
    settings = {"background": X[:3], "batch_size": batch_size}
    if link_method:
        settings |= {"model_output": "probability", "link_method": link_method}
    shap = ShapTransformer(model.fit(X, y > 0), device=device, **settings).fit(X)
    tuned(shap, Tuning(table_bytes=0, part_bytes=1, game_part_work=1))
    assert len(shap._explainer.plan(Runtime(device, 1)).parts) > 1
    SEEN.clear()
    getattr(shap, method)(X)
    np.testing.assert_array_equal(np.concatenate(SEEN), X)
    assert max(map(len, SEEN)) == (len(X) if batch_size == "auto" else batch_size)


def test_the_core_needs_no_transformer(device):
    model, settings = small_model("lightgbm").fit(X, y), Settings()
    explainer = prepare(*read_fitted(model, None, settings), settings)
    expected = model.predict(X, pred_contrib=True)
    assert_close(explainer.values(explainer.as_table(X), Runtime(device, 1)), expected[:, :-1])
    assert_close(explainer.expected_value(Runtime(device, 1)), expected[0, -1])
