"""What the selector's figures mean, and which columns it keeps by them."""

import numpy as np
import pandas as pd
import pytest
from scipy import signal, sparse
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor
from sklearn.ensemble import VotingClassifier
from sklearn.metrics import mean_poisson_deviance
from sklearn.model_selection import KFold, TimeSeriesSplit
from sklearn.tree import DecisionTreeClassifier
from transformer_helpers import classes_of, numbers, small_model

from skshap_gpu import ShapSelector, ShapTransformer
from skshap_gpu._training import _held_out
from skshap_gpu._training._significance import Covariances, holm

HALVES = list(KFold(2, shuffle=True, random_state=0).split(range(300)))


def selector(task="Regressor", **params):
    model = small_model("lightgbm", task, n_estimators=12, learning_rate=0.3)
    return ShapSelector(**{"estimator": model, "cv": 3, "random_state": 0} | params)


def kept(fitted):
    return fitted.get_support(indices=True).tolist()


def ratios(fitted):
    is_used = fitted.standard_errors_ > 0
    return fitted.scores_[is_used] / fitted.standard_errors_[is_used]


@pytest.mark.parametrize("n_classes", [0, 2, 3])
def test_scores_are_the_weighted_mean_of_held_out_loss_values(n_classes, device):
    X, y = numbers(300)
    y = classes_of(y, list("abc")[:n_classes]) if n_classes else y
    model = small_model("lightgbm", "Classifier" if n_classes else "Regressor")
    weights, total = np.arange(300) % 3, 0
    for train, test in HALVES:
        rows = np.repeat(test, weights[test])
        transformer = ShapTransformer(model, background=X[rows], device="cpu")
        transformer.fit(X[train], y[train], sample_weight=weights[train])
        total -= transformer.loss_values(X[rows], y[rows])[0].sum(axis=0)
    fitted = ShapSelector(model, cv=HALVES, device=device).fit(X, y, sample_weight=weights)
    np.testing.assert_allclose(fitted.scores_, total / weights.sum(), atol=1e-5)


