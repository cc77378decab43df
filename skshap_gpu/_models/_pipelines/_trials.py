"""Runs a pipeline's steps on rearranged rows, to see what each feature depends on.

A step from the user or from another library may do anything. SHAP values belong to a row only if
the row's features depend on no other row. They belong to a column only if that column's features
depend on no other column.

Many steps take as long for one row as for a thousand, so the trials make few calls.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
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
    may_impute_across_columns,
    may_mix_columns,
    may_mix_rows,
)
from skshap_gpu._models._pipelines._steps import run_branches, run_steps

_BATCH_ROWS, _SAMPLE_ROWS, _ROWS_WITH_GAPS = 2048, 512, 128
_SLAB_CELLS = 2**22
_GROWTH, _ENOUGH_ROWS = 4, 128
# A matrix product can round differently in another batch, and that must not count as a dependence
# on other rows. So differences below this share of a feature's range are ignored.
_SHARE_OF_RANGE = 1e-3

# These stand in for a feature's source if the feature has no single input column.
_CONSTANT, _NO_COLUMN, _SEVERAL = -1, -2, -3


# ---- Rows ----


@dataclass(eq=False)
class RowTrial:
    """Refuses steps that reorder rows or read other rows, before their output is explained.

    A short batch shows little, so the trial is repeated if a much longer one follows it.
    """

    heads: list[Any]  # each member's steps, or None
    used: list[Indices]  # for each member, the features that its trees split on
    most_rows_tried: int = 0

    @cached_property
    def _doubted(self) -> list[int]:
        return [member for member, head in enumerate(self.heads) if may_mix_rows(head)]

    def run(self, table: Table) -> Iterable[Table]:
        """Returns what each member's steps make of the table, after any trial that is due."""
        tried, made = self.most_rows_tried, run_branches(self.heads, table)
        if not self._doubted or tried >= _ENOUGH_ROWS or table.n_rows <= max(1, _GROWTH * tried):
            return made
        if table.n_rows > _BATCH_ROWS:
            self.run(table.take(slice(_BATCH_ROWS)))
            return made
        features, batch = list(made), table.on_host()
        with silenced():
            whole = self._outputs(features[member] for member in self._doubted)
            for part in _parts(batch):
                self._compare(batch, whole, *part)
            for holed in _with_gaps(batch):
                if whole := self._outputs(self._run_doubted(holed)):
                    # A row of gaps that is alone has nothing to fill them from. The other part is
                    # needed only if the steps do not accept that row.
                    any(self._compare(holed, whole, *part) for part in _parts(holed))
                    break
        self.most_rows_tried = table.n_rows
        return features

    def _compare(self, batch: Table, whole: list[_StepOutput], how: str, rows: Indices) -> bool:
        """Raises ``ValueError`` if the steps mix rows. Returns whether they accept these rows.

        Rows for which the steps fail, or make other columns, are passed over, since such a batch
        would be refused anyway if it were explained.
        """
        parts = self._outputs(self._run_doubted(batch.take(rows)))
        for member, before, after in zip(self._doubted, whole, parts, strict=False):
            if after.columns == before.columns and before.differs(after, rows).any():
                steps = " or ".join(may_mix_rows(self.heads[member]))
                raise ValueError(
                    f"This pipeline gives a row other features {how}, so its values would belong "
                    f"to other rows. Its step {steps} reorders rows, reads other rows, or draws at "
                    "random. Sort rows and work out lags before the pipeline, and learn statistics "
                    "in a step's fit."
                )
        return [part.columns for part in parts] == [each.columns for each in whole]

    def _run_doubted(self, batch: Table) -> Iterator[Table]:
        return run_branches([self.heads[member] for member in self._doubted], batch)

    def _outputs(self, made: Iterator[Table]) -> list[_StepOutput]:
        """Returns the used features of the doubted members, or nothing if their steps fail."""
        try:
            return list(map(_StepOutput.of, made, (self.used[m] for m in self._doubted)))
        except Exception:  # The user's steps have error types of their own.
            return []


