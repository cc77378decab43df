import numpy as np
import pandas as pd
import pytest
from model_zoo import CASES, TOWNS, cat_case, cat_model, numbers, thirds, towns, with_cells
from reader_helpers import assert_reproduces, expected_value, read, sigmoid

from skshap_gpu._forest._links import LinkKind
from skshap_gpu._forest._trees import LEAF

catboost = pytest.importorskip("catboost")


def assert_is_read(model, X):
    reading = read(model, X)
    assert_reproduces(reading, *cat_case(model, X)[1:])
    return reading


@pytest.mark.parametrize("name", ["cat_on_borders", "cat_multiclass", "cat_integer_labels"])
def test_the_mean_is_the_library_s_bias(name):
    model, X, _ = CASES[name]()
    pool = catboost.Pool(X, cat_features=model.get_cat_feature_indices())
    bias = model.get_feature_importance(pool, type="ShapValues", thread_count=1)[0, ..., -1]
    np.testing.assert_allclose(expected_value(read(model, X)), bias, atol=1e-12)


def test_the_last_split_is_the_root():
    """Either order predicts the same, so only SHAP values can tell."""
    X, y = numbers()
    model = cat_model(iterations=1, depth=2).fit(X, X[:, 0] * (X[:, 0] > X[:, 1]) + 3 * X[:, 1])
    forest = read(model).forest
    top, below = forest.feature[:2]
    assert top != below

    def mean(node, known):
        if forest.left[node] == LEAF:
            return forest.value[node, 0]
        sides = [mean(child[node], known) for child in (forest.left, forest.right)]
        if forest.feature[node] in known:
            return sides[int(X[0, forest.feature[node]] > forest.threshold[node])]
        return np.average(sides, weights=forest.cover[[forest.left[node], forest.right[node]]])

    shap = (mean(0, [top]) - mean(0, []) + mean(0, [top, below]) - mean(0, [below])) / 2
    theirs = model.get_feature_importance(catboost.Pool(X, y), type="ShapValues", thread_count=1)
    assert shap == pytest.approx(theirs[0, top], abs=1e-12)


def test_the_cover_of_non_symmetric_trees():
    X, y = numbers()
    model = cat_model(grow_policy="Depthwise").fit(X, y)
    np.testing.assert_allclose(expected_value(assert_is_read(model, X)), model.predict(X).mean())


@pytest.mark.parametrize("nan_mode", ["Min", "Max", "Forbidden"])
def test_missing_values(nan_mode):
    X, y = numbers()
    train = X if nan_mode == "Forbidden" else with_cells(X, np.nan, 1, -1)
    assert_is_read(cat_model(nan_mode=nan_mode).fit(train, y), with_cells(X, np.nan))


@pytest.mark.parametrize("params", [{"depth": 0}, {"ignored_features": [0, 3]}])
def test_unused_features_keep_their_places(params):
    X, y = numbers()
    reading = assert_is_read(cat_model(**params).fit(X, y), X)
    assert reading.forest.n_features == 4
    assert reading.rules.feature_names is None


def test_the_logistic_link():
    model, X, margin = CASES["cat_binary_with_gaps"]()
    assert read(model).forest.link.kind is LinkKind.LOGISTIC
    np.testing.assert_allclose(sigmoid(margin[:, 0]), model.predict_proba(X)[:, 1])


@pytest.mark.parametrize("loss", ["MultiRMSE", "MultiLogloss"])
def test_two_targets(loss):
    X, _ = numbers()
    model = cat_model("CatBoostRegressor" if "RMSE" in loss else "CatBoostClassifier")
    model.set_params(loss_function=loss).fit(X, (X[:, :2] > 1).astype(int))
    assert assert_is_read(model, X).output_labels == (None if "RMSE" in loss else (0, 1))


def test_summed_and_reloaded_models(tmp_path):
    X, y = numbers()
    summed = catboost.sum_models([cat_model(depth=d).fit(X, y) for d in (2, 3)], [0.3, 0.7])
    summed.save_model(str(tmp_path / "model"))
    assert_is_read(summed, X)
    assert_is_read(catboost.CatBoost().load_model(str(tmp_path / "model")), X)


@pytest.mark.parametrize("grow_policy", ["SymmetricTree", "Depthwise"])
@pytest.mark.parametrize("nan_mode", ["Min", "Max"])
def test_infinite_borders(nan_mode, grow_policy):
    X, y = numbers()
    is_low = X[:, :2] < np.quantile(X[:, :2], 0.2, axis=0)
    X[:, :2][is_low], X[:9, 1], X[9:30, 2] = -np.inf, np.nan, np.inf
    model = cat_model(nan_mode=nan_mode, grow_policy=grow_policy, iterations=40).fit(
        X, y + 9 * is_low.sum(axis=1)
    )
    assert -np.inf in assert_is_read(model, X).forest.threshold
    assert_is_read(model, np.nan_to_num(X, neginf=np.finfo(np.float32).min, posinf=1e38))


def test_the_labels_are_those_of_the_table():
    frame, y = towns(gaps=False)
    frame = frame.astype({"town": object})
    model = cat_model(one_hot_max_size=9).fit(frame, y, cat_features=["town"])
    rules = assert_is_read(model, frame).rules
    assert rules.labels == {2: tuple(sorted(TOWNS))}
    assert rules.feature_names == tuple(frame.columns)


def test_labels_that_are_flags_or_sit_in_an_integer_array():
    X, y = numbers()
    frame = pd.DataFrame({"flag": X[:, 0] > 0, "unused": "x", "pay": X[:, 1]})
    model = cat_model().fit(frame, y, cat_features=["flag", "unused"])
    assert_is_read(model, frame)
    X = X.round().astype(int)
    model = cat_model(one_hot_max_size=9).fit(X, y, cat_features=[0, 2])
    assert_is_read(model, X)
    with pytest.raises(ValueError, match="only text and integers"):
        read(model, X + 0.5)


def test_embeddings_are_refused():
    X, y = numbers()
    frame = pd.DataFrame({"age": X[:, 0], "vector": list(X)})
    model = cat_model("CatBoostClassifier").fit(frame, y > 0, embedding_features=["vector"])
    with pytest.raises(ValueError, match="embedding_features"):
        read(model)


def test_classes_absent_from_training():
    X, y = numbers()
    model = cat_model("CatBoostClassifier", classes_count=5).fit(X, 2 * thirds(y))
    with pytest.raises(ValueError, match="classes_count"):
        read(model)
