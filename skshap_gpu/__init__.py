"""Exact tree SHAP as a scikit-learn transformer, on a GPU or on SIMD lanes."""

import importlib as _importlib
from types import ModuleType as _ModuleType

from skshap_gpu._shap._tree_explainer import TreeExplainer
from skshap_gpu._sklearn._effects import TreeEffects
from skshap_gpu._sklearn._transformer import ShapTransformer
from skshap_gpu._versions import show_versions

__all__ = ["ShapTransformer", "TreeEffects", "TreeExplainer", "show_versions"]

# Pickles then name the classes by their public paths, which will not change.
ShapTransformer.__module__ = TreeEffects.__module__ = TreeExplainer.__module__ = __name__


def __getattr__(name: str) -> _ModuleType:
    # These need extras and are slow to import, so they load when first used.
    if name in ("dask", "spark"):
        return _importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
