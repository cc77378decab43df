"""From a fitted model and host rows to host values, with nothing prepared beforehand."""

from __future__ import annotations

import os
import pickle
import statistics
import subprocess
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from bench import Bench, Rows
from measure import check, median_ms, once, peak_memory, warm_ms
from suite import EVERYDAY, FORESTS

from skshap_gpu import ShapTransformer, TreeExplainer

_IMPORT = """
import time, sklearn.base
start = time.perf_counter()
from skshap_gpu import ShapTransformer, TreeExplainer
print(time.perf_counter() - start)
"""
_NEW_PROCESS = """
import pickle, sys, time
from skshap_gpu import ShapTransformer
if sys.argv[2] == "cuda":
    import cupy
with open(sys.argv[1], "rb") as file:
    model, X = pickle.load(file)
start = time.perf_counter()
ShapTransformer(model, device=sys.argv[2]).fit_transform(X)
print(time.perf_counter() - start)
"""


def our_first_call(model: Any, X: Any, background: Any = None, **settings: Any) -> Any:
    return TreeExplainer(model, background, **settings).shap_values(X)


def shaps_first_call(model: Any, X: Any, background: Any = None) -> Any:
    import shap

    with warnings.catch_warnings(action="ignore"):
        return shap.TreeExplainer(model, background).shap_values(X, check_additivity=False)


def in_turns(*calls: Any, most_runs: int = 15, budget: float = 8) -> list[float]:
    """The median milliseconds of each. Taking turns, all meet the same noise."""
    runs: list[list[float]] = []
    while len(runs) < most_runs and np.sum(runs) < budget:
        runs.append([once(call)[0] for call in calls])
    return (1e3 * np.median(runs, axis=0)).tolist()


def first_row(bench: Bench) -> Rows:
    """A new explainer and one row, on one thread of the CPU."""
    boosters = ("adult-6", "adult-6-long", "adult-lightgbm", "adult-catboost")
    for name in (*boosters, "housing-forest-20", *FORESTS):
        model, rows = bench.models.model(name), bench.models.rows(name, 101)
        if isinstance(rows, pd.DataFrame):  # shap takes no labels in a background
            codes = {column: rows[column].cat.codes for column in rows.select_dtypes("category")}
            rows = rows.assign(**codes).to_numpy(float)
        if hasattr(model, "set_param"):
            model.set_param({"nthread": 1})
        for background in (None, rows[1:])[: 1 + (name in boosters)]:
            ours = partial(our_first_call, model, rows[:1], background, device="cpu", n_jobs=1)
            theirs = partial(shaps_first_call, model, rows[:1], background)
            # With a background, shap takes LightGBM's category splits for thresholds.
            if background is None or name != "adult-lightgbm":
                check(ours(), theirs())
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
        yield row | {"70 over save_raw": row["ours ms for 70"] / row["save_raw ms"]}


def first_interactions(bench: Bench) -> Rows:
    """The first call after ``fit``."""
    for name, case in FORESTS.items():
        X = bench.models.rows(name, bench.fewer_on_cpu(case.interaction_rows, 64))
        fitted = [bench.ours(name) for _ in range(4)]
        first = [1e3 * once(partial(shap.shap_interaction_values, X))[0] for shap in fitted]
        check(fitted[0].shap_interaction_values(X[:16]).sum(axis=2), fitted[0].shap_values(X[:16]))
        row = {"case": name, "rows": len(X), "very first ms": first[0]}
        row["ours ms"] = statistics.median(first[1:])
        yield row | {"warm ms": warm_ms(partial(fitted[0].shap_interaction_values, X), 3)}


def seconds_in_new_process(code: str, *arguments: Any, **variables: str) -> float:
    command = [sys.executable, "-c", code, *arguments]
    return float(subprocess.check_output(command, env=os.environ | variables))


def imports(bench: Bench) -> Rows:
    seconds = statistics.median(seconds_in_new_process(_IMPORT) for _ in range(9))
    yield {"case": "both classes, after sklearn.base", "ms": 1e3 * seconds}


def new_process(bench: Bench) -> Rows:
    """From the end of its imports to its first values, which includes starting CUDA."""
    for name, n_rows in (("adult-6", 1), ("adult-6", 100_000), ("housing-forest", 2000)):
        runs = []
        for _ in range(3):
            with tempfile.TemporaryDirectory() as folder:
                job = bench.models.model(name), bench.models.rows(name, n_rows)
                (path := Path(folder, "job.pkl")).write_bytes(pickle.dumps(job))
                caches = {"CUPY_CACHE_DIR": f"{folder}/cupy", "CUDA_CACHE_PATH": f"{folder}/cuda"}
                run = partial(seconds_in_new_process, _NEW_PROCESS, path, bench.device, **caches)
                runs.append([run(), run()])
        empty, cached = (1e3 * np.median(runs, axis=0)).tolist()
        yield {"case": name, "rows": n_rows, "empty cache ms": empty, "cached kernels ms": cached}


def preparing(bench: Bench) -> Rows:
    """A new explainer and one row, as a forest of fully grown trees gets larger."""
    import shap  # noqa: F401, which would otherwise be on its first call's clock

    for name in ("housing-forest-20", "housing-forest", "housing-forest-1000"):
        model, X = bench.models.model(name), bench.models.rows(name, 1)
        n_nodes = sum(tree.tree_.node_count for tree in model.estimators_)
        ours = ShapTransformer(model, device="cpu", n_jobs=1).fit_transform
        seconds, memory, _ = peak_memory(partial(ours, X), False)
        del ours
        row = {"case": name, "nodes": n_nodes, "ours ns a node": 1e9 * seconds / n_nodes}
        row |= {"ours MiB": memory}
        seconds, memory, _ = peak_memory(partial(shaps_first_call, model, X), False)
        yield row | {"shap ns a node": 1e9 * seconds / n_nodes, "shap MiB": memory}
