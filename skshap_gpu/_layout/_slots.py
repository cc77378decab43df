"""Divides trees into chunks, and gives each chunk the slots that its sums go to."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skshap_gpu._common import Flags, Floats, Indices, spread, starts_of
from skshap_gpu._layout._columns import Columns
from skshap_gpu._layout._program import Sums
from skshap_gpu._layout._splits import Keys, Splits
from skshap_gpu._machine._native import Struct, host_module, record
from skshap_gpu._machine._resources import preparing_threads

# Many chunks let a few rows keep a whole GPU busy, but each chunk has sums to clear and to add up.
_LEAST_WORK = 192
_FEW_CHUNKS_WITH_PAIRS, _FEW_CHUNKS, _MANY_CHUNKS = 8, 16, 256
_WORK_PER_SLOT, _WORK_PER_RECURRING_PAIR = 16, 4


@dataclass(frozen=True, eq=False)
class PairChoice(Struct):
    """Tells native code which pairs of players are wanted."""

    columns: NDArray[np.void]
    group_of: Indices
    is_paired: Flags
    listed: Indices
    n_listed: int
    wants_all: bool

    @classmethod
    def of(cls, keys: Keys, columns: Columns) -> PairChoice:
        wants_all = isinstance(columns.pairs, str)
        pairs = np.array(() if wants_all else columns.pairs, np.int64).reshape(-1, 2)
        listed = np.sort(pairs.min(axis=1) << 32 | pairs.max(axis=1))
        group_of = np.ascontiguousarray(columns.group_of, np.int64)
        assert len(group_of) == keys.forest.n_features
        return cls(keys.columns, group_of, columns.is_paired, listed, len(listed), wants_all)


def unpack_pairs(pairs: bytes) -> Indices:
    """Returns native code's pairs of players, as (2, pairs)."""
    return np.stack(np.divmod(np.frombuffer(pairs, np.int64), 2**32))


def find_pairs(splits: Splits, columns: Columns) -> tuple[Indices, Indices]:
    """Returns the wanted pairs that share a path, as (2, pairs), and each tree's partner count."""
    pairs, n_partners = b"", np.zeros(splits.n_trees, np.int64)
    if columns.has_pairs:
        choice = PairChoice.of(splits.keys, columns).on_host()
        pairs = host_module().find_pairs(splits.trees, choice, n_partners, preparing_threads())
    return unpack_pairs(pairs), n_partners


def chunk_trees(splits: Splits, work: Floats, n_pairs: int) -> Indices:
    """Returns the first tree of each chunk. ``work`` is each tree's cost for a row, in splits."""
    total, n_keys, output = work.sum(), len(splits.keys.columns), splits.outputs
    # Pairs that recur need a slot in every chunk, but those of a wide model seldom do.
    few = _FEW_CHUNKS_WITH_PAIRS if 0 < _WORK_PER_RECURRING_PAIR * n_pairs < total else _FEW_CHUNKS
    thrifty = min(_WORK_PER_SLOT * (n_keys + n_pairs), total / few)
    target = max(thrifty, _LEAST_WORK, 2 * n_keys, total / _MANY_CHUNKS)
    before = np.cumsum(work) - work
    step = (before - before[output.searchsorted(output)]) // target
    ends = np.flatnonzero((np.diff(step) != 0) | (np.diff(output) != 0)) + 1
    return np.concatenate([[0], ends, [len(work)]])


def assign_slots(
    splits: Splits,
    first_trees: Indices,
    first_steps: Indices,
    chunk_pairs: tuple[bytes, bytes] | None,
) -> tuple[NDArray[Any], Sums]:
    """Returns the chunks' records, and what their slots sum.

    A chunk has a slot for each key column, and then one for each of its pairs. Every slot is
    repeated for each output that the chunk's trees carry. ``first_steps`` says where each tree's
    passes or forks start, and ``chunk_pairs`` is the ChunkPairs of csrc/layout/pairs.h.
    """
    players, n_chunks = splits.keys.columns["player"], len(first_trees) - 1
    pairs, n_pairs = chunk_pairs or (b"", bytes(8 * n_chunks))
    n_terms = len(players) + np.frombuffer(n_pairs, np.int64)
    chunks = np.zeros(n_chunks, record("Chunk"))
    chunks["begin"], chunks["end"] = first_steps[first_trees[:-1]], first_steps[first_trees[1:]]
    chunks["n_slots"] = n_terms * splits.width
    chunks["first_slot"] = starts_of(chunks["n_slots"])[:-1]

    chunk, place = spread(n_terms)
    features = np.empty((2, len(chunk)), np.int64)
    features[:, place < len(players)] = np.tile(players, n_chunks)
    features[:, place >= len(players)] = unpack_pairs(pairs)
    output = splits.outputs[first_trees[chunk], None] + np.arange(splits.width)
    return chunks, Sums(output.ravel(), np.repeat(features, splits.width, axis=1))
