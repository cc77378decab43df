"""A fold's model, and what each column does to its predictions for the rows left out of it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skshap_gpu._common import Floats, Indices
from skshap_gpu._explain._explainer import Explainer, Runtime, make_solver
from skshap_gpu._explain._importances import Importances
from skshap_gpu._explain._request import make_request
from skshap_gpu._explain._selection import Selection
from skshap_gpu._forest._links import Stages, trace
from skshap_gpu._inputs._table import Table
from skshap_gpu._layout._columns import Columns
from skshap_gpu._models._ensemble import Ensemble, FittedModel, Units
from skshap_gpu._models._features import Features, describe_features

# Each of these links has a loss whose slope in the raw output is the target, times this factor,
# plus a term without the target. In order: squared error, Brier score, Poisson deviance, log loss.
_LOSS_FACTORS = {"identity": 2, "probability": 2, "log": 2, "logistic": 1, "softmax": 1}

# Longer test sets are cut into blocks, each of which is its own background.
_MOST_BLOCK_ROWS, _LEAST_BLOCK_ROWS = 4096, 64
_BLOCK_CELLS = 2**22


@dataclass(frozen=True)
class Block:
    """Some held-out rows. The arrays broadcast to (rows, outputs, columns)."""

    rows: Indices
    values: Floats  # scaled so that their covariance with the targets is a fall in loss
    targets: Floats
    residuals: Floats  # of the prediction without each column's value


@dataclass(frozen=True)
class FoldModel:
    """It keeps the trees, and lets go of the user's object and the rows that it was trained on."""

    ensemble: Ensemble
    features: Features
    sources: Indices  # each feature's input column
    classes: Any
    units: Units

    @classmethod
    def of(cls, model: FittedModel, table: Table) -> FoldModel:
        ensemble = model.ensemble
        _check_has_loss(model)
        features = describe_features(ensemble, table)
        if features.sources is None:
            raise ValueError(
                "ShapSelector cannot follow this pipeline back to X's columns: "
                f"{features.why_no_sources}. Put that step before the selector."
            )
        units: Units = "raw"
        if ensemble.why_no_raw_output or ensemble.link.name not in _LOSS_FACTORS:
            units = "response" if model.classes is None else "probability"
        if units not in model.verified:
            model.verify(units)
        return cls(ensemble, features, features.sources, model.classes, units)

    @property
    def used_columns(self) -> Indices:
        return self.sources[self.ensemble.credited]

    def blocks(
        self,
        table: Table,
        target: NDArray[Any],
        weights: Floats,
        rows: Indices,
        sums: Indices,
        runtime: Runtime,
    ) -> Iterator[Block]:
        """Explains the table's ``rows``. ``sums`` has the column to which each input column's
        values are added."""
        ensemble, n_outputs = self.ensemble, self.ensemble.n_outputs
        columns = Columns(sums[self.sources], int(sums.max()) + 1, n_outputs)
        selection = Selection(columns, self.features, [], None)
        stages, factor = self._loss()
        most_rows = np.clip(_BLOCK_CELLS // columns.count, _LEAST_BLOCK_ROWS, _MOST_BLOCK_ROWS)
        # The rows may be sorted, or alternate, and every block should be like the whole.
        shuffled = np.random.default_rng(0).permutation(rows)
        for some in map(np.sort, np.array_split(shuffled, -(-len(rows) // most_rows))):
            block = table.take(some)
            request = make_request(ensemble, np.arange(n_outputs), block, "shapley", self.units)
            request = replace(request, weights=weights[some] / weights[some].sum())
            explainer = Explainer(make_solver(ensemble, request), selection, Importances())
            values = np.asarray(explainer.dense(block, runtime), np.float64)
            values = values.reshape(len(some), n_outputs, -1)
            outputs = values.sum(axis=2) + explainer.expected_value(runtime.n_threads)
            without = trace(stages, outputs[:, None] - values.swapaxes(1, 2))[-1].swapaxes(1, 2)
            targets = self._by_output(target[some])[..., None]
            yield Block(some, factor * values, targets, targets - without)

    def _loss(self) -> tuple[Stages, float]:
        """Returns the way from the values' units to the target's, and the factor of their loss."""
        if self.units != "raw":
            return (), _LOSS_FACTORS["identity"]
        link = self.ensemble.link
        assert link.stages is not None
        return link.stages, link.slope * _LOSS_FACTORS[link.name]

    def _by_output(self, target: NDArray[Any]) -> Floats:
        """Returns what each output predicts. A binary model's only output is its second class."""
        if self.classes is None:
            return target.astype(np.float64)[:, None]
        return (target[:, None] == self.classes[-self.ensemble.n_outputs :]).astype(np.float64)


def _check_has_loss(model: FittedModel) -> None:
    ensemble = model.ensemble
    if model.has_offset:
        raise ValueError(
            "ShapSelector cannot follow the loss of a model with an offset. For an exposure, pass "
            "y / exposure as the target and the exposure as sample_weight."
        )
    if any(member.has_combinations for member in ensemble.members):
        raise ValueError(
            "ShapSelector needs each split to test one column, but this CatBoost model splits on "
            "statistics of combinations of columns. Set max_ctr_complexity=1."
        )
    is_followed = all(term.link.stages is not None for term in ensemble.terms)
    is_regressor = model.classes is None and ensemble.n_outputs == 1
    if not is_followed or not (
        is_regressor or (model.classes is not None and ensemble.gives_probabilities)
    ):
        raise ValueError(
            "ShapSelector needs a regressor with one output or a classifier that gives "
            f'probabilities, but this model has the link "{ensemble.link.name}" and '
            f"{ensemble.n_outputs} output(s). Use another objective, or the default model."
        )
