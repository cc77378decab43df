"""Stacks, beside their own members and beside the quickest way that shap has for them."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import lightgbm
import numpy as np
import xgboost
from bench import Bench, Rows
from measure import check, once, warm_ms
from sampled import median_error, permutations_ms
from sklearn import ensemble

from skshap_gpu import ShapTransformer

_TRAINING_ROWS = 5000
# The table's case, the members, and the rows on a GPU.
_STACKS = {
    "housing, two boosters and a forest": ("housing-8", "light xgb forest", 2**16),
    "adult, two boosters": ("adult-6", "light xgb", 2**14),
    "adult, two boosters and a forest": ("adult-6", "light xgb forest", 2**14),
    "covtype, two boosters": ("covtype-6", "light xgb", 2**11),
}


def stacks(bench: Bench) -> Rows:
    """Default stacks. A classifier's values are against 100 rows, and a regressor's against none.

    The members are explained one by one, in the units in which the stack reads them.
    """
    for label, (name, members, most_rows) in _STACKS.items():
        stack = _trained(bench, name, members.split())
        X = bench.models.rows(name, bench.fewer_on_cpu(most_rows, 2**7))
        is_classifier = hasattr(stack, "classes_")
        background = bench.models.rows(name, 100, seed=1) if is_classifier else None
        fit = partial(_fitted, bench, background)
        of_members = [fit(m, "probability" if is_classifier else "raw") for m in stack.estimators_]
        members_ms = sum(warm_ms(partial(each.transform, X), 4) for each in of_members)
        for units in ("raw", "probability")[: 1 + is_classifier]:
            shap, predict = fit(stack, units), _prediction(stack, units)
            check(shap.shap_values(X[:32]).sum(axis=1) + shap.expected_value_, predict(X[:32]))
            ours = warm_ms(partial(shap.transform, X), 4)
            row = {"case": label, "units": units, "rows": len(X), "ms a row": ours / len(X)}
            row["over its members"] = ours / members_ms
            if not bench.on_gpu:
                if is_classifier:
                    row["shap ms a row"] = _sampling_ms(shap, predict, X[:4], background)
                else:
                    row["shap ms a row"] = _by_member_ms(shap, stack, X[:32])
                row["ratio"] = row["shap ms a row"] / row["ms a row"]
            yield row


def _trained(bench: Bench, name: str, members: list[str]) -> Any:
    X, y = bench.models.features(name), bench.models.table(name.partition("-")[0])[1]
    rows = np.random.default_rng(0).permutation(len(X))[:_TRAINING_ROWS]
    task = "Regressor" if name.startswith("housing") else "Classifier"
    rounds = {"n_estimators": 30 if name.startswith("covtype") else 100, "n_jobs": bench.threads}
    models = {
        "light": getattr(lightgbm, f"LGBM{task}")(verbose=-1, **rounds),
        "xgb": getattr(xgboost, f"XGB{task}")(**rounds),
        "forest": getattr(ensemble, f"RandomForest{task}")(max_depth=8, random_state=0, **rounds),
    }
    stack = getattr(ensemble, f"Stacking{task}")([(each, models[each]) for each in members], cv=2)
    return stack.fit(X[rows], y[rows])


def _fitted(bench: Bench, background: Any, model: Any, units: Any) -> ShapTransformer:
    machine: dict[str, Any] = {"device": bench.device, "n_jobs": bench.threads}
    return ShapTransformer(model, background=background, model_output=units, **machine).fit()


def _prediction(stack: Any, units: str) -> Callable[[Any], Any]:
    if units == "raw":
        return stack.decision_function if hasattr(stack, "classes_") else stack.predict
    wanted = 1 if len(stack.classes_) == 2 else slice(None)
    return lambda X: stack.predict_proba(X)[:, wanted]


def _by_member_ms(ours: ShapTransformer, stack: Any, X: Any) -> float:
    """shap reads no stack, but a user can weigh the members' values by the coefficients."""
    import shap

    explainers = [shap.TreeExplainer(member) for member in stack.estimators_]
    seconds, values = once(lambda: [each.shap_values(X) for each in explainers])
    check(ours.transform(X), np.tensordot(stack.final_estimator_.coef_, values, 1))
    return 1e3 * seconds / len(X)


def _sampling_ms(
    ours: ShapTransformer, predict: Callable[[Any], Any], X: Any, background: Any
) -> float:
    """shap's TreeExplainer cannot give true values through a link, so shap has to sample.

    It gets as many permutations as bring it within 1% of a row's largest value, or to our error if
    that is larger.
    """
    truth = ShapTransformer(**ours.get_params(deep=False) | {"tol": 0.0025}).fit().shap_values(X)
    error = max(0.01, median_error(ours.shap_values(X), truth))
    return permutations_ms(predict, X, background, truth, error)