@pytest.mark.parametrize("loss", ["Brier", "Poisson"])
def test_scores_add_up_to_the_fall_in_loss_from_shuffled_predictions(loss):
    X, y = numbers(300)
    if loss == "Brier":  # the tree's probabilities are 0 or 1, so its log loss is infinite
        model, y = DecisionTreeClassifier(random_state=0), classes_of(y, [0, 1, 2])
    else:
        model, y = small_model("histogram", loss="poisson"), np.abs(y)
    fitted, falls = ShapSelector(model, cv=HALVES).fit(X, y), []

    def mean_loss(rows, others):
        if loss == "Brier":
            return ((np.eye(3)[y[rows]] - model.predict_proba(X[others])) ** 2).sum(axis=1).mean()
        return mean_poisson_deviance(y[rows], model.predict(X[others]))

    for train, test in HALVES:
        model.fit(X[train], y[train])
        falls.append(mean_loss(np.repeat(test, 150), np.tile(test, 150)) - mean_loss(test, test))
    assert fitted.scores_.sum() == pytest.approx(np.mean(falls), rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("rows", ["independent", "grouped", "drifting"])
def test_on_noise_scores_spread_no_more_than_their_standard_errors_say(rows):
    found = []
    for seed in range(4):
        rng, settings, fit_params = np.random.default_rng(seed), {}, {}
        noise = rng.normal(size=(600, 31))
        if rows == "grouped":
            fit_params["groups"] = np.array([f"site {i % 60}" for i in range(600)])
            noise = np.tile(noise[:60], (10, 1))
        elif rows == "drifting":
            noise = signal.lfilter([1], [1, -0.9], noise, axis=0)
            settings["cv"] = TimeSeriesSplit(3)
        fitted = selector(**settings).fit(noise[:, 1:], noise[:, 0], **fit_params)
        assert kept(fitted) == []
        found.extend(ratios(fitted))
    assert 0.5 < np.std(found) < 1.1


def test_a_rare_word_whose_rows_all_have_the_common_label_proves_nothing():
    has_word, label = np.arange(2000) < 60, np.arange(2000) >= 1960
    rows, values = np.arange(2000), has_word.mean() - has_word
    covariances = Covariances(1, rows, np.ones(2000, int))
    covariances.add(rows, np.ones(2000), values[:, None, None], 1.0 * label[:, None, None])
    assert covariances.test()[2][0] > 0.1  # it happens with a chance of 0.3


def test_holm_s_steps():
    assert holm(np.array([0.9, 0.016, 0.012, 0.03]), 0.05).tolist() == [False, True, True, False]
    assert not holm(np.array([0.03, 0.04]), 0.05).any()


def test_a_column_that_only_corrects_another_is_kept():
    y, error, noise = np.random.default_rng(0).normal(size=(3, 600))
    fitted = selector().fit(np.column_stack([y + error, error, noise]), y)
    assert kept(fitted) == [0, 1]
    assert fitted.scores_[1] < 2 * fitted.standard_errors_[1]


@pytest.mark.parametrize("jitter", [0, 0.1])
def test_copies_that_divide_a_weak_signal_are_kept_together(jitter):
    rng = np.random.default_rng(0)
    weak, strong, error, noise = rng.normal(size=(4, 600))
    copies = weak[:, None] + jitter * rng.normal(size=(600, 6))
    X = np.column_stack([copies[:, :5], np.exp(-copies[:, 5]), strong, noise])
    y, forest = 0.4 * weak + 0.5 * strong + error, small_model("forest", n_estimators=10)
    fitted = selector(estimator=forest).fit(X, y)
    assert kept(fitted) == [0, 1, 2, 3, 4, 5, 6]
    assert len(set(fitted.scores_[:6])) == 1
    assert kept(selector(estimator=forest, max_features=2).fit(X, y)) == [0, 6]


def test_a_copy_of_a_column_of_labels_is_tested_with_it():
    rng = np.random.default_rng(0)
    codes = rng.integers(4, size=1500)
    changed = np.where(rng.random(1500) < 0.02, rng.integers(4, size=1500), codes)
    X = pd.DataFrame({"a": np.array(list("abcd"))[codes], "b": np.array(list("ABCD"))[changed]})
    fitted = selector().fit(X, codes % 2 + rng.normal(size=1500))
    assert kept(fitted) == [0, 1]
    assert fitted.scores_[0] == fitted.scores_[1]


def test_a_chain_of_similar_columns_is_not_one_family():
    X = signal.lfilter([1], [1, -0.98], np.random.default_rng(0).normal(size=(300, 260)))[:, 200:]
    fitted = selector(estimator=small_model("forest", max_features=1, max_depth=None))
    assert len(set(fitted.fit(X, X[:, 0]).scores_)) > 10


def test_groups_of_columns_and_max_features():
    X, y = numbers(600, 6)
    grouped = selector(feature_groups={"pair": [0, 3], "noise": ["x4"]}).fit(X, y)
    assert kept(grouped) == [0, 1, 2, 3, 5]
    alone = selector(max_features=2).fit(X, y)
    assert grouped.scores_[3] == pytest.approx(alone.scores_[[0, 3]].sum(), rel=1e-5)
    assert kept(alone) == sorted(np.argsort(-alone.scores_)[:2])


def test_rows_without_weight_have_no_say():
    X = np.random.default_rng(0).normal(size=(600, 2))
    is_first = np.arange(600) % 2 == 0
    y = np.where(is_first, X[:, 0], X[:, 1])
    assert kept(selector().fit(X, y, sample_weight=is_first)) == [0]
    assert kept(selector().fit(X, y, sample_weight=1e6 * ~is_first)) == [1]


def test_an_early_fold_in_time_may_lack_a_class():
    X = np.random.default_rng(0).normal(size=(600, 3))
    y = np.where((np.arange(600) > 160) & (X[:, 1] > 0.5), "a", np.where(X[:, 0] > 0, "b", "c"))
    assert kept(selector("Classifier", cv=TimeSeriesSplit(3)).fit(X, y)) == [0, 1]


def test_sparse_words():
    rng = np.random.default_rng(0)
    words = rng.random((600, 3000)) < np.where(np.arange(3000) % 1000 == 7, 0.2, 0.01)
    fitted = selector("Classifier").fit(sparse.csr_array(words), words[:, 7::1000].any(axis=1))
    assert kept(fitted) == [7, 1007, 2007]
    is_unused = fitted.standard_errors_ == 0
    assert is_unused.sum() > 2500
    assert (fitted.pvalues_[is_unused] == 1).all()


def test_blocks_of_a_long_test_set_give_nearly_the_same_scores(monkeypatch):
    X, y = numbers(1200)
    whole = selector().fit(X, y)
    monkeypatch.setattr(_held_out, "_MOST_BLOCK_ROWS", 100)
    blocks = selector().fit(X, y)
    assert (abs(blocks.scores_ - whole.scores_) > 0).all()
    assert (abs(blocks.scores_ - whole.scores_) < whole.standard_errors_).all()


@pytest.mark.parametrize("kind", ["calibrated", "voting", "reciprocal", "xgboost", "catboost"])
def test_other_models_and_links(kind):
    X = np.random.default_rng(0).uniform(-1, 1, (400, 12))
    y, forest = X[:, 0] + X[:, 1] > 0, small_model("forest", "Classifier", max_depth=None)
    if kind == "calibrated":
        model = CalibratedClassifierCV(forest, cv=2)
    elif kind == "voting":
        members = [("a", forest), ("b", small_model("lightgbm", "Classifier"))]
        model = VotingClassifier(members, voting="soft")
    elif kind == "reciprocal":  # its raw output falls as its prediction rises
        both = {"func": np.reciprocal, "inverse_func": np.reciprocal}
        model, y = TransformedTargetRegressor(small_model("lightgbm"), **both), 1.0 + y
    else:
        model = small_model(kind, "Classifier")
    fitted = selector(estimator=model).fit(X, y)
    assert kept(fitted) == [0, 1]
    assert (fitted.scores_[:2] > 4 * fitted.standard_errors_[:2]).all()
    assert ratios(fitted)[2:].mean() < 0.5
