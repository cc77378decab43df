"""The error for an object whose own predictions are not those of what was read from it."""

from __future__ import annotations

import numpy as np

from skshap_gpu._forest import Floats


def find_difference(ours: Floats, theirs: Floats, tolerance: float | Floats) -> str | None:
    if ours.shape != theirs.shape:
        return f"{ours.shape[1]} outputs where it gives {theirs.shape[1]}"
    # Before NumPy 2, isclose fails on infinities if the tolerance is an array.
    with np.errstate(invalid="ignore"):
        is_close = (np.abs(ours - theirs) <= tolerance) & np.isfinite(theirs) | (ours == theirs)
    wrong = ~(is_close | np.isnan(ours) & np.isnan(theirs))
    return f"{ours[wrong][0]:.9g} where it gives {theirs[wrong][0]:.9g}" if wrong.any() else None


def check_agreement(ours: Floats, theirs: Floats, tolerance: float | Floats, owner: str) -> None:
    if (difference := find_difference(ours, theirs, tolerance)) is None:
        return
    raise ValueError(
        f"The trees read from this {owner} do not reproduce its predictions (on a test row, they "
        f"give {difference}), so their SHAP values would be wrong. Either its class changes how "
        "it predicts, or this version of its library works in a new way: upgrade skshap_gpu, or "
        "report this with the output of skshap_gpu.show_versions()."
    )
