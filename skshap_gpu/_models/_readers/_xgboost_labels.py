"""The labels of an XGBoost model's categorical columns, as each of its versions stores them."""

from __future__ import annotations

from itertools import pairwise

import numpy as np

from skshap_gpu._common import starts_of
from skshap_gpu._forest._rules import Labels
from skshap_gpu._forest._trees import Forest
from skshap_gpu._models._readers._library import (
    LabelSource,
    Names,
    RefusedModelError,
    Version,
    column_title,
    levels_as_trained,
    require,
)
from skshap_gpu._models._readers._nodes import flatten
from skshap_gpu._models._readers._ubjson import Document

# Unsigned labels are saved in signed arrays, with one of these type codes.
_UNSIGNED_BITS = {10: 8, 12: 16, 14: 32, 16: 64}


def stored_encoders(ensemble: Document, n_features: int) -> dict[int, Document]:
    # XGBoost stores encoders from release 3.1 on, if the model was trained on a frame.
    encoders = ensemble.get("cats", {}).get("enc", ())
    require(len(encoders) in (0, n_features), "one category encoder per feature")
    return {
        column: encoder
        for column, encoder in enumerate(encoders)
        if (len(encoder["offsets"]) > 1 if "offsets" in encoder else len(encoder["values"]))
    }


def read_labels(
    learner: Document,
    stored: dict[int, Document],
    version: Version,
    forest: Forest,
    table: LabelSource,
    names: Names,
) -> dict[int, Labels]:
    categorical = {c for c, kind in enumerate(learner.get("feature_types", ())) if kind == "c"}
    categorical.update(np.unique(forest.feature[forest.is_categorical]).tolist())
    in_table = set(table.label_columns)

    labels: dict[int, Labels] = {}
    for column in sorted(categorical | stored.keys()):
        if column not in stored:
            if column in in_table:
                code_feature = np.repeat(forest.feature, np.diff(forest.category_start))
                highest = int(forest.categories[code_feature == column].max(initial=-1))
                labels[column] = levels_as_trained(table, column, highest, names)
        elif "offsets" not in stored[column]:
            labels[column] = _integer_labels(stored[column])
        else:
            levels = table.levels(column) if column in in_table else ()
            if (text := _text_labels(stored[column], version, levels)) is not None:
                labels[column] = text
            elif column in in_table:
                raise RefusedModelError(
                    f"XGBoost 3.1 to 3.3 damage labels that are not ASCII, and what this model "
                    f"stores for {column_title(column, names)} does not match the column's "
                    "levels. Give the column the categorical dtype that it had in training, with "
                    "the same levels in the same order, or train with XGBoost 3.4 or later."
                )
    return labels


def _integer_labels(encoder: Document) -> Labels:
    values = [int(value) for value in encoder["values"]]
    bits = _UNSIGNED_BITS.get(encoder["type"])
    return tuple(values if bits is None else (value % 2**bits for value in values))


def _text_labels(encoder: Document, version: Version, levels: Labels) -> Labels | None:
    """Returns the labels, or None if they are damaged and ``levels`` are not the originals."""
    key = "utf8_bytes" if "utf8_bytes" in encoder else "values"  # the key was "values" before 3.5
    data = flatten([encoder[key]], np.uint8).tobytes()
    offsets = flatten([encoder["offsets"]], int).tolist()
    require(offsets == sorted(offsets) and offsets[0] == 0, "label offsets that count up")
    if levels and all(isinstance(level, bytes) for level in levels):
        return tuple(data[start:end] for start, end in pairwise(offsets))
    if not data.isascii():
        # Before 3.4, the offsets of labels from pandas count characters and not bytes, and the
        # stored bytes are cut off at the last offset.
        originals = tuple(str(level) for level in levels)
        if starts_of([len(label) for label in originals]).tolist() == offsets and (
            "".join(originals).encode()[: offsets[-1]] == data
        ):
            return originals
    try:
        labels = tuple(data[start:end].decode() for start, end in pairwise(offsets))
    except UnicodeDecodeError:
        return None
    # Damaged bytes can decode by luck. So labels from an old version are trusted only if the table
    # has them too.
    trusted = data.isascii() or version >= (3, 4) or set(labels) <= set(levels)
    return labels if trusted else None
