"""The rows, backgrounds and models that a script written for shap may pass."""

import numpy as np
import pandas as pd
import pytest
from brute_force import shapley
from face_helpers import ARRAY, SCORE, TARGETS, X, assert_same, fitted
from scipy import sparse
from sklearn.base import clone
from sklearn.ensemble import BaggingClassifier, VotingRegressor
from sklearn.feature_extraction.text import CountVectorizer, HashingVectorizer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from transformer_helpers import NO_WARNINGS, one_hot, people, run_without, small_model

from skshap_gpu import ShapTransformer, TreeExplainer

pytestmark = NO_WARNINGS
ROWS = X[:6]


@pytest.fixture
def shap():
    return pytest.importorskip("shap")


def with_categories():
    frame, y = people()
    frame = frame.assign(job=frame["job"].str.len(), rank=np.arange(len(y)) % 4 * 10 + 5)
    return frame.astype({"town": "category", "rank": "category"}), y + 5 * (frame["rank"] == 15)


@pytest.mark.parametrize("data", [None, X[50:70], ARRAY[50:70]], ids=["none", "frame", "array"])
@pytest.mark.parametrize("library", ["lightgbm", "xgboost", "catboost", "forest"])
def test_frames_arrays_and_lists_by_turns(library, data, device):
    explainer = TreeExplainer(fitted(library, "regression"), data, device=device)
    expected = explainer.shap_values(ROWS)
    for rows in (
        ARRAY[:6],
        ARRAY[:6].tolist(),
        ARRAY[:6].astype(np.float32),
        ROWS.astype("Float64"),
    ):
        found = explainer.shap_values(rows)
        assert found.dtype == expected.dtype
        assert_same(found, expected)
    assert explainer.shap_values(X[:0]).shape == (0, 4)


@pytest.mark.parametrize("task", TARGETS)
@pytest.mark.parametrize("library", ["lightgbm", "forest"])
def test_a_single_row(library, task, device):
    explainer = TreeExplainer(fitted(library, task), device=device)
    values, pairs = explainer.shap_values(ROWS)[2], explainer.shap_interaction_values(ROWS)[2]
    for row in (X.iloc[2], ARRAY[2], ARRAY[2].tolist(), X.iloc[2].to_dict()):
        assert_same(explainer.shap_values(row), values)
        assert_same(explainer.shap_interaction_values(row), pairs)


@pytest.mark.parametrize("task", TARGETS)
def test_the_explanation_of_a_single_row(task, shap):
    model = fitted("forest", task)
    assert_same(
        TreeExplainer(model).shap_values(X.iloc[2]),
        shap.TreeExplainer(model).shap_values(X.iloc[2]),
    )
    found, expected = TreeExplainer(model)(X.iloc[2]), TreeExplainer(model)(ROWS)[2]
    for name in ("values", "base_values", "data"):
        assert_same(getattr(found, name), getattr(expected, name))
    assert found.feature_names == list(X)


@pytest.mark.parametrize("library", ["lightgbm", "xgboost", "catboost"])
def test_categories_need_no_data(library, device):
    frame, y = with_categories()
    extra = {
        "xgboost": {"enable_categorical": True},
        "catboost": {"cat_features": ["town", "rank"]},
    }
    model = small_model(library, **extra.get(library, {})).fit(frame, y)
    explainer = TreeExplainer(model, device=device)
    for limit in (None, 100):
        values = explainer.shap_values(frame, tree_limit=limit)
        assert np.abs(values[:, -1]).max() > 0.01
        assert_same(values.sum(axis=1) + explainer.expected_value, model.predict(frame))
    if library != "xgboost" or hasattr(model.get_booster(), "get_categories"):  # it has labels
        for row in (3, int(frame["job"].isna().argmax())):
            assert_same(explainer.shap_values(frame.iloc[row]), values[row])


def test_a_model_that_stores_only_codes_takes_the_frames_levels():
    frame = X.assign(d=pd.Categorical.from_codes(np.arange(len(X)) % 3, [2, 0, 1]))
    codes = frame.assign(d=frame["d"].cat.codes).to_numpy()
    model = small_model("lightgbm").fit(codes, SCORE + 3 * codes[:, 3], categorical_feature=[3])
    for data in (None, codes[:9]):
        explainer = TreeExplainer(model, data)
        assert_same(explainer.shap_values(frame), explainer.shap_values(codes))


