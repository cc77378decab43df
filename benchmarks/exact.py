"""Exact values through a link."""

from __future__ import annotations

from functools import partial

import numpy as np
from bench import Bench, Rows
from measure import check, median_ms, once

# The model, and its rows on a GPU.
_BY_PLAYERS = {
    8: ("housing-6-binary", 2**17),
    14: ("adult-6-binary", 2**16),
    16: ("letter-6-binary", 2**14),
    20: ("dense20-6-binary", 2**8),
}


def exact_links(bench: Bench) -> Rows:
    """Probabilities against 100 rows. Rescaling's error is the largest in a row, as a share of that
    row's largest value."""
    for n_players, (name, most_rows) in _BY_PLAYERS.items():
        n_rows = bench.fewer_on_cpu(most_rows, 2**8)
        X, background = bench.models.rows(name, n_rows), bench.models.rows(name, 100, seed=1)
        fit = partial(bench.ours, name, background=background, model_output="probability")
        shap, predict = fit(link_method="exact"), bench.models.model(name).inplace_predict
        exact, rescaled = shap.transform(X[:256]), fit(link_method="rescale").transform(X[:256])
        check(exact.sum(axis=1) + shap.expected_value_, predict(X[:256]), 1e-5)
        ours = median_ms(partial(shap.transform, X), 4) / n_rows
        row = {"case": name, "players": n_players, "rows": n_rows, "rows a second": 1e3 / ours}
        if bench.on_gpu:
            errors = abs(rescaled - exact).max(axis=1) / abs(exact).max(axis=1)
            tops = [np.sort(np.argsort(abs(values))[:, -3:]) for values in (exact, rescaled)]
            row["median error of rescaling"] = float(np.median(errors))
            row["another top three"] = float((tops[0] != tops[1]).any(axis=1).mean())
        elif n_players <= 14:
            row["shap ms a row"] = _shaps_exact_ms(bench, name, X[:16], background, exact[:16])
            row["ratio"] = row["shap ms a row"] / ours
        yield row


def _shaps_exact_ms(
    bench: Bench, name: str, X: np.ndarray, background: np.ndarray, ours: np.ndarray
) -> float:
    import shap

    predict = bench.peer(name).model.inplace_predict
    explainer = shap.ExactExplainer(predict, shap.maskers.Independent(background))
    explainer(X[:1], silent=True)  # which compiles its code
    seconds, theirs = once(partial(explainer, X, silent=True))
    check(ours, theirs.values, 1e-5)
    return 1e3 * seconds / len(X)
