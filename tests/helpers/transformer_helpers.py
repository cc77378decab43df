"""Small tables and models, and the checks that most tests of the transformer share."""

import subprocess
import sys
from dataclasses import replace
from importlib.metadata import distributions

import numpy as np
import pandas as pd
import pytest
from sklearn import ensemble
from sklearn.compose import ColumnTransformer
from sklearn.preprocessing import OneHotEncoder

from skshap_gpu import ShapTransformer

JOBS = ["clerk", "chef", "médecin", "漁師", "pilot"]
LIBRARIES = ["lightgbm", "xgboost", "catboost", "histogram", "forest"]
# LightGBM 4.6 makes names up for an array's columns, and then misses them in its own predict.
_NAMES_COLUMNS_OF_ARRAYS = any(
    found.version.startswith("4.6.") for found in distributions(name="lightgbm")
)
NO_WARNINGS = pytest.mark.filterwarnings(
    "error",
    # Old versions of the libraries cause these in each other.
    "ignore::DeprecationWarning",
    "ignore:'force_all_finite' was renamed",
    *["ignore:X does not have valid feature names, but LGBM"] * _NAMES_COLUMNS_OF_ARRAYS,
)


def numbers(n_rows=200, n_columns=4, seed=0):
    X = np.random.default_rng(seed).uniform(-2, 2, (n_rows, n_columns))
    return X, 2 * X[:, 0] - 2 * X[:, 1] * X[:, 2] + np.abs(X[:, -1])


def people(n_rows=240, seed=0):
    """A frame as it comes from a file, with text, gaps and an index, and a numeric target."""
    rng = np.random.default_rng(seed)
    job = rng.integers(0, len(JOBS) + 1, n_rows)
    frame = pd.DataFrame(
        {
            "age": rng.integers(18, 70, n_rows),
            "job": pd.Series([*JOBS, np.nan], dtype=object)[job].to_numpy(),
            "job_years": np.where(rng.random(n_rows) < 0.1, np.nan, rng.integers(0, 30, n_rows)),
            "owns home": rng.random(n_rows) < 0.5,
            "town": rng.choice(["north", "south", "east"], n_rows),
        },
        index=np.arange(n_rows)[::-1] * 3,
    ).astype({"job": object, "town": object})
    score = (
        frame["age"] / 15 * (1 + frame["owns home"]) / 2
        + 2 * np.sin(2.0 * job)
        + frame["job_years"].fillna(25) / 12
        + 1.5 * (frame["town"] == "south")
    )
    return frame, score.to_numpy()


def classes_of(y, labels):
    return np.asarray(labels)[np.argsort(np.argsort(y)) * len(labels) // len(y)]


def small_model(library, task="Regressor", **params):
    if library == "lightgbm":
        quiet = {"n_jobs": 1, "verbose": -1, "min_data_per_group": 5, "cat_smooth": 1}
        kind = getattr(pytest.importorskip("lightgbm"), f"LGBM{task}")
        return kind(
            **{"n_estimators": 8, "num_leaves": 12, "min_child_samples": 5} | quiet | params
        )
    if library == "xgboost":
        kind = getattr(pytest.importorskip("xgboost"), f"XGB{task}")
        return kind(**{"n_estimators": 8, "max_depth": 4, "n_jobs": 1} | params)
    if library == "catboost":
        quiet = {"thread_count": 1, "verbose": False, "allow_writing_files": False}
        kind = getattr(pytest.importorskip("catboost"), f"CatBoost{task}")
        return kind(**{"iterations": 8, "depth": 4, "learning_rate": 0.4} | quiet | params)
    if library == "histogram":
        kind = getattr(ensemble, f"HistGradientBoosting{task}")
        return kind(**{"max_iter": 8, "min_samples_leaf": 5, "max_depth": 4} | params)
    kind = getattr(ensemble, f"RandomForest{task}")
    return kind(**{"n_estimators": 3, "max_depth": 5, "random_state": 0} | params)


def quick(**params):
    """A transformer whose default model has only a few trees."""
    return ShapTransformer(**params).set_params(estimator__n_estimators=8)


def one_hot(sparse_threshold=1.0, **params):
    encoder = OneHotEncoder(**{"handle_unknown": "ignore"} | params)
    return ColumnTransformer(
        [("text", encoder, ["job", "town"]), ("rest", "passthrough", ["age", "job_years"])],
        sparse_threshold=sparse_threshold,
    )


def run_without(packages, code):
    """Runs code in a new process in which these packages seem not to be installed."""
    prelude = (
        "from importlib.machinery import PathFinder; find = PathFinder.find_spec;"
        f"PathFinder.find_spec = lambda name, *a: None if name in {packages} else find(name, *a);"
    )
    result = subprocess.run([sys.executable, "-c", prelude + code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def totals(transformer, X):
    """What the columns of ``transform`` add up to, as (rows, outputs)."""
    blocks = np.asarray(transformer.transform(X)).reshape(
        np.shape(X)[0], transformer.n_outputs_, -1
    )
    bias = 0 if transformer.include_bias else transformer.expected_value_
    return blocks.sum(axis=2, dtype=float) + bias


def assert_close(found, expected):
    expected = np.reshape(expected, np.shape(found))
    tolerance = 1e-5 * max(1, np.abs(expected).max())
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance, equal_nan=False)


def tuned(fitted, tuning):
    """Makes a fitted transformer plan with other choices and budgets."""
    fitted._explainer = replace(fitted._explainer, tuning=tuning)
    return fitted
