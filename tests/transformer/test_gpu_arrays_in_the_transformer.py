"""The options that handle rows outside the engine, given rows that are on a GPU."""

import numpy as np
import pytest
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from transformer_helpers import assert_close, numbers, quick, small_model

from skshap_gpu import ShapTransformer

OPTIONS = [
    {"cv": 2, "include_bias": True},
    {"background": 9, "model_output": "probability"},
    {"interactions": 2, "feature_groups": {"both": [0, 3]}},
]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_training_and_options(cupy, device, options):
    X, y = numbers()
    y, weight = 1 * (y > 1), 1 + X[:, 0] ** 2
    transformer = quick(device=device, random_state=0, **options)
    expected = transformer.fit_transform(X, y, sample_weight=weight)
    values = transformer.fit_transform(
        cupy.asarray(X), cupy.asarray(y), sample_weight=cupy.asarray(weight)
    )
    assert isinstance(values, cupy.ndarray)
    assert_close(values.get(), expected)
    assert_close(transformer.top_features(cupy.asarray(X), 2)[1], transformer.top_features(X, 2)[1])


def test_a_pipeline(cupy):
    X, y = numbers()
    transformer = ShapTransformer(make_pipeline(StandardScaler(), small_model("forest")).fit(X, y))
    assert_close(transformer.fit_transform(cupy.asarray(X)).get(), transformer.transform(X))


def test_numeric_labels_and_refused_values(cupy):
    X, y = numbers()
    X[:, 0] = 7 * X[:, 0].round() + 14
    model = small_model("histogram", categorical_features=[0]).fit(X, y)
    X[::9, 0] = 5
    transformer = ShapTransformer(model).fit(X)
    assert_close(transformer.transform(cupy.asarray(X)).get(), transformer.transform(X))
    with pytest.raises(ValueError, match="infinity"):
        ShapTransformer(small_model("forest")).fit(X, y).transform(cupy.full((3, 4), np.inf))
