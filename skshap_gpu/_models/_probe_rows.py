"""Makes up rows with which to test a model.

The rows lie on the model's own splits, so a misread threshold, category or rule for missing values
changes a prediction.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator

import numpy as np

from skshap_gpu._common import Floats, Indices
from skshap_gpu._forest._rules import InputRules
from skshap_gpu._forest._trees import ZERO_BAND, Forest
from skshap_gpu._inputs import as_table
from skshap_gpu._inputs._arrays import ArrayTable
from skshap_gpu._inputs._frames import FrameTable
from skshap_gpu._inputs._pandas import PandasTable
from skshap_gpu._inputs._statistics import HAS_LABEL, Statistics, signed_hashes
from skshap_gpu._inputs._table import Table
from skshap_gpu._machine._resources import Copier
from skshap_gpu._models._ensemble import Ensemble, Member
from skshap_gpu._models._features import stated_columns
from skshap_gpu._models._pipelines._steps import ArrayColumns
from skshap_gpu._models._readers._library import UNSEEN_LABEL

_N_ROWS = 96
# A library needs every column of a row. So a very wide model is probed a few rows at a time, and
# with fewer rows in all.
_BLOCK_CELLS, _MOST_BLOCKS = 2**22, 16
_MOST_DRAWN_MEMBERS = 4
_SPECIAL_SHARE, _UNSEEN_SHARE = 0.2, 0.1
_LARGEST = 1e37  # finite in float32, because some libraries reject infinity


def rows_on_splits(member: Member) -> Iterator[Floats]:
    """Yields blocks of rows with all of the forest's features, and with codes for labels."""
    forest, probe = member.forest, ProbeRows(member.forest, member.rules)
    step = min(max(_BLOCK_CELLS // forest.n_features, 2), _N_ROWS)
    for _ in range(min(_N_ROWS // step, _MOST_BLOCKS)):
        rows = np.zeros((step, forest.n_features))
        rows[:, probe.features] = probe.draw(step)
        if member.statistics is not None:
            _derive_statistics(rows, member.statistics, member.rules, probe.rng)
        yield rows


def _derive_statistics(
    rows: Floats, statistics: Statistics, rules: InputRules, rng: np.random.Generator
) -> None:
    """Fills in the rows' CatBoost statistics, by drawing labels and computing the statistics.

    The statistics cannot be drawn directly, since CatBoost derives them from the labels.
    """
    n_rows = len(rows)
    # Some borders appear only inside combinations, and in no split, so they are drawn here.
    is_compared = statistics.element_kind > HAS_LABEL
    compared = statistics.element_column[is_compared]
    for column, border in zip(compared, statistics.element_value[is_compared], strict=True):
        neighbours = [border, np.nextafter(np.float32(border), np.float32(np.inf))]
        rows[rng.choice(n_rows, 2, replace=False), column] = neighbours
    hashes = []
    for column in statistics.hashed_columns.tolist():
        labels = rules.labels[column]
        codes = rng.integers(max(len(labels), 1), size=n_rows)
        codes[rng.random(n_rows) < _UNSEEN_SHARE] = len(labels)
        rows[:, column] = np.where(codes < len(labels), codes, np.nan)
        drawn = [labels[code] if code < len(labels) else UNSEEN_LABEL for code in codes]
        hashes.append(signed_hashes(drawn, f"Column {column}"))
    ranks = np.empty((len(statistics), n_rows), np.float32)
    inputs = np.array([*hashes, *rows.T[statistics.compared_columns]], np.float64)
    statistics.fill(ranks, inputs, Copier())
    rows[:, -len(statistics) :] = ranks.T


def made_up_table(ensemble: Ensemble) -> Table | None:
    """Returns finite numbers at the members' splits, or None if the model takes no such array."""
    for member in ensemble.members:
        steps = [] if member.steps is None else [step for _, step in member.steps.steps]
        if not all(isinstance(step, ArrayColumns) and step.chosen is None for step in steps):
            return None
        if member.rules.labels and not member.rules.arrays_hold_codes:
            return None
    n_features = ensemble.members[0].n_features
    rows = np.zeros((np.clip(_BLOCK_CELLS // n_features, 2, _N_ROWS // 3), n_features))
    for member in ensemble.members[:_MOST_DRAWN_MEMBERS]:
        probe = ProbeRows(member.forest, member.rules)
        rows[:, probe.features] = np.nan_to_num(probe.draw(len(rows)))
    return as_table(rows)


def forms_for_library(table: Table, ensemble: Ensemble) -> Iterator[Table]:
    """Yields a user's rows as they are, and then as a pandas frame.

    A library or a subclass may accept fewer kinds of table than this package does.
    """
    direct = [member.rules for member in ensemble.members if member.steps is None]
    coded = {c: known for r in direct if r.arrays_hold_codes for c, known in r.labels.items()}
    has_labels, is_frame = any(rules.labels for rules in direct), isinstance(table, FrameTable)
    # In a frame that is not from pandas, a library may mistake labels for codes, or crash.
    if isinstance(table, PandasTable) or not (has_labels and is_frame):
        yield table
    if isinstance(table, FrameTable) and table.header is not None:
        is_convertible = "unusable" not in table.kinds
    # In an array, the numbers of a labelled column may be codes and not labels.
    else:
        is_convertible = type(table) is ArrayTable and not has_labels
    if is_convertible and (pandas := sys.modules.get("pandas")):
        columns = [table.values(column) for column in range(table.n_columns)]
        frame = pandas.DataFrame(dict(enumerate(columns))).infer_objects()
        for column, known in coded.items():
            cells = frame[column].where(frame[column].isin(known))
            frame[column] = pandas.Categorical(cells, list(known))
        names = table.header or getattr(stated_columns(ensemble), "names", None)
        yield as_table(frame.set_axis(list(names or frame.columns), axis=1))


def with_gaps(table: Table) -> Table | None:
    """Returns an array or a pandas frame with a third of its cells missing, or else None."""
    is_gap = np.random.default_rng(0).random((table.n_rows, table.n_columns)) < 1 / 3
    if isinstance(table, PandasTable):
        return as_table(table.source.mask(is_gap))
    return as_table(np.where(is_gap, np.nan, table.source)) if type(table) is ArrayTable else None


class ProbeRows:
    """Draws seeded values for ``features``, the columns that have splits or labels."""

    def __init__(self, forest: Forest, rules: InputRules) -> None:
        self._forest, self._rules = forest, rules
        self.rng = np.random.default_rng(0)
        self._used, self._bounds, self._splits = forest.splits_by_feature
        self.features: Indices = np.union1d(self._used, np.array(list(rules.labels), np.int64))
        # A threshold is only tested by a row that reaches it, so busy splits are drawn more often.
        weights = np.zeros(1 + len(self._splits))
        forest.cover.take(self._splits, out=weights[1:], mode="clip")
        weights[1:] /= weights.max() or 1
        weights[1:] += 1e-6
        self._weight_before = np.cumsum(weights, out=weights)

    def draw(self, n_rows: int) -> Floats:
        values = np.zeros((n_rows, len(self.features)))
        splits = self._draw_splits(n_rows)
        near, has_set = self._near(splits), self._forest.is_categorical[splits]
        near[has_set] = self._near_sets(splits[has_set])
        values[:, self.features.searchsorted(self._used)] = near
        special = self.rng.random(values.shape) < _SPECIAL_SHARE
        values[special] = self.rng.choice(self._special_values(), special.sum())
        if not self._rules.arrays_hold_codes:
            self._keep_to_known_codes(values)
        return values

    def _draw_splits(self, n_rows: int) -> Indices:
        """Draws one split on each used feature for each row."""
        first, end = self._bounds[:-1], self._bounds[1:]
        low, high = self._weight_before[first], self._weight_before[end]
        # Evenly spread draws miss no busy split, and the search is faster because they are sorted.
        shares = (np.arange(n_rows) + self.rng.random((len(first), n_rows))) / n_rows
        places = self._weight_before.searchsorted(low[:, None] + (high - low)[:, None] * shares) - 1
        return self._splits[self.rng.permuted(places, axis=1).T.clip(first, end - 1)]

    def _near(self, splits: Indices) -> Floats:
        """Returns each threshold, or its neighbour in float32 or in float64."""
        threshold = self._forest.threshold[splits].clip(-_LARGEST, _LARGEST)
        # A value moves up twice as often as down, so that rows go right as often as left.
        toward = self.rng.choice([-np.inf, np.nan, np.inf, np.inf], splits.shape)
        in_float32 = self.rng.random(splits.shape) < (0.8 if self._forest.float32_input else 0.2)
        with np.errstate(all="ignore"):
            narrow = np.nextafter(threshold.astype(np.float32), toward.astype(np.float32))
            moved = np.where(in_float32, narrow, np.nextafter(threshold, toward))
        return np.where(np.isnan(toward), threshold, moved)

    def _near_sets(self, splits: Indices) -> Floats:
        """Returns a category from each split's set, or a number close to such a category."""
        forest = self._forest
        first, end = forest.category_start[splits], forest.category_start[splits + 1]
        member = np.append(forest.categories, 0)[
            self.rng.integers(first, np.maximum(end, first + 1))
        ]
        near = member + self.rng.choice([-1, 0, 0, 0, 0.5, 1], splits.shape)
        # Libraries differ on whether -0.5 is category 0. No set's member is near enough to test
        # that, so -0.5 is drawn separately.
        return np.where(self.rng.random(splits.shape) < 0.15, -0.5, near)

    def _special_values(self) -> list[float]:
        values = [0.0, 0.0, ZERO_BAND, -ZERO_BAND, -0.5]
        if self._rules.accepts_nan:
            values += [np.nan] * 4
        if not np.isnan(self._forest.missing_value):
            values += [self._forest.missing_value] * 2
        return values

    def _keep_to_known_codes(self, values: Floats) -> None:
        """Replaces codes that have no label, since a library that takes labels cannot see them."""
        for feature, labels in self._rules.labels.items():
            codes = values[:, self.features.searchsorted(feature)]
            codes[:] = np.floor(codes) % len(labels) if labels else np.nan
