"""Sparse matrices, reasons and summaries agree with the dense values, whatever the batch size."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.tree import DecisionTreeRegressor
from transformer_helpers import classes_of, numbers, people, quick, small_model

from skshap_gpu import ShapTransformer

PEOPLE, SCORE = people()
COLUMN_OPTIONS = [
    {},
    {"include_bias": True},
    {"interactions": True},
    {"interactions": 3, "include_bias": True},
    {"interactions": [(0, 70), (2, 1)]},
    {"feature_groups": {"both": [0, 70], "idle": [5, 6]}, "interactions": True},
    {"outputs": [2, 0], "include_bias": True},
    {"background": 20},
    {"attribution": "banzhaf"},
]
BATCH_SIZES = ["auto", 1, 37]


def mostly_idle(n_rows=120):
    """Of 90 features, the model can use only the first three and the last."""
    X, y = numbers(n_rows)
    wide = np.zeros((n_rows, 90))
    wide[:, [0, 1, 2, 89]] = X
    return wide, classes_of(y, [0, 1, 2])


def fitted(device, **options):
    X, y = mostly_idle()
    model = small_model("lightgbm", "Classifier").fit(X, y)
    return ShapTransformer(model, device=device, random_state=0, **options).fit(X), X


@pytest.mark.parametrize("options", COLUMN_OPTIONS, ids=str)
def test_sparse_output_and_summaries_follow_every_column_option(options, device):
    transformer, X = fitted(device, **options)
    dense = transformer.transform(X)
    for batch_size in BATCH_SIZES:
        transformer.set_params(sparse_output=True, batch_size=batch_size)
        matrix = transformer.transform(sparse.csr_matrix(X))
        matrix.check_format(full_check=True)
        assert matrix.format == "csr"
        assert matrix.nnz < dense.size / 8
        assert_allclose(matrix.toarray(), dense, rtol=0, atol=1e-6)

        summary = transformer.summarize(X)
        assert summary.count == len(X)
        assert_array_equal(summary.feature_names, transformer.get_feature_names_out())
        assert_allclose(summary.mean, dense.mean(axis=0), rtol=0, atol=1e-6)
        assert_allclose(summary.mean_abs, abs(dense).mean(axis=0), rtol=0, atol=1e-6)


def test_sparse_output_keeps_float32_and_takes_no_rows():
    transformer, X = fitted("cpu", sparse_output=True)
    assert transformer.transform(X.astype(np.float32)).dtype == np.float32
    assert transformer.transform(X[:0]).shape == (0, 270)


@pytest.mark.parametrize("include_bias", [False, True])
def test_a_model_without_a_split(include_bias, device):
    X, _ = numbers(9, 70)
    model = DecisionTreeRegressor().fit(X, np.full(9, 2.0))
    transformer = ShapTransformer(model, include_bias=include_bias, device=device).fit(X)
    dense = transformer.transform(X)
    assert_array_equal(transformer.summarize(X).mean, dense[0])
    assert_array_equal(transformer.top_features(X, 2)[0], [["x0", "x1"]] * 9)
    assert_array_equal(transformer.set_params(sparse_output=True).transform(X).toarray(), dense)


def test_out_of_fold_values_can_be_sparse():
    X, y = mostly_idle()
    options = {"cv": 3, "random_state": 0, "include_bias": True}
    matrix = quick(sparse_output=True, **options).fit_transform(X, y)
    assert sparse.issparse(matrix)
    assert_array_equal(matrix.toarray(), quick(**options).fit_transform(X, y))


@pytest.mark.slow
def test_a_dense_result_that_cannot_fit_names_sparse_output():
    X = sparse.random(50, 3_000_000, 1e-6, "csr", random_state=np.random.default_rng(0))
    model = DecisionTreeRegressor(max_depth=2).fit(X, np.arange(50))
    transformer, many = ShapTransformer(model).fit(), sparse.vstack([X] * 4000, "csr")
    with pytest.raises(MemoryError, match="sparse_output=True"):
        transformer.transform(many)
    matrix = transformer.set_params(sparse_output=True).transform(many)
    totals = np.ravel(matrix.sum(axis=1)) + transformer.expected_value_
    assert_allclose(totals[-50:], model.predict(X), atol=1e-4)


@pytest.mark.parametrize("direction", ["abs", "positive", "negative"])
@pytest.mark.parametrize(("k", "exclude"), [(2, ()), (6, ["x1", 3]), (3, "x0"), (80, {89})])
def test_reasons_are_the_largest_of_the_dense_values(k, exclude, direction, device):
    transformer, X = fitted(device)
    values = transformer.shap_values(X)
    scores = {"abs": abs(values), "positive": values, "negative": -values}[direction].copy()
    if direction != "abs":
        scores[scores <= 0] = -np.inf
    listed = [exclude] if isinstance(exclude, str) else exclude
    scores[:, [int(str(member).lstrip("x")) for member in listed]] = -np.inf
    order = np.argsort(-scores, axis=1, kind="stable")[:, :k]
    is_found = np.take_along_axis(scores, order, 1) > -np.inf
    for batch_size in BATCH_SIZES:
        transformer.set_params(batch_size=batch_size)
        names, top = transformer.top_features(X, k, direction, exclude)
        assert_array_equal(top, np.where(is_found, np.take_along_axis(values, order, 1), np.nan))
        assert_array_equal(names, np.where(is_found, np.char.add("x", order.astype(str)), None))


def test_an_unknown_name_cannot_be_excluded():
    with pytest.raises(ValueError, match=r"exclude refers to 'agee'.*'age'"):
        quick().fit(PEOPLE, SCORE).top_features(PEOPLE, exclude=["agee"])


def segment_labels():
    text = PEOPLE["job"]
    yield pytest.param(text, id="text with gaps")
    yield pytest.param(text.astype("category"), id="category")
    yield pytest.param(text.tolist(), id="list")
    yield pytest.param(PEOPLE["job_years"].to_numpy(), id="floats with gaps")
    yield pytest.param(PEOPLE["age"].astype("Int64").mask(text.isna()), id="nullable integers")
    yield pytest.param(PEOPLE["owns home"].to_numpy(), id="flags")
    yield pytest.param(pd.Timestamp(2020, 1, 1) + pd.to_timedelta(PEOPLE["age"], "D"), id="dates")


@pytest.mark.parametrize("by", list(segment_labels()))
def test_a_summary_by_segment_is_that_of_groupby(by, device):
    transformer = quick(device=device).fit(PEOPLE, SCORE)
    values = pd.DataFrame(transformer.transform(PEOPLE))
    labels = pd.Series(by).reset_index(drop=True)
    grouping = {"by": labels, "dropna": False, "observed": True}
    sizes = values.groupby(**grouping).size()
    for batch_size in BATCH_SIZES:
        summary = transformer.set_params(batch_size=batch_size).summarize(PEOPLE, by=by)
        assert list(summary.segments) == [None if pd.isna(s) else s for s in sizes.index]
        assert_array_equal(summary.count, sizes)
        assert_allclose(summary.mean, values.groupby(**grouping).mean(), atol=1e-12)
        assert_allclose(summary.mean_abs, values.abs().groupby(**grouping).mean(), atol=1e-12)


@pytest.mark.parametrize("by", ["job", ["town"], ("owns home", "job")], ids=str)
def test_a_weighted_summary_by_named_columns(by, device):
    transformer = quick(device=device, include_bias=True, batch_size=37).fit(PEOPLE, SCORE)
    values, weights = transformer.transform(PEOPLE), PEOPLE["age"].to_numpy() - 18
    summary = transformer.summarize(PEOPLE, by=by, sample_weight=weights)
    labels = PEOPLE[[by] if by == "job" else list(by)].astype(object).to_numpy(na_value=None)
    assert summary.count.sum() == len(PEOPLE)
    for k, segment in enumerate(summary.segments):
        rows = (labels == np.array(segment, object)).all(axis=1)
        mean = np.average(values[rows], 0, weights[rows])
        assert_allclose(summary.mean[k], mean, atol=1e-12)
        assert_allclose(summary.mean_abs[k], np.average(abs(values[rows]), 0, weights[rows]))
        variance = np.average((values[rows] - mean) ** 2, 0, weights[rows])
        assert_allclose(summary.std[k], variance**0.5, atol=1e-6)
    assert not summary.std[:, -1].any()


def test_odd_weights_and_names_in_a_summary():
    transformer = quick().fit(PEOPLE, SCORE)
    whole = transformer.summarize(PEOPLE, sample_weight=np.full(len(PEOPLE), 1e308))
    assert_allclose(whole.std, transformer.transform(PEOPLE).std(axis=0))
    by_town = transformer.summarize(PEOPLE, "town", PEOPLE["town"] != "east")
    assert np.isnan(by_town.mean).all(axis=1).tolist() == [True, False, False]
    with pytest.raises(ValueError, match="none negative"):
        transformer.summarize(PEOPLE, sample_weight=-PEOPLE["age"])
    with pytest.raises(ValueError, match="name columns of X"):
        transformer.summarize(PEOPLE, by=["town", "country"])
    with pytest.raises(ValueError, match="could be a label for each row"):
        transformer.summarize(PEOPLE[:2], by=["job", "age"])
    labels = np.array(["job", "age"])
    assert transformer.summarize(PEOPLE[:2], by=labels).segments.tolist() == ["age", "job"]


@pytest.mark.slow
def test_a_summary_that_would_not_fit_is_refused_at_once():
    rows = np.zeros((1_000_000, 300), np.int8)
    model = small_model("forest").fit(*numbers(50, 300))
    with pytest.raises(MemoryError, match=r"1,000,000 segments by 45,150 columns.*fewer"):
        ShapTransformer(model, interactions=True).fit().summarize(rows, by=np.arange(len(rows)))


def test_segments_from_polars_and_ordered_categories():
    polars = pytest.importorskip("polars")
    transformer = quick().fit(PEOPLE, SCORE)
    plain = transformer.summarize(PEOPLE, by=PEOPLE["town"])
    assert_array_equal(
        transformer.summarize(PEOPLE, by=polars.Series(PEOPLE["town"].tolist())).mean, plain.mean
    )
    order = ["south", "west", "north", "east"]
    ordered = transformer.summarize(PEOPLE, by=pd.Categorical(PEOPLE["town"], order, ordered=True))
    assert list(ordered.segments) == ["south", "north", "east"]
    assert_array_equal(ordered.mean, plain.mean[::-1])


@pytest.mark.parametrize("by", ["country", PEOPLE["town"][:5], PEOPLE[["town", "job"]]])
def test_segments_need_one_label_for_each_row(by):
    with pytest.raises(ValueError, match="one label for each of X's 240 rows"):
        quick().fit(PEOPLE, SCORE).summarize(PEOPLE, by=by)


def test_no_rows_have_no_summary():
    with pytest.raises(ValueError, match="no rows"):
        quick().fit(PEOPLE, SCORE).summarize(PEOPLE[:0])


@pytest.mark.slow
def test_summaries_and_reasons_never_hold_every_value():
    X, y = numbers(500, 40)
    transformer = quick(device="cpu").fit(X, y)
    rows = np.resize(X.astype(np.float32), (2_000_000, 40))
    for job in (transformer.summarize, lambda rows: transformer.top_features(rows, 1)):
        tracemalloc.start()
        job(rows)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < rows.nbytes / 3


def test_a_pandas_result_wraps_the_array_without_a_copy():
    X, y = numbers(500, 40)
    transformer = quick(device="cpu").fit(X, y).set_output(transform="pandas")
    rows = np.resize(X, (200_000, 40))
    tracemalloc.start()
    frame = transformer.transform(rows)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert frame.shape == rows.shape
    assert peak < 1.3 * rows.nbytes


def test_gpu_arrays_give_results_on_the_host(cupy):
    transformer, X = fitted("cuda", sparse_output=True)
    by = np.arange(len(X)) % 3
    on_gpu = transformer.summarize(cupy.asarray(X), by=cupy.asarray(by))
    assert_allclose(on_gpu.mean_abs, transformer.summarize(X, by=by).mean_abs, atol=1e-12)
    assert (transformer.transform(cupy.asarray(X)) != transformer.transform(X)).nnz == 0


def test_a_masked_weight_is_a_gap():
    weights = np.ma.masked_equal(np.arange(len(PEOPLE)), 3)
    with pytest.raises(ValueError, match="sample_weight must be finite"):
        quick().fit(PEOPLE, SCORE).summarize(PEOPLE, sample_weight=weights)
