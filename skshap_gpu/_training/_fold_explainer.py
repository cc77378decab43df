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
from skshap_gpu._models._features import Features, default_names, describe_features
from skshap_gpu._models._read import given_offset


@dataclass(frozen=True)
class FoldExplainer:
    """A fold's explainer. It has a spare group for any features that the whole model lacks."""

    explainer: Explainer
    wanted: Indices | None  # the columns other than the spare group's, if there is one

    def values(self, table: Table, runtime: Runtime, is_sparse: bool) -> Any:
        values = (self.explainer.sparse if is_sparse else self.explainer.dense)(table, runtime)
        return values if self.wanted is None else values[:, self.wanted]


def explain_fold(
    model: FittedModel, table: Table, settings: Settings, whole: Explainer, may_drop: bool = False
) -> FoldExplainer:
    """``table`` has the fold's training rows. A feature that has no column in ``whole``, such as a
    word that only this fold's vectorizer keeps, is an error unless ``may_drop``."""
    selection, columns, wanted = whole.selection, whole.selection.columns, None
    model = given_offset(model) if settings.with_offset else model
    _check_outputs(model.ensemble, whole.ensemble)
    model.ensemble.skip_trials_passed_by(whole.ensemble)
    features = describe_features(model.ensemble, table, selection.features)
    if isinstance(settings.feature_groups, str):
        group_of = group_features("input", features)[0]
    else:
        group_of = _match_groups(features, selection.features, columns, may_drop)
    if (group_of == columns.n_groups).any():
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


def _match_groups(fold: Features, whole: Features, columns: Columns, may_drop: bool) -> Indices:
    """Returns the group of each of a fold's features. Its encoders may have met other levels."""
    if fold.names == whole.names:
        return columns.group_of
    by_name = dict(zip(whole.names, columns.group_of.tolist(), strict=True))
    by_source: dict[int, set[int]] = {}
    for source, group in zip(
        () if whole.sources is None else whole.sources, columns.group_of, strict=False
    ):
        by_source.setdefault(source, set()).add(group)
    # Features that are merely numbered cannot be matched once their number differs.
    is_numbered = fold.names == default_names(len(fold.names))
    has_names = not is_numbered and (fold.sources is not None or may_drop)
    groups = []
    for feature, name in enumerate(fold.names):
        shared = set() if fold.sources is None else by_source.get(fold.sources[feature], set())
        if len(shared) != 1 and not (has_names and (may_drop or name in by_name)):
            raise ValueError(
                f"A fold's pipeline makes the feature {name!r}, which matches no column of the "
                'model trained on all rows. Use feature_groups="input", or fix the features that '
                "the steps make, such as an encoder's categories."
            )
        groups.append(min(shared) if len(shared) == 1 else by_name.get(name, columns.n_groups))
    return np.array(groups)


def _with_spare_group(columns: Columns) -> tuple[Columns, Indices]:
    """Returns the columns with one more group, and the places of the original columns in those."""
    n_groups, pairs = columns.n_groups, columns.pairs
    if pairs == "all":
        pairs = tuple(itertools.combinations(range(n_groups), 2))
    wider = replace(columns, n_groups=n_groups + 1, pairs=pairs)
    return wider, np.flatnonzero(np.arange(wider.count) % wider.block_width != n_groups)
