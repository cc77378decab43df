"""Raw, path-dependent values and interactions: the engines beside their peers."""

from __future__ import annotations

import os
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
import pandas as pd
import peers
from bench import Bench, Rows
from first_calls import our_first_call
from measure import check, fill_ms, kernel_ms, median_ms, once, peak_memory, warm_ms
from suite import CASES, FORESTS, OTHERS, SUITE

from skshap_gpu import ShapTransformer
from skshap_gpu._machine._native import instruction_sets


def compare(bench: Bench, name: str, n_rows: int, interactions: bool = False) -> dict[str, Any]:
    """``ratio`` is to the fastest peer."""
    shap, peer, X = bench.ours(name), bench.peer(name), bench.models.rows(name, n_rows)
    call = shap.shap_interaction_values if interactions else shap.shap_values
    ours = warm_ms(lambda: call(X))
    notes: dict[str, Any] = {}
    times = {}
    if not (bench.on_gpu and peer.library == "sklearn"):  # where shap would take minutes
        notes["error"] = f"{check(call(X[:16]), peer.values(X[:16], interactions)):.0e}"
        is_linear = peer.library != "catboost"  # which first builds tables
        times["library ms"] = bench.peer_ms(lambda rows: peer.run(rows, interactions), X, is_linear)
    is_array = isinstance(X, np.ndarray)
    if bench.on_gpu and is_array and peer.library in ("xgboost", "sklearn"):
        other = (set_up := partial(peers.ShapCuda, bench.models.model(name)))()
        error = check(call(X[:16]), other.values(X[:16], interactions))
        notes["shap-cuda error"] = f"{error:.0e}"
        times["shap-cuda ms"] = median_ms(lambda: other.run(X, interactions), 5, 1)
        notes["shap-cuda set-up ms"] = median_ms(set_up, 5, 0.3)
    row = {"case": name, "rows": n_rows, **notes, **times}
    row |= {"ours ms": ours, "ratio": min(times.values()) / ours}
    if bench.on_gpu and is_array:
        import cupy

        if interactions:
            row["fill ms"] = fill_ms(call(X[:1]).nbytes * n_rows, bench.threads)

        resident = cupy.asarray(X)
        row["on GPU ms"] = warm_ms(lambda: call(resident))
        if not interactions and peer.library == "xgboost":
            synchronize = cupy.cuda.Device().synchronize
            row["predict on GPU ms"] = warm_ms(lambda: (peer.predict(resident), synchronize()), 5)
    elif not interactions and peer.library != "sklearn":
        row["predict ms"] = warm_ms(lambda: peer.predict(X), 5)
    if not interactions:
        row["one row: library ms"] = median_ms(lambda: peer.run(X[:1]), 30, 0.1)
        row["one row: ours ms"] = warm_ms(lambda: call(X[:1]), 101)
    return row


def values(bench: Bench) -> Rows:
    """The headline. Our first call is a new explainer's. A peer's is its set-up and a warm call."""
    settings = {"device": bench.device, "n_jobs": bench.threads}
    for name, case in (SUITE | FORESTS).items():
        n_rows = bench.fewer_on_cpu(case.rows, 160 if case.depth == 16 else 64)
        model, X = bench.models.model(name), bench.models.rows(name, n_rows)
        row = compare(bench, name, n_rows)
        if bench.on_gpu:
            row["first call ms"] = median_ms(partial(our_first_call, model, X, **settings), 7, 1)
            theirs = row["shap-cuda set-up ms"] + row["shap-cuda ms"]
            row["first ratio"] = min(theirs, row.get("library ms", theirs)) / row["first call ms"]
        yield row


def interactions(bench: Bench) -> Rows:
    for name, case in SUITE.items():
        if case.interaction_rows:
            yield compare(bench, name, bench.fewer_on_cpu(case.interaction_rows, 160), True)


def reused_results(bench: Bench) -> Rows:
    """Interactions into a new array, and into one that is passed as ``out``."""
    for name in ("covtype-8", "dense50-6"):
        X = bench.models.rows(name, bench.fewer_on_cpu(CASES[name].interaction_rows, 160))
        explain, peer = bench.ours(name).shap_interaction_values, bench.peer(name)
        row = {"case": name, "library ms": bench.peer_ms(partial(peer.run, interactions=True), X)}
        outs = {"out": np.empty((values := explain(X)).shape, np.float32)}
        if bench.on_gpu:
            import cupyx

            outs["pinned"] = cupyx.empty_like_pinned(outs["out"])
        for kind, out in outs.items():
            check(explain(X, out=out)[-99:], values[-99:])
            row[f"{kind} ms"] = ours = warm_ms(partial(explain, X, out=out))
            row[f"{kind} ratio"] = row["library ms"] / ours
        yield row


