"""NumPy mirrors of the records in csrc/program.h, which explains each field."""

from __future__ import annotations

from typing import Any

import numpy as np


def record(**fields: Any) -> np.dtype[np.void]:
    """A struct with C's padding."""
    return np.dtype(list(fields.items()), align=True)


def words(*names: str) -> dict[str, str]:
    return dict.fromkeys(names, "u4")


def pointers(*names: str) -> dict[str, str]:
    return dict.fromkeys(names, "u8")


KEY_COLUMN = record(
    gap_low="f8", gap_high="f8", **words("first_edge", "n_edges", "feature", "position")
)
ROWS = record(
    data="u8",
    row_stride="i8",
    column_stride="i8",
    count="u8",
    **words("is_double", "only_used_features"),
)
TEST = record(**words("column", "shape", "low", "span"))  # `shape` holds the bit fields
CHUNK = record(**words("begin", "end", "first_slot", "n_slots"))
POINT = record(t="f4", weight="f4", stray_pull="f4")
PASS = record(**words("first_split", "end_split", "first_partner", "end_partner", "first_point"))
PARTNER = record(slot="u4", edge="u4", share="f4")
FORK = record(test=TEST, **words("level", "first_leaf", "end_leaf", "unused"))
LEAF = record(
    value="f4",
    **words("first_edge", "n_features", "first_term", "n_terms", "first_group", "n_groups"),
    table="u4",
)
NO_TABLE = 2**32 - 1
LEAF_TERM = record(**words("slot", "first", "second"))
ADDEND = record(slot="u4", factor="f4")
PROGRAM = record(
    **pointers("key_columns", "edges", "sets", "chunks"),
    **pointers("passes", "splits", "points", "partners"),
    **pointers("forks", "leaves", "path_edges", "leaf_terms", "groups", "tables"),
    **pointers("coalition_weights", "background_logits"),
    **pointers("column_starts", "addends", "column_scales"),
    **words("n_key_columns", "n_chunks", "n_slots", "n_columns", "key_shift", "depth"),
    **words("scratch_size", "n_points", "width", "has_pairs", "weights_per_row", "n_logits"),
)


def split_record(width: int) -> np.dtype[np.void]:
    values = ("f4", (width,))
    padding = ("f4", (-(2 + 2 * width) % 4,))  # to a multiple of 16 bytes
    return record(
        test=TEST, share="f4", earlier_share="f4", first=values, second=values, padding=padding
    )
