"""One forest, and the way from a user's table to it. An ensemble's members are these."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from skshap_gpu._forest import Forest, Indices, InputRules
from skshap_gpu._inputs import Table
from skshap_gpu._inputs._encoded import EncodedRows
from skshap_gpu._inputs._statistic_rows import RowsWithStatistics
from skshap_gpu._inputs._statistics import Statistics

# Whatever has to be converted or held between steps is handled this many values at a time.
_SLAB_CELLS = 2**22
_LEAST_PIPELINE_ROWS = 1024


@dataclass(frozen=True, eq=False)
class Model:
    forest: Forest
    rules: InputRules
    steps: Any = None  # the fitted Pipeline that comes before the trees, if any
    statistics: Statistics | None = None  # the forest's last features, which no table holds

    @cached_property
    def used(self) -> Indices:
        return self.forest.used_features

    @cached_property
    def n_features(self) -> int:
        """In the table that reaches the trees."""
        return self.forest.n_features - len(self.statistics or ())

    @property
    def has_combinations(self) -> bool:
        return self.statistics is not None and self.statistics.has_combinations

    @cached_property
    def shared_credit(self) -> dict[int, tuple[int, ...]]:
        """For each player that is no column of the table, the columns that divide its credit."""
        if self.statistics is None:
            return {}
        players = self.forest.player_of[self.n_features :].tolist()
        credited = zip(players, self.statistics.credited_columns, strict=True)
        return {player: columns for player, columns in credited if player >= self.n_features}

    @property
    def credited(self) -> Indices:
        """The table's columns whose values can differ from zero."""
        players = self.forest.player_of[self.used]
        shared = [column for columns in self.shared_credit.values() for column in columns]
        return np.union1d(players[players < self.n_features], np.array(shared, np.int64))

    def _check_features(self, features: Table) -> None:
        try:
            self.rules.check_columns(self.n_features, features.n_columns, features.header)
        except ValueError as error:
            if self.steps is not None:
                error.add_note(
                    "These are the columns that the pipeline's steps made. They must not depend "
                    "on which rows are given, as those of pandas.get_dummies do."
                )
            raise

    def encode(self, features: Table) -> EncodedRows:
        """``features`` has been through the steps."""
        self._check_features(features)
        if self.statistics is None:
            return features.encode(self.rules, self.used)
        used = self.used[: -len(self.statistics)]
        return RowsWithStatistics(self.statistics, features, self.rules, used)

    def slab_rows(self, table: Table) -> int:
        """How many of a user's rows to take through the steps and ``encode`` at once."""
        if self.steps is not None:
            width = max(table.n_columns, self.n_features)
            return max(_LEAST_PIPELINE_ROWS, _SLAB_CELLS // width)
        converted = table.converted_columns(self.rules)
        if self.statistics is not None:
            converted += len(self.statistics.hashed_columns)
        return max(1, _SLAB_CELLS // converted if converted else table.n_rows)