def _parts(batch: Table) -> Iterator[tuple[str, Indices]]:
    n_rows = batch.n_rows
    yield "when it is alone", np.array([n_rows - 1])
    half = np.random.default_rng(0).choice(n_rows, max(2, n_rows // 2), False)
    yield "among fewer rows in another order", np.sort(half)[::-1]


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
            sources = _sources(head, sample, used, len(guess))
            is_open = (sources >= _CONSTANT).all() and len(rows) < table.n_rows
            if is_open and len(constant := used[sources[used] == _CONSTANT]):
                rows = np.union1d(rows, _rows_that_vary(head, table, constant))
                sources = _sources(head, table.take(rows).on_host(), used, len(guess))
        except Exception:  # The user's steps have error types of their own.
            sources = np.empty(0, np.int64)
        # An imputer reads other columns only for rows that have gaps. The sample may have no gaps
        # while later rows do, so the steps are also tried on rows with gaps.
        is_traced = len(sources) and sources.min() >= _CONSTANT
        for holed in _with_gaps(sample) if is_traced and may_impute_across_columns(head) else ():
            with suppress(Exception):
                sources = _together(sources, _sources(head, holed, used, len(guess)))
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


def _sources(head: Any, rows: Table, used: Indices, n_features: int) -> Indices:
    """Returns each feature's source, using one copy of the rows for each bit of a column's number.

    In each copy, the columns whose number has that bit set take their values from the next row. A
    feature that depends on one column then has either its original values or those of the next row.
    Over all copies, those outcomes spell out the column's number in binary.
    """
    following, bits = (
        np.roll(np.arange(rows.n_rows), -1),
        2 ** np.arange(rows.n_columns.bit_length()),
    )
    donors, column_numbers = rows.take(following), np.arange(1, rows.n_columns + 1)
    copies = [_with_columns_of(donors, (column_numbers & bit) > 0, rows) for bit in bits]
    outputs = _run_each(head, [rows, rows, *copies], n_features)
    features = next(outputs)
    tried = np.arange(features.n_columns)
    if isinstance(features, SparseTable):
        tried = np.union1d(features.source.indices, used)
    made = _StepOutput.of(features, tried)
    # The second copy is unchanged, but has another place and index if all are run as one batch.
    follows_place = made.differs(_StepOutput.of(next(outputs), tried), slice(None))
    numbers, is_mixed = np.zeros(len(tried), np.int64), np.zeros(len(tried), bool)
    for bit, output in zip(bits, outputs, strict=True):
        after = _StepOutput.of(output, tried)
        has_moved = made.differs(after, slice(None)) & ~follows_place
        numbers += bit * has_moved
        if (is_mixed := has_moved & made.differs(after, following)).any():
            break
    varies = made.differs(made, following)
    sources = np.full(features.n_columns, _CONSTANT)
    sources[tried] = np.select(
        [is_mixed | (numbers > rows.n_columns), numbers > 0, varies | follows_place],
        [_SEVERAL, numbers - 1, _NO_COLUMN],
        _CONSTANT,
    )
    return sources


def _run_each(head: Any, tables: list[Table], n_features: int) -> Iterator[Table]:
    """Returns what the steps make of each table. The tables are alike in shape and types.

    They go through the steps as one batch, unless that is too large or the steps fail on it, as a
    step may that needs the user's index.
    """
    n_rows, width = tables[0].n_rows, max(tables[0].n_columns, n_features)
    if len(tables) * n_rows * width <= _SLAB_CELLS:
        with suppress(Exception):  # The user's steps have error types of their own.
            return (part for _, part in run_steps(head, _stacked(tables)).slabs(n_rows))
    return (run_steps(head, table) for table in tables)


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


def _stacked(tables: list[Table]) -> Table:
    first, sources = tables[0], [table.source for table in tables]
    if isinstance(first, PandasTable):
        return as_table(sys.modules["pandas"].concat(sources, ignore_index=True))
    if isinstance(first, NarwhalsTable):
        return NarwhalsTable(nw.concat([nw.from_native(each, eager_only=True) for each in sources]))
    if isinstance(first, SparseTable):
        return as_table(sparse.vstack(sources, "csr"))
    return as_table(np.vstack(sources))


def _with_gaps(table: Table) -> Iterator[Table]:
    """Yields some rows with gaps in their numeric columns, and then in their float columns only.

    The second form is for steps that refuse a gap in a column of integers. The last row has a gap
    in each of those columns.
    """
    rows = table.take(slice(_ROWS_WITH_GAPS))
    is_gap = np.random.default_rng(0).random((rows.n_rows, rows.n_columns)) < 1 / 4
    is_gap[-1] = True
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
