"""Values that no row's own label has shaped: each from the model of the fold that left it out."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse

from skshap_gpu._engines._engine import RunOptions
from skshap_gpu._explain._explainer import Explainer
from skshap_gpu._explain._selection import group_features
from skshap_gpu._forest import Indices
from skshap_gpu._layout._columns import Columns
from skshap_gpu._models._ensemble import Ensemble
from skshap_gpu._models._features import Features, describe_features
from skshap_gpu._results._dense import Dense
from skshap_gpu._sklearn._answers import Call
from skshap_gpu._sklearn._fit import Fitted, Training, make_explainer, obtain_model
from skshap_gpu._sklearn._parameters import Settings
from skshap_gpu._sklearn._training._folds import make_folds
from skshap_gpu._sklearn._training._train import TrainingSet


@dataclass(frozen=True)
class OutOfFold:
    settings: Settings
    training: Training
    split_params: dict[str, Any]
    whole: Fitted  # on all the rows; its columns are those of the result
    classes: Any

    def values(self, options: RunOptions, is_sparse: bool) -> Any:
        if is_sparse:
            rows, parts = zip(
                *((r, call.sparse(c)) for r, call, c in self._folds(options)), strict=True
            )
            return sparse.vstack(parts, "csr")[np.argsort(np.concatenate(rows))]
        values = Dense(self.training.rows.table, self.whole.selection.columns.count).values
        for held_out, call, columns in self._folds(options):
            values[held_out] = call.dense(columns)
        return values

    def _folds(self, options: RunOptions) -> Iterator[tuple[Indices, Call, Columns]]:
        settings, table, target = self.settings, self.training.rows.table, self.training.rows.target
        stratify = self.classes is not None and target is not None and target.ndim == 1
        for training, rows in make_folds(
            settings.cv, self.training.rows, self.split_params, stratify, settings.seed
        ):
            if stratify:
                self._check_classes(training)
            explainer, columns = self._fit_fold(training)
            yield rows, Call(explainer, table.take(rows), options), columns

    def _check_classes(self, training: TrainingSet) -> None:
        assert training.target is not None
        if len(absent := np.setdiff1d(self.classes, training.target)):
            raise ValueError(
                f"A fold's training rows lack the class {absent.tolist()[0]!r}. Use a stratified "
                "splitter, or merge or drop the rarest classes."
            )

    def _check_outputs(self, fold: Ensemble) -> None:
        whole = self.whole.explainer.ensemble
        if (fold.n_outputs, fold.link) != (whole.n_outputs, whole.link):
            raise ValueError(
                f"A fold's model has {fold.n_outputs} output(s) with the link {fold.link.name!r}, "
                f"but the model of all rows has {whole.n_outputs} with {whole.link.name!r}, so "
                "their values cannot share columns. Give every fold rows of every class, and "
                "search only among models with the same units."
            )

    def _fit_fold(self, training: TrainingSet) -> tuple[Explainer, Columns]:
        selection, outputs = self.whole.selection, self.whole.explainer.request.outputs
        trained = obtain_model(self.settings, training.table, replace(self.training, rows=training))
        self._check_outputs(ensemble := trained.ensemble)
        explainer = make_explainer(self.settings, training.table, trained, outputs)
        features = describe_features(ensemble, training.table, selection.features.input_names)
        if isinstance(self.settings.feature_groups, str):
            group_of = group_features("input", features)[0]
        else:
            group_of = _match_groups(features, selection.features, selection.columns.group_of)
        return explainer, replace(selection.columns, group_of=group_of)


def _match_groups(fold: Features, whole: Features, group_of: Indices) -> Indices:
    """The group of each of a fold's features. Its encoders may have met other levels."""
    if fold.names == whole.names:
        return group_of
    by_name = dict(zip(whole.names, group_of.tolist(), strict=True))
    by_source: dict[int, set[int]] = {}
    for source, group in zip(
        () if whole.sources is None else whole.sources, group_of, strict=False
    ):
        by_source.setdefault(source, set()).add(group)
    groups = []
    for feature, name in enumerate(fold.names):
        shared = set() if fold.sources is None else by_source.get(fold.sources[feature], set())
        if len(shared) != 1 and (name not in by_name or fold.sources is None):
            raise ValueError(
                f"A fold's pipeline makes the feature {name!r}, which matches no column of the "
                'model trained on all rows. Use feature_groups="input", or fix the features that '
                "the steps make, such as an encoder's categories."
            )
        groups.append(min(shared) if len(shared) == 1 else by_name[name])
    return np.array(groups)
