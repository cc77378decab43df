"""Lays out the curves of csrc/methods/curves."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skshap_gpu._common import Flags, Floats
from skshap_gpu._layout._background import Background
from skshap_gpu._layout._columns import Columns
from skshap_gpu._layout._program import Part, Program, Sums, WalkKernel, WalkMethod
from skshap_gpu._layout._whole_model import JoinedTrees, WholeModel
from skshap_gpu._machine._native import constant, host_module, record

MOST_POINTS = constant("kMostGridPoints")
# The cost of one level of a tree, and of one register at one point, in splits of a walk.
_TREE_WORK, _POINT_WORK = 3, 2


@dataclass(frozen=True, eq=False, kw_only=True)
class Curves(WalkMethod):
    """The method that predicts each row at every point of a grid, in one walk."""

    name = "curves"
    orders_rows = True

    model: WholeModel
    is_varied: Flags
    go_first: NDArray[Any]
    all_points: tuple[int, int]
    n_points: int

    def kernel(self) -> WalkKernel:
        return WalkKernel(
            rows_per_thread=1,
            inline_height=1,
            n_warps=32,
            step_bytes=0,
            n_edges=1,
            writes_sums_once=True,
        )


def lay_out_curves(
    trees: JoinedTrees, model: WholeModel, is_varied: Flags, grid: NDArray[Any], scales: Floats
) -> Program:
    """Returns a program that has a column for each result and each point of the grid.

    ``grid`` has a row of input for each point, of which only the varied key columns are read.
    """
    n_points, n_results = len(grid), model.n_results
    chunks = np.zeros(1, record("Chunk"))
    chunks["n_slots"] = n_results * n_points
    # A double takes the room of two floats, and each level of a tree may hold a pending branch.
    n_floats = 2 * (n_points + 1) * model.n_registers + record("Branch").itemsize // 4 * trees.depth
    walk = trees.walk(chunks, n_floats)
    go_first = np.zeros(len(model.nodes), record("PointSet"))
    keys = Background(grid, 1).keys(trees.encoding)
    host_module().send_points(walk.on_host(), model.nodes, is_varied, keys, n_points, go_first)
    result, point = np.divmod(np.arange(n_results * n_points), n_points)
    method = Curves(
        walk=walk,
        model=model,
        is_varied=is_varied,
        go_first=go_first,
        all_points=divmod(2**n_points - 1, 2**64)[::-1],
        n_points=n_points,
        sums=Sums(result, np.stack([point, point])),
        work=_TREE_WORK * np.log2(1 + trees.n_splits).sum()
        + _POINT_WORK * n_points * model.n_registers,
    )
    columns = Columns(np.arange(n_points), n_points, n_results)
    return Program(trees.encoding, Part((method,), scales), columns)
