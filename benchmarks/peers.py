"""The other libraries' SHAP values, shaped like ours."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse


class Native:
    """A model's own library, or shap for scikit-learn's forests. Only XGBoost has GPU SHAP."""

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
        if self.library == "catboost":
            import catboost

            pool = catboost.Pool(X, cat_features=self.model.get_cat_feature_indices())
            return self.model.get_feature_importance(pool, "ShapValues", thread_count=self.threads)
        import xgboost

        matrix = X if isinstance(X, xgboost.DMatrix) else self.matrix(X)
        return self.model.predict(
            matrix, pred_contribs=not interactions, pred_interactions=interactions
        )

    def predict(self, X: Any) -> Any:
        """The raw output, by the library's quickest way."""
        if self.library == "xgboost":
            return self.model.inplace_predict(X, predict_type="margin")
        if self.library == "lightgbm":
            return self.model.predict(X, raw_score=True, num_threads=self.threads)
        return self.model.predict(X, "RawFormulaVal", thread_count=self.threads)

    def matrix(self, X: Any) -> Any:
        import xgboost

        return xgboost.DMatrix(X, nthread=self.threads)

    def values(self, X: Any, interactions: bool = False) -> np.ndarray:
        values = self.run(X, interactions)
        if self.library == "sklearn":
            return _one_of_two_classes(values)
        values = values.toarray() if sparse.issparse(values) else values
        values = values[..., :-1, :-1] if interactions else values[..., :-1]
        return np.moveaxis(values, 1, -1) if values.ndim == 3 + interactions else values


class ShapCuda:
    """shap's prebuilt GPU back end, with its explainer built beforehand."""

    def __init__(self, model: Any) -> None:
        import shap_cuda

        self._explainer = shap_cuda.GPUTreeExplainer(model)

    def run(self, X: Any, interactions: bool = False) -> Any:
        if interactions:
            return self._explainer.shap_interaction_values(X)
        return self._explainer.shap_values(X, check_additivity=False)

    def values(self, X: Any, interactions: bool = False) -> np.ndarray:
        values = self.run(X, interactions)
        return _one_of_two_classes(np.stack(values, -1) if isinstance(values, list) else values)


def _one_of_two_classes(values: np.ndarray) -> np.ndarray:
    """For a forest of two classes, shap also returns the first one's values, which are negated."""
    return values[..., 1] if values.shape[2:] == (2,) else values


def woodelf(model: Any, X: np.ndarray, background: np.ndarray, on_gpu: bool) -> Any:
    """Its fastest function. The result stays where it was made, and is returned as a function."""
    from woodelf.core.cube_metric import ShapleyValues
    from woodelf.simple_woodelf import calculate_background_metric

    frame, others = pd.DataFrame(X), pd.DataFrame(background)
    found = calculate_background_metric(
        model, frame, others, ShapleyValues(), GPU=on_gpu, verbose=False
    )
    fetch: Any = np.asarray
    if on_gpu:
        import cupy

        cupy.cuda.Device().synchronize()
        fetch = cupy.asnumpy
    return lambda: np.column_stack([fetch(found.get(name, np.zeros(len(X)))) for name in frame])


def shap_with_background(
    model: Any, X: np.ndarray, background: np.ndarray, model_output: str = "raw"
) -> np.ndarray:
    import shap

    explainer = shap.TreeExplainer(model, background, model_output, "interventional")
    return explainer.shap_values(X, check_additivity=False)
