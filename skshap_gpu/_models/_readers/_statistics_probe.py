"""The probe of a model with statistics, whose features cannot be drawn one by one."""

from __future__ import annotations

import numpy as np

from skshap_gpu._forest._predict import predict_raw
from skshap_gpu._inputs._statistic_rows import signed_hashes
from skshap_gpu._inputs._statistics import HAS_LABEL, Statistics
from skshap_gpu._machine._copier import Copier
from skshap_gpu._models._readers._agreement import check_agreement
from skshap_gpu._models._readers._probe import ProbeRows
from skshap_gpu._models._readers._reading import Reading

UNSEEN_LABEL = "<a label that no model was trained on>"
_N_ROWS = 96
_UNSEEN_SHARE = 0.1


def check_statistics(reading: Reading, statistics: Statistics) -> None:
    forest, rng = reading.forest, np.random.default_rng(0)
    probe, n_columns = ProbeRows(forest, reading.rules), forest.n_features - len(statistics)
    rows = np.zeros((_N_ROWS, forest.n_features))
    rows[:, probe.features] = probe.draw(_N_ROWS)

    # Some borders are in combinations alone, and in no split.
    is_compared = statistics.element_kind > HAS_LABEL
    compared = statistics.element_column[is_compared]
    for column, border in zip(compared, statistics.element_value[is_compared], strict=True):
        beside = [border, np.nextafter(np.float32(border), np.float32(np.inf))]
        rows[rng.choice(_N_ROWS, 2, replace=False), column] = beside

    hashes = []
    for column in statistics.hashed_columns.tolist():
        labels = reading.rules.labels[column]
        codes = rng.integers(max(len(labels), 1), size=_N_ROWS)
        codes[rng.random(_N_ROWS) < _UNSEEN_SHARE] = len(labels)
        rows[:, column] = np.where(codes < len(labels), codes, np.nan)
        drawn = [labels[code] if code < len(labels) else UNSEEN_LABEL for code in codes]
        hashes.append(signed_hashes(drawn, f"Column {column}"))

    ranks = np.empty((len(statistics), _N_ROWS), np.float32)
    inputs = np.array([*hashes, *rows.T[statistics.compared_columns]], np.float64)
    statistics.fill(ranks, inputs, Copier())
    rows[:, n_columns:] = ranks.T
    ours, theirs = predict_raw(forest, rows), reading.predict(rows[:, :n_columns])
    size = np.abs(forest.base).max() + np.abs(forest.value).max() * forest.n_trees
    check_agreement(ours, theirs, 1e-11 * size, "CatBoost model")