@pytest.mark.parametrize("kind", [sparse.csr_matrix, sparse.csc_matrix])
def test_sparse_rows_give_sparse_values_for_lightgbm(kind, device):
    model, rows = fitted("lightgbm", "binary"), kind(ARRAY[:6].clip(0))
    found = TreeExplainer(model, device=device).shap_values(rows)
    expected = model.booster_.predict(rows, pred_contrib=True)[:, :-1]
    assert type(found) is type(expected)
    assert_same(found.toarray(), expected.toarray())
    by_class = TreeExplainer(fitted("lightgbm", "multiclass"), device=device)
    assert_same(by_class.shap_values(rows), by_class.shap_values(rows.toarray()))


@pytest.mark.parametrize("library", ["lightgbm", "xgboost"])
def test_the_explanation_of_sparse_rows(library, shap):
    model, rows = fitted(library, "regression"), sparse.csr_matrix(ARRAY[:6].clip(0))
    found, expected = TreeExplainer(model)(rows), shap.TreeExplainer(model)(rows)
    assert type(found.values) is type(expected.values)
    assert_same(*(sparse.csr_matrix(e.values).toarray() for e in (found, expected)))
    assert_same(found.base_values, expected.base_values)


def test_a_dmatrix(shap, device):
    xgboost = pytest.importorskip("xgboost")
    booster = fitted("xgboost", "regression").get_booster()
    rows = ROWS.mask(ROWS > 1).mask(ROWS < -1, 0)
    matrix = xgboost.DMatrix(rows)
    found = TreeExplainer(booster, device=device)(matrix)
    assert_same(found.values, booster.predict(matrix, pred_contribs=True)[:, :-1])
    np.testing.assert_array_equal(found.data, rows)
    assert found.feature_names == list(X)
    with pytest.raises(ValueError, match="another order"):
        TreeExplainer(booster).shap_values(xgboost.DMatrix(ROWS.iloc[:, ::-1]))


@pytest.mark.parametrize("reordered", [False, True])
def test_a_dmatrix_with_categories(reordered):
    xgboost = pytest.importorskip("xgboost")
    pytest.importorskip("pyarrow")
    frame, y = with_categories()
    booster = small_model("xgboost", enable_categorical=True).fit(frame, y).get_booster()
    if reordered:
        frame["town"] = frame["town"].cat.reorder_categories(["south", "east", "north"])
    matrix = xgboost.DMatrix(frame, enable_categorical=True)
    expected = booster.predict(matrix, pred_contribs=True)[:, :-1]
    assert_same(TreeExplainer(booster).shap_values(matrix), expected)


def test_a_pool():
    catboost = pytest.importorskip("catboost")
    explainer = TreeExplainer(fitted("catboost", "binary"))
    for rows in (ROWS, ARRAY[:6]):
        assert_same(explainer.shap_values(catboost.Pool(rows)), explainer.shap_values(ROWS))
    quantized = catboost.Pool(X)
    quantized.quantize()
    for pool in (quantized, catboost.Pool(ROWS.assign(d="text"), cat_features=["d"])):
        with pytest.raises(TypeError, match="Pass the frame or array"):
            explainer.shap_values(pool)


def test_a_table_is_used_whole_and_a_masker_gives_the_rows_it_kept(shap):
    model = fitted("xgboost", "regression")
    whole = TreeExplainer(model, X)
    assert whole.data.shape == X.shape
    assert_same(whole.shap_values(ROWS), shapley(model.predict, ROWS, X)[..., 0])
    for table in (X, ARRAY):
        masker = shap.maskers.Independent(table, max_samples=100)
        expected = shap.TreeExplainer(model, table).shap_values(ROWS)
        assert_same(TreeExplainer(model, masker).shap_values(ROWS), expected)


def test_a_masker_of_a_frame_with_categories(shap):
    frame, y = with_categories()
    model = small_model("lightgbm").fit(frame, y)
    found = TreeExplainer(model, shap.maskers.Independent(frame[:40]))(frame[:6])
    assert_same(found.values, TreeExplainer(model, frame[:40]).shap_values(frame[:6]))
    assert found.data[:, 4].tolist() == frame["town"][:6].tolist()


