"""Dicts and documents give the values that a table gives."""

import collections
import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse
from sklearn.feature_extraction import DictVectorizer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.pipeline import make_pipeline
from transformer_helpers import (
    NO_WARNINGS,
    assert_close,
    numbers,
    one_hot,
    people,
    quick,
    small_model,
    totals,
)

from skshap_gpu import ShapTransformer, TreeExplainer

X, Y = people()
RECORDS = json.loads(X[X.columns[::-1]].assign(customer=7).to_json(orient="records"))
WORDS = np.random.default_rng(0).zipf(1.3, (300, 12)) % 200
DOCUMENTS = [" ".join(f"w{word}" for word in row) for row in WORDS]
HAS_SEVEN = (WORDS == 7).any(axis=1)


def fitted_elsewhere(library):
    frame = X.astype({"job": "category", "town": "category"})
    if library == "pipeline":
        return make_pipeline(one_hot(), small_model("xgboost")).fit(X, Y), X
    params = {"enable_categorical": True} if library == "xgboost" else {}
    return small_model(library, **params).fit(frame, Y), frame


@NO_WARNINGS
@pytest.mark.parametrize("library", ["lightgbm", "xgboost", "histogram", "pipeline"])
@pytest.mark.parametrize("has_rows", [False, True])
def test_records_are_matched_by_name(library, has_rows, device):
    if library == "xgboost":
        # Older ones do not keep their labels, or garble those outside ASCII.
        pytest.importorskip("xgboost", minversion="3.1" if has_rows else "3.4")
    model, frame = fitted_elsewhere(library)
    transformer = ShapTransformer(model, device=device).fit(frame if has_rows else None)
    expected, before = transformer.transform(frame), json.dumps(RECORDS)
    assert_array_equal(transformer.transform(RECORDS), expected)
    for row in range(25):  # some with None for a label, or for a number
        assert_array_equal(transformer.transform(RECORDS[row]), expected[row : row + 1])
    assert json.dumps(RECORDS) == before


def test_a_dictionary_of_keys_is_a_sparse_matrix():
    rows, y = numbers()
    expected = quick().fit(sparse.csr_array(rows), y).transform(rows)
    assert_array_equal(quick().fit(matrix := sparse.dok_array(rows), y).transform(matrix), expected)


def test_records_can_be_trained_on():
    records = json.loads(X.to_json(orient="records"))
    assert_array_equal(quick().fit_transform(records, Y), quick().fit_transform(X, Y))


@NO_WARNINGS
def test_a_model_without_names_takes_the_names_that_it_gives():
    rows, y = numbers()
    transformer = quick().fit(rows, y)
    record = {f"x{column}": rows[0, column] for column in (3, 1, 2, 0)}
    assert_array_equal(transformer.transform(record), transformer.transform(rows[:1]))


@pytest.mark.parametrize(
    ("records", "error", "message"),
    [
        ([RECORDS[0], {"age": 3}], ValueError, "Record 1 lacks the key 'job' and 3 more"),
        (collections.defaultdict(int, age=3), ValueError, "Record 0 lacks the key 'job'"),
        ([RECORDS[0], [1, 2]], TypeError, "Row 1 of X is a list"),
        (RECORDS[0] | {"age": "forty"}, ValueError, "age"),
        (X[:3].to_dict("list"), TypeError, "DataFrame"),
    ],
)
def test_bad_records_are_refused(records, error, message):
    with pytest.raises(error, match=message):
        quick().fit(X, Y).transform(records)


def classifier():
    return make_pipeline(TfidfVectorizer(), small_model("lightgbm", "Classifier"))


@pytest.mark.slow
@pytest.mark.parametrize("container", [list, tuple, np.array, pd.Series])
@pytest.mark.parametrize("is_fitted", [False, True])
def test_documents_reach_a_pipeline_as_they_are(container, is_fitted, device):
    model, documents = classifier().fit(DOCUMENTS, HAS_SEVEN), container(DOCUMENTS)
    transformer = ShapTransformer(model if is_fitted else classifier(), device=device)
    values = transformer.fit_transform(documents, HAS_SEVEN)
    assert_close(values, model.predict(DOCUMENTS, pred_contrib=True).toarray()[:, :-1])
    assert set(transformer.top_features(documents, 1)[0].ravel()) == {"w7"}
    assert_array_equal(transformer.set_params(batch_size=7).transform(documents), values)


