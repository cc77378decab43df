"""ShapSelector: how often it keeps noise, what it finds, and how it compares with its peers."""

from __future__ import annotations

import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import lightgbm
import numpy as np
import pandas as pd
from bench import Bench, Rows
from joblib import Parallel, delayed
from scipy import signal, sparse
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor
from sklearn.datasets import make_friedman1
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.metrics import r2_score, roc_auc_score
from sklearn.model_selection import KFold, ShuffleSplit, TimeSeriesSplit, train_test_split

from skshap_gpu import ShapSelector
from skshap_gpu._training._estimators import default_model

SEEDS, LEVEL_SEEDS, CASE_SEEDS = 20, 60, 10


def selector(seed: int, n_threads: int = 1, **settings: Any) -> ShapSelector:
    return ShapSelector(device="cpu", n_jobs=n_threads, random_state=seed, **settings)


def for_each_seed(bench: Bench, n_seeds: int, work: Callable[[int], Any]) -> list[Any]:
    return Parallel(bench.threads)(map(delayed(work), range(n_seeds)))


def with_noise(bench: Bench, name: str, n_rows: int, n_noise: int, seed: int) -> tuple[Any, Any]:
    """Some rows of a data set, with columns of noise after its own."""
    if name == "friedman":
        X, y = make_friedman1(n_rows, 5 + n_noise, noise=1, random_state=seed)
        return pd.DataFrame(X).add_prefix("x"), y
    rng, (X, y) = np.random.default_rng(seed), bench.models.table(name)
    rows = rng.choice(len(X), n_rows, replace=False)
    noise = pd.DataFrame(rng.normal(size=(n_rows, n_noise))).add_prefix("noise")
    return X.iloc[rows].reset_index(drop=True).join(noise), y[rows]


def selection(bench: Bench) -> Rows:
    for name, n_rows, n_noise, has_signal in (
        ("friedman", 2000, 50, False),
        ("friedman", 2000, 200, True),
        ("adult", 5000, 100, True),
    ):
        fits = []
        for seed in range(SEEDS):
            X, y = with_noise(bench, name, n_rows, n_noise, seed)
            y = y if has_signal else np.random.default_rng(seed).normal(size=n_rows)
            fits.append(delayed(selector(seed).fit)(X, y))
        kept = [fitted.get_support() for fitted in Parallel(bench.threads)(fits)]
        n_real = (X.shape[1] - n_noise) * has_signal
        real, noise = (part.sum(axis=1) for part in np.hsplit(np.array(kept), [n_real]))
        yield {
            "data": name if has_signal else "a target of noise",
            "rows": n_rows,
            "real columns": n_real,
            "noise columns": X.shape[1] - n_real,
            "fewest real kept": int(real.min()),
            "mean real kept": float(real.mean()),
            "mean noise kept": float(noise.mean()),
            f"seeds of {SEEDS} with any noise": int(np.count_nonzero(noise)),
        }


def hard_cases(seed: int) -> dict[str, tuple[Any, Any, dict[str, Any], dict[str, Any]]]:
    """X, y, the selector's parameters and fit's. All columns but the first four are noise."""
    rng, n = np.random.default_rng(seed), 600
    X, error = rng.normal(size=(n, 24)), rng.normal(size=n)
    y = X[:, 0] + X[:, 1] * X[:, 2] + X[:, 3] + error
    alike = np.hstack([X[:, :1] + 0.4 * X[:, 1:5], X[:, 4:]])
    alike[:, 4] = rng.normal(size=n)
    drifting = signal.lfilter([1], [1, -0.9], rng.normal(size=(n, 25)), axis=0)
    groups = rng.integers(60, size=n)
    rare_words = sparse.csr_matrix(rng.random((n, 104)) < 0.07, dtype=float)
    labels = pd.DataFrame(rng.integers(10, size=(n, 24))).astype("category")
    forest = {"n_estimators": 10, "n_jobs": 1}
    booster = {"n_estimators": 50, "n_jobs": 1, "verbose": -1}
    logged = TransformedTargetRegressor(
        lightgbm.LGBMRegressor(**booster), func=np.log, inverse_func=np.exp
    )
    calibrated = CalibratedClassifierCV(RandomForestClassifier(5), cv=2)
    return {
        "a target of noise": (X, error, {}, {}),
        "regression": (X, y, {}, {}),
        "60 rows": (X[:60], y[:60], {}, {}),
        "correlated real columns": (alike, alike[:, :4] @ [3, -3, 2, 1] + error, {}, {}),
        "a heavy-tailed target": (X, np.exp(y), {}, {}),
        "categories": (labels, error, {}, {}),
        "three classes": (X, np.digitize(y, [-1, 1]), {}, {}),
        "rare words, 5% positive": (rare_words, error > 1.64, {}, {}),
        "uneven weights": (X, y, {}, {"sample_weight": rng.lognormal(0, 1.5, n)}),
        "60 groups of like rows": (
            X[groups] + 0.1 * rng.normal(size=X.shape),
            error[groups],
            {},
            {"groups": groups},
        ),
        "60 groups, rare flags and labels": (
            X[groups] > 0.7,
            error[groups] > np.sort(error[:60])[-7],
            {},
            {"groups": groups},
        ),
        "drift, TimeSeriesSplit": (drifting[:, 1:], drifting[:, 0], {"cv": TimeSeriesSplit()}, {}),
        "drift, KFold in order": (drifting[:, 1:], drifting[:, 0], {"cv": KFold()}, {}),
        "overlapping test sets": (X, y, {"cv": ShuffleSplit(6, test_size=0.5)}, {}),
        "a forest": (X, y > 0, {"estimator": RandomForestClassifier(**forest)}, {}),
        "a forest, correlated columns": (
            alike,
            alike[:, :4] @ [3, -3, 2, 1] + error,
            {"estimator": RandomForestRegressor(**forest)},
            {},
        ),
        "a calibrated forest": (X, y > 0, {"estimator": calibrated}, {}),
        "a logged target": (X, np.exp(y / 2), {"estimator": logged}, {}),
    }


