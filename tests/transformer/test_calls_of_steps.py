"""The trials call a pipeline's steps a few times, and a fold's model does not repeat them."""

import numpy as np
import pandas as pd
import pytest
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from transformer_helpers import numbers, small_model

from skshap_gpu import ShapSelector, ShapTransformer

ROWS, Y = numbers()
X = pd.DataFrame(ROWS, columns=list("abcd"))
WITH_TEXT = X.assign(d=pd.Series(np.resize(["x", "y", "z"], len(X)), dtype=object))
ROW_TRIAL, COLUMN_TRIAL = 4, 2  # the calls that a step of unknown kind costs


class Doubler(TransformerMixin, BaseEstimator):
    def fit(self, X, y=None):
        return self

    def fit_transform(self, X, y=None):
        return 2 * X

    def transform(self, X):
        return 2 * X


@pytest.fixture
def calls_of(monkeypatch):
    def watch(kind):
        calls, transform = [], kind.transform

        def counted(self, X, *args, **kwargs):
            calls.append(len(X))
            return transform(self, X, *args, **kwargs)

        counted.__module__ = transform.__module__
        monkeypatch.setattr(kind, "transform", counted)
        return calls

    return watch


def test_an_unknown_step_is_tried_once(calls_of):
    calls = calls_of(Doubler)
    transformer = ShapTransformer(make_pipeline(Doubler(), small_model("lightgbm"))).fit(X, Y)
    assert len(calls) == 1 + ROW_TRIAL + COLUMN_TRIAL
    calls.clear()
    transformer.transform(pd.concat([X] * 10))
    assert calls == [10 * len(X)]


def test_folds_do_not_repeat_the_trials(calls_of):
    calls, model = calls_of(Doubler), make_pipeline(Doubler(), small_model("lightgbm"))
    ShapTransformer(model, cv=4).fit_transform(X, Y)
    # Each fold takes two calls to match its features with the whole model's, and one to explain.
    assert len(calls) == 1 + ROW_TRIAL + COLUMN_TRIAL + 3 * 4
    calls.clear()
    ShapSelector(model, cv=4).fit(X, Y)
    # Each fold's held-out rows are both explained and taken as the background.
    assert len(calls) == 1 + ROW_TRIAL + COLUMN_TRIAL + 2 * 4


@pytest.mark.parametrize(
    ("library", "name", "n_trials"),
    [
        ("category_encoders", "OneHotEncoder", 1),
        ("feature_engine.encoding", "OneHotEncoder", 1),
        ("skrub", "TableVectorizer", 0),
    ],
)
def test_well_known_encoders_need_no_trial_on_rows(calls_of, library, name, n_trials):
    kind = getattr(pytest.importorskip(library), name)
    model = make_pipeline(kind(), small_model("lightgbm")).fit(WITH_TEXT, Y)
    calls = calls_of(kind)
    ShapTransformer(model, feature_groups="input").fit(WITH_TEXT)
    assert sum(n_rows != len(X) for n_rows in calls) == n_trials


def test_a_users_step_inside_a_table_vectorizer_is_tried():
    centre = FunctionTransformer(lambda column: column - column.mean())
    model = make_pipeline(
        pytest.importorskip("skrub").TableVectorizer(numeric=centre), small_model("lightgbm")
    )
    with pytest.raises(ValueError, match="reads other rows"):
        ShapTransformer(model).fit(X, Y)


def test_a_step_that_needs_the_users_index_is_traced():
    rows = X.rename_axis("id")
    step = FunctionTransformer(lambda frame: frame.reset_index().drop(columns="id"))
    model = make_pipeline(step, small_model("lightgbm"))
    assert ShapTransformer(model, feature_groups="input").fit(rows, Y).transform(rows).shape[1] == 4
