"""Values against a background."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import peers
from bench import Bench, Rows
from first_calls import in_turns, our_first_call, shaps_first_call
from measure import check, median_ms, once, peak_memory, warm_ms
from sklearn.ensemble import ExtraTreesRegressor
from suite import CASES, generate

from skshap_gpu import ShapTransformer

_OTHER_SHALLOW = ("adult-6-long", "housing-8-long", "dense50-6")

_RESCALED = {"model_output": "probability", "link_method": "rescale"}


def background_peers(bench: Bench) -> Rows:
    """Every time includes fitting or building the explainer."""
    model, rows = bench.models.model("adult-6"), bench.models.rows
    cases = [("Woodelf", 1_048_576, 10_000)]
    if not bench.on_gpu:
        cases = [("Woodelf", 131_072, 10_000), ("shap", 10_000, 100)]
    for peer, n_rows, size in cases:
        X, background = rows("adult-6", n_rows), rows("adult-6", size, seed=1)
        if peer == "shap":
            theirs = peers.shap_with_background(model, X[:256], background)
            their_ms = bench.peer_ms(
                partial(peers.shap_with_background, model, background=background), X
            )
        else:
            call = partial(peers.woodelf, model, X, background, bench.on_gpu)
            theirs, their_ms = call()()[:256], 1e3 * once(call)[0]

        def run(X: Any = X, background: Any = background) -> Any:
            return bench.ours("adult-6", background=background).transform(X)

        error, ours = check(run()[:256], theirs), median_ms(run, 5)
        row = {"peer": peer, "rows": n_rows, "background": size, "error": f"{error:.0e}"}
        yield row | {"peer ms": their_ms, "ours ms": ours, "ratio": their_ms / ours}


def background_sizes(bench: Bench) -> Rows:
    cases = [("adult-6", size, 1_048_576) for size in (100, 10_000, 1_000_000)]
    cases += [(name, 10_000, CASES[name].rows) for name in _OTHER_SHALLOW]
    cases += [("adult-16", 10_000, 2048)]
    for name, size, n_rows in cases:
        X = bench.models.rows(name, bench.fewer_on_cpu(n_rows, 64))
        background, fitted = bench.models.rows(name, size, seed=1), []
        bench.models.model(name)

        def fit(name: str = name, background: Any = background, fitted: Any = fitted) -> None:
            fitted.append(bench.ours(name, background=background))

        fit_seconds, fit_memory, _ = peak_memory(fit, False)
        (shap,) = fitted
        _, host, gpu = peak_memory(partial(shap.transform, X), bench.on_gpu)
        row = {"case": name, "background": size, "rows": len(X), "fit ms": 1e3 * fit_seconds}
        row["transform ms"] = median_ms(partial(shap.transform, X), 5)
        if bench.on_gpu:
            import cupy

            row["on GPU ms"] = warm_ms(partial(shap.transform, cupy.asarray(X)), 3)
        yield row | {"fit MiB": fit_memory, "transform MiB": host, "GPU MiB": gpu}


def deep_forests(bench: Bench) -> Rows:
    """Against 100 rows, on one thread of the CPU, with the explainer's set-up on both sides."""
    for data in ("housing", "adult", "letter", "dense50"):
        model, rows = bench.models.model(name := f"{data}-forest-20"), bench.models.rows(name, 300)
        row: dict[str, Any] = {"case": name}
        for n_rows in (1, 200):
            job = model, rows[100 : 100 + n_rows], rows[:100]
            ours = partial(our_first_call, *job, device="cpu", n_jobs=1)
            if n_rows == 1:
                # shap rounds thresholds to float32, which sends a few rows the other way.
                check(values := ours(), shaps_first_call(*job), 2e-2)
                predict = getattr(model, "predict_proba", model.predict)
                check(values.sum(axis=1), predict(job[1]) - predict(job[2]).mean(axis=0))
            our_ms, their_ms = in_turns(ours, partial(shaps_first_call, *job), budget=3)
            row |= {f"shap ms for {n_rows}": their_ms, f"ours ms for {n_rows}": our_ms}
            row[f"{n_rows}: ratio"] = their_ms / our_ms
        yield row | {"ours MiB": peak_memory(ours, False)[1]}


