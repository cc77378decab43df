"""How much each input column, or each pair of features, matters on a sample of the rows.

The sample runs on the CPU, so that the answers are the same on every machine, and is cut short
where it would take more than a second or two.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skshap_gpu._common import Floats, Indices
from skshap_gpu._engines._engine import on_the_cpu
from skshap_gpu._explain._results import Summary
from skshap_gpu._explain._solver import Solver
from skshap_gpu._inputs._arrays import UsedValuesTable
from skshap_gpu._inputs._table import Table
from skshap_gpu._layout._columns import Columns, Pairs
from skshap_gpu._models._ensemble import Ensemble
from skshap_gpu._models._features import Features

_SAMPLE_ROWS = 2048
_SAMPLE_CELLS = 2**22
_SAMPLE_WORK = 2e9  # row-splits


def draw_sample(ensemble: Ensemble, table: Table) -> NDArray[Any]:
    """Returns the used features of some rows, in random order. Every call draws the same rows."""
    size = min(table.n_rows, _SAMPLE_ROWS, max(64, _SAMPLE_CELLS // max(1, ensemble.n_used)))
    rows = np.random.default_rng(0).choice(table.n_rows, size, False)
    # A pipeline's steps get the rows in the table's order, on which some steps rely.
    in_order = np.sort(rows)
    return ensemble.used_values(table.take(in_order))[in_order.searchsorted(rows)]


@dataclass(eq=False)
class Importances:
    """Holds the mean absolute value of each input column, or the sample to work it out from.

    The means are worked out when first wanted, and the sample is then released.
    """

    sample: NDArray[Any] | None = None
    known: Floats | None = None

    def get(self, solver: Solver, features: Features) -> Floats | None:
        """Returns None if there was no sample, or if the features cannot be traced to inputs."""
        sample, sources = self.sample, features.sources
        if sample is not None and sources is not None:
            ensemble, importances = solver.ensemble, np.zeros(len(features.input_names))
            team_of = _teams(sources, solver.request.players)
            teams, group_of = _credited_groups(ensemble, team_of)
            if len(teams):
                columns = Columns(group_of, len(teams), len(solver.request.outputs))
                inputs, firsts = np.unique(sources[ensemble.credited], return_index=True)
                team = group_of[ensemble.credited[firsts]]
                sizes = _mean_sizes(solver, sample, columns)
                importances[inputs] = (sizes / np.bincount(team))[team]
            self.known = importances
        self.sample = None
        return self.known


def strongest_pairs(solver: Solver, columns: Columns, sample: NDArray[Any], count: int) -> Pairs:
    """Returns the strongest pairs of the groups in ``columns``, strongest first.

    Pass a temporary solver, because the solver keeps its layout of all the candidate pairs.
    """
    meeting, groups, lean = meeting_columns(solver, columns.group_of)
    chosen: list[tuple[int, int]] = []
    if meeting.size:
        sizes = _mean_sizes(solver, sample, lean)[len(groups) :]
        chosen = [(a, b) for a, b in meeting.T[np.argsort(-sizes, kind="stable")[:count]].tolist()]
    # Pairs that never meet are all zero, but they keep the number of columns predictable.
    taken = set(chosen)
    others = (p for p in itertools.combinations(range(columns.n_groups), 2) if p not in taken)
    return (*chosen, *itertools.islice(others, count - len(chosen)))


def meeting_columns(
    solver: Solver, group_of: Indices, among: Indices | None = None
) -> tuple[Indices, Indices, Columns]:
    """Returns the pairs of groups that share a path, the used groups, and the columns for both.

    The pairs have the shape (2, pairs). With ``among``, only pairs of those groups are included.
    """
    meeting = group_of[solver.meeting_pairs()]
    is_wanted = (meeting[0] != meeting[1]) & (among is None or np.isin(meeting, among).all(axis=0))
    meeting = np.unique(np.sort(meeting[:, is_wanted], axis=0), axis=1)
    groups, places = _credited_groups(solver.ensemble, group_of)
    pairs = tuple((a, b) for a, b in groups.searchsorted(meeting).T.tolist())
    return meeting, groups, Columns(places, len(groups), len(solver.request.outputs), pairs)


def _teams(sources: Indices, players: Indices | None) -> Indices:
    """Returns each feature's team. Inputs that share a player form a team, and split its value."""
    if players is None:
        return sources
    from scipy.sparse import coo_array, csgraph  # which is slow to import

    meets = coo_array((np.ones(len(sources)), (sources, players))).tocsr()
    return csgraph.connected_components(meets @ meets.T, directed=False)[1][sources]


def _credited_groups(ensemble: Ensemble, group_of: Indices) -> tuple[Indices, Indices]:
    """Returns the groups that the trees use, and the place of each feature's group among them."""
    places, used = np.zeros(len(group_of), np.int64), ensemble.credited
    groups, places[used] = np.unique(group_of[used], return_inverse=True)
    return groups, places


def _mean_sizes(solver: Solver, sample: NDArray[Any], columns: Columns) -> Floats:
    """Returns each column's mean absolute value, averaged over the outputs."""
    solver = solver.roughly(columns)
    sample = sample[: max(32, int(_SAMPLE_WORK / solver.work(columns)))]
    table = UsedValuesTable(sample, np)
    summary = Summary(table, columns.count)
    solver.explain(table, columns, summary, on_the_cpu())
    return summary.moments()[1].reshape(columns.n_outputs, -1).mean(axis=0)
