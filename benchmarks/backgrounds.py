"""Values against a background."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import peers
from bench import Bench, Rows
from measure import check, median_ms, once, peak_memory, warm_ms
from sklearn.ensemble import ExtraTreesRegressor
from suite import FORESTS, generate

from skshap_gpu import ShapTransformer


def background_peers(bench: Bench) -> Rows:
    """Every time includes fitting or building the explainer. shap's probabilities are rescaled."""
    cases = (
        ("Woodelf", "adult-6", "raw", 131_072, 10_000),
        ("shap", "adult-6", "raw", 10_000, 100),
        ("shap", "adult-6-binary", "probability", 10_000, 100),
    )
    for peer, name, units, n_rows, size in cases:
        model, rows = bench.models.model(name), bench.models.rows
        X, background = rows(name, n_rows), rows(name, size, seed=1)
        settings = {"background": background, "model_output": units}
        if peer == "shap":
            call = partial(peers.shap_with_background, model, **settings)
            theirs, their_ms = call(X[:256]), bench.peer_ms(call, X)
        else:
            woodelf = partial(peers.woodelf, model, X, background, bench.on_gpu)
            theirs, their_ms = woodelf()()[:256], 1e3 * once(woodelf)[0]

        def run(name: str = name, X: Any = X, settings: Any = settings) -> Any:
            return bench.ours(name, link_method="rescale", **settings).transform(X)

        check(run()[:256], theirs, 3e-5 if units == "raw" else 1e-3)
        row = {"peer": peer, "units": units, "rows": n_rows, "background": size}
        ours = median_ms(run, 5)
        yield row | {"peer ms": their_ms, "ours ms": ours, "ratio": their_ms / ours}


def background_sizes(bench: Bench) -> Rows:
    cases = [("adult-6", size, 1_048_576) for size in (100, 10_000, 1_000_000)]
    cases += [("adult-6-long", 10_000, 1_048_576)]
    cases += [(name, 100, 2000) for name in (*FORESTS, "adult-16")]
    cases += [("adult-16", 10_000, 200)]
    for name, size, n_rows in cases:
        X = bench.models.rows(name, bench.fewer_on_cpu(n_rows, 64))
        fit = partial(bench.ours, name, background=bench.models.rows(name, size, seed=1))
        warm = warm_ms(partial(fit().transform, X), 3)
        first, memory, _ = peak_memory(lambda fit=fit, X=X: fit().transform(X), False)
        row = {"case": name, "background": size, "rows": len(X), "first call ms": 1e3 * first}
        yield row | {"warm ms": warm, "host MiB": memory}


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
