import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from model_zoo import CASES, lgb_model, numbers, xgb_model
from reader_helpers import read
from scipy import sparse
from sklearn.tree import DecisionTreeRegressor

from skshap_gpu import ShapTransformer
from skshap_gpu._models._verify import check_reading

MISTAKES = {
    "strict for loose": lambda f: {"threshold": np.nextafter(f.threshold, -np.inf)},
    "loose for strict": lambda f: {"threshold": np.nextafter(f.threshold.astype("f"), np.inf)},
    "precision": lambda f: {"float32_input": not f.float32_input},
    "missing side": lambda f: {"missing_left": ~f.missing_left},
    "zero is a number": lambda f: {"zero_is_missing": np.zeros_like(f.zero_is_missing)},
    "shifted codes": lambda f: {"categories": f.categories + 1},
    "negative codes": lambda f: {"truncates_negatives": not f.truncates_negatives},
    "intercept": lambda f: {"base": f.base + 1e-3},
    "scale": lambda f: {"value": f.value * 1.001},
    "outputs": lambda f: {"tree_output": np.arange(f.n_trees) % f.n_outputs},
    "extra output": lambda f: {"base": np.append(f.base, 0)},
}


@pytest.mark.parametrize(
    ("name", "mistake"),
    [
        ("xgb_on_thresholds", "strict for loose"),
        ("xgb_on_thresholds", "loose for strict"),
        ("xgb_on_thresholds", "precision"),
        ("xgb_binary_with_gaps", "missing side"),
        ("xgb_binary_with_gaps", "intercept"),
        ("xgb_labels", "shifted codes"),
        ("xgb_dart", "scale"),
        ("xgb_parallel_trees_per_class", "outputs"),
        ("lgb_on_thresholds", "strict for loose"),
        ("lgb_on_thresholds", "precision"),
        ("lgb_zero_as_missing", "zero is a number"),
        ("lgb_codes", "negative codes"),
        ("lgb_codes", "extra output"),
        ("skl_tree_on_thresholds", "precision"),
        ("skl_histogram_labels", "shifted codes"),
        ("cat_on_borders", "strict for loose"),
        ("cat_leafwise_labels", "shifted codes"),
    ],
)
def test_a_wrong_conversion_is_caught(name, mistake):
    model, X, _ = CASES[name]()
    reading = read(model, X)
    wrong = replace(reading.forest, **MISTAKES[mistake](reading.forest))
    with pytest.raises(ValueError, match="do not reproduce its predictions"):
        check_reading(model, replace(reading, forest=wrong))


@pytest.mark.parametrize("offset", [0, np.nan])
def test_a_subclass_that_predicts_otherwise_is_caught(offset):
    class Clipped(DecisionTreeRegressor):
        def predict(self, X):
            return super().predict(X).clip(0) + offset

    with pytest.raises(ValueError, match="Clipped has a predict of its own"):
        ShapTransformer(Clipped(max_depth=3).fit(*numbers())).fit()


@pytest.mark.parametrize("intercept", [0, 1e6])
def test_float32_rounding_over_thousands_of_trees_is_no_alarm(intercept):
    X, y = numbers(40)
    model = xgb_model(n_estimators=1, num_parallel_tree=3000, max_depth=1, learning_rate=1)
    read(model.fit(X, y + intercept))


def test_a_wide_model_is_probed_a_few_rows_at_a_time():
    X, y = numbers()
    model = lgb_model().fit(X, y)
    reading = read(model)
    shapes = []

    def predict(rows, predict=model.booster_.predict, **options):
        shapes.append(rows.shape)
        return predict(rows[:, :4], **options)

    model.booster_.predict = predict
    wide = replace(reading, forest=replace(reading.forest, n_features=10**6))
    tracemalloc.start()
    check_reading(model, wide)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100e6
    assert sum(n_rows for n_rows, _ in shapes) >= 64


def test_a_wide_sparse_model():
    X, y = numbers()
    wide = sparse.hstack([sparse.csr_matrix((len(y), 100_000)), X], format="csr")
    assert read(DecisionTreeRegressor(max_depth=2).fit(wide, y)).forest.n_features == 100_004
