"""The same rows give the same values, whatever holds them."""

import datetime
import tracemalloc
from decimal import Decimal
from functools import cache

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse
from sklearn.ensemble import GradientBoostingRegressor
from transformer_helpers import (
    JOBS,
    LIBRARIES,
    assert_close,
    numbers,
    people,
    quick,
    small_model,
    totals,
)

from skshap_gpu import ShapTransformer

# Arrays


def counts():
    X = np.random.default_rng(0).integers(0, 4, (200, 5)).astype(float)
    return X, X[:, 0] * X[:, 1] - X[:, 4]


def read_only(X):
    X = X.copy()
    X.flags.writeable = False
    return X


def unaligned(X):
    return np.frombuffer(b"\0" + X.tobytes(), X.dtype, offset=1).reshape(X.shape)


DTYPES = ["f2", "f4", ">f4", ">f8", "longdouble", "i1", "u2", "i4", "u8", "O"]
ARRAYS = {
    **{dtype: lambda X, dtype=dtype: X.astype(dtype) for dtype in DTYPES},
    "fortran": np.asfortranarray,
    "strided": lambda X: np.repeat(X, 2, axis=1)[:, ::2],
    "backwards": lambda X: X[::-1, ::-1].copy()[::-1, ::-1],
    "read-only": read_only,
    "unaligned": unaligned,
    "masked": np.ma.masked_array,
    "lists": np.ndarray.tolist,
    "tuples": lambda X: tuple(map(tuple, X.astype(int).tolist())),
    "frame": pd.DataFrame,
    **{
        kind: getattr(sparse, kind)
        for kind in ("csr_matrix", "csc_matrix", "coo_matrix", "lil_matrix", "csr_array")
    },
    "sparse counts": lambda X: sparse.csr_matrix(X.astype(int)),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ARRAYS)
def test_any_array_gives_the_same_values(kind, device):
    X, y = counts()
    transformer = quick(device=device).fit(X, y)
    values = transformer.transform(ARRAYS[kind](X))
    assert values.dtype == (np.float32 if kind.endswith("f4") else np.float64)
    assert_close(values, transformer.transform(X))
    assert_close(quick(device=device, cv=None).fit_transform(ARRAYS[kind](X), y), values)


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("dtype", ["?", "f2", "i1", "O"])
def test_every_library_trains_on_any_dtype(library, dtype):
    X, y = counts()
    transformer = ShapTransformer(small_model(library)).fit((X > 1).astype(dtype), y)
    assert_close(totals(transformer, X > 1), transformer.estimator_.predict(1.0 * (X > 1)))


def test_masked_cells_and_none_are_gaps(device):
    X, y = counts()
    gaps = np.where(X == 2, np.nan, X)
    transformer = quick(device=device).fit(gaps, y)
    expected = transformer.transform(gaps)
    assert_array_equal(transformer.transform(np.ma.masked_equal(X.astype(int), 2)), expected)
    assert_array_equal(transformer.transform(np.where(X == 2, None, X).tolist()), expected)


