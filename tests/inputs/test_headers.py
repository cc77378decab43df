"""Columns are told apart by their labels, whatever type those have."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from transformer_helpers import (
    LIBRARIES,
    assert_close,
    classes_of,
    numbers,
    quick,
    small_model,
    totals,
)

from skshap_gpu import ShapTransformer
from skshap_gpu._explain._selection import name_columns
from skshap_gpu._layout._columns import Columns

X, Y = numbers()
HEADERS = {
    "numbering": range(4),
    "integers": [10, 20, 30, 40],
    "shuffled": [2, 0, 3, 1],
    "dates": pd.date_range("2020-01-01", periods=4),
    "levels": pd.MultiIndex.from_product([["a", "b"], ["x", 1]]),
    "mixed": ["age", "pay", 0, 1],
}


def frame(kind):
    return pd.DataFrame(X, columns=HEADERS[kind])


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("kind", HEADERS)
def test_any_header_trains_and_its_order_is_kept(kind, library):
    transformer = ShapTransformer(small_model(library)).fit(frame(kind), Y)
    expected = ShapTransformer(small_model(library)).fit(X, Y).transform(X)
    assert not hasattr(transformer, "feature_names_in_")
    for loaded in (transformer, pickle.loads(pickle.dumps(transformer))):
        assert_close(loaded.transform(frame(kind)), expected)
        assert_close(loaded.transform(X), expected)
        with pytest.raises(ValueError, match="another order"):
            loaded.transform(frame(kind).iloc[:, ::-1])


@pytest.mark.parametrize("library", LIBRARIES[:3])
@pytest.mark.parametrize("kind", ["numbering", "integers", "shuffled", "levels", "mixed"])
def test_a_fitted_model_knows_its_header(kind, library):
    if (kind, library) == ("levels", "lightgbm"):
        pytest.skip("LightGBM refuses the commas")
    model = small_model(library).fit(frame(kind), Y)
    transformer = ShapTransformer(model).fit(frame(kind))
    assert_close(totals(transformer, frame(kind)), model.predict(frame(kind)))
    with pytest.raises(ValueError, match="another order"):
        ShapTransformer(model).fit(frame(kind).iloc[:, ::-1])


def test_other_tables_are_held_to_the_header():
    rows, other = frame("integers"), frame("integers").iloc[:, ::-1]
    with pytest.raises(ValueError, match=r"another order.*background"):
        quick(background=other).fit(rows, Y)
    with pytest.raises(ValueError, match=r"another order.*X_val"):
        quick().fit(rows, Y, X_val=other, y_val=Y)
    pipeline = ShapTransformer(make_pipeline(StandardScaler(), small_model("forest"))).fit(rows, Y)
    with pytest.raises(ValueError, match="another order"):
        pipeline.transform(other)
    with pytest.raises(ValueError, match="column 3 is 50, in place of 40"):
        pipeline.transform(rows.rename(columns={40: 50}))


def test_labels_that_say_nothing_are_read_by_position():
    transformer = quick().fit(frame("integers"), Y)
    assert_array_equal(transformer.transform(frame("numbering")), transformer.transform(X))
    model = small_model("xgboost").fit(pd.DataFrame(X, columns=list("abcd")), Y)
    transformer = ShapTransformer(model).fit(frame("integers"))
    assert_close(totals(transformer, frame("integers")), model.predict(X))


def test_mixed_labels_name_the_result():
    names = quick(feature_groups={"both": ["age", "pay"]}).fit(frame("mixed"), Y)
    assert names.get_feature_names_out().tolist() == ["shap_both", "shap_0", "shap_1"]


@pytest.mark.parametrize("is_fitted", [False, True])
@pytest.mark.parametrize("place", [0, 2, 4])
def test_a_rankers_query_column_gets_no_credit(place, is_fitted):
    rows = pd.DataFrame(X, columns=list("abcd")).assign(
        c=pd.Categorical(classes_of(Y, list("xyz")))
    )
    rows.insert(place, "qid", np.arange(len(X)) // 10)
    model, grades = (
        small_model("xgboost", "Ranker", enable_categorical=True),
        classes_of(Y, range(5)),
    )
    transformer = ShapTransformer(model.fit(rows, grades) if is_fitted else model).fit(rows, grades)
    matrix = pytest.importorskip("xgboost").DMatrix(
        rows.drop(columns="qid"), enable_categorical=True
    )
    theirs = transformer.estimator_.get_booster().predict(matrix, pred_contribs=True)[:, :-1]
    assert_close(transformer.transform(rows), np.insert(theirs, place, 0, axis=1))
    assert transformer.get_feature_names_out().tolist() == [f"shap_{name}" for name in rows]


def test_many_columns_of_one_name_are_numbered():
    columns = Columns(np.arange(5000), 5000, 1)
    names = name_columns(columns, ["a", "a_3", *["a"] * 4998], None)
    assert names[:4] == ["shap_a", "shap_a_3", "shap_a_2", "shap_a_4"]
    assert len(set(names)) == 5000
