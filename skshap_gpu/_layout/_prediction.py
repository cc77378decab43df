"""Lays out the prediction of csrc/methods/prediction."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skshap_gpu._layout._columns import Columns
from skshap_gpu._layout._program import Part, Program, Sums, Walk, WalkKernel, WalkMethod
from skshap_gpu._layout._splits import Splits
from skshap_gpu._machine._native import host_module, record
from skshap_gpu._machine._resources import preparing_threads

# Chunks let a few rows use several multiprocessors, but each chunk adds two columns.
_MOST_CHUNKS, _LEAST_CHUNK_TREES = 8, 64


@dataclass(frozen=True, eq=False, kw_only=True)
class Prediction(WalkMethod):
    """The method that adds up the leaves that each row reaches."""

    name = "prediction"

    nodes: NDArray[Any]
    roots: NDArray[np.uint32]

    def kernel(self) -> WalkKernel:
        return WalkKernel(rows_per_thread=4, inline_height=1, n_warps=24, step_bytes=0, n_edges=1)


def write_nodes(splits: Splits) -> tuple[NDArray[Any], NDArray[np.uint32]]:
    """Returns the nodes, and each tree's root among them."""
    nodes = np.zeros(1 + len(splits), record("Node"))
    roots = (1 + splits.starts[:-1]).astype(np.uint32)
    host_module().write_nodes(splits.trees, roots, nodes, preparing_threads())
    return nodes, roots


def lay_out_prediction(splits: Splits) -> Program:
    """Returns a program whose block of columns for each output adds up to that output's leaves."""
    keys, n_outputs = splits.keys, len(splits.scales)
    nodes, roots = write_nodes(splits)

    first_trees = splits.outputs.searchsorted(np.arange(n_outputs + 1))
    n_trees = np.diff(first_trees)
    n_chunks = int(np.clip(n_trees.max() // _LEAST_CHUNK_TREES, 1, _MOST_CHUNKS))
    bounds = first_trees[:-1, None] + n_trees[:, None] * np.arange(n_chunks + 1) // n_chunks
    chunks = np.zeros(n_outputs * n_chunks, record("Chunk"))
    chunks["begin"], chunks["end"] = bounds[:, :-1].ravel(), bounds[:, 1:].ravel()
    chunks["first_slot"], chunks["n_slots"] = 2 * np.arange(len(chunks)), 2

    output, column = np.divmod(np.arange(2 * len(chunks)), 2 * n_chunks)
    method = Prediction(
        walk=Walk(
            chunks=chunks,
            sets=keys.sets,
            key_shift=keys.encoding.key_shift,
            depth=0,
            scratch_size=0,
        ),
        nodes=nodes,
        roots=roots,
        sums=Sums(output, np.stack([column, column])),
        work=float(splits.trees["depth"].sum()),
    )
    columns = Columns(np.arange(2 * n_chunks), 2 * n_chunks, n_outputs)
    return Program(keys.encoding, Part((method,), splits.scales), columns)
