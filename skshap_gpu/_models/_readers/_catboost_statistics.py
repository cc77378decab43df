"""Reads the target statistics (CTRs) of a CatBoost model.

Splits only compare a statistic with its borders, so each value is kept as a rank: the number of
borders that the value is above.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable

import numpy as np
from numpy.typing import NDArray

from skshap_gpu._common import Indices, starts_of
from skshap_gpu._inputs._label_hash import HASH_RANGE
from skshap_gpu._inputs._statistics import KEY_FACTOR, LABEL, NO_KEY, Statistics
from skshap_gpu._models._readers._catboost_file import Record
from skshap_gpu._models._readers._library import RefusedModelError, require

Element = tuple[int, int, float]  # an element's kind, column and value
_Counts = tuple[NDArray[np.uint64], NDArray[np.float64]]  # keys, and a row of counts for each

# CatBoost's ECtrType.
_BORDERS, _BUCKETS, _BINARIZED_MEAN, _FLOAT_MEAN, _COUNTER, _FEATURE_FREQ = range(6)
_BUCKET = np.dtype([("key", "<u8"), ("row", "<u4")])  # a slot of CatBoost's hash table
_SUM_AND_COUNT = np.dtype([("sum", "<f4"), ("count", "<i4")])


def read_statistics(
    listed: list[Record], tables: list[Record], elements_of: Callable[[Record], tuple[Element, ...]]
) -> tuple[Statistics, list[int]]:
    """Returns the statistics, and the position among them of each entry of ``listed``."""

    def name_of(base: Record) -> tuple[tuple[Element, ...], int, int]:
        return elements_of(base["projection"]), base["kind"], base["target_classifier"]

    table_of: dict[Hashable, Record] = {name_of(table["base"]): table for table in tables}
    require(len(table_of) == len(tables), "a different name for each table of counts")
    names = [name_of(entry["statistic"]["base"]) for entry in listed]
    by_projection: dict[tuple[Element, ...], list[int]] = {}
    for number, name in enumerate(names):
        by_projection.setdefault(name[0], []).append(number)
    projections = sorted(by_projection, key=len, reverse=True)
    elements = {e: place for place, e in enumerate(sorted({e for p in projections for e in p}))}
    padded = np.full((len(projections), len(projections[0])), -1)
    keys, ranks = [], []
    for row, projection in zip(padded, projections, strict=True):
        require(projection[0][0] == LABEL, "a categorical column in every statistic")
        row[: len(projection)] = [elements[e] for e in projection]
        numbers = by_projection[projection]
        counts = {name: _counts(table_of[name]) for name in {names[number] for number in numbers}}
        keys.append(
            np.unique(
                np.concatenate([[NO_KEY], *(table_keys for table_keys, _ in counts.values())])
            )
        )
        for number in numbers:
            name = names[number]
            ranks.append(_ranks(listed[number], table_of[name], counts[name], keys[-1]))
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
    """Returns, by column, the hashes of the labels that were seen in training.

    Only columns that have a statistic of that column alone are included.
    """
    undo = np.uint64(pow(KEY_FACTOR, -2, 2**64))
    hashes = {}
    for projection in np.flatnonzero((statistics.projections >= 0).sum(axis=1) == 1):
        first, end = statistics.key_start[projection : projection + 2]
        column = int(statistics.element_column[statistics.projections[projection, 0]])
        hashes[column] = (statistics.keys[first : end - 1] * undo % np.uint64(HASH_RANGE)).tolist()
    return hashes


def players_of(statistics: Statistics, n_columns: int) -> Indices:
    """Returns, for each feature, the player that gets the credit for the feature's splits.

    A statistic of one column credits that column. Statistics of the same several columns are one
    player, which is named by the first of those statistics.
    """
    firsts: dict[tuple[int, ...], int] = {}
    derived = [
        columns[0] if len(columns) == 1 else firsts.setdefault(columns, feature)
        for feature, columns in enumerate(statistics.credited_columns, n_columns)
    ]
    return np.append(np.arange(n_columns), derived)


def _counts(table: Record) -> _Counts:
    buckets, kind = table["index"].view(_BUCKET), table["base"]["kind"]
    buckets = buckets[buckets["key"] != NO_KEY]
    if kind in (_BINARIZED_MEAN, _FLOAT_MEAN):
        means = table["counts"].view(_SUM_AND_COUNT)
        counts = np.column_stack([means["sum"], means["count"]])
    else:
        width = table["n_classes"] if kind in (_BORDERS, _BUCKETS) else 1
        counts = table["counts"].view("<i4").reshape(-1, width)
    return buckets["key"], counts[buckets["row"]].astype(np.float64)


def _ranks(
    entry: Record, table: Record, stored: _Counts, keys: NDArray[np.uint64]
) -> NDArray[np.uint8]:
    counts, statistic = np.zeros((len(keys), stored[1].shape[1])), entry["statistic"]
    counts[keys.searchsorted(stored[0])] = stored[1]
    kind, target = table["base"]["kind"], statistic["target_border"]
    if kind == _BORDERS:
        part, whole = counts[:, target + 1 :].sum(axis=1), counts.sum(axis=1)
    elif kind == _BUCKETS:
        part, whole = counts[:, target], counts.sum(axis=1)
    elif kind in (_COUNTER, _FEATURE_FREQ):
        part, whole = counts[:, 0], np.array(table["denominator"], np.float64)
    elif kind in (_BINARIZED_MEAN, _FLOAT_MEAN):
        part, whole = counts.T
    else:
        raise RefusedModelError(
            f"This CatBoost model has statistics of type number {kind}, which is not known. Train "
            "it with the default simple_ctr and combinations_ctr."
        )
    # This is computed in float32 and in CatBoost's order of operations, because common values lie
    # within rounding of the borders.
    prior_part, prior_whole, shift, scale = (
        np.float32(statistic[name]) for name in ("prior_part", "prior_whole", "shift", "scale")
    )
    share = (part.astype(np.float32) + prior_part) / (whole.astype(np.float32) + prior_whole)
    value, borders = (share + shift) * scale, entry["borders"]
    require(len(borders) < 256 and (np.diff(borders) > 0).all(), "a few borders, in order")
    return np.where(np.isnan(value), 0, borders.searchsorted(value)).astype(np.uint8)
