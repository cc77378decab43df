"""Partial dependence and Friedman's H. Every time includes reading the model."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xgboost
from bench import Bench, Rows
from measure import check, median_ms, once, warm_ms
from sklearn.inspection import partial_dependence

from skshap_gpu import TreeEffects


def _curves(bench: Bench, model: Any, X: np.ndarray, **options: Any) -> list[Any]:
    effects = TreeEffects(model, X, device=bench.device, n_jobs=bench.threads, **options)
    return [effects.partial_dependence(column) for column in range(X.shape[1])]


def effect_peers(bench: Bench) -> Rows:
    """All 8 features of 4,000 housing rows, through a classifier of 200 trees of depth 6."""
    from woodelf.pdp import woodelf_pdp

    X, y = bench.models.features("housing-8"), bench.models.table("housing")[1]
    model = xgboost.XGBClassifier(n_estimators=200, n_jobs=bench.threads).fit(X, y > np.median(y))
    X = bench.models.rows("housing-8", 4000)
    ours = partial(_curves, bench, model, X)
    seconds, theirs = once(lambda: [partial_dependence(model, X, [c]) for c in range(8)])
    for own, other in zip(ours(), theirs, strict=True):
        check(own.average, other.average, 1e-5)
    row = {"peer": "scikit-learn", "peer ms": 1e3 * seconds, "ours ms": median_ms(ours)}
    yield row | {"ratio": row["peer ms"] / row["ours ms"]}

    ways = (partial(woodelf_pdp, model, pd.DataFrame(X), use_woodelfhd=hd) for hd in (False, True))
    row = {"peer": "Woodelf, raw", "peer ms": min(median_ms(way, 2, 99) for way in ways)}
    row["ours ms"] = median_ms(partial(ours, model_output="raw"))
    yield row | {"ratio": row["peer ms"] / row["ours ms"]}


def effect_sizes(bench: Bench) -> Rows:
    for name, n_rows in (("adult-6", 100_000), ("adult-6", 1_000_000), ("housing-forest-20", 4000)):
        model, X = bench.models.model(name), bench.models.rows(name, bench.fewer_on_cpu(n_rows, 50))
        effects = partial(TreeEffects, model, X, device=bench.device, n_jobs=bench.threads)
        row = {"case": name, "rows": len(X)}
        row["all curves ms"] = warm_ms(partial(_curves, bench, model, X), 3)
        yield row | {"H ms": median_ms(lambda effects=effects: effects().h_statistic(), 2)}
