"""Lays out the WholeModel of csrc/model: the trees of several forests as one, and a link."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skshap_gpu._common import Floats, Indices
from skshap_gpu._layout._link_steps import LinkSteps
from skshap_gpu._layout._prediction import write_nodes
from skshap_gpu._layout._program import Walk
from skshap_gpu._layout._splits import Encoding, Splits
from skshap_gpu._machine._native import Struct, constant, record


@dataclass(frozen=True, eq=False, kw_only=True)
class WholeModel(Struct):
    """An ensemble with its link. Trees add their leaves to registers, which steps then change."""

    nodes: NDArray[Any]
    roots: NDArray[np.uint32]
    tree_registers: NDArray[np.uint32]
    bases: Floats
    steps: NDArray[Any]
    corners: NDArray[Any]
    results: NDArray[np.uint32]

    @property
    def n_trees(self) -> int:
        return len(self.roots)

    @property
    def n_registers(self) -> int:
        return len(self.bases)

    @property
    def n_steps(self) -> int:
        return len(self.steps)

    @property
    def n_results(self) -> int:
        return len(self.results)


@dataclass(frozen=True)
class Addition:
    """One forest to be joined, with the places of its outputs and features in the whole model."""

    splits: Splits
    register_of: Indices  # by output
    first_position: int  # of its used features, among the input's columns
    features: Indices  # for each of the forest's features, its number in the whole model


class JoinedTrees:
    """Joins the trees of several forests into one list of nodes.

    Each forest keeps separate key columns, and the input has the forests' used features side by
    side.
    """

    def __init__(self, forests: Sequence[Addition], bases: Floats) -> None:
        self.bases, self.depth = bases, max(forest.splits.depth for forest in forests)
        self._nodes, self._roots = np.zeros(1, record("Node")), np.zeros(0, np.uint32)
        self._registers, self.sets = np.zeros(0, np.uint32), np.zeros(0, np.uint32)
        self.players = np.zeros(0, np.int64)  # by key column, as a feature of the whole model
        self.n_splits = np.concatenate([forest.splits.trees["n_splits"] for forest in forests])
        nodes, columns, thresholds = [self._nodes], [], []
        n_nodes = n_thresholds = 0
        for forest in forests:
            keys = forest.splits.keys
            written, roots = write_nodes(forest.splits)
            nodes.append(self._moved(written[1:], forest.splits, n_nodes))
            self._roots = np.append(self._roots, roots + np.uint32(n_nodes))
            registers = forest.register_of[forest.splits.outputs].astype(np.uint32)
            self._registers = np.append(self._registers, registers)
            self.sets = np.append(self.sets, keys.sets)
            self.players = np.append(self.players, forest.features[keys.columns["player"]])

            columns.append(key_columns := keys.columns.copy())
            key_columns["first_threshold"] += n_thresholds
            key_columns["position"] += forest.first_position
            thresholds.append(keys.encoding.thresholds)
            n_nodes, n_thresholds = n_nodes + len(written) - 1, n_thresholds + len(thresholds[-1])
        self._nodes = _end_to_end(nodes)
        self.encoding = Encoding(
            _end_to_end(columns), np.concatenate(thresholds), len(self.players), 0
        )

    def _moved(self, nodes: NDArray[Any], splits: Splits, n_nodes: int) -> NDArray[Any]:
        """Renumbers a forest's nodes to follow those already joined, and unscales its leaves."""
        test, shift = nodes["test"], splits.keys.encoding.key_shift
        test["column"] += len(self.players)
        # Forests differ in how far they shift their keys, so the joined keys are not shifted.
        low, span = test["low"], test["span"]
        is_numeric = (test["shape"] & constant("kIsCategorical")) == 0
        first, end = low >> shift, (low + span) >> shift
        test["low"] = np.where(is_numeric, first, low + (span > 1) * np.uint32(len(self.sets)))
        test["span"] = np.where(is_numeric, end - first, span)
        if n_nodes:
            nodes["next"] += (nodes["next"] > 0) * np.uint32(n_nodes)
        nodes["values"] *= np.repeat(splits.scales[splits.outputs], np.diff(splits.starts))[:, None]
        return nodes

    def with_link(self, link: LinkSteps, results: Sequence[int]) -> WholeModel:
        return WholeModel(
            nodes=self._nodes,
            roots=self._roots,
            tree_registers=self._registers,
            bases=self.bases,
            steps=link.steps(),
            corners=link.corners(),
            results=np.array(results, np.uint32),
        )

    def walk(self, chunks: NDArray[Any], scratch_size: int) -> Walk:
        return Walk(chunks=chunks, sets=self.sets, key_shift=0, depth=0, scratch_size=scratch_size)


def _end_to_end(records: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """Concatenates records as bytes, because NumPy would drop their padding."""
    return np.concatenate([each.view(np.uint8) for each in records]).view(records[0].dtype)
