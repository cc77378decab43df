"""The model that is explained: a sum of forests, and how each forest reads the user's table."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from skshap_gpu._common import Floats, Indices
from skshap_gpu._forest._links import Link, LinkKind
from skshap_gpu._forest._rules import InputRules, Labels
from skshap_gpu._forest._trees import Forest, first_trees, scaled
from skshap_gpu._inputs._arrays import UsedValuesTable
from skshap_gpu._inputs._ranks import RankedRows
from skshap_gpu._inputs._statistics import RowsWithStatistics, Statistics
from skshap_gpu._inputs._table import EncodedRows, Table
from skshap_gpu._models._pipelines._gaps import TrainedGaps, naming_numbers_in_text
from skshap_gpu._models._pipelines._learnt_labels import Respeller
from skshap_gpu._models._pipelines._steps import Steps
from skshap_gpu._models._pipelines._trials import RowTrial
from skshap_gpu._models._rounding import is_rounded, rounded_rows

# Rows that must be converted, or held between a pipeline's steps, are handled in slabs of about
# this many values, which bounds the memory that they take.
_SLAB_CELLS = 2**22
_LEAST_PIPELINE_ROWS = 1024


Units = Literal["raw", "probability", "response"]


@dataclass(frozen=True, eq=False)
class Rounds:
    """All the trees that a model stores, even past its best round, grouped into rounds.

    A round is one iteration of training, which may add several trees, such as one for each class.
    """

    forest: Forest
    starts: Indices  # each round's first tree, and then the number of trees
    is_mean: bool = False  # the leaves have been divided by the number of rounds
    # Whether the library's limit on the number of trees counts whole rounds, not single trees.
    limit_counts_rounds: bool = False
    best: int | None = None  # the number of rounds up to the best one, if training stopped early

    @classmethod
    def of(cls, forest: Forest, trees_per_round: int = 1, **others: Any) -> Rounds:
        return cls(forest, np.arange(0, forest.n_trees + 1, trees_per_round), **others)

    def __len__(self) -> int:
        return len(self.starts) - 1

    def within(self, limit: int) -> int:
        """Returns the number of whole rounds that a limit on trees allows."""
        size = 1 if self.limit_counts_rounds or not len(self) else int(self.starts[1])
        if limit < size:
            raise ValueError(
                f"tree_limit={limit} is less than one round, which in this model has "
                f"{size} trees. Pass a multiple of {size}."
            )
        return limit // size

    def first(self, count: int | None) -> Forest:
        """Returns the forest of the first ``count`` rounds, or of all."""
        if count is None or count >= len(self):
            return self.forest
        forest = first_trees(self.forest, int(self.starts[count]))
        return scaled(forest, len(self) / count) if self.is_mean else forest


@dataclass(frozen=True, eq=False)
class Member:
    """One forest, with the steps and rules that turn a user's table into the forest's features."""

    forest: Forest
    rules: InputRules
    steps: Any = None  # the fitted Pipeline that comes before the trees, if any
    # CatBoost's statistics of categorical columns. They are the forest's last features, and are
    # computed from the table's columns.
    statistics: Statistics | None = None
    # A reader also sets the fields below. They are not pickled, and they are not updated when a
    # wrapper's members are blended.
    rounds: Rounds | None = None
    # The names of the outputs, if the outputs are neither classes nor named by position.
    output_labels: Labels | None = None
    # Whether the model's library adds up leaves in float32, which limits how closely the library's
    # prediction can agree with ours.
    sums_in_float32: bool = False

    @cached_property
    def used(self) -> Indices:
        return self.forest.used_features

    @cached_property
    def n_features(self) -> int:
        """The number of columns in the table that reaches the trees."""
        return self.forest.n_features - len(self.statistics or ())

    @property
    def why_splits_mix_columns(self) -> str:
        """Why some split tests several columns at once, as a clause. Empty if no split does.

        Such a member has path-dependent values only. It cannot give interactions, values against
        a background, or the quick walk that draws a curve, as these all vary one column at a time.
        """
        if self.statistics is not None and self.statistics.has_combinations:
            return "this CatBoost model splits on statistics of combinations of columns"
        return ""

    @property
    def reads_gpu_memory(self) -> bool:
        """Whether a table on a GPU can stay there. Steps and statistics run on the host."""
        return self.steps is None and self.statistics is None

    @cached_property
    def shared_credit(self) -> dict[int, tuple[int, ...]]:
        """Maps each player that is not a column to the columns that share its credit.

        A player is a unit that gets one Shapley value. A statistic of a combination of columns is a
        player, although the table has no column for it.
        """
        if self.statistics is None:
            return {}
        players = self.forest.player_of[self.n_features :].tolist()
        credited = zip(players, self.statistics.credited_columns, strict=True)
        return {player: columns for player, columns in credited if player >= self.n_features}

    @property
    def credited(self) -> Indices:
        """The table's columns whose SHAP values can differ from zero."""
        players = self.forest.player_of[self.used]
        shared = [column for columns in self.shared_credit.values() for column in columns]
        return np.union1d(players[players < self.n_features], np.array(shared, np.int64))

    def with_rounds(self, count: int | None) -> Member:
        """Returns the member with only its first ``count`` rounds, or all stored rounds if None."""
        assert self.rounds is not None
        if self.statistics is None:
            return replace(self, forest=self.rounds.first(count))
        # Every statistic must remain a feature that some tree splits on. So the later trees are
        # kept, and their leaves are set to zero.
        end = self.forest.tree_start[min(count or len(self.rounds), len(self.rounds))]
        value = np.where(np.arange(len(self.forest.value))[:, None] < end, self.forest.value, 0)
        return replace(self, forest=replace(self.forest, value=value))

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
        """Returns the rows as the engines read them. ``features`` has been through the steps."""
        self._check_features(features)
        if is_rounded(features, self.rules):
            return rounded_rows(features, self.rules, self.used)
        if tested := self.rules.tested_values:
            rows = features.encode(self.rules, self.used)
            return RankedRows(rows, tested, self.used, self.forest.float32_input)
        if self.statistics is None:
            return features.encode(self.rules, self.used)
        used = self.used[: -len(self.statistics)]
        return RowsWithStatistics(self.statistics, features, self.rules, used)

    def slab_rows(self, table: Table) -> int:
        """Returns how many of a user's rows to take through the steps and ``encode`` at once."""
        if self.steps is not None:
            width = max(table.n_columns, self.n_features)
            return max(_LEAST_PIPELINE_ROWS, _SLAB_CELLS // width)
        converted = table.converted_columns(self.rules)
        if is_rounded(table, self.rules):
            converted = table.n_columns
        if self.statistics is not None:
            converted += len(self.statistics.hashed_columns)
        return max(1, _SLAB_CELLS // converted if converted else table.n_rows)


@dataclass(frozen=True, eq=False)
class Term:
    """Members whose sum goes through one link, such as a fold and its calibrator.

    The members' leaves are already multiplied by ``weight``, so the input of the link is the
    members' sum divided by ``weight``.
    """

    members: tuple[Member, ...]
    link: Link
    # The columns of the terms' sum that this term adds to. Its forests have an output for every
    # column, with zeros for the other ones.
    outputs: range
    weight: float = 1.0

    @property
    def reach(self) -> Floats:
        """Bounds on the sum of the members, as (2, the forests' outputs)."""
        return np.sum([member.forest.reach() for member in self.members], axis=0)


@dataclass(frozen=True, eq=False)
class Combiner:
    """A linear model of the terms' predictions, as the final estimator of a stack is.

    The raw output is ``predictions @ coefficients + intercept``, and the link follows. At most one
    term has no link. It comes first, and is already in the units of the raw output.
    """

    coefficients: Floats  # (the forests' outputs, the ensemble's outputs)
    intercept: Floats
    link: Link


@dataclass(frozen=True, eq=False)
class Ensemble:
    """The whole model that is explained, as a weighted sum of terms.

    The raw output is the sum of all members. For the prediction, each term goes through its link
    and is multiplied by its weight, and the results are added up. A plain model is one term with
    one member.

    With a ``combiner``, the terms go through their links in any units, and the combiner makes the
    raw output and the prediction from their sum.
    """

    terms: tuple[Term, ...]
    # For each member, the positions of its features among the ensemble's features. This is None if
    # all members have the same features.
    places: tuple[Indices, ...] | None = None
    # Why the sum of the members has no meaning, for an error message. Empty if the sum has one.
    why_no_raw_output: str = ""
    combiner: Combiner | None = None
    # If this is a weighted sum of models that is not their mean, the sum of the weights. The
    # classes' probabilities then add up to that, and need not lie between 0 and 1.
    total_weight: float | None = None
    # Whether a stack weighed some of the members. Only training asks, so this is not pickled.
    has_stack: bool = False

    @classmethod
    def of(cls, model: Member) -> Ensemble:
        return cls((Term((model,), model.forest.link, range(model.forest.n_outputs)),))

    @cached_property
    def members(self) -> tuple[Member, ...]:
        return tuple(member for term in self.terms for member in term.members)

    @property
    def n_outputs(self) -> int:
        return self.n_forest_outputs if self.combiner is None else len(self.combiner.intercept)

    @property
    def n_forest_outputs(self) -> int:
        return self.members[0].forest.n_outputs

    @cached_property
    def n_features(self) -> int:
        if self.places is None:
            return self.members[0].n_features
        return max(int(places.max()) for places in self.places) + 1

    @property
    def final_links(self) -> tuple[Link, ...]:
        """The links that lie between the raw output and the prediction."""
        if self.combiner is not None:
            return (self.combiner.link,)
        return tuple(term.link for term in self.terms)

    @property
    def knows_links(self) -> bool:
        """Whether the prediction can be worked out from the raw output."""
        return all(link.stages is not None for link in self.final_links)

    @property
    def link(self) -> Link:
        """The link from the raw output to the prediction.

        An ensemble of several terms has no single link, so the result then serves only to name the
        terms' links in a message.
        """
        if len(links := self.final_links) == 1:
            return links[0]
        names = dict.fromkeys(link.name for link in links)
        return Link.other(f"{' or '.join(names)} for each member")

    @property
    def has_reference_class(self) -> bool:
        """Whether the first class's logit is fixed at zero, so that the class has no raw values."""
        return self.combiner is None and all(
            forest.link.kind is LinkKind.SOFTMAX
            and forest.n_trees
            and forest.tree_output.all()
            and not forest.base[0]
            for forest in (member.forest for member in self.members)
        )

    @property
    def gives_probabilities(self) -> bool:
        return all(link.gives_probabilities for link in self.final_links)

    @cached_property
    def has_steps(self) -> bool:
        return any(member.steps is not None for member in self.members)

    @cached_property
    def trained_gaps(self) -> TrainedGaps:
        return TrainedGaps.of(self.members)

    @cached_property
    def _respeller(self) -> Respeller:
        is_allowed = all(member.rules.reads_other_spellings for member in self.members)
        return Respeller([member.steps for member in self.members if is_allowed])

    @cached_property
    def _row_trial(self) -> RowTrial:
        used = [member.used[member.used < member.n_features] for member in self.members]
        return RowTrial([member.steps for member in self.members], used)

    def try_steps(self, table: Table) -> None:
        """Raises ``ValueError`` if some member's steps reorder rows or read other rows."""
        self._row_trial.run(table)

    def skip_trials_passed_by(self, other: Ensemble) -> None:
        """``other`` has the same steps, or clones of them that were trained on other rows."""
        self._row_trial.most_rows_tried = other._row_trial.most_rows_tried

    @cached_property
    def reads_gpu_memory(self) -> bool:
        return all(member.reads_gpu_memory for member in self.members)

    @cached_property
    def why_splits_mix_columns(self) -> str:
        """The reason of the first member that has one. See ``Member.why_splits_mix_columns``."""
        return next(filter(None, (member.why_splits_mix_columns for member in self.members)), "")

    @cached_property
    def credited(self) -> Indices:
        """The features whose SHAP values can differ from zero."""
        by_member = [self.places_of(m)[member.credited] for m, member in enumerate(self.members)]
        return np.unique(np.concatenate(by_member))

    @cached_property
    def used_runs(self) -> list[slice]:
        """For each member, the slice of the columns of ``used_values`` that belongs to it."""
        starts = np.cumsum([0, *(len(member.used) for member in self.members)]).tolist()
        return [slice(*bounds) for bounds in pairwise(starts)]

    @property
    def n_used(self) -> int:
        return int(self.used_runs[-1].stop)

    def places_of(self, member: int) -> Indices:
        return np.arange(self.n_features) if self.places is None else self.places[member]

    def for_both_classes(self, second: Floats) -> Floats:
        """Puts the first class's probabilities before the second's, along the last axis."""
        total = 1 if self.total_weight is None else self.total_weight
        return np.hstack([total - second, second])

    def with_each(self, change: Callable[[Member], Member]) -> Ensemble:
        terms = (replace(term, members=tuple(map(change, term.members))) for term in self.terms)
        return replace(self, terms=tuple(terms))

    def of_terms(self, chosen: Sequence[Term]) -> tuple[Ensemble, list[int]]:
        """Returns the ensemble of only some terms, and the positions that its members have here."""
        in_terms = (term for term in self.terms for _ in term.members)
        members = [m for m, term in enumerate(in_terms) if term in chosen]
        places = self.places and tuple(self.places[m] for m in members)
        return replace(self, terms=tuple(chosen), places=places), members

    def features(self, table: Table) -> Iterator[Table]:
        """Yields, for each member, the table that its steps make. Shared steps are run once."""
        with naming_numbers_in_text([member.steps for member in self.members], table):
            yield from self._row_trial.run(self._respeller.respelt(table))

    def encode(self, table: Table, most_rows: int | None = None) -> Iterator[EncodedRows]:
        """Yields each member's rows. Steps see each row once, at most ``most_rows`` at a time."""
        if isinstance(table, UsedValuesTable):
            values = table.source
        elif not self.has_steps:
            return (member.encode(table) for member in self.members)
        elif table.n_rows > (most_rows or table.n_rows):
            values = self.used_values(table, most_rows)
        else:
            return map(Member.encode, self.members, self.features(table))
        return (
            UsedValuesTable(values[:, run], np).encode(member.rules, member.used)
            for member, run in zip(self.members, self.used_runs, strict=True)
        )

    def slab_rows(self, table: Table) -> int:
        """Returns how many rows to give ``encode`` at once."""
        return min([member.slab_rows(table) for member in self.members])

    def used_values(self, table: Table, most_rows: int | None = None) -> NDArray[Any]:
        """Returns a copy of the values of each member's used features, side by side on the host."""
        table, used = table.on_host(), [member.used for member in self.members]
        return np.concatenate(
            [
                np.hstack(list(map(EncodedRows.used_values, self.encode(slab), used)))
                for _, slab in table.slabs(most_rows or self.slab_rows(table))
            ]
        )


@dataclass(frozen=True, eq=False)
class FittedModel:
    """A user's fitted object, with the trees that were read from it and from its parts."""

    estimator: Any
    ensemble: Ensemble
    # None unless the estimator is a classifier
    classes: Any = None
    output_labels: Labels | None = None  # None for a single output
    parts: tuple[FittedModel, ...] = ()  # a wrapper's members, or the model that ends a pipeline
    # For each part, the steps that make its table from this model's. A pipeline's are copies.
    steps_to_parts: tuple[Steps, ...] = ()
    # For a model of a tree library, the member exactly as the library's reader returned it.
    as_read: Member | None = None
    # Whether the model was loaded from a file, so that the user has no prediction to compare with.
    is_saved: bool = False
    has_offset: bool = False
    # Checks that the trees reproduce the estimator's prediction in the given units. Returns False
    # if the check needs rows and there are none.
    verify: Callable[[Units], bool] = lambda _: True
    verified: set[Units] = field(default_factory=set)
