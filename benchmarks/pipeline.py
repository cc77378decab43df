"""A linear model on SHAP values: how well it predicts new rows, with folds and without."""

from __future__ import annotations

import itertools
import warnings
from typing import Any

import numpy as np
import pandas as pd
from bench import Bench, Rows
from joblib import Parallel, delayed
from sklearn import datasets
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import log_loss, mean_squared_error
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline

from skshap_gpu import ShapTransformer

N_SEEDS = 5
WAYS = {"default": "auto", "cv=None": None, "cv=5": 5}
MOST_TEST_ROWS = 20_000
SIZES = {
    "adult": (200, 2_000, 25_000),
    "covtype": (200, 2_000, 10_000),
    "generated classes": (300_000,),
    "housing": (200, 2_000, 15_000),
    "generated numbers": (300_000,),
}
# LightGBM's settings, from those that hardly fit their rows to those that learn them by heart.
MODELS: dict[str, dict[str, Any]] = {
    "stumps": {"max_depth": 1, "n_estimators": 60, "learning_rate": 0.3},
    "shallow": {"max_depth": 3, "n_estimators": 30},
    "small steps": {"n_estimators": 5, "learning_rate": 0.02},
    "default": {},
}


def table(bench: Bench, name: str) -> tuple[Any, Any]:
    if not name.startswith("generated "):
        return bench.models.table(name)
    rng = np.random.default_rng(0)
    X = rng.standard_normal((300_000 + MOST_TEST_ROWS, 10), np.float32)
    score = X[:, 0] * X[:, 1] + np.sin(X[:, 2]) + rng.logistic(size=len(X))
    return X, (score > 0).astype(int) if name.endswith("classes") else score


def has_classes(y: Any) -> bool:
    return y.dtype.kind == "i"


def divide(X: Any, y: Any, n_rows: int, seed: int) -> list[Any]:
    n_rows = min(n_rows, len(y) * 4 // 5)
    sizes = {"train_size": n_rows, "test_size": min(MOST_TEST_ROWS, len(y) - n_rows)}
    return train_test_split(
        X, y, random_state=seed, stratify=y if has_classes(y) else None, **sizes
    )


def transformer(y: Any, **settings: Any) -> ShapTransformer:
    return ShapTransformer(task="classification" if has_classes(y) else "regression", **settings)


def trained_pipeline(first: ShapTransformer, X: Any, y: Any) -> Any:
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return make_pipeline(first, LogisticRegression() if has_classes(y) else Ridge()).fit(X, y)


def loss(model: Any, X: Any, y: Any) -> float:
    if has_classes(y):
        return float(log_loss(y, model.predict_proba(X)))
    return float(mean_squared_error(y, model.predict(X)))


def pipeline(bench: Bench) -> Rows:
    """Held-out log loss or squared error, as the mean over seeds."""
    cases = [(name, n_rows) for name, sizes in SIZES.items() for n_rows in sizes]
    found = Parallel(bench.threads)(
        delayed(with_and_without_folds)(*table(bench, name), n_rows, "default", seed)
        for name, n_rows in cases
        for seed in range(N_SEEDS)
    )
    for place, (name, n_rows) in enumerate(cases):
        trials = pd.DataFrame(found[place * N_SEEDS : (place + 1) * N_SEEDS])
        folds = f"{trials.pop('folds').sum()} of {N_SEEDS}"
        yield {"data": name, "rows": n_rows, "used folds": folds, **trials.mean()}


def optimism(bench: Bench) -> Rows:
    """What skipping the folds costs, for the table and the model on which it costs the most."""
    tables = simulated_tables() | {name: bench.models.table(name) for name in ("adult", "housing")}
    for n_rows in (40, 100, 400, 2_000, 10_000):
        # A table needs enough rows, and a few of its rarest class among those that are drawn.
        usable = [
            name
            for name, (_, y) in tables.items()
            if n_rows < 0.75 * len(y) and (name != "rare class" or n_rows > 100)
        ]
        cases = list(itertools.product(usable, MODELS, range(N_SEEDS)))
        found = Parallel(bench.threads)(
            delayed(with_and_without_folds)(*tables[name], n_rows, model, seed)
            for name, model, seed in cases
        )
        trials = pd.DataFrame(found, pd.MultiIndex.from_tuples(cases))
        means = trials.groupby(level=[0, 1]).mean()
        # Where every row is classified with certainty, a ratio of two losses says nothing.
        is_perfect = means["cv=5"] < 0.002
        excess = (means["default"] / means["cv=5"] - 1)[~is_perfect]
        yield {
            "rows": n_rows,
            "trials": len(trials),
            "without folds": int((~trials["folds"]).sum()),
            "worst case": ", ".join(excess.idxmax()),
            "its loss over cv=5, %": 100 * float(excess.max()),
            "if never folds, %": 100
            * float((means["cv=None"] / means["cv=5"] - 1)[~is_perfect].max()),
            "perfect cases' added loss": float(
                (means["default"] - means["cv=5"])[is_perfect].max()
            ),
        }


def simulated_tables() -> dict[str, tuple[Any, Any]]:
    def classes(distance: float, **shape: Any) -> tuple[Any, Any]:
        return datasets.make_classification(
            20_000, 6, n_informative=4, class_sep=distance, flip_y=0, random_state=1, **shape
        )

    rng = np.random.default_rng(0)
    X = rng.standard_normal((20_000, 6))
    return {
        "breast cancer": datasets.load_breast_cancer(return_X_y=True),
        "iris": datasets.load_iris(return_X_y=True),
        "Friedman": datasets.make_friedman1(20_000, noise=0.3, random_state=0),
        "near classes": classes(2),
        "far classes": classes(4),
        "three classes": classes(1.5, n_classes=3),
        "rare class": classes(1, weights=[0.97]),
        "weak signal": (X, (0.4 * X[:, 0] + rng.logistic(size=len(X)) > 0).astype(int)),
        "one step": (X, (X[:, 0] > 0).astype(int)),
        "skewed target": (X, np.exp(X[:, 0] + rng.standard_normal(len(X)))),
    }


def with_and_without_folds(X: Any, y: Any, n_rows: int, model: str, seed: int) -> dict[str, Any]:
    X, X_test, y, y_test = divide(X, y, n_rows, seed)
    params = {f"estimator__{name}": value for name, value in MODELS[model].items()}
    found: dict[str, Any] = {}
    for name, cv in WAYS.items():
        first = transformer(y, cv=cv, random_state=seed, device="cpu", n_jobs=1).set_params(
            **params
        )
        found[name] = loss(trained_pipeline(first, X, y), X_test, y_test)
        found.setdefault("folds", first.cross_fitted_)
    return found | {"bare model": loss(first.estimator_.fit(X, y), X_test, y_test)}
