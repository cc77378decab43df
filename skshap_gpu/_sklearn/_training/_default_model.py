"""The model that is trained when the user gives none."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from skshap_gpu._basics._warnings import warn
from skshap_gpu._sklearn._training._targets import MOST_CLASSES


def resolve_task(task: str, y: Any, target: NDArray[Any]) -> str:
    """``y`` is the target as it was given, and ``target`` the same as an array."""
    if target.ndim != 1:
        raise ValueError(
            f"The default model takes one target, but y has shape {target.shape}. Pass an "
            "estimator that takes several, such as XGBRegressor or RandomForestRegressor."
        )
    if task != "auto":
        return task
    if target.dtype.kind not in "iuf" or str(getattr(y, "dtype", "")).startswith(
        ("categ", "dictionary")
    ):
        return "classification"
    values = np.unique(target)
    if len(values) == 2 or (len(values) <= MOST_CLASSES and (values % 1 == 0).all()):
        return "classification"
    if target.dtype.kind != "f":
        warn(
            f"y holds {len(values)} distinct integers, so it is treated as a regression target. "
            'Set task="regression" to confirm that, or task="classification" if they are classes.'
        )
    return "regression"


def default_model(task: str, n_rows: int, n_threads: int) -> Any:
    import lightgbm

    kind = lightgbm.LGBMClassifier if task == "classification" else lightgbm.LGBMRegressor
    return kind(
        max_depth=6,
        num_leaves=24,
        # LightGBM's own minimums leave a small table without a single split.
        min_child_samples=int(np.clip(n_rows // 20, 1, 20)),
        min_data_in_bin=1 if n_rows < 400 else 3,
        min_data_per_group=int(np.clip(n_rows // 20, 1, 100)),
        cat_smooth=float(np.clip(n_rows // 40, 1, 10)),
        # Without these, LightGBM times two methods and takes the faster, which changes the sums.
        deterministic=True,
        force_col_wise=True,
        n_jobs=n_threads,
        verbose=-1,
    )
