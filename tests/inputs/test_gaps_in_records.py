"""A record's None is the gap that the model was trained with, which may be None or NaN."""

import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.ensemble import BaggingRegressor
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, OrdinalEncoder, StandardScaler
from transformer_helpers import assert_close, one_hot, people, small_model, totals

from skshap_gpu import ShapTransformer, TreeExplainer

WITH_NAN, Y = people()
WITH_NAN = WITH_NAN.drop(columns="owns home")
WITH_NAN.loc[WITH_NAN.index[::5], "town"] = np.nan
Y = Y + 5 * WITH_NAN["job"].isna().to_numpy() - 3 * WITH_NAN["town"].isna().to_numpy()
RECORDS = [
    {key: None if pd.isna(cell) else cell for key, cell in record.items()}
    for record in WITH_NAN.to_dict("records")
]
X = WITH_NAN.assign(job=pd.Series([r["job"] for r in RECORDS], WITH_NAN.index, object))
NO_JOB = next(row for row, record in enumerate(RECORDS) if record["job"] is None)


def for_text(*steps):
    return make_column_transformer(
        (make_pipeline(*steps), ["job", "town"]), (SimpleImputer(), ["age", "job_years"])
    )


def unchanged(table):
    return table


def as_array(table):
    return table.to_numpy(object)


STEPS = {
    "one-hot": lambda: [one_hot(0, handle_unknown="error")],
    "ordinal": lambda: [for_text(OrdinalEncoder(encoded_missing_value=-1))],
    "past an imputer": lambda: [for_text(SimpleImputer(strategy="constant"), OneHotEncoder())],
    "imputed": lambda: [
        make_column_transformer(
            (SimpleImputer(missing_values=None, strategy="most_frequent"), ["job"]),
            remainder="passthrough",
        ),
        make_column_transformer(
            (OneHotEncoder(sparse_output=False), [0, 3]), (SimpleImputer(), [1, 2])
        ),
    ],
    "past a function": lambda: [FunctionTransformer(unchanged), one_hot(0)],
}


def assert_records_add_up(model, table):
    expected = model.predict(table)
    without_rows = ShapTransformer(model).fit()
    for transformer in (
        ShapTransformer(model).fit(table),
        pickle.loads(pickle.dumps(without_rows)),
    ):
        assert_close(totals(transformer, RECORDS), expected)
        assert_close(totals(transformer, [RECORDS[NO_JOB]]), expected[NO_JOB])
    against = ShapTransformer(model, background=RECORDS)
    assert_close(against.fit().expected_value_, expected.mean())
    assert_close(against.fit_transform(RECORDS).sum(axis=1) + expected.mean(), expected)


@pytest.mark.parametrize("steps", STEPS)
def test_each_column_gets_its_own_gap(steps):
    assert_records_add_up(make_pipeline(*STEPS[steps](), small_model("forest")).fit(X, Y), X)


def test_a_polars_null_is_none():
    table = pytest.importorskip("polars").DataFrame(RECORDS)
    assert_records_add_up(make_pipeline(one_hot(0), small_model("forest")).fit(table, Y), table)


def test_none_stays_in_text_columns_where_steps_cannot_be_traced():
    table = X.assign(town=pd.Series([r["town"] for r in RECORDS], X.index, object))
    encode = make_column_transformer((OneHotEncoder(), [1, 3]), (SimpleImputer(), [0, 2]))
    model = make_pipeline(FunctionTransformer(as_array), encode, small_model("forest"))
    assert_records_add_up(model.fit(table, Y), table)


@pytest.mark.parametrize("steps", [[], [FunctionTransformer()]], ids=["bare", "after a step"])
def test_the_trees_may_have_learnt_none(steps):
    model = small_model("histogram", categorical_features=["job", "town"])
    assert_records_add_up(make_pipeline(*steps, model).fit(X, Y), X)


def test_the_explainers_rows_and_maskers_keep_none():
    model = make_pipeline(one_hot(0), small_model("forest")).fit(X, Y)
    explainer, expected = TreeExplainer(model), model.predict(X)
    for row in (RECORDS[NO_JOB], X.iloc[NO_JOB]):
        assert_close(explainer.shap_values(row).sum() + explainer.expected_value, expected[NO_JOB])
    masker = pytest.importorskip("shap").maskers.Independent(X, len(X))
    assert_close(TreeExplainer(model, masker).expected_value, expected.mean())


def test_a_record_for_members_that_were_trained_on_an_array():
    X = pd.DataFrame(np.random.default_rng(0).random((40, 2)), columns=["a", "b"])
    model = make_pipeline(StandardScaler(), BaggingRegressor(n_estimators=2)).fit(X, X.a)
    fitted = ShapTransformer(model).fit(X)
    assert np.array_equal(fitted.transform(X.iloc[0].to_dict()), fitted.transform(X[:1]))
