"""Friedman and Popescu's H: the share of a joint effect's variance that is interaction.

H needs partial dependences at each row's values, with all the rows as the background. So the rows
are read twice: to count them into the trees, and then to evaluate the dependences and add up their
variances. Both passes run on the CPU's threads, whatever the device.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np

from skshap_gpu._common import Floats, Indices
from skshap_gpu._engines._engine import Runtime
from skshap_gpu._explain._dependences import ForestDependences, in_parts, map_in_waves
from skshap_gpu._explain._effects import Effects
from skshap_gpu._explain._importances import draw_sample, meeting_columns
from skshap_gpu._explain._solver import RawSolver
from skshap_gpu._inputs._table import EncodedRows, Table
from skshap_gpu._layout._columns import Columns
from skshap_gpu._machine._native import cpu_module
from skshap_gpu._models._refusals import check_pairs, check_sum_of_trees
from skshap_gpu._planning._request import Request

_SLAB_CELLS = 2**22  # of input
_BATCH_CELLS = 2**19  # of sums
_LEAST_BATCH_ROWS = 64
_COUNTING_SHARE = 0.25  # of the time, for the progress bar
_LOST_IN_ROUNDING = 1e-13  # a deviation below this share of an effect's size counts as zero


@dataclass(frozen=True)
class Interactions:
    """The H statistics of pairs and of single columns. The float arrays' last axis is outputs."""

    pairs: Indices  # (pairs, 2), of the table's columns
    h_squared: Floats
    strength: Floats  # the interaction's standard deviation
    overall: Floats  # for each column, its H squared with all the other columns


def find_interactions(effects: Effects, among: Indices | None, runtime: Runtime) -> Interactions:
    ensemble, table, sources = effects.ensemble, effects.table.on_host(), effects.features.sources
    if ensemble.why_no_raw_output:
        raise ValueError(
            f"{ensemble.why_no_raw_output}, so it has no raw output for h_statistic to measure. "
            "Take its members one by one."
        )
    check_sum_of_trees(ensemble, "h_statistic")
    check_pairs(ensemble)
    if sources is None:
        raise ValueError(
            f"h_statistic cannot follow this pipeline: {effects.features.why_no_sources}. Pass its "
            "last step, with the rows that the others make."
        )
    # The background of this request only says which leaves are typical.
    request = Request(effects.outputs, draw_sample(ensemble, table), players=sources)
    solver = RawSolver(ensemble, request, effects.explainer.tuning)
    meeting, groups, columns = meeting_columns(solver, sources, among)
    overall = np.zeros((table.n_columns, len(effects.outputs)))
    if not len(groups):
        return Interactions(meeting.T, overall[:0], overall[:0], overall)

    effect_variances = _EffectVariances(solver, columns, runtime).over(table, effects.weights)
    ends = np.cumsum([1, len(groups), meeting.shape[1]])
    whole, rest, joint, interaction = np.split(effect_variances.T, ends)
    overall[groups] = _share(rest, whole)
    order = np.argsort(-interaction.sum(axis=1), kind="stable")
    h_squared = _share(interaction, joint)
    return Interactions(meeting.T[order], h_squared[order], np.sqrt(interaction[order]), overall)


@dataclass(frozen=True)
class _Moments:
    """The weight of some rows, with each effect's mean and variance over them."""

    weight: float
    mean: Floats
    variance: Floats
    size: Floats  # to which rounding errors are relative

    def __add__(self, other: _Moments) -> _Moments:
        if not other.weight:
            return self
        step, weight = other.mean - self.mean, self.weight + other.weight
        own, others = self.weight / weight, other.weight / weight
        variance = own * self.variance + others * other.variance + own * others * step**2
        return _Moments(
            weight, self.mean + others * step, variance, np.maximum(self.size, other.size)
        )


_NO_ROWS = _Moments(0, *np.zeros((3, 1)))


class _EffectVariances:
    """Measures the effects of an ensemble, whose partial dependences are sums over its members.

    The effects are the prediction, each group's interaction with all the others, each pair's
    partial dependence, and each pair's interaction.
    """

    def __init__(self, solver: RawSolver, columns: Columns, runtime: Runtime) -> None:
        self._ensemble, self._columns, self._runtime = solver.ensemble, columns, runtime
        self._pairs = np.array(columns.pairs, np.int64)
        self._members = []
        for m, planner in enumerate(solver.planners):
            places, ordered = solver.ensemble.places_of(m), planner.ordered
            own = columns.for_forest(places, ordered.forest.n_features, {})
            self._members.append(ForestDependences(ordered.splits(), own))

    def over(self, table: Table, weights: Floats | None) -> Floats:
        """Returns the variances as (outputs, effects). This can be asked only once."""
        for rows, encoded in self._slabs(table):
            own = (1 / table.n_rows, None) if weights is None else (1, weights[rows])
            for member, member_rows in zip(self._members, encoded, strict=True):
                member.count(member_rows, *own)
            self._runtime.report(_COUNTING_SHARE * encoded[0].n_rows)

        total = _NO_ROWS
        for rows, encoded in self._slabs(table):
            total = sum(self._moments(encoded, None if weights is None else weights[rows]), total)
        # Otherwise an effect that is constant would give a share of one error in another.
        is_real = np.sqrt(total.variance) > _LOST_IN_ROUNDING * total.size
        return np.where(is_real, total.variance, 0)

    def _slabs(self, table: Table) -> Iterator[tuple[slice, list[EncodedRows]]]:
        ensemble = self._ensemble
        step = min(ensemble.slab_rows(table), 1 + _SLAB_CELLS // ensemble.n_used)
        for rows, slab in table.slabs(step):
            yield rows, list(ensemble.encode(slab))

    def _moments(self, encoded: list[EncodedRows], weights: Floats | None) -> Iterator[_Moments]:
        """Gives the moments of each batch. The batches do not depend on the number of threads."""
        step = max(_LEAST_BATCH_ROWS, _BATCH_CELLS // self._columns.count)
        step = min(step, *(member.most_rows for member in self._members))
        batches, n_threads = in_parts(encoded[0].n_rows, step), self._runtime.n_threads
        # Where there are fewer batches than threads, each batch shares out its trees.
        n_workers = min(n_threads, len(batches))
        measure = partial(self._of_batch, encoded, weights, n_threads // n_workers)
        return map_in_waves(measure, batches, n_workers)

    def _of_batch(
        self, encoded: list[EncodedRows], weights: Floats | None, n_threads: int, rows: range
    ) -> _Moments:
        n_outputs, n_groups, pairs = self._columns.n_outputs, self._columns.n_groups, self._pairs
        members = zip(self._members, encoded, strict=True)
        parts = (part for member, own in members for part in member.blocks(own, rows, n_threads))
        block = reduce(operator.iadd, parts)
        own = np.ones(len(rows)) if weights is None else weights[rows.start : rows.stop]
        weight, found = float(own.sum()), np.empty((n_outputs, 1 + n_groups + 2 * len(pairs), 3))
        cpu_module().find_effect_moments(block, own / (weight or 1), n_groups, pairs, found)
        self._runtime.report((1 - _COUNTING_SHARE) * len(rows))
        return _Moments(weight, *np.moveaxis(found, -1, 0))


def _share(part: Floats, whole: Floats) -> Floats:
    return np.divide(part, whole, out=np.zeros_like(part), where=whole > 0)
