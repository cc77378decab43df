"""Records: a dict for each row, matched to the columns by name."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from skshap_gpu._forest import Flags, Header, Indices
from skshap_gpu._forest._headers import is_all_text
from skshap_gpu._inputs._objects import LabelledCells, are_none
from skshap_gpu._inputs._table import Table


def are_records(X: Any) -> bool:
    first = X[0] if isinstance(X, list | tuple) and X else X
    return isinstance(first, Mapping) and not sparse.issparse(first)  # SciPy's DOK is a dict


def first_record(X: Any) -> Mapping[Any, Any]:
    return X if isinstance(X, Mapping) else X[0] if X else {}


class MissingKeyError(ValueError):
    pass


class RecordTable(LabelledCells):
    def __init__(self, cells: list[list[Any]], header: Header | None, n_columns: int) -> None:
        super().__init__(cells, n_columns)
        self.header, self.names = header, header if header and is_all_text(header) else None  # type: ignore[assignment]

    @classmethod
    def of(cls, X: Any, header: Header | None) -> RecordTable:
        """Without a ``header``, the first record's keys are the columns."""
        records: Sequence[Any] = [X] if isinstance(X, Mapping) else X
        header = tuple(records[0]) if header is None else header
        if isinstance(X, Mapping) and X and all(map(_is_column, X.values())):
            raise TypeError(
                "X is a dict of columns, but a dict is read as one row. Pass pandas.DataFrame(X)."
            )
        cells = [_cells(record, row, header) for row, record in enumerate(records)]
        return cls(cells, header, len(header))

    def take(self, rows: slice | Indices) -> Table:
        cells = self._cells[rows] if isinstance(rows, slice) else [self._cells[i] for i in rows]
        return RecordTable(cells, self.header, self.n_columns)

    def as_frame(self, none_columns: Sequence[int] = ()) -> Any:
        """For steps and for training, which take no records. None becomes NaN, as in a file,
        except in ``none_columns``, which stay objects."""
        try:
            import pandas
        except ImportError as error:
            raise ImportError(
                "Records reach a pipeline's steps, or training, as a pandas frame. Run "
                "`pip install pandas`, or pass a table."
            ) from error
        cells = np.array(self.source)
        is_gap = _is_none(cells)
        is_gap[:, list(none_columns)] = False
        cells[is_gap] = np.nan
        frame = pandas.DataFrame(cells, columns=self.header and list(self.header), dtype=object)
        return with_own_types(frame, none_columns)


def with_own_types(frame: Any, as_objects: Sequence[int] = ()) -> Any:
    """For a pandas frame whose cells all became objects."""
    typed = frame.infer_objects()
    # A column of gaps alone could be text or numbers, and objects pass for either.
    # pandas' own type for text would turn None into NaN, which is another label to an encoder.
    stays = frame.isna().all().to_numpy() | _is_none(frame.to_numpy(object)).any(axis=0)
    for column in {*np.flatnonzero(stays).tolist(), *as_objects}:
        typed.isetitem(column, frame.iloc[:, [column]])
    return typed


def _is_none(cells: NDArray[Any]) -> Flags:
    return are_none(cells.ravel()).reshape(cells.shape)


def _is_column(value: Any) -> bool:
    return isinstance(value, list | dict) or getattr(value, "ndim", 0) > 0


def _cells(record: Any, row: int, header: Header) -> list[Any]:
    if not isinstance(record, Mapping):
        raise TypeError(f"Row {row} of X is a {type(record).__name__}, where the first is a dict.")
    # A defaultdict would make up a value, and keep it.
    if missing := [name for name in header if name not in record]:
        more = f" and {len(missing) - 1} more" * (len(missing) > 1)
        raise MissingKeyError(
            f"Record {row} lacks the key {missing[0]!r}{more}. Give every column a value, with "
            "None for one that is not known."
        )
    return [record[name] for name in header]
