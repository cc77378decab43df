"""Friedman and Popescu's H: the share of a joint effect's variance that is interaction.

H needs partial dependences at each row's values, with all the rows as the background. Those partial
dependences are semivalues, so the usual solver gives them. If no other feature is known, a
feature's value is its centred partial dependence, and a pair's value is the pair's interaction. If
all other features are known, a feature's value is the prediction minus the partial dependence on
those others.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from skshap_gpu._common import Floats, Indices
from skshap_gpu._engines._devices import start
from skshap_gpu._engines._engine import Runtime
from skshap_gpu._explain._effects import Effects
from skshap_gpu._explain._importances import meeting_columns
from skshap_gpu._explain._solver import RawSolver
from skshap_gpu._models._output import OutputTransform
from skshap_gpu._models._refusals import check_pairs, check_sum_of_trees
from skshap_gpu._planning._request import Request

_SLAB_CELLS = 2**21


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
    background, weights = ensemble.used_values(table), effects.weights
    request = Request(effects.outputs, background, weights=weights, players=sources)
    # Every row is explained. These summaries keep few patterns, so their size goes by the model's,
    # while the descent's time would grow with the square of the rows.
    tuning = replace(effects.explainer.tuning, least_rows=table.n_rows, summary_bytes=np.inf)
    alone, last = (
        RawSolver(ensemble, replace(request, presence=known), tuning) for known in (0.0, 1.0)
    )
    meeting, groups, columns = meeting_columns(alone, sources, among)
    n_outputs, n_groups, singles = len(effects.outputs), len(groups), replace(columns, pairs=())
    overall = np.zeros((table.n_columns, n_outputs))
    if not n_groups:
        return Interactions(meeting.T, overall[:0], overall[:0], overall)
    first, second = groups.searchsorted(meeting)
    # A feature's own column has given half of each of its pairs away.
    cells = np.append(first, second), np.tile(np.arange(len(first)), 2)
    halves = sparse.csr_array((np.full(2 * len(first), 0.5), cells), (n_groups, len(first)))

    runtime, raw = start(runtime.shared_among(2)), OutputTransform.raw(ensemble)
    interaction, joint, rest, whole = (_Variance() for _ in range(4))
    for rows, slab in table.slabs(min(ensemble.slab_rows(table), 1 + _SLAB_CELLS // columns.count)):
        shares = np.full(slab.n_rows, 1 / table.n_rows) if weights is None else weights[rows]
        found, when_last = (np.empty((slab.n_rows, each.count)) for each in (columns, singles))
        alone.fill(found, slab, columns, alone.pace(columns, runtime)[1])
        last.fill(when_last, slab, singles, last.pace(singles, runtime)[1])
        found = found.reshape(-1, columns.block_width)
        of_pairs = found[:, n_groups:]
        of_one = found[:, :n_groups] + of_pairs @ halves.T
        interaction.add(of_pairs, shares)
        joint.add(of_one[:, first] + of_one[:, second] + of_pairs, shares)
        rest.add(when_last.reshape(of_one.shape) - of_one, shares)
        predicted = effects.predictor.predict(slab, raw, replace(runtime, advance=None))
        whole.add(predicted[:, effects.outputs], shares)

    overall[groups] = _share(rest.of(n_outputs), whole.of(n_outputs))
    variances = interaction.of(n_outputs)
    order = np.argsort(-variances.sum(axis=1), kind="stable")
    h_squared = _share(variances, joint.of(n_outputs))
    return Interactions(meeting.T[order], h_squared[order], np.sqrt(variances[order]), overall)


class _Variance:
    """Adds up each column's variance, from slabs of rows whose weights sum to 1 in all."""

    def __init__(self) -> None:
        self._first: Floats | None = None
        self._mean = self._square = np.zeros(1)

    def add(self, values: Floats, weights: Floats) -> None:
        values = values.reshape(len(weights), -1)
        self._first = values[0].copy() if self._first is None else self._first
        values = values - self._first  # which keeps a large mean from costing digits
        self._mean, self._square = self._mean + weights @ values, self._square + weights @ values**2

    def of(self, n_outputs: int) -> Floats:
        """Returns the variances as (columns of a block, outputs)."""
        return (self._square - self._mean**2).clip(0).reshape(n_outputs, -1).T


def _share(part: Floats, whole: Floats) -> Floats:
    return np.divide(part, whole, out=np.zeros_like(part), where=whole > 0)
