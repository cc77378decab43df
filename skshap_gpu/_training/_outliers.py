"""Pulls in the few targets that lie so far out that they alone would decide every loss."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skshap_gpu._common import Floats

_TAIL = 0.05  # the share of the values, at each end, that may be outliers
_FENCE = 2  # in spans of the other values, which for a normal target is 8 deviations from the mean


def without_outliers(target: NDArray[Any], weights: Floats) -> NDArray[Any]:
    """Moves each outlier to the nearest value that is none. The order of the rows stays."""
    counted = target[weights > 0].astype(np.float64)
    # Each value counts once, since a target that is nearly always zero still has a scale.
    values = np.unique(counted)
    n_tail = math.ceil(_TAIL * len(values))
    if len(values) <= 2 * n_tail + 1:
        return target
    low, high = values[n_tail], values[-1 - n_tail]
    # A far value that many rows have is no outlier.
    common = np.quantile(counted, [_TAIL, 1 - _TAIL], method="nearest")
    low, high = min(low, common[0]), max(high, common[1])
    reach = _FENCE * (high - low)
    usual = values[(low - reach <= values) & (values <= high + reach)]
    return (
        target if len(usual) == len(values) else np.clip(target.astype(np.float64), *usual[[0, -1]])
    )
