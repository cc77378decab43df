"""A pipeline that the transformer trains reads labels by the same rules as a bare model."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, OrdinalEncoder
from transformer_helpers import assert_close, small_model, totals

from skshap_gpu import ShapTransformer

RNG = np.random.default_rng(0)
X = pd.DataFrame(
    {"age": RNG.integers(20, 40, 200), "answer": RNG.choice(["Yes", "No", "Maybe"], 200)}
).astype({"answer": object})
Y = X["age"] / 10 + 3 * (X["answer"] == "Yes")
MISSPELT = X.assign(answer=" " + X["answer"].str.lower())


def on_text(*steps):
    chosen = make_column_selector(dtype_exclude="number")
    return make_column_transformer((make_pipeline(*steps), chosen), remainder="passthrough")


def one_hot(**options):
    return OneHotEncoder(handle_unknown="ignore", sparse_output=False, **options)


def pipeline(*steps):
    return make_pipeline(*steps, small_model("lightgbm"))


ENCODERS = {
    "one-hot": lambda: on_text(one_hot()),
    "ordinal": lambda: on_text(OrdinalEncoder()),
    "imputed": lambda: on_text(SimpleImputer(strategy="constant"), one_hot()),
    "category_encoders": lambda: pytest.importorskip("category_encoders").TargetEncoder(),
    "feature-engine": lambda: pytest.importorskip("feature_engine.encoding").MeanEncoder(),
}


@pytest.mark.parametrize("kind", ENCODERS)
def test_another_spelling_is_read_as_the_label_that_it_can_mean(kind):
    transformer = ShapTransformer(pipeline(ENCODERS[kind]())).fit(X, Y)
    given = MISSPELT.copy()
    for each in (transformer, pickle.loads(pickle.dumps(transformer))):
        assert_array_equal(each.transform(given), transformer.transform(X))
    pd.testing.assert_frame_equal(given, MISSPELT)


HOLDERS = {
    "categories": lambda frame: frame.astype({"answer": "category"}),
    "strings": lambda frame: frame.astype({"answer": "string"}),
    "objects": lambda frame: frame.to_numpy(),
    "records": lambda frame: frame.to_dict("records"),
    "polars": lambda frame: pytest.importorskip("polars").DataFrame(frame.to_dict("list")),
}


@pytest.mark.parametrize("kind", HOLDERS)
def test_another_spelling_in_any_kind_of_table(kind):
    hold, step = HOLDERS[kind], make_column_transformer((one_hot(), [1]), remainder="passthrough")
    transformer = ShapTransformer(pipeline(step)).fit(hold(X), Y)
    assert_array_equal(transformer.transform(hold(MISSPELT)), transformer.transform(hold(X)))


def test_gaps_and_new_labels_stay_as_they_are():
    def with_others(frame):
        return frame.assign(
            answer=pd.Series([*frame["answer"][:160], *[None, np.nan] * 20], dtype=object)
        )

    y = Y + np.r_[np.zeros(160), [5, -5] * 20]
    transformer = ShapTransformer(pipeline(on_text(one_hot()))).fit(with_others(X), y)
    clean, misspelt = with_others(X), with_others(MISSPELT)
    clean.loc[0, "answer"] = misspelt.loc[0, "answer"] = "Never"
    assert_close(totals(transformer, misspelt), transformer.estimator_.predict(clean))


def test_a_spelling_of_two_labels_is_an_error():
    rows = X.assign(answer=X["answer"].replace("Maybe", "YES"))
    with pytest.raises(ValueError, match="could be either"):
        ShapTransformer(pipeline(on_text(one_hot()))).fit(rows, Y).transform(MISSPELT)


@pytest.mark.parametrize("case", ["fitted by the user", "listed labels", "after a function"])
def test_other_encoders_follow_their_own_rules(case):
    steps = {
        "fitted by the user": [one_hot()],
        "listed labels": [one_hot(categories=[["No", "Yes"]])],
        "after a function": [FunctionTransformer(lambda f: f.replace("No", "Yes")), one_hot()],
    }[case]
    model = pipeline(on_text(*steps))
    transformer = ShapTransformer(model.fit(X, Y) if "user" in case else model).fit(X, Y)
    assert_close(totals(transformer, MISSPELT), transformer.estimator_.predict(MISSPELT))


def test_a_search_over_a_pipeline_reads_other_spellings():
    transformer = ShapTransformer(GridSearchCV(pipeline(on_text(one_hot())), {}, cv=2)).fit(X, Y)
    assert_array_equal(transformer.transform(MISSPELT), transformer.transform(X))


# ---- Numbers that have become text ----

STRAY = X.assign(age=X["age"].astype(str).astype(object).mask(X.index == 3, "?"))
UNSOUND = {kind: lambda make=make: pipeline(make()) for kind, make in ENCODERS.items()} | {
    "after a function": lambda: pipeline(FunctionTransformer(np.array), OrdinalEncoder()),
    "in a search": lambda: GridSearchCV(pipeline(on_text(one_hot())), {}, cv=2),
}


@pytest.mark.parametrize("kind", UNSOUND)
def test_an_encoder_is_not_trained_on_numbers_as_text(kind):
    with pytest.raises(ValueError, match=r"'age' holds numbers as text, beside '\?'"):
        ShapTransformer(UNSOUND[kind]()).fit(STRAY, Y)


@pytest.mark.parametrize("case", ["converted", "dropped", "listed", "categories", "the user's"])
def test_numbers_as_text_that_are_dealt_with(case):
    def convert(frame):
        return frame.assign(age=pd.to_numeric(frame["age"], errors="coerce"))

    in_order = OrdinalEncoder(categories=[[*map(str, range(20, 40)), "?"]])
    steps = {
        "converted": [FunctionTransformer(convert), on_text(one_hot())],
        "dropped": [make_column_transformer((one_hot(), ["answer"]))],
        "listed": [make_column_transformer((in_order, ["age"]))],
    }.get(case, [on_text(one_hot())])
    model, rows = pipeline(*steps), STRAY.astype("category") if case == "categories" else STRAY
    transformer = ShapTransformer(model.fit(rows, Y) if "user" in case else model).fit(rows, Y)
    assert_close(totals(transformer, rows), transformer.estimator_.predict(rows))
