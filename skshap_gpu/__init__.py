"""Exact tree SHAP as a scikit-learn transformer, on a GPU or on SIMD lanes."""

import importlib as _importlib
import typing as _typing

from skshap_gpu._shap._accelerate import accelerate_shap
from skshap_gpu._shap._tree_explainer import TreeExplainer
from skshap_gpu._sklearn._effects import TreeEffects
from skshap_gpu._sklearn._transformer import ShapTransformer
from skshap_gpu._sklearn._weighted_sum import WeightedSum
from skshap_gpu._versions import __version__ as __version__
from skshap_gpu._versions import show_versions

if _typing.TYPE_CHECKING:
    from skshap_gpu._report._report import ShapReport
    from skshap_gpu._sklearn._selector import ShapSelector

__all__ = [
    "ShapReport",
    "ShapSelector",
    "ShapTransformer",
    "TreeEffects",
    "TreeExplainer",
    "WeightedSum",
    "accelerate_shap",
    "show_versions",
]

# Pickles then name the classes by their public paths, which will not change.
ShapTransformer.__module__ = TreeEffects.__module__ = __name__
TreeExplainer.__module__ = WeightedSum.__module__ = __name__


def __getattr__(name: str) -> _typing.Any:
    # These names are slow to import or need extras, so they load when first used.
    if name == "ShapReport":
        return _importlib.import_module(f"{__name__}._report._report").ShapReport
    if name == "ShapSelector":
        return _importlib.import_module(f"{__name__}._sklearn._selector").ShapSelector
    if name in ("dask", "spark"):
        return _importlib.import_module(f"{__name__}.{name}")
    if name == "_AcceleratedTreeExplainer":  # the name under which it is pickled
        return _importlib.import_module(f"{__name__}._shap._accelerated").AcceleratedTreeExplainer
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
