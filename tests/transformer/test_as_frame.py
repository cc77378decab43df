"""``top_features`` and ``summarize`` as frames say what their arrays do."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.pipeline import make_pipeline
from transformer_helpers import classes_of, numbers, one_hot, people, quick, small_model

from skshap_gpu import ShapTransformer


def test_reasons_have_the_index_and_the_values_of_x():
    X, y = people()
    X.index = pd.Index([f"applicant {i}" for i in range(len(X))], name="who")
    transformer = quick().fit(X, y)
    reasons = transformer.top_features(X, 3, "positive", as_frame=True)
    names, values = transformer.top_features(X, 3, "positive")
    rows, ranks = np.nonzero(~np.isnan(values))
    assert len(rows) < values.size
    assert list(reasons) == ["rank", "feature", "feature_value", "shap_value"]
    pd.testing.assert_index_equal(reasons.index, X.index[rows])
    assert_array_equal(reasons["rank"], ranks + 1)
    assert_array_equal(reasons["feature"], names[rows, ranks])
    assert_array_equal(reasons["shap_value"], values[rows, ranks])
    for (who, name), value in zip(reasons["feature"].items(), reasons.feature_value, strict=True):
        assert value == X.loc[who, name] or (pd.isna(value) and pd.isna(X.loc[who, name]))
    assert transformer.top_features(X[:0], as_frame=True).shape == (0, 4)
    record = transformer.top_features(X.iloc[0].to_dict(), 3, "positive", as_frame=True)
    assert record["feature"].tolist() == reasons.loc[["applicant 0"], "feature"].tolist()


@pytest.mark.parametrize("kind", [np.asarray, sparse.csr_matrix])
def test_reasons_of_an_array_and_several_classes(kind):
    X, y = numbers()
    transformer = quick(feature_groups={"both": [1, 2]}).fit(X, classes_of(y, [3, 5, 7]))
    reasons = transformer.top_features(kind(X[:9]), 2, as_frame=True)
    names, values = transformer.top_features(X[:9], 2)
    of_five = reasons[reasons["output"] == 5]
    assert_array_equal(of_five["shap_value"], values[..., 1].ravel())
    assert_array_equal(of_five["feature"], names[..., 1].ravel())
    first = reasons[reasons["feature"] == "x0"]
    assert_array_equal(first["feature_value"], X[first.index, 0])
    assert reasons.loc[reasons["feature"] == "both", "feature_value"].isna().all()


def test_reasons_of_a_pipeline_show_its_input():
    X, y = people()
    model = make_pipeline(one_hot(0), small_model("forest")).fit(X, y)
    reasons = ShapTransformer(model, feature_groups="input").fit(X).top_features(X, as_frame=True)
    towns = reasons.loc[reasons["feature"] == "town", "feature_value"]
    assert towns.tolist() == X.loc[towns.index, "town"].tolist() != []


def test_a_summary_has_a_row_for_each_segment_output_and_feature():
    X, y = people()
    transformer = quick(interactions=[("age", "town")], include_bias=True)
    transformer.fit(X, classes_of(y, list("xyz")))
    frame = transformer.summarize(X, by="town", as_frame=True)
    assert list(frame) == ["segment", "feature", "output", "mean", "mean_abs", "std", "count"]
    values = pd.DataFrame(transformer.transform(X), X.index, transformer.get_feature_names_out())
    for row in frame.itertuples():
        column = values.loc[X["town"] == row.segment, f"shap_{row.output}_{row.feature}"]
        expected = column.mean(), column.abs().mean(), column.std(ddof=0), len(column)
        assert_allclose([row.mean, row.mean_abs, row.std, row.count], expected, atol=1e-6)
    assert len(frame) == values.shape[1] * X["town"].nunique()
    assert "segment" not in transformer.summarize(X, as_frame=True)


@pytest.mark.parametrize("library", ["polars", "pyarrow"])
def test_frames_are_of_the_library_of_x(library):
    module = pytest.importorskip(library)
    X, y = people()
    X = X.astype({"town": str})
    rows = module.from_pandas(X) if library == "polars" else module.table(X)
    transformer = quick().fit(rows, y)
    reasons = transformer.top_features(rows, 2, as_frame=True)
    assert type(reasons) is type(rows)
    assert_array_equal(reasons["row"], np.arange(len(X)).repeat(2))
    assert transformer.top_features(rows[:0], as_frame=True).schema == reasons.schema
    towns = reasons.to_pandas().query("feature == 'town'")
    assert towns["feature_value"].tolist() == X["town"].iloc[towns["row"]].tolist() != []
    for by in ("job", ["job", "town"], "owns home"):
        summary = transformer.summarize(rows, by=by, as_frame=True)
        assert type(summary) is type(rows)
        assert_array_equal(summary["mean"], transformer.summarize(rows, by=by).mean.ravel())


def test_as_frame_is_a_flag():
    X, y = numbers()
    with pytest.raises(ValueError, match="as_frame must be True or False"):
        quick().fit(X, y).summarize(X, as_frame="pandas")


@pytest.mark.parametrize("library", ["polars", "pyarrow"])
def test_segments_that_a_library_has_no_type_for_are_text(library):
    X, y = people()
    X = X.reset_index(drop=True)
    module = pytest.importorskip(library)
    rows = module.from_pandas(X) if library == "polars" else module.table(X)
    summary = quick().fit(X, y).summarize(rows, by=pd.cut(X["age"], [0, 40, 99]), as_frame=True)
    assert set(summary.to_pandas()["segment"]) == {"(0, 40]", "(40, 99]"}
