"""A plan: which method takes which trees and background rows, and what that should cost."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum


class MethodName(StrEnum):
    """Each method has a folder of this name in csrc/methods."""

    TABLES = "tables"
    PATH_WALK = "path_walk"
    LEAF_WALK = "leaf_walk"
    BACKGROUND_WALK = "background_walk"
    DESCENT = "descent"
    CUBES = "cubes"
    CHAINS = "chains"


@dataclass(frozen=True, kw_only=True)
class Step:
    """One method's share of a plan.

    The costs are estimates, made before anything is built. Their unit of work is one split of the
    path walk for one row, which takes a CPU thread from one to a few nanoseconds. The background
    walk's costs may be upper bounds, since it takes a sample to see how rows group at the leaves.
    """

    method: MethodName
    # The trees are numbered as the method's ``Splits`` has them. A tree that feeds several outputs
    # counts once for each, and a walk beside tables has only the trees that those leave unfinished.
    trees: range
    background_rows: range = range(0)
    build_work: float
    row_work: float
    n_bytes: float
    outputs_per_walk: int = 1  # of the path walk
    leaf_table_features: int = 0  # of the background walk


@dataclass(frozen=True)
class Plan:
    """The parts whose values add up to a request's. The steps of a part are built and run together.

    Values are sums over trees and over background rows, so a plan can be cut along both.
    """

    parts: tuple[tuple[Step, ...], ...] = ()

    @classmethod
    def joining(cls, plans: Iterable[Plan]) -> Plan:
        return cls(tuple(part for plan in plans for part in plan.parts))

    @property
    def methods(self) -> set[MethodName]:
        return {step.method for part in self.parts for step in part}

    def __str__(self) -> str:
        rows = [["part", "method", "trees", "background", "to build", "for a row", "bytes"]]
        for number, part in enumerate(self.parts):
            for step in part:
                ranges = map(_describe, (step.trees, step.background_rows))
                costs = (f"{cost:,.0f}" for cost in (step.build_work, step.row_work, step.n_bytes))
                rows.append([str(number), step.method, *ranges, *costs])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.rjust, row, widths)) for row in rows)


def _describe(run: range) -> str:
    return f"{run.start}-{run.stop - 1}" if run else "none"
