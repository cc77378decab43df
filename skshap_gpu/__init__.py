"""Exact tree SHAP as a scikit-learn transformer, on a GPU or on SIMD lanes."""

from skshap_gpu._transformer import ShapTransformer
from skshap_gpu._versions import show_versions

__all__ = ["ShapTransformer", "show_versions"]

# Pickles then name the class by its public path, which will not change.
ShapTransformer.__module__ = __name__
