"""A background and the weights of coalitions, in the form that all interventional methods take."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skshap_gpu._common import Floats, Indices, round_up
from skshap_gpu._layout._program import Presence
from skshap_gpu._layout._splits import Encoding
from skshap_gpu._machine._native import constant, cpu_module

TILE_ROWS = constant("kBackgroundTile")
LOOK_UP_PADDING = constant("kLookUpPadding")


@dataclass(frozen=True, eq=False)
class Background:
    """Some rows of a background, with their weights. A row holds only the used features."""

    rows: NDArray[Any]
    weight: float  # a factor that all the rows' weights share
    weights: Floats | None = None  # a further factor for each row
    # If this is not 0, each explained row has weights after its used features, which mix the raw
    # outputs into this many targets. The weights lie as (raw outputs, targets, background rows).
    n_targets: int = 0

    @classmethod
    def weighted(cls, rows: NDArray[Any], weights: Floats | None) -> Background:
        """Returns a whole background. If ``weights`` is None, every row gets an equal share."""
        if weights is None:
            return cls(rows, 1 / len(rows))
        largest = float(np.abs(weights).max()) or 1.0  # scaled to fit float32's range
        return cls(rows, largest, weights / largest)

    @property
    def shares(self) -> Floats:
        """Each row's whole weight."""
        return self.weight * (np.ones(len(self.rows)) if self.weights is None else self.weights)

    def take(self, rows: slice | Indices) -> Background:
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
