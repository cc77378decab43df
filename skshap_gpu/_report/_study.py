"""The measurements that several parts of a report share: means of all rows, and a sample."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from skshap_gpu._common import Floats, Indices
from skshap_gpu._engines._engine import Runtime
from skshap_gpu._explain._explainer import Explainer
from skshap_gpu._explain._shown import ShownColumns
from skshap_gpu._explain._targets import (
    as_target,
    loss_classes,
    loss_labels,
    warn_of_other_index,
)
from skshap_gpu._inputs._segments import Segments, segments_of
from skshap_gpu._inputs._table import Table
from skshap_gpu._models._ensemble import Units
from skshap_gpu._report._wording import format_label, has_classes

_SAMPLE_ROWS = 1000
_MOST_SEGMENTS = 12
_SLAB_CELLS = 2**22

_Part = TypeVar("_Part")


@dataclass(frozen=True)
class Refusal:
    """Stands for a part that the model cannot give, and holds the cause."""

    why: str


def attempt(measure: Callable[..., _Part], *arguments: Any) -> _Part | Refusal:
    """The core refuses with these errors, whose messages are written for users."""
    try:
        return measure(*arguments)
    except (MemoryError, TypeError, ValueError) as error:
        return Refusal(str(error))


def evenly(count: int, most: int) -> Indices:
    """Returns at most so many of ``count`` positions, spread over all of them."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(np.int64)


def largest(sizes: NDArray[Any], count: int) -> Indices:
    """Returns the positions of the largest sizes, largest first."""
    return np.argsort(-sizes, kind="stable")[:count]


class Study:
    """Measures one model on one table. A feature here is a feature or a group of them.

    Arrays have their axes in the order rows or segments, outputs, features.
    """

    def __init__(
        self,
        explainer: Explainer,
        units: Units,
        runtime: Runtime,
        table: Table,
        y: Any,
        by: Any,
        max_features: int,
    ) -> None:
        if not table.n_rows:
            raise ValueError("X has no rows, so there is nothing to report. Pass at least one.")
        selection = explainer.selection
        if selection.by_group is not selection.columns:  # pairs would take from their features
            explainer = replace(explainer, selection=replace(selection, columns=selection.by_group))
        self.explainer, self.units, self.table = explainer, units, table.on_host()
        self.names, self.n_outputs = selection.group_names, selection.columns.n_outputs
        self.has_classes = has_classes(explainer)
        # Only the pass over all rows is worth a progress bar.
        self.runtime = replace(runtime, verbose=False)
        self.target = None if y is None else _checked_target(explainer, table, y)
        self.segments = None if by is None else _largest_segments(table, by)
        self.segmented_by = _name_of_by(table, by)

        of_row = None if self.segments is None else self.segments.of_row
        summary = explainer.summary(self.table, runtime, of_row)
        shape, counts = (-1, self.n_outputs, len(self.names)), np.atleast_1d(summary.count)
        self.segment_means: Floats = summary.mean.reshape(shape)
        self.means: Floats = np.average(self.segment_means, 0, counts)
        self.sizes: Floats = np.average(summary.mean_abs.reshape(shape), 0, counts)
        self.importances: Floats = self.sizes.mean(axis=0)
        self.n_used = int(np.count_nonzero(self.importances))
        n_leading = min(max_features, max(1, self.n_used))
        self.leading = largest(self.importances, n_leading)
        self.base = explainer.expected_value(self.runtime)

        size = min(table.n_rows, _SAMPLE_ROWS)
        self.sample_rows = np.sort(np.random.default_rng(0).choice(table.n_rows, size, False))
        self.sample = self.table.take(self.sample_rows)
        self.shown = ShownColumns(explainer.ensemble, selection, self.sample)

    def values(self, table: Table) -> Floats:
        found = self.explainer.dense(table, self.runtime)
        return found.reshape(table.n_rows, self.n_outputs, len(self.names))

    def sample_values(self, features: Indices) -> tuple[Floats, Floats]:
        """Returns the sample's values for these features, and the totals of all its values."""
        kept, totals = [], []
        for _, slab in self.sample.slabs(1 + _SLAB_CELLS // self.sizes.size):
            values = self.values(slab)
            kept.append(values[..., features])
            totals.append(values.sum(axis=2, dtype=np.float64))
        return np.concatenate(kept), np.concatenate(totals)

    def leading_outputs(self) -> tuple[Indices, Floats]:
        """Returns, for every row, the output that stands for it and that output's value.

        That is its highest class or, without classes, the output that the features move most.
        """
        chosen, scores = np.empty(self.table.n_rows, np.int64), np.empty(self.table.n_rows)
        for rows, slab in self.table.slabs(_SLAB_CELLS // self.n_outputs):
            outputs = self.explainer.predict(slab, self.runtime)
            chosen[rows] = (
                outputs.argmax(axis=1) if self.has_classes else self.sizes.sum(1).argmax()
            )
            scores[rows] = outputs[np.arange(slab.n_rows), chosen[rows]]
        return chosen, scores

    def output_name(self, output: int) -> str:
        """Returns a name such as "class 3", or "" if only one output is explained."""
        if self.n_outputs == 1:
            return ""
        label = (self.explainer.selection.output_labels or ())[output]
        return f"{'class' if self.has_classes else 'output'} {label}"


def _checked_target(explainer: Explainer, table: Table, y: Any) -> NDArray[Any]:
    """A bad y is the user's error, which must not pass for a part that the model cannot give."""
    warn_of_other_index(table, y, "y")
    target, origin = as_target(y, table.n_rows), explainer.origin
    classes = attempt(loss_classes, explainer.ensemble, origin.estimator, origin.classes, False)
    if not isinstance(classes, Refusal):
        loss_labels(target, table, classes)
    return target


def _largest_segments(table: Table, by: Any) -> Segments:
    """Returns the segments with text for labels. If there are many, the smaller ones are joined."""
    warn_of_other_index(table, by, "by")
    labels, counts, of_row = segments_of(table, by)
    n_kept = len(labels) if len(labels) <= _MOST_SEGMENTS else _MOST_SEGMENTS - 1
    kept = np.sort(largest(counts, n_kept))
    places = np.full(len(labels), n_kept, np.uint32)
    places[kept] = np.arange(n_kept)
    texts = list(map(format_label, labels[kept]))
    if n_kept < len(labels):
        texts.append(f"The {len(labels) - n_kept:,} smaller segments")
    return Segments(np.array(texts, object), np.bincount(places[of_row]), places[of_row])


def _name_of_by(table: Table, by: Any) -> str:
    """Returns the names of the columns or of the series, or "" for bare labels."""
    if isinstance(by, list | tuple):
        return " and ".join(map(str, by)) if len(by) != table.n_rows else ""
    name = by if np.isscalar(by) else getattr(by, "name", None)
    return "" if name is None else str(name)
