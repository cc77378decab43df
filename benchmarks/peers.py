"""The other libraries' SHAP values, shaped like ours."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse


class Native:
    """A model's own library, or shap for scikit-learn's forests. LightGBM has no GPU SHAP."""

    def __init__(self, model: Any, device: str, threads: int) -> None:
        self.library, self.threads = type(model).__module__.partition(".")[0], threads
        self.model = model
        if self.library == "xgboost":
            import xgboost

            # XGBoost would fall back to the CPU, and flatter every ratio.
            if device != "cpu" and not xgboost.build_info()["USE_CUDA"]:
                raise RuntimeError(
                    "This XGBoost has no GPU code. Replace xgboost-cpu with xgboost."
                )
            self.model = model.copy()
            self.model.set_param({"device": device, "nthread": threads, "verbosity": 0})
        elif self.library == "sklearn":
            import shap

            self.model = shap.TreeExplainer(model)

    def run(self, X: Any, interactions: bool = False) -> Any:
        """The call that is timed. For XGBoost it includes building the DMatrix."""
        if self.library == "sklearn":
            return self.model.shap_values(X, check_additivity=False)
        if self.library == "lightgbm":
            return self.model.predict(X, pred_contrib=True, num_threads=self.threads)
        import xgboost

        matrix = X if isinstance(X, xgboost.DMatrix) else self.matrix(X)
        return self.model.predict(
            matrix, pred_contribs=not interactions, pred_interactions=interactions
        )

    def matrix(self, X: Any) -> Any:
        import xgboost

        return xgboost.DMatrix(X, nthread=self.threads)

    def values(self, X: Any, interactions: bool = False) -> np.ndarray:
        values = self.run(X, interactions)
        if self.library == "sklearn":
            return values
        values = values.toarray() if sparse.issparse(values) else values
        values = values[..., :-1, :-1] if interactions else values[..., :-1]
        return np.moveaxis(values, 1, -1) if values.ndim == 3 + interactions else values


def woodelf(model: Any, X: np.ndarray, background: np.ndarray | None, on_gpu: bool) -> Any:
    """Its result stays on the GPU, as a function that fetches it."""
    from woodelf import WoodelfExplainer
    from woodelf.core.cube_metric import ShapleyValues
    from woodelf.high_depth_woodelf import woodelf_for_high_depth

    frame, background = (None if a is None else pd.DataFrame(a) for a in (X, background))
    if not on_gpu:
        values = WoodelfExplainer(model, background).shap_values(frame, verbose=False)
        return lambda: np.asarray(values)
    import cupy

    # WoodelfExplainer.shap_values raises with GPU=True.
    found = woodelf_for_high_depth(model, frame, background, ShapleyValues(), True, verbose=False)
    cupy.cuda.Device().synchronize()
    absent = np.zeros(len(X))
    return lambda: np.column_stack([cupy.asnumpy(found.get(name, absent)) for name in frame])


def shap_with_background(model: Any, X: np.ndarray, background: np.ndarray) -> np.ndarray:
    import shap

    explainer = shap.TreeExplainer(model, background, feature_perturbation="interventional")
    return explainer.shap_values(X, check_additivity=False)
