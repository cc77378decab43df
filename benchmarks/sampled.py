"""Sampled values through a link: their speed at the default tolerance, and their honesty."""

from __future__ import annotations

from functools import partial
from typing import Any

import lightgbm
import numpy as np
import peers
from bench import Bench, Rows
from measure import check, median_ms, once
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import RandomForestClassifier

from skshap_gpu import ShapTransformer

# The model, the rows of its background, and the rows to explain on a GPU.
_TIMED = (
    ("covtype-6-binary", 100, 2**16),
    ("dense200-6-binary", 100, 2**14),
    ("covtype-6", 100, 2**13),
    ("wide1000-6-binary", 100, 2**12),
    ("covtype-6-binary", 100_000, 2**12),
    ("covtype-6", 100_000, 2**8),
)
_COMPARED_ROWS = 16
_SEEDS, _ROWS_PER_SEED = 20, 64


def sampled_links(bench: Bench) -> Rows:
    """Probabilities. The error is a row's worst as a share of its largest value, for the median
    row, against sampling that is four times as precise."""
    for name, n_background, most_rows in _TIMED:
        n_rows = most_rows if bench.on_gpu else max(4, most_rows // 2**8) * bench.threads
        X, background = bench.models.rows(name, n_rows), bench.models.rows(name, n_background, 1)
        fit = partial(bench.ours, name, background=background, model_output="probability")
        shap, some = fit(), X[:_COMPARED_ROWS]
        values, predict = shap.shap_values(some), bench.peer(name).model.inplace_predict
        check(values.sum(axis=1) + shap.expected_value_, predict(some), 1e-5)
        ours = median_ms(partial(shap.transform, X), 4) / n_rows
        row = {"case": name, "background": n_background, "ms a row": ours}
        row["rows a second"] = 1e3 / ours
        if n_background == 100:
            truth = fit(tol=0.0025, random_state=1).shap_values(some)
            row["error"] = median_error(values, truth)
            row["error of rescaling"] = median_error(
                fit(link_method="rescale").shap_values(some), truth
            )
            if not bench.on_gpu and values.ndim == 2 and X.shape[1] <= 200:
                rescaled = partial(peers.shap_with_background, bench.peer(name).model)
                row["shap's rescaling ms"] = median_ms(
                    partial(rescaled, X, background, "probability"), 3
                ) / len(X)
                row["shap's permutations ms"] = permutations_ms(
                    predict, some, background, truth, row["error"]
                )
        yield row


def median_error(values: np.ndarray, truth: np.ndarray) -> float:
    axes = tuple(range(1, truth.ndim))
    return float(np.median(abs(values - truth).max(axes) / abs(truth).max(axes)))


def permutations_ms(
    predict: Any, X: np.ndarray, background: np.ndarray, truth: np.ndarray, error: float
) -> float:
    """Returns what shap's PermutationExplainer takes for a row with the given error.

    It is timed on four permutations and their reverses. Its error falls with the root of their
    number, and its time grows in proportion.
    """
    import shap

    explainer = shap.PermutationExplainer(predict, shap.maskers.Independent(background), seed=0)
    explain = partial(explainer, max_evals=4 * (2 * X.shape[1] + 1), silent=True)
    explain(X[:1])  # which compiles its code
    seconds, theirs = once(partial(explain, X))
    return 1e3 * seconds / len(X) * (median_error(theirs.values, truth) / error) ** 2


def sampled_errors(bench: Bench) -> Rows:
    """Sampled against exact values, on adult's first 12 columns, over many seeds.

    Coverage is of the values that have a standard error. The bias is the mean share by which a
    row's largest value is too large, which is the value that decides when the row stops.
    """
    X, y = bench.models.features("adult-6-binary")[:, :12], bench.models.table("adult")[1]
    three = np.digitize(bench.models.features("adult-6-binary")[:, 12], [35, 45])
    booster = partial(lightgbm.LGBMClassifier, n_estimators=50, verbose=-1, n_jobs=bench.threads)
    binary, softmax = booster().fit(X, y), booster().fit(X, three)
    isotonic = CalibratedClassifierCV(booster(), method="isotonic", cv=2).fit(X, y)
    forest = RandomForestClassifier(10, min_samples_leaf=20, random_state=0).fit(X, y)
    cases = {
        "logistic": (binary, 100, {}),
        "logistic, one background row": (binary, 1, {}),
        "logistic, 20,000 background rows": (binary, 20_000, {}),
        "softmax": (softmax, 100, {}),
        "softmax, 20,000 background rows": (softmax, 20_000, {"tol": 0.03}),
        "isotonic": (isotonic, 100, {}),
        "a forest's log loss": (forest, 100, {}),
        "Banzhaf": (binary, 100, {"attribution": "banzhaf"}),
    }
    rows, labels = X[-_ROWS_PER_SEED:], y[-_ROWS_PER_SEED:]

    def explain(model: Any, **settings: Any) -> tuple[np.ndarray, np.ndarray]:
        shared = {"model_output": "probability", "device": bench.device, "n_jobs": bench.threads}
        shap = ShapTransformer(model, **shared, **settings).fit()
        if model is forest:
            found = shap.loss_values(rows, labels, return_std=True)[::2]
        else:
            found = shap.shap_values(rows, return_std=True)
        return found[0].reshape(len(rows), -1), found[1].reshape(len(rows), -1)

    for name, (model, n_background, settings) in cases.items():
        sample = partial(explain, model, background=X[:n_background], **settings)
        exact = sample(link_method="exact")[0]
        runs = [sample(link_method="sample", random_state=seed) for seed in range(_SEEDS)]
        misses, errors = np.array([run[0] - exact for run in runs]), np.array([r[1] for r in runs])
        largest = abs(exact).max(axis=1, keepdims=True).clip(1e-12)
        is_sampled = errors > 1e-5 * largest
        at_largest = abs(exact) == largest
        yield {
            "case": name,
            "coverage": float((abs(misses) <= 2 * errors)[is_sampled].mean()),
            "bias": float((misses * np.sign(exact) / largest)[:, at_largest].mean()),
        }