def test_documents_need_no_rows_at_fit_and_can_be_a_background_or_be_folded():
    model = classifier().fit(DOCUMENTS, HAS_SEVEN)
    margins = model.predict(DOCUMENTS, raw_score=True)
    assert_close(totals(ShapTransformer(model).fit(), DOCUMENTS), margins)
    for background in (DOCUMENTS[:20], pd.Series(DOCUMENTS[:20])):
        transformer = ShapTransformer(model, background=background).fit(DOCUMENTS)
        assert_close(transformer.expected_value_, margins[:20].mean())
    by_input = ShapTransformer(classifier(), cv=3, feature_groups="input")
    assert by_input.fit_transform(DOCUMENTS, HAS_SEVEN).shape == (300, 1)


def test_a_single_text_is_refused():
    transformer = ShapTransformer(classifier()).fit(DOCUMENTS, HAS_SEVEN)
    with pytest.raises(TypeError, match=r"list of documents, such as \[X\]"):
        transformer.transform(DOCUMENTS[0])


def test_a_step_that_takes_dicts_gets_them():
    counts = [dict(collections.Counter(document.split())) for document in DOCUMENTS]
    model = make_pipeline(DictVectorizer(), small_model("forest")).fit(counts, HAS_SEVEN)
    for transformer in (ShapTransformer(model).fit(counts), ShapTransformer(model).fit()):
        assert_close(totals(transformer, counts), model.predict(counts))
        assert transformer.top_features(counts[0], 1)[0].tolist() == [["w7"]]


def test_groups_follow_a_table_vectorizer():
    skrub = pytest.importorskip("skrub")
    frame = X.assign(seen=pd.Timestamp(2020, 1, 1) + pd.to_timedelta(X["age"] * 40, "D"))
    model = make_pipeline(skrub.TableVectorizer(), small_model("histogram")).fit(frame, Y)
    by_input = ShapTransformer(model, feature_groups="input").fit(frame)
    assert list(by_input.get_feature_names_out()) == [f"shap_{name}" for name in frame]
    values = ShapTransformer(model).fit_transform(frame)
    plain = pd.DataFrame(values, columns=model[0].get_feature_names_out())
    expected = [plain[model[0].input_to_outputs_[name]].sum(axis=1) for name in frame]
    assert_close(by_input.transform(frame), np.transpose(expected))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (pd.DataFrame({"body": DOCUMENTS[:1]}), r"a frame.*X\['body'\]"),
        ({"body": DOCUMENTS[0], "id": 3}, r"a record.*\['body'\]"),
        ([{"body": DOCUMENTS[0]}], r"Row 0 .*\[record\['body'\]"),
        ([DOCUMENTS[0], None], 'Row 1 of X is None.*"" for a missing one'),
        ([DOCUMENTS[:1]], "Row 0 of X is a list"),
        (np.array([DOCUMENTS[:1]]), r"X\[:, 0\]"),
    ],
)
def test_a_vectorizer_is_given_nothing_but_documents(given, message):
    model = classifier().fit(DOCUMENTS, HAS_SEVEN)
    for call in (
        ShapTransformer(model).fit,
        ShapTransformer(classifier()).fit,
        ShapTransformer(model).fit().transform,
        TreeExplainer(model).shap_values,
        lambda rows: ShapTransformer(
            model, background=[rows] if type(rows) is dict else rows
        ).fit(),
    ):
        with pytest.raises(TypeError, match=message):
            call(given)


def test_a_vectorizer_with_a_function_takes_what_that_does():
    tokens = [document.split()[: 5 + row % 7] for row, document in enumerate(DOCUMENTS)]
    model = make_pipeline(TfidfVectorizer(analyzer=list), small_model("forest"))
    transformer = ShapTransformer(model.fit(tokens, HAS_SEVEN)).fit(tokens)
    found = transformer.transform(tokens).sum(axis=1) + transformer.expected_value_
    assert_close(found, model.predict(tokens))
    with pytest.raises(TypeError, match="a frame"):
        transformer.transform(pd.DataFrame({"body": tokens[:1]}))


@NO_WARNINGS
@pytest.mark.parametrize("kind", ["path", "pipeline"])
def test_fit_matches_records_to_a_fitted_models_names(kind, tmp_path):
    model, frame = fitted_elsewhere("lightgbm" if kind == "path" else kind)
    if kind == "path":  # which has "owns_home" for "owns home"
        model.booster_.save_model(model := tmp_path / "model.txt")
    expected = ShapTransformer(model, background=frame[:9]).fit(frame).transform(frame)
    for transformer in (
        ShapTransformer(model, background=RECORDS[:9]).fit(),
        ShapTransformer(model, background=9).fit(RECORDS[:9]),
    ):
        assert_close(transformer.transform(frame), expected)
        assert_close(transformer.transform(RECORDS), expected)
        assert transformer.transform([]).shape == (0, expected.shape[1])
