"""Whole jobs, from the user's call to its result: frames, reasons, summaries and records."""

from __future__ import annotations

import json
from functools import partial
from itertools import cycle

import numpy as np
import pandas as pd
from bench import Bench, Rows
from measure import check, once, peak_memory, warm_ms

from skshap_gpu import ShapTransformer


def default_model(bench: Bench, n_rows: int) -> tuple[ShapTransformer, pd.DataFrame]:
    """Fitted on adult, and rows of that with its text as ``read_csv`` gives it."""
    X, y = bench.models.table("adult")
    X = X.astype(dict.fromkeys(X.select_dtypes("category"), "str"))
    shap = ShapTransformer(device=bench.device, n_jobs=bench.threads, random_state=0).fit(X, y)
    return shap, X.sample(n_rows, replace=True, random_state=0, ignore_index=True)


def jobs(bench: Bench) -> Rows:
    shap, text = default_model(bench, bench.fewer_on_cpu(1_048_576, 16))
    labelled = text.select_dtypes(exclude="number").columns
    categories = text.astype(dict.fromkeys(labelled, "category"))
    segments = categories[labelled[0]] if len(labelled) else np.arange(len(text)) % 8
    values = shap.transform(text)
    check(shap.transform(categories), values, 0)
    check(shap.summarize(categories).mean_abs, abs(values).mean(axis=0), 1e-9)
    check(abs(shap.top_features(categories)[1][:, 0]), abs(values).max(axis=1), 0)
    calls = {
        "transform": shap.transform,
        "top_features": shap.top_features,
        "summarize": shap.summarize,
        "summarize by segment": partial(shap.summarize, by=segments),
    }
    for name, call in calls.items():
        times = {"text ms": warm_ms(partial(call, text))}
        times["category ms"] = warm_ms(partial(call, categories))
        yield {"job": name, "rows": len(text), **times}


def scale(bench: Bench) -> Rows:
    """Memory is the peak beyond the input and the output."""
    shap, block = bench.ours("adult-6"), bench.models.rows("adult-6", 100_000)
    cases = [(shap.transform, 10**6), (shap.transform, 10**7), (shap.transform, 10**8)]
    cases += [(shap.summarize, 10**7), (shap.top_features, 10**7)]
    for job, n_rows in cases:
        X = np.tile(block, (bench.fewer_on_cpu(n_rows, 100) // len(block) or 1, 1))
        warm_ms(partial(job, block), 1)
        seconds, host, gpu = peak_memory(partial(job, X), bench.on_gpu)
        row = {"job": job.__name__, "rows": len(X), "seconds": seconds}
        yield row | {"host MiB": host, "GPU MiB": gpu}


def huge_result(bench: Bench) -> Rows:
    """More than 2**32 values, which takes 18 GB."""
    shap, X = bench.ours("wide1000-6"), bench.models.rows("wide1000-6", 4400)
    expected, tables = shap.shap_interaction_values(X[-2:]), {"host": X}
    if bench.on_gpu:
        import cupy

        tables["GPU"] = cupy.asarray(X)
    for place, table in tables.items():
        seconds, result = once(partial(shap.shap_interaction_values, table))
        check(result[-2:] if place == "host" else result[-2:].get(), expected, 0)
        yield {"result on": place, "values": result.size, "seconds": seconds}


def one_row(bench: Bench) -> Rows:
    """On one thread of the CPU, with another row at each call."""
    bench = Bench(bench.models, "cpu", 1)
    shap, peer = bench.ours("adult-6"), bench.peer("adult-6")
    default, frame = default_model(bench, 500)
    rows = list(bench.models.rows("adult-6", 500)[:, None])
    records = json.loads(frame.to_json(orient="records"))
    check(default.transform(records), default.transform(frame), 1e-6)
    calls = {
        "XGBoost's inplace_predict": (peer.predict, rows),
        "an array row": (shap.transform, rows),
        "a record with text": (default.transform, records),
        "top_features of a record": (default.top_features, records),
        "a frame's row with text": (default.transform, [frame[i : i + 1] for i in range(500)]),
    }
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(5):  # in turns, so that all meet the same noise
        for name, (call, inputs) in calls.items():
            times[name].append(warm_ms(lambda c=call, i=cycle(inputs): c(next(i)), 500))  # noqa: B008
    medians = {name: float(np.median(found)) for name, found in times.items()}
    for name, time in medians.items():
        yield {"call": name, "ms": time, "over predict": time / next(iter(medians.values()))}
