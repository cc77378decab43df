"""A fold's model, and what each column does to its predictions for the rows left out of it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skshap_gpu._common import Floats, Indices
from skshap_gpu._engines._engine import Runtime
from skshap_gpu._explain._explainer import Explainer
from skshap_gpu._explain._origin import Origin
from skshap_gpu._explain._selection import Selection
from skshap_gpu._forest._links import LinkKind
from skshap_gpu._inputs._table import Table
from skshap_gpu._layout._columns import Columns
from skshap_gpu._models._ensemble import Ensemble, FittedModel, Units
from skshap_gpu._models._features import Features, describe_features
from skshap_gpu._models._output import OutputTransform
from skshap_gpu._models._refusals import check_selectable
from skshap_gpu._planning._request import Request
from skshap_gpu._training._losses import Rescaling, Slope, as_trained, find_slope

# Each of these links has a loss whose slope in the raw output is the target, times this factor,
# plus a term without the target. In order: squared error, Brier score, Poisson deviance, log loss.
_LOSS_FACTORS = {
    LinkKind.IDENTITY: 2,
    LinkKind.PROBABILITY: 2,
    LinkKind.LOG: 2,
    LinkKind.LOGISTIC: 1,
    LinkKind.SOFTMAX: 1,
}

# Longer test sets are cut into blocks, each of which is its own background.
_MOST_BLOCK_ROWS, _LEAST_BLOCK_ROWS = 4096, 64
_BLOCK_CELLS = 2**22
_N_QUANTILES = 64  # of a block's predictions, which stand for all of them in a model's own loss


@dataclass(frozen=True)
class Block:
    """Some held-out rows. The arrays broadcast to (rows, columns, outputs)."""

    rows: Indices
    values: Floats  # scaled so that their covariance with the targets is a fall in loss
    targets: Floats
    residuals: Floats  # of the prediction without each column's value
    fall: float | None = None  # in the summed loss, if the covariances give it only to first order


@dataclass(frozen=True)
class FoldModel:
    """One fold's trees, without the library's object or the rows that it was trained on."""

    ensemble: Ensemble
    features: Features
    sources: Indices  # each feature's input column
    classes: Any
    rescaled: Rescaling  # takes a target to the units that the trees were trained in
    slope: Slope | None  # of the loss, unless that is the usual one for the link

    @classmethod
    def of(cls, model: FittedModel, table: Table, like: FoldModel | None) -> FoldModel:
        """``like`` is an earlier fold's model, whose trials of the steps need not be repeated."""
        _check_has_loss(model)
        features = describe_features(model.ensemble, table, None if like is None else like.features)
        if features.sources is None:
            raise ValueError(
                "ShapSelector cannot follow this pipeline back to X's columns: "
                f"{features.why_no_sources}. Put that step before the selector."
            )
        units: Units = "response" if model.classes is None else "probability"
        Origin.of(model, units)
        ensemble, rescaled = as_trained(model)
        if like is None:
            ensemble.try_steps(table)
        else:
            ensemble.skip_trials_passed_by(like.ensemble)
        return cls(ensemble, features, features.sources, model.classes, rescaled, find_slope(model))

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
        columns = Columns(sums[self.sources], int(sums.max()) + 1, self.ensemble.n_outputs)
        most_rows = _BLOCK_CELLS // (columns.count * len(self.ensemble.terms))
        n_blocks = -(-len(rows) // np.clip(most_rows, _LEAST_BLOCK_ROWS, _MOST_BLOCK_ROWS))
        # The rows may be sorted, or alternate, and every block should be like the whole.
        shuffled = np.random.default_rng(0).permutation(rows)
        for some in map(np.sort, np.array_split(shuffled, n_blocks)):
            raw, values = zip(
                *self._by_term(table.take(some), weights[some], columns, runtime), strict=True
            )
            targets = self._by_output(target[some])[:, None]
            if self.slope is not None:
                yield self._in_own_loss(self.slope, some, weights[some], targets, raw, values)
                continue
            residuals = targets - self._predictions_without(raw, values)
            yield Block(some, self._in_units_of_loss(raw, values), targets, residuals)

    def _in_own_loss(
        self,
        slope: Slope,
        rows: Indices,
        weights: Floats,
        targets: Floats,
        raw: Sequence[Floats],
        values: Sequence[Floats],
    ) -> Block:
        """In the target's place comes the loss's slope, averaged over the block's predictions.

        That depends on a row through its target alone, so noise still has no covariance with it.
        """
        is_log = self.ensemble.link.kind is LinkKind.LOG

        def descent(y: Floats, at: Floats) -> Floats:
            """Returns how fast the loss falls, for a rise in the raw output."""
            return -slope(*np.broadcast_arrays(y, at)) * (at if is_log else 1)

        predictions = OutputTransform.of(self.ensemble).points(raw).prediction[:, 0]
        order = np.argsort(predictions)
        shares = np.empty(len(rows))
        shares[order] = (np.cumsum(weights[order]) - weights[order] / 2) / weights.sum()
        middles = (np.arange(_N_QUANTILES) + 0.5) / _N_QUANTILES
        grid = np.interp(middles, shares[order], predictions[order])
        descents = descent(targets[:, 0], grid)

        # Each row's loss at each quantile, up to a constant, is the integral of the slope.
        steps = np.diff(np.log(grid) if is_log else grid)
        losses = -np.cumsum(steps * (descents[:, 1:] + descents[:, :-1]) / 2, axis=1)
        losses = np.pad(losses, ((0, 0), (1, 0)))
        # A share rounds to 1 if the rows with the highest predictions have next to no weight.
        quantiles = np.minimum(shares * _N_QUANTILES, _N_QUANTILES - 1).astype(np.int64)
        at_prediction = losses[np.arange(len(rows)), quantiles]
        fall = float(weights @ (losses.mean(axis=1) - at_prediction))

        # Not every loss is defined outside the range of the predictions.
        without = self._predictions_without(raw, values).clip(*predictions[order[[0, -1]]])
        parts = values[0] if is_log else self._in_units_of_prediction(raw, values)
        return Block(
            rows, parts, descents.mean(axis=1)[:, None, None], descent(targets, without), fall
        )

    def _by_term(
        self, block: Table, weights: Floats, columns: Columns, runtime: Runtime
    ) -> Iterator[tuple[Floats, Floats]]:
        """Yields each term's raw outputs, and their values as (rows, columns, outputs).

        Values that are rescaled through a link would not do, since noise earns a share of those.
        """
        whole = self.ensemble
        selection, outputs = Selection.of_groups(columns, self.features), range(whole.n_outputs)
        for term in whole.terms:
            ensemble = whole.of_terms([term])[0]
            ensemble.skip_trials_passed_by(whole)
            background = ensemble.used_values(block)
            request = Request(np.array(outputs), background, weights=weights / weights.sum())
            explainer = Explainer(ensemble, request, selection)
            values = np.asarray(explainer.dense(block, runtime), np.float64)
            values = values.reshape(block.n_rows, len(outputs), -1).swapaxes(1, 2)
            raw = values.sum(axis=1) + explainer.expected_value(runtime)
            yield raw[:, term.outputs], values[..., term.outputs]

    def _predictions_without(self, raw: Sequence[Floats], values: Sequence[Floats]) -> Floats:
        """Returns the predictions with each column's value taken out in turn."""
        transform = OutputTransform.of(self.ensemble)
        moved = [
            (outputs[:, None] - parts).reshape(-1, outputs.shape[1])
            for outputs, parts in zip(raw, values, strict=True)
        ]
        without = transform.points(moved).prediction.reshape(*values[0].shape[:2], -1)
        # That can leave the range of a target's transformation, where the prediction itself is in.
        return np.where(np.isfinite(without), without, transform.points(raw).prediction[:, None])

    def _in_units_of_loss(self, raw: Sequence[Floats], values: Sequence[Floats]) -> Floats:
        """A link with no loss of its own gets the squared error."""
        link = self.ensemble.link
        if link.kind in _LOSS_FACTORS:
            return _LOSS_FACTORS[link.kind] * link.slope * values[0]
        return _LOSS_FACTORS[LinkKind.IDENTITY] * self._in_units_of_prediction(raw, values)

    def _in_units_of_prediction(self, raw: Sequence[Floats], values: Sequence[Floats]) -> Floats:
        """Each term's link is replaced by the straight line that fits it best."""
        ensemble = self.ensemble
        routes = OutputTransform.of(ensemble).points(raw).by_route
        total = np.zeros((*values[0].shape[:2], ensemble.n_outputs))
        for term, route, parts in zip(ensemble.terms, routes, values, strict=True):
            before, after = (at - at.mean(axis=0) for at in (route[0], route[-1]))
            spread = (before**2).sum(axis=0)
            slopes = (before * after).sum(axis=0) / np.where(spread > 0, spread, 1)
            total[..., term.outputs] += slopes * parts
        return total

    def _by_output(self, target: NDArray[Any]) -> Floats:
        """Returns what each output predicts. A binary model's only output is its second class."""
        if self.classes is None:
            return self.rescaled(target.astype(np.float64))[:, None]
        return (target[:, None] == self.classes[-self.ensemble.n_outputs :]).astype(np.float64)


def _check_has_loss(model: FittedModel) -> None:
    ensemble = model.ensemble
    if model.has_offset:
        raise ValueError(
            "ShapSelector cannot follow the loss of a model with an offset. For an exposure, pass "
            "y / exposure as the target and the exposure as sample_weight."
        )
    check_selectable(ensemble)
    has_loss = ensemble.n_outputs == 1 if model.classes is None else ensemble.gives_probabilities
    if not (ensemble.knows_links and has_loss):
        raise ValueError(
            "ShapSelector needs a regressor with one output or a classifier that gives "
            f'probabilities, but this model has the link "{ensemble.link.name}" and '
            f"{ensemble.n_outputs} output(s). Use another objective, or the default model."
        )
