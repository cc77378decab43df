"""A background, and the weights of coalitions, as every method that has one takes them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skshap_gpu._common import Floats, round_up
from skshap_gpu._layout._program import Presence
from skshap_gpu._layout._splits import Encoding
from skshap_gpu._machine._native import constant, cpu_module

TILE_ROWS = constant("kBackgroundTile")
LOOK_UP_PADDING = constant("kLookUpPadding")


@dataclass(frozen=True, eq=False)
class Background:
    """Some rows of a background, as the used features' values."""

    rows: NDArray[Any]
    weight: float  # of each row in the whole background
    weights: Floats | None = None  # by row, on top of that
    # If not 0, each row that is explained brings weights of its own, after its used features. They
    # mix the raw outputs into this many, and lie as (raw outputs, targets, these rows).
    n_targets: int = 0

    @classmethod
    def weighted(cls, rows: NDArray[Any], weights: Floats | None) -> Background:
        """None gives every row an equal share."""
        if weights is None:
            return cls(rows, 1 / len(rows))
        largest = float(np.abs(weights).max()) or 1.0  # float32 has less range
        return cls(rows, largest, weights / largest)

    def take(self, rows: slice) -> Background:
        weights = None if self.weights is None else self.weights[rows]
        return replace(self, rows=self.rows[rows], weights=weights)

    def keys(self, encoding: Encoding) -> NDArray[np.uint32]:
        """Returns the BackgroundKeys of csrc/cpu/background_keys.h."""
        keys = np.empty((encoding.n_columns, round_up(len(self.rows), TILE_ROWS)), np.uint32)
        cpu_module().encode_background(encoding.on_host(), self.rows, keys)
        return keys


def coalition_weights(most_features: int, presence: Presence) -> NDArray[np.float32]:
    """Returns at [m, n + 2] the weight of having m given features in the coalition and n out."""
    weights = np.zeros((most_features + 1, most_features + 3 + LOOK_UP_PADDING), np.float32)
    n = np.arange(most_features + 1)
    row = 1 / (n + 1) if presence is None else (1.0 - presence) ** n
    with np.errstate(under="ignore"):
        for m in range(most_features + 1):
            weights[m, 2 : most_features + 3] = row
            # Shapley's weight is m! n! / (m + n + 1)!.
            row = row * ((m + 1) / (m + n + 2) if presence is None else presence)
    return weights
