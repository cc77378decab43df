"""Runs libraries that are built on shap, untouched, before and under ``accelerate_shap``.

    pip install probatus shapash explainerdashboard mlflow-skinny
    python benchmarks/ecosystem.py [job ...]

Prints each job's two times, and the largest difference of its results as a share of the largest
result. Fails if that is over 1e-5, or if a job's explainer is not ours.
"""

import contextlib
import io
import logging
import os
import sys
import tempfile
import time
import warnings

import numpy as np
import pandas as pd
import shap
from lightgbm import LGBMClassifier
from sklearn.datasets import make_classification

from skshap_gpu import TreeExplainer, accelerate_shap

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
TOLERANCE = 1e-5


def new_model():
    return LGBMClassifier(n_estimators=100, random_state=0, verbose=-1)


# Each job returns its results, and an explainer that the library made.


def probatus(model, X, y):
    """Feature elimination, with the training of its folds, in joblib's workers as by default."""
    from probatus.feature_elimination import ShapRFECV
    from probatus.utils.shap_helpers import shap_calc

    selector = ShapRFECV(new_model(), step=5, cv=2, min_features_to_select=10, random_state=0)
    report = selector.fit_compute(X, y)
    kept = [X.columns.isin(features) for features in report["features_set"]]
    values, explainer = shap_calc(model, X[:100], return_explainer=True, random_state=0)
    return [kept, report["val_metric_mean"], values], explainer


def shapash(model, X, y):
    """Values for every row, and interactions for 300."""
    from shapash import SmartExplainer

    smart = SmartExplainer(model=model)
    smart.compile(x=X)
    pairs = smart.explainer.get_interaction_values(selection=list(X.index[:300]))
    return [smart.explainer.contributions, pairs], smart.explainer.backend.explainer


def explainerdashboard(model, X, y):
    """Probabilities against a background for every row, and interactions for 300."""
    from explainerdashboard import ClassifierExplainer

    shares = ClassifierExplainer(model, X, y, X_background=X[:100])
    odds = ClassifierExplainer(model, X[:300], y[:300], model_output="logodds")
    results = [shares.get_shap_values_df(), shares.shap_base_value()]
    return [*results, odds.shap_interaction_values()], shares.shap_explainer


def mlflow(model, X, y):
    """Saves an explainer to a folder, loads it, and explains every row."""
    from mlflow.shap import load_explainer, save_explainer

    with tempfile.TemporaryDirectory() as folder:
        explainer = shap.Explainer(model)
        save_explainer(explainer, f"{folder}/saved", pip_requirements=["shap"])
        if isinstance(explainer, TreeExplainer):  # shap 0.54 cannot load its own TreeExplainer
            explainer = load_explainer(f"{folder}/saved")
    explanation = explainer(X)
    return [explanation.values, explanation.base_values], explainer


JOBS = {job.__name__: job for job in (probatus, shapash, explainerdashboard, mlflow)}


def timed(job, *arguments):
    start = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
        results, explainer = job(*arguments)
    return time.perf_counter() - start, [np.asarray(r, float) for r in results], explainer


def main(names):
    logging.disable(logging.WARNING)
    rows, y = make_classification(1000, 20, n_informative=10, random_state=0)
    X, y = pd.DataFrame(rows).add_prefix("x"), pd.Series(y)
    model, has_failed = new_model().fit(X, y), False
    print("| Library | shap, s | Accelerated, s | Difference |\n| --- | --- | --- | --- |")
    for name in names or JOBS:
        with accelerate_shap():
            timed(JOBS[name], model, X, y)  # so that neither time includes imports
            after, found, explainer = timed(JOBS[name], model, X, y)
        before, expected, _ = timed(JOBS[name], model, X, y)
        pairs = zip(found, expected, strict=True)
        difference = max(np.abs(a - b).max() / np.abs(b).max() for a, b in pairs)
        has_failed |= not (difference <= TOLERANCE and isinstance(explainer, TreeExplainer))
        print(f"| {name} | {before:.2f} | {after:.2f} | {difference:.0e} |", flush=True)
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
