"""The loop from a table to a result, and the core without a transformer around it."""

import numpy as np
import pytest
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from transformer_helpers import assert_close, numbers, small_model

from skshap_gpu import ShapTransformer
from skshap_gpu._engines._devices import choose_engine
from skshap_gpu._engines._engine import RunOptions
from skshap_gpu._explain._explainer import Explainer
from skshap_gpu._explain._request import Request
from skshap_gpu._inputs import as_table
from skshap_gpu._layout import _parts, _tables
from skshap_gpu._layout._columns import Columns
from skshap_gpu._models._read import read
from skshap_gpu._results._dense import Dense

X, y = numbers()
SEEN = []


def watch(rows):
    SEEN.append(rows)
    return rows


@pytest.mark.parametrize("method", ["transform", "shap_interaction_values", "top_features"])
@pytest.mark.parametrize("batch_size", ["auto", 64])
@pytest.mark.parametrize("model_output", ["raw", "probability"])
def test_steps_see_each_row_once_however_many_parts(
    method, batch_size, model_output, device, monkeypatch
):
    monkeypatch.setattr(_tables, "TABLE_BYTES", 0)
    monkeypatch.setattr(_parts, "PART_BYTES", 1)
    model = make_pipeline(FunctionTransformer(watch), small_model("lightgbm", "Classifier"))
    settings = {"background": X[:3], "model_output": model_output, "batch_size": batch_size}
    shap = ShapTransformer(model.fit(X, y > 0), device=device, **settings).fit(X)
    planner, columns = shap._fitted.explainer.planners[0], shap._fitted.selection.columns
    assert planner.n_parts(columns, 1) > 1
    SEEN.clear()
    getattr(shap, method)(X)
    np.testing.assert_array_equal(np.concatenate(SEEN), X)
    assert max(map(len, SEEN)) == (len(X) if batch_size == "auto" else batch_size)


def test_the_core_needs_no_transformer(device):
    model, table, columns = (
        small_model("lightgbm").fit(X, y),
        as_table(X),
        Columns(np.arange(4), 4, 1),
    )
    explainer, result = Explainer(read(model).ensemble, Request(np.arange(1))), Dense(table, 4)
    explainer.explain(table, columns, result, RunOptions(choose_engine(device), 1))
    expected = model.predict(X, pred_contrib=True)
    assert_close(result.values, expected[:, :-1])
    assert_close(explainer.expected_value(columns, 1), expected[0, -1])
