"""What a ``DMatrix`` or a ``Pool`` holds beside its rows, or in their place."""

import numpy as np
import pytest
from face_helpers import ARRAY, SCORE, X, assert_same, fitted

from skshap_gpu import TreeExplainer

xgb = pytest.importorskip("xgboost")


@pytest.mark.parametrize("task", ["regression", "multiclass"])
@pytest.mark.parametrize("library", ["xgboost", "catboost"])
def test_an_offset_goes_into_the_base(library, task):
    model, rows = fitted(library, task), X[:6]
    explainer, shape = TreeExplainer(model), (6,) if task == "regression" else (6, 3)
    usual = explainer.expected_value
    for offset in (np.ones(shape), np.random.default_rng(0).normal(size=shape)):
        if library == "xgboost":
            held = xgb.DMatrix(rows, base_margin=offset)
            expected = model.get_booster().predict(held, output_margin=True)
        else:
            held = pytest.importorskip("catboost").Pool(rows, baseline=offset)
            expected = model.predict(held, prediction_type="RawFormulaVal")
        values = explainer.shap_values(held)
        assert_same(values.sum(axis=1) + explainer.expected_value, expected)
        assert_same(explainer.model.predict(held), expected)
        explainer.assert_additivity(values, expected)
    explainer.shap_values(rows)
    assert_same(explainer.expected_value, usual)
    pytest.importorskip("shap")
    assert_same(explainer(held).base_values + values.sum(axis=1), expected)


def test_an_offset_that_cannot_be_followed():
    held, model = xgb.DMatrix(X[:6], base_margin=np.ones(6)), fitted("xgboost", "binary")
    with pytest.raises(ValueError, match="cannot follow"):
        TreeExplainer(model, X[:9], "probability").shap_values(held)
    with pytest.raises(ValueError, match="cannot follow"):
        TreeExplainer(model, held, "probability")
    with pytest.raises(ValueError, match="single xgboost model"):
        TreeExplainer(fitted("lightgbm", "binary")).shap_values(held)


def test_a_quantile_matrix_needs_the_bins_of_training():
    rows = np.where(ARRAY > -1, ARRAY, np.nan)
    trained = xgb.QuantileDMatrix(rows, SCORE, max_bin=16)
    booster = xgb.train({"max_bin": 16}, trained, 5)
    explainer = TreeExplainer(booster)
    assert_same(explainer.shap_values(trained), explainer.shap_values(rows))
    same_bins = xgb.QuantileDMatrix(2 * rows[:9], ref=trained, max_bin=16)
    assert_same(explainer.shap_values(same_bins), explainer.shap_values(2 * rows[:9]))
    for use in (explainer.shap_values, lambda data: TreeExplainer(booster, data)):
        with pytest.raises(ValueError, match="ref= the training matrix"):
            use(xgb.QuantileDMatrix(rows[:9]))


def test_external_memory_is_refused(tmp_path):
    class Batches(xgb.DataIter):
        def reset(self):
            self.left = [ARRAY[:20], ARRAY[20:40]]

        def next(self, input_data):
            if not self.left:
                return False
            input_data(data=self.left.pop())
            return True

    batches = Batches(cache_prefix=str(tmp_path / "cache"))
    batches.reset()
    with pytest.raises(TypeError, match="external memory"):
        TreeExplainer(fitted("xgboost", "regression")).shap_values(xgb.DMatrix(batches))
