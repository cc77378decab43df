"""Measures how much a model's prediction for a row owes to that row's own label.

Optimism is the share of the target's variance that a model explains on rows that it was trained on,
less the share that a model trained without those rows explains. Each prediction first gets its best
straight line, as it would from a linear model. So a model that learns its labels by heart, but with
small steps or a bias, does not pass for a modest one. benchmarks/pipeline.py checks the limits.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skshap_gpu._common import Floats, Indices

# Optimism is harmless below this share of the variance that is left unexplained, plus a floor for
# targets that are predicted perfectly.
_HARMLESS_SHARE, _FLOOR = 0.05, 0.0003
_TAIL = 0.01  # of a numeric target at each end


@dataclass(frozen=True)
class Optimism:
    """The figures are by output, and are shares of its target's variance."""

    size: Floats
    uncertainty: Floats  # by which the size on all the rows could be larger than on these
    unexplained: Floats  # by the model that has not seen the rows

    def is_harmless(self, is_sample: bool) -> bool:
        """A sample of the rows has to show that beyond doubt. NaN shows nothing."""
        size = self.size + self.uncertainty * is_sample
        return bool((size <= _HARMLESS_SHARE * self.unexplained + _FLOOR).all())


@dataclass(frozen=True)
class Targets:
    """What each output of a model should predict for each training row."""

    values: Floats  # as (rows, outputs)
    weights: Floats
    # Outliers could hide a leak among the other rows, and clipping them could hide a leak among
    # themselves. So a numeric target is measured both within these bounds and whole.
    bounds: tuple[Floats, Floats] | None = None

    @classmethod
    def of(cls, target: NDArray[Any], classes: Any, n_outputs: int, weights: Any) -> Targets | None:
        """Returns None if the outputs cannot be matched with the target."""
        n_rows = len(target)
        is_by_row = np.shape(weights) == (n_rows,)
        weights = np.asarray(weights, np.float64) if is_by_row else np.ones(n_rows)
        if classes is not None and target.ndim == 1:
            # A binary model's only output is its second class.
            return cls((target[:, None] == classes[-n_outputs:]) * 1.0, weights)
        if target.dtype.kind not in "biuf" or target.size != n_rows * n_outputs:
            return None
        values = target.reshape(n_rows, -1).astype(np.float64)
        low, high = np.quantile(values, [_TAIL, 1 - _TAIL], axis=0)
        return cls(values, weights, (low, high))

    def optimism(self, rows: Indices, seen: Floats, unseen: Floats) -> Optimism:
        """``seen`` and ``unseen`` are the two models' predictions for these ``rows``."""
        with np.errstate(all="ignore"):  # a constant target gives NaN
            weights = self.weights[rows] / self.weights[rows].sum()
            target = _centred(self._views(self.values[rows]), weights)
            target /= np.sqrt(weights @ target**2)
            with_label, without = (
                _squared_errors(target, _centred(self._views(found), weights), weights)
                for found in (seen, unseen)
            )
            gains = without - with_label
            size = weights @ gains
            error = np.sqrt(weights**2 @ (gains - size) ** 2)
            # Rows that the model gets wrong may be too rare for the sample to hold any.
            unseen_rows = (weights**2).sum() * (target**2).max(axis=0).clip(max=4)
            return Optimism(size, 2 * error + unseen_rows, weights @ without)

    def _views(self, values: Floats) -> Floats:
        return values if self.bounds is None else np.hstack([values, values.clip(*self.bounds)])


def _centred(values: Floats, weights: Floats) -> Floats:
    return values - weights @ values


def _squared_errors(target: Floats, prediction: Floats, weights: Floats) -> Floats:
    """Returns the errors of the best rising line. Both arrays have a mean of zero."""
    spread = weights @ prediction**2
    slope = np.maximum(weights @ (prediction * target), 0) / np.where(spread == 0, 1, spread)
    return (target - slope * prediction) ** 2
