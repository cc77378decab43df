"""The target statistics (CTRs) in a CatBoost export, as ranks among each one's borders."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skshap_gpu._basics._ragged import starts_of
from skshap_gpu._forest import Indices
from skshap_gpu._inputs._label_hash import HASH_RANGE
from skshap_gpu._inputs._statistics import KEY_FACTOR, LABEL, NO_KEY, Statistics
from skshap_gpu._models._readers._format import RefusedModelError, require

Document = dict[str, Any]
Element = tuple[int, int, float]  # its kind, column and value
_Counts = tuple[NDArray[np.uint64], NDArray[np.float64]]  # keys, and a row of counts for each


def read_statistics(
    listed: list[Document], tables: Document, element: Callable[[Document], Element]
) -> tuple[Statistics, list[int]]:
    """Also returns the place that each of those ``listed`` has among them."""
    by_projection: dict[tuple[Element, ...], list[int]] = {}
    for number, entry in enumerate(listed):
        by_projection.setdefault(tuple(map(element, entry["elements"])), []).append(number)
    projections = sorted(by_projection, key=len, reverse=True)
    elements = {e: place for place, e in enumerate(sorted({e for p in projections for e in p}))}
    padded = np.full((len(projections), len(projections[0])), -1)
    keys, ranks = [], []
    for row, projection in zip(padded, projections, strict=True):
        require(projection[0][0] == LABEL, "a categorical column in every statistic")
        row[: len(projection)] = [elements[e] for e in projection]
        entries = [listed[number] for number in by_projection[projection]]
        counts = {name: _counts(tables[name]) for name in {e["identifier"] for e in entries}}
        keys.append(np.unique(np.concatenate([[NO_KEY], *(own for own, _ in counts.values())])))
        for entry in entries:
            name = entry["identifier"]
            ranks.append(_ranks(entry, tables[name], counts[name], keys[-1]))
    kinds, columns, values = zip(*elements, strict=True)
    sizes = [len(by_projection[projection]) for projection in projections]
    statistics = Statistics(
        element_kind=np.array(kinds, np.int64),
        element_column=np.array(columns, np.int64),
        element_value=np.array(values, np.float64),
        projections=padded,
        key_start=starts_of(list(map(len, keys))),
        keys=np.concatenate(keys),
        projection_of=np.repeat(np.arange(len(projections)), sizes),
        ranks=np.concatenate(ranks),
    )
    order = [number for projection in projections for number in by_projection[projection]]
    return statistics, np.argsort(order).tolist()


def trained_hashes(statistics: Statistics) -> dict[int, list[int]]:
    """The hashes of the labels that training met, for each column with a statistic of its own."""
    undo = np.uint64(pow(KEY_FACTOR, -2, 2**64))
    hashes = {}
    for projection in np.flatnonzero((statistics.projections >= 0).sum(axis=1) == 1):
        first, end = statistics.key_start[projection : projection + 2]
        column = int(statistics.element_column[statistics.projections[projection, 0]])
        hashes[column] = (statistics.keys[first : end - 1] * undo % np.uint64(HASH_RANGE)).tolist()
    return hashes


def players_of(statistics: Statistics, n_columns: int) -> Indices:
    """Statistics that credit the same columns are one player: that column, if it is only one."""
    firsts: dict[tuple[int, ...], int] = {}
    derived = [
        columns[0] if len(columns) == 1 else firsts.setdefault(columns, feature)
        for feature, columns in enumerate(statistics.credited_columns, n_columns)
    ]
    return np.append(np.arange(n_columns), derived)


def _counts(table: Document) -> _Counts:
    cells, stride = table["hash_map"], int(table["hash_stride"])
    require(1 < stride <= len(cells) and len(cells) % stride == 0, "counts for every key")
    keys = np.array(list(map(int, cells[::stride])), np.uint64)
    counts = np.array([cells[place::stride] for place in range(1, stride)], np.float64).T
    is_real = keys != NO_KEY  # the export lists an empty slot of CatBoost's hash table too
    return keys[is_real], counts[is_real]


def _ranks(
    entry: Document, table: Document, stored: _Counts, keys: NDArray[np.uint64]
) -> NDArray[np.uint8]:
    counts = np.zeros((len(keys), stored[1].shape[1]))
    counts[keys.searchsorted(stored[0])] = stored[1]
    kind, target = entry["ctr_type"], int(entry["target_border_idx"])
    if kind == "Borders":
        part, whole = counts[:, target + 1 :].sum(axis=1), counts.sum(axis=1)
    elif kind == "Buckets":
        part, whole = counts[:, target], counts.sum(axis=1)
    elif kind in ("Counter", "FeatureFreq"):
        part, whole = counts[:, 0], np.array(table["counter_denominator"], np.float64)
    elif kind in ("BinarizedTargetMeanValue", "FloatTargetMeanValue"):
        part, whole = counts.T
    else:
        raise RefusedModelError(
            f"This CatBoost model has statistics of the type {kind!r}, which is not known. Train "
            "it with the default simple_ctr and combinations_ctr."
        )
    # In float32 and in CatBoost's order, because borders lie within rounding of common values.
    prior_part, prior_whole, shift, scale = (
        np.float32(entry[name])
        for name in ("prior_numerator", "prior_denomerator", "shift", "scale")
    )
    share = (part.astype(np.float32) + prior_part) / (whole.astype(np.float32) + prior_whole)
    value, borders = (share + shift) * scale, np.array(entry["borders"], np.float32)
    require(len(borders) < 256 and (np.diff(borders) > 0).all(), "a few borders, in order")
    return np.where(np.isnan(value), 0, borders.searchsorted(value)).astype(np.uint8)
