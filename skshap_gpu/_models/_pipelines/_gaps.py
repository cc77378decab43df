"""Finds what a fitted pipeline learnt about its input columns.

That is which columns held text, and in which columns a missing value was None. scikit-learn treats
None and NaN as different values, so later rows must write their gaps as training did.
"""

from __future__ import annotations

import sys
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from numbers import Number
from typing import Any

import numpy as np
from sklearn.frozen import FrozenEstimator

from skshap_gpu._common import is_sklearn
from skshap_gpu._inputs._frames import FrameTable
from skshap_gpu._inputs._table import Table
from skshap_gpu._models._pipelines._provenance import (
    UntraceableError,
    selected_positions,
    trace_sources,
)
from skshap_gpu._models._pipelines._steps import first_step, names_in

# An origin is the user's column behind one of a step's inputs. It is the column's position or,
# after a step that cannot be traced, the column's name. It is None if neither is known.
Origin = int | str | None
Origins = Sequence[Origin]


@dataclass
class TrainedGaps:
    """What fitted steps and trees reveal about the gaps in training, as sets of origins."""

    encoded: set[Origin] = field(default_factory=set)  # columns that an encoder reads as labels
    learnt_none: set[Origin] = field(default_factory=set)
    learnt_text: set[Origin] = field(default_factory=set)
    learnt_nan: set[Origin] = field(default_factory=set)
    imputes_none: set[Origin] = field(default_factory=set)
    imputes_numbers: set[Origin] = field(default_factory=set)

    @classmethod
    def of(cls, members: Iterable[Any]) -> TrainedGaps:
        gaps = cls()
        for member in members:
            origins: Origins | None = range(member.n_features)
            if member.steps is not None:
                origins = gaps.follow_pipeline(member.steps)
            origins = origins or member.rules.feature_names
            for column, labels in member.rules.labels.items():
                if None in labels:
                    gaps.learnt_none.add(_origin(origins, column))
        return gaps

    def follow_pipeline(self, pipeline: Any) -> Origins | None:
        width = getattr(first_step(pipeline.steps), "n_features_in_", None)
        return self._follow(pipeline, None if width is None else range(width))

    def restored(self, frame: Any) -> Any:
        """Returns a pandas frame with the gaps in its text and objects written as in training."""
        is_loose = [str(dtype) == "object" or dtype.type is str for dtype in frame.dtypes]
        holed = [c for c in np.flatnonzero(is_loose).tolist() if frame.iloc[:, c].hasnans]
        if not holed:
            return frame
        as_none = self.none_columns(frame.columns.tolist(), frame.to_numpy(object, na_value=None))
        frame = frame.copy(deep=False)
        for column in holed:
            marker = None if column in as_none else np.nan
            cells = frame.iloc[:, column].to_numpy(object, na_value=marker)
            frame.isetitem(column, sys.modules["pandas"].Series(cells, frame.index, object))
        return frame

    def none_columns(self, header: Sequence[Hashable], cells: Any) -> list[int]:
        """Returns the columns of an array of objects in which None has to stay None."""
        wanted = self.learnt_none | (self.imputes_none - self.learnt_nan)
        if not wanted:
            return []
        found = [c for c, name in enumerate(header) if not wanted.isdisjoint((c, name))]
        if all(isinstance(origin, int) or origin in header for origin in wanted):
            return found
        # A column that cannot be traced had None for its gaps, so every text column probably did.
        as_nan = self.learnt_nan | self.imputes_numbers
        return [
            column
            for column, name in enumerate(header)
            if column in found
            or (as_nan.isdisjoint((column, name)) and not any(map(_is_number, cells[:, column])))
        ]

    def _follow(self, step: Any, origins: Origins | None) -> Origins | None:
        """Records what a step and its inner steps learnt, and returns its outputs' origins."""
        if isinstance(step, FrozenEstimator):
            return self._follow(step.estimator, origins)
        if is_sklearn(step, "Pipeline"):
            for _, inner in step.steps:
                origins = self._follow(inner, origins)
            return origins
        names = names_in(step)
        origins = origins or names or None
        for inner, inner_origins in _branches(step, origins):
            self._follow(inner, inner_origins)
        self._note(step, origins)
        if origins is None:
            return None
        try:
            sources = trace_sources(step, names or [f"x{i}" for i in range(len(origins))])[1]
        except (UntraceableError, IndexError, KeyError, ValueError):
            return None
        return [_origin(origins, source) for source in sources.tolist()]

    def _note(self, step: Any, origins: Origins | None) -> None:
        categories = getattr(step, "categories_", None)
        for column, labels in enumerate(categories if isinstance(categories, list) else ()):
            self.encoded.add(_origin(origins, column))
            for label in labels if getattr(labels, "ndim", 0) == 1 else ():
                if isinstance(label, str):
                    self.learnt_text.add(_origin(origins, column))
                elif label is None:
                    self.learnt_none.add(_origin(origins, column))
                elif isinstance(label, float) and label != label:
                    self.learnt_nan.add(_origin(origins, column))
        if hasattr(step, "missing_values"):
            fills = getattr(step, "statistics_", [None] * getattr(step, "n_features_in_", 0))
            for column, fill in enumerate(fills):
                if step.missing_values is None:
                    self.imputes_none.add(_origin(origins, column))
                elif _is_number(fill):
                    self.imputes_numbers.add(_origin(origins, column))


@contextmanager
def naming_numbers_in_text(pipelines: Iterable[Any], table: Table) -> Iterator[None]:
    """Turns a step's failure on a number in a text column into an error that names the column.

    scikit-learn's encoders fail on such a number without saying where it is.
    """
    try:
        yield
    except (TypeError, ValueError) as error:
        if not isinstance(table, FrameTable):
            raise
        learnt = TrainedGaps()
        for pipeline in filter(None, pipelines):
            with suppress(AttributeError):  # the pipeline's steps may not be fitted yet
                learnt.follow_pipeline(pipeline)
        for column, name in enumerate(table.header or range(table.n_columns)):
            labels: list[Any] = []
            with suppress(TypeError):  # a user's own step may take cells that are lists
                if table.kinds[column] != "unusable":
                    labels = table.coded_labels(column).present()
            is_text = not learnt.learnt_text.isdisjoint((column, name))
            is_text |= any(isinstance(label, str) for label in labels)
            if is_text and (numbers := list(filter(_is_number, labels))):
                raise TypeError(
                    f"{table.describe(column)} holds the number {numbers[0]!r} where there should "
                    "be text, and the pipeline's steps fail. Write it as text, as in training. "
                    f"They say: {error}"
                ) from error
        raise


def _branches(step: Any, origins: Origins | None) -> Iterator[tuple[Any, Origins | None]]:
    if is_sklearn(step, "FeatureUnion"):
        yield from ((inner, origins) for _, inner in step.transformer_list)
    elif is_sklearn(step, "ColumnTransformer"):
        for _, inner, columns in step.transformers_:
            positions = selected_positions(columns, step, step.n_features_in_).tolist()
            if positions:
                yield inner, [_origin(origins, position) for position in positions]


def _origin(origins: Origins | None, column: int) -> Origin:
    return origins[column] if origins and column < len(origins) else None


def _is_number(cell: Any) -> bool:
    return isinstance(cell, Number)
