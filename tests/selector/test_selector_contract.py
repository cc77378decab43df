"""What the selector takes and returns, what it refuses, and how it fits into scikit-learn."""

import datetime
import pickle
import pickletools
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import sklearn
from scipy import sparse
from sklearn.base import clone
from sklearn.decomposition import PCA
from sklearn.ensemble import IsolationForest
from sklearn.exceptions import NotFittedError
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.impute import KNNImputer
from sklearn.model_selection import GroupKFold, LeaveOneOut
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils import estimator_checks
from transformer_helpers import NO_WARNINGS, numbers, one_hot, people, small_model

from skshap_gpu import ShapSelector

X = numbers(300, 5)[0]
y = X @ [1, 1, 1, 0, 1]
PEOPLE, INCOME = people(400)
PEOPLE.insert(1, "noise", np.random.default_rng(0).random(400).astype(np.float32))
REAL = [name for name in PEOPLE if name != "noise"]


def quick(**params):
    selector = ShapSelector(**{"cv": 2, "random_state": 0} | params)
    return selector.set_params(estimator__n_estimators=10, estimator__learning_rate=0.4)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_check_estimator():
    results = estimator_checks.check_estimator(quick(), on_fail=None)
    assert len(results) > 40
    assert [(r["check_name"], r["exception"]) for r in results if r["status"] == "failed"] == []


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "check",
    [
        "check_dataframe_column_names_consistency",
        "check_get_feature_names_out_error",
        "check_transformer_get_feature_names_out_pandas",
        "check_set_output_transform_pandas",
    ],
)
def test_feature_names_and_set_output(check):
    getattr(estimator_checks, check)("ShapSelector", quick())


@NO_WARNINGS
@pytest.mark.parametrize("kind", ["pandas", "numbered", "polars", "arrow", "batch", "records"])
def test_a_frame_s_columns_come_back_as_they_were(kind):
    frame = PEOPLE.astype({"town": "category", "age": "Int16"})
    if kind == "numbered":
        frame = frame.set_axis(range(10, 16), axis=1)
    expected = frame.drop(columns=frame.columns[1])
    if kind in ("polars", "arrow", "batch"):
        pyarrow = pytest.importorskip("pyarrow")
        holder = pyarrow.RecordBatch if kind == "batch" else pyarrow.Table
        frame, expected = (holder.from_pandas(f, preserve_index=False) for f in (frame, expected))
    if kind == "polars":
        frame, expected = map(pytest.importorskip("polars").from_arrow, (frame, expected))
    if kind == "records":
        frame = frame.to_dict("records")
        fitted = quick().fit(frame, INCOME)
        assert list(fitted.transform(dict(reversed(frame[0].items())))) == REAL
        return
    chosen = quick().fit_transform(frame, INCOME)
    assert type(chosen) is type(frame)
    assert chosen.equals(expected)


def test_an_arrow_table_can_come_back_as_a_pandas_frame():
    table = pytest.importorskip("pyarrow").Table.from_pandas(PEOPLE, preserve_index=False)
    fitted, expected = quick().fit(table, INCOME), table.to_pandas()[REAL]
    with sklearn.config_context(transform_output="pandas"):
        assert fitted.transform(table).equals(expected)
    assert fitted.set_output(transform="pandas").transform(table).equals(expected)


@pytest.mark.parametrize(
    "make", [np.float32, np.ma.masked_invalid, sparse.csc_array, sparse.coo_matrix]
)
def test_a_matrix_s_columns_come_back_as_they_were(make):
    chosen, expected = quick().fit_transform(make(X), y), make(X[:, [0, 1, 2, 4]])
    assert (type(chosen), chosen.dtype) == (type(expected), expected.dtype)
    assert abs(chosen - expected).max() == 0


@pytest.mark.parametrize("make", [np.array, pd.DataFrame, sparse.csr_matrix])
def test_keeping_nothing_warns(make):
    with pytest.warns(UserWarning, match="No features were selected"):
        chosen = quick().fit_transform(make(X), np.full(300, 0.5))
    assert (type(chosen), chosen.shape) == (type(make(X)), (300, 0))


def test_a_pipeline_s_inputs_are_selected():
    pipeline = make_pipeline(one_hot(0), small_model("lightgbm", learning_rate=0.4))
    frame = PEOPLE.assign(day=pd.Timestamp("2020-01-01"), tags=[["a", "b"]] * 400)
    weights = {"lgbmregressor__sample_weight": 1 + np.arange(400) % 2}
    fitted = ShapSelector(pipeline, cv=2, random_state=0).fit(frame, INCOME, **weights)
    assert fitted.get_feature_names_out().tolist() == ["age", "job", "job_years", "town"]
    assert not hasattr(pipeline[0], "transformers_")


def test_metadata_routing_and_early_stopping():
    given = {"groups": np.arange(300) % 30, "sample_weight": 1 + np.arange(300) % 2}
    expected = quick(cv=GroupKFold(2)).fit(X, y, X_val=X[:50], y_val=y[:50], **given).scores_
    with sklearn.config_context(enable_metadata_routing=True):
        pipeline = make_pipeline(quick(cv=GroupKFold(2)), "passthrough")
        pipeline.fit(X, y, X_val=X[:50], y_val=y[:50], **given)
    np.testing.assert_array_equal(pipeline[0].scores_, expected)