@pytest.mark.parametrize("table", [X, ARRAY], ids=["frame", "array"])
def test_a_kmeans_summary_is_weighted(table, shap, device):
    model, summary = fitted("xgboost", "regression"), shap.kmeans(table, 5)
    counts = np.rint(summary.weights * len(X)).astype(int)
    repeated = pd.DataFrame(np.repeat(summary.data, counts, axis=0), columns=X.columns)
    explainer = TreeExplainer(model, summary, device=device)
    for limit in (None, -1):
        found = explainer.shap_values(ROWS, tree_limit=limit)
        assert_same(found, shapley(model.predict, ROWS, repeated)[..., 0])
        assert_same(explainer.expected_value, model.predict(repeated).mean())


def test_one_reference_row():
    model, median = fitted("forest", "regression"), X.median()
    expected = shapley(model.predict, ROWS, median.to_frame().T)[..., 0]
    for data in (median, median.to_numpy(), {"mean": median.to_numpy()}):
        assert_same(TreeExplainer(model, data).shap_values(ROWS), expected)


def test_the_background_is_a_copy():
    data = ARRAY[:20].copy()
    explainer = TreeExplainer(fitted("lightgbm", "regression"), data)
    before = explainer.shap_values(ROWS)
    data[:] = 0
    assert_same(explainer.shap_values(ROWS, tree_limit=-1), before)


def test_pipelines_wrappers_and_files(tmp_path, device):
    frame, y = people()
    fitted("lightgbm", "regression").booster_.save_model(tmp_path / "model.txt")
    members = [("one", small_model("lightgbm")), ("other", small_model("forest"))]
    scaled = make_pipeline(StandardScaler(), small_model("forest")).fit(X, SCORE)
    for model, rows in [
        (make_pipeline(one_hot(0), small_model("histogram")).fit(frame, y), frame[:6]),
        (VotingRegressor(members).fit(ARRAY, SCORE), ARRAY[:6]),
        ([scaled, clone(scaled).fit(X[:90], SCORE[:90])], ROWS),
        (tmp_path / "model.txt", ROWS),
    ]:
        explainer, transformer = (
            TreeExplainer(model, device=device),
            ShapTransformer(model).fit(rows),
        )
        assert_same(explainer.shap_values(rows), transformer.shap_values(rows))
        assert_same(np.ravel(explainer.expected_value), transformer.expected_value_)


def test_a_series_with_gaps_in_text_and_in_numbers():
    frame, y = people()
    explainer = TreeExplainer(make_pipeline(one_hot(0), small_model("histogram")).fit(frame, y))
    rows = frame[frame.isna().any(axis=1)][:12]
    assert rows[["job", "job_years"]].isna().any().all()
    one_by_one = [explainer.shap_values(row) for _, row in rows.iterrows()]
    assert_same(one_by_one, explainer.shap_values(rows))


def test_a_bag_of_trees_keeps_both_classes():
    model = BaggingClassifier(n_estimators=3).fit(ARRAY, TARGETS["binary"])
    explainer = TreeExplainer(model)
    total = explainer.shap_values(ARRAY).sum(axis=1) + explainer.expected_value
    assert_same(total, model.predict_proba(ARRAY))


@pytest.mark.parametrize("step", [CountVectorizer(), HashingVectorizer(n_features=8)])
def test_documents_are_many_rows(step):
    texts = pd.Series(["good film", "bad film", "good plot", "dull plot"] * 5)
    model = make_pipeline(step, small_model("forest")).fit(texts, [1, 0, 2, 0] * 5)
    explainer = TreeExplainer(model)
    for documents in (texts, texts.tolist()):
        total = explainer.shap_values(documents).sum(axis=1) + explainer.expected_value
        assert_same(total, model.predict(texts))


def test_gpu_arrays_stay_there(cupy):
    explainer = TreeExplainer(fitted("forest", "binary"))
    found = explainer.shap_values(cupy.asarray(ARRAY))
    assert isinstance(found, cupy.ndarray)
    assert_same(found.get(), explainer.shap_values(ARRAY))


@pytest.mark.slow
def test_only_an_explanation_needs_shap():
    printed = run_without(
        ("shap", "pandas", "xgboost", "catboost", "matplotlib"),
        "from sklearn.tree import DecisionTreeRegressor as Tree\n"
        "from skshap_gpu import TreeExplainer\n"
        "explainer = TreeExplainer(Tree().fit([[0], [1]], [0, 2]))\n"
        "print(explainer.shap_values([[1]]), explainer.shap_interaction_values([[0]]))\n"
        "try: explainer([[1]])\n"
        "except ImportError as error: print(error)",
    )
    assert "[[1.]] [[[-1.]]]" in printed
    assert "pip install shap" in printed