def wide_tables(bench: Bench) -> Rows:
    """Dense in and out, where the model reads few of the columns."""
    model = bench.models.model(name := "basehock-7")
    X, shap = bench.models.rows(name, CASES[name].rows).toarray(), bench.ours(name)
    peer = peers.ShapCuda(model) if bench.on_gpu else bench.peer(name)
    check(shap.shap_values(X[:16]), peer.values(X[:16]))
    ours, theirs = warm_ms(partial(shap.shap_values, X)), median_ms(partial(peer.run, X), 5)
    yield {"case": name, "rows": len(X), "peer ms": theirs, "ours ms": ours, "ratio": theirs / ours}


def few_interactions(bench: Bench) -> Rows:
    for n_rows in (1, 100):
        yield compare(bench, "wide1000-6", n_rows, True)


def other_models(bench: Bench) -> Rows:
    for name, case in OTHERS.items():
        # CatBoost first builds tables too, which few rows would not repay.
        n_rows = case.rows if "catboost" in name else bench.fewer_on_cpu(case.rows, 64)
        yield compare(bench, name, n_rows)


def beside_predict(bench: Bench) -> Rows:
    names = ("adult-6", "housing-8", "dense50-6", "covtype-8", "letter-6")
    for name in (*names, "adult-lightgbm", "adult-catboost"):
        shap, peer, X = bench.ours(name), bench.peer(name), bench.models.rows(name, 8192)
        check(shap.shap_values(X[:16]), peer.values(X[:16]))
        ours, theirs = (warm_ms(partial(call, X), 9) for call in (shap.transform, peer.predict))
        yield {"case": name, "predict ms": theirs, "ours ms": ours, "over predict": ours / theirs}


def frames(bench: Bench) -> Rows:
    for name in ("adult-6", "dense50-6"):
        X = bench.models.rows(name, bench.fewer_on_cpu(CASES[name].rows, 64))
        frame = pd.DataFrame(X.astype(np.float64))
        tables = {
            "float32 array": X,
            "float64 frame": frame,
            "float64 frame, columns apart": pd.concat([frame[c].copy() for c in frame], axis=1),
        }
        shap = bench.ours(name)
        times = {f"{k} ms": warm_ms(partial(shap.transform, t)) for k, t in tables.items()}
        yield {"case": name, "rows": len(X), **times}


def cpu_scaling(bench: Bench) -> Rows:
    """adult-6 on each instruction set, and on more threads with as many more rows."""
    for threads in sorted({1, max(1, bench.threads // 4), bench.threads}):
        on_cpu = replace(bench, device="cpu", threads=threads)
        shap, peer = on_cpu.ours("adult-6"), on_cpu.peer("adult-6")
        X = bench.models.rows("adult-6", 8192 * threads)
        theirs, their_ms = peer.values(X[:256]), on_cpu.peer_ms(peer.run, X)
        for name in instruction_sets()[: None if threads == 1 else 1]:
            with mock.patch.dict(os.environ, SKSHAP_GPU_INSTRUCTION_SET=name):
                check(shap.transform(X)[:256], theirs)
                ours = median_ms(partial(shap.transform, X), 9, 0.5)
            row = {"instruction set": name, "threads": threads, "rows": len(X)}
            yield row | {"peer ms": their_ms, "ours ms": ours, "ratio": their_ms / ours}


def scale(bench: Bench) -> Rows:
    """Memory is the peak beyond the input and the output."""
    cases = [("adult-6", n, {}) for n in (1_000_000, 10_000_000)]
    if bench.on_gpu:
        cases += [("adult-6", 100_000_000, {}), ("wide1000-8", 1_000_000, {"interactions": 20})]
    for name, n_rows, settings in cases:
        shap, block = bench.ours(name, **settings), bench.models.rows(name, 100_000)
        X, expected = np.tile(block, (n_rows // len(block), 1)), shap.transform(block)

        def run(shap: Any = shap, X: Any = X, expected: Any = expected) -> Any:
            result = shap.transform(X)
            check(result[-100:], expected[-100:], 0)
            return result

        seconds, host, gpu = peak_memory(run, bench.on_gpu)
        label = name + ", 20 pairs" * bool(settings)
        yield {"case": label, "rows": n_rows, "seconds": seconds, "host MiB": host, "GPU MiB": gpu}


def tables(bench: Bench) -> Rows:
    """What the tables hold, and on a GPU the time of each kernel."""
    for name, case in SUITE.items():
        shap, X = bench.ours(name), bench.models.rows(name, case.rows if bench.on_gpu else 1000)
        (program,) = programs_of(shap)
        row: dict[str, Any] = {"case": name, "splits": count_splits(bench.models.model(name))}
        if (found := program.methods[0]).name == "tables":
            row |= {
                "patches": len(found.patches) - 1,
                "MiB": found.nbytes / 2**20,
            }
        X = X if bench.on_gpu or case.depth < 16 else X[:100]
        row["rows"] = len(X)
        if bench.on_gpu:
            import cupy

            row |= kernel_ms(partial(shap.transform, cupy.asarray(X)))
        yield row


def programs_of(shap: ShapTransformer) -> list[Any]:
    return list(shap._explainer.solver.planners[0].programs(shap._explainer.selection.columns))


def count_splits(booster: Any) -> int:
    return sum(tree.count("yes=") for tree in booster.get_dump())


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
