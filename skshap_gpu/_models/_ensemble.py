"""What the core explains: a sum of forests, each with its own way from the user's table."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skshap_gpu._forest import Floats, Indices, Link
from skshap_gpu._forest._predict import predict_raw
from skshap_gpu._forest._stages import trace
from skshap_gpu._inputs import Table
from skshap_gpu._inputs._arrays import UsedValuesTable
from skshap_gpu._inputs._encoded import EncodedRows
from skshap_gpu._models._model import Model
from skshap_gpu._models._pipelines._gaps import TrainedGaps
from skshap_gpu._models._pipelines._steps import run_branches


@dataclass(frozen=True, eq=False)
class Term:
    """Members whose sum goes through one link, such as a fold and its calibrator.

    Their leaves have the weight in them, so the link's own input is their sum over ``weight``.
    """

    members: tuple[Model, ...]
    link: Link
    outputs: range  # that it feeds; its forests have the others too, as zeros
    weight: float = 1.0


@dataclass(frozen=True, eq=False)
class Ensemble:
    """The raw output is the sum of all members. The prediction is the sum of the terms, each
    through its link and then times its weight. A plain model is one term with one member."""

    terms: tuple[Term, ...]
    # For each member, where its features are among the ensemble's. None if all have the same.
    places: tuple[Indices, ...] | None = None
    why_no_raw_output: str = ""  # if the sum of the members means nothing

    @classmethod
    def of(cls, model: Model) -> Ensemble:
        return cls((Term((model,), model.forest.link, range(model.forest.n_outputs)),))

    @cached_property
    def members(self) -> tuple[Model, ...]:
        return tuple(member for term in self.terms for member in term.members)

    @property
    def n_outputs(self) -> int:
        return self.members[0].forest.n_outputs

    @cached_property
    def n_features(self) -> int:
        if self.places is None:
            return self.members[0].n_features
        return max(int(places.max()) for places in self.places) + 1

    @property
    def link(self) -> Link:
        """What takes the raw output to the prediction. With several terms, it is only a name."""
        if len(self.terms) == 1:
            return self.terms[0].link
        names = dict.fromkeys(term.link.name for term in self.terms)
        return Link(f"{' or '.join(names)} for each member")

    @property
    def gives_probabilities(self) -> bool:
        return all(term.link.gives_probabilities for term in self.terms)

    @cached_property
    def has_steps(self) -> bool:
        return any(member.steps is not None for member in self.members)

    @cached_property
    def trained_gaps(self) -> TrainedGaps:
        return TrainedGaps.of(self.members)

    @cached_property
    def reads_gpu_memory(self) -> bool:
        return not self.has_steps and all(member.statistics is None for member in self.members)

    @property
    def credited(self) -> Indices:
        """The features whose values can differ from zero."""
        own = [self.places_of(m)[member.credited] for m, member in enumerate(self.members)]
        return np.unique(np.concatenate(own))

    @cached_property
    def used_runs(self) -> list[slice]:
        """Each member's columns in ``used_values``."""
        starts = np.cumsum([0, *(len(member.used) for member in self.members)]).tolist()
        return [slice(*bounds) for bounds in pairwise(starts)]

    @property
    def n_used(self) -> int:
        return int(self.used_runs[-1].stop)

    def places_of(self, member: int) -> Indices:
        return np.arange(self.n_features) if self.places is None else self.places[member]

    def with_each(self, change: Callable[[Model], Model]) -> Ensemble:
        terms = (replace(term, members=tuple(map(change, term.members))) for term in self.terms)
        return replace(self, terms=tuple(terms))

    def features(self, table: Table) -> Iterator[Table]:
        """The table as it reaches each member. Steps that members share are run once."""
        return run_branches([member.steps for member in self.members], table)

    def encode(self, table: Table, most_rows: int | None = None) -> Iterator[EncodedRows]:
        """For each member in turn. Steps see each row once, and at most ``most_rows`` at a time."""
        if isinstance(table, UsedValuesTable):
            values = table.source
        elif not self.has_steps:
            return (member.encode(table) for member in self.members)
        elif table.n_rows > (most_rows or table.n_rows):
            values = self.used_values(table, most_rows)
        else:
            return map(Model.encode, self.members, self.features(table))
        return (
            UsedValuesTable(values[:, run], np).encode(member.rules, member.used)
            for member, run in zip(self.members, self.used_runs, strict=True)
        )

    def slab_rows(self, table: Table) -> int:
        """How many rows to give ``encode`` at once."""
        return min([member.slab_rows(table) for member in self.members])

    def used_values(self, table: Table, most_rows: int | None = None) -> NDArray[Any]:
        """A copy of the values of each member's used features, side by side on the host."""
        table, used = table.on_host(), [member.used for member in self.members]
        return np.concatenate(
            [
                np.hstack(list(map(EncodedRows.used_values, self.encode(slab), used)))
                for _, slab in table.slabs(most_rows or self.slab_rows(table))
            ]
        )

    def predict_raw(self, table: Table) -> Floats:
        """(rows, outputs), in float64."""
        return sum(self.raw_by_term(table), np.zeros((table.n_rows, self.n_outputs)))

    def raw_by_term(self, table: Table) -> Iterator[Floats]:
        values, runs = self.used_values(table), iter(self.used_runs)
        for term in self.terms:
            raw = np.zeros((table.n_rows, self.n_outputs))
            for member in term.members:
                raw += predict_raw(member.forest, values[:, next(runs)], member.used)
            yield raw

    def through_links(self, raw_by_term: Sequence[Floats]) -> Floats:
        """The prediction. Every link must have stages."""
        prediction = np.zeros_like(raw_by_term[0])
        for term, raw in zip(self.terms, raw_by_term, strict=True):
            assert term.link.stages is not None
            fed = slice(term.outputs.start, term.outputs.stop)
            prediction[:, fed] += (
                term.weight * trace(term.link.stages, raw[:, fed] / term.weight)[-1]
            )
        return prediction
