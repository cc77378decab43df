"""Runs a pipeline's steps on rearranged rows, to see what each feature depends on.

A step from the user or from another library may do anything. SHAP values belong to a row only if
the row's features depend on no other row. They belong to a column only if that column's features
depend on no other column.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from numbers import Real
from operator import methodcaller
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from scipy import sparse

from skshap_gpu._common import Flags, Floats, Indices
from skshap_gpu._inputs import as_table
from skshap_gpu._inputs._arrays import ArrayTable, SparseTable
from skshap_gpu._inputs._narwhals import NarwhalsTable
from skshap_gpu._inputs._pandas import PandasTable
from skshap_gpu._inputs._table import Table
from skshap_gpu._models._foreign_calls import silenced
from skshap_gpu._models._pipelines._provenance import (
    UntraceableError,
    may_mix_columns,
    may_mix_rows,
)
from skshap_gpu._models._pipelines._steps import run_branches, run_steps

_BATCH_ROWS, _SAMPLE_ROWS, _ROWS_WITH_GAPS = 1024, 512, 128
_SLAB_CELLS = 2**22
_GROWTH = 4
# A matrix product can round differently in another batch, and that must not count as a dependence
# on other rows. So differences below this share of a feature's range are ignored.
_SHARE_OF_RANGE = 1e-3

# These stand in for a feature's source if the feature has no single input column.
_CONSTANT, _NO_COLUMN, _SEVERAL = -1, -2, -3


# ---- Rows ----


@dataclass(eq=False)
class RowTrial:
    """Refuses steps that reorder rows or read other rows, before their output is explained.

    A short batch shows little, so the trial is repeated when a much longer batch arrives.
    """

    heads: list[Any]  # the pipelines that have a step that may mix rows
    used: list[Indices]  # for each pipeline, the features that its trees split on
    most_rows_tried: int = 0

    @classmethod
    def of(cls, members: Sequence[tuple[Any, Indices]]) -> RowTrial:
        doubted = [(head, used) for head, used in members if may_mix_rows(head)]
        return cls([head for head, _ in doubted], [used for _, used in doubted])

    def check(self, table: Table) -> None:
        if not self.heads or table.n_rows <= max(1, _GROWTH * self.most_rows_tried):
            return
        rows = table.take(slice(_BATCH_ROWS)).on_host()
        with silenced():
            self._try(rows)
            for holed in _with_gaps(rows):
                if self._try(holed):
                    break
        self.most_rows_tried = max(self.most_rows_tried, table.n_rows)

    def _try(self, batch: Table) -> bool:
        """Raises ``ValueError`` if the steps mix rows. Returns whether they accept the batch.

        A batch for which the steps fail, or make other columns, is passed over, since such a batch
        would be refused anyway if it were explained.
        """
        n_rows = batch.n_rows
        if (whole := self._run(batch)) is None:
            return False
        for how, rows in [
            ("when the rows are in another order", np.random.default_rng(0).permutation(n_rows)),
            ("when half of the rows are left out", np.arange(n_rows // 2, n_rows)),
            ("when it is alone", np.array([n_rows - 1])),
        ]:
            parts = self._run(batch.take(rows)) or ()
            for head, before, after in zip(self.heads, whole, parts, strict=False):
                if after.columns == before.columns and before.differs(after, rows).any():
                    raise ValueError(
                        f"This pipeline gives a row other features {how}, so its values would "
                        f"belong to other rows. Its step {' or '.join(may_mix_rows(head))} "
                        "reorders rows, reads other rows, or draws at random. Sort rows and work "
                        "out lags before the pipeline, and learn statistics in a step's fit."
                    )
        return True

    def _run(self, batch: Table) -> list[_StepOutput] | None:
        try:
            return list(map(_StepOutput.of, run_branches(self.heads, batch), self.used))
        except Exception:  # The user's steps have error types of their own.
            return None


# ---- Columns ----


def sources_by_trial(head: Any, table: Table, used: Indices, guess: Indices) -> Indices:
    """Returns the input column behind each feature, or raises ``UntraceableError``.

    ``guess`` has the sources that the features' names suggest, or -1. A trial cannot trace a
    feature that is the same in every row. The guess is used for such features, provided that it is
    right about all the others.
    """
    doubted = " or ".join(may_mix_columns(head)) or "a step"
    table = table if table.n_rows > 1 else _made_up_like(table)
    rows = np.random.default_rng(0).choice(table.n_rows, min(table.n_rows, _SAMPLE_ROWS), False)
    sample = table.take(np.sort(rows)).on_host()
    with silenced():
        try:
            sources = _sources(head, sample, used)
            is_open = (sources >= _CONSTANT).all() and len(rows) < table.n_rows
            if is_open and len(constant := used[sources[used] == _CONSTANT]):
                rows = np.union1d(rows, _rows_that_vary(head, table, constant))
                sources = _sources(head, table.take(rows).on_host(), used)
        except Exception:  # The user's steps have error types of their own.
            sources = np.empty(0, np.int64)
        # An imputer reads other columns only for rows that have gaps. The sample may have no gaps
        # while later rows do, so the steps are also tried on rows with gaps.
        for holed in _with_gaps(sample) if len(sources) and sources.min() >= _CONSTANT else ():
            with suppress(Exception):
                sources = _together(sources, _sources(head, holed, used))
                break
    if (sources == _SEVERAL).any():
        raise UntraceableError(f"{doubted} makes features from several columns at once")
    if (sources == _NO_COLUMN).any():
        raise UntraceableError(f"{doubted} makes a feature from no column, as from the index")
    if len(sources) == len(guess) and ((sources == guess) | (sources < 0) | (guess < 0)).all():
        sources = np.where(sources < 0, guess, sources)
    if len(sources) != len(guess) or (sources[used] < 0).any():
        raise UntraceableError(
            f"{doubted} may make a feature from several columns. To rule that out, pass rows like "
            "those of training as X"
        )
    # The trees use none of the features that are still untraced, so their values are zero. Each
    # gets the source of the feature before it.
    before = np.maximum.accumulate(np.where(sources < 0, 0, np.arange(len(sources))))
    return sources[before].clip(0)


def _sources(head: Any, rows: Table, used: Indices) -> Indices:
    """Returns each feature's source, using one run of the steps for each bit of a column's number.

    In each run, the columns whose number has that bit set take their values from the next row. A
    feature that depends on one column then has either its original values or those of the next row.
    Over all runs, those outcomes spell out the column's number in binary.
    """
    features, following = run_steps(head, rows), np.roll(np.arange(rows.n_rows), -1)
    tried = np.arange(features.n_columns)
    if isinstance(features, SparseTable):
        tried = np.union1d(features.source.indices, used)
    made, donors = _StepOutput.of(features, tried), rows.take(following)
    numbers, is_mixed = np.zeros(len(tried), np.int64), np.zeros(len(tried), bool)
    for bit in 2 ** np.arange(rows.n_columns.bit_length()):
        is_taken = (np.arange(1, rows.n_columns + 1) & bit) > 0
        after = _StepOutput.of(run_steps(head, _with_columns_of(donors, is_taken, rows)), tried)
        has_moved = made.differs(after, slice(None))
        numbers += bit * has_moved
        if (is_mixed := has_moved & made.differs(after, following)).any():
            break
    varies = made.differs(made, following)
    sources = np.full(features.n_columns, _CONSTANT)
    sources[tried] = np.select(
        [is_mixed | (numbers > rows.n_columns), numbers > 0, varies],
        [_SEVERAL, numbers - 1, _NO_COLUMN],
        _CONSTANT,
    )
    return sources


def _together(first: Indices, second: Indices) -> Indices:
    agree = (first == second) | (first == _CONSTANT) | (second == _CONSTANT)
    return np.where(agree, np.where(first == _CONSTANT, second, first), _SEVERAL)


def _rows_that_vary(head: Any, table: Table, features: Indices) -> Indices:
    """Returns rows in which each of the features takes two values, if the table has such rows."""
    first = _StepOutput.of(run_steps(head, table.take(slice(2))), features)
    rows = np.zeros(1 + len(features), np.int64)
    step = max(_BATCH_ROWS, _SLAB_CELLS // first.columns[0])
    for run, slab in table.slabs(step):
        made = _StepOutput.of(run_steps(head, slab), features)
        is_other = ~np.isclose(made.values, first.values[0], 0, 0, equal_nan=True)
        is_new = (rows[1:] == 0) & is_other.any(axis=0)
        rows[1:][is_new] = run.start + is_other.argmax(axis=0)[is_new]
        if rows[1:].all():
            break
    return rows


# ---- The tables that go in and come out ----


@dataclass(frozen=True, eq=False)
class _StepOutput:
    """Some of the features that the steps made, as numbers that can be compared."""

    columns: tuple[int, Any]  # the width and the header of the steps' whole output
    values: Floats
    tolerance: Floats

    @classmethod
    def of(cls, table: Table, columns: Indices) -> _StepOutput:
        if isinstance(table, SparseTable):
            values = table.source[:, columns].toarray()
        elif isinstance(table, ArrayTable):
            values = table.on_host().source[:, columns]
        elif isinstance(table, PandasTable) and set(table.kinds) == {"plain"}:
            values = table.source.iloc[:, columns].to_numpy(np.float64)
        else:
            values = np.empty((table.n_rows, len(columns)))
            for place, column in enumerate(columns.tolist()):
                cells = table.values(column)
                values[:, place] = list(map(_as_number, cells)) if cells.dtype == object else cells
        values = values.astype(np.float64)
        is_finite = np.isfinite(values)
        low = values.min(axis=0, where=is_finite, initial=np.inf)
        high = values.max(axis=0, where=is_finite, initial=-np.inf)
        step = 8 * np.finfo(table.output_dtype).eps
        tolerance = _SHARE_OF_RANGE * (high - low) + step * np.maximum(abs(low), abs(high))
        return cls((table.n_columns, table.header), values, np.nan_to_num(tolerance, neginf=0))

    def differs(self, other: _StepOutput, rows: slice | Indices) -> Flags:
        """Returns, for each feature, whether ``other`` differs from the given ``rows`` of self."""
        ours, theirs = self.values[rows], other.values
        is_same = (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))
        return ~(is_same | (np.abs(ours - theirs) <= self.tolerance)).all(axis=0)


def _as_number(cell: Any) -> float:
    return np.nan if cell is None else float(cell if isinstance(cell, Real) else hash(cell))


def _with_columns_of(donors: Table, is_taken: Flags, rows: Table) -> Table:
    """Returns ``rows`` with the columns in ``is_taken`` copied from ``donors``, types included."""
    taken, kept = np.flatnonzero(is_taken), np.flatnonzero(~is_taken)
    order = np.argsort(np.r_[kept, taken])
    if isinstance(rows, PandasTable):
        given = donors.source.iloc[:, taken].set_axis(rows.source.index)
        joined = sys.modules["pandas"].concat([rows.source.iloc[:, kept], given], axis=1)
        return as_table(joined.iloc[:, order])
    if isinstance(rows, NarwhalsTable):
        frame, other = (nw.from_native(t.source, eager_only=True) for t in (rows, donors))
        return NarwhalsTable(frame.with_columns(other[:, column] for column in taken.tolist()))
    if isinstance(rows, SparseTable):
        joined = sparse.hstack([rows.source[:, kept], donors.source[:, taken]], "csr")
        return as_table(joined[:, order])
    return as_table(np.where(is_taken, donors.source, rows.source))


def _with_gaps(table: Table) -> Iterator[Table]:
    """Yields some rows with gaps in their numeric columns, and then in their float columns only.

    The second form is for steps that refuse a gap in a column of integers.
    """
    rows = table.take(slice(_ROWS_WITH_GAPS))
    is_gap = np.random.default_rng(0).random((rows.n_rows, rows.n_columns)) < 1 / 4
    if isinstance(rows, ArrayTable):
        yield as_table(np.where(is_gap, np.nan, rows.source))
    elif isinstance(rows, PandasTable):
        for kinds in ("fiu", "f"):
            if any(is_chosen := [dtype.kind in kinds for dtype in rows.source.dtypes]):
                holed = as_table(rows.source.mask(is_gap & is_chosen))
                yield _with_columns_of(holed, np.array(is_chosen), rows)
    elif isinstance(rows, NarwhalsTable):
        frame = nw.from_native(rows.source, eager_only=True)
        for is_kind in map(methodcaller, ("is_numeric", "is_float")):
            holed_columns = [
                series.scatter(np.flatnonzero(is_gap[:, column]).tolist(), None)
                for column, series in enumerate(frame.iter_columns())
                if is_kind(series.dtype)
            ]
            if holed_columns:
                yield NarwhalsTable(frame.with_columns(holed_columns))


def _made_up_like(table: Table) -> Table:
    """Returns made-up rows with the table's columns. Most numeric steps take positive numbers."""
    numbers = np.random.default_rng(0).uniform(0.1, 2, (_ROWS_WITH_GAPS, table.n_columns))
    if table.header is None or (pandas := sys.modules.get("pandas")) is None:
        return as_table(numbers)
    return as_table(pandas.DataFrame(numbers, columns=list(table.header)))
