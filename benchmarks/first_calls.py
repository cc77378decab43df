"""From a fitted model and host rows to host values, with nothing prepared beforehand."""

from __future__ import annotations

import warnings
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from bench import Bench, Rows
from measure import check, median_ms, once, warm_ms
from suite import EVERYDAY

from skshap_gpu import ShapTransformer, TreeExplainer

_BOOSTERS = ("adult-6", "adult-6-long", "letter-8", "adult-lightgbm", "adult-catboost")
_FORESTS = ("housing-forest-20", "adult-forest-20", "letter-forest-20")


def our_first_call(model: Any, X: Any, background: Any = None, **settings: Any) -> Any:
    return TreeExplainer(model, background, **settings).shap_values(X)


def shaps_first_call(model: Any, X: Any, background: Any = None) -> Any:
    import shap

    with warnings.catch_warnings(action="ignore"):
        return shap.TreeExplainer(model, background).shap_values(X, check_additivity=False)


def in_turns(*calls: Any, most_runs: int = 15, budget: float = 3) -> list[float]:
    """The median milliseconds of each. Taking turns, all meet the same noise."""
    runs: list[list[float]] = []
    while len(runs) < most_runs and np.sum(runs) < budget:
        runs.append([once(call)[0] for call in calls])
    return (1e3 * np.median(runs, axis=0)).tolist()


def first_row(bench: Bench) -> Rows:
    """A new explainer and one row, on one thread of the CPU."""
    for name in _BOOSTERS + _FORESTS:
        model, rows = bench.models.model(name), bench.models.rows(name, 101)
        if isinstance(rows, pd.DataFrame):  # shap takes no labels in a background
            codes = {column: rows[column].cat.codes for column in rows.select_dtypes("category")}
            rows = rows.assign(**codes).to_numpy(float)
        if hasattr(model, "set_param"):
            model.set_param({"nthread": 1})
        for background in (None, rows[1:]):
            ours = partial(our_first_call, model, rows[:1], background, device="cpu", n_jobs=1)
            theirs = partial(shaps_first_call, model, rows[:1], background)
            # With a background, shap takes LightGBM's category splits for thresholds. It also
            # rounds a forest's thresholds to float32, which sends a few rows the other way.
            if background is None or name != "adult-lightgbm":
                tolerance = 2e-2 if background is not None and name in _FORESTS else 3e-5
                check(ours(), theirs(), tolerance)
            our_ms, their_ms = in_turns(ours, theirs)
            row = {"case": name, "background": 0 if background is None else len(background)}
            yield row | {"shap ms": their_ms, "ours ms": our_ms, "ratio": their_ms / our_ms}


def small_first_calls(bench: Bench) -> Rows:
    """A new transformer on its default device, beside XGBoost with its DMatrix built ahead.

    ``save_raw`` is the least that we could take, since it is our only way to the trees.
    """
    settings = {"device": "auto" if bench.on_gpu else "cpu", "n_jobs": bench.threads}
    for name in EVERYDAY:
        model, peer = bench.models.model(name), bench.peer(name)
        model.set_param({"nthread": bench.threads})
        row = {"case": name, "save_raw ms": median_ms(partial(model.save_raw, "ubj"), 9)}
        for n_rows in (70, 1000, 10_000)[: 3 if bench.on_gpu else 1]:
            X = bench.models.rows(name, n_rows)

            def ours(model: Any = model, X: Any = X) -> Any:
                return ShapTransformer(model, **settings).fit().shap_values(X)

            check(ours()[:16], peer.values(X[:16]))
            # XGBoost's idle threads spin for a while, so the two do not take turns.
            their_ms = warm_ms(partial(peer.run, peer.matrix(X)), 5)
            our_ms = warm_ms(ours, 9)
            row |= {f"XGBoost ms for {n_rows}": their_ms, f"ours ms for {n_rows}": our_ms}
            row[f"{n_rows}: ratio"] = their_ms / our_ms
        model.set_param({"nthread": 1})
        alone = partial(our_first_call, model, X[:70], device="cpu", n_jobs=1)
        yield row | {"one thread ms for 70": median_ms(alone, 5)}
