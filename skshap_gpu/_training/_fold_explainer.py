"""Explains a fold's model in the columns of the model that was trained on all the rows."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from skshap_gpu._common import Indices
from skshap_gpu._engines._engine import Runtime
from skshap_gpu._explain._explainer import Explainer
from skshap_gpu._explain._origin import Origin
from skshap_gpu._explain._prepare import Settings, prepare_request
from skshap_gpu._explain._selection import group_features
from skshap_gpu._inputs._table import Table
from skshap_gpu._layout._columns import Columns
from skshap_gpu._models._ensemble import Ensemble, FittedModel
from skshap_gpu._models._features import describe_features
from skshap_gpu._models._read import given_offset
from skshap_gpu._training._matching import UNMATCHED, match_groups


@dataclass(frozen=True)
class FoldExplainer:
    """A fold's explainer. It has a spare group for any features that the whole model lacks."""

    explainer: Explainer
    wanted: Indices | None  # the columns other than the spare group's, if there is one

    def values(self, table: Table, runtime: Runtime, is_sparse: bool) -> Any:
        values = (self.explainer.sparse if is_sparse else self.explainer.dense)(table, runtime)
        return values if self.wanted is None else values[:, self.wanted]


def explain_fold(
    model: FittedModel, table: Table, settings: Settings, whole: Explainer
) -> FoldExplainer:
    """``table`` has the fold's training rows. A feature that has no column in ``whole``, such as a
    column that only this fold's selector keeps, is left out."""
    selection, columns, wanted = whole.selection, whole.selection.columns, None
    model = given_offset(model) if settings.with_offset else model
    _check_outputs(model.ensemble, whole.ensemble)
    model.ensemble.skip_trials_passed_by(whole.ensemble)
    features = describe_features(model.ensemble, table, selection.features)
    if isinstance(settings.feature_groups, str):
        group_of = group_features("input", features)[0]
    else:
        group_of = match_groups(
            model.ensemble, features, whole.ensemble, selection.features, columns.group_of, table
        )
    if (group_of == UNMATCHED).any():
        group_of = np.where(group_of == UNMATCHED, columns.n_groups, group_of)
        columns, wanted = _with_spare_group(columns)
    request = prepare_request(model, table, settings, whole.request.outputs, group_of)
    selection = replace(selection, columns=replace(columns, group_of=group_of), features=features)
    origin = Origin.of(model, settings.model_output)
    return FoldExplainer(Explainer(model.ensemble, request, selection, origin), wanted)


def _check_outputs(fold: Ensemble, whole: Ensemble) -> None:
    if (fold.n_outputs, fold.link) != (whole.n_outputs, whole.link):
        raise ValueError(
            f"A fold's model has {fold.n_outputs} output(s) with the link {fold.link.name!r}, "
            f"but the model of all rows has {whole.n_outputs} with {whole.link.name!r}, so "
            "their values cannot share columns. Give every fold rows of every class, and "
            "search only among models with the same units."
        )


def _with_spare_group(columns: Columns) -> tuple[Columns, Indices]:
    """Returns the columns with one more group, and the places of the original columns in those."""
    n_groups, pairs = columns.n_groups, columns.pairs
    if pairs == "all":
        pairs = tuple(itertools.combinations(range(n_groups), 2))
    wider = replace(columns, n_groups=n_groups + 1, pairs=pairs)
    return wider, np.flatnonzero(np.arange(wider.count) % wider.block_width != n_groups)
