"""The default folds and errors, on rows that depend on each other and on rows that only seem to."""

import numpy as np
import pandas as pd
import pytest
from scipy import signal, sparse
from sklearn.datasets import make_classification
from transformer_helpers import small_model

from skshap_gpu import ShapSelector
from skshap_gpu._inputs import as_table
from skshap_gpu._training._dependence import find_dependences

N = 600
MIXED = np.random.default_rng(1).permutation(N)


def fresh(n_rows=N, seed=0):
    return np.random.default_rng(seed).normal(size=(n_rows, 9))


def customers(count, seed=2):
    return fresh(count, seed)[np.arange(N) * count // N]


def drift(memory):
    series = signal.lfilter([1], [1, -memory], fresh(), axis=0)
    return series / series.std(axis=0)


def kept(X, y, **fit_params):
    task = "Regressor" if y.dtype.kind == "f" else "Classifier"
    model = small_model("lightgbm", task, n_estimators=15, learning_rate=0.3)
    return ShapSelector(model, cv=3).fit(X, y, **fit_params).get_support(indices=True).tolist()


def with_one_real_column(shared):
    """The first of the shared columns is the target's error, and the others are noise."""
    real = np.random.default_rng(3).normal(size=len(shared))
    return np.c_[real, shared[:, 1:]], real + shared[:, 0]


SHOPS, DAYS = fresh(20, 4)[np.arange(N) % 20], customers(30)
ALIKE = {
    "listed": customers(60),
    "shuffled": customers(60)[MIXED],
    "few customers": customers(12)[MIXED],
    "some constant columns": np.c_[customers(60)[:, :4], fresh()[:, :5]][MIXED],
    "few values": np.c_[customers(60)[:, :1], customers(60)[:, 1:].round()][MIXED],
    "one large customer": customers(60)[np.maximum(MIXED, N // 4)],
    "values that change": np.where(fresh(seed=6) > 0.5, customers(60, 7), customers(60))[MIXED],
    "nearly constant": (customers(60) + 0.2 * fresh())[MIXED],
    "half constant": customers(60) + fresh(),
    "shops by day": np.c_[SHOPS[:, 0] + DAYS[:, 0], SHOPS[:, 1:6], DAYS[:, 1:5]],
    "in time": drift(0.97),
    "with the date": np.c_[drift(0.97), np.arange(N)],
    "random walks": drift(1),
}


@pytest.mark.parametrize("kind", ALIKE)
def test_noise_that_rows_share_is_not_kept(kind):
    assert kept(*with_one_real_column(ALIKE[kind])) == [0]


@pytest.mark.parametrize("make", [np.array, sparse.csr_matrix])
def test_noise_is_not_kept_for_repeated_rows(make):
    X, y = with_one_real_column(fresh(200))
    assert kept(make(X[MIXED % 200]), y[MIXED % 200]) == [0]


def test_customers_may_be_listed_by_class():
    X, y = with_one_real_column(customers(60) + 0.7 * fresh())
    rows = np.argsort(y > 0, kind="stable")
    assert kept(X[rows], y[rows] > 0) == [0]


def test_given_groups_may_follow_each_other_in_time():
    assert kept(*with_one_real_column(drift(0.97)), groups=np.arange(N) // 2) == [0]


@pytest.mark.parametrize("kind", ["customers", "in time", "seasons"])
def test_a_real_column_that_rows_share_is_kept(kind):
    X = customers(100)[MIXED] if kind == "customers" else drift(0.95)
    if kind == "seasons":
        X[:, 1] = np.sin(np.arange(N) / 8)
    assert kept(X[:, 1:], 2 * X[:, 1] + 0.5 * X[:, 0]) == [0]


def test_an_effect_may_be_strong_in_one_stretch_and_absent_from_the_others():
    X, strength = drift(0.97), 1.5 * np.exp(-(((np.arange(N) - 200) / 90) ** 2))
    X[:, 1] = fresh(seed=3)[:, 0]
    assert kept(X[:, 1:], strength * X[:, 1] + 0.5 * X[:, 0]) == [0]


def test_a_rare_class_may_lie_in_one_stretch_of_time():
    X = drift(0.9)
    assert kept(X, abs(np.arange(N) - 50) < 10) == []


def independent_tables():
    X, rng = fresh(), np.random.default_rng(5)
    y = X[:, 0] + X[:, 1] + 0.1 * X[:, 2]
    X[:, 3] += X[:, 0] ** 2
    classes, hours, towns = np.digitize(y, [-1, 1]), rng.integers(24, size=N), MIXED % 150
    for name, key, target in (("y", y, y), ("class", -classes, classes), ("column", X[:, 0], y)):
        yield pytest.param(X[np.argsort(key, kind="stable")], target[np.argsort(key)], id=name)
    stacked = make_classification(N, n_informative=5, shuffle=False, random_state=0)
    yield pytest.param(*stacked, id="stacked")
    yield pytest.param(X[:, :3] > 0, y, id="flags")
    yield pytest.param(np.c_[X, np.eye(24)[hours]], y, id="one-hot")
    yield pytest.param(np.c_[X, hours, np.sin(hours), np.cos(hours)], y, id="hours")
    places = pd.DataFrame({"town": towns, "country": towns // 5}, dtype="category")
    yield pytest.param(places.assign(x=X[:, 0]), y, id="towns")


@pytest.mark.parametrize(("X", "y"), list(independent_tables()))
def test_independent_rows_get_shuffled_folds_and_lose_no_power(X, y):
    (found,) = find_dependences(as_table(X), y, y.dtype.kind != "f", None)
    assert found.stretch_of is None
    np.testing.assert_array_equal(found.group_of, np.arange(N))


def test_a_sorted_column_is_kept_though_another_drifts():
    X = np.c_[np.sort(fresh()[:, 0]), drift(0.97)[:, 1], fresh()[:, 2:]]
    assert kept(X, X[:, 0] + drift(0.97)[:, 0]) == [0]


def test_the_same_call_gives_the_same_scores():
    X, y = with_one_real_column(fresh(200))
    forest = small_model("forest", random_state=None)
    first, second = (ShapSelector(forest, cv="auto").fit(X, y).scores_ for _ in range(2))
    np.testing.assert_array_equal(first, second)
