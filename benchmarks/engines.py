"""Raw, path-dependent values and interactions: the engines beside their peers."""

from __future__ import annotations

import os
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
import peers
from bench import Bench, Rows
from first_calls import our_first_call
from measure import check, in_new_memory_ms, median_ms, warm_ms
from suite import FORESTS, OTHERS, SUITE

from skshap_gpu._machine import _native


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
        if not interactions:
            notes["shap-cuda set-up ms"] = median_ms(set_up, 5, 0.3)
    row = {"case": name, "rows": n_rows, **notes, **times}
    row |= {"ours ms": ours, "ratio": min(times.values()) / ours}
    if bench.on_gpu and is_array:
        import cupy

        row["new memory ms"] = in_new_memory_ms(partial(call, X))
        row["new memory ratio"] = min(times.values()) / row["new memory ms"]
        row["on GPU ms"] = warm_ms(partial(call, cupy.asarray(X)), 7)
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


def wide_interactions(bench: Bench) -> Rows:
    for n_rows in (1, 100):
        yield compare(bench, "wide1000-6", n_rows, True)


def other_models(bench: Bench) -> Rows:
    for name, case in OTHERS.items():
        # CatBoost first builds tables too, which few rows would not repay.
        n_rows = case.rows if "catboost" in name else bench.fewer_on_cpu(case.rows, 64)
        yield compare(bench, name, n_rows)


def instruction_sets(bench: Bench) -> Rows:
    """One thread of the CPU, with each instruction set that it has."""
    alone = replace(bench, device="cpu", threads=1)
    for name, n_rows in (("adult-6", 8192), ("letter-forest-20", 64)):
        shap, peer, X = alone.ours(name), alone.peer(name), bench.models.rows(name, n_rows)
        theirs, their_ms = peer.values(X[:16]), alone.peer_ms(peer.run, X)
        for chosen in _native.instruction_sets():
            with mock.patch.dict(os.environ, SKSHAP_GPU_INSTRUCTION_SET=chosen):
                check(shap.shap_values(X[:16]), theirs)
                ours = median_ms(partial(shap.shap_values, X), 25, 0.5)
            row = {"case": name, "instruction set": chosen, "rows": n_rows}
            yield row | {"peer ms": their_ms, "ours ms": ours, "ratio": their_ms / ours}