def test_a_sparse_matrix_is_never_made_dense():
    X = sparse.random(4000, 5000, 0.002, "csr", random_state=np.random.default_rng(0))
    model = small_model("forest", max_depth=8).fit(X[:500], np.asarray(X[:500].sum(axis=1)).ravel())
    transformer = ShapTransformer(model, feature_groups={"all": range(5000)}, device="cpu")
    tracemalloc.start()
    values = transformer.fit_transform(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4000 * 5000  # a byte for each cell
    assert_close(values + transformer.expected_value_, model.predict(X))


def test_repeated_sparse_entries_are_summed_and_left_alone(device):
    X, y = counts()
    transformer = quick(device=device).fit(X, y)
    row = sparse.csr_matrix(([1.0, 3.0, 2.0], [1, 0, 1], [0, 3]), shape=(1, 5))
    assert_array_equal(transformer.transform(row), transformer.transform([[3, 3, 0, 0, 0]]))
    assert row.indices.tolist() == [1, 0, 1]


# Frames


def arrow_dtypes(frame):
    pytest.importorskip("pyarrow")
    return frame.convert_dtypes(dtype_backend="pyarrow")


def arrow_table(frame):
    return pytest.importorskip("pyarrow").Table.from_pandas(frame, preserve_index=False)


def polars_frame(frame, **dtypes):
    polars = pytest.importorskip("polars")
    cells = frame.astype(object).where(frame.notna(), None).to_dict("list")
    return polars.DataFrame(cells).cast({name: make(polars) for name, make in dtypes.items()})


def as_categories(frame):
    return frame.astype({"job": "category", "town": "category"})


FRAMES = {
    "category": as_categories,
    "other order": lambda f: f.astype({"job": pd.CategoricalDtype([*JOBS[::-1], "unused"])}),
    "string": lambda f: f.astype({"job": "string", "town": "string"}),
    "None for gaps": lambda f: f.astype(object).where(f.notna(), None),
    "pd.NA for gaps": lambda f: f.astype(object).where(f.notna(), pd.NA),
    "nullable": pd.DataFrame.convert_dtypes,
    "narrow": lambda f: f.astype({"age": "uint8", "job_years": "float32", "owns home": int}),
    "decimal": lambda f: f.assign(age=[Decimal(int(age)) for age in f["age"]]),
    "sparse column": lambda f: f.astype({"job_years": pd.SparseDtype(float)}),
    "arrow dtypes": arrow_dtypes,
    "arrow dictionary": lambda f: arrow_table(as_categories(f)).to_pandas(
        types_mapper=pd.ArrowDtype
    ),
    "pyarrow": arrow_table,
    "pyarrow batch": lambda f: arrow_table(f).to_batches()[0],
    "pyarrow dictionary": lambda f: arrow_table(as_categories(f)),
    "polars": polars_frame,
    "polars categorical": lambda f: polars_frame(f, job=lambda pl: pl.Categorical),
    "polars decimal": lambda f: polars_frame(f, age=lambda pl: pl.Decimal(9, 2)),
    "polars enum": lambda f: polars_frame(f, job=lambda pl: pl.Enum(JOBS)),
    "objects": pd.DataFrame.to_numpy,
    "lists": lambda f: f.to_numpy().tolist(),
}


@cache
def trained_on_people(library):
    return ShapTransformer(small_model(library)).fit(*people())


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
@pytest.mark.parametrize("kind", FRAMES)
def test_any_frame_gives_the_same_values_in_any_batch(kind, device):
    X, _ = people()
    transformer = trained_on_people("lightgbm").set_params(device=device)
    expected = transformer.transform(X)
    assert (expected != 0).any(axis=0).all()
    assert_array_equal(transformer.transform(FRAMES[kind](X)), expected)
    # Alone, a row with gaps makes columns that are empty, and of no particular type.
    for row in (0, X["job"].isna().argmax(), X["job_years"].isna().argmax()):
        alone = pd.DataFrame([X.iloc[row].to_dict()]).astype({"job": object})
        assert_array_equal(transformer.transform(FRAMES[kind](alone)), expected[[row]])


@pytest.mark.parametrize("kind", ["pandas", "pyarrow"])
def test_probabilities_of_narrow_columns_are_the_same_in_any_batch(kind, device):
    X, y = numbers()
    X = pd.DataFrame({"a": X[:, 0].astype("f4"), "b": (9 * X[:, 1]).astype("i1")})
    if kind == "pyarrow":
        X = arrow_table(X.astype({"b": "Int8"}).mask(X.max() == X))
    transformer = quick(background=9, model_output="probability", device=device).fit(X, y > 1)
    assert_array_equal(transformer.transform(X[:5]), transformer.transform(X)[:5])


@pytest.mark.parametrize("kind", FRAMES)
def test_any_frame_trains_the_same_model(kind):
    X, y = people()
    values = ShapTransformer(small_model("lightgbm"), cv=None).fit_transform(FRAMES[kind](X), y)
    assert_close(values, trained_on_people("lightgbm").set_params(device="cpu").transform(X))


@pytest.mark.parametrize("library", LIBRARIES[1:])
@pytest.mark.parametrize("kind", ["other order", "nullable", "polars", "pyarrow", "objects"])
def test_every_library_trains_on_text(library, kind):
    X, y = people()
    values = ShapTransformer(small_model(library), cv=None).fit_transform(FRAMES[kind](X), y)
    assert values[:, 1].std() > 0.2
    assert_close(values, trained_on_people(library).transform(X))


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_new_label_counts_as_missing(library):
    X, _ = people()
    transformer = trained_on_people(library)
    assert_array_equal(
        transformer.transform(X.assign(job="astronaut")),
        transformer.transform(X.assign(job=np.nan)),
    )


def test_a_new_label_is_named_if_the_model_takes_no_gaps():
    X, y = people()
    model = GradientBoostingRegressor(n_estimators=3)
    if model.__sklearn_tags__().input_tags.allow_nan:
        pytest.skip("this version takes gaps")
    transformer = ShapTransformer(model).fit(X[["age", "town"]], y)
    with pytest.raises(ValueError, match="'town' holds 'west', which is not among"):
        transformer.transform(X[["age"]].assign(town="west"))


ODD_LABELS = {
    "empty text": lambda codes: np.array(["", " ", 'a"b', "nan", "x\ny"])[codes],
    "integers": lambda codes: pd.Categorical(np.array([30, -4, 7, 2**40, 2**40 + 1])[codes]),
    "floats": lambda codes: pd.Categorical(codes / 4),
    "booleans": lambda codes: pd.Categorical(codes % 2 == 0),
    "intervals": lambda codes: pd.cut(codes, 5),
    "ordered": lambda codes: pd.Categorical.from_codes(codes, list("edabc"), ordered=True),
    "dates": lambda codes: pd.Categorical(pd.to_datetime(codes, unit="D")),
}


@pytest.mark.parametrize("library", ["lightgbm", "xgboost", "histogram"])
@pytest.mark.parametrize("kind", ODD_LABELS)
def test_labels_of_any_type(kind, library):
    codes = np.arange(200) % 5
    X = pd.DataFrame({"empty": None, "label": ODD_LABELS[kind](codes), "gaps": np.nan})
    if library == "histogram":  # which has no bins for a column without a value
        X = X[["label"]]
    y = 1.0 * (codes % 2)
    transformer = ShapTransformer(small_model(library, learning_rate=1)).fit(X, y)
    np.testing.assert_allclose(totals(transformer, X)[:, 0], y, atol=1e-3)
    assert_array_equal(transformer.transform(X.astype(object)), transformer.transform(X))


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize(
    "names", [["a b", "a_b", "c", "d"], ["a:b", "c[0]", "x<1", ""], ["é", "東京", " a", "b\tc"]]
)
def test_any_column_names(names, library):
    X, y = numbers()
    transformer = ShapTransformer(small_model(library)).fit(pd.DataFrame(X, columns=names), y)
    assert transformer.get_feature_names_out().tolist() == [f"shap_{name}" for name in names]
    expected = ShapTransformer(small_model(library)).fit(X, y).transform(X)
    assert_close(transformer.transform(pd.DataFrame(X, columns=names)), expected)


@pytest.mark.parametrize("kind", ["category", "nullable", "polars", "pyarrow"])
def test_zero_rows(kind, device):
    empty = FRAMES[kind](people()[0])[:0]
    transformer = trained_on_people("lightgbm").set_params(device=device)
    assert transformer.transform(empty).shape == (0, 5)
    assert transformer.shap_interaction_values(empty).shape == (0, 5, 5)
    assert transformer.top_features(empty)[0].shape == (0, 4)


def test_a_frame_keeps_its_index_and_is_left_alone(device):
    X, y = people()
    transformer = quick(cv=2, device=device).set_output(transform="pandas")
    for values in (transformer.fit_transform(X, y), transformer.transform(X)):
        assert values.index.equals(X.index)
        assert values.columns.tolist() == [f"shap_{name}" for name in X]
    pd.testing.assert_frame_equal(X, people()[0])


def test_float32_frames_give_float32():
    X, y = numbers()
    frame = pd.DataFrame(X.astype(np.float32), columns=list("abcd"))
    transformer = quick().fit(frame, y)
    assert transformer.transform(frame).dtype == np.float32
    assert transformer.transform(frame.astype({"a": float})).dtype == np.float64
    assert transformer.transform(arrow_table(frame)).dtype == np.float32


DATES = {
    "timestamps": lambda f: f.assign(age=pd.Timestamp("2020-01-01")),
    "zoned": lambda f: f.assign(age=pd.Timestamp("2020-01-01", tz="UTC")),
    "durations": lambda f: f.assign(age=pd.Timedelta(1, "D")),
    "objects": lambda f: f.assign(age=datetime.date(2020, 1, 1)),
    "pyarrow": lambda f: arrow_table(f.assign(age=datetime.date(2020, 1, 1))),
}


@pytest.mark.parametrize("kind", DATES)
def test_dates_are_refused_by_name(kind):
    X, y = people()
    with pytest.raises(TypeError, match=r"Column 'age' holds .* Convert it"):
        quick().fit(DATES[kind](X), y)
    with pytest.raises(TypeError, match=r"Column 'age' holds .* Convert it"):
        trained_on_people("lightgbm").transform(DATES[kind](X))


# Models that the user trained on labels


@pytest.mark.parametrize("kind", ["category", "None for gaps", "polars", "polars categorical"])
def test_none_is_a_label_where_scikit_learn_says_so(kind):
    X, y = people()
    X = X[["age", "job"]]
    train = X.assign(job=pd.Series(X["job"].where(X["job"].notna(), None), dtype=object))
    model = small_model("histogram", categorical_features=["job"]).fit(train, y)
    rows = X.astype({"job": "category"}) if kind == "category" else FRAMES[kind](X)
    assert_close(totals(ShapTransformer(model).fit(rows), rows), model.predict(rows))


@pytest.mark.parametrize("holder", [np.asarray, pd.DataFrame, lambda X: X.astype(object)])
def test_catboost_with_integer_labels(holder):
    X, y = counts()
    X = holder(X.astype(int) * 7)
    model = small_model("catboost", one_hot_max_size=9, cat_features=[0, 1]).fit(X, y)
    assert_close(totals(ShapTransformer(model).fit(X), X), model.predict(X))


def test_catboost_can_be_told_its_categories_at_fit():
    X, y = people()
    X = X.drop(columns="job")
    transformer = ShapTransformer(small_model("catboost", one_hot_max_size=9))
    transformer.fit(X, y, cat_features=["town"])
    assert_close(totals(transformer, X), transformer.estimator_.predict(X))


def test_categories_named_in_the_model_apply_to_any_frame():
    X, y = people()
    transformer = ShapTransformer(small_model("histogram", categorical_features=["job"]))
    assert_close(transformer.fit_transform(arrow_table(X), y), transformer.fit_transform(X, y))
    X, told = X.assign(age=X["age"] // 10), {"categorical_feature": ["age", "job", "town"]}
    batch = FRAMES["pyarrow batch"](X)
    assert_close(quick().fit_transform(batch, y, **told), quick().fit_transform(X, y, **told))


@pytest.mark.filterwarnings("ignore:X has feature names")
@pytest.mark.parametrize("library", ["lightgbm", "xgboost"])
def test_labels_are_refused_by_a_model_that_knows_only_codes(library):
    X, y = counts()
    transformer = ShapTransformer(small_model(library).fit(X, y)).fit(X)
    with pytest.raises(ValueError, match="Column 1 has a categorical dtype, but the model has no"):
        transformer.transform(pd.DataFrame(X).astype({1: "category"}))


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
def test_numbers_that_could_be_labels_or_codes_are_refused():
    X, y = people()
    X = as_categories(X).assign(age=pd.Categorical(X["age"] // 10))
    transformer = ShapTransformer(small_model("lightgbm").fit(X, y)).fit(X)
    with pytest.raises(ValueError, match="Column 0 has numbers as labels"):
        transformer.transform(X.to_numpy())


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
def test_large_integer_labels_are_told_apart_or_refused():
    y = np.arange(100.0) % 2
    X = pd.DataFrame({"id": 2**30 + y.astype(int)})
    transformer = quick().fit(X.astype("category"), y)
    assert_array_equal(transformer.transform(X.to_numpy()), transformer.transform(X))
    transformer.fit((X + 2**60).astype("category"), y)
    with pytest.raises(ValueError, match="'id' has labels too large"):
        transformer.transform(X + 2.0**60)