def selection_level(bench: Bench) -> Rows:
    """With alpha=0.05, noise may be kept for 5% of seeds, and 1% of its p-values be below 0.01."""

    def fit(name: str, seed: int) -> ShapSelector:
        X, y, settings, fit_params = hard_cases(seed)[name]
        return selector(seed, **settings).fit(X, y, **fit_params)

    for name in hard_cases(0):
        kept, pvalues, ratios = [], [], []
        for fitted in for_each_seed(bench, LEVEL_SEEDS, partial(fit, name)):
            kept.append(fitted.get_support()[4:].any())
            pvalues.extend(fitted.pvalues_[4:])
            is_used = fitted.standard_errors_[4:] > 0
            ratios.extend(fitted.scores_[4:][is_used] / fitted.standard_errors_[4:][is_used])
        yield {
            "case": name,
            f"seeds of {LEVEL_SEEDS} with any noise": int(sum(kept)),
            "% of p below 0.01": 100 * float(np.mean(np.array(pvalues) < 0.01)),
            "mean of score / error": float(np.mean(ratios)),
            "its spread": float(np.std(ratios)),
        }


def row_cases(seed: int) -> dict[str, tuple[Any, Any]]:
    """X and y, of which the selector is told nothing. The first three columns are real.

    They have effects of 1, 0.5 and 0.25. Where rows share something, the second is shared too.
    """
    rng, n = np.random.default_rng(seed), 1000

    def fresh(n_rows: int = n) -> Any:
        return rng.normal(size=(n_rows, 12))

    def table(shared: Any, rows: Any = slice(None)) -> tuple[Any, Any]:
        """The last of the shared columns is the target's error."""
        X = shared[:, :-1].copy()
        X[:, [0, 2]] = rng.normal(size=(len(X), 2))
        return X[rows], (X[:, :3] @ [1, 0.5, 0.25] + shared[:, -1])[rows]

    def customers(count: int) -> Any:
        return fresh(count)[np.sort(rng.integers(count, size=n))]

    def drift(memory: float) -> Any:
        series = signal.lfilter([1], [1, -memory], fresh(), axis=0)
        return (series - series.mean(axis=0)) / series.std(axis=0)

    def ordered(X: Any, y: Any, key: Any) -> tuple[Any, Any]:
        rows = np.argsort(key, kind="stable")
        return X[rows], y[rows]

    X, y = table(fresh())
    mixed, classes = rng.permutation(n), np.digitize(y, [-0.6, 0.6])
    few_constant = np.where(np.isin(np.arange(12), [1, 3, 4, 5, 11]), customers(100), fresh())
    coarse = np.c_[customers(100)[:, :-1].round(), np.zeros(n)]
    coarse[:, -1] = rng.normal(size=n)[np.unique(coarse, axis=0, return_inverse=True)[1].ravel()]
    usual, other = np.hsplit(np.c_[fresh(100), fresh(100)][np.arange(n) // 10], 2)
    changing = np.where(fresh() > 0.5, other, usual)
    in_time, by_time = table(drift(0.97))
    listed, by_customer = table(customers(100) + 0.3 * fresh())
    shops, days = fresh(25)[np.arange(n) % 25], fresh(40)[np.arange(n) // 25]
    panel = np.c_[shops[:, :7], days[:, 7:11], shops[:, 11] + days[:, 11]]
    rare = np.flatnonzero(y > 1.5)
    oversampled = rng.permutation(np.r_[:n, rng.choice(rare, 500)])
    derived = np.c_[X, X[:, 3:6] ** 2, X[:, 3] * X[:, 4], X[:, 4] / X[:, 5]]
    hours = 2 * np.pi * rng.integers(24, size=n) / 24
    clock = np.c_[X[:, 0], np.sin(hours), np.cos(hours), X[:, 3:]]
    return {
        "independent": (X, y),
        "sorted by the target": ordered(X, y, y),
        "sorted by class": ordered(X, classes, classes),
        "sorted by a real column": ordered(X, y, X[:, 0]),
        "sorted by a column of noise": ordered(X, y, X[:, 5]),
        "columns with few values": (X.round(), y),
        "the hour's sine and cosine": (clock, y + (clock - X)[:, :3] @ [0, 0.5, 0.25]),
        "columns made from others": (derived, y),
        "one outlier": (X, np.r_[1e6, y[1:]]),
        "repeated": table(fresh(), rng.integers(700, size=1400)),
        "a rare class oversampled": (X[oversampled], y[oversampled] > 1.5),
        "100 customers, listed": table(customers(100)),
        "100 customers, shuffled": table(customers(100), mixed),
        "20 customers, shuffled": table(customers(20), mixed),
        "4 constant columns, shuffled": table(few_constant, mixed),
        "few values, shuffled": table(coarse, mixed),
        "values that change, shuffled": table(changing, mixed),
        "one large customer, shuffled": table(customers(100)[np.maximum(mixed, n // 4)]),
        "nearly constant, shuffled": table(customers(100) + 0.1 * fresh(), mixed),
        "mostly constant, shuffled": table(customers(100) + 0.5 * fresh(), mixed),
        "half constant, listed": table((customers(100) + fresh()) / 2**0.5),
        "half constant, shuffled": table((customers(100) + fresh()) / 2**0.5, mixed),
        "by class, then by customer": ordered(listed, by_customer > 0, by_customer > 0),
        "25 shops by 40 days": table(panel),
        "in time, memory 0.7": table(drift(0.7)),
        "in time, memory 0.97": (in_time, by_time),
        "in time, two classes": (in_time, by_time > 0),
        "in time, with the date": (np.c_[in_time, np.arange(n)], by_time),
        "in time, then shuffled": (in_time[mixed], by_time[mixed]),
        "random walks": table(drift(1)),
        "random walks under noise": table((drift(1) + fresh()) / 2**0.5),
    }


def selection_rows(bench: Bench) -> Rows:
    """Level and power under default settings, where rows are sorted or depend on each other."""

    def support(name: str, seed: int) -> Any:
        return selector(seed).fit(*row_cases(seed)[name]).get_support()

    for name in row_cases(0):
        supports = for_each_seed(bench, CASE_SEEDS, partial(support, name))
        real, noise = np.hsplit(np.array(supports), [3])
        yield {
            "rows": name,
            f"seeds of {CASE_SEEDS} with any noise": int(noise.any(axis=1).sum()),
            "that kept each real column": ", ".join(map(str, real.sum(axis=0))),
        }


def processor_seconds(call: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    start = time.process_time()
    result = call(*arguments)
    return time.process_time() - start, result


def coded(X: pd.DataFrame, y: Any) -> tuple[pd.DataFrame, Any]:
    """Returns the table as plain numbers with no gaps, which is all that the peers take."""
    codes = {name: X[name].cat.codes for name in X.select_dtypes("category")}
    return X.assign(**codes).astype(float).fillna(-1), y


def selection_peers(bench: Bench) -> Rows:
    """Each selects on the same rows, and the default model is then scored on as many others."""
    from boruta import BorutaPy

    def model(y: Any) -> Any:
        task = "regression" if y.dtype.kind == "f" else "classification"
        return default_model(task, len(y), bench.threads)

    def by_boruta(X: pd.DataFrame, y: Any, seed: int) -> Any:
        """With the shallow forest that its manual advises."""
        kind = RandomForestRegressor if y.dtype.kind == "f" else RandomForestClassifier
        forest = kind(max_depth=5, max_features="sqrt", n_jobs=bench.threads)
        return BorutaPy(forest, n_estimators="auto", random_state=seed).fit(X.values, y).support_

    def by_boruta_boosted(X: pd.DataFrame, y: Any, seed: int) -> Any:
        booster = model(y).set_params(importance_type="gain")
        return BorutaPy(booster, n_estimators=100, random_state=seed).fit(X.values, y).support_

    methods = {
        "every column": lambda X, y, seed: np.ones(X.shape[1], bool),
        "ShapSelector": lambda X, y, seed: selector(seed, bench.threads).fit(X, y).get_support(),
        "Boruta, forest": by_boruta,
        "Boruta, LightGBM": by_boruta_boosted,
    }
    cases = ("friedman", 2000, 200), ("adult", 5000, 100), ("housing", 5000, 50)
    for name, n_rows, n_noise in cases:
        X, y = coded(*with_noise(bench, name, 2 * n_rows, n_noise, 0))
        X, X_test, y, y_test = train_test_split(X, y, test_size=0.5, random_state=0)
        for method, select in methods.items():
            with warnings.catch_warnings(action="ignore"):
                seconds, kept = processor_seconds(select, X, y, 0)
            fitted, chosen = model(y).fit(X.loc[:, kept], y), X_test.loc[:, kept]
            if y.dtype.kind == "f":
                score = r2_score(y_test, fitted.predict(chosen))
            else:
                score = roc_auc_score(y_test, fitted.predict_proba(chosen)[:, 1])
            row = {"data": name, "method": method, "real kept": int(kept[:-n_noise].sum())}
            row["noise kept"] = int(kept[-n_noise:].sum())
            yield row | {"held-out R2 or AUC": f"{score:.4f}", "seconds": seconds}
