import numpy as np
import pytest
from model_zoo import CASES, TOWNS, numbers, skl_forest, towns, with_cells
from reader_helpers import assert_reproduces, expected_value, read, sigmoid
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.linear_model import Ridge
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor, ExtraTreeRegressor
from threadpoolctl import threadpool_limits

from skshap_gpu._forest._links import LinkKind
from skshap_gpu._forest._trees import predict_raw
from skshap_gpu._models._readers import _scikit_learn


@pytest.fixture(autouse=True, scope="module")
def one_thread():
    with threadpool_limits(1):
        yield


def test_cover_follows_the_sample_weights():
    X, y = numbers()
    weight = np.exp(X[:, 0])
    model = DecisionTreeRegressor(max_depth=3).fit(X, y, sample_weight=weight)
    np.testing.assert_allclose(expected_value(read(model)), np.average(y, weights=weight))


def test_histogram_cover_counts_rows():
    X, y = numbers()
    model = HistGradientBoostingRegressor(max_iter=3).fit(X, y)
    np.testing.assert_allclose(expected_value(read(model)), model.predict(X).mean())


@pytest.mark.parametrize(
    "model",
    [
        skl_forest("GradientBoostingClassifier"),
        skl_forest("GradientBoostingClassifier", loss="exponential"),
        skl_forest("GradientBoostingClassifier", init="zero"),
        HistGradientBoostingClassifier(max_iter=3),
    ],
)
def test_logistic_links(model):
    X, y = numbers()
    reading = read(model.fit(X, y > 2))
    assert reading.forest.link.kind is LinkKind.LOGISTIC
    probability = sigmoid(reading.forest.link.slope * predict_raw(reading.forest, X)[:, 0])
    np.testing.assert_allclose(probability, model.predict_proba(X)[:, 1])


@pytest.mark.parametrize(
    "model",
    [
        DecisionTreeRegressor(max_depth=2),
        DecisionTreeRegressor(max_depth=2, monotonic_cst=[1, 0, 0, 0]),
        ExtraTreeRegressor(max_depth=2),
        skl_forest("RandomForestRegressor", max_depth=2, criterion="absolute_error"),
        skl_forest("GradientBoostingRegressor"),
        skl_forest("IsolationForest"),
        HistGradientBoostingRegressor(max_iter=2),
    ],
)
def test_the_rules_accept_what_the_model_does(model):
    X, y = numbers()
    rules = read(model.fit(X, y)).rules
    for value, accepted in [(np.nan, rules.accepts_nan), (np.inf, rules.accepts_inf)]:
        if accepted:
            model.predict(with_cells(X, value))
        else:
            with pytest.raises(ValueError, match="Input X contains"):
                model.predict(with_cells(X, value))


def test_the_outputs_of_a_classifier_with_two_targets():
    reading = read(CASES["skl_two_target_classifier"]()[0])
    assert reading.output_labels == ("0_1", "1_0", "1_1", "1_2")
    assert reading.forest.leaf_width == 4


def test_a_classifier_of_one_class():
    X, _ = numbers()
    assert_reproduces(read(DecisionTreeClassifier().fit(X, ["a"] * len(X))), X, np.ones(len(X)))


@pytest.mark.parametrize(
    "params", [{}, {"max_samples": 1}, {"max_samples": 2}, {"bootstrap": True}]
)
def test_isolation_forests_that_draw_every_column(params):
    X, _ = numbers()
    assert read(skl_forest("IsolationForest", **params).fit(X)).forest.n_trees == 3


def test_labels_are_sorted_and_hold_no_nan():
    rules = read(CASES["skl_histogram_labels"]()[0]).rules
    assert rules.labels == {2: tuple(sorted(TOWNS))}
    assert rules.feature_names == ("age", "pay", "town", "rent")
    assert not rules.arrays_hold_codes
    assert not rules.closed_columns


def test_none_is_a_label_of_its_own():
    frame, y = towns()
    frame["town"] = frame["town"].astype(object).where(frame["town"].notna(), None)
    model = HistGradientBoostingRegressor(max_iter=3, categorical_features=["town"]).fit(frame, y)
    reading = read(model)
    assert reading.rules.labels[2][-1] is None
    assert_reproduces(reading, frame, model.predict(frame))


def test_a_constant_init_is_read():
    X, y = numbers()
    model = skl_forest("GradientBoostingRegressor", init=DummyRegressor(strategy="median"))
    assert_reproduces(read(model.fit(X, y)), X, model.predict(X))


@pytest.mark.parametrize(
    ("kind", "init"),
    [("Regressor", Ridge()), ("Classifier", DummyClassifier(strategy="stratified"))],
)
def test_an_init_that_varies_by_row_is_refused(kind, init):
    X, y = numbers()
    with pytest.raises(ValueError, match="init=None"):
        read(skl_forest(f"GradientBoosting{kind}", init=init).fit(X, y > 0))


def test_too_many_hashed_splits_are_refused(monkeypatch):
    model, _, _ = CASES["skl_hashed_labels"]()
    monkeypatch.setattr(_scikit_learn, "_MAX_HASH_TESTS", 100)
    with pytest.raises(ValueError, match="min_samples_leaf"):
        read(model)