def test_a_pickle_holds_plain_values_and_a_format_number(capsys):
    fitted = quick(verbose=True).fit(PEOPLE, INCOME)
    assert "400/400" in capsys.readouterr().err
    data = pickle.dumps(fitted)
    named = {text for _, text, _ in pickletools.genops(data) if "skshap_gpu" in str(text)}
    assert named == {"skshap_gpu"}
    assert pickle.loads(data).transform(PEOPLE).equals(PEOPLE[REAL])
    assert clone(pickle.loads(data)).get_params() == fitted.get_params()
    with pytest.raises(ValueError, match="format 2"):
        ShapSelector().__setstate__(fitted.__getstate__() | {"_format": 2})


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
def test_a_pickle_of_format_1_loads():
    """The sample is ``quick().fit(PEOPLE, INCOME)``, and is never to be replaced."""
    sample = Path(__file__).parents[1] / "pickles" / "selector_format_1.pkl"
    loaded = pickle.loads(sample.read_bytes())
    assert loaded.transform(PEOPLE).equals(PEOPLE[REAL])
    assert clone(loaded).fit(PEOPLE, INCOME).get_feature_names_out().tolist() == REAL


def test_other_columns_are_refused_and_a_failed_fit_leaves_nothing():
    fitted = quick().fit(numbered := pd.DataFrame(X), y)
    with pytest.raises(ValueError, match="the table given to fit"):
        fitted.transform(numbered.iloc[:, ::-1])
    with pytest.raises(ValueError, match="one entry for each"):
        fitted.fit(X, y[1:])
    with pytest.raises(NotFittedError):
        fitted.transform(X)


@pytest.mark.parametrize(
    ("params", "fit_params", "message"),
    [
        ({"alpha": 0}, {}, "alpha must be"),
        ({"alpha": np.nan}, {}, "alpha must be"),
        ({"max_features": 0.5}, {}, "max_features must be"),
        ({"cv": None}, {}, "cv must be .*2 or more"),
        ({"cv": LeaveOneOut()}, {}, "no test set of cv has two"),
        ({"cv": [(range(200), range(100, 300))]}, {}, "its own test rows"),
        ({"cv": GroupKFold(2)}, {"groups": np.arange(5)}, "inconsistent numbers"),
        ({"cv": [(range(9), range(9, 300))]}, {"groups": np.arange(5)}, "groups must"),
        ({"cv": [(range(9), range(9, 300))]}, {"groups": np.zeros(300)}, "fewer than 2"),
        ({"feature_groups": {"a": ["x9"]}}, {}, "not a feature"),
        ({}, {"sample_weight": -np.ones(300)}, "none negative"),
        ({}, {"init_score": np.ones(300)}, "an offset"),
        ({}, {"y": None}, "ShapSelector requires y"),
        ({"estimator": small_model("forest")}, {"y": X}, "one target"),
        ({"estimator": small_model("forest").fit(X, y)}, {}, "already fitted"),
        ({"estimator": IsolationForest()}, {}, "outlier detector"),
        ({"estimator": make_pipeline(PCA(), small_model("forest"))}, {}, "before the selector"),
        (
            {"estimator": make_pipeline(CountVectorizer(), small_model("forest"))},
            {"X": ["some words"] * 300},
            "Put the vectorizer before",
        ),
    ],
)
def test_refusals(params, fit_params, message):
    with pytest.raises(ValueError, match=message):
        ShapSelector(**params).fit(**{"X": X, "y": y} | fit_params)


def test_a_step_that_may_mix_columns_under_their_names_is_refused():
    model = make_pipeline(KNNImputer(), small_model("lightgbm"))
    with pytest.raises(ValueError, match="KNNImputer makes features from several"):
        ShapSelector(model, cv=2).fit(X, y)


@pytest.mark.parametrize(
    ("to_cell", "to_number"),
    [(datetime.date.fromordinal, datetime.date.toordinal), (lambda day: ("a",) * day, len)],
)
def test_objects_that_only_a_pipeline_can_read(to_cell, to_number):
    days = np.random.default_rng(0).integers(1, 30, len(X))
    frame = pd.DataFrame({"cells": list(map(to_cell, days.tolist())), "noise": X[:, 3]})
    step = FunctionTransformer(
        lambda rows: rows.assign(cells=rows["cells"].map(to_number)), feature_names_out="one-to-one"
    )
    selector = ShapSelector(make_pipeline(step, small_model("lightgbm")), cv=2)
    assert selector.fit(frame, days + X[:, 0]).get_support().tolist() == [True, False]
    with pytest.raises((TypeError, ValueError), match="Column 'cells' holds"):
        quick().fit(frame, y)


def test_groups_may_be_a_frame_of_one_column():
    groups = np.arange(len(X)) // 3
    scores = [quick().fit(X, y, groups=each).scores_ for each in (groups, pd.DataFrame(groups))]
    assert np.array_equal(*scores)


def test_a_ranker_is_refused_for_its_loss():
    ranker = pytest.importorskip("lightgbm").LGBMRanker(n_estimators=2, verbose=-1)
    with pytest.raises(ValueError, match="cannot work out 'lambdarank'"):
        ShapSelector(ranker).fit(X, (y > np.median(y)) * 1, group=[10] * 30)