def deep_backgrounds(bench: Bench) -> Rows:
    """The first call includes ``fit``, but not the loading of kernels."""
    for name in ("housing-forest", "adult-forest", "letter-forest", "adult-16"):
        X = bench.models.rows(name, bench.fewer_on_cpu(2000, 64))
        fit = partial(bench.ours, name, background=bench.models.rows(name, 100, seed=1))
        warm = warm_ms(partial(fit().transform, X), 3)
        first = median_ms(lambda fit=fit, X=X: fit().transform(X), 3, 1)
        yield {"case": name, "rows": len(X), "first call ms": first, "warm ms": warm}


def long_backgrounds(bench: Bench) -> Rows:
    """A new explainer and one row against 10,000, whole and in pieces of 250, on one thread."""
    X, y = generate(20_000, 20)
    cases = {"extra trees": (ExtraTreesRegressor(10, random_state=0).fit(X := X.to_numpy(), y), X)}
    for name in ("housing-forest-20", "adult-forest-20"):
        cases[name] = bench.models.model(name), bench.models.rows(name, 10_001)
    for name, (model, rows) in cases.items():

        def run(background: Any, model: Any = model, row: Any = rows[-1:]) -> Any:
            shap = ShapTransformer(model, background=background, device="cpu", n_jobs=1)
            return shap.fit_transform(row)

        seconds, memory, _ = peak_memory(partial(run, rows[:10_000]), False)
        in_pieces = sum(once(partial(run, piece))[0] for piece in np.split(rows[:10_000], 40))
        yield {"case": name, "whole ms": 1e3 * seconds, "MiB": memory, "pieces ms": 1e3 * in_pieces}


def softmax(bench: Bench) -> Rows:
    """Warm, against 100 rows. The library predicts at its rate for 4,096 rows."""
    for name in ("covtype-6", "letter-6"):
        X, background = (bench.models.rows(name, n, n) for n in (bench.fewer_on_cpu(4096, 32), 100))
        shap = bench.ours(name, background=background, **_RESCALED)
        predict = bench.models.model(name).inplace_predict
        totals = shap.shap_values(X[:99]).sum(axis=1) + shap.expected_value_
        check(totals, predict(X[:99]), 1e-5)
        row = {"case": name, "rows": len(X), "ours ms": warm_ms(partial(shap.transform, X), 5)}
        if not bench.on_gpu:
            theirs = warm_ms(partial(bench.peer(name).predict, bench.models.rows(name, 4096)))
            row["over predict"] = row["ours ms"] / (theirs * len(X) / 4096)
        yield row


def links(bench: Bench) -> Rows:
    """Each warm call beside raw values against the same background."""
    cases = [("adult-6-binary", size, 100_000) for size in (100, 1000, 100_000)]
    cases += [("covtype-8", 100, 256), ("letter-6", 100, 256)]
    for name, size, n_rows in cases:
        X = bench.models.rows(name, bench.fewer_on_cpu(n_rows, 10))
        background = bench.models.rows(name, size, seed=1)
        raw = bench.ours(name, background=background)
        fit = partial(bench.ours, name, background=background, **_RESCALED)
        seconds, shap = once(lambda fit=fit, X=X: (fitted := fit(), fitted.transform(X[:1]))[0])
        totals = shap.shap_values(X[:999]).sum(axis=1) + shap.expected_value_
        check(totals, bench.models.model(name).inplace_predict(X[:999]), 1e-5)
        row = {"case": name, "background": size, "rows": len(X), "first call ms": 1e3 * seconds}
        times = {"raw ms": warm_ms(partial(raw.transform, X))}
        times["probability ms"] = median_ms(partial(shap.transform, X))
        times["loss ms"] = warm_ms(partial(shap.loss_values, X, np.arange(len(X)) % 2))
        yield row | times | {"over raw": times["probability ms"] / times["raw ms"]}


def link_peers(bench: Bench) -> Rows:
    """The cold time includes ``fit``, as shap's includes building its explainer."""
    name, rows = "adult-6-binary", bench.models.rows
    X, background = rows(name, 10_000), rows(name, 100, seed=1)
    model, units = bench.models.model(name), "probability"
    peer = partial(peers.shap_with_background, model, background=background, model_output=units)
    theirs, their_ms = peer(X[:256]), bench.peer_ms(peer, X)
    fit = partial(bench.ours, name, background=background, **_RESCALED)
    error = check((shap := fit()).transform(X[:256]), theirs, 1e-3)
    ours, cold = warm_ms(partial(shap.transform, X)), median_ms(lambda: fit().transform(X), 5)
    row = {"error": f"{error:.0e}", "shap ms": their_ms, "ours ms": ours, "cold ms": cold}
    yield row | {"ratio": their_ms / ours, "cold ratio": their_ms / cold}
