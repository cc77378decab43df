"""A newcomer's slips get an error that names the cause, and a remedy that works."""

import json
import pickle

import pytest
from sklearn.pipeline import make_pipeline
from transformer_helpers import (
    NO_WARNINGS,
    classes_of,
    numbers,
    one_hot,
    people,
    quick,
    small_model,
)

from skshap_gpu import ShapTransformer, TreeExplainer

X, Y = people()
TEXT = ["job", "town"]
FILLED = X.fillna({"job": "none"})
RECORD = json.loads(FILLED.iloc[0].to_json())


@pytest.fixture(scope="module")
def pipeline():
    return make_pipeline(one_hot(0), small_model("forest")).fit(X, Y)


@pytest.fixture(scope="module")
def catboost():
    """It splits on combinations of columns."""
    model = small_model("catboost", "Classifier", cat_features=TEXT, max_ctr_complexity=2, depth=6)
    return model.fit(FILLED, classes_of(Y, [0, 1]))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (X.iloc[0], r"frame\.iloc\[\[i\]\]"),
        (list(RECORD.values()), r"as \[X\]"),
        (json.dumps(RECORD), r"json\.loads\(X\)"),
    ],
)
def test_one_row_in_another_form(given, message, pipeline):
    for call in (ShapTransformer(pipeline).fit, ShapTransformer(pipeline).fit().transform):
        with pytest.raises((TypeError, ValueError), match=message):
            call(given)


def test_documents_without_a_vectorizer():
    with pytest.raises(ValueError, match="TfidfVectorizer"):
        quick().fit(FILLED["job"].tolist(), Y)


def test_a_background_is_blamed_for_its_own_faults(pipeline):
    for rows in (None, X):
        with pytest.raises(ValueError, match=r"^background .*extra column 'target'"):
            ShapTransformer(pipeline, background=X.assign(target=1)).fit(rows)
    with pytest.raises(ValueError, match=r"(?s)^The model cannot read the background.*as a frame"):
        ShapTransformer(pipeline, background=X.to_numpy()).fit(X)
    with pytest.raises(ValueError, match="pass the background as one"):
        ShapTransformer(pipeline, background=X.to_numpy()).fit()


def test_odd_columns_are_named():
    frame = X.drop(columns=TEXT)
    model = small_model("lightgbm").fit(frame, Y)
    with pytest.raises(ValueError, match=r"X has the extra column 'target'\."):
        TreeExplainer(model).shap_values(frame.assign(target=1))
    with pytest.raises(ValueError, match=r"^The background .* X lacks the column 'age'"):
        ShapTransformer(model, background=frame.drop(columns="age")).fit()


def test_a_record_or_a_method_in_the_wrong_place():
    rows, y = numbers()
    model = small_model("forest").fit(rows, y)
    with pytest.raises(ValueError, match="has no column names"):
        ShapTransformer(model).fit().transform(RECORD)
    with pytest.raises(TypeError, match="Pass the model itself"):
        TreeExplainer(model.predict, rows)


def test_nobody_is_sent_for_a_background_that_is_refused(catboost):
    for call in (
        lambda: ShapTransformer(catboost, model_output="probability").fit(),
        lambda: ShapTransformer(catboost, model_output="probability", background=FILLED).fit(),
        lambda: ShapTransformer(catboost).fit().loss_values(FILLED, Y > 3),
        lambda: TreeExplainer(catboost, model_output="log_loss"),
        lambda: TreeExplainer(catboost, FILLED, model_output="log_loss"),
    ):
        with pytest.raises(ValueError, match=r'"raw" and no background.*max_ctr_complexity=1'):
            call()


def test_catboost_is_not_trained_on_gaps():
    for listed in (TEXT, [1, 4]):
        with pytest.raises(ValueError, match="Column 'job' has missing values"):
            ShapTransformer(small_model("catboost", cat_features=listed)).fit(X, Y)


def test_catboosts_json_is_told_from_xgboosts(catboost, tmp_path):
    catboost.save_model(str(path := tmp_path / "model.json"), format="json")
    with pytest.raises(ValueError, match=r"CatBoost's JSON.*\.cbm"):
        ShapTransformer(path).fit()


@NO_WARNINGS
def test_catboosts_hashes_show_a_label_in_another_case(catboost):
    transformer = ShapTransformer(catboost).fit()
    transformer.transform([RECORD, RECORD | {"town": "west"}])
    with pytest.warns(UserWarning, match="'South ', which differs from the label 'south'"):
        transformer.transform(RECORD | {"town": "South "})


def test_labels_that_xgboost_stores_cannot_be_added_by_fit():
    pytest.importorskip("xgboost", minversion="3.1")
    frame = X[["age", "town"]].astype({"town": "category"})
    model = small_model("xgboost", enable_categorical=True).fit(frame, Y)
    transformer = pickle.loads(pickle.dumps(ShapTransformer(model).fit()))
    with pytest.raises(ValueError, match="set it to missing, or train the model again"):
        transformer.transform(RECORD | {"town": "west"})
